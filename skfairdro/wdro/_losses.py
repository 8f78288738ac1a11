"""The losses, each an increasing convex function of a row's margins.

A class label has one margin for each rival class: that class's logit less its own. A numeric
target has two: the residual and its negative. Every bound needs only this form.
"""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from skfairdro._training.losses import CrossEntropy, Loss


def soft_maximum(values: Tensor, smoothing: float) -> Tensor:
    """The maximum along the last axis, or a smooth function just above it."""
    if not smoothing:
        return values.max(dim=-1).values
    return smoothing * (values / smoothing).logsumexp(dim=-1)


def as_columns(logits: Tensor, regression: bool) -> Tensor:
    """The engine's logits with one column a class, or one column for a number."""
    if logits.ndim == 2:
        return logits
    return logits[:, None] if regression else F.pad(logits[:, None], (1, 0))


def margins(outputs: Tensor, y: Tensor) -> Tensor:
    """The margins of outputs that have one column a class, or one column for a number."""
    if outputs.shape[1] == 1:
        residual = outputs[:, 0] - y
        return torch.stack([residual, -residual], dim=1)
    others = torch.arange(outputs.shape[1] - 1, device=y.device)
    return outputs.gather(1, others + (others >= y[:, None])) - outputs.gather(1, y[:, None])


def worst_labels(outputs: Tensor, y: Tensor) -> Tensor:
    """The other label that gives each row the largest loss: the one with the lowest logit."""
    return outputs.detach().scatter(1, y[:, None], torch.inf).argmin(dim=1)


class MarginLoss(Loss):
    """``outer(score(margins))``. The score rises by at most the largest rise of a margin."""

    name: ClassVar[str]
    regression: ClassVar[bool] = False
    squared: ClassVar[bool] = False

    def score(self, margins: Tensor, smoothing: float = 0.0) -> Tensor:
        """What an attack climbs: unlike the loss, it is not flat at well-classified rows."""
        return soft_maximum(margins, smoothing)

    def outer(self, score: Tensor, smoothing: float = 0.0) -> Tensor:
        raise NotImplementedError

    def rate(self, score: Tensor) -> Tensor:
        """The derivative of ``outer`` from the right."""
        raise NotImplementedError

    def of(self, margins: Tensor, smoothing: float = 0.0) -> Tensor:
        """The loss at some margins; ``smoothing`` rounds off its kinks."""
        return self.outer(self.score(margins, smoothing), smoothing)

    def rows(self, logits: Tensor, y: Tensor) -> Tensor:
        return self.of(margins(as_columns(logits, self.regression), y))


class LogLoss(CrossEntropy, MarginLoss):
    """Cross-entropy in nats. Training uses the engine's own, with its closed-form gradient."""

    name = "log_loss"

    def score(self, margins: Tensor, smoothing: float = 0.0) -> Tensor:
        return margins[..., 0] if margins.shape[-1] == 1 else margins.logsumexp(dim=-1)

    def outer(self, score: Tensor, smoothing: float = 0.0) -> Tensor:
        return -F.logsigmoid(-score)

    def rate(self, score: Tensor) -> Tensor:
        return score.sigmoid()


class Hinge(MarginLoss):
    """The hinge loss; for more than two classes, that of Crammer and Singer."""

    name = "hinge"

    def outer(self, score: Tensor, smoothing: float = 0.0) -> Tensor:
        return soft_maximum(F.pad(1 + score[..., None], (1, 0)), smoothing)

    def rate(self, score: Tensor) -> Tensor:
        return (score >= -1).to(score.dtype)


class AbsoluteError(MarginLoss):
    name = "absolute_error"
    regression = True

    def outer(self, score: Tensor, smoothing: float = 0.0) -> Tensor:
        return score

    def rate(self, score: Tensor) -> Tensor:
        return torch.ones_like(score)


class SquaredError(MarginLoss):
    name = "squared_error"
    regression = True
    squared = True

    def score(self, margins: Tensor, smoothing: float = 0.0) -> Tensor:
        return soft_maximum(margins, 0.0)  # squaring already removes the kink

    def outer(self, score: Tensor, smoothing: float = 0.0) -> Tensor:
        return score.square()

    def rate(self, score: Tensor) -> Tensor:
        return 2 * score


LOSSES = {kind.name: kind() for kind in (LogLoss, Hinge, AbsoluteError, SquaredError)}
