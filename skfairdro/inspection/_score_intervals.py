"""Approximate intervals for means, and for gaps between means or between distributions.

A gap's limits add the margins of its two groups, where a normal law would add their squares. That
room is for skewed values, such as losses, whose sample understates their spread.
"""

import numpy as np
from scipy import special

from skfairdro._utils.types import Floats
from skfairdro.metrics._cells import Cells, divide
from skfairdro.metrics._criteria import MeanCriterion
from skfairdro.metrics._intervals import effective_size


def mean_and_margin(values: Floats, weight: Floats, alpha: float) -> tuple[float, float]:
    """A weighted mean and half the width of Student's interval, which is infinite for one row."""
    if not len(values):
        return np.nan, np.nan
    mean, size = float(np.average(values, weights=weight)), effective_size(weight)
    if size < 2:
        return mean, np.inf
    spread = max(np.average((values - mean) ** 2, weights=each) for each in (weight, weight**2))
    return mean, float(special.stdtrit(size - 1, 1 - alpha / 2) * np.sqrt(spread / (size - 1)))


def distribution_margin(values: Floats, weight: Floats, alpha: float) -> float:
    """How far, in 1-Wasserstein distance, a sample may lie from its population.

    It is the area of the band that gives each point of the distribution function its own interval.
    """
    if (size := effective_size(weight)) < 2:
        return np.inf
    order = np.argsort(values)
    below, squares = (np.cumsum(each[order] / each.sum())[:-1] for each in (weight, weight**2))
    spread = np.maximum(below * (1 - below), (1 - below) ** 2 * squares + below**2 * (1 - squares))
    area = np.sqrt(spread.clip(0) / (size - 1)) @ np.diff(values[order])
    return float(special.stdtrit(size - 1, 1 - alpha / 2) * area)


def effective_sizes(cells: Cells) -> Floats:
    """Kish's size of each group."""
    total, squares = (cells.groups.totals(cells.weight**k) for k in (1, 2))
    return np.nan_to_num(divide(total**2, squares))


def score_gap_interval(
    cells: Cells, proba: Floats, gap: float, alpha: float
) -> tuple[float, float]:
    """Limits on the population's ``gap`` in a criterion on scores, among the counted groups."""
    counted, criterion = cells.counted[0, 0], cells.criterion
    strata = [among for s in cells.groups.strata if len(among := s[counted[s]]) >= 2]
    members = {int(g): cells.groups.rows_of(g) for g in np.flatnonzero(counted)}
    # The upper limit needs only the worst pair's margins to be right, and the lower needs all.
    levels = alpha / 2, alpha / 2 / len(members)
    means, margins = np.zeros(len(counted)), np.zeros((2, len(counted)))
    if not isinstance(criterion, MeanCriterion):
        scores = proba[:, cells.classes[0]]
        for g, rows in members.items():
            margins[:, g] = [
                distribution_margin(scores[rows], cells.weight[rows], a) for a in levels
            ]
        up, down = (max(np.sort(each[s])[-2:].sum() for s in strata) for each in margins)
        return max(gap - down, 0.0), gap + up
    values = criterion.row_values(cells.y if cells.rows.y is None else cells.rows.y, proba)
    for g, rows in members.items():
        for k, level in enumerate(levels):
            means[g], margins[k, g] = mean_and_margin(values[rows], cells.weight[rows], level)
    may_lead, may_trail = cells.ends[:, 0]

    def widest(tops: Floats, bottoms: Floats) -> float:
        found = 0.0
        for stratum in strata:
            high, low = stratum[may_lead[stratum]], stratum[may_trail[stratum]]
            high, low = high[np.argsort(-tops[high])[:2]], low[np.argsort(bottoms[low])[:2]]
            found = max([found, *(tops[i] - bottoms[j] for i in high for j in low if i != j)])
        return float(found)

    up, down = margins
    return widest(means - down, means + down), widest(means + up, means - up)
