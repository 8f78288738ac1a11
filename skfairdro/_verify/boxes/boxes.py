"""Boxes of allowed points around rows, and what a prover must say of a model on them."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from skfairdro._data.containers import evenly_spaced, slices
from skfairdro._data.points import SHORTENING, Points
from skfairdro._utils.types import Array, Floats, Indices, Mask

_N_UNMOVED, _ROWS_AT_ONCE = 256, 2**14


class Retyped(Exception):
    """The model answers otherwise once its rows are written in the dtypes of their points."""


class Boxes(NamedTuple):
    """For each box, its row and the closed range of each column of the domain.

    Both ends are allowed values or infinite, and both are NaN where the row's cell is missing. For
    a categorical column they are indices into ``Points.levels``. The other columns are the row's.
    """

    rows: Indices
    low: Floats
    high: Floats

    def take(self, index: Indices | Mask | slice) -> "Boxes":
        return Boxes(self.rows[index], self.low[index], self.high[index])


class BoxBounds(NamedTuple):
    """What a prover found on some boxes.

    ``upper`` is proved. The rest only guides the search. It splits a box into the values of
    ``column`` that are at most ``cut`` and the others, or in a way of its own if ``column`` is -1
    or either side is empty. It tries the ``point`` of each box, if there are any. But it relies on
    ``constant``: all the model's outputs, and its decision, are the same throughout such a box.
    A box of one point is settled by asking the model, unless the point is ``twofold``: a user could
    write it in another way than we do.
    """

    upper: Floats
    column: Indices
    cut: Floats
    constant: Mask
    point: Floats | None = None
    twofold: Mask | None = None


class BoxProver:
    """Bounds a model on boxes. This class proves nothing, so the search enumerates the points.

    ``reason`` says why, if nothing is proved. A model with ``steps`` is constant on each of
    finitely many boxes, so splitting ends; its bounds allow for all of its rounding. One that
    ``tells_zeros`` answers otherwise for a stored 0 of a sparse matrix than for an absent cell.
    The guard refuses a model that is ``misread``, and measures the ``rounding_error`` of each
    row's outputs in one that computes in float32.
    """

    steps = tells_zeros = False
    rounding_error: Floats | float = 0.0

    def __init__(self, points: Points, reason: str | None = None, misread: bool = False) -> None:
        self.points, self.reason, self.misread = points, reason, misread

    def bound(self, boxes: Boxes, directions: Floats) -> BoxBounds:
        """Bound ``directions[i] . outputs`` on box i, with outputs as in ``ModelView``.

        A direction is one class's output less another's, or plus or minus a regressor's one.
        """
        n = len(boxes.rows)
        upper = np.random.default_rng(n).random(boxes.low.shape) < 0.5
        corner = None if self.points.domain.whole.all() else np.where(upper, boxes.high, boxes.low)
        never = np.zeros(n, dtype=bool)
        unbounded = np.full(n, np.inf), np.full(n, -1), np.zeros(n)
        twofold = self.twofold(boxes)
        if len(self.points.widened):  # a user may write the same point in integers
            own = self.points.own[boxes.rows]
            moved = np.asarray(((boxes.low < own) | (boxes.high > own)).any(axis=1))
            twofold = moved if twofold is None else twofold | moved
        return BoxBounds(*unbounded, never, corner, twofold)

    def probes(self, points: Points) -> tuple[Indices, Floats]:
        """Rows, and allowed ``points`` of them, that the guard should try besides its own."""
        return (rows := evenly_spaced(len(points), _N_UNMOVED)), points.own[rows]

    def emptied(self, boxes: Boxes) -> Mask:
        """The stored cells that may move to a 0, which a user may or may not go on storing.

        In a column of fractions, the values just above 0 stand for the stored one, if it has any.
        """
        movers = self.points.stored[boxes.rows] & (self.points.own[boxes.rows] != 0)
        return movers & (self.points.domain.whole | (self.points.high <= 0)) & (boxes.high == 0)

    def twofold(self, boxes: Boxes) -> Mask | None:
        return np.asarray(self.emptied(boxes).any(axis=1)) if self.tells_zeros else None


class RowCache:
    """A vector for each row, computed when it is first asked for. At most ``capacity`` are kept."""

    def __init__(self, compute: Callable[[Indices], Array], n_rows: int, capacity: int) -> None:
        self._compute, self._slots, self._used = compute, np.full(n_rows, -1), 0
        self._capacity, self._values = min(n_rows, max(capacity, 1)), np.empty(0)

    def chunks(self, rows: Indices, size: int) -> Iterator[tuple[slice, Array]]:
        """Runs of at most ``size`` of ``rows``, each with its vectors."""
        at_once = self._capacity if self._capacity < len(self._slots) else max(len(rows), 1)
        for first in range(0, len(rows), at_once):
            slots = self._slots_of(rows[first : first + at_once])
            for start in range(0, len(slots), size):
                vectors = self._values.take(slots[start : start + size], axis=0)
                yield slice(first + start, first + start + len(vectors)), vectors

    def _slots_of(self, rows: Indices) -> Indices:
        """Where the vectors of ``rows`` are, until the next call. When full, it starts afresh."""
        new = np.unique(rows[self._slots[rows] < 0])
        if self._used + len(new) > self._capacity:
            self._slots[:], self._used, new = -1, 0, np.unique(rows)
        for part in (new[each] for each in slices(len(new), _ROWS_AT_ONCE)):
            vectors = self._compute(part)
            if not len(self._values):
                self._values = np.empty((self._capacity, vectors.shape[1]), vectors.dtype)
            self._slots[part] = slots = self._used + np.arange(len(part))
            self._values[slots], self._used = vectors, self._used + len(part)
        return self._slots[rows]


def whole_domain(points: Points, rows: Indices) -> Boxes:
    """For each of ``rows``, the box of all that it may become."""
    far = np.full((len(rows), points.own.shape[1]), np.inf)
    return Boxes(rows, points.at_least(rows, -far), points.at_most(rows, far))


def nearest(points: Points, boxes: Boxes) -> Floats:
    """The point of each box that is nearest to its row, in every norm."""
    return points.own[boxes.rows].clip(boxes.low, boxes.high)


def is_empty(boxes: Boxes) -> Mask:
    return ((boxes.low > boxes.high) | (boxes.low == np.inf) | (boxes.high == -np.inf)).any(axis=1)


@np.errstate(over="ignore", invalid="ignore")
def within(points: Points, boxes: Boxes, reach: Floats, norm: float) -> Boxes:
    """The smallest boxes that hold all of ``boxes`` within ``reach`` of their rows; maybe empty."""
    rows, k, domain = boxes.rows, points.n_numeric, points.domain
    own, steps = points.own[rows], points.steps(rows, nearest(points, boxes))
    room = np.broadcast_to(reach[:, None], own.shape)
    if norm != math.inf:  # what the other columns must spend is not left for this one
        spent = steps**norm
        others = (spent.sum(axis=1, keepdims=True) - spent) * (1 - 1e-13)
        room = np.where(others > 0, np.maximum(room**norm - others, 0) ** (1 / norm), room)
    # Rounding must not cut off a point at the very reach. The corner of a real column must
    # still count as within it, so that it can be tried.
    room = room / np.where(domain.whole, SHORTENING**4, SHORTENING**0.5)
    width = np.hstack(
        [room[:, :k] * domain.movement.scale, np.where(room[:, k:] >= domain.cost, np.inf, 0)]
    )
    low = points.at_least(rows, np.maximum(boxes.low, own - width))
    return Boxes(rows, low, points.at_most(rows, np.minimum(boxes.high, own + width)))


def halves(points: Points, boxes: Boxes, column: Indices, cut: Floats) -> tuple[Boxes, Boxes]:
    """The part of each box in which ``column`` is at most ``cut``, and the rest."""
    at, low, high = (np.arange(len(cut)), column), boxes.low.copy(), boxes.high.copy()
    low[at], high[at] = np.nextafter(cut, np.inf), cut
    below = boxes._replace(high=points.at_most(boxes.rows, high))
    return below, boxes._replace(low=points.at_least(boxes.rows, low))


@np.errstate(invalid="ignore")
def bisection(points: Points, boxes: Boxes) -> tuple[Indices, Floats]:
    """The column in which each box is widest, and its middle. The box must hold two points."""
    low, high, k, scale = boxes.low, boxes.high, points.n_numeric, points.domain.movement.scale
    near, wide = nearest(points, boxes), high > low
    widths = np.hstack([(high - low)[:, :k] / scale, wide[:, k:] * points.domain.cost])
    column = np.where(wide, widths, -1).argmax(axis=1)
    at = np.arange(len(column)), column
    own, near, low, high = points.own[boxes.rows, column], near[at], low[at], high[at]
    stride = np.maximum(np.abs(near - own), np.append(scale, points.domain.cost)[column])
    stride = stride.clip(max=1e30)  # a search that never ends must stay within float32
    open_ended = np.where(high == np.inf, near + stride, near - stride)
    cut = np.where(np.isfinite(high - low), low + (high - low) / 2, open_ended)
    # A row's own level is nearer than every other, so it is parted from them first.
    cut = np.where((column >= k) & (near == own), np.minimum(own - (own > low), high - 1), cut)
    return column, np.where(cut < high, np.maximum(cut, low), low)
