"""Passing the arguments of a wrapper's ``fit`` on to its ``estimator``."""

from typing import Any

from sklearn import get_config
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from skfairdro._utils.types import Estimator


def fit_keywords(
    estimator: Estimator, sample_weight: Any, sensitive_features: Any
) -> dict[str, Any]:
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


def _keyword(estimator: Estimator, name: str) -> str | None:
    """How ``estimator.fit`` takes ``name``. Without routing, a Pipeline gives it to its end."""
    if has_fit_parameter(estimator, name):
        return name
    if get_config()["enable_metadata_routing"]:
        return name if get_routing_for_object(estimator).consumes("fit", [name]) else None
    if isinstance(estimator, Pipeline) and (inner := _keyword(estimator[-1], name)):
        return f"{estimator.steps[-1][0]}__{inner}"
    return None
