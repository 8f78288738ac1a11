"""Lipschitz constants from multipliers, and from the product of the layers' norms.

The closed forms are differentiable in the weights. The best multipliers are tuned by Newton's
method with a barrier.

Write the change of each activation as ``middle * z + spread * w``, where ``z`` is the change of
its input, so that ``|w| <= |z|``. Then everything is linear in ``v = (inputs, w)``: ``z = Z v``,
and a direction's change is ``c . v``. For multipliers ``d`` of the input blocks and ``t`` of the
units, let ``M = diag(d, t) - Z' diag(t) Z``. Whenever ``M`` is positive definite,
``sqrt(sum(d) c' inv(M) c)`` is a Lipschitz constant. The least is that of the semidefinite program
known as LipSDP, and finding it is a smooth convex problem.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy.linalg import lapack, solve_triangular
from torch import Tensor

from skfairdro._utils.norms import dual_norm
from skfairdro._utils.types import Floats
from skfairdro._verify.network.stages import (
    Affine,
    Circuit,
    Gate,
    Network,
    Terms,
    chain_gain,
    combined,
    spectral_norm,
)

# Each ellipsoid's diagonal is inflated by this share for each of its dimensions.
_ROUNDING = 2e-15
_TINY = 1e-100
_TOLERANCE = 4e-3
_MOST_STEPS = 80


def product_constant(network: Network, directions: Tensor, norm: float) -> Tensor:
    """The product of the layers' norms, for the slope of each ``direction . outputs``."""
    stages = list(network.stages)
    while stages and isinstance(last := stages[-1], Affine) and last.matrix is not None:
        directions = directions @ last.matrix.T
        stages.pop()
    if not stages:
        return dual_norm(directions @ network.entry.T, norm)
    return dual_norm(directions, 2) * chain_gain(stages) * _entry_gain(network.entry, norm)


def _entry_gain(entry: Tensor, norm: float) -> Tensor:
    """An upper bound on the Euclidean length of ``delta @ entry`` for ``delta`` of length 1."""
    lengths = dual_norm(entry, 2)
    if norm == 1:
        return lengths.max()
    if (entry != 0).sum(0).max() <= 1:  # the rows are orthogonal
        return lengths.max() if norm == 2 else dual_norm(lengths, 2)
    if norm == 2:
        return spectral_norm(entry)
    return torch.minimum(lengths.sum(), math.sqrt(len(entry)) * spectral_norm(entry))


def input_blocks(circuit: Circuit, norm: float) -> list[Tensor]:
    """Matrices ``B`` such that a unit move changes the state by a sum of ``u @ B``, |u|_2 <= 1."""
    blocks = circuit.entry.split(1) if norm == math.inf else [circuit.entry]
    return [*blocks, *circuit.extras]


def fast_constant(circuit: Circuit, directions: Tensor, norm: float) -> Tensor:
    """The constant from one multiplier a layer, for the slope of each ``direction . outputs``."""
    *_, (shape, live) = _ellipsoids(circuit, norm)
    return _reach(shape, _stack(circuit.output, live) @ directions.T)


def unit_constants(circuit: Circuit, norm: float) -> list[Tensor]:
    """The same constant for the input of each unit, gate by gate."""
    ellipsoids = zip(circuit.gates, _ellipsoids(circuit, norm), strict=False)
    return [_reach(shape, _stack(gate.terms, live)) for gate, (shape, live) in ellipsoids]


def _ellipsoids(circuit: Circuit, norm: float) -> Iterator[tuple[Tensor, dict[int, int]]]:
    """Before each gate and at the end: an ellipsoid, and the widths of the sources still read.

    The set ``{v : v' inv(shape) v <= 1}`` holds those sources' joint change under any unit move.
    """
    shape, live = _inflate(_enclose(input_blocks(circuit, norm))), {0: circuit.entry.shape[1]}
    readers = [gate.terms for gate in circuit.gates] + [circuit.output]
    for source, gate in enumerate(circuit.gates, start=1):
        yield shape, live
        shape, live = _pass_gate(shape, live, gate, source, readers[source:])
        shape = _inflate(shape)
    yield shape, live


def _reach(shape: Tensor, read: Tensor) -> Tensor:
    """The largest product of each column of ``read`` with a point of the ellipsoid."""
    return ((shape @ read) * read).sum(0).clamp(min=_TINY).sqrt()


def _enclose(blocks: Sequence[Tensor]) -> Tensor:
    """The shape of an ellipsoid that holds a sum of ellipsoids."""
    if len(blocks) == 1:
        return blocks[0].T @ blocks[0]
    rows = torch.cat(list(blocks))
    block = torch.repeat_interleave(torch.tensor([len(matrix) for matrix in blocks]))
    squares = rows.new_zeros(len(blocks)).index_add(0, block, rows.square().sum(1))
    size = (squares + _TINY).sqrt()
    return rows.T @ (rows * (size.sum() / size)[block, None])


def _inflate(shape: Tensor) -> Tensor:
    return shape + torch.diag(shape.detach().diagonal() * (_ROUNDING * len(shape)))


def _stack(terms: Terms, live: dict[int, int]) -> Tensor:
    """One matrix over all the live sources, whose widths ``live`` gives."""
    some = next(iter(terms.values()))
    if len(live) == 1 and live.keys() == terms.keys():
        return some
    return torch.cat(
        [
            terms[source] if source in terms else some.new_zeros(width, some.shape[1])
            for source, width in live.items()
        ]
    )


def _pass_gate(
    shape: Tensor, live: dict[int, int], gate: Gate, source: int, later: Sequence[Terms]
) -> tuple[Tensor, dict[int, int]]:
    """The ellipsoid and the live sources once ``gate`` has run and become ``source``."""
    read = _stack(gate.terms, live)
    cross = shape @ read
    inputs = read.T @ cross
    largest = torch.linalg.eigvalsh(inputs)[-1].clamp(min=_TINY)
    kept = {key: width for key, width in live.items() if any(key in terms for terms in later)}
    share = _share(shape, live, gate, source, later, largest) if kept else 0.5
    identity = torch.eye(len(inputs), dtype=inputs.dtype)
    multiplier = share / largest
    inverse = torch.linalg.inv(identity - inputs * multiplier)
    middle, spread = gate.activation.middle, gate.activation.spread
    own = middle**2 * inputs @ inverse + spread**2 / multiplier * identity
    if not kept:
        return own, {source: gate.width}
    if kept != live:
        keep = torch.cat([torch.full((width,), key in kept) for key, width in live.items()])
        shape, cross = shape[keep][:, keep], cross[keep]
    gained = cross @ inverse
    old = torch.addmm(shape, gained * multiplier, cross.T)
    rows = [torch.cat([old, middle * gained], 1), torch.cat([middle * gained.T, own], 1)]
    return torch.cat(rows), kept | {source: gate.width}


def _share(
    shape: Tensor,
    live: dict[int, int],
    gate: Gate,
    source: int,
    later: Sequence[Terms],
    largest: Tensor,
) -> Tensor:
    """The multiplier of a gate that a skip connection passes, as a share of the largest allowed.

    Where the gate is next read, a linear part of size ``a`` meets an uncertain part of size ``b``.
    The bound there is about ``a^2 / (1 - s) + b^2 / s``, which is least at ``s = b / (a + b)``.
    """
    terms = next(terms for terms in later if source in terms)
    linear = _stack(terms, live) + gate.activation.middle * _stack(gate.terms, live) @ terms[source]
    a = ((linear.T @ shape @ linear).norm() + _TINY).sqrt()
    b = gate.activation.spread * (largest * (terms[source].T @ terms[source]).norm() + _TINY).sqrt()
    return (b / (a + b)).clamp(0.01, 0.5)


class Program:
    """The program of a circuit, without the inputs and units that cannot change.

    ``feeds`` is ``Z``, with a row of zeros for each input, and ``output`` maps ``v`` to outputs.
    For each entry of ``v``, ``owner`` is the position of its multiplier, and ``layer`` is 0 for an
    input and k + 1 in gate k.
    """

    def __init__(self, circuit: Circuit, norm: float) -> None:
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
            inputs = combined(sources, gate.terms)
            feeds[own], changes[own] = inputs.T, inputs.any(axis=0)
            sources.append(gate.activation.middle * inputs)
            sources[-1][own, np.arange(len(own))] = gate.activation.spread * changes[own]
        units = len(sizes) + np.arange(circuit.n_units)
        owner = np.append(np.repeat(np.arange(len(sizes)), sizes), units)
        self.owner, self.layer = np.unique(owner[changes], return_inverse=True)[1], layer[changes]
        self.feeds = feeds[np.ix_(changes, changes)]
        self.output = combined(sources, circuit.output)[changes]
        self.n_blocks = len(np.unique(self.owner[self.layer == 0]))

    def matrix(self, multipliers: Floats) -> Floats:
        """``M``."""
        spread = multipliers[self.owner]
        return np.diag(spread) - (self.feeds.T * spread) @ self.feeds


def program_size(circuit: Circuit, norm: float) -> int:
    """The order of ``M``, at most."""
    return sum(min(block.shape) for block in input_blocks(circuit, norm)) + circuit.n_units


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
