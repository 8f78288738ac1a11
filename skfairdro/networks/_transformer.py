"""A transformer for tables whose attention has a finite Lipschitz constant.

It has no layer normalization, whose constant is too large to be useful.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skfairdro.networks._architecture import BuiltIn
from skfairdro.networks._residual import dense_block
from skfairdro.networks._tabular import linear_layer, uniform_weights

MOST_TOKENS = 12
TOKEN_WIDTH = 8
N_HEADS = 2


class TokenLayer(nn.Module):
    """One token a column: its value times a vector, or its level's vector, plus a bias.

    With more columns than tokens, column ``j`` adds to token ``j % n_tokens``, so that the cost
    of attention does not grow with the width of the table.
    """

    def __init__(
        self, n_numeric: int, level_counts: Sequence[int], generator: torch.Generator
    ) -> None:
        super().__init__()
        n_tokens = min(max(n_numeric + len(level_counts), 1), MOST_TOKENS)
        limit = 1 / math.sqrt(max(n_numeric / n_tokens, 1))
        self.weight = uniform_weights((n_numeric, TOKEN_WIDTH), limit, generator)
        self.bias = uniform_weights((n_tokens, TOKEN_WIDTH), 1 / math.sqrt(TOKEN_WIDTH), generator)
        self.levels = nn.Parameter(torch.zeros(sum(level_counts), TOKEN_WIDTH, dtype=torch.float32))

    def _placement(self, start: int, count: int) -> Tensor:
        """The 0/1 matrix of the token that each of ``count`` columns from ``start`` adds to."""
        columns = torch.arange(start, start + count, device=self.bias.device)
        return F.one_hot(columns % len(self.bias), len(self.bias)).to(self.bias.dtype)

    def matrix(self) -> Tensor:
        """The linear map from numeric columns to flattened tokens, a row for each column."""
        return (self._placement(0, len(self.weight))[:, :, None] * self.weight[:, None]).flatten(1)

    def forward(self, numeric: Tensor, codes: Tensor) -> Tensor:
        tokens = (numeric @ self.matrix()).unflatten(1, self.bias.shape) + self.bias
        if codes.shape[1]:
            placement = self._placement(len(self.weight), codes.shape[1])
            tokens = tokens + placement.T @ F.embedding(codes, self.levels)
        return tokens


def attend(tokens: Tensor, query: Tensor, value: Tensor) -> Tensor:
    """``X + sum over heads of P Y V``, where ``Y = X Q`` and ``P_ij = softmax_j -|y_i - y_j|^2``.

    ``tokens`` is (rows, tokens, width), ``query`` (heads, width, k), ``value`` (heads, k, width).
    """
    keys = torch.einsum("btw,hwk->bhtk", tokens, query).contiguous()
    # Entry (j, i) is -|y_i - y_j|^2 without its term |y_i|^2, which the softmax over j ignores.
    scores = (2 * keys) @ keys.transpose(2, 3) - keys.square().sum(3, keepdim=True)
    # A softmax over a short last axis is slow, so that axis goes first.
    weights = scores.permute(2, 0, 1, 3).contiguous().softmax(0).permute(1, 2, 3, 0)
    return tokens + torch.einsum("bhtk,hkw->btw", weights @ keys, value)


class L2Attention(nn.Module):
    """Self-attention by distance, with its skip connection.

    Queries, keys and the vectors that are averaged share one projection. Without that tie, or
    with dot products in place of distances, the layer has no Lipschitz constant.
    """

    def __init__(self, width: int, n_heads: int, generator: torch.Generator) -> None:
        super().__init__()
        limit = 0.3 / math.sqrt(width)  # a small start leaves a smaller constant after training
        self.query = uniform_weights((n_heads, width, width // n_heads), limit, generator)
        self.value = uniform_weights((n_heads, width // n_heads, width), limit, generator)

    def forward(self, tokens: Tensor) -> Tensor:
        return attend(tokens, self.query, self.value)


class Transformer(BuiltIn):
    """One transformer block, whose tokens a ReLU network then reads."""

    @staticmethod
    def build(
        spec: Mapping[str, Any], generator: torch.Generator
    ) -> tuple[nn.Module, nn.Sequential]:
        stem = TokenLayer(spec["n_numeric"], spec["level_counts"], generator)
        body = nn.Sequential(
            L2Attention(TOKEN_WIDTH, N_HEADS, generator),
            dense_block(TOKEN_WIDTH, TOKEN_WIDTH, generator),
            nn.Flatten(),
        )
        width = stem.bias.numel()
        for size in spec["hidden_layer_sizes"]:
            body.extend([linear_layer(width, size, generator), nn.ReLU()])
            width = size
        return stem, body.append(linear_layer(width, spec["n_outputs"], generator))
