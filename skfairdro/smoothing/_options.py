"""The parameters of ``SmoothedClassifier``: the values that each accepts."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from skfairdro._data.movement import FEATURE_SCALE
from skfairdro._estimator.wrapper import estimator_rule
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
from skfairdro.metrics._criteria import resolve_criteria
from skfairdro.smoothing._noise import NOISES
from skfairdro.smoothing._reach import ALPHA

RULES = {
    "estimator": estimator_rule("classifier"),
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


def refuse_criteria_on_probabilities(constraint: Any) -> None:
    """Refuse the criteria of a fair ``estimator`` that a vote cannot be held to."""
    for criterion in [] if constraint is None else resolve_criteria(constraint):
        if not criterion.on_decisions:
            raise ValueError(
                f"constraint={criterion.name!r} cannot apply under smoothing: it compares "
                "probabilities, and a smoothed classifier has only votes. Use a criterion on "
                "decisions, such as 'demographic_parity' or 'error_parity'."
            )
