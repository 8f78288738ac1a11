"""What a model of another library says of its own inputs and outputs, held against its use."""

import copy
from typing import Any

import numpy as np

from skfairdro._data.containers import as_table, indexable, is_frame, take_rows
from skfairdro._data.encoder import check_names
from skfairdro._models.info import Role
from skfairdro._models.stack import ModelStack, NestedModel, library_of, members, transformed
from skfairdro._utils.types import Floats

_CHECK_THEIR_OWN = ("sklearn", "xgboost", "skfairdro")


def check_columns(model: object, X: Any) -> None:
    """Refuse a frame whose columns are not those that a model recorded, in that order.

    LightGBM records the names of its fit, and then reads every frame by position.
    """
    if is_frame(X):
        _check_stack(model, X, ())


def _check_stack(model: object, X: Any, steps: tuple[Any, ...]) -> None:
    stack = ModelStack.of(model)
    for nested in stack:
        before, inside = (*steps, *nested.steps), members(nested.model)
        for member in inside:
            _check_stack(member, X, before)
        if nested is stack[-1] and not inside and (names := _recorded_names(nested)):
            rows = take_rows(indexable(X), np.arange(min(2, len(X))))
            inputs = transformed(copy.deepcopy(rows), before)
            if is_frame(inputs):
                found = as_table(inputs).columns.tolist()
                if found != list(range(len(found))):
                    check_names(_as_recorded(found), _as_recorded(names))


def _recorded_names(nested: NestedModel) -> list[str]:
    """The names that a model knows and may not check. Those that only count columns are none."""
    model = nested.model
    if nested.info.role is not Role.FOREIGN or library_of(model) in _CHECK_THEIR_OWN:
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
