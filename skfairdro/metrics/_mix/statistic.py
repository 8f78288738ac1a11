"""One statistic of each group, summed over the cells on which weights are constant."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from skfairdro._utils.types import Floats, Indices
from skfairdro.metrics._cells import Cells, RateCells
from skfairdro.metrics._criteria import MeanCriterion
from skfairdro.metrics._decisions import Decisions
from skfairdro.metrics._mix.weights import highest_rates


@dataclass(frozen=True, eq=False)
class Partition:
    """The cells: each kind of person within each group, for groups that do not overlap.

    ``of_row`` is -1 for a row without a group or a weight. The other fields have an entry for
    each cell, and ``example`` is one of its rows.
    """

    of_row: Indices
    example: Indices
    group: Indices
    mass: Floats

    @classmethod
    def of(cls, rows: Decisions, kinds: Indices) -> Self:
        membership = rows.groups.membership.tocoo()
        of_atom = np.full(rows.groups.n_atoms + 1, -1)
        of_atom[membership.col] = membership.row
        group = of_atom[rows.groups.atoms]
        kept = np.flatnonzero((group >= 0) & (rows.weight > 0))
        cell, keys = pd.factorize(kinds[kept] * rows.groups.n_groups + group[kept])
        of_row, example = np.full(len(group), -1), np.empty(len(keys), dtype=np.intp)
        of_row[kept], example[cell] = cell, kept
        mass = np.bincount(cell, rows.weight[kept]).astype(np.float64)
        return cls(of_row, example, group[example], mass)

    def totals(self, values: Floats) -> Floats:
        """Sum row values by cell."""
        return np.bincount(self.of_row + 1, values)[1:].astype(np.float64)


@dataclass(frozen=True, eq=False)
class Statistic:
    """A rate or a mean: in each group, the sum of the cells' ``hits`` over that of ``trials``.

    ``at`` is its class and rate among the ``cells`` of its criterion.
    """

    cells: Cells
    at: tuple[int, int]
    partition: Partition
    hits: Floats
    trials: Floats

    @property
    def name(self) -> str:
        if not isinstance(self.cells, RateCells):
            return "mean"
        cells, (c, r) = self.cells, self.at
        by_class = len(cells.classes) > 1 and cells.rows.classes
        return cells.criterion.rates[r].name + (f" of class {by_class[c]!r}" if by_class else "")

    def extreme(self, ratio: float, sign: int) -> tuple[Floats, Floats]:
        """Each group's highest value (``sign`` 1) or lowest (-1), and the cells' weights for it."""
        by_cell = sign * self.hits, self.trials, self.partition.mass, self.partition.group
        values, weights = highest_rates(*by_cell, self.cells.groups.n_groups, ratio)
        return sign * values, weights


def statistics(rows: Decisions, cells: Cells, kinds: Indices | None) -> list[Statistic]:
    """What ``cells`` compare. Without ``kinds``, each row may have a weight of its own."""
    if isinstance(cells.criterion, MeanCriterion):
        assert rows.proba is not None
        values = cells.criterion.row_values(rows.y, rows.proba)
        partition = Partition.of(rows, np.arange(len(values)) if kinds is None else kinds)
        hits = partition.totals(rows.weight * values)
        return [Statistic(cells, (0, 0), partition, hits, partition.mass)]
    assert isinstance(cells, RateCells)
    # Rows with the same label and decision count alike, so sharing a weight loses nothing.
    alike = cells.y * cells.n_classes + rows.predicted
    partition, found = Partition.of(rows, alike if kinds is None else kinds), []
    targets, (base, adds) = cells.targets(cells.y), cells.by_true_class
    for c, r in np.ndindex(cells.sizes.shape[:2]):
        positive = rows.predicted == targets[:, c]
        parts = base[:, cells.y, c, r] + adds[:, cells.y, c, r] * positive
        hits, trials = map(partition.totals, rows.weight * parts)
        found.append(Statistic(cells, (c, r), partition, hits, trials))
    return found
