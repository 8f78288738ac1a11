"""Whether the audited rows are ones that the model was fitted on. Their intervals prove nothing."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import bdtrc

from skfairdro._data.columns import holds_numbers, numbers
from skfairdro._data.containers import column_at
from skfairdro._data.screening import unscreened
from skfairdro._models.stack import NestedModel
from skfairdro._models.verdict import FairnessResult
from skfairdro._utils.types import Indices
from skfairdro.inspection._inputs import AuditInputs
from skfairdro.metrics._intervals import clopper_pearson

_BY_CHANCE = 1e-4
_SMALL_SHARE = 0.01


def seen_by_fit(audited: AuditInputs, X: Any) -> bool:
    """Whether ``X``, with its rows of zero weight, is the very table of a fit or its ``X_val``."""
    return any(
        _is_table_of(nested, result, audited, X)
        for nested in audited.stack
        if (result := nested.info.result) is not None
    )


def _is_table_of(nested: NestedModel, result: FairnessResult, audited: AuditInputs, X: Any) -> bool:
    wholes = [result, *filter(None, [result.validation])]
    verdicts = [part for whole in wholes for part in (whole.parts or {"": whole}).values()]
    sums = [verdict.checksums[0] for verdict in verdicts if verdict.checksums is not None]
    if sums and (total := _checksum(nested, X)) is not None:
        if np.isclose(total, sums, rtol=0, atol=1e-6).any():
            return True
        if not nested.steps:
            return False
    # A step may transform its training rows in another way, so only the groups' sizes can tell.
    ones = np.ones(audited.n_rows)
    sizes = [np.sort(part.decisions.groups.totals(ones)) for part in audited.parts.values()]
    return any(np.array_equal(now, np.sort(v.groups["count"])) for now in sizes for v in verdicts)


def _checksum(nested: NestedModel, X: Any) -> float | None:
    """None if another library's wrapper hands the model other columns than those of ``X``."""
    if (net := nested.info.net) is None:
        return None
    try:
        with unscreened(), warnings.catch_warnings(action="ignore"):
            return float(net.encoder.transform(nested.inputs(X)).checksums().sum())
    except (TypeError, ValueError):
        return None


def shares_rows(table: Any, reference: Any) -> bool:
    """Whether more rows of ``table`` are in ``reference`` than a new sample would have there.

    A new row repeats one of the reference about as often as its own rows repeat each other.
    """
    now, then = _row_codes(table), _row_codes(reference)
    if np.array_equal(np.sort(now), np.sort(then)):
        return True
    repeats = int(pd.Series(then).duplicated(keep=False).sum())
    chance = float(clopper_pearson(repeats, len(then), _BY_CHANCE)[1]) + _SMALL_SHARE
    found = int(pd.Series(now).isin(then).sum())
    return chance < 1 and found > 0 and bool(bdtrc(found - 1, len(now), chance) < _BY_CHANCE)


def _row_codes(table: Any) -> Indices:
    """A hash of each row, whatever the types that hold its values."""
    if sparse.issparse(table):
        table = table.toarray() if table.shape[1] <= 64 else table @ _projection(table.shape[1])
    codes = np.zeros(table.shape[0], dtype=np.uint64)
    for j in range(table.shape[1]):
        column = column_at(table, j)
        if holds_numbers(column) and column.dtype.kind != "c":
            values = np.nan_to_num(numbers(column, ""), nan=np.pi) + 0.0
        else:
            values = np.asarray(column, dtype=object).astype(str).astype(object)
        codes = codes * np.uint64(1_000_003) + pd.util.hash_array(values)
    return codes.view(np.int64)


def _projection(n_columns: int) -> Any:
    return np.random.default_rng(0).normal(size=(n_columns, 2))
