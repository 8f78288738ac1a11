"""Test AUC and CPU time of the default net beside boosting, and beside its own additive model."""

import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
from _common import parser, report, split
from _tables import OTHER_TABLES, STUDENTS, TABLES, fit_lightgbm, load
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.metrics import roc_auc_score
from tqdm.auto import tqdm

from skfairdro import ConstrainedNNClassifier

SEEDS = range(10, 20)
SMALL = 10_000  # rows; CatBoost takes up to a minute on a larger table, which gets one split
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


def fit_catboost(X, y, seed):
    """At its defaults. It takes categories as text only."""
    model = CatBoostClassifier(
        thread_count=1, random_seed=seed, verbose=0, allow_writing_files=False
    )
    return model.fit(as_text(X), y, cat_features=list(X.select_dtypes("category")))


def as_text(X):
    return X.assign(**{c: X[c].cat.codes.astype(str) for c in X.select_dtypes("category")})


def compare(data, seed):
    X, X_test, y, y_test, *_ = split(*data, seed)
    fits = {
        "ours": ConstrainedNNClassifier(None, random_state=seed).fit,
        "default LightGBM": LGBMClassifier(n_jobs=1, verbose=-1, random_state=seed).fit,
        "tuned LightGBM": partial(fit_lightgbm, seed=seed),
        "default CatBoost": partial(fit_catboost, seed=seed),
    }
    scores, seconds = {}, {}
    for name, fit in fits.items():
        model, seconds[f"s, {name}"] = timed(fit, X, y)
        scores[f"AUC, {name}"] = auc(model, as_text(X_test) if "Cat" in name else X_test, y_test)
    return scores | seconds


def beside_additive(data, seed):
    X, X_test, y, y_test, *_ = split(*data, seed)
    net = partial(ConstrainedNNClassifier, None, random_state=seed)
    models = {"AUC, default": net(), "AUC, additive": net(hidden_layer_sizes=())}
    return {name: auc(model.fit(X, y), X_test, y_test) for name, model in models.items()}


def by_table(folder, names, measure, seeds_for):
    """The mean of what ``measure`` gives on the splits of each table."""
    rows = {}
    for name in tqdm(names):
        data = load(folder, name)
        rows[name] = pd.DataFrame([measure(data, s) for s in seeds_for(len(data[0]))]).mean()
    return pd.DataFrame(rows).T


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
    fair = ConstrainedNNClassifier(bound=0.002, monotonic_cst=signs, random_state=seed)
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
        table = by_table(args.data, names, compare, lambda n: SEEDS[: 3 if n < SMALL else 1])
        table.loc["**Mean**"] = table.mean()
        report(
            args.output, result, table.reset_index(names="table"), ("", *[".4f"] * 4, *[".1f"] * 4)
        )
    table = by_table(args.data, TABLES | STUDENTS, beside_additive, lambda _: SEEDS)
    report(args.output, "accuracy_additive", table.reset_index(names="table"), ".4f")
    rows = []
    for name, signs in MONOTONE.items():
        runs = pd.DataFrame([compare_monotone(load(args.data, name), signs, s) for s in SEEDS[:2]])
        rows.append({"table": name, **runs.iloc[:, :2].mean(), **runs.iloc[:, 2:].max()})
    report(args.output, "accuracy_monotone", pd.DataFrame(rows), ("", ".4f", ".4f", ".0e"))


if __name__ == "__main__":
    main()
