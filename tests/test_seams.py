"""Each kind of extension takes one new class and one line that registers it."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.tree import DecisionTreeClassifier
from torch import nn

from skfairdro import (
    ConstrainedNNClassifier,
    SmoothedClassifier,
    WDROBoundEstimator,
    WDROBoundRegressor,
)
from skfairdro._data.groups.comparisons import GroupData
from skfairdro._models.info import describe
from skfairdro._models.verdict import FairnessRequest
from skfairdro._verify.balls import provers
from skfairdro._verify.balls.view import ModelView
from skfairdro._verify.readers.modules import Uncertifiable
from skfairdro.fairness import _heads
from skfairdro.fairness._enforce import enforce
from skfairdro.fairness._task import FairnessTask
from skfairdro.metrics import MeanCriterion, fairness_gap
from skfairdro.networks._architecture import BuiltIn
from skfairdro.networks._build import ARCHITECTURES
from skfairdro.networks._tabular import InputLayer, linear_layer


class Squashed(BuiltIn):
    """Its logits are not linear in its last linear layer."""

    @staticmethod
    def build(spec, generator):
        stem = InputLayer(spec["n_numeric"], sum(spec["level_counts"]), 8, generator)
        last = linear_layer(8, spec["n_outputs"], generator)
        return stem, nn.Sequential(nn.Tanh(), last, nn.Softshrink(0.3))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_new_architecture_fits_saves_votes_and_reports_its_true_gap(people, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "squashed", Squashed)
    X, y, group = people
    model = ConstrainedNNClassifier(bound=0.004, module="squashed", max_epochs=8, random_state=0)
    model = pickle.loads(pickle.dumps(model.fit(X, y, sensitive_features=group)))
    assert model.gap_ == fairness_gap(y, model.predict(X), sensitive_features=group)
    assert SmoothedClassifier(FrozenEstimator(model)).fit(X, y).certify(X[:9], 200).radius.any()
    assert "Softshrink" in WDROBoundEstimator(FrozenEstimator(model)).fit(X[:50], y[:50]).reason_


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([0.06, 0.2, -11.0], dtype=torch.float64))

    def forward(self, x):
        return x @ self.weight[:2] + self.weight[2]


class WeightedHead(_heads.Head):
    def applies(self):
        return isinstance(self.net.module, Weighted)

    def features(self):
        return np.c_[self.table.values, np.ones(len(self.table))]

    def move(self, net, change):
        net.module.weight += change[:, 0]


def test_a_new_head_is_repaired(people, monkeypatch):
    X, y, group = people
    model = ConstrainedNNClassifier(bound=0.02, module=Weighted(), max_epochs=0)
    with pytest.warns(ConvergenceWarning):
        assert not model.fit(X[["age", "hours"]], y, sensitive_features=group).feasible_
    monkeypatch.setattr(_heads, "HEADS", [*_heads.HEADS, WeightedHead])
    assert model.fit(X[["age", "hours"]], y, sensitive_features=group).feasible_


class MeanPrediction(MeanCriterion):
    name = "mean_prediction"

    def row_values(self, y, proba):
        return proba[:, 0]

    def row_slopes(self, y, proba):
        return np.ones_like(proba)


def test_a_regression_criterion_is_measured_and_repaired(people):
    X, _, group = people
    pay = (X["hours"] + 0.2 * X["age"]).to_numpy() / 10
    net = describe(WDROBoundRegressor(training=None, max_epochs=9, random_state=0).fit(X, pay)).net
    request = FairnessRequest(MeanPrediction(), 0.1)
    task = FairnessTask.read(request, X, pay, np.ones(len(X)), None, GroupData(group))
    table = net.encoder.transform(X)
    assert task.verdict(net, table, net.predictions(table)).gap > 0.4
    net, measured = enforce(net, table, task, may_repair=True)
    means = pd.Series(net.predictions(table).predicted).groupby(group).mean()
    assert task.verdict(net, table, measured).gap == pytest.approx(np.ptp(means))
    assert 0.05 < np.ptp(means) <= 0.1


class StumpView(ModelView):
    """A tree of one split has no gradient and no Lipschitz constant."""

    def bound(self, rows, radii, directions, norm, method="auto"):
        ends = [self.logits(rows, np.c_[sign * np.asarray(radii)]).numpy() for sign in (-1, 1)]
        return np.max([end @ np.transpose(directions) for end in ends], axis=0)


class Stump(DecisionTreeClassifier):
    """A model that no prover of the package reads."""


def prove_stump(view, decider, traced):
    if type(decider.model) is not Stump:
        raise Uncertifiable("not a tree")
    return StumpView(**vars(view))


def test_a_new_prover_gives_upper_bounds(people, monkeypatch):
    X, y = people[0][["hours"]][:200], people[1][:200]
    model = WDROBoundEstimator(Stump(max_depth=1), 2.2, order=np.inf).fit(X, y)
    assert model.certify(X, y).error.upper == 1
    monkeypatch.setattr(provers, "PROVERS", [*provers.PROVERS, prove_stump])
    certificate = model.certify(X, y)
    worst = np.mean((model.predict(X - 2.2) != y) | (model.predict(X + 2.2) != y))
    assert certificate.error.upper == pytest.approx(worst) and certificate.error.empirical < worst
    assert certificate.loss.lower <= certificate.loss.upper < np.inf
