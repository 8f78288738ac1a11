"""What a notice says of a group of columns, and of the flags that ``get_dummies`` makes."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype

from skfairdro._data.columns import distinct, holds_numbers, numbers
from skfairdro._data.containers import as_table, column_at, column_names
from skfairdro._shapley.players import Players
from skfairdro._utils.types import Array, Indices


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


def reason_names(chosen: Indices, X: Any, reference: Any, feature_groups: Any) -> Array:
    """The names of the players ``chosen`` for each row of ``X``, with None for -1.

    A flag that ``get_dummies`` may have made is named with "not" in a row where it is off.
    """
    table, reference = as_table(X), as_table(reference)
    players, columns = Players.of(table, feature_groups), column_names(table)
    names = np.fromiter([*players.names.tolist(), None], dtype=object)[chosen]
    for k in np.unique(chosen[chosen >= 0]).tolist():
        (j, *others), name = players.columns(k), players.names[k]
        if others or not isinstance(name, str) or name != columns[j]:
            continue
        column = column_at(table, j)
        flag = holds_numbers(column) and _is_flag(reference, j)
        if flag and (_prefixes(name) or is_bool_dtype(column.dtype)):
            names[(chosen == k) & (numbers(column, j) == 0)[:, None]] = f"not {name}"
    return names


def _prefixes(name: Hashable) -> list[str]:
    """What ``get_dummies`` may have put before a level, to make a column of this name."""
    text = name if isinstance(name, str) else ""
    return [text[: end + 1] for end, letter in enumerate(text) if letter == "_"]


def _is_flag(table: Any, position: int) -> bool:
    column = column_at(table, position)
    return holds_numbers(column) and bool(np.isin(numbers(column, position), (0, 1)).all())


def _commonness(value: Any, column: Any) -> float:
    """The share of a column that is as far out as a number, or that has a level."""
    if pd.isna(value) is True:
        return float(np.mean(pd.isna(column)))
    if holds_numbers(column):
        found = numbers(column, "")
        return float(min(np.mean(found <= float(value)), np.mean(found >= float(value))))
    codes, levels = distinct(column)
    return float(np.mean(codes == levels.index(value))) if value in levels else 0.0
