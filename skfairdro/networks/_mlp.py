"""The built-in MLP, with forward and backward passes that do without autograd.

On nets this small, recording and replaying the graph costs as much as the arithmetic.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skfairdro._data.batch import Batch
from skfairdro._data.encoder import EncodedTable
from skfairdro.networks._architecture import BuiltIn, as_logits, is_altered, with_offset
from skfairdro.networks._passes import LookUp, relu_backward
from skfairdro.networks._tabular import InputLayer, TabularNet, linear_layer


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

    def gradients(self, table: EncodedTable | None = None) -> "Backprop | None":
        kinds = list(map(type, self.own_layers()))
        plain = kinds == [InputLayer, *[nn.ReLU, nn.Linear] * (len(kinds) // 2)]
        plain &= not any(map(is_altered, self.module.modules()))
        return Backprop(self.module) if plain and self.level_weights.is_cpu else None


class Backprop:
    """One forward pass at a time, and the gradients that follow from it."""

    each_member: Tensor

    def __init__(self, module: TabularNet) -> None:
        stem: nn.Module = module.stem
        linear = [m for m in (*stem.children(), *module.body) if isinstance(m, nn.Linear)]
        self._layers = [(layer.weight, layer.bias) for layer in linear]
        self._levels = stem.get_parameter("levels")
        # The same weights, out of autograd's sight.
        self._values = [(weight.detach(), bias.detach()) for weight, bias in self._layers]
        self._level_values = self._levels.detach().numpy()
        self._inputs: list[Tensor] = []

    def forward(self, batch: Batch) -> Tensor:
        self._inputs = [batch.numeric.detach()]
        output = F.linear(self._inputs[0], *self._values[0])
        if batch.n_levels:
            self._look_up = LookUp(batch.codes.numpy(), batch.n_levels)
            output += torch.from_numpy(self._look_up.sums(self._level_values))
        for weight, bias in self._values[1:]:
            self._inputs.append(output.relu_())
            output = F.linear(output, weight, bias)
        return with_offset(as_logits(output), batch)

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
                gradient = relu_backward(gradient.mm(self._values[depth][0]), inputs, 0)
        trained = batch.n_levels and self._levels.requires_grad
        self._levels.grad = (
            torch.from_numpy(self._look_up.transposed(gradient.contiguous().numpy()))
            if trained
            else None
        )
