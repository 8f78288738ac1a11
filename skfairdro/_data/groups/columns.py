"""Sensitive columns and the ids of people as integer codes, whatever container they came in."""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from skfairdro._data.containers import (
    as_column,
    as_table,
    check_aligned,
    count_rows,
    in_native_order,
    other_frame,
)
from skfairdro._utils.limits import GROUPS
from skfairdro._utils.text import count_of_rows, spelling, twins, warn
from skfairdro._utils.types import Array, Indices

_PLACEHOLDERS = {"", "?", "nan", "<na>"}
_MOST_FRACTIONS = 20


@dataclass(frozen=True)
class SensitiveColumn:
    """One sensitive column: ``levels[codes[i]]`` is row i's value, and -1 is a missing one."""

    name: str | None
    codes: Indices
    levels: list
    argument: str = "sensitive_features"

    @property
    def subject(self) -> str:
        return subject(self.name, self.argument)


def read_columns(given: Any, argument: str = "sensitive_features") -> list[SensitiveColumn]:
    """Encode each column of what was ``given``, and warn of values that look mistaken."""
    count_rows(given, argument)
    parts = _split(given, argument)
    if not parts:
        raise ValueError(f"{argument} has no columns; pass at least one.")
    if argument == "sensitive_features":
        _refuse_probabilities([values for _, values in parts])
    columns = [_encode(name, values, argument) for name, values in parts]
    for column in columns:
        _warn_of_suspect_values(column)
    return columns


def read_people(groups: Any) -> Indices | None:
    """The argument ``groups`` as codes in the order of its ids, or None if it was not given."""
    if groups is None:
        return None
    count_rows(groups, "groups")
    if len(parts := _split(groups, "groups")) != 1:
        raise ValueError(
            f"groups has {len(parts)} columns; pass one id for the person of each row. The groups "
            "that a gap compares are sensitive_features."
        )
    people, ids = _factorize(parts[0][1], "groups", sort=True)
    if (missing := np.append(pd.isna(ids), True)[people]).any():
        raise ValueError(
            f"groups has no id for {count_of_rows(missing.sum())}, such as row {missing.argmax()}. "
            "Give each such row an id of its own if it is another person's, or drop it."
        )
    return people


def subject(name: str | None, argument: str) -> str:
    """How a message refers to a sensitive column."""
    return argument if name is None else f"{argument} column {name!r}"


def _refuse_probabilities(columns: list[Any]) -> None:
    """A few levels between 0 and 1 may be codes. Many are not, nor are columns that sum to one."""
    if any(column.dtype.kind != "f" for column in columns):
        return
    values = np.column_stack([pd.Series(in_native_order(c), dtype=np.float64) for c in columns])
    values = values[~np.isnan(values).any(axis=1)]
    if not ((values >= 0) & (values <= 1)).all():
        return
    fractions = len(np.unique(values[values % 1 > 0]))
    if fractions > _MOST_FRACTIONS or (fractions and np.allclose(values.sum(1), 1, atol=0.02)):
        raise ValueError(
            "sensitive_features looks like probabilities, and each distinct value would be a "
            "group. Pass a frame with a column for each group as sensitive_proba, or bin the "
            "values."
        )


def _split(table: Any, argument: str) -> list[tuple[Any, Any]]:
    """The name and the values of each column."""
    if isinstance(table, pd.MultiIndex):
        return [(name, table.get_level_values(j)) for j, name in enumerate(table.names)]
    if isinstance(table, pd.DataFrame):
        return list(table.items())
    if isinstance(table, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return [(getattr(table, "name", None), table)]
    if sparse.issparse(table):
        return _split(table.toarray(), argument)
    if isinstance(table, Mapping):
        check_aligned(**{f"{argument}[{key!r}]": value for key, value in table.items()})
        return [(key, _split(value, argument)[0][1]) for key, value in table.items()]
    if other_frame(table) is not None:
        return _split(as_table(table), argument)
    if (column := as_column(table)) is not table:
        return [(getattr(table, "name", None) or None, column)]
    array = _as_array(table)
    if array.dtype.names:
        return [(name, array[name]) for name in array.dtype.names]
    if array.ndim > 2:
        raise ValueError(
            f"{argument} has shape {array.shape}; pass one column, or a table of columns."
        )
    if array.ndim == 2:
        return [(None, values) for values in array.T]
    return [(getattr(table, "name", None) or None, array)]


def _as_array(values: Any) -> Array:
    if np.ma.isMaskedArray(values):
        return np.where(np.ma.getmaskarray(values), np.array(None), values.data.astype(object))
    # Without dtype=object, NumPy would turn both 1 and NaN into text in a list that holds text.
    return np.asarray(values, dtype=None if hasattr(values, "__array__") else object)


def _factorize(values: Any, subject: str, sort: bool = False) -> tuple[Indices, Any]:
    """Each row's code, with -1 for a missing value, and the distinct values."""
    values = in_native_order(values)
    if values.dtype == np.float16:
        values = values.astype(np.float64)
    try:
        return pd.factorize(values, sort=sort)
    except TypeError as error:
        raise ValueError(
            f"{subject} must hold one plain value in each row, such as text or a number ({error}). "
            "Pass several attributes as the columns of a table."
        ) from error


def _encode(name: Any, values: Any, argument: str) -> SensitiveColumn:
    name = None if name is None else str(name)
    codes, distinct = _factorize(values, subject(name, argument))
    GROUPS.check(len(distinct), subject(name, argument))
    levels = [
        level.item() if isinstance(level, np.number | np.bool_ | np.str_) else level
        for level in (pd.Index(distinct) if distinct.dtype.kind in "mM" else distinct).tolist()
    ]
    # Arrow tells NaN from null, so NaN can still be among the distinct values.
    kept = [i for i, level in enumerate(levels) if pd.isna(level) is not True]
    if getattr(values.dtype, "ordered", False):
        kept.sort(key=lambda i: values.dtype.categories.get_loc(levels[i]))
    else:
        kept.sort(key=lambda i: _sort_key(levels[i]))
    rank = np.full(len(levels) + 1, -1, dtype=np.intp)
    rank[kept] = np.arange(len(kept))
    return SensitiveColumn(name, rank[codes], [levels[i] for i in kept], argument)


def _sort_key(level: Any) -> tuple:
    """Numbers in their order, then everything else as text."""
    if isinstance(level, pd.Interval):
        level = level.left
    return (0, level, "") if isinstance(level, Real) else (1, 0, str(level))


def _warn_of_suspect_values(column: SensitiveColumn) -> None:
    n_rows, n_levels = len(column.codes), len(column.levels)
    if n_rows >= 20 and n_levels > n_rows / 2:
        _warn(
            column,
            f"has {n_levels:,} distinct values in {n_rows:,} rows, and each is a group. It looks "
            "like an identifier or a continuous value: drop or bin it.",
        )
    if same := twins(column.levels):
        _warn(
            column,
            f"has labels that differ only in letter case, outer spaces, a final dot or type: "
            f"{', '.join(map(repr, same[:10]))}. They count as different groups; if they are "
            "the same, clean them, for example with .str.strip().str.lower().",
        )
    if blanks := [level for level in column.levels if spelling(str(level)) in _PLACEHOLDERS]:
        _warn(
            column,
            f"has the text {reprlib.repr(blanks)}, which counts as a group of its own. If it "
            "stands for a missing value, replace it with None and set missing_groups='ignore'.",
        )


def _warn(column: SensitiveColumn, finding: str) -> None:
    warn(f"{column.subject} {finding}")


def parts_a_person(people: Indices | None, splits: Iterable[tuple[Indices, Indices]]) -> bool:
    """Whether some split has rows of one person both in its training part and in its test part."""
    return people is not None and any(np.isin(people[b], people[a]).any() for a, b in splits)
