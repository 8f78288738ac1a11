"""A numeric column without its outliers: its unit, and the limits at which a net clips it.

Its *typical distance* is the median of its non-zero distances from its median, and an outlier lies
more than ``_FENCE`` of those from the median. Weights count as repeated rows.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse

from skfairdro._data.containers import densify
from skfairdro._data.encoder import EncodedTable
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.types import Array, Floats, Indices

_FENCE = 6  # four standard deviations of a normal column
_MOST_SORTED = 2**14
_INFLATED = 5  # a standard deviation of so many units leaves the other values too close together
_REACHES = _FENCE * 2.0 ** np.arange(13)
_BEYOND_CHANCE = 10  # as a chi-squared statistic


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


def with_limits(table: EncodedTable, y: Array, weight: Floats) -> EncodedTable:
    """``table``, whose encoder has limits for the columns that their outliers dominate.

    A limit is at the fence, or as much further out as helps to foretell ``y``, which holds class
    indices or floats. A side without outliers stays open. The column is standardised as clipped.
    """
    encoder, rows = table.encoder, np.flatnonzero(weight)
    if encoder.compact:
        return table
    units = encoder.units if encoder.units is not None else with_units(table, weight).encoder.units
    assert units is not None
    limits = np.outer([-np.inf, np.inf], np.ones(len(units)))
    center, scale = encoder.center.copy(), encoder.scale.copy()
    for j in np.flatnonzero((encoder.std / _INFLATED > units) & ~encoder.binary).tolist():
        column = densify(table.values[:, [j]])[:, 0]
        present = rows[~np.isnan(column[rows])]
        values, shares = column[present], weight[present] / weight[present].sum()
        median, typical = _median_and_distance(values, shares)
        offsets = (values - median) / typical
        reach = _reach(offsets, y[present], shares)
        if (beyond := np.array([offsets.min() < -reach, offsets.max() > reach])).any():
            limits[beyond, j] = (median + typical * np.array([-reach, reach]))[beyond]
            mean, std = _moments(offsets.clip(-reach, reach), shares)
            center[j], scale[j] = median + typical * mean, typical * std
    if np.isinf(limits).all():
        return table
    return replace(table, encoder=replace(encoder, center=center, scale=scale, limits=limits))


def _reach(offsets: Floats, y: Array, shares: Floats) -> float:
    """How many typical distances from the median a column's limits are.

    At the fence a net can still tell an outlier from the rest, however much that says about ``y``.
    It loses only the differences among the outliers, and the trend that a regressor would follow.
    """
    if not (far := np.abs(offsets) > _FENCE).any():
        return _FENCE
    in_tail = _telling_reach(offsets[far], y[far], shares[far] / shares[far].sum())
    if y.dtype.kind != "f":
        return min(in_tail, _telling_reach(offsets, y, shares))
    trend = np.polyfit(offsets[~far], y[~far], 1, w=np.sqrt(shares[~far]))
    tails = offsets[far], offsets[far].clip(-_FENCE, _FENCE)
    followed, flat = (shares[far] @ np.abs(np.polyval(trend, x) - y[far]) for x in tails)
    return np.abs(offsets).max() if followed < flat else in_tail


def _telling_reach(offsets: Floats, y: Array, shares: Floats) -> float:
    """The fence, or if a wider clip follows ``y`` better than chance allows, the widest as good."""
    farthest = np.abs(offsets).max()
    reaches = np.append(_REACHES[farthest > _REACHES], farthest)
    explained = np.array([_explained(offsets.clip(-r, r) / r, y, shares) for r in reaches])
    good = explained >= explained.max() - _BEYOND_CHANCE * (shares @ shares)
    return reaches[0] if good[0] else reaches[good][-1]


def _explained(values: Floats, y: Array, shares: Floats) -> float:
    """The squared correlation with a numeric ``y``, or the share of variance between classes."""
    mean, std = _moments(values, shares)
    weighted = shares * (values - mean) / (std or 1)
    if y.dtype.kind == "f":
        mean, std = _moments(y, shares)
        return float(weighted @ (y - mean) / (std or 1)) ** 2
    sums, sizes = np.bincount(y, weighted), np.bincount(y, shares)
    return float(np.sum(sums[sizes > 0] ** 2 / sizes[sizes > 0]))


def _moments(values: Floats, shares: Floats) -> tuple[float, float]:
    """The mean and the standard deviation."""
    mean = float(shares @ values)
    return mean, float(shares @ np.square(values - mean)) ** 0.5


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
    unit = typical * _moments(offsets, shares)[1]
    if people[kept][offsets != 0].sum() < FEWEST_PEOPLE:  # it would give their values away
        return 10.0 ** round(math.log10(unit))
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
