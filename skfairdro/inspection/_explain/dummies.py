"""What a notice says of a group of columns, and of the flags that ``get_dummies`` makes."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.columns import distinct, holds_numbers, numbers
from skfairdro._data.containers import as_table, column_at, column_names
from skfairdro._utils.text import some, warn
from skfairdro._utils.types import Array, Mask


def group_value(row: Any, reference: Any, positions: list[int]) -> Any:
    """The value of some columns in a table of one ``row``: one value, or a dict by column.

    A flag that is off may be a level that the person does not have, so it is left out. The other
    cells come in the order of their rarity in the ``reference`` table, the rarest first.
    """
    names, cells = column_names(row), {j: next(iter(column_at(row, j))) for j in positions}
    if len(positions) == 1:
        return cells[positions[0]]
    flags = [j for j in positions if _is_flag(row, j) and _is_flag(reference, j)]
    kept = [j for j in positions if j not in flags or cells[j]]
    if flags == positions and len(kept) == 1:
        shared = set.intersection(*({"", *_prefixes(names[j])} for j in positions))
        if shared != {""}:
            return str(names[kept[0]]).removeprefix(max(shared, key=len))
    kept.sort(key=lambda j: _commonness(cells[j], column_at(reference, j)))
    return {names[j]: cells[j] for j in kept}


def warn_of_absent_levels(reasons: Array, X: Any, reference: Any) -> None:
    """Warn if one of the ``reasons`` is a dummy column that is off in its row."""
    table, reference = as_table(X), as_table(reference)
    names = column_names(table)
    families: dict[str, list[int]] = {}
    for j, name in enumerate(names):
        for prefix in _prefixes(name):
            families.setdefault(prefix, []).append(j)
    dummies = {
        j
        for own in families.values()
        if len(own) > 1
        and all(_is_flag(rows, j) for j in own for rows in (table, reference))
        and np.sum([_are_on(reference, j) for j in own], axis=0).max() == 1
        for j in own
    }
    absent = [names[j] for j in sorted(dummies) if (reasons[~_are_on(table, j)] == names[j]).any()]
    if absent:
        warn(
            f"The reasons name {some(map(repr, absent))} for people who do not have that level. "
            "Give the columns that get_dummies made of one column a name in feature_groups."
        )


def _prefixes(name: Hashable) -> list[str]:
    """What ``get_dummies`` may have put before a level, to make a column of this name."""
    text = name if isinstance(name, str) else ""
    return [text[: end + 1] for end, letter in enumerate(text) if letter == "_"]


def _is_flag(table: Any, position: int) -> bool:
    column = column_at(table, position)
    return holds_numbers(column) and bool(np.isin(numbers(column, position), (0, 1)).all())


def _are_on(table: Any, position: int) -> Mask:
    return numbers(column_at(table, position), position) == 1


def _commonness(value: Any, column: Any) -> float:
    """The share of a column that is as far out as a number, or that has a level."""
    if pd.isna(value) is True:
        return float(np.mean(pd.isna(column)))
    if holds_numbers(column):
        found = numbers(column, "")
        return float(min(np.mean(found <= float(value)), np.mean(found >= float(value))))
    codes, levels = distinct(column)
    return float(np.mean(codes == levels.index(value))) if value in levels else 0.0
