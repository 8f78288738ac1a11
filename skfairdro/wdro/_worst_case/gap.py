"""The worst fairness gap: raise one group's rate and lower another's, by two knapsacks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import TypeGuard

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

from skfairdro._utils.refusals import refuse
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro.metrics._cells import RateCells
from skfairdro.metrics._criteria import CRITERIA, Criterion, Rate, RateCriterion, is_binomial
from skfairdro.metrics._intervals.proportions import Count, largest_pair_bound, rate_gap
from skfairdro.wdro._ball import Ball, knapsack
from skfairdro.wdro._certificate import Bracket, Witness
from skfairdro.wdro._worst_case.box_distances import distances_of
from skfairdro.wdro._worst_case.distances import Distances
from skfairdro.wdro._worst_case.error import sampling_term
from skfairdro.wdro._worst_case.sample import BUDGET, Shift, join

# Pairs among this many groups at each extreme are solved; one cruder bound covers the others.
_EXTREME_GROUPS = 32
_MOST_RATIO_STEPS = 50  # any number is sound, and a few are usual


@dataclass(frozen=True)
class KnapsackItems:
    """Rows that gain ``gains`` by a change of decision, and whose moves count with ``weight``."""

    boundary: Distances
    rows: Indices
    gains: Floats
    weight: Floats

    def distances(self, proved: bool) -> Floats:
        return (self.boundary.certified if proved else self.boundary.found)[self.rows]

    def shift(self, chosen: Indices) -> Shift:
        rows, boundary = self.rows[chosen], self.boundary
        return Shift(rows, boundary.moves[rows], boundary.sample.y[rows], boundary.found[rows])


Pool = list[KnapsackItems]
"""The items that one budget pays for."""


def fill(pool: Pool, ball: Ball, proved: bool) -> tuple[float, Floats]:
    """The most that one budget gains from some items, and the share taken of each.

    With ``proved`` distances this is an upper bound, and with the attacks' it is attained.
    """
    gains = np.concatenate([items.gains for items in pool])
    costs = np.concatenate([items.weight * ball.cost(items.distances(proved)) for items in pool])
    shares = knapsack(gains, costs, 1.0 if proved else BUDGET)
    return float(shares @ gains), shares


def attack(pool: Pool, ball: Ball) -> tuple[Shift, Floats, Indices]:
    """The moves that ``fill`` buys, the share of each row that moves, and the new decisions."""
    shares = fill(pool, ball, proved=False)[1]
    parts = np.split(shares, np.cumsum([len(items.rows) for items in pool])[:-1])
    chosen = [np.flatnonzero(part) for part in parts]
    shifts = [items.shift(found) for items, found in zip(pool, chosen, strict=True)]
    lands = [items.boundary.lands[shift.rows] for items, shift in zip(pool, shifts, strict=True)]
    return join(shifts), shares[shares > 0], np.concatenate(lands)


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
class ComparedRates:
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


def population_gap(rates: ComparedRates, ball: Ball, alpha: float) -> float:
    """Bound the gap of unweighted rows in a ball in which no two groups share a budget.

    The bound holds around the population that the rows are from. Each pair of groups gets one that
    is too low with probability at most ``alpha``. The largest of them can be too low only if that
    of the one truly worst pair is.
    """
    counts_rows = ball.order == math.inf or not ball.radius
    return (_from_counts if counts_rows else _from_distances)(rates, ball, alpha)


def _from_counts(rates: ComparedRates, ball: Ball, alpha: float) -> float:
    """Each row can change its decision or cannot, so each cell's worst count is binomial."""
    proved, attained = (
        np.rint(np.array(rates.alone(ball, kind)) * rates.sizes).astype(np.int64)
        for kind in (True, False)
    )
    firsts, seconds = (
        Count(hits, rates.sizes, found - hits) for hits, found in zip(proved, attained, strict=True)
    )
    return largest_pair_bound(firsts, seconds, alpha, rates.ratio, rates.codes, rates.ends)


def _from_distances(rates: ComparedRates, ball: Ball, alpha: float) -> float:
    """The Dvoretzky-Kiefer-Wolfowitz inequality in the two cells of each pair."""
    highs, lows = rates.alone(ball, proved=True)
    terms = np.array([sampling_term(size, alpha / 2) for size in rates.sizes])
    if rates.ratio:
        return rates.worst_pair(np.minimum(highs + terms, 1), lows - terms, None, True)[0]
    spread = joint_sampling_constant(alpha)

    def refine(i: int, j: int) -> float:
        joint = spread * math.sqrt(1 / rates.sizes[i] + 1 / rates.sizes[j])
        return highs[i] - lows[j] + min(joint, terms[i] + terms[j])  # the sizes alone choose

    return rates.worst_pair(highs + terms, lows - terms, refine, True)[0]


def joint_sampling_constant(alpha: float) -> float:
    """Times ``sqrt(1 / n + 1 / m)``, a bound on the sum of two independent cells' sampling errors.

    It is wrong with probability at most ``alpha``, which is at most one half.
    """
    excess = brentq(lambda u: math.log((3 + u) / 4 / alpha) - u, 0, 100)
    return math.sqrt(math.log(2) + excess / 2)


def is_derived(criterion: Criterion) -> TypeGuard[RateCriterion]:
    """Whether the gap compares shares, among rows that decisions do not choose."""
    if not isinstance(criterion, RateCriterion):
        return False
    bottoms = np.array([rate.denominator for rate in criterion.rates])
    return is_binomial(criterion) and bool((bottoms[..., 0] == bottoms[..., 1]).all())


def check_criterion(criterion: Criterion, labels_move: bool) -> RateCriterion:
    """Refuse a criterion whose worst case is not derived."""
    if not is_derived(criterion):
        derived = ", ".join(repr(name) for name, kind in CRITERIA.items() if is_derived(kind()))
        raise ValueError(
            f"constraint={criterion.name!r} has no derived worst case under a shift. Use one of "
            f"{derived}."
        )
    parts = [part for rate in criterion.rates for part in (rate.numerator, rate.denominator)]
    if labels_move and any(tuple(part[0]) != tuple(part[1]) for part in parts):
        refuse("a finite label_cost", "this constraint", criterion.name)
    return criterion


def _by_label(rate: Rate) -> bool:
    return rate.denominator[0][0] != rate.denominator[1][0]


class WorstGap:
    """The gap of a sample's ``cells``. It asks the boundaries to settle the rows that matter.

    ``boundary`` holds the distances to any other decision, under None, and gains those to each
    class that is needed. The gaps of several attributes share it.
    """

    def __init__(
        self,
        boundary: dict[int | None, Distances],
        cells: RateCells,
        largest: Ball,
        per_group: bool,
        confidence: float | None,
    ) -> None:
        self.boundary, self.sample, self.cells = boundary, boundary[None].sample, cells
        self.separate = per_group or largest.order == math.inf
        self.confidence = confidence
        self.empirical = cells.gap(self.sample.predicted)
        self.compared = list(self._all_compared())
        for side in (side for rates in self.compared for side in rates.ups + rates.downs):
            for items in (items for pool in side.pools for items in pool):
                if largest.radius:
                    items.boundary.want(items.rows, items.weight, largest)

    def _all_compared(self) -> Iterator[ComparedRates]:
        """One for each class, rate and stratum that has cells to compare."""
        cells = self.cells
        values = cells.values(self.sample.predicted)
        for (c, r), stratum in product(np.ndindex(values.shape[:2]), cells.groups.strata):
            if len(among := stratum[cells.counted[c, r, stratum]]) >= 2:
                yield self._compared(c, r, among, values[c, r])

    def _compared(self, c: int, r: int, among: Indices, values: Floats) -> ComparedRates:
        cells = self.cells
        rate, ends = cells.criterion.rates[r], cells.ends[:, r, among]
        ups, downs = (
            [
                Side(values[group], sign, self._pools(c, rate, group, sign) if pushed else [])
                for group, pushed in zip(among.tolist(), end, strict=True)
            ]
            for sign, end in zip((1, -1), ends, strict=True)
        )
        sizes, codes = cells.sizes[c, r, among], cells.groups.codes[among]
        return ComparedRates(ups, downs, ends, sizes, codes, cells.ratio)

    def _pools(self, compared: int, rate: Rate, group: int, sign: int) -> list[Pool]:
        """The rows whose change of decision moves a group's rate the way of ``sign``, by budget."""
        sample, numerator = self.sample, np.array(rate.numerator)
        rows = self.cells.groups.rows_of(group)
        label = self.cells.targets(sample.y[rows])[:, compared]
        enters = np.array(rate.denominator)[(sample.y[rows] == label).astype(np.intp), 0]
        rows, label = (part[enters * sample.weight[rows] > 0] for part in (rows, label))
        actual, chosen = (np.array([sample.y[rows], sample.predicted[rows]]) == label) * 1
        weight = sample.weight[rows]
        change = numerator[actual, 1 - chosen] - numerator[actual, chosen]
        gains = sign * change * weight / weight.sum()
        budgets = sample.y[rows] * (self.separate and _by_label(rate))
        pools = []
        for budget in np.unique(budgets):
            owned = budgets == budget
            counted = weight / weight[owned].sum() if self.separate else weight
            kinds = [
                (self._towards(k), (chosen == 0) & (label == k)) for k in np.unique(label).tolist()
            ]
            kinds.append((self.boundary[None], chosen == 1))
            masks = [(boundary, kind & owned & (gains > 0)) for boundary, kind in kinds]
            pools.append(
                [KnapsackItems(boundary, rows[m], gains[m], counted[m]) for boundary, m in masks]
            )
        return pools

    def _towards(self, label: int) -> Distances:
        if self.sample.view.n_outputs == 2:
            return self.boundary[None]
        if label not in self.boundary:
            self.boundary[label] = distances_of(self.sample, label)
        return self.boundary[label]

    def brackets(self, balls: Sequence[Ball]) -> list[Bracket]:
        """The bracket in each ball, by increasing radius, once the boundaries are settled."""
        found = [self._bracket(ball) for ball in balls]
        # A bound with a confidence must not be lowered to that of a larger ball: either may fail.
        uppers = [bracket.upper for bracket in found]
        uppers = uppers if self.confidence is None else list(accumulate(uppers, max))
        return [replace(b, upper=upper) for b, upper in zip(found, uppers, strict=True)]

    def _bracket(self, ball: Ball) -> Bracket:
        reason = self.boundary[None].reason if ball.radius else None
        lower, witness, upper = self.empirical, None, self.empirical
        if ball.radius:
            lower, witness = self._attained(ball)
            worst = (self._worst(rates, ball, True)[0] for rates in self.compared)
            upper = 1.0 if reason else min(max(0.0, *worst), 1.0)
        widened = upper
        if self.confidence is not None and upper < 1:
            alpha = 1 - self.confidence
            widened = min(max(upper, *(population_gap(c, ball, alpha) for c in self.compared)), 1.0)
        name, witness = self.cells.criterion.name, witness or self.sample.unmoved
        return Bracket(name, self.empirical, lower, float(widened), witness, float(upper), reason)

    def _worst(self, rates: ComparedRates, ball: Ball, proved: bool) -> tuple[float, int, int]:
        """The largest gap and its pair. Sharing a budget gains no more than having one each."""

        def shared(i: int, j: int) -> float:
            return rates.together(i, j, ball, proved)[0]

        refine = None if self.separate else shared
        return rates.worst_pair(*rates.alone(ball, proved), refine, proved)

    def _worst_pools(self, ball: Ball) -> list[Pool]:
        """The items of the pair that the attacks drive furthest apart, by budget."""
        found = [(self._worst(rates, ball, False), rates) for rates in self.compared]
        (_, i, j), rates = max(found, key=lambda result: result[0][0])
        if self.separate:
            return rates.ups[i].pools + rates.downs[j].pools
        return [rates.together(i, j, ball, False)[1]]

    def _attained(self, ball: Ball) -> tuple[float, Witness | None]:
        """Build the witness of the worst pair, and measure the whole gap on it."""
        sample, cells = self.sample, self.cells
        attacks = (attack(pool, ball) for pool in self._worst_pools(ball))
        shifts, parts, lands = zip(*attacks, strict=True)
        moved, shares = join(shifts), np.concatenate(parts)
        shift, weight = sample.place(moved, shares)
        after = sample.predicted.copy()
        after[moved.rows] = np.concatenate(lands)
        predicted = np.where(shift.distance > 0, after[shift.rows], sample.predicted[shift.rows])
        shifted = replace(cells.rows.take(shift.rows), weight=weight).cells(cells.criterion)
        gap = float(cells.spreads(shifted.values(predicted)).max())
        if not gap > self.empirical:
            return self.empirical, None
        return gap, sample.witness(moved, shares)


def worst_of(brackets: Sequence[Bracket]) -> Bracket:
    """The bracket on the largest of some gaps, with the witness of the largest that is attained."""
    return replace(
        max(brackets, key=lambda bracket: bracket.lower),
        empirical=max(bracket.empirical for bracket in brackets),
        upper=max(bracket.upper for bracket in brackets),
        sample_upper=max(bracket.sample_upper for bracket in brackets),
    )
