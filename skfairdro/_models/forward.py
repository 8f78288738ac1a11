"""The forward pass of a built-in net or of the user's module, for training and prediction."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skfairdro._data.batch import Batch, EncodedTable
from skfairdro._utils.types import Floats
from skfairdro.networks import TabularNet

_BLOCK = 256


def tensor_options(module: nn.Module) -> dict[str, Any]:
    """The ``dtype`` and ``device`` in which ``module`` expects its input."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point():
            return {"dtype": tensor.dtype, "device": tensor.device}
    return {"dtype": torch.float32, "device": torch.device("cpu")}


def is_linear(module: nn.Module) -> bool:
    """Whether ``module`` is the built-in net without hidden layers."""
    return isinstance(module, TabularNet) and not module.body


def dense_input(batch: Batch) -> Tensor:
    """What the user's module receives: the numeric part, then one column a level."""
    if not batch.n_levels:
        return batch.numeric
    shape = batch.codes.shape[0], batch.n_levels  # len() would fix the rows of an exported graph
    one_hot = batch.numeric.new_zeros(shape).scatter_(1, batch.codes, 1.0)
    return torch.cat([batch.numeric, one_hot], dim=1)


def as_logits(output: Tensor) -> Tensor:
    """A net's output as one logit a row for two classes, or else one a class."""
    if output.ndim == 1 or output.shape[1] > 2:
        return output
    return output[:, 0] if output.shape[1] == 1 else output[:, 1] - output[:, 0]


def forward(module: nn.Module, batch: Batch) -> Tensor:
    """The logits of ``batch``, shaped as ``as_logits`` gives them."""
    if isinstance(module, TabularNet):
        return as_logits(module(batch.numeric, batch.codes))
    return as_logits(module(dense_input(batch).clone()))  # it may work in place


def evaluate(module: nn.Module, table: EncodedTable) -> Iterator[tuple[int, Tensor]]:
    """Run ``module`` over ``table`` a chunk at a time: the number of real rows, and the logits.

    Float32 rounding depends on the shape of a matrix product, so a module that is not float64
    always gets blocks of one size, padded by repeating the last row.
    """
    options = tensor_options(module)
    padded = options["dtype"] != torch.float64
    for chunk in table.chunks(_BLOCK if padded else 2048):
        rows = np.arange(chunk.start, chunk.stop if padded else min(chunk.stop, len(table)))
        with torch.no_grad():
            logits = forward(module, table.batch(rows.clip(max=len(table) - 1), **options))
        yield min(chunk.stop, len(table)) - chunk.start, logits


def predict_logits(module: nn.Module, table: EncodedTable) -> Floats:
    """The logits of every row of ``table``."""
    output, done = np.empty(0), 0
    for n_rows, logits in evaluate(module, table):
        if not done:  # small parts kept in a list would pin each chunk's freed memory
            output = np.empty((len(table), *logits.shape[1:]))
        output[done : done + n_rows] = logits[:n_rows].double().cpu().numpy()
        done += n_rows
    return output
