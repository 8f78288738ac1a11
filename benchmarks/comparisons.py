"""Whether bounds by attribute, against a reference, in strata and on probabilities are met."""

import itertools
import warnings

import numpy as np
import pandas as pd
from _common import parser, report, split
from feasibility import RATES, load, summarise
from probabilities import surname_probabilities

from skfairdro import ConstrainedNNClassifier

# A second attribute and a stratum for each table, as conditions on its columns.
TABLES = {
    "colorado": ("AGEP >= 55", "WKHP >= 40"),
    "adult": ("age >= 55", "workclass == 'Private'"),
    "compas": ("age >= 45", "c_charge_degree == 'F'"),
    "dutch": ("country_birth != 1", "Marital_status == 2"),
    "law": ("fam_inc <= 2", "tier >= 4"),
    "german": ("age >= 45", "housing == 'A152'"),
}
CRITERIA = "demographic_parity equal_opportunity equalized_odds error_parity disparate_impact"
BOUND = 0.02
KINDS = "by attribute", "against a reference", "within strata", "all three", "probabilities"


def gap_by_hand(constraint, y, predicted, groups, reference=None):
    """From fairlearn's rates. A cell under 30 rows is left out, as the estimator leaves it out."""
    gaps = []
    for rate in RATES[constraint]:
        label = {"true_positive_rate": 1, "false_positive_rate": 0}.get(rate.__name__)
        enters = (y == label) | (label is None)
        large = [g for g in pd.unique(groups) if (enters & (groups == g)).sum() >= 30]
        sign = -1 if constraint == "error_parity" else 1
        rates = {g: sign * rate(y[groups == g], predicted[groups == g]) for g in large}
        if len(rates) > 1 and (reference is None or reference in rates):
            best, worst = rates.get(reference, max(rates.values())), min(rates.values())
            gaps.append(1 - worst / best if constraint == "disparate_impact" else best - worst)
    return max(gaps, default=0.0)


def estimate_by_hand(constraint, y, predicted, proba):
    """The larger of the weighted and the least-squares estimates."""
    values = (predicted != y if constraint == "error_parity" else predicted).astype(float)
    parts = {"equal_opportunity": [y == 1], "equalized_odds": [y == 1, y == 0]}
    estimates = [
        rates
        for rows in parts.get(constraint, [y >= 0])
        for rates in (
            values[rows] @ proba[rows] / proba[rows].sum(axis=0),
            np.linalg.lstsq(proba[rows], values[rows])[0],
        )
    ]
    ratio = constraint == "disparate_impact"
    return max(1 - rates.min() / rates.max() if ratio else np.ptp(rates) for rates in estimates)


def run(data, conditions, kind, constraint, bound):
    X, X_test, y, y_test, sex, sex_test = split(*data, 0)
    several = kind in ("by attribute", "all three")
    one_sided = kind in ("against a reference", "all three")
    stratified = kind in ("within strata", "all three")
    references = {"sex": y.groupby(sex, observed=True).mean().idxmax(), "other": False}

    def place(X, sex):
        groups = pd.DataFrame({"sex": sex, "other": X.eval(conditions[0])})
        if kind == "probabilities":
            rng = np.random.default_rng(len(X))
            proba = surname_probabilities(sex == references["sex"], 1.5, rng)
            return {"sensitive_proba": proba.set_axis(X.index)}
        strata = {"control_features": X.eval(conditions[1]).rename("stratum")} if stratified else {}
        return {"sensitive_features": groups if several else groups[["sex"]], **strata}

    def gap(X, y, sex):
        given, y, predicted = place(X, sex), y.to_numpy(), model.predict(X)
        if kind == "probabilities":
            return estimate_by_hand(constraint, y, predicted, given["sensitive_proba"].to_numpy())
        strata = np.asarray(given.get("control_features", np.zeros(len(y))))
        return max(
            gap_by_hand(constraint, y[rows], predicted[rows], groups.to_numpy()[rows], reference)
            for name, groups in given["sensitive_features"].items()
            for reference in [references[name] if one_sided else None]
            for rows in (strata == stratum for stratum in np.unique(strata))
        )

    names = list(references) if several else ["sex"]
    model = ConstrainedNNClassifier(
        constraint,
        dict.fromkeys(names, bound) if several else bound,
        margin=None,
        reference_group={name: references[name] for name in names} if one_sided else None,
        pos_label=1,
        random_state=0,
    ).fit(X, y, **place(X, sex))
    found = gap(X, y, sex)
    return {
        "met": found <= bound and len(set(model.predict(X))) > 1,
        "truthful": np.isclose(found, np.max(model.gap_)) and model.feasible_ == (found <= bound),
        "train gap": found,
        "test gap": gap(X_test, y_test, sex_test),
        "test accuracy": model.score(X_test, y_test),
    }


def main():
    args = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    rows = []
    for name, conditions in TABLES.items():
        data = load(args.data, name)
        for kind, constraint in itertools.product(KINDS, CRITERIA.split()):
            setting = {"table": name, "kind": kind, "criterion": constraint, "seed": 0}
            rows.append(setting | run(data, conditions, kind, constraint, BOUND))
    runs = pd.DataFrame(rows)
    print(runs[~runs["met"] | ~runs["truthful"]].to_string())
    report(args.output, "comparisons", summarise(runs, "kind"))


if __name__ == "__main__":
    main()
