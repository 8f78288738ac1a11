"""The built-in MLP, with forward and backward passes that do without autograd.

On nets this small, recording and replaying the graph costs as much as the arithmetic.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from skfairdro._data.encoder import Batch, EncodedTable
from skfairdro.networks._architecture import BuiltIn, FirstFit, as_logits, is_altered, with_offset
from skfairdro.networks._tabular import (
    ClippedLayer,
    InputLayer,
    TabularNet,
    linear_layer,
    relu_backward,
)


class MLP(BuiltIn):
    """A ReLU network that clips outliers; without hidden layers, a linear model that does not."""

    reads_sparse = additive_stem = clips = True

    @staticmethod
    def lay_out(fit: FirstFit, sizes: list[int]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The encoder's limits, in encoded units."""
        encoder = fit.table.encoder
        if encoder.limits is None:
            return {}, {}
        ends = (encoder.limits - encoder.center) / encoder.scale
        plain = np.ma.masked_invalid(ends).T.tolist()  # an open end becomes None
        return {"limits": [[j, *pair] for j, pair in enumerate(plain) if pair != [None, None]]}, {}

    @staticmethod
    def build(
        spec: Mapping[str, Any], generator: torch.Generator
    ) -> tuple[nn.Module, nn.Sequential]:
        widths = [*spec["hidden_layer_sizes"], spec["n_outputs"]]
        sizes = spec["n_numeric"], sum(spec["level_counts"]), widths[0], generator
        stem = ClippedLayer(spec["limits"], *sizes) if "limits" in spec else InputLayer(*sizes)
        body = nn.Sequential()
        for n_inputs, width in pairwise(widths):
            body.extend([nn.ReLU(), linear_layer(n_inputs, width, generator)])
        return stem, body

    def gradients(self, table: EncodedTable | None = None) -> "Backprop | None":
        first, *rest = map(type, self.own_layers())
        plain = first in (InputLayer, ClippedLayer)
        plain &= rest == [nn.ReLU, nn.Linear] * (len(rest) // 2)
        plain &= not any(map(is_altered, self.module.modules()))
        return Backprop(self.module) if plain and self.level_weights.is_cpu else None


class Backprop:
    """One forward pass at a time, and the gradients that follow from it."""

    each_member: Tensor

    def __init__(self, module: TabularNet) -> None:
        stem: nn.Module = module.stem
        linear = [m for m in (*stem.children(), *module.body) if isinstance(m, nn.Linear)]
        self._parameters = [part for layer in linear for part in (layer.weight, layer.bias)]
        self._parameters.append(stem.get_parameter("levels"))
        # The same weights, out of autograd's sight.
        *values, self._levels = (parameter.detach() for parameter in self._parameters)
        self._layers = [(w, w.t(), bias) for w, bias in zip(values[::2], values[1::2], strict=True)]
        self._clip = stem.clip if isinstance(stem, ClippedLayer) else lambda numeric: numeric
        self._one_hots: dict[int, tuple[sparse.csc_array, Tensor]] = {}

    def forward(self, batch: Batch) -> Tensor:
        output, self._inputs = self._clip(batch.numeric.detach()), list[Tensor]()
        for depth, (_, transposed, bias) in enumerate(self._layers):
            self._inputs.append(output.relu_() if depth else output)
            output = torch.addmm(bias, output, transposed)
            if batch.n_levels and not depth:
                starts = self._one_hot(batch)[1]
                output += torch.embedding_bag(self._levels, batch.codes.ravel(), starts)[0]
        return with_offset(as_logits(output), batch)

    def backward(self, batch: Batch, logit_gradient: Tensor) -> None:
        gradient, gradients = logit_gradient.reshape(len(batch), -1), list[Tensor]()
        for depth, inputs in reversed(list(enumerate(self._inputs))):
            if inputs.shape[1] < 16 or inputs.is_sparse:  # BLAS is slow with few columns out
                gradients[:0] = inputs.t().mm(gradient).t().contiguous(), gradient.sum(0)
            else:
                gradients[:0] = gradient.t().mm(inputs), gradient.sum(0)
            if depth:
                gradient = relu_backward(gradient.mm(self._layers[depth][0]), inputs)
        if batch.n_levels:
            one_hot = self._one_hot(batch)[0]
            one_hot.indices = batch.codes.numpy().ravel()
            gradients.append(torch.from_numpy(one_hot @ gradient.numpy()))
        for parameter, gradient in zip(self._parameters, gradients, strict=False):
            parameter.grad = gradient if parameter.requires_grad else None

    def _one_hot(self, batch: Batch) -> tuple[sparse.csc_array, Tensor]:
        """A matrix of levels by rows that lacks only its ``indices``, and where each row starts.

        Making one takes longer than its product, so batches of one size share it.
        """
        n_rows, n_columns = batch.codes.shape
        if n_rows not in self._one_hots:
            starts = np.arange(n_rows + 1) * n_columns
            ones = np.ones(starts[-1], self._levels.numpy().dtype)
            cells = ones, np.zeros(len(ones), np.int64), starts
            matrix = sparse.csc_array(cells, (len(self._levels), n_rows))
            self._one_hots[n_rows] = matrix, torch.from_numpy(starts[:-1])
        return self._one_hots[n_rows]
