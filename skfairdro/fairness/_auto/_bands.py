"""The mathematics of keeping many values inside one band whose position is free.

A band with top ``c`` reaches down to ``shrink * c - width``. So ``shrink=1`` bounds the highest
value minus the lowest, and ``width=0`` bounds their ratio. No pairs of values are formed.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

Floats = NDArray[np.float64]


def band_shape(bound: float, ratio: bool) -> tuple[float, float]:
    """The ``shrink`` and ``width`` of the band that a bound stands for."""
    return (max(1 - bound, 1e-9), 0.0) if ratio else (1.0, bound)


def multiplier_step(pushed: Floats, steps: Floats, shrink: float, width: float) -> Floats:
    """One proximal ascent step on the signed multipliers of a band.

    ``pushed`` is ``multipliers + steps * values``, with positive ``steps``. A multiplier stays
    positive above the band and negative below it. The top of the band is put where the two
    sides balance, which is the root of a decreasing piecewise linear function.
    """
    lower = pushed + steps * width
    # As the top rises past a knot, a cell stops pushing down, or starts pushing up.
    knots = np.concatenate([pushed / steps, lower / (steps * shrink)])
    order = knots.argsort()
    slopes = np.concatenate([-steps, shrink**2 * steps])[order].cumsum() + steps.sum()
    offsets = np.concatenate([-pushed, shrink * lower])[order].cumsum() + pushed.sum()
    knots = knots[order]
    top = np.interp(0, slopes * knots - offsets, knots)
    return np.maximum(pushed - steps * top, 0) + np.minimum(lower - steps * shrink * top, 0)


@dataclass(frozen=True)
class Band:
    """Values that must come inside a band, and their derivatives in some variables.

    With ``shrink=None`` the values must instead be at most ``width``.
    """

    values: Floats
    slopes: Floats
    shrink: float | None
    width: float


def shortest_move(bands: list[Band]) -> Floats:
    """The shortest move of the variables that puts every linearised value inside its band.

    If there is none, the move that comes closest. Solved in the dual, by non-negative least
    squares; the top of each band is one more variable, which moves almost freely.
    """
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
