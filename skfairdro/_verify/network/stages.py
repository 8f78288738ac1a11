"""The few kinds of function that every certifiable model is rewritten into.

A stage maps a float64 tensor with one flat vector a row to another, each row on its own. Its
``gain`` is an upper bound on its Lipschitz constant in the Euclidean norm.

A network is then a function of the moves, and a circuit of activations joined by matrices.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from scipy.special import lambertw
from torch import Tensor
from torch.nn import functional as F

from skfairdro._utils.norms import dual_norm
from skfairdro._utils.types import Floats
from skfairdro.networks._transformer import attend

Function = Callable[[Tensor], Tensor]
# Past this many values in a layer, or hidden units in all, no circuit is built.
WIDEST_CIRCUIT = 2048

# A change as a sum of ``change of source @ matrix``. Source 0 is the state that the moves enter,
# and source k + 1 is the output of gate k.
Terms = dict[int, Tensor]


def spectral_norm(matrix: Tensor) -> Tensor:
    """The largest singular value, from a full decomposition."""
    return torch.linalg.matrix_norm(matrix, 2)


@dataclass(frozen=True)
class Affine:
    """``linear(x) + bias``.

    ``scaled_gain(s)`` bounds the norm of ``linear`` with its outputs multiplied by ``s``.
    ``matrix`` (inputs, outputs) or ``diagonal`` is set where ``linear`` has that simple form.
    """

    linear: Function
    bias: Tensor
    scaled_gain: Function
    matrix: Tensor | None = None
    diagonal: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear(x) + self.bias

    def gain(self) -> Tensor:
        return self.scaled_gain(torch.ones_like(self.bias))


def dense(matrix: Tensor, bias: Tensor | None = None) -> Affine:
    """The stage ``x @ matrix + bias``."""
    bias = matrix.new_zeros(matrix.shape[1]) if bias is None else bias
    return Affine(lambda x: x @ matrix, bias, lambda s: spectral_norm(matrix * s), matrix=matrix)


def diagonal(scale: Tensor, bias: Tensor) -> Affine:
    """The stage ``x * scale + bias``."""
    return Affine(lambda x: x * scale, bias, lambda s: (s * scale).abs().max(), diagonal=scale)


@dataclass(frozen=True)
class Activation:
    """A function of each entry whose secant slopes all lie in ``[low, high]``.

    ``turning(a)`` lists every point where ``function(z) - a z`` can have a local extreme; it is
    None where they have no closed form. ``leak`` is the slope below zero of a function that is
    linear there and the identity above.
    """

    function: Function
    low: float
    high: float
    turning: Callable[[Tensor], list[Tensor]] | None = None
    leak: float | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x)

    @property
    def middle(self) -> float:
        return (self.high + self.low) / 2

    @property
    def spread(self) -> float:
        return (self.high - self.low) / 2

    def gain(self) -> float:
        return max(self.high, -self.low)


def leaky_relu(leak: float) -> Activation:
    """The activation with slope ``leak`` below zero and 1 above."""
    return Activation(
        lambda z: F.leaky_relu(z, leak),
        min(leak, 1),
        max(leak, 1),
        lambda slope: [torch.zeros_like(slope)],
        leak,
    )


def _tanh_turning(slope: Tensor) -> list[Tensor]:
    point = slope.clamp(0, 1).rsqrt().acosh()
    return [-point, point]


RELU = leaky_relu(0.0)
TANH = Activation(torch.tanh, 0, 1, _tanh_turning)
SIGMOID = Activation(torch.sigmoid, 0, 0.25, lambda a: [2 * z for z in _tanh_turning(4 * a)])
LOG_SIGMOID = Activation(F.logsigmoid, 0, 1, lambda slope: [-slope.clamp(0, 1).logit()])
GELU = Activation(F.gelu, -0.13, 1.13)
TANH_GELU = Activation(lambda z: F.gelu(z, approximate="tanh"), -0.13, 1.13)
SILU = Activation(F.silu, -0.1, 1.1)


@dataclass(frozen=True)
class Opaque:
    """A function of which only a Lipschitz constant is known."""

    function: Function
    constant: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x)

    def gain(self) -> float:
        return self.constant


def _log_softmax(x: Tensor) -> Tensor:
    return x.log_softmax(1)


SOFTMAX = Opaque(lambda x: x.softmax(1), 0.5)


def log_softmax(width: int) -> Opaque:
    """Logarithms of the softmax of ``width`` values."""
    return Opaque(_log_softmax, math.sqrt(width))


def is_log_softmax(stage: "Stage") -> bool:
    """Whether ``stage`` came from :func:`log_softmax`."""
    return isinstance(stage, Opaque) and stage.function is _log_softmax


@dataclass(frozen=True)
class Residual:
    """The sum of two chains of stages."""

    skip: Sequence["Stage"]
    branch: Sequence["Stage"]

    def gain(self) -> Tensor | float:
        return chain_gain(self.skip) + chain_gain(self.branch)


@dataclass(frozen=True)
class Attention:
    """L2 attention over ``n_tokens`` tokens, with its skip connection."""

    query: Tensor
    value: Tensor
    n_tokens: int

    def __call__(self, x: Tensor) -> Tensor:
        return attend(x.unflatten(1, (self.n_tokens, -1)), self.query, self.value).flatten(1)

    @property
    def dispersion(self) -> float:
        """The largest mean squared distance from a token to the tokens that it attends to."""
        return float(lambertw((self.n_tokens - 1) / math.e).real)

    def gain(self) -> Tensor:
        heads = (spectral_norm(self.query) * spectral_norm(self.value)).sum()
        return 1 + math.sqrt(self.n_tokens) * (1 + 4 * self.dispersion) * heads

    def spread(self, entry: Tensor, norm: float) -> list[Tensor]:
        """What the heads can add when the tokens change by ``delta @ entry``.

        There is a matrix ``B`` for each head and token. The addition is a sum of terms ``u @ B``
        in which no ``u`` has a Euclidean length above the length of ``delta`` in ``norm``.
        """
        keys = torch.einsum("mtw,hwk->htmk", entry.unflatten(1, (self.n_tokens, -1)), self.query)
        alone = dual_norm(dual_norm(keys, 2), norm).amax(1, keepdim=True)
        apart = dual_norm(dual_norm(keys[:, :, None] - keys[:, None], 2), norm).amax(2)
        radii = torch.diag_embed(alone + 2 * self.dispersion * apart)
        return list(torch.einsum("hts,hkw->htksw", radii, self.value).flatten(3).flatten(0, 1))


Stage = Affine | Activation | Opaque | Residual | Attention


def run(stages: Sequence[Stage], x: Tensor, trace: list[Tensor] | None = None) -> Tensor:
    """Apply the stages in turn. ``trace`` collects the input of each activation."""
    for stage in stages:
        if isinstance(stage, Residual):
            x = run(stage.skip, x, trace) + run(stage.branch, x, trace)
            continue
        if trace is not None and isinstance(stage, Activation):
            trace.append(x)
        x = stage(x)
    return x


def leaves(stages: Sequence[Stage]) -> Iterator[Stage]:
    """Every stage that is not a sum of others, in the order in which they run."""
    for stage in stages:
        if isinstance(stage, Residual):
            yield from leaves([*stage.skip, *stage.branch])
        else:
            yield stage


def chain_gain(stages: Sequence[Stage]) -> Tensor | float:
    """The product of the gains, with each batch norm folded into an affine stage before it."""
    gain: Tensor | float = 1.0
    remaining = list(stages)
    while remaining:
        stage = remaining.pop()
        scale = stage.diagonal if isinstance(stage, Affine) else None
        if scale is not None and remaining and isinstance(before := remaining[-1], Affine):
            gain = gain * before.scaled_gain(scale)
            remaining.pop()
        else:
            gain = gain * stage.gain()
    return gain


@dataclass(frozen=True)
class Network:
    """``stages`` applied to ``origin + delta @ entry``, where each row has its own origin."""

    entry: Tensor
    stages: Sequence[Stage]


def fold(stages: Sequence[Stage], moves: sparse.coo_array) -> tuple[Sequence[Stage], Network]:
    """Fold the leading affine stages into ``moves``, the map from moves to the stages' inputs.

    Returns those stages, which turn a row's inputs into its origin, and the rest as a network.
    """
    move, column = (torch.as_tensor(index.astype(np.int64)) for index in moves.coords)
    factor = torch.as_tensor(moves.data, dtype=torch.float64)
    first = stages[0].matrix if stages and isinstance(stages[0], Affine) else None
    if first is None:
        entry, done = torch.as_tensor(moves.toarray(), dtype=torch.float64), 0
    else:
        entry, done = first.new_zeros(moves.shape[0], first.shape[1]), 1
        entry = entry.index_add(0, move, first[column] * factor[:, None])
    for stage in stages[done:]:
        if not isinstance(stage, Affine) or len(stage.bias) > max(entry.shape[1], WIDEST_CIRCUIT):
            break
        entry, done = stage.linear(entry), done + 1
    return stages[:done], Network(entry, stages[done:])


@dataclass(frozen=True)
class Gate:
    """A layer of activations, and the change of its input."""

    activation: Activation
    terms: Terms

    @property
    def width(self) -> int:
        return next(iter(self.terms.values())).shape[1]


@dataclass(frozen=True)
class Circuit:
    """How a network's outputs change between two points, without its biases.

    The state changes by ``delta @ entry`` plus a term ``u @ B`` for each ``B`` in ``extras``,
    with ``u`` no longer than ``delta``: those stand for attention.
    """

    entry: Tensor
    extras: Sequence[Tensor]
    gates: Sequence[Gate]
    output: Terms

    @property
    def n_units(self) -> int:
        return sum(gate.width for gate in self.gates)


def combined(sources: Sequence[Floats], terms: Terms) -> Floats:
    """The sum of each source times its matrix, for arrays."""
    return np.sum([sources[key] @ matrix.numpy() for key, matrix in terms.items()], axis=0)


def build_circuit(network: Network, norm: float, most: float = WIDEST_CIRCUIT) -> Circuit | None:
    """The circuit of ``network``; None if it has a stage of another kind, or passes ``most``."""
    stages = network.stages
    extras: list[Tensor] = []
    if stages and isinstance(first := stages[0], Attention):
        stages, extras = stages[1:], first.spread(network.entry, norm)
    width = network.entry.shape[1]
    if width > most or not all(_fits(stage, most) for stage in leaves(stages)):
        return None
    gates: list[Gate] = []
    output = _connect(stages, {0: torch.eye(width, dtype=torch.float64)}, gates, most)
    return None if output is None else Circuit(network.entry, extras, gates, output)


def _fits(stage: Stage, most: float) -> bool:
    if isinstance(stage, Affine):
        return len(stage.bias) <= most
    return isinstance(stage, Activation)


def _connect(stages: Sequence[Stage], terms: Terms, gates: list[Gate], most: float) -> Terms | None:
    """Carry ``terms`` through the stages, adding a gate for each activation."""
    for stage in stages:
        if isinstance(stage, Affine):
            terms = {source: stage.linear(matrix) for source, matrix in terms.items()}
        elif isinstance(stage, Activation):
            gates.append(Gate(stage, terms))
            if sum(gate.width for gate in gates) > most:
                return None
            terms = {len(gates): torch.eye(gates[-1].width, dtype=torch.float64)}
        elif isinstance(stage, Residual):
            skip, branch = (
                _connect(path, terms, gates, most) for path in (stage.skip, stage.branch)
            )
            if skip is None or branch is None:
                return None
            terms = skip | branch | {key: skip[key] + branch[key] for key in skip.keys() & branch}
    return terms
