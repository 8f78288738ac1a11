"""What the estimators with an ``estimator=`` parameter share: cloning it, and fitting it."""

import copy
import inspect
from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from skfairdro._estimator.base import NetEstimator
from skfairdro._training.extras import Host

NET_PARAMETERS = (
    *("hidden_layer_sizes", "module", "max_epochs", "batch_size", "learning_rate"),
    *("weight_decay", "shrinkage", "callbacks", "device", "checkpoint"),
)
_NET_STATE = ("encoder_", "module_", "history_", "n_iter_", "_cut")
_COLUMN_STATE = ("n_features_in_", "feature_names_in_")


def owns_net(estimator: Any) -> bool:
    """Whether ``estimator`` is one of ours that predicts with its net, and so not a wrapper."""
    return isinstance(estimator, NetEstimator) and not hasattr(estimator, "estimator")


def refuse_options(wrapper: Any, names: Iterable[str], reason: str) -> None:
    """Refuse any of the parameters ``names`` that is not at its default, for ``reason``."""
    parameters = inspect.signature(type(wrapper).__init__).parameters
    for name in names:
        value = getattr(wrapper, name)
        default = parameters[name].default if name in parameters else value
        if value is not default and not np.array_equal(np.array(value, dtype=object), default):
            elsewhere = (
                "" if wrapper.estimator is None else ", or set it on an estimator that has it"
            )
            raise ValueError(
                f"{name} cannot apply: {reason}. Leave it at its default, {default!r}{elsewhere}."
            )


def refuse_changed_estimator(wrapper: Any) -> None:
    """Refuse a warm start round another kind of ``estimator`` than the one that was fitted."""
    fitted = getattr(wrapper, "estimator_", None)
    if hasattr(wrapper, "encoder_") and type(fitted) is not type(wrapper.estimator):
        raise ValueError(
            "estimator has changed since the fit that this one continues. Fit once with "
            "warm_start=False to start afresh."
        )


def follow_input_tags(tags: Any, estimator: Any) -> Any:
    """``tags``, accepting missing values and sparse input only as ``estimator`` does."""
    if hasattr(estimator, "__sklearn_tags__"):
        inner = get_tags(estimator).input_tags
        tags.input_tags.allow_nan, tags.input_tags.sparse = inner.allow_nan, inner.sparse
    return tags


def adopt_frozen_classes(wrapper: Any) -> None:
    """A frozen ``estimator`` knows its classes; the rows at hand need not show them all."""
    if isinstance(wrapper.estimator, FrozenEstimator):
        check_is_fitted(wrapper.estimator.estimator)
        if hasattr(wrapper.estimator, "classes_"):
            wrapper.classes_ = np.asarray(wrapper.estimator.classes_)


def seeded_clone(wrapper: Any) -> Any:
    """A copy of the wrapper's ``estimator``, in which every unset seed follows the wrapper's."""
    estimator: Any = clone(wrapper.estimator)
    unset = [
        name
        for name, value in estimator.get_params().items()
        if name.rpartition("__")[2] == "random_state" and value is None
    ]
    if wrapper.random_state is None or not unset:
        return estimator
    return estimator.set_params(**dict.fromkeys(unset, wrapper._draw_seed()))


def fit_inner_net(wrapper: Any, host: Host, X: Any, y: Any, **keywords: Any) -> None:
    """Train the net that ``estimator`` owns under ``host``, and take over its verdict and net."""
    inner = seeded_clone(wrapper)
    if hasattr(wrapper, "estimator_"):  # a warm start
        parameters = {**inner.get_params(deep=False), "warm_start": True}
        inner = copy.deepcopy(wrapper.estimator_).set_params(**parameters)
    vars(wrapper).update(inner._fit(X, y, host=host, **keywords), estimator_=inner)
    share_net(wrapper, inner)


def share_net(wrapper: Any, owner: Any) -> None:
    """Give ``wrapper`` the net, columns and history of ``owner``."""
    for name in (*_NET_STATE, *_COLUMN_STATE):
        vars(wrapper).pop(name, None)
        if hasattr(owner, name):
            setattr(wrapper, name, getattr(owner, name))


def fit_keywords(estimator: Any, sample_weight: Any, sensitive_features: Any) -> dict[str, Any]:
    """What to pass on to ``estimator.fit``. Groups go only to an estimator that takes them."""
    keywords = {}
    if sample_weight is not None:
        if (keyword := _keyword(estimator, "sample_weight")) is None:
            raise ValueError(
                f"sample_weight was given, but the fit of {type(estimator).__name__} does not "
                "take it. Leave it out; under metadata routing, request it."
            )
        keywords[keyword] = sample_weight
    if sensitive_features is not None and (keyword := _keyword(estimator, "sensitive_features")):
        keywords[keyword] = sensitive_features
    return keywords


def _keyword(estimator: Any, name: str) -> str | None:
    """How ``estimator.fit`` takes ``name``. Without routing, a Pipeline gives it to its end."""
    if has_fit_parameter(estimator, name):
        return name
    if get_config()["enable_metadata_routing"]:
        return name if get_routing_for_object(estimator).consumes("fit", [name]) else None
    if isinstance(estimator, Pipeline) and (inner := _keyword(estimator[-1], name)):
        return f"{estimator.steps[-1][0]}__{inner}"
    return None
