"""The margin confusion matrix of a smoothed classifier, and what its top singular value bounds."""

import math
from dataclasses import dataclass

import numpy as np

from skfairdro._utils.types import Floats, Indices, Mask


@dataclass(frozen=True)
class MarginConfusion:
    """``matrix[i, j]`` is the share of class j that fails, with class i as its strongest rival.

    A row fails if its own class leads by at most the margin, in shares of the votes. The diagonal
    is zero, and each column sums to that class's margin error.
    """

    matrix: Floats
    rival: Indices
    fails: Mask

    @classmethod
    def measure(
        cls,
        shares: Floats,
        y: Indices,
        weight: Floats,
        margin: float,
    ) -> "MarginConfusion":
        """From each row's shares of the votes by class, its class and its weight."""
        n_classes, every = shares.shape[1], np.arange(len(y))
        others = np.where(np.arange(n_classes) == y[:, None], -1.0, shares)
        rival = others.argmax(axis=1)
        fails = shares[every, y] <= others[every, rival] + margin
        cells = np.bincount(rival * n_classes + y, weight * fails, minlength=n_classes**2)
        totals = np.bincount(y, weight, minlength=n_classes)
        matrix = cells.reshape(n_classes, n_classes) / np.where(totals > 0, totals, 1)
        return cls(matrix, rival, fails)

    def leading(self) -> tuple[float, Floats]:
        """The top singular value and its gradient in the matrix, u v^T."""
        u, values, vt = np.linalg.svd(self.matrix)
        return float(values[0]), np.outer(np.abs(u[:, 0]), np.abs(vt[0]))

    def worst_class_bound(self) -> float:
        """sqrt(K) times the top singular value, which no column sum exceeds."""
        return math.sqrt(len(self.matrix)) * self.leading()[0]
