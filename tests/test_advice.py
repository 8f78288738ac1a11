"""Messages name the real cause, and their advice can be followed on the estimator at hand."""

import re
import warnings
from functools import partial

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.dummy import DummyClassifier
from sklearn.frozen import FrozenEstimator
from torch import nn, optim

from skfairdro import (
    ConstrainedNNClassifier,
    ConstrainedNNRegressor,
    SmoothedClassifier,
    WDROBoundEstimator,
    WDROBoundRegressor,
)
from skfairdro.fairness.solvers import Ghost

RNG = np.random.default_rng(0)
X, GROUP = RNG.normal(size=(200, 2)), np.arange(200) % 2
EVEN, RARE = (X[:, 0] > 0) * 1, (np.arange(200) < 8) * 1
QUICK = {"max_epochs": 3, "batch_size": 50, "random_state": 0, "module": "mlp"}
fair = partial(ConstrainedNNClassifier, **QUICK)
smoothed = partial(SmoothedClassifier, n_samples=200)
FIVE = [
    fair(),
    ConstrainedNNRegressor(**QUICK),
    smoothed(**QUICK),
    WDROBoundEstimator(**QUICK),
    WDROBoundRegressor(**QUICK),
]
PARAMETERS = {name for model in FIVE for name in model.get_params()}
OTHER_VALUES = {
    **dict.fromkeys(["learning_rate", "lr", "tau", "gamma"], 1e-3),
    **dict.fromkeys(["threshold", "selection_rate", "bound"], 0.3),
    **dict.fromkeys(["max_epochs", "min_group_size"], 2),
    "class_weight": "balanced",
    "repair": True,
    "feature_scale": "std",
}


def said(model, X, y):
    groups = {} if isinstance(model, WDROBoundRegressor) else {"sensitive_features": GROUP}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            clone(model).fit(X, y, **groups)
        except ValueError as error:
            return f"Error: {error}"
    return " ".join(str(each.message) for each in caught)


def advice(message):
    """The parameters that a message tells the user to change."""
    clauses = re.findall(r"(?i:set|lower|raise|loosen|change) ([^.;()]+)", message)
    words = {word for clause in clauses for word in re.findall(r"\w+", clause)}
    return {word for word in words if word in PARAMETERS or "__" in word}


def follow(model, message, y):
    for name in advice(message):
        changed = clone(model).set_params(**{name: OTHER_VALUES[name.split("__")[-1]]})
        assert not re.match("Error: (?!Training diverged)", said(changed, X, y)), name


def with_(model, **params):
    return clone(model).set_params(**params)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        *[(with_(model, learning_rate=1e20), "learning_rate") for model in FIVE],
        (fair(optimizer=optim.SGD, optimizer__lr=1e20), "optimizer__lr"),
        (fair(solver="alm").set_params(solver__tau=1e20), "solver__tau"),
        (fair(solver="pbm", learning_rate=1e20), "learning_rate"),
        (smoothed(fair(learning_rate=1e20)), "estimator__learning_rate"),
        (
            WDROBoundRegressor(ConstrainedNNRegressor(None, learning_rate=1e20, **QUICK)),
            "estimator__learning_rate",
        ),
        (
            WDROBoundEstimator(fair(solver="switching").set_params(solver__tau=1e20, bound=1)),
            "estimator__solver__tau",
        ),
    ],
)
def test_divergence_names_the_step_size_in_use(model, expected):
    message = said(model, X, EVEN)
    assert "diverged" in message and advice(message) == {expected} and "scale" not in message
    follow(model, message, EVEN)


def test_ghost_is_told_to_lower_gamma():
    assert advice(said(fair(solver=Ghost(tau=1e-30, beta=1e30), bound=1), X, EVEN)) == {
        "solver__gamma"
    }
    assert "solver__gamma" in said(fair(solver="ghost", learning_rate=0.1), X, EVEN)


CUTS = {"threshold", "selection_rate"}
MAJORITY = DummyClassifier().fit(X, RARE)


@pytest.mark.parametrize(
    ("model", "y", "expected"),
    [
        (fair(None), RARE, {*CUTS, "class_weight"}),
        (fair(None, threshold=0.9), RARE, {"threshold", "class_weight"}),
        (fair(None), RARE * (1 + GROUP), {"class_weight"}),
        (fair(None, estimator=FrozenEstimator(MAJORITY)), RARE, CUTS),
        (smoothed(**QUICK, sigma=0.1), RARE, {"class_weight"}),
        (smoothed(FrozenEstimator(MAJORITY), sigma=0.1), RARE, set()),
        (WDROBoundEstimator(**QUICK), RARE, set()),
        (
            WDROBoundEstimator(fair(None)),
            RARE,
            {f"estimator__{n}" for n in (*CUTS, "class_weight")},
        ),
    ],
)
def test_the_advice_for_a_rare_class_can_be_followed(model, y, expected):
    message = said(model, X, y)
    assert "a class is rare" in message and advice(message) == expected
    follow(model, message, y)


def test_a_missed_bound_under_a_wrapper_names_the_parameters_of_its_estimator():
    model = WDROBoundEstimator(fair(bound=0.001, margin=None, repair=False))
    assert advice(said(model, X + GROUP[:, None], EVEN)) == {"estimator__repair"}


@pytest.mark.parametrize("model", [*FIVE, fair(solver="switching")])
def test_a_collapse_on_unscaled_inputs_names_them_and_no_idle_bound(model):
    loose = {"bound": 1 if isinstance(model, ConstrainedNNClassifier) else 1e9}
    model = with_(model, module=nn.Linear, **loose if "bound" in model.get_params() else {})
    message = said(model, np.add(X, [0, 1e4]), EVEN)
    assert "unscaled, and column 1 has values of about 1e+04" in message
    assert "too tight" not in message and "rare" not in message
