"""Each group's statistics on a sample, and their derivatives in the logits.

Every function returns values of shape (n_groups, n_statistics) and a pullback, which turns a
gradient in those values into the gradient in the logits.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from skfairdro._engine._classifier import decide, probabilities
from skfairdro.fairness.solvers._sampling import Sample
from skfairdro.metrics._cells import Cells
from skfairdro.metrics._criteria import MeanCriterion, RateCriterion

Array = NDArray[np.float64]
Pullback = Callable[[Array], Array]

_N_BINS = 20
_TINY = 1e-12


def rates(
    cells: Cells, sample: Sample, logits: Array, cut: float, hard: bool
) -> tuple[Array, Pullback]:
    """Each rate of each class, with a sigmoid or softmax in place of the decision.

    With ``hard``, the values are those of the decisions themselves wherever they are defined.
    """
    assert isinstance(cells.criterion, RateCriterion)
    tables = np.array([(rate.numerator, rate.denominator) for rate in cells.criterion.rates]).T
    base, slope = tables[0], tables[1] - tables[0]  # (actual, numerator or denominator, rate)
    actual = cells.y[sample.rows, None] == cells.classes
    share = (actual[..., None] == [False, True]) * sample.weight[:, None, None]
    total = sample.totals(share)
    sign = 2 * np.array(cells.classes) - 1
    smooth = expit((logits[:, None] - cut) * sign) if logits.ndim == 1 else softmax(logits, axis=1)

    def fraction(predicted: NDArray) -> list[Array]:
        chosen = sample.totals(share * predicted[..., None])
        return [total @ base[:, part] + chosen @ slope[:, part] for part in (0, 1)]

    numerator, denominator = fraction(smooth)
    denominator = np.maximum(denominator, _TINY)
    values = smooth_values = numerator / denominator
    if hard:
        above, below = fraction(decide(logits, cut)[:, None] == cells.classes)
        values = np.divide(above, below, out=smooth_values.copy(), where=below > _TINY)

    def pullback(gradient: Array) -> Array:
        gradient = gradient.reshape(values.shape) / denominator
        in_chosen = gradient @ slope[:, 0].T - (gradient * smooth_values) @ slope[:, 1].T
        in_smooth = np.einsum("ica,ica->ic", share, in_chosen.take(sample.group, axis=0)) * smooth
        if logits.ndim == 1:
            return (in_smooth * (1 - smooth)) @ sign
        return in_smooth - smooth * in_smooth.sum(axis=1, keepdims=True)

    return values.reshape(len(values), -1), pullback


def means(cells: Cells, sample: Sample, logits: Array) -> tuple[Array, Pullback]:
    """The mean of the criterion's row values."""
    criterion, y, proba = cells.criterion, cells.y[sample.rows], probabilities(logits)
    assert isinstance(criterion, MeanCriterion)
    values = criterion.row_values(y, proba)

    def pullback(gradient: Array) -> Array:
        slopes = criterion.row_slopes(y, proba) * gradient[sample.group] * sample.weight[:, None]
        return slopes[:, 1] if logits.ndim == 1 else slopes

    return sample.totals(sample.weight * values)[:, None], pullback


def distributions(sample: Sample, logits: Array) -> tuple[Array, Pullback]:
    """The area under the survival function of the probabilities, in each of some equal bins.

    The 1-norm between two groups' areas is their Wasserstein distance, less what cancels where the
    two functions cross inside a bin.
    """
    scores = expit(logits)
    areas = (scores[:, None] - np.arange(_N_BINS) / _N_BINS).clip(0, 1 / _N_BINS)

    def pullback(gradient: Array) -> Array:
        bins = np.nan_to_num(scores * _N_BINS).astype(np.intp).clip(max=_N_BINS - 1)
        return gradient[sample.group, bins] * sample.weight * scores * (1 - scores)

    return sample.totals(sample.weight[:, None] * areas), pullback
