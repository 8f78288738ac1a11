"""Finding an input column that repeats a sensitive one."""

import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skfairdro._data.batch import EncodedTable
from skfairdro._data.columns import densify
from skfairdro._data.groups.membership import Groups
from skfairdro._utils.types import Floats, Mask

_FIRST_LOOK = 200


def warn_of_repeats(table: EncodedTable, groups: Groups) -> None:
    """Warn of each input that has a sensitive column's name, or that sorts rows as it does."""
    encoder = table.encoder
    names = [encoder.names[j] for j in encoder.numeric + encoder.categorical]
    rows = np.flatnonzero(groups.atoms >= 0)
    sample = rows[:: len(rows) // _FIRST_LOOK + 1]
    for index, sensitive in enumerate(groups.names):
        codes = groups.atom_codes[:, index]
        found: list[Hashable] = [name for name in names if name == sensitive]
        if not found and 2 <= len(groups.levels[index]) <= len(rows) / 4:
            suspects = np.flatnonzero(
                _follows(_columns(table[sample]), codes[groups.atoms[sample]])
            )
            found = [
                names[j]
                for j in suspects.tolist()
                if _same_partition(_columns(table, j)[rows], codes[groups.atoms[rows]])
            ]
        for name in found:
            warnings.warn(
                f"Column {name!r} of X repeats the sensitive feature {sensitive!r}, so the model "
                "may use it to decide. To withhold it, drop it or name it in sensitive_columns.",
                stacklevel=4,
            )


def _columns(table: EncodedTable, only: int | None = None) -> Floats:
    """The numeric columns and then the codes, or just one of all those."""
    values, codes = table.values, table.codes
    if only is not None:
        code = only - values.shape[1]
        values, codes = (
            (values[:, [only]], codes[:, :0]) if code < 0 else (values[:, :0], codes[:, [code]])
        )
    return np.hstack([densify(values), codes])


def _follows(columns: Floats, groups: NDArray[Any]) -> Mask:
    """Which columns vary, but never within a group."""
    example = np.zeros(groups.max() + 1, dtype=np.intp)
    example[groups] = np.arange(len(groups))
    return (columns == columns[example[groups]]).all(axis=0) & (columns != columns[0]).any(axis=0)


def _same_partition(column: Floats, groups: NDArray[Any]) -> bool:
    return bool(_follows(column, groups)[0]) and len(np.unique(column)) == len(np.unique(groups))
