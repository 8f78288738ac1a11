"""Proved upper bounds on the worst mean loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro.wdro._allocation import allocate
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._closed_forms import per_row_bracket, relabelling_bound, squared_bound
from skfairdro.wdro._losses import worst_labels
from skfairdro.wdro._worst_case.loss_bounded import bounded_losses, has_ceiling
from skfairdro.wdro._worst_case.sample import Sample, margins_at

# Distances, in radii, at which the dual reads each row's largest loss.
_GRID = np.concatenate(
    [np.arange(0, 0.3, 0.01), np.geomspace(0.3, 30, 232)[:-1], np.geomspace(30, 1e4, 60)]
)
_CAP_RATIO = 1.25
_PILOT_ROWS = 4096
_PRICE_FACTORS = np.array([0.8, 0.95, 1, 1.05, 1.25])


def upper_losses(sample: Sample, balls: Sequence[Ball], thorough: bool) -> Floats:
    """An upper bound for each ball. The balls differ only in their positive radius, increasing."""
    if sample.view.reason is not None:
        return np.full(len(balls), np.inf)
    bounds = np.array([lipschitz_bound(sample, ball) for ball in balls])
    order = balls[0].order
    if has_ceiling(sample, balls[0]):
        return np.minimum(bounds, bounded_losses(sample, balls))
    if order == math.inf:
        return np.minimum(bounds, [pointwise_bound(sample, ball) for ball in balls])
    # At order 1 the dual's price is at least the constant; for a regression loss it reproduces
    # the same bound unless local bounds help.
    if order == 1 or np.isinf(bounds).all() or (sample.loss.regression and not thorough):
        return bounds
    grid = _GRID if thorough else np.append(_GRID[:-1:8], _GRID[-1])
    return np.minimum(bounds, dual_bounds(sample, balls, grid))


def _slopes(sample: Sample, rows: Indices, ball: Ball) -> Floats:
    """How fast each margin can rise with distance, under the row's own label."""
    slopes = sample.slopes(rows, sample.y[rows])
    return np.maximum(slopes, 1 / ball.label_cost) if sample.loss.regression else slopes


def _relabels(sample: Sample, ball: Ball) -> bool:
    return ball.labels_move and not sample.loss.regression


def _relabelled_margins(sample: Sample, rows: Indices) -> Floats:
    logits = sample.logits[rows]
    worst = worst_labels(torch.from_numpy(logits), torch.from_numpy(sample.y[rows]))
    return margins_at(logits, worst.numpy())


def _loss(sample: Sample, margins: Floats) -> Floats:
    return sample.loss.of(torch.from_numpy(margins)).numpy()


def lipschitz_bound(sample: Sample, ball: Ball) -> float:
    """The bound from global constants, valid at every order."""
    if _relabels(sample, ball):
        if np.isinf(sample.label_slopes).any():
            return math.inf
        gains = _loss(sample, _relabelled_margins(sample, sample.everyone)) - sample.losses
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
    """For some rows, a bound on the loss as a function of the distance moved."""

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
        for part in self.sample.chunks(len(self.rows), len(distances) + 1):
            caps = self.caps[part]
            margins = caps[:, below] + np.where(beyond > 0, self.slopes[part, None], 0) * beyond
            margins[:, inside] = np.minimum(margins[:, inside], caps[:, below[inside] + 1])
            losses[part] = _loss(self.sample, margins)
        return losses

    def relabelled_losses(self, distances: Floats) -> Floats:
        """The bound under any other label."""
        loss = self.sample.loss
        score = loss.score(torch.from_numpy(_relabelled_margins(self.sample, self.rows)))
        rise = torch.from_numpy(self.sample.label_slopes.max() * distances)
        return loss.outer(score[:, None] + rise).numpy()

    def options(self, ball: Ball, grid: Floats) -> tuple[Floats, Floats]:
        """Each step of the grid as an option, valued at its far end and priced at its near end."""
        steps = ball.radius * grid
        values, costs = self.losses(steps[1:]), ball.cost(steps[:-1])
        if _relabels(self.sample, ball):
            values = np.hstack([values, self.relabelled_losses(steps[1:])])
            costs = np.append(costs, ball.cost(steps[:-1] + ball.label_cost))
        return values, costs


def pointwise_bound(sample: Sample, ball: Ball) -> float:
    """The bound at order infinity, where each row does its own worst within the radius."""
    radius, total = np.array([ball.radius]), 0.0
    for part in sample.chunks(len(sample)):
        envelope = _Envelope.build(sample, sample.everyone[part], ball, radius)
        losses = envelope.losses(radius)
        if _relabels(sample, ball) and ball.label_cost <= ball.radius:
            losses = np.maximum(losses, envelope.relabelled_losses(radius - ball.label_cost))
        total += float(sample.weight[part] @ losses[:, 0])
    return total


def _least_price(sample: Sample, ball: Ball) -> float:
    """A price at which no row gains by going past the end of the grid."""
    slope, far = sample.label_slopes.max(), ball.radius * _GRID[-1]
    if sample.loss.regression:
        slope = max(slope, 1 / ball.label_cost)
    if sample.loss.squared:
        slope *= 2 * (math.sqrt(sample.losses.max()) + slope * far)
    return float(slope * far / (ball.order * ball.cost(far)))


@np.errstate(over="ignore")
def dual_bounds(sample: Sample, balls: Sequence[Ball], grid: Floats) -> Floats:
    """The dual bound at a finite order above one.

    Every price gives a valid bound. So the price is chosen on a pilot of the rows, and then a few
    prices near it are evaluated on all of them, a chunk at a time.
    """
    radii = [ball.radius for ball in balls]
    powers = np.log([min(radii) / 2, 40 * max(radii)]) / math.log(_CAP_RATIO)
    stride = max(1, math.ceil((powers[1] - powers[0]) / 64))
    cap_radii = _CAP_RATIO ** np.arange(math.floor(powers[0]), powers[1], stride)
    weighted = np.flatnonzero(sample.weight)
    n_parts = math.ceil(len(weighted) / _PILOT_ROWS)
    prices, totals = np.zeros((2, len(balls), len(_PRICE_FACTORS)))
    shuffled = np.random.default_rng(0).permutation(weighted)
    for part, rows in enumerate(np.array_split(shuffled, n_parts)):
        envelope, weight = _Envelope.build(sample, rows, balls[-1], cap_radii), sample.weight[rows]
        for index, ball in enumerate(balls):
            values, costs = envelope.options(ball, grid)
            if part == 0:
                price = allocate(values, costs, weight / weight.sum()).price
                prices[index] = np.maximum(price * _PRICE_FACTORS, _least_price(sample, ball))
            totals[index] += [weight @ (values - p * costs).max(axis=1) for p in prices[index]]
    return (prices + totals).min(axis=1)
