"""A criterion that is written in torch, against the built-in ones."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from torch.nn import functional as F

from skfairdro import ConstrainedNNClassifier, ConstrainedNNRegressor, audit
from skfairdro.fairness.solvers import SOLVERS
from skfairdro.metrics import LossParity, MeanCriterion, MeanParity, fairness_gap, fairness_scorer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RNG = np.random.default_rng(0)
GROUP = RNG.integers(2, size=300)
X = RNG.normal(size=(300, 2))
NUMBER = X[:, 0] + GROUP * (1 + 2 * RNG.normal(size=300))
BY = {"sensitive_features": GROUP}


class TorchLoss(MeanCriterion):
    def forward(self, y, proba):
        return F.nll_loss(proba.log(), y, reduction="none")


class TorchResidual(MeanCriterion):
    def forward(self, y, proba):
        return proba[:, 0] - y


class Given(MeanCriterion):
    def __init__(self, function):
        self.function, self.costs = function, torch.ones(2)

    def forward(self, y, proba):
        return self.function(proba[:, 1])


@pytest.mark.parametrize("n_classes", [2, 4])
def test_values_and_slopes_are_the_hand_written_ones_also_where_a_class_is_certain(n_classes):
    rng = np.random.default_rng(0)
    proba = softmax(rng.normal(size=(50, n_classes)) * np.logspace(-1, 4, 50)[:, None], axis=1)
    y = rng.integers(n_classes, size=50)
    with torch.no_grad():
        assert_allclose(
            TorchLoss().row_slopes(y, proba), LossParity().row_slopes(y, proba), atol=1e-9
        )
    assert_allclose(TorchLoss().row_values(y, proba), LossParity().row_values(y, proba), atol=1e-9)


@pytest.mark.parametrize("solver", ["auto", *SOLVERS])
def test_every_solver_trains_and_repairs_as_under_the_built_in_one(solver):
    model = ConstrainedNNClassifier("loss_parity", 0.02, margin=None, solver=solver, module="mlp")
    model.set_params(max_epochs=3, random_state=0).fit(X, NUMBER > 0, **BY)
    own = clone(model).set_params(constraint=TorchLoss()).fit(X, NUMBER > 0, **BY)
    assert_allclose(own.predict_proba(X), model.predict_proba(X), atol=1e-4)
    assert own.feasible_ and own.history_["gap"].nunique() == 3


def test_a_regressor_keeps_its_bound():
    rows = np.column_stack([X, GROUP + RNG.normal(size=300) / 2])
    model = ConstrainedNNRegressor(TorchResidual(), 0.02, margin=None, max_epochs=9, random_state=0)
    residuals = model.fit(rows, NUMBER, **BY).predict(rows) - NUMBER
    assert model.gap_ == pytest.approx(np.ptp([residuals[g == GROUP].mean() for g in (0, 1)]))
    assert model.feasible_ and model.history_["gap"][0] > 0.2


def test_metrics_scorers_and_the_report_agree_with_the_built_in_one():
    y = NUMBER > 0
    model = LogisticRegression().fit(X, y)
    expected = fairness_gap(y, model.predict_proba(X), constraint="loss_parity", **BY)
    gaps = [
        fairness_gap(y, model.predict_proba(X), constraint=TorchLoss(), **BY),
        -fairness_scorer(TorchLoss())(model, X, y, **BY),
        audit(model, X, y, constraint=TorchLoss(), bound=0.1, **BY).verdicts["gap"].max(),
    ]
    assert_allclose(gaps, expected)
    assert clone(Given(torch.square), safe=False) == Given(torch.square) != Given(torch.exp)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.mean, "one value a row"),
        (lambda p: (p > 0.5).double(), "no gradient.*RateCriterion"),
        (lambda p: p - p.mean(), "its own row alone"),
    ],
)
def test_a_criterion_that_cannot_be_kept_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        ConstrainedNNClassifier(Given(function), max_epochs=1).fit(X, NUMBER > 0, **BY)


class Distance:
    def forward(self, y, proba):
        return (proba[:, 0] - y).abs()


@pytest.mark.parametrize("base", [MeanCriterion, LossParity, MeanParity])
@pytest.mark.parametrize("mixed_in", [False, True])
def test_the_verdict_is_on_the_forward_whichever_criterion_it_extends(base, mixed_in):
    parts = ((Distance, base), {}) if mixed_in else ((base,), {"forward": Distance.forward})
    criterion = type("Mine", *parts)()
    assert criterion.name == "Mine" and criterion.needs_labels
    model = ConstrainedNNRegressor(criterion, 9, margin=None, module="mlp", max_epochs=1)
    errors = np.abs(model.set_params(random_state=0).fit(X, NUMBER, **BY).predict(X) - NUMBER)
    assert model.gap_ == pytest.approx(np.ptp([errors[g == GROUP].mean() for g in (0, 1)]))


def test_a_forward_that_gives_nan_is_blamed_and_not_the_learning_rate():
    criterion = Given(lambda p: (p - 0.5).sqrt())
    model = ConstrainedNNClassifier(criterion, module="mlp", max_epochs=3, random_state=0)
    with pytest.raises(ValueError, match=r"forward of Given .* NaN"):
        model.fit(X, NUMBER > 0, **BY)
