"""The fairness tables of an audit: groups, gaps, subgroups and the comparison with a baseline."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from skfairdro._utils.types import Indices
from skfairdro.inspection._estimates import both_estimates, can_estimate, estimated_rates
from skfairdro.inspection._inputs import AuditInputs
from skfairdro.metrics._cells import Cells, RateCells, divide
from skfairdro.metrics._criteria import (
    CRITERIA,
    ERROR_RATE,
    RATES,
    SELECTION_RATE,
    Criterion,
    DemographicParity,
    RateCriterion,
    RateSet,
    is_binomial,
)
from skfairdro.metrics._gap_intervals import binomial_counts, gap_interval
from skfairdro.metrics._gaps import stack_tables
from skfairdro.metrics._intervals import auc_interval, clopper_pearson, mean_interval
from skfairdro.metrics._subgroups import search_subgroups

ONE_SIDED = "one_sided_gap"
SUBGROUP_DEPTH = 3
SUBGROUP_ROWS = 30


def by_attribute(tables: Mapping[str | None, pd.DataFrame], of_groups: bool) -> pd.DataFrame:
    """The one comparison's table, or those of several attributes under the level ``attribute``."""
    if None in tables:
        return tables[None]
    named = {str(name): table for name, table in tables.items()}
    return stack_tables(named) if of_groups else pd.concat(named, names=["attribute"])


def group_table(audited: AuditInputs, bases: Indices | None = None) -> pd.DataFrame:
    """A row for each group (and class, if there are more than two), with intervals.

    ``bases`` are those of the impact ratios, as ``find_bases`` gives them.
    """
    decisions, groups = audited.decisions, audited.decisions.groups
    cells = decisions.cells(DemographicParity())
    sizes: dict[str, Any] = {"count": cells.sizes[0, 0], "counted": cells.counted[0, 0]}
    if audited.weighted and not groups.estimated:
        total, squares = (groups.totals(decisions.weight**k) for k in (1, 2))
        sizes["effective_count"] = np.nan_to_num(divide(total**2, squares))
    by_class = (_estimated_columns if groups.estimated else _measured_columns)(audited, bases)
    tables = [pd.DataFrame(sizes | columns, index=groups.index()) for columns in by_class]
    if decisions.positive is not None:
        return tables[0]
    return pd.concat(tables, keys=decisions.classes, names=["class"])


def find_bases(audited: AuditInputs) -> Indices | None:
    """For each group, the one of its stratum that its impact ratio is relative to.

    That is the reference, or else the most favoured that counts.
    """
    if not audited.favourable:
        return None
    groups, cells = audited.comparison.groups, audited.decisions.cells(DemographicParity())
    rates = np.nan_to_num(cells.values(audited.predicted)[0, 0], nan=-1)
    bases = np.zeros(groups.n_groups, dtype=np.intp)
    for stratum in groups.strata:
        order = np.lexsort(-np.array([rates, cells.large[0, 0], groups.is_reference])[:, stratum])
        bases[stratum] = stratum[order[0]]
    return bases


def gap_table(audited: AuditInputs, bounds: dict[Criterion, float]) -> pd.DataFrame:
    """Every gap that the rows allow, beside the ``bounds`` that the model was trained under."""
    rows = {}
    for criterion in _measurable(audited, bounds):
        cells = audited.decisions.cells(criterion)
        row = _gap_columns(audited, "gap", cells)
        row |= {"bound": bounds.get(criterion, np.nan), "coverage": cells.coverage}
        if _has_direction(audited, criterion):
            against = audited.against_reference.cells(criterion)
            row |= _gap_columns(audited, ONE_SIDED, against)
            row["one_sided_coverage"] = against.coverage
        rows[criterion.name] = row
    return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="criterion"))


def _gap_columns(audited: AuditInputs, name: str, cells: Cells) -> dict[str, float]:
    """A gap with its interval or, from probabilities, with the two estimates behind it."""
    gap = cells.gap(audited.predicted, audited.decisions.proba)
    columns = {name: gap, f"{name}_low": np.nan, f"{name}_high": np.nan}
    if cells.groups.estimated:
        return columns | {f"{name}_{by}": g for by, g in both_estimates(audited, cells).items()}
    if isinstance(cells, RateCells) and is_binomial(cells.criterion) and not np.isnan(gap):
        ends = gap_interval(cells, audited.predicted, audited.alpha)
        columns[f"{name}_low"], columns[f"{name}_high"] = ends
    return columns


def _has_direction(audited: AuditInputs, criterion: Criterion) -> bool:
    """Whether there is a reference, and it is known what it means to be worse off than it."""
    rates = criterion.rates if isinstance(criterion, RateCriterion) else ()
    known = audited.favourable or all(rate.counts_errors for rate in rates)
    return audited.comparison.groups.reference is not None and all(criterion.directions) and known


def subgroup_table(audited: AuditInputs) -> pd.DataFrame | None:
    """The subgroups with the lowest selection rate and the highest error rate."""
    decisions = audited.decisions
    if not decisions.groups.n_groups:
        return None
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


def baseline_table(audited: AuditInputs, baseline: Indices) -> pd.DataFrame:
    """The accuracy and the gaps of both sets of decisions, side by side."""
    decisions, both = audited.decisions, (audited.predicted, baseline)
    rows = {}
    if decisions.y is not None:
        rows["accuracy"] = [audited.share(predicted == decisions.y) for predicted in both]
    if decisions.positive is not None:
        rows["selection_rate"] = [audited.share(each == decisions.positive) for each in both]
    criteria = [criterion for criterion in _measurable(audited, {}) if criterion.on_decisions]
    for criterion in criteria:
        rows[criterion.name] = list(map(decisions.cells(criterion).gap, both))
    for criterion in criteria if audited.comparison.one_sided else ():
        if _has_direction(audited, criterion):
            cells = audited.against_reference.cells(criterion)
            rows[f"one_sided_{criterion.name}"] = list(map(cells.gap, both))
    overall = pd.DataFrame.from_dict(rows, orient="index", columns=["audited", "baseline"])
    overall["change"] = overall["audited"] - overall["baseline"]
    return overall.rename_axis("measure")


def change_table(audited: AuditInputs, baseline: Indices) -> pd.DataFrame:
    """By group, the decisions that differ from the baseline's: in rows, and by weight."""
    decisions, groups = audited.decisions, audited.decisions.groups
    changes = {"changed": audited.predicted != baseline}
    if audited.favourable:
        changes["gained"] = changes["changed"] & (audited.predicted == decisions.positive)
        changes["lost"] = changes["changed"] & (baseline == decisions.positive)
    counted = {"count": np.ones(audited.n_rows), **changes}
    table = pd.DataFrame({name: groups.totals(rows) for name, rows in counted.items()})
    table, total = table.astype(np.int64), groups.totals(decisions.weight)
    for name, rows in changes.items() if audited.weighted else ():
        table[f"{name}_share"] = divide(groups.totals(decisions.weight * rows), total)
    return table.set_axis(groups.index())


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
        and (not decisions.groups.estimated or can_estimate(audited, criterion))
    ]


def _measured_columns(audited: AuditInputs, bases: Indices | None) -> Iterator[dict[str, NDArray]]:
    """For each class that is compared, the groups' rates and scores with their intervals."""
    decisions = audited.decisions
    rates = [rate for rate in RATES.values() if audited.y is not None or not rate.needs_labels]
    cells = decisions.cells(RateSet("audit", *rates))
    counts = binomial_counts(cells, audited.predicted)
    for label, hits, trials in zip(cells.classes, *counts, strict=True):
        columns: dict[str, NDArray] = {}
        for rate, k, n in zip(rates, hits, trials, strict=True):
            columns |= _estimate(rate.name, divide(k, n), *clopper_pearson(k, n, audited.alpha))
            if rate is SELECTION_RATE and decisions.positive is not None:
                columns |= _impact_ratios(k, n, bases, audited.alpha)
        yield columns | _score_columns(audited, label)


def _estimated_columns(audited: AuditInputs, bases: Indices | None) -> Iterator[dict[str, NDArray]]:
    """The same rates for groups that are known as probabilities, without intervals."""
    rates = estimated_rates(audited)
    for block, selected in enumerate(rates.pop(SELECTION_RATE)):
        columns = {"selection_rate": selected}
        if bases is not None:
            columns["impact_ratio"] = divide(selected, selected[bases].clip(0))
        yield columns | {rate.name: values[block] for rate, values in rates.items()}


def _estimate(name: str, value: NDArray, low: NDArray, high: NDArray) -> dict[str, NDArray]:
    """Three columns; an undefined value has no interval."""
    undefined = np.isnan(value)
    low, high = np.where(undefined, np.nan, low), np.where(undefined, np.nan, high)
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def _impact_ratios(
    hits: NDArray, trials: NDArray, bases: Indices | None, alpha: float
) -> dict[str, NDArray]:
    """Each rate over its base's. The interval gives half of ``alpha`` to each of the two."""
    if bases is None:
        return _estimate("impact_ratio", *np.full((3, len(hits)), np.nan))
    rates = divide(hits, trials)
    low, high = clopper_pearson(hits, trials, alpha / 2)
    ends = divide([low, high], [high[bases], low[bases]])
    ends[:, bases] = 1
    return _estimate("impact_ratio", divide(rates, rates[bases]), *ends)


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
