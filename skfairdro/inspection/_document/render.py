"""Sections as terminal text and as HTML. The users' own text is never interpreted."""

import math
import textwrap
from functools import cache

import jinja2

from skfairdro.inspection._document.layout import Section, TextTable, figure

_WIDTH = 100
_TEXT_ROWS = 130
_QUOTES = str.maketrans("“”", '""')  # every terminal encoding has these


def as_text(summary: list[str], sections: list[Section]) -> str:
    """The report for a terminal."""
    lines = _heading("Fairness audit")
    lines += [_wrap(sentence, "- ") for sentence in summary]
    for section in sections:
        lines += ["", *_heading(section.title), *map(_wrap, section.notes)]
        for table in section.tables:
            lines += ["", *_table_lines(table)]
    return "\n".join(lines)


def as_html(
    summary: list[str], sections: list[Section], record: dict[str, dict], *, whole_page: bool
) -> str:
    """The report as a page, or as a fragment whose styles do not reach outside it."""
    template = _environment().get_template("page.html" if whole_page else "report.html")
    return template.render(summary=summary, sections=sections, record=record)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("skfairdro.inspection._document"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["figure"] = figure
    environment.filters["along"] = lambda value, top: f"{100 * min(value / top, 1):.2f}%"
    environment.tests["nan"] = math.isnan
    return environment


def _heading(title: str) -> list[str]:
    title = _printable(title)
    return [title, "=" * len(title)]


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
        rows.append(
            [label, *(f"{v} ({span.replace(' to ', '-')})" if span else v for v, span in cells)]
        )
    rows = [list(map(_printable, row)) for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
    more = len(table.labels) - _TEXT_ROWS
    return lines + [f"... and {more:,} more lines"] * (more > 0)
