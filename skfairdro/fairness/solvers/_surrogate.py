"""A bound on a criterion's gap, as differentiable constraints, at most two for each cell.

Values lie within ``bound`` of each other exactly when they lie within ``bound / 2`` of a centre, so
no pairs of groups are needed. Two groups give the usual ``a - b - bound`` and ``b - a - bound``.
With more, a cell's constraints are scaled by the root of its share of the rows, which leaves the
feasible set alone and lets one step size serve any number of groups.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from skfairdro._models.predictions import decide
from skfairdro._utils.types import Floats, Indices
from skfairdro.metrics._cells import Cells, DistributionCells, MeanCells, Pullback, RateCells

_SAMPLE_ROWS = 512
_MIN_ROWS = 32
_TRACKING_RATE = 0.1
_N_BINS = 20
_TINY = 1e-12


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
    """Samples with equally many rows of each stratum, weighted to estimate each group's means.

    A stratum is a group, or one label within it if the rates depend on labels.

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
        self._plans: dict[int, Callable[..., StratifiedBatch]] = {}
        self.n_strata = len(self._first)

    def draw(self, size: int, rng: np.random.Generator) -> StratifiedBatch:
        """A sample with at most ``size`` rows of each stratum."""
        if size not in self._plans:
            self._plans[size] = self._plan(size)
        return self._plans[size](rng)

    def _plan(self, size: int) -> Callable[..., StratifiedBatch]:
        """A way to draw samples of one size, with all that they share worked out once."""
        counts = np.minimum(self._size, size)
        stratum = np.repeat(np.arange(self.n_strata), counts)
        position = np.arange(len(stratum)) + (self._first - counts.cumsum() + counts)[stratum]
        drawn = np.flatnonzero(self._size[stratum] > size)
        weight, group, source = self._weight[position], self._group[stratum], stratum[drawn]
        weight[drawn] = self._mass[source] / size
        starts = np.flatnonzero(np.diff(group, prepend=-1))
        fixed, last = self._rows[position], (self._first + self._size - 1)[source]
        low = self._cumulative[self._first[source]]
        width = self._cumulative[last + 1] - low

        def draw(rng: np.random.Generator) -> StratifiedBatch:
            points, rows = low + width * rng.random(len(low)), fixed.copy()
            if self._uniform:
                found = points.astype(np.intp)
            else:
                found = self._cumulative.searchsorted(points, side="right") - 1
            rows[drawn] = self._rows[np.minimum(found, last)]
            return StratifiedBatch(rows, weight, group, starts)

        return draw


class Surrogate:
    """The constraints for one comparable criterion. Arrays are (groups, statistics)."""

    def __init__(self, cells: Cells, bound: float, size: int | str, hard: bool) -> None:
        self.cells, self.bound = cells, bound / cells.unit
        counted = cells.counted.reshape(-1, cells.groups.n_groups).T
        counted = counted & (counted.sum(axis=0) >= 2)
        groups = np.flatnonzero(counted.any(axis=1))
        self.counted = counted = counted[groups]
        self.sampler = Sampler(cells, groups)
        self._transport, self._hard = isinstance(cells, DistributionCells), hard
        automatic = max(_SAMPLE_ROWS // self.sampler.n_strata, _MIN_ROWS)
        # Sampling noise inflates a distance between distributions, so that needs more rows.
        self.size = automatic * (4 if self._transport else 1) if size == "auto" else int(size)

        self._many = many = counted.sum(axis=0) > 2
        sizes = np.where(many, cells.sizes.reshape(counted.shape[1], -1).T[groups], 1) * counted
        self._share = sizes / np.maximum(sizes.sum(axis=0), 1)
        self._scale = np.where(many, np.sqrt(self._share), counted)
        self._kept = np.stack([counted, counted & many])  # above the centre, and below it
        if self._transport:
            self._scale *= cells.unit / cells.rows.link.scale  # a regressor's scores are squeezed
            self._kept[1] = False
            self._kept[0, 1] = many  # with two groups, both constraints would be the same
        titles = cells.groups.spelled(str)  # as in the keys of saved multipliers
        self.keys = [
            f"{cells.criterion.name} {side} {statistic} {titles[groups[group]]}"
            for side, group, statistic in np.argwhere(self._kept).tolist()
        ]

    def evaluate(
        self, sample: StratifiedBatch, logits: Floats, cut: float, running: Floats
    ) -> tuple[Floats, Pullback]:
        """The constraints' values, and the map from their weights to a gradient in the logits.

        ``running``, shaped like ``counted``, is a moving average of each cell's deviation from the
        mean. It places the centre, and is then updated in place.
        """
        found = STATISTICS[type(self.cells)](self.cells, sample, logits, cut, self._hard)
        return self._distances(*found) if self._transport else self._spreads(*found, running)

    def _spreads(
        self, values: Floats, to_logits: Pullback, running: Floats
    ) -> tuple[Floats, Pullback]:
        # For a ratio, the band around the centre is in proportion to the centre.
        fixed, relative = (
            (0, 2 * self.bound / (2 - self.bound)) if self.cells.ratio else (self.bound, 0)
        )
        centre = mean = (self._share * values).sum(axis=0)
        if self._many.any():
            # The mean is inside the band, so zero is a harmless value for cells that do not count.
            midrange = (running.max(axis=0) + running.min(axis=0)) / 2
            limit = (fixed + relative * mean) / 2
            centre = mean + self._many * midrange.clip(-limit, limit)
            running += _TRACKING_RATE * ((values - mean) * self.counted - running)
        deviation, width = 2 * (values - centre), fixed + relative * centre

        def pullback(weights: Floats) -> Floats:
            sides = np.zeros(self._kept.shape)
            sides[self._kept] = weights
            above, below = sides * self._scale
            in_values = 2 * (above - below)
            in_centre = (in_values + relative * (above + below)).sum(axis=0)
            return to_logits(in_values - self._share * in_centre)

        return (self._scale * (np.array([deviation, -deviation]) - width))[self._kept], pullback

    def _distances(self, areas: Floats, to_logits: Pullback) -> tuple[Floats, Pullback]:
        """Each group within ``bound / 2`` of the mixture: exact for two groups, else sufficient.

        It can then be stricter than the bound by up to a factor of two.
        """
        deviation = areas - (self._share * areas).sum(axis=0)
        distance = 2 * np.abs(deviation).sum(axis=1, keepdims=True)

        def pullback(weights: Floats) -> Floats:
            by_group = np.zeros(self._scale.shape)
            by_group[self._kept[0]] = weights
            in_deviation = 2 * by_group * self._scale * np.sign(deviation)
            return to_logits(in_deviation - self._share * in_deviation.sum(axis=0))

        return (self._scale * (distance - self.bound))[self._kept[0]], pullback


def rates(
    cells: RateCells, sample: StratifiedBatch, logits: Floats, cut: float, hard: bool
) -> tuple[Floats, Pullback]:
    """Each rate of each class; with ``hard``, that of the decisions wherever it is defined."""
    y, weight = cells.y[sample.rows], sample.weight[:, None]
    base, slope = cells.by_true_class.take(y, axis=2) * weight[..., None]

    def fraction(predicted: NDArray) -> Floats:
        return np.add.reduceat(base + slope * predicted[..., None], sample.starts, axis=1)

    @cache
    def smoothed() -> tuple[Floats, Floats, Pullback]:
        scores, to_logits = cells.row_scores(sample.rows, logits, cut)
        numerator, denominator = fraction(scores)
        denominator = np.maximum(denominator, _TINY)
        return numerator / denominator, denominator, to_logits

    def pullback(gradient: Floats) -> Floats:
        values, denominator, to_logits = smoothed()
        above = gradient.reshape(values.shape) / denominator
        by_row = np.array([above, -above * values]).take(sample.group, axis=1)
        return to_logits(np.einsum("picr,picr->ic", slope, by_row))

    if not hard:
        return smoothed()[0].reshape(len(sample.starts), -1), pullback
    numerator, denominator = fraction(decide(logits, cut)[:, None] == cells.targets(y))
    values = numerator / np.maximum(denominator, _TINY)
    if denominator.min() < _TINY:
        values = np.where(denominator < _TINY, smoothed()[0], values)
    return values.reshape(len(values), -1), pullback


def means(
    cells: Cells, sample: StratifiedBatch, logits: Floats, cut: float, hard: bool
) -> tuple[Floats, Pullback]:
    """The mean of the criterion's row values."""
    scores, to_logits = cells.row_scores(sample.rows, logits, cut)
    weight = sample.weight[:, None]
    return sample.totals(weight * scores), lambda by: to_logits(by[sample.group] * weight)


def distributions(
    cells: Cells, sample: StratifiedBatch, logits: Floats, cut: float, hard: bool
) -> tuple[Floats, Pullback]:
    """The area under the survival function of the probabilities, in each of some equal bins.

    The 1-norm between two groups' areas is their Wasserstein distance, less what cancels where the
    two functions cross inside a bin.
    """
    scores, to_logits = cells.row_scores(sample.rows, logits, cut)
    areas = (scores - np.arange(_N_BINS) / _N_BINS).clip(0, 1 / _N_BINS)

    def pullback(gradient: Floats) -> Floats:
        bins = np.nan_to_num(scores * _N_BINS).clip(0, _N_BINS - 1).astype(np.intp)
        return to_logits(gradient[sample.group[:, None], bins] * sample.weight[:, None])

    return sample.totals(sample.weight[:, None] * areas), pullback


# Each gives values by group and statistic, and turns a gradient in those into one in the logits.
STATISTICS: dict[type[Cells], Callable[..., tuple[Floats, Pullback]]] = {
    RateCells: rates,
    MeanCells: means,
    DistributionCells: distributions,
}
