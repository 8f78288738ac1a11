"""From a fitted model to what bounds it: a view for balls, and a prover for boxes.

The model is read once, for both. Each is handed out only when the guard has passed it.
"""

from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from torch import nn

from skfairdro._data.containers import evenly_spaced, in_format_of, take_rows
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.movement import MovableRows, Movement
from skfairdro._data.points import Points
from skfairdro._models.probe import BlackBox, check_columns
from skfairdro._utils.types import Floats
from skfairdro._verify.balls.curves import CurvesView
from skfairdro._verify.balls.lines import ClippedView, LinesView
from skfairdro._verify.balls.view import ModelView
from skfairdro._verify.boxes.boxes import BoxProver, Retyped
from skfairdro._verify.boxes.corrected import CorrectedProver
from skfairdro._verify.boxes.nets import NetProver
from skfairdro._verify.boxes.trees import TreeProver, check_own_dtypes
from skfairdro._verify.guard import Misread, check_prover, check_view
from skfairdro._verify.model import OpenedModel, StagedModel, Uncertifiable
from skfairdro._verify.readers import Reading, read_model
from skfairdro._verify.trees.ensemble import Ensemble, reject

_N_PROBES, _ROWS_AT_ONCE, _CELLS_AT_ONCE = 256, 4096, 2**21


def view_model(
    model: object,
    X: Any,
    encoder: ColumnEncoder,
    movement: Movement,
    regression: bool = False,
    response: str = "probability",
) -> ModelView:
    """See a fitted ``model``, or a bare torch module, from the rows of ``X``.

    ``encoder`` has typed the columns of the training rows. ``movement`` may be empty.
    """
    check_columns(model, X)
    table, std = MovableRows.read(X, encoder, movement), encoder.clipped_std[movement.columns]
    opened = OpenedModel(model, table.X, regression, response)
    view = ModelView(opened, table, np.where(std, std, table.scale))
    try:
        view.reading = read_model(opened, table.positions)
        if not movement.names:
            view.reason = "No numeric column moves."
        elif isinstance(view.reading, Ensemble) or (opened.net and opened.net.incumbent):
            view.reason = f"{opened.name} is bounded only on boxes."
        else:
            view.reason = view.reading.reason
            check_view(staged := _staged_view(view, view.reading))
            view = staged
    except Uncertifiable as refusal:
        view.reading, view.reason = None, view.reason or str(refusal)
    if view.reason is not None or opened.decider.steps:
        _check_row_wise(view)
    return view


def without_reading(view: ModelView, reason: str) -> ModelView:
    """The same rows and model, if only the model's own answers can be trusted."""
    plain = ModelView(view.opened, view.table, view.spread)
    plain.reason = reason
    _check_row_wise(plain)
    return plain


def _check_row_wise(view: ModelView) -> None:
    if not isinstance(view.black_box.model, nn.Module):
        view.black_box.check_row_wise(view.table.shifted, len(view.table))


def _staged_view(view: ModelView, model: StagedModel) -> ModelView:
    """The view whose region suits the model's terms."""
    inputs = view.opened.feeds(view.table.positions).inputs.tolist() if model.net else []
    if model.limits is not None and model.limits[:, inputs].isfinite().any():
        return ClippedView(view, model)
    curves = [curve for k in inputs if (curve := model.curve(k)) is not None]
    return CurvesView(view, model, curves) if curves else LinesView(view, model)


def box_prover(view: ModelView, points: Points, X: Any) -> BoxProver:
    """The prover of a view's model on ``points``, or else one with the reason. ``X`` is as given.

    Where a fraction in an integer column would change the model, that column moves in steps:
    the prover's own points say so.
    """
    for in_own_dtypes in (False, True):
        try:
            points = points.with_integers() if in_own_dtypes else points
            _check_copies(view, points, X)
            prover = _prover(view.spread, view.opened, points, view.reading or view.reason)
        except Retyped:
            continue
        if prover.reason is not None and sparse.issparse(points.X):
            prover.tells_zeros = _tells_zeros(view.black_box, points)
        return prover
    raise ValueError(
        f"{view.opened.name} answers otherwise for a copy of these rows with the same values, so "
        "no bound would be about them. The usual causes are a sparse matrix that stores a cell "
        "twice (call sum_duplicates), integers beyond 2**53, and a model that reads the index or "
        "the codes of a category dtype."
    )


def _prover(
    spread: Floats, opened: OpenedModel, points: Points, reading: Reading | str | None = None
) -> BoxProver:
    """``reading`` may be the reason that there is none, or None for a model that is yet unread."""
    if isinstance(reading, str):
        return BoxProver(points, reading)
    try:
        reading = reading or read_model(opened, points.positions[: points.n_numeric])
        if blocked := [why for j in points.positions if (why := opened.traced.obstacle(j))]:
            raise Uncertifiable(blocked[0])
        if isinstance(reading, Ensemble):
            return _tree_prover(spread, opened, points, reading)
        if reading.net is None or reading.net.incumbent is None:
            prover = NetProver(opened, reading, points)
        else:
            prover = CorrectedProver(opened, reading, points, partial(_prover, spread))
        check_prover(opened, prover, points, spread)
    except Uncertifiable as refusal:
        return BoxProver(points, str(refusal), isinstance(refusal, Misread))
    return prover


def _tree_prover(spread: Floats, opened: OpenedModel, points: Points, trees: Ensemble) -> BoxProver:
    try:
        prover = TreeProver(opened, trees, points)
        check_prover(opened, prover, points, spread)
        if len(points.widened):
            check_own_dtypes(prover, integers := points.with_integers())
            try:
                check_prover(opened, prover, integers, spread)
            except Uncertifiable:
                raise Retyped from None
    except Uncertifiable:
        raise
    except ValueError as error:
        cause = f"or a step before it refuses a value that a row may take: {error}"
        reject(opened.decider.model, cause)
    return prover


def _check_copies(view: ModelView, points: Points, X: Any) -> None:
    """The model must answer for its rows as points as it does for the rows as given."""
    decider, n_rows = view.opened.decider, len(points)
    if (net := decider.info.net) is not None and net.incumbent is None and not decider.steps:
        return  # ours reads every dtype as float64
    tolerance = 1e-2 if view.reason is None else 1e-5  # a net's rounding has been measured
    size = int(np.clip(_CELLS_AT_ONCE // len(points.positions), 1, _ROWS_AT_ONCE))
    for rows in np.array_split(np.arange(n_rows), -(-n_rows // size)):
        given = in_format_of(take_rows(X if sparse.issparse(X) else points.X, rows), X)
        if not view.black_box.agrees(given, points.write(rows), tolerance):
            raise Retyped


def _tells_zeros(black_box: BlackBox, points: Points) -> bool:
    """Whether a model that is not read changes its answers when stored zeros are dropped."""
    stored = points.X[evenly_spaced(len(points), _N_PROBES)]
    stored.data[np.isin(stored.indices, points.positions)] = 0
    (absent := stored.copy()).eliminate_zeros()
    return not black_box.agrees(stored, absent, 1e-5)
