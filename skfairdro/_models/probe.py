"""Whether a model is a function of one row, which every guarantee here assumes."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from skfairdro._data.encoder import EncodedTable
from skfairdro._data.screening import unscreened
from skfairdro._models.forward import tensor_options
from skfairdro._models.net import FittedNet
from skfairdro._utils.text import warn
from skfairdro._utils.types import Floats, Indices

_N_ROWS = 64

Answer = Callable[[Indices], Any]
"""A model's scores or class indices for the rows at some positions, asked in one call."""


def row_dependence(answer: Answer, n_rows: int, most: int = _N_ROWS) -> str | None:
    """How a row's answer depends on more than that row, if a few trials show that it does.

    The same rows are asked twice, and then in other orders and in other company: the highest
    scores alone, and the lowest, whose statistics differ most from those of the whole.
    """
    rows = np.unique(np.linspace(0, n_rows - 1, most).astype(np.intp))
    rows = rows if len(rows) > 1 else rows.repeat(2)

    def ask(chosen: Any) -> Floats:
        with unscreened():
            return np.asarray(answer(rows[chosen]), np.float64).reshape(len(rows[chosen]), -1)

    first = ask(slice(None))
    size = 1 + np.abs(first[np.isfinite(first)]).max(initial=0)
    if not np.allclose(ask(slice(None)), first, rtol=0, atol=1e-5 * size, equal_nan=True):
        return "gives the same row different predictions at random"
    order, part = np.argsort(first[:, -1], kind="stable"), max(len(rows) // 4, 2)
    for chosen in (order[:part], order[::-1][:part], order[::-1], order[[0, 0]]):
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                found = ask(chosen)
        except ValueError:  # as when a batch has no spread to divide by
            found = np.full_like(first[chosen], np.inf)
        # Enough for the rounding of float32 products of another shape.
        if not np.allclose(found, first[chosen], rtol=0, atol=1e-3 * size, equal_nan=True):
            return "gives a row other predictions in the company of other rows"
    return None


def require_row_wise(answer: Answer, n_rows: int, subject: str) -> None:
    """Refuse a model that is not a function of one row."""
    if (how := row_dependence(answer, n_rows)) is not None:
        raise ValueError(
            f"{subject} {how}, so nothing can be guaranteed of them. The usual causes are dropout "
            "that stays on (pass training=self.training to F.dropout), normalisation without "
            "running statistics, and a step that scales each batch by itself."
        )


def check_module(net: FittedNet, table: EncodedTable) -> None:
    """Refuse the user's module if it is not a function of one row."""
    if not net.architecture.built_in:
        require_row_wise(lambda rows: net.predictions(table[rows]).logits, len(table), "module")


def _returns_probabilities(net: FittedNet, table: EncodedTable) -> bool:
    if net.architecture.built_in or net.classes is None:
        return False
    rows = np.linspace(0, len(table) - 1, _N_ROWS).astype(np.intp)
    with torch.no_grad():
        output = net.module(table.batch(rows, **tensor_options(net.module)).dense().clone())
    output = output.double().reshape(len(rows), -1).cpu().numpy()
    if output.min() < 0 or output.max() > 1:
        return False
    squashed = isinstance(net.architecture.layers()[-1], nn.Sigmoid) or np.ptp(output) > 0.5
    return squashed or (output.shape[1] > 1 and np.allclose(output.sum(axis=1), 1, atol=1e-2))


def warn_of_probabilities(net: FittedNet, table: EncodedTable) -> None:
    """Say if the user's module seems to end in a softmax or a sigmoid."""
    if _returns_probabilities(net, table):
        warn(
            "module seems to return probabilities, where logits are expected, which leaves "
            "every prediction near a half. Remove its last softmax or sigmoid."
        )
