"""Approximate intervals for means, and for gaps between means or between distributions.

Amounts such as losses and claims are skewed, and a small group that happens to lack its large
values looks both low and precise. So a gap's limits add the margins of its two groups, where a
normal law would add their squares, and ``_cautions`` widens each margin. Adding them also holds
if a person has rows in both groups.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse, special

from skfairdro._utils.types import Floats, Indices
from skfairdro.metrics._cells import Cells, divide
from skfairdro.metrics._criteria import MeanCriterion
from skfairdro.metrics._intervals.gaps import widest_pair
from skfairdro.metrics._intervals.single import effective_size, mean_and_margin

_FEWEST = 10  # people; fewer can all be equal by chance, and then show no spread at all


def distribution_margin(
    values: Floats, weight: Floats, alpha: float, people: Indices | None = None
) -> float:
    """How far, in 1-Wasserstein distance, a sample may lie from its population.

    It is the area of the band that gives each point of the distribution function its own interval.
    The band is widest if all the rows of one of the ``people`` agree, and it is drawn so.
    """
    if (size := effective_size(weight, people)) < 2:
        return np.inf
    order, whole = np.argsort(values), weight
    if people is not None:
        whole = np.bincount(people, weight).astype(np.float64)[people]
    below, squares = (np.cumsum(w[order] / w.sum())[:-1] for w in (weight, weight * whole))
    spread = np.maximum(below * (1 - below), (1 - below) ** 2 * squares + below**2 * (1 - squares))
    area = np.sqrt(spread.clip(0) / (size - 1)) @ np.diff(values[order])
    return float(special.stdtrit(size - 1, 1 - alpha / 2) * area)


def effective_sizes(cells: Cells) -> Floats:
    """Kish's size of each group, in people."""
    total, squares = (cells.groups.totals(cells.weight**k) for k in (1, 2))
    if (people := cells.rows.people) is not None:
        by_person = sparse.csr_array((cells.weight, (np.arange(len(people)), people)))
        squares = ((cells.groups.members() @ by_person) ** 2).sum(axis=1)
    return np.nan_to_num(divide(total**2, squares))


def group_margins(cells: Cells, proba: Floats, alpha: float) -> tuple[Floats, Floats]:
    """Each group's mean, and its two margins: in a gap's upper limit, and in its lower limit."""
    counted, (values, _) = cells.counted[0, 0], cells.row_terms((0, 0), None, proba)
    members = {g: cells.groups.rows_of(g) for g in np.flatnonzero(counted).tolist()}
    # The upper limit needs only the worst pair's margins to be right, and the lower needs all.
    levels = alpha / 2, alpha / 2 / len(members)
    means, margins = np.zeros(len(counted)), np.full((2, len(counted)), np.inf)
    people = {g: _numbered(cells.rows.people, rows) for g, rows in members.items()}
    samples = {g: (values[rows], cells.weight[rows]) for g, rows in members.items()}
    by_person = {g: _by_person(*sample, people[g]) for g, sample in samples.items()}
    sums = np.array([_moments(*sample) for sample in by_person.values()])
    for k, level in enumerate(levels):
        for g, (least, factor) in zip(members, _cautions(sums, level), strict=True):
            means[g], margin = mean_and_margin(*by_person[g], level)
            if not isinstance(cells.criterion, MeanCriterion):
                margin = distribution_margin(*samples[g], level, people[g])
            margins[k, g] = max(margin, least) * factor
    margins[1, np.flatnonzero(counted)[sums[:, 3] < _FEWEST]] = np.inf
    return means, margins


def score_gap_interval(
    cells: Cells, proba: Floats, gap: float, alpha: float
) -> tuple[float, float]:
    """Limits on the population's ``gap`` in a criterion on scores, among the counted groups."""
    means, (up, down) = group_margins(cells, proba, alpha)
    if isinstance(cells.criterion, MeanCriterion):
        pairs = (widest_pair(cells, (0, 0), means + each, means - each) for each in (-down, up))
        low, high = (pair[0] if pair else 0.0 for pair in pairs)
        return low, high
    strata = [among for s in cells.groups.strata if len(among := s[cells.counted[0, 0, s]]) >= 2]
    above, below = (max(np.sort(each[s])[-2:].sum() for s in strata) for each in (up, down))
    return max(gap - below, 0.0), gap + above


def margin_of_part(
    values: Floats, weight: Floats, people: Indices | None
) -> Callable[[Any, float], float]:
    """A function from some of the rows and an ``alpha`` to the cautious margin of their mean."""
    everyone = _moments(*_by_person(values, weight, _numbered(people, slice(None))))

    def margin(rows: Any, alpha: float) -> float:
        sample = _by_person(values[rows], weight[rows], _numbered(people, rows))
        if (own := _moments(*sample))[3] < _FEWEST:
            return np.inf
        least, factor = _cautions(np.array([own, everyone]), alpha)[0]
        return float(max(mean_and_margin(*sample, alpha)[1], least) * factor)

    return margin


def _numbered(people: Indices | None, rows: Any) -> Indices | None:
    """The people of some ``rows``, counted from 0."""
    return None if people is None else np.unique(people[rows], return_inverse=True)[1]


def _by_person(values: Floats, weight: Floats, people: Indices | None) -> tuple[Any, Any]:
    """Each person's mean and weight. They are independent, and have the mean of the rows."""
    if people is None:
        return values, weight
    totals = np.bincount(people, weight)
    return np.bincount(people, weight * values) / totals, totals


def _cautions(sums: Floats, alpha: float) -> Floats:
    """From each group's ``_moments``, its least margin and a factor on that.

    The first is the margin at the spread within all groups. The second is the Cornish-Fisher term
    of Student's statistic, at the group's own skewness or that of all, whichever is larger.
    """
    total, second, third = np.vstack([sums[:, :3], sums[:, :3].sum(axis=0)]).T
    skewness = np.nan_to_num(divide(np.abs(third) / total, (second / total) ** 1.5))
    z, roots = -special.ndtri(alpha / 2), np.sqrt(sums[:, 3])
    factors = 1 + skewness[:-1].clip(skewness[-1]) * (2 * z**2 + 1) / (6 * z * roots)
    return np.column_stack([z * np.sqrt(second[-1] / total[-1]) / roots, factors])


def _moments(values: Floats, weight: Floats) -> tuple[float, float, float, float]:
    """The total weight, the weighted sums of squared and cubed deviations, and Kish's size."""
    deviations = values - np.average(values, weights=weight)
    squares = weight * deviations**2
    return weight.sum(), squares.sum(), float(squares @ deviations), effective_size(weight)
