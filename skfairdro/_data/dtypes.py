"""The dtypes of numeric columns: which values they hold, and writing numbers in them."""

from collections.abc import Collection, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from skfairdro._data.containers import as_table, indexable, is_frame, other_frame, write_columns
from skfairdro._utils.types import Floats, Indices, Mask

DOUBLE = np.dtype(np.float64)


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


def is_integer(dtype: Any) -> bool:
    return plain(dtype).kind in "biu"


def are_integers(dtypes: Sequence[Any]) -> Mask:
    return np.array(list(map(is_integer, dtypes)), dtype=bool)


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
def held(values: Floats, whole: Any, width: Any) -> Floats:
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
        if frame is not None and is_integer(dtype):  # which may hold a null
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
