"""Lipschitz constants in closed form, differentiable in the weights."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from skfairdro._utils.norms import dual_norm
from skfairdro._verify.network.circuit import Circuit, Gate, Network, Terms
from skfairdro._verify.network.stages import Affine, chain_gain, spectral_norm

# Each ellipsoid's diagonal is inflated by this share for each of its dimensions.
_ROUNDING = 2e-15
_TINY = 1e-100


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
