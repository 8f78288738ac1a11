"""The parts of a report as a reader sees them: sections of text, tables and charts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._utils.text import spoken
from skfairdro.metrics._criteria import CRITERIA, REGRESSION_CRITERIA

_UNSORTED_ROWS = 12
_HEADINGS = {
    "count": "rows",
    "effective_count": "effective rows",
    "auc": "AUC",
    "gap_weighted": "weighted estimate",
    "gap_linear": "linear estimate",
    "one_sided_gap": "one-sided gap",
    "one_sided_gap_weighted": "one-sided, weighted",
    "one_sided_gap_linear": "one-sided, linear",
    "one_sided_coverage": "one-sided coverage",
    "base_rate": "observed rate",
    "mean_target": "mean true value",
    "ks": "KS",
    "brier": "Brier score",
    "rmse": "root mean squared error",
    "mae": "mean absolute error",
    "r2": "R squared",
}
# A proved bound is rounded away from the claim that it supports.
_ROUNDING = {
    "upper": ROUND_CEILING,
    "lower": ROUND_FLOOR,
    "median_radius": ROUND_FLOOR,
    "low_radius": ROUND_FLOOR,
}


@dataclass(frozen=True)
class TextTable:
    """Text in rows. A cell is a value and, possibly empty, its interval."""

    headings: list[str]
    labels: list[str]
    cells: list[list[tuple[str, str]]]


@dataclass(frozen=True)
class Chart:
    """A point and an interval for each label, on an axis from ``bottom`` to ``top``."""

    title: str
    rows: list[tuple[str, float, float, float]]
    top: float
    bottom: float = 0.0
    places: int = 3

    def along(self, value: float) -> float:
        """A value's place on the axis, in percent."""
        return round(100 * min(max((value - self.bottom) / (self.top - self.bottom), 0), 1), 2)

    @property
    def ticks(self) -> list[tuple[int, str]]:
        width = self.top - self.bottom
        return [(at, f"{self.bottom + width * at / 100:,.8g}") for at in (0, 50, 100)]


@dataclass(frozen=True)
class Panel:
    """Points around a diagonal, each as x, y and the ends of y's interval, all from 0 to 1."""

    title: str
    points: list[list[float]]
    ends: list[str]


@dataclass(frozen=True)
class Section:
    title: str
    notes: list[str]
    tables: list[TextTable] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    panels: list[Panel] = field(default_factory=list)


@dataclass(frozen=True)
class Verdict:
    """One line of the verdict table, as text. ``closing`` ends a run of lines."""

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
class Document:
    """A whole report. ``level`` is that of its intervals."""

    title: str
    facts: list[str]
    alerts: list[str]
    level: str
    verdicts: list[Verdict]
    verdict_notes: list[str]
    guarantee: list[str]
    findings: list[str]
    sections: list[Section]

    @property
    def verdict_headings(self) -> list[str]:
        value = f"value ({self.level} interval)" if any(r.span for r in self.verdicts) else "value"
        return ["attribute", "protected", "reference", "measure", value, "bound", "verdict"]


def tabulate(
    frame: pd.DataFrame,
    corner: str,
    labels: Sequence[str],
    names: Sequence[Any],
    scaled: bool = False,
) -> TextTable:
    """Those of the columns ``names`` that hold something, each with its interval if it has one.

    ``scaled`` numbers have units of their own, which decide how many places a column gets.
    """
    names = [name for name in names if name in frame and frame[name].notna().any()]
    places = {name: places_for(frame[name]) if scaled else 3 for name in names}
    cells = [[_cell(row, name, places[name]) for name in names] for row in frame.to_dict("records")]
    return TextTable(_headings(corner, names), list(labels), cells)


def tabulate_rows(
    frame: pd.DataFrame, corner: str, labels: Sequence[str], names: Sequence[Any]
) -> TextTable:
    """The same for a table whose rows each have units of their own."""
    names = [name for name in names if name in frame and frame[name].notna().any()]
    amounts, cells = [name for name in names if "coverage" not in name], []
    for _, row in frame.iterrows():
        places = dict.fromkeys(amounts, places_for(row[amounts]))
        cells.append([_cell(row, name, places.get(name, 3)) for name in names])
    return TextTable(_headings(corner, names), list(labels), cells)


def _cell(row: Any, name: Any, places: int) -> tuple[str, str]:
    low, high = (row.get(f"{name}_{end}", np.nan) for end in ("low", "high"))
    value = figure(row[name], _ROUNDING.get(name, ROUND_HALF_EVEN), places)
    return value, interval(low, high, places) if low < high else ""


def _headings(corner: str, names: Sequence[Any]) -> list[str]:
    return [corner, *(_HEADINGS.get(name, spoken(name)) for name in names)]


def chart(title: str, labels: Sequence[str], estimates: pd.DataFrame, sort: bool = True) -> Chart:
    """A chart of three columns: the point, and the two ends of its interval. Many may be sorted."""
    values = estimates.to_numpy(dtype=float)
    finite = values[np.isfinite(values)]
    top = _round_above(np.abs(finite).max(initial=0.01))
    bottom = -top if (finite < 0).any() else 0.0
    rows = list(zip(labels, *values.T.tolist(), strict=True))
    if sort and len(rows) > _UNSORTED_ROWS:
        rows = [rows[i] for i in np.argsort(values[:, 0], kind="stable")]
    return Chart(title, rows, top, bottom, min(places_for(values[:, 0]), 3))


def _round_above(value: float) -> float:
    step = 10.0 ** math.floor(math.log10(value))
    return next(step * k for k in (1, 2, 4, 6, 8, 10) if step * k >= value - 1e-12)


def measure_title(name: str) -> str:
    """A criterion's gap or another measure, in words."""
    criterion = name.removeprefix("one_sided_")
    gap = " gap" * (criterion in CRITERIA or criterion in REGRESSION_CRITERIA)
    return "one-sided " * (criterion != name) + _HEADINGS.get(criterion, spoken(criterion)) + gap


def places_for(values: Any) -> int:
    """The decimal places that give the largest of some numbers four digits."""
    sizes = np.abs(np.asarray(values, dtype=float))
    largest = sizes[np.isfinite(sizes)].max(initial=0)
    return int(np.clip(3 - math.floor(math.log10(largest)), 0, 10)) if largest else 3


def interval(low: float, high: float, places: int = 3) -> str:
    """Two ends, rounded outwards."""
    return f"{figure(low, ROUND_FLOOR, places)} to {figure(high, ROUND_CEILING, places)}"


def figure(value: Any, rounding: str = ROUND_HALF_EVEN, places: int = 3) -> str:
    """A count with separators, a number to some places, or a dash for what is undefined."""
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if not isinstance(value, float):
        return "-" if value is None or value is pd.NA else str(value)
    if not abs(value) < 1e15:
        return "-" if math.isnan(value) else f"{value:.3g}"
    exact = Decimal(f"{value:.{places + 7}f}")
    return f"{exact.quantize(Decimal(10) ** -places, rounding, Context(prec=40)) + 0:,f}"
