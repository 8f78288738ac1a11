"""Samples with equally many rows of every group, weighted to estimate each group's means."""

from dataclasses import dataclass

import numpy as np

from skfairdro._utils.types import Floats, Indices
from skfairdro.metrics._cells import Cells


@dataclass(frozen=True)
class StratifiedBatch:
    """Rows in order of group. A row of two overlapping groups may appear in each.

    ``weight`` sums to one within a group, ``group`` numbers each row's group from zero, and
    ``starts`` holds the position of each group's first row.
    """

    rows: Indices
    weight: Floats
    group: Indices
    starts: Indices

    def totals(self, values: Floats) -> Floats:
        """Sums by group, along the first axis."""
        return np.add.reduceat(values, self.starts)


class Sampler:
    """Draws from each stratum: a group, or one label within it if the rates depend on labels.

    Rows are drawn with replacement, in proportion to their weights. A stratum no larger than the
    request is taken whole, so a small group has no sampling error, and a sample never holds more
    than each group's rows once.
    """

    def __init__(self, cells: Cells, groups: Indices) -> None:
        present = cells.weight > 0
        by_label = (cells.sizes != cells.groups.totals(present)).any()
        members = [rows[present[rows]] for rows in map(cells.groups.rows_of, groups)]
        group = np.repeat(np.arange(len(members)), [len(rows) for rows in members])
        rows = np.concatenate(members).astype(np.intp)
        key = group * cells.n_classes + cells.y[rows] * by_label
        order = np.argsort(key, kind="stable")
        self._rows = rows[order]
        self._weight = cells.weight[self._rows]
        self._uniform = np.ptp(self._weight) == 0  # then a point's row needs no search
        self._weight /= np.bincount(group, self._weight)[group]
        self._first, self._size = np.unique(key[order], return_index=True, return_counts=True)[1:]
        self._group = group[self._first]
        self._mass = np.add.reduceat(self._weight, self._first)
        self._cumulative = np.append(0, np.where(self._uniform, 1, self._weight).cumsum())
        self._plans: dict[int, _DrawPlan] = {}
        self.n_strata = len(self._first)

    def draw(self, size: int, rng: np.random.Generator) -> StratifiedBatch:
        """A sample with at most ``size`` rows of each stratum."""
        if size not in self._plans:
            self._plans[size] = self._plan(size)
        plan = self._plans[size]
        points = plan.low + plan.width * rng.random(len(plan.low))
        if self._uniform:
            found = points.astype(np.intp)
        else:
            found = self._cumulative.searchsorted(points, side="right") - 1
        fixed = plan.sample
        rows = fixed.rows.copy()
        rows[plan.drawn] = self._rows[np.minimum(found, plan.last)]
        return StratifiedBatch(rows, fixed.weight, fixed.group, fixed.starts)

    def _plan(self, size: int) -> "_DrawPlan":
        counts = np.minimum(self._size, size)
        stratum = np.repeat(np.arange(self.n_strata), counts)
        position = np.arange(len(stratum)) + (self._first - counts.cumsum() + counts)[stratum]
        drawn = np.flatnonzero(self._size[stratum] > size)
        weight, group, source = self._weight[position], self._group[stratum], stratum[drawn]
        weight[drawn] = self._mass[source] / size
        starts = np.flatnonzero(np.diff(group, prepend=-1))
        ends = (self._first + self._size)[source]
        return _DrawPlan(
            StratifiedBatch(self._rows[position], weight, group, starts),
            drawn,
            low=self._cumulative[self._first[source]],
            width=self._cumulative[ends] - self._cumulative[self._first[source]],
            last=ends - 1,
        )


@dataclass(frozen=True)
class _DrawPlan:
    """What samples of one size share, and the range of cumulative weight behind each drawn row."""

    sample: StratifiedBatch
    drawn: Indices
    low: Floats
    width: Floats
    last: Indices
