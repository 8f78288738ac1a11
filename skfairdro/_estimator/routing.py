"""Passing the arguments of a wrapper's ``fit`` on to its ``estimator``."""

from collections.abc import Mapping
from typing import Any

from sklearn import get_config
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from skfairdro._utils.types import Estimator

# The wrapper's own arguments, which reach an estimator that takes them unless it declines them.
_OWN = ("sample_weight", "sensitive_features")


def route(estimator: Estimator, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for ``estimator.fit``. Groups go only to an estimator that takes them."""
    given = {name: value for name, value in given.items() if value is not None}
    if get_config()["enable_metadata_routing"]:
        keywords, settled = _requested(estimator, given)
        if unwanted := sorted(given.keys() - settled - set(_OWN)):
            raise TypeError(
                f"fit got {unwanted}, which {type(estimator).__name__} has not requested. Call "
                "set_fit_request on the estimator that needs them."
            )
    else:
        keywords, settled = {k: v for k, v in given.items() if k not in _OWN}, set()
    for name in given.keys() & set(_OWN) - settled:
        if (keyword := _keyword(estimator, name)) is not None:
            keywords[keyword] = given[name]
        elif name == "sample_weight":
            raise ValueError(
                f"sample_weight was given, but the fit of {type(estimator).__name__} does not "
                "take it. Leave it out; under metadata routing, request it."
            )
    return keywords


def _requested(estimator: Estimator, given: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """The keywords that ``estimator`` asks for, and the arguments on which it has had its say."""
    routing = get_routing_for_object(estimator)
    if isinstance(routing, MetadataRequest):
        requests = {
            k: k if v is True else v for k, v in routing.fit.requests.items() if v is not None
        }
        keywords = {name: given[alias] for name, alias in requests.items() if alias in given}
        return keywords, {*requests, *filter(None, requests.values())}
    consumed = routing.consumes("fit", given)  # a router gets them under the names given here
    keywords = {name: given[name] for name in consumed}
    for name, child in routing:
        if name == "$self_request":  # but what it uses itself, under the names of its own fit
            own, aliases = _requested(child.router, given)
            keywords = {key: value for key, value in keywords.items() if key not in aliases} | own
    return keywords, consumed | _declined(routing)


def _declined(routing: Any) -> set[str]:
    """The arguments that some estimator under a router has declined, or takes by another name."""
    if isinstance(routing, MetadataRequest):
        return {name for name, alias in routing.fit.requests.items() if alias not in (None, True)}
    return {name for _, child in routing for name in _declined(child.router)}


def _keyword(estimator: Estimator, name: str) -> str | None:
    """How ``estimator.fit`` takes ``name``. Without routing, a Pipeline gives it to its end."""
    if has_fit_parameter(estimator, name):
        return name
    if isinstance(estimator, Pipeline) and not get_config()["enable_metadata_routing"]:
        inner = _keyword(estimator[-1], name)
        return inner and f"{estimator.steps[-1][0]}__{inner}"
    return None
