import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from skfairdro._utils.limits import Limit
from skfairdro.metrics import worst_subgroups
from skfairdro.metrics._intervals.single import clopper_pearson
from skfairdro.metrics._subgroups import SubgroupSearch


def brute_force(table, bad, depth, min_size, size_weight):
    """(score, size) of each distinct set of rows that fares worse than all rows, worst first."""
    found = {}
    for label in itertools.product(*[[None, *np.unique(column)] for column in table.T]):
        used = [j for j, value in enumerate(label) if value is not None]
        rows = (table[:, used] == [label[j] for j in used]).all(axis=1)
        if 1 <= len(used) <= depth and rows.sum() >= min_size and bad[rows].mean() > bad.mean():
            score = rows.sum() ** size_weight * (bad[rows].mean() - bad.mean())
            found[rows.tobytes()] = (score, rows.sum())
    return sorted(found.values(), reverse=True)


@settings(max_examples=40)
@given(
    seed=st.integers(0, 9999),
    depth=st.integers(1, 5),
    min_size=st.integers(1, 25),
    k=st.integers(1, 12),
    size_weight=st.sampled_from([0, 0.5, 1]),
    rate=st.sampled_from(["selection_rate", "error_rate", "true_positive_rate"]),
)
def test_search_matches_brute_force(seed, depth, min_size, k, size_weight, rate):
    rng = np.random.default_rng(seed)
    table = rng.integers([2, 3, 2, 4, 2], size=(200, 5))
    table[:, 2] = table[:, 3] > 1  # nested columns give one subgroup several descriptions
    y, pred = rng.random(200) < 0.6, rng.random(200) < 0.3 + 0.15 * table[:, 1]
    rows = y if rate == "true_positive_rate" else np.ones(200, dtype=bool)
    bad = y != pred if rate == "error_rate" else ~pred
    expected = brute_force(table[rows], bad[rows], depth, min_size, size_weight)[:k]
    found = worst_subgroups(
        y,
        pred,
        sensitive_features=pd.DataFrame(table, columns=list("01234")),
        rate=rate,
        n_subgroups=k,
        min_group_size=min_size,
        subgroup_depth=depth,
        size_weight=size_weight,
    )
    scores = found["count"] ** size_weight * (found.rate - found.overall_rate).abs()
    assert scores.tolist() == pytest.approx([score for score, _ in expected])
    if size_weight == 0:
        assert found["count"].tolist() == [size for _, size in expected]
    for conditions, count in zip(found.conditions, found["count"], strict=True):
        inside = np.all([table[:, int(j)] == value for j, value in conditions.items()], axis=0)
        assert (inside & rows).sum() == count


def test_a_planted_subgroup_is_found_among_billions():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(5, size=(20_000, 13))).add_prefix("c")
    planted = (table.c2 == 1) & (table.c7 == 4) & (table.c11 == 0)
    pred = rng.random(20_000) < np.where(planted, 0.05, 0.6)
    found = worst_subgroups(None, pred, sensitive_features=table, size_weight=0.5)
    assert found.attrs["n_candidates"] == 6**13 - 1 > 10**10
    assert found.conditions[0] == {"c2": 1, "c7": 4, "c11": 0}
    assert found.rate_low[0] < 0.05 < found.rate_high[0] < 0.6


def test_intervals_allow_for_the_search_where_plain_ones_fail():
    rng = np.random.default_rng(0)
    misses = plain_misses = 0
    for _ in range(60):
        table, pred = rng.integers(3, size=(1000, 5)), rng.random(1000) < 0.5
        worst = worst_subgroups(None, pred, sensitive_features=table, n_subgroups=1).iloc[0]
        misses += worst.rate_high < 0.5
        plain_misses += clopper_pearson(worst.rate * worst["count"], worst["count"], 0.05)[1] < 0.5
    assert misses <= 3
    assert plain_misses >= 30


@pytest.mark.parametrize(("hits", "trials"), [(0, 9), (9, 9), (3, 40)])
def test_clopper_pearson_matches_scipy(hits, trials):
    expected = stats.binomtest(hits, trials).proportion_ci(0.9)
    assert clopper_pearson(hits, trials, 0.1) == pytest.approx(tuple(expected))


def test_equal_treatment_finds_nothing():
    assert worst_subgroups(None, [1] * 80, sensitive_features=["a", "b"] * 40).empty


def test_a_search_past_its_limits_raises_and_never_approximates():
    rng = np.random.default_rng(0)
    pred = rng.random(500) < 0.5
    with pytest.raises(ValueError, match="101 columns, past the limit"):
        worst_subgroups(None, pred, sensitive_features=rng.integers(2, size=(500, 101)))
    codes = rng.integers(2, size=(500, 12))
    search = SubgroupSearch(codes, np.ones(500), pred * 1.0, k=10, min_size=30, size_weight=0)
    with pytest.raises(ValueError, match=r"worst_subgroups has .* steps"):
        search.run(12, Limit(10**5, "steps", ""))
