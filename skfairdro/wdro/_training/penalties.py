"""What the ways to train robustly share, and the penalties: the worst case, estimated or proved."""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import minimize
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from skfairdro._data.encoder import Batch
from skfairdro._data.movement import Movement
from skfairdro._training.state import TrainingMethod, TrainingState
from skfairdro._utils.norms import dual_norm
from skfairdro._utils.types import Floats, Indices
from skfairdro._verify import (
    build_circuit,
    class_logits,
    fast_constant,
    fold,
    product_constant,
    read_module,
)
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._losses import MarginLoss, as_columns, margins, soft_maximum, worst_labels

# A network with more hidden units than this is trained against its product of norms.
_WIDEST_PENALTY = 640
_MOST_PAIRED_CLASSES = 64
_STEPS_PER_CONSTANT = 4
_SMOOTHINGS = 10.0 ** -np.arange(2, 8)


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


def training_constant(
    module: nn.Module,
    n_inputs: int,
    columns: Indices,
    step: Floats,
    norm: float,
    regression: bool = False,
) -> Tensor:
    """A Lipschitz constant of a module that is being trained, differentiable in its weights.

    It bounds the slope of every difference of two logits, or of the prediction, when a unit of
    move changes the numeric inputs ``columns`` by ``step``. Raises ``Uncertifiable`` if none does.
    """
    stages, width = read_module(module, n_inputs, training=True)
    coordinates = np.arange(len(columns)), columns
    moves = sparse.coo_array((step, coordinates), shape=(len(columns), n_inputs))
    network = fold(stages if regression else class_logits(stages, width), moves)[1]
    directions = torch.eye(width if regression else max(width, 2), dtype=torch.float64)
    if not regression and width > _MOST_PAIRED_CLASSES:
        directions = 2 * (directions - 1 / width)  # the triangle inequality, through the mean
    elif not regression:
        first, second = torch.tensor(list(combinations(range(len(directions)), 2))).T
        directions = directions[first] - directions[second]
    circuit = build_circuit(network, norm, _WIDEST_PENALTY) if network.stages else None
    if circuit is None:
        return product_constant(network, directions, norm).max()
    return fast_constant(circuit, directions, norm).max()


class LipschitzPenalty(RobustMethod):
    """Descend the certified bound itself: the loss plus the radius times a Lipschitz constant.

    The constant costs several times as much as the rest of a step and depends on no rows, so it
    is linearised every few steps.
    """

    key = "LipschitzPenalty"

    def logit_gradient(
        self, batch: Batch, logits: Tensor, training: TrainingState
    ) -> Tensor | None:
        """Also notes how fast the bound rises with the constant, for ``weight_gradients``."""
        if training.step % _STEPS_PER_CONSTANT == 0 or "constant" not in self.state:
            self._linearise(training)
        self._factor = self.ball.radius
        if not (self.loss.squared or self.ball.labels_move):
            return None
        with torch.enable_grad():
            inputs = logits.detach(), logits.new_tensor(self.state["constant"])
            rise = self.rise(
                batch, inputs[0].requires_grad_(), inputs[1].requires_grad_(), training
            )
            gradient, factor = torch.autograd.grad(rise, inputs, materialize_grads=True)
        self._factor = factor.item()
        return gradient

    def weight_gradients(self, training: TrainingState) -> list[Tensor]:
        pairs = zip(self.state["gradients"], training.parameters, strict=True)
        return [self._factor * gradient.to(parameter.device) for gradient, parameter in pairs]

    @torch.enable_grad()
    def _linearise(self, training: TrainingState) -> None:
        constant = training_constant(
            training.module,
            training.architecture.n_inputs(training.table.encoder),
            self.movement.columns,
            self.movement.step,
            self.ball.norm,
            self.loss.regression,
        )
        self.state.update(constant=constant.item(), gradients=training.gradients_of(constant))

    def record(self) -> dict[str, float]:
        return {"lipschitz": self.state.get("constant", math.nan)}

    def finish(self, training: TrainingState) -> None:
        self.state.clear()


def smooth_dual_norm(weights: Tensor, norm: float, smoothing: float) -> Tensor:
    """The dual of ``norm`` along the last axis, with its kinks rounded off."""
    if norm == 1:
        return soft_maximum(torch.cat([weights, -weights], dim=-1), smoothing)
    if norm == math.inf:
        return (weights.square() + smoothing**2).sqrt().sum(dim=-1)
    return (weights.square().sum(dim=-1) + smoothing**2).sqrt()


class ConvexFinish(LipschitzPenalty):
    """After the epochs, minimise the bound on all rows by L-BFGS, with ever less smoothing.

    The bound is the only regulariser here, except that category levels, which never move, keep
    their shrinkage.
    """

    def finish(self, training: TrainingState) -> None:
        super().finish(training)
        module = training.module.double()
        device = training.parameters[0].device
        self._batches = [
            training.table.batch(rows, device=device) for rows in training.table.chunks(2**16)
        ]
        self._y = torch.tensor(training.y, device=device)
        self._weight = torch.tensor(training.weight / training.weight.sum(), device=device)
        # The last variable is the root of what the dual's price adds to the slope.
        surplus = torch.full((1,), 0.1, dtype=torch.float64, device=device, requires_grad=True)
        variables = [p for p in (*training.parameters, surplus) if p.requires_grad]

        def assign(point: Floats) -> None:
            vector_to_parameters(torch.tensor(point, device=device), variables)

        def value_and_gradient(point: Floats, smoothing: float) -> tuple[float, Floats]:
            assign(point)
            value = self._objective(training, surplus[0].square(), smoothing)
            parts = torch.autograd.grad(value, variables, materialize_grads=True)
            return value.item(), parameters_to_vector(parts).numpy(force=True)

        point = parameters_to_vector(variables).detach().cpu().numpy()
        options = {"maxcor": 40, "maxiter": 400, "maxls": 50, "ftol": 1e-13, "gtol": 1e-8}
        for smoothing in _SMOOTHINGS:
            point = minimize(
                value_and_gradient, point, (smoothing,), "L-BFGS-B", jac=True, options=options
            ).x
        assign(point)
        module.zero_grad()

    def _objective(self, training: TrainingState, surplus: Tensor, smoothing: float) -> Tensor:
        loss, radius, label_cost = self.loss, self.ball.radius, self.ball.label_cost
        logits = torch.cat([training.logits(batch) for batch in self._batches])
        losses = loss.of(margins(as_columns(logits, loss.regression), self._y), smoothing)
        value, slope = self._weight @ losses, self._smooth_slope(training, smoothing)
        if loss.squared:
            value = ((value + 1e-30).sqrt() + radius * slope).square()
        elif self.relabels:
            gains = relabelling_gains(loss, logits, self._y, smoothing)
            net = F.pad((gains - (slope + surplus) * label_cost)[:, None], (1, 0))
            value = value + radius * (slope + surplus) + self._weight @ soft_maximum(net, smoothing)
        else:
            value = value + radius * slope
        levels = training.architecture.level_weights
        return value + sum(
            (prior * p.square()).sum() for p, prior in training.priors if p is levels
        )

    def _smooth_slope(self, training: TrainingState, smoothing: float) -> Tensor:
        weights: Tensor = training.module.get_parameter("stem.linear.weight")
        weights = weights[:, self.movement.columns] * weights.new_tensor(self.movement.step)
        if len(weights) > 1:
            first, second = torch.triu_indices(len(weights), len(weights), 1)
            weights = weights[first] - weights[second]
        slopes = smooth_dual_norm(weights, self.ball.norm, smoothing)
        if self.loss.regression and self.ball.labels_move:
            slopes = F.pad(slopes, (0, 1), value=1 / self.ball.label_cost)
        return soft_maximum(slopes, smoothing)
