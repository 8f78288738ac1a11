"""New rows against what the fit saw: columns that went blank, and levels that are new."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from scipy.special import bdtrc

from skfairdro._data.levels import could_be_alike, warn_of_twins
from skfairdro._utils.settings import holding
from skfairdro._utils.text import count_of_rows, some, warn
from skfairdro._utils.types import Floats, Indices
from skfairdro._utils.validation import options

HANDLE_UNKNOWN = options("warn", "error", "ignore")

_SCREENING = ContextVar("screening", default=True)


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
