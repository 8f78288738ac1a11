"""Upper bounds on a network's outputs over a ball, by linear enclosures of its activations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate

import torch
from torch import Tensor

from skfairdro._utils.norms import dual_norm
from skfairdro._verify.network.circuit import Circuit, Terms
from skfairdro._verify.network.ellipsoids import unit_constants
from skfairdro._verify.network.stages import Activation

_MARGIN = 1 + 1e-10
_MOST_WORK = 2e6  # multiplications a row, for the range of one gate's inputs


@dataclass(frozen=True)
class Strip:
    """A gate's output changes by ``slope * change of input + offset``, give or take ``width``."""

    slope: Tensor
    offset: Tensor
    width: Tensor


@dataclass(frozen=True)
class RowRegions:
    """For each row, a radius and which moves it may make; ``None`` if every row may make all."""

    radii: Tensor
    movable: Tensor | None
    norm: float

    def slopes(self, gradients: Tensor) -> Tensor:
        """The largest rise per unit of move, for gradients of shape (..., values, moves)."""
        movable = self.movable
        return dual_norm(gradients if movable is None else gradients * movable[:, None], self.norm)


class Crown:
    """The method known as CROWN, on one circuit and for one norm.

    Where substituting back from a gate would cost too much, the range of its inputs comes from
    their Lipschitz constants.
    """

    def __init__(self, circuit: Circuit, norm: float) -> None:
        self._circuit, self._inputs = circuit, torch.cat([circuit.entry, *circuit.extras])
        self._readers = [_enter(gate.terms, self._inputs) for gate in circuit.gates]
        before = accumulate(sum(map(torch.numel, terms.values())) for terms in self._readers)
        self._costly = [
            gate.width * work > _MOST_WORK
            for gate, work in zip(circuit.gates, [0, *before], strict=False)
        ]
        self._constants = unit_constants(circuit, norm) if any(self._costly) else []

    def values_per_row(self, n_directions: int) -> int:
        """The size of the largest array that :meth:`rise` holds for one row."""
        widths = [gate.width for gate in self._circuit.gates]
        substituted = [w for w, costly in zip(widths, self._costly, strict=True) if not costly]
        return max([n_directions, *substituted[1:]]) * max([len(self._inputs), *widths])

    def rise(self, centres: Sequence[Tensor], regions: RowRegions, directions: Tensor) -> Tensor:
        """An upper bound on how far each ``direction . outputs`` can rise within each row's ball.

        ``centres`` holds the gates' inputs at the rows themselves. The last pass is made twice,
        since neither choice of lower line for a ReLU is always the better.
        """
        strips: list[Strip] = []
        sides: list[Strip] = []
        substitute = partial(_substitute, self._circuit, self._readers, regions, strips)
        for index, (gate, centre) in enumerate(zip(self._circuit.gates, centres, strict=True)):
            if self._costly[index]:
                middle, reach = centre, regions.radii[:, None] * self._constants[index]
            else:
                shift, reach = substitute(self._readers[index])
                middle = centre + shift
            arguments = gate.activation, centre, middle - reach, middle + reach
            strips.append(enclose(*arguments))
            sides.append(enclose_by_side(*arguments) or strips[-1])
        output = {key: matrix @ directions.T for key, matrix in self._circuit.output.items()}
        output = _enter(output, self._inputs)
        rise = torch.add(*substitute(output))
        if any(gate.activation.leak is not None for gate in self._circuit.gates):
            rise = torch.minimum(rise, torch.add(*substitute(output, sides)))
        return rise.nan_to_num(torch.inf, torch.inf).clamp(min=0) * _MARGIN


def _enter(terms: Terms, inputs: Tensor) -> Terms:
    """The terms with the state replaced by the moves, and with a row for each value read."""
    return {key: (inputs @ matrix if key == 0 else matrix).T for key, matrix in terms.items()}


def _substitute(
    circuit: Circuit,
    readers: Sequence[Terms],
    regions: RowRegions,
    strips: Sequence[Strip],
    terms: Terms,
    below: Sequence[Strip] | None = None,
) -> tuple[Tensor, Tensor]:
    """Substitute the strips backwards: ``terms`` lies within ``shift`` plus or minus ``reach``.

    With ``below``, the strips for negative coefficients, only the upper end holds.
    """
    pending = dict(terms)
    shift = reach = regions.radii.new_zeros(len(regions.radii), 1)
    for source in range(max(pending), 0, -1):
        if source not in pending:
            continue
        weight, strip = pending.pop(source), strips[source - 1]
        parts = [(weight, strip)]
        if below is not None:
            parts = [(weight.clamp(min=0), strip), (weight.clamp(max=0), below[source - 1])]
        for part, lines in parts:
            shift = shift + _dot(part, lines.offset)
            reach = reach + _dot(part.abs(), lines.width)
        through = reduce(torch.add, (part * lines.slope[:, None] for part, lines in parts))
        for key, matrix in readers[source - 1].items():
            added = through @ matrix
            pending[key] = pending[key] + added if key in pending else added
    n_moves = len(circuit.entry)
    slope = regions.slopes(pending[0][..., :n_moves])
    if circuit.extras:
        extras = pending[0][..., n_moves:].unflatten(-1, (len(circuit.extras), -1))
        slope = slope + dual_norm(extras, 2).sum(-1)
    return shift, reach + regions.radii[:, None] * slope


def _dot(weight: Tensor, values: Tensor) -> Tensor:
    """``weight @ values`` row by row, where ``weight`` may be the same for all rows."""
    return values @ weight.T if weight.ndim == 2 else (weight @ values[:, :, None])[:, :, 0]


def enclose(activation: Activation, centre: Tensor, low: Tensor, high: Tensor) -> Strip:
    """The narrowest strip parallel to the chord over ``[low, high]``."""
    if activation.turning is None:
        width = activation.spread * torch.maximum(high - centre, centre - low)
        return Strip(torch.full_like(low, activation.middle), torch.zeros_like(low), width)
    chord = (activation(high) - activation(low)) / (high - low)
    slope = chord.nan_to_num(activation.middle).clamp(activation.low, activation.high)
    return _strip(activation, centre, slope, [low, high, *activation.turning(slope)])


def enclose_by_side(
    activation: Activation, centre: Tensor, low: Tensor, high: Tensor
) -> Strip | None:
    """For a ReLU, the strip parallel to its longer linear piece."""
    if activation.leak is None:
        return None
    slope = torch.where(high > -low, low.new_ones(()), activation.leak)
    return _strip(activation, centre, slope, [low, high, torch.zeros_like(low)])


def _strip(activation: Activation, centre: Tensor, slope: Tensor, points: list[Tensor]) -> Strip:
    """The strip with this slope, given the ends of the range and then the turning points."""
    inside = torch.stack(points).clamp(points[0], points[1])
    error = activation(inside) - slope * inside - (activation(centre) - slope * centre)
    least, most = error.amin(0), error.amax(0)
    return Strip(slope, (most + least) / 2, (most - least) / 2)
