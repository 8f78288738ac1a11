"""What ``decision_radius`` returns: each row's cheapest change, as a person would write it."""

from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.points import Points
from skfairdro._utils.certified_table import CertifiedTable
from skfairdro._utils.norms import length
from skfairdro._utils.text import column_label, warn
from skfairdro._utils.types import Floats, Indices
from skfairdro.wdro._worst_case.box_distances import BoxDistances
from skfairdro.wdro._worst_case.sample import Sample

_FIRST_STEP = 0.05  # in standard deviations
_ROUNDED_BY = 1e-3  # the share of a change's length that rounding may add
_HAIR = 1e-6  # of a column's unit or spread, which rounding may add to any change
_MORE_DECIMALS = (0, 1, 2, 4, 8)


def radius_table(sample: Sample, encoder: ColumnEncoder, index: Any) -> pd.DataFrame:
    """For each row, the proved distance to another decision, and the best change that was found."""
    assert sample.classes is not None
    distances = BoxDistances(sample)
    points, domain = distances.points, sample.domain
    steps = _FIRST_STEP * encoder.std[domain.movement.columns] / domain.movement.scale
    steps = np.append(steps[steps > 0], domain.cost)
    distances.settle_all(float(np.median(steps)) if len(steps) else 1.0)
    found, (moves, lands) = np.isfinite(distances.found), _in_round_numbers(distances)
    upper = np.where(found, length(points.steps(sample.everyone, moves), sample.norm), np.inf)
    table = pd.DataFrame(
        {
            "label": sample.classes[distances.predicted],
            "lower": np.minimum(distances.certified, upper),
            "upper": upper,
            "new_label": pd.Series(sample.classes[lands], dtype=object).where(found),
            "change": [_describe(points, *pair) for pair in enumerate(moves)],
            "status": np.where(
                distances.unsettled,
                np.where(found, "cheapest found", "none found"),
                np.where(found, "proved cheapest", "proved impossible"),
            ),
        }
    )
    missing = [domain.names[j] for j in np.flatnonzero(np.isnan(points.own).any(axis=0))]
    table = CertifiedTable.of(
        table,
        domain.movement.units,
        domain.fixed,
        category_cost=domain.costs,
        feature_range=domain.ranges,
        feature_direction=domain.directions,
        whole=domain.whole_numbers,
        missing=missing,
        norm=sample.norm,
        reason=distances.reason,
    )
    if distances.reason is not None:
        warn(f"Nothing is proved, so lower is 0. {distances.reason}")
    return table if index is None else table.set_axis(index)


def _in_round_numbers(distances: BoxDistances) -> tuple[Floats, Indices]:
    """The changes with few decimals, and the real model's decision after each.

    A change that loses its effect by rounding gets more decimals, and in the end stays as it is.
    """
    points, moves, lands = distances.points, distances.moves.copy(), distances.lands.copy()
    k, scale = points.n_numeric, points.domain.movement.scale
    fractions = ((np.abs(moves - points.own) > 0) & (moves % 1 > 0)).sum(axis=1)
    rows = np.flatnonzero(fractions)
    share = _ROUNDED_BY * distances.found / np.maximum(fractions, 1)
    room = np.maximum(
        share[:, None] * scale, _HAIR * np.minimum(scale, distances.sample.view.spread)
    )
    decimals = np.ceil(-np.log10(room)).clip(0, 290)
    for more in _MORE_DECIMALS:
        for outwards in (False, True):
            tried = moves[rows]
            tried[:, :k] = _rounded(points, rows, tried[:, :k], decimals[rows] + more, outwards)
            tried = points.towards(rows, tried)
            if (decided := distances.decisions_at(rows, tried)) is not None:
                kept = decided != distances.predicted[rows]
                moves[rows[kept]], lands[rows[kept]] = tried[kept], decided[kept]
                rows = rows[~kept]
    return moves, lands


@np.errstate(over="ignore", invalid="ignore")
def _rounded(
    points: Points, rows: Indices, values: Floats, decimals: Floats, outwards: bool
) -> Floats:
    """Numeric ``values`` rounded to the nearest, which may be the row's own, or away from that."""
    own, width = points.own[rows, : points.n_numeric], points.width[: points.n_numeric]
    way, power = np.sign(values - own), 10.0**decimals

    def stored(steps: Floats) -> Floats:
        exact = steps / power
        return np.select([width == 2, width == 4], [exact.astype("f2"), exact.astype("f4")], exact)

    rounded = stored(steps := np.rint(values * power))
    if outwards:
        rounded = np.where(way * rounded < way * values, stored(steps + way), rounded)
    else:
        rounded = np.where(np.abs(values - own) * power < 0.5, own, rounded)
    return np.where((way != 0) & (values % 1 > 0) & np.isfinite(rounded), rounded, values)


def _describe(points: Points, row: int, point: Floats) -> str:
    """The move of a row to ``point``, in words and raw units."""
    domain, changes = points.domain, []
    for j in np.flatnonzero(np.abs(point - points.own[row]) > 0):
        old, new = points.own[row, j], point[j]
        if j < points.n_numeric:
            short = float(f"{old:.10g}")  # without the noise of the sums that gave it
            old = short if old % 1 and abs(short - old) < _ROUNDED_BY * abs(new - old) else old
            texts = [_digits(np.dtype(f"f{points.width[j]}").type(v + 0.0)) for v in (old, new)]
        else:
            texts = [repr(points.levels[j - points.n_numeric][int(code)]) for code in (old, new)]
            if domain.positions[j] in domain.made_up and new == points.high[j]:
                texts[1] = "a rare level"
        changes.append(f"{column_label(domain.names[j])} from {texts[0]} to {texts[1]}")
    return ", and ".join(changes)


def _digits(value: Any) -> str:
    """The fewest digits that give ``value`` back, with an exponent if it is tiny or huge."""
    if value and not 1e-9 <= abs(float(value)) < 1e16:
        return np.format_float_scientific(value, trim="-")
    return f"{Decimal(np.format_float_positional(value, trim='-')):,f}"
