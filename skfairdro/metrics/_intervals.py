"""Exact confidence intervals for rates."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special


def clopper_pearson(hits: ArrayLike, trials: ArrayLike, alpha: float) -> tuple[NDArray, NDArray]:
    """Bounds on a binomial rate; each is wrong with probability at most ``alpha / 2``.

    With no trials they are 0 and 1.
    """
    hits = np.asarray(hits, dtype=np.float64)
    misses = np.asarray(trials) - hits
    low = special.betaincinv(np.maximum(hits, 1), misses + 1, alpha / 2)
    high = 1 - special.betaincinv(np.maximum(misses, 1), hits + 1, alpha / 2)
    return np.where(hits > 0, low, 0.0), np.where(misses > 0, high, 1.0)
