"""The worst error and gap when the mix of people changes, for ``worst_case_mix`` and its scorer.

The weights run from ``1 / ratio`` to ``ratio`` and have a mean of one. The proofs are in the
manual, under "Another mix of people".
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from skfairdro._data.containers import check_aligned, count_rows
from skfairdro._data.groups.arguments import GroupData
from skfairdro._data.groups.encode import read_groups
from skfairdro._data.kinds import Kinds
from skfairdro._models.stack import ModelStack
from skfairdro._utils.refusals import refuse
from skfairdro._utils.text import some
from skfairdro._utils.types import Floats, Indices, Model
from skfairdro._utils.validation import number
from skfairdro.metrics._cells import Cells, GroupedRows, RateCells, divide
from skfairdro.metrics._comparison import Comparison
from skfairdro.metrics._criteria import (
    Criterion,
    ErrorParity,
    LossParity,
    MeanCriterion,
    RateCriterion,
    is_binomial,
)
from skfairdro.metrics._decisions import Decisions
from skfairdro.metrics._group_options import find_comparisons
from skfairdro.metrics._intervals.gaps import binomial_counts, widest_pair
from skfairdro.metrics._intervals.single import clopper_pearson

RATIO = number(1, 10**6, "[]")


def best_weights(value: Floats, mass: Floats, group: Indices, ratio: float) -> Floats:
    """The weights of cells that give each group its highest mean ``value``.

    This is a fractional knapsack in each group: the best ``1 / (ratio + 1)`` of its mass gets
    ``ratio`` and the rest ``1 / ratio``. Every ``mass`` is positive. Cells of equal value share
    one weight, so that their order does not matter.
    """
    order = np.lexsort((-value, group))
    group, value = group[order], value[order]
    starts = np.append(True, (group[1:] != group[:-1]) | (value[1:] != value[:-1]))
    tie, owner = np.cumsum(starts) - 1, group[starts]
    share = np.bincount(tie, mass[order]).astype(np.float64)
    share /= np.bincount(owner, share)[owner]
    before = np.cumsum(share) - share
    before -= before[np.searchsorted(owner, owner)]
    taken = np.clip(1 / (ratio + 1) - before, 0, share) / share
    weights = np.empty(len(order))
    weights[order] = (ratio * taken + (1 - taken) / ratio)[tie]
    return weights


def highest_rates(
    hits: Floats, trials: Floats, mass: Floats, group: Indices, n_groups: int, ratio: float
) -> tuple[Floats, Floats]:
    """Each group's highest weighted sum of ``hits`` over that of ``trials``, and the weights.

    No ``trials`` are negative, and the rate of a group without any is NaN. Dinkelbach's method
    maximises hits less the best rate so far times trials, until no rate rises. Each step is a
    knapsack, and one step is enough where the trials are the mass.
    """

    def rates(weights: Floats) -> Floats:
        return divide(*(np.bincount(group, weights * part, n_groups) for part in (hits, trials)))

    best, fixed = rates(np.ones(len(mass))), np.array_equal(trials, mass)
    while True:
        value = hits / mass - np.nan_to_num(best)[group] * (trials / mass)
        weights = best_weights(value, mass, group, ratio)
        found = rates(weights)
        if fixed or not (found > best).any():
            return found, weights
        best = np.fmax(best, found)


def highest_share(rate: Floats, ratio: float, of_all_rows: bool) -> Floats:
    """The most that any weights make of a share ``rate``. It rises with ``rate``.

    A share of only some of the rows, such as a true positive rate, can rise further than a share
    ``of_all_rows``, as the weights of those rows need not have a mean of one.
    """
    if of_all_rows:
        return np.minimum(ratio * rate, 1 - (1 - rate) / ratio)
    return ratio * rate / (ratio * rate + (1 - rate) / ratio)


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
    def of(cls, rows: GroupedRows, kinds: Indices) -> Self:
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


def statistics(rows: Decisions, cells: Cells, kinds: Kinds | None) -> list[Statistic]:
    """What ``cells`` compare. Without ``kinds``, each row may have a weight of its own."""
    if kinds is not None:
        of_row = kinds.of_row
    elif isinstance(cells, RateCells):
        # Rows with the same label and decision count alike, so sharing a weight loses nothing.
        of_row = cells.y * cells.n_classes + rows.predicted
    else:
        of_row = np.arange(len(cells.y))
    partition, found = Partition.of(cells.rows, of_row), []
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


@dataclass(frozen=True, eq=False)
class MixRequest:
    """``compared`` has the ``rows`` in the groups of each comparison of ``criterion``, if any."""

    rows: Decisions
    compared: list[Decisions]
    criterion: Criterion | None
    kinds: Kinds | None

    @classmethod
    def read(
        cls,
        model: Model,
        X: Any,
        y: Any,
        comparisons: Sequence[Comparison],
        criterion: Criterion | None,
        columns: Any,
        pos_label: Any,
        sample_weight: Any,
    ) -> Self:
        """Ask the model. Without a ``criterion`` there are no ``comparisons``, and no gap."""
        if y is None:
            raise ValueError("y is None; the worst case under another mix needs the true labels.")
        check_aligned(X=X, y=y, sample_weight=sample_weight)
        if criterion is not None:
            check_exact(criterion, comparisons)
        grouped = comparisons or find_comparisons(GroupData(np.zeros(count_rows(X, "X"), np.intp)))
        rows = Decisions.of_model(
            model, X, y, grouped, criterion, pos_label, sample_weight, always_predict=True
        )
        kinds = None
        if columns is not None:
            kinds = Kinds.read(X, columns, rows.weight, ModelStack.of(model).categorical)
        return cls(rows, [rows.within(each) for each in comparisons], criterion, kinds)

    @cached_property
    def error(self) -> Statistic:
        """The share of wrong decisions, or a regressor's mean loss."""
        everyone = read_groups(np.zeros(len(self.rows.weight), np.intp))
        rows = replace(self.rows, groups=everyone, min_group_size=1)
        cells = rows.cells(LossParity() if rows.regression else ErrorParity())
        return statistics(rows, cells, self.kinds)[0]

    @cached_property
    def cells(self) -> list[Cells]:
        """The criterion in each comparison."""
        return [rows.cells(self.criterion) for rows in self.compared if self.criterion]

    @cached_property
    def gaps(self) -> list[Statistic]:
        """Every statistic that is compared."""
        return [found for cells in self.cells for found in statistics(self.rows, cells, self.kinds)]

    @cached_property
    def gap(self) -> float:
        """The gap on the rows as they are; NaN if it is undefined, as it then is in every mix."""
        return float(np.max([c.gap(self.rows.predicted, self.rows.proba) for c in self.cells]))

    @property
    def left_out(self) -> list[str]:
        return [text for cells in self.cells for text in cells.left_out()]

    def check_binomial(self) -> None:
        """Refuse ``confidence`` where no exact limits are known."""
        weight = self.rows.weight
        if self.rows.regression:
            refuse("confidence", "a regressor")
        if self.criterion and not is_binomial(self.criterion):
            refuse("confidence", "this constraint", self.criterion.name)
        if np.ptp(weight[weight > 0]):
            refuse("confidence", "sample_weight")


def check_exact(criterion: Criterion, comparisons: Sequence[Comparison] = ()) -> None:
    """Refuse a gap whose worst case the weights of ``highest_rates`` do not attain."""
    if any(comparison.groups.overlap for comparison in comparisons):
        refuse("subgroup_depth", "another mix of people")
    refusal = f"The worst gap under another mix is not exact for constraint={criterion.name!r}"
    if not isinstance(criterion, RateCriterion | MeanCriterion):
        raise ValueError(
            f"{refusal}, which compares whole distributions. Choose one that compares rates or "
            "means, such as 'demographic_parity' or 'mean_parity'."
        )
    if isinstance(criterion, RateCriterion) and (
        signed := [
            rate.name
            for rate in criterion.rates
            if np.min(rate.denominator) < 0 or (criterion.ratio and np.min(rate.numerator) < 0)
        ]
    ):
        raise ValueError(
            f"{refusal}, which divides by sums that can be negative, in {some(signed)}. Choose "
            "another constraint."
        )
