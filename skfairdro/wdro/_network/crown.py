"""Upper bounds on a network's outputs over a ball, by linear enclosures of its activations."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from skfairdro.wdro._network.circuit import Circuit, Terms
from skfairdro.wdro._network.stages import Activation, dual_norm

_MARGIN = 1 + 1e-10


@dataclass(frozen=True)
class _Strip:
    """A gate's output changes by ``slope * change of input + offset``, give or take ``width``."""

    slope: Tensor
    offset: Tensor
    width: Tensor


@dataclass(frozen=True)
class Balls:
    """For each row, a radius and the moves that it may make (1) or not (0)."""

    radii: Tensor
    movable: Tensor
    norm: float


def values_per_row(circuit: Circuit, n_directions: int) -> int:
    """The size of the largest array that :func:`largest_rise` holds for one row."""
    widths = [gate.width for gate in circuit.gates]
    n_inputs = len(circuit.entry) + sum(len(extra) for extra in circuit.extras)
    return max([n_directions, *widths[1:], 1]) * max([n_inputs, *widths, 1])


def largest_rise(
    circuit: Circuit, centres: Sequence[Tensor], balls: Balls, directions: Tensor
) -> Tensor:
    """An upper bound on how far each ``direction . outputs`` can rise within each row's ball.

    ``centres`` holds the gates' inputs at the rows themselves. The method is known as CROWN.
    The last pass is made twice, since neither choice of lower line for a ReLU is always better.
    """
    inputs = torch.cat([circuit.entry, *circuit.extras])
    strips: list[_Strip] = []
    flatter: list[_Strip] = []
    readers = [_enter(gate.terms, inputs) for gate in circuit.gates]
    for gate, terms, centre in zip(circuit.gates, readers, centres, strict=True):
        shift, reach = _substitute(circuit, readers, terms, balls, strips)
        low, high = centre + shift - reach, centre + shift + reach
        strips.append(_enclose(gate.activation, centre, low, high))
        flatter.append(_enclose_by_side(gate.activation, centre, low, high) or strips[-1])
    output = {key: matrix @ directions.T for key, matrix in circuit.output.items()}
    output = _enter(output, inputs)
    rise = torch.add(*_substitute(circuit, readers, output, balls, strips))
    if any(gate.activation.leak is not None for gate in circuit.gates):
        other = torch.add(*_substitute(circuit, readers, output, balls, strips, flatter))
        rise = torch.minimum(rise, other)
    return rise.nan_to_num(torch.inf, torch.inf).clamp(min=0) * _MARGIN


def _enter(terms: Terms, inputs: Tensor) -> Terms:
    """The terms with the state replaced by the moves, and with a row for each value read."""
    return {key: (inputs @ matrix if key == 0 else matrix).T for key, matrix in terms.items()}


def _substitute(
    circuit: Circuit,
    readers: Sequence[Terms],
    terms: Terms,
    balls: Balls,
    strips: Sequence[_Strip],
    below: Sequence[_Strip] | None = None,
) -> tuple[Tensor, Tensor]:
    """Substitute the strips backwards: ``terms`` lies within ``shift`` plus or minus ``reach``.

    With ``below``, the strips for negative coefficients, only the upper end holds.
    """
    pending = dict(terms)
    shift = reach = balls.radii.new_zeros(len(balls.radii), 1)
    for source in range(max(pending), 0, -1):
        if source not in pending:
            continue
        weight, strip = pending.pop(source), strips[source - 1]
        parts = [(weight, strip)]
        if below is not None:
            parts = [(weight.clamp(min=0), strip), (weight.clamp(max=0), below[source - 1])]
        through = None
        for part, lines in parts:
            shift = shift + _dot(part, lines.offset)
            reach = reach + _dot(part.abs(), lines.width)
            scaled = part * lines.slope[:, None]
            through = scaled if through is None else through.add_(scaled)
        for key, matrix in readers[source - 1].items():
            added = through @ matrix
            pending[key] = pending[key] + added if key in pending else added
    n_moves = len(circuit.entry)
    slope = dual_norm(pending[0][..., :n_moves] * balls.movable[:, None], balls.norm)
    if circuit.extras:
        extras = pending[0][..., n_moves:].unflatten(-1, (len(circuit.extras), -1))
        slope = slope + dual_norm(extras, 2).sum(-1)
    return shift, reach + balls.radii[:, None] * slope


def _dot(weight: Tensor, values: Tensor) -> Tensor:
    """``weight @ values`` row by row, where ``weight`` may be the same for all rows."""
    return values @ weight.T if weight.ndim == 2 else (weight @ values[:, :, None])[:, :, 0]


def _enclose(activation: Activation, centre: Tensor, low: Tensor, high: Tensor) -> _Strip:
    """The narrowest strip parallel to the chord over ``[low, high]``."""
    if activation.turning is None:
        width = activation.spread * torch.maximum(high - centre, centre - low)
        return _Strip(torch.full_like(low, activation.middle), torch.zeros_like(low), width)
    chord = (activation(high) - activation(low)) / (high - low)
    slope = chord.nan_to_num(activation.middle).clamp(activation.low, activation.high)
    return _strip(activation, centre, slope, [low, high, *activation.turning(slope)])


def _enclose_by_side(
    activation: Activation, centre: Tensor, low: Tensor, high: Tensor
) -> _Strip | None:
    """For a ReLU, the strip parallel to its longer linear piece."""
    if activation.leak is None:
        return None
    slope = torch.where(high > -low, low.new_ones(()), activation.leak)
    return _strip(activation, centre, slope, [low, high, torch.zeros_like(low)])


def _strip(activation: Activation, centre: Tensor, slope: Tensor, points: list[Tensor]) -> _Strip:
    """The strip with this slope, given the ends of the range and then the turning points."""
    inside = torch.stack(points).clamp(points[0], points[1])
    error = activation(inside) - slope * inside - (activation(centre) - slope * centre)
    least, most = error.amin(0), error.amax(0)
    return _Strip(slope, (most + least) / 2, (most - least) / 2)
