"""Figures that are held against what was expected of them, and the alarms among those.

A check raises an alarm only if its whole interval lies outside what is tolerated. So a trifle is no
alarm on any number of rows, and chance raises one only if an interval misses. The checks of a
report share one chance of that, by Bonferroni's inequality, which holds however they depend on
each other. It is divided equally among the names, then among a name's scopes, and then among a
scope's checks, so that a hundred groups take nothing from the check of all the rows.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from skfairdro.metrics._intervals.single import Estimate

ALL_ROWS = "all rows"
TRIFLE = 0.1  # of the figure that was expected
_MOST_POINTS = 0.03
_MOST_FALSE_ALARMS = 0.05
_COLUMNS = [
    *("scope", "subject", "count", "value", "value_low", "value_high"),
    *("expected", "tolerated_low", "tolerated_high", "alarm"),
]


class Where(NamedTuple):
    """The rows of a check: all of them, or a group, a period or an end of the scores."""

    scope: str
    subject: str
    n_rows: int


@dataclass(frozen=True)
class Check:
    """One figure. ``estimate`` gives it with limits that miss with a given chance.

    Where nothing is ``expected``, the figure is only shown.
    """

    name: str
    where: Where
    estimate: Callable[[float], Estimate]
    expected: float = np.nan
    tolerated: tuple[float, float] = (-np.inf, np.inf)


def trifle_in_rate(rate: float) -> float:
    """A tenth of the share of the rarer side, such as 1 point at 10%, and at most 3 points."""
    return min(TRIFLE * min(rate, 1 - rate), _MOST_POINTS)


def run_checks(checks: Sequence[Check], alpha: float, periods: Sequence[str]) -> dict[str, Any]:
    """The report's tables of all ``checks``, of the alarms, and of the checks by period."""
    sizes = Counter((each.name, each.where.scope) for each in checks)
    scopes = Counter(name for name, _ in sizes)
    judged = {each.name for each in checks if not np.isnan(each.expected)}
    alpha, rows = min(alpha, _MOST_FALSE_ALARMS) / max(len(judged), 1), []
    for each in checks:
        value, low, high = each.estimate(
            alpha / scopes[each.name] / sizes[each.name, each.where.scope]
        )
        alarm = bool(high < each.tolerated[0] or low > each.tolerated[1])
        figures = value, low, high, each.expected, *each.tolerated, alarm
        rows.append((*each.where, *figures))
    index = pd.Index([each.name for each in checks], name="check", dtype=object)
    table = pd.DataFrame(rows, index, _COLUMNS).astype({"alarm": bool})
    found = {"checks": table, "alarms": table[table["alarm"]].drop(columns="alarm")}
    if periods:
        found["periods"] = _by_period(table[table["scope"] == "period"], periods)
    return found


def _by_period(table: pd.DataFrame, periods: Sequence[str]) -> pd.DataFrame:
    """Every period under every check, also where it has too few people for a figure."""
    every = pd.MultiIndex.from_product([table.index.unique(), periods], names=["check", "period"])
    table = table.set_index("subject", append=True).drop(columns="scope").reindex(every)
    return table.assign(alarm=table["alarm"].eq(True), count=table["count"].astype("Int64"))
