"""The smallest change to a last layer that brings the exact gaps within their bounds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular

from skfairdro._models.predictions import Predictions, probabilities
from skfairdro._utils.types import Floats
from skfairdro.fairness._auto._bands import LinearBand, shortest_move
from skfairdro.fairness._auto._constraint import Constraint, Linearization
from skfairdro.fairness._cutoff import Cutoff
from skfairdro.fairness._margin import Aim

_DAMPING = 0.8
_STEPS = 25
_WORK, _FEW_CELLS = 12_500_000, 25  # rounds times logits times cells
_NEAR_SHARE = 0.04
_WIDE = 0.25  # a bandwidth, in standard deviations of the logits
_METRIC_ROWS = 4096


def excess(aims: Sequence[Aim], point: Predictions) -> float:
    """How far the worst gap is above its aim; infinite if one is undefined."""
    over = [aim.excess(point) for aim in aims]
    return float(np.nan_to_num(over, nan=np.inf).max(initial=-np.inf))


def repair(
    constraints: Sequence[Constraint],
    features: Floats,
    before: Predictions,
    cutoff: Cutoff,
    seed: int,
    limits: Floats | None = None,
    unseen: bool = False,
) -> tuple[Floats, bool]:
    """A change (n_features, n_outputs) to the weights behind ``before``, and whether it suffices.

    Each step takes the exact gaps, the derivatives of smoothed ones, and the move that would
    close them at the least cost in loss. Rates move in jumps, so a round of steps may miss; small
    tables get more rounds, each from a disturbed start and with another smoothing. A model that
    predicts one class, or reverses most decisions, is the last resort. If the bounds cannot be met,
    the closest is returned.
    A floating cut follows the rows of the first constraint.
    ``limits`` holds the least and the greatest change of each weight of a single output.

    Rows that are to stay ``unseen`` must not be fitted by luck. Their slopes are smoothed widely,
    no start is disturbed, and each step heads for the least change from ``before``.
    """
    descent = _Descent(constraints, features, before, cutoff, limits, unseen)
    logits = before.logits
    start = np.zeros((features.shape[1], 1 if logits.ndim == 1 else logits.shape[1]))
    rng = np.random.default_rng(seed)
    best = descent.measure(start)
    if best.excess <= 0:
        return start, True
    n_cells = sum(np.count_nonzero(each.cells.counted) for each in constraints)
    n_rounds = int(np.clip(_WORK // (logits.size * max(n_cells, _FEW_CELLS)), 3, 20))
    for number in range(2 if unseen else n_rounds):
        noise = descent.whiten @ rng.normal(size=start.shape) / np.sqrt(start.size)
        trial = descent.measure(0.02 * np.sqrt(number) * noise) if number > 1 else best
        for step in range(_STEPS):
            slack = min(0.01 * 1.3 ** (step + 4 * min(number, 2)), 0.6)
            trial = descent.step(trial, slack, widen=2.0 ** (number % 3 - (number > 5)))
            best = min(best, trial, key=lambda t: (t.excess > 0, t.excess))
            if trial.excess <= 0:
                if _is_useful(trial.point.predicted, before):
                    return trial.change, True
                break
    return best.change, best.excess <= 0


def _is_useful(predicted: Floats, before: Predictions) -> bool:
    kept = before.regression or np.mean(predicted == before.predicted) >= 0.5
    return bool(kept and np.ptp(predicted))


@dataclass(frozen=True)
class _Trial:
    change: Floats
    point: Linearization
    excess: float


class _Descent:
    def __init__(
        self,
        constraints: Sequence[Constraint],
        features: Floats,
        before: Predictions,
        cutoff: Cutoff,
        limits: Floats | None,
        unseen: bool,
    ) -> None:
        self.limits, self.unseen = limits, unseen
        self.constraints, self.features, self.cutoff = constraints, features, cutoff
        self.logits, self.regression = before.logits, before.regression
        self.linearization = partial(
            Linearization, link=before.link, features=features, floating=cutoff.floating
        )
        # A rare feature that the sample misses is free to move, and a prediction has no limit.
        self.sample = slice(None, None, 1 if self.regression else len(features) // _METRIC_ROWS + 1)
        self.weight = constraints[0].weight
        curved = curvature(self.logits[self.sample], before)
        self.whiten = _whitening(features[self.sample], self.weight[self.sample] + 0.01, curved)

    def measure(self, change: Floats) -> _Trial:
        change = change if self.limits is None else change.clip(*self.limits[:, :, None])
        moved = self.logits + (self.features @ change).reshape(self.logits.shape)
        point = self.linearization(moved, self.cutoff.cut(moved, self.weight), self.regression)
        return _Trial(change, point, excess([t.aim for t in self.constraints], point))

    def step(self, trial: _Trial, slack: float, widen: float) -> _Trial:
        """Move towards bounds tightened by the share ``slack``; less far if that overshoots."""
        sampled = trial.point.logits[self.sample]
        bandwidth = widen * _bandwidth(sampled, trial.point.cut, len(self.logits))
        bandwidth = max(bandwidth, self.unseen * _WIDE * sampled.std())
        point = replace(trial.point, bandwidth=bandwidth)
        bands = [
            band for t in self.constraints for band in t.bands(point, t.aim.tightened(1 - slack))
        ]
        if not bands:
            return trial
        back = self.unseen * trial.change  # the move is reckoned from here
        white = [
            replace(
                b, values=b.values - b.slopes @ back.T.ravel(), slopes=_apply(b.slopes, self.whiten)
            )
            for b in bands
        ]
        white += self._within_limits(trial.change, white)
        move = self.whiten @ shortest_move(white).reshape(trial.change.shape[1], -1).T - back
        size = np.sqrt(np.mean(np.square(self.features[self.sample] @ move)))
        move *= min(_DAMPING, max(2 * bandwidth, 0.2) / max(size, 1e-300))
        for share in (1, 0.4, 0.15):
            moved = self.measure(trial.change + share * move)
            if moved.excess <= trial.excess:
                break
        return moved

    def _within_limits(self, change: Floats, others: list[LinearBand]) -> list[LinearBand]:
        """The limits as one more band, with slopes of the same size as those of the ``others``."""
        if self.limits is None or not np.isfinite(self.limits).any():
            return []
        side, weight = np.nonzero(np.isfinite(self.limits))
        size = max(np.linalg.norm(band.slopes, axis=1).max() for band in others)
        factor = (2 * side - 1) * size / np.linalg.norm(self.whiten[weight], axis=1)
        values = factor * (change[weight, 0] - self.limits[side, weight])
        return [LinearBand(values, factor[:, None] * self.whiten[weight], None, 0.0)]


def curvature(logits: Floats, like: Predictions) -> Any:
    """About the second derivative of each row's loss in its ``logits``."""
    if like.regression:
        return np.exp((2 - like.link.power) * logits.clip(-5, 5)) if like.link.power else 1.0
    return 1.01 - np.square(probabilities(logits)).sum(axis=1)


def _apply(slopes: Floats, whiten: Floats) -> Floats:
    return (slopes.reshape(len(slopes), -1, len(whiten)) @ whiten).reshape(len(slopes), -1)


def _whitening(features: Floats, weight: Floats, curved: Floats) -> Floats:
    """A basis in which the loss rises as the squared length of a change, to second order."""
    hessian = (features.T * (weight * curved)) @ features / len(features)
    ridge = 1e-4 * np.diag(hessian) + 1e-6 * np.diag(hessian).mean() + 1e-300
    return white_basis(hessian, ridge)


def white_basis(hessian: Floats, ridge: Floats) -> Floats:
    """Columns in which ``hessian``, with ``ridge`` added to its diagonal, is the identity."""
    factor = np.linalg.cholesky(hessian + np.diag(ridge))
    return solve_triangular(factor, np.eye(len(factor)), lower=True).T


def _bandwidth(logits: Floats, cut: float, n_rows: int) -> float:
    """A width that leaves a fixed share of the rows, and at least 30, close to a boundary."""
    if logits.ndim == 1:
        distances = np.abs(logits - cut)
    else:
        distances = np.diff(np.partition(logits, -2, axis=1)[:, -2:]).ravel()
    share = min(max(_NEAR_SHARE, 30 / n_rows), 0.5)
    return max(float(np.quantile(distances, share)), 1e-3 * float(distances.mean()), 1e-9)
