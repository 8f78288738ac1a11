"""The CIFAR-10 protocol of principal eigenvalue regularization, at a size of your choice.

Train a convolutional net under Gaussian noise, fine-tune copies with and without the worst-class
options for equal epochs, and certify test images. The defaults take a minute or two on one core and
are far below the papers' size (ResNet-110, 50,000 images, 100,000 votes an image).

It reads ``cifar10_jpeg.parquet``, with the columns ``split`` ("train" or "test"), ``label`` and
``jpeg`` (an encoded image). Reading it needs pyarrow and Pillow.
"""

import copy
import io
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from _common import parser, report
from PIL import Image
from torch import nn

from skfairdro import SmoothedClassifier

CLASSES = np.array(
    ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
)
RECIPES = {
    "Gaussian": {},
    "eigenvalue 1": {"eigenvalue_penalty": 1},
    "reweighting + SmoothAdv": {"class_weight": "certified", "adversarial": True},
}


class ConvNet(nn.Module):
    """Three convolutions of stride 2. Rows arrive flat, as pixels in [0, 1]."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential()
        for n_in, n_out in pairwise([3, 16, 32, 64]):
            self.layers.extend([nn.Conv2d(n_in, n_out, 3, stride=2, padding=1), nn.ReLU()])
        self.layers.extend([nn.Flatten(), nn.Linear(64 * 4 * 4, 10)])

    def forward(self, rows):
        return self.layers((rows.view(-1, 32, 32, 3).permute(0, 3, 1, 2) - 0.5) * 4)


def read(folder, split, n_images):
    path = folder / "cifar10_jpeg.parquet"
    frame = pd.read_parquet(path, filters=[("split", "==", split)])[:n_images]
    images = np.stack([np.asarray(Image.open(io.BytesIO(data))) for data in frame["jpeg"]])
    return images.reshape(len(frame), -1) / 255, CLASSES[frame["label"]]


def main(args):
    X, y = read(args.data, "train", args.train)
    X_test, y_test = read(args.data, "test", args.test)
    torch.manual_seed(0)
    base = SmoothedClassifier(
        sigma=args.sigma,
        module=ConvNet(),
        max_epochs=args.epochs,
        batch_size=128,
        n_samples=args.confusion_samples,  # predict is not used
        n_confusion_samples=args.confusion_samples,
        device=args.device,
        random_state=0,
    ).fit(X, y)
    base.set_params(warm_start=True, max_epochs=args.tuning_epochs, learning_rate=0.001)
    rows = []
    for name, recipe in RECIPES.items():
        model = copy.deepcopy(base).set_params(**recipe).fit(X[: args.tuning], y[: args.tuning])
        radii = [0, args.sigma, 2 * args.sigma]
        found = model.worst_class_report(X_test, y_test, radii, args.samples)
        overall = {f"overall at {r:g}": 100 * a for r, a in found["certified_accuracy"].items()}
        worst = found.loc[args.sigma]
        rows.append({"recipe": name, **overall, "worst class": worst["worst_class"]})
        rows[-1][f"its accuracy at {args.sigma:g}"] = 100 * worst["worst_class_accuracy"]
    report(args.output, "smoothing_cifar10", pd.DataFrame(rows), ".1f")


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.set_defaults(output=Path("build"))  # the manual has no table of it
    arguments.add_argument("--sigma", type=float, default=0.25)
    arguments.add_argument("--train", type=int, default=10_000, help="images for Gaussian training")
    arguments.add_argument("--epochs", type=int, default=5)
    arguments.add_argument("--tuning", type=int, default=2000, help="images for fine-tuning")
    arguments.add_argument("--tuning-epochs", type=int, default=2)
    arguments.add_argument("--confusion-samples", type=int, default=16)
    arguments.add_argument("--test", type=int, default=300, help="images to certify")
    arguments.add_argument("--samples", type=int, default=400, help="votes a test image")
    arguments.add_argument("--device", default="cpu")
    main(arguments.parse_args())
