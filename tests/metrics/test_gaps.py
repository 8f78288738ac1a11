import itertools
import pickle
from functools import partial

import fairlearn.metrics as fl
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sk
from sklearn.base import clone
from sklearn.exceptions import UndefinedMetricWarning

from skfairdro._data.groups.encode import encode_groups
from skfairdro.metrics import (
    DemographicParity,
    EqualizedOdds,
    fairness_gap,
    group_rates,
    independence,
    separation,
    sufficiency,
    wasserstein_distance,
)
from skfairdro.metrics._cells import GroupedRows


def sample(seed=0, n=400, n_classes=2, n_groups=3):
    rng = np.random.default_rng(seed)
    y, s = rng.integers(n_classes, size=n), rng.integers(n_groups, size=n)
    pred = np.where(rng.random(n) < 0.3 + 0.4 * s / n_groups, y, rng.integers(n_classes, size=n))
    return y, pred, s, rng.random(n)


REFERENCES = {
    "demographic_parity": fl.demographic_parity_difference,
    "equal_opportunity": fl.true_positive_rate_difference,
    "predictive_equality": fl.false_positive_rate_difference,
    "equalized_odds": fl.equalized_odds_difference,
    "error_parity": fl.zero_one_loss_difference,
    "predictive_parity": fl.make_derived_metric(metric=sk.precision_score, transform="difference"),
    "disparate_impact": lambda *a, **k: 1 - fl.demographic_parity_ratio(*a, **k),
}


@pytest.mark.parametrize("constraint", REFERENCES)
@pytest.mark.parametrize("weighted", [False, True])
def test_gaps_match_fairlearn(constraint, weighted):
    y, pred, s, w = sample()
    shared = {"sensitive_features": np.c_[s, w > 0.5], "sample_weight": w if weighted else None}
    expected = REFERENCES[constraint](y, pred, **shared)
    assert expected > 0.01
    found = fairness_gap(y, pred, constraint=constraint, pos_label=1, **shared)
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("constraint", [c for c in list(REFERENCES)[:-1] if c != "error_parity"])
def test_multiclass_is_the_largest_gap_of_one_class_against_the_rest(constraint):
    y, pred, s, w = sample(n_classes=4)
    gap = partial(fairness_gap, sensitive_features=s, sample_weight=w, constraint=constraint)
    assert gap(y, pred) == pytest.approx(max(gap(y == k, pred == k) for k in range(4)))


def test_what_has_no_multiclass_meaning_is_refused():
    y, pred, s, _ = sample(n_classes=3)
    with pytest.raises(ValueError, match="disparate_impact is defined for two"):
        fairness_gap(y, pred, sensitive_features=s, constraint="disparate_impact")
    with pytest.raises(ValueError, match="pos_label=1 applies to two"):
        fairness_gap(y, pred, sensitive_features=s, pos_label=1)


@pytest.mark.parametrize("labels", [("no", "yes"), (2, 1), (0, 2)])
def test_the_favourable_class_is_never_guessed(labels):
    y, pred, s, _ = sample()
    named = np.array(labels)[y], np.array(labels)[pred]
    gap = partial(fairness_gap, sensitive_features=s, constraint="disparate_impact")
    with pytest.raises(ValueError, match="pos_label"):
        gap(*named)
    with pytest.raises(ValueError, match="not one of the labels"):
        gap(*named, pos_label=7)
    assert gap(*named, pos_label=labels[1]) == gap(y, pred, pos_label=1)
    assert independence(*named, sensitive_features=s) == pytest.approx(
        independence(y, pred, sensitive_features=s)
    )


@pytest.mark.parametrize(
    "convert",
    [
        list,
        pl.Series,
        lambda v: v.astype(bool),
        lambda v: v.astype(np.float16),
        lambda v: 2 * v - 1,
        lambda v: v[:, None],
        lambda v: pd.Series(v, dtype="Int8"),
        lambda v: pd.Series(v, dtype="category"),
    ],
)
def test_labels_in_any_container_give_the_clean_result(convert):
    y, pred, s, _ = sample()
    gap = partial(fairness_gap, sensitive_features=s, constraint="equal_opportunity")
    assert gap(convert(y), convert(pred)) == gap(y, pred)


@pytest.mark.parametrize(
    ("y_true", "y_pred", "message"),
    [
        ([0, 1], [0.2, 0.9], "y_pred holds continuous"),
        ([0, None], [0, 1], "y_true has missing"),
        (["0", "1"], [0, 1], "mix text and numbers"),
        ([0, 1], [0, 1, 1], "y_pred has 3"),
        (None, [0, 1], "needs the true labels"),
        ([0, 1], None, "needs predicted labels"),
    ],
)
def test_bad_labels_are_refused_by_name(y_true, y_pred, message):
    with pytest.raises(ValueError, match=message):
        fairness_gap(y_true, y_pred, sensitive_features=["a", "b"], constraint="error_parity")


def test_a_group_without_positives_has_no_true_positive_rate():
    y, pred, s = [1, 1, 0, 0, 1, 1], [1, 0, 0, 1, 1, 1], list("aabbcc")
    assert np.isnan(group_rates(y, pred, sensitive_features=s).true_positive_rate["b"])
    gap = partial(fairness_gap, constraint="equal_opportunity")
    with pytest.warns(UndefinedMetricWarning, match=r"leaves out b \(true_positive_rate, 0 rows"):
        assert gap(y, pred, sensitive_features=s) == 0.5
    with pytest.warns(UndefinedMetricWarning, match="no two groups"):
        assert np.isnan(gap(y[:4], pred[:4], sensitive_features=s[:4]))


@pytest.mark.parametrize("constraint", ["predictive_parity", "disparate_impact"])
def test_selecting_nobody_is_undefined_and_not_fair(constraint):
    with pytest.warns(UndefinedMetricWarning, match="denominator of zero"):
        gap = fairness_gap(
            [0] * 4, [0] * 4, sensitive_features=list("aabb"), constraint=constraint, pos_label=1
        )
    assert np.isnan(gap)


def test_small_groups_zero_weights_and_missing_values_stay_out():
    y, pred, s, _ = sample()
    groups = np.where(np.arange(400) < 5, "rare", s.astype(str)).astype(object)
    groups[5:10] = None
    weight = (np.arange(400) < 300).astype(float)
    options = {"sample_weight": weight, "min_group_size": 6}
    with pytest.warns(UndefinedMetricWarning, match=r"rare \(5 rows\).*96.7%"):
        gap = fairness_gap(y, pred, sensitive_features=groups, missing_groups="ignore", **options)
    assert gap == fairness_gap(y[10:300], pred[10:300], sensitive_features=s[10:300])
    table = group_rates(y, pred, sensitive_features=groups, missing_groups="ignore", **options)
    assert table.selection_rate.max() - table.selection_rate.min() == gap
    assert table["count"].sum() == 295


def test_coverage_counts_a_row_only_if_its_own_cell_counts():
    y, groups = [1, 1, 0, 0, 1, 0, 0, 0], encode_groups(list("aaaabbbb"))
    cells = GroupedRows(groups, y, np.ones(8), [0, 1], 1, min_group_size=2).cells(EqualizedOdds())
    assert cells.sizes.tolist() == [[[2, 1], [2, 3]]]
    assert cells.coverage == 7 / 8


def test_subgroup_gap_spans_all_conjunctions():
    y, pred, s, w = sample()
    table = pd.DataFrame({"a": s, "b": w > 0.5, "c": y})
    rates = pd.concat(
        pd.Series(pred).groupby([table[c] for c in columns]).mean()
        for depth in (1, 2)
        for columns in itertools.combinations("abc", depth)
    )
    gap = fairness_gap(y, pred, sensitive_features=table, subgroup_depth=2)
    assert gap == pytest.approx(rates.max() - rates.min())
    assert len(group_rates(y, pred, sensitive_features=table, subgroup_depth=2)) == len(rates)


def test_group_rates_match_a_metric_frame():
    y, pred, s, w = sample()
    functions = {
        "selection_rate": fl.selection_rate,
        "true_positive_rate": fl.true_positive_rate,
        "false_positive_rate": fl.false_positive_rate,
        "precision": sk.precision_score,
        "error_rate": sk.zero_one_loss,
    }
    weights = {name: {"sample_weight": w} for name in functions}
    expected = fl.MetricFrame(
        metrics=functions, y_true=y, y_pred=pred, sensitive_features=s, sample_params=weights
    ).by_group
    table = group_rates(y, pred, sensitive_features=s, sample_weight=w)
    pd.testing.assert_frame_equal(table[list(functions)], expected)


def test_multiclass_rates_have_a_row_for_each_class_and_group():
    y, pred, s, _ = sample(n_classes=3)
    table = group_rates(y, pred, sensitive_features=s)
    pd.testing.assert_frame_equal(
        table.loc[2], group_rates(y == 2, pred == 2, sensitive_features=s)
    )


def test_loss_parity_is_the_spread_of_log_loss():
    y, pred, s, p = sample()
    losses = [sk.log_loss(y[s == g], p[s == g]) for g in range(3)]
    gap = partial(fairness_gap, y, sensitive_features=s, constraint="loss_parity")
    for found in gap(p), gap(np.c_[1 - p, p]), gap(pred, y_proba=1 - p, pos_label=0):
        assert found == pytest.approx(np.ptp(losses))
    with pytest.raises(ValueError, match="y_proba"):
        gap(pred)


@given(st.integers(0, 999), st.integers(2, 12))
def test_wasserstein_distance_matches_scipy_on_every_pair(seed, n_groups):
    _, _, s, w = sample(seed, n_groups=n_groups)
    p = np.random.default_rng(seed).beta(1 + s % 3, 1 + s % 3).round(2)
    expected = max(
        stats.wasserstein_distance(p[s == a], p[s == b], w[s == a], w[s == b])
        for a, b in itertools.combinations(range(n_groups), 2)
    )
    shared = {"sensitive_features": s, "sample_weight": w}
    assert wasserstein_distance(p, **shared) == pytest.approx(expected)
    assert fairness_gap(None, p, constraint="wasserstein", **shared) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("metric", "score"), [(separation, sk.recall_score), (sufficiency, sk.precision_score)]
)
def test_separation_and_sufficiency_sum_two_differences_for_the_worst_pair(metric, score):
    y, pred, s, _ = sample(n_groups=5)
    both = [score(y[s == g], pred[s == g], average=None) for g in range(5)]
    expected = max(np.abs(a - b).sum() for a, b in itertools.combinations(both, 2))
    assert metric(y, pred, sensitive_features=s) == pytest.approx(expected)


def test_criteria_survive_cloning_and_pickling():
    criterion = DemographicParity()
    assert clone(criterion, safe=False) == pickle.loads(pickle.dumps(criterion)) == criterion
    assert criterion != EqualizedOdds()
    with pytest.raises(ValueError, match="constraint must be one of 'demographic_parity'"):
        fairness_gap([0], [0], sensitive_features=[0], constraint="parity")
