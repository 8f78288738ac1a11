"""The set of shifts that a bound covers, and the geometry of its norm."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from skfairdro._utils.types import Floats
from skfairdro._utils.validation import Rule, number

DUAL_NORM = {1: math.inf, 2: 2, math.inf: 1}
NORM = Rule("1, 2 or inf", lambda norm: number(1, ends="[]").accepts(norm) and norm in DUAL_NORM)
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


def length(moves: Floats, norm: float) -> Floats:
    """The norm along the last axis, which may be empty."""
    if not moves.shape[-1]:
        return np.zeros(moves.shape[:-1])
    return np.linalg.norm(moves, ord=norm, axis=-1)


def dual_length(gradients: Floats, norm: float) -> Floats:
    """The most that a linear function gains from a move of length one."""
    return length(gradients, DUAL_NORM[norm])


def unit(moves: Floats, norm: float) -> Floats:
    """Each move at length one; no move stays none."""
    lengths = length(moves, norm)[..., None]
    return moves / np.where(lengths > 0, lengths, 1)


def steepest(gradients: Floats, norm: float) -> Floats:
    """The moves of length one that attain ``dual_length``."""
    if norm == 2:
        return unit(gradients, 2)
    if norm == math.inf:
        return np.sign(gradients)
    largest = np.abs(gradients).argmax(axis=-1)[..., None]
    return np.sign(gradients) * (np.arange(gradients.shape[-1]) == largest)
