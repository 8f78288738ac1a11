"""How the audited decisions differ from a baseline's, at the same selection rate first."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._utils.text import percent, spoken
from skfairdro._utils.types import Array
from skfairdro.inspection._audit.data import ReportData, by_attribute
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.judge import doubt_about_rows, verdict_table
from skfairdro.inspection._audit.layout import (
    Block,
    Cell,
    TextTable,
    group_heading,
    group_titles,
    shorten,
    tabulate,
    titled,
)
from skfairdro.inspection._audit.phrases import amount, measure_title, outputs_of, term
from skfairdro.inspection._audit.section import Audit, Section
from skfairdro.inspection._audit.sections.overview import describe_cut_off, find_cut_off
from skfairdro.inspection._audit.sections.verdicts import (
    runs,
    tally,
    value_heading,
    verdict_line,
    verdict_lines,
)
from skfairdro.metrics._cells import divide
from skfairdro.metrics._criteria import Criterion

_SAME_RATE, _OWN_CUT_OFF = "same rate", "own cut-off"
_PREFIXES = {_SAME_RATE: "matched_", _OWN_CUT_OFF: ""}  # of the report's tables
_FAR_POINTS, _FAR_FACTOR = 0.05, 1.5
_NEAR_RATE = 0.001
_FEW_TIED = 0.02  # of the rows
_NOT_COMPARABLE = "so their accuracies and gaps do not show which is better or fairer"
_VERBS = {"pass": "passes", "fail": "fails", "inconclusive": "is inconclusive"}


def _compute(audit: Audit) -> dict[str, Any]:
    audited, baseline = audit.inputs, audit.baseline
    assert baseline is not None
    doubt = doubt_about_rows(baseline.dependence)
    if audit.seen or baseline.seen:  # rows that the audited model has seen may be its own too
        doubt = "The baseline may have seen these rows."
    requirements = [
        [each for each in asked if _is_defined(baseline.own, each.criterion)]
        for asked in audit.requirements
    ]
    found: dict[str, Any] = {}
    verdicts, differ = {}, {}
    for case, other in {_SAME_RATE: baseline.matched, _OWN_CUT_OFF: baseline.own}.items():
        if other is None:
            continue
        verdicts[case] = verdict_table(other, requirements, doubt)
        differ[case] = audited.mean(audited.predicted != other.predicted)
        overall = [_beside(part, other) for part in audited.parts]
        found[f"{_PREFIXES[case]}baseline"] = audited.stacked(overall)
        if not audited.estimated:
            changes = [_changes(part, other.predicted) for part in audited.parts]
            found[f"{_PREFIXES[case]}changes"] = audited.stacked(changes, of_groups=True)
    return found | {
        "baseline_verdicts": pd.concat(verdicts, names=["cut_off"]),
        "against_baseline": {
            "criteria": [each.name for each in (*audited.fitted_criteria, audited.outputs.usual)],
            "differ": differ,
            "tied": baseline.tied,
            "cut_off": baseline.matched and find_cut_off(baseline.own),
        },
    }


def _is_defined(baseline: AuditInputs, criterion: Criterion) -> bool:
    return baseline.has_loss or criterion.name != "loss_parity"


def _beside(audited: AuditInputs, other: AuditInputs) -> pd.DataFrame:
    """The accuracy and the gaps of both sets of decisions, side by side."""
    both, theirs = (audited.predicted, other.predicted), other.overall()
    rows = {name: [value, theirs[name]] for name, value in audited.overall().items()}
    criteria = [
        each
        for each in audited.measurable()
        if (each.on_decisions or audited.regression) and _is_defined(other, each)
    ]
    for one_sided in (False, True):
        for criterion in filter(audited.is_one_sided, criteria) if one_sided else criteria:
            cells, name = audited.compared(one_sided).cells(criterion), criterion.name
            rows["one_sided_" * one_sided + name] = [cells.gap(v, v[:, None]) for v in both]
    overall = pd.DataFrame.from_dict(rows, orient="index", columns=["audited", "baseline"])
    overall["change"] = overall["audited"] - overall["baseline"]
    return overall.rename_axis("measure")


def _changes(audited: AuditInputs, baseline: Array) -> pd.DataFrame:
    """By group, the decisions that differ from the baseline's: in rows, and by weight."""
    decisions, groups = audited.decisions, audited.decisions.groups
    changes = {} if audited.regression else {"changed": audited.predicted != baseline}
    if audited.favourable:
        changes["gained"] = changes["changed"] & (audited.predicted == decisions.positive)
        changes["lost"] = changes["changed"] & (baseline == decisions.positive)
    counts = {name: groups.totals(rows).astype(np.int64) for name, rows in changes.items()}
    table, total = pd.DataFrame({"count": audited.sizes} | counts), groups.totals(decisions.weight)
    means = {f"{name}_share": rows for name, rows in changes.items() if audited.weighted}
    if audited.regression:
        moves = audited.predicted - baseline
        means = {"mean_change": moves, "mean_absolute_change": np.abs(moves)}
    for name, values in means.items():
        table[name] = divide(groups.totals(decisions.weight * values), total)
    if audited.withheld.any():  # whole numbers have no NaN
        table = table.astype(dict.fromkeys(changes, "Int64"))
        table.loc[audited.withheld, table.columns[1:]] = np.nan
    return table.set_axis(groups.index())


def _rates(table: pd.DataFrame) -> tuple[float, float]:
    """The selection rates of the model and of the baseline."""
    return tuple(table[table.index.get_level_values("measure") == "selection_rate"].iloc[0, :2])


def _far_apart(rate: float, other: float) -> bool:
    """Whether two selection rates differ by over 5 points, or by half in the rarer outcome."""
    low, high = sorted([rate, other] if rate + other < 1 else [1 - rate, 1 - other])
    return bool(high - low > _FAR_POINTS or high > _FAR_FACTOR * low)


def _findings(report: ReportData) -> Iterator[str]:
    as_it_decides, details = _differences(report, _OWN_CUT_OFF), report.details["against_baseline"]
    if report.settings["pos_label"] is None:
        yield f"Against the baseline, {as_it_decides}"
        yield from _judged(report, _OWN_CUT_OFF, "The baseline")
        return
    ours, theirs = _rates(report.baseline)
    rate, far = f"a selection rate of {theirs:.1%}", _far_apart(ours, theirs)
    if report.matched_baseline is None:
        warning = f" The model's rate of {ours:.1%} is far from it, {_NOT_COMPARABLE}."
        yield (
            f"Against the baseline, which has {rate}, {as_it_decides} The baseline has no cut-off "
            f"to move, so it is not compared at the same selection rate.{warning * far}"
        )
        yield from _judged(report, _OWN_CUT_OFF, "The baseline")
        return
    where, moved = "the same selection rate", _rates(report.matched_baseline)[1]
    if abs(ours - moved) > _NEAR_RATE:
        where = f"the nearest selection rate that the weights allow ({moved:.1%})"
    lot = (
        f" No cut-off gives the baseline that rate, so a lot divides the {details['tied']:.0%} of "
        "the rows that have the same score there."
    ) * (details["tied"] > _FEW_TIED)
    yield f"Against the baseline at {where}, {_differences(report, _SAME_RATE)}{lot}"
    yield from _judged(report, _SAME_RATE, "At that rate, the baseline")
    cut_off = describe_cut_off(details["cut_off"], report.settings)
    own = f"The baseline's own decisions are those of its predict. {cut_off}"
    yield (
        f"Against the baseline at its own cut-off, the selection rates are far apart: {theirs:.1%} "
        f"for the baseline and {ours:.1%} for the model, {_NOT_COMPARABLE}. Go by the comparison "
        f"at the same rate. {own} If you deploy another cut-off, pass the baseline in a "
        "FixedThresholdClassifier."
        if far
        else f"Against the baseline at its own cut-off ({rate}), {as_it_decides} {own}"
    )
    yield from _judged(report, _OWN_CUT_OFF, "At its own cut-off, the baseline")


def _differences(report: ReportData, case: str) -> str:
    """The accuracy and, for each attribute, the gap that the model bounds or else the usual one."""
    outputs, details = outputs_of(report.settings), report.details["against_baseline"]
    gaps, prefix = "", _PREFIXES[case]
    for attribute, alone in by_attribute(report):
        table = getattr(alone, f"{prefix}baseline")
        row = next(
            r for c in details["criteria"] for r in (f"one_sided_{c}", c) if r in table.index
        )
        after, before, change = table.loc[row]
        gap = spoken(row).replace("one sided", "one-sided") + " gap"
        if row.endswith("disparate_impact"):
            gap = gap.replace("disparate impact gap", "impact ratio")
            before, after = 1 - before, 1 - after
        if not np.isnan(change):
            gap = "estimated " * report.settings["estimated"] + gap
            by = "" if attribute is None else f" by “{attribute}”"
            gaps += f" The {gap}{by} goes from {outputs.gap(before)} to {outputs.gap(after)}."
    if outputs.scaled:
        name = "rmse" if "rmse" in table.index else outputs.level
        after, before, _ = table.loc[name]
        return f"the {term(name)} goes from {amount(before)} to {amount(after)}.{gaps}"
    differ = f"{details['differ'][case]:.1%} of the decisions differ.{gaps}"
    if "accuracy" not in table.index:
        return differ
    after, before, _ = table.loc["accuracy"]
    return f"accuracy goes from {before:.1%} to {after:.1%} and {differ}"


def _judged(report: ReportData, case: str, subject: str) -> list[str]:
    """The baseline's verdicts at one cut-off, as one finding; none without a bound."""
    settings, found = report.settings, []
    assert report.baseline_verdicts is not None
    for (cut_off, attribute, _), rows in runs(report.baseline_verdicts.dropna(subset="verdict")):
        if cut_off == case and rows["gap"].notna().any():
            line, several = verdict_line(rows.iloc[0], settings), len(rows) > 1
            span = f" ({percent(settings['confidence'])} interval {line.span})" * bool(line.span)
            by = f" by “{attribute}”" * settings["by_attribute"]
            by += f" (of its groups, {tally(rows)})" * several
            of = f" for “{line.protected}”" * several
            value = f": its {line.measure}{of} is {line.value}{span}, and must be {line.bound}"
            shown = value * (line.value != "-")
            found.append(f"{_VERBS[line.verdict]}{by}{shown}. {line.note}".rstrip())
    return [f"{subject} {' It '.join(found)}"] if found else []


def _show(report: ReportData) -> Iterator[Block]:
    for attribute, alone in () if report.baseline is None else by_attribute(report):
        notes, tables = _verdicts(alone)
        overall, changes, outputs = alone.baseline, alone.changes, outputs_of(alone.settings)
        assert overall is not None
        if (matched := alone.matched_baseline) is not None:
            overall = _both_cut_offs(matched, overall, "audited", ["baseline"])
            if changes is not None:
                shown = [name for name in changes.columns[1:] if "changed" not in name]
                shown = shown or list(changes)[1:]
                changes = _both_cut_offs(alone.matched_changes, changes, "count", shown)
        labels = list(map(measure_title, overall.index))
        tables.append(tabulate(overall, "measure", labels, overall, outputs, by_row=True))
        if changes is not None:
            changes, cut = shorten(changes, changes.columns[1], "changes")
            corner, labels = group_heading(changes.index), group_titles(changes.index)
            tables.append(tabulate(changes, corner, labels, changes, outputs))
            notes += cut
        opening = " ".join(_opening(alone))
        yield Block(titled("Against the baseline", attribute), [opening, *notes], tables)


def _opening(report: ReportData) -> Iterator[str]:
    yield "The model and the baseline are compared on the same rows."
    if report.matched_baseline is not None:
        yield (
            "A cut-off alone moves accuracy and gaps, so the baseline is shown twice: with its "
            "cut-off moved until it has the model's selection rate, and at its own cut-off."
        )
        if _far_apart(*_rates(report.baseline)):
            yield "The two selection rates are far apart there, so go by “same rate”."
    if report.changes is None:
        yield "Each gap is the larger of its two estimates."
        return
    if "gained" in report.changes:
        yield "“Gained” and “lost” count favourable outcomes."
    if "changed_share" in report.changes:
        yield "Counts are of rows, and shares are of the group's weight."


def _both_cut_offs(
    matched: pd.DataFrame, own: pd.DataFrame, shared: str, names: list[str]
) -> pd.DataFrame:
    cases = {_SAME_RATE: matched, _OWN_CUT_OFF: own}
    return own[[shared]].assign(
        **{f"{n}, {case}": table[n].array for case, table in cases.items() for n in names}
    )


def _verdicts(report: ReportData) -> tuple[list[str], list[TextTable]]:
    """The notes on the baseline's verdicts and their table, if there are any."""
    if report.baseline_verdicts is None or report.baseline_verdicts.empty:
        return [], []
    matched, lines, rows = report.matched_baseline is not None, [], []
    for (case, *_), run in runs(report.baseline_verdicts):
        for line in verdict_lines(run, report.settings):
            groups = f": {line.protected} against {line.reference}" * (len(run) > 1)
            label = line.measure + f", {case}" * matched + groups
            rows.append([label, Cell(line.value, line.span), line.bound, line.verdict or "-"])
            lines.append(line)
    note = (
        "The baseline is judged by the same bounds as the model, on the assumption that it has not "
        "seen these rows."
    ) + " Its intervals at the same rate take the moved cut-off as fixed." * matched
    remarks = dict.fromkeys(text for line in lines for text in (line.note, line.closing) if text)
    headings = ["baseline", value_heading(lines, report.settings), "bound", "verdict"]
    return [note, *remarks], [TextTable.of(headings, rows)]


def _applies(audit: Audit) -> bool:
    return audit.baseline is not None and not audit.inputs.too_few


SECTION = Section(_compute, _applies, findings=_findings, show=_show)
