"""A ten-point frontier against a fresh fit at each bound, in held-out accuracy."""

import _common
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from skfairdro import ConstrainedNNClassifier
from skfairdro.datasets import load_acs_income
from skfairdro.model_selection import fairness_frontier

BOUNDS = [0.005, 0.01, 0.02, 0.03, 0.04, 0.06, 0.08, 0.1, 0.15, 0.2]


def main():
    args = _common.parser(__doc__).parse_args()
    X, y, sensitive = (load_acs_income()[key] for key in ("data", "target", "sensitive"))
    four = sensitive.assign(RAC1P=sensitive["RAC1P"] == 1)
    cv = StratifiedKFold(3, shuffle=True, random_state=0)
    table = pd.DataFrame({"bound": BOUNDS})
    for name, constraint, groups in [
        ("parity, 2 groups", "demographic_parity", sensitive["SEX"]),
        ("parity, 4 groups", "demographic_parity", four),
        ("odds, 4 groups", "equalized_odds", four),
    ]:
        model = ConstrainedNNClassifier(constraint, margin=None, random_state=0)
        params = {"sensitive_features": groups}
        frontier = fairness_frontier(model, X, y, bounds=BOUNDS, cv=cv, **params)
        fresh = [
            (cross_val_predict(clone(model).set_params(bound=b), X, y, cv=cv, params=params) == y)
            for b in BOUNDS
        ]
        table[name] = 100 * (frontier["accuracy"] - [right.mean() for right in fresh])
        if name == "parity, 2 groups":
            _common.report(args.output, "frontier", frontier)
    _common.report(args.output, "frontier_accuracy", table, [".3f", "+.2f", "+.2f", "+.2f"])


if __name__ == "__main__":
    main()
