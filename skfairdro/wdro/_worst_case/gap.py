"""The worst fairness gap: raise one group's rate and lower another's, by two knapsacks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, product
from typing import TypeGuard

import numpy as np

from skfairdro._utils.refusals import refuse
from skfairdro._utils.types import Floats, Indices
from skfairdro.metrics._cells import RateCells
from skfairdro.metrics._criteria import CRITERIA, Criterion, Rate, RateCriterion, is_binomial
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._certificate import Bracket, Witness
from skfairdro.wdro._worst_case.distances import Distances, KnapsackItems, attack
from skfairdro.wdro._worst_case.gap_pairs import Contest, Pool, Side, population_gap
from skfairdro.wdro._worst_case.sample import join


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
        self.contests = list(self._contests())
        for side in (side for contest in self.contests for side in contest.ups + contest.downs):
            for items in (items for pool in side.pools for items in pool):
                if largest.radius:
                    items.boundary.want(items.rows, items.weight, largest)

    def _contests(self) -> Iterator[Contest]:
        """One for each class, rate and stratum that has cells to compare."""
        cells = self.cells
        values = cells.values(self.sample.predicted)
        for (c, r), stratum in product(np.ndindex(values.shape[:2]), cells.groups.strata):
            if len(among := stratum[cells.counted[c, r, stratum]]) >= 2:
                yield self._contest(c, r, among, values[c, r])

    def _contest(self, c: int, r: int, among: Indices, values: Floats) -> Contest:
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
        return Contest(ups, downs, ends, sizes, codes, cells.ratio)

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
            self.boundary[label] = self.boundary[None].towards(label)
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
            worst = (self._worst(contest, ball, True)[0] for contest in self.contests)
            upper = 1.0 if reason else min(max(0.0, *worst), 1.0)
        widened = upper
        if self.confidence is not None and upper < 1:
            alpha = 1 - self.confidence
            widened = min(max(upper, *(population_gap(c, ball, alpha) for c in self.contests)), 1.0)
        name, witness = self.cells.criterion.name, witness or self.sample.unmoved
        return Bracket(name, self.empirical, lower, float(widened), witness, float(upper), reason)

    def _worst(self, contest: Contest, ball: Ball, proved: bool) -> tuple[float, int, int]:
        """The largest gap and its pair. Sharing a budget gains no more than having one each."""

        def shared(i: int, j: int) -> float:
            return contest.together(i, j, ball, proved)[0]

        refine = None if self.separate else shared
        return contest.worst_pair(*contest.alone(ball, proved), refine, proved)

    def _worst_pools(self, ball: Ball) -> list[Pool]:
        """The items of the pair that the attacks drive furthest apart, by budget."""
        found = [(self._worst(contest, ball, False), contest) for contest in self.contests]
        (_, i, j), contest = max(found, key=lambda result: result[0][0])
        if self.separate:
            return contest.ups[i].pools + contest.downs[j].pools
        return [contest.together(i, j, ball, False)[1]]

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
