"""What rows that a model never saw say about its gap on the population."""

import numpy as np
from numpy.typing import NDArray

from skfairdro._utils.types import Indices
from skfairdro.metrics._cells import RateCells
from skfairdro.metrics._proportions import largest_gap_bound, largest_gap_floor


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
    """Limits on the population's gap among the counted cells, each wrong at most ``alpha / 2``."""
    hits, trials = _counts(cells, predicted)
    low = high = 0.0
    for at, counted in enumerate(cells.counted.reshape(hits.shape)):
        if counted.sum() >= 2:
            counts = hits[at, counted], trials[at, counted]
            rest = cells.ratio, cells.groups.codes[counted]
            low = max(low, largest_gap_floor(*counts, alpha / 2 / len(hits), *rest))
            high = max(high, largest_gap_bound(*counts, alpha / 2, *rest))
    return low, high


def _counts(cells: RateCells, predicted: Indices) -> NDArray[np.int64]:
    """Hits and trials, each with a row for every class and rate and a column for every group."""
    counts = np.rint(cells.fractions(predicted)).astype(np.int64)
    return counts.reshape(2, -1, cells.groups.n_groups)
