"""The conventions of scikit-learn and imbalanced-learn."""

import numpy as np
import pandas as pd
import pytest
import skorch
from sklearn import config_context
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.utils import get_tags

from skfairdro import (
    ConstrainedNNClassifier,
    SmoothedClassifier,
    WDROBoundEstimator,
    WDROBoundRegressor,
    audit,
)
from skfairdro.__main__ import main
from skfairdro.datasets import fetch_acs
from skfairdro.metrics import fairness_gap, fairness_scorer
from skfairdro.model_selection import fairness_frontier

pytestmark = pytest.mark.filterwarnings("ignore")
wrappers = pytest.mark.parametrize("wrapper", [SmoothedClassifier, WDROBoundEstimator])


def fair(*arguments, **settings):
    quick = {
        "module": "mlp",
        "hidden_layer_sizes": (8,),
        "max_epochs": 8,
        "learning_rate": 0.05,
        "random_state": 0,
    }
    return ConstrainedNNClassifier(*arguments, **quick | settings)


def test_a_resampling_pipeline_works_in_scorers_audits_and_the_frontier(people):
    imblearn = pytest.importorskip("imblearn", exc_type=ImportError)  # it can lag scikit-learn
    samplers, resampling = imblearn.over_sampling, imblearn.pipeline.make_pipeline
    X, y, group = people
    table = X.assign(group=group)
    model = resampling(samplers.RandomOverSampler(random_state=0), fair(sensitive_columns="group"))
    model.fit(table, y)
    assert fairness_scorer()(model, table, y) == -fairness_gap(
        y, model.predict(table), sensitive_features=group
    )
    assert "RandomOverSampler changed the training rows" in " ".join(
        audit(model, table, y).guarantee_notes
    )
    by_column = fairness_frontier(model, table, y, bounds=[0.02, 0.3], cv=2)
    model[-1].set_params(sensitive_columns=None)
    apart = fairness_frontier(
        model, X, y, sensitive_features=table["group"], bounds=[0.02, 0.3], cv=2
    )
    pd.testing.assert_frame_equal(apart, by_column)
    with pytest.raises(ValueError, match="sampler SMOTE makes new rows"):
        fairness_frontier(
            resampling(samplers.SMOTE(), fair()),
            X[["age"]],
            y,
            sensitive_features=group,
            bounds=[0.1],
        )


@wrappers
@pytest.mark.parametrize(("asked", "gets"), [(None, 0), (True, 0), (False, None), ("inner", 1)])
@pytest.mark.parametrize("piped", [False, True])
def test_the_inner_estimator_gets_the_weights_that_it_asks_for(people, wrapper, asked, gets, piped):
    X, y = people[0][["age", "hours"]][:200], people[1][:200]
    weights = 1 + 9.0 * y, 10 - 9.0 * y
    with config_context(enable_metadata_routing=True):
        inner = LogisticRegression().set_fit_request(
            sample_weight=asked if asked is not None or not piped else True
        )
        others = {"inner": weights[1]} if asked == "inner" else {}
        model = wrapper(make_pipeline(inner) if piped else inner).fit(
            X, y, sample_weight=weights[0], **others
        )
    expected = LogisticRegression().fit(X, y, None if gets is None else weights[gets])
    np.testing.assert_allclose(
        (model.estimator_[-1] if piped else model.estimator_).coef_, expected.coef_
    )


@wrappers
def test_other_metadata_is_routed_through_a_wrapper(people, wrapper):
    X, y = people[0][["age", "hours"]][:200], people[1][:200]
    model, sites = (
        wrapper(GridSearchCV(LogisticRegression(), {}, cv=GroupKFold(2))),
        np.arange(200) % 4,
    )
    assert model.fit(X, y, groups=sites).estimator_.n_splits_ == 2
    with config_context(enable_metadata_routing=True):
        assert (
            cross_validate(model, X, y, params={"groups": sites}, cv=2, error_score="raise")[
                "test_score"
            ].min()
            > 0.6
        )
        with pytest.raises(TypeError, match="colour"):
            model.fit(X, y, groups=sites, colour=sites)
    with pytest.raises(TypeError, match="no estimator to fit"):
        wrapper().fit(X, y, groups=sites)


def test_tags_declare_categories_and_text_as_far_as_the_estimator_takes_them():
    for model in (fair(), SmoothedClassifier(), WDROBoundEstimator(fair()), WDROBoundRegressor()):
        assert get_tags(model).input_tags.categorical and get_tags(model).input_tags.string
    assert not get_tags(SmoothedClassifier(LogisticRegression())).input_tags.string


def test_puerto_rico_has_no_2020_file(tmp_path):
    with pytest.raises(ValueError, match="no 2020 file for Puerto Rico"):
        fetch_acs("income", states="PR", year=2020, data_home=tmp_path, download_if_missing=False)


@pytest.mark.parametrize(
    "command", ["demo", "benchmark fairness", "benchmark smoothing", "benchmark wdro"]
)
def test_a_command_checks_its_output_before_it_trains(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        skorch.NeuralNet, "__init__", lambda *_, **__: pytest.fail("training began")
    )
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit):
        main([*command.split(), "--output", str(tmp_path / "file")])
    assert "is not a folder" in capsys.readouterr().err
