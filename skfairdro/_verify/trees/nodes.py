"""All the nodes of an ensemble in flat arrays, and the distinct tests that they make."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro._verify.trees.ensemble import Tree

_CODES = 2**31


@dataclass(frozen=True, eq=False)
class Tests:
    """The distinct tests, in order of feature and threshold; see ``Tree``.

    ``feature`` is a position in ``used``, the features that any test reads. A test of categories
    has a ``group`` of at least 0, and ``members`` holds ``group * _CODES + code`` for each code.
    """

    used: Indices
    feature: Indices
    threshold: Floats
    missing_left: Mask
    group: Indices
    members: Indices

    def __len__(self) -> int:
        return len(self.feature)

    def of(self, feature: int) -> Indices:
        return np.arange(*np.searchsorted(self.feature, [feature, feature + 1]))

    def go_right(self, tests: Indices, values: Floats) -> Mask:
        """The way of ``values`` at ``tests``; the two are broadcast together."""
        left = values <= self.threshold[tests]
        if len(self.members) > 1 and (coded := self.group[tests] >= 0).any():
            valid = (values > -1) & (values < _CODES)
            keys = self.group[tests] * _CODES + np.where(valid, values, 0).astype(np.int64)
            listed = self.members[np.searchsorted(self.members, keys)] == keys
            left = np.where(coded, valid & listed, left)
        return ~np.where(np.isnan(values), self.missing_left[tests], left)


@dataclass(frozen=True, eq=False)
class Nodes:
    """Nodes have two ``children`` and a ``test``, which is -1 at a leaf.

    ``levels`` lists the inner nodes by depth. Leaves have numbers of their own, in order of tree
    and then of value: tree t has those from ``starts[t]``, and ``leaves`` are their nodes.
    """

    tests: Tests
    test: Indices
    children: Indices
    parent: Indices
    depth: Indices
    tree: Indices
    roots: Indices
    levels: list[Indices]
    leaves: Indices
    starts: Indices

    @classmethod
    def of(cls, trees: Sequence[Tree]) -> "Nodes":
        sizes = [len(tree.left) for tree in trees]
        roots, tree = np.cumsum([0, *sizes[:-1]]), np.repeat(np.arange(len(trees)), sizes)
        children = np.column_stack([joined(trees, "left"), joined(trees, "right")])
        is_leaf = children[:, 0] < 0
        children += roots[tree, None]
        parent, depth = np.full((2, len(tree)), -1)
        levels: list[Indices] = []
        level = roots
        while len(level):  # nodes that were pruned are never reached
            depth[level] = len(levels)
            levels.append(inner := level[~is_leaf[level]])
            parent[level := children[inner].ravel()] = inner.repeat(2)
        leaves = np.flatnonzero(is_leaf & (depth >= 0))
        leaves = leaves[np.lexsort([joined(trees, "value")[leaves], tree[leaves]])]
        starts = np.searchsorted(tree[leaves], np.arange(len(trees) + 1))
        tests, test = _distinct_tests(trees, roots, np.concatenate(levels))
        return cls(tests, test, children, parent, depth, tree, roots, levels, leaves, starts)

    def beneath(self, of_leaves: NDArray[Any], combine: np.ufunc) -> NDArray[Any]:
        """For each node, the numbers of the leaves beneath it, combined."""
        result = np.zeros(len(self.test), of_leaves.dtype)
        result[self.leaves] = of_leaves
        for level in reversed(self.levels):
            result[level] = combine(*result[self.children[level].T])
        return result

    def parting(self, leaves: Indices, others: Indices) -> Indices:
        """The node at which the paths to two leaves of one tree part."""
        a, b = self.leaves[leaves], self.leaves[others]
        while len(apart := np.flatnonzero(a != b)):
            rise = self.depth[a[apart]] - self.depth[b[apart]]
            for side, deeper in ((a, apart[rise >= 0]), (b, apart[rise <= 0])):
                side[deeper] = self.parent[side[deeper]]
        return a


def joined(trees: Sequence[Tree], name: str) -> NDArray[Any]:
    return np.concatenate([getattr(tree, name) for tree in trees])


def _distinct_tests(trees: Sequence[Tree], roots: Indices, inner: Indices) -> tuple[Tests, Indices]:
    """The tests of the ``inner`` nodes, and each node's position among them."""
    feature, threshold, missing_left = (
        joined(trees, name) for name in ("feature", "threshold", "missing_left")
    )
    test, group = np.full((2, len(feature)), -1)
    members: list[Any] = []
    for root, tree in zip(roots, trees, strict=True):
        for node, codes in tree.categories.items():
            group[root + node], threshold[root + node] = len(members), -np.inf
            members.append(len(members) * _CODES + np.sort(codes).astype(np.int64))
    parts = group, missing_left, threshold, feature
    inner = inner[np.lexsort([part[inner] for part in parts])]
    new = np.ones(len(inner), dtype=bool)
    new[1:] = np.any([part[inner[1:]] != part[inner[:-1]] for part in parts], axis=0)
    test[inner], first = np.cumsum(new) - 1, inner[new]
    used, position = np.unique(feature[first], return_inverse=True)
    listed = np.concatenate([*members, [np.iinfo(np.int64).max]])
    return Tests(used, position, threshold[first], missing_left[first], group[first], listed), test
