"""On a table that fits in one batch, whole weights act exactly as repeated rows, in any order.

Noise is drawn row by row, so equal losses are not enough for equal fits: the rows themselves
must be the same. Larger tables are shuffled into batches, and agree only in distribution.
"""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from skfairdro._data.columns import holds_numbers
from skfairdro._data.containers import column_at, densify, is_from_dtype, take_rows
from skfairdro._data.encoder import EncodedTable
from skfairdro._utils.types import Floats

_ONE_BATCH = 128


def has_levels(X: Any, categorical_features: Any) -> bool:
    """Whether a table may have levels, of which a repeated row would make a rare one common."""
    if not is_from_dtype(categorical_features):
        return True
    typed = isinstance(X, pd.DataFrame) or X.dtype.kind not in "biuf"
    return typed and not all(holds_numbers(column_at(X, j)) for j in range(X.shape[1]))


def repeat_weighted(X: Any, y: NDArray[Any], weight: Floats) -> tuple[Any, NDArray[Any], Floats]:
    """Each row as many times as its weight, if weights are whole and their sum is small."""
    if weight.sum() > _ONE_BATCH or (weight % 1).any():
        return X, y, weight
    rows = np.arange(len(y)).repeat(weight.astype(np.intp))
    return take_rows(X, rows), y[rows], np.ones(len(rows))


def sort_small(
    table: EncodedTable, y: NDArray[Any], weight: Floats
) -> tuple[EncodedTable, NDArray[Any], Floats]:
    """The rows of a small table in an order that depends on their contents alone."""
    if len(table) > _ONE_BATCH:
        return table, y, weight
    order = np.lexsort(np.column_stack([densify(table.values), table.codes, y, weight]).T)
    return table[order], y[order], weight[order]
