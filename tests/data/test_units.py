"""``feature_scale="auto"``: what it measures, and for which models."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from torch import nn

from skfairdro import (
    ConstrainedNNClassifier,
    SmoothedClassifier,
    WDROBoundEstimator,
    WDROBoundRegressor,
)
from skfairdro.wdro import estimate_radius, profile_radius

pytestmark = pytest.mark.filterwarnings("ignore:The model (is|predicts)")
ROBUST = [SmoothedClassifier, WDROBoundEstimator]


def units(X, sample_weight=None):
    y = np.arange(X.shape[0]) % 2
    model = SmoothedClassifier(max_epochs=0, n_samples=1).fit(X, y, sample_weight)
    return np.array(list(model.feature_scale_.values()))


def raw_table(n_rows):
    z = np.random.default_rng(0).normal(size=(n_rows, 2))
    X = pd.DataFrame({"rate": 0.05 + 0.01 * z[:, 0], "income": 50_000 + 15_000 * z[:, 1]})
    return X, (z @ [1.5, 1] > 0).astype(int)


def columns(n_rows):
    """Normal, uniform, a rare flag, and a count that is mostly zero."""
    rng = np.random.default_rng(0)
    normal, flag = rng.normal(40, 12, n_rows), rng.random(n_rows) < 0.03
    return np.c_[normal, rng.random(n_rows) / 1000, flag, rng.poisson(0.2, n_rows)]


@pytest.mark.parametrize("n_rows", [1000, 40_000])
def test_the_unit_is_the_standard_deviation_without_the_outliers(n_rows):
    X = columns(n_rows)
    np.testing.assert_allclose(units(X), X.std(axis=0), rtol=0.01)
    spoilt = X.copy()
    spoilt[::20, 0], spoilt[::9, 1], spoilt[::100, 3] = 999_999, -1, 98
    spoilt[1::7] = np.nan
    np.testing.assert_allclose(units(spoilt), X.std(axis=0), rtol=0.06)
    np.testing.assert_allclose(units(sparse.csr_array(spoilt)), units(spoilt), rtol=1e-12)


def test_weights_count_as_repeated_rows():
    X = columns(600)
    X[::20, 0] = 999_999
    weight = np.random.default_rng(1).integers(0, 3, 600) + 9 * (X[:, 1] > 8e-4)
    repeated = units(X.repeat(weight, axis=0))
    for rows in (X, sparse.csr_array(X)):
        np.testing.assert_allclose(units(rows, weight / 7), repeated, rtol=1e-9)
    assert not np.allclose(repeated, units(X), rtol=0.05)


def test_a_unit_is_never_zero_and_never_tells_one_persons_value():
    X = np.zeros((200, 4))
    X[:, 1], X[:, 2] = 7, np.nan
    X[3, 3] = 61_234
    assert units(X).tolist() == [1, 1, 1, 10_000]


@pytest.mark.parametrize("kind", ROBUST)
def test_the_defaults_learn_a_raw_table_and_follow_its_units(kind):
    X, y = raw_table(400)
    model = kind(max_epochs=20, random_state=0).fit(X[:300], y[:300])
    assert model.score(X[300:], y[300:]) > 0.93
    other = kind(max_epochs=20, random_state=0).fit(X[:300] * [128, 1 / 1024], y[:300])
    np.testing.assert_allclose(
        other.predict_proba(X[300:] * [128, 1 / 1024]), model.predict_proba(X[300:]), atol=1e-9
    )


@pytest.mark.parametrize("kind", ROBUST)
def test_only_a_built_in_net_that_the_fit_trains_has_other_units_than_raw_ones(kind):
    X, y = raw_table(60)
    X["income"] /= 5000

    def net(**options):
        return ConstrainedNNClassifier(None, module="mlp", max_epochs=1).set_params(**options)

    own = kind(max_epochs=1).fit(X, y)
    assert own.feature_scale_ == pytest.approx(X.std(ddof=0).to_dict())
    around = kind(net()).fit(X, y)
    assert around.feature_scale_ == own.feature_scale_
    for model in (
        kind(module=nn.Linear(2, 1), max_epochs=1),
        kind(net(module=nn.Linear(2, 1))),
        kind(FrozenEstimator(around.estimator_)),
        kind(LogisticRegression()),
        kind(make_pipeline(net())),
        kind(max_epochs=1, feature_scale=None),
    ):
        assert model.fit(X, y).feature_scale_ == {"rate": 1, "income": 1}


def test_the_units_stay_through_a_warm_start_and_saving():
    X, y = raw_table(60)
    model = WDROBoundRegressor(max_epochs=1, warm_start=True).fit(X, y)
    first = model.feature_scale_
    assert first == pytest.approx(X.std(ddof=0).to_dict())
    assert pickle.loads(pickle.dumps(model.fit(X * 2, y))).feature_scale_ == first


def test_radii_are_estimated_in_the_default_units():
    X, y = raw_table(60)
    model = WDROBoundEstimator(max_epochs=1).fit(X, y)
    with pytest.warns(UserWarning, match="Any other model is certified in raw units"):
        assert profile_radius(X) == profile_radius(X, feature_scale=model.feature_scale_)
    with warnings.catch_warnings(action="error"):
        assert profile_radius(X / X.std()) == pytest.approx(profile_radius(X, feature_scale="auto"))
    pytest.importorskip("ot")
    with pytest.warns(UserWarning, match="feature_scale=model.feature_scale_"):
        assert estimate_radius(X, X).scale == model.feature_scale_


def test_every_certificate_prints_its_units():
    X, y = raw_table(60)
    units = {"feature_scale": {"rate": 0.01, "income": 15_000}, "max_epochs": 1}
    smoothed, robust = (kind(**units).fit(X, y) for kind in ROBUST)
    for shown in (
        smoothed.certify(X, 100),
        smoothed.class_certified_accuracy(X, y, 0.1, 100),
        smoothed.worst_class_report(X, y, 0.1, 100),
        robust.decision_radius(X[:2], max_splits=0),
        robust.certify(X[:5], y[:5], radius=1),
    ):
        for text in (str(shown), getattr(shown, "_repr_html_", shown.__repr__)()):
            assert "0.01 in rate" in text and "15,000 in income" in text
