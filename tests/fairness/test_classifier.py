import runpy
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fairlearn import metrics as fairlearn
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import wasserstein_distance
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss, precision_score, zero_one_loss
from torch import nn

from skfairdro import ConstrainedNNClassifier
from skfairdro.metrics import EqualizedOdds

RATES = {
    "demographic_parity": [fairlearn.selection_rate],
    "equal_opportunity": [fairlearn.true_positive_rate],
    "predictive_equality": [fairlearn.false_positive_rate],
    "equalized_odds": [fairlearn.true_positive_rate, fairlearn.false_positive_rate],
    "error_parity": [zero_one_loss],
    "predictive_parity": [partial(precision_score, zero_division=np.nan)],
    "disparate_impact": [fairlearn.selection_rate],
}
fair = partial(ConstrainedNNClassifier, max_epochs=15, random_state=0)
pytestmark = pytest.mark.filterwarnings("error")


def reference_gap(constraint, y, predicted, group, weight=None):
    weight = np.ones(len(y)) if weight is None else weight
    rows = [group == label for label in np.unique(group)]
    rates = np.array(
        [
            [rate(y[r] * 1, predicted[r] * 1, sample_weight=weight[r]) for r in rows]
            for rate in RATES[constraint]
        ]
    )
    return (
        1 - rates.min() / rates.max()
        if constraint == "disparate_impact"
        else np.ptp(rates, 1).max()
    )


@pytest.mark.parametrize("constraint", RATES)
@pytest.mark.parametrize(
    "params", [{}, {"threshold": 0.3}, {"selection_rate": 0.3}, {"pos_label": 0}]
)
def test_the_bound_holds_by_fairlearn_where_it_would_not_without(people, constraint, params):
    X, y, group = people
    positive = params.get("pos_label", 1)
    params = params | ({"pos_label": positive} if constraint == "disparate_impact" else {})
    model = fair(constraint, 0.004, margin=None, **params).fit(X, y, sensitive_features=group)
    free = fair(None, **params).fit(X, y)
    gaps = [
        reference_gap(constraint, y == positive, m.predict(X) == positive, group)
        for m in (model, free)
    ]
    assert gaps[0] <= 0.004 < gaps[1]
    assert model.feasible_ and model.gap_ == pytest.approx(gaps[0])
    assert model.score(X, y) > 0.6


@pytest.mark.parametrize("margin", ["auto", None])
@settings(max_examples=10)
@given(
    st.integers(0, 10**6),
    st.sampled_from(list(RATES)),
    st.integers(2, 5),
    st.floats(0, 0.2),
    st.booleans(),
)
def test_gap_and_feasible_tell_the_truth_on_any_table(
    margin, seed, constraint, n_groups, bound, repair
):
    rng = np.random.default_rng(seed)
    group, weight = rng.integers(n_groups, size=3000), rng.exponential(size=3000)
    X = rng.normal(size=(3000, 3)) + group[:, None] * rng.normal(size=3) / 2
    y = (X[:, 0] - X[:, 0].mean() + rng.logistic(size=3000) > 0) * 1
    model = fair(
        constraint, max(bound, 0.02), margin=margin, pos_label=1, repair=repair, max_epochs=3
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.fit(X, y, sensitive_features=group, sample_weight=weight)
    gap = reference_gap(constraint, y, model.predict(X), group, weight)
    assert model.gap_ == pytest.approx(gap, nan_ok=True)
    unseen = gap if margin is None else model.cross_fitted_gap_
    assert model.feasible_ == (gap <= model.bound and unseen <= model.bound)
    assert model.feasible_ != any(w.category is ConvergenceWarning for w in caught)


@pytest.mark.parametrize(
    ("margin", "bound", "steered"), [("auto", 0.1, "cross_fitted_gap_"), (None, 0.05, "gap_")]
)
def test_training_alone_comes_close_to_its_aim(people, margin, bound, steered):
    X, y, group = people
    X["height"] = np.random.default_rng(0).normal(165 + 12 * (group == "a"), 7)
    model = fair(bound=bound, margin=margin, repair=False, max_epochs="auto")
    with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
        model.fit(X, y, sensitive_features=group)
    # The default margin is 1.645 standard errors, and one is 0.029 on these rows.
    assert getattr(model, steered) == pytest.approx(0.05, abs=0.02)
    assert fair(bound=1).fit(X, y, sensitive_features=group).gap_ > 0.18


def test_accuracy_is_near_the_best_that_any_fair_rule_attains():
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=20_000)
    x = rng.normal(size=20_000) + group - 0.5
    y = (x + rng.logistic(size=20_000) / 2 > 0) * 1
    X = np.c_[x, group]
    with pytest.warns(UserWarning, match="Column 1 of X repeats"):
        model = fair(bound=0.02, max_epochs="auto").fit(X, y, sensitive_features=group)
    # The optimum is one cut-off a group; by symmetry they select 49% and 51%.
    cuts = np.array([np.quantile(x[group == 0], 0.51), np.quantile(x[group == 1], 0.49)])
    assert model.feasible_ and model.score(X, y) > np.mean((x > cuts[group]) == y) - 0.005


def test_criteria_on_scores(people):
    X, y, group = people
    a, b = group == "a", group == "b"
    model = fair(["loss_parity", "wasserstein"], [0.002, 0.03], margin=None)
    p = model.fit(X, y, sensitive_features=group).predict_proba(X)[:, 1]
    gaps = abs(log_loss(y[a], p[a]) - log_loss(y[b], p[b])), wasserstein_distance(p[a], p[b])
    assert_allclose(model.gap_, gaps)
    assert gaps[0] <= 0.002 and gaps[1] <= 0.03 and model.score(X, y) > 0.65


def test_a_list_gives_one_gap_each(people):
    X, y, group = people
    model = fair(["demographic_parity", EqualizedOdds()], 0.1).fit(X, y, sensitive_features=group)
    names = "demographic_parity", "equalized_odds"
    assert_allclose(model.gap_, [reference_gap(name, y, model.predict(X), group) for name in names])
    assert model.feasible_ and model.gap_.max() <= 0.1
    assert model.cross_fitted_gap_.shape == (2,) and model.cross_fitted_gap_.max() <= 0.1


@pytest.mark.parametrize(
    ("constraint", "bound", "margin"),
    [
        ("demographic_parity", 0.1, "auto"),
        ("demographic_parity", 0.04, None),
        ("equalized_odds", 0.04, None),
        ("predictive_parity", 0.04, None),
    ],
)
def test_many_classes_are_bounded_each_against_the_rest(people, constraint, bound, margin):
    X, y, group = people
    y = y + (X["hours"].to_numpy() + np.random.default_rng(0).normal(0, 4, len(y)) > 44)
    model = fair(constraint, bound, margin=margin, max_epochs="auto" if margin else 15)
    model.fit(X, y, sensitive_features=group)
    gap = max(reference_gap(constraint, y == k, model.predict(X) == k, group) for k in range(3))
    assert model.gap_ == pytest.approx(gap) and gap <= bound


@pytest.mark.parametrize("pos_label", [0, 1])
def test_the_cut_off_is_the_users(people, pos_label):
    X, y, group = people
    for params in {"threshold": 0.2}, {"selection_rate": 0.3}:
        model = fair(bound=0.1, pos_label=pos_label, **params).fit(X, y, sensitive_features=group)
        selected = model.predict(X) == pos_label
        assert_array_equal(selected, model.predict_proba(X)[:, pos_label] > model.threshold_)
        assert_array_equal(model.predict(X), model.decision_function(X) > 0)
    assert selected.mean() == pytest.approx(0.3, abs=0.003)


def test_class_weights_move_decisions_but_do_not_weight_the_gap(people):
    X, y, group = people
    plain, heavy = (
        fair(bound=0.1, class_weight=w).fit(X, y, sensitive_features=group) for w in (None, {1: 4})
    )
    assert heavy.predict(X).mean() > plain.predict(X).mean() + 0.1
    assert heavy.gap_ == pytest.approx(
        reference_gap("demographic_parity", y, heavy.predict(X), group)
    )


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.norm, self.hidden = nn.Linear(8, 2), nn.BatchNorm1d(6), nn.Linear(6, 8)

    def forward(self, x):
        return self.head(self.hidden(self.norm(x)).tanh()).log_softmax(dim=1)


@pytest.mark.parametrize("module", ["linear", "resnet", "transformer", Residual])
def test_every_kind_of_net_is_repaired(people, module):
    X, y, group = people
    torch.manual_seed(0)
    params = {"module": module() if callable(module) else module}
    params = {"module": "mlp", "hidden_layer_sizes": ()} if module == "linear" else params
    model = fair(bound=0.07, max_epochs=4, **params).fit(X, y, sensitive_features=group)
    assert model.gap_ == pytest.approx(
        reference_gap("demographic_parity", y, model.predict(X), group)
    )
    assert model.gap_ <= 0.04  # inside the bound by its margin
    assert model.cross_fitted_gap_ is None and model.cross_fitted_interval_ is None


def test_sensitive_columns_are_withheld_and_optional_at_predict(people):
    X, y, group = people
    model = fair(bound=0.1, sensitive_columns=["group"]).fit(
        X.assign(group=group)[["group", *X]], y
    )
    expected = fair(bound=0.1).fit(X, y, sensitive_features=group).predict_proba(X)
    assert_array_equal(model.predict_proba(X), expected)
    assert_array_equal(model.predict_proba(X.assign(group=None)), expected)
    array = np.column_stack([group, X.to_numpy()])
    by_position = fair(bound=0.1, sensitive_columns=[0]).fit(array, y)
    assert_array_equal(by_position.predict_proba(array), expected)
    assert_array_equal(by_position.predict_proba(array[:, 1:]), expected)


def test_a_column_that_the_net_already_reads_cannot_be_withheld_later(people):
    X, y, group = people
    X = X.assign(group=group)
    model = fair(None).fit(X, y).set_params(constraint="error_parity", sensitive_columns="group")
    for resume in model.partial_fit, model.enforce_bound, model.set_params(warm_start=True).fit:
        with pytest.raises(ValueError, match="names 'group', but the net"):
            resume(X, y)


def test_a_column_that_repeats_the_groups_is_named(people):
    X, y, group = people
    with pytest.warns(UserWarning, match="'title' of X repeats"):
        fair(bound=0.1).fit(
            X.assign(title=np.where(group == "a", "Mr", "Ms")), y, sensitive_features=group
        )


def test_overlapping_subgroups_are_all_held(people):
    X, y, group = people
    columns = pd.DataFrame({"group": group, "older": X["age"] > 60, "odd": X.index % 2})
    model = fair(bound=0.17, subgroup_depth=2, min_group_size=60).fit(
        X, y, sensitive_features=columns
    )
    rates = pd.concat(
        columns.assign(p=model.predict(X))
        .groupby(list(pair))["p"]
        .agg(["mean", "size"])
        .reset_index(drop=True)
        for pair in (
            ["group"],
            ["older"],
            ["odd"],
            ["group", "older"],
            ["group", "odd"],
            ["older", "odd"],
        )
    ).query("size >= 60")["mean"]
    assert len(model.groups_) == len(rates)
    assert model.gap_ == pytest.approx(np.ptp(rates)) and model.gap_ <= 0.17


def test_a_missed_bound_is_reported_with_its_figures(people):
    X, y, group = people
    with pytest.warns(
        ConvergenceWarning, match=r"is 0\.\d+ [^(]*, which misses bound=0.001"
    ) as caught:
        model = fair(bound=0.001, repair=False, max_epochs=2).fit(X, y, sensitive_features=group)
    assert not model.feasible_ and f"{model.gap_:.4g}" in str(caught[0].message)


def test_a_constant_model_draws_a_warning(people):
    X, y, group = people
    with pytest.warns(UserWarning, match="predicts one class, 0"):
        fair(threshold=1 - 1e-9).fit(X, y, sensitive_features=group)


def test_small_and_missing_groups_are_left_out_and_named(people):
    X, y, group = people
    labels = np.where(X.index < 10, "tiny", np.where(X.index < 60, None, group))
    with pytest.warns(UserWarning, match=r"95.0% of the rows.*tiny \(10 rows\)"):
        model = fair(bound=0.1, missing_groups="ignore").fit(X, y, sensitive_features=labels)
    assert model.groups_["counted"].to_dict() == {"a": True, "b": True, "tiny": False}
    gap = reference_gap("demographic_parity", y[60:], model.predict(X)[60:], group[60:])
    assert (model.gap_, model.coverage_) == pytest.approx((gap, 0.95))


@pytest.mark.parametrize("groups", [None, np.zeros(1200), np.arange(1200) < 5])
def test_without_two_groups_the_net_trains_unconstrained(people, groups):
    X, y, _ = people
    with pytest.warns(UserWarning, match="no two groups"):
        model = fair().fit(X, y, sensitive_features=groups)
    assert np.isnan(model.gap_) and model.feasible_ is False
    assert_array_equal(model.predict_proba(X), fair(None).fit(X, y).predict_proba(X))


@pytest.mark.parametrize(
    ("params", "labels", "message"),
    [
        ({"constraint": "parity"}, [0, 1], "constraint must be one of"),
        ({"bound": 5}, [0, 1], "bound=5 is above 1"),
        ({"bound": [0.1, 0.2]}, [0, 1], "bound has 2 values for 1 criteria"),
        ({"constraint": "disparate_impact"}, [1, 2], "pos_label"),
        ({"constraint": "disparate_impact"}, [0, 1, 2], "disparate_impact is defined for two"),
        ({"threshold": 0.3}, [0, 1, 2], "threshold applies to two classes"),
        ({"threshold": 0.3, "selection_rate": 0.3}, [0, 1], "Set only one"),
        ({"class_weight": {"x": 2}}, [0, 1], "class_weight names"),
        ({"sensitive_columns": ["job"]}, [0, 1], "given twice"),
        ({"solver": "alm", "learning_rate": 0.1}, [0, 1], "cannot be combined with learning_rate"),
    ],
)
def test_what_cannot_apply_is_refused_by_name(people, params, labels, message):
    X, _, group = people
    with pytest.raises(ValueError, match=message):
        fair(**params).fit(X, np.resize(labels, len(X)), sensitive_features=group)


def test_a_repair_does_not_settle_for_reversing_most_decisions():
    X, score = runpy.run_path(str(Path(__file__).parents[1] / "golden" / "write.py"))["people"](400)
    model = fair(
        sensitive_columns=["sex", "zone"],
        margin=None,
        subgroup_depth=2,
        min_group_size=2,
        selection_rate=0.3,
        module="mlp",
        hidden_layer_sizes=(4,),
        max_epochs=12,
        learning_rate=0.05,
    ).fit(X, score > 0.5)
    assert model.feasible_ and model.score(X, score > 0.5) > 0.6
