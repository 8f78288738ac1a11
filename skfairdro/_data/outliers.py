"""What a numeric column is like without its outliers.

Its *typical distance* is the median of its non-zero distances from its median, and an outlier lies
more than ``_FENCE`` of those from the median. Weights count as repeated rows.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse

from skfairdro._data.encoder import EncodedTable
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.types import Floats, Indices

_FENCE = 6  # four standard deviations of a normal column
_MOST_SORTED = 2**14


def with_units(table: EncodedTable, weight: Floats) -> EncodedTable:
    """``table``, whose encoder has each column's standard deviation without its outliers.

    Two distinct values are always left, so only a constant column has none. Its unit is one.
    """
    units, total, n_rows = np.ones(table.values.shape[1]), weight.sum(), np.count_nonzero(weight)
    for j, rows, cells in _nonzero_cells(table.values, weight):
        present = ~np.isnan(cells)
        values, weights, people = cells[present], weight[rows[present]], np.ones(present.sum())
        if n_zeros := n_rows - len(rows):
            values, people = np.append(values, 0), np.append(people, n_zeros)
            weights = np.append(weights, max(total - weight[rows].sum(), 1e-15 * total))
        if len(values) and values.min() < values.max():
            units[j] = _unit(values, weights, people)
    return replace(table, encoder=replace(table.encoder, units=units))


def _nonzero_cells(block: Floats, weight: Floats) -> Iterator[tuple[int, Indices, Floats]]:
    """Each column's non-zero cells and their rows, among the rows that have a weight."""
    counted = weight > 0
    if not sparse.issparse(block):
        for j, column in enumerate(block.T):
            yield j, (rows := np.flatnonzero((column != 0) & counted)), column[rows]
        return
    by_column = sparse.csc_array(block, copy=True)
    by_column.sum_duplicates()
    by_column.data[~counted[by_column.indices]] = 0
    by_column.eliminate_zeros()
    for j in np.flatnonzero(np.diff(by_column.indptr)).tolist():
        part = slice(by_column.indptr[j], by_column.indptr[j + 1])
        yield j, by_column.indices[part], by_column.data[part]


def _unit(values: Floats, weights: Floats, people: Floats) -> float:
    """The unit of a column that varies, in which so many ``people`` have each of the ``values``."""
    median, typical = _median_and_distance(values, weights)
    kept = np.abs(values - median) / _FENCE <= typical
    offsets, shares = (values[kept] - median) / typical, weights[kept] / weights[kept].sum()
    unit = typical * np.sqrt(shares @ np.square(offsets - shares @ offsets))
    if people[kept][offsets != 0].sum() < FEWEST_PEOPLE:  # it would give their values away
        return 10.0 ** np.round(np.log10(unit))
    return unit


def _median_and_distance(values: Floats, weights: Floats) -> tuple[float, float]:
    """The median and the typical distance of a column that varies."""
    median = _median(values, weights)
    differs = values != median
    return median, _median(np.abs(values[differs] - median), weights[differs])


def _median(values: Floats, weights: Floats) -> float:
    """The lower median. In a long column, each of some evenly spaced values stands for a run."""
    if (step := len(values) // _MOST_SORTED) > 1:
        starts = np.append(np.arange(0, len(values) - 1, step), len(values) - 1)  # zeros come last
        values, weights = values[starts], np.add.reduceat(weights, starts)
    order = np.argsort(values)
    passed = weights[order].cumsum()
    return values[order[passed.searchsorted(passed[-1] * (0.5 - 1e-12))]]
