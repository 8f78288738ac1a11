"""Which columns have moved from those of the reference rows, by the population stability index.

Its bins are the reference's deciles or the common levels, and one for missing values, which include
empty text. Such bins hide a move among many small levels, or among the few amounts in a column that
is mostly zero. So those rows are also compared by themselves, and the index is theirs if only they
have clearly moved. Dates and durations are compared as numbers, and storage in float32 is no shift.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from scipy import sparse
from scipy.special import gammaincc, xlogy

from skfairdro._data.columns import distinct, holds_numbers, numbers
from skfairdro._data.containers import as_table, column_at, column_names
from skfairdro._utils.text import count_of_rows, some
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro.inspection._audit.checks import TRIFLE
from skfairdro.inspection._audit.data import ReportData
from skfairdro.inspection._audit.layout import Block, TextTable
from skfairdro.inspection._audit.phrases import amount, figure
from skfairdro.inspection._audit.score_drift import drift_checks, reference_scores
from skfairdro.inspection._audit.section import Audit, Section

_LARGE_PSI = 0.25
_MANY_NEW, _NEARLY_ALL = 0.25, 0.95
_BINS = 10
_RARE = 0.01  # levels under this share of all the rows have one bin
_HEAVY, _HEAVY_ROWS = 0.1, 20  # but not one that has this share of either table, and as many rows
_BY_CHANCE = 1e-4
_EMPTY = 1e-4  # the share that stands for an empty bin
_MISSING = 0  # its bin
_SHUFFLES = 100
_TIMES = {"date": "M", "datetime": "M", "timedelta": "m"}  # among objects
_MOST_COLUMNS = 60


def _compute(audit: Audit) -> dict[str, Any]:
    table, then = None if audit.reference is None else _by_column(audit), reference_scores(audit)
    moved = table is not None and bool(table["status"].ne("").any())
    found = {
        "drift": table,
        "checks": list(drift_checks(audit, then, moved)),
        "drift_from": "first period" if then is None else "reference rows",
    }
    if then is not None and (now := audit.inputs.score) is not None and not audit.inputs.too_few:
        counts = _counts(_by_range(now, then)[0])
        psi = _stability_index(*counts / counts.sum(axis=1, keepdims=True))
        found["score"] = {"psi": psi, "mean": float(now.mean()), "was": float(then.mean())}
    return found


def _by_column(audit: Audit) -> pd.DataFrame:
    """A row for each column. One that the model reads as categories is never cut into bins."""
    tables = as_table(audit.inputs.X), as_table(audit.reference)
    names, categorical = column_names(tables[0]), audit.inputs.stack.categorical
    now, then = (table.tocsc() if sparse.issparse(table) else table for table in tables)
    repeats = audit.inputs.rows_a_person
    rows = [
        _compare(column_at(now, j), column_at(then, j), name in categorical, repeats)
        for j, name in enumerate(names)
    ]
    return pd.DataFrame(rows, pd.Index(names, name="column", tupleize_cols=False))


def _stability_index(now: Floats, then: Floats) -> float:
    """The population stability index of two sets of shares."""
    now, then = np.maximum(now, _EMPTY), np.maximum(then, _EMPTY)
    return float((now - then) @ np.log(now / then))


def _compare(now: Any, then: Any, categorical: bool, repeats: float) -> dict[str, Any]:
    """As evidence of a shift, so many ``repeats`` count as one row, in either table."""

    def clear(bins: Sequence[Any], least: float = _LARGE_PSI) -> float:
        return _clear_index(np.rint(_counts(bins) / repeats).astype(np.intp), least)

    values, old_values = _numbers(now), _numbers(then)
    categorical |= old_values is None or isinstance(then.dtype, pd.CategoricalDtype)
    measured = not categorical and pd.Series(old_values).nunique() > _BINS
    if values is not None and old_values is not None:
        now, then = _in_one_precision(values, old_values)
    by_range = measured and values is not None
    levels = [] if by_range else _levels(now, then)
    bins, new = _by_range(now, then) if by_range else _by_level(levels)
    # Rare levels share a bin, which hides a new coding. Those seen once foretell the new ones.
    sizes = np.zeros(0) if measured else np.bincount(distinct(then)[0] + 1)[1:]
    foretold = sizes[sizes <= repeats].sum() / len(then)
    recoded = new.mean() - foretold > _MANY_NEW + 2 / np.sqrt(min(len(now), len(then)) / repeats)
    counts = _counts(bins)
    shares = counts / counts.sum(axis=1, keepdims=True)
    psi, (missing, was_missing) = _stability_index(*shares), shares[:, _MISSING]
    emptied = missing == 1 and was_missing ** (len(now) / repeats) < _BY_CHANCE
    lost = missing - was_missing > (1 - was_missing) / 2
    blank = lost and (emptied or clear([each == _MISSING for each in bins], 0) > 0)
    rests = [_rest_by_range(now, then)] if by_range else []
    if not by_range or _could_be_codes(now, then):
        rests.append(_rest_by_level(_levels(now, then) if by_range else levels))
    hidden, stuck = max(map(clear, rests)), _is_stuck(bins[0], bins[1], repeats)
    moved = hidden > 0 or (psi > _LARGE_PSI and clear(bins, 0) > 0)
    return {
        "psi": psi if psi > _LARGE_PSI else max(psi, hidden),
        "missing_reference": was_missing,
        "missing": missing,
        "new": new.mean(),
        "status": "blank" if blank else "shifted" if moved or recoded or stuck else "",
    }


def _counts(bins: Sequence[Any]) -> Indices:
    """The rows in each bin: now, and in the reference."""
    size = max(each.max(initial=0) for each in bins) + 1
    return np.array([np.bincount(each, minlength=size) for each in bins])


def _clear_index(counts: Indices, least: float) -> float:
    """An index of how far two sets of ``counts`` differ, if that is beyond chance and ``least``.

    It is the likelihood ratio statistic less its mean when the rows are shuffled, on the scale of
    the stability index. Unlike that index, it is not inflated by bins that hold only a few rows.
    Otherwise the result is 0.
    """
    single = counts.sum(axis=0) <= 1  # each says nothing alone
    counts = np.column_stack([counts[:, ~single], counts[:, single].sum(axis=1)])
    pooled, (n, m) = counts.sum(axis=0), counts.sum(axis=1).tolist()
    if not (n and m):
        return 0.0

    def statistic(now: Indices) -> Any:
        expected = np.maximum(pooled, 1) / (n + m)
        parts = [xlogy(k, k / (size * expected)) for k, size in ((now, n), (pooled - now, m))]
        return 2 * np.add(*parts).sum(axis=-1)

    found, scale = statistic(counts[0]), 1 / n + 1 / m
    if found * scale <= least:
        return 0.0
    by_chance = statistic(
        np.random.default_rng(0).multivariate_hypergeometric(pooled, n, _SHUFFLES)
    )
    # The tail is that of a gamma law, with room for the error of so few shuffles.
    mean = by_chance.mean()
    spread = max(1.25 * by_chance.var(), 2 * mean, 1e-9)
    clear = gammaincc(max(mean**2 / spread, 0.5), found * max(mean / spread, 0.25)) < _BY_CHANCE
    index = float((found - mean) * scale)
    return index if clear and index > least else 0.0


def _is_stuck(now: Indices, then: Indices, repeats: float) -> bool:
    """Whether all values lie in one bin, beyond chance. The index misses a rare flag that died."""
    now, then = now[now != _MISSING], then[then != _MISSING]
    if not len(now) or np.ptp(now):
        return False
    others = np.sum(then != now[0]) / repeats
    return bool((len(then) / (len(then) + len(now))) ** others < _BY_CHANCE)


def _numbers(column: Any) -> Floats | None:
    """Numbers, also as categories, and dates and durations in microseconds; None for others."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        levels = _numbers(pd.Series(column.dtype.categories))
        return None if levels is None else np.append(levels, np.nan)[column.array.codes]
    kind = _TIMES.get(infer_dtype(column), "O") if column.dtype == object else column.dtype.kind
    if kind in "mM":
        times = pd.Series(column)
        if not isinstance(times.dtype, np.dtype | pd.DatetimeTZDtype):
            times = times.astype(object)  # Arrow's types have no common way to ticks
        times = pd.to_datetime(times, utc=True) if kind == "M" else pd.to_timedelta(times)
        return np.where(times.isna(), np.nan, times.dt.as_unit("us").array.asi8)
    return numbers(column, "") if holds_numbers(column) and kind != "c" else None


@np.errstate(over="ignore")
def _in_one_precision(now: Floats, then: Floats) -> tuple[Floats, Floats]:
    """Both in single precision, if either has been stored so."""
    single = [each.astype(np.float32).astype(np.float64) for each in (now, then)]
    stored = map(partial(np.array_equal, equal_nan=True), single, (now, then))
    return (single[0], single[1]) if any(stored) else (now, then)


def _could_be_codes(now: Floats, then: Floats) -> bool:
    """Whether the values are whole numbers, nearly all of which the reference has too."""
    known = now[np.isfinite(now)]
    return len(known) > 0 and not (known % 1).any() and np.isin(known, then).mean() > _NEARLY_ALL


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


def _rest_by_range(now: Floats, then: Floats) -> list[Indices]:
    """Bins for the values that are left beside missing ones and those that fill a decile.

    Among all the rows, even a change of unit in a few amounts beside many zeros hardly shows.
    """
    known = then[~np.isnan(then)]
    values, counts = np.unique(known, return_counts=True)
    heavy = values[counts >= len(known) / _BINS]
    rest = [each[~(np.isnan(each) | np.isin(each, heavy))] for each in (now, then)]
    if not 0 < len(rest[1]) <= len(then) / 2:
        return [np.zeros(0, np.intp)] * 2
    edges = np.quantile(np.concatenate(rest), np.arange(1, _BINS) / _BINS, method="inverted_cdf")
    return [edges.searchsorted(each) for each in rest]


def _levels(now: Any, then: Any) -> list[Indices]:
    """A bin for each level of the two columns, however rare."""
    places: dict[Any, int] = {}
    bins = []
    for rows, levels in map(distinct, (now, then)):
        blank = {v for v in levels if isinstance(v, str) and not v.strip()}
        found = [_MISSING if v in blank else places.setdefault(v, len(places) + 1) for v in levels]
        bins.append(np.array([*found, _MISSING])[rows])
    return bins


def _by_level(levels: list[Indices]) -> tuple[list[Indices], Mask]:
    """A bin for each common level and one for all others, and the new levels.

    Levels that were picked for being common in a small reference would look less so in any sample.
    """
    counts = _counts(levels)
    heavy = counts >= np.maximum(_HEAVY * counts.sum(axis=1, keepdims=True), _HEAVY_ROWS)
    common = heavy.any(axis=0) | (counts.sum(axis=0) >= max(_RARE * counts.sum(), 2))
    places = np.where(common, 1 + common.cumsum(), 1)
    places[_MISSING] = _MISSING
    return [places[each] for each in levels], (counts[1] == 0)[levels[0]] & (levels[0] != _MISSING)


def _rest_by_level(levels: list[Indices]) -> list[Indices]:
    """The ``levels`` that are not missing, without one that most of the reference has."""
    known = [each[each != _MISSING] for each in levels]
    main = np.flatnonzero(np.bincount(known[1]) > len(known[1]) / 2)
    return [each[~np.isin(each, main)] for each in known]


def _quoted(names: Any) -> str:
    return some(f"“{name}”" for name in names)


def _alerts(report: ReportData) -> Iterator[str]:
    if report.drift is not None and len(blank := report.drift.query("status == 'blank'")):
        yield f"Gone blank since the reference rows: {_quoted(blank.index)}. See “Drift”."


def _findings(report: ReportData) -> Iterator[str]:
    if report.drift is not None and len(shifted := report.drift.query("status == 'shifted'")):
        largest = shifted["psi"].sort_values(ascending=False, kind="stable")
        yield f"These columns have shifted far from the reference rows: {_quoted(largest.index)}."
    assert report.checks is not None
    excused = report.checks.query("check == 'score_drift' and not alarm")
    if (excused["value_low"] > TRIFLE).any():
        yield (
            "The scores are spread otherwise than those of the reference rows, while neither their "
            "mean nor any column has clearly moved. That raises no alarm, as a model that has "
            "memorised its training rows does so too. To settle it, pass unseen rows as reference."
        )


def _show(report: ReportData) -> Iterator[Block]:
    """The columns, with those that moved most first."""
    if (table := report.drift) is None:
        return
    notes = [
        "The audited rows are compared with the reference, "
        f"{count_of_rows(report.settings['n_reference_rows'] or 0)}"
        f"{', without weights' * report.settings['weighted']}. A population stability index (PSI) "
        f"under 0.1 is commonly read as stable, and one over {_LARGE_PSI} as a large shift. A "
        "value is new if it is a level that the reference lacks, or a number outside its range."
    ]
    if score := report.details.get("score"):
        notes.append(
            f"The score has a PSI of {score['psi']:.3f}, and its mean went from "
            f"{amount(score['was'])} to {amount(score['mean'])}. The KS distance among the alarms "
            "is the most by which the share of the rows under any cut-off has changed."
        )
    if len(table) > _MOST_COLUMNS:
        notes.append(f"Of {len(table):,} columns, the {_MOST_COLUMNS} that moved most are shown.")
    table = table.iloc[np.lexsort([-table["psi"], table["status"] != "blank"])[:_MOST_COLUMNS]]
    rows = [
        [name, figure(psi), *(f"{share:.1%}" for share in shares), status or "-"]
        for name, psi, *shares, status in table.itertuples()
    ]
    headings = ["column", "PSI", "missing before", "missing now", "new values", "status"]
    yield Block("Drift", notes, [TextTable.of(headings, rows)])


SECTION = Section(_compute, alerts=_alerts, findings=_findings, show=_show)
