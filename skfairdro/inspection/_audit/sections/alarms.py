"""The checks in words: a line for each beside the verdicts, and their course over the periods."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._utils.text import some
from skfairdro.inspection._audit.checks import ALL_ROWS, TRIFLE
from skfairdro.inspection._audit.data import ReportData
from skfairdro.inspection._audit.layout import AlarmLine, Block, Cell, TextTable, Trend, with_ends
from skfairdro.inspection._audit.phrases import figure, measure_title, outcome, outputs_of
from skfairdro.inspection._audit.section import Section
from skfairdro.inspection._audit.sections.calibration import JUDGED

_ORDER = ["calibration", "selection_rate", "score_drift", "monotone"]
_NEEDS = {
    "calibration": "calibration, which needs y and probabilities",
    "score_drift": "the drift of the score, which needs scores, and reference or period",
}


def _measure(name: str) -> str:
    what, by, attribute = name.partition(" by ")
    return f"{'monotone columns' if what == 'monotone' else measure_title(what)}{by}{attribute}"


def _title(name: str) -> str:
    return _measure(name)[0].upper() + _measure(name)[1:]


def _figure(report: ReportData, row: pd.Series) -> str:
    """A check's value and interval, beside what was expected."""
    outputs = outputs_of(report.settings)
    show = outputs.mean if row.name in ("calibration", "selection_rate") else outputs.gap
    show = figure if row.name == "score_drift" else show
    value, low, high, expected = map(show, row[[*with_ends("value"), "expected"]])
    found = f"{value} ({low} to {high})"
    if row.name == "calibration":
        return f"predicted {expected}, observed {found}"
    if row.name == "selection_rate":
        return f"{found}, where {expected} was asked for"
    if row.name == "score_drift":
        return f"{found}, where {TRIFLE:g} is tolerated"
    ratio = " (1 minus the ratio)" * ("disparate_impact" in row.name)
    return f"the {_measure(row.name)}{ratio} is {found}, against a bound of {row['expected']:g}"


def _opening(report: ReportData, name: str) -> str:
    """What a check is about, as words that its figure over all the rows can follow."""
    settings = report.settings
    if name == "calibration":
        about = outcome(settings["pos_label"], settings["outcome_names"])
        about = "the class that is predicted" if settings["pos_label"] is None else about
        return JUDGED[report.details["risk"]] + f", for {about}" * (not settings["regression"])
    if name == "selection_rate":
        return f"The share with {outcome(report.details['selected'], settings['label_names'])}"
    return f"The KS distance from the scores of the {report.details['drift_from']}"


def _worst(raised: pd.DataFrame) -> pd.Series:
    """The alarm whose interval lies furthest from what is tolerated."""
    under = raised["tolerated_low"] - raised["value_high"]
    return raised.iloc[np.maximum(under, raised["value_low"] - raised["tolerated_high"]).argmax()]


def _sentences(report: ReportData, name: str, rows: pd.DataFrame) -> Iterator[str]:
    """The figure of all the rows. Unless that is an alarm itself, the worst of each scope too."""
    whole, counted, quiet = rows[rows["scope"] == ALL_ROWS], [], []
    yield _opening(report, name) + (f": {_figure(report, whole.iloc[0])}." if len(whole) else ".")
    for scope, part in rows[rows["scope"] != ALL_ROWS].groupby("scope"):
        raised = part[part["alarm"]]
        many = f"{len(raised):,} of {len(part):,} {scope}s"
        if raised.empty or whole["alarm"].any():
            if scope != "scores":
                counted += [many] * bool(len(raised))
                quiet += [scope] * raised.empty
            continue
        worst, which = _worst(raised), "most clearly" if len(raised) > 1 else "namely"
        where = f"in {many}, {which} “{worst['subject']}”"
        where = f"for {worst['subject']}" if scope == "scores" else where
        yield f"It is off {where}: {_figure(report, worst)}."
    if counted:
        yield f"It is also off in {' and in '.join(counted)}."
    if quiet:
        yield f"No {' or '.join(quiet)} raises an alarm."
    if name == "calibration" and report.details["risk"] == "fair" and rows["alarm"].any():
        yield "A bound moves the scores, so do not read them as risks."


def _of_gaps(report: ReportData, rows: pd.DataFrame) -> str:
    if (raised := rows[rows["alarm"]]).empty:
        return "In no period is a gap clearly above its bound."
    worst, many = _worst(raised), [each["subject"].nunique() for each in (raised, rows)]
    return (
        f"A gap is clearly above its bound in {many[0]} of {many[1]} periods. In "
        f"“{worst['subject']}”, {_figure(report, worst)}."
    )


def _of_monotone(report: ReportData, rows: pd.DataFrame) -> str:
    if not rows["alarm"].any():
        names, unproved = (
            some(f"“{name}”" for name in each)
            for each in (rows["subject"], report.details["unproved"])
        )
        doubt = f" That of {unproved} is not proved." * bool(unproved)
        return f"No trial broke the declared sign of {names}.{doubt}"
    broken = (
        f"“{row.subject}” in {row.value:.1%} ({row.value_low:.1%} to {row.value_high:.1%})"
        for row in rows[rows["alarm"]].sort_values("value", ascending=False).itertuples()
    )
    return f"The score moves against the declared sign of {some(broken, most=3)} of the rows tried."


def _lines(report: ReportData) -> Iterator[AlarmLine]:
    assert report.checks is not None
    table = report.checks.dropna(subset=["expected", "value"])
    for name in (each for each in _ORDER if each in table.index):
        rows = table.loc[[name]]
        said = (
            [_of_monotone(report, rows)] if name == "monotone" else _sentences(report, name, rows)
        )
        yield AlarmLine(_title(name), " ".join(said), bool(rows["alarm"].any()))
    if len(gaps := table.drop(_ORDER, errors="ignore")):
        yield AlarmLine("Gaps by period", _of_gaps(report, gaps), bool(gaps["alarm"].any()))


def _show_alarms(report: ReportData) -> Iterator[Block]:
    if report.checks is None:
        return
    lines = sorted(_lines(report), key=lambda line: not line.raised)
    notes = [
        "An alarm means that the whole interval is off by more than a trifle. The intervals allow "
        "for the number of checks, so chance alone raises an alarm in at most 1 report of 20."
    ] * bool(lines)
    lacking = [text for name, text in _NEEDS.items() if name not in report.checks.index]
    if n_unknown := report.checks["subject"][report.checks["value"].isna()].nunique():
        lacking.append(f"a gap in {n_unknown} of the periods, whose groups are too small")
    if lacking:
        notes.append(f"Not checked: {'; and '.join(lacking)}.")
    yield Block("Alarms", [" ".join(notes)], alarms=lines, first_page=True)


def _show_periods(report: ReportData) -> Iterator[Block]:
    if (table := report.periods) is None or table.empty:
        return
    outputs, labels = outputs_of(report.settings), table.index.unique("period").tolist()
    counts = table["count"].groupby(level="period", sort=False).max()
    columns: dict[str, list[Any]] = {"rows": list(map(figure, counts))}
    known, trends = (
        table.groupby(level="check").filter(lambda part: part["value"].notna().any()),
        [],
    )
    for name, part in known.groupby(level="check", sort=False):
        title, rows = _title(name), part.to_dict("records")
        places = 3 if name == "score_drift" else outputs.places(part["value"])
        if name == "calibration":
            columns["predicted"] = [Cell.of(row, "expected", places) for row in rows]
        heading = "observed" if name == "calibration" else _measure(name)
        columns[heading] = [
            cell._replace(value=cell.value + " !" * row["alarm"])
            for row in rows
            for cell in [Cell.of(row, "value", places)]
        ]
        line = part["tolerated_high"].clip(upper=TRIFLE) if name == "score_drift" else None
        line = part["expected"] if line is None else line
        trends.append(Trend.of(title, labels, part[with_ends("value")], line, part["alarm"]))
    note = (
        "A dashed line is what was predicted, asked for or tolerated. An alarm is red in the "
        "plots, and has a “!” in the table. The intervals allow for the number of checks. A dash "
        "marks a figure that has too few people, or nothing to compare with."
    )
    if "score_drift" in table.index:
        note += f" Score drift is {_opening(report, 'score_drift').replace('The', 'the', 1)}."
    if any("disparate_impact" in name for name in table.index.unique("check")):
        note += " The disparate impact gap is 1 minus the ratio."
    shown = TextTable.of(["period", *columns], zip(labels, *columns.values(), strict=True))
    yield Block("By period", [note], [shown], trends=trends)


def _findings(report: ReportData) -> Iterator[str]:
    return (line.sentence for line in _lines(report) if line.raised)


SECTION = Section(
    lambda audit: {},
    findings=_findings,
    show=lambda report: [*_show_alarms(report), *_show_periods(report)],
)
