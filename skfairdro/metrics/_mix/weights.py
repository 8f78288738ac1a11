"""The highest rate under weights from ``1 / ratio`` to ``ratio`` with a mean of one.

The proofs are in the manual, under "Another mix of people".
"""

import numpy as np

from skfairdro._utils.types import Floats, Indices
from skfairdro.metrics._cells import divide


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
