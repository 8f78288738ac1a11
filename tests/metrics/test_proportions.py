import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from skfairdro.metrics._intervals.proportions import (
    Count,
    _ordering,
    largest_gap_floor,
    largest_pair_bound,
    pair_bound,
    rate_gap,
)
from skfairdro.metrics._intervals.single import clopper_pearson

counts = st.integers(1, 3000).flatmap(lambda n: st.integers(0, n).map(lambda k: Count(k, n)))


def largest_gap_bound(hits, trials, *rest, **options):
    return largest_pair_bound(Count(hits, trials), Count(hits, trials), *rest, **options)


def worst_error_rate(n, m, alpha, ratio, steps):
    """The largest chance that the bound is below the gap, by enumerating every outcome."""
    bounds = np.array(
        [
            [pair_bound(Count(x, n), Count(y, m), alpha, ratio, steps) for y in range(m + 1)]
            for x in range(n + 1)
        ]
    )
    # The error rate peaks where the true gap is just above one of the bounds.
    q, worst = np.linspace(0, 1, 201), 0.0
    second = stats.binom.pmf(np.arange(m + 1), m, q[:, None])
    for gap in np.unique(bounds[bounds < 1 - 1e-6]) + 1e-9:
        p = q / (1 - gap) if ratio else q + gap
        valid = (p > 0) & (p <= 1)
        first = stats.binom.pmf(np.arange(n + 1), n, p[valid, None])
        worst = ((first @ (bounds < gap)) * second[valid]).sum(axis=1).max(initial=worst)
    return worst


@pytest.mark.parametrize("ratio", [False, True])
@pytest.mark.parametrize(
    ("n", "m", "alpha", "steps"), [(12, 15, 0.05, 256), (2, 60, 0.05, 128), (25, 6, 0.2, 128)]
)
def test_the_error_rate_is_at_most_alpha_and_close_to_it(n, m, alpha, steps, ratio):
    assert 0.85 * alpha < worst_error_rate(n, m, alpha, ratio, steps) <= alpha


@pytest.mark.parametrize("steps", [1, 3, 10])
def test_a_coarse_grid_is_still_valid(steps):
    assert worst_error_rate(10, 10, 0.1, False, steps) <= 0.1


@pytest.mark.parametrize("ratio", [False, True])
def test_large_samples_come_close_to_the_normal_bound(ratio):
    p, q, n, m = 0.4, 0.37, 3000, 5000
    variances = np.array([p * (1 - p) / n, q * (1 - q) / m])
    error = q / p * np.sqrt(variances @ [p**-2, q**-2]) if ratio else np.sqrt(variances.sum())
    width = pair_bound(Count(1200, n), Count(1850, m), 0.05, ratio) - rate_gap(p, q, ratio)
    assert width / (1.645 * error) == pytest.approx(1.02, abs=0.04)


@given(st.integers(1, 150), st.integers(1, 150), st.floats(0, 6), st.booleans())
def test_the_ordering_is_monotone(n, m, z, ratio):
    values = _ordering(np.arange(n + 1)[:, None], n, np.arange(m + 1), m, z, ratio)
    assert (np.diff(values, axis=0) > 0).all()
    assert (np.diff(values, axis=1) < 0).all()


@given(counts, counts, st.booleans())
def test_the_bound_lies_between_the_observed_gap_and_one(first, second, ratio):
    observed = rate_gap(first.hits / first.trials, second.hits / second.trials, ratio)
    assert observed <= pair_bound(first, second, 0.05, ratio) <= 1


@pytest.mark.parametrize("ratio", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_pruning_pairs_loses_nothing(seed, ratio):
    rng = np.random.default_rng(seed)
    trials = rng.integers(20, 500, 5)
    hits = rng.binomial(trials, 0.4)
    pairs = itertools.permutations(map(Count, hits, trials), 2)
    expected = max(pair_bound(*pair, 0.05, ratio) for pair in pairs)
    assert largest_gap_bound(hits, trials, 0.05, ratio) == pytest.approx(expected)


@pytest.mark.parametrize("ratio", [False, True])
def test_more_groups_than_are_compared_in_pairs_never_lower_the_bound(ratio):
    hits, trials = np.array([150, 50] + [100] * 58), np.full(60, 200)
    expected = pair_bound(Count(150, 200), Count(50, 200), 0.05, ratio)
    assert expected <= largest_gap_bound(hits, trials, 0.05, ratio) < expected + 0.05
    level = pair_bound(Count(100, 200), Count(100, 200), 0.05, ratio)
    assert level < largest_gap_bound(hits[2:], trials[2:], 0.05, ratio) < expected


def test_counts_that_share_rows_split_alpha():
    hits, trials = np.array([60, 30]), np.array([100, 100])
    low, high = clopper_pearson(hits, trials, 0.05)
    shared = largest_gap_bound(hits, trials, 0.05, codes=np.array([[0, -1], [-1, 0]]))
    assert shared == high[0] - low[1] > largest_gap_bound(hits, trials, 0.05)


def test_a_rate_without_trials_bounds_nothing():
    assert largest_gap_bound(np.array([50, 50, 0]), np.array([100, 100, 0]), 0.05) == 1


@pytest.mark.parametrize("ratio", [False, True])
def test_the_floor_is_seldom_above_the_gap(ratio):
    trials, outcomes = np.array([14, 11]), itertools.product(range(15), range(12))
    floors = [largest_gap_floor(np.array(hits), trials, 0.1, ratio) for hits in outcomes]
    errors = [
        stats.binom.pmf(range(15), 14, p)
        @ (np.reshape(floors, (15, 12)) > rate_gap(max(p, q), min(p, q), ratio))
        @ stats.binom.pmf(range(12), 11, q)
        for p, q in itertools.product(np.linspace(0.02, 0.98, 15), repeat=2)
    ]
    assert 0.05 < max(errors) <= 0.1
