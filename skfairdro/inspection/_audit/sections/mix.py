"""The worst error and gaps under another mix of people, from the decisions already at hand."""

from collections.abc import Iterator
from decimal import ROUND_CEILING
from typing import Any

import numpy as np
import pandas as pd

from skfairdro.inspection._audit.data import ReportData
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.layout import Block, TextTable
from skfairdro.inspection._audit.phrases import figure, measure_title, outputs_of
from skfairdro.inspection._audit.requirements import Requirement
from skfairdro.inspection._audit.section import Audit, Section
from skfairdro.metrics._mix import MixRequest, check_exact, worst_error, worst_gap

_RATIOS = (1.0, 1.1, 1.25, 1.5)
_EVERYONE = "(all rows)"
_MOST_RATES = 24  # of classes times rates, as each takes a pass over the rows


def _compute(audit: Audit) -> dict[str, Any]:
    """What ``worst_case_mix`` finds at each ratio, for the error and each judged gap."""
    audited, found = audit.inputs, {}
    if audited.y is not None and not audited.too_few:
        error = MixRequest(audited.decisions, [], None, None).error
        found[_EVERYONE, audited.outputs.error] = [worst_error(error, r).value for r in _RATIOS]
    for part, asked in audit.judged():
        if (request := _gap_request(part, asked)) is not None:
            name = "one_sided_" * asked.one_sided + asked.criterion.name
            worst = [worst_gap(request.gaps, ratio).value for ratio in _RATIOS[1:]]
            found[part.attribute, name] = [request.gap, *worst]
    if not found:
        return {}
    index = pd.MultiIndex.from_tuples(list(found), names=["attribute", "quantity"])
    return {"mix": pd.DataFrame(list(found.values()), index, pd.Index(_RATIOS, name="ratio"))}


def _gap_request(audited: AuditInputs, asked: Requirement) -> MixRequest | None:
    """None where the worst case is not exact: for estimates, overlaps or whole distributions."""
    if audited.estimated or audited.why_not_measured(asked.criterion, asked.one_sided):
        return None
    try:
        check_exact(asked.criterion, audited.comparisons)
    except ValueError:
        return None
    rows = audited.compared(asked.one_sided)
    request = MixRequest(rows, [rows], asked.criterion, None)
    many = request.cells[0].sizes[..., 0].size > _MOST_RATES
    return None if many or np.isnan(request.gap) else request


def _show(report: ReportData) -> Iterator[Block]:
    """The worst case at each ratio, rounded up."""
    if (table := report.mix) is None:
        return
    several, rows = len(set(table.index.get_level_values(0)) - {_EVERYONE}) > 1, []
    for (attribute, name), (now, *worst) in zip(table.index, table.to_numpy(), strict=True):
        label = measure_title(name) + f", by {attribute}" * (several and attribute != _EVERYONE)
        places = outputs_of(report.settings).places([now, *worst])
        limits = [figure(value, ROUND_CEILING, places) for value in worst]
        rows.append([label, figure(now, places=places), *limits])
    note = (
        "Suppose that any kind of person becomes more or less common, by up to the factor shown, "
        "while no row changes. These are the worst figures over all such mixes of the audited "
        "rows. They leave out sampling error, and a real shift can be larger or bring new kinds "
        "of people."
    )
    if report.settings["control_features"]:
        note += " For a gap, the factor applies within each group in each stratum."
    headings = ["measure", "now", *(f"factor {ratio:g}" for ratio in table.columns[1:])]
    yield Block("Under another mix of people", [note], [TextTable.of(headings, rows)])


SECTION = Section(_compute, show=_show)
