"""The parameters of ``SmoothedClassifier``: their rules, and which apply to which base."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from sklearn.base import is_regressor
from sklearn.frozen import FrozenEstimator

from skfairdro._data.movement import FEATURE_SCALE
from skfairdro._estimator.classifier import NetClassifier
from skfairdro._estimator.wrapper import NET_PARAMETERS, owns_net, refuse_options
from skfairdro._utils.validation import (
    BOOLEAN,
    NONE,
    POSITIVE,
    Rule,
    instance,
    integer,
    number,
    options,
)
from skfairdro.metrics._criteria import RateCriterion, resolve_criteria
from skfairdro.smoothing._noise import NOISES
from skfairdro.smoothing._reach import ALPHA


def _is_classifier(value: Any) -> bool:
    if isinstance(value, type) or not (hasattr(value, "fit") and hasattr(value, "predict")):
        return False
    return not (hasattr(value, "__sklearn_tags__") and is_regressor(value))


RULES = {
    **NetClassifier._rules,
    "estimator": NONE | Rule("an instance of a scikit-learn classifier", _is_classifier),
    "sigma": POSITIVE,
    "noise": options(*NOISES),
    "feature_scale": FEATURE_SCALE,
    "n_samples": integer(1),
    "alpha": ALPHA,
    "eigenvalue_penalty": number(0),
    "margin": number(0, 1),
    "n_confusion_samples": integer(1),
    "class_weight": NONE | options("certified", "balanced") | instance(Mapping, "a dict by label"),
    "adversarial": BOOLEAN,
    "target_radius": NONE | POSITIVE,
    "noisy_copies": integer(0),
    "n_jobs": NONE | Rule("a non-zero integer", lambda n: isinstance(n, Integral) and n != 0),
}

_TRAINING = ("eigenvalue_penalty", "adversarial", "target_radius", "warm_start")


def _refuse_criteria_on_probabilities(constraint: Any) -> None:
    for criterion in [] if constraint is None else resolve_criteria(constraint):
        if not isinstance(criterion, RateCriterion):
            raise ValueError(
                f"constraint={criterion.name!r} cannot apply under smoothing: it compares "
                "probabilities, and a smoothed classifier has only votes. Use a criterion on "
                "decisions, such as 'demographic_parity' or 'error_parity'."
            )


def refuse_idle_options(smoothed: Any) -> None:
    """Refuse a parameter that is set but can have no effect on this base classifier."""
    estimator = smoothed.estimator
    idle: tuple[str, ...]
    if estimator is None:
        idle, reason = ("noisy_copies",), "a net trains under fresh noise at every step"
    elif owns_net(estimator):
        idle = (*NET_PARAMETERS, "categorical_features", "noisy_copies")
        idle += () if smoothed.class_weight == "certified" else ("class_weight",)
        _refuse_criteria_on_probabilities(getattr(estimator, "constraint", None))
        reason = f"the net and its training belong to {type(estimator).__name__}"
    elif isinstance(estimator, FrozenEstimator):
        idle = (*NET_PARAMETERS, *_TRAINING, "class_weight", "noisy_copies")
        reason = "a frozen estimator is not trained"
        idle += ("categorical_features",) if owns_net(estimator.estimator) else ()
    else:
        idle, reason = (
            (*NET_PARAMETERS, *_TRAINING),
            f"{type(estimator).__name__} is trained by its own fit",
        )
        idle += ("class_weight",) if smoothed.class_weight == "certified" else ()
    refuse_options(smoothed, idle, reason)
