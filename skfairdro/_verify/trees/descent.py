"""The leaves that boxes reach, by walking down trees of any size."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro._verify.trees.grid import Grid
from skfairdro._verify.trees.nodes import Nodes

_MOST_FORKS = 6


@dataclass(frozen=True, eq=False)
class Descent:
    """A box takes both ways where its bins do.

    Past ``_MOST_FORKS`` such nodes on one path, every leaf further down counts as reached.
    """

    nodes: Nodes
    grid: Grid

    @property
    def chunk(self) -> int:
        """How many boxes to take at a time."""
        return max(1, 20_000 // len(self.nodes.roots))

    def state(self, features: Floats, missing: Mask) -> NDArray[Any]:
        """What to keep of rows that have these features, and these moving cells missing."""
        return features

    def leaf(self, state: NDArray[Any], bins: Indices) -> Indices:
        """The leaf of each point in each tree."""
        return self.reach(state, bins, bins)[0]

    def reach(self, state: NDArray[Any], low: Indices, high: Indices) -> tuple[Indices, Indices]:
        """For each box and tree, two leaves between which lie all that the box reaches."""
        nodes, grid, n_trees = self.nodes, self.grid, len(self.nodes.roots)
        box, node = np.arange(len(low)).repeat(n_trees), np.tile(nodes.roots, len(low))
        least, most = np.full(len(box), len(nodes.leaves)), np.full(len(box), -1)
        forks = np.zeros(len(box), dtype=np.int8)
        while len(box):
            test = nodes.test[node]
            if (ended := (test < 0) | (forks > _MOST_FORKS)).any():
                at, last = box[ended] * n_trees, node[ended]
                at += nodes.tree[last]
                np.minimum.at(least, at, self._extremes[0][last])
                np.maximum.at(most, at, self._extremes[1][last])
                box, node, forks, test = box[~ended], node[~ended], forks[~ended], test[~ended]
            column = grid.column[test]
            cell = box * low.shape[1] + column
            first = low.take(cell)
            right, both = grid.ways(test, first, high.take(cell))
            if len(fixed := np.flatnonzero((column < 0) | (first < 0))):
                values = state[box[fixed], nodes.tests.feature[test[fixed]]]
                right[fixed], both[fixed] = nodes.tests.go_right(test[fixed], values), False
            forks += both
            side, forked = 2 * node + right, np.flatnonzero(both)
            node = nodes.children.take(np.append(side, side[forked] ^ 1))
            box, forks = np.append(box, box[forked]), np.append(forks, forks[forked])
        return least.reshape(-1, n_trees), most.reshape(-1, n_trees)

    @cached_property
    def _extremes(self) -> tuple[Indices, Indices]:
        numbers = np.arange(len(self.nodes.leaves))
        return self.nodes.beneath(numbers, np.minimum), self.nodes.beneath(numbers, np.maximum)
