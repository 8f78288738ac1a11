"""What rows that a model never saw say about its gap on the population."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from skfairdro._utils.types import Floats, Indices
from skfairdro.metrics._cells import RateCells
from skfairdro.metrics._intervals import clopper_pearson, effective_counts
from skfairdro.metrics._proportions import largest_gap_bound, largest_gap_floor, rate_gap

_MOST_SHARP_CLASSES = 12  # the sharp limits take a search for each class


def gap_upper_bound(cells: RateCells, predicted: Indices, alpha: float) -> float:
    """A figure below the population's gap with probability at most ``alpha``.

    Every cell takes part, however small. The rows must be unweighted and independent of the model.
    """
    hits, trials = _counts(cells, predicted)
    return max(
        largest_gap_bound(*counts, alpha, cells.ratio, cells.groups.codes)
        for counts in zip(hits, trials, strict=True)
    )


def gap_interval(cells: RateCells, predicted: Indices, alpha: float) -> tuple[float, float]:
    """Limits on the population's gap among the counted cells, each wrong at most ``alpha / 2``.

    With unequal weights they are approximate.
    """
    hits, trials = _counts(cells, predicted)
    if len(cells.classes) > _MOST_SHARP_CLASSES:
        return _quick_interval(hits, trials, cells, alpha)
    low = high = 0.0
    for at, counted in enumerate(cells.counted.reshape(hits.shape)):
        if counted.sum() >= 2:
            counts = hits[at, counted], trials[at, counted]
            rest = cells.ratio, cells.groups.codes[counted]
            low = max(low, largest_gap_floor(*counts, alpha / 2 / len(hits), *rest))
            high = max(high, largest_gap_bound(*counts, alpha / 2, *rest))
    return low, high


def _quick_interval(
    hits: NDArray, trials: NDArray, cells: RateCells, alpha: float
) -> tuple[float, float]:
    """The same limits from each rate's own. The upper needs only the worst pair's to be right."""
    counted = cells.counted.reshape(hits.shape)

    def widest(tops: Floats, bottoms: Floats) -> float:
        top, bottom = (
            np.where(counted, tops, 0).max(axis=1),
            np.where(counted, bottoms, 1).min(axis=1),
        )
        return float(rate_gap(top, bottom, cells.ratio)[counted.sum(axis=1) >= 2].max(initial=0))

    floor = widest(*clopper_pearson(hits, trials, alpha / 2 / counted.sum()))
    return floor, widest(*clopper_pearson(hits, trials, alpha / 2)[::-1])


def binomial_counts(cells: RateCells, predicted: Indices) -> tuple[Floats, Floats]:
    """Each cell's hits and trials; with unequal weights, those at its effective sample size."""
    weight = cells.weight / cells.weight.max()

    def sums(values: Floats) -> tuple[Floats, Floats]:
        same = np.array_equal(values, cells.weight)
        weighted = cells if same else replace(cells.rows, weight=values).cells(cells.criterion)
        return weighted.fractions(predicted)

    if np.array_equal(weight, weight > 0):
        return sums(weight)
    return effective_counts(*sums(weight), *sums(weight**2))


def _counts(cells: RateCells, predicted: Indices) -> NDArray[np.int64]:
    """Hits and trials, each with a row for every class and rate and a column for every group."""
    hits, trials = binomial_counts(cells, predicted)
    whole = np.floor(trials + 1e-6)
    counts = np.rint([hits * whole / np.maximum(trials, 0.5), whole]).astype(np.int64)
    return counts.reshape(2, -1, cells.groups.n_groups)
