"""Test AUC and CPU time of the default net beside LightGBM, also under monotone constraints."""

import time
import warnings

import numpy as np
import pandas as pd
from _common import parser, report, split
from _tables import OTHER_TABLES, TABLES, fit_lightgbm, load
from sklearn.metrics import roc_auc_score
from tqdm.auto import tqdm

from skfairdro import ConstrainedNNClassifier

SEEDS = 0, 1
LATE = [
    "NumberOfTime30-59DaysPastDueNotWorse",
    "NumberOfTime60-89DaysPastDueNotWorse",
    "NumberOfTimes90DaysLate",
]
MONOTONE = {
    "Give Me Some Credit": dict.fromkeys(["RevolvingUtilizationOfUnsecuredLines", *LATE], 1)
    | {"MonthlyIncome": -1},
    "Adult": dict.fromkeys(["education-num", "hours-per-week", "capital-gain"], 1),
}


def timed(fit, *args, **kwargs):
    start = time.process_time()
    return fit(*args, **kwargs), time.process_time() - start


def auc(model, X, y):
    return roc_auc_score(y, model.predict_proba(X)[:, 1])


def compare(data, seed):
    X, X_test, y, y_test, groups, _ = split(*data, seed)
    boosted, boosting_time = timed(fit_lightgbm, X, y, seed)
    free = ConstrainedNNClassifier(None, random_state=seed)
    if groups.nunique() > 1:
        fair = ConstrainedNNClassifier(bound=0.02, margin=None, random_state=seed)
        fair, seconds = timed(fair.fit, X, y, sensitive_features=groups)
        assert fair.feasible_
        free.fit(X, y)
    else:
        seconds = timed(free.fit, X, y)[1]
    plain = ConstrainedNNClassifier(None, module="mlp", random_state=seed).fit(X, y)
    return {
        "AUC, default": auc(free, X_test, y_test),
        "AUC, LightGBM": auc(boosted, X_test, y_test),
        "AUC, plain MLP": auc(plain, X_test, y_test),
        "CPU s, ours under the bound": seconds,
        "CPU s, LightGBM": boosting_time,
    }


def largest_fall(model, X, signs):
    """The most that a logit moves the wrong way as one column of a row sweeps its values."""
    rows, worst = X[:100], 0.0
    for column, sign in signs.items():
        values = np.unique(X[column].dropna())
        values = np.union1d(values[:: len(values) // 200 + 1], np.linspace(*values[[0, -1]], 100))
        swept = rows.iloc[np.arange(len(rows)).repeat(len(values))]
        logits = model.decision_function(swept.assign(**{column: np.tile(values, len(rows))}))
        worst = max(worst, -(sign * np.diff(logits.reshape(len(rows), -1))).min())
    return worst


def compare_monotone(data, signs, seed):
    X, X_test, y, y_test, groups, _ = split(*data, seed)
    boosted = fit_lightgbm(X, y, seed, monotone_constraints=[signs.get(c, 0) for c in X])
    free = ConstrainedNNClassifier(None, monotonic_cst=signs, random_state=seed).fit(X, y)
    fair = ConstrainedNNClassifier(bound=0.002, margin=None, monotonic_cst=signs, random_state=seed)
    fair.fit(X, y, sensitive_features=groups)
    return {
        "AUC, monotone net": auc(free, X_test, y_test),
        "AUC, monotone LightGBM": auc(boosted, X_test, y_test),
        "largest wrong move of a logit": max(largest_fall(m, X_test, signs) for m in (free, fair)),
    }


def main():
    args = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    for result, names in (("accuracy", TABLES), ("accuracy_other", OTHER_TABLES)):
        runs = {name: [compare(load(args.data, name), s) for s in SEEDS] for name in tqdm(names)}
        table = pd.DataFrame({name: pd.DataFrame(rows).mean() for name, rows in runs.items()}).T
        table.loc["**Mean**"] = table.mean()
        report(
            args.output, result, table.reset_index(names="table"), ("", *[".4f"] * 3, ".2f", ".2f")
        )
    rows = []
    for name, signs in MONOTONE.items():
        runs = pd.DataFrame([compare_monotone(load(args.data, name), signs, s) for s in SEEDS])
        rows.append({"table": name, **runs.iloc[:, :2].mean(), **runs.iloc[:, 2:].max()})
    report(args.output, "accuracy_monotone", pd.DataFrame(rows), ("", ".4f", ".4f", ".0e"))


if __name__ == "__main__":
    main()
