"""A network as a function of the moves, and as a circuit of activations joined by matrices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from skfairdro._verify.network.stages import (
    Activation,
    Affine,
    Attention,
    Residual,
    Stage,
    leaves,
)

# Past this many values in a layer, or hidden units in all, no circuit is built.
WIDEST_CIRCUIT = 2048

# A change as a sum of ``change of source @ matrix``. Source 0 is the state that the moves enter,
# and source k + 1 is the output of gate k.
Terms = dict[int, Tensor]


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
