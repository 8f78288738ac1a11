"""A model's parameters as plain values, which hold neither the model nor any of its data."""

from collections.abc import Collection, Mapping
from types import FunctionType
from typing import Any

import numpy as np
import torch
from sklearn.frozen import FrozenEstimator

from skfairdro._data.containers import column_names, table_or_none
from skfairdro._models.stack import DescribedModel
from skfairdro.metrics._criteria import Criterion

_SCALARS = (type(None), bool, int, float, str)
_MOST_ITEMS = 100


def plain_parameters(model: object, X: Any) -> dict[str, Any]:
    """The name of the model's type, and its parameters at every depth; none without a model."""
    if model is None:
        return {}
    table, found = table_or_none(X), _parameters(model)
    columns = set() if table is None else set(column_names(table))
    plain: dict[str, Any] = {"model": type(model).__name__}
    for name, value in found.items():
        owner = found.get(name.rpartition("__")[0], model)
        plain[name] = _setting(value, None if isinstance(owner, DescribedModel) else columns)
    return plain


def _parameters(model: object) -> dict[str, Any]:
    """A frozen estimator keeps those of its own estimator to itself."""
    found = dict(model.get_params(deep=True)) if hasattr(model, "get_params") else {}
    for name, value in [("", model), *found.items()]:
        if isinstance(value, FrozenEstimator):
            prefix = f"{name}__" * bool(name) + "estimator__"
            found |= {prefix + key: each for key, each in _parameters(value.estimator).items()}
    return found


def _setting(value: Any, texts: Collection[Any] | None) -> Any:
    """A number or a text, or a short list or dict of them; for anything else, its type's name.

    A list of texts could be a column's levels, so it must be among ``texts``. None allows any, for
    the parameters of our own estimators, whose dicts may also hold lists.
    """
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Criterion | torch.device | np.dtype):
        return str(value)
    if type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
        items = [*value, *value.values()] if isinstance(value, Mapping) else value
        if texts is None or all(_is_harmless(item, texts) for item in items):
            if isinstance(value, Mapping):
                return {_setting(k, texts): _setting(v, texts) for k, v in value.items()}
            return type(value)(_setting(item, texts) for item in value)
    named = isinstance(value, type | FunctionType)
    return (value if named else type(value)).__name__


def _is_harmless(item: Any, texts: Collection[Any]) -> bool:
    return item in texts if isinstance(item, str) else isinstance(item, (*_SCALARS, np.number))
