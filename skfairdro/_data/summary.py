"""The statistics of numeric columns, dense or sparse, and the columns that outliers dominate."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from skfairdro._utils.text import some, warn
from skfairdro._utils.types import Floats, Indices, Mask

# A standard deviation this many times the typical distance from the median hides the other values.
_DOMINATED = 30


class Summary(NamedTuple):
    """An entry for each column. ``spread`` is the median non-zero distance from the median."""

    mean: Floats
    std: Floats
    median: Floats
    spread: Floats
    largest: Floats  # in absolute value
    binary: Mask  # all is 0 or 1
    missing: Floats  # the share


def count_missing(block: Any) -> Indices:
    """The number of missing cells in each column."""
    if sparse.issparse(block):
        return np.bincount(block.indices[np.isnan(block.data)], minlength=block.shape[1])
    return np.count_nonzero(np.isnan(block), axis=0)


def summarise(block: Any) -> Summary:
    """The statistics of each column of a float matrix."""
    table = np.zeros((block.shape[1], 7))
    for j, nonzero in _nonzero_values(block):
        table[j] = _summarise(nonzero, block.shape[0])
    *numbers, binary, missing = table.T.copy()
    return Summary._make([*numbers, binary > 0, missing])


def _nonzero_values(block: Any) -> Iterator[tuple[int, Floats]]:
    """Each column's non-zero values, which is all that sparse and dense tables share."""
    if not sparse.issparse(block):
        yield from ((j, column[column != 0]) for j, column in enumerate(block.T))
        return
    by_column = block.tocsc()
    by_column.sum_duplicates()
    by_column.eliminate_zeros()
    for j in np.flatnonzero(np.diff(by_column.indptr)).tolist():
        yield j, by_column.data[by_column.indptr[j] : by_column.indptr[j + 1]]


def _summarise(nonzero: Floats, n_rows: int) -> tuple[float, ...]:
    n_zeros = n_rows - len(nonzero)
    present = nonzero[~np.isnan(nonzero)]
    missing = (len(nonzero) - len(present)) / n_rows
    if not len(present):
        return 0, 0, 0, 0, 0, False, missing
    size = np.abs(present).max()  # squares of very large or small values would leave float64
    if not n_zeros and (present == present[0]).all():
        return present[0], 0, present[0], 0, size, False, missing
    count, unit = len(present) + n_zeros, present / size
    mean = unit.sum() / count
    std = np.sqrt((np.square(unit - mean).sum() + n_zeros * mean**2) / count)
    values = present if n_zeros > count / 2 else np.append(present, np.zeros(n_zeros))
    median = 0.0 if n_zeros > count / 2 else float(np.median(values))
    distances = np.abs(values[:: len(values) // 4096 + 1] / size - median / size)
    distances = np.sort(distances[distances > 0])
    spread = distances[(len(distances) - 1) // 2] if len(distances) else std
    return mean * size, std * size, median, spread * size, size, bool((present == 1).all()), missing


def warn_of_outliers(
    names: Sequence[Hashable], std: Floats, spread: Floats, use: str, remedy: str
) -> None:
    """Name the columns whose standard deviation, which ``use`` needs, a few values have set."""
    if len(found := np.flatnonzero(std > _DOMINATED * spread)):
        warn(
            f"Column {some(repr(names[j]) for j in found.tolist())} has a few values far from the "
            f"rest, such as a code for a missing one. {use} its standard deviation, "
            f"{std[found[0]]:.3g}, where most values lie about {spread[found[0]]:.3g} from the "
            f"median. Replace or clip those values, or {remedy}."
        )
