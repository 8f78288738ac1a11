"""The argument ``period``: labels in their natural order, or dates put into bins."""

import re
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from skfairdro._data.containers import as_column, as_table, column_at, in_native_order
from skfairdro._utils.limits import PERIODS
from skfairdro._utils.text import count_of_rows
from skfairdro._utils.types import Indices

_MOST_BINS = 36
_UNITS = {"D": "%Y-%m-%d", "W": "%G-W%V", "M": "%Y-%m", "Q": "%YQ%q", "Y": "%Y"}
_ISO_DATE = r"\d{4}([-/])\d\d\1\d\d.*"
_LOCAL_DATE = r"(\d\d?)[-/.](\d\d?)[-/.](\d{4}).*"
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = re.compile(
    rf"\b({'|'.join(_MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|t?ember|ober)?(?![a-z])"
)


def read_periods(period: Any) -> dict[str, Indices]:
    """The rows of each period, by its title and in the order of time."""
    if len(shape := np.shape(period)) > 1:
        if shape[1:] != (1,):
            raise ValueError(f"period has shape {shape}; pass one label or date for each row.")
        period = column_at(as_table(period), 0)
    column = pd.Series(in_native_order(as_column(period)))
    codes, distinct = pd.factorize(column)
    levels = pd.Series(distinct.tolist())
    blank = [pd.isna(each) or (isinstance(each, str) and not each.strip()) for each in levels]
    if (missing := np.append(blank, True).astype(bool)[codes]).any():
        raise ValueError(
            f"period is missing in {count_of_rows(missing.sum())}, such as row "
            f"{missing.argmax()}. Give those rows a period, or drop them."
        )
    if getattr(column.dtype, "ordered", False):
        places = column.dtype.categories.get_indexer(levels)
        ranks, titles = np.argsort(np.argsort(places)), list(map(str, levels[np.argsort(places)]))
    elif (dates := _as_dates(levels)) is not None:
        ranks, titles = _binned(dates)
    else:
        PERIODS.check(len(levels), "period")
        ranks, titles = _in_natural_order(levels)
    PERIODS.check(len(titles), "period")
    return {title: np.flatnonzero(ranks[codes] == k) for k, title in enumerate(titles)}


def _as_dates(levels: pd.Series) -> pd.Series | None:
    """The local times that some values stand for; None if they are labels."""
    kind = infer_dtype(levels)
    if kind == "string" and levels.str.fullmatch(_ISO_DATE).all():
        dates = pd.to_datetime(levels.str[:10].str.replace("/", "-"), "coerce", format="%Y-%m-%d")
    elif kind == "string" and levels.str.fullmatch(_LOCAL_DATE).all():
        parts = levels.str.extract(_LOCAL_DATE).astype(int)
        order = ["day", "month"] if parts[0].max() > len(_MONTHS) else ["month", "day"]
        if parts[[0, 1]].max(axis=None) <= len(_MONTHS) and parts[[0, 1]].nunique().min() > 1:
            raise ValueError(
                f"period has dates such as {levels[0]!r}, in which the day cannot be told from the "
                "month. Convert them with pandas.to_datetime."
            )
        dates = pd.to_datetime(parts.set_axis([*order, "year"], axis=1), errors="coerce")
    elif kind in ("date", "datetime", "datetime64"):
        return pd.to_datetime(levels, utc=levels.dtype == object).dt.tz_localize(None)
    else:
        return None
    if dates.isna().any():
        raise ValueError(f"period has {levels[dates.isna()].iloc[0]!r}, which is not a date.")
    return dates


def _binned(dates: pd.Series) -> tuple[Indices, list[str]]:
    """Days, weeks, months, quarters or years: the shortest that are few enough.

    Of units that make as many bins, the longest names them, so the first of a month is that month.
    """
    found = {unit: pd.factorize(dates.dt.to_period(unit), sort=True) for unit in reversed(_UNITS)}
    few = [unit for unit, (_, bins) in found.items() if len(bins) <= _MOST_BINS]
    unit = max(few, key=lambda unit: len(found[unit][1]), default="Y")
    ranks, bins = found[unit]
    return ranks, (bins.start_time if unit == "W" else bins).strftime(_UNITS[unit]).tolist()


def _in_natural_order(levels: pd.Series) -> tuple[Indices, list[str]]:
    """Text goes by its year, its month and its other numbers, and then as it first appears."""
    if infer_dtype(levels) in ("floating", "mixed-integer-float"):
        titles = [f"{each:.15g}" for each in levels]
    else:
        titles = list(map(str, levels))
    keys = list(map(_numbers_in, titles)) if levels.dtype.kind == "O" else levels.tolist()
    ordered = list(dict.fromkeys(titles[i] for i in sorted(range(len(keys)), key=keys.__getitem__)))
    return pd.Index(ordered).get_indexer(titles), ordered


def _numbers_in(title: str) -> list[int]:
    numbers = re.findall(r"\d+", title)
    years = [int(each) for each in numbers if len(each) == 4]
    others = [int(each) for each in numbers if len(each) != 4]
    months = [_MONTHS.index(name) for name in _MONTH.findall(title.lower())]
    # Without a year of four digits, the number beside a month is taken for one, as in "Jan-24".
    return [*years, *months, *others] if years else [*others, *months]
