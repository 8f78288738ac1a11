"""How often a report raises an alarm: on unshifted samples, and on shifted ones."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from _common import parser, read, report
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator

from skfairdro import ConstrainedNNClassifier, audit


def logged(rng, shifted, n_rows, n_groups=0, n_periods=0, repeats=1, spread=0.0):
    """True risks of about 20%. Under a shift, the outcome is 1.6 times as likely."""
    person = np.arange(n_rows) // repeats
    z, luck = rng.normal(size=(2, n_rows))[:, person], rng.random(n_rows)[person]
    risk = expit(z[0] - 1.6)
    return audit(
        y=luck < risk * (1.6 if shifted else 1),
        y_pred=risk > 0.3,
        y_proba=risk,
        sample_weight=np.exp(spread * (0.6 * z[0] + 0.8 * z[1])),
        groups=person,
        sensitive_features=rng.integers(n_groups, size=n_rows) if n_groups else None,
        period=rng.integers(n_periods, size=n_rows) if n_periods else None,
    )


def claims(rng, shifted):
    """Amounts that are zero in nine rows of ten. Under a shift, they double."""
    mean = rng.lognormal(0, 0.5, 5000)
    y = mean * 10 * (rng.random(5000) < 0.1) * rng.exponential(2 if shifted else 1, 5000)
    return audit(y=y, y_pred=mean, constraint="mean_parity", period=rng.integers(24, size=5000))


def fitted(rng, shifted, model):
    """A new fit on 300 rows each time. Under a shift, one input moves by 0.8 deviations."""
    X, new = rng.normal(size=(300, 2)), rng.normal(size=(3000, 2))
    new[:, 0] += 0.8 * shifted
    model.fit(X, rng.random(300) < expit(2 * X[:, 0] + X[:, 1] - 1))
    return audit(model, new, reference=X, max_explained_rows=0)


def later_calls(folder):
    """The alarms of a correction that was fitted on the earlier rows of bank_marketing."""
    frame = read(folder, "bank_marketing")
    X = frame.drop(columns=["y", "duration", "marital", "month", "day"])
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    early = np.random.default_rng(0).permutation(36_000)
    old = HistGradientBoostingClassifier(max_iter=40, max_depth=4, random_state=0)
    old.fit(X.iloc[early[:20_000]], frame["y"].iloc[early[:20_000]])
    model = ConstrainedNNClassifier(
        estimator=FrozenEstimator(old), selection_rate=0.3, pos_label="yes", random_state=0
    )

    def rows(at):
        return X.iloc[at], frame["y"].iloc[at]

    own = early[20_000:28_000]
    model.fit(*rows(own), sensitive_features=frame["marital"].iloc[own])
    for name, at in {"earlier": early[28_000:], "later": np.arange(36_000, len(X))}.items():
        given = {"sensitive_features": frame["marital"].iloc[at], "reference": X.iloc[own]}
        checks = audit(model, *rows(at), **given, max_explained_rows=0).checks
        whole = checks[checks["scope"] == "all rows"].reset_index().assign(rows=name)
        yield whole[["rows", "check", "expected", "value", "value_low", "value_high", "alarm"]]


NET = ConstrainedNNClassifier(
    None, selection_rate=0.3, hidden_layer_sizes=(), max_epochs=5, learning_rate=0.1, random_state=0
)
FOREST = RandomForestClassifier(20, random_state=0)
DESIGNS = {
    "1,000 rows": partial(logged, n_rows=1000),
    "3,000 rows, 12 groups": partial(logged, n_rows=3000, n_groups=12),
    "3,000 rows, 60 periods": partial(logged, n_rows=3000, n_periods=60),
    "3,000 rows, unequal weights, 12 periods": partial(logged, n_rows=3000, n_periods=12, spread=1),
    "1,000 people, 4 equal rows each, 12 periods": partial(
        logged, n_rows=4000, n_periods=12, repeats=4
    ),
    "5,000 skewed amounts, 24 periods": claims,
    "a net that selects 30% of 300 rows": partial(fitted, model=NET),
    "a forest that has memorised its reference": partial(fitted, model=FOREST),
}

arguments = parser(__doc__)
arguments.add_argument("--samples", type=int, default=60)
args = arguments.parse_args()
warnings.simplefilter("ignore")
rng, found = np.random.default_rng(1), []
for design, run in DESIGNS.items():
    found.append({"design": design})
    for name, n in {"unshifted": args.samples, "shifted": args.samples // 4}.items():
        alarmed = sum(len(run(rng, name == "shifted").alarms) > 0 for _ in range(n))
        found[-1][name] = f"{alarmed} of {n}"
report(args.output, "alarms", pd.DataFrame(found))
report(args.output, "alarms_bank", pd.concat(later_calls(args.data)))
