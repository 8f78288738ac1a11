"""Criteria on the mean of a differentiable row value, such as the loss."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from skfairdro._estimator.classifier import probabilities
from skfairdro._utils.types import Indices
from skfairdro.fairness._auto._bands import Band
from skfairdro.fairness._auto._constraint import (
    Constraint,
    Linearization,
    binary_or_all,
    extreme_cells,
    step_multipliers,
)
from skfairdro.metrics._cells import Cells
from skfairdro.metrics._criteria import MeanCriterion

_GAIN = 0.45
_CELLS = 80  # from each end, that the repair watches; each costs a pass over its rows
_LEAST_MULTIPLIER = -1.5


class MeanConstraint(Constraint):
    def __init__(self, cells: Cells, bound: float) -> None:
        super().__init__(cells, bound)
        assert isinstance(cells.criterion, MeanCriterion)
        self._criterion = cells.criterion
        self._share = self.groups.totals(self.weight) / len(self.weight)

    def refresh(self) -> None:
        # Far below -1 a row's loss is rewarded without end, and training runs away.
        self._table = np.maximum(self.by_atom(self.multipliers[0, 0]), _LEAST_MULTIPLIER)

    def gradient(self, rows: Indices, logits: NDArray[Any], cut: float) -> NDArray[Any]:
        slopes = self._criterion.row_slopes(self.cells.y[rows], probabilities(logits))
        multipliers = self._table[self.groups.atoms[rows]] * self.weight[rows]
        return binary_or_all(slopes * multipliers[:, None])

    def update(self, rows: Indices, logits: NDArray[Any], cut: float) -> None:
        values = self._criterion.row_values(self.cells.y[rows], probabilities(logits))
        groups, weight = self.groups.take(rows), self.weight[rows] / len(rows)
        seen = groups.totals(weight * values), groups.totals(weight)
        active = self.cells.counted[0, 0]
        step_multipliers(
            self.multipliers[0, 0], seen, self._share, active, _GAIN, (1.0, self.bound)
        )

    def bands(self, point: Linearization, target: float) -> list[Band]:
        values = self.cells.values(None, point.proba)[0, 0]
        chosen = extreme_cells(values, self.cells.counted[0, 0], _CELLS)
        by_row = binary_or_all(self._criterion.row_slopes(self.cells.y, point.proba))
        by_row = by_row.reshape(len(by_row), -1) * self.weight[:, None]
        slopes = []
        for group in chosen:
            rows = self.groups.rows_of(group)
            slopes.append((by_row[rows].T @ point.features[rows]).ravel() / self.weight[rows].sum())
        return [Band(values[chosen], np.array(slopes), 1.0, target)]
