"""The fairness tables of an audit: groups, gaps, subgroups and the comparison with a baseline."""

import reprlib
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from skfairdro._utils.types import Indices
from skfairdro.inspection._inputs import AuditInputs
from skfairdro.metrics._cells import RateCells, divide
from skfairdro.metrics._criteria import (
    CRITERIA,
    ERROR_RATE,
    RATES,
    SELECTION_RATE,
    Criterion,
    RateSet,
    is_binomial,
)
from skfairdro.metrics._gap_intervals import binomial_counts, gap_interval
from skfairdro.metrics._intervals import auc_interval, clopper_pearson, mean_interval
from skfairdro.metrics._subgroups import search_subgroups

SUBGROUP_DEPTH = 3
SUBGROUP_ROWS = 30


def group_table(audited: AuditInputs, reference: int | None = None) -> pd.DataFrame:
    """A row for each group (and class, if there are more than two), with intervals."""
    decisions = audited.decisions
    rates = [rate for rate in RATES.values() if audited.y is not None or not rate.needs_labels]
    cells = decisions.cells(RateSet("audit", *rates))
    sizes: dict[str, Any] = {"count": cells.sizes[0, 0], "counted": cells.counted[0, 0]}
    if audited.weighted:
        total, squares = (decisions.groups.totals(decisions.weight**k) for k in (1, 2))
        sizes["effective_count"] = divide(total**2, squares)
    tables, counts = [], binomial_counts(cells, audited.predicted)
    for label, hits, trials in zip(cells.classes, *counts, strict=True):
        columns = dict(sizes)
        for rate, k, n in zip(rates, hits, trials, strict=True):
            columns |= _estimate(rate.name, divide(k, n), *clopper_pearson(k, n, audited.alpha))
            if rate is SELECTION_RATE and decisions.positive is not None:
                columns |= _impact_ratios(k, n, reference, audited.alpha)
        columns |= _score_columns(audited, label)
        tables.append(pd.DataFrame(columns, index=decisions.groups.index()))
    if decisions.positive is not None:
        return tables[0]
    return pd.concat(tables, keys=decisions.classes, names=["class"])


def find_reference(audited: AuditInputs, reference_group: Any) -> int | None:
    """The group that impact ratios are relative to: by default the most favoured that counts."""
    labels = audited.decisions.groups.labels
    if not audited.favourable:
        if reference_group is not None:
            raise ValueError(
                "reference_group sets the base of the impact ratio, which needs two classes and "
                "a pos_label. Pass pos_label, or leave reference_group out."
            )
        return None
    if reference_group is None:
        cells = audited.decisions.cells(RateSet("audit", SELECTION_RATE))
        return int((cells.values(audited.predicted) + 2 * cells.counted).argmax())
    wanted = tuple(reference_group) if isinstance(reference_group, list) else reference_group
    if wanted not in labels:
        raise ValueError(
            f"reference_group={reference_group!r} is not one of the groups {reprlib.repr(labels)}."
        )
    return labels.index(wanted)


def gap_table(audited: AuditInputs, bounds: dict[Criterion, float]) -> pd.DataFrame:
    """Every gap that the rows allow, beside the ``bounds`` that the model was trained under."""
    rows = {}
    for criterion in _measurable(audited, bounds):
        cells = audited.decisions.cells(criterion)
        gap = cells.gap(audited.predicted, audited.decisions.proba)
        ends = np.nan, np.nan
        if isinstance(cells, RateCells) and is_binomial(criterion) and not np.isnan(gap):
            ends = gap_interval(cells, audited.predicted, audited.alpha)
        rows[criterion.name] = [gap, *ends, bounds.get(criterion, np.nan), cells.coverage]
    columns = ["gap", "gap_low", "gap_high", "bound", "coverage"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("criterion")


def subgroup_table(audited: AuditInputs) -> pd.DataFrame | None:
    """The subgroups with the lowest selection rate and the highest error rate."""
    decisions = audited.decisions
    searches = {SELECTION_RATE: decisions} if audited.favourable else {}
    if decisions.y is not None:
        right = (audited.predicted == decisions.y).astype(np.intp)
        searches[ERROR_RATE] = replace(
            decisions, classes=[0, 1], positive=1, y=np.ones_like(right), predicted=right
        )
    found = {
        rate.name: search_subgroups(
            rows,
            rate,
            highest=rate is ERROR_RATE,
            k=5,
            min_size=max(decisions.min_group_size, SUBGROUP_ROWS),
            depth=SUBGROUP_DEPTH,
            size_weight=0,
            alpha=audited.alpha,
        ).drop(columns="conditions")
        for rate, rows in searches.items()
    }
    if not found:
        return None
    return pd.concat(found, names=["measure"]).droplevel(1).set_index("subgroup", append=True)


def baseline_tables(audited: AuditInputs, baseline: Indices) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Both sets of decisions side by side; and, by group, the decisions that differ."""
    decisions, groups = audited.decisions, audited.decisions.groups
    both = (audited.predicted, baseline)
    rows = {}
    if decisions.y is not None:
        rows["accuracy"] = [audited.share(predicted == decisions.y) for predicted in both]
    if decisions.positive is not None:
        rows["selection_rate"] = [audited.share(each == decisions.positive) for each in both]
    for criterion in _measurable(audited, {}):
        if criterion.on_decisions:
            rows[criterion.name] = list(map(decisions.cells(criterion).gap, both))
    overall = pd.DataFrame.from_dict(rows, orient="index", columns=["audited", "baseline"])
    overall["change"] = overall["audited"] - overall["baseline"]
    changed = audited.predicted != baseline
    counts = {"count": np.ones(audited.n_rows), "changed": changed}
    if audited.favourable:
        counts["gained"] = changed & (audited.predicted == decisions.positive)
        counts["lost"] = changed & (baseline == decisions.positive)
    by_group: dict[str, Any] = {
        name: groups.totals(v).astype(np.int64) for name, v in counts.items()
    }
    if audited.weighted:
        total = groups.totals(decisions.weight)
        for name in list(counts)[1:]:
            by_group[f"{name}_share"] = groups.totals(decisions.weight * counts[name]) / total
    return overall.rename_axis("measure"), pd.DataFrame(by_group, index=groups.index())


def _measurable(audited: AuditInputs, bounds: dict[Criterion, float]) -> list[Criterion]:
    decisions = audited.decisions
    binary = decisions.positive is not None
    return [
        criterion
        for criterion in dict.fromkeys([*(kind() for kind in CRITERIA.values()), *bounds])
        if (audited.y is not None or not criterion.needs_labels)
        and (decisions.proba is not None or criterion.on_decisions)
        and (
            (audited.favourable or not criterion.needs_pos_label)
            if binary
            else criterion.multiclass
        )
    ]


def _estimate(name: str, value: NDArray, low: NDArray, high: NDArray) -> dict[str, NDArray]:
    """Three columns; an undefined value has no interval."""
    undefined = np.isnan(value)
    low, high = np.where(undefined, np.nan, low), np.where(undefined, np.nan, high)
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def _impact_ratios(
    hits: NDArray, trials: NDArray, reference: int | None, alpha: float
) -> dict[str, NDArray]:
    """Each rate over the reference's. The interval gives half of ``alpha`` to each of the two."""
    if reference is None or not hits[reference]:
        return _estimate("impact_ratio", *np.full((3, len(hits)), np.nan))
    rates = hits / trials
    low, high = clopper_pearson(hits, trials, alpha / 2)
    ratios = np.array([rates / rates[reference], low / high[reference], high / low[reference]])
    ratios[:, reference] = 1
    return _estimate("impact_ratio", *ratios)


def _score_columns(audited: AuditInputs, label: int) -> dict[str, NDArray]:
    decisions = audited.decisions
    if audited.scores is None:
        return {}
    scores, found = audited.scores[:, label], dict[str, list]()
    for rows in map(decisions.groups.rows_of, range(decisions.groups.n_groups)):
        rest = audited.alpha, decisions.weight[rows]
        if decisions.y is not None:
            auc = auc_interval(scores[rows], decisions.y[rows] == label, *rest)
            found.setdefault("auc", []).append(auc)
        if decisions.proba is not None:
            found.setdefault("mean_score", []).append(mean_interval(scores[rows], *rest))
    columns: dict[str, NDArray] = {}
    for name, estimates in found.items():
        columns |= _estimate(name, *np.transpose(estimates))
    return columns
