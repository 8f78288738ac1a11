"""What it costs to bring LightGBM within a bound, beside fairlearn and OxonFair."""

import warnings
from functools import partial

import _peers
import numpy as np
import pandas as pd
from _common import parser, report, timed
from _tables import booster, load
from sklearn.model_selection import train_test_split

from skfairdro import ConstrainedNNClassifier

BOUNDS = {"Dutch census": 0.05, "Texas": 0.02, "Wages": 0.03}
TRAINING_ROWS, N_SEEDS = 15_000, 3
FACTORS = 1.4, 1.8, 2.4  # further bounds, which trace our accuracy against our test gap


def alone(X, y, groups, bound, seed):
    model = booster(seed).fit(X, y)
    return lambda X, groups: model.predict(X)


def ours(X, y, groups, bound, seed, factor=1.0):
    model = ConstrainedNNClassifier(
        estimator=booster(seed), bound=factor * bound, random_state=seed
    )
    model.fit(X, y, sensitive_features=groups)
    return lambda X, groups: model.predict(X)


METHODS = {
    "LightGBM alone": alone,
    "**skfairdro**": ours,
    "fairlearn": _peers.exponentiated_gradient,
    "OxonFair": _peers.oxonfair,
    "OxonFair, cross-fitted": partial(_peers.oxonfair, folds=5),
    "OxonFair, hybrid": partial(_peers.oxonfair, folds=5, hybrid=True),
    "Group thresholds": _peers.threshold_optimizer,
}
TRACED = {f"bound x {factor}": partial(ours, factor=factor) for factor in FACTORS}


def one_split(data, bound, seed):
    X, y, groups = data
    X, X_test, y, y_test, groups, groups_test = train_test_split(
        X, y.to_numpy(), groups.to_numpy(int), train_size=TRAINING_ROWS, random_state=seed
    )
    for name, method in (METHODS | TRACED).items():
        predict, seconds = timed(method, X, y, groups, bound, seed)
        predicted = np.asarray(predict(X_test, groups_test))
        rates = pd.Series(predicted).groupby(groups_test).mean()
        yield {
            "Method": name,
            "Test gap": np.ptp(rates),
            "Accuracy": np.mean(predicted == y_test),
            "Seconds": seconds,
        }


def compare(folder, name):
    """Each method's means, and our accuracy at its test gap, less its own."""
    data = load(folder, name, None)
    runs = [run for seed in range(N_SEEDS) for run in one_split(data, BOUNDS[name], seed)]
    means = pd.DataFrame(runs).groupby("Method", sort=False).mean()
    curve = means.loc[["LightGBM alone", "**skfairdro**", *TRACED]].sort_values("Test gap")
    peers = means.loc[list(METHODS)[2:]]
    ours_there = np.interp(peers["Test gap"], curve["Test gap"], curve["Accuracy"], left=np.nan)
    means.insert(2, "Our lead", ours_there - peers["Accuracy"])
    return means.loc[list(METHODS)]


def main():
    args = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    ours(*load(args.data, "Wages", 2000), 0.1, 0)  # so that no time includes an import
    table = pd.concat({name: compare(args.data, name) for name in BOUNDS}, names=["Table"])
    report(args.output, "correction", table.reset_index(), ("", "", ".3f", ".4f", "+.4f", ".2f"))


if __name__ == "__main__":
    main()
