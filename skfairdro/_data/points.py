"""The user's rows as points of a ``Domain``, and points as rows in the user's own types."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse

from skfairdro._data.columns import (
    are_integers,
    column_dtypes,
    distinct,
    float_widths,
    integer_limits,
    plain,
    round_down,
    write_numbers,
)
from skfairdro._data.containers import (
    as_table,
    column_at,
    densify,
    is_frame,
    other_frame,
    take_rows,
    write_columns,
)
from skfairdro._data.domain import Domain, locate_all
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.movement import MovableRows
from skfairdro._utils.norms import length
from skfairdro._utils.types import Floats, Indices, Mask

SHORTENING = 1 - 1e-14
"""A move that is as long as a radius must count as within it, however its length is rounded."""

Palette = Callable[[Indices, Indices], Any]
"""From rows and codes to the values of a categorical column. Code -1 keeps the missing cell."""


@dataclass(frozen=True, eq=False)
class Points:
    """Each row of ``X`` as its ``own`` point, which is NaN where a cell is missing and stays so.

    The columns are those of ``domain``, at ``positions`` in X. A row may keep its own value in a
    column, or take one in the domain's direction, from ``low`` to ``high``, that the column can
    hold: an integer if it is whole, and a float of ``width`` bytes. ``levels`` are the domain's,
    and then any others that these rows have. ``dtypes`` are those in which the numeric columns are
    written.
    """

    X: Any
    domain: Domain
    positions: list[int]
    own: Floats
    low: Floats
    high: Floats
    width: Indices
    levels: list[list[Any]]
    dtypes: list[Any]

    @classmethod
    def read(cls, rows: MovableRows, encoder: ColumnEncoder, domain: Domain) -> "Points":
        """``rows`` has the columns of ``domain.movement``."""
        table, n_numeric = as_table(rows.X), domain.n_numeric
        where = locate_all(table, encoder)
        positions = [where[j] for j in domain.positions]
        own, levels = [densify(rows.values)], []
        for position, known in zip(positions[n_numeric:], domain.levels, strict=True):
            codes, found = distinct(column_at(table, position))
            index = {level: k for k, level in enumerate(dict.fromkeys([*known, *found]))}
            own.append(np.array([*(index[level] for level in found), np.nan])[codes, None])
            levels.append(list(index))
        if sparse.issparse(rows.X) and not rows.X[:, positions[n_numeric:]].data.all():
            raise ValueError(
                "X stores zeros in a column of category_cost, and a model may take a stored 0 for "
                "another level than an absent cell. Call X.eliminate_zeros(), or make X dense."
            )
        width = np.append(float_widths(rows.dtypes), np.full(len(levels), 8))
        ends = domain.low, domain.high
        points = cls(rows.X, domain, positions, np.hstack(own), *ends, width, levels, rows.dtypes)
        # A whole column keeps its dtype if that holds its range, whose open ends it then closes.
        given, columns = column_dtypes(rows.X, rows.positions), []
        for j in (j for j in np.setdiff1d(points.widened, points.inexact) if domain.whole[j]):
            least, most = integer_limits(given[j])
            columns += [j] * all(least <= end[j] <= most for end in ends if np.isfinite(end[j]))
        alike = isinstance(table, pd.DataFrame) or len(columns) == n_numeric
        return _in_own_dtypes(points, columns if alike else [])

    @cached_property
    def widened(self) -> Indices:
        """The columns that have an integer dtype in X, and are written as floats."""
        given = column_dtypes(self.X, self.positions[: self.n_numeric])
        return np.flatnonzero(are_integers(given) & ~are_integers(self.dtypes))

    @property
    def inexact(self) -> Indices:
        """The ``widened`` columns with integers that are too large for float64 to hold them all."""
        return (columns := self.widened)[(np.abs(self.own[:, columns]) >= 2**53).any(axis=0)]

    @cached_property
    def stored(self) -> Mask:
        """Which cells of the numeric columns a sparse X stores, also if they are 0."""
        stored = np.zeros(self.own.shape, dtype=bool)
        stored[self.X[:, self.positions[: self.n_numeric]].tocoo().coords] = True
        return stored

    def with_integers(self) -> "Points":
        """These rows, if the ``widened`` columns take only the values that their dtypes hold."""
        whole = self.domain.whole.copy()
        whole[columns := np.setdiff1d(self.widened, self.inexact)] = True
        points = replace(self, domain=replace(self.domain, whole=whole, restricted=True))
        return _in_own_dtypes(points, columns.tolist())

    @property
    def reachable(self) -> Domain:
        """The domain, with the ends that a small integer dtype has closed."""
        ends = np.array([self.low, self.high])
        low, high = np.where(np.abs(ends) < 2**53, ends, [self.domain.low, self.domain.high])
        return replace(self.domain, low=low, high=high)

    def __len__(self) -> int:
        return len(self.own)

    @property
    def n_numeric(self) -> int:
        return self.domain.n_numeric

    def steps(self, rows: Indices, points: Floats) -> Floats:
        """How far each point is from its row in each column, in scaled units."""
        change, k = np.abs(points - self.own[rows]), self.n_numeric
        change[:, :k] /= self.domain.movement.scale
        change[:, k:] = (change[:, k:] > 0) * self.domain.cost
        return np.fmax(change, 0)

    def distances(self, rows: Indices, points: Floats, norm: float) -> Floats:
        return length(self.steps(rows, points), norm) * SHORTENING

    @cached_property
    def cheapest_level(self) -> Floats:
        """For each row, the least distance of a move that changes a level."""
        missing = np.isnan(self.own[:, self.n_numeric :])
        return np.where(missing, np.inf, self.domain.cost).min(axis=1, initial=np.inf)

    def _ends(self, own: Floats) -> tuple[Floats, Floats]:
        """The range of some rows' cells. In a column with a direction, it starts at their own."""
        if not (direction := self.domain.direction).any():
            return self.low, self.high
        low = np.where(direction > 0, np.fmax(self.low, own), self.low)
        return low, np.where(direction < 0, np.fmin(self.high, own), self.high)

    def at_least(self, rows: Indices, values: Floats) -> Floats:
        """The least allowed values that are at least ``values``; infinite if there is none."""
        own = self.own[rows]
        return _at_least(values, own, *self._ends(own), self.domain.whole, self.width)

    def at_most(self, rows: Indices, values: Floats) -> Floats:
        """The greatest allowed values that are at most ``values``."""
        low, high = self._ends(own := self.own[rows])
        return 0.0 - _at_least(-values, -own, -high, -low, self.domain.whole, self.width)

    def towards(self, rows: Indices, points: Floats) -> Floats:
        """The allowed points that go furthest from their rows to ``points``, and not past them."""
        own = self.own[rows]
        points = np.where(np.isnan(points), own, points)
        return np.where(points > own, self.at_most(rows, points), self.at_least(rows, points))

    def beyond(self, rows: Indices, numeric: Floats) -> Floats:
        """The allowed points just past some ``numeric`` values, or else the last ones before."""
        wanted = np.hstack([numeric, self.own[rows, self.n_numeric :]])
        past = np.where(
            wanted > self.own[rows], self.at_least(rows, wanted), self.at_most(rows, wanted)
        )
        return np.where(np.isinf(past), self.towards(rows, wanted), past)

    def write(self, rows: Indices, points: Floats | None = None) -> Any:
        """A copy of ``rows`` at allowed ``points``, or at their own, in the container of X."""
        points = self.own[rows] if points is None else points
        X, k = take_rows(self.X, rows), self.n_numeric
        codes = np.nan_to_num(points[:, k:], nan=-1).astype(np.intp)
        levels = [take(rows, column) for take, column in zip(self._palettes, codes.T, strict=True)]
        if is_frame(X):
            X = write_numbers(X, self.positions[:k], points[:, :k], self.dtypes)
            if (frame := other_frame(X)) is not None:
                return frame.with_columns(*levels).to_native() if levels else X
            X = X.reset_index(drop=True)
            for position, column in zip(self.positions[k:], levels, strict=True):
                X.isetitem(position, column)
            return X
        kinds = [X.dtype, *self.dtypes, *(column.dtype for column in levels)]
        numeric = all(kind.kind in "biuf" for kind in kinds)
        values = np.empty(points.shape, np.result_type(*kinds) if numeric else object)
        values[:, :k] = points[:, :k]
        for j, column in enumerate(levels, start=k):
            values[:, j] = column
        return write_columns(X, self.positions, values)

    @cached_property
    def _palettes(self) -> list[Palette]:
        columns = zip(self.positions[self.n_numeric :], self.levels, strict=True)
        table = as_table(self.X) if self.levels else None
        return [_palette(self.X, j, column_at(table, j), levels) for j, levels in columns]


def _in_own_dtypes(points: Points, columns: list[int]) -> Points:
    """``points``, with some integer ``columns`` written as they came, and so within limits."""
    dtypes, low, high = list(points.dtypes), points.low.copy(), points.high.copy()
    given = column_dtypes(points.X, [points.positions[j] for j in columns]) if columns else []
    for j, dtype in zip(columns, given, strict=True):
        (least, most), dtypes[j] = integer_limits(dtype), dtype
        low[j], high[j] = max(np.ceil(low[j]), least), min(np.floor(high[j]), most)
    return replace(points, dtypes=dtypes, low=low, high=high)


def _palette(X: Any, position: int, column: Any, levels: list[Any]) -> Palette:
    dtype = _holding(column.dtype, levels)
    if (frame := other_frame(X)) is not None:
        old = frame[:, position]
        typed = nw.new_series(old.name, [*levels, None], backend=frame.implementation)
        typed = typed.cast(old.dtype) if dtype == column.dtype else typed
        return lambda rows, codes: typed[codes % len(typed)]

    def places(rows: Indices, codes: Indices) -> Indices:
        return np.where(codes < 0, len(levels) + rows, codes)

    # An encoder may tell None from NaN, so a missing cell is taken from its own row.
    if not isinstance(X, pd.DataFrame):
        dtype = dtype if dtype.kind in "biuf" else object
        cells = np.concatenate([np.array(levels, dtype), column.astype(dtype)])
        return lambda rows, codes: cells[places(rows, codes)]
    values = pd.concat([pd.Series(levels, dtype=dtype), X.iloc[:, position].astype(dtype)])
    return lambda rows, codes: values.take(places(rows, codes)).reset_index(drop=True)


def _holding(dtype: Any, levels: list[Any]) -> Any:
    """``dtype``, or a wider one if it cannot hold all of ``levels``."""
    if isinstance(dtype, pd.CategoricalDtype):
        added = [level for level in levels if level not in dtype.categories]
        return pd.Categorical([], dtype=dtype).add_categories(added).dtype if added else dtype
    if dtype.kind not in "biuf":
        return dtype
    if (given := np.array(levels)).dtype.kind not in "biuf":
        return np.dtype(object)
    return dtype if (given.astype(plain(dtype)) == given).all() else np.dtype(np.float64)


def _at_least(
    values: Floats, own: Floats, low: Floats, high: Floats, whole: Mask, width: Indices
) -> Floats:
    found = 0.0 - round_down(-np.maximum(values, low), whole, width)
    found[found > high] = np.inf
    return np.where(own < values, found, np.minimum(found, own))
