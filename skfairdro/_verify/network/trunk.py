"""The ReLU layers above a sum of curves: their slope anywhere, and their rise within a ball."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from skfairdro._utils.norms import dual_norm
from skfairdro._verify.network.crown import Strip, enclose, enclose_by_side
from skfairdro._verify.network.curves import Curve
from skfairdro._verify.network.separable import CurveRegions, largest_rise
from skfairdro._verify.network.stages import RELU, Residual, Stage, dense

_MARGIN = 1 + 1e-10
# Past this many corners in a row, the curves with the most are boxes to the hidden layers.
MOST_CORNERS = 112


@dataclass(frozen=True)
class Trunk:
    """``state @ skip``, plus ReLU layers on the leading entries of the state, if there are any.

    Each of ``matrices`` follows a ReLU, and the last gives the outputs. The others are block
    diagonal, with ``n_blocks`` blocks.
    """

    skip: Tensor
    matrices: Sequence[Tensor] = ()
    biases: Sequence[Tensor] = ()
    n_blocks: int = 1

    @property
    def n_hidden(self) -> int:
        return len(self.matrices[0]) if self.matrices else 0

    def stages(self) -> list[Stage]:
        if not self.matrices:
            return [dense(self.skip)]
        branch: list[Stage] = [dense(torch.eye(len(self.skip), self.n_hidden, dtype=torch.float64))]
        for matrix, bias in zip(self.matrices, self.biases, strict=True):
            branch += [RELU, dense(matrix, bias)]
        return [Residual([dense(self.skip)], branch)]

    def hidden_inputs(self, state: Tensor) -> list[Tensor]:
        """What each ReLU reads."""
        inputs = [state[:, : self.n_hidden]] if self.matrices else []
        for matrix, bias in zip(self.matrices[:-1], self.biases, strict=False):
            inputs.append(inputs[-1].relu() @ matrix + bias)
        return inputs

    def __call__(self, state: Tensor) -> Tensor:
        outputs = state @ self.skip
        if not self.matrices:
            return outputs
        return outputs + self.hidden_inputs(state)[-1].relu() @ self.matrices[-1] + self.biases[-1]

    def on_state(self, hidden: Tensor, directions: Tensor) -> Tensor:
        """Weights on the whole state, from those on its hidden entries and the skip's own."""
        padded = torch.nn.functional.pad(hidden, (0, len(self.skip) - self.n_hidden))
        return padded + directions @ self.skip.T


def curve_constants(
    curves: Sequence[Curve], trunk: Trunk, directions: Tensor, norm: float
) -> Tensor:
    """A Lipschitz constant of each ``direction . outputs``; the least one if nothing is hidden.

    Whichever units are active, the gradient in the state lies in a box. Each column's slope is at
    most the largest product of a point of that box with one of its curve's slopes.
    """
    middle, spread = directions, torch.zeros_like(directions)
    for matrix in reversed(trunk.matrices):
        middle, spread = middle @ matrix.T, spread @ matrix.abs().T
        low, high = (middle - spread).clamp(max=0), (middle + spread).clamp(min=0)
        middle, spread = (high + low) / 2, (high - low) / 2
    middle = trunk.on_state(middle[:, : trunk.n_hidden], directions)
    spread = trunk.on_state(spread[:, : trunk.n_hidden], 0 * directions)
    steepest = directions.new_zeros(len(directions), len(curves))
    for index, slopes in enumerate(curve.slopes.T for curve in curves):
        steepest[:, index] = ((middle @ slopes).abs() + spread @ slopes.abs()).amax(1)
    return dual_norm(steepest, norm).nan_to_num(math.inf, math.inf) * _MARGIN


def box_rise(trunk: Trunk, state: Tensor, regions: CurveRegions, directions: Tensor) -> Tensor:
    """A quick and loose :func:`trunk_rise`, by interval arithmetic on the box around each ball."""
    low, high = state.clone(), state.clone()
    for curve, x, radii in regions.columns():
        here, (least, most) = curve(x), curve.extremes(x, radii)
        low, high = low.add_(least.sub_(here)), high.add_(most.sub_(here))
    top = _through(low, high, trunk.skip @ directions.T)[1]
    low, high = low[:, : trunk.n_hidden], high[:, : trunk.n_hidden]
    for matrix, bias in zip(trunk.matrices[:-1], trunk.biases, strict=False):
        low, high = (end + bias for end in _through(low.relu(), high.relu(), matrix))
    if trunk.matrices:
        top += _through(low.relu(), high.relu(), trunk.matrices[-1] @ directions.T)[1]
        top += trunk.biases[-1] @ directions.T
    return _rounded_up(top - trunk(state) @ directions.T)


def _through(low: Tensor, high: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The range of ``x @ matrix`` over a box."""
    middle, half = (high + low) / 2 @ matrix, (high - low) / 2 @ matrix.abs()
    return middle - half, middle + half


def _rounded_up(rise: Tensor) -> Tensor:
    return rise.nan_to_num(math.inf, math.inf).clamp(min=0) * _MARGIN


def trunk_rise(trunk: Trunk, state: Tensor, regions: CurveRegions, directions: Tensor) -> Tensor:
    """An upper bound on how far each ``direction . outputs`` can rise within each row's ball.

    The ReLUs give way to lines in three ways: with either lower line, and with the last layer's
    range alone. Each leaves a linear function of the state, which is a sum of curves.
    """
    n_rows = len(state)
    zeros = state.new_zeros(n_rows, len(directions), trunk.n_hidden)
    forms = [(zeros, zeros.sum(2))]
    if trunk.matrices:
        centres = trunk.hidden_inputs(state)
        ranges, strips = _hidden_ranges(trunk, centres, regions)
        sides = [
            enclose_by_side(RELU, centre, *ends) or strip
            for centre, ends, strip in zip(centres, ranges, strips, strict=True)
        ]
        last = trunk.matrices[-1] @ directions.T
        low, high = (end.relu() - centres[-1].relu() for end in ranges[-1])
        forms = [(zeros, _through(low, high, last)[1])]
        forms += [_substitute(trunk, strips, below, directions) for below in (strips, sides)]
    weights, shifts = (torch.stack(parts, 1) for parts in zip(*forms, strict=True))
    return _rounded_up(largest_rise(regions, trunk.on_state(weights, directions), shifts))


def _substitute(
    trunk: Trunk, above: Sequence[Strip], below: Sequence[Strip], directions: Tensor
) -> tuple[Tensor, Tensor]:
    """Weights on the first layer's change, and a shift, that bound the hidden layers' part."""
    weight, shift = directions, directions.new_zeros(())
    for matrix, top, bottom in reversed(list(zip(trunk.matrices, above, below, strict=True))):
        weight = weight @ matrix.T
        up, down = weight.clamp(min=0), weight.clamp(max=0)
        shift = shift + (up @ (top.offset + top.width)[..., None])[..., 0]
        shift = shift + (down @ (bottom.offset - bottom.width)[..., None])[..., 0]
        weight = up * top.slope[:, None] + down * bottom.slope[:, None]
    return weight, shift


def _hidden_ranges(
    trunk: Trunk, centres: Sequence[Tensor], regions: CurveRegions
) -> tuple[list[tuple[Tensor, Tensor]], list[Strip]]:
    """The range of each ReLU's input within the balls, and its strip there.

    A layer's input changes by a sum of curves, known at their corners, plus ``shift``, give or
    take ``slack``. The strips carry that form from one layer to the next.
    """
    changes, distances, shift, slack = _first_changes(regions, centres[0])
    ranges: list[tuple[Tensor, Tensor]] = []
    strips: list[Strip] = []
    for depth, centre in enumerate(centres):
        if depth:
            matrix, strip = trunk.matrices[depth - 1], strips[-1]
            changes = [
                _by_blocks(c * strip.slope[:, None], matrix, trunk.n_blocks) for c in changes
            ]
            shift = (strip.slope * shift + strip.offset) @ matrix
            slack = (strip.slope * slack + strip.width) @ matrix.abs()
        fall, rise = _extent(changes, distances, regions)
        low, high = centre + shift - slack - fall, centre + shift + slack + rise
        if depth:
            least, most = _through(ranges[-1][0].relu(), ranges[-1][1].relu(), matrix)
            bias = trunk.biases[depth - 1]
            low, high = low.maximum(least + bias), high.minimum(most + bias)
        ranges.append((low.minimum(centre), high.maximum(centre)))
        strips.append(enclose(RELU, centre, *ranges[-1]))
    return ranges, strips


def _by_blocks(x: Tensor, matrix: Tensor, n_blocks: int) -> Tensor:
    """``x @ matrix`` for a block diagonal matrix."""
    blocks = matrix.view(n_blocks, len(matrix) // n_blocks, n_blocks, -1).diagonal(0, 0, 2)
    parts = (
        x.reshape(-1, n_blocks, len(blocks)).transpose(0, 1) @ blocks.permute(2, 0, 1).contiguous()
    )
    return parts.transpose(0, 1).reshape(*x.shape[:-1], -1)


def _first_changes(
    regions: CurveRegions, centre: Tensor
) -> tuple[list[Tensor], list[Tensor], Tensor, Tensor]:
    """Some curves' changes and distances at their corners, and one box for all the others."""
    columns, width = regions.columns(), centre.shape[1]
    corners = [curve.corners(x, radii) for curve, x, radii in columns]
    changes, distances, room = [], [], MOST_CORNERS
    shift, slack = torch.zeros_like(centre), torch.zeros_like(centre)
    for index in sorted(range(len(columns)), key=lambda j: corners[j].shape[1]):
        (curve, x, radii), inputs = columns[index], corners[index]
        here, room = curve(x)[:, :width], room - inputs.shape[1]
        if room >= 0 or inputs.shape[1] <= 3:
            changes.append(curve(inputs)[..., :width] - here[:, None])
            distances.append(((inputs - x[:, None]) / curve.step).abs().clamp(min=1e-200))
        else:
            least, most = (end[:, :width] for end in curve.extremes(x, radii))
            shift, slack = shift + (most + least) / 2 - here, slack + (most - least) / 2
    return changes, distances, shift, slack


def _extent(
    changes: Sequence[Tensor], distances: Sequence[Tensor], regions: CurveRegions
) -> tuple[Tensor, Tensor] | tuple[float, float]:
    """How far each entry of a sum of curves can fall and rise: in the box, or by its secants."""
    if not changes:
        return 0.0, 0.0

    def each_way(change: Tensor) -> Tensor:
        return torch.stack([change.amin(1).neg_(), change.amax(1)]).clamp_(min=0)

    extent = reduce(Tensor.add_, map(each_way, changes))
    if regions.norm < math.inf and len(changes) > 1:
        secants = (each_way(c / d[..., None]) for c, d in zip(changes, distances, strict=True))
        if regions.norm == 1:
            slope = reduce(torch.maximum, secants)
        else:
            slope = reduce(Tensor.add_, map(Tensor.square_, secants)).sqrt_()
        extent = extent.fmin(regions.radii[:, None] * slope)
    return extent[0], extent[1]
