"""Gaps by attribute, against a reference, within strata and from probabilities."""

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import MetricFrame, selection_rate
from hypothesis import given
from hypothesis import strategies as st

from skfairdro.metrics import (
    DemographicParity,
    fairness_gap,
    group_rates,
    separation,
    sufficiency,
    wasserstein_distance,
)
from skfairdro.metrics._gaps import read_rows
from skfairdro.metrics._intervals.gaps import gap_interval, gap_upper_bound


def decisions(seed, n=600):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {name: rng.choice(list(v), n) for name, v in [("sex", "fm"), ("race", "xyz")]}
    )
    frame["region"] = rng.choice(["north", "south"], n)
    cell = frame.groupby(list(frame)).ngroup()
    frame["y"], frame["d"] = (rng.random((2, n)) < rng.uniform(0.3, 0.8, (2, 12))[:, cell]) * 1
    return frame.assign(w=rng.uniform(0.5, 2, n))


def shortfall(rows, constraint, attribute, reference):
    """How far the worst group is behind the reference, or behind the best group."""
    rows = rows[rows["y"] == 1] if constraint == "equal_opportunity" else rows
    rows = rows[rows["y"] == 0] if constraint == "predictive_equality" else rows
    good = rows["d"] == rows["y"] if constraint == "error_parity" else rows["d"]
    rates = (good * rows["w"]).groupby(rows[attribute]).sum() / rows.groupby(attribute)["w"].sum()
    best = rates.max() if reference is None else rates[reference]
    return 1 - rates.min() / best if constraint == "disparate_impact" else best - rates.min()


@given(
    st.integers(0, 999),
    st.sampled_from(
        [
            "demographic_parity",
            "equal_opportunity",
            "predictive_equality",
            "error_parity",
            "disparate_impact",
        ]
    ),
    st.sampled_from([None, "x", "z"]),
    st.booleans(),
)
def test_each_attributes_gap_matches_pandas(seed, constraint, reference, stratified):
    rows = decisions(seed)
    gaps = fairness_gap(
        rows["y"],
        rows["d"],
        sensitive_features=rows[["sex", "race"]],
        constraint=constraint,
        sample_weight=rows["w"],
        by_attribute=True,
        pos_label=1,
        reference_group=reference and {"race": reference},
        control_features=rows["region"] if stratified else None,
    )
    parts = [part for _, part in rows.groupby("region")] if stratified else [rows]
    for attribute, own in (("sex", None), ("race", reference)):
        expected = max(shortfall(part, constraint, attribute, own) for part in parts)
        assert gaps[attribute] == pytest.approx(expected, abs=1e-12)


def test_strata_are_those_of_fairlearn():
    rows = decisions(0)
    given = {"sensitive_features": rows["race"], "control_features": rows["region"]}
    frame = MetricFrame(metrics=selection_rate, y_true=rows["y"], y_pred=rows["d"], **given)
    assert fairness_gap(None, rows["d"], **given) == pytest.approx(frame.difference().max())
    rates = group_rates(None, rows["d"], **given)["selection_rate"]
    assert rates.to_dict() == pytest.approx(frame.by_group.to_dict())


@pytest.mark.parametrize("metric", [separation, sufficiency, wasserstein_distance])
def test_a_pairwise_metric_is_the_largest_in_any_stratum_for_each_attribute(metric):
    def measure(rows, columns, **options):
        values = [rows["w"]] if metric is wasserstein_distance else [rows["y"], rows["d"]]
        return metric(*values, sensitive_features=rows[columns], **options)

    rows = decisions(2)
    found = measure(rows, ["sex", "race"], by_attribute=True, control_features=rows["region"])
    for name in ("sex", "race"):
        expected = max(measure(part, name) for _, part in rows.groupby("region"))
        assert found[name] == pytest.approx(expected)
    with pytest.raises(ValueError, match="reference_group cannot be combined"):
        measure(rows, "sex", reference_group="m")
    with pytest.raises(TypeError, match="'min_size'"):
        measure(rows, "sex", min_size=5)


def test_the_favourable_class_sets_the_direction():
    given = {"sensitive_features": list("aaaabbbb"), "reference_group": "a"}
    predicted = ["yes"] * 3 + ["no"] * 4 + ["yes"]
    assert fairness_gap(None, predicted, pos_label="yes", **given) == 0.5
    assert fairness_gap(None, predicted, pos_label="no", **given) == 0
    with pytest.raises(ValueError, match="pos_label"):
        fairness_gap(None, predicted, **given)


@given(st.integers(0, 999), st.integers(2, 4))
def test_both_estimates_match_their_formulas(seed, n_groups):
    rng, rows = np.random.default_rng(seed), decisions(seed)
    B, d, y = rng.dirichlet(np.ones(n_groups) / 2, len(rows)), rows["d"], rows["y"]
    table = group_rates(y, d, sensitive_proba=pd.DataFrame(B))
    for rate, among in (("selection_rate", y >= 0), ("true_positive_rate", y == 1)):
        weighted = B[among].T @ d[among] / B[among].sum(axis=0)
        linear = np.linalg.lstsq(B[among], d[among])[0]
        np.testing.assert_allclose(table[rate], np.r_[weighted, linear])
    gap = fairness_gap(y, d, sensitive_proba=B, constraint="equal_opportunity")
    assert gap == pytest.approx(max(np.ptp(weighted), np.ptp(linear)))


def test_certain_probabilities_give_the_plain_gap():
    rows = decisions(1)
    plain = fairness_gap(None, rows["d"], sensitive_features=rows["race"])
    proba = pd.get_dummies(rows["race"])
    assert fairness_gap(None, rows["d"], sensitive_proba=proba) == pytest.approx(plain)


def test_limits_cover_a_one_sided_gap_within_strata():
    """The reference leads by 0.1 in one stratum, and trails by 0.3 in the other."""
    rng, criterion = np.random.default_rng(0), DemographicParity()
    group, stratum = np.tile([0, 1], 160), np.repeat([0, 1], 160)
    rates = np.array([[0.6, 0.5], [0.3, 0.6]])[stratum, group]
    given, found = {"sensitive_features": group, "control_features": stratum}, []
    given |= {"reference_group": 0, "pos_label": 1}
    for predicted in (rng.random((60, len(group))) < rates) * 1:
        rows, _ = read_rows(None, predicted, [criterion], None, given)
        cells = rows.cells(criterion)
        found.append([gap_upper_bound(cells, predicted, 0.1), *gap_interval(cells, predicted, 0.2)])
    upper, low, high = np.transpose(found)
    assert max((upper < 0.1).mean(), (low > 0.1).mean(), (high < 0.1).mean()) <= 0.17
    assert upper.mean() < 0.25


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference_group": "w"}, "'w' is not one of the groups"),
        ({"reference_group": {"age": "x"}}, "'age', which is not a sensitive column"),
        ({"reference_group": "x", "constraint": "predictive_parity"}, "neither direction"),
        ({"reference_group": "x", "subgroup_depth": 1}, "subgroup_depth cannot be combined"),
        ({"sensitive_proba": np.full((600, 2), 0.5)}, "cannot be combined"),
        ({"sensitive_features": None, "sensitive_proba": np.eye(600, 2)}, "sum to one"),
        ({"sensitive_features": np.linspace(0, 1, 600)}, "sensitive_proba"),
        ({"sensitive_features": None}, "Pass each row's group"),
    ],
)
def test_refusals(options, message):
    rows = decisions(0)
    with pytest.raises(ValueError, match=message):
        fairness_gap(rows["y"], rows["d"], **({"sensitive_features": rows["race"]} | options))
