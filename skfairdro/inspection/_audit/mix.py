"""The worst error and gaps under another mix of people, from the decisions already at hand."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from skfairdro._data.groups.encode import read_groups
from skfairdro.inspection._audit.bounds import Requirement
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.tables import has_direction, why_not_measured
from skfairdro.metrics._mix.request import MixRequest, check_exact
from skfairdro.metrics._mix.worst import worst_error, worst_gap

RATIOS = (1.0, 1.1, 1.25, 1.5)
EVERYONE = "(all rows)"
_MOST_RATES = 24  # of classes times rates, as each takes a pass over the rows


def mix_table(
    audited: AuditInputs, requirements: Mapping[str | None, list[Requirement]]
) -> pd.DataFrame | None:
    """What ``worst_case_mix`` finds at each of ``RATIOS``, for the error and each judged gap."""
    found = {}
    if audited.decisions.y is not None and not audited.too_few:
        everyone = read_groups(np.zeros(audited.n_rows, dtype=np.intp))
        rows = replace(audited.decisions, groups=everyone, min_group_size=1)
        error = MixRequest(rows, [], None, None).error
        name = "mean_loss" if audited.regression else "error_rate"
        found[EVERYONE, name] = [worst_error(error, ratio).value for ratio in RATIOS]
    for key, part in audited.parts.items():
        for asked in requirements[key]:
            if (request := _gap_request(part, asked)) is not None:
                name = "one_sided_" * asked.one_sided + asked.criterion.name
                worst = [worst_gap(request.gaps, ratio).value for ratio in RATIOS[1:]]
                found[part.attribute, name] = [request.gap, *worst]
    if not found:
        return None
    index = pd.MultiIndex.from_tuples(list(found), names=["attribute", "quantity"])
    return pd.DataFrame(list(found.values()), index, pd.Index(RATIOS, name="ratio"))


def _gap_request(audited: AuditInputs, asked: Requirement) -> MixRequest | None:
    """None where the worst case is not exact: for estimates, overlaps or whole distributions."""
    overlap = audited.decisions.groups.membership.sum(axis=0).max(initial=0) > 1
    if audited.estimated or overlap or why_not_measured(audited, asked.criterion):
        return None
    if asked.one_sided and not has_direction(audited, asked.criterion):
        return None
    try:
        check_exact(asked.criterion)
    except ValueError:
        return None
    rows = audited.against_reference if asked.one_sided else audited.decisions
    request = MixRequest(rows, [rows], asked.criterion, None)
    many = request.cells[0].sizes[..., 0].size > _MOST_RATES
    return None if many or np.isnan(request.gap) else request
