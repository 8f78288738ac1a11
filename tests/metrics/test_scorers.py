import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn import config_context
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator
from skfairdro.metrics import fairness_gap, fairness_scorer, wdro_scorer, worst_class_scorer

QUICK = {"module": "mlp", "hidden_layer_sizes": (), "max_epochs": 5, "random_state": 0}


def people(n=400):
    rng = np.random.default_rng(0)
    s = rng.integers(2, size=n)
    X = pd.DataFrame({"a": rng.normal(s), "b": rng.normal(size=n), "s": s}, rng.permutation(n))
    return X, (X.a + X.b + rng.normal(size=n) > 0.5).astype(int), X.s


def test_each_fold_is_scored_on_its_own_groups_in_parallel():
    X, y, s = people()
    model = make_pipeline(StandardScaler(), LogisticRegression())
    scoring = {"accuracy": "accuracy", "fairness": fairness_scorer("equalized_odds")}
    cv = KFold(3, shuffle=True, random_state=0)
    with config_context(enable_metadata_routing=True):
        params = {"sensitive_features": s}
        found = cross_validate(model, X, y, scoring=scoring, cv=cv, params=params, n_jobs=2)
    for score, (train, test) in zip(found["test_fairness"], cv.split(X), strict=True):
        pred = clone(model).fit(X.iloc[train], y.iloc[train]).predict(X.iloc[test])
        shared = {"sensitive_features": s.iloc[test], "constraint": "equalized_odds"}
        assert -score == fairness_gap(y.iloc[test], pred, **shared) > 0


def test_weights_are_routed_on_request_and_the_request_survives_copies():
    X, y, s = people()
    weight, rows = np.random.default_rng(0).random(400), np.arange(400)
    with config_context(enable_metadata_routing=True):
        scorer = fairness_scorer().set_score_request(sample_weight=True)
        model = LogisticRegression().set_fit_request(sample_weight=False)
        search = GridSearchCV(model, {"C": [1]}, scoring=scorer, cv=[(rows, rows)])
        search = pickle.loads(pickle.dumps(clone(search)))
        search.fit(X, y, sensitive_features=s, sample_weight=weight)
    expected = fairness_gap(y, search.predict(X), sensitive_features=s, sample_weight=weight)
    assert search.best_score_ == -expected


def test_without_groups_the_scorer_says_how_to_switch_routing_on():
    X, y, _ = people()
    with pytest.raises(ValueError, match=r"enable_metadata_routing=True.*sensitive_columns"):
        fairness_scorer()(LogisticRegression().fit(X, y), X, y)


def test_sensitive_columns_need_no_routing_even_when_a_pipeline_renames_them():
    X, y, s = people()
    encode = make_column_transformer((StandardScaler(), ["a", "b"]), remainder="passthrough")
    fair = ConstrainedNNClassifier(sensitive_columns=["remainder__s"], **QUICK)
    model = make_pipeline(encode.set_output(transform="pandas"), fair)
    scoring = {"accuracy": "accuracy", "fairness": fairness_scorer()}
    search = GridSearchCV(model, {}, scoring=scoring, refit="fairness", cv=2, error_score="raise")
    search.fit(X, y)
    assert fairness_scorer()(search, X, y) == -search.best_estimator_[-1].gap_
    calibrated = CalibratedClassifierCV(FrozenEstimator(search)).fit(X, y)
    expected = fairness_gap(y, calibrated.predict(X), sensitive_features=s)
    assert fairness_scorer()(calibrated, X, y) == -expected


def test_a_dictionary_of_scorers_takes_weights_without_routing():
    X, y, s = people()
    weight, rows = np.random.default_rng(0).random(400), np.arange(400)
    scoring = {"accuracy": "accuracy", "fairness": fairness_scorer(sensitive_columns="s")}
    search = GridSearchCV(LogisticRegression(), {}, scoring=scoring, cv=[(rows, rows)])
    search.set_params(refit="fairness").fit(X, y, sample_weight=weight)
    plain, weighted = (
        fairness_gap(y, search.predict(X), sensitive_features=s, sample_weight=w)
        for w in (None, weight)
    )
    assert plain != weighted
    # scikit-learn 1.6 keeps the weights from scorers.
    assert -search.best_score_ == (plain if sklearn.__version__.startswith("1.6.") else weighted)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("constraint", ["equal_opportunity", "loss_parity", "wasserstein"])
def test_the_scorer_follows_the_model_and_so_reproduces_its_gap(constraint):
    X, y, s = people()
    groups = pd.DataFrame({"s": s.astype(object), "t": X.b > 0})
    groups.iloc[:5, 0], groups.iloc[5:9, 0] = None, "rare"
    settings = {"pos_label": 1, "missing_groups": "ignore", "subgroup_depth": 2}
    model = ConstrainedNNClassifier(constraint, 0.1, **settings, **QUICK)
    model.fit(X[["a", "b"]], 2 - y, sensitive_features=groups)
    score = fairness_scorer(constraint)(model, X[["a", "b"]], 2 - y, sensitive_features=groups)
    assert -score == pytest.approx(model.gap_)


def test_an_option_of_the_scorer_replaces_the_models_and_what_cannot_go_with_it():
    X, y, s = people()
    groups, X = pd.DataFrame({"s": s, "t": X.b > 0}), X[["a", "b"]]
    model = ConstrainedNNClassifier(bound={"s": 1.0}, reference_group={"s": 0}, pos_label=1)
    model.set_params(**QUICK).fit(X, y, sensitive_features=groups)
    gap = partial(fairness_gap, y, model.predict(X), sensitive_features=groups, pos_label=1)
    for options, expected in [
        ({}, model.gap_["s"]),
        ({"by_attribute": True}, gap(reference_group={"s": 0}).max()),
        ({"by_attribute": False}, gap()),
        ({"subgroup_depth": 1}, gap(subgroup_depth=1)),
        ({"reference_group": {}}, gap(by_attribute=True)["s"]),
        ({"reference_group": {"t": True}}, gap(reference_group={"s": 0, "t": True}).max()),
    ]:
        assert -fairness_scorer(**options)(model, X, y, sensitive_features=groups) == expected
    assert -fairness_scorer()(model, X, y, sensitive_features=s.to_numpy()) == model.gap_["s"]
    assert -fairness_scorer()(model, X, y, sensitive_features=groups.t) == gap(by_attribute=True).t
    with pytest.raises(ValueError, match="reference_group 0 is not one of the groups"):
        fairness_scorer()(model, X, y, sensitive_features=s + 1)


def test_a_default_pos_label_does_not_decide_the_four_fifths_rule():
    X, y, _ = people()
    model = ConstrainedNNClassifier(sensitive_columns="s", **QUICK).fit(X, 2 - y)
    with pytest.raises(ValueError, match="pos_label"):
        fairness_scorer("disparate_impact")(model, X, 2 - y)
    assert fairness_scorer("disparate_impact", pos_label=1)(model, X, 2 - y) <= 0


def test_a_fold_with_one_group_scores_nan():
    X, y, s = people()
    model = LogisticRegression().fit(X, y)
    with pytest.warns(UndefinedMetricWarning, match="no two groups"):
        assert np.isnan(fairness_scorer(sensitive_columns="s")(model, X[s == 1], y[s == 1]))


def test_robustness_scorers_certify_the_last_step_of_a_pipeline():
    X, y, _ = people(100)
    smooth = make_pipeline(StandardScaler(), SmoothedClassifier(**QUICK)).fit(X, y)
    by_class = smooth[-1].class_certified_accuracy(smooth[0].transform(X), y, 0.1)
    assert worst_class_scorer(0.1)(smooth, X, y) == by_class["certified_accuracy"].min() > 0
    dro = make_pipeline(StandardScaler(), WDROBoundEstimator(LogisticRegression())).fit(X, y)
    bracket = dro[-1].certify(dro[0].transform(X), y, radius=0.1).loss
    assert wdro_scorer(0.1)(dro, X, y) == -bracket.upper < wdro_scorer()(dro, X, y)
    with pytest.raises(TypeError, match="needs a SmoothedClassifier"):
        worst_class_scorer(0.1)(dro, X, y)
    with pytest.raises(TypeError, match="needs a WDROBoundEstimator"):
        wdro_scorer(0.1)(smooth, X, y)
