"""Criteria on the mean of a differentiable row value, such as the loss."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from skfairdro._utils.types import Floats, Indices
from skfairdro.fairness._auto._bands import Band
from skfairdro.fairness._auto._constraint import (
    Constraint,
    Linearization,
)
from skfairdro.metrics._cells import Cells
from skfairdro.metrics._criteria import LevelCriterion
from skfairdro.metrics._regression import DevianceParity

_GAIN = 0.45
_USUAL_LOSS = 0.4  # of a classifier, which the gain suits
_CELLS = 80  # from each end, that the repair watches; each costs a pass over its rows
_LEAST_MULTIPLIER = -1.5


class MeanConstraint(Constraint):
    @staticmethod
    def min_steps(cells: Cells) -> int:
        """A group's loss answers slowly, and a faster multiplier overshoots."""
        return 0 if isinstance(cells.criterion, LevelCriterion) else 1600

    def refresh(self) -> None:
        self._table = self.by_atom(self.multipliers[0, 0])
        if not isinstance(self.cells.criterion, LevelCriterion):
            # Far below -1 a row's loss is rewarded without end, and training runs away.
            self._table = np.maximum(self._table, _LEAST_MULTIPLIER)

    def coefficients(self, rows: Indices, scores: Floats) -> Floats:
        return self._table[self.groups.atoms[rows], None]

    def update(self, rows: Indices, logits: NDArray[Any], cut: float) -> None:
        values = self.cells.row_scores(rows, logits, cut)[0][:, 0]
        groups, weight = self.groups.take(rows), self.weight[rows] / len(rows)
        seen = groups.totals(weight * values), groups.totals(weight)
        gain = _GAIN
        if isinstance(self.cells.criterion, DevianceParity):  # which may be of any size
            gain *= _USUAL_LOSS / max(weight @ values, 1e-6)
        self.step((0, 0), seen, self.share, gain)

    def bands(self, point: Linearization, target: float) -> list[Band]:
        values = self.cells.values(None, point.proba)[0, 0] / self.cells.unit
        target /= self.cells.unit
        _, pullback = self.cells.row_scores(np.arange(len(self.weight)), point.logits, point.cut)
        by_row = pullback(self.weight[:, None]).reshape(len(self.weight), -1) / len(self.weight)
        grouped, bands = np.flatnonzero(self.groups.atoms >= 0), []
        for chosen in self.watched(values, self.cells.counted[0, 0], _CELLS):
            members = self.members(chosen, grouped)
            entries = members.data, (members.row, grouped[members.col])
            members = sparse.csr_array(entries, (len(chosen), len(by_row)))
            slopes = np.hstack([(members * output) @ point.features for output in by_row.T])
            bands.append(self.band(0, values[chosen], slopes / self.share[chosen, None], target))
        return bands
