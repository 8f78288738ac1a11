"""The tables of an audit whose groups are known only as probabilities. They have no intervals."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
from scipy import sparse

from skfairdro._data.columns import holds_numbers, numbers
from skfairdro._data.containers import column_at, column_names, table_or_none, take_rows
from skfairdro._data.groups.probabilities import ESTIMATES, group_probabilities
from skfairdro._data.proxies import copying_column
from skfairdro._utils.types import Floats
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.metrics._cells import Cells
from skfairdro.metrics._criteria import RATES, SELECTION_RATE, Criterion, Rate, RateSet

_ROWS_READ = 1000


def can_estimate(audited: AuditInputs, criterion: Criterion) -> bool:
    """Whether probabilities give both estimates of the criterion's statistics."""
    try:
        audited.decisions.cells(criterion)
    except ValueError:
        return False
    return True


def estimated_rates(audited: AuditInputs) -> dict[Rate, Floats]:
    """Each rate that can be estimated, with a row for each class that is compared."""
    # Beside another rate, errors are those of each class against the rest, as in measured groups.
    each = {
        rate: RateSet(rate.name, rate, *[SELECTION_RATE] * rate.counts_errors)
        for rate in RATES.values()
        if audited.y is not None or not rate.needs_labels
    }
    return {
        rate: audited.decisions.cells(alone).values(audited.predicted)[:, 0]
        for rate, alone in each.items()
        if can_estimate(audited, alone)
    }


def both_estimates(audited: AuditInputs, cells: Cells) -> dict[str, float]:
    """The gap by the weighted estimate and by the linear one."""
    values = cells.values(audited.predicted, audited.decisions.proba)
    # With one estimate's values in the place of both, the larger of the two gaps is its own.
    return {
        name: float(cells.spreads(np.tile(values[..., stratum], 2)).max())
        if cells.defined
        else np.nan
        for name, stratum in zip(ESTIMATES, cells.groups.strata, strict=True)
    }


def copied_input(audited: AuditInputs) -> Hashable | None:
    """A column of X that repeats the probability of some group, if there is one."""
    if audited.X is None or (table := table_or_none(audited.X)) is None:
        return None
    rows = np.arange(0, audited.n_rows, audited.n_rows // _ROWS_READ + 1)
    table, proba = take_rows(table, rows), group_probabilities(audited.decisions.groups)[rows]
    if sparse.issparse(table):
        return copying_column(table, proba)
    columns = {j: column_at(table, j) for j in range(table.shape[1])}
    numeric = pd.DataFrame(
        {j: numbers(c, j) for j, c in columns.items() if holds_numbers(c) and c.dtype.kind != "c"}
    )
    found = None if numeric.empty else copying_column(numeric.to_numpy(), proba)
    return None if found is None else column_names(table)[numeric.columns[found]]
