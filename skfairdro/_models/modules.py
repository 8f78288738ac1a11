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

_N_PROBES = 64
# The names of autograd's steps.
_RESHAPING = ("Squeeze", "Unsqueeze", "View", "Reshape", "Select", "Slice", "ToCopy", "Clone")
_SQUASHING = ("Sigmoid", "Softmax", "Hardsigmoid")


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
