"""Arguments for the fit of an estimator reach it, and never with rows that a test uses."""

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import has_fit_parameter

from skfairdro import ConstrainedNNClassifier, ConstrainedNNRegressor

xgboost = pytest.importorskip("xgboost")
RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"a": RNG.normal(size=1500), "b": RNG.normal(size=1500)})
ROWS["sex"] = RNG.integers(2, size=1500)
LABELS = (ROWS["a"] + RNG.normal(size=1500) > 0) * 1
(X, X_STOP, X_VAL), (Y, Y_STOP, Y_VAL) = (
    (each[:900], each[900:1200], each[1200:]) for each in (ROWS, LABELS)
)
TESTED = {"X_val": X_VAL, "y_val": Y_VAL}


class Checking(LogisticRegression):
    """Fails unless its ``copy`` of the first column is cut as its rows are."""

    def fit(self, X, y, copy, note):
        assert np.array_equal(np.asarray(X)[:, 0], copy)
        self.seen_ = len(copy), note
        return super().fit(X, y)


def fair(estimator, **settings):
    fixed = {"bound": 0.3, "cv": 2, "sensitive_columns": "sex", "random_state": 0}
    return ConstrainedNNClassifier(estimator=estimator, **fixed | settings)


def stopping():
    return xgboost.XGBClassifier(n_estimators=200, early_stopping_rounds=2, n_jobs=1)


@pytest.mark.parametrize(("confidence", "validation"), [(None, {}), (0.9, {}), (0.9, TESTED)])
def test_early_stopping_works_without_the_withheld_columns(confidence, validation):
    model = fair(stopping(), confidence=confidence)
    model.fit(X, Y, eval_set=[(X_STOP, Y_STOP)], verbose=False, **validation)
    assert model.feasible_ and model.estimator_.get_booster().num_boosted_rounds() < 30


def test_an_argument_with_an_entry_for_each_row_is_cut_to_each_fold():
    model = fair(make_pipeline("passthrough", Checking()), confidence=0.9)
    model.fit(X, Y, checking__copy=X["a"], checking__note=[1, 2])
    n_rows, note = model.estimator_[-1].seen_
    assert n_rows < len(X) and note == [1, 2]


def test_they_are_routed_from_an_outer_pipeline_under_their_aliases():
    with config_context(enable_metadata_routing=True):
        inner = Checking().set_fit_request(copy="first", note=True)
        model = make_pipeline("passthrough", fair(make_pipeline("passthrough", inner)))
        model.fit(X, Y, first=X["a"].tolist(), note="n")
        assert model[-1].estimator_[-1].seen_ == (len(X), "n")
        with pytest.raises(TypeError, match=r"\['other'\], which Checking has not requested"):
            fair(inner).fit(X, Y, first=X["a"], note="n", other=1)


@pytest.mark.skipif(not has_fit_parameter(HistGradientBoostingRegressor(), "X_val"), reason="old")
def test_a_prefix_passes_a_name_that_fit_has_too():
    boosting = HistGradientBoostingRegressor(max_iter=2, early_stopping=True)
    model = ConstrainedNNRegressor(None, estimator=boosting, cv=2)
    model.fit(X, Y, estimator__X_val=X_STOP, estimator__y_val=Y_STOP + 100)
    assert model.estimator_.validation_score_[0] < -1000
    with pytest.raises(ValueError, match="write estimator__X_val"):
        model.fit(X, Y, X_val=X_STOP, y_val=Y_STOP)


@pytest.mark.parametrize(
    ("rows", "labels", "validation"),
    [
        (X[:200], Y[:200], {}),
        (X_VAL[::-2], Y_VAL[::-2], TESTED),
        (X_VAL * 2, Y_VAL, TESTED),  # as a Pipeline's steps may have changed them
        (X[::-3] * 2, Y[::-3], {}),
        (X[:200] * 2, Y[:200].to_numpy(), {}),
    ],
)
def test_rows_that_confidence_may_test_cannot_stop_the_estimator(rows, labels, validation):
    with pytest.raises(ValueError, match="eval_set repeats rows that confidence may test"):
        model = fair(stopping(), confidence=0.9)
        model.fit(X, Y, eval_set=[(rows, labels)], verbose=False, **validation)


def test_boosting_that_continues_a_model_counts_as_frozen():
    earlier = xgboost.XGBClassifier(n_estimators=2).fit(X[["a", "b"]], Y)
    with pytest.raises(ValueError, match="a frozen estimator without X_val"):
        fair(earlier, confidence=0.9).fit(X, Y, xgb_model=earlier)


@pytest.mark.parametrize("estimator", [None, FrozenEstimator(LogisticRegression())])
def test_they_are_refused_when_there_is_nothing_to_fit(estimator):
    with pytest.raises(TypeError, match=r"fit got \['eval_set'\], and there is no estimator"):
        fair(estimator).fit(X, Y, eval_set=[])


def test_the_risk_is_the_estimators_own_on_the_rows_that_predict_takes():
    model = fair(make_pipeline(StandardScaler(), LogisticRegression())).fit(X, Y)
    own = model.estimator_.predict_proba(X_VAL[["a", "b"]])
    for rows in (X_VAL, X_VAL[["a", "b"]]):
        assert np.array_equal(model.predict_risk(rows), own)
    assert not hasattr(fair(None), "predict_risk")


def test_the_risk_under_our_cut_off_is_a_probability_whatever_the_estimators_own():
    net = ConstrainedNNClassifier(None, selection_rate=0.1, max_epochs=2)
    model = fair(net, selection_rate=0.1, max_epochs=2).fit(X, Y)
    own = model.estimator_.predict_proba(X_VAL[["a", "b"]])
    assert np.array_equal(model.predict_risk(X_VAL), own)


def test_a_net_whose_decisions_are_not_used_may_flag_nobody(recwarn):
    rare = (X["a"] + 3 * np.random.default_rng(1).normal(size=len(X)) > 4.5) * 1
    inner = ConstrainedNNClassifier(None, max_epochs=3, random_state=0)
    fair(inner, selection_rate=0.1).fit(X, rare)
    assert not [each for each in recwarn if "The likely cause" in str(each.message)]
    with pytest.warns(UserWarning, match="The likely cause"):
        inner.fit(X, rare)
