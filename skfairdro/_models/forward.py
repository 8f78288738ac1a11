"""Running a module over a whole table."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skfairdro._data.encoder import EncodedTable
from skfairdro._utils.settings import cpu_by_default, full_precision
from skfairdro._utils.threads import side_by_side, threads_for_size
from skfairdro._utils.types import Floats
from skfairdro.networks._build import architecture_of

_BLOCK = 256
_HALVED_FROM = 100_000  # rows


def tensor_options(module: nn.Module) -> dict[str, Any]:
    """The ``dtype`` and ``device`` in which ``module`` expects its input."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point():
            return {"dtype": tensor.dtype, "device": tensor.device}
    return {"dtype": torch.float32, "device": torch.device("cpu")}


def threads_for(module: nn.Module) -> AbstractContextManager[None]:
    """``threads_for_size`` for training and running a module."""
    return threads_for_size(architecture_of(module).n_dense_weights)


def evaluate(module: nn.Module, table: EncodedTable) -> Iterator[tuple[int, Tensor]]:
    """Run ``module`` over ``table`` a chunk at a time: the number of real rows, and the logits.

    Float32 rounding depends on the shape of a matrix product, so a module that is not float64
    always gets blocks of one size, padded by repeating the last row.
    """
    options, architecture = tensor_options(module), architecture_of(module)
    keep_sparse = architecture.reads_sparse
    padded = options["dtype"] != torch.float64
    for chunk in table.chunks(_BLOCK if padded else 2048, keep_sparse):
        rows = np.arange(chunk.start, chunk.stop if padded else min(chunk.stop, len(table)))
        with torch.no_grad():
            logits = architecture.forward(
                table.batch(rows.clip(max=len(table) - 1), keep_sparse=keep_sparse, **options)
            )
        yield min(chunk.stop, len(table)) - chunk.start, logits


def concatenate(parts: Iterable[Tensor], n_rows: int) -> Tensor:
    """Join parts in float64 as they come: kept in a list, they would double the peak of memory."""
    joined, done = torch.empty(0), 0
    for part in parts:
        if not done:
            joined = torch.empty((n_rows, *part.shape[1:]), dtype=torch.float64)
        joined[done : done + len(part)] = part
        done += len(part)
    return joined


@cpu_by_default()
@full_precision()
def predict_logits(module: nn.Module, table: EncodedTable) -> Floats:
    """The logits of every row of ``table``."""
    if len(table) < _HALVED_FROM or not architecture_of(module).built_in:
        return _logits(module, table)
    half = len(table) // 2
    halves = [partial(_logits, module, rows) for rows in (table[:half], table[half:])]
    return np.concatenate(side_by_side(halves))


def _logits(module: nn.Module, table: EncodedTable) -> Floats:
    return concatenate((logits[:n] for n, logits in evaluate(module, table)), len(table)).numpy()
