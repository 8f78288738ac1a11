"""The leaves that boxes reach: by walking down trees of any size, or from tables of bit sets."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro._verify.trees.grid import Grid
from skfairdro._verify.trees.nodes import Nodes

Words = NDArray[Any]
_MOST_WORDS = 30_000_000
_CELLS = 2_000_000


@dataclass(frozen=True, eq=False)
class Descent:
    """A box takes both ways where its bins do.

    Past ``most_forks`` such nodes on one path, every leaf further down counts as reached.
    """

    nodes: Nodes
    grid: Grid
    most_forks: int = 6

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
            if (ended := (test < 0) | (forks > self.most_forks)).any():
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


class Masks:
    """A much quicker ``Descent``, with a word for each tree. Bit i stands for its leaf i.

    Row ``p * n + b`` of the table of a column with n bins holds the leaves that the column allows
    in some bin from b to ``b + 2**p - 1``. Its last row, for a missing cell, allows all.
    """

    def __init__(self, nodes: Nodes, grid: Grid) -> None:
        self.nodes, self.grid, self.chunk = nodes, grid, max(1, 50_000 // len(nodes.roots))
        word: Any = np.uint32 if np.diff(nodes.starts).max() <= 32 else np.uint64
        places = np.arange(len(nodes.leaves)) - nodes.starts[nodes.tree[nodes.leaves]]
        self._beneath = nodes.beneath(word(1) << places.astype(word), np.bitwise_or)
        self._all = self._beneath[nodes.roots]
        self._inner = np.flatnonzero(nodes.test >= 0)
        self._sizes = np.array([len(cuts) + 1 for cuts in grid.cuts])
        self._tables = {j: self._table(j) for j in np.unique(grid.column[grid.column >= 0])}

    @staticmethod
    def suit(nodes: Nodes, grid: Grid) -> bool:
        """Whether each tree fits in a word, and the tables in memory."""
        rows = sum((len(cuts) + 1) * (len(cuts) + 1).bit_length() for cuts in grid.cuts)
        counts = np.bincount(grid.column + 1, minlength=len(grid.cuts) + 1)[1:]
        ways = max(count * (len(cuts) + 1) for count, cuts in zip(counts, grid.cuts, strict=True))
        words = max(rows * len(nodes.roots), 3 * ways)
        return bool(np.diff(nodes.starts).max() <= 64 and words <= _MOST_WORDS)

    def state(self, features: Floats, missing: Mask) -> Words:
        """The leaves that each row's fixed and missing cells allow."""
        tests, words = self.nodes.tests, np.tile(self._all, (len(features), 1))
        read = tests.feature[self.nodes.test[self._inner]]
        for feature in range(len(tests.used)):
            mine = tests.of(feature)
            column = self.grid.column[mine[0]]
            rows: Any = slice(None) if column < 0 else np.flatnonzero(missing[:, column])
            if len(values := features[rows, feature]):
                kinds = np.searchsorted(tests.threshold[mine], values) + np.isnan(values)
                kinds = values if (tests.group[mine] >= 0).any() else kinds
                _, first, kind = np.unique(kinds, return_index=True, return_inverse=True)
                ways = tests.go_right(mine, values[first, None])
                words[rows] &= self._allowed(self._inner[read == feature], mine, ways)[kind]
        return words

    def leaf(self, state: Words, bins: Indices) -> Indices:
        words = state.copy()
        for j, table in self._tables.items():
            words &= table.take(bins[:, j], axis=0)
        return self.nodes.starts[:-1] + np.bitwise_count(words - 1)

    def reach(self, state: Words, low: Indices, high: Indices) -> tuple[Indices, Indices]:
        words, power = state.copy(), np.frexp(high - low + 1)[1] - 1
        first, second = power * self._sizes + low, power * self._sizes + high + 1 - (1 << power)
        for j, table in self._tables.items():
            words &= table.take(first[:, j], axis=0) | table.take(second[:, j], axis=0)
        # With no two adjacent bits set, rounding cannot reach the next power of two.
        exponents = (words & ~(words >> 1)).astype(np.float32).view(np.int32) >> 23
        starts = self.nodes.starts[:-1]
        return starts + np.bitwise_count(~words & (words - 1)), (starts - 127) + exponents

    def _table(self, column: int) -> Words:
        size, mine = self._sizes[column], np.flatnonzero(self.grid.column == column)
        bins = np.arange(size).repeat(len(mine))
        ways = self.grid.ways(np.tile(mine, size), bins, bins)[0].reshape(size, -1)
        inner = self._inner[self.grid.column[self.nodes.test[self._inner]] == column]
        tables = [self._allowed(inner, mine, ways)]
        for power in range(int(size).bit_length() - 1):
            tables.append(tables[-1] | np.roll(tables[-1], -(1 << power), axis=0))
        return np.vstack([*tables, self._all])

    def _allowed(self, inner: Indices, tests: Indices, go_right: Mask) -> Words:
        """The leaves that some nodes leave, for each row of ways at their ``tests``."""
        nodes, words = self.nodes, np.tile(self._all, (len(go_right), 1))
        trees, starts = np.unique(nodes.tree[inner], return_index=True)
        left, right = self._beneath[nodes.children[inner].T]
        test, size = np.searchsorted(tests, nodes.test[inner]), max(1, _CELLS // len(inner))
        for start in range(0, len(words), size):
            lost = np.where(go_right[start : start + size, test], left, right)
            words[start : start + size, trees] &= ~np.bitwise_or.reduceat(lost, starts, axis=1)
        return words
