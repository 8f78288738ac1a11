"""The most disadvantaged conjunctions of the sensitive columns, by exact branch and bound."""

import hashlib
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from skfairdro._data.groups.encode import refine
from skfairdro._data.groups.membership import Groups
from skfairdro._utils.limits import SEARCH_COLUMNS, SEARCH_STEPS, Limit
from skfairdro._utils.types import Array, Floats, Mask
from skfairdro._utils.validation import NONE, check_parameters, integer, number, options
from skfairdro.metrics._criteria import RATES, Rate, RateSet
from skfairdro.metrics._decisions import Decisions
from skfairdro.metrics._gaps import read_rows
from skfairdro.metrics._intervals.single import rate_interval

_RULES = {
    "rate": options(*RATES),
    "direction": options("lowest", "highest") | NONE,
    "n_subgroups": integer(1),
    "min_group_size": integer(1),
    "subgroup_depth": integer(1) | NONE,
    "size_weight": number(0, 1, "[]"),
    "confidence": number(0, 1, "()"),
}
_STEPS_PER_SPLIT = 5_000  # the fixed cost of a split, in atoms that could be visited meanwhile
_ROUNDING = 1e-12  # of a weighted rate, which must not make a subgroup worse than the whole


def worst_subgroups(
    y_true: ArrayLike | None,
    y_pred: ArrayLike,
    *,
    sensitive_features: Any,
    rate: str = "selection_rate",
    direction: str | None = None,
    n_subgroups: int = 10,
    min_group_size: int = 30,
    subgroup_depth: int | None = None,
    size_weight: float = 0.0,
    confidence: float = 0.95,
    pos_label: Any = None,
    missing_groups: str = "raise",
) -> pd.DataFrame:
    """Find the conjunctions of sensitive columns whose rate is worst, by exact pruned search.

    Parameters
    ----------
    y_true, y_pred, sensitive_features, pos_label, missing_groups
        As in :func:`fairness_gap`, for two classes.
    rate : str, default="selection_rate"
        Any rate of :func:`group_rates`.
    direction : {"lowest", "highest"}, optional
        Which end is worst. By default the highest error rate or false positive rate, and the
        lowest of any other rate.
    n_subgroups : int, default=10
        How many to return, at most.
    min_group_size : int, default=30
        The fewest rows in the denominator of a subgroup's rate.
    subgroup_depth : int, optional
        The most conditions in a conjunction. By default any number.
    size_weight : float from 0 to 1, default=0
        Subgroups are ranked by ``count**size_weight`` times their distance from the overall rate,
        and ties by ``count``. 0 ranks by rate, 0.5 by strength of evidence and 1 by the number of
        people affected. Higher values also prune more.
    confidence : float, default=0.95
        For independent rows that the model was not trained on, the chance that all the intervals
        hold their subgroups' population rates, although the search chose the subgroups.

    Returns
    -------
    DataFrame
        Subgroups that fare worse than the overall rate, worst first. Columns: ``subgroup`` (text),
        ``conditions`` (column name to value), ``count``, ``rate``, ``rate_low``, ``rate_high`` and
        ``overall_rate``. Conjunctions that hold the same rows appear once, with the fewest
        conditions. ``attrs["n_candidates"]`` is the number of conjunctions that the answer covers.

    Notes
    -----
    The intervals are Clopper-Pearson, with the error shared among all conjunctions that could have
    been large enough. The answer is never approximate: a search that has not finished after 4
    billion steps, about a minute, raises a ``ValueError`` that says what to change.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> from skfairdro.metrics import worst_subgroups
    >>> people = pd.DataFrame({"sex": list("ffmm") * 50, "age": ["young", "old"] * 100})
    >>> hired = np.tile([1, 0, 1, 1], 50)
    >>> worst_subgroups(None, hired, sensitive_features=people)[["subgroup", "count", "rate"]]
             subgroup  count  rate
    0  sex=f, age=old     50   0.0
    1         age=old    100   0.5
    2           sex=f    100   0.5
    """
    check_parameters(_RULES, locals())
    SEARCH_COLUMNS.check(max(np.shape(sensitive_features)[1:], default=1), "sensitive_features")
    criterion = RateSet("worst_subgroups", RATES[rate], needs_pos_label=rate != "error_rate")
    criterion.multiclass = False
    # Only the atoms are used, and a depth of one lifts the limit on their number.
    atoms = {"subgroup_depth": 1, "min_group_size": 1}
    decisions, _ = read_rows(y_true, y_pred, [criterion], None, locals() | atoms)
    highest = direction == "highest" if direction else rate in ("error_rate", "false_positive_rate")
    return search_subgroups(
        decisions,
        RATES[rate],
        highest=highest,
        k=n_subgroups,
        min_size=min_group_size,
        depth=subgroup_depth,
        size_weight=size_weight,
        alpha=1 - confidence,
    )


def search_subgroups(
    decisions: Decisions,
    rate: Rate,
    *,
    highest: bool,
    k: int,
    min_size: int,
    depth: int | None,
    size_weight: float,
    alpha: float,
) -> pd.DataFrame:
    """:func:`worst_subgroups` on rows that are already read. ``min_size`` counts rows."""
    groups, weight, people = decisions.groups, decisions.weight, decisions.people
    cells = decisions.cells(RateSet(rate.name, rate))
    hit, enters = (terms > 0 for terms in cells.row_terms((0, 0), decisions.predicted, None))
    enters &= (weight > 0) & (groups.atoms >= 0)
    if not enters.any():
        raise ValueError(f"No row enters {rate.name}, so there are no subgroups to compare.")

    def by_atom(rows: Mask, weights: Floats | None = None) -> Floats:
        values = rows if weights is None else rows * weights
        return np.bincount(groups.atoms[enters], values[enters], groups.n_atoms).astype(np.float64)

    depth, bad, weights = min(depth or len(groups.names), len(groups.names)), hit == highest, None
    if (weight != 1).any():
        weights = AtomWeights(by_atom(bad, weight), by_atom(~bad, weight), weight[weight > 0].min())
    atoms = groups.atom_codes, by_atom(enters), by_atom(bad)
    search = SubgroupSearch(
        *atoms, k=k, min_size=min_size, size_weight=size_weight, weights=weights
    )
    candidates, tests = _count_candidates(groups, depth, len(groups.atoms) // min_size)
    found, figures = [], []
    for finding in search.run(depth):
        codes = np.array(finding.codes)
        inside = (groups.atom_codes[:, codes >= 0] == codes[codes >= 0]).all(axis=1)
        rows = enters & inside[groups.atoms]
        own = None if people is None else people[rows]
        if own is None or len(np.unique(own)) >= decisions.fewest_people:
            found.append(finding)
            figures.append(rate_interval(hit[rows], weight[rows], alpha / max(tests, 1), own))
    table = _describe(groups, [finding.codes for finding in found])
    table["count"] = np.array([finding.size for finding in found], dtype=np.intp)
    table[["rate", "rate_low", "rate_high"]] = np.reshape(figures, (-1, 3))
    table["overall_rate"] = np.average(hit[enters], weights=weight[enters])
    table.attrs["n_candidates"] = candidates
    return table


def _describe(groups: Groups, conjunctions: list[tuple[int, ...]]) -> pd.DataFrame:
    codes = np.array(conjunctions, dtype=np.intp).reshape(-1, len(groups.names))
    conditions = [
        {groups.names[j]: groups.levels[j][code] for j, code in enumerate(row) if code >= 0}
        for row in conjunctions
    ]
    return pd.DataFrame({"subgroup": replace(groups, codes=codes).titles, "conditions": conditions})


def _count_candidates(groups: Groups, depth: int, most_per_set: int) -> tuple[int, int]:
    """All conjunctions of up to ``depth`` columns, and the most that can be large enough.

    Those on one set of columns are disjoint, so at most ``most_per_set`` of them are.
    """
    by_depth = [1] + [0] * depth
    for levels in groups.levels:
        for d in range(depth, 0, -1):
            by_depth[d] += by_depth[d - 1] * len(levels)
    large = sum(
        min(by_depth[d], math.comb(len(groups.levels), d) * most_per_set)
        for d in range(1, depth + 1)
    )
    return sum(by_depth[1:]), large


@dataclass(frozen=True)
class Finding:
    """A conjunction (-1 in a free column), its score and its number of rows."""

    score: float
    size: int
    codes: tuple[int, ...]

    @property
    def rank(self) -> tuple:
        """Sorts the worst first, then the larger, then the one with fewer conditions."""
        return -self.score, -self.size, -self.codes.count(-1), self.codes


@dataclass(frozen=True)
class AtomWeights:
    """The weight of each atom's bad rows and of its others, and that of the lightest row."""

    bad: Array
    good: Array
    lightest: float


@dataclass(frozen=True)
class _Front:
    """The conjunctions still alive on one set of columns. They are disjoint sets of atoms."""

    codes: Array
    sizes: Array
    atoms: Array
    parts: Array


class SubgroupSearch:
    """The ``k`` conjunctions of highest positive score, each set of rows counted once.

    A conjunction of ``n`` rows, ``b`` of them bad, scores ``n**size_weight * (b / n - overall)``.
    No narrower one can beat the one that keeps all ``b`` bad rows and only as many others as
    ``min_size`` demands, so a branch is dropped when even that would miss the current top ``k``.
    With ``weights``, the score reads their sums in place of ``n`` and ``b``.
    """

    def __init__(
        self,
        atom_codes: Array,
        sizes: Array,
        bad: Array,
        *,
        k: int,
        min_size: int,
        size_weight: float,
        weights: AtomWeights | None = None,
    ) -> None:
        self.columns = np.ascontiguousarray(atom_codes.T)
        self.n_levels = self.columns.max(axis=1) + 1
        self.sizes, self.bad, self.weights = sizes, bad, weights
        self.k, self.min_size, self.size_weight = k, min_size, size_weight
        whole = weights or AtomWeights(bad, sizes - bad, 1)
        self.overall = whole.bad.sum() / (whole.bad.sum() + whole.good.sum())
        self.lightest = whole.lightest
        self.best: dict[bytes, Finding] = {}
        self.bar = (_ROUNDING if weights else 0.0, np.inf)  # the score and size of the k-th best
        self.steps = 0

    def run(self, depth: int, limit: Limit = SEARCH_STEPS) -> list[Finding]:
        """Search conjunctions of up to ``depth`` columns. A shallow pass first sets a high bar."""
        atoms = np.flatnonzero(self.sizes)
        free = np.full((1, len(self.columns)), -1)
        root = _Front(free, np.array([np.inf]), atoms, np.zeros(len(atoms), dtype=np.intp))
        for most in (3, depth) if depth > 4 else (depth,):
            self._extend(root, 0, most, limit)
        return list(self.best.values())

    def _extend(self, front: _Front, first: int, depth: int, limit: Limit) -> None:
        sizes, bad = self.sizes[front.atoms], self.bad[front.atoms]
        for j in range(first, len(self.columns)):
            self.steps += len(sizes) + _STEPS_PER_SPLIT
            limit.check(self.steps, "worst_subgroups")
            levels = int(self.n_levels[j])
            parts, keys = refine(
                front.parts, len(front.codes), self.columns[j][front.atoms], levels
            )
            n, b = np.bincount(parts, sizes), np.bincount(parts, bad)
            worse, better = b, n - b
            if self.weights:
                worse = np.bincount(parts, self.weights.bad[front.atoms])
                better = np.bincount(parts, self.weights.good[front.atoms])
            parents = keys // levels
            codes = front.codes[parents]
            codes[:, j] = keys % levels
            # A condition that removes no row only makes a description longer.
            valid = (n >= self.min_size) & (n < front.sizes[parents])
            self._offer(_Front(codes, n, front.atoms, parts), self._score(worse, better), valid)
            if depth == 1 or j + 1 == len(self.columns):
                continue
            others = np.maximum(self.min_size - b, 0)
            at_best = self._score(worse, others * self.lightest)
            alive = valid & self._reaches_bar(at_best, b + others)
            if alive.any():
                inside = np.flatnonzero(alive[parts])
                parts = (np.cumsum(alive) - 1)[parts[inside]]
                narrower = _Front(codes[alive], n[alive], front.atoms[inside], parts)
                self._extend(narrower, j + 1, depth - 1, limit)

    def _score(self, bad: Array, good: Array) -> Array:
        return (bad + good) ** self.size_weight * (bad / (bad + good) - self.overall)

    def _reaches_bar(self, score: Array, n: Array) -> Array:
        return (score > self.bar[0]) | ((score == self.bar[0]) & (n >= self.bar[1]))

    def _offer(self, front: _Front, scores: Array, valid: Array) -> None:
        entrants = np.flatnonzero(valid & self._reaches_bar(scores, front.sizes))
        if not len(entrants):
            return
        n, scores = front.sizes[entrants], scores[entrants]
        for i in np.lexsort((-n, -scores))[: self.k]:
            codes = tuple(front.codes[entrants[i]].tolist())
            found = Finding(float(scores[i]), int(n[i]), codes)
            rows = hashlib.sha256(front.atoms[front.parts == entrants[i]]).digest()
            if rows not in self.best or found.rank < self.best[rows].rank:
                self.best[rows] = found
        self.best = dict(sorted(self.best.items(), key=lambda item: item[1].rank)[: self.k])
        if len(self.best) == self.k:
            last = next(reversed(self.best.values()))
            self.bar = (last.score, last.size)
