"""The worst mean loss by splitting boxes.

At any price of the budget, each row's best loss less the price of its move gives an upper bound.
The moves found so far give a witness, and the next price to try.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from skfairdro._data.columns import number_block
from skfairdro._data.containers import as_table, densify
from skfairdro._utils.types import Floats, Indices
from skfairdro._verify.boxes.boxes import BoxBounds, Boxes, whole_domain
from skfairdro._verify.boxes.search import Allowance, Goal, search, strongest, trial_points
from skfairdro.wdro._allocation import allocate
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._certificate import Bracket, Witness
from skfairdro.wdro._worst_case.box_distances import first_of_each
from skfairdro.wdro._worst_case.box_sample import BoxSample
from skfairdro.wdro._worst_case.sample import BUDGET, Shift, join

_USUAL_SPLITS, _QUICK_SPLITS = 400_000, 20_000
_FIRST_SPLITS = 4  # for each row at the first price, which is only a guess
_BLIND_SPLITS = 32  # for each row, where they can only find moves
_N_PRICES, _N_HIGH_PRICES = 12, 4
_HOPELESS = 10  # times the attained rise, which the last splits at its price would not close
_N_TRIALS, _MOST_TRIED = 32, 60_000
_EXACT, _ROUGH = 1e-8, 0.01  # of the mean loss, and of its rise, that may stay open


def split_losses(
    sample: BoxSample, balls: Sequence[Ball], thorough: bool, free: Sequence[Bracket] | None
) -> Iterator[Bracket]:
    """The mean loss in each ball. ``free`` has the brackets for free numeric moves, if any."""
    moves, restricted = _Moves(sample), sample.points.domain.restricted
    for index, ball in enumerate(balls):
        known, upper = None if free is None else free[index], math.inf
        if known is not None:
            moves.adopt(known.witness)
            levels_stay = ball.order == math.inf and sample.cheapest_level.min() > ball.radius
            upper = known.upper if levels_stay or not len(sample.points.levels) else upper
        moves.try_simple_ones(ball)
        usual = (_USUAL_SPLITS if thorough else _QUICK_SPLITS) // math.isqrt(len(balls))
        with sample.splitting.allowance("loss", usual) as allowance:
            upper = min(upper, _upper_bound(moves, ball, allowance))
        lower, _, witness = moves.spend(ball, with_witness=True)
        if known is not None and not restricted and known.lower > lower:
            lower, witness = known.lower, known.witness
        reason = _why_infinite(sample, ball, known) if upper == math.inf else None
        yield Bracket(sample.loss.name, sample.empirical, lower, upper, witness, upper, reason)


def _why_infinite(sample: BoxSample, ball: Ball, free: Bracket | None) -> str:
    if free is not None and free.reason:
        return free.reason
    if sample.loss.regression and ball.labels_move:
        return "With a finite label_cost, a regressor's bound covers only nets and numeric moves."
    if (reason := sample.splitting.prover.reason) is not None:
        listed = " Its moves are too many to try them all within max_splits."
        return reason + listed * sample.splitting.finite
    return (
        "No Lipschitz constant covers a change of level, and the numeric columns can go any "
        "distance. Give each of them both limits in feature_range, or set order=inf."
    )


class _Moves:
    """The moves that have been tried and may be worth their distance, with the loss after each."""

    def __init__(self, sample: BoxSample) -> None:
        self.sample, self.points = sample, sample.points
        self.rows = np.flatnonzero(sample.weight > 0)
        self._shifts, self._losses = [sample.stay(self.rows[:0])], [np.zeros(0)]

    def labels(self, ball: Ball) -> Iterator[tuple[NDArray[Any], float]]:
        """The labels that the rows may have, with what each kind adds to a distance."""
        sample, n_classes = self.sample, self.sample.view.n_outputs
        yield sample.y, 0.0
        if not sample.loss.regression and np.isfinite(ball.cost(ball.label_cost)):
            yield from (((sample.y + k) % n_classes, ball.label_cost) for k in range(1, n_classes))

    def measure(self, shift: Shift) -> Floats:
        """The loss after each move; NaN where the model gives none."""
        sample, losses = self.sample, np.full(len(shift.rows), np.nan)
        refusals = [ValueError] * bool(sample.splitting.prover.reason and sample.view.reason)
        if len(losses):
            with suppress(*refusals), np.errstate(all="ignore"):
                outputs = sample.view.outputs(self.points.write(shift.rows, shift.moves))
                losses = sample.loss_at(outputs, shift.y)
        return np.where(np.isfinite(losses), losses, np.nan)

    def add(self, shift: Shift, losses: Floats) -> None:
        rises = losses > self.sample.losses[shift.rows]
        self._shifts.append(shift[rises])
        self._losses.append(losses[rises])

    def _try(self, rows: Indices, points: Floats, y: NDArray[Any], surcharge: Any = 0.0) -> None:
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
        for tried in (before, sample.beyond(rows, values)):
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
        lengths = ball.radius * (
            4.0 ** np.arange(5) if ball.order < math.inf else np.array([0.999])
        )
        count = min(_N_TRIALS, _MOST_TRIED // len(rows))
        for repeated, tried in trial_points(self.points, rows, lengths, count):
            self._try(repeated, tried, sample.y[repeated])

    def _front(self) -> tuple[Shift, Floats]:
        """Keep only the moves that beat every shorter one of their row, in order."""
        shift, losses = join(self._shifts), np.concatenate(self._losses)
        order = np.lexsort((-losses, shift.distance, shift.rows))
        rank = np.unique(losses, return_inverse=True)[1]
        keys = (shift.rows * (len(losses) + 1) + rank)[order]
        kept = order[np.diff(np.maximum.accumulate(keys), prepend=-1) > 0]
        self._shifts, self._losses = [shift[kept]], [losses[kept]]
        return self._shifts[0], self._losses[0]

    def best(self, ball: Ball, price: float) -> Floats:
        """Each row's highest loss less ``price`` times the cost of its move."""
        (shift, losses), best = self._front(), self.sample.losses.copy()
        np.maximum.at(best, shift.rows, _net_values(losses, shift.distance, ball, price))
        return best

    def spend(self, ball: Ball, with_witness: bool = False) -> tuple[float, float, Any]:
        """The highest mean loss that these moves attain, the price there, and its witness."""
        sample, (shift, losses) = self.sample, self._front()
        usable = np.isfinite(costs := ball.cost(shift.distance))
        shift, losses, costs = shift[usable], losses[usable], costs[usable]
        if not len(losses):
            return sample.empirical, 0.0, sample.unmoved if with_witness else None
        rows, starts, place = np.unique(shift.rows, return_index=True, return_inverse=True)
        option = np.arange(len(place)) - starts[place] + 1
        values, table = (
            np.full((len(rows), option.max() + 1), -np.inf),
            np.zeros((len(rows), option.max() + 1)),
        )
        values[:, 0], values[place, option], table[place, option] = (
            sample.losses[rows],
            losses,
            costs,
        )
        plan = allocate(values, table, sample.weight[rows], BUDGET)
        share = plan.share[place]
        shares = share * (plan.dear[place] == option) + (1 - share) * (plan.cheap[place] == option)
        gain = (shares * sample.weight[shift.rows]) @ (losses - sample.losses[shift.rows])
        placed = sample.place(shift[shares > 0], shares[shares > 0]) if with_witness else None
        return sample.empirical + float(gain), plan.price, placed and sample.witness(*placed)


@np.errstate(over="ignore", invalid="ignore")
def _net_values(losses: Floats, distances: Floats, ball: Ball, price: float) -> Floats:
    costs = ball.cost(distances)
    return np.where(
        np.isfinite(costs), np.where(losses == np.inf, np.inf, losses - price * costs), -np.inf
    )


class _LossGoal(Goal):
    """The loss under the labels ``y``, less ``price`` times the cost of the move."""

    def __init__(
        self,
        moves: _Moves,
        ball: Ball,
        price: float,
        y: NDArray[Any],
        surcharge: float,
        slack: float,
    ) -> None:
        self.moves, self.sample, self.ball, self.price = moves, moves.sample, ball, price
        self.y, self.surcharge, self._slack = y, surcharge, slack
        self.best = moves.best(ball, price)

    def bound(self, boxes: Boxes) -> BoxBounds:
        sample, y = self.sample, self.y[boxes.rows]
        prover, identity = sample.splitting.prover, np.eye(sample.view.n_outputs)
        if sample.loss.regression:
            found = [prover.bound(boxes, np.full((len(y), 1), sign)) for sign in (1.0, -1.0)]
            found = [
                f._replace(upper=f.upper - sign * y) for f, sign in zip(found, (1, -1), strict=True)
            ]
        else:
            rivals = ((y + offset) % len(identity) for offset in range(1, len(identity)))
            found = [prover.bound(boxes, identity[rival] - identity[y]) for rival in rivals]
        margins = torch.from_numpy(np.column_stack([each.upper for each in found]))
        return strongest(found)._replace(upper=sample.loss.of(margins).numpy())

    def visit(self, rows: Indices, points: Floats, distances: Floats) -> Floats:
        shift = Shift(rows, points, self.y[rows], distances + self.surcharge)
        losses = self.moves.measure(shift)
        values = self.value(losses, distances)
        better = first_of_each(rows, -values, values > self.best[rows])
        self.best[rows[better]] = values[better]
        kept = better if self.sample.splitting.prover.reason is None else slice(None)
        self.moves.add(shift[kept], losses[kept])
        return losses

    def value(self, scores: Floats, distances: Floats) -> Floats:
        return _net_values(scores, distances + self.surcharge, self.ball, self.price)

    @np.errstate(over="ignore")
    def reach(self, rows: Indices, scores: Floats) -> Floats:
        ball = self.ball
        if ball.order == math.inf or not self.price:
            return (
                np.full(len(rows), ball.radius if ball.order == math.inf else np.inf)
                - self.surcharge
            )
        share = np.maximum(scores - self.best[rows], 0) / self.price
        return np.maximum(ball.radius * share ** (1 / ball.order) * (1 + 1e-9) - self.surcharge, 0)

    def slack(self, rows: Indices) -> float:
        return self._slack


def _ceilings(
    moves: _Moves,
    rows: Indices,
    ball: Ball,
    price: float,
    allowance: Allowance,
    most: float,
    slack: float,
) -> tuple[Floats, bool]:
    """A bound on the best net value of each of ``rows``, and whether its search ended."""
    kinds, found = list(moves.labels(ball)), []
    for y, surcharge in kinds:
        goal = _LossGoal(moves, ball, price, y, surcharge, slack)
        found.append(search(moves.points, goal, rows, ball.norm, allowance, most / len(kinds)))
    return np.max([ceiling for ceiling, _ in found], axis=0), all(ended for _, ended in found)


def _can_be_proved(moves: _Moves, ball: Ball, allowance: Allowance) -> bool:
    sample, splitting = moves.sample, moves.sample.splitting
    if sample.loss.regression and ball.labels_move:
        return False
    if ball.order == math.inf:
        return splitting.prover.reason is None or splitting.finite
    boxes = whole_domain(moves.points, moves.rows)
    if splitting.prover.reason is None:
        return bool(
            np.isfinite(
                _LossGoal(moves, ball, 0, sample.y, 0, 0).bound(boxes.take(slice(64))).upper
            ).all()
        )
    widths = (moves.points.high - moves.points.low).clip(0) + 1
    sizes = np.where(np.isnan(boxes.low), 1, widths).prod(axis=1)
    return splitting.finite and (sizes - 1).sum() * len(list(moves.labels(ball))) <= allowance.left


def _upper_bound(moves: _Moves, ball: Ball, allowance: Allowance) -> float:
    """The least dual bound at a few prices, each with more splits than the last."""
    sample, rows, splitting = moves.sample, moves.rows, moves.sample.splitting
    provable, weight = _can_be_proved(moves, ball, allowance), sample.weight[rows]
    once = ball.order == math.inf or splitting.prover.reason is not None
    upper, most = math.inf, math.inf if once else _FIRST_SPLITS * len(rows)
    most = most if provable else min(_BLIND_SPLITS * len(rows), _MOST_TRIED)
    earlier: list[tuple[float, Floats]] = []
    lower, price, _ = moves.spend(ball)
    for _ in range(_N_PRICES):
        slack = _EXACT * lower + _ROUGH * (lower - sample.empirical) * (not splitting.ends)
        # A row's net value can only fall as the price rises.
        known = [np.full(len(rows), np.inf), *(found for low, found in earlier if low <= price)]
        ceiling = np.min(known, axis=0)
        open_ = ceiling > moves.best(ball, price)[rows] + slack
        found, ended = _ceilings(moves, rows[open_], ball, price, allowance, most, slack)
        if not provable:
            return math.inf
        ceiling[open_] = np.minimum(ceiling[open_], found)
        earlier.append((price, ceiling))
        upper = min(upper, price + float(weight @ ceiling))
        lower, price, _ = moves.spend(ball)
        if ended and splitting.prover.reason is not None and upper < math.inf:  # all were tried
            upper = min(upper, price + float(weight @ moves.best(ball, price)[rows]))
        allowance.ran_out = not ended
        if once or upper - lower <= 2 * slack or allowance.left < len(rows):
            break
        most = most if ended else 4 * most
        most = allowance.left if 2 * most > allowance.left else most
        rise = lower - sample.empirical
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
        found = _ceilings(moves, rows, ball, price, allowance, most, _ROUGH * price)[0]
        upper = min(upper, bound := price + float(sample.weight[rows] @ found))
        cheap, dear = (cheap, price) if bound - sample.empirical < 2 * price else (price, dear)
    return upper
