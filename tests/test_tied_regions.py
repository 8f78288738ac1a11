"""Nets that are tied on a whole region, where only rounding decides, get no false certificate."""

import math

import numpy as np
import pytest
import torch
from sklearn.frozen import FrozenEstimator
from torch import nn

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def net(first, first_bias, last, last_bias, activation=nn.ReLU):
    def linear(weight, bias):
        layer = nn.Linear(*np.shape(weight)[::-1])
        layer.weight.data, layer.bias.data = torch.Tensor(np.array(weight)), torch.Tensor(bias)
        return layer

    return nn.Sequential(linear(first, first_bias), activation(), linear(last, last_bias))


TIED = {
    "terms cancel": lambda: net([[1, 0], [1, 0]], [3, 2], [[1, -1]], [-1]),
    "terms cancel in float64": lambda: net(
        [[1.25, 0], [1.5, 0], [0.25, 0]], [0, 0, 0], [[-1, 1, -1]], [0], nn.LeakyReLU
    ).double(),
    "roundings add up": lambda: net(
        [[0.3, 0.7]] * 1024, [-13.5] * 1024, [[0.1] * 512 + [-0.1] * 512, [0] * 1024], [0, 0]
    ),
    "weights underflow": lambda: net(
        [[0.3, 0.7], [0.9, -0.2]] * 8, np.linspace(-14, -12, 16), [np.sin(range(16)) * 1e-42], [0]
    ),
}


@pytest.mark.parametrize("name", TIED)
def test_rows_that_nearly_coincide_get_no_radii_with_other_labels(name):
    rng = np.random.default_rng(1)
    X, y = 5.5 + rng.normal(size=(60, 2)), np.arange(60) % 2
    model = SmoothedClassifier(module=TIED[name](), max_epochs=0, random_state=0).fit(X, y)
    certificates = model.certify(5.5 + 1e-3 * rng.normal(size=(60, 2)), 1000)
    assert certificates.loc[certificates["radius"] > 0.02, "label"].nunique() <= 1


@pytest.mark.parametrize("moves", [{}, {"feature_range": "observed"}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("selection_rate", [None, 0.3])
def test_no_decision_that_rounding_can_change_is_proved(selection_rate, dtype, moves):
    rng = np.random.default_rng(0)
    X, y = 5 + rng.normal(size=(24, 2)) / 2, np.arange(24) % 2
    module = net([[0.3, 0.7], [0.3, 0.7]], [0, -1], [[0.7, -0.7]], [-0.7]).to(dtype)
    base = ConstrainedNNClassifier(None, module=module, max_epochs=0, selection_rate=selection_rate)
    model = WDROBoundEstimator(FrozenEstimator(base.fit(X, y)), 0.01, order=math.inf, **moves)
    decided, flips = model.fit(X, y).predict(X), np.zeros(24, dtype=bool)
    for _ in range(100):
        moved = np.clip(X + rng.uniform(-1e-3, 1e-3, X.shape), X.min(axis=0), X.max(axis=0))
        flips |= model.predict(moved) != decided
    budget = {"max_splits": 200} if moves else {}
    assert model.certify(X, decided, **budget).error.upper >= flips.mean() - 1e-12
    assert (model.decision_radius(X, **budget)["lower"][flips] <= 2e-3).all()
