"""On a table that fits in one batch, whole weights act exactly as repeated rows, in any order.

Noise is drawn row by row, so equal losses are not enough for equal fits: the rows themselves
must be the same. Larger tables are shuffled into batches, and agree only in distribution.
"""

from typing import Any

import numpy as np

from skfairdro._data.columns import non_numeric
from skfairdro._data.containers import densify, is_from_dtype, take_rows
from skfairdro._data.encoder import EncodedTable
from skfairdro._utils.types import Array, Floats

_ONE_BATCH = 128


def has_levels(X: Any, categorical_features: Any) -> bool:
    """Whether a table may have levels, of which a repeated row would make a rare one common."""
    return not is_from_dtype(categorical_features) or bool(non_numeric(X))


def repeat_weighted(X: Any, y: Array, weight: Floats) -> tuple[Any, Array, Floats]:
    """Each row as many times as its weight, if weights are whole and their sum is small."""
    if weight.sum() > _ONE_BATCH or (weight % 1).any():
        return X, y, weight
    rows = np.arange(len(y)).repeat(weight.astype(np.intp))
    return take_rows(X, rows), y[rows], np.ones(len(rows))


def sort_small(table: EncodedTable, y: Array, weight: Floats) -> tuple[EncodedTable, Array, Floats]:
    """The rows of a small table in an order that depends on their contents alone."""
    if len(table) > _ONE_BATCH:
        return table, y, weight
    order = np.lexsort(np.column_stack([densify(table.values), table.codes, y, weight]).T)
    return table[order], y[order], weight[order]
