"""A fair model trained robustly: the bound on the training rows, and the gap under a shift."""

import pandas as pd
from _common import load_by_sex, parser, report, split

from skfairdro import ConstrainedNNClassifier, WDROBoundEstimator
from skfairdro.datasets import load_acs_income

args = parser(__doc__).parse_args()
acs = load_acs_income()
tables = {
    "Colorado": (acs.data, acs.target, acs.sensitive["SEX"]),
    "Adult": load_by_sex(args.data, "adult"),
}
rows = []
for name, table in tables.items():
    X, X_test, y, y_test, sex, sex_test = split(*table, seed=0)
    for constraint, bound in [("demographic_parity", 0.02), ("equalized_odds", 0.03)]:
        for training in (None, "lipschitz"):
            fair = ConstrainedNNClassifier(
                constraint, bound, margin=None, module="mlp", random_state=0
            )
            model = WDROBoundEstimator(fair, feature_scale="std", training=training)
            model.fit(X, y, sensitive_features=sex)
            found = model.certify(
                X_test,
                y_test,
                0.01,
                sensitive_features=sex_test,
                constraint=constraint,
                per_group=True,
            )
            rows.append(
                {
                    "data": name,
                    "bound": f"{constraint} {bound}",
                    "training": training or "plain",
                    "feasible": model.feasible_,
                    "training gap": model.gap_,
                    "accuracy": 1 - found.error.empirical,
                    "test gap": found.gap.empirical,
                    "worst gap": f"{found.gap.lower:.3f} to {found.gap.upper:.3f}",
                    "worst loss": f"{found.loss.lower:.3f} to {found.loss.upper:.3f}",
                }
            )
report(args.output, "wdro_fair", pd.DataFrame(rows))
