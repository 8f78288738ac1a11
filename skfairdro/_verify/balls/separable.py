"""The largest rise of a sum of curves within a ball: a bound on it, and a move that is near it.

The columns compete only for the radius. Each column's distances are cut into rings, its best gain
in each ring is exact, and a price on distance shares the radius out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from skfairdro._utils.norms import dual_norm
from skfairdro._verify.network.curves import Curve

N_RINGS = 8
_EDGES = torch.linspace(0, 1, N_RINGS + 1, dtype=torch.float64)
_N_PRICES = 10


@dataclass(frozen=True)
class CurveMoves:
    """Some rows' ``inputs`` to the curves, which of them can move, and a finite radius each."""

    curves: Sequence[Curve]
    inputs: Tensor
    movable: Tensor
    radii: Tensor
    norm: float

    def columns(self) -> list[tuple[Curve, Tensor, Tensor]]:
        """Each curve, its input in each row, and how far that can move."""
        radii = (self.radii[:, None] * self.movable).T.contiguous()
        return list(zip(self.curves, self.inputs.T.contiguous(), radii, strict=True))


def _candidates(curve: Curve, x: Tensor, radii: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    """Every corner and edge of a ring: its move as a share of the radius, its gain, its ring."""
    reach = (radii * curve.step)[:, None]
    edges = torch.cat([_EDGES, -_EDGES[1:]])
    corners = curve.corners(x, radii)
    values = curve.along(weights, torch.cat([x[:, None] + reach * edges, corners], 1))
    shares = ((corners - x[:, None]) / reach).nan_to_num(0, 0, 0).clamp(-1, 1)
    shares = torch.cat([edges.expand(len(x), -1), shares], 1)[:, None]
    rings = (shares.abs() * N_RINGS).ceil().long().expand_as(values)
    return shares, values - values[..., :1], rings


def _ring_maxima(values: Tensor, rings: Tensor) -> Tensor:
    """The largest value in each ring, or zero. Ring 0 is the row itself."""
    return values.new_zeros(*values.shape[:2], N_RINGS + 1).scatter_reduce_(
        2, rings, values, "amax"
    )


def largest_rise(allowed: CurveMoves, weights: Tensor, shifts: Tensor) -> Tensor:
    """A bound on ``shift + weights . (change of the sum)`` within each ball, as (rows, D).

    ``weights`` (rows, V, D, width) and ``shifts`` (rows, V, D) hold V functions for each of the D,
    any of which will do. The one that is least over the box is bounded over the ball.
    """
    gains, slopes = [], []
    for column in allowed.columns():
        shares, values, rings = _candidates(*column, weights.flatten(1, 2))
        gains.append(_ring_maxima(values, rings))
        if allowed.norm < math.inf:
            slopes.append(_ring_maxima(values / shares.abs().clamp(min=1e-200), rings))
    gain = torch.stack(gains, 2).cummax(3).values.unflatten(1, shifts.shape[1:])
    in_box, best = (shifts + gain[..., -1].sum(3)).min(1, keepdim=True)
    if allowed.norm == math.inf or len(gains) == 1:
        return in_box[:, 0]
    slope = torch.stack(slopes, 2).unflatten(1, shifts.shape[1:])
    gain, slope = (part.take_along_dim(best[..., None, None], 1)[:, 0] for part in (gain, slope))
    return shifts.gather(1, best)[:, 0] + _priced(gain, slope, allowed.norm)


def _priced(gain: Tensor, slope: Tensor, norm: float) -> Tensor:
    """The dual bound on a sum over columns, given their ``gain`` up to each ring's outer edge.

    Within a ring, the share ``t`` of the radius gains at most ``min(slope * t, gain)`` and costs
    ``t^norm``. Every price gives a bound, and the least is sought by bisection.
    """
    slope = slope[..., 1:].maximum(F.pad(gain[..., 1:-1] / _EDGES[1:-1], (1, 0)))
    gain = gain[..., 1:]
    full = (gain / slope).nan_to_num(0, 0, 0)
    best = gain[..., -1].sum(-1).minimum(dual_norm(slope.amax(-1), norm))
    low, high = torch.zeros_like(best), best
    for _ in range(_N_PRICES):
        price = (low + high) / 2
        each = price[..., None, None].clamp(min=1e-200)
        wanted = full * (slope > each) if norm == 1 else full.minimum(slope / (2 * each))
        shares = wanted.clamp(_EDGES[:-1], _EDGES[1:])
        costs = shares**norm
        net, ring = (gain.minimum(slope * shares) - each * costs).max(-1, keepdim=True)
        best = best.minimum(each[..., 0, 0] + net.sum((-2, -1)))
        over = costs.gather(-1, ring).sum((-2, -1)) > 1
        low, high = torch.where(over, price, low), torch.where(over, high, price)
    return best


def best_moves(allowed: CurveMoves, weights: Tensor) -> Tensor:
    """A move within each ball that makes ``weights . (sum of the curves)`` large; not a bound."""
    gains, moves = [], []
    for column in allowed.columns():
        shares, values, rings = (part[:, 0] for part in _candidates(*column, weights[:, None]))
        values = values * (1 - 1e-9 * shares.abs())  # on a flat part, go no further than needed
        gains.append(_ring_maxima(values[:, None], rings[:, None])[:, 0])
        chosen = torch.where(values == gains[-1].gather(1, rings), rings, 0)
        moves.append(F.pad(torch.zeros_like(gains[-1]).scatter_(1, chosen, shares)[:, 1:], (1, 0)))
    gain, move = torch.stack(gains, 1), torch.stack(moves, 1)
    rings = gain.argmax(2, keepdim=True)
    if allowed.norm < math.inf:
        rings = _affordable(gain, move.abs() ** allowed.norm, rings)
    return move.gather(2, rings)[..., 0] * allowed.radii[:, None]


def _affordable(gain: Tensor, costs: Tensor, dearest: Tensor) -> Tensor:
    """A ring for each column at a cost of one at most: by price, or all for the best column."""
    tops = gain.amax(2, keepdim=True)
    low, high = torch.zeros_like(tops[:, :1]), tops.sum(1, keepdim=True)
    rings = torch.zeros_like(dearest)
    for step in range(_N_PRICES):
        price = (low + high) / 2 if step else low
        choice = (gain - price * costs).argmax(2, keepdim=True)
        over = costs.gather(2, choice).sum(1, keepdim=True) > 1
        low, high = torch.where(over, price, low), torch.where(over, high, price)
        rings = torch.where(over, rings, choice)
    top, column = tops.max(1, keepdim=True)
    alone = torch.zeros_like(rings).scatter_(1, column, dearest.gather(1, column))
    return torch.where(top > gain.gather(2, rings).sum(1, keepdim=True), alone, rings)
