"""The parts of a report as a reader sees them: sections of text, tables and charts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Decimal
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._utils.text import spoken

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
    "one_sided_coverage": "its coverage",
    "base_rate": "observed rate",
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
    """A point and an interval for each label, on an axis from 0 to ``top``."""

    title: str
    rows: list[tuple[str, float, float, float]]
    top: float


@dataclass(frozen=True)
class Section:
    title: str
    notes: list[str]
    tables: list[TextTable] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)


def tabulate(
    frame: pd.DataFrame, corner: str, labels: Sequence[str], names: Sequence[Any]
) -> TextTable:
    """Those of the columns ``names`` that hold something, each with its interval if it has one."""
    names = [name for name in names if name in frame and frame[name].notna().any()]
    columns = []
    for name in names:
        values = [figure(value, _ROUNDING.get(name, ROUND_HALF_EVEN)) for value in frame[name]]
        ends = frame.reindex(columns=[f"{name}_low", f"{name}_high"]).to_numpy(dtype=float)
        spans = [interval(low, high) if low < high else "" for low, high in ends]
        columns.append(zip(values, spans, strict=True))
    headings = [corner, *(_HEADINGS.get(name, spoken(name)) for name in names)]
    cells = [list(row) for row in zip(*columns, strict=True)] or [[] for _ in labels]
    return TextTable(headings, list(labels), cells)


def chart(title: str, labels: Sequence[str], estimates: pd.DataFrame, sort: bool = True) -> Chart:
    """A chart of three columns: the point, and the two ends of its interval. Many may be sorted."""
    values = estimates.to_numpy(dtype=float)
    largest = values[np.isfinite(values)].max(initial=0.01)
    step = 10.0 ** math.floor(math.log10(largest))
    top = next(step * k for k in (1, 2, 4, 6, 8, 10) if step * k >= largest - 1e-12)
    rows = list(zip(labels, *values.T.tolist(), strict=True))
    if sort and len(rows) > _UNSORTED_ROWS:
        rows = [rows[i] for i in np.argsort(values[:, 0], kind="stable")]
    return Chart(title, rows, top)


def interval(low: float, high: float) -> str:
    """Two ends, rounded outwards."""
    return f"{figure(low, ROUND_FLOOR)} to {figure(high, ROUND_CEILING)}"


def figure(value: Any, rounding: str = ROUND_HALF_EVEN) -> str:
    """A count with separators, a number to three places, or a dash for what is undefined."""
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if not isinstance(value, float):
        return str(value)
    if not abs(value) < 1e15:
        return "-" if math.isnan(value) else f"{value:.3g}"
    return str(Decimal(f"{value:.10f}").quantize(Decimal("0.001"), rounding) + 0)
