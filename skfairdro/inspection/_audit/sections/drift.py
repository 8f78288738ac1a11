"""Which columns of the audited rows have moved from those of the reference rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from skfairdro._data.containers import as_table
from skfairdro._utils.text import count_of_rows, some
from skfairdro.inspection._audit.data import ReportData
from skfairdro.inspection._audit.layout import Block, TextTable
from skfairdro.inspection._audit.phrases import figure
from skfairdro.inspection._audit.section import Audit, Section
from skfairdro.inspection._audit.stability import LARGE_PSI, drift_table

_MOST_BLANK, _MOST_COLUMNS = 3, 60


def _compute(audit: Audit) -> dict[str, Any]:
    tables = as_table(audit.inputs.X), as_table(audit.reference)
    return {"drift": drift_table(*tables, audit.inputs.stack.categorical)}


def _quoted(names: Any) -> str:
    return some(f"“{name}”" for name in names)


def _alerts(report: ReportData) -> Iterator[str]:
    assert report.drift is not None
    if len(blank := report.drift.query("status == 'blank'")):
        yield f"Gone blank since the reference rows: {_quoted(blank.index)}. See “Drift”."


def _findings(report: ReportData) -> Iterator[str]:
    drift = report.drift
    assert drift is not None
    blank, shifted = (drift[drift["status"] == status] for status in ("blank", "shifted"))
    for name, row in blank.iloc[:_MOST_BLANK].iterrows():
        yield (
            f"Column “{name}” has gone blank: it is missing in {row.missing:.0%} of these rows, "
            f"against {row.missing_reference:.0%} of the reference rows."
        )
    if len(blank) > _MOST_BLANK:
        yield f"Also gone blank: {_quoted(blank.index[_MOST_BLANK:])}."
    if len(shifted):
        largest = shifted["psi"].sort_values(ascending=False, kind="stable")
        yield f"These columns have shifted far from the reference rows: {_quoted(largest.index)}."
    if blank.empty and shifted.empty:
        yield (
            "No column has clearly shifted from the reference rows. The largest population "
            f"stability index is {drift['psi'].max():.3f}."
        )


def _show(report: ReportData) -> Iterator[Block]:
    """The columns, with those that moved most first."""
    if (table := report.drift) is None:
        return
    notes = [
        "The audited rows are compared with the reference, "
        f"{count_of_rows(report.settings['n_reference_rows'] or 0)}"
        f"{', without weights' * report.settings['weighted']}. A population stability index (PSI) "
        f"under 0.1 is commonly read as stable, and one over {LARGE_PSI} as a large shift. A value "
        "is new if it is a level that the reference lacks, or a number outside its range."
    ]
    if len(table) > _MOST_COLUMNS:
        notes.append(f"Of {len(table):,} columns, the {_MOST_COLUMNS} that moved most are shown.")
    table = table.iloc[np.lexsort([-table["psi"], table["status"] != "blank"])[:_MOST_COLUMNS]]
    rows = [
        [name, figure(psi), *(f"{share:.1%}" for share in shares), status or "-"]
        for name, psi, *shares, status in table.itertuples()
    ]
    headings = ["column", "PSI", "missing before", "missing now", "new values", "status"]
    yield Block("Drift", notes, [TextTable.of(headings, rows)])


SECTION = Section(_compute, lambda audit: audit.reference is not None, _alerts, _findings, _show)
