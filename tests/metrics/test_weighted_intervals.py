"""Intervals under survey weights, against populations whose rates are known."""

import numpy as np
import pytest
from scipy.special import expit

from skfairdro.metrics._criteria import (
    DemographicParity,
    DisparateImpact,
    EqualizedOdds,
    PredictiveEquality,
)
from skfairdro.metrics._gaps import read_rows
from skfairdro.metrics._intervals.gaps import binomial_counts, gap_interval
from skfairdro.metrics._intervals.single import clopper_pearson, effective_counts


def survey(rng, shape, slope, base):
    """Weights that span a factor of 100, and decisions that go with them."""
    z = rng.normal(size=shape)
    return np.exp(z), rng.random(shape) < expit(base + slope * z)


def interval(criterion, y, decided, group, weight):
    given = {"sensitive_features": group, "sample_weight": weight, "pos_label": 1}
    rows, _ = read_rows(y, decided, [criterion], None, given)
    return gap_interval(rows.cells(criterion), rows.predicted, 0.05)


@pytest.mark.parametrize(("slope", "base"), [(2, -3), (-2, 0), (0, -3), (2, 0)])
def test_a_weighted_rate_is_covered(slope, base):
    rng = np.random.default_rng(0)
    weight, decided = survey(rng, 1_000_000, slope, base)
    truth = np.average(decided, weights=weight)
    weight, decided = survey(rng, (2000, 300), slope, base)
    sums = [(weight**k * part).sum(axis=1) for k in (1, 2) for part in (decided, 1)]
    low, high = clopper_pearson(*effective_counts(*sums), 0.05)
    assert 0.935 < np.mean((low <= truth) & (truth <= high)) < 0.999
    low, high = clopper_pearson(sums[0] / sums[1] * 300, 300, 0.05)
    assert np.mean((low <= truth) & (truth <= high)) < 0.92  # the rows' own number is too many


def test_a_weighted_gap_is_covered():
    rng, group = np.random.default_rng(0), np.arange(400) % 2
    rates = [np.average(d, weights=w) for w, d in (survey(rng, 10**6, s, -1) for s in (2, -1))]
    covered = []
    for _ in range(100):
        weight, decided = survey(rng, 400, np.where(group, -1, 2), -1)
        low, high = interval(DemographicParity(), None, decided, group, weight)
        covered.append(low <= rates[0] - rates[1] <= high)
        assert high - low < 0.5
    assert np.mean(covered) >= 0.92


@pytest.mark.parametrize("criterion", [DisparateImpact(), EqualizedOdds()])
@pytest.mark.parametrize("size", [1e-200, 0.1, 37, 1e200])
def test_equal_weights_change_nothing_and_zero_weights_remove_rows(criterion, size):
    rng = np.random.default_rng(0)
    y, decided, group, kept = rng.random((4, 300)) < 0.6
    expected = interval(criterion, y[kept], decided[kept], group[kept], None)
    assert interval(criterion, y, decided, group, size * kept) == expected


def test_a_rate_is_covered_where_its_rows_often_lack_the_heavy_ones():
    rng, criterion, covered = np.random.default_rng(0), PredictiveEquality(), []
    heavy = np.arange(200) < 10  # one in ten of them is a negative, and all are selected
    truth = (190 * 0.5 * 0.05 + 20) / (190 * 0.5 + 20)
    for _ in range(200):
        y, decided = rng.random(200) < np.where(heavy, 0.9, 0.5), heavy | (rng.random(200) < 0.05)
        given = {"sensitive_features": [0] * 200, "sample_weight": 1 + 19 * heavy}
        rows, _ = read_rows(y, decided, [criterion], None, given)
        low, high = clopper_pearson(*binomial_counts(rows.cells(criterion), rows.predicted), 0.05)
        covered.append(low <= truth <= high)
    assert np.mean(covered) > 0.93
