"""Certified Lipschitz constants: the choice of method, and of where to spend its effort."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from skfairdro._utils.limits import PATTERN_UNITS
from skfairdro._utils.types import Floats
from skfairdro._verify.lipschitz.ellipsoids import fast_constant, product_constant
from skfairdro._verify.lipschitz.multipliers import (
    build_program,
    certified_constants,
    program_size,
    tune,
)
from skfairdro._verify.lipschitz.patterns import exact_constant, has_patterns
from skfairdro._verify.network.circuit import Circuit, Network, build_circuit

METHODS = ("auto", "product", "fast", "tuned", "exact")

MARGIN = 1 + 1e-10
"""A factor on each bound, for the rounding of float64."""

_AUTO_UNITS = 12
# Tuning stops after this much work, a program of order n counting n^2 (n + 500).
_EFFORT = 6e8
_LARGEST_PROGRAM = 1000
# Under the l1 cost, columns are certified one by one if that passes no more than this many units.
_COLUMN_UNITS = 80_000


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
        found = _multiplier_constants(
            network, circuit, directions, norm, effort * (method != "fast")
        )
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
        program = build_program(circuits[part], norm)
        multipliers = tune(program, directions if shared[part] else directions[[direction]])
        table[part] = np.fmin(table[part], certified_constants(program, multipliers, directions))
        tuned[part, direction], shared[part] = not shared[part], False
