"""The leaves that boxes reach, from tables of bit sets: one word for each tree of few leaves."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro._verify.trees.grid import Grid
from skfairdro._verify.trees.nodes import Nodes

Words = NDArray[Any]
_MOST_WORDS = 30_000_000
_CELLS = 2_000_000


class Masks:
    """Has the methods of ``Descent``, and is much quicker. Bit i stands for a tree's leaf i.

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
