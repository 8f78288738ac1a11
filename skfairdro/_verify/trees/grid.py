"""Each moving column cut into bins, within which every test of the trees goes one way."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from scipy import sparse

from skfairdro._data.columns import are_integers, round_down
from skfairdro._data.containers import slices
from skfairdro._data.points import Points
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro._verify.model import OpenedModel
from skfairdro._verify.trees.ensemble import ABSENT, Ensemble, Tests, reject

_PROBES = 4096
_SIGN = np.uint64(2**63)
_MOST_CELLS = 200_000_000
_CELLS = 4_000_000
_BINS = 2**31


@dataclass(frozen=True, eq=False)
class Crossings:
    """Questions about columns that hold values from ``low`` to ``high``, one entry for each.

    A column holds only integers if it is ``whole``, and only floats of ``width`` bytes.
    The answer should be near ``guess``, to within a rounding error of ``size``.
    """

    low: Floats
    high: Floats
    whole: Mask
    width: Indices
    guess: Floats
    size: Floats

    @np.errstate(over="ignore", invalid="ignore")
    def solve(self, is_before: Callable[[Indices, Floats], Mask]) -> Floats:
        """For each question, a cut such that ``is_before`` holds for just the values up to it.

        ``is_before(questions, values)`` must hold up to some value and not beyond. The guesses
        only save time. The cut is infinite if all the column's values are on one side.
        """
        before, beyond = np.nextafter(self.low, -np.inf), np.nextafter(self.high, np.inf)
        margins = [1e-3, 1e-6, 1e-15, 0.0]
        while len(todo := np.flatnonzero(np.nextafter(before, np.inf) < beyond)):
            first, last = np.nextafter(before[todo], np.inf), np.nextafter(beyond[todo], -np.inf)
            if margins:
                guess, margin = self.guess[todo], margins.pop() * self.size[todo]
                tried = np.array([guess - margin, self._next(todo, guess + margin)])
            else:
                tried = _between(first, last, int(np.clip(_PROBES // len(todo), 1, 255)))
            tried = self._held(todo, np.fmin(np.fmax(tried, first), last))
            found = is_before(np.tile(todo, len(tried)), tried.ravel()).reshape(tried.shape)
            up_to = np.nextafter(self._next(todo, tried), -np.inf)
            before[todo] = np.maximum(before[todo], np.where(found, up_to, -np.inf).max(axis=0))
            beyond[todo] = np.minimum(beyond[todo], np.where(found, np.inf, tried).min(axis=0))
        return np.where(before < self.low, -np.inf, np.where(before >= self.high, np.inf, before))

    def _held(self, index: Indices, values: Floats) -> Floats:
        return round_down(values, self.whole[index], self.width[index])

    def _next(self, index: Indices, values: Floats) -> Floats:
        """The least values that the columns hold, above ``values``."""
        return 0.0 - self._held(index, -np.nextafter(values, np.inf))


def _between(first: Floats, last: Floats, count: int) -> Floats:
    """``count`` values from ``first`` to ``last``, evenly spread among the floats there."""
    start, end = _rank(first), _rank(last)
    step = np.maximum((end - start) // np.uint64(count + 1), np.uint64(1))
    ranks = np.minimum(start + step * np.arange(1, count + 1, dtype=np.uint64)[:, None] - 1, end)
    return np.where(ranks >= _SIGN, ranks ^ _SIGN, ~ranks).view(np.float64)


def _rank(values: Floats) -> Any:
    """Integers that are in the order of the floats."""
    bits = (values + 0.0).view(np.uint64)
    return np.where(bits >= _SIGN, ~bits, bits ^ _SIGN)


@dataclass(frozen=True, eq=False)
class Features:
    """Passes points through the real steps before the trees, to the features in ``used``."""

    points: Points
    opened: OpenedModel
    ensemble: Ensemble
    used: Indices

    def at(self, rows: Indices, points: Floats) -> Floats:
        width = max(self.opened.decider.model.n_features_in_, np.shape(self.points.X)[1])
        parts = slices(len(rows), max(1, _CELLS // width))
        return np.concatenate([self.of(self.points.write(rows[at], points[at])) for at in parts])

    def of(self, X: Any) -> Floats:
        with np.errstate(over="ignore"):
            inputs = self.opened.received(X)
        return self.ensemble.encode(inputs)[:, self.used]

    @cached_property
    def origin(self) -> Floats:
        """A point at which no numeric cell is missing."""
        point, k = self.points.own[0].copy(), self.points.n_numeric
        point[:k] = np.where(np.isnan(point[:k]), 0, point[:k])
        return point

    def along(self, column: int, values: Floats) -> Floats:
        """The features when one column takes ``values``, and the others stay."""
        points = np.tile(self.origin, (len(values), 1))
        points[:, column] = values
        return self.at(np.zeros(len(points), dtype=np.intp), points)

    @property
    def tells_zeros(self) -> bool:
        return self.ensemble.blank == ABSENT and sparse.issparse(self.points.X)

    def at_stored_zero(self, column: int) -> Floats:
        """The features when one column of a sparse X stores a 0, and the others stay."""
        point = self.origin.copy()
        point[column] = 1
        X = self.points.write(np.zeros(1, dtype=np.intp), point[None])
        X.data[X.indices == self.points.positions[column]] = 0
        return np.asarray(self.of(X)[0])

    def picked(self, columns: Indices, features: Indices, values: Floats) -> Floats:
        """Each of ``features`` where its numeric column has a value. Columns share rows."""
        order = np.argsort(columns, kind="stable")
        row = np.empty_like(order)
        row[order] = np.arange(len(order)) - np.searchsorted(columns[order], columns[order])
        result, size = np.empty(len(row)), max(1, _CELLS // max(len(self.used), len(self.origin)))
        for start in range(0, row.max(initial=-1) + 1, size):
            part = np.flatnonzero(row // size == start // size)
            at = row[part] - start
            points = np.tile(self.origin, (at.max() + 1, 1))
            points[at, columns[part]] = values[part]
            result[part] = self.at(np.zeros(len(points), dtype=np.intp), points)[at, features[part]]
        blank = self.ensemble.blank
        return result if blank is None else np.where(np.isnan(result), blank[0], result)

    def reject(self, column: int, cause: str) -> NoReturn:
        reject(self.opened.decider.model, cause.format(repr(self.points.domain.names[column])))


def _varying(values: Floats) -> Mask:
    """Which columns hold more than one value. NaN is one value."""
    return ((values != values[0]) & ~(np.isnan(values) & np.isnan(values[0]))).any(axis=0)


class Grid:
    """Bin b of column j holds the values above ``cuts[j][b - 1]`` and up to ``cuts[j][b]``.

    A test reads a ``column``, or -1 if its feature never moves. In bin 0 it goes right if
    ``first_right``, and it turns to the other way after each bin b for which ``turns`` holds
    ``test * _BINS + b``. ``turn`` is that bin if there is one, or else -1, or -2 for several.
    """

    def __init__(self, features: Features, tests: Tests) -> None:
        points = features.points
        source, slope = _numeric_sources(features, tests)
        cuts, test_cuts, blanks = _numeric_cuts(features, tests, source, slope)
        cuts += [np.arange(len(levels) - 1.0) for levels in points.levels]
        first_right, turns = np.zeros(len(tests), dtype=bool), [np.zeros(0, dtype=np.int64)]
        for j, edges in enumerate(cuts):
            if j < points.n_numeric and not blanks[j]:
                mine = np.flatnonzero(source[tests.feature] == j)
                cut = test_cuts[mine]
                first_right[mine] = (cut == -np.inf) == (slope[tests.feature[mine]] > 0)
                turns.append((mine * _BINS + np.searchsorted(edges, cut))[np.isfinite(cut)])
                continue
            values = _tabulate(features, j, edges, source)
            for feature in np.flatnonzero(source == j).tolist():
                mine = tests.of(feature)
                ways = tests.go_right(mine[:, None], values[:, feature])
                test, after = np.nonzero(ways[:, 1:] != ways[:, :-1])
                first_right[mine] = ways[:, 0]
                turns.append(mine[test] * _BINS + after)
        self.cuts, self.column, self.first_right = cuts, source[tests.feature], first_right
        self.turns, self.turn = np.sort(np.concatenate(turns)), np.full(len(tests), -1)
        self.turn[self.turns // _BINS] = self.turns % _BINS
        self.turn[np.bincount(self.turns // _BINS, minlength=len(tests)) > 1] = -2

    def bins(self, values: Floats) -> Indices:
        """The bin of each cell, or -1 where it is missing."""
        result = np.empty(values.shape, dtype=np.intp)
        for j, edges in enumerate(self.cuts):
            result[:, j] = np.searchsorted(edges, values[:, j])
        result[np.isnan(values)] = -1
        return result

    def ways(self, tests: Indices, low: Indices, high: Indices) -> tuple[Mask, Mask]:
        """Whether each test goes right in bin ``low``, and whether it turns before ``high``."""
        turn = self.turn[tests]
        turned, both = (turn >= 0) & (turn < low), (turn >= low) & (turn < high)
        if len(several := np.flatnonzero(turn == -2)):
            start, first, last = self._places(tests[several], 0, low[several], high[several])
            turned[several], both[several] = (first - start) % 2, last > first
        return self.first_right[tests] != turned, both

    def middle_cuts(self, tests: Indices, low: Indices, high: Indices) -> Floats:
        """The cut at each test's middle turn from bin ``low`` to ``high``; it must have one."""
        first, last = self._places(tests, low, high)
        return self._cuts_at(self.turns[(first + last - 1) // 2])

    def turning_points(self) -> tuple[Indices, Floats]:
        """A test and a cut for each turn."""
        return self.turns // _BINS, self._cuts_at(self.turns)

    def _cuts_at(self, turns: Indices) -> Floats:
        starts = np.cumsum([0, *map(len, self.cuts)])
        return self.all_cuts[starts[self.column[turns // _BINS]] + turns % _BINS]

    @cached_property
    def all_cuts(self) -> Floats:
        return np.concatenate(self.cuts)

    def _places(self, tests: Indices, *bins: Any) -> list[Indices]:
        return [np.searchsorted(self.turns, tests * _BINS + each) for each in bins]


def _numeric_sources(features: Features, tests: Tests) -> tuple[Indices, Floats]:
    """For each feature, the numeric column that moves it, or -1; and the slope."""
    points, traced = features.points, features.opened.traced
    columns = {position: j for j, position in enumerate(points.positions[: points.n_numeric])}
    source, slope = np.full(len(tests.used), -1), np.ones(len(tests.used))
    for feature, used in enumerate(tests.used):
        position, factor = traced.paths.get(used, (-1, 0))
        if position in columns and factor:
            source[feature], slope[feature] = columns[position], factor
    coded = {*source[tests.feature[tests.group >= 0]]}
    for position, j in columns.items():
        if position in traced.encoded or j in coded:
            features.reject(
                j,
                "reads the column {} as codes of categories, but it moves as a number. Name it in "
                "categorical_features, or leave it out of feature_scale.",
            )
    for j in source[~np.isfinite(slope)]:
        features.reject(j, "gets the column {} through a step that is not affine.")
    return source, slope


def extent(points: Points) -> tuple[Floats, Floats]:
    """Finite values that the numeric columns can hold, around all that they may take."""
    k, dtypes = points.n_numeric, points.dtypes
    largest = np.array([float(np.finfo(f"f{width}").max) for width in points.width[:k]])
    low = np.fmin(points.low[:k], np.fmin.reduce(points.own[:, :k])).clip(-largest, largest)
    high = np.fmax(points.high[:k], np.fmax.reduce(points.own[:, :k])).clip(-largest, largest)
    empty = low > high
    low, high = np.where(empty, 0, low), np.where(empty, 0, high)
    grid = are_integers(dtypes), points.width[:k]
    return round_down(low, *grid), -round_down(-high, *grid)


@np.errstate(over="ignore", invalid="ignore")
def _numeric_cuts(
    features: Features, tests: Tests, source: Indices, slope: Floats
) -> tuple[list[Floats], Floats, Mask]:
    """The cuts of each numeric column, each test's cut, and which columns may become missing."""
    points, blank, k = features.points, features.ensemble.blank, features.points.n_numeric
    moving, asked = np.flatnonzero(source >= 0), np.flatnonzero(source[tests.feature] >= 0)
    edges = [] if blank is None else [np.nextafter(blank[0], -np.inf), blank[1]]
    feature = np.append(tests.feature[asked], moving.repeat(len(edges)))
    threshold = np.append(tests.threshold[asked], np.tile(edges, len(moving)))
    column, rising = source[feature], slope[feature] > 0
    # Carried back from 0, a threshold needs no search where there are no steps.
    at_zero = np.zeros(len(source))
    at_zero[moving] = features.picked(source[moving], moving, np.zeros(len(moving)))
    shift = at_zero[feature] / slope[feature]
    guess = threshold / slope[feature] - shift
    low, high = (end[column] for end in extent(points))
    infinite = np.isinf(threshold)
    high, size = np.where(infinite, -np.inf, high), np.abs(guess) + np.abs(shift)
    whole, width = are_integers(points.dtypes)[column], points.width[column]
    crossings = Crossings(low, high, whole, width, guess, size)

    def is_before(index: Indices, values: Floats) -> Mask:
        found = features.picked(column[index], feature[index], values)
        return (found <= threshold[index]) == rising[index]

    cut = np.where(infinite, guess, crossings.solve(is_before))
    test_cuts = np.full(len(tests), np.nan)
    test_cuts[asked] = cut[: len(asked)]
    blanks = np.isin(np.arange(k), column) & (blank is not None)
    # A sparse table stores nothing for 0 alone, though a step may round other values to 0. The
    # bin after that one stands for a stored 0.
    zero = [np.nextafter(0, -1), 0.0, np.nextafter(0, 1)]
    cuts = [
        np.append(cut[(column == j) & np.isfinite(cut)], zero * int(blanks[j])) for j in range(k)
    ]
    return list(map(np.unique, cuts)), test_cuts, blanks


def _tabulate(features: Features, column: int, cuts: Floats, source: Indices) -> Floats:
    """The features in each bin of a column. Those that a category moves are noted in ``source``."""
    points = features.points
    if (len(cuts) + 1) * len(source) > _MOST_CELLS:
        features.reject(column, "has too many features to follow each value of the column {}.")
    if column < points.n_numeric:
        low, high = (end[column] for end in extent(points))
        grid = are_integers(points.dtypes)[column], points.width[column]
        last = -round_down(-np.nextafter(cuts[-1:], np.inf), *grid)
        values = features.along(column, round_down(np.append(cuts, last).clip(low, high), *grid))
        if features.tells_zeros:
            values[np.searchsorted(cuts, 0) + 1] = features.at_stored_zero(column)
        return values
    levels = np.arange(len(points.levels[column - points.n_numeric]), dtype=np.float64)
    values = features.along(column, levels if len(levels) else np.array([np.nan]))
    if (source[moved := _varying(values)] >= 0).any():
        features.reject(column, "has a feature that depends on the column {} and on another.")
    source[moved] = column
    return values
