"""The reference rows and the rows to explain as one table, from which rows are mixed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse

from skfairdro._data.columns import holds_numbers, numbers
from skfairdro._data.containers import as_table, container_of, densify, other_frame, stored_cells
from skfairdro._utils.types import Floats, Indices, Mask


@dataclass(frozen=True, eq=False)
class Pool:
    """The rows of ``reference`` and then those of ``X``, as a frame or a dense array.

    ``mix(sources)`` gives rows in the container of ``X``, whose cell ``i, j`` is that of the row
    ``sources[i, j]``. Where the two differ in type, a column takes that of ``X`` if it can, and is
    listed as ``converted``. ``stored`` marks the cells that a sparse container stores.
    """

    table: Any
    mix: Callable[[Indices], Any]
    converted: list[int]
    stored: Mask | None = None

    @classmethod
    def of(cls, reference: Any, X: Any) -> "Pool":
        """Join two ``indexable`` containers that have the same columns."""
        kinds = container_of(reference), container_of(X)
        if {*kinds} <= {"array", "sparse"}:
            return _arrays(reference, X)
        if kinds[0] != kinds[1]:
            raise ValueError(
                f"X and reference must be the same kind of table; got {kinds[1]} and {kinds[0]}. "
                "Pass both as the model received its rows at fit."
            )
        return _pandas(reference, X) if kinds[0] == "pandas" else _other_frames(reference, X)


def _arrays(reference: Any, X: Any) -> Pool:
    parts, dtype = [densify(reference), densify(X)], np.dtype(object)
    if {part.dtype.kind for part in parts} <= {*"biuf"}:
        dtype = X.dtype if _holds(X.dtype, parts[0]) else np.result_type(*parts)
    elif reference.dtype.kind == X.dtype.kind:  # otherwise NumPy would turn numbers into text
        dtype = np.result_type(*parts)
    table = np.concatenate(parts, dtype=dtype, casting="unsafe")
    converted = list(range(X.shape[1])) * (reference.dtype != X.dtype)
    if not (kinds := [type(each) for each in (X, reference) if sparse.issparse(each)]):
        return Pool(table, lambda sources: np.take_along_axis(table, sources, axis=0), converted)
    stored = np.concatenate([stored_cells(reference), stored_cells(X)])

    def mix(sources: Indices) -> Any:
        rows, columns = np.nonzero(np.take_along_axis(stored, sources, axis=0))
        places = rows.astype(np.int32), columns.astype(np.int32)
        return kinds[0]((table[sources[rows, columns], columns], places), shape=sources.shape)

    return Pool(table, mix, converted, stored)


@np.errstate(invalid="ignore", over="ignore")
def _holds(dtype: np.dtype, values: Floats) -> bool:
    """Whether a type can hold some numbers: as they are or, if it is a float, rounded."""
    cast = values.astype(dtype)
    if dtype.kind == "f":
        return np.array_equal(np.isinf(cast), np.isinf(values))
    return np.array_equal(cast, values)


def _pandas(reference: pd.DataFrame, X: pd.DataFrame) -> Pool:
    columns = [_joined(reference.iloc[:, j], X.iloc[:, j]) for j in range(X.shape[1])]

    def mix(sources: Indices) -> pd.DataFrame:
        index = pd.RangeIndex(len(sources))
        taken = (
            pd.Series(column.array.take(rows), index, column.dtype, copy=False)
            for column, rows in zip(columns, sources.T, strict=True)
        )
        return pd.DataFrame(dict(enumerate(taken)), copy=False).set_axis(X.columns, axis=1)

    converted = [
        j for j, (a, b) in enumerate(zip(reference.dtypes, X.dtypes, strict=True)) if a != b
    ]
    return Pool(pd.concat(columns, axis=1).set_axis(X.columns, axis=1), mix, converted)


def _joined(first: pd.Series, second: pd.Series) -> pd.Series:
    """One column after the other. It is categorical if either is, whatever their levels."""
    parts = [first, second]
    typed = [part.dtype for part in parts if isinstance(part.dtype, pd.CategoricalDtype)]
    if typed and first.dtype != second.dtype:
        levels = typed[0].categories
        for part in parts:
            found = pd.Index(part.dropna().unique().tolist())
            levels = levels.append(new) if len(new := found[~found.isin(levels)]) else levels
        dtype = pd.CategoricalDtype(levels, typed[0].ordered)
        parts = [part.astype(object).astype(dtype) for part in parts]
    elif first.dtype != second.dtype and all(map(holds_numbers, parts)):
        dtype = _number_type(first, second)
        parts = [
            part if part.dtype == dtype else pd.Series(numbers(part, part.name)).astype(dtype)
            for part in parts
        ]
    return pd.concat(parts, ignore_index=True)


def _number_type(first: pd.Series, second: pd.Series) -> Any:
    """The type of the second column if it holds the first, or else the reverse, or else float.

    So a flag may be boolean in one and 0/1 in the other, and a lone None makes no column objects.
    """
    for own, other in ((second, first), (first, second)):
        values, nullable = numbers(other, other.name), not isinstance(own.dtype, np.dtype)
        dtype = getattr(own.dtype, "numpy_dtype", own.dtype)
        if dtype.kind in "biuf" and _holds(dtype, values[~(nullable & np.isnan(values))]):
            return own.dtype
    return np.float64


def _other_frames(reference: Any, X: Any) -> Pool:
    frames: list[Any] = [other_frame(reference), other_frame(X)]
    names = frames[0].columns
    converted = [
        j for j, name in enumerate(names) if frames[0][name].dtype != frames[1][name].dtype
    ]
    for name in (names[j] for j in converted):
        common = _common_type(name, frames[0][name].drop_nulls(), frames[1][name].drop_nulls())
        frames = [frame.with_columns(common) for frame in frames]
    joined = nw.concat(frames)

    def mix(sources: Indices) -> Any:
        pairs = zip(joined.iter_columns(), np.ascontiguousarray(sources.T), strict=True)
        taken = {column.name: column[rows] for column, rows in pairs}
        return nw.from_dict(taken, backend=joined.implementation).to_native()

    return Pool(as_table(joined.to_native()), mix, converted)


def _common_type(name: str, first: Any, second: Any) -> nw.Expr:
    """A column in a type that holds the values of two series that have no nulls."""
    dtypes = [first.dtype, second.dtype]
    if not (len(first) and len(second)):
        return nw.col(name).cast(dtypes[bool(len(second))])
    if all(dtype.is_numeric() or dtype == nw.Boolean for dtype in dtypes):
        own, other = second.to_numpy(), first.to_numpy()
        if {own.dtype.kind, other.dtype.kind} <= {*"biuf"} and _holds(own.dtype, other):
            return nw.col(name).cast(second.dtype)
        whole = all(dtype.is_integer() for dtype in dtypes)
        return nw.col(name).cast(nw.Int64 if whole else nw.Float64)
    if all(dtype in (nw.String, nw.Categorical, nw.Enum) for dtype in dtypes):
        return nw.col(name).cast(nw.String).cast(nw.Categorical)
    raise ValueError(
        f"Column {name!r} has the type {dtypes[1]} in X and {dtypes[0]} in reference. Give it "
        "the same type in both."
    )
