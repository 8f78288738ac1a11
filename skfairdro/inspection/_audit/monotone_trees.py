"""Whether fitted trees keep their monotone constraints, which their settings do not show.

LightGBM's "advanced" method breaks them, a zero may be read as missing, and a parameter can be set
after the fit. So the trees are read, and each must be monotone by itself.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from skfairdro._utils.types import Floats
from skfairdro._verify import Nodes, read_ensemble

_BEYOND = 1e300  # a threshold from here on parts only missing values from numbers
_Range = tuple[float, float, bool]  # above the first, up to the second, or perhaps missing


def kept_by_trees(model: object, sample: Any, names: list[Hashable]) -> dict[int, int]:
    """The model's constraints that are proved, by column. ``sample`` holds rows of the inputs."""
    signs = _declared(model, names)
    try:
        ensemble = read_ensemble(model, sample, True) if signs else None
    except Exception:  # the readers refuse what they do not know, and so may the library
        return {}
    if ensemble is None or ensemble.blank is not None:
        return {}
    nodes = Nodes(ensemble.trees)
    return {j: sign for j, sign in signs.items() if _never_falls(nodes, sign * nodes.values, j)}


def _declared(model: object, names: list[Hashable]) -> dict[int, int]:
    """The signs in the parameters of scikit-learn's, LightGBM's or XGBoost's trees."""
    losses = " ".join(str(getattr(model, name, "")) for name in ("loss", "objective"))
    if "absolute" in losses or "quantile" in losses:  # the leaves are set after the splits
        return {}
    given: Any = getattr(model, "monotonic_cst", None)
    given = getattr(model, "monotone_constraints", None) if given is None else given
    if isinstance(given, str):
        given = [part.strip() for part in given.strip("()[] ").split(",")]
    if isinstance(given, Mapping):
        given = [given.get(name, 0) for name in names]
    if np.ndim(given) != 1 or len(given) != len(names):
        return {}
    return {j: int(sign) for j, sign in enumerate(given) if sign in (1, -1, "1", "-1")}


def _never_falls(nodes: Nodes, values: Floats, column: int) -> bool:
    """Whether no row can pass from a leaf to one of lower value as ``column`` alone rises.

    The two sides of each split on the column are descended together, within the ranges of the
    other columns that lead there, until all the leaves of one are below all those of the other.
    """
    tests, inner = nodes.tests, np.flatnonzero(nodes.test >= 0)
    splits = inner[tests.used[tests.feature[nodes.test[inner]]] == column]
    if (tests.group[nodes.test[splits]] >= 0).any():  # it is read as categories
        return False
    most, least = nodes.beneath(values, np.maximum), nodes.beneath(values, np.minimum)
    sides = nodes.children[splits[tests.threshold[nodes.test[splits]] < _BEYOND]]
    pending: list[tuple[list[int], dict[int, _Range]]] = [
        (pair, {}) for pair in sides[most[sides[:, 0]] > least[sides[:, 1]]].tolist()
    ]
    while pending:
        pair, ranges = pending.pop()
        if most[pair[0]] <= least[pair[1]]:
            continue
        side = int(nodes.test[pair[0]] < 0)
        if (test := nodes.test[pair[side]]) < 0:
            return False
        feature, cut = tests.used[tests.feature[test]], tests.threshold[test]
        low, high, missing = ranges.get(feature, (-np.inf, _BEYOND, feature != column))
        left = bool(tests.missing_left[test])
        parts = (low, min(high, cut), missing and left), (max(low, cut), high, missing and not left)
        for child, part in zip(nodes.children[pair[side]], parts, strict=True):
            below = [child, pair[1]] if side == 0 else [pair[0], child]
            if tests.group[test] >= 0:  # any category may go either way
                pending.append((below, ranges))
            elif part[0] < part[1] or part[2]:
                pending.append((below, ranges if feature == column else ranges | {feature: part}))
    return True
