"""A correction that keeps the monotone constraints of boosting, beside one that is free."""

import warnings

import numpy as np
import pandas as pd
from _common import parser, report, split
from _tables import load
from lightgbm import LGBMClassifier
from sklearn.frozen import FrozenEstimator
from tqdm.auto import tqdm
from xgboost import XGBClassifier

from skfairdro import ConstrainedNNClassifier

SIGNS = {
    "Adult": {"education-num": 1, "capital-gain": 1, "hours-per-week": 1},
    "Colorado": {"SCHL": 1, "WKHP": 1},
    "HMDA": {"income": 1, "debt_to_income_ratio": -1, "combined_loan_to_value_ratio": -1},
}
BOUNDS, FREE_BOUNDS = (0.02, 0.05), (0.01, 0.03, 0.06)
N_SPLITS, N_ROWS, N_VALUES = 2, 200, 25


def incumbents(signs):
    settings = {"max_depth": 5, "learning_rate": 0.1, "enable_categorical": True, "n_jobs": 1}
    yield "LightGBM", LGBMClassifier(monotone_constraints=signs, n_jobs=1, verbose=-1)
    yield "XGBoost", XGBClassifier(monotone_constraints=tuple(signs), **settings)


def gap(predicted, groups):
    return abs(predicted[groups == 1].mean() - predicted[groups == 0].mean())


def splits(folder, name):
    X, y, groups = load(folder, name)
    for seed in range(N_SPLITS):
        yield seed, split(X, y.to_numpy(), groups.to_numpy(int), seed)


def share_broken(model, X, signs):
    """The share of some rows whose score moves against a sign, as one column takes its values."""
    broken = np.zeros(N_ROWS, bool)
    for name, sign in signs.items():
        values = np.unique(X[name])
        values = values[np.linspace(0, len(values) - 1, N_VALUES).astype(int)]
        rows = X.iloc[np.arange(N_ROWS).repeat(N_VALUES)].assign(**{name: np.tile(values, N_ROWS)})
        scores = model.decision_function(rows).reshape(N_ROWS, -1)
        broken |= (sign * np.diff(scores) < -1e-12).any(axis=1)
    return broken.mean()


def compared(estimator, parts, signs, seed):
    X, X_test, y, y_test, groups, groups_test = parts
    frozen = FrozenEstimator(estimator.fit(X, y))

    def measured(bound, **settings):
        settings |= {"estimator": frozen, "margin": None, "random_state": seed}
        model = ConstrainedNNClassifier(bound=bound, **settings)
        predicted = model.fit(X, y, sensitive_features=groups).predict(X_test)
        return gap(predicted, groups_test), np.mean(predicted == y_test), model

    free = sorted((measured(bound, monotonic_cst={}) for bound in FREE_BOUNDS), key=lambda r: r[0])
    gaps, accuracies, models = zip(*free, strict=True)
    curve, free_broken = np.polyfit(gaps, accuracies, 1), share_broken(models[1], X_test, signs)
    for bound in BOUNDS:
        test_gap, accuracy, model = measured(bound)
        inside = gaps[0] <= test_gap <= gaps[-1]
        other = np.interp(test_gap, gaps, accuracies) if inside else np.polyval(curve, test_gap)
        yield {
            "Bound": bound,
            "Bound met": model.feasible_,
            "Accuracy less the free one's": accuracy - other,
            "Rows broken": share_broken(model, X_test, signs),
            "By the free one": free_broken,
        }


def main():
    args = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    runs = pd.DataFrame(
        {"Table": table, "Incumbent": name, **run}
        for table in tqdm(SIGNS)
        for seed, parts in splits(args.data, table)
        for name, estimator in incumbents([SIGNS[table].get(c, 0) for c in parts[0]])
        for run in compared(estimator, parts, SIGNS[table], seed)
    )
    means = runs.groupby(["Table", "Incumbent", "Bound"], sort=False).mean().reset_index()
    formats = "", "", ".2f", ".0%", "+.4f", ".1%", ".1%"
    report(args.output, "monotone_correction", means, formats)


if __name__ == "__main__":
    main()
