"""A linear function that lies above a network on a set of inputs, for each of many sets."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from skfairdro._verify.network.circuit import Network, Terms, build_circuit
from skfairdro._verify.network.crown import enclose
from skfairdro._verify.network.stages import Activation, Stage, run
from skfairdro._verify.network.sums import Cloud, Zonotope

_TINY = 1e-100


class Band(NamedTuple):
    """Within ``radius`` of the middle of its range, a gate is ``slope * z + middle``, give or take
    ``width``. A ReLU is also at least ``side * z``.
    """

    slope: Tensor
    middle: Tensor
    width: Tensor
    radius: Tensor
    side: Tensor | None = None

    def through(self, form: Zonotope) -> Zonotope:
        """A form of the gate's outputs, from one of its inputs."""
        rest = self.width.addcmul(self.slope.abs(), form.rest)
        return Zonotope(self.middle.addcmul(self.slope, form.centre), form.lines * self.slope, rest)


class Plane(NamedTuple):
    """``weights . state + shift``. ``blame`` is its slack for each unit of an entry's range."""

    weights: Tensor
    shift: Tensor
    blame: Tensor


@dataclass(frozen=True)
class _Layer:
    """``bias`` plus each source times its matrix, with sources numbered as in a ``Circuit``.

    A ``copy`` only takes the leading entries of one source.
    """

    terms: Terms
    sizes: Terms
    bias: Tensor
    copy: bool

    @classmethod
    def of(cls, terms: Terms, sources: Sequence[Tensor], value: Tensor) -> "_Layer":
        """The layer that has ``value`` where the sources have theirs."""
        bias = value[0] - sum(sources[key][0] @ matrix for key, matrix in terms.items())
        first, *others = terms.values()
        copy = not others and not bias.any() and len(first) >= len(bias)
        copy = copy and torch.equal(first, torch.eye(*first.shape, dtype=first.dtype))
        return cls(terms, {key: matrix.abs() for key, matrix in terms.items()}, bias, copy)

    def forward(self, clouds: Sequence[Cloud]) -> Cloud:
        """What this layer can be, by interval arithmetic and by the sources' forms."""
        if self.copy:
            (middle, radius, form), n = clouds[next(iter(self.terms))], len(self.bias)
            form = form and Zonotope(*(part[..., :n] for part in form))
            return Cloud(middle[:, :n], radius[:, :n], form)
        middle = _through([cloud.middle for cloud in clouds], self.terms).add_(self.bias)
        radius = _through([cloud.radius for cloud in clouds], self.sizes)
        if not (forms := [cloud.form for cloud in clouds if cloud.form is not None]):
            return Cloud(middle, radius, None)
        centres, lines, rests = zip(*forms, strict=True)
        centre = _through(centres, self.terms).add_(self.bias)
        form = Zonotope(centre, _through(lines, self.terms), _through(rests, self.sizes))
        reach = form.lines.abs().sum(0).add_(form.rest)
        low = (middle - radius).maximum(centre - reach)
        return Cloud.between(low, middle.add_(radius).minimum(reach.add_(centre)), form)

    def backward(self, weights: Tensor, pending: Terms, matrices: Terms) -> None:
        """Add to the weights on the sources what ``weights`` on this layer amount to."""
        for key, matrix in matrices.items():
            if self.copy and key in pending:
                pending[key][:, : len(self.bias)] += weights
            elif self.copy:
                pending[key] = torch.nn.functional.pad(weights, (0, len(matrix) - len(self.bias)))
            else:
                added = weights @ matrix.T
                pending[key] = pending[key].add_(added) if key in pending else added


@dataclass(frozen=True)
class Relaxation:
    """A network of affine layers, sums and activations, whose input is called the state."""

    activations: Sequence[Activation]
    layers: Sequence[_Layer]  # what each activation reads, and then the outputs

    @classmethod
    def of(cls, stages: Sequence[Stage], width: int) -> "Relaxation | None":
        """None if a stage is of another kind, or the network is too large."""
        state, inputs = torch.zeros(1, width, dtype=torch.float64), list[Tensor]()
        if (circuit := build_circuit(Network(state, stages), 2)) is None or circuit.extras:
            return None
        outputs = run(stages, state, inputs)
        activations = [gate.activation for gate in circuit.gates]
        sources = [state, *(f(z) for f, z in zip(activations, inputs, strict=True))]
        terms = [*(gate.terms for gate in circuit.gates), circuit.output]
        values = zip(terms, [*inputs, outputs], strict=True)
        return cls(activations, [_Layer.of(each, sources, value) for each, value in values])

    def gains(self, state: Tensor, biases: bool = False) -> Tensor:
        """The most that changes of the sizes ``state`` can change each output.

        With ``biases``, it is the size that the sums reach on the way from a state of that size.
        """
        sizes = [state]
        for layer, activation in zip(self.layers, [*self.activations, None], strict=True):
            size = sum(sizes[key] @ matrix for key, matrix in layer.sizes.items())
            size = size + (layer.bias.abs() + (activation is not None)) * biases
            sizes.append(size * (activation.gain() if activation else 1))
        return sizes[-1]

    def bands(self, state: Cloud) -> list[Band]:
        """Lines around each activation, on all that it can read from these states."""
        clouds, bands = [state], list[Band]()
        for activation, layer in zip(self.activations, self.layers, strict=False):
            cloud = layer.forward(clouds)
            band, low, high = _band(activation, cloud)
            bands.append(band)
            if len(bands) < len(self.activations):
                clouds.append(Cloud.between(low, high, cloud.form and band.through(cloud.form)))
        return bands

    def plane(self, bands: Sequence[Band], directions: Tensor) -> Plane:
        """A plane above each ``direction . outputs``, wherever the bands hold."""
        weights, blames, last = Terms(), Terms(), self.layers[-1]
        last.backward(directions, weights, last.terms)
        shift = directions @ last.bias
        for source in range(len(bands), 0, -1):
            weight, band, layer = weights.pop(source), bands[source - 1], self.layers[source - 1]
            slack = weight.abs().mul_(band.width)
            if band.side is None:
                shift += slack.addcmul(weight, band.middle).sum(1)
                weight = weight.mul_(band.slope)
            else:
                up = weight.clamp(min=0)
                shift += 2 * (up * band.width).sum(1)
                weight = weight.sub_(up).mul_(band.side).addcmul_(up, band.slope)
            blame = slack.div_(band.radius)
            if source in blames:
                blame.addcmul_(blames.pop(source), band.slope.abs())
            shift += weight @ layer.bias
            layer.backward(weight, weights, layer.terms)
            layer.backward(blame, blames, layer.sizes)
        return Plane(weights[0], shift, blames[0] if blames else torch.zeros_like(weights[0]))


def _through(sources: Sequence[Tensor], matrices: Terms) -> Tensor:
    return reduce(Tensor.add_, (sources[key] @ matrix for key, matrix in matrices.items()))


def _band(activation: Activation, cloud: Cloud) -> tuple[Band, Tensor, Tensor]:
    """The band parallel to the chord, and the least and greatest value of the activation."""
    centre, radius = cloud.middle, cloud.radius.clamp(min=_TINY)
    low, high = centre - radius, centre + radius
    if activation.leak == 0:
        above, below = high.relu_(), low.clamp(max=0)
        slope = above / (above - below).clamp_(min=_TINY)
        width = below.mul_(slope).mul_(-0.5)
        return Band(slope, width, width, radius, slope.round()), low.relu_(), above
    strip, value = enclose(activation, centre, low, high), activation(centre)
    band = Band(strip.slope, value + strip.offset - strip.slope * centre, strip.width, radius)
    if activation.low >= 0:
        return band, activation(low), activation(high)
    return band, value - activation.gain() * radius, value + activation.gain() * radius
