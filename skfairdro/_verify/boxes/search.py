"""Branch and bound over boxes: each row's best move, with a proof of how much better none is."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from skfairdro._data.containers import slices
from skfairdro._data.points import Points
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro._verify.boxes.boxes import (
    BoxBounds,
    Boxes,
    BoxProver,
    bisection,
    halves,
    is_empty,
    nearest,
    whole_domain,
    within,
)

_CELLS_AT_ONCE = 2**18
_MOST_ROWS, _MOST_POOLED_CELLS = 16_384, 2**24
_GROWTH = 8  # a row splits one more box a round for each of this many that it has split
_FEWEST_A_ROUND = 512  # splits; fewer would take no less time


@dataclass
class Allowance:
    """The splits that are ``left``. ``ran_out`` says that a search has stopped for want of them."""

    left: int
    bar: Any
    ran_out: bool = False

    def spend(self, count: int) -> None:
        self.left -= count
        self.bar.update(count)


@dataclass(eq=False)
class Splitting:
    """A model's prover, and the user's limit on splits. ``stopped`` lists what ran out of them.

    Without a limit, a search gets the share ``effort`` of its usual splits.
    """

    prover: BoxProver
    max_splits: int | None = None
    verbose: bool = False
    effort: float = 1
    stopped: list[str] = field(default_factory=list)

    @property
    def points(self) -> Points:
        return self.prover.points

    @property
    def finite(self) -> bool:
        """Whether a row has finitely many neighbours within any distance."""
        points = self.points
        return bool((points.domain.whole | (points.low >= points.high)).all())

    @property
    def ends(self) -> bool:
        """Whether enough splits give the exact answer."""
        return self.finite or self.prover.steps

    @contextmanager
    def allowance(self, name: str, usual: int) -> Iterator[Allowance]:
        """The splits for one quantity. By default about ``usual``, and fewer for many columns."""
        n_rows, n_columns = self.points.own.shape
        total = min(max(usual, usual * n_rows // 20_000), 5 * usual, usual * n_rows // 50)
        total = int(self.effort * total) * 8 // max(n_columns, 8)
        total = total if self.max_splits is None else self.max_splits
        with tqdm(total=total, desc=name, unit="split", disable=not self.verbose) as bar:
            yield (allowance := Allowance(total, bar))
        if allowance.ran_out and name not in self.stopped:
            self.stopped.append(name)


class Goal(ABC):
    """A value to maximise for each row, which rises with a score and falls with the distance.

    ``best`` holds, by row, a value that is attained or that is not worth beating.
    """

    best: Floats

    @abstractmethod
    def bound(self, boxes: Boxes) -> BoxBounds:
        """A bound on the score in each box."""

    @abstractmethod
    def visit(self, rows: Indices, points: Floats, distances: Floats) -> Floats:
        """The real model's score at some points, or NaN if it gives none. Updates ``best``."""

    @abstractmethod
    def value(self, scores: Floats, distances: Floats) -> Floats:
        """The value of moves with these scores and lengths."""

    @abstractmethod
    def reach(self, rows: Indices, scores: Floats) -> Floats:
        """A distance past which no move with at most these scores beats ``best``."""

    @abstractmethod
    def slack(self, rows: Indices) -> Floats | float:
        """By how much a box must promise to beat ``best`` to be worth a split."""


class _Pool(NamedTuple):
    """Boxes with a bound on their score, and the score at the nearest point if that is known."""

    rows: Indices
    low: Floats
    high: Floats
    upper: Floats
    measured: Floats
    distance: Floats
    column: Indices
    cut: Floats

    @property
    def boxes(self) -> Boxes:
        return Boxes(self.rows, self.low, self.high)

    def take(self, index: Any) -> "_Pool":
        return _Pool(*(part[index] for part in self))


def _joined(parts: list[_Pool]) -> _Pool:
    return _Pool(*map(np.concatenate, zip(*parts, strict=True)))


def search(
    points: Points, goal: Goal, rows: Indices, norm: float, allowance: Allowance, most: float
) -> tuple[Floats, bool]:
    """For each of ``rows``, a proved bound on the goal's value; and whether the search ended.

    It makes at most ``most`` splits. Whatever is left unexplored counts at its bound.
    """
    most, ended = min(most, allowance.left), True
    ceiling = np.full(len(points), -np.inf)
    n_parts = max(len(rows) / _MOST_ROWS, most * points.own.shape[1] / _MOST_POOLED_CELLS, 1)
    parts = np.array_split(rows, min(int(np.ceil(n_parts)), len(rows))) if len(rows) else []
    for index, part in enumerate(parts):
        left, share = allowance.left, int(most / (len(parts) - index))
        ended &= _Search(points, goal, norm, ceiling).run(part, allowance, share)
        most -= left - allowance.left
    return np.maximum(ceiling[rows], goal.best[rows]), ended


@dataclass(frozen=True)
class _Search:
    """``ceiling`` gathers, by row, the highest value that a box which was set aside may hold."""

    points: Points
    goal: Goal
    norm: float
    ceiling: Floats

    def run(self, rows: Indices, allowance: Allowance, most: int) -> bool:
        n, done = len(rows), np.zeros(len(self.points), np.intp)
        unknown = np.full(n, np.inf), np.full(n, np.nan), np.zeros(n), np.full(n, -1), np.zeros(n)
        pool, by_score = (
            self._examined(_Pool(*whole_domain(self.points, rows), *unknown)),
            True,
        )
        while len((pool := self._promising(pool)).rows) and most > 0:
            chosen = self._choose(pool, 1 + done // _GROWTH, most, by_score := not by_score)
            parents = pool.take(chosen)
            np.add.at(done, parents.rows, 1)
            most -= len(parents.rows)
            allowance.spend(len(parents.rows))
            pool = _joined([pool.take(~chosen), self._examined(self._children(parents))])
        self._set_aside(pool)
        return not len(pool.rows)

    def _set_aside(self, nodes: _Pool) -> None:
        np.maximum.at(self.ceiling, nodes.rows, self.goal.value(nodes.upper, nodes.distance))

    def _worthwhile(self, nodes: _Pool) -> Mask:
        """Which boxes may still hold a better move. The others are set aside."""
        values, rows = self.goal.value(nodes.upper, nodes.distance), nodes.rows
        kept = values > self.goal.best[rows] + self.goal.slack(rows)
        np.maximum.at(self.ceiling, rows[~kept], values[~kept])
        return kept

    def _promising(self, nodes: _Pool) -> _Pool:
        return nodes if (kept := self._worthwhile(nodes)).all() else nodes.take(kept)

    def _choose(self, pool: _Pool, counts: Indices, most: int, by_score: bool) -> Mask:
        """Each row's best few boxes. The values tighten the proof, and the scores find moves."""
        first = pool.upper if by_score else self.goal.value(pool.upper, pool.distance)
        order = np.lexsort((pool.distance, -first, pool.rows))
        rows = pool.rows[order]
        rank = np.arange(len(rows)) - rows.searchsorted(rows)
        least = min(_FEWEST_A_ROUND, most // _GROWTH) // np.count_nonzero(rank == 0)
        wanted = np.flatnonzero(rank < np.maximum(counts[rows], least))
        chosen = np.zeros(len(rows), dtype=bool)
        chosen[order[wanted[np.argsort(rank[wanted], kind="stable")[:most]]]] = True
        return chosen

    def _children(self, parents: _Pool) -> _Pool:
        boxes, column, cut = parents.boxes, parents.column, parents.cut
        at = np.arange(len(cut)), column
        unusable = (column < 0) | ~((boxes.low[at] <= cut) & (cut < boxes.high[at]))
        column[unusable], cut[unusable] = bisection(self.points, boxes.take(unusable))
        below, above = halves(self.points, boxes, column, cut)
        near_is_below = nearest(self.points, boxes)[at] <= cut
        known = np.where([near_is_below, ~near_is_below], parents.measured, np.nan)
        first = parents._replace(high=below.high, measured=known[0])
        return _joined([first, parents._replace(low=above.low, measured=known[1])])

    def _examined(self, nodes: _Pool) -> _Pool:
        parts = slices(len(nodes.rows), max(_CELLS_AT_ONCE // nodes.low.shape[1], 64))
        return _joined([self._examine(nodes.take(part)) for part in parts])

    def _examine(self, nodes: _Pool) -> _Pool:
        """Clip, bound and try some new boxes, which have their parents' bounds so far."""
        points, goal = self.points, self.goal
        boxes = within(points, nodes.boxes, goal.reach(nodes.rows, nodes.upper), self.norm)
        nodes = nodes._replace(low=boxes.low, high=boxes.high).take(~is_empty(boxes))
        distance = points.distances(nodes.rows, nearest(points, nodes.boxes), self.norm)
        nodes = self._promising(nodes._replace(distance=distance))
        if not len(nodes.rows):
            return nodes
        found = goal.bound(nodes.boxes)
        upper = np.fmin(nodes.upper, found.upper)
        nodes = nodes._replace(upper=upper, column=found.column, cut=found.cut)
        kept = self._worthwhile(nodes)
        nodes = self._visited(nodes.take(kept), None if found.point is None else found.point[kept])
        solved = found.constant[kept] | ~(nodes.high > nodes.low).any(axis=1)
        known = solved & ~np.isnan(nodes.measured)
        known &= True if found.twofold is None else ~found.twofold[kept]
        nodes.upper[known] = nodes.measured[known]
        self._set_aside(nodes.take(solved))
        return nodes.take(~solved)

    def _visited(self, nodes: _Pool, hints: Floats | None) -> _Pool:
        """Ask the real model about the nearest points that are new, and about the prover's."""
        near, new = nearest(self.points, nodes.boxes), np.isnan(nodes.measured)
        rows, tried = nodes.rows[new], near[new]
        if hints is not None:
            hints = self._within_reach(nodes, near, hints)
            other = (np.abs(hints - near) > 0).any(axis=1) & ~np.isinf(hints).any(axis=1)
            rows, tried = np.append(rows, nodes.rows[other]), np.vstack([tried, hints[other]])
        if len(rows):
            scores = self.goal.visit(rows, tried, self.points.distances(rows, tried, self.norm))
            nodes.measured[new] = scores[: new.sum()]
        return nodes

    @np.errstate(divide="ignore", invalid="ignore")
    def _within_reach(self, nodes: _Pool, near: Floats, hints: Floats) -> Floats:
        """Allowed points on the way from ``near`` to ``hints``, as far along as could pay."""
        points, rows, k = self.points, nodes.rows, self.points.n_numeric
        hints = np.where(np.isfinite(hints), hints.clip(nodes.low, nodes.high), near)
        room = self.goal.reach(rows, nodes.upper) - nodes.distance
        share = (room / (points.distances(rows, hints, self.norm) - nodes.distance))[:, None]
        far = near + (hints - near) * np.nan_to_num(share).clip(0, 1) * (1 - 1e-9)
        far[:, k:] = near[:, k:]
        return points.towards(rows, np.where(share < 1, far, hints))


def strongest(found: list[BoxBounds], lowest: bool = False) -> BoxBounds:
    """For each box, the highest or the ``lowest`` of several bounds, with its advice."""
    if len(found) == 1:
        return found[0]
    uppers = np.nan_to_num([each.upper for each in found], nan=np.inf, posinf=np.inf)
    at = uppers.argmin(axis=0) if lowest else uppers.argmax(axis=0), np.arange(uppers.shape[1])
    fields = zip(*found, strict=True)
    chosen: Any = (None if any(p is None for p in f) else np.array(f)[at] for f in fields)
    return BoxBounds(*chosen)


def trial_points(
    points: Points, rows: Indices, lengths: Floats, count: int
) -> Iterator[tuple[Indices, Floats]]:
    """Up to ``count`` first guesses for each row: other levels, and steps of about ``lengths``.

    All rows try the same changes. They come in batches, each with the row of every point.
    """
    rng, k, own = np.random.default_rng(0), points.n_numeric, points.own[rows]
    scale, trials = points.domain.movement.scale, list[tuple[int, float]]()
    way = points.domain.direction[:k]
    for j in rng.permutation(k)[:count].tolist():
        trials += [(j, step * scale[j]) for step in (*lengths, *-lengths) if step * way[j] >= 0]
    for j, levels in enumerate(points.domain.levels, start=k):
        trials += [(j, level) for level in rng.permutation(len(levels))[:count].tolist()]
    trials += [(-1, step) for step in lengths.repeat(2 * (k > 1))]
    trials = [trials[index] for index in rng.permutation(len(trials))[:count]]
    size = max(_CELLS_AT_ONCE // max(own.size, 1), 1)
    for batch in (trials[part] for part in slices(len(trials), size)):
        moved = np.tile(own, (len(batch), 1, 1))
        for (j, amount), copy in zip(batch, moved, strict=True):
            if j < 0:
                copy[:, :k] += amount * scale * np.where(way, way, rng.choice([-1, 1], k))
            else:
                copy[:, j] = amount + (own[:, j] if j < k else 0)
        repeated = np.tile(rows, len(batch))
        yield repeated, points.towards(repeated, moved.reshape(-1, own.shape[1]))
