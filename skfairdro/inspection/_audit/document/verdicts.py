"""A table of verdicts, as lines of text."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

import numpy as np
import pandas as pd

from skfairdro._data.groups.membership import own_names
from skfairdro._utils.text import spoken
from skfairdro.inspection._audit.document.layout import Verdict, figure, interval, places_for

_MOST_GROUPS = 30  # printed for an attribute and a criterion


def blocks(table: pd.DataFrame) -> Iterator[tuple[tuple[str, ...], pd.DataFrame]]:
    """The rows of each attribute and criterion, among which the worst verdict is the first."""
    return iter(table.groupby(level=list(table.index.names), sort=False))


def tally(rows: pd.DataFrame) -> str:
    """How many of some rows have each verdict."""
    counts = rows["verdict"].value_counts(sort=False)
    return ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items())


def verdict_lines(key: tuple[str, ...], rows: pd.DataFrame, regression: bool) -> list[Verdict]:
    """The worst groups of one of the ``blocks``. What all their notes end in is said once."""
    shown, rest = rows.iloc[:_MOST_GROUPS], rows.iloc[_MOST_GROUPS:]
    lines = [verdict_line(key[-2], key[-1], row, regression) for _, row in shown.iterrows()]
    backwards = [re.split(r"(?<=\.) ", line.note)[::-1] for line in lines if line.value != "-"]
    alike = takewhile(lambda each: len(set(each)) == 1, zip(*backwards, strict=False))
    shared = " ".join([each[0] for each in alike][::-1]) * (len(backwards) > 1)
    closing = [f"For each of these groups: {shared}"] * bool(shared)
    if len(rest):
        found = f" ({tally(rest)})" * bool(tally(rest))
        closing.append(f"The report's table has {len(rest):,} more of these lines{found}.")
    lines = [replace(line, note=line.note.removesuffix(shared).rstrip()) for line in lines]
    return [*lines[:-1], replace(lines[-1], closing=" ".join(closing))]


def verdict_line(attribute: str, criterion: str, row: pd.Series, regression: bool) -> Verdict:
    """Disparate impact is shown as a ratio, and every other criterion as a gap."""
    ratio = criterion == "disparate_impact" or not np.isnan(row["ratio"])
    name = "ratio" if ratio else "gap"
    value, low, high = (float(row[name + end]) for end in ("", "_low", "_high"))
    places = places_for([value, row["bound"]]) if regression else 3
    bound = f"at least {1 - row['bound']:.10g}" if ratio else f"at most {row['bound']:,.10g}"
    if ratio and not row["one_sided"] and high * (1 - row["bound"]) > 1:
        bound = f"{1 - row['bound']:.10g} to {1 / (1 - row['bound']):.4g}"
    measure = "impact ratio" if criterion == "disparate_impact" else f"{spoken(criterion)} {name}"
    return Verdict(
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
