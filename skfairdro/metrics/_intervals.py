"""Confidence intervals: exact for a rate, and approximate for a weighted one, a mean or an AUC."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from skfairdro._utils.types import Floats, Mask


def clopper_pearson(hits: ArrayLike, trials: ArrayLike, alpha: float) -> tuple[NDArray, NDArray]:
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
    hits: Floats, trials: Floats, square_hits: Floats, square_trials: Floats
) -> tuple[Floats, Floats]:
    """The hits and trials of an unweighted sample that says no more about a weighted rate.

    The arguments are sums of the weights and of their squares. The size is the smaller of Kish's
    and of Korn and Graubard's, which matches the rate's estimated variance. The first is too large
    if the rarer outcome has the heavier rows; the second, if the sample missed such rows by chance.
    """
    rate = np.clip(hits / np.where(trials > 0, trials, 1), 0, 1)
    spread = rate * (1 - rate)
    residuals = (1 - rate) ** 2 * square_hits + rate**2 * (square_trials - square_hits)
    squares = np.maximum(square_trials, residuals / np.where(spread > 1e-12, spread, np.inf))
    size = trials**2 / np.where(squares > 0, squares, np.inf)
    return rate * size, size


Estimate = tuple[float, float, float]


_UNDEFINED = (np.nan, np.nan, np.nan)


def auc_interval(scores: NDArray, positive: Mask, alpha: float) -> Estimate:
    """The area under the ROC curve, with an approximate interval.

    The interval is that of a binomial rate with DeLong's variance, so it stays within 0 and 1 and
    does not shrink to a point when a few rows happen to be perfectly ranked.
    """
    ones, zeros = np.sort(scores[positive]), np.sort(scores[~positive])
    if not len(ones) or not len(zeros):
        return _UNDEFINED
    above, below = _share_below(zeros, ones), _share_below(ones, zeros)
    auc = float(above.mean())
    trials = float(min(len(ones), len(zeros)))
    if trials > 1 and (variance := sum(v.var(ddof=1) / len(v) for v in (above, below))) > 1e-20:
        trials = min(auc * (1 - auc) / variance, len(ones) * len(zeros))
    low, high = clopper_pearson(auc * trials, trials, alpha)
    return auc, float(low), float(high)


def mean_interval(probabilities: NDArray, alpha: float) -> Estimate:
    """A mean probability, with Student's interval."""
    n, mean = len(probabilities), float(probabilities.mean())
    if n < 2:
        return mean, 0.0, 1.0
    half = special.stdtrit(n - 1, 1 - alpha / 2) * probabilities.std(ddof=1) / np.sqrt(n)
    return mean, max(mean - half, 0.0), min(mean + half, 1.0)


def _share_below(ordered: NDArray, values: NDArray) -> NDArray:
    """The share of ``ordered`` that is under each value, with ties counting a half."""
    ends = ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")
    return ends / (2 * len(ordered))
