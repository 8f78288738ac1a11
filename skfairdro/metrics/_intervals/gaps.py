"""What rows that a model never saw say about its gap on the population."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from skfairdro._utils.types import Array, Floats, Indices, Mask
from skfairdro.metrics._cells import Cells, RateCells, divide
from skfairdro.metrics._intervals.people import cell_design_effects
from skfairdro.metrics._intervals.proportions import (
    Count,
    largest_gap_floor,
    largest_pair_bound,
    rate_gap,
)
from skfairdro.metrics._intervals.single import clopper_pearson, effective_counts

_MOST_SHARP_CLASSES = _MOST_SHARP_STRATA = 12  # the sharp limits take a search for each


def gap_upper_bound(cells: RateCells, predicted: Indices, alpha: float) -> float:
    """A figure below the population's gap with probability at most ``alpha``.

    Every cell takes part, however small. The rows must be unweighted, each another person's, and
    independent of the model.
    """
    hits, trials = whole_counts(cells, predicted).reshape(2, -1, cells.groups.n_groups)
    return max(
        largest_pair_bound(counts, counts, alpha, *_pairing(cells, at, s))
        for at in range(len(hits))
        for s in cells.groups.strata
        for counts in [Count(hits[at, s], trials[at, s])]
    )


def gap_interval(cells: RateCells, predicted: Indices, alpha: float) -> tuple[float, float]:
    """Limits on the population's gap among the counted cells, each wrong at most ``alpha / 2``.

    With unequal weights, or several rows for one person, they are approximate.
    """
    hits, trials = whole_counts(cells, predicted).reshape(2, -1, cells.groups.n_groups)
    if len(cells.classes) > _MOST_SHARP_CLASSES or len(cells.groups.strata) > _MOST_SHARP_STRATA:
        return _quick_interval(hits, trials, cells, alpha)
    low = high = 0.0
    share = alpha / 2 / len(hits) / len(cells.groups.strata)
    for at, counted in enumerate(cells.counted.reshape(hits.shape)):
        for stratum in cells.groups.strata:
            if len(among := stratum[counted[stratum]]) >= 2:
                k, n, pairing = hits[at, among], trials[at, among], _pairing(cells, at, among)
                low = max(low, largest_gap_floor(k, n, share, *pairing))
                high = max(high, largest_pair_bound(Count(k, n), Count(k, n), alpha / 2, *pairing))
    return low, high


def _pairing(cells: RateCells, at: int, among: Indices) -> tuple[bool, NDArray[np.integer], Mask]:
    """How the groups ``among`` are compared in row ``at`` of the counts."""
    codes = cells.groups.codes[among]
    if cells.rows.people_span_groups:  # then any two counts may be dependent
        codes = np.full_like(codes, -1)
    return cells.ratio, codes, cells.ends[:, at % cells.ends.shape[1], among]


def _quick_interval(
    hits: Array, trials: Array, cells: RateCells, alpha: float
) -> tuple[float, float]:
    """The same limits from each rate's own. The upper needs only the worst pair's to be right."""
    counted, strata = cells.counted.reshape(hits.shape), cells.groups.strata
    high, low = np.tile(cells.ends, (1, len(cells.classes), 1)) & counted

    def widest(tops: Floats, bottoms: Floats) -> float:
        tops, bottoms = np.where(high, tops, 0)[:, strata], np.where(low, bottoms, 1)[:, strata]
        gaps = rate_gap(tops.max(axis=-1), bottoms.min(axis=-1), cells.ratio)
        return gaps.max(initial=0, where=counted[:, strata].sum(axis=-1) >= 2)

    floor = widest(*clopper_pearson(hits, trials, alpha / 2 / counted.sum()))
    return float(floor), float(widest(*clopper_pearson(hits, trials, alpha / 2)[::-1]))


def widest_pair(
    cells: Cells, at: tuple[int, int], high: Floats, low: Floats
) -> tuple[float, int, int] | None:
    """The widest gap from one group's ``high`` down to another's ``low``, and those groups.

    ``at`` is the class and the rate among the ``cells``.
    """
    may_lead, may_trail = cells.ends[:, at[1]] & cells.counted[at]
    strata = cells.groups.strata

    def first_two(allowed: Mask, keys: Floats) -> Indices:
        return np.take_along_axis(strata, np.lexsort((keys[strata], ~allowed[strata]))[:, :2], 1)

    i, j = np.broadcast_arrays(
        first_two(may_lead, -high)[:, :, None], first_two(may_trail, low)[:, None, :]
    )
    if not (valid := may_lead[i] & may_trail[j] & (i != j)).any():
        return None
    i, j = i[valid], j[valid]
    # Against a reference group, being better off is a gap of zero.
    gaps = np.maximum(rate_gap(high[i], low[j], cells.ratio), 0.0)
    best = np.nan_to_num(gaps, nan=-1.0).argmax()
    return float(gaps[best]), int(i[best]), int(j[best])


def binomial_counts(cells: RateCells, predicted: Indices) -> tuple[Floats, Floats]:
    """Each cell's hits and trials, at its effective sample size under weights and people."""
    hits, trials = _weighted_counts(cells, predicted) / cell_design_effects(cells, predicted)
    return hits, trials


def _weighted_counts(cells: RateCells, predicted: Indices) -> tuple[Floats, Floats]:
    weight = cells.weight / cells.weight.max()

    def sums(values: Floats) -> tuple[Floats, Floats]:
        same = np.array_equal(values, cells.weight)
        weighted = cells if same else replace(cells.rows, weight=values).cells(cells.criterion)
        return weighted.fractions(predicted)

    if np.array_equal(weight, weight > 0):
        return sums(weight)
    # A cell may lack its group's few heavy rows by chance, so it allows for three: the most that
    # can be expected where none is seen. A ratio of these powers is near the largest square.
    squares, totals = sums(weight**2), cells.groups.totals
    unseen = divide(totals(weight**4), totals(weight**2)) - divide(sums(weight**4)[1], squares[1])
    return effective_counts(*sums(weight), *squares, 3 * np.nan_to_num(unseen).clip(0))


def whole_counts(cells: RateCells, predicted: Indices) -> NDArray[np.int64]:
    """``binomial_counts`` in whole numbers, with no more trials than it has."""
    hits, trials = binomial_counts(cells, predicted)
    whole = np.floor(trials + 1e-6)
    return np.rint([hits * whole / np.maximum(trials, 0.5), whole]).astype(np.int64)
