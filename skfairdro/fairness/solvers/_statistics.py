"""Each group's statistics on a sample, and their derivatives in the logits.

Each returns values of shape (n_groups, n_statistics) and a pullback, which turns a
gradient in those values into the gradient in the logits.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from skfairdro._estimator.classifier import decide, probabilities
from skfairdro._utils.types import Floats
from skfairdro.fairness.solvers._sampling import StratifiedBatch
from skfairdro.metrics._cells import Cells
from skfairdro.metrics._criteria import MeanCriterion, RateCriterion

Pullback = Callable[[Floats], Floats]

_N_BINS = 20
_TINY = 1e-12


class Rates:
    """Each rate of each class, with a sigmoid or softmax in place of the decision.

    With ``hard``, the values are those of the decisions themselves wherever they are defined.
    """

    def __init__(self, cells: Cells, hard: bool) -> None:
        assert isinstance(cells.criterion, RateCriterion)
        self._y, self._classes, self._hard = cells.y, np.array(cells.classes), hard
        self._sign = 2.0 * self._classes - 1
        tables = np.array([(rate.numerator, rate.denominator) for rate in cells.criterion.rates])
        # For each true class, what a row adds if predicted negative, and what more if positive.
        # Both are (numerator or denominator, true class, class compared, rate).
        actual = np.equal.outer(np.arange(cells.n_classes), self._classes).astype(np.intp)
        negative, positive = tables.astype(np.float64).transpose(3, 1, 2, 0)[:, :, actual]
        self._base, self._slope = negative, positive - negative

    def __call__(
        self, sample: StratifiedBatch, logits: Floats, cut: float
    ) -> tuple[Floats, Pullback]:
        y, weight = self._y[sample.rows], sample.weight[:, None, None]
        base, slope = self._base.take(y, axis=1) * weight, self._slope.take(y, axis=1) * weight

        def fraction(predicted: NDArray) -> Floats:
            return np.add.reduceat(base + slope * predicted[..., None], sample.starts, axis=1)

        @cache
        def smoothed() -> tuple[Floats, Floats, Floats]:
            binary = logits.ndim == 1
            scores = expit((logits[:, None] - cut) * self._sign) if binary else softmax(logits, 1)
            numerator, denominator = fraction(scores)
            denominator = np.maximum(denominator, _TINY)
            return scores, numerator / denominator, denominator

        def pullback(gradient: Floats) -> Floats:
            scores, values, denominator = smoothed()
            above = gradient.reshape(values.shape) / denominator
            by_row = np.array([above, -above * values]).take(sample.group, axis=1)
            in_scores = np.einsum("picr,picr->ic", slope, by_row) * scores
            if logits.ndim == 1:
                return (in_scores * (1 - scores))[:, 0] * self._sign
            return in_scores - scores * in_scores.sum(axis=1, keepdims=True)

        if not self._hard:
            return smoothed()[1].reshape(len(sample.starts), -1), pullback
        numerator, denominator = fraction(decide(logits, cut)[:, None] == self._classes)
        values = numerator / np.maximum(denominator, _TINY)
        if denominator.min() < _TINY:
            values = np.where(denominator < _TINY, smoothed()[1], values)
        return values.reshape(len(values), -1), pullback


def means(cells: Cells, sample: StratifiedBatch, logits: Floats) -> tuple[Floats, Pullback]:
    """The mean of the criterion's row values."""
    criterion, y, proba = cells.criterion, cells.y[sample.rows], probabilities(logits)
    assert isinstance(criterion, MeanCriterion)
    values = criterion.row_values(y, proba)

    def pullback(gradient: Floats) -> Floats:
        slopes = criterion.row_slopes(y, proba) * gradient[sample.group] * sample.weight[:, None]
        return slopes[:, 1] if logits.ndim == 1 else slopes

    return sample.totals(sample.weight * values)[:, None], pullback


def distributions(sample: StratifiedBatch, logits: Floats) -> tuple[Floats, Pullback]:
    """The area under the survival function of the probabilities, in each of some equal bins.

    The 1-norm between two groups' areas is their Wasserstein distance, less what cancels where the
    two functions cross inside a bin.
    """
    scores = expit(logits)
    areas = (scores[:, None] - np.arange(_N_BINS) / _N_BINS).clip(0, 1 / _N_BINS)

    def pullback(gradient: Floats) -> Floats:
        bins = np.nan_to_num(scores * _N_BINS).astype(np.intp).clip(max=_N_BINS - 1)
        return gradient[sample.group, bins] * sample.weight * scores * (1 - scores)

    return sample.totals(sample.weight[:, None] * areas), pullback
