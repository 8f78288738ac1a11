"""The parts of a report as a reader sees them: blocks of text, tables and charts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from skfairdro._data.groups.membership import own_names
from skfairdro._utils.text import level_text, spoken
from skfairdro.inspection._audit.data import ReportData, by_attribute
from skfairdro.inspection._audit.phrases import (
    DECISIONS,
    Outputs,
    figure,
    interval,
    places_for,
    term,
)

MOST_GROUPS_SHOWN = 12  # of an attribute, where each has a plot or a sample of its own
_MOST_ROWS, _UNSORTED_ROWS = 120, 12
_TICK, _AXIS = 14, 52  # characters
# A proved bound is rounded away from the claim that it supports.
_ROUNDING = {
    "upper": ROUND_CEILING,
    "lower": ROUND_FLOOR,
    "median_radius": ROUND_FLOOR,
    "low_radius": ROUND_FLOOR,
}


class Cell(NamedTuple):
    """A value and its interval, as text."""

    value: str
    span: str = ""

    @classmethod
    def of(cls, row: Any, name: Any, places: int) -> "Cell":
        """The figure ``name`` of a row, which may have the ends of an interval beside it."""
        low, high = (row.get(f"{name}_{end}", np.nan) for end in ("low", "high"))
        value = figure(row[name], _ROUNDING.get(name, ROUND_HALF_EVEN), places)
        return cls(value, interval(low, high, places) if low < high else "")


@dataclass(frozen=True)
class TextTable:
    """Text in rows. The first of the ``headings`` stands over the ``labels``."""

    headings: list[str]
    labels: list[str]
    cells: list[list[Cell]]

    @classmethod
    def of(cls, headings: list[str], rows: Iterable[Sequence[Any]]) -> "TextTable":
        """From rows that each hold a label, and then cells or texts."""
        rows = list(rows)
        cells = [[c if isinstance(c, Cell) else Cell(c) for c in row[1:]] for row in rows]
        return cls(headings, [str(row[0]) for row in rows], cells)


@dataclass(frozen=True)
class Chart:
    """A point and an interval for each label, on an axis from ``bottom`` to ``top``."""

    title: str
    rows: list[tuple[str, float, float, float]]
    top: float
    bottom: float
    places: int

    @classmethod
    def of(cls, title: str, labels: Iterable[str], estimates: Any, sort: bool = True) -> "Chart":
        """From three columns: the point, and the two ends of its interval. Many may be sorted."""
        values = np.asarray(estimates, dtype=float)
        finite = values[np.isfinite(values)]
        largest = np.abs(finite).max(initial=0.01)
        step = 10.0 ** math.floor(math.log10(largest))
        top = next(step * k for k in (1, 2, 4, 6, 8, 10) if step * k >= largest - 1e-12)
        rows = list(zip(labels, *values.T.tolist(), strict=True))
        if sort and len(rows) > _UNSORTED_ROWS:
            rows = [rows[i] for i in np.argsort(values[:, 0], kind="stable")]
        bottom = -top if (finite < 0).any() else 0.0
        return cls(title, rows, top, bottom, min(places_for(values[:, 0]), 3))

    def along(self, value: float) -> float:
        """A value's place on the axis, in percent."""
        return round(100 * min(max((value - self.bottom) / (self.top - self.bottom), 0), 1), 2)

    @property
    def ticks(self) -> list[tuple[int, str]]:
        width = self.top - self.bottom
        return [(at, f"{self.bottom + width * at / 100:,.8g}") for at in (0, 50, 100)]


class Panel(NamedTuple):
    """Points around a diagonal, each as x, y and the ends of y's interval, all from 0 to 1."""

    title: str
    points: list[list[float]]
    ends: list[str]


class Trend(NamedTuple):
    """A figure over time, with places from 0 to 1.

    A point has its x, y, the ends of its interval and whether it is an alarm. The ``line`` has the
    x and y of what was expected, and a tick has its place and text.
    """

    title: str
    points: list[list[float]]
    line: list[list[float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]

    @classmethod
    def of(cls, title: str, labels: list[str], estimates: Any, line: Any, alarms: Any) -> "Trend":
        """From three columns as for a chart, and a value of the ``line`` for each of the labels."""
        values = np.column_stack([estimates, line]).astype(float)
        finite = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
        least_step = (np.ptp(finite) or abs(finite[0]) or 1.0) / 4
        unit = 10.0 ** math.floor(math.log10(least_step))
        step = next(unit * k for k in (1, 2, 5, 10) if unit * k >= least_step)
        first = math.floor(finite.min() / step)
        n_steps = max(math.ceil(finite.max() / step) - first, 1)
        x, y = (np.arange(len(labels)) + 0.5) / len(labels), (values / step - first) / n_steps
        points = np.column_stack([x, y[:, :3].clip(0, 1), alarms])[~np.isnan(y[:, 0])]
        stride = math.ceil(len(labels) * (min(max(map(len, labels)), _TICK) + 2) / _AXIS)
        return cls(
            title,
            np.where(np.isnan(points), points[:, [1]], points).tolist(),
            np.column_stack([x, y[:, 3]])[np.isfinite(y[:, 3])].tolist(),
            [(at, text[:_TICK]) for at, text in zip(x, labels, strict=True)][stride // 2 :: stride],
            [(k / n_steps, f"{(first + k) * step:,.8g}") for k in range(n_steps + 1)],
        )


class AlarmLine(NamedTuple):
    """What one kind of check found."""

    title: str
    text: str
    raised: bool

    @property
    def sentence(self) -> str:
        return f"{self.title}. {self.text}"


class VerdictLine(NamedTuple):
    """One line of the verdicts, as text. ``closing`` ends a run of lines."""

    attribute: str
    protected: str
    reference: str
    measure: str
    value: str
    span: str
    bound: str
    verdict: str
    note: str
    closing: str = ""


@dataclass(frozen=True)
class Block:
    """What stands under one heading. Unless it is on the ``first_page``, it is in the appendix."""

    title: str
    notes: list[str]
    tables: list[TextTable] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    panels: list[Panel] = field(default_factory=list)
    trends: list[Trend] = field(default_factory=list)
    alarms: list[AlarmLine] = field(default_factory=list)
    verdicts: list[VerdictLine] = field(default_factory=list)
    verdict_headings: list[str] = field(default_factory=list)
    first_page: bool = False
    boxed: bool = False


def titled(title: str, attribute: str | None) -> str:
    """The title of a line that concerns one attribute of several; as it is for None."""
    return f"{attribute}: {title}" if attribute and own_names([attribute]) else title


def with_ends(name: str) -> list[str]:
    """The columns of a figure and of the two ends of its interval."""
    return [name, f"{name}_low", f"{name}_high"]


def tabulate(
    frame: pd.DataFrame,
    corner: str,
    labels: Iterable[str],
    names: Iterable[Any],
    outputs: Outputs = DECISIONS,
    by_row: bool = False,
) -> TextTable:
    """Those of the columns ``names`` that hold something, each with its interval if it has one.

    The ``outputs`` decide the places of each column or, if each has its own units, ``by_row``.
    """
    names = [name for name in names if name in frame and frame[name].notna().any()]
    places = {
        name: outputs.places(frame[name])
        for name in names
        if not by_row and is_numeric_dtype(frame[name])
    }
    amounts, cells = [name for name in names if name != "coverage"], []
    for row in frame.to_dict("records"):
        if by_row:
            places = dict.fromkeys(amounts, outputs.places([row[name] for name in amounts]))
        cells.append([Cell.of(row, name, places.get(name, 3)) for name in names])
    return TextTable([corner, *map(term, names)], list(labels), cells)


def shorten(table: pd.DataFrame, by: str, name: str) -> tuple[pd.DataFrame, list[str]]:
    """The rows of a long table that are at the two ends of a column, and a note if any are cut."""
    if len(table) <= _MOST_ROWS:
        return table, []
    order, half = np.argsort(table[by].dropna().to_numpy(), kind="stable"), _MOST_ROWS // 2
    kept = np.flatnonzero(table[by].notna())[np.union1d(order[:half], order[-half:])]
    note = (
        f"Of {len(table):,} lines, those with the lowest and highest {spoken(by)} are shown. The "
        f"report's “{name}” table has them all."
    )
    return table.iloc[kept], [note]


def group_titles(index: pd.Index) -> list[str]:
    """The rows of a table by group as text. Labels that would read alike are quoted."""

    def titles(show: Any) -> list[str]:
        if index.nlevels == 1:
            return [show(label) for label in index.tolist()]
        levels = [level.tolist() for level in index.levels]
        return [
            ", ".join(f"{index.names[j]}={show(levels[j][c])}" for j, c in enumerate(row) if c >= 0)
            for row in np.transpose(index.codes)
        ]

    texts = titles(level_text)
    distinct = {" ".join(text.split()) for text in texts} - {""}
    return texts if len(distinct) == len(texts) else titles(repr)


def titles_by_attribute(report: ReportData, name: str) -> list[str]:
    """The rows of a table by group as text, each after its attribute if there are several."""
    return [
        titled(title, attribute)
        for attribute, alone in by_attribute(report)
        for title in group_titles(getattr(alone, name).index)
    ]


def group_heading(index: pd.Index) -> str:
    """What to call the groups of a table: their column's name, if the user gave it one."""
    return "group" if index.name in (None, "sensitive_feature_0") else str(index.name)


def largest_groups(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each group's lines, under a title that names its attribute if there are several."""
    several = table.index.get_level_values("attribute").nunique() > 1
    for (attribute, group), part in table.groupby(level=["attribute", "group"], sort=False):
        yield titled(group, attribute if several else None), part


def largest_groups_note(table: pd.DataFrame) -> str:
    """After a space, that such a table may lack some groups; else nothing."""
    keys = table.index.droplevel(-1).unique()
    cut = keys.get_level_values(0).value_counts().max() >= MOST_GROUPS_SHOWN
    return f" At most the {MOST_GROUPS_SHOWN} largest groups of an attribute are shown." * bool(cut)
