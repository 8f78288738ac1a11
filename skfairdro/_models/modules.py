"""Torch modules: running one over a whole table, taking over the user's, and their device."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skfairdro._data.encoder import EncodedTable
from skfairdro._utils.settings import cpu_by_default, full_precision, side_by_side, threads_for_size
from skfairdro._utils.types import Floats
from skfairdro.networks import TabularNet
from skfairdro.networks._build import architecture_of

_BLOCK = 256
_HALVED_FROM = 100_000  # rows
_N_PROBES = 64
# The names of autograd's steps.
_RESHAPING = ("Squeeze", "Unsqueeze", "View", "Reshape", "Select", "Slice", "ToCopy", "Clone")
_SQUASHING = ("Sigmoid", "Softmax", "Hardsigmoid")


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


def resolve_device(device: Any) -> torch.device:
    """The torch device of that name, if this machine has it and it can compute in float64."""
    try:
        found = torch.empty(0, device=device).device
    except (AssertionError, RuntimeError) as error:  # torch raises either, by build
        raise ValueError(f"device={device!r} is not available ({error}). Use 'cpu'.") from None
    try:
        torch.ones(1, dtype=torch.float64, device=found).item()
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f"device={device!r} cannot compute in float64, in which decisions and bounds are made "
            f"({error}). Use 'cpu'."
        ) from None
    return found


@contextmanager
def seeded_globally(seed: int) -> Iterator[None]:
    """Seed torch's global generator for a while: dropout and lazy layers know no other."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module that is being trained in evaluation mode for a while."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        module.train(modes[module])
        for part, mode in modes.items():
            part.training = mode


def adopt_module(
    module: nn.Module, table: EncodedTable, n_classes: int, device: torch.device, seed: int
) -> nn.Module:
    """A copy of ``module`` with its weights, once it has shown that it fits the table."""
    if isinstance(module, TabularNet):
        raise ValueError(
            "module is the module_ of a fitted estimator, which reads that estimator's encoded "
            "columns. To train it further, set warm_start=True on that estimator and fit again."
        )
    module = copy.deepcopy(module).to(device).eval()
    inputs = table.batch([0, 0], **tensor_options(module)).dense()
    try:
        with torch.no_grad(), seeded_globally(seed):
            output = module(inputs)
    except RuntimeError as error:
        raise ValueError(
            f"module fails on rows of {inputs.shape[1]} inputs (the numeric columns, then one "
            f"indicator a column with missing values, then one input a level): {error}"
        ) from error
    shapes: list[tuple[int, ...]] = [(2,), (2, 1)] if n_classes <= 2 else []
    shapes += [(2, n_classes)] if n_classes else []
    if not isinstance(output, Tensor) or output.shape not in shapes:
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(
            f"module returns {found} for 2 rows, where a tensor of shape "
            f"{' or '.join(map(str, shapes))} is needed: one logit, or one a class."
        )
    if n_classes and _returns_probabilities(module, inputs):
        raise ValueError(
            "module returns probabilities, where logits are needed: read as logits, they would "
            "leave every prediction near a half. Remove its last softmax or sigmoid."
        )
    return module


def _returns_probabilities(module: nn.Module, inputs: Tensor) -> bool:
    """Whether the last thing that a module computes is a softmax or a sigmoid, however written.

    Logits can lie from 0 to 1 by chance. They do not sum to 1, or stop at both, for any input.
    """
    noise = torch.randn(_N_PROBES, inputs.shape[1], generator=torch.Generator().manual_seed(0))
    rows = inputs[:1] + (noise * torch.logspace(-1, 4, _N_PROBES)[:, None]).to(inputs)
    try:
        with torch.enable_grad():
            output = module(rows.requires_grad_() + 0)
    except (IndexError, RuntimeError):  # it may look its inputs up, or leave torch
        return False
    step = output.grad_fn
    while step is not None and step.name().startswith(_RESHAPING):
        step = step.next_functions[0][0]
    if step is not None and step.name().startswith(_SQUASHING):
        return True
    values = output.detach().double().reshape(_N_PROBES, -1)
    values = values[values.isfinite().all(dim=1)]
    if not len(values) or values.min() < 0 or values.max() > 1 or (values == values[0]).all():
        return False
    if values.shape[1] > 1:
        return bool(((values.sum(dim=1) - 1).abs() < 1e-3).all())
    return bool(values.min() < 0.01 and values.max() > 0.99)
