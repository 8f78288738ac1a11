"""The columns of a table: whether they hold numbers or levels, their values, and their dtypes."""

import re
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from pandas.api import types
from scipy import sparse

from skfairdro._data.containers import (
    as_table,
    column_at,
    column_names,
    evenly_spaced,
    indexable,
    is_frame,
    listed_categoricals,
    other_frame,
    write_columns,
)
from skfairdro._utils.text import warn
from skfairdro._utils.types import Floats, Indices, Mask

_NUMBER_KINDS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}
_DATE_KINDS = {"date", "datetime", "datetime64", "time", "timedelta", "timedelta64", "period"}
_NEARLY_ALL = 0.9
_INDEX_NAME = re.compile(r"index|Unnamed: 0(\.\d+)?|level_0|__index_level_0__|")
DOUBLE = np.dtype(np.float64)


def _is_declared(column: Any) -> bool:
    dtype = column.dtype
    return isinstance(dtype, pd.CategoricalDtype) or str(dtype).startswith("dictionary")


def holds_numbers(column: Any) -> bool:
    """Whether a column holds numbers, in whatever dtype, and is not declared categorical."""
    if _is_declared(column):
        return False
    return column.dtype.kind in "biufc" or types.infer_dtype(column) in _NUMBER_KINDS


def non_numeric(table: Any) -> list[int]:
    """The positions of the columns of a table that hold something other than numbers."""
    if not isinstance(table, pd.DataFrame) and table.dtype.kind in "biuf":
        return []
    return [j for j in range(table.shape[1]) if not holds_numbers(column_at(table, j))]


def categorical_positions(table: Any, kept: list[int], categorical_features: Any) -> list[int]:
    """Those of the ``kept`` columns that are listed, or that hold categories or text.

    Dates, and numbers that were read as text, are refused.
    """
    names = column_names(table)
    listed, others = {*listed_categoricals(categorical_features, names)}, {*non_numeric(table)}
    for j in sorted(others.intersection(kept) - listed):
        column, name = column_at(table, j), names[j]
        if _is_declared(column):
            continue
        if holds_dates(column):
            raise _dates_refused(name)
        mixed = column.dtype.name == "object" and types.infer_dtype(column) != "string"
        if mixed and not all(map(types.is_hashable, column)):
            warn(f"Column {name!r} holds lists or dicts, so each of its values is read as text.")
        else:
            _refuse_numbers_as_text(column, name)
    return sorted((listed | others).intersection(kept))


def _dates_refused(name: Hashable) -> ValueError:
    return ValueError(
        f"Column {name!r} holds dates or durations. Turn them into numbers, such as days "
        "since a fixed date, or drop the column."
    )


def _refuse_numbers_as_text(column: Any, name: Hashable) -> None:
    codes, values = pd.factorize(column)
    counts = np.bincount(codes + 1, minlength=len(values) + 1)[1:]
    sample = slice(None, None, max(1, len(values) // 2000))
    text = pd.Series(values[sample], dtype=object).astype(str)
    parses = _are_numbers(text)
    if not parses.any():
        return
    if max(parses.mean(), np.average(parses, weights=counts[sample])) >= _NEARLY_ALL:
        text = pd.Series(values, dtype=object).astype(str)
        others = text[~_are_numbers(text)].tolist()[:3]
        found = f"beside {others}" if others else f"such as {text.iloc[0]!r}"
        raise ValueError(
            f"Column {name!r} holds numbers as text, {found}. Convert it with pandas.to_numeric, "
            "or read the file with na_values=, decimal= or thousands=. If the values are "
            "category codes, give the column the 'category' dtype."
        )


def _are_numbers(text: pd.Series) -> Mask:
    stripped = text.str.replace(r"[\s,%$€£]", "", regex=True)
    return pd.to_numeric(stripped, errors="coerce").notna().to_numpy()


def holds_dates(column: Any) -> bool:
    """Whether a column holds dates, times or durations, and is not declared categorical."""
    return column.dtype.kind in "mM" or types.infer_dtype(column) in _DATE_KINDS


def saved_indexes(table: Any, withheld: Sequence[int]) -> list[int]:
    """The positions of the columns of a table that seem to be a row index from a file."""
    names = table.columns.tolist() if isinstance(table, pd.DataFrame) else []
    found = [j for j, name in enumerate(names) if _INDEX_NAME.fullmatch(str(name))]
    return [j for j in found if j not in withheld and _numbers_rows(column_at(table, j), names[j])]


def refuse_indexes(table: Any, positions: list[int]) -> None:
    """In a sorted file, the number of a row foretells its label, and that of a new row does not."""
    if positions:
        raise ValueError(
            f"Column {table.columns[positions[0]]!r} looks like a saved row index, and would be "
            "used as an input. Drop it, or read the file with index_col=0. If it is a real input, "
            "rename it."
        )


def _numbers_rows(column: Any, name: Hashable) -> bool:
    """Files that were joined repeat their numbers, and ``index`` may name a real input."""
    if not holds_numbers(column) or len(column) < 10:
        return False
    values = numbers(column, name)
    share = len(np.unique(values)) / len(values)
    return bool((values % 1 == 0).all()) and share >= (1 if name == "index" else 0.2)


def distinct(column: Any) -> tuple[Indices, list[Any]]:
    """Each row's index among the distinct values (-1 if missing), and those values."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, used = pd.factorize(column.array.codes)
        present = used >= 0
        values = column.dtype.categories.to_numpy()[used[present]].tolist()
        return np.where(present, np.cumsum(present) - 1, -1)[codes], values
    if column.dtype.kind == "f":
        column = numbers(column, "")
    try:
        codes, uniques = pd.factorize(column)
    except TypeError:
        codes, uniques = pd.factorize(
            pd.Series(column).map(lambda v: v if types.is_hashable(v) else str(v))
        )
    values = uniques.tolist()
    if set(map(type, values)) <= {str, int, float}:
        return codes, values
    return codes, [value.item() if isinstance(value, np.generic) else value for value in values]


def numbers(column: Any, name: Hashable) -> Floats:
    """A column as float64, with NaN where a value is missing."""
    kind = column.dtype.kind
    if kind == "c":
        raise ValueError(f"Complex data not supported, in column {name!r}.")
    if kind in "mM":
        raise _dates_refused(name)
    if kind in "biuf" and isinstance(column.dtype, np.dtype):
        return np.asarray(column, dtype=np.float64)
    if kind in "biuf":
        return column.to_numpy(dtype=np.float64, na_value=np.nan)
    values = np.asarray(column, dtype=object)
    try:
        return np.where(pd.isna(values), np.nan, values).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"Column {name!r} is read as numbers, but: {error}. Write a missing value as NaN, "
            "or fit with the column among categorical_features."
        ) from None


def number_block(X: Any, positions: list[int], names: list[Hashable]) -> Any:
    """Some columns as one float64 matrix, sparse if ``X`` is. Infinity is refused by name."""
    whole = positions == list(range(X.shape[1]))
    if sparse.issparse(X):
        block = X if whole else X[:, positions]
        infinite = block.indices[np.isinf(block.data)]
    else:
        if isinstance(X, np.ndarray) and X.dtype.kind in "biuf":
            block = np.asarray(X if whole else X[:, positions], dtype=np.float64, order="C")
        else:
            block = np.empty((X.shape[0], len(positions)))
            for index, (position, name) in enumerate(zip(positions, names, strict=True)):
                block[:, index] = numbers(column_at(X, position), name)
        infinite = np.nonzero(np.isinf(block))[1]
    if len(infinite):
        raise ValueError(
            f"Column {names[infinite[0]]!r} contains infinity. Replace it with a finite value, "
            "or with NaN to treat it as missing."
        )
    return block


def column_dtypes(X: Any, positions: Collection[int]) -> list[Any]:
    """The dtypes of some columns of an ``indexable`` container, as pandas or numpy has them."""
    if is_frame(X):
        dtypes = as_table(X).dtypes.tolist()
        return [dtypes[j] for j in positions]
    return [X.dtype] * len(positions)


def plain(dtype: Any) -> np.dtype:
    """The numpy dtype behind a nullable, Arrow or sparse one; object if there is none."""
    found = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))
    return found if isinstance(found, np.dtype) else np.dtype(object)


def are_integers(dtypes: Sequence[Any]) -> Mask:
    return np.array([plain(dtype).kind in "biu" for dtype in dtypes], dtype=bool)


def for_fractions(dtype: Any) -> Any:
    """``dtype`` if it is a float, or else float64, in which a fraction can be written."""
    if plain(dtype).kind == "f" and plain(dtype).itemsize <= 8:
        return dtype
    is_sparse = isinstance(dtype, pd.SparseDtype)
    return pd.SparseDtype(DOUBLE, float(dtype.fill_value)) if is_sparse else DOUBLE


def float_widths(dtypes: Sequence[Any]) -> Indices:
    """The bytes of each float dtype. Integers are reckoned with in float64."""
    widths = {dtype: plain(for_fractions(dtype)).itemsize for dtype in set(dtypes)}
    return np.array([widths[dtype] for dtype in dtypes], dtype=np.intp)


def common_widths(dtypes: Sequence[Any]) -> Indices:
    """The same, but short integers beside float32 are reckoned with in that, as libraries do."""
    kinds = {dtype: plain(dtype) for dtype in set(dtypes)}
    common = np.result_type(np.bool_, *kinds.values())
    widths = float_widths(dtypes)
    return np.minimum(widths, 4) if common.kind == "f" and common.itemsize < 8 else widths


def has_single(X: Any) -> bool:
    """Whether some column holds floats of less than 64 bits."""
    X = indexable(X)
    return bool((float_widths(column_dtypes(X, range(X.shape[1]))) < 8).any())


def integer_limits(dtype: Any) -> tuple[int, int]:
    """The least and the greatest value of a dtype, among the integers that float64 holds."""
    if plain(dtype).kind == "b":
        return 0, 1
    limits = np.iinfo(plain(dtype))
    return max(limits.min, -(2**53)), min(limits.max, 2**53)


@np.errstate(over="ignore")
def round_down(values: Floats, whole: Any, width: Any) -> Floats:
    """The greatest values up to ``values`` that are floats of ``width`` bytes, and ``whole``."""
    values = np.where(whole, np.floor(values), values)
    for size in (size for size in (2, 4) if np.any(width == size)):
        near = values.astype(f"f{size}")
        below = np.where(near > values, np.nextafter(near, -np.inf), near)
        values = np.where(width == size, below, values)
    return values


def write_numbers(X: Any, positions: list[int], values: Floats, dtypes: Sequence[Any]) -> Any:
    """A copy of an ``indexable`` container with ``values`` in some columns, each in its dtype.

    An array has one dtype, so they must then be alike.
    """
    frame = other_frame(X)
    for dtype in dict.fromkeys(dtypes):
        alike = [j for j, each in enumerate(dtypes) if each is dtype or each == dtype]
        where, block = [positions[j] for j in alike], values[:, alike]
        if frame is not None and plain(dtype).kind in "biu":  # which may hold a null
            written = nw.from_native(write_columns(X, where, block))
            names = (frame.columns[j] for j in where)
            X = written.with_columns(*(written[n].cast(frame.schema[n]) for n in names)).to_native()
        elif isinstance(dtype, np.dtype):
            X = write_columns(X, where, block.astype(dtype, copy=False))
        else:
            columns = pd.DataFrame(block)
            columns = columns if isinstance(dtype, pd.SparseDtype) else columns.astype("Float64")
            X = write_columns(X, where, columns.astype(dtype))
    return X


def spread_rows(column: Any, most: int) -> Indices:
    """Up to ``most`` rows that hold values from a numeric column's lowest to its highest."""
    if not holds_numbers(column) or column.dtype.kind == "c":
        return np.zeros(0, np.intp)
    values, first = np.unique(numbers(column, ""), return_index=True)
    first = first[~np.isnan(values)]
    return first[evenly_spaced(len(first), most)] if len(first) else first
