from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from skfairdro import ConstrainedNNClassifier, WDROBoundEstimator
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.movement import Movement


def fitted(X, y, **params):
    return ConstrainedNNClassifier(None, max_epochs=2, random_state=0, **params).fit(X, y)


def read_only(X):
    values = X.to_numpy(copy=True)
    values.setflags(write=False)
    return values


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X.astype(int),
        lambda X: X.astype(np.float16),
        lambda X: X.astype("Int64"),
        lambda X: X.astype("double[pyarrow]"),
        lambda X: X.astype(pd.SparseDtype(float, 0)),
        lambda X: X.map(Decimal),
        lambda X: X.to_numpy(np.uint8),
        lambda X: X.to_numpy(object),
        lambda X: X.to_numpy().tolist(),
        lambda X: sparse.coo_matrix(X.to_numpy()),
        lambda X: sparse.csc_array(X.to_numpy()),
        lambda X: pl.DataFrame(X.to_dict("list")),
        read_only,
    ],
)
def test_numbers_in_any_container_give_the_clean_result(people, convert):
    X, y, _ = people
    X = X[["age", "hours"]].assign(bonus=(X["age"] % 7 == 0) * X["hours"])
    assert_array_equal(
        fitted(convert(X), y).predict_proba(convert(X)), fitted(X, y).predict_proba(X)
    )


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X.astype({"job": "category"}),
        lambda X: X.astype({"job": pd.CategoricalDtype(["x", "nurse", "driver", "clerk"])}),
        lambda X: X.astype({"job": object}),
        lambda X: X.convert_dtypes(),
        lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
        lambda X: pl.from_pandas(X),
        lambda X: pl.from_pandas(X).cast({"job": pl.Categorical}),
        lambda X: X.to_numpy(),
    ],
)
def test_levels_and_missing_values_in_any_container_give_the_clean_result(people, convert):
    X, y, _ = people
    X.loc[::9, "job"], X.loc[::11, "age"] = None, np.nan
    assert_array_equal(
        fitted(convert(X), y).predict_proba(convert(X)), fitted(X, y).predict_proba(X)
    )


def test_a_missing_number_is_the_median_and_an_unseen_level_is_a_rare_one(people):
    X, y, _ = people
    X.loc[0, "job"] = "seen once"
    model = fitted(X, y)
    odd = X[:5].assign(age=np.nan, job="never seen")
    plain = X[:5].assign(age=X["age"].median(), job="seen once")
    assert_array_equal(model.predict_proba(odd), model.predict_proba(plain))


def test_being_missing_can_be_learnt(people):
    X, y, _ = people
    X["age"] = X["age"].where(y == 1)
    assert ConstrainedNNClassifier(None, max_epochs=10, random_state=0).fit(X, y).score(X, y) > 0.99


@pytest.mark.parametrize(("scale", "shift"), [(1, 1.7e9), (1e200, 0), (1e-200, 0)])
def test_units_and_offsets_do_not_matter(people, scale, shift):
    X, y, _ = people
    other = X.assign(age=X["age"] * scale + shift)
    assert_allclose(fitted(other, y).predict_proba(other), fitted(X, y).predict_proba(X), atol=1e-5)


@pytest.mark.parametrize(
    ("age", "message"),
    [
        (lambda age: age.astype(str), "'age' holds numbers as text"),
        (lambda age: age.astype(str).where(age > 30, "?"), r"'age' holds numbers as text.*'\?'"),
        (lambda age: age.where(age > 18, np.inf), "'age' contains infinity"),
        (lambda age: pd.to_datetime(age, unit="D"), "'age' holds dates"),
        (lambda age: pd.to_datetime(age, unit="D").dt.date, "'age' holds dates"),
        (lambda age: age + 1j, "Complex data not supported, in column 'age'"),
    ],
)
def test_an_unusable_column_is_refused_by_name(people, age, message):
    X, y, _ = people
    with pytest.raises(ValueError, match=message):
        fitted(X.assign(age=age(X["age"])), y)


def test_a_column_of_lists_is_read_as_their_text(people):
    X, y, _ = people
    listed = X.assign(job=[[job] for job in X["job"]])
    with pytest.warns(UserWarning, match="'job' holds lists or dicts"):
        model = fitted(listed, y)
    assert_array_equal(model.predict_proba(listed), fitted(X, y).predict_proba(X))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"sensitive_columns": []}, "sensitive_columns is empty"),
        ({"sensitive_columns": ["age", "hours", "job"]}, "names every column"),
        ({"class_weight": {0: 0, 1: 0}}, "not all zero"),
    ],
)
def test_parameters_that_leave_nothing_to_learn_from_are_refused(people, parameters, message):
    X, y, _ = people
    X = X.assign(age=X["age"] > 40, hours=X["hours"] > 40)
    with pytest.raises(ValueError, match=message):
        fitted(X, y, **parameters)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"feature_scale": {"age": 0}}, "gives 'age' the unit 0"),
        ({"feature_range": {"job": (0, 1)}}, "'job', which is not a numeric input"),
        ({"category_cost": {"age": 1}}, "'age', which is read as a number"),
    ],
)
def test_a_move_that_does_not_suit_its_column_is_refused_by_name(people, parameters, message):
    X, y, _ = people
    with pytest.raises(ValueError, match=message):
        WDROBoundEstimator(max_epochs=1, **parameters).fit(X, y)


def test_columns_that_changed_since_fit_are_refused_by_name(people):
    X, y, _ = people
    model = fitted(X, y)
    with pytest.raises(ValueError, match=r"(?s)same order.*got \['hours', 'age', 'job'\]"):
        model.predict(X[["hours", "age", "job"]])
    with pytest.raises(ValueError, match=r"now missing:\n- job"):
        model.predict(X[["age", "hours"]])
    with pytest.raises(ValueError, match="'job' had levels such as 'clerk'"):
        model.predict(X.assign(job=1))
    with pytest.raises(ValueError, match="'age' is read as numbers"):
        model.predict(X.assign(age="?"))


def test_listed_codes_are_categorical(people):
    X, y, _ = people
    codes = X.assign(job=X["job"].astype("category").cat.codes)
    listed = fitted(codes, y, categorical_features=["job"])
    assert_array_equal(listed.predict_proba(codes), fitted(X, y).predict_proba(X))


@given(arrays(float, (12, 3), elements=st.sampled_from([0, 0, 1, -2.5, 40, 1e6, np.nan])))
def test_statistics_agree_with_pandas(values):
    frame = pd.DataFrame(values)
    for X in (values, sparse.csr_array(values)):
        encoder = ColumnEncoder.fit(X)
        assert_allclose(encoder.std, frame.std(ddof=0).fillna(0), atol=1e-6)
        assert_allclose(encoder.median, frame.median().fillna(0))
        assert encoder.transform(X).batch().numeric.isfinite().all()


def test_a_move_is_the_same_in_raw_and_encoded_units(people):
    X, _, _ = people
    X.loc[0, "age"] = np.nan
    encoder = ColumnEncoder.fit(X)
    movement = Movement.resolve(encoder, {"age": 5})
    batch = encoder.transform(X).batch()
    moved = movement.apply(batch, batch.numeric.new_full((len(X), 1), 0.8))
    assert_allclose(moved.numeric, encoder.transform(X.assign(age=X["age"] + 4)).batch().numeric)
    assert movement.fixed == ["hours", "job"]
