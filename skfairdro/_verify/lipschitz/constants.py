"""Certified Lipschitz constants: the choice of method, and of where to spend its effort.

The exact constant of a small ReLU network comes from its activation patterns.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy.linalg import orth
from scipy.optimize import nnls
from torch import Tensor

from skfairdro._data.containers import slices
from skfairdro._utils.limits import PATTERN_UNITS
from skfairdro._utils.norms import dual_norm
from skfairdro._utils.types import Floats, Indices
from skfairdro._verify.lipschitz.multipliers import (
    Program,
    certified_constants,
    fast_constant,
    product_constant,
    program_size,
    tune,
)
from skfairdro._verify.network.relaxation import Band, Relaxation
from skfairdro._verify.network.stages import Circuit, Network, build_circuit, combined, run

METHODS = ("auto", "product", "fast", "tuned", "exact")

MARGIN = 1 + 1e-10
"""A factor on each bound, for the rounding of float64."""

_AUTO_UNITS = 12
# Tuning stops after this much work, a program of order n counting n^2 (n + 500).
_EFFORT = 6e8
_LARGEST_PROGRAM = 1000
# Under the l1 cost, columns are certified one by one if that passes no more than this many units.
_COLUMN_UNITS = 80_000
_CHUNK = 4096
_ROUNDING = 1e-14


def lipschitz_constants(
    network: Network,
    origin: Tensor,
    directions: Floats,
    norm: float,
    method: str,
    effort: float = _EFFORT,
) -> Floats:
    """Upper bounds on the slope of each ``direction . outputs``, per unit of move in ``norm``.

    Each method returns the least of its own bound and those of the quicker methods. A network
    that has no circuit gets the product of norms, and one too wide to tune gets ``"fast"``.
    """
    vectors = torch.as_tensor(directions)
    if not network.entry.any():
        return np.zeros(len(directions))
    best = product_constant(network, vectors, norm).numpy()
    if not network.stages:
        return best
    circuit = None if method == "product" else build_circuit(network, norm)
    if method == "exact" and (circuit is None or not has_patterns(circuit)):
        raise ValueError(
            "The 'exact' Lipschitz constant is for small networks of linear layers and ReLU or "
            "LeakyReLU units, and this is not one: use 'tuned' instead."
        )
    if circuit is None:
        return best * MARGIN
    small = method == "auto" and circuit.n_units <= _AUTO_UNITS and has_patterns(circuit)
    if method == "exact" or small:
        PATTERN_UNITS.check(circuit.n_units, "The network")
        found = exact_constant(network, circuit, origin, vectors, norm)
    else:
        effort *= method != "fast"
        found = _multiplier_constants(network, circuit, directions, norm, effort)
    return np.fmin(best, found) * MARGIN


def _multiplier_constants(
    network: Network, circuit: Circuit, directions: Floats, norm: float, effort: float
) -> Floats:
    vectors = torch.as_tensor(directions)
    best = fast_constant(circuit, vectors, norm).numpy()
    n_moves = len(network.entry)
    if norm == math.inf and (wider := build_circuit(network, 2)) is not None:
        # The cube lies in a Euclidean ball, whose program can be far smaller.
        alone = program_size(circuit, norm) > _LARGEST_PROGRAM
        in_ball = _multiplier_constants(network, wider, directions, 2, effort * alone)
        best = np.fmin(best, math.sqrt(n_moves) * in_ball)
    circuits = [circuit]
    if norm == 1 and 1 < n_moves <= _COLUMN_UNITS / max(circuit.n_units, 1):
        # The slope under the l1 cost is the largest of the slopes along single columns.
        columns = [replace(network, entry=row) for row in network.entry.split(1)]
        circuits = [part for column in columns if (part := build_circuit(column, norm))]
        table = np.array([fast_constant(part, vectors, norm).numpy() for part in circuits])
        table = np.fmin(table, best)
    else:
        table = best[None]
    if effort:
        _tune_table(table, circuits, directions, norm, effort)
    return table.max(axis=0)


def _tune_table(
    table: Floats, circuits: list[Circuit], directions: Floats, norm: float, effort: float
) -> None:
    """Lower ``table``, a constant for each circuit and direction, until the effort is spent.

    Only the largest entry of each direction matters, and the largest of those is tuned first.
    Multipliers tuned for one direction prove a constant for all the others too.
    """
    size = program_size(circuits[0], norm)
    if size > _LARGEST_PROGRAM:
        return
    n_solves = max(int(effort / (size**2 * (size + 500))), 1)
    tuned = np.zeros(table.shape, dtype=bool)
    # With too few solves for all, each circuit's first serves all the directions at once.
    shared = np.full(len(circuits), n_solves < table.size and len(directions) > 1)
    everyone = np.arange(len(directions))
    for _ in range(n_solves):
        steepest = table.argmax(axis=0)
        pending = np.where(tuned[steepest, everyone], 0, table[steepest, everyone])
        if not pending.any():
            return
        direction = pending.argmax()
        part = steepest[direction]
        program = Program(circuits[part], norm)
        multipliers = tune(program, directions if shared[part] else directions[[direction]])
        table[part] = np.fmin(table[part], certified_constants(program, multipliers, directions))
        tuned[part, direction], shared[part] = not shared[part], False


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
    regions = _LinearRegions(network, circuit, origin)
    patterns = np.arange(2**circuit.n_units)
    constants = np.empty(len(directions))
    for index, direction in enumerate(directions):
        parts = (patterns[part] for part in slices(len(patterns), _CHUNK))
        slopes = np.concatenate([_slopes(circuit, part, direction, norm) for part in parts])
        steepest = slopes.max()
        while len(patterns) and (bits := regions.conflict(pattern := patterns[slopes.argmax()])):
            others = (patterns ^ pattern) & bits != 0
            patterns, slopes = patterns[others], slopes[others]
        if not len(patterns):  # every cell is thinner than rounding
            patterns = np.arange(2**circuit.n_units)
        constants[index] = slopes.max() if len(slopes) else steepest
    return constants


def _slopes(circuit: Circuit, patterns: Indices, direction: Tensor, norm: float) -> Tensor:
    """The slope of ``direction . outputs`` in the moves, under each pattern."""
    active = torch.as_tensor(patterns[:, None] >> np.arange(circuit.n_units) & 1).double()
    masks = active.split([gate.width for gate in circuit.gates], dim=1)
    leaks = [gate.activation.leak for gate in circuit.gates]
    slopes = (mask + (1 - mask) * leak for mask, leak in zip(masks, leaks, strict=True))
    bands = [Band(slope, 0 * slope, 0 * slope) for slope in slopes]
    gradients = Relaxation(circuit, circuit.entry).plane(bands, direction[None]).weights
    return dual_norm(gradients.flatten(0, -2), norm)


class _LinearRegions:
    """The gates' inputs as affine functions of a point in the space of rows and moves."""

    def __init__(self, network: Network, circuit: Circuit, origin: Tensor) -> None:
        self.basis, centre = _affine_hull(network.entry.numpy(), origin.numpy())
        self.gates, self.centres = circuit.gates, list[Tensor]()
        run(network.stages, torch.as_tensor(centre)[None], self.centres)

    def conflict(self, pattern: int) -> int:
        """Bits that leave every pattern sharing them without an interior; 0 if none are found."""
        sources = [np.vstack([self.basis, np.zeros(self.basis.shape[1])])]  # last row: constant
        sides, first = [], 0
        for gate, traced in zip(self.gates, self.centres, strict=True):
            leak, centre = gate.activation.leak or 0.0, traced[0].numpy()
            active = (pattern >> np.arange(first, first + len(centre))) & 1 == 1
            inputs = combined(sources, gate.terms)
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
