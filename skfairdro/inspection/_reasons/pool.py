"""The reference rows and the rows to explain as one table, from which rows are mixed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse

from skfairdro._data.containers import as_table, container_of, densify, other_frame
from skfairdro._utils.types import Indices


@dataclass(frozen=True, eq=False)
class Pool:
    """The rows of ``reference`` and then those of ``X``, as a frame or a dense array.

    ``mix(sources)`` gives rows in the container of ``X``, whose cell ``i, j`` is that of the row
    ``sources[i, j]``.
    """

    table: Any
    mix: Callable[[Indices], Any]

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
    parts = [densify(reference), densify(X)]
    kinds = {part.dtype.kind for part in parts}
    alike = len(kinds) == 1 or kinds <= {*"biuf"}  # otherwise NumPy would turn numbers into text
    table = np.concatenate(parts, dtype=None if alike else object)
    container = type(X) if sparse.issparse(X) else np.asarray
    return Pool(table, lambda sources: container(np.take_along_axis(table, sources, axis=0)))


def _pandas(reference: pd.DataFrame, X: pd.DataFrame) -> Pool:
    columns = [_joined(reference.iloc[:, j], X.iloc[:, j]) for j in range(X.shape[1])]

    def mix(sources: Indices) -> pd.DataFrame:
        index = pd.RangeIndex(len(sources))
        taken = (
            pd.Series(column.array.take(rows), index, column.dtype, copy=False)
            for column, rows in zip(columns, sources.T, strict=True)
        )
        return pd.DataFrame(dict(enumerate(taken)), copy=False).set_axis(X.columns, axis=1)

    return Pool(pd.concat(columns, axis=1).set_axis(X.columns, axis=1), mix)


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
    elif first.dtype.kind in "iuf" and second.dtype == object and second.isna().all():
        parts[1] = pd.Series(np.nan, second.index)  # a lone None does not make numbers objects
    return pd.concat(parts, ignore_index=True)


def _other_frames(reference: Any, X: Any) -> Pool:
    frames: list[Any] = [other_frame(reference), other_frame(X)]
    for name in frames[0].columns:
        dtypes = [frame.schema[name] for frame in frames]
        if dtypes[0] != dtypes[1]:
            filled = [f.schema[name] for f in frames if f[name].null_count() < len(f)] or dtypes
            common = _common_type(name, filled)
            frames = [frame.with_columns(common) for frame in frames]
    joined = nw.concat(frames)

    def mix(sources: Indices) -> Any:
        pairs = zip(joined.iter_columns(), np.ascontiguousarray(sources.T), strict=True)
        taken = {column.name: column[rows] for column, rows in pairs}
        return nw.from_dict(taken, backend=joined.implementation).to_native()

    return Pool(as_table(joined.to_native()), mix)


def _common_type(name: str, dtypes: list[Any]) -> nw.Expr:
    """A column in a type that holds the values of all the ``dtypes``."""
    if len(dtypes) == 1:
        return nw.col(name).cast(dtypes[0])
    if all(dtype.is_numeric() or dtype == nw.Boolean for dtype in dtypes):
        whole = all(dtype.is_integer() for dtype in dtypes)
        return nw.col(name).cast(nw.Int64 if whole else nw.Float64)
    if all(dtype in (nw.String, nw.Categorical, nw.Enum) for dtype in dtypes):
        return nw.col(name).cast(nw.String).cast(nw.Categorical)
    raise ValueError(
        f"Column {name!r} has the type {dtypes[1]} in X and {dtypes[0]} in reference. Give it "
        "the same type in both."
    )
