"""ConstrainedNNClassifier inside scikit-learn's tools."""

import numpy as np
import pytest
import sklearn
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skfairdro import ConstrainedNNClassifier
from skfairdro.metrics import fairness_gap, fairness_scorer
from skfairdro.model_selection import best_within

SCORING = {"accuracy": "accuracy", "fairness": fairness_scorer("demographic_parity")}


def net(**params):
    return ConstrainedNNClassifier(max_epochs=10, random_state=0, **params)


def pipeline():
    columns = make_column_transformer((OneHotEncoder(), ["job"]), remainder=StandardScaler())
    return Pipeline([("columns", columns), ("net", net())])


@pytest.mark.parametrize("routing", [False, True])
def test_each_fold_gets_its_own_rows_groups(people, routing):
    X, y, group = people
    params = {"sensitive_features" if routing else "net__sensitive_features": group}
    with sklearn.config_context(enable_metadata_routing=routing):
        result = cross_validate(
            pipeline(),
            X,
            y,
            params=params,
            cv=3,
            n_jobs=2,
            return_estimator=True,
            return_indices=True,
        )
    for model, rows in zip(result["estimator"], result["indices"]["train"], strict=True):
        gap = fairness_gap(
            y[rows],
            model.predict(X.iloc[rows]),
            sensitive_features=group[rows],
            constraint="demographic_parity",
        )
        assert model[-1].gap_ == pytest.approx(gap) and gap <= 0.05


def test_a_search_picks_the_most_accurate_model_within_a_gap(people):
    X, y, group = people
    search = GridSearchCV(
        pipeline(),
        {"net__bound": [0.02, 1.0]},
        scoring=SCORING,
        refit=best_within(0.15),
        cv=3,
        n_jobs=2,
    )
    with sklearn.config_context(enable_metadata_routing=True):
        search.fit(X, y, sensitive_features=group)
    assert search.cv_results_["mean_test_accuracy"].argmax() == 1
    assert search.best_params_ == {"net__bound": 0.02} and search.best_estimator_[-1].feasible_


def test_sensitive_columns_need_no_routing(people):
    X, y, group = people
    search = GridSearchCV(
        net(sensitive_columns="group", module="mlp"),
        {"bound": [0.02, 1.0]},
        scoring=SCORING,
        refit=best_within(0.15),
        cv=3,
    )
    assert search.fit(X.assign(group=group), y).best_params_ == {"bound": 0.02}


def test_a_search_reaches_the_settings_of_a_solver_given_by_name(people):
    X, y, group = people
    search = GridSearchCV(
        net(solver="alm"), {"solver__tau": [1e-9, 0.1]}, scoring="neg_log_loss", cv=2
    )
    assert search.fit(X, y, sensitive_features=group).best_estimator_.solver.tau == 0.1
    assert search.estimator.solver == "alm"


@pytest.mark.parametrize("routing", [False, True])
def test_calibration_hands_the_groups_on(people, routing):
    X, y, group = people
    with sklearn.config_context(enable_metadata_routing=routing):
        calibrated = CalibratedClassifierCV(net(), cv=2).fit(X, y, sensitive_features=group)
    inner = [pair.estimator for pair in calibrated.calibrated_classifiers_]
    assert all(model.feasible_ for model in inner)
    assert sum(model.groups_["count"]["a"] for model in inner) == np.sum(group == "a")


def test_a_fold_with_one_group_does_not_crash(people):
    X, y, group = people
    folds = [(np.flatnonzero(group == "a"), np.flatnonzero(group == "b"))]
    with pytest.warns(UserWarning, match="no two groups"):
        result = cross_validate(net(), X, y, params={"sensitive_features": group}, cv=folds)
    assert result["test_score"][0] > 0.7
