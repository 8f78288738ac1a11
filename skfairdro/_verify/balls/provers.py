"""A stub until its last users have switched."""

from typing import Any

from skfairdro._data.movement import Movement
from skfairdro._models.paths import type_columns


def view_model(model: Any, X: Any, feature_scale: Any = None) -> Any:
    encoder, real = type_columns(model, X), __import__("skfairdro._verify")._verify.view_model  # noqa: SLF001
    return real(model, X, encoder, Movement.resolve(encoder, feature_scale))
