"""The pair of groups whose rates a shift can drive furthest apart."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

from skfairdro._utils.types import Floats, Mask
from skfairdro.metrics._intervals.proportions import Count, largest_pair_bound, rate_gap
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._worst_case.distances import KnapsackItems, fill
from skfairdro.wdro._worst_case.error import sampling_term

Pool = list[KnapsackItems]
"""The items that one budget pays for."""

# Pairs among this many groups at each extreme are solved; one cruder bound covers the others.
_EXTREME_GROUPS = 32
_MOST_RATIO_STEPS = 50  # any number is sound, and a few are usual


@dataclass(frozen=True)
class Side:
    """One group's ``rate``, pushed up if ``sign`` is 1 and down if it is -1.

    ``pools`` has the items of each budget that the group would own under ``per_group``.
    """

    rate: float
    sign: int
    pools: list[Pool]

    def alone(self, ball: Ball, proved: bool) -> float:
        """The rate once the group has had all of each budget."""
        pools = self.pools if ball.radius else []
        return self.rate + self.sign * sum(fill(pool, ball, proved)[0] for pool in pools)


@dataclass(frozen=True)
class Contest:
    """The groups of one stratum, compared in one rate.

    ``ends`` says which may be the higher of a pair and which the lower; the sides of the others
    have no items. ``sizes`` are the rows of each cell, and ``codes`` those of the groups.
    """

    ups: list[Side]
    downs: list[Side]
    ends: Mask
    sizes: NDArray[np.integer]
    codes: NDArray[np.integer]
    ratio: bool

    def alone(self, ball: Ball, proved: bool) -> tuple[Floats, Floats]:
        """The highest and the lowest that each rate can be."""
        highs, lows = ([s.alone(ball, proved) for s in sides] for sides in (self.ups, self.downs))
        return np.array(highs), np.array(lows)

    def together(self, i: int, j: int, ball: Ball, proved: bool) -> tuple[float, Pool]:
        """The largest gap from group i down to j under one budget, and the items that give it."""
        up, down = self.ups[i], self.downs[j]
        if self.ratio and up.rate > 0:
            return _least_ratio(up, down, ball, proved)
        pool = up.pools[0] + down.pools[0]
        if self.ratio:  # with a rate of zero to divide by, take the largest gap that there is
            return 1.0, pool
        return up.rate - down.rate + fill(pool, ball, proved)[0], pool

    def worst_pair(
        self, highs: Floats, lows: Floats, refine: Callable[[int, int], float] | None, proved: bool
    ) -> tuple[float, int, int]:
        """Branch and bound over ordered pairs: the largest gap, and the pair that has it.

        ``refine`` gives a pair's gap, if that can be less than from its high down to its low.
        """

        def apart(i: int, j: int) -> float:
            return float(rate_gap(highs[i], lows[j], self.ratio))

        first, second = np.argsort(-highs), np.argsort(lows)
        first, second = first[self.ends[0, first]].tolist(), second[self.ends[1, second]].tolist()
        pairs = [
            (apart(i, j), i, j)
            for i in first[:_EXTREME_GROUPS]
            for j in second[:_EXTREME_GROUPS]
            if i != j
        ]
        pairs.sort(key=lambda pair: -pair[0])
        best, worst = -math.inf, pairs[0][1:]
        for ceiling, i, j in pairs:
            if ceiling <= best:
                break
            value = ceiling if refine is None else refine(i, j)
            if value > best:
                best, worst = value, (i, j)
        if proved:
            others = [apart(i, second[0]) for i in first[_EXTREME_GROUPS:][:1]]
            others += [apart(first[0], j) for j in second[_EXTREME_GROUPS:][:1]]
            best = max([best, *others])
        return best, *worst


def _least_ratio(up: Side, down: Side, ball: Ball, proved: bool) -> tuple[float, Pool]:
    """One minus the least ratio of the lower rate to the higher, by Dinkelbach's iteration.

    No shift has a ratio below r unless it makes r times the higher rate exceed the lower, and the
    most that it can is a knapsack. That knapsack's own ratio is the next r.
    """
    rising, falling = up.pools[0], down.pools[0]
    gains = np.concatenate([items.gains for items in rising + falling])
    n_rising = sum(len(items.rows) for items in rising)
    ratio = down.rate / up.rate
    for _ in range(_MOST_RATIO_STEPS):
        pool = [replace(items, gains=ratio * items.gains) for items in rising] + falling
        taken = fill(pool, ball, proved)[1] * gains
        high, low = up.rate + taken[:n_rising].sum(), max(down.rate - taken[n_rising:].sum(), 0)
        gap = 1 - ratio + max(ratio * high - low, 0) / up.rate
        if low / high >= ratio * (1 - 1e-13):
            break
        ratio = low / high
    return float(gap), pool


def population_gap(contest: Contest, ball: Ball, alpha: float) -> float:
    """Bound the gap of unweighted rows in a ball in which no two groups share a budget.

    The bound holds around the population that the rows are from. Each pair of groups gets one that
    is too low with probability at most ``alpha``. The largest of them can be too low only if that
    of the one truly worst pair is.
    """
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
