"""For each row, the distance to the nearest row that the model decides otherwise."""

from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.encoder import ColumnEncoder
from skfairdro._utils.norms import length
from skfairdro._utils.text import warn
from skfairdro.wdro._worst_case.box_distances import BoxDistances
from skfairdro.wdro._worst_case.sample import Sample

_FIRST_STEP = 0.05  # in standard deviations


def radius_table(sample: Sample, encoder: ColumnEncoder, index: Any) -> pd.DataFrame:
    """What ``decision_radius`` returns."""
    assert sample.classes is not None
    distances = BoxDistances(sample)
    points, domain = distances.points, sample.domain
    steps = _FIRST_STEP * encoder.std[domain.movement.columns] / domain.movement.scale
    steps = np.append(steps[steps > 0], domain.cost)
    distances.settle_all(float(np.median(steps)) if len(steps) else 1.0)
    found, changes = np.isfinite(distances.found), points.steps(sample.everyone, distances.moves)
    upper = np.where(found, length(changes, sample.norm), np.inf)
    table = pd.DataFrame(
        {
            "label": sample.classes[distances.predicted],
            "lower": distances.certified,
            "upper": upper,
            "new_label": pd.Series(sample.classes[distances.lands], dtype=object).where(found),
            "change": [points.describe(*pair) for pair in enumerate(distances.moves)],
        }
    )
    table.attrs = {
        "feature_scale": domain.movement.units,
        "category_cost": domain.costs,
        "feature_range": domain.ranges,
        "whole": domain.whole_numbers,
        "norm": sample.norm,
        "held_fixed": domain.fixed,
        "reason": distances.reason,
    }
    if distances.reason is not None:
        warn(f"Nothing is proved, so lower is 0. {distances.reason}")
    return table if index is None else table.set_axis(index)
