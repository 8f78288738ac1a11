"""How a regressor's scores stand to its predictions, and the loss that goes with them."""

from dataclasses import dataclass

import numpy as np

from skfairdro._utils.types import Floats

_LARGEST_LOG = 30.0


@dataclass(frozen=True)
class Link:
    """A prediction is ``center + scale * score`` at ``power`` 0, and else ``scale * exp(score)``.

    ``power`` is that of the Tweedie deviance: 0 for squared error and 1 for Poisson's.
    """

    center: float = 0.0
    scale: float = 1.0
    power: float = 0.0

    def mean(self, scores: Floats) -> Floats:
        """The predictions, in the units of y."""
        if self.power:
            return self.scale * np.exp(scores.clip(-_LARGEST_LOG, _LARGEST_LOG))
        return self.center + self.scale * scores

    def slope(self, scores: Floats) -> Floats:
        """The derivative of ``mean``."""
        return self.mean(scores) if self.power else np.full_like(scores, self.scale)

    def score(self, mean: Floats) -> Floats:
        """The inverse of ``mean``. Under a logarithm, what is not positive counts as tiny."""
        if self.power:
            return np.log(np.maximum(mean / self.scale, np.exp(-_LARGEST_LOG)))
        return (mean - self.center) / self.scale


IDENTITY = Link()
