"""The set of shifts that a bound covers."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from skfairdro._utils.types import Floats

# Keeps sums of costs finite. It undercharges, so a witness drops what only this made affordable.
_LARGEST_COST = 1e200


@dataclass(frozen=True)
class Ball:
    """The distributions within a Wasserstein distance ``radius`` of some weighted rows.

    Moving a row costs ``norm`` of its move in scaled units, plus ``label_cost`` for a change of
    label (for a number, per unit of change). The ``order``-th power mean of the costs is at most
    ``radius``.
    """

    radius: float
    order: float = 1
    norm: float = 2
    label_cost: float = math.inf

    @property
    def labels_move(self) -> bool:
        return self.label_cost < math.inf

    def cost(self, distance: ArrayLike) -> Floats:
        """The share of the budget that moving all the weight by ``distance`` would take."""
        distance = np.asarray(distance, dtype=np.float64)
        if self.order == math.inf:
            return np.where(distance <= self.radius, 0.0, np.inf)
        with np.errstate(over="ignore"):
            cost = np.minimum((distance / self.radius) ** self.order, _LARGEST_COST)
        return np.where(np.isfinite(distance), cost, np.inf)
