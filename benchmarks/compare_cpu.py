"""The CPU time of fit, certify and audit, as a ratio to that of other checkouts of the package.

Each checkout runs the same calls in a process of its own, and they take turns.
"""

import json
import math
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pandas as pd
from _common import cpu_seconds, load_by_sex, parser, split
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator

from skfairdro import (
    ConstrainedNNClassifier,
    ConstrainedNNRegressor,
    SmoothedClassifier,
    WDROBoundEstimator,
    audit,
)


def jobs(data):
    """Each call by name, in an order in which a model is fitted before it is used."""
    X, new, y, y_new, sex, sex_new = split(*load_by_sex(data, "adult"), seed=0)
    X, new = (
        part.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
        for part in (X, new)
    )
    groups, seeded = {"sensitive_features": sex}, {"random_state": 0}
    trees = FrozenEstimator(HistGradientBoostingClassifier(max_iter=50, **seeded).fit(X, y))
    fair, plain, alm, corrected = (
        ConstrainedNNClassifier(pos_label=1, **seeded, **options)
        for options in (
            {},
            {"module": "mlp"},
            {"module": "mlp", "solver": "alm", "max_epochs": 3},
            {"estimator": trees},
        )
    )
    regressor = ConstrainedNNRegressor(bound=1, **seeded)
    unmargined = {"margin": None} if "margin" in fair.get_params() else {}
    given_rows = clone(fair).set_params(**unmargined)
    units = {"feature_scale": {"age": 5, "hours-per-week": 5}, **seeded}
    smoothed, robust = SmoothedClassifier(**units), WDROBoundEstimator(radius=0.1, **units)
    on_curves = WDROBoundEstimator(FrozenEstimator(fair), 0.1, **units)
    boxes = {"feature_range": "observed", "order": math.inf, **units}
    on_trees, on_net = (WDROBoundEstimator(m, 1, **boxes) for m in (trees, FrozenEstimator(plain)))

    def certify(model, n_rows, refit=True):
        rows, labels = new[:n_rows], y_new[:n_rows]
        model = model.fit(rows, labels) if refit else model
        model.certify(rows, labels, sensitive_features=sex_new[:n_rows])

    def report(model, **options):
        str(audit(model, new, y_new, sensitive_features=sex_new, pos_label=1, **options))

    return {
        "fit: default net": lambda: fair.fit(X, y, **groups),
        "fit: default net, no margin": lambda: given_rows.fit(X, y, **groups),
        "fit: plain net": lambda: plain.fit(X, y, **groups),
        "fit: published solver": lambda: alm.fit(X, y, **groups),
        "fit: correction": lambda: corrected.fit(new, y_new, sensitive_features=sex_new),
        "fit: regressor": lambda: regressor.fit(X.drop(columns="age"), X["age"], **groups),
        "fit: smoothed": lambda: smoothed.fit(X, y),
        "fit: robust": lambda: robust.fit(X, y),
        "certify: smoothed": lambda: smoothed.certify(new[:500]),
        "certify: plain net, balls": lambda: certify(robust, 2000, refit=False),
        "certify: default net, balls": lambda: certify(on_curves, 300),
        "certify: plain net, boxes": lambda: certify(on_net, 1000),
        "certify: trees, boxes": lambda: certify(on_trees, 1000),
        "audit: default net": lambda: report(fair),
        "audit: with baseline, drift and reasons": lambda: report(
            fair, baseline=trees, reference=X
        ),
        "audit: robust": lambda: report(robust, max_certified_rows=500),
    }


def timed(checkout, data):
    command = [sys.executable, __file__, "--data", data]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return json.loads(subprocess.check_output(command, env=environment))


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--against", type=Path, nargs="+", help="folders of other checkouts")
    arguments.add_argument("--repeats", type=int, default=3)
    args = arguments.parse_args()
    warnings.simplefilter("ignore")
    if not args.against:
        print(json.dumps({name: cpu_seconds(job) for name, job in jobs(args.data).items()}))
        return
    checkouts = {"here": Path(__file__).parents[1]} | {path.name: path for path in args.against}
    runs = [
        pd.DataFrame({name: timed(path.resolve(), args.data) for name, path in checkouts.items()})
        for _ in range(args.repeats)
    ]
    seconds = pd.concat(runs).groupby(level=0, sort=False).min()
    ratios = seconds.drop(columns="here").rdiv(seconds["here"], axis=0).add_prefix("ratio to ")
    print(seconds.join(ratios).to_markdown(floatfmt=".2f"))


if __name__ == "__main__":
    main()
