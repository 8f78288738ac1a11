"""From a net's scores to decisions, probabilities and a regressor's predictions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit, softmax

from skfairdro._utils.types import Array, Floats, Indices

LARGEST_LOG = 30.0


@dataclass(frozen=True)
class Link:
    """A prediction is ``center + scale * score`` at ``power`` 0, and else ``scale * exp(score)``.

    ``power`` is that of the Tweedie deviance: 0 for squared error and 1 for Poisson's.
    """

    center: float = 0.0
    scale: float = 1.0
    power: float = 0.0

    @classmethod
    def fitted(cls, y: Floats, weight: Floats, power: float) -> "Link":
        """The link under which a score of zero predicts the mean, and y has a scale of one."""
        mean = float(np.average(y, weights=weight))
        if power:
            return cls(0.0, mean, power)
        return cls(mean, float(np.sqrt(np.average((y - mean) ** 2, weights=weight))) or 1.0)

    def mean(self, scores: Floats) -> Floats:
        """The predictions, in the units of y."""
        if self.power:
            return self.scale * np.exp(scores.clip(-LARGEST_LOG, LARGEST_LOG))
        return self.center + self.scale * scores

    @property
    def line(self) -> tuple[float, float]:
        """The offset and factor from a score to the prediction, or above power 0 its logarithm."""
        return (float(np.log(self.scale)), 1.0) if self.power else (self.center, self.scale)

    def slope(self, scores: Floats) -> Floats:
        """The derivative of ``mean``."""
        return self.mean(scores) if self.power else np.full_like(scores, self.scale)

    def score(self, mean: Floats) -> Floats:
        """The inverse of ``mean``. Under a logarithm, what is not positive counts as tiny."""
        if self.power:
            return np.log(np.maximum(mean / self.scale, np.exp(-LARGEST_LOG)))
        return self.standardised(mean)

    def standardised(self, y: Floats) -> Floats:
        """Targets as the training loss takes them."""
        return (y - self.center) / self.scale


IDENTITY = Link()


def probabilities(logits: Floats) -> Floats:
    """One column a class, from one logit a row or one a class."""
    if logits.ndim == 1:
        return np.column_stack([expit(-logits), expit(logits)])
    return softmax(logits, axis=1)


def decide(logits: Floats, cut: float) -> Indices:
    """Class indices: of two classes the second if it leads by over ``cut``, or else the largest."""
    if logits.shape[1:] == (2,):
        logits = logits[:, 1] - logits[:, 0]
    return (logits > cut).astype(np.intp) if logits.ndim == 1 else logits.argmax(axis=1)


@dataclass(frozen=True, eq=False)
class Predictions:
    """What a net's ``logits`` stand for. In ``regression``, ``link`` makes them predictions.

    ``votes`` are the decisions of a wrapper that does not decide by the logits.
    """

    logits: Floats
    cut: float = 0.0
    regression: bool = False
    votes: Indices | None = None
    link: Link = IDENTITY

    @cached_property
    def predicted(self) -> Array:
        if self.votes is not None:
            return self.votes
        return self.link.mean(self.logits) if self.regression else decide(self.logits, self.cut)

    @cached_property
    def proba(self) -> Floats:
        """A column for each class; in regression, the predictions as one column."""
        return self.predicted[:, None] if self.regression else probabilities(self.logits)
