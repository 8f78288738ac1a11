"""Criteria on the rows' scores: on their mean, such as that of the loss, or their distribution."""

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from skfairdro._utils.types import Array, Floats, Indices
from skfairdro.fairness._auto._bands import LinearBand
from skfairdro.fairness._auto._constraint import Constraint, Linearization
from skfairdro.fairness._margin import Aim
from skfairdro.metrics._cells import Cells
from skfairdro.metrics._criteria import LevelCriterion
from skfairdro.metrics._regression import DevianceParity
from skfairdro.metrics._transport import farthest_pair

_MEAN_GAIN = 0.45
_USUAL_LOSS = 0.4  # of a classifier, which the gain suits
_CELLS = 80  # from each end, that the repair watches; each costs a pass over its rows
_LEAST_MULTIPLIER = -1.5
# The gain and the bins. A regressor's scores fill less of their range, and answer a push less.
_FOR_CLASSES, _FOR_REGRESSION = (1.5, 32), (7.5, 128)
_FINE_BINS = 512
_MOST_PAIRS = 12


class MeanConstraint(Constraint):
    @staticmethod
    def min_steps(cells: Cells) -> int:
        """A group's loss answers slowly, and a faster multiplier overshoots."""
        return 0 if isinstance(cells.criterion, LevelCriterion) else 1600

    def refresh(self) -> None:
        self._table = self.by_atom(self.multipliers[0, 0])
        if not isinstance(self.cells.criterion, LevelCriterion):
            # Far below -1 a row's loss is rewarded without end, and training runs away.
            self._table = np.maximum(self._table, _LEAST_MULTIPLIER)

    def coefficients(self, rows: Indices, scores: Floats) -> Floats:
        return self._table[self.groups.atoms[rows], None]

    def update(self, rows: Indices, logits: Array, cut: float) -> None:
        values = self.cells.row_scores(rows, logits, cut)[0][:, 0]
        groups, weight = self.groups.take(rows), self.weight[rows] / len(rows)
        seen = np.array([groups.totals(weight * values), groups.totals(weight)])
        gain = _MEAN_GAIN
        if isinstance(self.cells.criterion, DevianceParity):  # which may be of any size
            gain *= _USUAL_LOSS / max(weight @ values, 1e-6)
        self.step(seen[:, None, None], self.share, gain)

    def bands(self, point: Linearization, aim: Aim) -> list[LinearBand]:
        _, pullback = self.cells.row_scores(np.arange(len(self.weight)), point.logits, point.cut)
        by_row = pullback(self.weight[:, None]).reshape(len(self.weight), -1) / len(self.weight)
        grouped = np.flatnonzero(self.groups.atoms >= 0)

        def slopes(chosen: Indices) -> Floats:
            members = self.members(chosen, grouped)
            entries = members.data, (members.row, grouped[members.col])
            members = sparse.csr_array(entries, (len(chosen), len(by_row)))
            sums = np.hstack([(members * output) @ point.features for output in by_row.T])
            return sums / self.share[chosen, None]

        values = self.cells.values(None, point.proba)
        return list(self.linearised(aim, (0, 0), values, slopes, _CELLS))


class WassersteinConstraint(Constraint):
    """Each group is pulled towards the group farthest from it.

    The distance is the area between two distribution functions, so raising one row's score changes
    it by the row's share of its group, with the sign of the difference at that score.
    """

    def __init__(self, aim: Aim) -> None:
        super().__init__(aim)
        cells = self.cells
        self._counted = np.flatnonzero(cells.counted[0, 0])
        self._share = self.share[self._counted]
        self._strata = [np.flatnonzero(np.isin(self._counted, s)) for s in self.groups.strata]
        self._gain, self._bins = _FOR_REGRESSION if cells.rows.regression else _FOR_CLASSES
        self._histograms = np.zeros((self.groups.n_groups, self._bins))
        self._slopes = np.zeros_like(self._histograms)
        self.remembered += [self._histograms.T, self._slopes.T]

    def _room(self, aim: Aim) -> float:
        return (aim.bound - 2 * np.max(aim.margins)) / self.cells.unit

    def refresh(self) -> None:
        self._table = self.by_atom(self._slopes)

    def coefficients(self, rows: Indices, scores: Floats) -> Floats:
        return self._table[self.groups.atoms[rows, None], _bin(scores, self._bins)]

    def update(self, rows: Indices, logits: Array, cut: float) -> None:
        if len(self._counted) < 2:
            return
        bins = _bin(self.cells.row_scores(rows, logits, cut)[0][:, 0], self._bins)
        seen = self.groups.take(rows).crosstab(bins, self._bins, self.weight[rows])
        self._histograms += 0.25 * (seen - self._histograms)
        curves = _cumulative(self._histograms[self._counted])
        partner, distance = _farthest(curves, self._strata)
        multipliers = self.multipliers[0, 0]
        width = self._room(self.aim)
        own = np.maximum(multipliers[self._counted] + self._gain * (distance - width), 0)
        multipliers[self._counted] = own
        multiplier = own * np.minimum(self._share, self._share[partner]) / 2
        push = multiplier[:, None] * _soft_sign(curves[partner] - curves, width)
        slopes = push.copy()
        np.subtract.at(slopes, partner, push)
        self._slopes[self._counted] = slopes / self._share[:, None]

    def bands(self, point: Linearization, aim: Aim) -> list[LinearBand]:
        scores, pullback = self.cells.row_scores(np.arange(len(self.weight)), point.logits, 0)
        score, target = scores[:, 0], self._room(aim)
        span = np.ptp(score) + 1e-300
        bins = _bin((score - score.min()) / span, _FINE_BINS)
        curves = _cumulative(self.groups.crosstab(bins, _FINE_BINS, self.weight)[self._counted])
        partner, distance = _farthest(curves, self._strata)
        worst = np.argsort(-distance)[:_MOST_PAIRS]
        by_row = pullback(self.weight[:, None])
        values, slopes = [], []
        for first, second in {tuple(sorted((g, partner[g]))) for g in worst.tolist()}:
            pair = self._counted[[first, second]]
            if first == second:
                continue
            sign = _soft_sign(curves[second] - curves[first], target)
            parts = [
                (sign[bins[rows]] * by_row[rows]) @ point.features[rows] / self.weight[rows].sum()
                for rows in map(self.groups.rows_of, pair)
            ]
            values.append(farthest_pair(self.groups, pair, score, self.weight)[0])
            slopes.append(parts[0] - parts[1])
        return [LinearBand(np.array(values), np.array(slopes), None, target)] if values else []


def _bin(score: Array, n_bins: int) -> Indices:
    return (np.nan_to_num(score) * n_bins).clip(0, n_bins - 1).astype(np.intp)


def _cumulative(histograms: Floats) -> Floats:
    """Each group's distribution function at the middle of each bin."""
    totals = np.maximum(histograms.sum(axis=1, keepdims=True), 1e-300)
    return (histograms.cumsum(axis=1) - histograms / 2) / totals


def _soft_sign(difference: Floats, bound: float) -> Floats:
    """The sign, smoothed where two distribution functions all but meet."""
    return np.clip(difference / max(bound / 2, 1e-6), -1, 1)


def _farthest(curves: Floats, strata: list[Indices]) -> tuple[Indices, Floats]:
    """For each curve, the farthest of its stratum's 50 most outlying, and their mean distance."""
    partner, distance = np.zeros(len(curves), np.intp), np.zeros(len(curves))
    for stratum in filter(len, strata):
        own = curves[stratum]
        outlying = stratum[np.argsort(-np.abs(own - own.mean(axis=0)).sum(axis=1))[:50]]
        distances = cdist(own, curves[outlying], "cityblock") / curves.shape[1]
        partner[stratum], distance[stratum] = outlying[distances.argmax(axis=1)], distances.max(1)
    return partner, distance
