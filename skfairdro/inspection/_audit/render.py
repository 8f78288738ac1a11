"""A report as terminal text and as HTML. The users' own text is never interpreted."""

import math
import textwrap
from collections.abc import Iterator
from functools import cache
from itertools import zip_longest

import jinja2

from skfairdro._utils.text import count_of_rows
from skfairdro.inspection._audit.data import ReportData
from skfairdro.inspection._audit.layout import Block, TextTable
from skfairdro.inspection._audit.phrases import figure

_WIDTH, _NAME_WIDTH = 100, 20
_TEXT_ROWS = 130
_ONE_SIDED = " (one-sided)"
_QUOTES = str.maketrans("“”", '""')  # every terminal encoding has these


def as_text(report: ReportData, blocks: list[Block]) -> str:
    """The report for a terminal."""
    lines = [*_heading(report.title, "="), _wrap(", ".join(_facts(report)))]
    lines += [_wrap(alert, "! ") for alert in report.alerts]
    lines += [line for block in blocks if block.first_page for line in _block_lines(block)]
    lines += ["", *_heading("Findings"), *(_wrap(text, "- ") for text in report.findings)]
    lines += [line for block in blocks if not block.first_page for line in _block_lines(block)]
    return "\n".join(lines)


def as_html(report: ReportData, blocks: list[Block], record: dict, *, whole_page: bool) -> str:
    """The report as a page, or as a fragment whose styles do not reach outside it."""
    template = _environment().get_template("page.html" if whole_page else "report.html")
    return template.render(
        report=report, facts=_facts(report), blocks=blocks, record=record, whole_page=whole_page
    )


def _facts(report: ReportData) -> list[str]:
    facts = [report.date, report.parameters.get("model", "Logged decisions")]
    if report.parameters and report.date:
        facts.append(f"fingerprint {report.fingerprint or 'not available'}")
    return [*filter(None, facts), count_of_rows(report.settings["n_rows"])]


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("skfairdro.inspection._audit"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["figure"] = figure
    environment.filters["pixel"] = lambda share: round(150 * share, 1)
    environment.tests["unbroken"] = lambda text: max(map(len, str(text).split()), default=0) > 20
    environment.tests["nan"] = math.isnan
    return environment


def _heading(title: str, rule: str = "-") -> list[str]:
    title = _printable(title)
    return [title, rule * len(title)]


def _block_lines(block: Block) -> Iterator[str]:
    yield from ["", *_heading(block.title)]
    if block.verdicts:
        yield from [*_verdict_lines(block), ""]
    yield from map(_wrap, block.notes)
    for table in block.tables:
        yield from ["", *_table_lines(table)]


def _verdict_lines(block: Block) -> list[str]:
    """The table, in which a value's interval and a line's notes stand below it."""
    rows = [[[heading] for heading in block.verdict_headings]]
    for row in block.verdicts:
        names = [[_printable(name)] for name in (row.attribute, row.protected, row.reference)]
        measure = [row.measure.removesuffix(_ONE_SIDED), _ONE_SIDED.strip()]
        measure = measure[: 1 + row.measure.endswith(_ONE_SIDED)]
        value = [row.value, row.span][: 1 + bool(row.span)]
        rows.append([*names, measure, value, [row.bound], [row.verdict or "-"]])
    if sum(width + 2 for width in _widths(rows)) > _WIDTH + 2:
        for cells in rows:
            cells[:3] = [textwrap.wrap(name, _NAME_WIDTH) or [""] for (name,) in cells[:3]]
    widths, lines = _widths(rows), []
    for cells, notes in zip(
        rows, [(), *((r.note, r.closing) for r in block.verdicts)], strict=True
    ):
        for parts in zip_longest(*cells, fillvalue=""):
            lines.append("  ".join(map(str.ljust, parts, widths)).rstrip())
        lines += [_wrap(note, "  ") for note in notes if note]
    return lines


def _widths(rows: list[list[list[str]]]) -> list[int]:
    return [
        max(len(part) for cell in column for part in cell) for column in zip(*rows, strict=True)
    ]


def _wrap(text: str, bullet: str = "") -> str:
    text = _printable(text).translate(_QUOTES)
    indent = " " * len(bullet)
    return textwrap.fill(bullet + text, _WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def _printable(text: str) -> str:
    """The text with its control characters spelled out, so that none acts on the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _table_lines(table: TextTable) -> list[str]:
    rows = [table.headings]
    for label, cells in zip(table.labels[:_TEXT_ROWS], table.cells, strict=False):
        rows.append([label, *(f"{v} ({_short(span)})" if span else v for v, span in cells)])
    rows = [list(map(_printable, row)) for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
    more = len(table.labels) - _TEXT_ROWS
    return lines + [f"... and {more:,} more lines"] * (more > 0)


def _short(span: str) -> str:
    return span if "-" in span else span.replace(" to ", "-")
