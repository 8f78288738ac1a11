"""Settings of the process neither reach our results nor are changed by our calls."""

import math
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from torch import nn

from skfairdro import (
    ConstrainedNNClassifier,
    SmoothedClassifier,
    WDROBoundEstimator,
    WDROBoundRegressor,
    to_onnx,
)
from skfairdro._utils.settings import full_precision
from skfairdro.model_selection import fairness_frontier

pytestmark = pytest.mark.filterwarnings("ignore")

QUICK = {"max_epochs": 2, "random_state": 0}
RNG = np.random.default_rng(0)
X, GROUP = RNG.normal(size=(200, 3)), RNG.integers(2, size=200)
Y = (X[:, 0] + GROUP + RNG.normal(size=200) > 0.5).astype(int)


def test_torchs_default_device_and_inference_mode_are_irrelevant():
    def answers():
        fair = ConstrainedNNClassifier(**QUICK).fit(X, Y, sensitive_features=GROUP)
        smoothed = SmoothedClassifier(module="curves", n_samples=20, **QUICK).fit(X, Y)
        robust = WDROBoundEstimator(**QUICK).fit(X, Y)
        regressor = WDROBoundRegressor(**QUICK).fit(X, X[:, 0])
        frontier = fairness_frontier(fair, X, Y, sensitive_features=GROUP, bounds=[0.1], cv=2)
        return [
            pickle.loads(pickle.dumps(fair)).predict_proba(X),
            smoothed.predict(X),
            smoothed.certify(X[:5], 100)["radius"],
            robust.certify(X[:20], Y[:20]).error.upper,
            robust.decision_radius(X[:2], max_splits=10)["lower"],
            regressor.certify(X[:20], X[:20, 0]).loss.upper,
            frontier["gap"],
            len(to_onnx(robust).graph.node),
        ]

    with torch.device("meta"), torch.inference_mode():
        elsewhere = answers()
    for found, expected in zip(elsewhere, answers(), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_device_without_float64_is_refused_by_name():
    class NoDoubles(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if (kwargs or {}).get("dtype") == torch.float64:
                raise TypeError("the framework doesn't support float64")
            return func(*args, **(kwargs or {}))

    with NoDoubles(), pytest.raises(ValueError, match="device='cpu' cannot compute in float64"):
        ConstrainedNNClassifier(None).fit(X, Y)


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


def precision():
    return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32


class Watched(nn.Linear):
    seen = frozenset()

    def forward(self, x):
        Watched.seen |= {precision()}
        return super().forward(x)


@pytest.mark.parametrize("kind", [SmoothedClassifier, WDROBoundEstimator])
def test_tf32_is_off_while_certifying_and_on_again_afterwards(kind, tf32):
    model = kind(module=Watched(3, 1), **QUICK).fit(X, Y)
    Watched.seen = frozenset()
    model.predict(X[:3])
    model.certify(X[:3], Y[:3]) if kind is WDROBoundEstimator else model.certify(X[:3], 100)
    assert Watched.seen == {("highest", False)} and precision() == ("medium", True)


def test_a_thread_that_leaves_does_not_restore_a_setting_under_another(tf32):
    entered, left = threading.Event(), threading.Event()

    def second():
        with full_precision():
            entered.set()
            left.wait(30)
            return precision()

    with ThreadPoolExecutor(1) as pool:
        with full_precision():
            inside = pool.submit(second)
            entered.wait(30)
        left.set()
    assert inside.result() == ("highest", False) and precision() == ("medium", True)


class Listening(LogisticRegression):
    filters = frozenset()

    def predict(self, X):
        Listening.filters |= {id(warnings.filters)}
        return super().predict(X)


@pytest.mark.parametrize("kind", [SmoothedClassifier, WDROBoundEstimator])
def test_the_warning_filters_are_never_swapped_while_a_model_is_asked(kind):
    """Two threads that each swapped them could restore each other's."""
    Listening.filters = frozenset()
    kind(Listening()).fit(X, Y).predict(X[:5])
    assert Listening.filters == {id(warnings.filters)}


@pytest.mark.parametrize("inner", [None, MLPClassifier((4,), max_iter=5, random_state=0)])
def test_the_box_search_holds_a_small_net_to_one_thread(inner):
    model = WDROBoundEstimator(inner, 0.5, order=math.inf, feature_range="observed").fit(X, Y)
    threads, before = set(), torch.get_num_threads()

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            threads.update([torch.get_num_threads()] * ("mm" in func.__name__))
            threads.update([torch.get_num_threads()] * ("matmul" in func.__name__))
            return func(*args, **(kwargs or {}))

    torch.set_num_threads(2)
    try:
        with Watch():
            model.certify(X[:5], Y[:5], max_splits=20)
        assert threads == {1} and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("solver", ["auto", "alm"])
def test_weights_that_are_not_contiguous_train_as_contiguous_ones_do(solver):
    def fit(layout):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        module[0].weight = nn.Parameter(layout(module[0].weight.detach()))
        model = ConstrainedNNClassifier(module=module, solver=solver, **QUICK)
        return model.fit(X, Y, sensitive_features=GROUP).predict_proba(X)

    np.testing.assert_allclose(fit(lambda w: w.T.contiguous().T), fit(lambda w: w), atol=1e-6)
