"""What saved models, ONNX files and ``groups_`` hold of the people in the training rows."""

import math
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator, to_onnx
from skfairdro._models.stack import describe

pytestmark = pytest.mark.filterwarnings("ignore")

QUICK = {
    "module": "mlp",
    "hidden_layer_sizes": (),
    "max_epochs": 20,
    "learning_rate": 0.1,
    "random_state": 0,
}
UNITS = {"feature_scale": {"hours": 1}}


def patients(n=400):
    """Ward_k has k patients, for k up to 6. The others are in two large wards."""
    rng = np.random.default_rng(0)
    wards = [f"Ward_{k}" for k in range(1, 7) for _ in range(k)]
    X = pd.DataFrame(
        {
            "hours": rng.normal(size=n),
            "ward": np.append(wards, rng.choice(["east", "west"], n - len(wards))),
            "account": 1e9 + 7919.0 * rng.permutation(n),
        }
    )
    y = (X["hours"] + 2 * (X["ward"] == "east") + rng.normal(size=n) > 1).astype(int)
    return X, y, rng.choice(["f", "m"], n)


def wards_in(saved):
    saved = saved if isinstance(saved, bytes) else pickle.dumps(saved)
    return sorted({int(k) for k in re.findall(rb"Ward_(\d)", saved)})


def only_hours(X):
    return X[["hours"]]


def blind(first=None):
    first = first or make_column_transformer((StandardScaler(), ["hours"]))
    return FrozenEstimator(make_pipeline(first, LogisticRegression()).fit(*patients()[:2]))


@pytest.mark.parametrize("dtype", [object, "category"])
@pytest.mark.parametrize(
    "model",
    [
        ConstrainedNNClassifier(**QUICK),
        ConstrainedNNClassifier(max_epochs=2, random_state=0),
        ConstrainedNNClassifier(estimator=blind(), **QUICK),
        SmoothedClassifier(n_samples=20, **QUICK | UNITS),
        WDROBoundEstimator(category_cost={"ward": 1}, **QUICK | UNITS),
        WDROBoundEstimator(ConstrainedNNClassifier(**QUICK), **UNITS),
    ],
)
def test_no_level_of_under_five_rows_is_stored(model, dtype):
    X, y, sex = patients()
    assert wards_in(model.fit(X.astype({"ward": dtype}), y, sensitive_features=sex)) == [5, 6]


def test_an_onnx_file_names_no_rare_level():
    X, y, _ = patients()
    exported = to_onnx(ConstrainedNNClassifier(None, **QUICK).fit(X, y))
    assert wards_in(exported.SerializeToString()) == [5, 6]


def test_a_weight_does_not_make_one_person_many():
    X, y, _ = patients(40)
    model = WDROBoundEstimator(**QUICK | UNITS).fit(X, y, sample_weight=np.r_[9, np.ones(39)])
    assert wards_in(model) == [5, 6]


def test_a_stream_names_a_level_once_a_chunk_has_five_rows_of_it():
    X, y, _ = patients()
    X = X.astype({"ward": "category"})
    model = ConstrainedNNClassifier(None, **QUICK).partial_fit(X[21:], y[21:])
    assert wards_in(model) == [] and wards_in(model.partial_fit(X, y)) == [5, 6]
    later = X[21:].assign(ward=X["ward"][21:].mask(X.index[21:] % 2 == 0, "Ward_1"))
    for _ in range(10):
        model.partial_fit(later, later["ward"].eq("Ward_1").astype(int))
    assert wards_in(model) == [1, 5, 6]
    assert model.score(later, later["ward"].eq("Ward_1").astype(int)) > 0.9


@pytest.mark.parametrize("first", [None, FunctionTransformer(only_hours)])
@pytest.mark.parametrize("kind", [WDROBoundEstimator, SmoothedClassifier])
def test_a_wrapper_holds_no_level_of_a_column_that_its_model_drops(kind, first):
    X, y, _ = patients()
    saved = pickle.dumps(kind(blind(first), **UNITS).fit(X, y))
    assert wards_in(saved) == [] and b"east" not in saved


@pytest.mark.parametrize("options", [{}, {"feature_range": "observed", "feature_scale": "std"}])
def test_a_wrapper_holds_no_number_of_a_column_that_its_model_drops(options):
    X, y, _ = patients(401)  # so that the median is somebody's
    saved = pickle.dumps(WDROBoundEstimator(blind(), **UNITS | options).fit(X, y))
    assert not any(cell.tobytes() in saved for cell in X["account"].to_numpy())


def test_a_correction_holds_no_rows():
    X, y, sex = patients()
    model = ConstrainedNNClassifier(estimator=blind(), **QUICK).fit(X, y, sensitive_features=sex)
    saved = pickle.dumps(model)
    assert not any(cell.tobytes() in saved for cell in X["hours"].to_numpy())


def test_category_cost_covers_each_level_that_a_foreign_model_tells_apart():
    X, y, _ = patients()
    y = y | (X["ward"] == "Ward_2")
    columns = make_column_transformer((OneHotEncoder(), ["ward"]))
    inner = make_pipeline(columns, LogisticRegression(C=100)).fit(X, y)
    robust = WDROBoundEstimator(
        FrozenEstimator(inner), 1, order=math.inf, feature_scale={}, category_cost={"ward": 1}
    ).fit(X, y)
    row = X[X["ward"] == "west"][:1]
    worst = min(inner.predict_proba(row.assign(ward=ward))[0, 0] for ward in set(X["ward"]))
    assert robust.certify(row, [0]).loss.upper == pytest.approx(-np.log(worst))


def test_category_cost_covers_the_rare_levels_of_our_net_without_naming_them():
    X, y, _ = patients()
    X["ward"] = X["ward"].where(X["ward"].ne("east"), "Ward_1").mask(X.index > 3, "west")
    robust = WDROBoundEstimator(
        radius=1, order=math.inf, feature_scale={}, category_cost={"ward": 1}, **QUICK
    ).fit(X, y)
    robust.module_.stem.levels.data[0] += 50  # the code of rare and unseen levels
    row = X[-1:].assign(hours=-3.0)
    assert robust.predict(row) != robust.predict(row.assign(ward="Ward_1"))
    found = robust.decision_radius(row).iloc[0]
    assert found["upper"] == 1 and found["change"] == "ward from 'west' to a rare level"
    assert wards_in(robust) == []


@pytest.mark.parametrize("wrap", ["nothing", "ours", "frozen"])
def test_handle_unknown_error_accepts_the_training_rows_and_no_other_level(wrap):
    X, y, _ = patients()
    model = ConstrainedNNClassifier(None, **QUICK)
    if wrap != "nothing":
        model = WDROBoundEstimator(model if wrap == "ours" else FrozenEstimator(model.fit(X, y)))
    model = pickle.loads(pickle.dumps(model.set_params(handle_unknown="error").fit(X, y)))
    assert len(model.predict(X)) == len(X)
    with pytest.raises(ValueError, match="Ward_9"):
        model.predict(X.assign(ward="Ward_9"))


def test_a_group_of_under_five_has_its_size_and_neither_rates_nor_a_checksum():
    X, y, sex = patients()
    groups = np.append(["one", *["four"] * 4, *["five"] * 5], sex[10:])
    model = ConstrainedNNClassifier(**QUICK).fit(X, y, sensitive_features=groups)
    assert model.groups_.loc[["one", "four", "five"], "count"].tolist() == [1, 4, 5]
    assert set(model.groups_.dropna().index) == {"five", "f", "m"}
    sums, rows = describe(model).result.checksums, model.encoder_.transform(X).checksums()
    recoverable = [*sums, sums[0] - np.nansum(sums[1:])]
    assert not np.isclose(recoverable, [[rows[0]], [rows[1:5].sum()], [rows[:5].sum()]]).any()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", [ConstrainedNNClassifier, WDROBoundEstimator, SmoothedClassifier])
def test_refitting_a_frozen_model_afterwards_changes_nothing(kind, nested):
    X, y, sex = patients()
    X = X[["hours"]]
    frozen = FrozenEstimator(inner := LogisticRegression().fit(X, y))
    model = kind(estimator=make_pipeline("passthrough", frozen) if nested else frozen)
    before = model.set_params(random_state=0).fit(X, y, sensitive_features=sex).predict_proba(X)
    inner.fit(X, 1 - y)
    np.testing.assert_array_equal(model.predict_proba(X), before)
    if kind is ConstrainedNNClassifier:
        assert model.enforce_bound(X[1:], y[1:], sensitive_features=sex[1:]).score(X, y) > 0.6


def test_a_vote_keeps_nothing_of_a_column_that_all_its_members_drop():
    X, y, _ = patients()
    vote = VotingClassifier([("one", blind().estimator)], voting="soft").fit(X, y)
    saved = pickle.dumps(WDROBoundEstimator(FrozenEstimator(vote), **UNITS).fit(X, y))
    assert not wards_in(saved) and X["account"].max().tobytes() not in saved
