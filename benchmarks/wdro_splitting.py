"""How far splitting closes the brackets of boosting and of nets, and what it costs."""

import math
import time
import warnings

import pandas as pd
from _common import ACS_CATEGORIES, parser, report, split
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

from skfairdro import ConstrainedNNClassifier, WDROBoundEstimator
from skfairdro.datasets import load_acs_income

N_ROWS = 2000
FORM = {"feature_scale": {"AGEP": 5, "WKHP": 5}, "category_cost": {"MAR": 1}}
BALLS = [(1, 0.02), (1, 0.2), (math.inf, 1), (math.inf, 3)]
NUMBERS = [["AGEP"], ["AGEP", "WKHP"], ["AGEP", "WKHP", "SCHL"]]
LOSS_RADII = [0.01, 0.1]
UNSEEN = {"handle_unknown": "use_encoded_value", "unknown_value": math.nan}


def load(state):
    """The training rows and ``N_ROWS`` test rows, each as inputs, labels and sex."""
    acs = load_acs_income(state)
    parts = split(acs.data, acs.target, acs.sensitive["SEX"], seed=0)
    return parts[::2], [part[:N_ROWS] for part in parts[1::2]]


def boosting():
    """It takes at most 255 levels a column, so the rarest occupations share one."""
    encode = make_column_transformer(
        (OrdinalEncoder(max_categories=255, **UNSEEN), ACS_CATEGORIES), remainder="passthrough"
    )
    coded = list(range(len(ACS_CATEGORIES)))
    trees = HistGradientBoostingClassifier(categorical_features=coded, random_state=0)
    return make_pipeline(encode, trees)


def fair_models(X, y, sex):
    yield "boosting", boosting().fit(X, y)
    for name, estimator in (("default net", None), ("corrected boosting", boosting())):
        model = ConstrainedNNClassifier(estimator=estimator, margin=None, random_state=0)
        yield name, model.fit(X, y, sensitive_features=sex)


def plain_models(X, y):
    encode = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ACS_CATEGORIES),
        remainder=StandardScaler(),
    )
    perceptron = MLPClassifier((64, 32), early_stopping=True, random_state=0)
    yield 'module="mlp"', ConstrainedNNClassifier(None, module="mlp", random_state=0).fit(X, y)
    yield "MLPClassifier", make_pipeline(encode, perceptron).fit(X, y)


def certify(model, train, test, radius, order, with_gap=False, **moves):
    """The certificate of the test rows, and the CPU time that ``certify`` took."""
    bounds = WDROBoundEstimator(FrozenEstimator(model), radius=0, order=order, **moves)
    bounds.fit(*train[:2])
    start = time.process_time()
    certificate = bounds.certify(
        *test[:2], radius, sensitive_features=test[2] if with_gap else None
    )
    return certificate, time.process_time() - start


def rise_ratio(bracket):
    return (bracket.upper - bracket.empirical) / (bracket.lower - bracket.empirical)


def ends(bracket):
    return f"{bracket.lower:.4f} to {bracket.upper:.4f}"


def closing():
    train, test = load("CO")
    for name, model in fair_models(*train):
        for order, radius in BALLS:
            found, seconds = certify(
                model, train, test, radius, order, True, feature_range="observed", **FORM
            )
            yield {
                "model": name,
                "order": f"{order:g}",
                "radius": f"{radius:g}",
                "error": found.error.empirical,
                "worst error": ends(found.error),
                "gap": found.gap.empirical,
                "worst gap": ends(found.gap),
                "both closed": "yes" if found.error.closed and found.gap.closed else "no",
                "loss ratio": rise_ratio(found.loss),
                "seconds": f"{seconds:.1f}",
            }


def loss_ratios():
    for state in ("OK", "CO"):
        train, test = load(state)
        for name, model in plain_models(*train[:2]):
            for columns in NUMBERS:
                scale = train[0][columns].std().to_dict()
                for radius in LOSS_RADII:
                    ball = model, train, test, radius, 1
                    found, seconds = certify(*ball, feature_scale=scale, feature_range="observed")
                    free, _ = certify(*ball, feature_scale=scale)
                    yield {
                        "state": state,
                        "model": name,
                        "columns": len(columns),
                        "radius": f"{radius:g}",
                        "rise in error": found.error.lower - found.error.empirical,
                        "loss": found.loss.empirical,
                        "worst loss": ends(found.loss),
                        "ratio": rise_ratio(found.loss),
                        "seconds": f"{seconds:.1f}",
                        "ratio without ranges": rise_ratio(free.loss),
                    }


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    for name, rows in (("closing", closing), ("loss", loss_ratios)):
        table = pd.DataFrame(rows())
        formats = [{"seconds": ".1f", "order": "g", "radius": "g"}.get(c, ".3f") for c in table]
        report(args.output, f"wdro_splitting_{name}", table, formats)
