"""The best multipliers for a Lipschitz certificate, by Newton's method with a barrier.

Write the change of each activation as ``middle * z + spread * w``, where ``z`` is the change of
its input, so that ``|w| <= |z|``. Then everything is linear in ``v = (inputs, w)``: ``z = Z v``,
and a direction's change is ``c . v``. For multipliers ``d`` of the input blocks and ``t`` of the
units, let ``M = diag(d, t) - Z' diag(t) Z``. Whenever ``M`` is positive definite,
``sqrt(sum(d) c' inv(M) c)`` is a Lipschitz constant. The least is that of the semidefinite program
known as LipSDP, and finding it is a smooth convex problem.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg import lapack, solve_triangular

from skfairdro._utils.types import Floats, Indices
from skfairdro._verify.lipschitz.ellipsoids import input_blocks
from skfairdro._verify.network.circuit import Circuit

_TOLERANCE = 4e-3
_MOST_STEPS = 80


@dataclass(frozen=True)
class Program:
    """``Z``, with a row of zeros for each input, and the map from ``v`` to the outputs."""

    feeds: Floats
    output: Floats
    owner: Indices  # for each entry of v, the position of its multiplier
    layer: Indices  # for each entry of v: 0 for an input, k + 1 in gate k

    @property
    def n_blocks(self) -> int:
        return len(np.unique(self.owner[self.layer == 0]))

    def matrix(self, multipliers: Floats) -> Floats:
        """``M``."""
        spread = multipliers[self.owner]
        return np.diag(spread) - (self.feeds.T * spread) @ self.feeds


def program_size(circuit: Circuit, norm: float) -> int:
    """The order of ``M``, at most."""
    return sum(min(block.shape) for block in input_blocks(circuit, norm)) + circuit.n_units


def build_program(circuit: Circuit, norm: float) -> Program:
    """The program of a circuit, without the inputs and units that cannot change."""
    blocks = [
        block if len(block) <= block.shape[1] else torch.linalg.qr(block, mode="r").R
        for block in input_blocks(circuit, norm)
    ]
    sizes = [len(block) for block in blocks]
    widths = [sum(sizes), *(gate.width for gate in circuit.gates)]
    layer = np.repeat(np.arange(len(widths)), widths)
    feeds = np.zeros((len(layer), len(layer)))
    sources = [np.zeros((len(layer), circuit.entry.shape[1]))]
    sources[0][layer == 0] = torch.cat(blocks).numpy()
    changes = layer == 0
    for number, gate in enumerate(circuit.gates, start=1):
        own = np.flatnonzero(layer == number)
        inputs = np.sum([sources[key] @ value.numpy() for key, value in gate.terms.items()], axis=0)
        feeds[own], changes[own] = inputs.T, inputs.any(axis=0)
        sources.append(gate.activation.middle * inputs)
        sources[-1][own, np.arange(len(own))] = gate.activation.spread * changes[own]
    output = np.sum([sources[key] @ value.numpy() for key, value in circuit.output.items()], axis=0)
    owner = np.r_[np.repeat(np.arange(len(sizes)), sizes), len(sizes) + np.arange(circuit.n_units)]
    owner = np.unique(owner[changes], return_inverse=True)[1]
    return Program(feeds[np.ix_(changes, changes)], output[changes], owner, layer[changes])


def certified_constants(program: Program, multipliers: Floats, directions: Floats) -> Floats:
    """The constant that ``multipliers`` prove for each direction; infinity if they prove none.

    ``M`` is first lowered by more than the rounding errors of forming and factoring it.
    """
    spread = multipliers[program.owner]
    magnitude = spread + spread @ program.feeds**2
    margin = 4 * len(spread) ** 2 * np.finfo(float).eps * magnitude
    factor = _cholesky(program.matrix(multipliers) - np.diag(margin))
    if factor is None or (multipliers <= 0).any():
        return np.full(len(directions), np.inf)
    solved = solve_triangular(factor, program.output @ directions.T, lower=True)
    return np.sqrt(multipliers[: program.n_blocks].sum() * (solved**2).sum(axis=0))


def tune(program: Program, directions: Floats) -> Floats:
    """Multipliers that minimise the sum of the directions' squared constants."""
    multipliers, blocks = _start(program), program.n_blocks
    reads = program.output @ directions.T
    size = np.linalg.norm(certified_constants(program, multipliers, directions))
    if not 0 < size < np.inf:
        return multipliers
    # At its best scale, |c|^2 in inv(M) plus sum(d) is twice the constant; it starts at 2.
    # A barrier that starts weaker than that lets the steps jam against the boundary.
    reads, barrier = reads / size, 2 / len(reads)
    for _ in range(_MOST_STEPS):
        step = _newton_step(program, reads, multipliers, barrier)
        if step is None:
            break
        multipliers, decrement = step
        if decrement < 5 * barrier:
            if barrier * len(reads) < 2 * _TOLERANCE * multipliers[:blocks].sum():
                break
            barrier /= 5
    return multipliers


def _cholesky(matrix: Floats) -> Floats | None:
    factor, failed = lapack.dpotrf(matrix, lower=True)
    return None if failed or not np.isfinite(factor).all() else factor


def _start(program: Program) -> Floats:
    """Multipliers well inside the feasible set, whatever the scale of each unit."""
    multipliers = np.ones(program.owner[-1] + 1)
    multipliers[: program.n_blocks] /= program.n_blocks
    for number in np.unique(program.layer)[1:]:
        done, own = program.layer < number, program.layer == number
        spread, earlier = multipliers[program.owner[done]], program.feeds[np.ix_(done, done)]
        factor = _cholesky(np.diag(spread) - (earlier.T * spread) @ earlier)
        if factor is None:
            break
        reach = solve_triangular(factor, program.feeds[np.ix_(own, done)].T, lower=True)
        lengths = np.linalg.norm(reach, axis=0).clip(1e-100)
        overlap = max(np.linalg.norm(reach / lengths, 2) ** 2, 1)
        multipliers[program.owner[own]] = 0.5 / (overlap * lengths**2)
    return multipliers


def _objective(
    program: Program, reads: Floats, multipliers: Floats, barrier: float
) -> tuple[float, Floats | None]:
    """The value with its barrier, and the Cholesky factor of ``M``."""
    factor = _cholesky(program.matrix(multipliers)) if (multipliers > 0).all() else None
    if factor is None:
        return np.inf, None
    solved = lapack.dtrtrs(factor, reads, lower=True)[0]
    value = (solved**2).sum() + multipliers[: program.n_blocks].sum()
    return value - 2 * barrier * np.log(factor.diagonal()).sum(), factor


def _newton_step(
    program: Program, reads: Floats, multipliers: Floats, barrier: float
) -> tuple[Floats, float] | None:
    """Better multipliers and the Newton decrement; None where rounding stops the descent."""
    value, factor = _objective(program, reads, multipliers, barrier)
    if factor is None:
        return None
    gradient, hessian = _derivatives(program, reads, factor, barrier)
    hessian[np.diag_indices_from(hessian)] *= 1 + 1e-10
    _, step, failed = lapack.dposv(hessian, -gradient)
    decrement = -gradient @ step
    if failed or not np.isfinite(decrement):
        return None
    for length in 0.5 ** np.arange(30):
        trial = multipliers + length * step
        if _objective(program, reads, trial, barrier)[0] <= value - 0.25 * length * decrement:
            return trial, decrement
    return None


def _derivatives(
    program: Program, reads: Floats, factor: Floats, barrier: float
) -> tuple[Floats, Floats]:
    """The gradient and Hessian. Multiplier j multiplies ``e_j e_j' - z_j z_j'`` in ``M``."""
    root = lapack.dtrtri(factor, lower=True)[0]
    fed = root @ program.feeds.T
    own, mixed, other = root.T @ root, fed.T @ root, fed.T @ fed
    y, z = own @ reads, mixed @ reads
    gradient = (z**2 - y**2).sum(axis=1) + barrier * (other.diagonal() - own.diagonal())
    both = mixed * (2 * z @ y.T + barrier * mixed)
    hessian = own * (2 * y @ y.T + barrier * own) + other * (2 * z @ z.T + barrier * other)
    hessian -= both + both.T
    starts = np.flatnonzero(np.diff(program.owner, prepend=-1))
    gradient = np.add.reduceat(gradient, starts)
    gradient[: program.n_blocks] += 1
    return gradient, np.add.reduceat(np.add.reduceat(hessian, starts, axis=0), starts, axis=1)
