"""The values and slopes of a criterion that is written in torch."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from skfairdro._utils.types import Array, Floats

Forward = Callable[[Tensor, Tensor], Tensor]


@torch.no_grad()
def autograd_values(forward: Forward, name: str, y: Array, proba: Floats) -> Floats:
    """Each row's value. A criterion whose values depend on the other rows is refused."""
    values = _call(forward, name, y, _as_tensor(proba)).double().numpy()
    if half := len(y) // 2:
        alone = _call(forward, name, y[:half], _as_tensor(proba[:half])).double().numpy()
        if not np.allclose(alone, values[:half], rtol=1e-4, atol=1e-7, equal_nan=True):
            raise ValueError(
                f"The forward of {name} gives a row another value when the other rows change, so "
                "its gap is no difference of means. Compute each value from its own row alone."
            )
    return values


@torch.enable_grad()
def autograd_slopes(forward: Forward, name: str, y: Array, proba: Floats) -> Floats:
    """The derivative of each row's value in the logits, or in a regressor's prediction."""
    point = _as_tensor(proba).requires_grad_()
    values = _call(forward, name, y, point)
    if not values.requires_grad:
        raise ValueError(
            f"The forward of {name} has no gradient in proba, so training cannot follow it. Use "
            "differentiable torch operations, or for hard decisions a RateCriterion."
        )
    gradient, at = torch.autograd.grad(values.sum(), point)[0].numpy(), point.detach().numpy()
    if np.isfinite(at).all() and (values.isnan().any() or np.isnan(gradient).any()):
        raise ValueError(
            f"The forward of {name} or its derivative is NaN for some rows, so training cannot "
            "follow it. Keep the arguments of roots and logarithms above zero, as with clamp."
        )
    if at.shape[1] == 1:
        return gradient
    return at * (gradient - (at * gradient).sum(axis=1, keepdims=True))  # through the softmax


def _as_tensor(proba: Floats) -> Tensor:
    """Probabilities stay inside (0, 1), as in ``log_loss``, so that logarithms are finite."""
    proba, eps = np.array(proba, dtype=np.float64), np.finfo(np.float64).eps
    return torch.from_numpy(proba if proba.shape[1] == 1 else proba.clip(eps, 1 - eps))


def _call(forward: Forward, name: str, y: Array, proba: Tensor) -> Tensor:
    values = forward(torch.from_numpy(np.array(y)), proba.clone())  # it may work in place
    if not isinstance(values, Tensor) or values.shape not in ((len(y),), (len(y), 1)):
        found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(
            f"The forward of {name} returns {found} for {len(y)} rows, where a tensor with one "
            "value a row is needed. Pass reduction='none' to torch's losses."
        )
    return values.reshape(-1)
