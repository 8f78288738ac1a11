"""CPU time to certify a row: skfairdro against ART and a loop over the rows."""

import warnings
from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from _common import cpu_seconds, fastest, load_fashion, parser, report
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


def measure(X, y, widths, sigma, epochs):
    model = SmoothedClassifier(sigma=sigma, module=relu_net(widths), max_epochs=epochs)
    model.set_params(learning_rate=0.002, random_state=0).fit(X[N_ROWS:], y[N_ROWS:])
    X, net = X[:N_ROWS], model.module_
    loop_rows = 2000 // widths[0] + 8  # about a second, as for ours
    jobs = {
        "skfairdro": lambda: model.certify(X, N_SAMPLES),
        "Plain loop": lambda: plain_loop(net, X[:loop_rows], sigma, widths[-1]),
    }
    milliseconds = 1000 * fastest(jobs, 3) / [N_ROWS, loop_rows]
    art = 1000 * art_seconds(net, X[:3], sigma, widths)
    return {"Net": "-".join(map(str, widths)), **milliseconds, "ART": art}


def main():
    args = parser(__doc__).parse_args()
    warnings.filterwarnings("ignore", module="art")
    rows = [measure(*letter()), measure(*load_fashion(args.data), (784, 256, 10), 0.5, 3)]
    report(args.output, "smoothing_speed", pd.DataFrame(rows), ".1f")


if __name__ == "__main__":
    main()
