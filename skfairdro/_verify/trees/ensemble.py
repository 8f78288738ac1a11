"""The one form in which every library's trees are read: sums of trees, and a link to the outputs.

The outputs are as ``BlackBox`` gives them. Each link allows for the model's own rounding, in a type
whose machine epsilon is ``eps``.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit

from skfairdro._data.columns import numbers
from skfairdro._data.containers import as_table, container_of
from skfairdro._utils.types import Array, Floats, Indices, Mask
from skfairdro._verify.model import Uncertifiable

DOUBLE, SINGLE = float(np.finfo(np.float64).eps), float(np.finfo(np.float32).eps)
MOST_NODES = 10_000_000
ABSENT = (0.0, 0.0)
"""The ``blank`` of a model that takes an absent sparse cell for missing, and a stored 0 for 0."""
_CODES = 2**31


@dataclass(frozen=True)
class TreeLink:
    """The outputs are the sums: a regressor's prediction, or a margin for each of many classes."""

    eps: float = DOUBLE

    def outputs(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """The least and greatest value of each output, for sums from ``low`` to ``high``."""
        return low, high

    def bound(self, low: Floats, high: Floats, directions: Floats) -> Floats:
        """At least ``directions[i] . outputs`` for all sums from ``low[i]`` to ``high[i]``."""
        least, most = self.outputs(low, high)
        ends = np.where(directions > 0, most, np.where(directions < 0, least, 0))
        return (directions * ends).sum(axis=1)

    def _log(self, probabilities: Floats, side: int) -> Floats:
        """The clipped logarithm, rounded up or down."""
        logs = np.log(probabilities.clip(self.eps, None))
        return logs + side * 4 * DOUBLE * (1 + np.abs(logs))


@dataclass(frozen=True)
class Mean(TreeLink):
    """A regressor predicts an increasing, positive function of the sum."""

    function: Callable[[Floats], Floats] = np.exp

    @np.errstate(over="ignore")
    def outputs(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        slack, tiny = 4 * self.eps, float(np.finfo(np.float32).tiny)
        return self.function(low) * (1 - slack) - tiny, self.function(high) * (1 + slack) + tiny


class Margin(TreeLink):
    """The sum is the lead of the second of two classes."""

    def outputs(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        zeros = np.zeros_like(low)
        return np.hstack([zeros, self._lead(low, -1)]), np.hstack([zeros, self._lead(high, 1)])

    def _lead(self, sums: Floats, side: int) -> Floats:
        return sums + side * 4 * self.eps  # a lead that is smaller may not win the decision


class Sigmoid(Margin):
    """The sum is the logit of the second class. The first has one less its probability."""

    def _lead(self, sums: Floats, side: int) -> Floats:
        slack = side * self.eps
        second, first = expit(sums) * (1 + 4 * slack), expit(-sums) * (1 - 6 * slack) - slack
        return self._log(second, side) - self._log(first, -side)


@dataclass(frozen=True)
class Share(Margin):
    """The sum is the second class's probability. The first's is the rest, give or take ``gap``."""

    gap: float = 0.0

    def _lead(self, sums: Floats, side: int) -> Floats:
        return self._log(sums, side) - self._log(1 - sums - side * self.gap, -side)


class Shares(TreeLink):
    """Each sum is the probability of one of many classes."""

    def outputs(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        return self._log(low, -1), self._log(high, 1)


class Softmax(TreeLink):
    """Each sum is the logit of one of many classes."""

    def outputs(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        slack, floor = self._slack(low, high), np.log(self.eps)
        least = low - np.logaddexp(low, _of_others(high)) - slack
        most = high - np.logaddexp(high, _of_others(low)) + slack
        return np.maximum(least, floor - slack), np.maximum(most, floor + slack)

    def bound(self, low: Floats, high: Floats, directions: Floats) -> Floats:
        # Between two classes the normaliser cancels, unless the one that is added is clipped.
        added, taken, at = directions.argmax(axis=1), directions.argmin(axis=1), np.arange(len(low))
        clipped = np.log(self.eps) - self.outputs(low, high)[0][at, taken]
        lead = np.maximum(high[at, added] - low[at, taken], clipped)
        lead += 2 * self._slack(low, high)[:, 0]
        identity = np.eye(low.shape[1])
        is_pair = (directions == identity[added] - identity[taken]).all(axis=1) & (added != taken)
        return np.minimum(super().bound(low, high, directions), np.where(is_pair, lead, np.inf))

    def _slack(self, low: Floats, high: Floats) -> Floats:
        largest = np.maximum(np.abs(low), np.abs(high)).max(axis=1, keepdims=True)
        return (self.eps + 4 * DOUBLE) * (low.shape[1] + 8 + 2 * largest) + 64 * DOUBLE


def _of_others(logits: Floats) -> Floats:
    """For each column, the logarithm of the sum of the exponentials of the other columns."""
    padded = np.pad(logits, [(0, 0), (1, 1)], constant_values=-np.inf)
    before = np.logaddexp.accumulate(padded, axis=1)[:, :-2]
    return np.logaddexp(before, np.logaddexp.accumulate(padded[:, ::-1], axis=1)[:, -3::-1])


def class_link(n_channels: int, probability: bool, eps: float = DOUBLE) -> TreeLink:
    """The link of a boosted classifier, to its probabilities or to its margins."""
    if n_channels == 1:
        return Sigmoid(eps) if probability else Margin(eps)
    return Softmax(eps) if probability else TreeLink(eps)


@dataclass(frozen=True, eq=False)
class Tree:
    """Arrays by node. Node 0 is the root, and ``left`` is negative at a leaf.

    A row goes left if its ``feature`` is at most ``threshold``; or at a node in ``categories``,
    if the feature's integer part is listed there; or if it is NaN, where ``missing_left``. The
    ``value`` of its leaf is added to the sum that is numbered ``channel``.
    """

    left: Indices
    right: Indices
    feature: Indices
    threshold: Floats
    missing_left: Mask
    value: Floats
    channel: int = 0
    categories: Mapping[int, Indices] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Sums of ``trees`` that start at ``offset``, give or take ``error``, and then pass ``link``.

    ``encode`` makes the trees' features from the model's inputs, column for column. A numeric
    feature does not decrease with its input, but may be NaN for inputs in the closed range
    ``blank``, which the model takes for missing. ``levels`` has those that ``encode`` makes codes
    of, by input, or None where it takes the codes of the input's own dtype.
    """

    trees: Sequence[Tree]
    link: TreeLink
    offset: Floats
    encode: Callable[[Any], Floats]
    error: float = 0.0
    blank: tuple[float, float] | None = None
    levels: Mapping[int, Any] = field(default_factory=dict)


def reject(model: object, cause: str) -> NoReturn:
    raise Uncertifiable(f"{type(model).__name__} {cause}")


def is_exactly(model: object, *kinds: type) -> bool:
    """Whether ``model`` is of one of these types. A subclass of one is refused."""
    if type(model) not in kinds and isinstance(model, kinds):
        parent = next(kind for kind in type(model).__mro__ if kind in kinds).__name__
        reject(model, f"is a subclass of {parent}, so it may predict in a way of its own.")
    return type(model) in kinds


def check_size(model: object, n_nodes: int) -> None:
    if n_nodes > MOST_NODES:
        reject(
            model,
            f"has {n_nodes:,} nodes, past the limit of {MOST_NODES:,}. With more than two classes, "
            "a forest's nodes count once for each class. Use fewer or shallower trees.",
        )


@np.errstate(over="ignore", invalid="ignore")
def before_rounding(thresholds: Any) -> Floats:
    """The greatest float64 values that are at most ``thresholds`` once rounded to float32."""
    below = np.asarray(thresholds).astype(np.float32)
    below = np.where(below > thresholds, np.nextafter(below, -np.inf), below)
    above = np.nextafter(below, np.inf).astype(np.float64).clip(max=2.0**128)
    middle = (below.astype(np.float64).clip(min=-(2.0**128)) + above) / 2
    return np.where(middle.astype(np.float32) > below, np.nextafter(middle, -np.inf), middle)


def as_matrix(
    inputs: Any, categories: Mapping[int, Any] | None = None, absent: float = 0
) -> Floats:
    """``inputs`` as a new float64 matrix, with ``absent`` where a sparse one stores nothing.

    The columns in ``categories`` become positions in the lists there, or NaN. Where the list is
    None, they become their own codes.
    """
    table, categories = as_table(inputs), categories or {}
    if sparse.issparse(table):
        matrix, stored = np.full(table.shape, float(absent)), table.tocoo()
        matrix[stored.coords] = stored.data
        return matrix
    if not isinstance(table, pd.DataFrame):
        return np.array(table, dtype=np.float64)
    matrix = np.empty(table.shape)
    for j, (name, column) in enumerate(table.items()):
        if j in categories:
            known = categories[j]
            codes = (column if known is None else column.cat.set_categories(known)).cat.codes
            matrix[:, j] = np.where(codes < 0, np.nan, codes)
        else:
            matrix[:, j] = numbers(column, name)
    return matrix


def categorical_columns(model: object, inputs: Any) -> list[int]:
    """The positions of the columns that have a category dtype."""
    dtypes = table.dtypes if isinstance(table := as_table(inputs), pd.DataFrame) else []
    found = [j for j, dtype in enumerate(dtypes) if isinstance(dtype, pd.CategoricalDtype)]
    if found and container_of(inputs) != "pandas":
        reject(model, "gets categories from a frame that is not pandas'. Convert X to pandas.")
    return found


def set_bits(words: Any) -> Indices:
    """The members of a set that is kept in 32-bit words."""
    octets = np.ascontiguousarray(words, dtype="<u4").view(np.uint8)
    return np.flatnonzero(np.unpackbits(octets, bitorder="little"))


class Tests:
    """The distinct tests of the ``inner`` nodes, in order of feature and threshold; see ``Tree``.

    ``feature`` is a position in ``used``, the features that any test reads. A test of categories
    has a ``group`` of at least 0, and ``members`` holds ``group * _CODES + code`` for each code.
    ``of_node`` is each node's position among the tests.
    """

    def __init__(self, trees: Sequence[Tree], roots: Indices, inner: Indices) -> None:
        feature, threshold, missing_left = (
            _joined(trees, name) for name in ("feature", "threshold", "missing_left")
        )
        self.of_node, group = np.full((2, len(feature)), -1)
        members: list[Any] = []
        for root, tree in zip(roots, trees, strict=True):
            for node, codes in tree.categories.items():
                group[root + node], threshold[root + node] = len(members), -np.inf
                members.append(len(members) * _CODES + np.sort(codes).astype(np.int64))
        parts = group, missing_left, threshold, feature
        inner = inner[np.lexsort([part[inner] for part in parts])]
        new = np.ones(len(inner), dtype=bool)
        new[1:] = np.any([part[inner[1:]] != part[inner[:-1]] for part in parts], axis=0)
        self.of_node[inner], first = np.cumsum(new) - 1, inner[new]
        self.used, self.feature = np.unique(feature[first], return_inverse=True)
        self.group, self.missing_left, self.threshold = (part[first] for part in parts[:3])
        self.members = np.concatenate([*members, [np.iinfo(np.int64).max]])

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


class Nodes:
    """Nodes have two ``children`` and a ``test``, which is -1 at a leaf.

    ``levels`` lists the inner nodes by depth. Leaves have numbers of their own, in order of tree
    and then of value: tree t has those from ``starts[t]``, ``leaves`` are their nodes, and
    ``values`` their values.
    """

    def __init__(self, trees: Sequence[Tree]) -> None:
        sizes = [len(tree.left) for tree in trees]
        self.roots, self.tree = np.cumsum([0, *sizes[:-1]]), np.repeat(np.arange(len(trees)), sizes)
        self.children = np.column_stack([_joined(trees, "left"), _joined(trees, "right")])
        is_leaf, values = self.children[:, 0] < 0, _joined(trees, "value")
        self.children += self.roots[self.tree, None]
        self.parent, self.depth = np.full((2, len(self.tree)), -1)
        self.levels: list[Indices] = []
        level = self.roots
        while len(level):  # nodes that were pruned are never reached
            self.depth[level] = len(self.levels)
            self.levels.append(inner := level[~is_leaf[level]])
            self.parent[level := self.children[inner].ravel()] = inner.repeat(2)
        leaves = np.flatnonzero(is_leaf & (self.depth >= 0))
        self.leaves = leaves[np.lexsort([values[leaves], self.tree[leaves]])]
        self.starts = np.searchsorted(self.tree[self.leaves], np.arange(len(trees) + 1))
        self.tests = Tests(trees, self.roots, np.concatenate(self.levels))
        self.test, self.values = self.tests.of_node, values[self.leaves]

    def beneath(self, of_leaves: Array, combine: np.ufunc) -> Array:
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


def _joined(trees: Sequence[Tree], name: str) -> Array:
    return np.concatenate([getattr(tree, name) for tree in trees])
