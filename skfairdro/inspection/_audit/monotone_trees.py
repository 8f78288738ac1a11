"""Whether fitted trees keep their monotone constraints, which their settings do not show.

LightGBM's "advanced" method breaks them, a zero may be read as missing, and a parameter can be set
after the fit. So the trees are read, and each must be monotone by itself.
"""

from typing import Any

import numpy as np

from skfairdro._utils.types import Floats
from skfairdro._verify import READERS, Nodes, joined

_BEYOND = 1e300  # a threshold from here on parts only missing values from numbers
_Range = tuple[float, float, bool]  # above the first, up to the second, or perhaps missing


def kept_by_trees(model: object, sample: Any, signs: dict[int, int]) -> dict[int, int]:
    """Those of the ``signs``, by column, that are proved. ``sample`` holds rows of the inputs."""
    try:
        ensemble = next(
            filter(None, (read(model, sample, True) for read in READERS if signs)), None
        )
    except Exception:  # the readers refuse what they do not know, and so may the library
        return {}
    if ensemble is None or ensemble.blank is not None:
        return {}
    nodes = Nodes.of(ensemble.trees)
    values = joined(ensemble.trees, "value")[nodes.leaves]
    return {j: sign for j, sign in signs.items() if _never_falls(nodes, sign * values, j)}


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
