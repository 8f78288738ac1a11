"""Rows as points of a domain, and the boxes around them."""

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from domains import points_in, points_of, random_boxes
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from skfairdro._data.containers import as_table
from skfairdro._verify.boxes.boxes import bisection, halves, is_empty, whole_domain, within

TABLE = pd.DataFrame(
    {
        "count": np.array([0, 3, 1, 7, 2, 2], dtype=np.int8),
        "share": np.array([0.1, np.nan, 0.7, 0.3, 0.9, 0.2], dtype=np.float32),
        "years": pd.array([1, 5, None, 2, 4, 3], dtype="Int64"),
        "owns": [True, False, True, True, False, False],
        "job": pd.Categorical(["b", "a", None, "c", "a", "b"]),
        "town": ["x", "y", "x", None, "y", "x"],
    }
)
DOMAIN = {"category_cost": {"job": 1, "town": 2.5}, "feature_range": "observed"}


@pytest.mark.parametrize("container", [pd.DataFrame, pl.from_pandas, pa.table])
def test_points_are_written_in_the_users_own_types(container):
    X = container(TABLE)
    points, rows = points_of(None, X, **DOMAIN), np.arange(6)
    written = points.write(rows, whole_domain(points, rows).high)
    assert type(written) is type(X)
    assert nw.from_native(written).schema == nw.from_native(X).schema
    table = as_table(written)
    assert table.iloc[0].tolist() == [7, np.float32(0.9), 5, True, "c", "y"]
    assert (table.isna() == TABLE.isna()).all(axis=None)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_points_of_a_matrix(container):
    points = points_of(None, container(np.array([[0, 2], [3, -1]])), feature_range="observed")
    written = points.write(np.arange(2), whole_domain(points, np.arange(2)).low)
    assert (sparse.csr_array(written).toarray() == [0, -1]).all()


def test_a_rows_own_value_is_allowed_outside_the_range():
    points = points_of(None, TABLE[["count"]], feature_range={"count": (1, 3.5)})
    row, values = np.full(4, 3), np.array([[-9.0], [1.5], [5], [8]])
    assert points.at_least(row, values).ravel().tolist() == [1, 2, 7, np.inf]
    assert points.at_most(row, values).ravel().tolist() == [-np.inf, 1, 3, 7]


@given(st.integers(0, 999), st.sampled_from([1, 2, np.inf]))
def test_clipping_and_splitting_lose_no_point(seed, norm):
    rng, points = np.random.default_rng(seed), points_of(None, TABLE, **DOMAIN)
    boxes, reach = random_boxes(points, 8, rng), rng.integers(1, 6, 8).astype(float)
    boxes = boxes.take((boxes.high > boxes.low).any(axis=1))
    clipped = within(points, boxes, reach[: len(boxes.rows)], norm)
    parts = halves(points, boxes, *bisection(points, boxes))
    assert not any(is_empty(part).any() for part in parts)
    for i in range(len(boxes.rows)):
        rows, grid = points_in(points, boxes, i, 3)
        first, second, kept = (
            ~((grid < each.low[i]) | (grid > each.high[i])).any(axis=1)
            for each in (*parts, clipped)
        )
        assert (first != second).all()
        assert kept[points.distances(rows, grid, norm) <= reach[i]].all()


@pytest.mark.parametrize(
    ("domain", "message"),
    [
        ({"category_cost": {"jobs": 1}}, "'jobs'"),
        ({"category_cost": {"job": -1}}, "'job' the cost -1"),
        ({"category_cost": {"count": 1}}, "'count', which is read as a number"),
        ({"feature_range": {"count": (3, 1)}}, "'count' the range .* holds no"),
        ({"feature_range": {"count": (1.2, 1.8)}}, "no whole number"),
        ({"feature_range": {"share": 3}}, "'share' the range 3"),
        ({"feature_range": {"job": (0, 1)}}, "'job', which is not a numeric"),
    ],
)
def test_refusals(domain, message):
    with pytest.raises(ValueError, match=message):
        points_of(None, TABLE, **domain)
