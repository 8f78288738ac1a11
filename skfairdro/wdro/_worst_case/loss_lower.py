"""Lower bounds on the worst mean loss: a search for moves, and the witness that they give."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from skfairdro._utils.norms import dual_norm, length, steepest, unit
from skfairdro._utils.types import Array, Floats, Indices
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._certificate import Witness
from skfairdro.wdro._losses import margins
from skfairdro.wdro._worst_case.ascent import (
    best_within,
    climb,
    evaluate,
    gradient,
    random_directions,
)
from skfairdro.wdro._worst_case.sample import BUDGET, Offer, Purchase, Sample, Shift, margins_at

_LADDER_CELLS = 2**25
_RAY_STARTS = 6
_MOST_RAY_CLASSES = 12
# Up to these cross-entropies, float64 and float32 probabilities still give the loss.
_UNSATURATED, _UNSATURATED_SINGLE = 20.0, 12.0


class _LossAttack:
    """Moves that raise the loss under the labels ``y``, which cost ``surcharge`` to take on."""

    def __init__(self, sample: Sample, y: Array, surcharge: float) -> None:
        self.sample, self.y, self.surcharge = sample, y, surcharge
        self._targets = torch.tensor(y)
        still = np.broadcast_to(0.0, (len(sample), sample.n_movable))
        self.scores, gradients = gradient(sample, self.score, sample.everyone, still)
        self.steepness = dual_norm(gradients, sample.norm)
        self.directions = steepest(gradients, sample.norm)
        # A change of score that matters: one logit, or a typical residual.
        self.notable = (float(self.scores.mean()) or 1.0) if sample.loss.regression else 1.0
        rising = self.steepness[self.steepness > 0]
        self.unit = self.notable / float(np.median(rising)) if len(rising) else None

    def score(self, outputs: Tensor, rows: Indices) -> Tensor:
        return self.sample.loss.score(margins(outputs, self._targets[rows]))

    def rates(self, ahead: float = 0.0) -> Floats:
        return self.sample.loss.rate(torch.from_numpy(self.scores + ahead)).numpy()

    def option(self, rows: Indices, moves: Floats) -> Offer:
        """The option of ``moves``, as far as the floating-point values of X can hold them."""
        moves = self.sample.view.table.moves(rows, moves)
        scores = evaluate(self.sample, self.score, rows, moves)
        losses = self.sample.loss.outer(torch.from_numpy(scores)).numpy()
        distance = length(moves, self.sample.norm) + self.surcharge
        usable = np.isfinite(scores) & np.isfinite(losses)
        return Offer(Shift(rows, moves, self.y[rows], distance), np.where(usable, losses, -np.inf))

    def first_order(self, ball: Ball) -> Offer:
        """Every row along its gradient, as far as is best if the loss were linear."""
        distances = _spread(self.rates() * self.steepness, self.sample.weight, ball)
        distances = np.maximum(distances - self.surcharge, 0) * BUDGET
        return self.option(self.sample.everyone, self.directions * distances[:, None])

    def uses_rays(self, thorough: bool) -> bool:
        """A linear model's rays are known; a network's take a search for each pair of classes."""
        affordable = thorough and self.sample.view.n_outputs <= _MOST_RAY_CLASSES
        return self.sample.linear or (affordable and self.sample.view.differentiable)

    def ladder(self, balls: Sequence[Ball], thorough: bool) -> Iterator[Offer]:
        """The best move found at each of some distances, for the rows whose loss rises fastest."""
        sample, radii = self.sample, np.array([ball.radius for ball in balls])
        if balls[0].order == math.inf:
            reach = (radii - self.surcharge) * BUDGET
            rungs = np.unique(np.outer(reach[reach > 0], [0.25, 0.5, 1] if thorough else [1]))
        else:
            ends, ratio = self._span(radii, balls[0].order, thorough)
            count = math.ceil(math.log(max(ends) / min(ends), ratio)) + 1
            rungs = np.geomspace(min(ends), max(ends), min(count, 40))
        if not len(rungs):
            return
        size = max(2048, len(sample) // 20) if thorough else max(256, len(sample) // 100)
        size = min(size, max(_LADDER_CELLS // (len(rungs) * sample.n_movable), 16))
        if not sample.view.differentiable:
            size = 512 if thorough else 128
        rows = np.sort(np.argsort(-self._promise() * (sample.weight > 0), kind="stable")[:size])
        yield from (self.option(rows, moves) for moves in self._search(rows, rungs, thorough))

    def _span(self, radii: Floats, order: float, thorough: bool) -> tuple[list[float], float]:
        """Distances that the ladder must reach, and the ratio of each rung to the one before."""
        natural = self.unit or 20 * radii.max()
        ends = [] if order == 1 else [0.3 * radii.min(), 30 * radii.max()]
        if order < 1.5:
            ends += [0.05 * natural, max(50 * natural, 4 * radii.max())]
        return ends, 1.5 if thorough and self.sample.view.differentiable else 3

    def _promise(self) -> Floats:
        return self.rates(self.notable) * np.maximum(self.steepness, 1e-300)

    def _search(self, rows: Indices, rungs: Floats, thorough: bool) -> Iterator[Floats]:
        sample, rng = self.sample, np.random.default_rng(0)
        n_steps = 0 if sample.linear else 8 if thorough else 2
        rays = self._ray_starts(rows) if self.uses_rays(thorough) else []
        best = self.directions[rows]
        for distance in rungs:
            guesses = [] if sample.linear else [random_directions(sample, rows, rng)]
            best, _ = climb(
                sample, self.score, rows, distance, [best, *rays, *guesses], n_steps, rng
            )
            yield distance * best

    def _ray_starts(self, rows: Indices) -> list[Floats]:
        """For each row, the directions in which its largest margins rise fastest far away."""
        y = self.y[rows]
        largest = np.argsort(-margins_at(self.sample.logits[rows], y), axis=1)[:, :_RAY_STARTS]
        return [_ray_directions(self.sample, rows, y, which) for which in largest.T]


class _BoundedAttack(_LossAttack):
    """For a bounded model, whose gradient says little of what lies a short way off."""

    def uses_rays(self, thorough: bool) -> bool:
        return False

    def _span(self, radii: Floats, order: float, thorough: bool) -> tuple[list[float], float]:
        span = float(np.median(self.sample.view.spans(self.sample.everyone[:2048])))
        farthest = min(span, radii.max() * 1e4 ** (1 / order)) or 1
        return [min(radii.min(), farthest) / 2, farthest], 2.5 if thorough else 4

    def _promise(self) -> Floats:
        return self.rates(self.notable)

    def _search(self, rows: Indices, rungs: Floats, thorough: bool) -> Iterator[Floats]:
        best, n_steps = np.zeros((len(rows), self.sample.n_movable)), 2 if thorough else 1
        for distance in rungs:
            radii = np.full(len(rows), distance)
            best, _ = best_within(self.sample, self.score, rows, radii, best, n_steps)
            yield best


def _spread(rates: Floats, weight: Floats, ball: Ball) -> Floats:
    """The distances that gain most within the budget, if row i gains ``rates[i]`` per unit."""
    rates = np.where(weight > 0, rates, 0)
    if ball.order in (1, math.inf) or not rates.any():
        return np.full(len(rates), ball.radius)
    shape = (rates / rates.max()) ** (1 / (ball.order - 1))
    return ball.radius * shape / (weight @ shape**ball.order) ** (1 / ball.order)


def _ray_directions(sample: Sample, rows: Indices, y: Array, which: Indices) -> Floats:
    """For each row, the direction in which its margin number ``which`` rises fastest far away."""
    moves, movable = np.zeros((len(rows), sample.n_movable)), sample.view.movable[rows]
    for label, found in sample.by_label(y):
        if sample.view.weights is not None:
            weights = (sample.directions(label) @ sample.view.weights)[which[found]]
            moves[found] = steepest(sample.one_way(weights) * movable[found], sample.norm)
        else:
            moves[found] = sample.label_rays[label, which[found]]
    return unit(sample.one_way(moves) * movable, sample.norm)


def _rays(attack: _LossAttack, radius: float) -> Offer:
    """For each label, its steepest row sent so far that the loss rises at its limiting slope."""
    sample = attack.sample
    weighted = np.flatnonzero(sample.weight)
    y = attack.y[weighted]
    slopes, rivals = sample.slopes(weighted, y), margins_at(sample.logits[weighted], y)
    picks = []
    for _, found in sample.by_label(y):
        steepest_ones = slopes[found] >= slopes[found].max() * (1 - 1e-9)
        row, margin = divmod(
            np.where(steepest_ones, rivals[found], -np.inf).argmax(), slopes.shape[1]
        )
        picks.append((weighted[found[row]], margin))
    rows, which = np.array(picks).T
    far = (1e8 if sample.linear else 1e5) * max(radius, attack.unit or radius)
    distances = np.maximum(far, 2 * radius / np.maximum(sample.weight[rows], 1e-15))
    directions = _ray_directions(sample, rows, attack.y[rows], which)
    return attack.option(rows, directions * distances[:, None])


def _retargeted(attack: _LossAttack, ball: Ball) -> Offer:
    """Every numeric target moved away from its prediction."""
    sample = attack.sample
    change = _spread(attack.rates(), sample.weight, ball) * (1 - 1e-9) / ball.label_cost
    y = sample.y + np.where(sample.y >= sample.logits[:, 0], change, -change)
    distance = np.abs(y - sample.y) * ball.label_cost
    shift = Shift(sample.everyone, sample.stay(sample.everyone).moves, y, distance)
    return Offer(shift, sample.loss_at(sample.logits, y))


def _attained(sample: Sample, bought: Purchase) -> tuple[float, float]:
    """The mean loss after a shift, and the largest loss of a moved row.

    A moved row counts with the lesser of its losses under the real model and in float64.
    """
    shift, shares = bought.shift, bought.shares
    losses = np.empty(len(shares))
    for part in sample.chunks(len(shares)):
        rows, moves, y = shift.rows[part], shift.moves[part], shift.y[part]
        exact = sample.loss_at(sample.view.logits(rows, moves).detach().numpy(), y)
        real = sample.loss_at(sample.view.outputs(sample.write(shift[part])), y)
        losses[part] = np.fmin(exact, real)
    gain = (shares * sample.weight[shift.rows]) @ (losses - sample.losses[shift.rows])
    return sample.empirical + float(gain), float(losses.max(initial=0))


def _best_witness(sample: Sample, options: list[Offer], ball: Ball) -> tuple[float, Witness]:
    """Spend the budget. Of two witnesses that are as good, prefer the one without far rows."""
    bought = sample.spend(options, ball)
    value, largest = _attained(sample, bought)
    ceiling = _UNSATURATED_SINGLE if sample.single else _UNSATURATED
    ceiling = 100 * sample.losses.max() if sample.loss.regression else ceiling
    if largest > ceiling:
        nearer = sample.spend(options, ball, ceiling)
        nearer_value, _ = _attained(sample, nearer)
        # A model that shows only probabilities hides the loss of far rows.
        hides = sample.loss.name == "log_loss" and not hasattr(
            sample.view.black_box.model, "decision_function"
        )
        tolerance = 1 if hides else 1e-9 if sample.linear else 0.01
        if value - nearer_value <= tolerance * (value - sample.empirical):
            bought, value = nearer, nearer_value
    if not value > sample.empirical:
        return sample.empirical, sample.unmoved
    return value, sample.witness(bought.shift, bought.shares)


def lower_losses(
    sample: Sample, balls: Sequence[Ball], thorough: bool
) -> Iterator[tuple[float, Witness]]:
    """A mean loss attained in each ball. The balls differ only in their positive radius."""
    kind = _BoundedAttack if sample.view.bounded else _LossAttack
    attacks, shared = [kind(sample, sample.y, 0.0)], []
    if balls[0].labels_move and not sample.loss.regression:
        attacks.append(kind(sample, sample.worst_labels, balls[0].label_cost))
    for attack in attacks:
        if attack.surcharge:
            shared.append(attack.option(sample.everyone, sample.stay(sample.everyone).moves))
        shared += attack.ladder(balls, thorough)
        if balls[0].order < 2 and attack.uses_rays(thorough):
            shared.append(_rays(attack, max(ball.radius for ball in balls)))
    for ball in balls:
        options = list(shared)
        if ball.order > 1 or sample.loss.regression:
            options += [attack.first_order(ball) for attack in attacks]
        if ball.labels_move and sample.loss.regression:
            options.append(_retargeted(attacks[0], ball))
        yield _best_witness(sample, options, ball)
