"""Models that compute in float32, on a column so far from zero that their outputs are coarse."""

import math

import numpy as np
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge

from skfairdro import ConstrainedNNClassifier, WDROBoundEstimator, WDROBoundRegressor

OFFSET = 1000


def off_centre(model, n_rows):
    """A linear model in float32, its rows and labels, and its outputs in exact arithmetic."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 2)).astype(np.float32)
    y = 1 * (X.sum(axis=1) + rng.normal(size=n_rows) > 0)
    model.fit(X, y)
    model.intercept_ = np.float32(model.intercept_ - OFFSET * model.coef_[..., 1])
    X[:, 1] += OFFSET
    return model, X, y, X.astype(np.float64) @ model.coef_.ravel() + model.intercept_


@pytest.mark.parametrize("feature_range", [None, {0: (-9, 9)}], ids=["free", "range"])
@pytest.mark.parametrize("corrected", [False, True])
def test_a_decision_radius_stops_short_of_where_rounding_decides(corrected, feature_range):
    model, X, y, _ = off_centre(LogisticRegression(), 200)
    if corrected:
        options = {"module": "mlp", "hidden_layer_sizes": (3,), "max_epochs": 1, "random_state": 0}
        model = ConstrainedNNClassifier(None, estimator=FrozenEstimator(model), **options).fit(X, y)
    moves = {"feature_scale": {0: 1}, "feature_range": feature_range}
    wrapper = WDROBoundEstimator(FrozenEstimator(model), 0, **moves).fit(X, y)

    # The model rises with the first column, so bisection finds where each decision changes.
    own, far = model.predict(X), np.where(model.predict(X), -9, 9).astype(np.float32)
    near = X[:, 0]
    for _ in range(40):
        middle = (near + far) / 2
        same = model.predict(np.column_stack([middle, X[:, 1]])) == own
        near, far = np.where(same, middle, near), np.where(same, far, middle)
    distance = np.abs(far.astype(np.float64) - X[:, 0])
    rows = np.flatnonzero((distance > 1) & (distance < 1.6))
    proved = wrapper.decision_radius(X[rows], max_splits=2000)["lower"]
    assert (proved <= distance[rows]).all()
    np.testing.assert_allclose(proved, distance[rows], rtol=0.01)


@pytest.mark.filterwarnings("ignore:The model is nearly constant")
@pytest.mark.parametrize("radius", [0, 0.5])
@pytest.mark.parametrize(("loss", "power"), [("absolute_error", 1), ("squared_error", 2)])
def test_a_regressors_bound_allows_for_the_rounding_of_its_predictions(loss, power, radius):
    """Every row's rounding adds to its residual of 100, which multiplies it in squared error."""
    model, X, _, exact = off_centre(Ridge(), 200)
    away = np.sign(model.predict(X) - exact)
    y = exact - 100 * away
    options = {"order": math.inf, "feature_scale": {0: 1}, "loss": loss}
    wrapper = WDROBoundRegressor(FrozenEstimator(model), radius, **options).fit(X, y)
    moved = X.copy()
    moved[:, 0] += radius * (1 - 1e-6) * away
    attained = np.mean(np.abs(model.predict(moved) - y) ** power) ** (1 / power)
    in_exact_arithmetic = 100 + radius * float(model.coef_[0])
    upper = wrapper.certify(X, y).loss.upper ** (1 / power)
    assert attained <= upper
    largest = np.abs(model.predict(X) - exact).max()
    assert largest < upper - in_exact_arithmetic < 30 * largest
