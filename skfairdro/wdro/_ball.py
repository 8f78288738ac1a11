"""The set of shifts that a bound covers, and how to spend its budget on the rows' options."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from skfairdro._utils.types import Floats, Indices

# Keeps sums of costs finite. It undercharges, so a witness drops what only this made affordable.
_LARGEST_COST = 1e200


@dataclass(frozen=True)
class Ball:
    """The distributions within a Wasserstein distance ``radius`` of some weighted rows.

    Moving a row costs ``norm`` of its move in scaled units, plus ``label_cost`` for a change of
    label (for a number, per unit of change). The ``order``-th power mean of the costs is at most
    ``radius``.
    """

    radius: float
    order: float = 1
    norm: float = 2
    label_cost: float = math.inf

    @property
    def labels_move(self) -> bool:
        return self.label_cost < math.inf

    def cost(self, distance: ArrayLike) -> Floats:
        """The share of the budget that moving all the weight by ``distance`` would take."""
        distance = np.asarray(distance, dtype=np.float64)
        if self.order == math.inf:
            return np.where(distance <= self.radius, 0.0, np.inf)
        with np.errstate(over="ignore"):
            cost = np.minimum((distance / self.radius) ** self.order, _LARGEST_COST)
        return np.where(np.isfinite(distance), cost, np.inf)


def knapsack(gains: Floats, costs: Floats, budget: float = 1.0) -> Floats:
    """The share to take of each item, for the most gain within ``budget``.

    Filling by gain per cost solves this linear program exactly, and splits at most one item.
    """
    shares = np.zeros(len(gains))
    useful = np.flatnonzero((gains > 0) & np.isfinite(costs))
    order = useful[np.argsort(costs[useful] / gains[useful], kind="stable")]
    spent = np.cumsum(costs[order])
    n_whole = int(np.searchsorted(spent, budget, side="right"))
    shares[order[:n_whole]] = 1
    if n_whole < len(order):
        left = budget - (spent[n_whole - 1] if n_whole else 0)
        shares[order[n_whole]] = min(left / costs[order[n_whole]], 1)
    return shares


@dataclass(frozen=True)
class Allocation:
    """Row i gives ``share[i]`` of its weight to option ``dear[i]`` and the rest to ``cheap[i]``.

    ``price`` is what one more unit of budget would gain: the solution of the dual.
    """

    cheap: Indices
    dear: Indices
    share: Floats
    price: float


@np.errstate(over="ignore")  # at a high order, price times cost may be infinite
def allocate(values: Floats, costs: Floats, weight: Floats, budget: float = 1.0) -> Allocation:
    """Mix each row's options for the largest weighted value at a weighted cost within ``budget``.

    ``values`` has a row for each row and a column for each option, and ``costs`` broadcasts to
    it. Costs are finite, the first option is free, and an option that a row lacks has the value
    minus infinity. At a given price each row takes the option with the largest value less price
    times cost; the price is bisected, and the two solutions either side of the budget are mixed.
    """
    costs = np.broadcast_to(costs, values.shape)
    everyone = np.arange(len(values))
    dear = values.argmax(axis=1)
    if weight @ costs[everyone, dear] <= budget:
        return Allocation(dear, dear, np.zeros(len(values)), 0.0)
    cheap = np.where(costs > 0, -np.inf, values).argmax(axis=1)
    gains = values - values[everyone, cheap][:, None]
    ratios = np.divide(gains, costs, out=np.zeros(gains.shape), where=costs > 0)
    # Past either price the budget suffices. A move of a hair can make the first one infinite.
    low, high = 0.0, 2 * min(float(ratios.max()), float(weight @ gains.max(axis=1)) / budget)
    undecided, spent = everyone, 0.0  # what the cheap options of the decided rows cost
    for _ in range(200):
        decided = cheap[undecided] == dear[undecided]
        spent += weight[undecided[decided]] @ costs[undecided[decided], cheap[undecided[decided]]]
        undecided = undecided[~decided]
        if high <= low * (1 + 1e-12):
            break
        price = np.sqrt(low) * np.sqrt(high) if low else high / 256
        choice = (gains[undecided] - price * costs[undecided]).argmax(axis=1)
        if spent + weight[undecided] @ costs[undecided, choice] <= budget:
            high, cheap[undecided] = price, choice
        else:
            low, dear[undecided] = price, choice
    extra_gain = weight * (gains[everyone, dear] - gains[everyone, cheap])
    extra_cost = weight * (costs[everyone, dear] - costs[everyone, cheap])
    left = max(budget - weight @ costs[everyone, cheap], 0)
    return Allocation(cheap, dear, knapsack(extra_gain, extra_cost, left), float(high))
