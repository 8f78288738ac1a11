"""Each kind of extension takes one new part and one line that registers it."""

import math
import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.neural_network import MLPClassifier
from torch import nn

from skfairdro import (
    ConstrainedNNClassifier,
    SmoothedClassifier,
    WDROBoundEstimator,
    WDROBoundRegressor,
    audit,
)
from skfairdro._data.groups.arguments import GroupData
from skfairdro._models.stack import describe
from skfairdro._models.verdict import FairnessRequest
from skfairdro._verify import class_logits, readers
from skfairdro._verify.balls.lines import LinesView
from skfairdro._verify.network.relaxation import Intervals, Region, dot
from skfairdro._verify.network.stages import TANH, dense
from skfairdro._verify.readers.estimators import on_matrix
from skfairdro.fairness import _heads
from skfairdro.fairness._enforce import enforce
from skfairdro.fairness._task import FairnessTask
from skfairdro.fairness._verdict import full_verdict
from skfairdro.inspection._audit.layout import Block, tabulate
from skfairdro.inspection._audit.section import Section
from skfairdro.inspection._audit.sections import SECTIONS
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

    def features(self, table):
        return np.c_[table.values, np.ones(len(table))]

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
    assert full_verdict(task, net, table, net.predictions(table)).gap > 0.4
    net, measured = enforce(net, table, task, may_repair=True)
    means = pd.Series(net.predictions(table).predicted).groupby(group).mean()
    assert full_verdict(task, net, table, measured).gap == pytest.approx(np.ptp(means))
    assert 0.05 < np.ptp(means) <= 0.1


ROWS = np.random.default_rng(0).normal(size=(40, 2))
SQUARE = np.stack(np.meshgrid(*[np.linspace(-0.3, 0.3, 21)] * 2), -1).reshape(-1, 2)


def worst_error(model, y):
    """When every row may move by 0.3 in each column."""
    return np.any([model.predict(ROWS + move) != y for move in SQUARE], axis=0).mean()


class Wave(ClassifierMixin, BaseEstimator):
    """A model that no reader of the package knows."""

    def fit(self, X, y):
        self.classes_, self.n_features_in_ = np.unique(y), 2
        self.inner_, self.outer_ = np.array([[2.0, 1], [-1, 3]]), np.array([[1.5], [-1]])
        return self

    def decision_function(self, X):
        return (np.tanh(X @ self.inner_) @ self.outer_)[:, 0]

    def predict(self, X):
        return self.classes_[1 * (self.decision_function(X) > 0)]


def read_wave(opened):
    if type(model := opened.decider.model) is not Wave:
        return None
    stages = [dense(torch.tensor(model.inner_)), TANH, dense(torch.tensor(model.outer_))]
    return on_matrix(class_logits(stages, 1), 2)


@pytest.mark.parametrize("feature_range", [None, {0: (-9, 9), 1: (-9, 9)}], ids=["balls", "boxes"])
def test_a_new_reader_gives_upper_bounds_on_both_kinds_of_region(feature_range, monkeypatch):
    y = Wave().fit(ROWS, [0, 1]).predict(ROWS)
    moves = {"order": math.inf, "norm": math.inf, "feature_range": feature_range}
    model = WDROBoundEstimator(Wave(), 0.3, **moves).fit(ROWS, y)
    assert model.certify(ROWS, y, max_splits=0).error.upper == 1
    monkeypatch.setattr(readers, "READERS", [*readers.READERS, read_wave])
    certificate = model.certify(ROWS, y)
    assert 0 < worst_error(model, y) <= certificate.error.upper <= worst_error(model, y) + 0.1
    assert certificate.loss.lower <= certificate.loss.upper < math.inf


@dataclass(eq=False)
class Cubes(Region):
    """The cube around each ball, ranged by interval arithmetic."""

    radii: torch.Tensor
    movable: torch.Tensor | None
    norm: float

    def enclose(self):
        radius = self.radii[:, None].expand(-1, 2)
        return self.relaxation.forward(self.centres, Intervals(0 * radius, radius))

    def highest(self, planes):
        radius = self.radii[:, None].expand(-1, 2)
        tops = [plane.shift + plane.slack + dot(plane.weights.abs(), radius) for plane in planes]
        return torch.stack(tops).amin(0)


def test_a_new_region_bounds_the_nets_that_are_read(monkeypatch):
    y = 1 * (ROWS[:, 0] * ROWS[:, 1] > 0)
    net = MLPClassifier((9, 9), solver="lbfgs", alpha=0.3, max_iter=999, random_state=0).fit(
        ROWS, y
    )
    model = WDROBoundEstimator(FrozenEstimator(net), 0.3, order=math.inf, norm=math.inf).fit(
        ROWS, y
    )
    usual, steady = model.certify(ROWS, y), model.certify(ROWS, y, method="tuned")
    monkeypatch.setattr(LinesView, "region", Cubes)
    certificate = model.certify(ROWS, y)
    assert usual.loss.upper != certificate.loss.upper < steady.loss.upper
    assert worst_error(net, y) <= certificate.error.upper < 1


def compute(audit):
    missing = pd.DataFrame(audit.inputs.X).isna().mean()
    return {"missing": missing.rename_axis("column").to_frame("share")}


def findings(report):
    shares = report.details["missing"]["share"]
    yield f"Column “{shares.idxmax()}” is missing in {shares.max():.0%} of the rows."


def show(report):
    if (table := report.details.get("missing")) is not None:
        yield Block(
            "Missing cells", ["By column."], [tabulate(table, "column", table.index, table)]
        )


MISSING = Section(compute, lambda audit: audit.inputs.X is not None, findings=findings, show=show)


def test_a_new_section_is_computed_worded_shown_and_saved():
    X = pd.DataFrame({"age": [30, None] * 10, "hours": 40})
    logged = {"y_pred": [0, 1] * 10, "sensitive_features": ["f"] * 10 + ["m"] * 10}
    SECTIONS.append(MISSING)
    try:
        report = pickle.loads(pickle.dumps(audit(X=X, **logged)))
        assert report.findings[-1] == "Column “age” is missing in 50% of the rows."
        assert report.to_dict()["details"]["missing"][0] == {"column": "age", "share": 0.5}
        assert "Missing cells" in str(report) and "<h2>Missing cells</h2>" in report.to_html()
        assert "Missing cells" not in str(audit(**logged))
    finally:
        SECTIONS.remove(MISSING)
    assert "is missing in 50%" in str(report)  # a saved report needs none of the section's code
