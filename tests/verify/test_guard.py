"""A model that does not compute what its parameters imply gets no upper bound, on any region."""

import math

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier
from torch import nn

from skfairdro import WDROBoundEstimator, WDROBoundRegressor

MISREAD = "does not give the outputs"
REGIONS = {
    "balls": {},
    "boxes": {"feature_range": "observed", "category_cost": {"job": 1}},
    "levels alone": {"feature_scale": {}, "category_cost": {"job": 1}},
}


def fitted(final, n_classes=2):
    """The final estimator gets a column for each job, and then the two numbers."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(200, 2)), columns=["debt", "pay"])
    X["job"] = rng.choice(list("abc"), 200)
    merit = X["debt"] + (X["job"] == "b") + rng.normal(size=200)
    y = pd.qcut(merit, n_classes, labels=False) if n_classes else merit
    steps = make_column_transformer((OneHotEncoder(), ["job"]), remainder="passthrough")
    return make_pipeline(steps, final).fit(X, y), X, y


def refusal(model, X, y, region, **options):
    """Why the loss has no upper bound, or None if it has one."""
    kind = WDROBoundEstimator if hasattr(model, "classes_") else WDROBoundRegressor
    wrapper = kind(FrozenEstimator(model), 0, order=math.inf, **REGIONS[region], **options)
    loss = wrapper.fit(X, y).certify(X, y, 1, max_splits=0).loss
    assert (loss.upper == math.inf) == (loss.reason is not None)
    return loss.reason


def add_to(monkeypatch, kind, method, change):
    """Make every model of ``kind`` add ``change(inputs)`` to what ``method`` gives."""
    honest = getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda self, X: honest(self, X) + change(X))


@pytest.mark.parametrize("region", REGIONS)
@pytest.mark.parametrize(
    ("n_classes", "loss", "change"),
    [
        (2, "log_loss", 0.005),  # at most 0.00125 in probability
        (2, "hinge", -0.001),
        (6, "log_loss", [0, 0, 0, 0.005, 0, 0]),
        (6, "hinge", [0, 0, 0, 0, -0.002, 0]),
        (0, "absolute_error", 0.002),
    ],
)
def test_a_slight_change_of_one_output_is_noticed(n_classes, loss, change, region, monkeypatch):
    kind, method = (LogisticRegression, "decision_function") if n_classes else (Ridge, "predict")
    model, X, y = fitted(kind(), n_classes)
    assert refusal(model, X, y, region, loss=loss) is None
    add_to(monkeypatch, kind, method, lambda _: np.array(change))
    assert MISREAD in refusal(model, X, y, region, loss=loss)


@pytest.mark.parametrize("region", ["balls", "boxes"])
def test_a_change_far_from_every_row_is_noticed(region, monkeypatch):
    model, X, y = fitted(Ridge(), 0)
    add_to(monkeypatch, Ridge, "predict", lambda inputs: inputs[:, -1].clip(20) - 20)
    assert MISREAD in refusal(model, X, y, region)


@pytest.mark.parametrize("region", ["boxes", "levels alone"])
def test_a_change_at_a_level_that_no_row_has_is_noticed(region, monkeypatch):
    model, X, y = fitted(Ridge(), 0)
    wrapper = WDROBoundRegressor(FrozenEstimator(model), 0, order=math.inf, **REGIONS[region])
    rows = X["job"] != "c"
    wrapper.fit(X, y)
    add_to(monkeypatch, Ridge, "predict", lambda inputs: inputs[:, 2])
    loss = wrapper.certify(X[rows], y[rows], 1, max_splits=0).loss
    assert loss.upper == math.inf and MISREAD in loss.reason


@pytest.mark.parametrize("max_splits", [None, 50])
def test_a_patched_layer_is_noticed(max_splits, monkeypatch):
    X, y = np.linspace(-1, 1, 20)[:, None], np.arange(20) > 9
    module = nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1))
    for layer in (module[0], module[2]):
        layer.weight.data.fill_(1), layer.bias.data.fill_(-0.1)
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.clamp(min=0) * (x < 12))
    model = WDROBoundEstimator(module=module, max_epochs=0, order=math.inf).fit(X, y)
    loss = model.certify(X, y, 20, max_splits=max_splits).loss
    assert loss.upper == math.inf and MISREAD in loss.reason


def test_trees_whose_thresholds_are_off_by_a_hair_are_noticed(monkeypatch):
    model, X, y = fitted(GradientBoostingClassifier(n_estimators=5, random_state=0))
    assert refusal(model, X, y, "boxes") is None
    honest = GradientBoostingClassifier.decision_function
    monkeypatch.setattr(
        GradientBoostingClassifier, "decision_function", lambda self, X: honest(self, X + 1e-9)
    )
    assert MISREAD in refusal(model, X, y, "boxes")


@pytest.mark.parametrize("region", REGIONS)
@pytest.mark.parametrize("kind", [LogisticRegression, DecisionTreeClassifier])
def test_a_predict_that_ignores_the_scores_is_noticed(kind, region, monkeypatch):
    model, X, y = fitted(kind(random_state=0))
    monkeypatch.setattr(kind, "predict", lambda self, inputs: 1 * (inputs[:, -1] > 0))
    assert "does not predict the class" in refusal(model, X, y, region)


def test_a_reading_that_fails_on_boxes_is_not_used_to_try_the_points(monkeypatch):
    """No row has the level that is misread, so the reading passes on balls."""
    model, X, y = fitted(Ridge(), 0)
    X = X.assign(debt=X["debt"].round().astype(int))
    options = REGIONS["boxes"] | {"feature_scale": {"debt": 1}, "loss": "absolute_error"}
    wrapper = WDROBoundRegressor(FrozenEstimator(model), 0, order=math.inf, **options).fit(X, y)
    add_to(monkeypatch, Ridge, "predict", lambda inputs: 100 * inputs[:, 2])
    X = X[(X["job"] != "c") & (X["debt"] == 0)]
    y = model.predict(X)
    worst = model.predict(X.assign(job="c")) - y
    assert wrapper.certify(X, y, 1).loss.upper == pytest.approx(worst.mean())
