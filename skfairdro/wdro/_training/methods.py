"""What the ways to train against the worst case share; the gradient penalty; the adversary."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from skfairdro._data.encoder import Batch
from skfairdro._data.movement import Movement
from skfairdro._training.extras import evaluating
from skfairdro._training.state import TrainingMethod, TrainingState
from skfairdro._utils.norms import dual_norm, steepest, unit
from skfairdro._utils.types import Floats
from skfairdro.wdro._allocation import allocate
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._losses import MarginLoss, as_columns, margins, worst_labels


def relabelling_gains(
    loss: MarginLoss, logits: Tensor, y: Tensor, smoothing: float = 0.0
) -> Tensor:
    """What its worst other label adds to each row's loss."""
    outputs = as_columns(logits, regression=False)
    worst = margins(outputs, worst_labels(outputs, y))
    return loss.of(worst, smoothing) - loss.of(margins(outputs, y), smoothing)


@dataclass(eq=False)
class RobustMethod(TrainingMethod):
    """What the methods share: the ball, the columns that move and the loss."""

    ball: Ball
    movement: Movement
    loss: MarginLoss

    @property
    def relabels(self) -> bool:
        ball = self.ball
        affordable = ball.order < math.inf or ball.label_cost <= ball.radius
        return ball.labels_move and affordable and not self.loss.regression

    def rise(self, batch: Batch, logits: Tensor, slope: Tensor, training: TrainingState) -> Tensor:
        """What the worst case adds to the loss, if no margin rises faster than ``slope``."""
        assert batch.y is not None and batch.weight is not None
        radius, label_cost = self.ball.radius, self.ball.label_cost
        if self.loss.regression:
            reach = radius * slope.clamp(min=1 / label_cost)
            if not self.loss.squared:
                return reach
            return reach * (reach + 2 * (training.mean_loss(batch, logits) + 1e-12).sqrt())
        if not self.relabels:
            return radius * slope
        gains, weight = relabelling_gains(self.loss, logits, batch.y), batch.weight / len(batch)
        # The dual's best price: the slope, or the gain per cost of the last label that changes.
        ranked, order = gains.detach().sort(descending=True)
        unaffordable = ranked[weight[order].cumsum(0) * label_cost > radius]
        price = slope.clamp(min=float(unaffordable[0]) / label_cost if len(unaffordable) else 0)
        return radius * price + weight @ F.relu(gains - price * label_cost)

    def gradients(
        self, batch: Batch, moves: Tensor, training: TrainingState, keep: bool
    ) -> tuple[Tensor, Tensor]:
        """Each moved row's score, and its gradient in the move; differentiable with ``keep``."""
        assert batch.y is not None
        with torch.enable_grad():
            moves = moves.detach().requires_grad_()
            logits = training.logits(self.movement.apply(batch, moves))
            scores = self.loss.score(margins(as_columns(logits, self.loss.regression), batch.y))
            return scores, torch.autograd.grad(scores.sum(), moves, create_graph=keep)[0]

    def no_moves(self, batch: Batch) -> Tensor:
        return batch.numeric.new_zeros((len(batch), len(self.movement.columns)))


class GradientPenalty(RobustMethod):
    """Descend the first-order estimate of the worst case, from the gradients at the rows."""

    def penalty(self, batch: Batch, logits: Tensor, training: TrainingState) -> Tensor:
        assert batch.weight is not None
        scores, gradients = self.gradients(batch, self.no_moves(batch), training, keep=True)
        slopes = dual_norm(gradients, self.ball.norm)
        if self.loss.regression:
            slopes = slopes.clamp(min=1 / self.ball.label_cost)
        slopes = slopes * self.loss.rate(scores) * (batch.weight > 0)
        slope = _conjugate_mean(slopes, batch.weight / len(batch), self.ball.order)
        if self.loss.regression:
            return self.ball.radius * slope
        return self.rise(batch, logits, slope, training)


def _conjugate_mean(values: Tensor, weight: Tensor, order: float) -> Tensor:
    """The power mean of ``values`` whose exponent is conjugate to ``order``."""
    if order == 1:
        return values.max()
    power = 1 if order == math.inf else order / (order - 1)
    largest = values.max().detach() + 1e-30
    return largest * (weight @ (values / largest) ** power + 1e-30) ** (1 / power)


class Adversary(RobustMethod):
    """Train on moved rows: each takes the move with the largest loss less a price for its cost.

    The price, the multiplier of the Lagrangian, is solved in each batch to spend the budget.
    """

    def prepare(self, batch: Batch, training: TrainingState) -> Batch:
        assert batch.y is not None and batch.weight is not None
        # The search must not move a normalisation's statistics.
        with evaluating(training.module), torch.no_grad():
            options, distances = self._moves(batch, training)
            options, distances = self._with_other_labels(batch, options, distances, training)
            losses = training.losses(options, training.logits(options)).double().cpu().numpy()
        weight = batch.weight.double().cpu().numpy() / len(batch)
        values = np.nan_to_num(losses.reshape(len(distances), -1).T)
        plan = allocate(values, self.ball.cost(distances.T), weight)
        choice = np.where(training.rng.random(len(batch)) < plan.share, plan.dear, plan.cheap)
        return options[choice * len(batch) + np.arange(len(batch))]

    @property
    def rungs(self) -> Floats:
        """The lengths of the moves that a row is offered, from zero."""
        rungs = [1.0] if self.ball.order == math.inf else [0.5, 1, 2, 4, 8]
        if self.ball.order < 1.5:
            rungs = [1, 4, 16, 64, 256]  # a small share of the rows goes far
        return self.ball.radius * np.array([0, *rungs])

    def _moves(self, batch: Batch, training: TrainingState) -> tuple[Batch, Floats]:
        """The batch unmoved and then moved, and the distances: a copy a row, a row a column."""
        directions = self._directions(batch, float(np.median(self.rungs[1:])), training)
        moves = torch.cat([directions * distance for distance in self.rungs])
        return self.movement.apply(batch.repeat(len(self.rungs)), moves), self.rungs[:, None]

    def _with_other_labels(
        self, batch: Batch, options: Batch, distances: Floats, training: TrainingState
    ) -> tuple[Batch, Floats]:
        """``options`` and their ``distances``, then the unmoved rows with other labels."""
        assert batch.y is not None and options.y is not None
        if self.loss.regression and self.ball.labels_move:
            change = (batch.y - training.logits(batch)).sign() / self.ball.label_cost
            labels, prices = [batch.y + change * rung for rung in self.rungs[1:]], self.rungs[1:]
        elif self.relabels:
            labels = [worst_labels(as_columns(training.logits(batch), False), batch.y)]
            prices = np.array([self.ball.label_cost])
        else:
            return options, distances
        rows = np.append(np.arange(len(options)), np.tile(np.arange(len(batch)), len(labels)))
        distances = np.vstack([distances, prices[:, None].repeat(distances.shape[1], axis=1)])
        return replace(options[rows], y=torch.cat([options.y, *labels])), distances

    def _directions(self, batch: Batch, distance: float, training: TrainingState) -> Tensor:
        """Two steps of ascent on the sphere of radius ``distance``."""
        directions = self.no_moves(batch)
        for _ in range(2):
            gradients = self.gradients(batch, distance * directions, training, keep=False)[1]
            directions = unit(directions + steepest(gradients, self.ball.norm), self.ball.norm)
        return directions
