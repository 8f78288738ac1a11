"""From the worst gap around some rows to the worst gap around the population that they are from.

Each pair of groups gets a bound that is too low with probability at most ``alpha``. The largest
of them can be too low only if that of the one truly worst pair is.
"""

import math

import numpy as np
from scipy.optimize import brentq

from skfairdro.metrics._proportions import Count, largest_pair_bound
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._worst_case.error import sampling_term
from skfairdro.wdro._worst_case.gap_pairs import Contest


def population_gap(contest: Contest, ball: Ball, alpha: float) -> float:
    """Bound the gap of unweighted rows in a ball in which no two groups share a budget."""
    counts_rows = ball.order == math.inf or not ball.radius
    return (_from_counts if counts_rows else _from_distances)(contest, ball, alpha)


def _from_counts(contest: Contest, ball: Ball, alpha: float) -> float:
    """Each row can change its decision or cannot, so each cell's worst count is binomial."""
    proved, attained = (
        np.rint(np.array(contest.alone(ball, kind)) * contest.sizes).astype(np.int64)
        for kind in (True, False)
    )
    firsts, seconds = (
        Count(hits, contest.sizes, found - hits)
        for hits, found in zip(proved, attained, strict=True)
    )
    return largest_pair_bound(firsts, seconds, alpha, contest.ratio, contest.codes, contest.ends)


def _from_distances(contest: Contest, ball: Ball, alpha: float) -> float:
    """The Dvoretzky-Kiefer-Wolfowitz inequality in the two cells of each pair."""
    highs, lows = contest.alone(ball, proved=True)
    terms = np.array([sampling_term(size, alpha / 2) for size in contest.sizes])
    if contest.ratio:
        return contest.worst_pair(np.minimum(highs + terms, 1), lows - terms, None, True)[0]
    spread = joint_sampling_constant(alpha)

    def refine(i: int, j: int) -> float:
        joint = spread * math.sqrt(1 / contest.sizes[i] + 1 / contest.sizes[j])
        return highs[i] - lows[j] + min(joint, terms[i] + terms[j])  # the sizes alone choose

    return contest.worst_pair(highs + terms, lows - terms, refine, True)[0]


def joint_sampling_constant(alpha: float) -> float:
    """Times ``sqrt(1 / n + 1 / m)``, a bound on the sum of two independent cells' sampling errors.

    It is wrong with probability at most ``alpha``, which is at most one half.
    """
    excess = brentq(lambda u: math.log((3 + u) / 4 / alpha) - u, 0, 100)
    return math.sqrt(math.log(2) + excess / 2)
