"""A smoothed fair model on Colorado and Adult: its bound, its accuracy, and an attack on it."""

import numpy as np
import pandas as pd
from _common import load_by_sex, parser, report, split

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier
from skfairdro.datasets import load_acs_income
from skfairdro.metrics import fairness_gap

BOUNDS = {"demographic_parity": 0.02, "equalized_odds": 0.05}
N_ATTACKED = 100
N_DIRECTIONS = 16


def n_changed(model, X, inflation):
    """Rows whose label loses its majority somewhere on the rim of the ball, times ``inflation``.

    The votes are on other draws than the certificates, and a loss must be beyond their error.
    """
    certificates = model.certify(X).query("not abstained")[:N_ATTACKED]
    rows = certificates.index.repeat(N_DIRECTIONS)
    angles = np.tile(np.arange(N_DIRECTIONS) * 2 * np.pi / N_DIRECTIONS, len(certificates))
    moved, radii = X.loc[rows].copy(), inflation * certificates["radius"][rows].to_numpy()
    for (name, unit), wave in zip(model.feature_scale_.items(), (np.cos, np.sin), strict=True):
        moved[name] = moved[name] + unit * radii * wave(angles)
    share = model.vote_shares(moved)[np.arange(len(rows)), certificates["label"][rows]]
    return rows[share < 0.5 - 3 * 0.5 / np.sqrt(model.n_samples)].nunique()


def measure(name, X, y, sex, units, constraint):
    X, X_test, y, y_test, sex, sex_test = split(X, y, sex, seed=0)
    fair = ConstrainedNNClassifier(
        constraint, BOUNDS[constraint], margin=None, module="mlp", random_state=0
    )
    model = SmoothedClassifier(fair, sigma=0.5, feature_scale=units, random_state=0)
    model.fit(X, y, sensitive_features=sex)
    predicted = model.predict(X_test)
    measured = {"constraint": constraint}
    return {
        "data": name,
        "criterion": constraint,
        "bound": BOUNDS[constraint],
        "training gap": fairness_gap(y, model.predict(X), sensitive_features=sex, **measured),
        "test gap": fairness_gap(y_test, predicted, sensitive_features=sex_test, **measured),
        "accuracy": np.mean(predicted == y_test),
        "unsmoothed": fair.fit(X, y, sensitive_features=sex).score(X_test, y_test),
        "certified at 0.5": model.certified_accuracy(X_test, y_test, 0.5),
        "broken": n_changed(model, X_test[:150], 1.0),
        "broken at 1.5 x": n_changed(model, X_test[:150], 1.5),
    }


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    acs = load_acs_income("CO")
    tables = [
        ("Colorado", acs.data, acs.target, acs.sensitive["SEX"], {"AGEP": 5, "WKHP": 10}),
        ("Adult", *load_by_sex(args.data, "adult"), {"age": 5, "hours-per-week": 10}),
    ]
    rows = [measure(*table, constraint) for table in tables for constraint in BOUNDS]
    report(args.output, "smoothing_fair", pd.DataFrame(rows))
