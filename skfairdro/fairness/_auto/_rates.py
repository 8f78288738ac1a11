"""Criteria on rates of decisions. Multipliers follow the hard rates; gradients a soft decision."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit

from skfairdro._models.predictions import decide
from skfairdro._utils.types import Array, Floats, Indices
from skfairdro.fairness._auto._bands import LinearBand
from skfairdro.fairness._auto._constraint import Constraint, Linearization
from skfairdro.fairness._margin import Aim
from skfairdro.metrics._cells import RateCells, divide

_GAIN = 1.5
_CELLS = 3000  # from each end, that the repair watches; fewer when each has a slope a class
_REACH = 6  # a smoothed decision is flat this many widths from the boundary


class RateConstraint(Constraint):
    cells: RateCells

    def __init__(self, aim: Aim) -> None:
        super().__init__(aim)
        cells = self.cells
        self._entries = cells.entries.reshape(2, 1, -1, 4)
        self._varying = bool(cells.adds[1].any())
        self._sums = np.array(cells.fractions(cells.y)) / cells.weight.sum()
        if self._varying:
            self._sums[1] += 1e-3 * cells.sizes / len(cells.y)
            self.remembered.append(self._sums)
        # A row in many subgroups is pulled by all their multipliers at once.
        overlap = self.share.sum()
        self._gain = _GAIN / max(1, overlap**0.5 / 2)
        if cells.positive is not None:
            self._slots = 2 * self.groups.atoms + (cells.y == cells.positive)

    def refresh(self) -> None:
        rates = self._sums[0] / np.maximum(self._sums[1], 1e-300)
        by_actual = self.multipliers[..., None] * self.cells.effects(rates)
        by_group = by_actual.sum(axis=1).transpose(1, 0, 2)  # group, class, actual
        self._table = self.by_atom(by_group.reshape(len(by_group), -1))

    def coefficients(self, rows: Indices, scores: Floats) -> Floats:
        if self.cells.positive is not None:
            return self._table.take(self._slots.take(rows))[:, None]
        table = self._table[self.groups.atoms[rows]].reshape(len(rows), -1, 2)
        actual = self.cells.y[rows, None] == self.cells.targets(self.cells.y[rows])
        return np.where(actual, table[..., 1], table[..., 0])

    def update(self, rows: Indices, logits: Array, cut: float) -> None:
        confusion = self.cells.confusion(decide(logits, cut), rows)
        entries = confusion.reshape(len(confusion), -1, 4).transpose(0, 2, 1)
        seen = self._entries @ entries / max(self.cells.weight[rows].sum(), 1e-300)
        if self._varying:
            self._sums += 0.3 * (seen - self._sums)
        self.step(seen, self._sums[1], self.pace * self._gain)

    def bands(self, point: Linearization, aim: Aim) -> list[LinearBand]:
        numerators, denominators = self.cells.fractions(point.predicted)
        values = divide(numerators, denominators)
        spreads, effects = self.cells.spreads(values, aim.margins), self.cells.effects(values)
        effects *= divide(self.cells.weight.mean(), denominators)[..., None]
        bands = []
        for index, label in enumerate(self.cells.targets(self.cells.y).T):
            boundary = _Boundary(self, point, label)
            for rate, adds in enumerate(self.cells.adds.transpose(1, 0, 2)):
                counted, value = self.cells.counted[index, rate], values[index, rate]
                if (undefined := np.flatnonzero(counted & np.isnan(value))[:25]).size:
                    # Such a cell first needs a few rows in its denominator.
                    slopes = boundary.slopes(np.tile(-adds[1], (len(value), 1)), undefined)
                    bands.append(LinearBand(np.full(len(undefined), 3.0), slopes, None, 0.0))
                if len(values) > 1 and spreads[index, rate] < aim.bound / 2:
                    continue
                most = _CELLS // len(values) ** 2 + 25
                of_cells = partial(boundary.slopes, effects[index, rate])
                bands += self.linearised(aim, (index, rate), values, of_cells, most)
        return bands


class _Boundary:
    """The rows that are close to gaining or losing a class, which ``label`` gives for each."""

    def __init__(self, constraint: RateConstraint, point: Linearization, label: Indices) -> None:
        self.constraint, self.point, self.label = constraint, point, label
        logits = point.logits
        if logits.ndim == 1:
            margin, rival = logits - point.cut, None
        else:
            others = np.where(np.arange(logits.shape[1]) == label[:, None], -np.inf, logits)
            margin = logits[np.arange(len(label)), label] - others.max(axis=1)
            rival = others.argmax(axis=1)
        near = np.flatnonzero(np.abs(margin) < _REACH * point.bandwidth)
        soft = expit(margin[near] / point.bandwidth)
        density = constraint.weight[near] * soft * (1 - soft) / point.bandwidth
        features = point.features[near]
        if point.floating and density.any():
            features = features - density @ features / density.sum()
        grouped = constraint.groups.atoms[near] >= 0
        self.rows, self.density, self.features = near[grouped], density[grouped], features[grouped]
        self.rival = None if rival is None else rival[self.rows]

    def slopes(self, effect: Floats, chosen: Indices) -> Floats:
        """Each chosen cell's derivative, given the ``effect`` of one row by its actual class."""
        cell, row = (members := self.constraint.members(chosen, self.rows)).coords
        actual = self.constraint.cells.y[self.rows] == self.label[self.rows]
        entries = (
            effect[chosen[cell], actual[row].astype(np.intp)] * self.density[row] * members.data
        )
        n_outputs = 1 if self.rival is None else self.point.logits.shape[1]
        total = np.zeros((len(chosen) * n_outputs, self.features.shape[1]))
        for output, sign in self._outputs(row):
            where = cell * n_outputs + output, row
            matrix = sparse.coo_array((entries, where), shape=(len(total), len(self.rows)))
            total += sign * (matrix.tocsr() @ self.features)
        return total.reshape(len(chosen), -1)

    def _outputs(self, row: Array) -> Iterator[tuple[Any, int]]:
        """The logits that a row's margin depends on, each with its sign."""
        if self.rival is None:
            yield 0, 1 if self.constraint.cells.positive else -1
        else:
            yield self.label[self.rows[row]], 1
            yield self.rival[row], -1
