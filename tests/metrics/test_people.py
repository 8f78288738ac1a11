"""Several rows for one person: reading the ids, and intervals against known populations."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.special import ndtr
from scipy.stats import binomtest
from sklearn import config_context
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score

from skfairdro import ConstrainedNNClassifier, ConstrainedNNRegressor
from skfairdro._data.groups.arguments import GroupData
from skfairdro._data.groups.columns import read_people
from skfairdro.metrics import DemographicParity, EqualizedOdds
from skfairdro.metrics._criteria import SELECTION_RATE
from skfairdro.metrics._decisions import Decisions
from skfairdro.metrics._group_options import find_comparisons
from skfairdro.metrics._intervals.gaps import binomial_counts, gap_interval
from skfairdro.metrics._intervals.people import design_effect
from skfairdro.metrics._intervals.single import auc_interval, mean_and_margin, rate_interval
from skfairdro.metrics._subgroups import search_subgroups

IDS = ["c", "a", "c", "b"]


def visits(rng, n_people, mean_rows=8):
    """The person of each row. A few people have many."""
    return np.repeat(np.arange(n_people), rng.geometric(1 / mean_rows, n_people))


def flags(rng, people, rate, correlation):
    """Each person has a rate of their own, around ``rate``."""
    size = 1 / correlation - 1
    own = rng.beta(rate * size, (1 - rate) * size, people.max() + 1)
    return rng.random(len(people)) < own[people]


def cells_of(criterion, y, decided, group, people):
    comparisons = find_comparisons(GroupData(group), min_group_size=1)
    rows = Decisions.read(y, decided, comparisons, [criterion], groups=people)
    return rows.cells(criterion), rows.predicted


@pytest.mark.parametrize(
    "ids",
    [
        IDS,
        np.array(IDS)[:, None],
        pd.Series(IDS, dtype="category"),
        pd.DataFrame({"id": IDS}),
        pl.Series(IDS),
        pa.array(IDS),
        ["c", 1, "c", "b"],
        np.array([2, 0, 2, 1]) + 2**62,
        pd.to_datetime(["2022", "2020", "2022", "2021"]),
    ],
)
def test_ids_of_any_kind_keep_their_order(ids):
    assert read_people(ids).tolist() == [2, 0, 2, 1]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (["a", None, "b", "c"], "no id for 1 row, such as row 1"),
        (pl.Series([1.0, 2.0, np.nan, None]), "no id for 2 rows, such as row 2"),
        (np.zeros((4, 2)), "groups has 2 columns"),
        ([1, 2, 3], "groups has 3"),
    ],
)
@pytest.mark.parametrize("kind", [ConstrainedNNClassifier, ConstrainedNNRegressor])
def test_fit_refuses_ids_that_name_no_one(kind, ids, message):
    with pytest.raises(ValueError, match=message):
        kind().fit(np.eye(4), [0, 1, 0, 1], groups=ids)


def test_fit_requests_the_ids_under_routing():
    X, y = np.random.default_rng(0).normal(size=(60, 2)), np.arange(60) % 2
    model = ConstrainedNNClassifier(None, estimator=LogisticRegression(), cv=2, max_epochs=1)
    with config_context(enable_metadata_routing=True):
        assert model.get_metadata_routing().consumes("fit", ["groups"]) == {"groups"}
        params = {"groups": np.arange(60) // 3}
        scores = cross_val_score(model, X, y, cv=GroupKFold(2), params=params, error_score="raise")
    assert np.isfinite(scores).all()


def test_copies_of_a_row_count_as_that_row():
    y, decided, group = np.random.default_rng(0).random((3, 200)) < 0.4
    once = binomial_counts(*cells_of(EqualizedOdds(), y, decided, group, None))
    for times in (1, 5):
        copies = (each.repeat(times) for each in (y, decided, group, np.arange(200)))
        np.testing.assert_allclose(binomial_counts(*cells_of(EqualizedOdds(), *copies)), once)


@pytest.mark.parametrize("correlation", [0.001, 0.3])
def test_the_design_effect_is_kishs_on_a_large_sample(correlation):
    people = np.arange(100_000) // 5
    hits = flags(np.random.default_rng(0), people, 0.3, correlation)
    found = design_effect(hits, np.ones(len(hits)), people)
    assert found == pytest.approx(1 + 4 * correlation, rel=0.03)


@pytest.mark.parametrize(
    ("n_people", "rate", "correlation"), [(20, 0.5, 0.3), (60, 0.03, 0.5), (200, 0.2, 0.9)]
)
def test_a_rate_is_covered(n_people, rate, correlation):
    rng, found = np.random.default_rng(0), []
    for _ in range(300):
        hits = flags(rng, people := visits(rng, n_people), rate, correlation)
        found.append([rate_interval(hits, np.ones(len(hits)), 0.05, p) for p in (people, None)])
    _, low, high = np.transpose(found)
    allowing, ignoring = ((low <= rate) & (rate <= high)).mean(axis=1)
    assert allowing > 0.93
    assert ignoring < 0.8


def test_a_mean_and_an_auc_are_covered():
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        people = visits(rng, 60)
        noise = 0.8 * rng.normal(size=60)[people] + 0.6 * rng.normal(size=len(people))
        mean, margin = mean_and_margin(noise, np.ones(len(noise)), 0.05, people)
        _, low, high = auc_interval(noise + people % 2, people % 2 == 1, 0.05, people=people)
        covered.append([abs(mean) <= margin, low <= ndtr(0.5**0.5) <= high])
    assert (np.mean(covered, axis=0) > 0.9).all()


def test_a_gap_is_covered():
    rng, covered = np.random.default_rng(0), []
    for _ in range(60):
        people = visits(rng, 100)
        decided = np.where(people % 2, *(flags(rng, people, rate, 0.6) for rate in (0.6, 0.3)))
        for ids in (people, None):
            low, high = gap_interval(
                *cells_of(DemographicParity(), None, decided, people % 2, ids), 0.05
            )
            covered.append(low <= 0.3 <= high)
    assert np.mean(covered[::2]) > 0.92
    assert np.mean(covered[1::2]) < 0.75


def test_a_gap_is_covered_where_one_of_two_applicants_gets_each_job():
    rng, job, group = np.random.default_rng(0), np.arange(400) // 2, np.arange(400) % 2
    covered = []
    for _ in range(200):
        hired = (rng.random(200) < 0.7)[job] == group
        low, high = gap_interval(*cells_of(DemographicParity(), None, hired, group, job), 0.05)
        covered.append(low <= 0.4 <= high)
    assert np.mean(covered) > 0.93


def test_people_are_counted_in_each_cell():
    y, group, people = [1, 1, 0, 1, 1, 0], list("aaabbb"), [7, 7, 7, 1, 2, 2]
    cells, _ = cells_of(EqualizedOdds(), y, y, group, people)
    assert cells.headcounts.tolist() == [[[1, 2], [1, 1]]]
    assert not cells.rows.people_span_groups


def test_a_subgroup_needs_enough_people_and_its_interval_counts_them():
    people = np.repeat(np.arange(41), [40] + [10] * 40)
    group, decided = np.digitize(people, [1, 11]), people > 7
    cells, _ = cells_of(DemographicParity(), None, decided, group, people)
    options = {"highest": False, "k": 3, "min_size": 30, "depth": 1, "size_weight": 0}
    rows = replace(cells.rows, fewest_people=5)
    table = search_subgroups(rows, SELECTION_RATE, alpha=0.05, **options)
    assert table["subgroup"].tolist() == ["1"]
    expected = binomtest(3, 10).proportion_ci(1 - 0.05 / 3)
    assert table[["rate_low", "rate_high"]].iloc[0].tolist() == pytest.approx(list(expected))
