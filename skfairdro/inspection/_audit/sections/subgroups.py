"""The combinations of sensitive columns with the lowest selection rate and the most errors."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from skfairdro.inspection._audit.data import ReportData
from skfairdro.inspection._audit.layout import Block, tabulate
from skfairdro.inspection._audit.section import Audit, Section
from skfairdro.metrics._criteria import ERROR_RATE, SELECTION_RATE
from skfairdro.metrics._subgroups import search_subgroups

_DEPTH, _FEWEST_ROWS = 3, 30
_HEADINGS = {"selection_rate": "lowest selection rate", "error_rate": "highest error rate"}


def _applies(audit: Audit) -> bool:
    audited = audit.inputs
    if audited.estimated or audited.regression or audited.too_few:
        return False
    return audited.decisions.groups.n_groups > 0 and (audited.favourable or audited.y is not None)


def _compute(audit: Audit) -> dict[str, Any]:
    decisions = audit.inputs.decisions
    searches = {SELECTION_RATE: decisions} if audit.inputs.favourable else {}
    if decisions.y is not None:
        right = (decisions.predicted == decisions.y).astype(np.intp)
        searches[ERROR_RATE] = replace(
            decisions, classes=[0, 1], positive=1, y=np.ones_like(right), predicted=right
        )
    found = {
        rate.name: search_subgroups(
            rows,
            rate,
            highest=rate is ERROR_RATE,
            k=5,
            min_size=max(decisions.min_group_size, _FEWEST_ROWS),
            depth=_DEPTH,
            size_weight=0,
            alpha=audit.inputs.alpha,
        ).drop(columns="conditions")
        for rate, rows in searches.items()
    }
    table = pd.concat(found, names=["measure"]).droplevel(1)
    return {"subgroups": table.set_index("subgroup", append=True)}


def _show(report: ReportData) -> Iterator[Block]:
    found, settings = report.subgroups, report.settings
    if found is None or found.empty or len(settings["sensitive_features"]) < 2:
        return
    note = (
        f"From all combinations of up to {_DEPTH} sensitive columns with at least "
        f"{max(settings['min_group_size'], _FEWEST_ROWS)} rows. The intervals are widened to allow "
        "for the search."
    )
    if settings["by_attribute"] or settings["control_features"]:
        note += " This search crosses the attributes and has no strata, unlike the gaps above."
    columns = ["count", "rate", "overall_rate"]
    tables = [
        tabulate(part, _HEADINGS[measure], part.index.get_level_values("subgroup"), columns)
        for measure, part in found.groupby(level="measure", sort=False)
    ]
    yield Block("Worst subgroups", [note], tables)


SECTION = Section(_compute, _applies, show=_show)
