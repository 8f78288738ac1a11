"""The levels of a categorical column: which are kept, and how they may be spelt."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.columns import distinct
from skfairdro._utils import limits
from skfairdro._utils.text import SLIPS, spelling, twins, warn

_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")  # as Python writes one, so not "007"


def count_levels(column: Any) -> Counter[Any]:
    """The rows of each value, with None for a missing one. A number counts with its own text."""
    rows, values = distinct(column)
    texts, counts = {value for value in values if isinstance(value, str)}, Counter[Any]()
    for value, count in zip([None, *values], np.bincount(rows + 1).tolist(), strict=True):
        same = texts and value is not None and _as_text(value) in texts
        counts[_as_text(value) if same else value] += count
    return +counts


def find_levels(column: Any, name: Hashable, stream: bool) -> tuple[list[Any], int]:
    """The levels that get a code of their own, and a number of spare codes.

    A level of a few rows could be a person's, so it shares the code of unseen ones. The first chunk
    of a ``stream`` leaves a spare code for each of those, and for each that its dtype declares.
    """
    counts = count_levels(column)
    values = [value for value in counts if value is not None]
    limits.LEVELS.check(len(values), f"Column {name!r}")
    if len(values) > max(100, 0.9 * len(column)):
        warn(
            f"Column {name!r} has {len(values):,} levels in {len(column):,} rows, so it looks like "
            "an identifier and teaches the net nothing. Drop it."
        )
    levels = [value for value, count in counts.items() if count >= limits.FEWEST_PEOPLE]
    warn_of_twins(levels, levels, name)
    if not stream:
        return sorted(levels, key=level_order), 0
    declared = column.dtype.categories if isinstance(column.dtype, pd.CategoricalDtype) else values
    limits.LEVELS.check(len(declared), f"Column {name!r}")
    levels = sorted({None, *levels}, key=level_order)
    return levels, len(declared) + 1 - len(levels)


def level_order(level: Any) -> tuple[int, Any]:
    """One order whatever the container: numbers, then text, then the missing level."""
    if isinstance(level, int | float):
        return 0, level
    return 2 if level is None else 1, str(level)


def respell(values: list[Any], levels: Collection[Any], kept: Collection[Any] = ()) -> list[Any]:
    """``values``, with each that spells just one of ``levels`` in another way replaced by that.

    41, 41.0 and ``"41"`` are alike, and so are texts that differ only by ``SLIPS``. Values in
    ``kept`` stay as they are.
    """
    if all(value in levels for value in values):
        return values
    texts = {level for level in levels if isinstance(level, str)}
    alike: dict[str, list[Any]] = {}
    for level in (level for level in levels if level is not None):
        alike.setdefault(_folded(level), []).append(level)

    def level_of(value: Any) -> Any:
        if _as_text(value) in texts:
            return _as_text(value)
        found = alike.get(_folded(value), [])
        return found[0] if len(found) == 1 else value

    return [value if value in levels or value in kept else level_of(value) for value in values]


def _as_text(value: Any) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _folded(value: Any) -> str:
    text = spelling(str(value))
    return text.removesuffix(".0") if _NUMBER.fullmatch(text) else text


def made_up_level(levels: Iterable[Any], found: Iterable[Any]) -> Any:
    """A value of the type of those ``found`` that is none of ``levels``, however it is spelt."""
    known = [level for level in levels if level is not None]
    if all(isinstance(value, bool) for value in found) and len(known) == 1:
        return not known[0]
    if all(isinstance(value, int | float) for value in (*known, *found)):
        return int(max(known, default=0)) + 1
    text, taken = "(another level)", set(map(_folded, known))
    while text in taken:
        text = f"({text})"
    return text


def warn_of_twins(values: list[Any], known: list[Any], name: Hashable) -> None:
    """Warn if one of ``values`` is another, or a ``known`` level, in a different spelling."""
    wanted = set(values)
    texts = [level for level in (*values, *known) if isinstance(level, str)]
    for first, second, *_ in [same for same in twins(texts) if same[0] in wanted][:1]:
        warn(
            f"Column {name!r} has the levels {first!r} and {second!r}, which differ only in "
            f"{SLIPS}, and count as different. If they are one, clean the column, for example "
            "with .str.strip().str.lower()."
        )


def could_be_alike(first: list[Any], second: list[Any]) -> bool:
    """Whether two lists of levels both have text, or both have other values or numbers as text."""

    def kinds(values: list[Any]) -> set[str]:
        texts = [value for value in values if isinstance(value, str)]
        others = len(texts) < len(values) or any(_NUMBER.fullmatch(text.strip()) for text in texts)
        return {*["text"] * bool(texts), *["other"] * others}

    return not kinds(first).isdisjoint(kinds(second))
