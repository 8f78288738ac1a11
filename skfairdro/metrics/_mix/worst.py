"""The worst error and gap of some decisions, on these rows and on their population."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from skfairdro._utils.types import Floats, Indices
from skfairdro.metrics._cells import Cells, RateCells
from skfairdro.metrics._intervals.gaps import binomial_counts, widest_pair
from skfairdro.metrics._intervals.single import clopper_pearson
from skfairdro.metrics._mix.statistic import Statistic
from skfairdro.metrics._mix.weights import highest_share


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
