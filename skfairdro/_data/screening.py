"""What a fit saw in each column, and the warnings of outliers, blank columns and new levels."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import bdtrc

from skfairdro._data.levels import could_be_alike, warn_of_twins
from skfairdro._utils.settings import holding
from skfairdro._utils.text import count_of_rows, some, warn
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro._utils.validation import options

# A standard deviation this many times the typical distance from the median hides the other values.
_DOMINATED = 30
HANDLE_UNKNOWN = options("warn", "error", "ignore")

_SCREENING = ContextVar("screening", default=True)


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


def unscreened() -> AbstractContextManager[None]:
    """Warn of nothing for a while: the package's own copies of a few rows are no sample."""
    return holding(_SCREENING, False)


@dataclass(frozen=True, eq=False)
class Seen:
    """What a fit saw, beyond what it gave a code.

    ``missing`` is the share of missing cells in each numeric and then each categorical column.
    ``rare_share`` is the share of rows whose level has no code of its own, which foretells the
    share of new levels. ``rare`` names those levels only if ``handle_unknown="error"`` needs them.
    """

    missing: Floats
    rare: list[list[Any]]
    rare_share: list[float]


def screen_missing(
    names: Sequence[Hashable], counts: Indices, n_rows: int, at_fit: Floats, handle_unknown: str
) -> None:
    """Act on the number of missing cells in each column, given their shares ``at_fit``."""
    for j in np.flatnonzero(counts).tolist():
        if handle_unknown == "error" and not at_fit[j]:
            raise ValueError(
                f"Column {names[j]!r} is missing in {count_of_rows(counts[j])}, and never was at "
                "fit. handle_unknown='error' refuses such rows: fill the values in."
            )
        if _is_a_break(counts[j], n_rows, at_fit[j], handle_unknown):
            warn(
                f"Column {names[j]!r} is missing in {counts[j] / n_rows:.0%} of these rows, "
                f"against {at_fit[j]:.0%} at fit, so their predictions do without it. Check its "
                "source."
            )


def screen_levels(
    name: Hashable,
    rows: Indices,
    found: list[Any],
    levels: list[Any],
    rare: list[Any],
    rare_share: float,
    handle_unknown: str,
) -> None:
    """Act on the values that ``distinct`` found in new rows, given the levels of the fit.

    A few new ones are expected, unless they cannot even be of the same kind as the known ones.
    """
    known = {*levels, *rare}
    is_new = [value not in known for value in found]
    if not (new := list(compress(found, is_new))):
        return
    warn_of_twins(new, levels, name)
    then = [level for level in levels if level is not None]
    if all(is_new) and then and not could_be_alike(then, new):
        raise ValueError(
            f"Column {name!r} had levels such as {levels[0]!r} at fit, and now has {new[0]!r}: "
            "one is text and the other is not. Give the column the type that it had at fit."
        )
    if handle_unknown == "error":
        raise ValueError(
            f"Column {name!r} has levels that the fit did not see: {some(map(repr, new))}. "
            "handle_unknown='error' refuses such rows."
        )
    count, n_rows = int(np.append(is_new, False)[rows].sum()), len(rows)
    if _is_a_break(count, n_rows, rare_share, handle_unknown):
        warn(
            f"Column {name!r} has a level that the fit did not see in {count / n_rows:.0%} of "
            f"these rows, such as {new[0]!r}, so their predictions do without it. Another coding "
            "is the usual cause: lost leading zeros, or dates in another unit."
        )


def _is_a_break(count: int, n_rows: int, at_fit: float, handle_unknown: str) -> bool:
    """Whether most rows are affected, and more than a somewhat higher share could explain."""
    if 2 * count <= n_rows or handle_unknown == "ignore" or not _SCREENING.get():
        return False
    return bdtrc(count - 1, n_rows, max(at_fit + (1 - at_fit) / 5, 0.2)) < 1e-6
