"""How far one group is worse off than another in a criterion, with limits for the population.

Each upper limit is wrong with probability at most ``alpha / 2``. The lower limits share that much
among all the pairs, since any one of them could be the cause of a fail.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from skfairdro._utils.types import Floats, Indices
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.score_intervals import group_margins
from skfairdro.metrics._cells import Cells, DistributionCells, RateCells
from skfairdro.metrics._criteria import is_binomial
from skfairdro.metrics._intervals.gaps import whole_counts
from skfairdro.metrics._intervals.proportions import Count, pair_bound
from skfairdro.metrics._intervals.single import clopper_pearson
from skfairdro.metrics._transport import farthest_pair

_MOST_SHARP_GROUPS, _MOST_SHARP_PAIRS = 40, 1500  # a sharp limit takes a search
_COARSE = 32  # steps of that search, which can only raise the limit
_MOST_DISTANCES = 40  # for each group


class Shortfall(NamedTuple):
    """A gap and its limits, as numbers or arrays. They are negative for being better off."""

    gap: Any
    low: Any
    high: Any


class Pairs:
    """The shortfall is the largest over the criterion's statistics: its classes and rates.

    In a statistic that has no direction, the lower value is taken for the worse. This class has no
    limits, as suits estimated groups.
    """

    def __init__(self, audited: AuditInputs, cells: Cells) -> None:
        self.cells, self._audited = cells, audited
        # A class without rows is excused, as it is in the gap.
        self._used = cells.sizes.any(axis=-1) | (len(cells.classes) == 1)
        self._counted = cells.counted[self._used]
        directions = np.broadcast_to(cells.criterion.directions, self._used.shape)
        self._more_is_worse = directions[self._used][:, None] < 0

    def rough(self, worse: Indices, better: Indices) -> Shortfall:
        """For many pairs at once, with limits from each group's own."""
        (lows, highs), (wide_lows, wide_highs) = self._limits
        ends = (self._values, self._values), (wide_lows, wide_highs), (highs, lows)
        return Shortfall(*(np.fmax.reduce(self._each(each, worse, better)) for each in ends))

    def shortfall(self, worse: int, better: int) -> Shortfall:
        """For one pair, with the best limits."""
        return Shortfall(*np.ravel(self.rough(np.array([worse]), np.array([better]))).tolist())

    def unsettled(self, worse: Indices, better: Indices, bound: float) -> int | None:
        """The position of a pair whose upper limit is above ``bound``, if there is one."""
        high = self.rough(worse, better).high
        return None if (high <= bound).all() else int(high.argmax())

    def contenders(self, grid: Indices) -> Indices:
        """The columns of a ``grid`` of groups, by stratum, of which another can fall most short."""
        if grid.shape[1] <= _MOST_SHARP_GROUPS:
            return np.arange(grid.shape[1])
        figures = np.vstack([self._values, *np.vstack(list(self._limits))])[:, grid]
        return np.unique(np.argsort([figures, -figures])[..., :2])

    @cached_property
    def _values(self) -> Floats:
        values = self.cells.values(self._audited.predicted, self._audited.decisions.proba)
        return np.where(self._counted, values[self._used], np.nan)

    @cached_property
    def _limits(self) -> Floats:
        """Each cell's two ends: for the upper limit of a gap, and wider ones for the lower."""
        return np.full((2, 2, *self._counted.shape), np.nan)

    def _sides(self, worse: Any, better: Any) -> Indices:
        """For each statistic, the group whose higher value makes a shortfall, and the other."""
        turned = self._more_is_worse
        return np.array([np.where(turned, worse, better), np.where(turned, better, worse)])

    @np.errstate(divide="ignore", invalid="ignore")
    def _each(self, ends: Any, worse: Any, better: Any) -> Floats:
        """The shortfall in each statistic, with each of its two sides at one of two ``ends``."""
        top, bottom = map(np.take_along_axis, ends, self._sides(worse, better), (1, 1))
        return 1 - bottom / top.clip(0) if self.cells.ratio else top - bottom


class _Shares(Pairs):
    """Binomial rates. Among few groups, the limits are those of each pair's own two counts."""

    cells: RateCells

    def __init__(self, audited: AuditInputs, cells: Cells) -> None:
        super().__init__(audited, cells)
        self._counts = whole_counts(self.cells, audited.predicted)[:, self._used] * self._counted
        sizes = self._counted[:, cells.groups.strata].sum(axis=-1)
        rivals = sizes if cells.groups.reference is None else 1
        n_pairs = int((rivals * (sizes - 1).clip(0)).sum())
        self._sharp = sizes.max() <= _MOST_SHARP_GROUPS and n_pairs <= _MOST_SHARP_PAIRS
        self._sharp &= not cells.rows.people_span_groups  # then no two counts are independent
        self._alpha = audited.alpha / 2
        self._shared_alpha = self._alpha / max(n_pairs if self._sharp else sizes.sum(), 1)

    def shortfall(self, worse: int, better: int) -> Shortfall:
        found, ratio = super().shortfall(worse, better), self.cells.ratio
        if not (counts := self._independent_counts(worse, better)):
            return found
        high = max(pair_bound(top, bottom, self._alpha, ratio) for top, bottom in counts)
        top, bottom = counts[self._each(self._limits[1], worse, better).argmax()]
        back = pair_bound(bottom, top, self._shared_alpha, ratio)
        low = -back if not ratio else -back / (1 - back) if back < 1 else -np.inf
        return Shortfall(found.gap, low, high)

    def unsettled(self, worse: Indices, better: Indices, bound: float) -> int | None:
        if not self._sharp:
            return super().unsettled(worse, better, bound)
        high, options = self.rough(worse, better).high, (self._alpha, self.cells.ratio)
        for at in np.argsort(-high).tolist():
            counts = self._independent_counts(worse[at], better[at])
            doubtful = (each for each in counts if pair_bound(*each, *options, _COARSE) > bound)
            limits = (pair_bound(*each, *options) for each in doubtful) if counts else [high[at]]
            if any(limit > bound for limit in limits):
                return at
        return None

    @cached_property
    def _limits(self) -> Floats:
        hits, trials = self._counts
        return np.array(
            [clopper_pearson(hits, trials, a) for a in (self._alpha, self._shared_alpha)]
        )

    def _independent_counts(self, worse: int, better: int) -> list[tuple[Count, Count]]:
        """The two counts of each statistic; none if a sharp limit does not apply to them."""
        codes, counts = self.cells.groups.codes[[worse, better]], self._counts
        disjoint = ((codes[0] != codes[1]) & (codes >= 0).all(axis=0)).any()
        if not (self._sharp and disjoint and counts[1][:, [worse, better]].all()):
            return []
        return [
            (Count(*counts[:, at, top]), Count(*counts[:, at, bottom]))
            for at, (top, bottom) in enumerate(self._sides(worse, better)[..., 0].T)
        ]


class _Means(Pairs):
    """Means of scores or amounts, whose limits are approximate."""

    @cached_property
    def _margins(self) -> tuple[Floats, Floats]:
        assert self._audited.decisions.proba is not None
        return group_margins(self.cells, self._audited.decisions.proba, self._audited.alpha)

    @cached_property
    def _limits(self) -> Floats:
        means, margins = self._margins
        return np.array([[[means - each], [means + each]] for each in margins])


class _Distances(_Means):
    """Distances between distributions. Of two groups, the one of lower mean is the worse off."""

    def __init__(self, audited: AuditInputs, cells: Cells) -> None:
        super().__init__(audited, cells)
        self._known: dict[tuple[int, ...], float] = {}

    def rough(self, worse: Indices, better: Indices) -> Shortfall:
        """Only the pairs whose means are furthest apart are measured. None is above the gap."""
        means, margins = self._margins
        lead, (up, down) = means[better] - means[worse], margins[:, worse] + margins[:, better]
        counted, sizes = self._counted[0, worse] & self._counted[0, better], lead * np.nan
        order = np.argsort(-lead, kind="stable")
        for at in order[counted[order]][: _MOST_DISTANCES * len(self.cells.groups.strata)]:
            sizes[at] = self._distance(*sorted([worse[at], better[at]]))
        gap = np.where(lead < 0, -sizes, sizes)
        return Shortfall(gap, gap - down, np.where(np.isnan(gap), self._largest, gap) + up)

    def contenders(self, grid: Indices) -> Indices:
        return np.arange(grid.shape[1])

    @cached_property
    def _largest(self) -> float:
        return self.cells.gap(None, self._audited.decisions.proba)

    def _distance(self, *pair: int) -> float:
        cells, proba = self.cells, self._audited.decisions.proba
        assert proba is not None
        if pair not in self._known:
            scores = proba[:, cells.classes[0]]
            self._known[pair] = farthest_pair(cells.groups, pair, scores, cells.weight)[0]
        return self._known[pair]


def pairs_of(audited: AuditInputs, cells: Cells) -> Pairs:
    """The kind that suits ``cells``, which must have two groups to compare."""
    if audited.estimated or (isinstance(cells, RateCells) and not is_binomial(cells.criterion)):
        return Pairs(audited, cells)
    if isinstance(cells, RateCells):
        return _Shares(audited, cells)
    return (_Distances if isinstance(cells, DistributionCells) else _Means)(audited, cells)
