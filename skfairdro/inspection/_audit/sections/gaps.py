"""The gap in every criterion, what it leaves out, and its course over the periods."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from skfairdro._data.columns import holds_numbers, numbers
from skfairdro._data.containers import column_at, column_names, table_or_none, take_rows
from skfairdro._data.groups.probabilities import ESTIMATES, group_probabilities
from skfairdro._data.proxies import copying_column
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.text import count_of_rows, percent, some, spoken
from skfairdro._utils.types import Indices
from skfairdro.inspection._audit.checks import TRIFLE, Check
from skfairdro.inspection._audit.claim.claim import Claim
from skfairdro.inspection._audit.data import ReportData, by_attribute
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.layout import Block, tabulate, titled, with_ends
from skfairdro.inspection._audit.phrases import (
    by,
    interval,
    outputs_of,
)
from skfairdro.inspection._audit.requirements import Requirement
from skfairdro.inspection._audit.score_intervals import score_gap_interval
from skfairdro.inspection._audit.section import Audit, Section
from skfairdro.metrics._cells import RateCells
from skfairdro.metrics._comparison import listed
from skfairdro.metrics._criteria import Criterion, is_binomial
from skfairdro.metrics._intervals.gaps import gap_interval
from skfairdro.metrics._intervals.single import Estimate

_RATIO, _FIFTH = "disparate_impact", 0.2
_ESTIMATE = "cross_fitted_gap"
_ROWS_READ = 1000  # in search of a column that repeats the probabilities
_OF_CLASSIFIER = {
    "equal_opportunity": "true positive rate",
    "predictive_equality": "false positive rate",
    "error_parity": "error rate",
    "predictive_parity": "precision",
    "demographic_parity": "selection rate",
    "equalized_odds": "true or false positive rate",
    "disparate_impact": "1 minus ratio of selection rates",
    "loss_parity": "mean log loss",
    "wasserstein": "distribution of scores",
}
_OF_REGRESSOR = {
    "mean_parity": "mean prediction",
    "residual_parity": "mean residual",
    "loss_parity": "mean loss",
    "wasserstein": "distribution of predictions",
}
_Figures = dict[str, Any]


def _compute(audit: Audit) -> dict[str, Any]:
    found = list(map(_compare, audit.inputs.parts, audit.requirements, audit.claims))
    return {
        "gaps": audit.inputs.stacked([table for table, _ in found]),
        "comparisons": [figures for _, figures in found],
        "checks": list(_checks(audit)),
    }


def _checks(audit: Audit) -> Iterator[Check]:
    """By period, each gap that has a bound; or else each attribute's first."""
    periods, several = list(audit.over_time())[1:], len(audit.inputs.parts) > 1
    for part, asked in zip(audit.inputs.parts, audit.requirements, strict=True):
        known = [
            each for each in asked if not part.why_not_measured(each.criterion, each.one_sided)
        ]
        for each in [each for each in known if each.source] or known[:1]:
            name = "one_sided_" * each.one_sided + each.criterion.name
            name += f" by {part.attribute}" * several
            for where, rows in periods:
                estimate = partial(_gap_among, part, each, rows)
                yield Check(name, where, estimate, each.bound, (0.0, each.bound * (1 + TRIFLE)))


def _gap_among(audited: AuditInputs, asked: Requirement, rows: Indices, alpha: float) -> Estimate:
    found = _gap(replace(audited.take(rows), alpha=alpha), asked.criterion, asked.one_sided)
    return found["gap"], found["gap_low"], found["gap_high"]


def _compare(
    audited: AuditInputs, asked: list[Requirement], claim: Claim
) -> tuple[pd.DataFrame, _Figures]:
    """Every gap that the rows allow, on the side on which it is judged; and the findings' figures.

    The model's bound and the fit's estimate stand only beside the very gap that they are on.
    """
    bounds = claim.bounds if claim.recognised else {}
    bounded_side = bool(bounds) and claim.comparison.reference is not None
    judged = {each.criterion.name: each.one_sided for each in asked}
    fitted = {criterion: {"bound": bound} for criterion, bound in bounds.items()}
    for criterion in fitted.keys() & claim.estimates:
        fitted[criterion].update(zip(with_ends(_ESTIMATE), claim.estimates[criterion], strict=True))
    rows = {}
    for criterion in audited.measurable(bounds):
        side = audited.is_one_sided(criterion) and judged.get(criterion.name, True)
        own = fitted.get(criterion, {}) if side == bounded_side else {}
        rows[criterion.name] = _gap(audited, criterion, side) | {"bound": np.nan} | own
    table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="criterion"))
    return table, {
        "left_out": some(audited.decisions.cells(audited.outputs.usual).left_out(), "; "),
        "ungrouped": audited.n_ungrouped,
        "copied": _copied_input(audited) if audited.estimated else None,
    }


def _gap(audited: AuditInputs, criterion: Criterion, one_sided: bool) -> _Figures:
    """A gap with its interval or, from probabilities, with the two estimates behind it."""
    cells, proba = audited.compared(one_sided).cells(criterion), audited.decisions.proba
    gap, ends, estimates = cells.gap(audited.predicted, proba), (np.nan, np.nan), {}
    if audited.estimated:
        values = cells.values(audited.predicted, proba)
        # With one estimate's values in the place of both, the larger of the two gaps is its own.
        for name, stratum in zip(ESTIMATES, cells.groups.strata, strict=True):
            own = cells.spreads(np.tile(values[..., stratum], 2)).max()
            estimates[f"gap_{name}"] = float(own) if cells.defined else np.nan
    elif isinstance(cells, RateCells):
        if is_binomial(cells.criterion) and not np.isnan(gap):
            ends = gap_interval(cells, audited.predicted, audited.alpha)
    elif proba is not None and not np.isnan(gap):
        ends = score_gap_interval(cells, proba, gap, audited.alpha)
    # The rows that are left out of a rate could show a few people's true outcomes.
    few = 0 < audited.headcounts[audited.withheld].sum() < FEWEST_PEOPLE
    coverage = np.nan if few and (cells.sizes != audited.sizes).any() else cells.coverage
    found = dict(zip(with_ends("gap"), (gap, *ends), strict=True))
    return found | estimates | {"one_sided": one_sided, "coverage": coverage}


def _copied_input(audited: AuditInputs) -> Hashable | None:
    """A column of X that repeats the probability of some group, if there is one."""
    if audited.X is None or (table := table_or_none(audited.X)) is None:
        return None
    rows = np.arange(0, audited.n_rows, audited.n_rows // _ROWS_READ + 1)
    table, proba = take_rows(table, rows), group_probabilities(audited.decisions.groups)[rows]
    if sparse.issparse(table):
        return copying_column(table, proba)
    columns = {j: column_at(table, j) for j in range(table.shape[1])}
    numeric = pd.DataFrame(
        {j: numbers(c, j) for j, c in columns.items() if holds_numbers(c) and c.dtype.kind != "c"}
    )
    found = None if numeric.empty else copying_column(numeric.to_numpy(), proba)
    return None if found is None else column_names(table)[numeric.columns[found]]


def _findings(report: ReportData) -> Iterator[str]:
    settings = report.settings
    if controls := settings["control_features"]:
        yield (
            f"Groups are compared only within each stratum of {listed(controls)}, and a gap is the "
            "largest in any stratum. Differences between the strata are not judged."
        )
    if settings["estimated"]:
        yield (
            "Groups are known only as probabilities, so every figure by group is an estimate, made "
            "in two ways: weighted and linear. Neither bounds the true gap, which can be larger "
            "than both. Inputs that track the probabilities within a group, as a postcode does, "
            "weaken both: a model that reads them can look fair here and not be."
        )
    figures = report.details["comparisons"]
    for (name, alone), found in zip(by_attribute(report), figures, strict=True):
        yield from (by(name, each) for each in [*_four_fifths(alone), *_left_out(found)])


def _four_fifths(report: ReportData) -> Iterator[str]:
    """That the rule is clearly broken, if no verdict is about it."""
    gaps, verdicts = report.gaps, report.verdicts
    assert gaps is not None and verdicts is not None
    ratios = verdicts[verdicts.index.get_level_values("criterion") == _RATIO]
    if (
        _RATIO in gaps.index
        and gaps["gap_low"][_RATIO] > _FIFTH
        and _FIFTH not in set(ratios["bound"])
    ):
        ratio, high, low = (1 - gaps[name][_RATIO] for name in with_ends("gap"))
        yield (
            f"The lowest impact ratio is {ratio:.3f}, which fails the four-fifths rule "
            f"({percent(report.settings['confidence'])} interval {interval(low, high)})."
        )


def _left_out(found: _Figures) -> Iterator[str]:
    if found["copied"] is not None:
        yield f"Column “{found['copied']}” of X repeats them, so do not rely on either estimate."
    if found["left_out"]:
        yield f"Too small to count in the gaps: {found['left_out']}."
    if found["ungrouped"]:
        yield f"Left out of all groups for a missing value: {count_of_rows(found['ungrouped'])}."


def _show(report: ReportData) -> Iterator[Block]:
    if (gaps := report.gaps) is None:
        return
    outputs, estimated = outputs_of(report.settings), report.settings["estimated"]
    meanings, labels = _OF_REGRESSOR if outputs.scaled else _OF_CLASSIFIER, []
    for key, side in gaps["one_sided"].items():
        attribute, name = key if report.settings["by_attribute"] else (None, key)
        title = f"{spoken(name)} ({meanings[name]})" if name in meanings else name
        labels.append(titled("one-sided " * side + title, attribute))
    values = [f"gap_{name}" for name in ESTIMATES] if estimated else ["gap"]
    columns = [*values, "bound", _ESTIMATE, *["coverage"] * bool((gaps["coverage"] != 1).any())]
    table = tabulate(gaps, "criterion", labels, columns, outputs, by_row=True)
    yield Block("Gaps" + " (estimates)" * estimated, [" ".join(_notes(report, gaps))], [table])


def _notes(report: ReportData, gaps: pd.DataFrame) -> Iterator[str]:
    settings = report.settings
    yield (
        "A gap is the distance between the two groups furthest apart"
        f"{' in any one stratum' * bool(settings['control_features'])}, and 0 is equal treatment. "
        "Closing one gap often widens another."
    )
    if gaps["one_sided"].any():
        than = "than the reference group"
        how = f"is worse off {than}" if settings["regression"] else f"has more error or loss {than}"
        if settings["favourable"]:
            how = f"gets the favourable decision less often, or {how}"
        yield f"A one-sided gap is the most by which a group {how}."
    if gaps["bound"].notna().any():
        yield "A bound here is one that the model was fitted under."
    if _ESTIMATE in gaps and gaps[_ESTIMATE].notna().any():
        yield (
            "The fit's estimate is of the gap for new people. It comes from the training rows, "
            "with an approximate 95% interval, and is no guarantee."
        )
    if (gaps["coverage"] != 1).any():
        unweighted = ", unweighted" * settings["weighted"]
        yield f"Coverage is the share of the relevant rows that the gap counts{unweighted}."
    if settings["estimated"]:
        yield "These are estimates. Neither bounds the true gap, from above or from below."


SECTION = Section(_compute, lambda audit: bool(audit.inputs.parts), findings=_findings, show=_show)
