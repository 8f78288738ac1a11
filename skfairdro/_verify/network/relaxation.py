"""The one way to bound a network on a region: lines around its activations, substituted backwards.

Everything here is a *change* from a reference point, so no biases appear. A ``Region`` says what
each activation can read, and how high a linear function of the state can go. The method is known
as CROWN.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from skfairdro._verify.network.stages import (
    WIDEST_CIRCUIT,
    Activation,
    Circuit,
    Network,
    Stage,
    Terms,
    build_circuit,
)

TINY = 1e-100

Found = TypeVar("Found")
Extent = Callable[[list[Tensor]], tuple[Tensor, Tensor]]
"""From the lines of an ``AffineForm`` to how far they can make each entry fall and rise."""


class AffineForm(NamedTuple):
    """For each row, ``middle`` plus a combination of ``lines``, give or take ``rest``.

    The lines come in groups, each of shape (line, row, entry). The region says which combinations
    it allows.
    """

    middle: Tensor
    lines: list[Tensor]
    rest: Tensor


class Intervals(NamedTuple):
    """For each row, vectors within ``radius`` of ``middle`` in each entry, and in any ``form``."""

    middle: Tensor
    radius: Tensor
    form: AffineForm | None = None

    @classmethod
    def between(cls, low: Tensor, high: Tensor, form: AffineForm | None = None) -> "Intervals":
        radius = (high - low).mul_(0.5).clamp_(min=0)
        return cls(low + radius, radius, form)


class Band(NamedTuple):
    """A gate's output changes by ``slope * change of input + offset``, give or take ``width``.

    It is also at least the ``floor``, another line with its own slope and offset.
    """

    slope: Tensor
    offset: Tensor
    width: Tensor
    floor: tuple[Tensor, Tensor] | None = None

    def through(self, form: AffineForm) -> AffineForm:
        """A form of the gate's outputs, from one of its inputs."""
        rest = self.width.addcmul(self.slope.abs(), form.rest)
        lines = [group * self.slope for group in form.lines]
        return AffineForm(self.offset.addcmul(self.slope, form.middle), lines, rest)


class Enclosure:
    """Bands around an activation whose input changes from ``centre`` within some ``intervals``."""

    def __init__(self, activation: Activation, centre: Tensor, intervals: Intervals) -> None:
        self.activation, self.centre, self.value = activation, centre, activation(centre)
        self.middle, self.radius = centre + intervals.middle, intervals.radius
        self.low, self.high = self.middle - self.radius, self.middle + self.radius

    def _offset(self, slope: Tensor) -> Tensor:
        """That of the line with this slope through the origin."""
        return torch.addcmul(-self.value, slope, self.centre)

    @cached_property
    def chord(self) -> Band:
        """The narrowest band parallel to the chord; without turning points, one from the slopes."""
        f, low, high = self.activation, self.low, self.high
        if f.leak == 0:
            above, below = high.relu(), low.clamp(max=0)
            slope = above / (above - below).clamp_(min=TINY)
            intercept = width = below.mul_(slope).mul_(-0.5)
        elif f.turning is None:
            slope = torch.full_like(low, f.middle)
            intercept, width = f(self.middle) - slope * self.middle, f.spread * self.radius
        else:
            slope = ((f(high) - f(low)) / (high - low)).nan_to_num(f.middle).clamp(f.low, f.high)
            points = torch.stack([low, high, *f.turning(slope)]).clamp(low, high)
            errors = f(points) - slope * points
            intercept, width, _ = Intervals.between(errors.amin(0), errors.amax(0))
        return Band(slope, self._offset(slope).add_(intercept), width)

    @property
    def sided(self) -> Band:
        """The same. A convex ReLU also lies above the longer of its two pieces, as its floor."""
        if (leak := self.activation.leak) is None or leak > 1:
            return self.chord
        slope = self.middle.sign().clamp_(min=0)
        slope = slope * (1 - leak) + leak if leak else slope
        return self.chord._replace(floor=(slope, self._offset(slope)))

    @property
    def flat(self) -> Band:
        """The range of the output alone."""
        middle, radius, _ = self.outputs
        return Band(torch.zeros_like(middle), middle, radius)

    @cached_property
    def outputs(self) -> Intervals:
        f = self.activation
        if f.low >= 0:
            return Intervals.between(f(self.low) - self.value, f(self.high) - self.value)
        return Intervals(f(self.middle) - self.value, f.gain() * self.radius)


class Plane(NamedTuple):
    """``weights . (change of the state) + shift``, give or take ``slack``.

    ``met`` has the weights that each gate's outputs had when its band took their place.
    """

    weights: Tensor
    shift: Tensor
    slack: Tensor
    met: Terms


@dataclass(frozen=True)
class Layer:
    """A sum of sources, each times its matrix. Sources are numbered as in a ``Circuit``."""

    terms: Terms

    @property
    def width(self) -> int:
        return next(iter(self.terms.values())).shape[1]

    @cached_property
    def copies(self) -> bool:
        """Whether it only takes the leading entries of one source."""
        matrix, *others = self.terms.values()
        ones = int((matrix.diagonal() == 1).sum())
        return not others and ones == self.width == int(matrix.count_nonzero())

    @cached_property
    def absolute(self) -> "Layer":
        return Layer({source: matrix.abs() for source, matrix in self.terms.items()})

    @cached_property
    def _blocks(self) -> Tensor | None:
        """The blocks of its one matrix, if that is block diagonal."""
        matrix, *others = self.terms.values()
        for n in range(0 if others else min(math.gcd(*matrix.shape), 16), 1, -1):
            if len(matrix) % n == 0 and self.width % n == 0:
                blocks = matrix.reshape(n, len(matrix) // n, n, -1).diagonal(0, 0, 2)
                if blocks.count_nonzero() == matrix.count_nonzero():
                    return blocks.permute(2, 0, 1).contiguous()
        return None

    def __call__(self, sources: Sequence[Tensor]) -> Tensor:
        x = sources[next(iter(self.terms))]
        if self.copies:
            return x[..., : self.width]
        if x.ndim == 3 and (blocks := self._blocks) is not None:  # quicker for many lines
            parts = x.reshape(-1, *blocks.shape[:2]).transpose(0, 1) @ blocks
            return parts.transpose(0, 1).reshape(*x.shape[:2], self.width)
        return reduce(Tensor.add_, (sources[k] @ matrix for k, matrix in self.terms.items()))

    def forward(self, sources: Sequence[Intervals], extent: Extent | None) -> Intervals:
        """What this layer can be, by interval arithmetic and by the sources' forms."""
        middles, radii, forms = zip(*sources, strict=True)
        middle, radius = self(middles), self.absolute(radii)
        if forms[0] is None or extent is None:
            return Intervals(middle, radius)
        middles, lines, rests = zip(*forms, strict=True)
        groups = [self(each) for each in zip(*lines, strict=True)]
        form = AffineForm(self(middles), groups, self.absolute(rests))
        if self.copies:
            return Intervals(middle, radius, form)
        fall, rise = extent(form.lines)
        low = (middle - radius).maximum(form.middle - form.rest - fall)
        high = (middle + radius).minimum(form.middle + form.rest + rise)
        return Intervals.between(low, high, form)

    def backward(self, weights: Tensor, pending: Terms) -> Terms:
        """Add to the weights on the sources what ``weights`` on this layer amount to."""
        for source, matrix in self.terms.items():
            missing = len(matrix) - self.width
            added = F.pad(weights, (0, missing)) if self.copies else weights @ matrix.T
            pending[source] = added.add_(pending[source]) if source in pending else added
        return pending


class Relaxation:
    """A circuit, ready to be bounded. ``layers`` are what each activation reads, then the outputs.

    With ``entry``, the state is taken to be what that matrix multiplies.
    """

    def __init__(self, circuit: Circuit, entry: Tensor | None = None) -> None:
        self.activations = [gate.activation for gate in circuit.gates]
        self.layers = [
            Layer(terms | {0: entry @ terms[0]} if entry is not None and 0 in terms else terms)
            for terms in (*(gate.terms for gate in circuit.gates), circuit.output)
        ]

    @staticmethod
    def of(
        stages: Sequence[Stage], width: int, most: float = WIDEST_CIRCUIT
    ) -> "Relaxation | None":
        """None if a stage is not affine, a sum or an activation, or the units pass ``most``."""
        network = Network(torch.zeros(1, width, dtype=torch.float64), stages)
        circuit = build_circuit(network, 2, most)
        return None if circuit is None or circuit.extras else Relaxation(circuit)

    def gradients(self, directions: Tensor) -> Intervals:
        """A box that holds the gradient of each ``direction . outputs`` in the state, anywhere."""
        middles = self.layers[-1].backward(directions, {})
        radii = {source: torch.zeros_like(middle) for source, middle in middles.items()}
        for source, f in reversed(list(enumerate(self.activations, start=1))):
            middle, radius, layer = middles.pop(source), radii.pop(source), self.layers[source - 1]
            ends = torch.stack([middle - radius, middle + radius])
            ends = torch.cat([ends * f.low, ends * f.high])
            middle, radius, _ = Intervals.between(ends.amin(0), ends.amax(0))
            layer.backward(middle, middles)
            layer.absolute.backward(radius, radii)
        return Intervals(middles[0], radii[0])

    def forward(
        self, centres: Sequence[Tensor], state: Intervals, extent: Extent | None = None
    ) -> list[Enclosure]:
        """Enclose each activation, by carrying the changes of the ``state`` from layer to layer."""
        sources, found = [state], list[Enclosure]()
        for activation, layer, centre in zip(self.activations, self.layers, centres, strict=False):
            inputs = layer.forward(sources, extent)
            found.append(last := Enclosure(activation, centre, inputs))
            if len(found) < len(centres):
                form = inputs.form and last.chord.through(inputs.form)
                sources.append(last.outputs._replace(form=form))
        return found

    def plane(self, bands: Sequence[Band], directions: Tensor | None = None) -> Plane:
        """Substitute ``bands``, those of the first gates, backwards from the layer after them.

        The plane holds for each of the layer's entries, or for each of some ``directions`` of
        them, of shape (D, entry) or (row, D, entry). With a floor, only its upper side holds.
        """
        last, met = self.layers[len(bands)], Terms()
        if directions is None:
            pending = {source: matrix.T for source, matrix in last.terms.items()}
        else:
            pending = last.backward(directions, {})
        shift = slack = torch.zeros((1, 1), dtype=torch.float64)
        for source in range(len(bands), 0, -1):
            if source not in pending:
                continue
            band, weight = bands[source - 1], pending.pop(source)
            if band.floor is None:
                shift = shift + dot(weight, band.offset)
                slack = slack + dot(weight.abs(), band.width)
                through = weight * band.slope[:, None]
            else:
                up, down, (slope, offset) = weight.clamp(min=0), weight.clamp(max=0), band.floor
                shift = shift + dot(up, band.offset + band.width) + dot(down, offset)
                through = (up * band.slope[:, None]).addcmul_(down, slope[:, None])
            met[source] = weight
            self.layers[source - 1].backward(through, pending)
        return Plane(pending[0], shift, slack, met)


def dot(weights: Tensor, values: Tensor) -> Tensor:
    """``weights @ values`` row by row, where ``weights`` may be the same for all rows."""
    if weights.ndim == 2:
        return values @ weights.T
    if weights.shape[1] == 1:  # a batch of such small products is slower
        return (weights * values[:, None]).sum(2)
    return (weights @ values[:, :, None])[:, :, 0]


@dataclass(eq=False)
class Region(ABC, Generic[Found]):
    """For each row, a set of states. ``centres`` are the gates' inputs at the reference point."""

    relaxation: Relaxation
    centres: Sequence[Tensor]

    @abstractmethod
    def enclose(self) -> list[Enclosure]:
        """All that each activation can read within the sets."""

    @abstractmethod
    def highest(self, planes: list[Plane]) -> Found:
        """A bound within the sets on a function that lies under each of ``planes``."""

    @cached_property
    def enclosures(self) -> list[Enclosure]:
        return self.enclose()

    def choices(self) -> list[list[Band]]:
        """The ways to band the activations. Neither lower line for a ReLU is always the better."""
        chords = [each.chord for each in self.enclosures]
        sided = [each.sided for each in self.enclosures]
        return [chords, sided] if any(band.floor for band in sided) else [chords]

    def rise(self, directions: Tensor) -> Found:
        """A bound on how far each ``direction . outputs`` can rise from the reference."""
        return self.highest([self.relaxation.plane(bands, directions) for bands in self.choices()])
