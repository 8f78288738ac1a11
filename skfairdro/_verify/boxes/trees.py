"""Bounds on boxes for an ensemble of trees: the sum of the best leaf that each tree can reach."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import is_classifier

from skfairdro._data.columns import are_integers, round_down
from skfairdro._data.containers import evenly_spaced
from skfairdro._data.points import Points
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro._verify.boxes.boxes import BoxBounds, Boxes, BoxProver, Retyped, RowCache, nearest
from skfairdro._verify.model import OpenedModel
from skfairdro._verify.trees.ensemble import DOUBLE, Ensemble, check_size, refuse
from skfairdro._verify.trees.grid import Features, Grid, extent
from skfairdro._verify.trees.nodes import Nodes, joined
from skfairdro._verify.trees.reach import Descent, Masks

_KEPT_CELLS = 8_000_000
_N_PROBES = 256
_ROWS_AT_ONCE = 4096


class TreeProver(BoxProver):
    """Splits where the nearest point of a box parts from the leaf that would gain it most."""

    steps = True

    def __init__(self, opened: OpenedModel, ensemble: Ensemble, points: Points) -> None:
        super().__init__(points)
        model, regression = opened.decider.model, opened.black_box.regression
        if is_classifier(model) == regression:
            refuse(model, f"is not a {'regressor' if regression else 'classifier'}.")
        check_size(model, sum(len(tree.left) for tree in ensemble.trees))
        for j in points.inexact:
            refuse(
                model,
                f"reads the column {points.domain.names[j]!r}, whose integers go beyond 2**53, "
                "where float64 has only some. Make it float64 for the model too, or leave it out "
                "of feature_scale.",
            )
        self.link, self.nodes = ensemble.link, Nodes.of(ensemble.trees)
        self.features = Features(points, opened, ensemble, self.nodes.tests.used)
        self.tells_zeros = self.features.tells_zeros
        if self.tells_zeros:
            self.features = replace(self.features, points=_without_stored_zeros(self.points))
        self.grid = Grid.of(self.features, self.nodes.tests)
        engine = Masks if Masks.suit(self.nodes, self.grid) else Descent
        self.engine: Masks | Descent = engine(self.nodes, self.grid)
        self._channel = np.array([tree.channel for tree in ensemble.trees])
        self._summing = np.eye(len(ensemble.offset))[self._channel]
        # In whatever order the model and we add the leaves, the sums differ by less than this.
        rounding = (self._summing.sum(axis=0).max() + 4) * (self.link.eps / 2 + DOUBLE)
        rounding /= 1 - rounding
        self._value = joined(ensemble.trees, "value")[self.nodes.leaves]
        slack, self._offset = rounding * np.abs(self._value), ensemble.offset
        self._least, self._most = self._value - slack, self._value + slack
        self._error = ensemble.error + rounding * (np.abs(ensemble.offset) + ensemble.error)
        capacity = _KEPT_CELLS // max(len(self._channel), len(self.features.used))
        self._states = RowCache(self._state, len(points), capacity)

    def _state(self, rows: Indices) -> NDArray[Any]:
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
        probes = np.where(
            np.isinf(probes) | (rng.random(probes.shape) < 0.3), points.own[rows], probes
        )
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
            gain = (np.where(sign > 0, highs, lows) - self._value.take(own)) * sign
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
    for start in range(0, len(points), _ROWS_AT_ONCE):
        rows = np.arange(start, min(start + _ROWS_AT_ONCE, len(points)))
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
