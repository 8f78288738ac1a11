"""Robust training of a linear model, a convex problem, carried through to its optimum."""

import math

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from skfairdro._training.state import TrainingState
from skfairdro._utils.types import Floats
from skfairdro.wdro._losses import as_columns, margins, soft_maximum
from skfairdro.wdro._training.methods import LipschitzPenalty, relabelling_gains

_SMOOTHINGS = 10.0 ** -np.arange(2, 8)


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
        variables = [*training.parameters, surplus]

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
