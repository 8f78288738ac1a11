"""The frame that the built-in networks share: a stem that reads columns, then a body."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def uniform_weights(
    shape: tuple[int, ...], limit: float, generator: torch.Generator
) -> nn.Parameter:
    """Weights that come from ``generator``, not from the global one."""
    values = torch.empty(shape, dtype=torch.float32)
    return nn.Parameter(values.uniform_(-limit, limit, generator=generator))


def linear_layer(
    n_inputs: int, n_outputs: int, generator: torch.Generator, size: float = 1.0
) -> nn.Linear:
    """A linear layer whose first weights are ``size`` times the usual ones."""
    layer = nn.Linear(1, 1, device="meta")  # skip_init imports sympy, which is slower than a fit
    layer.in_features, layer.out_features = n_inputs, n_outputs
    limit = size / math.sqrt(max(n_inputs, 1))
    layer.weight = uniform_weights((n_outputs, n_inputs), limit, generator)
    layer.bias = uniform_weights((n_outputs,), limit, generator)
    return layer


def relu_backward(gradient: Tensor, output: Tensor) -> Tensor:
    """``gradient``, set to zero in place wherever a ReLU's ``output`` is."""
    return torch.ops.aten.threshold_backward.grad_input(gradient, output, 0, grad_input=gradient)


class InputLayer(nn.Module):
    """A linear layer over numeric columns and one-hot levels that reads the levels as codes.

    Codes index one table for all categorical columns. Its rows start at zero, so a level that
    training never sees has no effect.
    """

    def __init__(
        self, n_numeric: int, n_levels: int, width: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.linear = linear_layer(n_numeric, width, generator)
        self.levels = nn.Parameter(torch.zeros(n_levels, width, dtype=torch.float32))

    def forward(self, numeric: Tensor, codes: Tensor) -> Tensor:
        return add_levels(self.linear, self.levels, numeric, codes)


class ClippedLayer(InputLayer):
    """The same after a clip of some numeric inputs, each given as ``[input, low, high]``.

    None is an open end. A clip shortens each entry of a move, so it raises no Lipschitz constant.
    """

    low: Tensor
    high: Tensor

    def __init__(self, limits: Sequence[Sequence[Any]], n_numeric: int, *sizes: Any) -> None:
        super().__init__(n_numeric, *sizes)
        for side, (name, end) in enumerate([("low", -math.inf), ("high", math.inf)], start=1):
            ends = torch.full((n_numeric,), end, dtype=torch.float32)
            for limit in limits:
                ends[limit[0]] = end if limit[side] is None else limit[side]
            self.register_buffer(name, ends, persistent=False)

    def clip(self, numeric: Tensor) -> Tensor:
        return numeric.clamp(self.low.to(numeric.dtype), self.high.to(numeric.dtype))

    def forward(self, numeric: Tensor, codes: Tensor) -> Tensor:
        return super().forward(self.clip(numeric), codes)


def add_levels(linear: nn.Linear, levels: Tensor, numeric: Tensor, codes: Tensor) -> Tensor:
    """``linear`` of the numeric inputs, plus the row of ``levels`` for each code."""
    if codes.shape[1] and numeric.dtype != torch.float64:
        return linear(numeric) + F.embedding_bag(codes, levels, mode="sum")
    output = linear(numeric) if numeric.shape[1] else linear.bias
    # embedding_bag is slower than this in float64, and ONNX makes it a loop over the rows.
    for column in range(codes.shape[1]):
        output = levels.index_select(0, codes[:, column]).add_(output)
    return output


class TabularNet(nn.Module):
    """A built-in network: ``body(stem(numeric, codes))``.

    ``stem.levels`` holds the weights of the category levels, and ``spec`` the architecture's
    name and sizes. An estimator builds it, as its ``module_``.
    """

    def __init__(self, stem: nn.Module, body: nn.Sequential, spec: dict[str, Any]) -> None:
        super().__init__()
        self.stem = stem
        self.body = body
        self.spec = spec

    def forward(self, numeric: Tensor, codes: Tensor | None = None) -> Tensor:
        if codes is None:
            codes = numeric.new_empty((len(numeric), 0), dtype=torch.int64)
        return self.body(self.stem(numeric, codes))
