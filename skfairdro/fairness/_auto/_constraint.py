"""What the default solver needs from a constraint, whatever its kind."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from skfairdro._models.predictions import Predictions
from skfairdro._utils.types import Array, Floats, Indices
from skfairdro.fairness._auto._bands import (
    LinearBand,
    against_first,
    band_shape,
    extremes,
    multiplier_step,
)
from skfairdro.fairness._margin import Aim
from skfairdro.metrics._cells import Cells

_STEEPEST_LOG = 0.7
_MOST_STRATA = 20  # that the repair watches at one time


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

    pace = 1.0  # a factor on the steps of a rate's multipliers

    def __init__(self, aim: Aim) -> None:
        self.cells, self.bound = cells, bound = aim.cells, aim.bound
        self.width = bound / cells.unit  # the bound on the scale of the rows' scores
        self.margins = np.zeros(cells.counted.shape) + aim.margins
        self.groups = cells.groups
        self.weight = cells.weight / cells.weight.mean()
        self.share = self.groups.totals(self.weight) / len(self.weight)
        self.multipliers = np.zeros(cells.counted.shape)
        # All that training carries on, with the groups on the last axis.
        self.remembered: list[Floats] = [self.multipliers]
        self._atoms_to_groups = self.groups.membership.T

    @property
    def aim(self) -> Aim:
        return Aim(self.cells, self.bound, self.margins)

    def refresh(self) -> None:
        """Prepare ``coefficients`` for the present ``multipliers``."""
        raise NotImplementedError

    def gradient(self, rows: Indices, logits: Array, cut: float) -> Array:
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

    def update(self, rows: Indices, logits: Array, cut: float) -> None:
        """Move ``multipliers`` by what these recent rows show."""
        raise NotImplementedError

    def bands(self, point: Linearization, aim: Aim) -> list[LinearBand]:
        """``aim``, which is for the same cells, linearised in the last layer's weights."""
        raise NotImplementedError

    def by_atom(self, values: Floats) -> Floats:
        """Sum values by group over the groups of each atom. The last row is for atom -1."""
        sums = self._atoms_to_groups @ values
        return np.concatenate([sums, np.zeros((1, *sums.shape[1:]))])

    def members(self, chosen: Indices, rows: Indices) -> sparse.coo_array:
        """How far each of ``rows``, all in some atom, belongs to each of the ``chosen`` groups."""
        return self.groups.membership[chosen].tocsc()[:, self.groups.atoms[rows]].tocoo()

    def step(self, seen: Floats, share: Floats, gain: float) -> None:
        """Update the multipliers, with a band for each class, rate and stratum.

        ``seen`` holds each cell's numerator and denominator on recent rows, as shares of those
        rows. A cell's step is in proportion to how much of it was seen.
        """
        if not self.multipliers.size:
            return
        size, bands = self.multipliers.shape, (-1, self.groups.strata.shape[1])
        active = self.cells.counted & (share > 0) & (seen[1] >= 0)
        ends = (self.cells.ends[:, None] & active).reshape(2, *bands)
        active = active.reshape(bands)
        active &= ((active.sum(axis=1) >= 2) & ends.any(axis=2).all(axis=0))[:, None]
        pushed = active * (self.multipliers * share + gain * seen[0]).reshape(bands)
        steps = np.where(active, gain * seen[1].reshape(bands) + 1e-12, 1)
        margins = self.margins.reshape(bands) / self.cells.unit
        shape = band_shape(self.width, self.cells.ratio)
        stepped = multiplier_step(pushed, steps, *shape, ends & active, margins)
        np.divide(stepped.reshape(size), share, out=self.multipliers, where=active.reshape(size))

    def linearised(
        self,
        aim: Aim,
        at: tuple[int, int],
        values: Floats,
        slopes: Callable[[Indices], Floats],
        count: int,
    ) -> Iterator[LinearBand]:
        """The bands of one class and rate, in the strata whose gaps are widest.

        Each has its reference first, then up to ``count`` cells from each end. ``values`` are those
        of all cells, and ``slopes`` gives the derivatives of some, on the scale of the scores.
        """
        cells, unit = self.cells, self.cells.unit
        gaps = cells.stratum_spreads(values, aim.margins)[at]
        values, margins = values[at] / unit, np.broadcast_to(aim.margins, values.shape)[at] / unit
        usable = cells.counted[at] & ~np.isnan(values)
        for stratum in self.groups.strata[np.sort(np.argsort(-gaps)[:_MOST_STRATA])]:
            among = stratum[usable[stratum]]
            reference = self.groups.is_reference[among]
            if len(among) < 2 or not (self.groups.reference is None or reference.any()):
                continue
            others = among[~reference]
            others = others[extremes(values[others], margins[others], count)]
            chosen, shape = (
                np.append(among[reference], others),
                band_shape(aim.bound / unit, cells.ratio),
            )
            band = LinearBand(values[chosen], slopes(chosen), *shape, margins[chosen])
            yield (
                against_first(band, cells.criterion.directions[at[1]]) if reference.any() else band
            )
