"""Every bound, against the user's own ``predict`` on rows in the user's own dtypes."""

import itertools
import math

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy import sparse
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    VotingClassifier,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MaxAbsScaler, MinMaxScaler, StandardScaler
from xgboost import XGBClassifier

from skfairdro import (
    ConstrainedNNClassifier,
    SmoothedClassifier,
    WDROBoundEstimator,
    WDROBoundRegressor,
)

pytestmark = pytest.mark.filterwarnings("ignore")

NET = {
    "module": "mlp",
    "hidden_layer_sizes": (4,),
    "max_epochs": 8,
    "learning_rate": 0.1,
    "random_state": 0,
}
MODELS = {
    "forest": lambda: RandomForestClassifier(4, max_depth=4, random_state=0),
    "histograms": lambda: HistGradientBoostingClassifier(max_iter=4, min_samples_leaf=3),
    "xgboost": lambda: XGBClassifier(n_estimators=4, max_depth=3, n_jobs=1),
    "lightgbm": lambda: LGBMClassifier(n_estimators=4, min_child_samples=3, verbose=-1, n_jobs=1),
    "linear": LogisticRegression,
    "perceptron": lambda: MLPClassifier((4,), solver="lbfgs", max_iter=20, random_state=0),
    "neighbours": lambda: KNeighborsClassifier(3),
    "our net": lambda: ConstrainedNNClassifier(None, **NET),
    "our curves": lambda: ConstrainedNNClassifier(None, **NET | {"module": "curves"}),
    "correction": lambda: ConstrainedNNClassifier(
        None, estimator=XGBClassifier(n_estimators=3, max_depth=3, n_jobs=1), cv=2, **NET
    ),
}
DTYPES = ["int8", "uint8", "int16", "int32", "int64", "float16", "float32", "float64"]
NAMES = ["a", "b", "c"]


def contain(values, dtypes, container):
    """``values`` as a user would hold them. Each cell of a "stored" matrix is stored, 0 too."""
    if container in ("array", "list"):
        values = values.astype(dtypes[0])
        return values.tolist() if container == "list" else values
    if container in ("csr", "csc", "stored"):
        dtype = "float32" if dtypes[0] == "float16" else dtypes[0]
        if container != "stored":
            return (sparse.csr_array if container == "csr" else sparse.csc_matrix)(
                values.astype(dtype)
            )
        return sparse.csr_matrix((values.ravel().astype(dtype), np.nonzero(np.ones_like(values))))
    if container != "pandas":
        dtypes = ["float32" if dtype == "float16" else dtype for dtype in dtypes]
    frame = pd.DataFrame(values, columns=NAMES).astype(dict(zip(NAMES, dtypes, strict=True)))
    if container == "nullable":
        return frame.astype(
            {c: str(d).title().replace("Ui", "UI") for c, d in frame.dtypes.items()}
        )
    return {"pandas": lambda X: X, "polars": pl.DataFrame, "arrow": pa.table}[container](frame)


def log_losses(model, X, y):
    proba = np.asarray(model.predict_proba(X), float)[np.arange(len(y)), y]
    return -np.log(proba.clip(1e-7))


@pytest.mark.parametrize("kind", MODELS)
@settings(max_examples=10, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 999),
    dtypes=st.lists(st.sampled_from(DTYPES), min_size=3, max_size=3),
    container=st.sampled_from(
        ["pandas", "pandas", "array", "list", "nullable", "polars", "arrow", "csr", "csc", "stored"]
    ),
    scaler=st.sampled_from([None, StandardScaler, MinMaxScaler]),
    feature_range=st.sampled_from([None, "observed"]),
    large=st.booleans(),
)
def test_no_whole_move_beats_a_bound(kind, seed, dtypes, container, scaler, feature_range, large):
    rng, is_sparse = np.random.default_rng(seed), container in ("csr", "csc", "stored")
    if is_sparse and kind == "histograms":
        container, is_sparse = "array", False
    values = rng.integers(0 if is_sparse else 1, 12, (120, 3))
    y = (np.sin(values[:, 0]) + values[:, 1] / 6 + np.cos(values[:, 2]) > 1).astype(int)
    if large and not is_sparse and all(dtype in ("int32", "int64", "float64") for dtype in dtypes):
        values += 2**24  # float32 has only the even ones
    if is_sparse:
        dtypes = [dtype.removeprefix("u") for dtype in dtypes]  # a 0 moves to -1
    if is_sparse and kind == "lightgbm":  # which takes no sparse integers
        dtypes = ["float32" if seed % 2 else "float64"] * 3
    scaler = MaxAbsScaler if scaler and is_sparse else scaler
    X = contain(values, dtypes, container)
    model = make_pipeline(*[scaler()] if scaler else [], MODELS[kind]()).fit(X, y)
    robust = WDROBoundEstimator(
        FrozenEstimator(model),
        radius=0,
        order=math.inf,
        norm=math.inf,
        feature_scale={0: 1, 1: 1},
        feature_range=feature_range,
    ).fit(X, y)
    low, high = (values.min(axis=0), values.max(axis=0)) if feature_range else (-1, 2**25)
    values, y = values[:12], y[:12]
    X, steps = contain(values, dtypes, container), itertools.product([0, -1, 1], [0, -1, 1], [0])
    moved = [contain((values + step).clip(low, high), dtypes, container) for step in steps]
    decided = np.array([model.predict(each) for each in moved])
    losses = np.array([log_losses(model, each, y) for each in moved])

    found = robust.certify(X, y, radius=1, max_splits=3000)
    assert found.error.empirical == pytest.approx(np.mean(decided[0] != y))
    assert (decided != y).any(axis=0).mean() <= found.error.upper + 1e-12
    assert losses.max(axis=0).mean() <= found.loss.upper * (1 + 1e-6) + 1e-6
    witness = found.error.witness
    attained = witness.weight @ (model.predict(witness.X) != witness.y)
    assert attained == pytest.approx(found.error.lower)
    assert type(witness.X) is (np.ndarray if container == "list" else type(X))
    flips = (decided != decided[0]).any(axis=0)
    assert (robust.decision_radius(X, max_splits=1000)["lower"][flips] <= 1).all()
    if kind in ("forest", "histograms", "xgboost", "lightgbm"):  # and it is no refusal
        assert found.error.reason is None


def counts(stored_zeros, dtype=float, sign=1):
    """Column 0 is absent, or a count from 0 to 2. An absent one is as risky as a count of 2."""
    rng = np.random.default_rng(0)
    count, absent = rng.integers(0, 3, 300), rng.random(300) < 0.3
    dense = np.column_stack([np.where(absent, np.nan, sign * count), np.ones(300)]).astype(dtype)
    cells = np.nonzero(~np.isnan(dense))
    X = sparse.csr_matrix((dense[cells], cells))
    y = ((count == 0) & ~absent if stored_zeros else absent).astype(int)
    return XGBClassifier(n_estimators=5, n_jobs=1).fit(X, y), X, y


@pytest.mark.parametrize("feature_range", [None, "observed"])
@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("read", [True, False])
def test_a_cell_that_moves_to_zero_is_covered_stored_or_not(read, stored, feature_range):
    trees, X, y = counts(stored)
    trees = trees if read else VotingClassifier([("trees", trees)], voting="soft").fit(X, y)
    robust = WDROBoundEstimator(
        FrozenEstimator(trees), 1, order=math.inf, feature_scale={0: 1}, feature_range=feature_range
    ).fit(X, y)
    ones = np.flatnonzero(X[:, 0].toarray().ravel() == 1)[:5]
    moved = X[ones]
    moved.data[moved.indices == 0] = 0
    if not stored:
        moved.eliminate_zeros()
    assert (trees.predict(moved) != y[ones]).all()
    assert robust.certify(X[ones], y[ones]).error.upper == 1
    assert not feature_range or robust.certify(X[ones], y[ones], radius=0.4).error.upper == 0


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("sign", [1, -1, -0.5])
def test_a_stored_zero_is_reached_in_any_float_and_at_the_end_of_a_range(sign, dtype):
    trees, X, y = counts(True, dtype, sign)
    robust = WDROBoundEstimator(
        FrozenEstimator(trees), order=math.inf, feature_scale={0: 1}, feature_range="observed"
    ).fit(X, y)
    rows = X[np.flatnonzero(X[:, 0].toarray().ravel() == sign)[:5]]
    moved = rows.copy()
    moved.data[moved.indices == 0] = 0
    assert trees.predict(moved).all() and not trees.predict(rows).any()
    found = robust.certify(rows, [0] * 5, radius=abs(sign), max_splits=200).error
    assert found.upper == 1 and found.reason is None
    assert robust.certify(rows, [0] * 5, radius=0.4).error.upper == 0


def test_stored_zeros_among_levels_that_move_are_refused():
    trees, X, y = counts(stored_zeros=True)
    robust = WDROBoundEstimator(
        FrozenEstimator(trees), categorical_features=[0], category_cost={0: 1}
    )
    with pytest.raises(ValueError, match="eliminate_zeros"):
        robust.fit(X, y)


@pytest.mark.parametrize("case", ["range past int8", "fitted on an array"])
def test_a_step_of_a_short_integer_beside_float32_is_covered(case):
    rng = np.random.default_rng(0)
    values = rng.integers(17, 90, (900, 3))
    X, y = contain(values, ["int8", "float32", "int8"], "pandas"), values[:, 0] // 2 % 2
    trees = XGBClassifier(n_estimators=30, max_depth=8, n_jobs=1)
    model, ranges = make_pipeline(StandardScaler(), trees), None
    if case == "range past int8":
        model = VotingClassifier([("unread", model)], voting="soft").fit(X, y)
        fitted, ranges = X, {0: (0, 130)}
    else:
        fitted, inner = X.to_numpy(), FrozenEstimator(model.fit(X.to_numpy(), y))
        model = ConstrainedNNClassifier(None, estimator=inner, **NET).fit(fitted[:40], y[:40])
    robust = WDROBoundEstimator(
        FrozenEstimator(model), 0, order=math.inf, feature_scale={0: 1}, feature_range=ranges
    ).fit(fitted, y)
    rows = X.drop_duplicates("a")
    rows = rows[model.predict(rows) != model.predict(rows.assign(a=rows["a"] + 1))]
    assert len(rows) > 10
    assert robust.certify(rows, model.predict(rows), radius=1).error.upper == 1


def test_trees_on_integers_that_float64_cannot_hold_get_no_proof():
    step = 2**37  # of float32, at nanoseconds since 1970
    X, y = 12_369_127 * step + np.repeat([0, 2 * step], 50)[:, None], np.repeat([0, 1], 50)
    trees = MODELS["lightgbm"]().fit(X, y)
    robust = WDROBoundEstimator(FrozenEstimator(trees), 0.2 * step, order=math.inf).fit(X, y)
    row = X[:1] + int(1.6 * step)
    assert trees.predict(row) != trees.predict(row - int(0.15 * step))
    assert robust.certify(row, trees.predict(row)).error.upper == 1 and "2**53" in robust.reason_


def test_sparse_flags_are_certified_as_dense_ones():
    X = pd.get_dummies(pd.Series(np.arange(90) % 3), prefix="k", sparse=True)
    y = np.arange(90) % 3 == 0
    model = FrozenEstimator(ConstrainedNNClassifier(None, **NET).fit(X, y))
    dense, found = (
        WDROBoundEstimator(model).fit(each, y).certify(each, y) for each in (X.sparse.to_dense(), X)
    )
    assert found.loss.upper == pytest.approx(dense.loss.upper)


def test_a_stored_zero_is_not_taken_for_an_absent_cell():
    trees, X, y = counts(stored_zeros=True)
    robust = WDROBoundEstimator(
        FrozenEstimator(trees), order=math.inf, feature_scale={0: 1}, feature_range="observed"
    ).fit(X, y)
    found = robust.certify(X, y, radius=0.5)
    assert found.error.upper == 0 and found.error.witness.X.nnz == X.nnz
    assert found.loss.upper == pytest.approx(log_losses(trees, X, y).mean(), rel=1e-4)


def test_a_sparse_cell_that_is_stored_twice_is_refused():
    trees, X, y = counts(stored_zeros=True)
    twice = sparse.csr_matrix(([1.0, 0.0, 1.0], [0, 0, 1], [0, 3, 3]), shape=(2, 2))
    robust = WDROBoundEstimator(FrozenEstimator(trees), order=math.inf).fit(X, y)
    assert trees.predict(twice)[0] != trees.predict(twice.toarray())[0]  # the last, not the sum
    with pytest.raises(ValueError, match="sum_duplicates"):
        robust.certify(twice, [0, 0])


def test_a_regressor_on_large_integers_moves_in_the_steps_that_lightgbm_sees():
    X = 1_700_000_000 + np.repeat([0, 256], 50)[:, None]  # float32 has steps of 128 here
    y = np.repeat([0.0, 1.0], 50)
    trees = LGBMRegressor(n_estimators=20, verbose=-1, n_jobs=1).fit(X, y)
    robust = WDROBoundRegressor(FrozenEstimator(trees), 10, order=math.inf).fit(X, y)
    rows = X[-1:] - 56
    worst = max(abs(trees.predict(rows + step)[0] - 1) for step in range(-10, 11))
    found = robust.set_params(loss="absolute_error").certify(rows, [1.0])
    assert worst > 0.5 and found.loss.upper == pytest.approx(worst) and found.whole == [0]


def test_a_column_that_no_dtype_changes_still_moves_by_fractions():
    X = pd.DataFrame({"age": np.arange(100) % 50})
    y = X["age"] > 24
    trees = make_pipeline(StandardScaler(), MODELS["forest"]()).fit(X, y)
    robust = WDROBoundEstimator(FrozenEstimator(trees), order=math.inf).fit(X, y)
    assert robust.decision_radius(X[24:25])["lower"].item() < 1 and not robust.certify(X, y).whole


def test_a_vote_asks_in_the_dtypes_of_the_fit_however_the_rows_come():
    asked = []

    def note(X):
        asked.append(list(map(str, X.dtypes)))
        return X

    rng = np.random.default_rng(0)
    X = contain(rng.integers(1, 12, (200, 3)), ["int8", "float32", "int8"], "pandas")
    y = np.sin(X["a"]) + np.cos(X["c"]) > 0
    base = make_pipeline(FunctionTransformer(note), StandardScaler(), MODELS["xgboost"]()).fit(X, y)
    model = SmoothedClassifier(FrozenEstimator(base), 0.01, feature_scale={"a": 1, "b": 1})
    model.set_params(n_samples=50, random_state=0).fit(X, y)
    asked.clear()
    votes = model.predict_proba(X)
    np.testing.assert_array_equal(model.predict_proba(X.assign(a=X["a"] + 0.0)), votes)
    assert {tuple(each) for each in asked} == {("float32", "float32", "int8")}
