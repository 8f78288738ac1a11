"""A curves net's forward and backward passes, without autograd.

The products are small, so they are numpy's, whose calls cost a third of torch's.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from skfairdro._data.encoder import Batch, EncodedTable
from skfairdro._utils.settings import side_by_side
from skfairdro._utils.types import Array
from skfairdro.networks._architecture import with_offset
from skfairdro.networks._curves.layers import CurveLayer, Members
from skfairdro.networks._tabular import relu_backward

Array = Array

# A batch this large is always worked in two halves, so that no sum depends on the threads.
_HALVED_FROM = 2048
_MOST_REMEMBERED = 2**27  # bytes


class CurvesBackprop:
    """One forward pass at a time, and the gradients that follow from it.

    ``table`` has a vector for each knot, spike and level. If batches hold unchanged ``rows`` of one
    table, their places in it are found once.
    """

    def __init__(
        self, stem: CurveLayer, members: Members | None, rows: EncodedTable | None
    ) -> None:
        self.stem = stem
        self._parameters = [stem.increments, stem.heights, stem.levels, *stem.linear.parameters()]
        self._parameters += [] if members is None else [*members.weights, *members.biases]
        arrays = [parameter.detach().numpy() for parameter in self._parameters]
        self._increments, self._heights, self._levels, self.weight, self.bias, *body = arrays
        self.layers = list(zip(body[: len(body) // 2], body[len(body) // 2 :], strict=True))
        self.n_members, self.n_hidden = (members.n_members, members.n_hidden) if members else (1, 0)
        self.gain = float(members.gain) if members else 1.0
        self._basis = stem.basis().numpy()
        self._shapes = [self._basis.shape[:2], self._heights.shape[:2], self._levels.shape[:1]]
        self._edges = np.cumsum([0, *map(np.prod, self._shapes)]).tolist()
        self.table = np.empty((self._edges[-1], len(self.bias)), self.bias.dtype)
        self._table_parts = self._parts(self.table)
        self._remembered = None if rows is None or stem.wide else self._remember(rows)

    def _parts(self, table: Array) -> list[Array]:
        """Views of the knots', the spikes' and the levels' rows."""
        bounds = zip(self._edges, self._edges[1:], self._shapes, strict=False)
        return [table[start:stop].reshape(*shape, table.shape[1]) for start, stop, shape in bounds]

    def _remember(self, rows: EncodedTable) -> list[Array] | None:
        kept: list[Array] = []
        for chunk in rows.chunks(8192):
            parts = self._locate(rows.batch(chunk, self.stem.levels.dtype))
            if not kept:
                if sum(part[0].nbytes for part in parts) * len(rows) > _MOST_REMEMBERED:
                    return None
                kept = [np.empty((len(rows), part.shape[1]), part.dtype) for part in parts]
            for whole, part in zip(kept, parts, strict=True):
                whole[chunk] = part
        return kept

    def _locate(self, batch: Batch) -> list[Any]:
        scores, places, weight = self.stem.look_up(batch.numeric.detach())
        places = torch.cat([places, batch.codes + self._edges[2]], 1)
        weight = torch.cat([weight, weight.new_ones(batch.codes.shape)], 1)
        if scores.is_sparse:
            cells = scores.values().numpy(), tuple(scores.indices().numpy())
        return [
            sparse.csr_array(cells, scores.shape) if scores.is_sparse else scores.numpy(),
            places.numpy().astype(np.min_scalar_type(len(self.table))),
            weight.numpy(),
        ]

    def find(self, batch: Batch) -> list[Any]:
        """The rows' scores, their places in ``table`` and the weight of each place."""
        if self._remembered is None:
            return self._locate(batch)
        return [part.take(batch.rows, 0) for part in self._remembered]

    @np.errstate(all="ignore")
    def forward(self, batch: Batch) -> Tensor:
        at_knots, heights, levels = self._table_parts
        np.matmul(self._basis, self._increments, out=at_knots)
        heights[...], levels[...] = self._heights, self._levels
        half = len(batch) // 2
        whole = len(batch) < _HALVED_FROM or self.stem.wide
        self._cuts = [slice(None)] if whole else [slice(half), slice(half, None)]
        parts = [batch] if whole else batch.split([half, len(batch) - half])
        self._passes = side_by_side([partial(_Pass, self, part) for part in parts])
        each = np.concatenate([done.logits for done in self._passes], axis=1)
        self._shape, each = each.shape, each[:, :, 0] if each.shape[2] == 1 else each
        self.each_member = with_offset(torch.from_numpy(each), batch)
        return with_offset(torch.from_numpy(each.sum(0) / len(each)), batch)

    @np.errstate(all="ignore")
    def backward(self, batch: Batch, logit_gradient: Tensor) -> None:
        in_logits = logit_gradient.numpy().reshape(-1, *self._shape[1:])
        if len(in_logits) < self.n_members:
            in_logits = (in_logits / self.n_members).repeat(self.n_members, axis=0)
        pairs = zip(self._passes, self._cuts, strict=True)
        gradients, *others = side_by_side([partial(p.backward, in_logits[:, c]) for p, c in pairs])
        for other in others:
            for gradient, more in zip(gradients, other, strict=True):
                gradient += more
        at_knots, *looked_up = self._parts(gradients[0])
        gradients[:1] = [self._basis.mT @ at_knots, *looked_up]
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = torch.from_numpy(gradient) if parameter.requires_grad else None


class _Pass:
    """The forward pass over some rows, with all that its backward pass needs.

    A layer's values are a matrix with a row for each row, and the members side by side.
    """

    @np.errstate(all="ignore")
    def __init__(self, net: CurvesBackprop, batch: Batch) -> None:
        self._net, (self._scores, places, weight) = net, net.find(batch)
        self._look_up = _LookUp(places, len(net.table), weight)
        output = self._look_up.sums(net.table)
        output += self._scores @ net.weight.T
        output += net.bias
        self.logits = self._by_member(output[:, net.n_hidden :]) * net.gain
        self._inputs: list[Array] = []
        for depth, (weight, bias) in enumerate(net.layers):
            torch.from_numpy(output).relu_()
            self._inputs.append(output)
            inputs = self._by_member(output if depth else output[:, : net.n_hidden])
            if depth == len(net.layers) - 1:
                self.logits += inputs @ weight + bias
            else:
                output = np.empty((len(batch), bias.size), bias.dtype)
                np.matmul(inputs, weight, out=self._by_member(output))
                output += bias.ravel()

    def _by_member(self, values: Array) -> Array:
        return values.reshape(len(values), self._net.n_members, -1).transpose(1, 0, 2)

    @np.errstate(all="ignore")
    def backward(self, in_logits: Array) -> list[Array]:
        """The gradients of the table, the linear layer and the members' weights and biases."""
        net, ones = self._net, np.ones(in_logits.shape[1], in_logits.dtype)
        weights: list[Array] = []
        biases: list[Array] = []
        gradient, in_inputs = in_logits, np.empty((len(ones), len(net.bias)), ones.dtype)
        for (weight, bias), inputs in zip(net.layers[::-1], self._inputs[::-1], strict=True):
            hidden = slice(weight.shape[0] * weight.shape[1])
            weights.insert(0, self._by_member(inputs[:, hidden]).mT @ gradient)
            biases.insert(0, (ones @ gradient).reshape(bias.shape))
            in_inputs = np.empty_like(inputs)
            if weight.shape[2] == 1:  # as one product, since BLAS has none with an inner size of 1
                blocks = np.eye(len(weight), dtype=ones.dtype)[:, :, None] * weight[:, :, 0]
                blocks = blocks.reshape(len(weight), -1)
                np.matmul(gradient[:, :, 0].T, blocks, out=in_inputs[:, hidden])
            else:
                np.matmul(gradient, weight.mT.copy(), out=self._by_member(in_inputs[:, hidden]))
            relu_backward(torch.from_numpy(in_inputs), torch.from_numpy(inputs))
            gradient = self._by_member(in_inputs[:, hidden])
        np.multiply(in_logits, net.gain, out=self._by_member(in_inputs[:, net.n_hidden :]))
        return [
            self._look_up.transposed(in_inputs),
            np.ascontiguousarray((self._scores.T @ in_inputs).T),
            ones @ in_inputs,
            *weights,
            *biases,
        ]


class _LookUp:
    """Each row's weighted sum of some ``places`` in a table of ``size`` vectors."""

    def __init__(self, places: Array, size: int, weight: Array) -> None:
        (n_rows, self._width), self._size = places.shape, size
        self._kept = np.flatnonzero(weight != 0)  # a value may be on a knot, or on no spike
        self._places, self._weight = places.take(self._kept), weight.take(self._kept)
        self._starts = self._kept.searchsorted(np.arange(n_rows) * self._width)

    def sums(self, table: Array) -> Array:
        """The sum for each row."""
        return _bag_sums(table, self._places.astype(np.int64), self._starts, self._weight)

    def transposed(self, values: Array) -> Array:
        """For each place, the weighted sum of ``values`` over its rows."""
        order = self._places.argsort(kind="stable")  # a radix sort, as their type is narrow
        counts = np.bincount(self._places, minlength=self._size)
        rows = self._kept.take(order) // max(self._width, 1)
        return _bag_sums(values, rows, counts.cumsum() - counts, self._weight.take(order))


def _bag_sums(values: Array, rows: Array, starts: Array, weight: Array) -> Array:
    """The weighted sum of ``values[rows]`` over each run of ``rows`` from one start to the next."""
    if not len(rows):
        return np.zeros((len(starts), values.shape[1]), values.dtype)
    table, indices, offsets, weights = map(torch.from_numpy, (values, rows, starts, weight))
    return torch.embedding_bag(table, indices, offsets, per_sample_weights=weights)[0].numpy()
