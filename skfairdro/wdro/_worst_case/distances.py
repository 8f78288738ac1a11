"""How far each row is from another decision: a proved distance below, a verified move above."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from skfairdro._utils.norms import dual_norm, length, steepest
from skfairdro._utils.types import Floats, Indices
from skfairdro.wdro._ball import Ball, knapsack
from skfairdro.wdro._losses import margins
from skfairdro.wdro._worst_case.ascent import (
    best_within,
    climb,
    evaluate,
    gradient,
    random_directions,
)
from skfairdro.wdro._worst_case.sample import Sample, margins_at

_FEW_ROWS = 2048
_MOST_BLIND_ROWS = 512
# How far each projection onto the linearised boundary goes past it. The last ones polish.
_OVERSHOOTS = (0.02, 0.02, 0.05, 0.05, 0.1, 0.02, 0.02, 0.004, 0.004, 1e-9)
_N_ROUGH = 7
_N_HALVINGS = 8
_PILOT_ROWS = 256


class Distances(ABC):
    """Distances to any other decision, or with ``target`` to that class.

    ``certified`` never exceeds the true distance. ``found`` is the length of a move in ``moves``
    after which the real model decides ``lands``, and is infinite where none is known. Work goes
    only to rows that a budget could reach: call ``want`` for each use, then ``settle``.
    ``reason`` says why nothing is proved, if nothing is.
    """

    def __init__(self, sample: Sample, target: int | None = None) -> None:
        self.sample, self.target, self.predicted = sample, target, sample.predicted
        self.found, self.certified = np.full(len(sample), np.inf), np.zeros(len(sample))
        self.moves, self.lands = sample.stay(sample.everyone).moves, self.predicted.copy()
        self.reason = sample.reason
        self._cut = np.zeros(sample.view.n_outputs)
        self._cut[-1] = sample.view.cut if sample.view.n_outputs == 2 else 0

    @abstractmethod
    def want(self, rows: Indices, weight: Floats, ball: Ball, last: bool = False) -> None:
        """Note that the budget of ``ball`` may be spent on ``rows``, which have ``weight``.

        Where the work is limited, a use that comes ``last`` gets what the others leave.
        """

    @abstractmethod
    def settle(self, radii: Floats) -> None:
        """Attack and certify the wanted rows, for balls of these increasing radii."""

    def _reconcile(self) -> None:
        """Refuse a proof that a move beats by more than rounding."""
        if not self.sample.single and (self.found < 0.99 * self.certified).any():
            raise RuntimeError(
                "A decision changed nearer to its row than was proved possible, so no certificate "
                "is given. Please report this as a fault."
            )
        self.certified = np.minimum(self.certified, self.found)


class BoundaryDistances(Distances):
    """Distances under free numeric moves, from attacks and from bounds on balls."""

    def __init__(self, sample: Sample, target: int | None = None) -> None:
        super().__init__(sample, target)
        self._horizon = np.zeros(len(sample))
        self._labels = torch.tensor(self.predicted)
        leads = margins_at(sample.logits - self._cut, self.predicted)
        self._leads = self._with_rounding(sample.everyone, leads)
        self._slopes = sample.slopes(sample.everyone, self.predicted)
        # Moves must cross by more than the real model's rounding.
        exact = sample.linear and not sample.single
        self._guard = (1e-9 if exact else 1e-5) * (1 + np.abs(sample.logits).max(axis=1))
        self.certified = self._safe_distance(sample.everyone, self._leads)
        self._estimate = self.certified.copy()

    def _with_rounding(self, rows: Indices, leads: Floats) -> Floats:
        """The most that the real model's leads can be, where those of the reading are ``leads``.

        A lead within rounding of zero proves nothing: the net may be tied on a whole region.
        """
        error = np.broadcast_to(self.sample.view.rounding_error, len(self.sample))
        leads = leads + 2 * error[rows, None]
        return np.where(leads > -self.sample.near_tie[rows, None], np.maximum(leads, 0), leads)

    def _relevant(self, rows: Indices, leads: Floats) -> Floats:
        """``leads`` of the rivals, with minus infinity for those that are not the target."""
        if self.target is None:
            return leads
        column = self.target - (self.target > self.predicted[rows])
        return np.where(np.arange(leads.shape[1]) == column[:, None], leads, -np.inf)

    def _safe_distance(self, rows: Indices, leads: Floats) -> Floats:
        """How much further the rows can go, from where the rivals lead by at most ``leads``."""
        leads, slopes = self._relevant(rows, leads), self._slopes[rows]
        with np.errstate(divide="ignore", invalid="ignore"):
            distances = np.where(leads < 0, -leads / slopes, 0)
        # A move that cannot raise a lead may still decide a tie, by rounding.
        tied = (leads >= 0) & (self.sample.view.signs is not None)
        stuck = ((slopes == 0) & ~tied) | (leads == -np.inf)
        return np.where(stuck, np.inf, distances).min(axis=1) * (1 - 1e-12)

    def _crossing(self, outputs: Tensor, rows: Indices) -> Tensor:
        """Positive where the decision has changed as wanted."""
        outputs = outputs - torch.from_numpy(self._cut)
        guard = torch.from_numpy(self._guard[rows])
        if self.target is not None:
            wanted = torch.full((len(rows),), self.target)
            return -margins(outputs, wanted).max(dim=1).values - guard
        slopes = self._slopes[rows]
        units = np.where(np.isfinite(slopes), np.maximum(slopes, 1e-100), 1)
        leads = margins(outputs, self._labels[rows]) - guard[:, None]
        return (leads / torch.from_numpy(units)).max(dim=1).values  # the nearest rival

    def want(self, rows: Indices, weight: Floats, ball: Ball, last: bool = False) -> None:
        horizon = ball.radius if ball.order == math.inf else math.inf
        if ball.order < math.inf and (guess := self._guess(rows, weight)) is not None:
            distances, weight = guess
            left_out = distances[knapsack(weight, weight * ball.cost(distances)) < 1]
            horizon = left_out.min(initial=math.inf)
        self._horizon[rows] = np.maximum(self._horizon[rows], 1.25 * horizon)

    def settle(self, radii: Floats) -> None:
        sample = self.sample
        wanted = np.flatnonzero((self.certified < self._horizon) & (sample.weight > 0))
        near = self._estimate[wanted] <= 1.5 * self._horizon[wanted]
        attacked = wanted[near | (len(wanted) <= _FEW_ROWS)]
        for part in sample.chunks(len(attacked) if sample.view.differentiable else 0):
            self._verify(attacked[part], self._project(attacked[part]))
        self._attack_further(attacked)
        if sample.local and sample.reason is None and not sample.linear:
            for part in sample.chunks(len(wanted)):
                self._tighten(wanted[part])
        self._reconcile()

    @abstractmethod
    def _guess(self, rows: Indices, weight: Floats) -> tuple[Floats, Floats] | None:
        """Weighted distances that stand for those of ``rows``; None if all can be settled."""

    @abstractmethod
    def _attack_further(self, rows: Indices) -> None:
        """Look for the moves that gradients miss."""

    @abstractmethod
    def _tighten(self, rows: Indices) -> None:
        """Raise ``certified`` towards the radius of the largest ball that is proved safe."""

    def _prove(self, rows: Indices, radii: Floats) -> Floats:
        """The most that a rival can lead by within ``radii``. Where none can, that is noted."""
        own = self.predicted[rows]
        shift = margins_at(np.tile(self._cut, (len(rows), 1)), own)
        leads = self._with_rounding(rows, self.sample.reach(rows, own, radii) - shift)
        lead = self._relevant(rows, leads).max(axis=1)
        proved = np.where(lead < 0, radii + self._safe_distance(rows, leads), 0)
        self.certified[rows] = np.maximum(self.certified[rows], proved)
        return lead

    def _project(self, rows: Indices) -> Floats:
        """Project each row onto the boundary as linearised at its last move; NaN if in vain."""
        sample, norm = self.sample, self.sample.norm
        moves = np.zeros((len(rows), sample.n_movable))
        best, shortest = np.full(moves.shape, np.nan), np.full(len(rows), np.inf)
        exact = sample.linear and self.target is None
        for step, overshoot in enumerate([*(_OVERSHOOTS[-1:] if exact else _OVERSHOOTS), 0]):
            if step == _N_ROUGH:
                moves = np.where(np.isnan(best), moves, best)
            values, gradients = gradient(sample, self._crossing, rows, moves)
            lengths, slopes = length(moves, norm), dual_norm(gradients, norm)
            better = (values >= 0) & (lengths < shortest)
            best[better], shortest[better] = moves[better], lengths[better]
            needed = ((gradients * moves).sum(axis=1) - values) / np.where(
                slopes > 0, slopes, np.inf
            )
            usable = np.isfinite(needed) & (needed > 0)
            if step:
                needed = np.minimum(needed, 4 * lengths)
            aim = steepest(gradients, norm) * np.where(usable, needed * (1 + overshoot), 0)[:, None]
            if 2 <= step < _N_ROUGH:
                aim = (aim + moves) / 2 * (1 + overshoot)  # damps a zigzag between two faces
            moves = np.where(usable[:, None], aim, moves * np.where(values >= 0, 0.7, 2)[:, None])
        return best

    def _shortened(self, rows: Indices, best: Floats) -> Floats:
        """Bisect each move that crosses, which is each that is not NaN."""
        sample = self.sample
        crossed = np.flatnonzero(~np.isnan(best[:, 0]))
        rows, moves = rows[crossed], best[crossed]
        low, high = np.zeros(len(rows)), np.ones(len(rows))
        for _ in range(10):
            middle = (low + high) / 2
            values = evaluate(sample, self._crossing, rows, middle[:, None] * moves)
            low, high = np.where(values >= 0, low, middle), np.where(values >= 0, middle, high)
        best[crossed] *= high[:, None]
        return best

    def _verify(self, rows: Indices, moves: Floats) -> None:
        """Keep the moves that change the real model's decision, lengthened a little if need be."""
        view = self.sample.view
        pending = ~np.isnan(moves[:, 0])
        for stretch in (1, 1 + 1e-5, 1 + 1e-3, 1.1):
            rows, moves = rows[pending], moves[pending]
            if not len(rows):
                return
            stored = view.table.moves(rows, stretch * moves)
            lands = view.black_box.predictions(view.table.shifted(rows, stored))
            pending = lands == self.predicted[rows] if self.target is None else lands != self.target
            done = rows[~pending]
            self.moves[done], self.lands[done] = stored[~pending], lands[~pending]
            self.found[done] = length(stored[~pending], self.sample.norm)


class SlopeDistances(BoundaryDistances):
    """For a model whose gradient points the way to its boundary, or that has none."""

    def __init__(self, sample: Sample, target: int | None = None) -> None:
        super().__init__(sample, target)
        values, gradients = gradient(sample, self._crossing, sample.everyone, self.moves)
        with np.errstate(divide="ignore", invalid="ignore"):
            linearised = -values / dual_norm(gradients, sample.norm)
        self._estimate = np.maximum(
            np.nan_to_num(linearised, nan=np.inf, posinf=np.inf), self.certified
        )

    def _guess(self, rows: Indices, weight: Floats) -> tuple[Floats, Floats] | None:
        return (self._estimate[rows], weight) if len(rows) > _FEW_ROWS else None

    def _attack_further(self, rows: Indices) -> None:
        if len(missed := rows[np.isinf(self.found[rows])]) and not self.sample.linear:
            closest = np.argsort(-self._relevant(missed, self._leads[missed]).max(axis=1))
            missed = missed[closest[:_MOST_BLIND_ROWS]]
            self._verify(missed, self._search(missed))

    def _search(self, rows: Indices) -> Floats:
        """Try ever longer moves, then bisect the first that crosses. NaN if none does."""
        sample, rng = self.sample, np.random.default_rng(0)
        known = self.found[np.isfinite(self.found) & (self.found > 0)]
        unit = np.median(known) if len(known) else 1.0
        best = np.full((len(rows), sample.n_movable), np.nan)
        directions = random_directions(sample, rows, rng)
        for distance in unit * np.geomspace(0.01, 1000, 11):
            left = np.flatnonzero(np.isnan(best[:, 0]))
            if not len(left):
                break
            starts = [directions[left], sample.one_way(-directions[left])]
            directions[left], values = climb(
                sample, self._crossing, rows[left], distance, starts, 3, rng
            )
            best[left[values >= 0]] = distance * directions[left[values >= 0]]
        return self._shortened(rows, best)

    def _tighten(self, rows: Indices) -> None:
        """By false position."""
        high = np.minimum(self.found[rows], self._horizon[rows])
        high = np.where(np.isfinite(high), high, 8 * self.certified[rows])
        low, at_low = np.zeros(len(rows)), self._relevant(rows, self._leads[rows]).max(axis=1)
        at_high, radii = np.zeros(len(rows)), high.copy()
        active = np.flatnonzero(at_low < 0)
        for _ in range(7):
            lead = self._prove(some := rows[active], radii[active])
            safe, unsafe = active[lead < 0], active[~(lead < 0)]
            low[safe], at_low[safe] = radii[safe], lead[lead < 0]
            high[unsafe] = radii[unsafe]
            at_high[unsafe] = np.nan_to_num(lead[~(lead < 0)], nan=1e300)
            at_high[safe] /= 2  # false position alone would creep up from one side
            active = active[self.certified[some] < 0.995 * high[active]]
            share = np.minimum(at_low[active] / (at_low[active] - at_high[active]), 0.998)
            radii[active] = low[active] + share * (high[active] - low[active])
            radii[active] = np.maximum(radii[active], 1.01 * self.certified[rows[active]])


class BoundedDistances(BoundaryDistances):
    """For a bounded model, whose gradient says little of what lies a short way off."""

    def _guess(self, rows: Indices, weight: Floats) -> tuple[Floats, Floats] | None:
        if len(rows) <= _PILOT_ROWS:
            return None
        pilot = np.random.default_rng(0).choice(len(rows), _PILOT_ROWS, replace=False)
        lengths = length(self._shortest(rows[pilot], math.inf), self.sample.norm)
        # Half the cost, for the rows that the pilot missed and the proof's slack.
        return np.nan_to_num(lengths, nan=np.inf), weight[pilot] * len(rows) / len(pilot) / 2

    def _attack_further(self, rows: Indices) -> None:
        for some in (rows[part] for part in self.sample.chunks(len(rows))):
            self._verify(some, self._shortest(some, np.minimum(self.found, self._horizon)[some]))

    def _shortest(self, rows: Indices, limits: Floats | float) -> Floats:
        """Bisect the radius, up to ``limits``, within which a move crosses. NaN if none does."""
        sample = self.sample
        best = np.full((len(rows), sample.n_movable), np.nan)
        low, high = self.certified[rows], np.minimum(limits, sample.view.spans(rows))
        radii, active = high * (1 - 1e-9), np.flatnonzero(low < high)
        for _ in range(_N_HALVINGS):
            some, still = rows[active], np.zeros((len(active), sample.n_movable))
            moves, values = best_within(sample, self._crossing, some, radii[active], still, 2)
            crossed, missed = active[values >= 0], active[values < 0]
            best[crossed], low[missed] = moves[values >= 0], radii[missed]
            high[crossed] = length(best[crossed], sample.norm)
            active = active[low[active] < 0.93 * high[active]]
            radii[active] = _between(low[active], high[active])
        return self._shortened(rows, best)

    def _tighten(self, rows: Indices) -> None:
        """By bisection, since the bound rises in steps."""
        radii = np.minimum(self.found[rows], self._horizon[rows])
        high, active = np.minimum(radii, self.sample.view.spans(rows)), np.arange(len(rows))
        radii = np.where(self.found[rows] < self._horizon[rows], 0.7 * radii, radii)
        for _ in range(_N_HALVINGS):
            unsafe = active[~(self._prove(some := rows[active], radii[active]) < 0)]
            high[unsafe] = np.minimum(high[unsafe], radii[unsafe])
            active = active[self.certified[some] < 0.96 * high[active]]
            radii[active] = _between(self.certified[rows[active]], high[active])


def _between(low: Floats, high: Floats) -> Floats:
    """The geometric mean, but no less than a quarter of ``high``."""
    return np.maximum(np.sqrt(low * high), high / 4)
