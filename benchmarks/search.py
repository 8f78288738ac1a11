"""The search for a fairer alternative on credit tables: a correction against a dropped column."""

import warnings

import numpy as np
import pandas as pd
from _common import parser, report
from _tables import load
from lightgbm import LGBMClassifier

from skfairdro import ConstrainedNNClassifier
from skfairdro.model_selection import fairness_frontier

MOST_ROWS = 24_000
BOUNDS = [0.02, 0.05, 0.08, 0.12]
# For each table: the favourable label, the share that is approved, and the loss on a bad approval.
TABLES = {"Give Me Some Credit": (0, 0.8, 8), "HMDA": (1, 0.7, 2), "German credit": (1, 0.7, 2)}


def search(folder, name):
    X, y, groups = (part[:MOST_ROWS] for part in load(folder, name))
    good, rate, loss = TABLES[name]

    def profit(model, X, y):
        return np.mean((model.predict(X) == good) * np.where(y == good, 1, -loss))

    incumbent = LGBMClassifier(n_estimators=60, num_leaves=15, n_jobs=1, verbose=-1)
    model = ConstrainedNNClassifier(
        estimator=incumbent, pos_label=good, selection_rate=rate, cv=3, random_state=1
    )
    options = {"bounds": BOUNDS, "drop": 3, "cv": 3, "scoring": {"profit": profit}}
    found = fairness_frontier(model, X, y, sensitive_features=groups, **options)
    own = pd.DataFrame([found.attrs["baseline"]])
    line = pd.concat([found[found["dropped"].isna()], own]).sort_values("gap")
    for row in found[found["dropped"].notna()].itertuples():
        yield {
            "Table": name,
            "Its gap": own["gap"].item(),
            "Its profit": own["profit"].item(),
            "Dropped": row.dropped,
            "Gap": row.gap,
            "Profit": row.profit,
            "Correction's profit": np.interp(row.gap, line["gap"], line["profit"]),
        }


def main():
    args = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    rows = [row for name in TABLES for row in search(args.data, name)]
    report(args.output, "search", pd.DataFrame(rows))


if __name__ == "__main__":
    main()
