"""Rows and models on which a bound by splitting could be false, or its witness wrong."""

import copy
import math
import pickle

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import skorch
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder
from sklearn.tree import DecisionTreeClassifier
from torch import nn

from skfairdro import ConstrainedNNClassifier, WDROBoundEstimator
from skfairdro.wdro._ball import allocate

ONLY_JOB = {"feature_scale": {}, "category_cost": {"job": 1}}


def wrapped(model, X, y, radius=0, **options):
    return WDROBoundEstimator(FrozenEstimator(model), radius, **options).fit(X, y)


def one_hot(columns, model, **options):
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False, **options)
    return make_pipeline(make_column_transformer((encoder, columns)), model)


def test_a_row_whose_label_changes_keeps_its_values():
    X, y = np.arange(10.0, 30)[:, None], np.arange(20) > 9
    tree = DecisionTreeClassifier().fit(X, y)
    error = wrapped(tree, X, y, label_cost=2).certify(X, y, 0.8).error
    witness = error.witness
    relabelled = witness.y != y[witness.source]
    assert relabelled.any()
    np.testing.assert_array_equal(witness.X[relabelled], X[witness.source][relabelled])
    assert witness.weight @ (tree.predict(witness.X) != witness.y) == pytest.approx(error.lower)


def test_a_threshold_at_the_very_radius_is_reached_however_it_is_rounded():
    X, y = np.repeat([[-1.0], [1]], 20, axis=0), np.arange(40) > 19
    model = HistGradientBoostingClassifier(max_iter=2).fit(X, y)
    assert not model.predict([[0]]) and 1 / 49 * 49 < 1
    moves = {"feature_scale": {0: 49}, "order": math.inf}
    error = wrapped(model, X, y, **moves).certify(X[20:], y[20:], 1 / 49).error
    assert error.closed and error.upper == pytest.approx(1)


def test_the_cut_off_of_a_skorch_net_counts_when_only_levels_move():
    X, y = pd.DataFrame({"job": ["a", "b", "c"] * 2}), np.float32([0, 1, 1] * 2)
    module = nn.Linear(3, 1, bias=False)
    module.weight.data = torch.tensor([[-3.0, -0.4, -0.2]])
    net = skorch.NeuralNetBinaryClassifier(module, threshold=0.3, max_epochs=0, train_split=None)
    model = one_hot(["job"], net, dtype=np.float32).fit(X, y)
    assert model.predict(X[:3]).tolist() == [0, 1, 1]
    try:
        copy.deepcopy(net)
    except pickle.UnpicklingError:
        pytest.skip("this skorch cannot copy its nets under this torch")
    error = wrapped(model, X, y, order=math.inf, **ONLY_JOB).certify(X[:1], y[:1], 1).error
    assert error.lower == error.upper == 1


def test_a_range_is_covered_where_the_dtype_of_the_rows_is_narrower():
    X = pd.DataFrame({"debt": np.arange(0, 400, 10)})
    y = X["debt"] > 200
    model = wrapped(DecisionTreeClassifier().fit(X, y), X, y, feature_range="observed")
    found = model.decision_radius(X[:3].astype(np.int8))
    np.testing.assert_allclose(found["lower"], [206, 196, 186])
    assert found["upper"].tolist() == [206, 196, 186]


def test_integers_too_large_for_float64_still_move():
    X, y = pd.DataFrame({"time": 2**60 + 2**40 * np.arange(8)}), np.arange(8) > 3
    model = wrapped(DecisionTreeClassifier().fit(X, y), X, y, feature_range={"time": (0, None)})
    found = model.decision_radius(X)
    assert (found["lower"] <= 2**40 * np.array([4, 3, 2, 1, 1, 2, 3, 4])).all()
    assert "e+18" in found["change"][0]


@pytest.mark.parametrize("container", [pd.DataFrame, np.asarray, pl.from_pandas])
@pytest.mark.parametrize("level", [0.5, 300])
def test_levels_are_covered_where_the_dtype_of_the_rows_is_narrower(container, level):
    X = pd.DataFrame({"job": [0, 1, level] * 4})
    y, moves = X["job"] == level, ONLY_JOB | {"category_cost": {0: 1}}
    tree = one_hot([0], DecisionTreeClassifier()).fit(container(X), y)
    found = wrapped(tree, container(X), y, **moves).decision_radius(container(X[:2].astype("i1")))
    np.testing.assert_allclose(found[["lower", "upper"]], 1)


def test_a_column_of_text_may_be_missing_in_all_the_rows():
    X = pd.DataFrame({"job": ["a", "b", "c"] * 9, "debt": np.arange(27.0)})
    moves = {"category_cost": {"job": 1}, "max_epochs": 20, "training": None}
    model = WDROBoundEstimator(handle_unknown="ignore", random_state=0, **moves)
    model.fit(X, X["debt"] > 13)
    found = model.decision_radius(X[:1].assign(job=np.nan), max_splits=50)
    assert "job" not in found["change"][0]


@pytest.mark.parametrize("container", [pd.DataFrame, np.asarray])
def test_each_missing_cell_stays_the_kind_of_missing_value_that_it_is(container):
    X = container(pd.DataFrame({"job": pd.Series([None, np.nan, "a", "b"] * 4, dtype=object)}))
    y = np.array([0, 1, 0, 1] * 4)
    model = one_hot([0], LogisticRegression()).fit(X, y)
    assert (model.predict(X) == y).all()
    moves = ONLY_JOB | {"category_cost": {0: 1}, "order": math.inf}
    error = wrapped(model, X, y, **moves).certify(X, y, 1).error
    witness = error.witness
    assert error.lower == error.upper == 0.5
    assert witness.weight @ (model.predict(witness.X) != witness.y) == 0.5


def test_trees_that_float32_rows_cross_otherwise_than_float64_ones_keep_their_dtypes():
    xgboost, rng = pytest.importorskip("xgboost"), np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(18, 48, (300, 2)), columns=["debt", "age"])
    X = X.astype({"debt": np.int8, "age": np.float32})
    y = np.sin(X["age"]) + X["debt"] / 30 > 1
    model = make_pipeline(MinMaxScaler(), xgboost.XGBClassifier(n_estimators=9)).fit(X, y)
    assert (model.predict(X) != model.predict(X.astype(float))).any()
    found = wrapped(model, X, y, feature_scale={"debt": 1}).certify(X, y, 0.01)
    assert found.error.closed and found.whole == ["debt"] and "keep the dtypes" in repr(found)
    assert found.error.witness.X.dtypes.equals(X.dtypes)
    kept = wrapped(model, X, y, feature_scale={"debt": 1}, feature_range="observed")
    assert kept.certify(X, y, 0.01).error.closed


@pytest.mark.parametrize("corrected", [False, True])
def test_the_reason_names_what_cannot_be_read(corrected):
    lightgbm, X = pytest.importorskip("lightgbm"), np.random.default_rng(0).normal(size=(80, 2))
    y, model = X[:, 0] > 0, lightgbm.LGBMClassifier(n_estimators=3, linear_tree=True, verbose=-1)
    if corrected:
        model = ConstrainedNNClassifier(None, estimator=model, max_epochs=1)
    error = wrapped(model.fit(X, y), X, y).certify(X[:20], y[:20], 0.1).error
    assert error.empirical < error.lower < error.upper == 1 and "linear_tree" in error.reason


def test_a_threshold_of_ones_own_is_proved_and_its_change_reads_plainly():
    X = pd.DataFrame({"debt": [0.5, 1.5, 2.5, 3.5] * 10})
    y = np.arange(40) % 4 * 10 + np.arange(40) // 4 > 16  # risks of 0, 0.3, 1 and 1
    tree = lightgbm.LGBMClassifier(min_child_samples=1, verbose=-1).fit(X, y)
    own = ConstrainedNNClassifier(None, estimator=FrozenEstimator(tree), threshold=0.2).fit(X, y)
    found = wrapped(own, X, y, feature_scale={"debt": 1}).decision_radius(X[:2])
    assert found["lower"].tolist() == pytest.approx([0.5, 0.5])
    assert found["change"].tolist() == ["debt from 0.5 to 1.0001", "debt from 1.5 to 1"]


@pytest.mark.filterwarnings("error")
def test_a_gain_for_a_move_of_a_hair_has_a_finite_price():
    values, costs = np.array([[0, 1.0, 1.5], [0, 1, 3]]), np.array([[0, 5e-324, 4], [0, 5e-324, 4]])
    plan = allocate(values, costs, np.array([0.5, 0.5]))
    assert plan.price == pytest.approx(0.5) and plan.cheap.tolist() == [1, 1]
    assert plan.share[1] == pytest.approx(0.5) and plan.dear.tolist() == [1, 2]
