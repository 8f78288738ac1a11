"""Whether the audited rows are ones that the model was fitted on. Their intervals prove nothing."""

from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import bdtrc

from skfairdro._data.columns import distinct, holds_numbers, numbers
from skfairdro._data.containers import column_at
from skfairdro._data.screening import unscreened
from skfairdro._models.stack import NestedModel
from skfairdro._models.verdict import FairnessResult
from skfairdro._utils.text import quietly
from skfairdro._utils.types import Floats, Indices
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.metrics._intervals.single import clopper_pearson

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
    sizes = [np.sort(part.decisions.groups.totals(np.ones(part.n_rows))) for part in audited.parts]
    return any(np.array_equal(now, np.sort(v.groups["count"])) for now in sizes for v in verdicts)


def _checksum(nested: NestedModel, X: Any) -> float | None:
    """None if another library's wrapper hands the model other columns than those of ``X``."""
    if (net := nested.info.net) is None:
        return None
    try:
        with unscreened(), quietly():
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
    """A hash of each row, whatever the container and the types that hold its values."""
    table = table.tocsc() if sparse.issparse(table) else table
    codes = np.zeros(table.shape[0], dtype=np.uint64)
    for j in range(table.shape[1]):
        codes = codes * np.uint64(1_000_003) + _cell_codes(column_at(table, j))
    return codes.view(np.int64)


def _cell_codes(column: Any) -> Any:
    if holds_numbers(column) and column.dtype.kind != "c":
        return _number_codes(numbers(column, ""))
    rows, levels = distinct(column)
    levels.append(np.nan)
    numeric = np.array([isinstance(level, int | float) for level in levels])
    codes = pd.util.hash_array(np.array(list(map(str, levels)), dtype=object))
    codes[numeric] = _number_codes(np.array(list(compress(levels, numeric)), dtype=np.float64))
    return codes[rows]


def _number_codes(values: Floats) -> Any:
    """In single precision, as one of the two tables may have been stored so."""
    with np.errstate(over="ignore"):
        return pd.util.hash_array(np.nan_to_num(values.astype(np.float32), nan=np.pi) + 0.0)
