"""How often the audit's 95% intervals hold the population's figure, under survey weights."""

import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from _common import parser, report
from scipy.special import expit

from skfairdro import audit

RATES = ["selection_rate", "true_positive_rate", "false_positive_rate", "precision", "error_rate"]
# Each row's weight, from a normal variable that also raises its score.
DESIGNS = {
    "log-normal, spread 0.8": lambda z: np.exp(0.8 * z),
    "log-normal, spread 1.5": lambda z: np.exp(1.5 * z),
    "3% of rows weigh 20": lambda z: np.where(z > 1.88, 20.0, 1.0),
}


def audited(rng, n_rows, weigh):
    """The audit of a sample in which weights, groups, decisions and labels all go together."""
    z, group = rng.normal(size=n_rows), rng.random(n_rows) < 0.4
    score = expit(z + rng.normal(size=n_rows) - 1 - 0.5 * group)
    y, decided = rng.random(n_rows) < score, score > 0.5
    given = {"y": y, "y_pred": decided, "y_proba": score, "sample_weight": weigh(z)}
    run = partial(audit, sensitive_features=group, pos_label=True, **given)
    # The ratios need a fixed reference, and the gaps are to count both directions.
    return replace(run(reference_group=False), gaps=run().gaps)


def holds(found, truth, name):
    return (found[f"{name}_low"] <= truth[name]) & (truth[name] <= found[f"{name}_high"])


def coverage(reports, truth):
    """The share of intervals that hold, for the least often covered figure of each kind."""

    def least(table, names, rows=slice(None)):
        whole = getattr(truth, table)
        return min(
            np.mean([holds(getattr(r, table), whole, name)[rows] for r in reports], axis=0).min()
            for name in names
        )

    return {
        "effective rows": round(np.median([r.groups["effective_count"].sum() for r in reports])),
        "rate": least("groups", RATES),
        "impact ratio": least("groups", ["impact_ratio"]),
        "gap": least("gaps", ["gap"], truth.gaps["gap_low"].notna()),
        "AUC": least("groups", ["auc"]),
        "mean score": least("groups", ["mean_score"]),
    }


arguments = parser(__doc__)
arguments.add_argument("--samples", type=int, default=300)
args = arguments.parse_args()
warnings.simplefilter("ignore")
rng, rows = np.random.default_rng(0), []
for design, weigh in DESIGNS.items():
    truth = audited(rng, 2_000_000, weigh)
    for n_rows in (400, 4000):
        reports = [audited(rng, n_rows, weigh) for _ in range(args.samples)]
        rows.append({"weights": design, "rows": n_rows, **coverage(reports, truth)})
report(args.output, "audit_weights", pd.DataFrame(rows))
