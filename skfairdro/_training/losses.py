"""The loss that a net descends, row by row."""

import torch
from torch import Tensor
from torch.nn import functional as F

_LARGEST_LOG = 12.0  # one row's gradient must not drown the rest


class Loss:
    """A loss of each row. Subclasses may replace ``gradient`` with a closed form."""

    def rows(self, logits: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    def gradient(self, logits: Tensor, y: Tensor) -> Tensor:
        """The derivative of each row's loss in its logits."""
        with torch.enable_grad():
            logits = logits.detach().requires_grad_()
            return torch.autograd.grad(self.rows(logits, y).sum(), logits)[0]

    def best_constant(self, logits: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        """About the best output for all rows at once, shaped like one row of ``logits``."""
        return y.dot(weight) / weight.sum()


class HalfDeviance(Loss):
    """Half the Tweedie deviance of ``power``, of scores that above power 0 are logarithms."""

    def __init__(self, power: float) -> None:
        self.power = power

    def rows(self, logits: Tensor, y: Tensor) -> Tensor:
        if not self.power:
            return (logits - y).square() / 2
        if self.power == 1:
            return y.xlogy(y) - y * logits - y + logits.exp()
        a, b = 1 - self.power, 2 - self.power
        return y**b / (a * b) - y * (a * logits).exp() / a + (b * logits).exp() / b

    def gradient(self, logits: Tensor, y: Tensor) -> Tensor:
        if not self.power:
            return logits - y
        logits = logits.clamp(-_LARGEST_LOG, _LARGEST_LOG)
        return (logits.exp() - y) * ((1 - self.power) * logits).exp()

    def best_constant(self, logits: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        mean = super().best_constant(logits, y, weight)
        return mean.clamp(min=1e-3).log() if self.power else mean


class CrossEntropy(Loss):
    """Cross-entropy of one logit a row (two classes) or one a class.

    The targets are class indices, or probabilities in the shape of the logits.
    """

    def rows(self, logits: Tensor, y: Tensor) -> Tensor:
        if logits.ndim == 1:
            return F.binary_cross_entropy_with_logits(logits, y.to(logits.dtype), reduction="none")
        return F.cross_entropy(logits, y, reduction="none")

    def best_constant(self, logits: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        totals = weight.new_full((2,) if logits.ndim == 1 else logits.shape[1:], 0.5)
        logs = totals.index_add_(0, y, weight).log()
        return logs.diff() if logits.ndim == 1 else logs - logs.mean()

    def gradient(self, logits: Tensor, y: Tensor) -> Tensor:
        if logits.ndim == 1:
            return logits.sigmoid().sub_(y)
        if y.ndim == 2:
            return logits.softmax(dim=1).sub_(y)
        return logits.softmax(dim=1).scatter_add_(1, y[:, None], logits.new_full((len(y), 1), -1))
