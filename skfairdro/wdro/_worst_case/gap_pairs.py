"""The pair of groups whose rates a shift can drive furthest apart."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from skfairdro._utils.types import Floats, Mask
from skfairdro.metrics._proportions import rate_gap
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._worst_case.distances import KnapsackItems, fill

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
