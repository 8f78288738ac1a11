"""A model's own answers, and what every guarantee assumes of them, tried on some rows.

It is a function of one row, it gets the columns of its fit, and its scores fit their names.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd
import skorch
import torch
from scipy import sparse
from scipy.special import softmax
from torch import nn

from skfairdro._data.columns import distinct, holds_numbers, numbers
from skfairdro._data.containers import (
    as_table,
    check_names,
    column_at,
    evenly_spaced,
    indexable,
    is_frame,
    table_or_none,
    take_rows,
)
from skfairdro._data.encoder import EncodedTable
from skfairdro._data.screening import unscreened
from skfairdro._models.modules import tensor_options
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import decide
from skfairdro._models.stack import DescribedModel, ModelStack, library_of, members
from skfairdro._utils.settings import full_precision
from skfairdro._utils.text import quietly
from skfairdro._utils.types import Array, Classifier, Floats, Indices, LibraryModel, Mask
from skfairdro.networks._architecture import as_logits

_CHECK_THEIR_OWN = ("sklearn", "xgboost", "skfairdro")
_N_ROWS = 64
_MOST_SETS = 48
_MOST_ALONE = 8  # of those sets; the others are cut to one row
_MOST_ALIKE = 32
_N_UNDECIDED = 2
_MOST_COLUMNS = 256
_CROWD = 200  # copies of a row, among which one other lies beyond the 1st or 99th percentile

Answer = Callable[[Indices], Any]
"""A model's scores or class indices for the rows at some positions, asked in one call."""


def telling_rows(X: Any) -> list[Indices]:
    """Sets of rows that a step which works by batch would change most, the likeliest first.

    The rows of a set are alike in one column: it is missing, or has its last or its rarest level,
    or its largest or its smallest value.
    """
    if (table := table_or_none(X)) is None:
        return []
    missing, varied, extreme = [], [], []
    if sparse.issparse(table):  # its cells, as if they were one column
        columns: Any = [table.data] if table.nnz else []
    else:
        columns = (column_at(table, j) for j in _columns_to_read(table))
    for column in columns:
        if holds_numbers(column) and column.dtype.kind != "c":
            values = numbers(column, "")
            absent = np.isnan(values)
            ends = np.fmax.reduce(values), np.fmin.reduce(values)
            extreme += [_some_of(values == end) for end in ends]
        else:
            codes, levels = distinct(column)
            absent = codes < 0
            if levels:
                last = max(range(len(levels)), key=lambda code: str(levels[code]))
                rarest = np.bincount(codes[~absent]).argmin()
                varied += [_some_of(codes == code) for code in {last, int(rarest)}]
        missing.append(_some_of(absent))
    extreme.sort(key=len, reverse=True)  # a value that many rows share may be read as a level
    sets = [rows for rows in (*missing, *varied, *extreme) if len(rows)][:_MOST_SETS]
    if sparse.issparse(table):
        sets = [table.indptr.searchsorted(cells, side="right") - 1 for cells in sets]
    return sets[:_MOST_ALONE] + [rows[:1] for rows in sets[_MOST_ALONE:]]


def _some_of(chosen: Mask) -> Indices:
    rows = np.flatnonzero(chosen)
    return rows[evenly_spaced(len(rows), _MOST_ALIKE)] if len(rows) else rows


def _columns_to_read(table: Any) -> list[int]:
    """All the columns, or in a wide table those that have missing cells first."""
    if table.shape[1] <= _MOST_COLUMNS:
        return list(range(table.shape[1]))
    complete = ~np.asarray(pd.isna(table)).any(axis=0)
    return np.argsort(complete, kind="stable")[:_MOST_COLUMNS].tolist()


def row_dependence(
    answer: Answer, n_rows: int, most: int = _N_ROWS, telling: Sequence[Indices] = ()
) -> str | None:
    """How a row's answer depends on more than that row, if a few trials show that it does.

    Evenly spaced rows and the ``telling`` ones are asked twice. Then they are asked in another
    order and in other company: beside the highest scores or the lowest, whose statistics differ
    most from those of the whole; lost in a crowd of copies of the opposite extreme; and alone.
    """
    rows = evenly_spaced(n_rows, most, telling)
    rows = rows if len(rows) > 1 else rows.repeat(2)
    sets = [rows.searchsorted(each) for each in telling]
    special = np.array([each[0] for each in sets], dtype=np.intp)

    def ask(chosen: Any) -> Floats:
        with unscreened():
            return np.asarray(answer(rows[chosen]), np.float64).reshape(len(rows[chosen]), -1)

    first = ask(slice(None))
    sizes = np.abs(first).max(axis=1, where=np.isfinite(first), initial=0, keepdims=True)
    size = 1 + sizes.clip(np.quantile(sizes, 0.9))  # an outlier loosens only its own test
    if not np.isclose(ask(slice(None)), first, rtol=0, atol=1e-5 * size, equal_nan=True).all():
        return "gives the same row different predictions at random"

    def agrees(chosen: Any) -> bool | None:
        """Whether some rows get their first answers again; None if their types are refused."""
        try:
            with np.errstate(all="ignore"), quietly():
                found = ask(chosen)
        except (ArithmeticError, LookupError, ValueError):
            return False  # as when a batch has no spread to divide by, or no value to fill in
        except (AttributeError, TypeError):
            return None
        # Enough for the rounding of float32 products of another shape.
        slack = 1e-3 * size[chosen]
        return bool(np.isclose(found, first[chosen], rtol=0, atol=slack, equal_nan=True).all())

    order, part = np.argsort(first[:, -1], kind="stable"), max(len(rows) // 4, 2)
    plain = order[~np.isin(order, special)] if len(set(special)) < len(order) else order
    low, high = plain[[0, -1]].tolist()
    # A probability near 0 or 1 hardly shows a change.
    undecided = np.argsort(np.abs(first[:, -1] - first[[low, high], -1].mean()))[:_N_UNDECIDED]

    def agrees_alone(alike: Indices) -> bool:
        """One row is asked as two copies, since a module may squeeze a single output."""
        if (same := agrees(np.resize(alike, max(len(alike), 2)))) is not None:
            return same
        # A sound step may take a column with nothing but missing cells for one of another type.
        return all(agrees(np.append(alike, other)) for other in (low, high))

    in_company = (
        np.append(order[:part], special),
        np.append(order[::-1][:part], special),
        order[::-1],
        [low] * _CROWD + [high],
        [high] * _CROWD + [low],
    )
    alone = [*undecided[:, None], *sets[:_MOST_ALONE]]
    if all(map(agrees, in_company)) and all(map(agrees_alone, alone)):
        return None
    return "gives a row other predictions in the company of other rows"


def require_row_wise(
    answer: Answer, n_rows: int, subject: str, telling: Sequence[Indices] = ()
) -> None:
    """Refuse a model that is not a function of one row."""
    if (how := row_dependence(answer, n_rows, telling=telling)) is not None:
        raise ValueError(
            f"{subject} {how}, so nothing can be guaranteed of them. The usual causes are dropout "
            "that stays on (pass training=self.training to F.dropout), normalisation without "
            "running statistics, and a step that scales, clips, codes or fills in each batch by "
            "itself."
        )


def check_module(net: FittedNet, table: EncodedTable) -> None:
    """Refuse the user's module if it is not a function of one row."""
    if not net.architecture.built_in:
        require_row_wise(lambda rows: net.predictions(table[rows]).logits, len(table), "module")


def check_columns(model: object, X: Any) -> None:
    """Refuse a frame whose columns are not those that a model recorded, in that order.

    LightGBM records the names of its fit, and then reads every frame by position.
    """
    if is_frame(X):
        _check_stack(model, X, ())


def _check_stack(model: object, X: Any, steps: tuple[LibraryModel, ...]) -> None:
    stack = ModelStack.of(model)
    for nested in stack:
        before, inside = (*steps, *nested.steps), members(nested.model)
        for member in inside:
            _check_stack(member, X, before)
        if nested is stack[-1] and not inside and (names := _recorded_names(nested.model)):
            rows = take_rows(indexable(X), np.arange(min(2, len(X))))
            inputs = replace(nested, steps=before).inputs(copy.deepcopy(rows))
            if is_frame(inputs):
                found = as_table(inputs).columns.tolist()
                if found != list(range(len(found))):
                    check_names(_as_recorded(found), _as_recorded(names))


def _recorded_names(model: object) -> list[str]:
    """The names that a model knows and may not check. Those that only count columns are none."""
    if isinstance(model, DescribedModel) or library_of(model) in _CHECK_THEIR_OWN:
        return []
    names = list(getattr(model, "feature_names_in_", getattr(model, "feature_name_", ())))
    counted = [str(name).removeprefix("Column_") for name in names]
    return [] if counted == list(map(str, range(len(names)))) else names


def _as_recorded(names: list[Any]) -> list[Any]:
    """LightGBM writes a space as an underscore."""
    return [str(name).replace(" ", "_") for name in names]


def gives_pairwise_scores(model: object) -> bool:
    """Whether ``decision_function`` compares each two classes. Of three, there are three pairs."""
    inner = ModelStack.of(model)[-1].model
    several = len(getattr(inner, "classes_", ())) > 2
    return several and getattr(inner, "decision_function_shape", None) == "ovo"


def check_class_scores(model: object, method: str, values: Floats) -> None:
    """Refuse what ``method`` gave for some rows, if it is not what that name promises."""

    def subject() -> str:
        return f"The {method} of {type(ModelStack.of(model)[-1].model).__name__}"

    if method == "decision_function" and values.shape[1] > 2 and gives_pairwise_scores(model):
        raise ValueError(
            f"{subject()} gives a score for each pair of classes, where one for each class is "
            "needed. Set decision_function_shape='ovr'."
        )
    if method != "predict_proba":
        return
    unsummed = values.shape[1] > 1 and (np.abs(values.sum(axis=1) - 1) > 0.01).any()
    if unsummed or (values < -1e-6).any() or (values > 1 + 1e-6).any():
        raise ValueError(
            f"{subject()} does not give probabilities, which lie from 0 to 1 and sum to 1. Raw "
            "margins are the usual cause, as from XGBoost's objective='binary:logitraw' or a "
            "module without its last softmax. Fit a model that gives probabilities."
        )


@dataclass(frozen=True)
class BlackBox:
    """The scores and decisions of ``model``, whatever it is. ``final`` is its last step."""

    model: object  # a model, or a bare torch module
    final: object
    regression: bool
    response: str

    @property
    def method(self) -> str:
        """The name of the method that gives the scores."""
        if isinstance(self.model, nn.Module):
            return "forward"
        names = ["predict_proba", "decision_function"]
        names = names if self.response == "probability" else names[::-1]
        offered = [name for name in names if hasattr(self.model, name) and not self.regression]
        return [*offered, "predict"][0]

    def scores(self, X: Any) -> Floats:
        """One logit a class, ``(0, logit)`` for two classes; for regression, the predictions.

        Probabilities are clipped as ``sklearn.metrics.log_loss`` clips them.
        """
        if self.method == "predict" and not self.regression:
            return np.eye(len(cast(Classifier, self.model).classes_))[self.predictions(X)]
        values = self._call(self.method, X)
        values = values.reshape(len(values), -1)
        check_class_scores(self.model, self.method, values)
        if self.method == "predict_proba":
            floor = np.finfo(np.result_type(values, np.float32)).eps
            values = np.column_stack([1 - values, values]) if values.shape[1] == 1 else values
            values = np.log(values.astype(np.float64).clip(floor))
        values = values.astype(np.float64)
        if self.regression or values.shape[1] > 2:
            return values
        return np.column_stack([np.zeros(len(values)), as_logits(values)])

    def predictions(self, X: Any) -> Indices:
        """The position of each row's predicted label among the model's classes."""
        if self.method == "forward" or type(self.final) is skorch.NeuralNet:
            return decide(self.scores(X), 0.0)
        labels = self._call("predict", X).ravel()
        if isinstance(self.final, skorch.NeuralNet) and labels.dtype.kind in "iu":
            return labels.astype(np.intp)  # skorch predicts positions
        return pd.Index(cast(Classifier, self.model).classes_).get_indexer(labels)

    def agrees(self, X: Any, other: Any, tolerance: float) -> bool:
        """Whether two ways to write some rows get the same probabilities or predictions."""
        first, second = self.scores(X), self.scores(other)
        if not self.regression:
            first, second = softmax(first, axis=1), softmax(second, axis=1)
        size = np.abs(first).mean() if self.regression else 1
        return bool(np.allclose(first, second, tolerance, tolerance * size, equal_nan=True))

    def check_row_wise(self, rows_at: Callable[[Indices], Any], n_rows: int) -> None:
        """Refuse a model that is not a function of one row: an attack would keep its luck."""

        def answer(rows: Indices) -> Floats:
            scores = self.scores(rows_at(rows))
            if self.regression:
                return scores
            return np.column_stack([self.predictions(rows_at(rows)), softmax(scores, axis=1)])

        require_row_wise(answer, n_rows, "estimator", telling_rows(rows_at(np.arange(n_rows))))

    @full_precision()
    def _call(self, method: str, X: Any) -> Array:
        if not isinstance(module := self.model, nn.Module):
            with unscreened():  # on a copy, as the model may work in place
                return np.asarray(getattr(self.model, method)(copy.deepcopy(X)))
        if any(part.training for part in module.modules()):
            module = copy.deepcopy(module).eval()
        with torch.no_grad():
            rows = torch.tensor(np.asarray(X, dtype=np.float64), **tensor_options(module))
            return module(rows).cpu().numpy()
