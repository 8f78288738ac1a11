"""Copies of the user's estimator, and the parts of it that no copy forgets."""

import copy
import pickle
from collections.abc import Mapping
from typing import Any, TypeVar

from sklearn.base import clone
from torch import nn

from skfairdro._utils.types import LibraryModel
from skfairdro._utils.validation import draw_seed

Kind = TypeVar("Kind")


def _clone(value: Any) -> Any:
    """``clone``, also where an estimator copies a parameter, as CatBoost does ``cat_features``."""
    try:
        return clone(value, safe=False)
    except RuntimeError:
        if isinstance(value, list | tuple):
            return type(value)(map(_clone, value))
        if not hasattr(value, "get_params"):
            raise
        return type(value)(**{k: _clone(v) for k, v in value.get_params(deep=False).items()})


def frozen_copy(estimator: Kind) -> Kind:
    """A fitted model as it is now, so that what was measured of it stays true after a refit."""
    try:
        return copy.deepcopy(estimator)
    except (TypeError, RuntimeError, pickle.PickleError) as error:
        raise TypeError(
            f"estimator is copied at fit, and it cannot be: {error}. If it holds something that "
            "never changes, such as a runtime's session, give its class a __deepcopy__."
        ) from error


def seeded_clone(estimator: LibraryModel, random_state: Any) -> LibraryModel:
    """An unfitted copy of ``estimator``, in which every unset seed follows ``random_state``."""
    estimator = _clone(estimator)
    estimator = frozen_copy(estimator) if holds_frozen(estimator) else estimator
    unset = [
        name
        for name, value in estimator.get_params().items()
        if name.rpartition("__")[2] == "random_state" and value is None
    ]
    if random_state is None or not unset:
        return estimator
    return estimator.set_params(**dict.fromkeys(unset, draw_seed(random_state)))


def holds_frozen(value: Any) -> bool:
    """Whether a copy of ``value`` keeps what it has learnt, in a step or even a search's grid.

    So does a ``FrozenEstimator``, whatever else is its own clone, and a torch module.
    """
    if isinstance(value, nn.Module):
        return True
    if hasattr(value, "get_params") and not isinstance(value, type):
        if _clone(value) is value:
            return True
        value = value.get_params(deep=False)
    parts = value.values() if isinstance(value, Mapping) else value
    return isinstance(value, Mapping | list | tuple) and any(map(holds_frozen, parts))
