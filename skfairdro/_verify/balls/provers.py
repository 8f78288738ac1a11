"""From a fitted model to the view of it that proves the most. A new prover joins ``PROVERS``."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.special import softmax
from torch import nn

from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.movable_rows import MovableRows
from skfairdro._data.movement import Movement
from skfairdro._models.black_box import BlackBox
from skfairdro._models.info import Role
from skfairdro._models.paths import ColumnPaths, type_columns
from skfairdro._models.predictions import decide
from skfairdro._models.recorded import check_columns
from skfairdro._models.stack import ModelStack, NestedModel
from skfairdro._utils.types import Floats, Indices
from skfairdro._verify.balls.curves import prove_curves
from skfairdro._verify.balls.networks import prove_network
from skfairdro._verify.balls.rounding import computes_in_single, measure_rounding
from skfairdro._verify.balls.view import ModelView
from skfairdro._verify.readers.estimators import foreign_cut
from skfairdro._verify.readers.modules import Uncertifiable

Prover = Callable[[ModelView, NestedModel, ColumnPaths], ModelView | None]
"""From the black box, the deciding model and its columns to a view; or ``Uncertifiable``.

None leaves a model of another kind to the other provers.
"""

PROVERS: list[Prover] = [prove_network, prove_curves]

_N_PROBES = 48


def view_model(
    model: Any,
    X: Any,
    feature_scale: Any = None,
    *,
    encoder: ColumnEncoder | None = None,
    regression: bool = False,
    response: str = "probability",
    movement: Movement | None = None,
) -> ModelView:
    """See a fitted ``model``, or a bare torch module, from the rows of ``X``.

    ``encoder`` comes from :func:`type_columns` on the training rows; it says which columns are
    numbers, and what ``feature_scale="std"`` means. With ``response="margin"`` the logits are
    those of ``decision_function``, where that differs from the logits of ``predict_proba``.
    A ``movement`` that is given takes the place of ``feature_scale``, and may be empty.
    """
    stack, encoder = ModelStack.of(model), encoder or type_columns(model, X)
    check_columns(model, X)
    decider, movement = stack.decider, movement or Movement.resolve(encoder, feature_scale)
    table = MovableRows.read(X, encoder, movement)
    black_box = BlackBox(model, decider.model, regression, response)
    net = None if decider.doubt or black_box.method == "decision_function" else decider.info.net
    n_outputs = black_box.scores(table.shifted(np.arange(min(2, len(table))))).shape[1]
    smoothed = decider.info.role is Role.SMOOTHING
    cut = foreign_cut(decider.model) if net is None or smoothed else float(net.cut)
    view = ModelView(movement, table, black_box, table.movable(), n_outputs, cut, decider.doubt)
    if not movement.names:
        view = replace(view, reason=view.reason or "No numeric column moves.")
    if view.reason is None:
        view = _prove(view, decider, ColumnPaths.trace(stack, X), encoder.std[movement.columns])
    if (view.reason is not None or decider.steps) and not isinstance(model, nn.Module):
        black_box.check_row_wise(view.shifted, len(table))
    return view


def _prove(view: ModelView, decider: NestedModel, traced: ColumnPaths, std: Floats) -> ModelView:
    """The first prover's view that agrees with the real model, or the last one's reason."""
    misread = False
    for prover in PROVERS:
        proved = None
        try:
            if (proved := prover(view, decider, traced)) is None:
                continue
            _compare(proved, std)
            if computes_in_single(view.black_box.model, view.table.X):
                proved.rounding_error = measure_rounding(proved, std)
        except Uncertifiable as refusal:
            reason, misread = str(refusal), misread or proved is not None
        else:
            return proved
    return replace(view, reason=reason, misread=misread)


def _probe_rows(view: ModelView) -> Indices:
    return np.linspace(0, len(view.table) - 1, _N_PROBES).astype(np.intp)


def _compare(view: ModelView, std: Floats) -> None:
    """The last guard: refuse a view that differs from the real model, near the rows or far."""
    rows, black_box = _probe_rows(view), view.black_box
    sizes = np.resize([0, 0.1, 1, 3, 10, 100], _N_PROBES)[:, None] * np.where(std, std, view.scale)
    delta = view.moves(rows, np.random.default_rng(0).normal(size=sizes.shape) * sizes / view.scale)
    with torch.no_grad():
        ours = view.logits(rows, delta).numpy()
    moved = view.shifted(rows, delta)
    with np.errstate(over="ignore"):
        theirs = black_box.scores(moved)
    # Enough for a model that computes in float32.
    slack = 1e-3 * (np.abs(ours).max(axis=1, keepdims=True) + np.abs(ours[::6]).max() + 0.01)
    if ours.shape != theirs.shape:
        agree = False
    elif black_box.regression:
        agree = np.isclose(ours, theirs, rtol=0, atol=np.nan_to_num(slack)).all()
    else:
        wanted = np.eye(view.n_outputs)[black_box.predictions(moved)]
        agree = (decide(ours + slack * wanted, view.cut) == wanted.argmax(axis=1)).all()
        if black_box.method == "predict_proba":
            ours, theirs = softmax(ours, axis=1), softmax(theirs, axis=1)
        agree &= (np.abs(ours - theirs) <= slack).all()
    if not agree:
        raise Uncertifiable(
            view.reason
            or f"{type(black_box.final).__name__} does not give the outputs that its weights and "
            "steps imply, so something that cannot be read changes them."
        )
