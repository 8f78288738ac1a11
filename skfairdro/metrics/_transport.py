"""The largest 1-Wasserstein distance between the scores of two groups."""

from collections.abc import Iterable

import numpy as np
from scipy.stats import wasserstein_distance

from skfairdro._data.groups.membership import Groups
from skfairdro._utils.types import Array, Floats

Distribution = tuple[Floats, Floats]  # values, and their weights


def farthest_pair(
    groups: Groups, among: Iterable[int], scores: Array, weight: Array
) -> tuple[float, int, int]:
    """The exact largest distance between two of the groups ``among``, and those two groups.

    By the triangle inequality no pair is further apart than the sum of its distances to a common
    centre, which rules out most pairs when there are many groups.
    """

    def distribution(group: int) -> Distribution:
        rows = groups.rows_of(group)
        return scores[rows], weight[rows]

    order = [int(group) for group in among]
    reach = dict.fromkeys(order, np.inf)
    if len(order) > 3:
        some = np.concatenate([distribution(group)[0] for group in order[:32]])
        centre = np.quantile(some, (np.arange(256) + 0.5) / 256), np.full(256, 1 / 256)
        reach = {group: _distance(distribution(group), centre) for group in order}
        order.sort(key=lambda group: -reach[group])
    best = (0.0, order[0], order[1])
    for i, first in enumerate(order[:-1]):
        if reach[first] + reach[order[i + 1]] <= best[0]:
            break
        own = distribution(first)
        for second in order[i + 1 :]:
            if reach[first] + reach[second] <= best[0]:
                break
            best = max(best, (_distance(own, distribution(second)), first, second))
    return best


def _distance(first: Distribution, second: Distribution) -> float:
    return float(wasserstein_distance(first[0], second[0], first[1], second[1]))
