"""How far each row is from another decision, by splitting the boxes within a growing horizon."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from skfairdro._data.points import SHORTENING
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro._verify import (
    Allowance,
    BoxBounds,
    Boxes,
    Goal,
    search,
    strongest,
    trial_points,
    whole_domain,
)
from skfairdro.wdro._ball import Ball, knapsack
from skfairdro.wdro._worst_case.distances import BoundedDistances, Distances, SlopeDistances
from skfairdro.wdro._worst_case.sample import Sample, tolerating

_USUAL_SPLITS = 1_000_000
_BLIND_SPLITS = 16  # for each row, where no number of them could prove anything
_N_STAGES = 24  # after which the horizon is infinite
_STAGE_SHARE = 0.6  # of the splits that are left, so that hard rows cannot starve the others
_N_HALVINGS, _N_TURNS, _TURN_SIZES = 10, 16, (0.5, 0.5, 0.2, 0.2)
_STRETCHES = 1 + np.geomspace(0.01, 3, 8)  # of a free move, to make up for what a domain cuts off
_N_TRIALS, _MOST_TRIED = 96, 200_000
_EXACT, _ROUGH = 1e-9, 1e-3  # the share of a distance that may stay open


def distances_of(sample: Sample, target: int | None = None) -> Distances:
    """The distances to any other decision or to ``target``, in the way that suits ``sample``."""
    free = BoundedDistances if sample.view.bounded else SlopeDistances
    return (BoxDistances if sample.splitting else free)(sample, target)


class _Use(NamedTuple):
    """The arguments of ``Distances.want``."""

    rows: Indices
    weight: Floats
    ball: Ball
    last: bool


class BoxDistances(Distances, Goal):
    """Its ``moves`` are points. A point's score is at least zero where the decision changes."""

    def __init__(self, sample: Sample, target: int | None = None) -> None:
        super().__init__(sample, target)
        assert sample.splitting is not None
        self.splitting, self.points = sample.splitting, sample.splitting.points
        self.best = np.zeros(len(sample))
        self._free = None if (free := sample.unrestricted) is None else distances_of(free, target)
        self._blind = self.splitting.prover.reason is not None and not self.splitting.finite
        self.reason = self.splitting.prover.reason if self._blind and not self._free else None
        self._wanted: list[_Use] = []
        self._enough = 0.0  # a move this short is as good as the shortest

    @property
    def unsettled(self) -> Mask:
        """The rows that may have a nearer change than the one found, or than none."""
        return self.certified < self.found * (1 - 2 * self._tolerance)

    def want(self, rows: Indices, weight: Floats, ball: Ball, last: bool = False) -> None:
        self._wanted.append(_Use(rows, weight, ball, last))
        if self._free is not None:
            self._free.want(rows, weight, ball)

    def settle(self, radii: Floats) -> None:
        if not self._wanted:
            return
        ball, radii = self._wanted[0].ball, radii[radii > 0]
        pointwise = ball.order == math.inf
        lengths = radii if pointwise else ball.radius * 4.0 ** np.arange(5)
        self._start(_rows_of(self._wanted), lengths, radii)
        with self.splitting.allowance("decisions", _USUAL_SPLITS) as allowance:
            for uses in ([use for use in self._wanted if use.last == last] for last in (0, 1)):
                if uses and pointwise:
                    self._decide(_rows_of(uses), radii, allowance)
                elif uses:
                    self._widen(uses, ball.radius / 2, allowance)
        self._shorten()

    def _decide(self, rows: Indices, radii: Floats, allowance: Allowance) -> None:
        """Find out whether each row has a change within each radius."""
        for index, radius in enumerate(radii.tolist()):
            self._enough = radius
            open_ = (self.certified[rows] <= radius) & (self.found[rows] > radius)
            horizon = np.full(len(self.found), np.nextafter(radius, np.inf))
            self._search(rows[open_], horizon, allowance, 1 / (len(radii) - index))

    def settle_all(self, start: float) -> None:
        """Find every row's distance, beginning with moves of about the length ``start``."""
        rows, ball = self.sample.everyone, Ball(math.inf, math.inf, self.sample.norm)
        self.want(rows, self.sample.weight, ball)
        self._start(rows, start * 4.0 ** np.arange(4), np.array([math.inf]))
        with self.splitting.allowance("decision radius", _USUAL_SPLITS) as allowance:
            self._widen(self._wanted, start / 2, allowance)
        self._shorten()

    def _start(self, rows: Indices, lengths: Floats, radii: Floats) -> None:
        """Take over what is known of free numeric moves, and try some simple changes."""
        sample, points, free = self.sample, self.points, self._free
        if free is not None:
            free.settle(radii)
            self.certified = np.minimum(free.certified, points.cheapest_level) * SHORTENING**2
            hit = np.flatnonzero(np.isfinite(free.found))
            move, own = free.moves[hit] * sample.view.scale * (1 + 1e-9), points.own[hit]
            self._try(hit, points.beyond(hit, own[:, : points.n_numeric] + move))
            move = np.pad(move, [(0, 0), (0, len(points.levels))])
            for stretch in _STRETCHES if sample.domain.restricted else ():
                self._try(hit, points.towards(hit, own + stretch * move))
        count = min(_N_TRIALS, _MOST_TRIED // max(len(rows), 1))
        if self.splitting.prover.reason is not None or math.isinf(radii[-1]):
            for tried in trial_points(points, rows, lengths, max(count, 8)):
                self._try(*tried)

    def _try(self, rows: Indices, points: Floats) -> None:
        distances = self.points.distances(rows, points, self.sample.norm)
        useful = (distances > 0) & (distances < self.found[rows])
        self.visit(rows[useful], points[useful], distances[useful])

    def _widen(self, uses: list[_Use], start: float, allowance: Allowance) -> None:
        """Double the horizon of the rows that the proved worst case moves, until none is open."""
        horizon, stuck = np.full(len(self.found), start), np.zeros(len(self.found), dtype=bool)
        for stage in range(4 * _N_STAGES):
            open_, limit = ~stuck & self.unsettled, self._limits(uses)
            if not len(rows := np.flatnonzero(open_ & (self.certified < limit))):
                return
            further = 2 * np.maximum(horizon, self.certified) if stage < _N_STAGES else np.inf
            horizon[rows] = np.minimum(further, limit)[rows]
            self._search(rows, horizon, allowance, _STAGE_SHARE)
            reached = np.minimum(horizon, self.found) * (1 - 2 * self._tolerance)
            # Where nothing can be proved, a wider horizon may still find a change.
            hopeless = ~np.isinf(self.found) | (stage > _N_STAGES // 3) if self._blind else True
            stuck[rows] = ((self.certified < reached) & hopeless)[rows]

    def _shorten(self) -> None:
        """Improve the moves that a search has left open, which end anywhere past the boundary.

        Each is bisected, and then turned a little at random, to slide along the boundary.
        """
        points, k, rng = self.points, self.points.n_numeric, np.random.default_rng(0)
        open_ = np.isfinite(self.found) & (self.found > self._enough) & self.unsettled
        if self.splitting.ends or not len(rows := np.flatnonzero(open_)):
            return

        def stretched(some: Indices, factors: Floats) -> Floats:
            tried, own = self.moves[some], points.own[some, :k]
            tried[:, :k] = own + factors * (tried[:, :k] - own)
            return points.towards(some, tried)

        for share in 0.5 ** np.arange(1, _N_HALVINGS + 1):
            self._try(rows, stretched(rows, 1 - share))
        rows = rows.repeat(min(_N_TURNS, _MOST_TRIED // (len(rows) * k)))
        for size in _TURN_SIZES:
            self._try(rows, stretched(rows, 1 + size * rng.normal(size=(len(rows), k))))
        self._reconcile()

    def _limits(self, uses: list[_Use]) -> Floats:
        """For each row that a budget may move, a distance past which the budget would not."""
        limits = np.zeros(len(self.found))
        for rows, weight, ball, _ in uses:
            if math.isinf(ball.radius):
                return np.full(len(limits), np.inf)
            lowest, attained = (
                each[rows][knapsack(weight, weight * ball.cost(each[rows])) < 1].min(initial=np.inf)
                for each in (self.certified, self.found)
            )
            rows = rows[self.certified[rows] <= 1.5 * lowest]
            limits[rows] = np.maximum(limits[rows], attained * (1 + 1e-9))
        return limits

    def _search(self, rows: Indices, horizon: Floats, allowance: Allowance, share: float) -> None:
        points, norm = self.points, self.sample.norm
        self.best = -np.minimum(horizon, self.found)
        most = min(_BLIND_SPLITS * len(rows), allowance.left) if self._blind else allowance.left
        ceiling, ended = search(points, self, rows, norm, allowance, math.ceil(share * most))
        allowance.ran_out |= not ended and not self._blind
        corners = whole_domain(points, rows)[1:]
        span = np.linalg.norm(np.maximum(*(points.steps(rows, c) for c in corners)), norm, axis=1)
        proved = np.where(-ceiling > span, np.inf, -ceiling)
        self._reconcile()
        self.certified[rows] = np.maximum(
            self.certified[rows], np.minimum(proved, self.found[rows])
        )

    @property
    def _tolerance(self) -> float:
        return _EXACT if self.splitting.ends else _ROUGH

    def bound(self, boxes: Boxes) -> BoxBounds:
        """Another class must pass the row's own; the ``target`` must pass every other."""
        view = self.sample.view
        own = self.predicted[boxes.rows]
        label, sign = (own, 1) if self.target is None else (np.full(len(own), self.target), -1)
        near = self.sample.near_tie[boxes.rows] if self.sample.single else 1e-12
        found = []
        for directions in (sign * each for each in rivals(label, view.n_outputs)):
            bounds = self.splitting.prover.bound(boxes, directions)
            found.append(bounds._replace(upper=bounds.upper - directions @ self._cut + near))
        return strongest(found, lowest=self.target is not None)

    def decisions_at(self, rows: Indices, points: Floats) -> Indices | None:
        """The real model's decisions at some points; None if it refuses them, or there are none."""
        lands, black_box = None, self.sample.view.black_box
        with tolerating(self.splitting.prover.reason is not None):
            lands = black_box.predictions(self.points.write(rows, points)) if len(rows) else None
        return lands

    def visit(self, rows: Indices, points: Floats, distances: Floats) -> Floats:
        if (lands := self.decisions_at(rows, points)) is None:
            return np.full(len(rows), np.nan)
        crossed = lands != self.predicted[rows] if self.target is None else lands == self.target
        better = first_of_each(rows, distances, crossed & (distances < self.found[rows]))
        some = rows[better]
        self.found[some], self.moves[some] = distances[better], points[better]
        self.lands[some] = lands[better]
        self.best[some] = np.maximum(self.best[some], -self.found[some])
        return np.where(crossed, 1.0, -1.0)

    def value(self, scores: Floats, distances: Floats) -> Floats:
        return np.where(scores < 0, -np.inf, -distances)

    def reach(self, rows: Indices, scores: Floats) -> Floats:
        return -self.best[rows]

    def slack(self, rows: Indices) -> Floats:
        found = self.found[rows]
        near = np.where(np.isfinite(found) & (found <= -self.best[rows]), found, 0)
        return np.where(found <= self._enough, np.inf, near * self._tolerance * (not self._enough))


def _rows_of(uses: list[_Use]) -> Indices:
    return np.unique(np.concatenate([use.rows for use in uses]))


def rivals(labels: Indices, n_classes: int) -> Iterator[Floats]:
    """For each rival of some labels in turn, the directions of its lead over them."""
    identity = np.eye(n_classes)
    return (identity[(labels + k) % n_classes] - identity[labels] for k in range(1, n_classes))


def first_of_each(rows: Indices, keys: Floats, among: Mask) -> Indices:
    """For each row, the position of its lowest key ``among`` some."""
    chosen = np.flatnonzero(among)
    chosen = chosen[np.argsort(keys[chosen], kind="stable")]
    return chosen[np.unique(rows[chosen], return_index=True)[1]]
