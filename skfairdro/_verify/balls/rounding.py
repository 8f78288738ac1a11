"""Models that compute in less than float64, and how far that takes them from our reading."""

from typing import Any

import numpy as np
import torch
from scipy.special import log_softmax
from torch import nn

from skfairdro._data.dtypes import has_single
from skfairdro._models.forward import tensor_options
from skfairdro._models.stack import ModelStack
from skfairdro._utils.types import Floats
from skfairdro._verify.balls.view import ModelView
from skfairdro._verify.readers.modules import Uncertifiable

_N_PROBES, _ROWS_AT_ONCE = 256, 4096
_SAFETY = 4  # times the largest error that is seen
_NEGLIGIBLE, _TOO_COARSE = 1e-6, 1e-3  # as shares of the size of the outputs
_PROBABILITY_STEP = 8 * float(np.finfo(np.float32).eps)


def computes_in_single(model: object, X: Any) -> bool:
    """Whether ``model`` has weights that are not float64, or code of others gets float32 rows."""
    stack = ModelStack.of(model)
    for nested in stack:
        module = nested.info.net.module if nested.info.net else nested.model
        module = getattr(module, "module_", module)
        if isinstance(module, nn.Module) and tensor_options(module)["dtype"] != torch.float64:
            return True
    decider = stack.decider
    weights = getattr(decider.model, "coefs_", [getattr(decider.model, "coef_", None)])[0]
    if getattr(weights, "dtype", None) == np.float32:
        return True
    return (bool(decider.steps) or decider.info.net is None) and has_single(X)


def measure_rounding(view: ModelView, std: Floats) -> Floats | float:
    """An allowance for each row's outputs, from the real model on all rows and on some moved ones.

    It is a measured margin. A model that needs a large one is refused.
    """
    rng, everyone = np.random.default_rng(0), np.arange(len(view.table))
    rows = np.linspace(0, len(everyone) - 1, _N_PROBES).astype(np.intp)
    sizes = np.resize([0.01, 0.1, 1], _N_PROBES)[:, None] * np.where(std, std / view.scale, 1)
    parts = np.array_split(everyone, len(everyone) // _ROWS_AT_ONCE + 1)
    found = [_errors(view, part, None) for part in parts]
    found.append(_errors(view, rows, view.moves(rows, rng.normal(size=sizes.shape) * sizes)))
    errors, outputs = np.hstack(found)
    size = outputs + np.median(outputs) + (not view.black_box.regression)
    share = (errors / np.where(size, size, 1)).max()
    if share > _TOO_COARSE:
        raise Uncertifiable(
            "The model computes in float32 or less, and rounding changes its outputs by "
            f"{share:.1%}. Centre columns whose values are large beside their spread, or use "
            "float64 for X, also in the fit, and by .double() for a module."
        )
    return _SAFETY * share * size[: len(everyone)] if share > _NEGLIGIBLE else 0.0


def _errors(view: ModelView, rows: Any, delta: Any) -> Floats:
    """For each of some moved rows, the real model's distance from the reading, and its size."""
    with torch.no_grad():
        ours = view.logits(rows, delta).numpy()
    real, size = view.black_box.scores(view.shifted(rows, delta)), np.abs(ours).max(axis=1)
    errors = np.abs(ours - real)
    if view.black_box.method == "predict_proba":  # which shows little of a small probability
        ours, real = log_softmax(ours, axis=1), log_softmax(real, axis=1)
        unclear = _PROBABILITY_STEP * np.exp(-np.minimum(ours, real).clip(-80))
        errors = 2 * (np.abs(ours - real) - unclear).clip(0) * (ours > -10)
    return np.array([np.nan_to_num(errors).max(axis=1), size])
