"""How many decisions change when only a sensitive input changes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.columns import holds_numbers, numbers
from skfairdro._data.containers import (
    column_at,
    column_names,
    indexable,
    keep_columns,
    table_or_none,
    take_rows,
    write_columns,
)
from skfairdro._data.proxies import repeating_columns
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.types import Indices
from skfairdro.inspection._audit.data import ReportData
from skfairdro.inspection._audit.layout import Block, tabulate
from skfairdro.inspection._audit.phrases import outputs_of
from skfairdro.inspection._audit.section import Audit, Section

_MOST_VALUES = 12


def _compute(audit: Audit) -> dict[str, Any]:
    """For each sensitive column that X repeats, the rows whose decision some other value changes.

    All the inputs that the column determines, such as its one-hot columns, change together, and so
    does one that defines it, such as age: to the median of the other group. The values tried are
    the commonest. There is no table if X has no columns, as with texts, or if only a few rows'
    groups are known.
    """
    audited = audit.inputs
    groups, table = audited.decisions.groups, table_or_none(audited.X)
    known = np.flatnonzero(groups.atoms >= 0)
    if table is None or audited.n_people(known) < FEWEST_PEOPLE:
        return {}
    names, found = column_names(table), []
    rounding = 1e-6 * np.abs(audited.predicted).mean() if audited.regression else 0
    by_column = zip(
        repeating_columns(table, groups, defining=True).items(), groups.atom_codes.T, strict=False
    )
    for (name, repeats), by_atom in by_column:
        if not repeats:
            continue
        codes = by_atom[groups.atoms[known]]
        flipped = np.zeros(len(known), dtype=bool)
        values = pd.Series(codes).value_counts().index[:_MOST_VALUES]
        for value in values:
            if len(others := np.flatnonzero(codes != value)):
                rows, donor = known[others], _typical(table, repeats[0], known[codes == value])
                changed = _with_cells(indexable(audited.X), rows, repeats, donor)
                moves = audited.decide(changed, rows) - audited.predicted[rows]
                flipped[others] |= np.abs(moves) > rounding
        listed = ", ".join(str(names[j]) for j in repeats)
        share = np.average(flipped, weights=audited.decisions.weight[known])
        found.append((name, listed, len(values), len(known), flipped.sum(), share))
    columns = ["sensitive_feature", "inputs", "values_tried", "count", "flipped", "share"]
    return {"flips": pd.DataFrame(found, columns=columns).set_index("sensitive_feature")}


def _typical(table: Any, position: int, rows: Indices) -> int:
    """The one of ``rows`` that has the median of a numeric column, or else the first."""
    column = take_rows(column_at(table, position), rows)
    middle = np.argsort(numbers(column, ""))[(len(rows) - 1) // 2] if holds_numbers(column) else 0
    return int(rows[middle])


def _with_cells(X: Any, rows: Indices, columns: list[int], donor: int) -> Any:
    """Some rows with the donor's ``columns``."""
    given = take_rows(keep_columns(take_rows(X, [donor]), columns), np.zeros(len(rows), np.intp))
    return write_columns(take_rows(X, rows), columns, given)


def _findings(report: ReportData) -> Iterator[str]:
    what, weighted = outputs_of(report.settings).noun, report.settings["weighted"]
    for name, row in () if report.flips is None else report.flips.query("flipped > 0").iterrows():
        yield (
            f"The model uses “{name}” directly: changing it alone changes {row['flipped']:,} "
            f"{what} ({row['share']:.1%}{' by weight' * weighted})."
        )


def _show(report: ReportData) -> Iterator[Block]:
    if (flips := report.flips) is None:
        return
    note, tables = "No column of X was found that repeats a sensitive column.", []
    if len(flips):
        note = (
            "A decision is “flipped” if another value of these inputs changes it, all else equal."
        )
        note += " The share is weighted." * report.settings["weighted"]
        tables = [tabulate(flips, "sensitive column", flips.index, flips)]
    yield Block("Sensitive inputs", [f"{note} Other inputs may still stand in for one."], tables)


SECTION = Section(_compute, lambda audit: audit.can_try_rows, findings=_findings, show=_show)
