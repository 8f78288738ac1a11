"""Proved upper bounds on the worst mean loss: from Lipschitz constants, and by weak duality.

The dual needs a bound on each row's loss as a function of the distance moved: an *envelope*.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import ArrayLike

from skfairdro._data.containers import slices
from skfairdro._utils.types import Array, Floats, Indices, Mask
from skfairdro.wdro._ball import Ball, allocate
from skfairdro.wdro._closed_forms import per_row_bracket, relabelling_bound, squared_bound
from skfairdro.wdro._worst_case.sample import Sample, margins_at

# Distances, in radii, at which the dual reads each row's largest loss.
_GRID = np.concatenate(
    [np.arange(0, 0.3, 0.01), np.geomspace(0.3, 30, 232)[:-1], np.geomspace(30, 1e4, 60)]
)
_CAP_RATIO, _RUNG_RATIO, _MOST_RUNGS = 1.25, 1.07, 200
_PILOT_ROWS, _BOUNDED_PILOT_ROWS = 4096, 2048
_PRICE_FACTORS = np.array([0.8, 0.95, 1, 1.05, 1.25])
_N_ROUNDS, _N_QUICK_ROUNDS = 20, 5
_FAR = 3000
_CACHED_CELLS = 2**16  # arrays of this size stay in the processor's cache
_MOST_RELABELLED_CLASSES = 12
_NEGLIGIBLE = 0.1  # of the mean gain: a row whose bound can fall by no more is left as it is

Options = Callable[[Ball, float | None], tuple[Floats, Floats]]
"""Some rows' envelopes in steps, each valued at its far end and priced at its near end.

They may be tightened where that matters at a given price, or else at these rows' own.
"""


def upper_losses(sample: Sample, balls: Sequence[Ball], thorough: bool) -> Floats:
    """An upper bound for each ball. The balls differ only in their positive radius, increasing."""
    if sample.reason is not None:
        return np.full(len(balls), np.inf)
    bounds, order = np.array([lipschitz_bound(sample, ball) for ball in balls]), balls[0].order
    few_labels = not sample.loss.regression and sample.view.n_outputs <= _MOST_RELABELLED_CLASSES
    bounded = sample.view.bounded and (few_labels or not balls[0].labels_move)
    if order == math.inf:
        return np.minimum(bounds, [pointwise_bound(sample, ball, bounded) for ball in balls])
    if bounded:
        options = partial(_Ladders, sample, balls[0], _rungs(sample, balls))
        return np.minimum(bounds, dual_bounds(sample, balls, options, _BOUNDED_PILOT_ROWS))
    # At order 1 the dual's price is at least the constant; for a regression loss it reproduces
    # the same bound unless local bounds help.
    if order == 1 or np.isinf(bounds).all() or (sample.loss.regression and not thorough):
        return bounds
    grid, radii = _GRID if thorough else np.append(_GRID[:-1:8], _GRID[-1]), _cap_radii(balls)

    def sloped(rows: Indices) -> Options:
        envelope = _Envelope.build(sample, rows, balls[-1], radii)
        return lambda ball, _: envelope.options(ball, grid)

    least = [_least_price(sample, ball) for ball in balls]
    return np.minimum(bounds, dual_bounds(sample, balls, sloped, _PILOT_ROWS, least))


@np.errstate(over="ignore")
def dual_bounds(
    sample: Sample,
    balls: Sequence[Ball],
    options_of: Callable[[Indices], Options],
    n_pilot: int,
    least_prices: ArrayLike = 0.0,
) -> Floats:
    """The dual bound for each ball of a finite order.

    Every price gives a valid bound. So the price is chosen on a pilot of the rows, and then a few
    prices near it are evaluated on all of them, a chunk at a time.
    """
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(sample.weight))
    least, chosen = np.broadcast_to(least_prices, len(balls)), dict[int, float]()
    prices, totals = np.zeros((2, len(balls), len(_PRICE_FACTORS)))
    for rows in np.array_split(shuffled, math.ceil(len(shuffled) / n_pilot)):
        options, weight = options_of(rows), sample.weight[rows]
        for index, ball in enumerate(balls):
            values, costs = options(ball, chosen.get(index))
            if index not in chosen:
                chosen[index] = allocate(values, costs, weight / weight.sum()).price
                prices[index] = np.maximum(chosen[index] * _PRICE_FACTORS, least[index])
            charges = np.outer(prices[index], costs)
            for part in slices(len(rows), _CACHED_CELLS // charges.size + 1):
                totals[index] += weight[part] @ (values[part, None] - charges).max(axis=2)
    return np.nan_to_num((prices + totals).min(axis=1), nan=np.inf, posinf=np.inf)


def pointwise_bound(sample: Sample, ball: Ball, bounded: bool) -> float:
    """The bound at order infinity, where each row does its own worst within the radius."""

    def within(rows: Indices, radius: float, relabelled: bool) -> Floats:
        if bounded:
            return _losses_within(sample, rows, np.full(len(rows), radius), relabelled)
        if relabelled:
            return _relabelled_losses(sample, rows, np.array([radius]))[:, 0]
        return _Envelope.build(sample, rows, ball, radii := np.array([radius])).losses(radii)[:, 0]

    total = 0.0
    for rows in (sample.everyone[part] for part in sample.chunks(len(sample))):
        losses = within(rows, ball.radius, False)
        if _relabels(sample, ball) and ball.label_cost <= ball.radius:
            losses = np.maximum(losses, within(rows, ball.radius - ball.label_cost, True))
        total += float(sample.weight[rows] @ losses)
    return total


def _slopes(sample: Sample, rows: Indices, ball: Ball) -> Floats:
    """How fast each margin can rise with distance, under the row's own label."""
    slopes = sample.slopes(rows, sample.y[rows])
    return np.maximum(slopes, 1 / ball.label_cost) if sample.loss.regression else slopes


def _relabels(sample: Sample, ball: Ball) -> bool:
    return ball.labels_move and not sample.loss.regression


def _sloped_losses(sample: Sample, rows: Indices, y: Array, rises: Floats) -> Floats:
    """The loss of some rows under the labels ``y``, once the score has gained ``rises``."""
    scores = sample.loss.score(torch.from_numpy(margins_at(sample.logits[rows], y[rows])))
    return sample.loss.outer(scores[:, None] + torch.from_numpy(rises)).numpy()


def _relabelled_losses(sample: Sample, rows: Indices, distances: Floats) -> Floats:
    """A bound on the loss under any other label, at each of ``distances``."""
    return _sloped_losses(sample, rows, sample.worst_labels, sample.label_slopes.max() * distances)


def lipschitz_bound(sample: Sample, ball: Ball) -> float:
    """The bound from global constants, valid at every order."""
    if _relabels(sample, ball):
        if np.isinf(sample.label_slopes).any():
            return math.inf
        gains = sample.loss_at(sample.logits, sample.worst_labels) - sample.losses
        slope = sample.label_slopes.max()
        return sample.empirical + relabelling_bound(gains, sample.weight, slope, ball)
    slopes = _slopes(sample, sample.everyone, ball).max(axis=1)
    if np.isinf(slopes).any():
        return math.inf
    if sample.loss.squared:
        return squared_bound(sample.empirical, slopes[sample.weight > 0].max(), ball)
    return per_row_bracket(sample.losses, slopes, ball.radius, sample_weight=sample.weight)[1]


@dataclass(frozen=True)
class _Envelope:
    """Bounds on the margins within some radii, and their Lipschitz constants in between."""

    sample: Sample
    rows: Indices
    slopes: Floats  # (rows, margins)
    radii: Floats  # increasing from zero
    caps: Floats  # (rows, radii, margins): the most that a margin reaches within a radius

    @classmethod
    def build(cls, sample: Sample, rows: Indices, ball: Ball, radii: Floats) -> "_Envelope":
        y, slopes = sample.y[rows], _slopes(sample, rows, ball)
        target_moves = sample.loss.regression and ball.labels_move
        local = sample.local and not sample.linear and not target_moves
        radii = np.append(0.0, radii if local else [])
        caps = [margins_at(sample.logits[rows], y)]
        active = np.arange(len(rows))
        for previous, radius in pairwise(radii):
            if previous > ball.radius and len(active):
                near = radii[: len(caps)]
                so_far = cls(sample, rows, slopes, near, np.stack(caps, axis=1))
                active = active[so_far._tempted_further(ball)[active]]
            reach = sample.reach(rows[active], y[active], np.full(len(active), radius))
            caps.append(caps[-1] + slopes * (radius - previous))
            caps[-1][active] = np.minimum(caps[-1][active], reach)
        return cls(sample, rows, slopes, radii, np.stack(caps, axis=1))

    def _tempted_further(self, ball: Ball) -> Mask:
        """Which rows would pay to go past the last radius. Only they need a cap out there."""
        distances = np.append(self.radii, self.radii[-1] * np.geomspace(1.1, 100, 12))
        values, costs, n_near = self.losses(distances), ball.cost(distances), len(self.radii)
        weight = self.sample.weight[self.rows]
        price = allocate(values[:, :n_near], costs[:n_near], weight / weight.sum()).price
        return (values - price * costs).argmax(axis=1) >= n_near

    def losses(self, distances: Floats) -> Floats:
        """The bound under each row's own label, at each of ``distances``."""
        below = np.searchsorted(self.radii, distances, side="right") - 1
        inside = np.flatnonzero(below < len(self.radii) - 1)
        beyond = (distances - self.radii[below])[:, None]
        losses = np.empty((len(self.rows), len(distances)))
        for part in slices(
            len(self.rows), _CACHED_CELLS // (self.slopes.shape[1] * len(beyond)) + 1
        ):
            caps = self.caps[part]
            margins = caps[:, below] + np.where(beyond > 0, self.slopes[part, None], 0) * beyond
            margins[:, inside] = np.minimum(margins[:, inside], caps[:, below[inside] + 1])
            losses[part] = self.sample.loss_of(margins)
        return losses

    def options(self, ball: Ball, grid: Floats) -> tuple[Floats, Floats]:
        steps = ball.radius * grid
        values, costs = self.losses(steps[1:]), ball.cost(steps[:-1])
        if _relabels(self.sample, ball):
            values = np.hstack([values, _relabelled_losses(self.sample, self.rows, steps[1:])])
            costs = np.append(costs, ball.cost(steps[:-1] + ball.label_cost))
        return values, costs


def _cap_radii(balls: Sequence[Ball]) -> Floats:
    first, last = np.log([balls[0].radius / 2, 40 * balls[-1].radius]) / math.log(_CAP_RATIO)
    return _CAP_RATIO ** np.arange(math.floor(first), last, max(1, math.ceil((last - first) / 64)))


def _least_price(sample: Sample, ball: Ball) -> float:
    """A price at which no row gains by going past the end of the grid."""
    slope, far = sample.label_slopes.max(), ball.radius * _GRID[-1]
    if sample.loss.regression:
        slope = max(slope, 1 / ball.label_cost)
    if sample.loss.squared:
        slope *= 2 * (math.sqrt(sample.losses.max()) + slope * far)
    return float(slope * far / (ball.order * ball.cost(far)))


def _losses_within(
    sample: Sample, rows: Indices, radii: Floats, relabelled: bool, quick: bool = False
) -> Floats:
    """A bound on each row's loss within its radius: under its own label, or under any other."""
    y, n_classes = sample.y[rows], sample.view.n_outputs
    labels = [(y + k) % n_classes for k in range(1, n_classes)] if relabelled else [y]
    margins = np.array([sample.reach(rows, each, radii, quick) for each in labels])
    return sample.loss_of(margins).max(axis=0)


class _Ladder:
    """For some rows and one kind of label, a bound on the loss within each of ``radii``.

    The first radius is zero and the last infinite. A bound also holds for the smaller radii, so
    one is proved only where the dual leans on it.
    """

    def __init__(self, sample: Sample, rows: Indices, radii: Floats, relabelled: bool) -> None:
        self.sample, self.rows, self.radii, self.relabelled = sample, rows, radii, relabelled
        self.losses = np.full((len(rows), len(radii)), np.inf)
        slopes = sample.slopes(rows, sample.y[rows]).max(axis=1, keepdims=True)
        y, slopes = (
            (sample.worst_labels, sample.label_slopes.max()) if relabelled else (sample.y, slopes)
        )
        rises = np.where(radii[:-1] > 0, slopes, 0) * radii[:-1]
        self.losses[:, :-1] = _sloped_losses(sample, rows, y, rises)
        self.proved = np.zeros(self.losses.shape, dtype=bool)
        self.proved[:, 0] = True
        # A far ceiling costs too much of the budget for its tightness to matter.
        enough = np.inf if radii[-2] > _FAR * radii[1] else -np.inf
        self._prove(np.arange(len(rows)), np.full(len(rows), len(radii) - 1), enough)

    def costs(self, ball: Ball) -> Floats:
        surcharge = ball.label_cost if self.relabelled else 0
        return ball.cost(np.append(0, self.radii[:-1]) + surcharge)

    def _prove(self, places: Indices, rungs: Indices, enough: Floats | float = -np.inf) -> None:
        """Bound some rows at a rung each: quickly, and tightly if that is above ``enough``."""
        sample, rows, radii = self.sample, self.rows[places], self.radii[rungs]
        found = _losses_within(sample, rows, radii, self.relabelled, quick=True)
        if sample.local and (loose := ~(found <= enough)).any():
            tight = _losses_within(sample, rows[loose], radii[loose], self.relabelled)
            found[loose] = np.fmin(found[loose], tight)
        within = np.arange(len(self.radii)) <= rungs[:, None]
        self.losses[places] = np.fmin(self.losses[places], np.where(within, found[:, None], np.inf))
        self.proved[places, rungs] = True

    def prove_near(self, radius: float) -> None:
        """Prove every row's bound at the first rung that holds ``radius``."""
        rung = self.radii.searchsorted(radius)
        places = np.flatnonzero(~self.proved[:, rung])
        self._prove(places, np.full(len(places), rung))

    def refine(self, places: Indices, rungs: Indices, settled: Floats, charges: Floats) -> None:
        """Prove a bound half way from each of some unproved rungs to the next proved one.

        A row passes over a rung whose loss, less that rung's charge, is under ``settled``.
        """
        above = self.proved[places] & (np.arange(len(self.radii)) > rungs[:, None])
        middle = (rungs + above.argmax(axis=1)) // 2
        self._prove(places, middle, settled + charges[(rungs + middle) // 2])


class _Ladders:
    """The ``Options`` of a model whose outputs are bounded.

    It may be far steeper in places than over any distance that matters, so the dual reads bounds
    on balls of every size in place of a Lipschitz constant.
    """

    def __init__(self, sample: Sample, ball: Ball, radii: Floats, rows: Indices) -> None:
        kinds = [False, True] if ball.labels_move else [False]
        self.ladders = [_Ladder(sample, rows, radii, kind) for kind in kinds]
        self.weight = sample.weight[rows] / sample.weight[rows].sum()
        self.n_rounds = _N_ROUNDS if sample.local else _N_QUICK_ROUNDS

    def __call__(self, ball: Ball, price: float | None) -> tuple[Floats, Floats]:
        ladders, weight = self.ladders, self.weight
        costs = np.hstack([ladder.costs(ball) for ladder in ladders])
        for ladder in ladders:
            ladder.prove_near(ball.radius)
        for _ in range(self.n_rounds):
            values = np.hstack([ladder.losses for ladder in ladders])
            proved = np.where(np.hstack([one.proved for one in ladders]), values, -np.inf)
            current = allocate(proved, costs, weight).price if price is None else price
            net, settled = values - current * costs, (proved - current * costs).max(axis=1)
            gain = current + weight @ (settled - values[:, 0])
            places = np.flatnonzero(net.max(axis=1) - settled > _NEGLIGIBLE * gain)
            if not len(places):
                break
            kinds, rungs = np.divmod(net[places].argmax(axis=1), len(ladders[0].radii))
            for kind in np.unique(kinds):
                ladder, some = ladders[kind], places[kinds == kind]
                ladder.refine(
                    some, rungs[kinds == kind], settled[some], current * ladder.costs(ball)
                )
        return np.hstack([ladder.losses for ladder in ladders]), costs


def _rungs(sample: Sample, balls: Sequence[Ball]) -> Floats:
    """The radii of the ladders, out to where most rows have reached all that they can."""
    some = np.random.default_rng(0).permutation(np.flatnonzero(sample.weight))[:_BOUNDED_PILOT_ROWS]
    nearest, span = balls[0].radius / 30, float(np.median(sample.view.spans(some)))
    farthest = min(max(span, 2 * nearest), 1e7 * balls[-1].radius)
    n_rungs = min(math.ceil(math.log(farthest / nearest, _RUNG_RATIO)) + 1, _MOST_RUNGS)
    return np.concatenate([[0], np.geomspace(nearest, farthest, n_rungs), [np.inf]])
