"""What the default solver needs from a constraint, whatever its kind."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from skfairdro._models.predictions import Predictions
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro.fairness._auto._bands import (
    LinearBand,
    against_first,
    band_shape,
    extremes,
    multiplier_step,
)
from skfairdro.metrics._cells import Cells

_STEEPEST_LOG = 0.7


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

    @staticmethod
    def min_steps(cells: Cells) -> int:
        """The fewest steps of training in which the multipliers can settle."""
        return 0

    def __init__(self, cells: Cells, bound: float) -> None:
        self.cells, self.bound = cells, bound
        self.width = bound / cells.unit  # the bound on the scale of the rows' scores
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
        gradient = pullback(self.coefficients(rows, scores) * self.weight.take(rows)[:, None])
        if not self.cells.rows.link.power:
            return gradient
        # Through an exponential, a push upwards would grow faster than the loss that resists it.
        return np.maximum(gradient, gradient * np.exp(-np.maximum(logits - _STEEPEST_LOG, 0)))

    def coefficients(self, rows: Indices, scores: Floats) -> Floats:
        """What multiplies each of the rows' ``scores`` in the Lagrangian."""
        raise NotImplementedError

    def update(self, rows: Indices, logits: NDArray[Any], cut: float) -> None:
        """Move ``multipliers`` by what these recent rows show."""
        raise NotImplementedError

    def bands(self, point: Linearization, target: float) -> list[LinearBand]:
        """The constraint with the bound ``target``, linearised in the last layer's weights."""
        raise NotImplementedError

    def by_atom(self, values: Floats) -> Floats:
        """Sum values by group over the groups of each atom. The last row is for atom -1."""
        sums = self._atoms_to_groups @ values
        return np.concatenate([sums, np.zeros((1, *sums.shape[1:]))])

    def members(self, chosen: Indices, rows: Indices) -> sparse.coo_array:
        """How far each of ``rows``, all in some atom, belongs to each of the ``chosen`` groups."""
        return self.groups.membership[chosen].tocsc()[:, self.groups.atoms[rows]].tocoo()

    def step(
        self, event: tuple[int, ...], seen: tuple[Floats, Floats], share: Floats, gain: float
    ) -> None:
        """Update the multipliers of one class and rate, a band for each stratum.

        ``seen`` holds each cell's numerator and denominator on recent rows, as shares of those
        rows. A cell's step is in proportion to how much of it was seen.
        """
        multipliers, shape = self.multipliers[event], band_shape(self.width, self.cells.ratio)
        active = self.cells.counted[event] & (share > 0) & (seen[1] >= 0)
        for stratum in self.groups.strata:
            ends = self.cells.ends[:, event[1], at := stratum[active[stratum]]]
            if len(at) >= 2 and ends.any(axis=1).all():
                pushed = multipliers[at] * share[at] + gain * seen[0][at]
                steps = gain * seen[1][at] + 1e-12
                multipliers[at] = multiplier_step(pushed, steps, *shape, ends) / share[at]

    def watched(self, values: Floats, usable: Mask, count: int) -> Iterator[Indices]:
        """For each stratum with a pair: its reference, then up to ``count`` cells from each end."""
        for stratum in self.groups.strata:
            among = stratum[usable[stratum]]
            reference = self.groups.is_reference[among]
            if len(among) >= 2 and (self.groups.reference is None or reference.any()):
                others = among[~reference]
                yield np.append(among[reference], others[extremes(values[others], count)])

    def band(self, rate: int, values: Floats, slopes: Floats, target: float) -> LinearBand:
        """The band of some ``watched`` cells."""
        band = LinearBand(values, slopes, *band_shape(target, self.cells.ratio))
        if self.groups.reference is None:
            return band
        return against_first(band, self.cells.criterion.directions[rate])
