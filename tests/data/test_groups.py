import itertools

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from skfairdro._data.containers import check_aligned, sensitive_table
from skfairdro._data.groups.encode import encode_groups

CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "objects": lambda v: np.array(v, dtype=object),
    "column": lambda v: np.array(v, dtype=object)[:, None],
    "series": lambda v: pd.Series(v, index=range(len(v), 0, -1)),
    "nullable": lambda v: pd.Series(v).convert_dtypes(),
    "arrow-backed": lambda v: pd.Series(v).convert_dtypes(dtype_backend="pyarrow"),
    "categorical": pd.Categorical,
    "index": pd.Index,
    "polars": pl.Series,
    "arrow": pa.array,
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("values", [["b", "a", "b"], [7, 2, 7], [True, False, True]])
def test_every_container_gives_the_same_sorted_groups(container, values):
    groups = encode_groups(CONTAINERS[container](values))
    assert groups.labels == sorted(set(values))
    assert type(groups.labels[0]) is type(values[0])
    assert groups.atoms.tolist() == [1, 0, 1]


def test_a_missing_value_gets_one_message_in_every_container():
    inputs = [make(v) for make in CONTAINERS.values() for v in (["a", None, "b"], [1, None, 2])]
    inputs += [
        ["a", np.nan, "b"],
        ["a", pd.NA, "b"],
        np.array([1, np.nan, 2], dtype=np.float16),
        np.ma.array([1, 5, 2], mask=[0, 1, 0]),
        np.array(["2020", "NaT", "2021"], dtype="datetime64[s]"),
        pd.arrays.ArrowExtensionArray(pa.array([1, np.nan, 2])),
        [("a", 1), ("a", None), ("b", 1)],
    ]
    messages = set()
    for values in inputs:
        with pytest.raises(ValueError, match="missing_groups='ignore'") as caught:
            encode_groups(values)
        messages.add(str(caught.value))
        assert encode_groups(values, missing_groups="ignore").atoms.tolist() == [0, -1, 1]
    assert len(messages) == 1


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table, dict])
def test_tables_name_their_columns(table):
    groups = encode_groups(table({"sex": ["m", "f", "m"], "age": [1, 2, 1]}))
    assert groups.labels == [("f", 2), ("m", 1)]
    assert groups.titles == ["sex=f, age=2", "sex=m, age=1"]
    assert groups.index().tolist() == groups.labels
    with pytest.raises(ValueError, match="column 'age' has missing"):
        encode_groups(table({"sex": ["m", "f"], "age": [1, None]}))


def test_columns_with_one_name_or_long_values_are_never_joined():
    long = "x" * 500
    rows = [("a,b", "c"), ("a", "b,c"), (long + "1", "c"), (long + "2", "c"), ("a", "b,c")]
    groups = encode_groups(pd.DataFrame(rows, columns=["s", "s"]))
    assert [groups.labels[atom] for atom in groups.atoms] == rows
    assert groups.n_groups == 4


def test_a_number_and_its_text_are_different_groups():
    with pytest.warns(UserWarning, match=r"\[1, '1'\]"):
        groups = encode_groups([1, "1", 1])
    assert groups.labels == [1, "1"]
    assert groups.titles == ["1", "'1'"]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        (["Male", " male", "Female"], r"'sex'.*' male', 'Male'"),
        (range(50), "'sex'.*identifier"),
        (["a", "?"], r"'sex'.*'\?'"),
    ],
)
def test_suspect_values_draw_a_warning(values, named):
    with pytest.warns(UserWarning, match=named):
        encode_groups(pd.Series(values, name="sex"))


def test_ordered_categories_keep_their_order_and_unused_ones_go():
    bands = pd.Categorical(["old", "young"], ["young", "middle", "old"], ordered=True)
    assert encode_groups(bands).labels == ["young", "old"]


@pytest.mark.parametrize("bad", ["sex", 3, {"a", "b"}, np.zeros((2, 2, 2)), [[1], [1, 2]], None])
def test_what_is_not_a_column_is_refused_by_name(bad):
    with pytest.raises(ValueError, match="sensitive_features"):
        encode_groups(bad)


def test_limits_are_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match=r"'id' has 20,000 groups.*identifier"):
        encode_groups(pd.Series(range(20_000), name="id"))
    with pytest.raises(ValueError, match="columns combined"):
        encode_groups(rng.integers(200, size=(30_000, 2)))
    with pytest.raises(ValueError, match="subgroups, past the limit"):
        encode_groups(rng.integers(200, size=(30_000, 5)), subgroup_depth=2)
    with pytest.raises(ValueError, match="memberships"):
        encode_groups(rng.integers(2, size=(1_000, 40)), subgroup_depth=10)


@given(st.integers(0, 999), st.integers(1, 5), st.integers(1, 40))
def test_conjunctions_match_brute_force(seed, depth, min_size):
    rng = np.random.default_rng(seed)
    table, values = rng.integers([2, 3, 4, 9], size=(60, 4)), rng.normal(size=60)
    expected = {}
    for label in itertools.product(*[[None, *np.unique(column)] for column in table.T]):
        used = [j for j in range(4) if label[j] is not None]
        rows = np.flatnonzero((table[:, used] == [label[j] for j in used]).all(axis=1))
        if 1 <= len(used) <= depth and len(rows) >= min_size:
            expected[label] = rows
    groups = encode_groups(table, subgroup_depth=depth, min_group_size=min_size)
    assert len(groups.labels) == len(expected)
    for g, label in enumerate(groups.labels):
        assert sorted(groups.rows_of(g)) == expected[label].tolist()
    assert groups.totals(values) == pytest.approx(
        [values[expected[k]].sum() for k in groups.labels]
    )


def test_take_keeps_the_groups_and_totals_skip_missing_rows():
    groups = encode_groups(["a", "b", None, "c"], missing_groups="ignore").take([1, 2, 3])
    assert groups.totals([[1, 2], [10, 20], [3, 4]]).tolist() == [[0, 0], [1, 2], [3, 4]]


@pytest.mark.parametrize("depth", [None, 1])
def test_all_values_missing_gives_no_groups(depth):
    groups = encode_groups([None, None], missing_groups="ignore", subgroup_depth=depth)
    assert groups.labels == []
    assert groups.totals([1, 1]).shape == (0,)


def test_a_random_fold_is_aligned_and_a_shuffled_column_is_not():
    frame = pd.DataFrame({"x": range(9), "s": list("abcabcabc")})
    fold = [7, 2, 2, 4]
    check_aligned(X=frame.iloc[fold], y=[0, 1, 1, 0], s=frame.s.iloc[fold], weight=None)
    with pytest.raises(ValueError, match="X and s have different pandas indexes"):
        check_aligned(X=frame, s=frame.s[::-1])
    with pytest.raises(ValueError, match="X has 9, s has 4"):
        check_aligned(X=frame, s=fold)


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame,
        pl.from_pandas,
        pa.table,
        np.asarray,
        lambda f: f.to_numpy().tolist(),
        lambda f: sparse.coo_matrix(f.to_numpy()),
    ],
)
def test_sensitive_columns_are_taken_from_any_table(convert):
    X = convert(pd.DataFrame({"x": [5, 6, 7], "s": [1, 0, 1]}))
    for columns in [1, [-1], *(["s", ["s"]] if hasattr(X, "columns") else [])]:
        assert encode_groups(sensitive_table(X, columns)).atoms.tolist() == [1, 0, 1]
    for columns in ["sex", [2], []]:
        with pytest.raises(ValueError, match="sensitive_columns"):
            sensitive_table(X, columns)
