import math

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from scipy.optimize import linear_sum_assignment

from skfairdro.wdro import estimate_radius, profile_radius


@pytest.mark.parametrize("norm", [1, 2, math.inf])
@pytest.mark.parametrize("order", [1, 2])
def test_distance_is_that_of_the_best_assignment(norm, order):
    rng = np.random.default_rng(0)
    X, X_new = rng.normal(size=(40, 3)) * [1, 5, 0.2], rng.normal(1, 2, size=(40, 3))
    cost = np.linalg.norm((X[:, None] - X_new) / X.std(axis=0), norm, axis=2) ** order
    expected = cost[linear_sum_assignment(cost)].mean() ** (1 / order)
    estimate = estimate_radius(X, X_new, norm=norm, order=order, feature_scale="std")
    assert float(estimate) == pytest.approx(expected)


def test_samples_of_different_sizes_match_the_distance_on_a_line():
    rng = np.random.default_rng(1)
    old, new = rng.normal(size=70), rng.exponential(size=31)
    estimate = estimate_radius(
        sparse.csr_array(old[:, None]), new[:, None].tolist(), feature_scale=None
    )
    assert estimate.distance == pytest.approx(stats.wasserstein_distance(old, new))
    assert estimate.n_rows == (70, 31)


@pytest.mark.parametrize("n_rows", [300, 1000])
def test_floor_is_the_distance_without_a_shift(n_rows):
    X, same = np.random.default_rng(2).normal(size=(2, n_rows, 5))
    unshifted = estimate_radius(X, same, max_rows=300)
    shifted = estimate_radius(X, same + 1, max_rows=300)
    assert unshifted.floor == pytest.approx(unshifted.distance, rel=0.1)
    assert shifted.distance > 1.8 * shifted.floor


def test_only_the_movable_columns_are_compared_in_their_units():
    X = pd.DataFrame({"age": [20, 30, 40, 50], "hours": [1, 2, 3, 4], "job": list("aabb")})
    estimate = estimate_radius(X, X.assign(age=X.age + 4, hours=9), feature_scale={"age": 5})
    assert estimate.distance == pytest.approx(0.8)
    assert (estimate.scale, estimate.fixed) == ({"age": 5}, ["hours", "job"])
    assert "moved by 4 in column age" in str(estimate)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"order": 0.5}, "order"),
        ({"norm": 3}, "norm"),
        ({"X_new": np.ones((3, 2))}, "X_new"),
        ({"X_new": np.ones((20_000, 1)), "max_rows": 20_000}, "max_rows"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        estimate_radius(**{"X": np.ones((3, 1)), "X_new": np.ones((3, 1)), **arguments})


def test_profile_radius_is_a_chi_quantile_for_independent_columns():
    X = np.random.default_rng(3).normal(100, 7, size=(5000, 4))
    expected = stats.chi.ppf(0.9, 4) / math.sqrt(5000)
    assert profile_radius(X, feature_scale="std", confidence=0.9) == pytest.approx(expected, 0.02)


@pytest.mark.parametrize("norm", [1, 2, math.inf])
def test_profile_radius_covers_the_true_coefficients(norm):
    # With true coefficients of zero, the cheapest move that makes them optimal has a closed form.
    rng = np.random.default_rng(4)
    X = rng.normal(size=(300, 3)) @ rng.normal(size=(3, 3))
    X -= X.mean(axis=0)
    signs, noise = rng.choice([-1, 1], size=(2000, 300)), rng.normal(size=(2000, 300))
    logistic = np.linalg.norm(signs @ X / 300, norm, axis=1)
    squared = np.linalg.norm(noise @ X / 300, norm, axis=1) / np.sqrt((noise**2).mean(axis=1))
    assert (logistic <= profile_radius(X, feature_scale=None, norm=norm)).mean() == pytest.approx(
        0.95, abs=0.02
    )
    assert (
        squared <= profile_radius(X, feature_scale=None, norm=norm, loss="squared_error")
    ).mean() >= 0.95
