"""A new reader or a new region is one small part and one line, and changes nothing else."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.frozen import FrozenEstimator
from sklearn.neural_network import MLPClassifier

from skfairdro import WDROBoundEstimator
from skfairdro._verify import class_logits, readers
from skfairdro._verify.balls.lines import LinesView
from skfairdro._verify.network.relaxation import Intervals, Region, dot
from skfairdro._verify.network.stages import TANH, dense
from skfairdro._verify.readers.estimators import on_matrix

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
