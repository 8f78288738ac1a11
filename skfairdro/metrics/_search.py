"""Exact branch-and-bound search for the conjunctions that fare worst."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from skfairdro._data.groups.conjunctions import refine
from skfairdro._utils.limits import SEARCH_STEPS, Limit

_STEPS_PER_SPLIT = 5_000  # the fixed cost of a split, in atoms that could be visited meanwhile
_ROUNDING = 1e-12  # of a weighted rate, which must not make a subgroup worse than the whole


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

    bad: NDArray
    good: NDArray
    lightest: float


@dataclass(frozen=True)
class _Front:
    """The conjunctions still alive on one set of columns. They are disjoint sets of atoms."""

    codes: NDArray
    sizes: NDArray
    atoms: NDArray
    parts: NDArray


class SubgroupSearch:
    """The ``k`` conjunctions of highest positive score, each set of rows counted once.

    A conjunction of ``n`` rows, ``b`` of them bad, scores ``n**size_weight * (b / n - overall)``.
    No narrower one can beat the one that keeps all ``b`` bad rows and only as many others as
    ``min_size`` demands, so a branch is dropped when even that would miss the current top ``k``.
    With ``weights``, the score reads their sums in place of ``n`` and ``b``.
    """

    def __init__(
        self,
        atom_codes: NDArray,
        sizes: NDArray,
        bad: NDArray,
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

    def _score(self, bad: NDArray, good: NDArray) -> NDArray:
        return (bad + good) ** self.size_weight * (bad / (bad + good) - self.overall)

    def _reaches_bar(self, score: NDArray, n: NDArray) -> NDArray:
        return (score > self.bar[0]) | ((score == self.bar[0]) & (n >= self.bar[1]))

    def _offer(self, front: _Front, scores: NDArray, valid: NDArray) -> None:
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
