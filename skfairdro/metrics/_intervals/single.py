"""Confidence intervals: exact for a rate, and approximate for a weighted one, a mean or an AUC.

``people`` has the person of each row. All intervals that allow for them are approximate.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from skfairdro._utils.types import Array, Floats, Indices, Mask
from skfairdro.metrics._intervals.people import design_effect


def clopper_pearson(hits: ArrayLike, trials: ArrayLike, alpha: float) -> tuple[Array, NDArray]:
    """Bounds on a binomial rate; each is wrong with probability at most ``alpha / 2``.

    With no trials they are 0 and 1.
    """
    hits = np.asarray(hits, dtype=np.float64)
    misses = np.asarray(trials) - hits
    low = special.betaincinv(np.maximum(hits, 1), misses + 1, alpha / 2)
    high = 1 - special.betaincinv(np.maximum(misses, 1), hits + 1, alpha / 2)
    return np.where(hits > 0, low, 0.0), np.where(misses > 0, high, 1.0)


def lower_bound(successes: Any, trials: Any, alpha: float) -> Floats:
    """The Clopper-Pearson bound: above the true probability with chance at most ``alpha``."""
    return clopper_pearson(successes, trials, 2 * alpha)[0]


def effective_counts(
    hits: Floats, trials: Floats, square_hits: Floats, square_trials: Floats, unseen: Any = 0.0
) -> tuple[Floats, Floats]:
    """The hits and trials of an unweighted sample that says no more about a weighted rate.

    The arguments are sums of the weights and of their squares. The size is the smaller of Kish's
    and of Korn and Graubard's, which matches the rate's estimated variance. The first is too large
    if the rarer outcome has the heavier rows; the second, if the sample missed such rows by chance.
    ``unseen`` is added to the sum of squares, for heavy rows that could have been among these.
    """
    rate = np.clip(hits / np.where(trials > 0, trials, 1), 0, 1)
    spread = rate * (1 - rate)
    residuals = (1 - rate) ** 2 * square_hits + rate**2 * (square_trials - square_hits)
    squares = np.maximum(square_trials, residuals / np.where(spread > 1e-12, spread, np.inf))
    size = trials**2 / np.where(squares > 0, squares + unseen, np.inf)
    return rate * size, size


Estimate = tuple[float, float, float]


_UNDEFINED = (np.nan, np.nan, np.nan)


def effective_size(weight: Floats, people: Indices | None = None) -> float:
    """Kish's size: the number of rows, or of people, of equal weight whose mean is as precise."""
    if people is not None:
        weight = np.bincount(np.unique(people, return_inverse=True)[1], weight).astype(np.float64)
    return float(weight.sum() ** 2 / (weight @ weight))


def rate_interval(
    hits: Mask, weight: Floats, alpha: float, people: Indices | None = None
) -> Estimate:
    """The weighted share of ``hits``, with a binomial interval."""
    sums = [part.sum() for each in (weight, weight**2) for part in (each[hits], each)]
    counts = np.divide(effective_counts(*sums), design_effect(hits, weight, people))
    low, high = clopper_pearson(counts[0], counts[1], alpha)
    return float(sums[0] / sums[1]), float(low), float(high)


def auc_interval(
    scores: Array,
    positive: Mask,
    alpha: float,
    weight: Floats | None = None,
    people: Indices | None = None,
) -> Estimate:
    """The area under the ROC curve, with an approximate interval.

    The interval is that of a binomial rate with DeLong's variance, so it stays within 0 and 1 and
    does not shrink to a point when a few rows happen to be perfectly ranked.
    """
    if positive.all() or not positive.any():
        return _UNDEFINED
    weight = np.ones(len(scores)) if weight is None else weight

    def placed(own: Mask) -> tuple[float, float, float]:
        shares = _share_below(scores[~own], weight[~own], scores[own])
        return _mean(shares, weight[own], None if people is None else people[own])

    (auc, variance, n_ones), (_, more_variance, n_zeros) = placed(positive), placed(~positive)
    trials, variance = min(n_ones, n_zeros), variance + more_variance
    if 1e-20 < variance < np.inf:
        trials = min(auc * (1 - auc) / variance, n_ones * n_zeros)
    low, high = clopper_pearson(auc * trials, trials, alpha)
    return auc, float(low), float(high)


def mean_and_margin(
    values: Floats, weight: Floats, alpha: float, people: Indices | None = None
) -> tuple[float, float]:
    """A weighted mean and half the width of Student's interval, which is infinite for one row."""
    if not len(values):
        return np.nan, np.nan
    mean, variance, size = _mean(values, weight, people)
    if size < 2:
        return mean, np.inf
    return mean, float(special.stdtrit(size - 1, 1 - alpha / 2) * np.sqrt(variance))


def _mean(values: Array, weight: Floats, people: Indices | None) -> tuple[float, float, float]:
    """A weighted mean, its variance and Kish's size. The variance is as in ``effective_counts``."""
    mean, size = float(np.average(values, weights=weight)), effective_size(weight, people)
    if size < 2:
        return mean, np.inf, size
    spread = max(np.average((values - mean) ** 2, weights=each) for each in (weight, weight**2))
    variance = spread / (effective_size(weight) - 1) * design_effect(values, weight, people)
    return mean, float(variance), size


def _share_below(scores: Array, weight: Floats, values: Array) -> Array:
    """The share of the weight whose score is under each value, with ties counting a half."""
    order = np.argsort(scores)
    ordered, below = scores[order], np.append(0, np.cumsum(weight[order]))
    ends = sum(below[ordered.searchsorted(values, side)] for side in ("left", "right"))
    return ends / (2 * below[-1])
