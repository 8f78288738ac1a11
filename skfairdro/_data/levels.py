"""The levels of a categorical column: which are kept, and which look like mistakes."""

from collections.abc import Hashable
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.columns import distinct
from skfairdro._data.screening import screen_levels
from skfairdro._utils import limits
from skfairdro._utils.text import SLIPS, twins, warn
from skfairdro._utils.types import Indices

# A level seen once has nothing to generalise from; it shares a code with unseen levels.
_MIN_LEVEL_ROWS = 2


def find_levels(column: Any, name: Hashable, keep_all: bool) -> list[Any]:
    """The levels that get a code of their own, with None for a missing value."""
    rows, values = distinct(column)
    limits.LEVELS.check(len(values), f"Column {name!r}")
    if len(values) > max(100, 0.9 * len(rows)):
        warn(
            f"Column {name!r} has {len(values):,} levels in {len(rows):,} rows, so it looks like "
            "an identifier and teaches the net nothing. Drop it."
        )
    _warn_of_twins(values, values, name)
    if keep_all:
        if isinstance(column.dtype, pd.CategoricalDtype):
            values = column.dtype.categories.to_numpy().tolist()
            limits.LEVELS.check(len(values), f"Column {name!r}")
        return sorted([None, *values], key=level_order)
    counts = np.bincount(rows + 1, minlength=len(values) + 1)
    levels = [v for v, n in zip([None, *values], counts, strict=True) if n >= _MIN_LEVEL_ROWS]
    return sorted(levels, key=level_order)


def level_order(level: Any) -> tuple[int, Any]:
    """One order whatever the container: numbers, then text, then the missing level."""
    if isinstance(level, int | float):
        return 0, level
    return 2 if level is None else 1, str(level)


def _warn_of_twins(values: list[Any], known: list[Any], name: Hashable) -> None:
    wanted = set(values)
    texts = [level for level in (*values, *known) if isinstance(level, str)]
    for first, second, *_ in [same for same in twins(texts) if same[0] in wanted][:1]:
        warn(
            f"Column {name!r} has the levels {first!r} and {second!r}, which differ only in "
            f"{SLIPS}, and count as different. If they are one, clean the column, for example "
            "with .str.strip().str.lower()."
        )


def check_new_levels(
    name: Hashable,
    rows: Indices,
    found: list[Any],
    levels: list[Any],
    rare: list[Any],
    rare_share: float,
    handle_unknown: str,
) -> None:
    """Check the values that ``distinct`` found in new rows against the levels of the fit.

    A few new ones are expected, unless they are known ones written in another way.
    """
    known = {*levels, *rare}
    is_new = [value not in known for value in found]
    if not (unseen := list(compress(found, is_new))):
        return
    _warn_of_twins(unseen, levels, name)
    were_text = {isinstance(level, str) for level in levels if level is not None}
    are_text = {isinstance(value, str) for value in unseen}
    if all(is_new) and were_text and were_text.isdisjoint(are_text):
        raise ValueError(
            f"Column {name!r} had levels such as {levels[0]!r} at fit, and now has {unseen[0]!r}: "
            "one is text and the other is not. Give the column the type that it had at fit."
        )
    count = int(np.append(is_new, False)[rows].sum())
    screen_levels(name, unseen, count, len(rows), rare_share, handle_unknown)
