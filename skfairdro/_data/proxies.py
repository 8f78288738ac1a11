"""Finding the input columns that repeat a sensitive one."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.stats import rankdata

from skfairdro._data.columns import distinct, holds_numbers
from skfairdro._data.containers import column_names, densify, keep_columns, take_rows
from skfairdro._data.groups.membership import Groups
from skfairdro._utils.types import Floats, Indices, Mask

_FIRST_LOOK = 200
_SAME_RANKS = 0.99
_ROWS_A_VALUE = 4  # with fewer, any column could pass by chance


def repeating_columns(
    table: Any, groups: Groups, by_name: bool = True, defining: bool = False
) -> dict[str, list[int]]:
    """For each sensitive column, the positions of the columns of ``table`` that repeat it.

    Such a column varies, but never among rows with the same sensitive value, as a copy in another
    coding and its one-hot columns do. ``by_name`` adds a column of the same name, and ``defining``
    one from which the sensitive value follows, as "62 or over" does from age.
    """
    known, names, found = np.flatnonzero(groups.atoms >= 0), column_names(table), {}
    columns = list(zip(groups.names, groups.atom_codes.T, strict=True))
    for name, by_atom in [] if groups.estimated else columns[groups.n_controls :]:
        repeats = _determined(table, known, by_atom[groups.atoms[known]], defining)
        named = [j for j, other in enumerate(names if by_name else ()) if other == name]
        found[name] = sorted({*repeats, *named})
    return found


def copying_column(values: Any, proba: Floats) -> int | None:
    """The first column of a float matrix that is a column of ``proba`` in other units, if any.

    Their ranks agree. A group that is known for certain has no estimate to cancel.
    """
    rows = np.arange(0, len(proba), len(proba) // _FIRST_LOOK // 5 + 1)
    proba, values = proba[rows], values[rows]
    if not (proba % 1).any():
        return None
    dense = np.arange(values.shape[1])
    if sparse.issparse(values):  # such a column is seldom zero
        dense = np.flatnonzero(np.bincount(values.indices) > len(rows) / 4)
        values = values[:, dense].toarray()
    ranks = [
        rankdata(np.nan_to_num(part), axis=0) - (len(rows) + 1) / 2 for part in (values, proba)
    ]
    first, second = (part / (np.linalg.norm(part, axis=0) + 1e-9) for part in ranks)
    found = np.flatnonzero(np.abs(first.T @ second).max(axis=1, initial=0) > _SAME_RANKS)
    return int(dense[found[0]]) if len(found) else None


def _determined(table: Any, rows: Indices, codes: Indices, defining: bool) -> list[int]:
    """The columns that vary in ``rows``, but never among those with the same code."""
    _, examples = np.unique(codes, return_index=True)
    if not 2 <= len(examples) <= len(rows) / _ROWS_A_VALUE:
        return []
    few = np.union1d(examples, np.arange(0, len(rows), len(rows) // _FIRST_LOOK + 1))
    sample = take_rows(table, rows[few])
    suspects = np.arange(table.shape[1])
    if sparse.issparse(table):  # such a column is not zero in some example
        suspects = np.unique(table[rows[examples]].indices)
    sample, found = densify(keep_columns(sample, suspects.tolist())), []
    for test in (_follow, _define)[: 1 + defining]:
        for j in suspects[test(sample, codes[few], True)].tolist():
            column = take_rows(densify(keep_columns(table, [j])), rows)
            found += [j] * bool(test(column, codes, False)[0])
    return found


def _define(columns: Any, codes: Indices, first_look: bool) -> Mask:
    """Which columns give the code, by a few cuts of a number or by levels that many rows share."""
    result = []
    for _, column in pd.DataFrame(columns).items():
        values, levels = distinct(column)
        example = np.zeros(len(levels) + 1, dtype=np.intp)
        example[values] = codes
        known = values >= 0
        gives = (example[values] == codes)[known].all() and len(np.unique(codes[known])) > 1
        if gives and holds_numbers(column) and len(levels) * _ROWS_A_VALUE > len(codes):
            in_order = example[np.argsort(levels)]
            gives = np.count_nonzero(np.diff(in_order)) <= len(np.unique(codes))
        elif gives:
            gives = first_look or len(levels) * _ROWS_A_VALUE <= len(codes)
        result.append(gives)
    return np.array(result, dtype=bool)


def _follow(columns: Any, codes: Indices, first_look: bool) -> Mask:
    """Which columns the code gives."""
    if isinstance(columns, pd.DataFrame) or columns.dtype.kind not in "biuf":
        parts = pd.DataFrame(columns).items()
        columns = np.column_stack([distinct(column)[0] for _, column in parts])
    columns = np.nan_to_num(columns, nan=np.inf)
    example = np.zeros(codes.max() + 1, dtype=np.intp)
    example[codes] = np.arange(len(codes))
    return (columns == columns[example[codes]]).all(axis=0) & (columns != columns[0]).any(axis=0)
