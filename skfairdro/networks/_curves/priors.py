"""The Gaussian priors of a curves net, each the factor on its squared weights over the rows.

The inputs that skip the hidden layers form an additive model, and get the very priors that the
evidence gives. Those of the hidden units are weaker on curves, which may matter only together, and
stronger on levels with few rows. ``restraint`` scales what lets a net learn rows by heart.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from skfairdro._utils.types import Floats
from skfairdro.networks._curves.layers import SKIP_GAIN

_WEIGHT = 0.3
_SKIPPING_LINE = 0.015
_INCREMENT = 4.0
_LEVEL_OR_SPIKE = 8.0
_LEAST_VARIANCE = 1e-3


def stem_priors(
    spec: Mapping[str, Any], n_hidden: int, width: int, restraint: float
) -> dict[str, Floats]:
    """By parameter name, priors that broadcast to it. The first ``n_hidden`` outputs are hidden."""
    variances, counts = spec["variances"], np.array(spec["level_counts"], dtype=np.intp)
    gain = SKIP_GAIN if n_hidden else 1.0

    def by_output(name: str, most: float, caution: Any = 1.0) -> Floats:
        precision = 1 / np.maximum(np.atleast_1d(variances[name]), _LEAST_VARIANCE)
        hidden = np.clip(precision, 1, most) * caution
        skipping = gain**2 / 2 * precision
        return np.where(np.arange(width) < n_hidden, hidden[:, None], skipping[:, None])

    def caution(n_levels: Any) -> Any:
        return np.minimum(1 + 15 * np.sqrt(n_levels / spec["n_rows"]), 6)

    if spec["wide"]:
        lines = by_output("lines", _LEVEL_OR_SPIKE, caution(spec["n_numeric"]))[0]
        lines[:n_hidden] = np.maximum(lines[:n_hidden], _WEIGHT * restraint)
    else:
        skipping = _SKIPPING_LINE * restraint if n_hidden else 1.0
        lines = np.where(np.arange(width) < n_hidden, _WEIGHT * restraint, skipping)
    return {
        "linear.weight": lines[:, None],
        "levels": by_output("levels", _LEVEL_OR_SPIKE, caution(counts)).repeat(counts, axis=0),
        "increments": by_output("increments", _INCREMENT * restraint)[:, None],
        "heights": by_output("heights", _LEVEL_OR_SPIKE)[:, None],
    }


def weight_prior(restraint: float) -> float:
    """The prior of the layers after the stem."""
    return _WEIGHT * restraint
