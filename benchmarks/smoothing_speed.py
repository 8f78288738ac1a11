"""CPU time to certify a row: skfairdro against ART, a per-row loop and the bare products."""

import warnings
from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from _common import cpu_seconds, fastest, parser, report
from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing
from sklearn.preprocessing import scale
from torch import nn

from skfairdro import SmoothedClassifier
from skfairdro.datasets import load_letter

N_SAMPLES = 10_000
N_ROWS = 500
ART_BATCHES = (100, 1000, 10_000)


def letter():
    data = load_letter()
    return scale(data.data), pd.factorize(data.target)[0], (16, 128, 128, 26), 0.25, 10


def fashion(folder):
    if folder is None:
        raise SystemExit("This benchmark reads fashion_mnist_12k.npz: pass its folder as --data.")
    images = np.load(folder / "fashion_mnist_12k.npz")
    return images["X_train"].reshape(-1, 784) / 255, images["y_train"], (784, 256, 10), 0.5, 3


def relu_net(widths):
    torch.manual_seed(0)
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


@torch.no_grad()
def plain_loop(net, X, sigma, n_classes):
    """The sampling of Cohen, Rosenfeld and Kolter: fresh noise, a row at a time."""
    for row in torch.tensor(X, dtype=torch.float32):
        counts = torch.zeros(n_classes, dtype=torch.int64)
        for size in [100] + [1000] * (N_SAMPLES // 1000):
            noisy = torch.randn(size, len(row)).mul_(sigma).add_(row)
            counts += net(noisy).argmax(dim=1).bincount(minlength=n_classes)


def art_seconds(net, X, sigma, widths):
    """The time a row at ART's best batch size."""
    smoothed = PyTorchRandomizedSmoothing(
        net, nn.CrossEntropyLoss(), (widths[0],), widths[-1], sample_size=100, scale=sigma
    )
    X = X.astype(np.float32)
    return min(
        cpu_seconds(lambda size=size: smoothed.certify(X, n=N_SAMPLES, batch_size=size), 2)
        for size in ART_BATCHES
    ) / len(X)


def product_seconds(widths):
    """The time a row of the float32 products after the first layer, in blocks of the best size."""

    def multiply(block):
        rng = np.random.default_rng(0)
        weights = [rng.random((m, n), np.float32) for n, m in pairwise(widths[1:])]
        inputs = [rng.random((w.shape[1], block), np.float32) for w in weights]
        outputs = [np.empty((len(w), block), np.float32) for w in weights]
        work = list(zip(weights, inputs, outputs, strict=True)) * (20 * N_SAMPLES // block)
        return cpu_seconds(lambda: [np.matmul(*product) for product in work], 3) / 20

    return min(map(multiply, (256, 512, 1024)))


def measure(X, y, widths, sigma, epochs):
    model = SmoothedClassifier(sigma=sigma, module=relu_net(widths), max_epochs=epochs)
    model.set_params(learning_rate=0.002, random_state=0).fit(X[N_ROWS:], y[N_ROWS:])
    X, y, net = X[:N_ROWS], y[:N_ROWS], model.module_
    loop_rows = 2000 // widths[0] + 8  # about a second, as for the others
    jobs = {
        "per-row loop": lambda: plain_loop(net, X[:loop_rows], sigma, widths[-1]),
        "`certify`": lambda: model.certify(X, N_SAMPLES),
        "`certified_accuracy` at one radius": lambda: model.certified_accuracy(
            X, y, sigma, N_SAMPLES
        ),
    }
    seconds = {
        "ART, best batch size": art_seconds(net, X[:3], sigma, widths),
        **(fastest(jobs, 7) / [loop_rows, N_ROWS, N_ROWS]),
        "bare products after the first layer": product_seconds(widths),
    }
    art, loop = list(seconds.values())[:2]
    return [
        {
            "net": "-".join(map(str, widths)),
            "method": method,
            "ms a row": 1000 * value,
            "times faster than ART": art / value,
            "times faster than the loop": loop / value,
        }
        for method, value in seconds.items()
    ]


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    warnings.filterwarnings("ignore", module="art")
    rows = measure(*letter()) + measure(*fashion(args.data))
    report(args.output, "smoothing_speed", pd.DataFrame(rows), ".2f")
