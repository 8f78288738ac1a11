"""The fairness tables of an audit: groups, gaps and subgroups."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.types import Indices, Mask
from skfairdro.inspection._audit.estimates import both_estimates, can_estimate, estimated_rates
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.score_intervals import mean_and_margin, score_gap_interval
from skfairdro.metrics._cells import Cells, RateCells, divide
from skfairdro.metrics._criteria import (
    CRITERIA,
    ERROR_RATE,
    RATES,
    REGRESSION_CRITERIA,
    SELECTION_RATE,
    Criterion,
    DemographicParity,
    LevelCriterion,
    MeanParity,
    RateSet,
    are_flags,
    counts_errors,
    is_binomial,
    needs_favourable,
)
from skfairdro.metrics._gap_intervals import binomial_counts, gap_interval
from skfairdro.metrics._gaps import group_means, stack_tables
from skfairdro.metrics._intervals import auc_interval, clopper_pearson, mean_interval
from skfairdro.metrics._regression import deviance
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
    cells = decisions.cells(MeanParity() if audited.regression else DemographicParity())
    sizes: dict[str, Any] = {"count": cells.sizes[0, 0], "counted": cells.counted[0, 0]}
    if audited.weighted and not groups.estimated:
        total, squares = (groups.totals(decisions.weight**k) for k in (1, 2))
        sizes["effective_count"] = np.nan_to_num(divide(total**2, squares))

    def table(columns: dict[str, NDArray]) -> pd.DataFrame:
        shown = {name: np.where(audited.withheld, np.nan, each) for name, each in columns.items()}
        return pd.DataFrame(sizes | shown, index=groups.index())

    if audited.regression:
        return table(_mean_columns(audited))
    by_class = (_estimated_columns if groups.estimated else _measured_columns)(audited, bases)
    tables = list(map(table, by_class))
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
    rates = np.where(audited.withheld, -1, cells.values(audited.predicted)[0, 0])
    bases = np.zeros(groups.n_groups, dtype=np.intp)
    for stratum in groups.strata:
        order = np.lexsort(-np.array([rates, cells.large[0, 0], groups.is_reference])[:, stratum])
        bases[stratum] = stratum[order[0]]
    return bases


def gap_table(audited: AuditInputs, bounds: dict[Criterion, float]) -> pd.DataFrame:
    """Every gap that the rows allow, beside the ``bounds`` that the model was trained under."""
    rows = {}
    for criterion in measurable(audited, [*audited.fitted_criteria * audited.regression, *bounds]):
        cells = audited.decisions.cells(criterion)
        row = _gap_columns(audited, "gap", cells)
        row |= {"bound": bounds.get(criterion, np.nan), "coverage": _coverage(audited, cells)}
        if has_direction(audited, criterion):
            against = audited.against_reference.cells(criterion)
            row |= _gap_columns(audited, ONE_SIDED, against)
            row["one_sided_coverage"] = _coverage(audited, against)
        rows[criterion.name] = row
    return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="criterion"))


def _coverage(audited: AuditInputs, cells: Cells) -> float:
    """NaN where the rows that are left out of a rate would show a few people's true outcomes."""
    few = 0 < audited.sizes[audited.withheld].sum() < FEWEST_PEOPLE
    return np.nan if few and (cells.sizes != audited.sizes).any() else cells.coverage


def _gap_columns(audited: AuditInputs, name: str, cells: Cells) -> dict[str, float]:
    """A gap with its interval or, from probabilities, with the two estimates behind it."""
    gap = cells.gap(audited.predicted, audited.decisions.proba)
    columns = {name: gap, f"{name}_low": np.nan, f"{name}_high": np.nan}
    if cells.groups.estimated:
        return columns | {f"{name}_{by}": g for by, g in both_estimates(audited, cells).items()}
    if isinstance(cells, RateCells) and is_binomial(cells.criterion) and not np.isnan(gap):
        ends = gap_interval(cells, audited.predicted, audited.alpha)
        columns[f"{name}_low"], columns[f"{name}_high"] = ends
    elif not isinstance(cells, RateCells) and not np.isnan(gap):
        assert audited.decisions.proba is not None
        ends = score_gap_interval(cells, audited.decisions.proba, gap, audited.alpha)
        columns[f"{name}_low"], columns[f"{name}_high"] = ends
    return columns


def has_direction(audited: AuditInputs, criterion: Criterion) -> bool:
    """Whether there is a reference, and it is known what it means to be worse off than it."""
    known = audited.favourable or counts_errors(criterion)
    return audited.comparison.groups.reference is not None and all(criterion.directions) and known


def subgroup_table(audited: AuditInputs) -> pd.DataFrame | None:
    """The subgroups with the lowest selection rate and the highest error rate."""
    decisions = audited.decisions
    if not decisions.groups.n_groups or audited.regression or audited.too_few:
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


def measurable(audited: AuditInputs, more: Iterable[Criterion]) -> list[Criterion]:
    """Those of the usual criteria and of ``more`` that the rows allow. A name counts once."""
    kinds = (REGRESSION_CRITERIA if audited.regression else {}) | CRITERIA
    criteria = {each.name: each for each in [*(kind() for kind in kinds.values()), *more]}
    return [each for each in criteria.values() if why_not_measured(audited, each) is None]


def why_not_measured(audited: AuditInputs, criterion: Criterion) -> str | None:
    """What the audit lacks for a criterion, if anything."""
    decisions = audited.decisions
    if audited.regression and criterion.on_decisions:
        return "it compares a classifier's decisions, and these are a regressor's predictions"
    if not audited.regression and isinstance(criterion, LevelCriterion):
        return "it compares a regressor's predictions, and these are classes"
    if audited.y is None and criterion.needs_labels:
        return "it needs the true outcomes, y"
    if decisions.proba is None and not criterion.on_decisions:
        return "it needs probabilities"
    if not audited.regression and decisions.positive is None and not criterion.multiclass:
        return "it needs two classes"
    if decisions.positive is not None and not audited.favourable:
        unknown = criterion.needs_pos_label and not are_flags(decisions.classes)
        if unknown or needs_favourable(criterion):
            return "it needs the favourable outcome, pos_label"
    if decisions.groups.estimated and not can_estimate(audited, criterion):
        return "it cannot be estimated from sensitive_proba"
    return None


def _mean_columns(audited: AuditInputs) -> dict[str, NDArray]:
    """Each group's means of a regressor's rows, with intervals unless the groups are estimated."""
    decisions, predicted = audited.decisions, audited.predicted
    if audited.estimated:
        return group_means(decisions, predicted)
    values = {"mean_prediction": predicted}
    if (y := decisions.y) is not None:
        losses = deviance(y, predicted, decisions.link.power)
        values |= {"mean_target": y, "mean_residual": predicted - y, "mean_loss": losses}
    members = list(map(decisions.groups.rows_of, range(decisions.groups.n_groups)))
    columns: dict[str, NDArray] = {}
    for name, each in values.items():
        found = [mean_and_margin(each[r], decisions.weight[r], audited.alpha) for r in members]
        mean, margin = np.transpose(found)
        low = (mean - margin).clip(0 if name == "mean_loss" else -np.inf)
        columns |= _estimate(name, mean, low, mean + margin)
    return columns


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
                columns |= _impact_ratios(k, n, bases, audited.withheld, audited.alpha)
        yield columns | _score_columns(audited, label)


def _estimated_columns(audited: AuditInputs, bases: Indices | None) -> Iterator[dict[str, NDArray]]:
    """The same rates for groups that are known as probabilities, without intervals."""
    rates = estimated_rates(audited)
    for block, selected in enumerate(rates.pop(SELECTION_RATE)):
        columns = {"selection_rate": selected}
        if bases is not None:
            known = np.where(audited.withheld, np.nan, selected.clip(0))
            columns["impact_ratio"] = divide(selected, known[bases])
        yield columns | {rate.name: values[block] for rate, values in rates.items()}


def _estimate(name: str, value: NDArray, low: NDArray, high: NDArray) -> dict[str, NDArray]:
    """Three columns; an undefined value has no interval."""
    undefined = np.isnan(value)
    low, high = np.where(undefined, np.nan, low), np.where(undefined, np.nan, high)
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def _impact_ratios(
    hits: NDArray, trials: NDArray, bases: Indices | None, withheld: Mask, alpha: float
) -> dict[str, NDArray]:
    """Each rate over its base's. The interval gives half of ``alpha`` to each of the two."""
    if bases is None:
        return _estimate("impact_ratio", *np.full((3, len(hits)), np.nan))
    rates = np.where(withheld, np.nan, divide(hits, trials))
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
