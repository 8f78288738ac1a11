"""The mathematics of keeping many values inside one band whose position is free.

A band with top ``c`` reaches down to ``shrink * c - width``. So ``shrink=1`` bounds the highest
value minus the lowest, and ``width=0`` bounds their ratio. No pairs of values are formed.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from skfairdro._utils.types import Floats, Indices, Mask

_WORKING_VALUES = 15
_WORKING_ROUNDS = 8


def band_shape(bound: float, ratio: bool) -> tuple[float, float]:
    """The ``shrink`` and ``width`` of the band that a bound stands for."""
    return (max(1 - bound, 1e-9), 0.0) if ratio else (1.0, bound)


def multiplier_step(
    pushed: Floats, steps: Floats, shrink: float, width: float, ends: Mask | None = None
) -> Floats:
    """One proximal ascent step on the signed multipliers of a band.

    ``pushed`` is ``multipliers + steps * values``, with positive ``steps``. A multiplier stays
    positive above the band and negative below it. The top of the band is put where the two
    sides balance, which is the root of a decreasing piecewise linear function. ``ends`` says which
    values must stay under the top, and which above the bottom; by default all must do both.
    """
    high, low = (1.0, 1.0) if ends is None else 1.0 * ends
    lower = pushed + steps * width
    # As the top rises past a knot, a cell stops pushing down, or starts pushing up.
    knots = np.concatenate([pushed / steps, lower / (steps * shrink)])
    order = knots.argsort()
    slopes = np.concatenate([-high * steps, low * shrink**2 * steps])[order].cumsum()
    slopes += (high * steps).sum()
    offsets = np.concatenate([-high * pushed, low * shrink * lower])[order].cumsum()
    offsets += (high * pushed).sum()
    knots = knots[order]
    top = np.interp(0, slopes * knots - offsets, knots)
    above, below = pushed - steps * top, lower - steps * shrink * top
    return high * np.maximum(above, 0) + low * np.minimum(below, 0)


@dataclass(frozen=True)
class LinearBand:
    """Values that must come inside a band, and their derivatives in some variables.

    With ``shrink=None`` the values must instead be at most ``width``.
    """

    values: Floats
    slopes: Floats
    shrink: float | None
    width: float


def against_first(band: LinearBand, direction: int) -> LinearBand:
    """The band's limit only from the first value down to the others, or with -1 up to them."""
    assert band.shrink is not None
    high, low = (slice(1), slice(1, None))[::direction]
    values, slopes = (band.shrink * part[high] - part[low] for part in (band.values, band.slopes))
    return LinearBand(values, slopes, None, band.width)


def extremes(values: Floats, count: int) -> Indices:
    """The positions of the ``count`` lowest and highest values, in the order of the values."""
    order = np.argsort(values, kind="stable")
    return order if len(order) <= 2 * count else np.concatenate([order[:count], order[-count:]])


def shortest_move(bands: list[LinearBand]) -> Floats:
    """The shortest move of the variables that puts every linearised value inside its band.

    If there is none, the move that comes closest. Few values can bind, so it starts from the
    extreme ones and adds those that each move would make extreme.
    """
    working = [extremes(band.values, _WORKING_VALUES) for band in bands]
    for _ in range(_WORKING_ROUNDS):
        pairs = list(zip(bands, working, strict=True))
        move = _solve([replace(b, values=b.values[at], slopes=b.slopes[at]) for b, at in pairs])
        working = [
            np.union1d(at, extremes(b.values + b.slopes @ move, _WORKING_VALUES)) for b, at in pairs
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
                (band.slopes, -own_top, top - band.values),
                (-band.slopes, band.shrink * own_top, band.values - bottom),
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
