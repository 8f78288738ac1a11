"""Searches on folds that have few rows of a group, or none."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtri
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score

from skfairdro import ConstrainedNNClassifier, ConstrainedNNRegressor
from skfairdro.metrics import fairness_gap, fairness_scorer, mix_scorer
from skfairdro.model_selection import best_within

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LINEAR = {"module": "mlp", "hidden_layer_sizes": (), "max_epochs": 4, "learning_rate": 0.1}


def applicants(seed, gap):
    """A small group has 60 positives. The column ``sharp`` finds ``gap`` fewer of them."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(2920)
    group, y = np.repeat(["a", "b", "small"], [1400, 1400, 120])[order], order % 2
    found = np.where((group == "small") & (y == 1), 0.9 - gap, 0.9)
    even, sharp = ((2 * y - 1) * ndtri(rate) + rng.normal(size=len(y)) for rate in (0.8, found))
    return pd.DataFrame({"even": even, "sharp": sharp, "group": group}), y


class Rule(ClassifierMixin, BaseEstimator):
    def __init__(self, column="even"):
        self.column = column

    def fit(self, X, y):
        self.classes_ = np.array([0, 1])
        return self

    def predict(self, X):
        return (X[self.column].to_numpy() > 0).astype(int)


def net(constraint="equal_opportunity", bound=1.0, **settings):
    settings = LINEAR | {"sensitive_columns": ["group"], "random_state": 0} | settings
    return ConstrainedNNClassifier(constraint, bound, **settings)


def mean_gap(model, X, y, scorer=None, **options):
    scorer = scorer or fairness_scorer("equal_opportunity", sensitive_columns="group", **options)
    return -cross_val_score(model, X, y, cv=KFold(5), scoring=scorer, error_score="raise").mean()


def choose(X, y, bound, cv=5):
    fairness = fairness_scorer("equal_opportunity", sensitive_columns="group")
    search = GridSearchCV(
        Rule(),
        {"column": ["sharp", "even"]},
        scoring={"accuracy": "accuracy", "fairness": fairness},
        refit=best_within(bound),
        cv=KFold(cv),
    )
    try:
        return search.fit(X, y).best_params_["column"]
    except ValueError:
        return None


def test_a_search_takes_the_fair_rule_and_not_the_more_accurate_unfair_one():
    draws = [applicants(seed, 0.3) for seed in range(15)]
    chosen = [choose(X, y, 0.1) for X, y in draws]
    assert chosen.count("even") >= 13
    assert "sharp" not in chosen
    noisy = [mean_gap(Rule(), X, y, min_group_size=1) for X, y in draws]
    assert np.mean(noisy) > 0.1


def test_the_mean_score_of_a_fair_estimator_is_near_the_gap_of_all_rows():
    errors = []
    for seed in range(4):
        X, y = applicants(seed, 0.15)
        for column in ("even", "sharp"):
            rows = X[[column, "group"]]
            errors.append(mean_gap(net(), rows, y) - net().fit(rows, y).gap_)
    assert abs(np.mean(errors)) < 0.03
    assert np.abs(errors).max() < 0.07


@pytest.mark.parametrize(
    ("model", "scorer"),
    [
        (net(None), None),
        (net("demographic_parity"), None),
        (net("equalized_odds"), fairness_scorer("equalized_odds")),
        (net("loss_parity", 9), fairness_scorer("loss_parity")),
        (net("wasserstein"), fairness_scorer("wasserstein")),
        (net("disparate_impact", pos_label=1), fairness_scorer("disparate_impact")),
        (net(reference_group="a", pos_label=1), fairness_scorer("equal_opportunity")),
        (net(), mix_scorer(1.1, constraint="equal_opportunity")),
    ],
)
def test_a_small_group_that_is_always_refused_shows(model, scorer):
    X, y = applicants(0, 0)
    X = X[["even", "group"]].assign(even=X["even"].mask(X["group"] == "small", -3))
    assert mean_gap(model, X, y, scorer) > 0.25


def test_a_small_subgroup_shows():
    X, y = applicants(0, 0)
    small = X["group"] == "small"
    X = X[["even"]].mask(small, -3).assign(u=X["group"] != "a", v=X["group"] != "b")
    model = net("demographic_parity", sensitive_columns=["u", "v"], subgroup_depth=2)
    assert mean_gap(model.set_params(constraint=None), X, y, fairness_scorer()) > 0.4


def test_a_small_group_of_a_regressor_shows():
    X, y = applicants(0, 0)
    X = X[["even", "group"]].assign(even=X["even"] + 3 * (X["group"] == "small"))
    model = ConstrainedNNRegressor(bound=9, sensitive_columns="group", random_state=0, **LINEAR)
    y = X["even"] + y
    assert mean_gap(model, X, y, fairness_scorer()) == pytest.approx(model.fit(X, y).gap_, abs=0.3)


def test_a_gap_that_the_fit_did_not_see_shows_in_a_few_rows():
    X, y = applicants(0, 0)
    model = net().fit(X[["even", "group"]], y)
    new = X[["even", "group"]].assign(even=X["even"].mask(X["group"] == "small", -3))[:580]
    assert model.gap_ < 0.15
    assert -fairness_scorer("equal_opportunity")(model, new, y[:580]) > 0.5


def test_a_group_that_the_model_leaves_out_stays_out():
    X, y = applicants(0, 0.8)
    X = X[["sharp", "group"]]
    model = net(min_group_size=100).fit(X, y)
    assert -fairness_scorer("equal_opportunity")(model, X, y) == model.gap_ < 0.05
    assert mean_gap(model, X, y) < 0.07


def test_with_its_own_min_group_size_the_scorer_gives_the_plain_gap():
    X, y = applicants(0, 0.3)
    model, X, y = net().fit(X, y), X[:580], y[:580]
    for size in (1, 30):
        options = {"constraint": "equal_opportunity", "min_group_size": size}
        gap = fairness_gap(y, model.predict(X), sensitive_features=X["group"], **options)
        assert -fairness_scorer(**options)(model, X, y) == gap


@pytest.mark.parametrize("settings", [{}, {"reference_group": "b", "pos_label": 1}])
@pytest.mark.parametrize("present", [["a"], ["a", "b"], ["a", "small"]])
def test_an_absent_group_gives_no_nan_and_hides_no_gap(settings, present):
    X, y = applicants(0, 0.6)
    X, rows = X[["sharp", "group"]], X["group"].isin(present)
    model = net(**settings).fit(X, y)
    gap = -fairness_scorer("equal_opportunity")(model, X[rows], y[rows])
    assert gap == pytest.approx(model.gap_, abs=0.07)


def test_a_search_passes_over_a_fold_with_one_group():
    X, y = applicants(0, 0.6)
    X["group"] = X["group"].where(X.index >= 600, "a").replace("b", "a")
    assert np.isnan(mean_gap(Rule(), X, y))
    assert choose(X, y, 0.15) == "even"
