"""Finding a model, and its settings, inside Pipelines, searches and wrappers."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from skfairdro._data.containers import take_columns

_SETTINGS = {
    "pos_label": None,
    "min_group_size": 1,
    "missing_groups": "raise",
    "subgroup_depth": None,
    "sensitive_columns": None,
}


@dataclass(frozen=True)
class Layer:
    """A fitted model, the transformers before it, and whether a search chose it."""

    model: Any
    upstream: tuple[Pipeline, ...] = ()
    searched: bool = False

    def inputs(self, X: Any) -> Any:
        """``X`` as this model receives it."""
        for steps in self.upstream:
            X = steps.transform(X)
        return X


def layers(
    model: Any, upstream: tuple[Pipeline, ...] = (), searched: bool = False
) -> Iterator[Layer]:
    """The model that makes the predictions, then each model that it wraps.

    Pipelines, searches and frozen estimators hand on predictions unchanged and are not listed.
    """
    if isinstance(model, Pipeline):
        before = (model[:-1],) if len(model) > 1 else ()
        yield from layers(model[-1], upstream + before, searched)
    elif isinstance(model, FrozenEstimator):
        yield from layers(model.estimator, upstream, searched)
    elif hasattr(model, "best_estimator_"):
        yield from layers(model.best_estimator_, upstream, searched=True)
    elif model is not None:
        yield Layer(model, upstream, searched)
        if hasattr(model, "calibrated_classifiers_"):
            yield from layers(model.calibrated_classifiers_[0].estimator, upstream, searched)
        elif not hasattr(model, "estimators_"):  # an ensemble's estimator_ is only a template
            yield from layers(getattr(model, "estimator_", None), upstream, searched)


def fair_layer(model: Any) -> Layer | None:
    """The outermost model that has fairness settings, if any."""
    return next((layer for layer in layers(model) if hasattr(layer.model, "min_group_size")), None)


def fairness_settings(model: Any) -> dict[str, Any]:
    """The parameters with which a model defines its gap; the metrics' defaults if it has none.

    ``pos_label`` is what the user gave. A default that the model took because its own criterion
    is symmetric must not decide which class is favourable for another criterion.
    """
    layer = fair_layer(model)
    owner = None if layer is None else layer.model
    settings = {name: getattr(owner, name, default) for name, default in _SETTINGS.items()}
    if not hasattr(owner, "pos_label"):
        known = (getattr(layer.model, "pos_label_", None) for layer in layers(model))
        settings["pos_label"] = next((label for label in known if label is not None), None)
    return settings


def own_sensitive_features(model: Any, X: Any) -> Any:
    """The model's ``sensitive_columns``, read where it reads them; None if it names none."""
    layer = fair_layer(model)
    if layer is None or getattr(layer.model, "sensitive_columns", None) is None:
        return None
    return take_columns(layer.inputs(X), layer.model.sensitive_columns)


def bounds_shift(model: Any) -> bool:
    """Whether the model certifies brackets under distribution shift."""
    return hasattr(model, "certify") and "radius" in inspect.signature(model.certify).parameters


def is_smoothed(model: Any) -> bool:
    """Whether the model decides by a vote under noise, and certifies radii."""
    return hasattr(model, "class_certified_accuracy")
