"""Finding the input columns that repeat a sensitive one."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from skfairdro._data.containers import column_names, take_columns, take_rows
from skfairdro._data.groups.membership import Groups
from skfairdro._utils.types import Indices, Mask

_FIRST_LOOK = 200
_ROWS_A_VALUE = 4  # with fewer, any column could pass by chance


def repeating_columns(table: Any, groups: Groups) -> dict[str, list[int]]:
    """For each sensitive column, the positions of the columns of ``table`` that repeat it.

    Such a column has its name, or varies but never among rows with the same value of it, as a
    copy in another coding and its one-hot columns do.
    """
    known, names, found = np.flatnonzero(groups.atoms >= 0), column_names(table), {}
    for name, by_atom in zip(groups.names, groups.atom_codes.T, strict=True):
        repeats = _determined(table, known, by_atom[groups.atoms[known]])
        found[name] = sorted({*repeats, *(j for j, other in enumerate(names) if other == name)})
    return found


def _determined(table: Any, rows: Indices, codes: Indices) -> list[int]:
    """The columns that vary in ``rows``, but never among those with the same code."""
    _, examples = np.unique(codes, return_index=True)
    if not 2 <= len(examples) <= len(rows) / _ROWS_A_VALUE:
        return []
    few = np.union1d(examples, np.arange(0, len(rows), len(rows) // _FIRST_LOOK + 1))
    sample = take_rows(table, rows[few])
    suspects = np.arange(table.shape[1])
    if sparse.issparse(table):  # such a column is not zero in some example
        suspects = np.unique(table[rows[examples]].indices)
    suspects = suspects[_follow(take_columns(sample, suspects.tolist()), codes[few])].tolist()
    return [j for j in suspects if _follow(take_rows(take_columns(table, [j]), rows), codes)[0]]


def _follow(columns: Any, codes: Indices) -> Mask:
    if isinstance(columns, pd.DataFrame) or columns.dtype.kind not in "biuf":
        parts = pd.DataFrame(columns).items()
        columns = np.column_stack([_numbered(column) for _, column in parts])
    columns = np.nan_to_num(columns, nan=np.inf)
    example = np.zeros(codes.max() + 1, dtype=np.intp)
    example[codes] = np.arange(len(codes))
    return (columns == columns[example[codes]]).all(axis=0) & (columns != columns[0]).any(axis=0)


def _numbered(column: pd.Series) -> Indices:
    try:
        return pd.factorize(column)[0]
    except TypeError:  # lists or dicts, which only another library's model can read
        return pd.factorize(column.astype(str))[0]
