"""Estimates of scores within one group, each as (estimate, low, high)."""

import numpy as np
from numpy.typing import NDArray
from scipy import special

from skfairdro._utils.types import Mask
from skfairdro.metrics._intervals import clopper_pearson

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
