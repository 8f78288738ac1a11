"""The worst fairness gap: raise one group's rate and lower another's, by two knapsacks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import numpy as np

from skfairdro._utils.types import Floats
from skfairdro.metrics._cells import RateCells
from skfairdro.metrics._criteria import CRITERIA, Criterion, Rate, RateCriterion, is_binomial
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._certificate import Bracket, Witness
from skfairdro.wdro._worst_case.distances import BoundaryDistances, KnapsackItems, attack, fill
from skfairdro.wdro._worst_case.error import sampling_term
from skfairdro.wdro._worst_case.sample import join

# Pairs among this many groups at each extreme are solved; one cruder bound covers the others.
_EXTREME_GROUPS = 32


def is_derived(criterion: Criterion) -> TypeGuard[RateCriterion]:
    """Whether the gap is a difference of shares, among rows that decisions do not choose."""
    if not isinstance(criterion, RateCriterion) or criterion.ratio:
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
        raise ValueError(
            f"constraint={criterion.name!r} depends on the labels, which a finite label_cost lets "
            "change. Use 'demographic_parity', or set label_cost=inf."
        )
    return criterion


def _by_label(rate: Rate) -> bool:
    return rate.denominator[0][0] != rate.denominator[1][0]


@dataclass(frozen=True)
class _Side:
    """One group's rate, pushed up or (with its sign changed) down.

    ``pools`` has the items of each budget that the group would own under ``per_group``.
    """

    group: int
    start: float
    pools: list[list[KnapsackItems]]
    term: float

    def alone(self, ball: Ball, proved: bool) -> float:
        return self.start + sum(fill(pool, ball, proved)[0] for pool in self.pools)


class WorstGap:
    """The gap of a sample's ``cells``. It asks the flips to settle the rows that matter."""

    def __init__(
        self,
        away: BoundaryDistances,
        cells: RateCells,
        largest: Ball,
        per_group: bool,
        confidence: float | None,
    ) -> None:
        self.sample, self.cells = away.sample, cells
        self.separate = per_group or largest.order == math.inf
        self.boundary: dict[int | None, BoundaryDistances] = {None: away}
        self.empirical = cells.gap(self.sample.predicted)
        # Each cell's rate is bounded from above and from below.
        self.alpha = None if confidence is None else (1 - confidence) / (2 * cells.counted.sum())
        self.contests = list(self._contests())
        for sides in (sides for contest in self.contests for sides in contest):
            for items in (items for side in sides for pool in side.pools for items in pool):
                if largest.radius:
                    items.boundary.want(items.rows, items.weight, largest)

    def _contests(self) -> Iterator[tuple[list[_Side], list[_Side]]]:
        """For each rate that can be compared, every group's side upwards and downwards."""
        cells = self.cells
        values = cells.values(self.sample.predicted)
        for c, r in np.argwhere(cells.counted.sum(axis=-1) >= 2):
            groups, rate = np.flatnonzero(cells.counted[c, r]).tolist(), cells.criterion.rates[r]
            ups, downs = (
                [self._side(c, rate, g, sign, values[c, r, g]) for g in groups] for sign in (1, -1)
            )
            yield ups, downs

    def _side(self, compared: int, rate: Rate, group: int, sign: int, value: float) -> _Side:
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
        term = 0.0 if self.alpha is None else sampling_term(len(rows), self.alpha)
        return _Side(group, sign * value, pools, term)

    def _towards(self, label: int) -> BoundaryDistances:
        if self.sample.view.n_outputs == 2:
            return self.boundary[None]
        if label not in self.boundary:
            self.boundary[label] = BoundaryDistances(self.sample, label)
        return self.boundary[label]

    def _pools(self, up: _Side, down: _Side) -> list[list[KnapsackItems]]:
        """The items of a pair of groups, by the budget that pays for them."""
        return up.pools + down.pools if self.separate else [up.pools[0] + down.pools[0]]

    def _worst(self, ball: Ball, proved: bool, terms: bool = False) -> tuple[float, Any]:
        """The largest difference between two groups' rates, and the pair that has it."""

        def alone(side: _Side) -> float:
            start = side.alone(ball, proved) if ball.radius else side.start
            return start + terms * side.term

        def together(up: _Side, down: _Side) -> float:
            return up.start + down.start + fill(self._pools(up, down)[0], ball, proved)[0]

        joint = None if self.separate or not ball.radius else together
        found = [_worst_pair(*contest, alone, joint, proved) for contest in self.contests]
        return max(found, key=lambda result: result[0])

    def bracket(self, ball: Ball) -> Bracket:
        """The bracket in ``ball``, once the flips are settled."""
        reason = self.sample.view.reason if ball.radius else None
        lower, witness = self._attained(ball) if ball.radius else (self.empirical, None)
        upper = 1.0 if reason else min(self._worst(ball, True)[0], 1.0)
        upper = upper if ball.radius else self.empirical
        with_terms = upper if self.alpha is None else self._worst(ball, True, terms=True)[0]
        name, witness = self.cells.criterion.name, witness or self.sample.unmoved
        with_terms = min(max(with_terms, upper), 1.0)
        return Bracket(
            name, self.empirical, lower, float(with_terms), witness, float(upper), reason
        )

    def _attained(self, ball: Ball) -> tuple[float, Witness | None]:
        """Build the witness of the worst pair, and measure the whole gap on it."""
        sample, cells = self.sample, self.cells
        shifts, shares, lands = zip(
            *(attack(pool, ball) for pool in self._pools(*self._worst(ball, False)[1])), strict=True
        )
        moved = join(shifts)
        shift, weight = sample.place(moved, np.concatenate(shares))
        after = sample.predicted.copy()
        after[moved.rows] = np.concatenate(lands)
        predicted = np.where(shift.distance > 0, after[shift.rows], sample.predicted[shift.rows])
        shifted = replace(cells.rows.take(shift.rows), weight=weight).cells(cells.criterion)
        gap = float(cells.spreads(shifted.values(predicted)).max())
        return (
            (gap, sample.witness(shift, weight)) if gap > self.empirical else (self.empirical, None)
        )


def _worst_pair(
    ups: list[_Side],
    downs: list[_Side],
    alone: Callable[[_Side], float],
    together: Callable[[_Side, _Side], float] | None,
    proved: bool,
) -> tuple[float, tuple[_Side, _Side]]:
    """Branch and bound over ordered pairs: sharing a budget gains no more than having one each."""
    highs: Floats = np.array([alone(side) for side in ups])
    lows: Floats = np.array([alone(side) for side in downs])
    first, second = np.argsort(-highs), np.argsort(-lows)
    pairs = [(i, j) for i in first[:_EXTREME_GROUPS] for j in second[:_EXTREME_GROUPS] if i != j]
    pairs.sort(key=lambda pair: -highs[pair[0]] - lows[pair[1]])
    best, worst = -math.inf, pairs[0]
    for i, j in pairs:
        if highs[i] + lows[j] <= best:
            break
        value = highs[i] + lows[j] if together is None else together(ups[i], downs[j])
        if value > best:
            best, worst = value, (i, j)
    if proved and len(ups) > _EXTREME_GROUPS:
        others = (
            highs[first[_EXTREME_GROUPS]] + lows.max(),
            highs.max() + lows[second[_EXTREME_GROUPS]],
        )
        best = max(best, *others)
    return float(best), (ups[worst[0]], downs[worst[1]])
