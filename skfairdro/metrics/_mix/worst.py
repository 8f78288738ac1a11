"""The worst error and gap of some decisions, on these rows and on their population."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from skfairdro._utils.types import Floats, Indices
from skfairdro.metrics._cells import Cells, RateCells
from skfairdro.metrics._decisions import Decisions
from skfairdro.metrics._intervals.gaps import binomial_counts, widest_pair
from skfairdro.metrics._intervals.single import clopper_pearson
from skfairdro.metrics._mix.weights import highest_rates, highest_share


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
    if kinds is None:
        # Rows with the same label and decision count alike, so sharing a weight loses nothing.
        on_rates = isinstance(cells, RateCells)
        kinds = cells.y * cells.n_classes + rows.predicted if on_rates else np.arange(len(cells.y))
    partition, found = Partition.of(rows, kinds), []
    for c, r in np.ndindex(cells.sizes.shape[:2]):
        terms = cells.row_terms((c, r), rows.predicted, rows.proba)
        hits, trials = (partition.totals(rows.weight * each) for each in terms)
        found.append(Statistic(cells, (c, r), partition, hits, trials))
    return found


@dataclass(frozen=True, eq=False)
class Worst:
    """A worst ``value``, with the weight of each cell of ``statistic`` that attains it.

    ``ends`` holds the statistic of the groups that were reweighted: for a gap, the higher first.
    """

    value: float
    statistic: Statistic
    weights: Floats
    ends: dict[int, float]

    @property
    def row_weights(self) -> Floats:
        return np.append(self.weights, 1.0)[self.statistic.partition.of_row]


def worst_error(statistic: Statistic, ratio: float) -> Worst:
    """The highest value of a statistic that has all rows in one group."""
    (value,), weights = statistic.extreme(ratio, 1)
    return Worst(float(value), statistic, weights, {0: float(value)})


def worst_gap(statistics: Sequence[Statistic], ratio: float) -> Worst:
    """The widest gap in any statistic. Groups have weights of their own, so both ends are met."""

    def candidates() -> Iterator[Worst]:
        for statistic in statistics:
            (high, up), (low, down) = (statistic.extreme(ratio, sign) for sign in (1, -1))
            if pair := widest_pair(statistic.cells, statistic.at, high, low):
                (gap, i, j), group = pair, statistic.partition.group
                weights = np.select([group == i, group == j], [up, down], 1.0)
                yield Worst(gap, statistic, weights, {i: high[i], j: low[j]})

    return max(candidates(), key=lambda worst: worst.value)


def error_limit(cells: Cells, predicted: Indices, ratio: float, alpha: float) -> float:
    """A figure below the population's worst error with probability at most ``alpha``."""
    return float(_limits(cells, predicted, ratio, 2 * alpha)[0].item())


def gap_limit(compared: Sequence[Cells], predicted: Indices, ratio: float, alpha: float) -> float:
    """The same for the gap. Every rate takes an equal part of ``alpha``, counted or not."""
    each, widest = alpha / sum(cells.sizes.size for cells in compared), 0.0
    for cells in compared:
        high, low = _limits(cells, predicted, ratio, each)
        for c, r in np.ndindex(high.shape[:2]):
            if pair := widest_pair(cells, (c, r), high[c, r], low[c, r]):
                widest = max(widest, pair[0])
    return widest


def _limits(cells: Cells, predicted: Indices, ratio: float, alpha: float) -> tuple[Floats, Floats]:
    """How high and how low any weights take each true rate; each is wrong at most ``alpha / 2``."""
    assert isinstance(cells, RateCells)
    low, high = clopper_pearson(*binomial_counts(cells, predicted), alpha)
    for r, rate in enumerate(cells.criterion.rates):
        of_all_rows = bool(np.all(rate.denominator))
        high[:, r] = highest_share(high[:, r], ratio, of_all_rows)
        low[:, r] = 1 - highest_share(1 - low[:, r], ratio, of_all_rows)
    return high, low
