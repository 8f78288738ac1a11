"""The model's side of every bound: a view of a fitted model, and a constant to train against."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import skorch
import torch
from scipy import sparse
from scipy.special import softmax

from skfairdro._data.columns import as_table, column_names, is_from_dtype, listed_categoricals
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.movable_rows import MovableRows
from skfairdro._data.movement import Movement
from skfairdro._estimator.base import NetEstimator
from skfairdro._models.black_box import BlackBox
from skfairdro._models.paths import Chain, Flow
from skfairdro._utils.types import Floats, Indices
from skfairdro.wdro._bounds.view import ComposedModel, ModelView
from skfairdro.wdro._network.circuit import fold
from skfairdro.wdro._parsing.estimators import read_estimator
from skfairdro.wdro._parsing.modules import Uncertifiable
from skfairdro.wdro._robust_training.constant import training_constant

__all__ = ["ModelView", "Uncertifiable", "column_types", "training_constant", "view_model"]

_N_PROBES = 48


def view_model(
    model: Any,
    X: Any,
    feature_scale: Any = None,
    *,
    encoder: ColumnEncoder | None = None,
    regression: bool = False,
    response: str = "probability",
) -> ModelView:
    """See a fitted ``model`` from the rows of ``X``.

    ``encoder`` comes from :func:`column_types` on the training rows; it says which columns are
    numbers, and what ``feature_scale="std"`` means. With ``response="margin"`` the logits are
    those of ``decision_function``, where that differs from the logits of ``predict_proba``.
    """
    chain, table = Chain.unwrap(model), as_table(X)
    flow = _trace(chain, X)
    encoder = encoder or column_types(model, X)
    movement, where = Movement.resolve(encoder, feature_scale), encoder.locate(table)
    positions = np.array([where[j] for j in movement.positions])
    free = ~np.isin(positions, list(flow.encoded))
    names = [name for name, moves in zip(movement.names, free, strict=True) if moves]
    held = [name for name, moves in zip(movement.names, free, strict=True) if not moves]
    if held and (not names or isinstance(feature_scale, Mapping | pd.Series)):
        raise ValueError(
            f"The model reads {held} as categories, so feature_scale cannot move them."
        )
    exact_input = isinstance(chain.final, NetEstimator) or not _may_need_single(chain.final)
    rows = MovableRows.read(X, positions[free], movement.scale[free], keep_single=not exact_input)
    black_box = BlackBox(model, chain.final, regression, response)
    measured_from_zero = chain.reason or black_box.method == "decision_function"
    blocked = [flow.blocked[j] for j in rows.positions.tolist() if j in flow.blocked]
    view = ModelView(
        names=names,
        fixed=movement.fixed + held,
        movable=rows.movable(),
        n_outputs=black_box.scores(rows.shifted(np.arange(min(2, table.shape[0])), 0)).shape[1],
        cut=0.0 if measured_from_zero else float(getattr(chain.final, "_cut", 0.0)),
        reason=chain.reason or next(iter(blocked), None),
        _rows=rows,
        black_box=black_box,
        _folded=None,
    )
    view = view if view.reason else _read(view, chain, flow, encoder.std[movement.columns[free]])
    if not view.differentiable:
        black_box.check_repeatable(view.shifted(_probe_rows(view)))
    return view


def column_types(model: Any, X: Any, categorical_features: Any = "from_dtype") -> ColumnEncoder:
    """Type the columns of ``X`` for a fitted model: those that it encodes are categorical."""
    chain, table = Chain.unwrap(model), as_table(X)
    if (
        is_from_dtype(categorical_features)
        and not chain.steps
        and isinstance(chain.final, NetEstimator)
    ):
        return chain.final.encoder_
    flow, names = _trace(chain, X), column_names(table)
    listed = listed_categoricals(categorical_features, names)
    categorical = np.isin(np.arange(len(names)), [*flow.encoded, *listed])
    # Text, dates and identifiers that a pipeline drops, or gives to a step of its own.
    folded = {source for source, _ in flow.paths.values()} | flow.encoded
    dtypes = table.dtypes if isinstance(table, pd.DataFrame) else []
    aside = [
        names[j] for j, dtype in enumerate(dtypes) if dtype.kind not in "biuf" and j not in folded
    ]
    aside = aside if len(aside) < len(names) else []
    return ColumnEncoder.fit(table, categorical.tolist(), standardize=False, withheld=aside)


def _may_need_single(final: Any) -> bool:
    """Whether a model may be a float32 torch net, which refuses float64 rows."""
    wraps = any(
        isinstance(part, skorch.NeuralNet) for part in getattr(final, "__dict__", {}).values()
    )
    return wraps or not type(final).__module__.startswith("sklearn.")


def _first_rows(X: Any) -> Any:
    if sparse.issparse(X):
        return X.tocsr()[:2].copy()
    return copy.deepcopy(X.head(2) if hasattr(X, "head") else as_table(X)[:2])


def _trace(chain: Chain, X: Any) -> Flow:
    """Follow the columns through the steps and, for a net of ours, through its encoder."""
    flow = Flow.trace(chain.steps, column_names(as_table(_first_rows(X))))
    if not isinstance(chain.final, NetEstimator):
        return flow
    encoder = chain.final.encoder_
    where = encoder.locate(as_table(chain.transform(_first_rows(X))))
    inputs = {where[j]: k for k, j in enumerate(encoder.numeric)}
    flow.encoded |= {source for j, (source, _) in flow.paths.items() if j not in inputs}
    flow.paths = {
        inputs[j]: (source, factor / encoder.scale[inputs[j]])
        for j, (source, factor) in flow.paths.items()
        if j in inputs
    }
    return flow


def _read(view: ModelView, chain: Chain, flow: Flow, std: Floats) -> ModelView:
    """The view of a black box with the model's stages in it, or with the reason why not."""
    try:
        folded = _fold(chain, flow, view._rows, view.black_box)
        read = replace(view, cut=folded.parsed.cut, reason=folded.parsed.reason, _folded=folded)
        _compare(read, view.black_box, std)
    except Uncertifiable as refusal:
        return replace(view, reason=str(refusal))
    return read


def _probe_rows(view: ModelView) -> Indices:
    return np.linspace(0, view.n_rows - 1, _N_PROBES).astype(np.intp)


def _fold(chain: Chain, flow: Flow, rows: MovableRows, black_box: BlackBox) -> ComposedModel:
    """Read the final estimator, and fold the units and the scalers into its first layer."""
    n_rows, n_moves = rows.values.shape
    sample = chain.transform(rows.shifted(np.arange(min(2, n_rows)), 0))
    parsed = read_estimator(chain.final, sample, black_box.regression, black_box.response)
    move = {position: index for index, position in enumerate(rows.positions.tolist())}
    links = [(move[j], k, factor) for k, (j, factor) in flow.paths.items() if j in move]
    indices, inputs, factors = np.array(links).reshape(-1, 3).T
    indices, inputs = indices.astype(np.intp), inputs.astype(np.intp)
    shape = n_moves, parsed.n_inputs
    moves = sparse.coo_array((factors * rows.scale[indices], (indices, inputs)), shape=shape)
    leading, network = fold(parsed.stages, moves)
    parts = np.array_split(np.arange(n_rows), -(-n_rows * n_moves // 2**22))
    origin = [
        parsed.apply(chain.transform(rows.shifted(part, 0)), len(leading))
        for part in parts
        if len(part)
    ]
    return ComposedModel(chain, parsed, network, torch.cat(origin))


def _compare(view: ModelView, black_box: BlackBox, std: Floats) -> None:
    """The last guard: refuse a reading that differs from the real model, near the rows or far."""
    rows = _probe_rows(view)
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
        agree = (view.decide(ours + slack * wanted) == wanted.argmax(axis=1)).all()
        if black_box.method == "predict_proba":
            ours, theirs = softmax(ours, axis=1), softmax(theirs, axis=1)
        agree &= (np.abs(ours - theirs) <= slack).all()
    if not agree:
        raise Uncertifiable(
            view.reason
            or f"{type(black_box.final).__name__} does not give the outputs that its weights and "
            "steps imply, so something that cannot be read changes them."
        )
