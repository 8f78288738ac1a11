"""How often ``margin=None`` meets the bound, by fairlearn's measure, and what the test gap is."""

import itertools
import warnings

import numpy as np
import pandas as pd
from _common import load_by_sex, parser, report, split
from fairlearn import metrics as fairlearn
from sklearn.metrics import precision_score, zero_one_loss

from skfairdro import ConstrainedNNClassifier
from skfairdro.datasets import load_acs_income

RATES = {
    "demographic_parity": [fairlearn.selection_rate],
    "equal_opportunity": [fairlearn.true_positive_rate],
    "predictive_equality": [fairlearn.false_positive_rate],
    "equalized_odds": [fairlearn.true_positive_rate, fairlearn.false_positive_rate],
    "error_parity": [zero_one_loss],
    "predictive_parity": [lambda y, predicted: precision_score(y, predicted, zero_division=np.nan)],
    "disparate_impact": [fairlearn.selection_rate],
}
SETTINGS = [(name, {}) for name in ("colorado", "adult", "compas", "dutch", "law", "german")]
SETTINGS += [("adult", {"threshold": 0.2}), ("adult", {"selection_rate": 0.3})]


def load(folder, name):
    if name != "colorado":
        return load_by_sex(folder, name)
    acs = load_acs_income("CO")
    return acs.data, acs.target, acs.sensitive["SEX"]


def reference_gap(constraint, y, predicted, groups):
    y, groups = y.to_numpy(), groups.to_numpy()
    rates = np.array(
        [
            [rate(y[groups == group], predicted[groups == group]) for group in pd.unique(groups)]
            for rate in RATES[constraint]
        ]
    )
    if constraint == "disparate_impact":
        return 1 - rates.min() / rates.max()
    return np.ptp(rates, axis=1).max()


def run(data, constraint, bound, seed, cutoff):
    X, X_test, y, y_test, sex, sex_test = split(*data, seed)
    model = ConstrainedNNClassifier(
        constraint, bound, margin=None, pos_label=1, random_state=seed, **cutoff
    )
    predicted = model.fit(X, y, sensitive_features=sex).predict(X)
    gap = reference_gap(constraint, y, predicted, sex)
    predicted_test = model.predict(X_test)
    return {
        "met": gap <= bound and len(set(predicted)) > 1,
        "truthful": np.isclose(gap, model.gap_, equal_nan=True)
        and model.feasible_ == (gap <= bound),
        "train gap": gap,
        "test gap": reference_gap(constraint, y_test, predicted_test, sex_test),
        "test accuracy": np.mean(predicted_test == y_test),
    }


def summarise(runs, by):
    means = dict.fromkeys(["train gap", "test gap", "test accuracy"], "mean")
    table = runs.groupby(by, sort=False).agg(
        {"seed": "size", "met": "sum", "truthful": "sum", **means}
    )
    return table.rename(columns={"seed": "fits"}).reset_index()


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=3)
    args = arguments.parse_args()
    warnings.simplefilter("ignore")
    rows = []
    for name, cutoff in SETTINGS:
        data = load(args.data, name)
        title = ", ".join([name, *(f"{key}={value}" for key, value in cutoff.items())])
        for constraint, bound, seed in itertools.product(
            RATES, (0.01, 0.03, 0.1), range(args.seeds)
        ):
            setting = {"table": title, "criterion": constraint, "bound": bound, "seed": seed}
            rows.append(setting | run(data, constraint, bound, seed, cutoff))
    runs = pd.DataFrame(rows)
    print(runs[~runs["met"] | ~runs["truthful"]].to_string())
    report(args.output, "feasibility_by_table", summarise(runs, "table"))
    report(args.output, "feasibility_by_criterion", summarise(runs, ["criterion", "bound"]))


if __name__ == "__main__":
    main()
