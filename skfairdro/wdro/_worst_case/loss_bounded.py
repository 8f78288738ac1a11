"""The upper bound on the worst mean loss of a model whose outputs are bounded.

Such a model may be far steeper in places than over any distance that matters, so the dual reads
bounds on balls around each row, of every size, in place of a Lipschitz constant.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from skfairdro._utils.types import Floats, Indices
from skfairdro.wdro._allocation import allocate
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._losses import worst_labels
from skfairdro.wdro._worst_case.sample import Sample, margins_at

_RATIO, _MOST_RUNGS = 1.07, 200
_N_ROUNDS, _N_QUICK_ROUNDS = 20, 5
_FAR = 3000
_PILOT_ROWS = 2048
_MOST_RELABELLED_CLASSES = 12
_PRICE_FACTORS = np.array([0.8, 0.95, 1, 1.05, 1.25])
_NEGLIGIBLE = 0.1  # of the mean gain: a row whose bound can fall by no more is left as it is


def has_ceiling(sample: Sample, ball: Ball) -> bool:
    """Whether each row's loss is bounded, at a cost that is worth paying."""
    few = not sample.loss.regression and sample.view.n_outputs <= _MOST_RELABELLED_CLASSES
    return sample.view.bounded and (few or not ball.labels_move)


def _losses_within(
    sample: Sample, rows: Indices, radii: Floats, relabelled: bool, quick: bool = False
) -> Floats:
    """A bound on each row's loss within its radius: under its own label, or under any other."""
    y, n_classes = sample.y[rows], sample.view.n_outputs
    labels = [(y + k) % n_classes for k in range(1, n_classes)] if relabelled else [y]
    margins = np.array([sample.reach(rows, each, radii, quick) for each in labels])
    return sample.loss.of(torch.from_numpy(margins)).amax(0).numpy()


class _Ladder:
    """For some rows and one kind of label, a bound on the loss within each of ``radii``.

    The first radius is zero and the last infinite. A bound also holds for the smaller radii, so
    one is proved only where the dual leans on it.
    """

    def __init__(self, sample: Sample, rows: Indices, radii: Floats, relabelled: bool) -> None:
        self.sample, self.rows, self.radii, self.relabelled = sample, rows, radii, relabelled
        logits, y = sample.logits[rows], sample.y[rows]
        slopes = sample.slopes(rows, y).max(axis=1, keepdims=True)
        if relabelled:
            y = worst_labels(torch.from_numpy(logits), torch.from_numpy(y)).numpy()
            slopes = sample.label_slopes.max()
        scores = sample.loss.score(torch.from_numpy(margins_at(logits, y)))[:, None]
        rises = torch.from_numpy(np.atleast_2d(slopes * radii[1:-1]))
        self.losses = np.full((len(rows), len(radii)), np.inf)
        self.losses[:, :1] = sample.loss.outer(scores)
        self.losses[:, 1:-1] = sample.loss.outer(scores + rises)
        self.proved = np.zeros(self.losses.shape, dtype=bool)
        self.proved[:, 0] = True
        # A far ceiling costs too much of the budget for its tightness to matter.
        enough = np.inf if radii[-2] > _FAR * radii[1] else -np.inf
        self._prove(np.arange(len(rows)), np.full(len(rows), len(radii) - 1), enough)

    def costs(self, ball: Ball) -> Floats:
        """Each step is valued at its far end, and priced at its near end."""
        return ball.cost(
            np.append(0, self.radii[:-1]) + (ball.label_cost if self.relabelled else 0)
        )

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


def _options(ladders: Sequence[_Ladder], ball: Ball) -> tuple[Floats, Floats]:
    return np.hstack([one.losses for one in ladders]), np.hstack([o.costs(ball) for o in ladders])


def _settle(ladders: Sequence[_Ladder], ball: Ball, weight: Floats, price: float | None) -> None:
    """Tighten the bounds that rows choose at ``price``; by default, that of the proved rungs."""
    for ladder in ladders:
        ladder.prove_near(ball.radius)
    for _ in range(_N_ROUNDS if ladders[0].sample.local else _N_QUICK_ROUNDS):
        values, costs = _options(ladders, ball)
        proved = np.where(np.hstack([one.proved for one in ladders]), values, -np.inf)
        current = allocate(proved, costs, weight).price if price is None else price
        net, settled = values - current * costs, (proved - current * costs).max(axis=1)
        gain = current + weight @ (settled - values[:, 0])
        places = np.flatnonzero(net.max(axis=1) - settled > _NEGLIGIBLE * gain)
        if not len(places):
            return
        kinds, rungs = np.divmod(net[places].argmax(axis=1), len(ladders[0].radii))
        for kind in np.unique(kinds):
            ladder, some = ladders[kind], places[kinds == kind]
            ladder.refine(some, rungs[kinds == kind], settled[some], current * ladder.costs(ball))


def _pointwise(sample: Sample, ball: Ball) -> float:
    """At order infinity each row does its own worst."""
    total = 0.0
    for part in sample.chunks(len(sample)):
        rows = sample.everyone[part]
        radii = np.full(len(rows), ball.radius)
        losses = _losses_within(sample, rows, radii, False)
        if ball.label_cost <= ball.radius:
            losses = np.maximum(losses, _losses_within(sample, rows, radii - ball.label_cost, True))
        total += float(sample.weight[rows] @ losses)
    return total


@np.errstate(over="ignore")
def bounded_losses(sample: Sample, balls: Sequence[Ball]) -> Floats:
    """An upper bound for each ball. Every price gives one, so a pilot of the rows chooses it."""
    if balls[0].order == math.inf:
        return np.array([_pointwise(sample, ball) for ball in balls])
    weighted = np.random.default_rng(0).permutation(np.flatnonzero(sample.weight))
    nearest = min(ball.radius for ball in balls) / 30
    span = float(np.median(sample.view.spans(weighted[:_PILOT_ROWS])))
    farthest = min(max(span, 2 * nearest), 1e7 * max(ball.radius for ball in balls))
    n_rungs = min(math.ceil(math.log(farthest / nearest, _RATIO)) + 1, _MOST_RUNGS)
    radii = np.concatenate([[0], np.geomspace(nearest, farthest, n_rungs), [np.inf]])
    kinds = [False, True] if balls[0].labels_move else [False]
    prices: dict[int, float] = {}
    totals = np.zeros((len(balls), len(_PRICE_FACTORS)))
    for rows in np.array_split(weighted, math.ceil(len(weighted) / _PILOT_ROWS)):
        ladders, weight = (
            [_Ladder(sample, rows, radii, kind) for kind in kinds],
            sample.weight[rows],
        )
        for index, ball in enumerate(balls):
            _settle(ladders, ball, weight / weight.sum(), prices.get(index))
            values, costs = _options(ladders, ball)
            if index not in prices:
                prices[index] = allocate(values, costs, weight / weight.sum()).price
            totals[index] += [
                weight @ (values - price * costs).max(axis=1)
                for price in prices[index] * _PRICE_FACTORS
            ]
    bounds = (np.outer([*prices.values()], _PRICE_FACTORS) + totals).min(axis=1)
    return np.where(np.isnan(bounds), np.inf, bounds)
