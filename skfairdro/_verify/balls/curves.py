"""Balls for a curves net, whose state is a sum of one curve for each column.

The columns compete only for the radius. Each column's distances are cut into rings, its best gain
in each ring is exact, and a price on distance shares the radius out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from skfairdro._utils.norms import dual_norm
from skfairdro._utils.types import Floats, Indices
from skfairdro._verify.balls.view import ModelView, Objective, StagedView, as_vectors, like_radii
from skfairdro._verify.lipschitz.constants import MARGIN
from skfairdro._verify.model import StagedModel
from skfairdro._verify.network.curves import Curve
from skfairdro._verify.network.relaxation import (
    AffineForm,
    Band,
    Enclosure,
    Intervals,
    Plane,
    Region,
    Relaxation,
    dot,
)
from skfairdro._verify.network.stages import run

N_RINGS = 8
_EDGES = torch.linspace(0, 1, N_RINGS + 1, dtype=torch.float64)
_N_PRICES = 10
_VALUES_AT_ONCE = 2**22
_ROWS_AT_ONCE = 512
_TIGHT_ROWS_AT_ONCE = 256  # each holds a vector for each corner
# Past this many corners in a row, the curves with the most are boxes to the hidden layers.
_MOST_CORNERS = 112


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


@dataclass(eq=False)
class CurveBoxes(Region[Tensor]):
    """The box around each ball, by interval arithmetic: quick and loose."""

    allowed: CurveMoves

    @cached_property
    def _state(self) -> Intervals:
        return _ranges(self.allowed, self.allowed.columns())

    def enclose(self) -> list[Enclosure]:
        return self.relaxation.forward(self.centres, self._state)

    def choices(self) -> list[list[Band]]:
        return [[each.flat for each in self.enclosures]]

    def highest(self, planes: list[Plane]) -> Tensor:
        (weights, shift, slack, _), (middle, radius, _) = planes[0], self._state
        return shift + slack + dot(weights, middle) + dot(weights.abs(), radius)


@dataclass(eq=False)
class CurveBalls(Region[Tensor]):
    """The balls themselves. A linear function of the state is a sum of scalar curves."""

    allowed: CurveMoves

    def enclose(self) -> list[Enclosure]:
        """The lines of the state's form are the curves' changes at their corners."""
        if not self.centres:
            return []
        columns, room = self.allowed.columns(), _MOST_CORNERS
        corners = [curve.corners(x, radii) for curve, x, radii in columns]
        changes, distances, boxed = [], [], []
        for index in sorted(range(len(columns)), key=lambda j: corners[j].shape[1]):
            (curve, x, _), inputs = columns[index], corners[index].T.contiguous()
            room -= len(inputs)
            if room >= 0 or len(inputs) <= 3:
                changes.append(curve(inputs).sub_(curve(x)))
                distances.append(((inputs - x) / curve.step).abs().clamp(min=1e-200))
            else:
                boxed.append(columns[index])
        middle, rest, _ = _ranges(self.allowed, boxed)
        form, extent = AffineForm(middle, changes, rest), partial(self._extent, distances)
        fall, rise = extent(changes)
        state = Intervals.between(middle - rest - fall, middle + rest + rise, form)
        return self.relaxation.forward(self.centres, state, extent)

    def _extent(self, distances: list[Tensor], changes: list[Tensor]) -> tuple[Tensor, Tensor]:
        """How far each entry of a sum of curves can fall and rise: in the box, or by secants."""

        def each_way(change: Tensor) -> Tensor:
            return torch.stack([change.amin(0).neg_(), change.amax(0)]).clamp_(min=0)

        norm = self.allowed.norm
        extent = reduce(Tensor.add_, map(each_way, changes)) if changes else torch.zeros(2)
        if norm < math.inf and len(changes) > 1:
            secants = (each_way(c / d[..., None]) for c, d in zip(changes, distances, strict=True))
            if norm == 1:
                slope = reduce(torch.maximum, secants)
            else:
                slope = reduce(Tensor.add_, map(Tensor.square_, secants)).sqrt_()
            extent = extent.fmin(self.allowed.radii[:, None] * slope)
        return extent[0], extent[1]

    def choices(self) -> list[list[Band]]:
        """The last layer's range alone is a third way, which wins on large balls."""
        flat = [each.flat for each in self.enclosures]
        return [flat, *super().choices()] if flat else [flat]

    def highest(self, planes: list[Plane]) -> Tensor:
        n_rows, n_directions = len(self.allowed.radii), planes[0].weights.shape[-2]
        weights = [plane.weights.expand(n_rows, -1, -1) for plane in planes]
        shifts = [(plane.shift + plane.slack).expand(n_rows, n_directions) for plane in planes]
        return largest_rise(self.allowed, torch.stack(weights, 1), torch.stack(shifts, 1))


def _ranges(allowed: CurveMoves, columns: list[tuple[Curve, Tensor, Tensor]]) -> Intervals:
    """The exact range of each entry of the change of the sum of some ``columns``, on a box."""
    low = high = allowed.radii.new_zeros(len(allowed.radii), allowed.curves[0].values.shape[1])
    for curve, x, radii in columns:
        here, (least, most) = curve(x), curve.extremes(x, radii)
        low, high = least.sub_(here).add_(low), most.sub_(here).add_(high)
    return Intervals.between(low, high)


class CurvesView(StagedView):
    """Each curve's step holds the units and the scalers."""

    bounded = True
    driven: Indices

    def __init__(self, view: ModelView, model: StagedModel, curves: list[Curve]) -> None:
        super().__init__(view, model)
        self.stages, self.driven = model.stages, self.feeds.columns
        self.curves = [replace(c, step=s) for c, s in zip(curves, self.steps.tolist(), strict=True)]
        parts = [(model.state(X), model.inputs(X, self.feeds.inputs)) for X in self._received()]
        self.origin = torch.cat([state for state, _ in parts])
        self._inputs = torch.from_numpy(np.vstack([inputs.toarray() for _, inputs in parts]))
        relaxation = Relaxation.of(self.stages, self.origin.shape[1], math.inf)
        assert relaxation is not None
        self._relaxation = relaxation
        self._constants: dict[tuple[float, bytes], Floats] = {}

    @cached_property
    def _rest(self) -> Tensor:
        """Each row's state without the curves that move."""
        rest = self.origin.clone()
        for part, inputs in zip(rest.split(4096), self._inputs.split(4096), strict=True):
            for curve, x in zip(self.curves, inputs.T, strict=True):
                part.sub_(curve(x))
        return rest

    def _moved(self, rows: Indices, moves: Tensor) -> Tensor:
        state = self._rest.index_select(0, index := torch.tensor(rows))
        for curve, x, move in zip(self.curves, self._inputs[index].T, moves.T, strict=True):
            state = state.add_(curve(x + move * curve.step))
        return state

    def lipschitz(self, directions: ArrayLike, norm: float, method: str = "auto") -> Floats:
        """Every ``method`` gives the same constant, which is exact for an additive net."""
        if method == "exact" and self._relaxation.activations:
            raise ValueError(
                "The 'exact' Lipschitz constant cannot apply to a curves net with hidden layers: "
                "use 'auto' instead."
            )
        vectors = as_vectors(directions)
        if (key := (norm, vectors.numpy().tobytes())) not in self._constants:
            # Whichever units are active, the gradient in the state lies in a box.
            middle, radius, _ = self._relaxation.gradients(vectors)
            slopes = (curve.slopes.T for curve in self.curves)
            steepest = [((middle @ each).abs() + radius @ each.abs()).amax(1) for each in slopes]
            found = dual_norm(torch.stack(steepest, 1), norm).nan_to_num(math.inf, math.inf)
            self._constants[key] = found.numpy() * MARGIN
        return self._stretch(norm) * self._constants[key]

    def spans(self, rows: Indices) -> Floats:
        return self._spans[rows]

    @cached_property
    def _spans(self) -> Floats:
        parts = zip(self.curves, self._inputs.T, self.driven, strict=True)
        lengths = (curve.farthest(x).numpy() * self.movable[:, j] for curve, x, j in parts)
        return sum(lengths, np.zeros(len(self.origin)))

    def _allowed(self, rows: Indices, radii: Floats, norm: float) -> CurveMoves:
        movable = torch.from_numpy(self.movable[rows][:, self.driven])
        reach = torch.tensor(np.minimum(radii, self.spans(rows)))
        return CurveMoves(self.curves, self._inputs[torch.tensor(rows)], movable, reach, norm)

    def _rows_at_once(self, n_directions: int, norm: float, method: str) -> int:
        most = max(len(self.curves) * N_RINGS, *(max(c.values.shape) for c in self.curves))
        limit = _TIGHT_ROWS_AT_ONCE if method == "auto" else _ROWS_AT_ONCE
        return min(max(_VALUES_AT_ONCE // (3 * n_directions * most), 4), limit)

    def _region(
        self, rows: Indices, centres: list[Tensor], radii: Floats, norm: float, method: str
    ) -> Region[Tensor]:
        kind = CurveBalls if method == "auto" else CurveBoxes
        return kind(self._relaxation, centres, self._allowed(rows, radii, norm))

    def propose(
        self, objective: Objective, rows: Indices, start: Floats, radii: Floats, norm: float
    ) -> Floats:
        """The stages are taken as linear at ``start``, and the curves as they are."""
        moves, radii = np.zeros(start.shape), np.minimum(radii, self.spans(rows))
        for part in like_radii(radii, self._rows_at_once(1, norm, "fast")):
            with torch.enable_grad():
                state = self._state(rows[part], start[part]).requires_grad_()
                values = objective(run(self.stages, state), rows[part])
                (weights,) = torch.autograd.grad(values.sum(), state)
            allowed = self._allowed(rows[part], radii[part], norm)
            moves[part[:, None], self.driven] = best_moves(allowed, weights.nan_to_num(0, 0, 0))
        return moves * self.movable[rows]
