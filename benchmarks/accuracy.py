"""Test AUC and CPU time of the default net beside boosting."""

import warnings
from functools import partial

import pandas as pd
from _common import parser, report, split, timed
from _tables import OTHER_TABLES, TABLES, booster, fit_lightgbm, load
from catboost import CatBoostClassifier
from sklearn.metrics import roc_auc_score

from skfairdro import ConstrainedNNClassifier

SEEDS = 10, 11, 12
SMALL = 10_000  # rows; CatBoost takes up to a minute on a larger table, which gets one split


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
        "skfairdro": ConstrainedNNClassifier(None, random_state=seed).fit,
        "LightGBM": booster(seed).fit,
        "Tuned LightGBM": partial(fit_lightgbm, seed=seed),
        "CatBoost": partial(fit_catboost, seed=seed),
    }
    scores, seconds = {}, {}
    for name, fit in fits.items():
        model, seconds["seconds", name] = timed(fit, X, y)
        scores["AUC", name] = auc(model, as_text(X_test) if "Cat" in name else X_test, y_test)
    return pd.Series(scores | seconds)


def by_table(folder, names):
    rows = {}
    for name in names:
        data = load(folder, name)
        seeds = SEEDS if len(data[0]) < SMALL else SEEDS[:1]
        rows[name] = pd.DataFrame([compare(data, seed) for seed in seeds]).mean()
    table = pd.DataFrame(rows).T
    table.loc["**Mean**"] = table.mean()
    return table


def main():
    args = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    X, y, _ = load(args.data, "German credit")
    ConstrainedNNClassifier(None, max_epochs=1).fit(X, y)  # so that no time includes an import
    for result, names in (("accuracy_other", OTHER_TABLES), ("accuracy", TABLES)):
        table = by_table(args.data, names)
        cells = table["AUC"].map("{:.4f}".format) + table["seconds"].map(" ({:.2f})".format)
        report(args.output, result, cells.reset_index(names="Table"))


if __name__ == "__main__":
    main()
