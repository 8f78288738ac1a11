"""How noisy a measured gap is, and how many rows it takes to certify one."""

import numpy as np
from scipy.special import ndtri

from skfairdro._utils.types import Floats, Indices
from skfairdro.metrics._cells import RateCells

_POWER = 0.95  # the chance of passing for which rows are counted; overfitting takes some away


def standard_error(cells: RateCells, predicted: Indices | None = None) -> float:
    """About the standard error of the gap between the two least certain counted cells."""
    hits, trials = _expected_fractions(cells, predicted)
    variances = cells.counted * _row_variance(cells, hits, trials) / np.maximum(trials, 1)
    return float(np.sqrt(np.sort(variances)[..., -2:].sum(axis=-1).max()))


def rows_needed(
    cells: RateCells, predicted: Indices, bound: float, alpha: float, held_share: float
) -> Floats:
    """About how many rows each group needs, both parts together, for a fair model to pass."""
    hits, trials = _expected_fractions(cells, predicted)
    ordered_pairs = hits.size * max(len(cells.groups.strata[0]) - 1, 1)
    # The test's own width, plus the chance gap between the held-out rows and the training rows.
    chance = 1 / np.sqrt(1 - held_share) if held_share < 1 else np.sqrt(2)
    errors = max(-ndtri(alpha), 0) - ndtri((1 - _POWER) / ordered_pairs) * chance
    held_trials = 2 * _row_variance(cells, hits, trials) * (errors / bound) ** 2
    rows = cells.groups.totals(cells.weight)
    usual = (trials.sum(axis=-1, keepdims=True) + 1) / (rows.sum() + 1)
    trials_a_row = (trials + 2 * usual) / (rows + 2)
    return (held_trials / held_share / trials_a_row).max(axis=(0, 1))


def _expected_fractions(cells: RateCells, predicted: Indices | None) -> Floats:
    """Hits and trials. For want of a useful model, those of one between perfect and blind."""
    if predicted is not None and predicted.min() < predicted.max():
        return np.array(cells.fractions(predicted))
    perfect = cells.confusion(cells.y)
    prior = perfect.sum(axis=(1, 2), keepdims=True) / perfect[0].sum()
    prior = np.full(2, 0.5) if cells.by_own_class else prior
    confusion = (perfect + perfect.sum(axis=-1, keepdims=True) * prior) / 2
    return np.stack([rate.fraction(confusion) for rate in cells.criterion.rates], axis=2)


def _row_variance(cells: RateCells, hits: Floats, trials: Floats) -> Floats:
    """The variance that one trial adds to the gap, if all groups had the pooled rate."""
    rate = (hits.sum(axis=-1, keepdims=True) + 1) / (trials.sum(axis=-1, keepdims=True) + 2)
    return (1 - rate) / rate if cells.ratio else rate * (1 - rate)
