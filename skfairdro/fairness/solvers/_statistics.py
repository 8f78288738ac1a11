"""Each group's statistics on a sample, and their derivatives in the logits.

Each returns values of shape (n_groups, n_statistics) and a pullback, which turns a
gradient in those values into the gradient in the logits.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from skfairdro._models.predictions import decide
from skfairdro._utils.types import Floats
from skfairdro.fairness.solvers._sampling import StratifiedBatch
from skfairdro.metrics._cells import Cells, DistributionCells, MeanCells, Pullback, RateCells

_N_BINS = 20
_TINY = 1e-12


def rates(
    cells: RateCells, sample: StratifiedBatch, logits: Floats, cut: float, hard: bool
) -> tuple[Floats, Pullback]:
    """Each rate of each class; with ``hard``, that of the decisions wherever it is defined."""
    y, weight = cells.y[sample.rows], sample.weight[:, None]
    base, slope = cells.by_true_class.take(y, axis=2) * weight[..., None]

    def fraction(predicted: NDArray) -> Floats:
        return np.add.reduceat(base + slope * predicted[..., None], sample.starts, axis=1)

    @cache
    def smoothed() -> tuple[Floats, Floats, Pullback]:
        scores, to_logits = cells.row_scores(sample.rows, logits, cut)
        numerator, denominator = fraction(scores)
        denominator = np.maximum(denominator, _TINY)
        return numerator / denominator, denominator, to_logits

    def pullback(gradient: Floats) -> Floats:
        values, denominator, to_logits = smoothed()
        above = gradient.reshape(values.shape) / denominator
        by_row = np.array([above, -above * values]).take(sample.group, axis=1)
        return to_logits(np.einsum("picr,picr->ic", slope, by_row))

    if not hard:
        return smoothed()[0].reshape(len(sample.starts), -1), pullback
    numerator, denominator = fraction(decide(logits, cut)[:, None] == cells.targets(y))
    values = numerator / np.maximum(denominator, _TINY)
    if denominator.min() < _TINY:
        values = np.where(denominator < _TINY, smoothed()[0], values)
    return values.reshape(len(values), -1), pullback


def means(
    cells: Cells, sample: StratifiedBatch, logits: Floats, cut: float, hard: bool
) -> tuple[Floats, Pullback]:
    """The mean of the criterion's row values."""
    scores, to_logits = cells.row_scores(sample.rows, logits, cut)
    weight = sample.weight[:, None]
    return sample.totals(weight * scores), lambda gradient: to_logits(
        gradient[sample.group] * weight
    )


def distributions(
    cells: Cells, sample: StratifiedBatch, logits: Floats, cut: float, hard: bool
) -> tuple[Floats, Pullback]:
    """The area under the survival function of the probabilities, in each of some equal bins.

    The 1-norm between two groups' areas is their Wasserstein distance, less what cancels where the
    two functions cross inside a bin.
    """
    scores, to_logits = cells.row_scores(sample.rows, logits, cut)
    areas = (scores - np.arange(_N_BINS) / _N_BINS).clip(0, 1 / _N_BINS)

    def pullback(gradient: Floats) -> Floats:
        bins = np.nan_to_num(scores * _N_BINS).clip(0, _N_BINS - 1).astype(np.intp)
        return to_logits(gradient[sample.group[:, None], bins] * sample.weight[:, None])

    return sample.totals(sample.weight[:, None] * areas), pullback


STATISTICS: dict[type[Cells], Callable[..., tuple[Floats, Pullback]]] = {
    RateCells: rates,
    MeanCells: means,
    DistributionCells: distributions,
}
