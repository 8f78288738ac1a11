"""Models that compute in less than float64, and where their rounding is no longer negligible."""

from typing import Any

import numpy as np
import torch
from torch import nn

from skfairdro._data.containers import has_single
from skfairdro._models.forward import tensor_options
from skfairdro._models.stack import ModelStack
from skfairdro._utils.types import Floats, Model
from skfairdro.wdro._worst_case.sample import Sample


def computes_in_single(model: Model, X: Any) -> bool:
    """Whether ``model`` has a torch module that is not float64, or steps that get float32 rows."""
    if ModelStack.of(model).decider.steps and has_single(X):
        return True
    modules = (
        nested.info.net.module if nested.info.net else getattr(nested.model, "module_", None)
        for nested in ModelStack.of(model)
    )
    return any(
        isinstance(module, nn.Module) and tensor_options(module)["dtype"] != torch.float64
        for module in modules
    )


def rounding_notes(sample: Sample, radii: Floats) -> list[str]:
    """A warning for the certificate, if float32 steps in a column are not small beside a radius."""
    if not sample.single or not radii.any():
        return []
    steps = np.spacing(np.abs(np.nan_to_num(sample.raw_values())).max(axis=0).astype(np.float32))
    coarse = steps > 0.01 * radii[radii > 0].min() * sample.view.scale
    if not coarse.any():
        return []
    names = [sample.view.movement.names[j] for j in np.flatnonzero(coarse)[:5]]
    return [
        f"The model computes in float32, which rounds the columns {names} by over 1% of the "
        "radius. The upper bounds are for exact arithmetic, and the model itself may exceed "
        "them: centre those columns, or use float64 for X and, by .double(), for a module."
    ]
