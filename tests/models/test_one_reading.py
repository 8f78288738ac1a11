"""Every part of the package reads a fitted model, and its columns, in the same way."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.impute import KNNImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator, audit
from skfairdro.metrics import fairness_gap

QUICK = {
    "module": "mlp",
    "max_epochs": 3,
    "hidden_layer_sizes": (8,),
    "learning_rate": 0.05,
    "random_state": 0,
}
WRAPPERS = [SmoothedClassifier, WDROBoundEstimator]
ONE_HOT = make_column_transformer((OneHotEncoder(), ["code"]), remainder="passthrough")
ENCODED = make_pipeline(ONE_HOT, LogisticRegression())
BOOSTING = HistGradientBoostingClassifier(max_iter=2, categorical_features=[1])


def coded():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=120), "code": rng.integers(3, size=120) * 1.0})
    return X, (X.a + (X.code == 1) > 0.3) * 1


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(FunctionTransformer(), ONE_HOT, LogisticRegression()),
        BOOSTING,
        make_pipeline(KNNImputer(), BOOSTING),
        make_pipeline(StandardScaler(), BOOSTING),
        GridSearchCV(ENCODED, {}, cv=2),
        CalibratedClassifierCV(ENCODED, cv=2),
        VotingClassifier([("plain", LogisticRegression()), ("encoded", ENCODED)], voting="soft"),
        make_pipeline(
            "passthrough", ConstrainedNNClassifier(None, categorical_features=[1], **QUICK)
        ),
    ],
)
def test_both_wrappers_hold_the_codes_fixed(wrapper, frozen, model):
    X, y = coded()
    model = FrozenEstimator(clone(model).fit(X, y)) if frozen else model
    assert wrapper(model).fit(X, y).fixed_features_ == ["code"]


def test_noisy_copies_leave_the_codes_alone():
    X, y = coded()
    model = SmoothedClassifier(ENCODED, noisy_copies=3).fit(X, y)
    assert model.estimator_[0].transformers_[0][1].categories_[0].tolist() == [0, 1, 2]


def test_feature_scale_follows_the_parameter_that_certify_reads():
    X, y = coded()
    model = WDROBoundEstimator(feature_scale={"a": 1}, **QUICK).fit(X, y)
    certificate = model.set_params(feature_scale={"code": 100}).certify(X[:20], y[:20])
    assert certificate.scale == model.feature_scale_ == {"code": 100}
    assert certificate.fixed == model.fixed_features_ == ["a"]


def test_an_integer_is_a_label_before_a_position_and_never_guessed_for_groups():
    X, y = coded()
    X = X.set_axis([1, 0], axis=1).assign(extra=1.0).rename(columns={"extra": 7})
    assert ConstrainedNNClassifier(None, categorical_features=[0], **QUICK).fit(
        X, y
    ).encoder_.categorical == [1]
    assert WDROBoundEstimator(feature_scale={1: 2}, **QUICK).fit(X, y).feature_scale_ == {1: 2}
    with pytest.raises(ValueError, match="ambiguous"):
        ConstrainedNNClassifier(sensitive_columns=[0], **QUICK).fit(X, y)
    assert ConstrainedNNClassifier(None, sensitive_columns=7, **QUICK).fit(
        X, y
    ).encoder_.withheld == [2]


@pytest.mark.parametrize("convert", [pd.DataFrame, np.asarray, sparse.csr_array])
def test_fit_audit_and_certify_find_the_same_one_hot_columns(convert):
    X, y = coded()
    group = X.pop("code").to_numpy()
    X = convert(np.c_[X, np.eye(3)[group.astype(int)]])
    with pytest.warns(UserWarning, match="Column 1, 2, 3 of X repeats"):
        fair = ConstrainedNNClassifier(bound=1, min_group_size=1, **QUICK)
        model = WDROBoundEstimator(fair).fit(X, y, sensitive_features=group)
    assert audit(model, X, y, sensitive_features=group).flips["inputs"].tolist() == ["1, 2, 3"]
    assert "[1, 2, 3]" in repr(model.certify(X, y, sensitive_features=group))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrappers_verdict_survives_whatever_happens_to_its_estimator(people, wrapper):
    X, y, group = people
    model = wrapper(ConstrainedNNClassifier(**QUICK), random_state=0)
    model.fit(X, y, sensitive_features=group)
    model.estimator_.set_params(bound=1, solver="penalty", solver__strength=0)
    model.estimator_.partial_fit(X, y, sensitive_features=group)
    assert model.estimator_.gap_ > 0.06
    assert model.gap_ == fairness_gap(y, model.predict(X), sensitive_features=group)


def test_the_verdict_cannot_be_changed_through_its_attributes(people):
    X, y, group = people
    model = ConstrainedNNClassifier(["demographic_parity"], 0.5, **QUICK)
    model.fit(X, y, sensitive_features=group).gap_[0] = 9
    model.groups_.pop("count")
    assert model.gap_[0] < 1 and "count" in model.groups_
    with pytest.raises(AttributeError):
        model.feasible_ = False


def test_predict_in_one_thread_sees_only_finished_nets_of_a_stream_in_another(people):
    X, y, group = people
    model = ConstrainedNNClassifier(selection_rate=0.4, batch_size=32, **QUICK)
    published = [model.partial_fit(X, y, sensitive_features=group).decision_function(X[:9])]

    def stream():
        for _ in range(8):
            model.partial_fit(X, y, sensitive_features=group)
            published.append(model.decision_function(X[:9]))

    with ThreadPoolExecutor(1) as pool:
        streaming, seen = pool.submit(stream), []
        while not streaming.done():
            seen.append(model.decision_function(X[:9]))
        streaming.result()
    distinct = {answer.tobytes() for answer in seen}
    assert len(distinct) > 1 and distinct <= {answer.tobytes() for answer in published}
