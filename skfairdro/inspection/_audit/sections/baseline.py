"""How the audited decisions differ from a baseline's, at the same selection rate first."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.types import Array
from skfairdro.inspection._audit.data import ReportData
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.judge import doubt_about_rows, verdict_table
from skfairdro.inspection._audit.layout import (
    Block,
    Cell,
    TextTable,
    group_heading,
    shorten,
    tabulate,
    titled,
    titles_by_attribute,
    with_ends,
)
from skfairdro.inspection._audit.phrases import measure_title, outcome, outputs_of
from skfairdro.inspection._audit.section import Audit, Section
from skfairdro.inspection._audit.sections.overview import describe_cut_off, find_cut_off
from skfairdro.inspection._audit.sections.verdicts import (
    runs,
    value_heading,
    verdict_lines,
)
from skfairdro.metrics._cells import divide
from skfairdro.metrics._criteria import Criterion
from skfairdro.metrics._intervals.single import rate_interval
from skfairdro.metrics._swaps import swap_sides

_SAME_RATE, _OWN_CUT_OFF = "same rate", "own cut-off"
_PREFIXES = {_SAME_RATE: "matched_", _OWN_CUT_OFF: ""}  # of the report's tables
_FAR_POINTS, _FAR_FACTOR = 0.05, 1.5
_NEAR_RATE = 0.001
_MOST_FIGURES = 3  # on the first page
_FEW_TIED = 0.02  # of the rows
_SIDES = {"outcome_in": "those swapped in", "outcome_out": "those swapped out"}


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
        differ[case] = audited.mean(audited.predicted != other.predicted)
        overall = [_beside(part, other) for part in audited.parts or [audited]]
        found[f"{_PREFIXES[case]}baseline"] = audited.stacked(overall)
        if audited.parts:
            verdicts[case] = verdict_table(other, requirements, doubt)
        if audited.parts and not audited.estimated:
            changes = [_changes(part, other.predicted) for part in audited.parts]
            found[f"{_PREFIXES[case]}changes"] = audited.stacked(changes, of_groups=True)
    return found | {
        "baseline_verdicts": pd.concat(verdicts, names=["cut_off"]) if verdicts else None,
        "against_baseline": {
            "differ": differ,
            "swaps": _swaps(audited, (baseline.matched or baseline.own).predicted, slice(None)),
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
        for each in (audited.measurable() if audited.parts else ())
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
    table = table.join(pd.DataFrame([_swaps(audited, baseline, rows) for rows in audited.members]))
    if audited.withheld.any():  # whole numbers have no NaN
        table = table.astype(dict.fromkeys(changes, "Int64"))
        table.loc[audited.withheld, table.columns[1:]] = np.nan
    return table.set_axis(groups.index())


def _swaps(audited: AuditInputs, baseline: Array, rows: Any) -> dict[str, float]:
    """How often the positive class was the true outcome, for those swapped in and out of it."""
    decisions, found = audited.decisions, dict[str, float]()
    if decisions.y is None or decisions.positive is None:
        return found
    now, before, good = (
        v[rows] == decisions.positive for v in (audited.predicted, baseline, decisions.y)
    )
    weight, people = decisions.weight[rows], audited.people(rows)
    for name, side in zip(_SIDES, swap_sides(now, before), strict=True):
        own, rate = None if people is None else people[side], (np.nan, np.nan, np.nan)
        if (side.sum() if own is None else len(set(own))) >= FEWEST_PEOPLE:
            rate = rate_interval(good[side], weight[side], audited.alpha, own)
        found |= zip(with_ends(name), rate, strict=True)
    return found


def _rates(table: pd.DataFrame) -> tuple[float, float]:
    """The selection rates of the model and of the baseline."""
    return tuple(table[table.index.get_level_values("measure") == "selection_rate"].iloc[0, :2])


def _far_apart(rate: float, other: float) -> bool:
    """Whether two selection rates differ by over 5 points, or by half in the rarer outcome."""
    low, high = sorted([rate, other] if rate + other < 1 else [1 - rate, 1 - other])
    return bool(high - low > _FAR_POINTS or high > _FAR_FACTOR * low)


def _gain_and_cost(report: ReportData, case: str) -> Iterator[str]:
    """The baseline's worst figures, to set beside the verdicts, and the accuracy of both."""
    table = report.baseline_verdicts
    worst = [
        verdict_lines(run, report.settings, 1)[0]
        for (own, *_), run in (() if table is None or table.empty else runs(table))
        if own == case
    ]
    if figures := [
        f"{line.measure} is {line.value} for {line.protected} against {line.reference}"
        + f" in {line.attribute}" * report.settings["by_attribute"]
        for line in worst
        if line.value != "-"
    ]:
        yield f"The baseline's {'; its '.join(figures[:_MOST_FIGURES])}."
    overall: Any = getattr(report, f"{_PREFIXES[case]}baseline")
    if len(found := overall[overall.index.get_level_values("measure") == "accuracy"]):
        ours, theirs = found.iloc[0, :2]
        yield f"The model's accuracy is {ours:.1%}, and the baseline's is {theirs:.1%}."


def _findings(report: ReportData) -> Iterator[str]:
    """The decisions that differ in all, what that gains and costs, and who is swapped."""
    settings, details = report.settings, report.details["against_baseline"]
    if settings["regression"]:
        return
    case, where = _OWN_CUT_OFF, ""
    if report.matched_baseline is not None:
        case, where = _SAME_RATE, " at the same selection rate"
        ours, moved = _rates(report.matched_baseline)
        if abs(ours - moved) > _NEAR_RATE:
            where = f" at the nearest selection rate that the weights allow ({moved:.1%})"
    found = [f"Against the baseline{where}, {details['differ'][case]:.1%} of the decisions differ."]
    found += _gain_and_cost(report, case)
    swaps = details["swaps"]
    if sides := [
        f"{swaps[name]:.1%} ({swaps[f'{name}_low']:.1%} to {swaps[f'{name}_high']:.1%}) of {who}"
        for name, who in _SIDES.items()
        if not np.isnan(swaps.get(name, np.nan))
    ]:
        true = outcome(settings["pos_label"], settings["outcome_names"])
        found.append(f"The true outcome was {true} for {', and for '.join(sides)}.")
    if details["tied"] > _FEW_TIED:
        found.append(
            f"No cut-off gives the baseline that rate, so a lot divides the {details['tied']:.0%} "
            "of the rows that have the same score there."
        )
    if report.matched_baseline is None and settings["pos_label"] is not None:
        found.append("It has no cut-off to move, so it is not compared at the same selection rate.")
    yield " ".join(found)


def _show(report: ReportData) -> Iterator[Block]:
    if report.baseline is None:
        return
    notes, tables = _verdicts(report)
    outputs, matched = outputs_of(report.settings), report.matched_baseline
    overall, name = report.baseline, "changes" if matched is None else "matched_changes"
    if matched is not None:
        cases = {_SAME_RATE: matched, _OWN_CUT_OFF: overall}
        columns = {f"baseline, {case}": each["baseline"].array for case, each in cases.items()}
        overall = overall[["audited"]].assign(**columns)
    overall = overall.assign(title=list(_measure_titles(report, overall.index)))
    overall = overall.dropna(subset="title").drop_duplicates("title").set_index("title")
    tables.append(tabulate(overall, "measure", overall.index, overall, outputs, by_row=True))
    if (changes := getattr(report, name)) is not None:
        shown = [each for each in changes if not each.endswith(("_low", "_high"))]
        shown = [each for each in shown if "changed" not in each or "gained" not in changes]
        changes = changes.assign(title=titles_by_attribute(report, name))
        changes, cut = shorten(changes, shown[1], name)
        tables.append(
            tabulate(changes, group_heading(changes.index), changes["title"], shown, outputs)
        )
        notes += cut
    yield Block("Against the baseline", [" ".join(_opening(report)), *notes], tables)


def _measure_titles(report: ReportData, index: pd.Index) -> Iterator[str | None]:
    """None for a gap that is also there on one side. Only a gap's title names its attribute."""
    for key in index:
        attribute, name = key if report.settings["by_attribute"] else (None, key)
        title, one_sided = measure_title(name), f"one_sided_{name}"
        if (one_sided if attribute is None else (attribute, one_sided)) in index:
            yield None
        else:
            yield titled(title, attribute) if title.endswith(" gap") else title


def _opening(report: ReportData) -> Iterator[str]:
    settings, matched = report.settings, report.matched_baseline is not None
    yield "The model and the baseline are compared on the same rows."
    if matched:
        yield (
            "A cut-off alone moves accuracy and gaps, so the baseline is shown twice: with its "
            "cut-off moved until it has the model's selection rate, and as its predict decides."
        )
        if cut_off := report.details.get("against_baseline", {}).get("cut_off"):
            yield describe_cut_off(cut_off, settings)
    if settings["pos_label"] is not None and _far_apart(*_rates(report.baseline)):
        yield (
            "At its own cut-off the two selection rates are far apart, so accuracies and gaps "
            "there do not show which is better or fairer."
        )
        if matched:
            yield "If you deploy another cut-off, pass the baseline in a FixedThresholdClassifier."
    if settings["estimated"]:
        yield "Each gap is the larger of its two estimates."
    if (changes := report.changes) is None:
        return
    if "gained" in changes:
        decision = outcome(settings["pos_label"], settings["label_names"])
        where = " at the same rate" * matched
        yield f"“Gained” and “lost” count those swapped in and out of {decision}{where}."
    if "outcome_in" in changes:
        true = outcome(settings["pos_label"], settings["outcome_names"])
        yield (
            f"“Outcome in” and “outcome out” are the shares of those swapped in and out whose true "
            f"outcome was {true}, where they are at least {FEWEST_PEOPLE}."
        )
    if "changed_share" in changes:
        yield "Counts are of rows, and shares are of the group's weight."


def _verdicts(report: ReportData) -> tuple[list[str], list[TextTable]]:
    """The notes on the baseline's verdicts and their table, if there are any."""
    if report.baseline_verdicts is None or report.baseline_verdicts.empty:
        return [], []
    matched, lines, rows = report.matched_baseline is not None, [], []
    for (case, *_), run in runs(report.baseline_verdicts):
        for line in verdict_lines(run, report.settings):
            groups = f": {line.protected} against {line.reference}" * (len(run) > 1)
            label = line.measure + f", {case}" * matched + groups
            label = titled(label, line.attribute if report.settings["by_attribute"] else None)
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
