"""Taking over the user's torch module, and the device to put it on."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from skfairdro._data.encoder import EncodedTable
from skfairdro._models.forward import tensor_options
from skfairdro.networks import TabularNet


def resolve_device(device: Any) -> torch.device:
    """The torch device of that name, if this machine has it."""
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError) as error:  # torch raises either, by build
        raise ValueError(f"device={device!r} is not available ({error}). Use 'cpu'.") from None


@contextmanager
def seeded_globally(seed: int) -> Iterator[None]:
    """Seed torch's global generator for a while: dropout and lazy layers know no other."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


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
    return module
