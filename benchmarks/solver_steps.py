"""Time of one step of ALM and SSL-ALM, beside the same rules in humancompatible-train.

Both train a 9-64-32-1 network by plain steps under demographic parity between two groups. Ours is
timed through ``fit``, with its sampling, encoding and bookkeeping. The other is a bare loop on
ready tensors, once on the three samples that the rule asks for and once on one batch.
"""

import numpy as np
import pandas as pd
import torch
from _common import cpu_seconds, parser, report
from humancompatible.train import dual_optim
from sklearn.preprocessing import scale
from torch import nn
from torch.nn import functional as F

from skfairdro import ConstrainedNNClassifier
from skfairdro.datasets import load_acs_income
from skfairdro.fairness.solvers import ALM, SSLALM

BOUND, N_STEPS, REPEATS = 0.03, 400, 3


def ours(X, y, sex, size, smoothed):
    n_epochs = max(1, round(N_STEPS * size / len(X)))
    model = ConstrainedNNClassifier(
        bound=BOUND,
        margin=None,
        solver=(SSLALM if smoothed else ALM).paper(constraint_batch_size=size // 2),
        module="mlp",
        repair=False,
        batch_size=size,
        shrinkage=0,
        random_state=0,
    )

    def seconds(epochs):
        model.set_params(max_epochs=epochs)
        return cpu_seconds(lambda: model.fit(X, y, sensitive_features=sex), REPEATS)

    return (seconds(n_epochs) - seconds(0)) / (n_epochs * np.ceil(len(X) / size))


def theirs(X, y, sex, size, smoothed, three_samples):
    X, y = torch.tensor(X, dtype=torch.float32), torch.tensor(y, dtype=torch.float32)
    members = [torch.from_numpy(np.flatnonzero(sex == value)) for value in np.unique(sex)]
    net = nn.Sequential(nn.Linear(9, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1))
    slacks, signs = torch.zeros(2, requires_grad=True), torch.tensor([1.0, -1.0])
    plain = torch.optim.SGD([*net.parameters(), slacks], lr=0.01)
    primal = dual_optim.MoreauEnvelope(plain) if smoothed else plain
    dual = dual_optim.ALM(m=2, lr=0.05, penalty=1.0, augmentation="quadratic")

    def balanced(size):
        return torch.cat([rows[torch.randint(len(rows), (size // 2,))] for rows in members])

    def residuals(logits):
        first, second = logits.sigmoid().view(2, -1).mean(dim=1)
        return signs * (first - second) - BOUND + slacks

    def step():
        rows = torch.randint(len(X), (size,)) if three_samples else balanced(3 * size)
        logits = net(X[rows])[:, 0]
        loss = F.binary_cross_entropy_with_logits(logits, y[rows])
        h = residuals(net(X[balanced(size)]) if three_samples else logits)
        if three_samples:
            with torch.no_grad():
                independent = residuals(net(X[balanced(size)]))
            h = h + (independent - h).detach()
        plain.zero_grad()
        dual.forward_update(loss, h).backward()
        primal.step()
        slacks.data.clamp_(min=0)

    return cpu_seconds(lambda: [step() for _ in range(N_STEPS)], REPEATS) / N_STEPS


def main():
    args = parser(__doc__).parse_args()
    bunch = load_acs_income("OK")
    X = scale(bunch.data.assign(RAC1P=bunch.sensitive["RAC1P"]).astype(float))
    data = X, bunch.target.to_numpy(), bunch.sensitive["SEX"].to_numpy()
    rows = [
        {
            "Solver": name,
            "Rows in each sample": size,
            "skfairdro, µs": 1e6 * ours(*data, size, smoothed),
            "humancompatible-train, three samples": 1e6 * theirs(*data, size, smoothed, True),
            "The same, one batch of as many rows": 1e6 * theirs(*data, size, smoothed, False),
        }
        for name, smoothed in (("ALM", False), ("SSL-ALM", True))
        for size in (32, 512)
    ]
    report(args.output, "solver_steps", pd.DataFrame(rows), ".0f")


if __name__ == "__main__":
    import warnings

    warnings.simplefilter("ignore")  # such short fits miss the bound
    main()
