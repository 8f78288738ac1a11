"""The worst mean loss by splitting boxes.

At any price of the budget, each row's best loss less the price of its move gives an upper bound.
The moves found so far give a witness, and the next price to try.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skfairdro._data.columns import number_block
from skfairdro._data.containers import as_table, densify
from skfairdro._utils.types import Array, Floats, Indices
from skfairdro._verify import (
    Allowance,
    BoxBounds,
    Boxes,
    Goal,
    search,
    strongest,
    trial_points,
    whole_domain,
)
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._certificate import Bracket, Witness
from skfairdro.wdro._worst_case.box_distances import first_of_each, rivals
from skfairdro.wdro._worst_case.sample import Offer, Purchase, Sample, Shift, join, tolerating

_USUAL_SPLITS, _QUICK_SPLITS = 400_000, 20_000
_FIRST_SPLITS = 4  # for each row at the first price, which is only a guess
_BLIND_SPLITS = 32  # for each row, where they can only find moves
_N_PRICES, _N_HIGH_PRICES = 12, 4
_HOPELESS = 10  # times the attained rise, which the last splits at its price would not close
_N_TRIALS, _MOST_TRIED = 32, 60_000
_EXACT, _ROUGH = 1e-8, 0.01  # of the mean loss, and of its rise, that may stay open


def split_losses(
    sample: Sample, balls: Sequence[Ball], thorough: bool, free: Sequence[Bracket] | None
) -> Iterator[Bracket]:
    """The mean loss in each ball. ``free`` has the brackets for free numeric moves, if any."""
    moves = _Moves(sample)
    for index, ball in enumerate(balls):
        known, upper = None if free is None else free[index], math.inf
        if known is not None:
            moves.adopt(known.witness)
            levels_stay = ball.order == math.inf and moves.points.cheapest_level.min() > ball.radius
            upper = known.upper if levels_stay or not len(moves.points.levels) else upper
        moves.try_simple_ones(ball)
        usual = (_USUAL_SPLITS if thorough else _QUICK_SPLITS) // math.isqrt(len(balls))
        with moves.splitting.allowance("loss", usual) as allowance:
            upper = min(upper, _upper_bound(moves, ball, allowance))
        bought = moves.spend(ball)
        lower, witness = sample.empirical + bought.gain, sample.witness(bought.shift, bought.shares)
        if known is not None and not sample.domain.restricted and known.lower > lower:
            lower, witness = known.lower, known.witness
        reason = _why_infinite(moves, ball, known) if upper == math.inf else None
        yield Bracket(sample.loss.name, sample.empirical, lower, upper, witness, upper, reason)


def _why_infinite(moves: "_Moves", ball: Ball, free: Bracket | None) -> str:
    if free is not None and free.reason:
        return free.reason
    if moves.sample.loss.regression and ball.labels_move:
        return "With a finite label_cost, a regressor's bound covers only nets and numeric moves."
    if (reason := moves.splitting.prover.reason) is not None:
        listed = " Its moves are too many to try them all within max_splits."
        return reason + listed * moves.splitting.finite
    uncovered = "a change of level" if moves.points.levels else "this model"
    return (
        f"No Lipschitz constant covers {uncovered}, and the numeric columns can go any "
        "distance. Give each of them both limits in feature_range, or set order=inf."
    )


class _Moves:
    """The moves that have been tried and may be worth their distance, with the loss after each."""

    def __init__(self, sample: Sample) -> None:
        assert sample.splitting is not None
        self.sample, self.splitting, self.points = sample, sample.splitting, sample.splitting.points
        self.rows = np.flatnonzero(sample.weight > 0)
        self._offers = [Offer(sample.stay(self.rows[:0]), np.zeros(0))]

    def labels(self, ball: Ball) -> Iterator[tuple[Array, float]]:
        """The labels that the rows may have, with what each kind adds to a distance."""
        sample, n_classes = self.sample, self.sample.view.n_outputs
        yield sample.y, 0.0
        if not sample.loss.regression and np.isfinite(ball.cost(ball.label_cost)):
            yield from (((sample.y + k) % n_classes, ball.label_cost) for k in range(1, n_classes))

    def measure(self, shift: Shift) -> Floats:
        """The loss after each move; NaN where the model gives none."""
        sample, losses = self.sample, np.full(len(shift.rows), np.nan)
        if len(losses):
            with tolerating(bool(self.splitting.prover.reason and sample.reason)):
                losses = sample.loss_at(sample.view.outputs(sample.write(shift)), shift.y)
        return np.where(np.isfinite(losses), losses, np.nan)

    def add(self, shift: Shift, losses: Floats) -> None:
        rises = losses > self.sample.losses[shift.rows]
        self._offers.append(Offer(shift[rises], losses[rises]))

    def _try(self, rows: Indices, points: Floats, y: Array, surcharge: Any = 0.0) -> None:
        distances = self.points.distances(rows, points, self.sample.norm) + surcharge
        shift = Shift(rows, points, y, distances)[distances > 0]
        self.add(shift, self.measure(shift))

    def adopt(self, witness: Witness) -> None:
        """Try the allowed points on either side of each move of an unrestricted witness."""
        sample, points, k = self.sample, self.points, self.points.n_numeric
        moved = np.flatnonzero(witness.distance > 0)
        block = number_block(as_table(witness.X), points.positions[:k], points.domain.names[:k])
        rows, values = witness.source[moved], densify(block[moved])
        before = points.towards(rows, np.hstack([values, points.own[rows, k:]]))
        for tried in (before, points.beyond(rows, values)):
            self._try(rows, tried, sample.y[rows])

    def try_simple_ones(self, ball: Ball) -> None:
        sample, rng = self.sample, np.random.default_rng(0)
        for y, surcharge in list(self.labels(ball))[1:]:
            own = sample.stay(self.rows)
            losses = sample.loss_at(sample.logits[self.rows], y[self.rows])
            self.add(replace(own, y=y[self.rows], distance=own.distance + surcharge), losses)
        if sample.loss.regression and ball.labels_move:
            away = np.where(sample.y >= sample.logits[:, 0], 1, -1)[self.rows]
            y = sample.y[self.rows] + away * ball.radius / ball.label_cost * (1 - 1e-9)
            cost = np.abs(y - sample.y[self.rows]) * ball.label_cost
            self._try(self.rows, self.points.own[self.rows], y, cost)
        rows = np.sort(rng.permutation(self.rows)[: _MOST_TRIED // 8])
        lengths = ball.radius * np.array([1, 4, 16, 64, 256] if ball.order < math.inf else [0.999])
        count = min(_N_TRIALS, _MOST_TRIED // len(rows))
        for repeated, tried in trial_points(self.points, rows, lengths, count):
            self._try(repeated, tried, sample.y[repeated])

    def _front(self) -> Offer:
        """Keep only the moves that beat every shorter one of their row, in order."""
        shifts, parts = zip(*self._offers, strict=True)
        shift, losses = join(shifts), np.concatenate(parts)
        order = np.lexsort((-losses, shift.distance, shift.rows))
        rank = np.unique(losses, return_inverse=True)[1]
        keys = (shift.rows * (len(losses) + 1) + rank)[order]
        kept = order[np.diff(np.maximum.accumulate(keys), prepend=-1) > 0]
        self._offers = [Offer(shift[kept], losses[kept])]
        return self._offers[0]

    def best(self, ball: Ball, price: float) -> Floats:
        """Each row's highest loss less ``price`` times the cost of its move."""
        (shift, losses), best = self._front(), self.sample.losses.copy()
        np.maximum.at(best, shift.rows, _net_values(losses, shift.distance, ball, price))
        return best

    def spend(self, ball: Ball) -> Purchase:
        return self.sample.spend([self._front()], ball)

    def ceilings(
        self, rows: Indices, ball: Ball, price: float, splits: Allowance, most: float, slack: float
    ) -> tuple[Floats, bool]:
        """A bound on the best net value of each of ``rows``, and whether its search ended."""
        kinds, found = list(self.labels(ball)), []
        for y, surcharge in kinds:
            goal = _LossGoal(self, ball, price, y, surcharge, slack)
            found.append(search(self.points, goal, rows, ball.norm, splits, most / len(kinds)))
        return np.max([ceiling for ceiling, _ in found], axis=0), all(ended for _, ended in found)


@np.errstate(over="ignore", invalid="ignore")
def _net_values(losses: Floats, distances: Floats, ball: Ball, price: float) -> Floats:
    costs = ball.cost(distances)
    values = np.where(losses == np.inf, np.inf, losses - price * costs)
    return np.where(np.isfinite(costs), values, -np.inf)


@dataclass(eq=False)
class _LossGoal(Goal):
    """The loss under the labels ``y``, less ``price`` times the cost of the move."""

    moves: _Moves
    ball: Ball
    price: float
    y: Array
    surcharge: float = 0.0
    tolerance: float = 0.0

    def __post_init__(self) -> None:
        self.best = self.moves.best(self.ball, self.price)

    def bound(self, boxes: Boxes) -> BoxBounds:
        sample, prover, y = self.moves.sample, self.moves.splitting.prover, self.y[boxes.rows]
        if sample.loss.regression:
            up, down = (prover.bound(boxes, np.full((len(y), 1), sign)) for sign in (1.0, -1.0))
            found = [up._replace(upper=up.upper - y), down._replace(upper=down.upper + y)]
        else:
            found = [prover.bound(boxes, each) for each in rivals(y, sample.view.n_outputs)]
        margins = np.column_stack([each.upper for each in found])
        return strongest(found)._replace(upper=sample.loss_of(margins))

    def visit(self, rows: Indices, points: Floats, distances: Floats) -> Floats:
        shift = Shift(rows, points, self.y[rows], distances + self.surcharge)
        losses = self.moves.measure(shift)
        values = self.value(losses, distances)
        better = first_of_each(rows, -values, values > self.best[rows])
        self.best[rows[better]] = values[better]
        kept = better if self.moves.splitting.prover.reason is None else slice(None)
        self.moves.add(shift[kept], losses[kept])
        return losses

    def value(self, scores: Floats, distances: Floats) -> Floats:
        return _net_values(scores, distances + self.surcharge, self.ball, self.price)

    @np.errstate(over="ignore")
    def reach(self, rows: Indices, scores: Floats) -> Floats:
        ball = self.ball
        if ball.order == math.inf or not self.price:
            farthest = ball.radius if ball.order == math.inf else np.inf
            return np.full(len(rows), farthest - self.surcharge)
        share = np.maximum(scores - self.best[rows], 0) / self.price
        return np.maximum(ball.radius * share ** (1 / ball.order) * (1 + 1e-9) - self.surcharge, 0)

    def slack(self, rows: Indices) -> float:
        return self.tolerance


def _can_be_proved(moves: _Moves, ball: Ball, allowance: Allowance) -> bool:
    sample, splitting = moves.sample, moves.splitting
    if sample.loss.regression and ball.labels_move:
        return False
    if ball.order == math.inf:
        return splitting.prover.reason is None or splitting.finite
    boxes = whole_domain(moves.points, moves.rows)
    if splitting.prover.reason is None:
        found = _LossGoal(moves, ball, 0, sample.y).bound(boxes.take(slice(64)))
        return bool(np.isfinite(found.upper).all())
    widths = (moves.points.high - moves.points.low).clip(0) + 1
    widths = np.minimum(widths, boxes.high - boxes.low + 1)  # which a direction narrows
    sizes = np.where(np.isnan(boxes.low), 1, widths).prod(axis=1)
    return splitting.finite and (sizes - 1).sum() * len(list(moves.labels(ball))) <= allowance.left


def _upper_bound(moves: _Moves, ball: Ball, allowance: Allowance) -> float:
    """The least dual bound at a few prices, each with more splits than the last."""
    sample, rows, splitting = moves.sample, moves.rows, moves.splitting
    provable, weight = _can_be_proved(moves, ball, allowance), sample.weight[rows]
    once = ball.order == math.inf or splitting.prover.reason is not None
    upper, most = math.inf, math.inf if once else _FIRST_SPLITS * len(rows)
    most = most if provable else min(_BLIND_SPLITS * len(rows), _MOST_TRIED)
    earlier: list[tuple[float, Floats]] = []
    _, _, rise, price = moves.spend(ball)
    for _ in range(_N_PRICES):
        slack = _EXACT * (sample.empirical + rise) + _ROUGH * rise * (not splitting.ends)
        # A row's net value can only fall as the price rises.
        known = [np.full(len(rows), np.inf), *(found for low, found in earlier if low <= price)]
        ceiling = np.min(known, axis=0)
        open_ = ceiling > moves.best(ball, price)[rows] + slack
        found, ended = moves.ceilings(rows[open_], ball, price, allowance, most, slack)
        if not provable:
            return math.inf
        ceiling[open_] = np.minimum(ceiling[open_], found)
        earlier.append((price, ceiling))
        upper = min(upper, price + float(weight @ ceiling))
        _, _, rise, price = moves.spend(ball)
        lower = sample.empirical + rise
        if ended and splitting.prover.reason is not None and upper < math.inf:  # all were tried
            upper = min(upper, price + float(weight @ moves.best(ball, price)[rows]))
        allowance.ran_out = not ended
        if once or upper - lower <= 2 * slack or allowance.left < len(rows):
            break
        most = most if ended else 4 * most
        most = allowance.left if 2 * most > allowance.left else most
        if not ended and most == allowance.left and 0 < _HOPELESS * rise < upper - lower < math.inf:
            return _at_high_prices(moves, ball, allowance, rise, upper)
    return upper


def _at_high_prices(
    moves: _Moves, ball: Ball, allowance: Allowance, cheap: float, upper: float
) -> float:
    """A price above ``cheap`` adds itself to the bound, but keeps the boxes near their rows."""
    sample, rows = moves.sample, moves.rows
    dear = upper - sample.empirical
    for n_left in range(_N_HIGH_PRICES, 0, -1):
        price, most = math.sqrt(cheap * dear), allowance.left / n_left
        found = moves.ceilings(rows, ball, price, allowance, most, _ROUGH * price)[0]
        upper = min(upper, bound := price + float(sample.weight[rows] @ found))
        cheap, dear = (cheap, price) if bound - sample.empirical < 2 * price else (price, dear)
    return upper
