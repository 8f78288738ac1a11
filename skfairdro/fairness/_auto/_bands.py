"""The mathematics of keeping many values inside one band whose position is free.

A band with top ``c`` reaches down to ``shrink * c - width``. So ``shrink=1`` bounds the highest
value minus the lowest, and ``width=0`` bounds their ratio. No pairs of values are formed.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import nnls

from skfairdro._utils.types import Floats, Indices, Mask

_WORKING_VALUES = 15
_WORKING_ROUNDS = 8


def band_shape(bound: float, ratio: bool) -> tuple[float, float]:
    """The ``shrink`` and ``width`` of the band that a bound stands for."""
    return (max(1 - bound, 1e-9), 0.0) if ratio else (1.0, bound)


def multiplier_step(
    pushed: Floats, steps: Floats, shrink: float, width: float, ends: Mask, margins: Any = 0.0
) -> Floats:
    """One proximal ascent step on the signed multipliers of some bands, each in a row.

    ``pushed`` is ``multipliers + steps * values``, with positive ``steps``. A multiplier stays
    positive above the band and negative below it. The top of the band is put where the two
    sides balance, which is the root of a decreasing piecewise linear function. ``ends`` says which
    values must stay under the top by their ``margins``, and which above the bottom.
    """
    high, low = 1.0 * ends
    upper, lower = pushed + steps * margins, pushed + steps * (width - margins)
    # As the top rises past a knot, a cell stops pushing down, or starts pushing up.
    knots = np.hstack([upper / steps, lower / (steps * shrink)])
    bands = np.arange(len(knots))[:, None]
    order = knots.argsort()
    stopping = high * np.array([steps, upper])
    starting = low * np.array([shrink**2 * steps, shrink * lower])
    changes = np.concatenate([-stopping, starting], axis=2)[:, bands, order]
    slopes, offsets = stopping.sum(axis=2, keepdims=True) + changes.cumsum(axis=2)
    knots = knots[bands, order]
    # The root lies between the last knot at which the push is still downwards, and the next.
    last = np.maximum((slopes * knots < offsets)[:, :-1].sum(axis=1, keepdims=True) - 1, 0)
    top = offsets[bands, last] / np.maximum(slopes[bands, last], 1e-300)
    top = np.minimum(np.maximum(top, knots[bands, last]), knots[bands, last + 1])
    above, below = upper - steps * top, lower - steps * shrink * top
    return high * np.maximum(above, 0) + low * np.minimum(below, 0)


@dataclass(frozen=True)
class LinearBand:
    """Values that must come inside a band by their ``margins``, and their derivatives.

    With ``shrink=None`` the values must instead be at most ``width``.
    """

    values: Floats
    slopes: Floats
    shrink: float | None
    width: float
    margins: Any = 0.0

    def take(self, at: Indices) -> "LinearBand":
        margins = np.broadcast_to(self.margins, self.values.shape)[at]
        return replace(self, values=self.values[at], slopes=self.slopes[at], margins=margins)


def against_first(band: LinearBand, direction: int) -> LinearBand:
    """The band's limit only from the first value down to the others, or with -1 up to them."""
    assert band.shrink is not None
    high, low = (slice(1), slice(1, None))[::direction]
    values = band.shrink * (band.values + band.margins)[high] - (band.values - band.margins)[low]
    return LinearBand(values, band.shrink * band.slopes[high] - band.slopes[low], None, band.width)


def extremes(values: Floats, margins: Any, count: int) -> Indices:
    """The positions of the ``count`` values that reach lowest with their margins, and highest."""
    lowest, highest = (np.argsort(values + m, kind="stable") for m in (-margins, margins))
    return np.union1d(lowest[:count], highest[-count:])


def shortest_move(bands: list[LinearBand]) -> Floats:
    """The shortest move of the variables that puts every linearised value inside its band.

    If there is none, the move that comes closest. Few values can bind, so it starts from the
    extreme ones and adds those that each move would make extreme.
    """
    working = [extremes(band.values, band.margins, _WORKING_VALUES) for band in bands]
    for _ in range(_WORKING_ROUNDS):
        pairs = list(zip(bands, working, strict=True))
        move = _solve([band.take(at) for band, at in pairs])
        working = [
            np.union1d(at, extremes(b.values + b.slopes @ move, b.margins, _WORKING_VALUES))
            for b, at in pairs
        ]
        if sum(map(len, working)) == sum(len(at) for _, at in pairs):
            break
    return move


def _solve(bands: list[LinearBand]) -> Floats:
    """Non-negative least squares on the dual. A band's top is one more, almost free, variable."""
    scale = max(np.linalg.norm(band.slopes, axis=1).max() for band in bands)
    if not scale > 0:
        return np.zeros(bands[0].slopes.shape[1])
    slopes, tops, room = [], [], []
    for index, band in enumerate(bands):
        own_top = np.zeros((len(band.values), len(bands)))
        own_top[:, index] = 30 * scale
        if band.shrink is None:
            sides = [(band.slopes, 0 * own_top, band.width - band.values)]
        else:
            top = (band.values.max() + band.values.min() + band.width) / (1 + band.shrink)
            bottom = band.shrink * top - band.width
            sides = [
                (band.slopes, -own_top, top - band.values - band.margins),
                (-band.slopes, band.shrink * own_top, band.values - band.margins - bottom),
            ]
        for side_slopes, side_tops, side_room in sides:
            slopes.append(side_slopes)
            tops.append(side_tops)
            room.append(side_room)
    matrix = np.hstack([np.vstack(slopes), np.vstack(tops)])
    softness = 0.02 * np.linalg.norm(np.vstack(slopes), axis=1) + 1e-4 * scale
    system = np.vstack([np.linalg.qr(matrix.T, mode="r"), np.diag(softness)])
    target = np.zeros(len(system))
    target[-len(softness) :] = -np.concatenate(room) / softness
    multipliers = nnls(system, target, maxiter=30 * len(softness))[0]
    return -multipliers @ np.vstack(slopes)
