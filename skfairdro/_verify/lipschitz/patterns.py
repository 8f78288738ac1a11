"""The exact Lipschitz constant of a small ReLU network, from its activation patterns."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg import orth
from scipy.optimize import nnls
from torch import Tensor

from skfairdro._utils.norms import dual_norm
from skfairdro._utils.types import Floats, Indices
from skfairdro._verify.network.circuit import Circuit, Network
from skfairdro._verify.network.relaxation import Band, Relaxation
from skfairdro._verify.network.stages import run

_CHUNK = 4096
_ROUNDING = 1e-14


def has_patterns(circuit: Circuit) -> bool:
    """Whether the circuit is piecewise linear."""
    return not circuit.extras and all(gate.activation.leak is not None for gate in circuit.gates)


def exact_constant(
    network: Network, circuit: Circuit, origin: Tensor, directions: Tensor, norm: float
) -> Floats:
    """The steepest slope of each ``direction . outputs`` over the linear pieces that exist.

    The pieces are those of the smallest affine space that holds every row and all its moves.
    Patterns are visited from the steepest, and one is passed over only on a proof that it has no
    interior. Bit ``i`` of a pattern says whether unit ``i`` is active.
    """
    regions = _LinearRegions.build(network, circuit, origin)
    patterns = np.arange(2**circuit.n_units)
    constants = np.empty(len(directions))
    for index, direction in enumerate(directions):
        slopes = np.concatenate(
            [
                dual_norm(_gradients(circuit, patterns[start : start + _CHUNK], direction), norm)
                for start in range(0, len(patterns), _CHUNK)
            ]
        )
        steepest = slopes.max()
        while len(patterns) and (bits := regions.conflict(pattern := patterns[slopes.argmax()])):
            others = (patterns ^ pattern) & bits != 0
            patterns, slopes = patterns[others], slopes[others]
        if not len(patterns):  # every cell is thinner than rounding
            patterns = np.arange(2**circuit.n_units)
        constants[index] = slopes.max() if len(slopes) else steepest
    return constants


def _gradients(circuit: Circuit, patterns: Indices, direction: Tensor) -> Tensor:
    """The gradient of ``direction . outputs`` in the moves, under each pattern."""
    active = torch.as_tensor(patterns[:, None] >> np.arange(circuit.n_units) & 1).double()
    masks = active.split([gate.width for gate in circuit.gates], dim=1)
    leaks = [gate.activation.leak for gate in circuit.gates]
    slopes = (mask + (1 - mask) * leak for mask, leak in zip(masks, leaks, strict=True))
    bands = [Band(slope, 0 * slope, 0 * slope) for slope in slopes]
    return Relaxation(circuit, circuit.entry).plane(bands, direction[None]).weights.flatten(0, -2)


@dataclass(frozen=True)
class _LinearRegions:
    """The gates' inputs as affine functions of a point in the space of rows and moves."""

    basis: Floats
    terms: list[dict[int, Floats]]
    leaks: list[float]
    centres: list[Floats]

    @classmethod
    def build(cls, network: Network, circuit: Circuit, origin: Tensor) -> "_LinearRegions":
        basis, centre = _affine_hull(network.entry.numpy(), origin.numpy())
        trace: list[Tensor] = []
        run(network.stages, torch.as_tensor(centre)[None], trace)
        return cls(
            basis,
            [{key: matrix.numpy() for key, matrix in gate.terms.items()} for gate in circuit.gates],
            [gate.activation.leak or 0.0 for gate in circuit.gates],
            [inputs[0].numpy() for inputs in trace],
        )

    def conflict(self, pattern: int) -> int:
        """Bits that leave every pattern sharing them without an interior; 0 if none are found."""
        sources = [np.vstack([self.basis, np.zeros(self.basis.shape[1])])]  # last row: constant
        sides, first = [], 0
        for terms, leak, centre in zip(self.terms, self.leaks, self.centres, strict=True):
            active = (pattern >> np.arange(first, first + len(centre))) & 1 == 1
            inputs = np.sum([sources[key] @ matrix for key, matrix in terms.items()], axis=0)
            inputs[-1] += centre
            sources.append(inputs * np.where(active, 1, leak))
            sources[-1][-1] -= centre * np.where(centre > 0, 1, leak)
            sides.append(inputs * np.where(active, 1, -1))
            if units := _contradiction(np.hstack(sides)):
                return sum(1 << unit for unit in {*units, *range(first)})
            first += len(centre)
        return 0


def _affine_hull(entry: Floats, origin: Floats) -> tuple[Floats, Floats]:
    """A basis and a point of the smallest affine space that holds the rows and their moves."""
    unit = np.maximum(np.abs(entry).max(axis=0), np.abs(origin).max(axis=0))
    unit[unit == 0] = 1
    entry, origin = entry[entry.any(axis=1)] / unit, origin / unit
    entry /= np.abs(entry).max(axis=1, keepdims=True)
    basis = orth(np.vstack([entry, origin - origin[0]]).T, rcond=10 * _ROUNDING).T
    centre = origin[0] - basis.T @ (basis @ origin[0])
    return basis * unit, centre * unit * (np.abs(centre).max() > _ROUNDING)


def _contradiction(sides: Floats) -> list[int]:
    """Columns ``(a, b)`` of ``sides`` for which ``a . x + b > 0`` cannot all hold; else none.

    By Motzkin's theorem they are those with positive weight in a mixture that has ``a = 0`` and
    ``b <= 0``. A column of zeros is a unit that rests at its kink, and asks for nothing.
    """
    lengths = np.linalg.norm(sides, axis=0)
    units = np.flatnonzero(lengths)
    system = np.zeros((len(sides) + 1, len(units) + 1))
    system[:-1, :-1] = sides[:, units] / lengths[units]
    system[-2, -1] = system[-1, :-1] = 1
    weights = nnls(system, np.eye(len(system))[-1], maxiter=100 * len(system.T))[0][:-1]
    weights[weights < 100 * _ROUNDING] = 0
    mixture, size = system[:-1, :-1] @ weights, np.abs(system[:-1, :-1]) @ weights
    flat = np.abs(mixture[:-1]).sum() <= _ROUNDING * size[:-1].sum()
    return units[weights > 0].tolist() if flat and mixture[-1] <= _ROUNDING * size[-1] else []
