"""Pass, fail or inconclusive for each attribute, criterion and group."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.groups.membership import own_names
from skfairdro._utils.text import percent, spoken
from skfairdro.inspection._audit.data import ReportData, Settings
from skfairdro.inspection._audit.judge import doubt_about_rows, verdict_table
from skfairdro.inspection._audit.layout import Block, VerdictLine, with_ends
from skfairdro.inspection._audit.phrases import figure, interval, outputs_of
from skfairdro.inspection._audit.section import Audit, Section

_MOST_GROUPS = 30  # printed for an attribute and a criterion
_FIRST_PAGE = 8  # lines, unless there are more attributes and criteria than that
_SOURCES = {"audit": "set for this audit", "model": "the model's own"}


def _compute(audit: Audit) -> dict[str, Any]:
    doubt = "The model has seen these rows." if audit.seen else doubt_about_rows(audit.dependence)
    return {"verdicts": verdict_table(audit.inputs, audit.requirements, doubt)}


def runs(table: pd.DataFrame) -> Iterator[tuple[tuple[str, ...], pd.DataFrame]]:
    """The rows of each attribute and criterion, among which the worst verdict is the first."""
    return iter(table.groupby(level=list(table.index.names), sort=False))


def _tally(rows: pd.DataFrame) -> str:
    """How many of some rows have each verdict."""
    counts = rows["verdict"].value_counts(sort=False)
    return ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items())


def verdict_lines(
    rows: pd.DataFrame, settings: Settings, most: int = _MOST_GROUPS
) -> list[VerdictLine]:
    """The worst groups of one of the ``runs``. What all their notes end in is said once."""
    if len(rows) > most:  # after the worst line, those with a figure have the first claim to space
        unmeasured = rows["gap"].isna().to_numpy() & (np.arange(len(rows)) > 0)
        rows = rows.iloc[np.argsort(unmeasured, kind="stable")]
    shown, rest = rows.iloc[:most], rows.iloc[most:]
    lines = [_line(row, settings) for _, row in shown.iterrows()]
    backwards = [re.split(r"(?<=\.) ", line.note)[::-1] for line in lines if line.value != "-"]
    alike = takewhile(lambda each: len(set(each)) == 1, zip(*backwards, strict=False))
    shared = " ".join([each[0] for each in alike][::-1]) * (len(backwards) > 1)
    closing = [f"For each of these groups: {shared}"] * bool(shared)
    if len(rest):
        found = f" ({_tally(rest)})" * bool(_tally(rest))
        closing.append(f"The report's table has {len(rest):,} more of these lines{found}.")
    lines = [line._replace(note=line.note.removesuffix(shared).rstrip()) for line in lines]
    return [*lines[:-1], lines[-1]._replace(closing=" ".join(closing))]


def _line(row: pd.Series, settings: Settings) -> VerdictLine:
    """Disparate impact is shown as a ratio, and every other criterion as a gap."""
    *_, attribute, criterion = row.name
    ratio = criterion == "disparate_impact" or not np.isnan(row["ratio"])
    name = "ratio" if ratio else "gap"
    value, low, high = (float(row[column]) for column in with_ends(name))
    places = outputs_of(settings).places([value, row["bound"]])
    bound = f"at least {1 - row['bound']:.10g}" if ratio else f"at most {row['bound']:,.10g}"
    if ratio and not row["one_sided"] and high * (1 - row["bound"]) > 1:
        bound = f"{1 - row['bound']:.10g} to {1 / (1 - row['bound']):.4g}"
    measure = "impact ratio" if criterion == "disparate_impact" else f"{spoken(criterion)} {name}"
    return VerdictLine(
        attribute=attribute if own_names([attribute]) else "groups",
        protected=row["protected"] or "-",
        reference=row["reference"] or "-",
        measure=measure + " (one-sided)" * bool(row["one_sided"]),
        value=figure(value, places=places),
        span="" if np.isnan(high) else interval(low, high, places),
        bound="-" if row["verdict"] is None else bound,
        verdict=row["verdict"] or "",
        note=row["note"],
    )


def value_heading(lines: list[VerdictLine], settings: Settings) -> str:
    """What stands over the values of some lines."""
    spans = any(line.span for line in lines)
    return f"value ({percent(settings['confidence'])} interval)" if spans else "value"


def _show(report: ReportData) -> Iterator[Block]:
    """The worst groups of each attribute, and in the appendix more of them if any were cut."""
    if (table := report.verdicts) is None or table.empty:
        return
    settings, each = report.settings, [rows for _, rows in runs(table)]

    def block(title: str, most: int, notes: list[str]) -> Block:
        lines = [line for rows in each for line in verdict_lines(rows, settings, most)]
        value = value_heading(lines, settings)
        group = "protected" if table["one_sided"].all() else "group"
        headings = ["attribute", group, "reference", "measure", value, "bound", "verdict"]
        return Block(title, notes, verdicts=lines, verdict_headings=headings)

    sizes = np.array(list(map(len, each)))
    fitting = (k for k in range(1, _FIRST_PAGE + 1) if sizes.clip(max=k).sum() <= _FIRST_PAGE)
    most = max(fitting, default=1)
    yield replace(block("Verdicts", most, [" ".join(_notes(report, table))]), first_page=True)
    if sizes.max() > most:
        yield block("Verdicts for more groups", _MOST_GROUPS, [])


def _notes(report: ReportData, table: pd.DataFrame) -> Iterator[str]:
    settings = report.settings
    judged = table[table["verdict"].notna()]
    if judged.empty:
        yield "There is no verdict, as no bound applies. Pass bound to set one."
    else:
        yield (
            "A pass means that the whole interval is within the bound, and a fail that it is "
            f"wholly outside. {'The bound is' if len(judged) == 1 else 'The bounds are'} "
            f"{' or '.join(_SOURCES[each] for each in judged['bound_from'].unique())}."
        )
    sided = table["one_sided"][table["gap"].notna()]
    if sided.any():
        yield "One-sided means that only being worse off than the reference counts."
        if (table["one_sided"] & (table["gap"] == 0) & table["ratio"].isna()).any():
            yield "A group that is better off has a gap of 0."
    if not sided.all():
        yield f"{'Elsewhere, a' if sided.any() else 'A'} gap in either direction counts."
    several = table.index.duplicated()
    if not table["one_sided"][several].all():
        yield (
            "Unless it is one-sided, a pass needs a group to be within the bound of every other "
            "group, and not only of the one shown."
        )
    if several.any() and not settings["estimated"]:
        yield "The end of an interval that decides a fail allows for the many groups."
    if settings["control_features"]:
        yield "Each line shows a group's worst stratum, and its verdict covers them all."
    if settings["estimated"]:
        yield "Each gap is the larger of two estimates."
    elif report.n_people is not None:
        yield (
            "The intervals allow for several rows of one person. They are approximate, and assume "
            "independent people, none of whom the model has seen."
        )
    elif settings["weighted"] or settings["regression"]:
        yield "The intervals are approximate, and assume independent, unseen rows."
    else:
        yield "The intervals assume independent rows that the model has not seen."


SECTION = Section(_compute, lambda audit: bool(audit.inputs.parts), show=_show)
