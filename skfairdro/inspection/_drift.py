"""How each column of the audited rows differs from that of the reference rows."""

from collections.abc import Collection, Hashable
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import chdtri

from skfairdro._data.columns import distinct, holds_numbers, numbers
from skfairdro._data.containers import (
    column_at,
    column_names,
    indexable,
    keep_columns,
    table_or_none,
)
from skfairdro._utils.text import some
from skfairdro._utils.types import Floats, Indices, Mask

LARGE_PSI = 0.25
_MANY_NEW = 0.25
_BINS = 10
_RARE = 0.01  # levels under this share of the reference have one bin
_HEAVY, _HEAVY_ROWS = 0.1, 20  # but not one that has this share of the audited rows, and as many
_BY_CHANCE = 1e-4
_EMPTY = 1e-4  # the share that stands for an empty bin
_MOST_COLUMNS = 10_000
_MISSING = 0  # its bin


def read_reference(reference: Any, X: Any) -> Any:
    """``reference`` in its own container, with the columns of ``X`` in their order."""
    if X is None or (table := table_or_none(X)) is None:
        raise ValueError("reference is compared with X column by column, so X must be a table.")
    if (other := table_or_none(reference)) is None:
        raise ValueError(
            "reference must be a table with the columns of X, such as the training rows; got "
            f"{type(reference).__name__}. To name a group, pass reference_group."
        )
    if table.shape[1] > _MOST_COLUMNS:
        raise ValueError(
            f"reference can be compared in up to {_MOST_COLUMNS:,} columns, and X has "
            f"{table.shape[1]:,}. Leave it out."
        )
    names, found = column_names(table), column_names(other)
    if isinstance(table, pd.DataFrame) and isinstance(other, pd.DataFrame) and names != found:
        if lacking := [name for name in names if found.count(name) != 1]:
            raise ValueError(
                f"reference must have each column of X once, and not so {some(map(repr, lacking))}."
            )
        return keep_columns(indexable(reference), [found.index(name) for name in names])
    if len(names) != len(found):
        raise ValueError(f"reference has {len(found):,} columns, and X has {len(names):,}.")
    return indexable(reference)


def drift_table(table: Any, reference: Any, categorical: Collection[Hashable]) -> pd.DataFrame:
    """A row for each column of two tables. Those named ``categorical`` are never cut into bins."""
    names = column_names(table)
    table, reference = (t.tocsc() if sparse.issparse(t) else t for t in (table, reference))
    rows = [
        _compare(column_at(table, j), column_at(reference, j), name in categorical)
        for j, name in enumerate(names)
    ]
    return pd.DataFrame(rows, pd.Index(names, name="column", tupleize_cols=False))


def stability_index(now: Floats, then: Floats) -> float:
    """The population stability index of two sets of shares."""
    now, then = np.maximum(now, _EMPTY), np.maximum(then, _EMPTY)
    return float((now - then) @ np.log(now / then))


def _compare(now: Any, then: Any, categorical: bool) -> dict[str, Any]:
    values = [] if categorical else [_numbers(now), _numbers(then)]
    measured = bool(values) and values[1] is not None and _is_varied(values[1])
    if measured and values[0] is not None and values[1] is not None:
        bins, new = _by_range(values[0], values[1])
    else:
        bins, new = _by_level(now, then)
    # Rare levels share a bin, which hides a new coding. Those seen once foretell the new ones.
    foretold = 0 if measured else np.count_nonzero(np.bincount(distinct(then)[0] + 1)[1:] == 1)
    recoded = new.mean() - foretold / len(then) > _MANY_NEW + 2 / np.sqrt(min(len(now), len(then)))
    size = max(each.max() for each in bins) + 1
    shares = [np.bincount(each, minlength=size) / len(each) for each in bins]
    psi, missing, was_missing = stability_index(*shares), shares[0][_MISSING], shares[1][_MISSING]
    # Between samples of one population the index is about chi-squared times 1/n + 1/m.
    used = np.count_nonzero(shares[0] + shares[1])
    by_chance = chdtri(max(used - 1, 1), _BY_CHANCE) * (1 / len(now) + 1 / len(then))
    emptied = missing == 1 and was_missing ** len(now) < _RARE
    blank = missing - was_missing > (1 - was_missing) / 2 and (psi > by_chance or emptied)
    shifted = recoded or psi > max(LARGE_PSI, by_chance) or _is_stuck(*bins)
    return {
        "psi": psi,
        "missing_reference": was_missing,
        "missing": missing,
        "new": new.mean(),
        "status": "blank" if blank else "shifted" if shifted else "",
    }


def _is_stuck(now: Indices, then: Indices) -> bool:
    """Whether all values lie in one bin, beyond chance. The index misses a rare flag that died."""
    now, then = now[now != _MISSING], then[then != _MISSING]
    if not len(now) or np.ptp(now):
        return False
    return bool((len(then) / (len(then) + len(now))) ** np.sum(then != now[0]) < _BY_CHANCE)


def _numbers(column: Any) -> Floats | None:
    if column.dtype.kind in "mM":
        return np.where(pd.isna(column), np.nan, _ticks(pd.Series(column)))
    return numbers(column, "") if holds_numbers(column) and column.dtype.kind != "c" else None


def _ticks(times: pd.Series) -> Floats:
    return times.dt.as_unit("us").array.asi8.astype(np.float64)


def _is_varied(values: Floats) -> bool:
    return len(pd.unique(values[~np.isnan(values)])) > _BINS


def _by_range(now: Floats, then: Floats) -> tuple[list[Indices], Mask]:
    """Bins at the reference's deciles, and the values outside its range.

    A value that fills a decile, as zero often does, has a bin to itself.
    """
    known = np.sort(then[~np.isnan(then)])
    edges = np.unique(np.quantile(known, np.arange(1, _BINS) / _BINS, method="inverted_cdf"))
    heavy = known.searchsorted(edges, "right") - known.searchsorted(edges) >= len(known) / _BINS
    edges = np.union1d(edges, np.nextafter(edges[heavy], -np.inf))
    bins = [np.where(np.isnan(v), _MISSING, 1 + edges.searchsorted(v)) for v in (now, then)]
    return bins, (now < known[0]) | (now > known[-1])


def _by_level(now: Any, then: Any) -> tuple[list[Indices], Mask]:
    """A bin for each common level and one for all others, and the new levels."""
    (rows, levels), (old_rows, old_levels) = distinct(now), distinct(then)
    common = dict.fromkeys(
        _frequent(old_rows, old_levels, _RARE * len(then))
        + _frequent(rows, levels, max(_HEAVY * len(now), _HEAVY_ROWS))
    )
    places, known = {level: 2 + k for k, level in enumerate(common)}, set(old_levels)

    def binned(codes: Indices, values: list[Any]) -> Indices:
        found = [_MISSING if _is_blank(value) else places.get(value, 1) for value in values]
        return np.array([*found, _MISSING])[codes]

    new = [level not in known and not _is_blank(level) for level in levels]
    return [binned(rows, levels), binned(old_rows, old_levels)], np.array([*new, False])[rows]


def _frequent(codes: Indices, levels: list[Any], least: float) -> list[Any]:
    return list(compress(levels, np.bincount(codes + 1)[1:] >= least))


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()
