"""How a regressor's scores stand to its predictions, and the loss that goes with them."""

from dataclasses import dataclass

import numpy as np

from skfairdro._utils.types import Floats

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
