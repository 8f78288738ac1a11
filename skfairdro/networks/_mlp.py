"""The built-in MLP, with forward and backward passes that do without autograd.

On nets this small, recording and replaying the graph costs as much as the arithmetic.
"""

from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skfairdro._data.batch import Batch
from skfairdro.networks._architecture import BuiltIn, as_logits, is_altered
from skfairdro.networks._tabular import InputLayer, TabularNet, linear_layer

_relu_backward = torch.ops.aten.threshold_backward.default


class MLP(BuiltIn):
    """A ReLU network; without hidden layers, a linear model."""

    reads_sparse = True
    additive_stem = True

    @staticmethod
    def build(
        spec: Mapping[str, Any], generator: torch.Generator
    ) -> tuple[nn.Module, nn.Sequential]:
        widths = [*spec["hidden_layer_sizes"], spec["n_outputs"]]
        stem = InputLayer(spec["n_numeric"], sum(spec["level_counts"]), widths[0], generator)
        body = nn.Sequential()
        for n_inputs, width in pairwise(widths):
            body.extend([nn.ReLU(), linear_layer(n_inputs, width, generator)])
        return stem, body

    def gradients(self) -> "Backprop | None":
        kinds = list(map(type, self.layers()))
        plain = kinds == [InputLayer, *[nn.ReLU, nn.Linear] * (len(kinds) // 2)]
        plain &= not any(map(is_altered, self.module.modules()))
        return Backprop(self.module) if plain and self.level_weights.is_cpu else None


class Backprop:
    """One forward pass at a time, and the gradients that follow from it."""

    def __init__(self, module: TabularNet) -> None:
        stem: nn.Module = module.stem
        linear = [m for m in (*stem.children(), *module.body) if isinstance(m, nn.Linear)]
        self._layers = [(layer.weight, layer.bias) for layer in linear]
        self._levels = stem.get_parameter("levels")
        # The same weights, out of autograd's sight.
        self._values = [(weight.detach(), bias.detach()) for weight, bias in self._layers]
        self._level_values = self._levels.detach()
        self._inputs: list[Tensor] = []

    def forward(self, batch: Batch) -> Tensor:
        self._inputs = [batch.numeric.detach()]
        output = F.linear(self._inputs[0], *self._values[0])
        if batch.n_levels:
            starts = _row_starts(*batch.codes.shape)
            output += _bag_sums(self._level_values, batch.codes.ravel(), starts)
        for weight, bias in self._values[1:]:
            self._inputs.append(output.relu_())
            output = F.linear(output, weight, bias)
        return as_logits(output)

    def backward(self, batch: Batch, logit_gradient: Tensor) -> None:
        gradient = logit_gradient.reshape(len(batch), -1)
        for depth in reversed(range(len(self._layers))):
            (weight, bias), inputs = self._layers[depth], self._inputs[depth]
            if not weight.requires_grad:
                weight.grad = None
            elif (
                inputs.shape[1] < 16 or inputs.is_sparse
            ):  # BLAS is slow when the result has few columns
                weight.grad = inputs.t().mm(gradient).t().contiguous()
            else:
                weight.grad = gradient.t().mm(inputs)
            bias.grad = gradient.sum(0) if bias.requires_grad else None
            if depth:
                gradient = _relu_backward(gradient.mm(self._values[depth][0]), inputs, 0)
        trained = batch.n_levels and self._levels.requires_grad
        self._levels.grad = _sum_by_level(gradient, batch) if trained else None


@lru_cache(maxsize=8)
def _row_starts(n_rows: int, n_columns: int) -> Tensor:
    return torch.arange(0, n_rows * n_columns, n_columns)


def _bag_sums(values: Tensor, rows: Tensor, starts: Tensor) -> Tensor:
    """The sum of ``values[rows]`` over each run of ``rows`` from one start to the next."""
    return torch.embedding_bag(values, rows, starts)[0]


def _sum_by_level(values: Tensor, batch: Batch) -> Tensor:
    """For each level, the sum of ``values`` over its rows: the transpose of the look-up."""
    codes = batch.codes.numpy().ravel()
    # A narrow integer type makes the stable sort a radix sort.
    order = codes.astype(np.min_scalar_type(batch.n_levels)).argsort(kind="stable")
    counts = np.bincount(codes, minlength=batch.n_levels)
    rows = torch.from_numpy(order // batch.codes.shape[1])
    return _bag_sums(values, rows, torch.from_numpy(counts.cumsum() - counts))
