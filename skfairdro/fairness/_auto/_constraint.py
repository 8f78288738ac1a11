"""What the default solver needs from a constraint, whatever its kind."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from skfairdro._models.predictions import Predictions
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro.fairness._auto._bands import Band, extremes, multiplier_step
from skfairdro.metrics._cells import Cells


@dataclass(frozen=True, eq=False, kw_only=True)
class Linearization(Predictions):
    """A model as the repair sees it: ``logits`` move by ``features @ change``."""

    features: Floats
    floating: bool = False  # the cut follows the logits, to keep a selection rate
    bandwidth: float = np.nan  # the width over which a decision is smoothed, for a derivative


class Constraint:
    """One criterion with its bound, on the training rows.

    ``multipliers`` holds each cell's Lagrange multiplier over its share of the rows, which is the
    weight with which the cell's rows are pushed. That keeps its meaning from one table to the
    next, so it is what warm starts and streams carry.
    """

    min_steps = 0

    def __init__(self, cells: Cells, bound: float) -> None:
        self.cells, self.bound = cells, bound
        self.groups = cells.groups
        self.weight = cells.weight / cells.weight.mean()
        self.share = self.groups.totals(self.weight) / len(self.weight)
        self.multipliers = np.zeros(cells.counted.shape)
        # All that training carries on, with the groups on the last axis.
        self.remembered: list[Floats] = [self.multipliers]
        self._atoms_to_groups = self.groups.membership.T

    def refresh(self) -> None:
        """Prepare ``coefficients`` for the present ``multipliers``."""
        raise NotImplementedError

    def gradient(self, rows: Indices, logits: NDArray[Any], cut: float) -> NDArray[Any]:
        """The derivative in the logits of each row's part of the Lagrangian."""
        scores, pullback = self.cells.row_scores(rows, logits, cut)
        return pullback(self.coefficients(rows, scores) * self.weight[rows, None])

    def coefficients(self, rows: Indices, scores: Floats) -> Floats:
        """What multiplies each of the rows' ``scores`` in the Lagrangian."""
        raise NotImplementedError

    def update(self, rows: Indices, logits: NDArray[Any], cut: float) -> None:
        """Move ``multipliers`` by what these recent rows show."""
        raise NotImplementedError

    def bands(self, point: Linearization, target: float) -> list[Band]:
        """The constraint with the bound ``target``, linearised in the last layer's weights."""
        raise NotImplementedError

    def by_atom(self, values: Floats) -> Floats:
        """Sum values by group over the groups of each atom. The last row is for atom -1."""
        sums = self._atoms_to_groups @ values
        return np.concatenate([sums, np.zeros((1, *sums.shape[1:]))])

    def members(self, chosen: Indices, rows: Indices) -> sparse.coo_array:
        """Which of ``rows``, all in some atom, belong to each of the ``chosen`` groups."""
        return self.groups.membership[chosen].tocsc()[:, self.groups.atoms[rows]].tocoo()


def step_multipliers(
    multipliers: Floats,
    seen: tuple[Floats, Floats],
    share: Floats,
    active: Mask,
    gain: float,
    shape: tuple[float, float],
) -> None:
    """Update ``multipliers`` in place for the ``active`` cells of one band.

    ``seen`` holds each cell's numerator and denominator on recent rows, as shares of those
    rows. A cell's step is in proportion to how much of it was seen.
    """
    if active.sum() < 2:
        return
    steps = gain * seen[1][active] + 1e-12
    pushed = multipliers[active] * share[active] + gain * seen[0][active]
    multipliers[active] = multiplier_step(pushed, steps, *shape) / share[active]


def extreme_cells(values: Floats, usable: Mask, count: int) -> Indices:
    """Up to ``count`` usable cells from each end of the values."""
    return np.flatnonzero(usable)[extremes(values[usable], count)]
