"""Bounds on boxes for an ensemble of trees: the sum of the best leaf that each tree can reach.

The leaves are found by walking down trees of any size, or from tables of bit sets.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from skfairdro._data.columns import are_integers, round_down
from skfairdro._data.containers import evenly_spaced, slices
from skfairdro._data.points import Points
from skfairdro._utils.types import Array, Floats, Indices, Mask
from skfairdro._verify.boxes.boxes import BoxBounds, Boxes, BoxProver, Retyped, RowCache, nearest
from skfairdro._verify.model import OpenedModel
from skfairdro._verify.trees.ensemble import DOUBLE, Ensemble, Nodes, check_size, reject
from skfairdro._verify.trees.grid import Features, Grid, extent

Words = Array
_MOST_WORDS = 30_000_000
_CELLS = 2_000_000
_KEPT_CELLS = 8_000_000
_N_PROBES = 256
_ROWS_AT_ONCE = 4096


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

    def state(self, features: Floats, missing: Mask) -> Array:
        """What to keep of rows that have these features, and these moving cells missing."""
        return features

    def leaf(self, state: Array, bins: Indices) -> Indices:
        """The leaf of each point in each tree."""
        return self.reach(state, bins, bins)[0]

    def reach(self, state: Array, low: Indices, high: Indices) -> tuple[Indices, Indices]:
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


class BitSets:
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
        for part in slices(len(words), size):
            lost = np.where(go_right[part, test], left, right)
            words[part, trees] &= ~np.bitwise_or.reduceat(lost, starts, axis=1)
        return words


class TreeProver(BoxProver):
    """Splits where the nearest point of a box parts from the leaf that would gain it most."""

    steps = True

    def __init__(self, opened: OpenedModel, ensemble: Ensemble, points: Points) -> None:
        super().__init__(points)
        model, regression = opened.decider.model, opened.black_box.regression
        if is_classifier(model) == regression:
            reject(model, f"is not a {'regressor' if regression else 'classifier'}.")
        check_size(model, sum(len(tree.left) for tree in ensemble.trees))
        for j in points.inexact:
            reject(
                model,
                f"reads the column {points.domain.names[j]!r}, whose integers go beyond 2**53, "
                "where float64 has only some. Make it float64 for the model too, or leave it out "
                "of feature_scale.",
            )
        self.link, self.nodes = ensemble.link, Nodes(ensemble.trees)
        self.features = Features(points, opened, ensemble, self.nodes.tests.used)
        self.tells_zeros = self.features.tells_zeros
        if self.tells_zeros:
            self.features = replace(self.features, points=_without_stored_zeros(self.points))
        self.grid = Grid(self.features, self.nodes.tests)
        engine = BitSets if BitSets.suit(self.nodes, self.grid) else Descent
        self.engine: BitSets | Descent = engine(self.nodes, self.grid)
        self._channel = np.array([tree.channel for tree in ensemble.trees])
        self._summing = np.eye(len(ensemble.offset))[self._channel]
        # In whatever order the model and we add the leaves, the sums differ by less than this.
        rounding = (self._summing.sum(axis=0).max() + 4) * (self.link.eps / 2 + DOUBLE)
        rounding /= 1 - rounding
        slack, self._offset = rounding * np.abs(self.nodes.values), ensemble.offset
        self._least, self._most = self.nodes.values - slack, self.nodes.values + slack
        self._error = ensemble.error + rounding * (np.abs(ensemble.offset) + ensemble.error)
        capacity = _KEPT_CELLS // max(len(self._channel), len(self.features.used))
        self._states = RowCache(self._state, len(points), capacity)

    def _state(self, rows: Indices) -> Array:
        own = self.points.own[rows]
        return self.engine.state(self.features.at(rows, own), np.isnan(own))

    def probes(self, points: Points) -> tuple[Indices, Floats]:
        """Both sides of some cuts, and many rows as they are."""
        rng = np.random.default_rng(0)
        rows = np.linspace(0, len(points) - 1, _N_PROBES).astype(np.intp)
        probes = points.own[rows]
        for j, cuts in enumerate(self.grid.cuts):
            if len(cuts := cuts[np.abs(cuts) < 1e30]):
                probes[:, j] = rng.choice(cuts, len(rows))
        above = points.at_least(rows, np.nextafter(probes, np.inf))
        probes = np.where(rng.random(probes.shape) < 0.5, points.at_most(rows, probes), above)
        stays = np.isinf(probes) | (rng.random(probes.shape) < 0.3)
        probes = np.where(stays, points.own[rows], probes)
        unmoved = evenly_spaced(len(points), _ROWS_AT_ONCE)
        if self.tells_zeros:
            unmoved = np.union1d(unmoved, points.X.tocoo().row[points.X.data == 0][:_ROWS_AT_ONCE])
        return np.append(rows, unmoved), np.vstack([probes, points.own[unmoved]])

    def _bins(self, boxes: Boxes, point: Floats) -> list[Indices]:
        """The bins of both ends and of ``point``. A stored 0 is in the bin after an absent one."""
        low, high, near = (self.grid.bins(each) for each in (boxes.low, boxes.high, point))
        if not self.tells_zeros:
            return [low, high, near]
        zero = self.points.stored[boxes.rows] & (self.points.own[boxes.rows] == 0)
        zero &= self._reads_zero
        high += (zero & (boxes.high == 0)) | (self.emptied(boxes) & self._reads_zero)
        return [low + (zero & (boxes.low == 0)), high, near + (zero & (point == 0))]

    @cached_property
    def _reads_zero(self) -> Mask:
        """The numeric columns that have a bin for 0 alone, as those that some tree tests do."""
        numeric = np.arange(len(self.grid.cuts)) < self.points.n_numeric
        return numeric & [0 in cuts for cuts in self.grid.cuts]

    def bound(self, boxes: Boxes, directions: Floats) -> BoxBounds:
        n, point = len(boxes.rows), nearest(self.points, boxes)
        low, high, near = self._bins(boxes, point)
        sums, pairs = np.empty((2, n, len(self._offset))), np.empty((2, n), dtype=np.intp)
        signs = np.sign(directions[:, -len(self._offset) :])
        for part, state in self._states.chunks(boxes.rows, self.engine.chunk):
            least, most = self.engine.reach(state, low[part], high[part])
            own = self.engine.leaf(state, near[part])
            lows, highs = self._least.take(least), self._most.take(most)
            sums[0, part], sums[1, part] = lows @ self._summing, highs @ self._summing
            sign = signs[part] if signs.shape[1] == 1 else signs[part][:, self._channel]
            gain = (np.where(sign > 0, highs, lows) - self.nodes.values.take(own)) * sign
            at = np.arange(len(own)), np.where(least < most, gain, -1).argmax(axis=1)
            own, least, most = own[at], least[at], most[at]
            up = np.broadcast_to(sign, gain.shape)[at] > 0
            pairs[:, part] = own, np.where((own == least) | (up & (own < most)), most, least)
        sums += self._offset
        upper = self.link.bound(sums[0] - self._error, sums[1] + self._error, directions)
        column, cut = np.full(n, -1), np.zeros(n)
        if len(wide := np.flatnonzero(pairs[0] != pairs[1])):
            node = self.nodes.parting(*pairs[:, wide])
            column[wide], cut[wide] = self._split(node, low[wide], high[wide])
            self._part_own_level(boxes, point, column, cut)
        return BoxBounds(upper, column, cut, column < 0, twofold=self.twofold(boxes))

    def _split(self, node: Indices, low: Indices, high: Indices) -> tuple[Indices, Floats]:
        """Where the first test that goes both ways, from each node upwards, turns."""
        todo = np.arange(len(node))
        while len(todo):
            test = self.nodes.test[node[todo]]
            at = todo, self.grid.column[test]
            todo = todo[(at[1] < 0) | ~self.grid.ways(test, low[at], high[at])[1]]
            node[todo] = self.nodes.parent[node[todo]]
        test = self.nodes.test[node]
        at = np.arange(len(node)), self.grid.column[test]
        return at[1], self.grid.middle_cuts(test, low[at], high[at])

    def _part_own_level(self, boxes: Boxes, point: Floats, column: Indices, cut: Floats) -> None:
        """A row's own level is nearer than every other, so it is parted from them first."""
        index = np.flatnonzero(column >= self.points.n_numeric)
        at, own = (index, column[index]), self.points.own[boxes.rows[index], column[index]]
        cut[index] = np.where(point[at] == own, own - (own == boxes.high[at]), cut[index])


def _without_stored_zeros(points: Points) -> Points:
    """Points on which to read the trees, where a moving 0 is absent."""
    X, k = points.X, points.n_numeric
    zeros = np.isin(X.indices, points.positions[:k]) & (X.data == 0)
    cells = X.tocoo()
    X = type(X)((cells.data[~zeros], (cells.row[~zeros], cells.col[~zeros])), shape=X.shape)
    return replace(points, X=X)


def check_own_dtypes(prover: TreeProver, points: Points) -> None:
    """Show that every test goes the same way whether or not integer columns are made floats.

    That can make the steps compute in float64, or spare a value LightGBM's rounding. Either way
    a test is monotone in its column, so the two agree if they do around each cut and at both ends.
    ``points`` are the prover's, with those columns as integers.
    """
    written, tests, grid = prover.features, prover.nodes.tests, prover.grid
    own = replace(written, points=replace(points, X=written.points.X))
    everyone = np.arange(len(points))
    for rows in (everyone[part] for part in slices(len(points), _ROWS_AT_ONCE)):
        both = np.array([each.at(rows, points.own[rows]) for each in (own, written)])
        for feature in np.flatnonzero((both[0] != both[1]).any(axis=0)).tolist():
            places = np.searchsorted(tests.threshold[tests.of(feature)], both[:, :, feature])
            if (places[0] != places[1]).any():
                raise Retyped
    turning, cuts = grid.turning_points()
    moving = np.flatnonzero(grid.column >= 0)
    tried = np.concatenate([turning, turning, moving, moving])
    column, (low, high) = grid.column[tried], extent(points)
    numeric = column < points.n_numeric
    sign = np.repeat([1, -1, -1, 1], [len(turning), len(turning), len(moving), len(moving)])
    ends = np.full(len(moving), 1e30)
    values = np.concatenate([cuts, np.nextafter(cuts, np.inf), -ends, ends])[numeric]
    tried, column, sign = tried[numeric], column[numeric], sign[numeric]
    whole = are_integers(points.dtypes)[column]
    values = values.clip(low[column], high[column])
    values = sign * round_down(sign * values, whole, points.width[column])
    ways = [
        tests.go_right(tried, each.picked(column, tests.feature[tried], values))
        for each in (own, written)
    ]
    if (ways[0] != ways[1]).any():
        raise Retyped
