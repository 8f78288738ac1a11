"""Pass, fail or inconclusive for each group: where the interval of its gap lies against a bound."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._utils.text import count_of_rows, some
from skfairdro._utils.types import Indices, Mask
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.pairs import Pairs, pairs_of
from skfairdro.inspection._audit.requirements import Requirement
from skfairdro.inspection._audit.score_intervals import effective_sizes
from skfairdro.metrics._cells import Cells, RateCells

# In each group, before an approximate interval can pass: of a rate, and of an amount.
_FEWEST_FOR_RATE, _FEWEST_FOR_MEAN = 30, 100
_COLUMNS = [
    *("protected", "reference", "gap", "gap_low", "gap_high", "bound", "verdict"),
    *("ratio", "ratio_low", "ratio_high", "one_sided", "bound_from", "note"),
]
_MOST_NAMED = 4
_WORST_FIRST = ["fail", "inconclusive", "pass", None]


def verdict_on(low: float, high: float, bound: float) -> str | None:
    """The verdict on a gap that lies from ``low`` to ``high``; None without a bound."""
    if np.isnan(bound):
        return None
    return "pass" if high <= bound else "fail" if low > bound else "inconclusive"


def doubt_about_rows(dependence: str | None) -> str | None:
    """Why the rows' decisions are not independent. Chance in each of them is no reason."""
    if dependence is None or "random" in dependence:
        return None
    return "A row's decision depends on other rows."


def verdict_table(
    audited: AuditInputs, requirements: Sequence[list[Requirement]], doubt: str | None
) -> pd.DataFrame:
    """A row for each attribute, criterion and group. ``doubt`` says why no interval is trusted."""
    keys, rows = [], []
    for part, each in zip(audited.parts, requirements, strict=True):
        for asked in each:
            unmeasured = {"verdict": verdict_on(np.nan, np.nan, asked.bound), "lead": np.inf}
            terms = {"bound": asked.bound, "one_sided": asked.one_sided, "bound_from": asked.source}
            found: list[Any] = [unmeasured | terms | row for row in _rows(part, asked, doubt)]
            found.sort(key=lambda row: (_WORST_FIRST.index(row["verdict"]), row["lead"]))
            keys += [(part.attribute, asked.criterion.name)] * len(found)
            rows += found
    index = pd.MultiIndex.from_tuples(keys, names=["attribute", "criterion"])
    table = pd.DataFrame(rows, index, _COLUMNS)
    for name in ("protected", "reference", "verdict", "bound_from"):
        table[name] = pd.Series([row.get(name) for row in rows], index, dtype=object)
    return table


def _rows(audited: AuditInputs, asked: Requirement, doubt: str | None) -> list[dict[str, Any]]:
    if reason := audited.why_not_measured(asked.criterion, asked.one_sided):
        return [{"note": f"Not measured: {reason}."}]
    judge = _Judge(audited, asked, audited.compared(asked.one_sided).cells(asked.criterion), doubt)
    rows = [judge.row(kind) for kind in range(judge.grid.shape[1]) if kind != judge.anchor]
    return rows or [{"note": "Not measured: there are no two groups to compare."}]


@dataclass(frozen=True)
class _Judge:
    """The verdicts on one requirement. A *kind* is a group in all the strata, and has one row.

    Against a one-sided bound, a kind must not fall short of the reference. Otherwise it must not
    fall short of any other kind, and the ``anchor``, which has no row, must not fall short of it.
    So every ordered pair belongs to one row, and all rows pass only if the whole gap would. That
    needs no correction for their number: it is wrong only if the truly worst pair's limit is.
    """

    audited: AuditInputs
    asked: Requirement
    cells: Cells
    doubt: str | None

    @cached_property
    def grid(self) -> Indices:
        """The group of each stratum and kind."""
        return np.array(self.cells.groups.strata)

    @cached_property
    def pairs(self) -> Pairs:
        return pairs_of(self.audited, self.cells)

    @cached_property
    def _is_reference(self) -> Mask:
        return self.audited.comparison.groups.is_reference[self.grid[0]]

    @cached_property
    def anchor(self) -> int:
        """The reference, or else the kind that falls least short of the others."""
        if self._is_reference.any():
            return int(self._is_reference.argmax())
        sizes = self.audited.sizes[self.grid].sum(axis=0)
        if not self.cells.comparable:
            return int(sizes.argmax())
        gaps = (self.pairs.rough(*self._rivals(kind)).gap for kind in range(len(sizes)))
        return int(np.lexsort([-sizes, list(map(np.fmax.reduce, gaps))])[0])

    def row(self, kind: int) -> dict[str, Any]:
        """A kind's verdict, and its figures against the reference or else its worst rival."""
        groups, own = self.cells.groups, self.grid[:, kind]
        both = self.grid[:, [kind, self.anchor]].ravel()
        if not (self.cells.comparable and (pair := self._worst_pair(own, self._links(kind)))):
            few = self._too_few(both)
            return {
                "protected": self._titles[kind],
                "reference": self._titles[self.anchor],
                "note": few or "Not measured: there are no two groups whose rates are defined.",
            }
        worst, row = pair, self._figures(*pair)
        verdict = verdict_on(row["gap_low"], row["gap_high"], self.asked.bound)
        if self._is_reference.any() and not self.audited.comparison.groups.is_reference[pair[1]]:
            named = self.grid[:, [kind, self.anchor]].T
            pair = self._worst_pair(own, np.hstack([named, named[::-1]])) or pair
            row = self._figures(*pair)
        involved = both if self.asked.one_sided else self.grid.ravel()
        notes = self._obstacles(involved, row) if verdict in ("pass", "inconclusive") else []
        if verdict == "pass" and not notes:
            notes = self._unsettled(self._links(kind))
        verdict = "inconclusive" if notes else verdict
        if verdict == "fail" and worst != pair:
            notes.append(f"Its gap to {groups.titles[worst[1]]} is above the bound.")
        elif verdict == "fail" and self._is_reference.any():
            notes += filter(None, [self._too_few(self.grid[:, self.anchor])])
        if verdict and (unknown := self.audited.n_ungrouped):
            notes.append(f"The verdict leaves out {count_of_rows(unknown)} whose group is missing.")
        protected, reference = (groups.titles[group] for group in pair)
        names = {"protected": protected, "reference": reference}
        return row | names | {"verdict": verdict, "note": " ".join(notes)}

    def _rivals(self, kind: int) -> Indices:
        others = self.grid[:, self._contenders[self._contenders != kind]]
        return np.array([self.grid[:, kind].repeat(others.shape[1]), others.ravel()])

    def _links(self, kind: int) -> Indices:
        """The pairs that a kind answers for: the groups that may fall short, and of which."""
        if self.asked.one_sided:
            return self.grid[:, [kind, self.anchor]].T
        return np.hstack([self._rivals(kind), self.grid[:, [self.anchor, kind]].T])

    def _worst_pair(self, own: Indices, links: Indices) -> tuple[int, int] | None:
        """The pair of largest gap, among those with a reference if any, unless another fails."""

        def pair(at: Any) -> tuple[int, int]:
            first, second = links[:, at].tolist()
            return (first, second) if first in own else (second, first)

        gap, low, _ = self.pairs.rough(*links)
        if not len(known := np.flatnonzero(~np.isnan(gap))):
            return None
        named = self.audited.comparison.groups.is_reference[links[:, known]].any(axis=0)
        widest, surest = known[np.lexsort([gap[known], named])[-1]], known[low[known].argmax()]
        for at in (widest, surest) if surest != widest and gap[surest] > self.asked.bound else ():
            if self.pairs.shortfall(*links[:, at]).low > self.asked.bound:
                return pair(at)
        return pair(widest)

    def _figures(self, group: int, other: int) -> dict[str, Any]:
        own = self.pairs.shortfall(group, other)
        both = own if self.asked.one_sided else np.maximum(own, self.pairs.shortfall(other, group))
        row = dict(zip(("gap", "gap_low", "gap_high"), np.maximum(both, 0).tolist(), strict=True))
        if self.cells.ratio:
            row |= {"ratio": 1 - own.gap, "ratio_low": 1 - own.high, "ratio_high": 1 - own.low}
        return row | {"lead": -own.gap}

    def _obstacles(self, involved: Indices, row: dict[str, Any]) -> list[str]:
        """What rules out a pass, however narrow the interval."""
        if self.audited.estimated:
            return ["The groups are only estimated, so there is no interval."]
        if np.isnan(row["gap_high"]):
            return ["This criterion has no interval."]
        cells = self.cells
        found = [self._too_few(involved, cells.groups.dropped.texts)]
        if len(few := involved[self._too_rough[involved]]):
            names = some((cells.groups.titles[g] for g in few), "; ", _MOST_NAMED)
            found.append(f"Too few {self._units} for an approximate interval: {names}.")
        if self.asked.absent:
            found.append(f"No audited rows of: {some(self.asked.absent, '; ')}.")
        return list(filter(None, [*found, self.doubt]))

    def _unsettled(self, links: Indices) -> list[str]:
        """Another of the kind's pairs whose gap may be above the bound."""
        if links.shape[1] <= 2 - self.asked.one_sided:  # the row shows the only one
            return []
        if (at := self.pairs.unsettled(links[0], links[1], self.asked.bound)) is None:
            return []
        first, second = (self.cells.groups.titles[group] for group in links[:, at])
        return [f"The gap between {first} and {second} may be above the bound."]

    def _too_few(self, involved: Indices, more: Sequence[str] = ()) -> str:
        """Those of some groups that are left out. Only their sizes are told, and not by label."""
        small = involved[self._small[involved]]
        texts = [*map(self._with_size, small[:_MOST_NAMED]), *more]
        if len(small) > _MOST_NAMED:
            texts.insert(_MOST_NAMED, f"{len(small) - _MOST_NAMED:,} more")
        return f"Too few {self._units} to compare: {'; '.join(texts)}." if texts else ""

    def _with_size(self, group: int) -> str:
        size = self.audited.sizes[group]
        enough = size >= self.cells.rows.min_group_size and not self.audited.withheld[group]
        partly = ", but fewer in one of its rates" * int(enough)
        return f"{self.cells.groups.titles[group]} ({count_of_rows(size)}{partly})"

    @property
    def _units(self) -> str:
        return "rows" if self.cells.rows.people is None else "people"

    @cached_property
    def _contenders(self) -> Indices:
        return np.union1d(self.pairs.contenders(self.grid), np.flatnonzero(self._is_reference))

    @cached_property
    def _small(self) -> Mask:
        return ~np.asarray(self.cells.large.all(axis=(0, 1)))

    @cached_property
    def _too_rough(self) -> Mask:
        cells, on_rates = self.cells, isinstance(self.cells, RateCells)
        approximate = self.audited.weighted or cells.rows.people is not None
        least = _FEWEST_FOR_RATE * approximate if on_rates else _FEWEST_FOR_MEAN
        return cells.counted.any(axis=(0, 1)) & (effective_sizes(cells) < least)

    @cached_property
    def _titles(self) -> list[str]:
        """Each kind, without a stratum."""
        groups, n = self.cells.groups, self.cells.groups.n_controls
        codes = groups.codes[self.grid[0], n:]
        return replace(groups, names=groups.names[n:], levels=groups.levels[n:], codes=codes).titles
