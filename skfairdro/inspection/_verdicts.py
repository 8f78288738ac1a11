"""Pass, fail or inconclusive: where the whole interval of a gap lies against its bound."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._utils.text import count_of_rows, some
from skfairdro.inspection._bounds import Requirement
from skfairdro.inspection._inputs import AuditInputs
from skfairdro.inspection._score_intervals import effective_sizes
from skfairdro.inspection._tables import gap_columns, has_direction, why_not_measured
from skfairdro.metrics._cells import Cells, DistributionCells, RateCells
from skfairdro.metrics._proportions import rate_gap
from skfairdro.metrics._transport import farthest_pair

# In each group, before an approximate interval can pass: of a weighted rate, and of an amount.
_FEWEST_FOR_RATE, _FEWEST_FOR_MEAN = 30, 100
_COLUMNS = [
    *("protected", "reference", "gap", "gap_low", "gap_high", "bound", "verdict"),
    *("ratio", "ratio_low", "ratio_high", "one_sided", "bound_from", "note"),
]


def decide(low: float, high: float, bound: float) -> str | None:
    """The verdict on a gap that lies from ``low`` to ``high``; None without a bound."""
    if np.isnan(bound):
        return None
    return "pass" if high <= bound else "fail" if low > bound else "inconclusive"


def verdict_table(
    audited: AuditInputs, requirements: Mapping[str | None, list[Requirement]], doubt: str | None
) -> pd.DataFrame:
    """A row for each attribute and criterion. ``doubt`` says why no interval can be trusted."""
    rows = {
        (part.attribute, each.criterion.name): _row(part, each, doubt)
        for name, part in audited.parts.items()
        for each in requirements[name]
    }
    index = pd.MultiIndex.from_tuples(list(rows), names=["attribute", "criterion"])
    table = pd.DataFrame(list(rows.values()), index, _COLUMNS)
    for name in ("protected", "reference", "verdict", "bound_from"):
        table[name] = pd.Series([row.get(name) for row in rows.values()], index, dtype=object)
    return table


def _row(audited: AuditInputs, asked: Requirement, doubt: str | None) -> dict[str, Any]:
    row: dict[str, Any] = {
        "bound": asked.bound,
        "verdict": decide(np.nan, np.nan, asked.bound),
        "one_sided": asked.one_sided,
        "bound_from": asked.source,
    }
    if reason := why_not_measured(audited, asked.criterion):
        return row | {"note": f"Not measured: {reason}."}
    if asked.one_sided and not has_direction(audited, asked.criterion):
        return row | {"note": "Not measured: it needs the model's reference_group."}
    decisions = audited.against_reference if asked.one_sided else audited.decisions
    cells = decisions.cells(asked.criterion)
    found = gap_columns(audited, "gap", cells)
    gap, low, high = found["gap"], found["gap_low"], found["gap_high"]
    if np.isnan(gap):
        return row | {"note": "Not measured: there are no two groups whose rates are defined."}
    row |= {"gap": gap, "gap_low": low, "gap_high": high}
    if cells.ratio:
        row |= {"ratio": 1 - gap, "ratio_low": 1 - high, "ratio_high": 1 - low}
    row["protected"], row["reference"] = (cells.groups.titles[g] for g in _pair(audited, cells))
    verdict = decide(low, high, asked.bound)
    obstacles = [] if verdict is None else _obstacles(audited, asked, cells, high, doubt)
    if verdict == "pass" and obstacles:
        verdict = "inconclusive"
    notes = obstacles if verdict == "inconclusive" else []
    if verdict and (unknown := int((cells.groups.atoms < 0).sum())):
        notes.append(f"It leaves out {count_of_rows(unknown)} whose group is missing.")
    return row | {"verdict": verdict, "note": " ".join(notes)}


def _obstacles(
    audited: AuditInputs, asked: Requirement, cells: Cells, high: float, doubt: str | None
) -> list[str]:
    """What rules out a pass, however narrow the interval."""
    if audited.estimated:
        return ["The groups are only estimated, so there is no interval."]
    if np.isnan(high):
        return ["This criterion has no interval."]
    found = [] if doubt is None else [doubt]
    if left_out := cells.left_out():
        found.append(f"Too few rows to judge: {some(left_out, '; ')}.")
    if asked.absent:
        found.append(f"No audited rows of: {some(asked.absent, '; ')}.")
    if audited.weighted or not isinstance(cells, RateCells):
        least = _FEWEST_FOR_RATE if isinstance(cells, RateCells) else _FEWEST_FOR_MEAN
        few = cells.counted.any(axis=(0, 1)) & (effective_sizes(cells) < least)
        if few.any():
            names = some((cells.groups.titles[g] for g in np.flatnonzero(few)), "; ")
            found.append(f"Too few rows for an approximate interval: {names}.")
    return found


def _pair(audited: AuditInputs, cells: Cells) -> tuple[int, int]:
    """The two groups that set the gap. The first is worse off or, without a direction, lower."""
    proba, strata = audited.decisions.proba, cells.groups.strata
    if isinstance(cells, DistributionCells):
        assert proba is not None
        scores = proba[:, cells.classes[0]]
        among = [each[cells.counted[0, 0, each]] for each in strata]
        pair = max(farthest_pair(cells.groups, g, scores, cells.weight) for g in among if len(g))
        lower, higher = sorted(pair[1:], key=lambda g: scores[cells.groups.rows_of(g)].mean())
        return lower, higher
    values = cells.values(audited.predicted, proba)
    spreads = np.where(cells.counted.sum(axis=-1) >= 2, cells.spreads(values), -1)
    c, r = np.unravel_index(spreads.argmax(), spreads.shape)
    rates, (may_lead, may_trail) = values[c, r], cells.ends[:, r] & cells.counted[c, r]
    pairs = []
    for stratum in strata:
        tops, bottoms = stratum[may_lead[stratum]], stratum[may_trail[stratum]]
        tops, bottoms = tops[np.argsort(-rates[tops])[:2]], bottoms[np.argsort(rates[bottoms])[:2]]
        pairs += [(int(i), int(j)) for i in tops for j in bottoms if i != j]
    higher, lower = max(
        pairs, key=lambda ij: float(rate_gap(rates[ij[0]], rates[ij[1]], cells.ratio))
    )
    return (higher, lower) if cells.criterion.directions[r] < 0 else (lower, higher)
