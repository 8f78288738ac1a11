"""A head of few unknowns, by which a repair can steer left-out rows without learning them.

Each member gets directions in its last layer that would close the gaps on the rows that it learns:
in effect, ridge regressions of the groups on that layer's inputs, weighted towards the boundary.
The left-out rows then only say how far to go in each.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from skfairdro._data.encoder import EncodedTable
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import Predictions
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro.fairness._auto._constraint import Constraint, Linearization
from skfairdro.fairness._auto._multipliers import make_constraint
from skfairdro.fairness._auto._repair import curvature, white_basis
from skfairdro.fairness._heads import CurvesHead, Head
from skfairdro.fairness._margin import Aim
from skfairdro.metrics._cells import Cells, RateCells
from skfairdro.metrics._criteria import DemographicParity

_BANDWIDTH = 0.7
_RIDGE = 3e-4
_MANY_FEATURES, _FEW_ROWS = 200, 30_000
_MOST_DIRECTIONS = 16  # of each kind


class Directions(Head):
    """For a net whose member ``left_out[i]`` has not learnt row ``i``, and gives it ``point``.

    There are two kinds of direction: in the inputs alone, and in the hidden units too. Those have
    partly learnt the rows by heart, so between the two kinds a repair can move the gap on the
    training rows and keep the one on the left-out rows.
    """

    def __init__(
        self,
        net: FittedNet,
        table: EncodedTable,
        left_out: Indices,
        bounds: Sequence[tuple[Cells, float]],
        point: Predictions,
        shifts: bool,
    ) -> None:
        super().__init__(net, table)
        constraints = [make_constraint(Aim(_guide(cells), bound)) for cells, bound in bounds]
        # Training does less for a gap that depends on labels, so its repair has further to go.
        far = any(cells.criterion.needs_labels for cells, _ in bounds) and len(table) < _FEW_ROWS
        self._head = head = CurvesHead(net, table, _MANY_FEATURES if far else None)
        self._features = features = head.features(table)
        free, owners = head.movable(features)[:-1], head.owners[:-1]
        weight = constraints[0].weight * curvature(point.logits - point.cut, point)
        centre = np.average(features[:, :-1], axis=0, weights=weight + 1e-12)
        moments, slopes, columns = [], [], []
        for member in range(net.architecture.n_members):
            columns.append(np.flatnonzero(free & np.isin(owners, (member, -1))))
            own = (features[:, columns[-1]] - centre[columns[-1]]) * (left_out != member)[:, None]
            moments.append((own.T * weight) @ own / len(own))
            slopes.append(_slopes(constraints, point, own))
        shared = [owners[own] < 0 for own in columns]
        most = min(sum(map(_n_gaps, constraints)), _MOST_DIRECTIONS)
        found = [
            _regressions(moments, slopes, used, most)
            for used in (shared, [np.ones_like(s) for s in shared])
        ]
        n_found = sum(kind[0].shape[1] for kind in found)
        # By member, feature and unknown. The last unknown moves every row alike, if it ``shifts``.
        self._directions = np.zeros((len(columns), len(owners) + 1, n_found + 1))
        for directions, own, *kinds in zip(self._directions, columns, *found, strict=True):
            directions[own, :-1] = np.hstack(kinds)
            directions[-1] = np.append(-centre @ directions[:-1, :-1], shifts)

    def applies(self) -> bool:
        return True

    def features(self, table: EncodedTable) -> Floats:
        return self._inputs(table) @ self._directions.mean(axis=0)

    def features_of(self, table: EncodedTable, member: Indices | None) -> Floats:
        if member is None:
            return self.features(table)
        inputs, features = self._inputs(table), np.empty((len(table), self._directions.shape[2]))
        for index, directions in enumerate(self._directions):
            features[member == index] = inputs[member == index] @ directions
        return features

    def _inputs(self, table: EncodedTable) -> Floats:
        return self._features if table is self.table else self._head.features(table)

    def move(self, net: FittedNet, change: Tensor) -> None:
        self._head.move_members(net, torch.as_tensor(self._directions).to(change) @ change)


def _guide(cells: Cells) -> Cells:
    """The cells whose slopes give the directions.

    At the boundary, a rate such as precision moves with each group's selection rate, whose slopes
    have none of the labels' noise.
    """
    rates = cells.criterion.rates if isinstance(cells, RateCells) else ()
    if len(rates) == 1 and rates[0].needs_labels and not rates[0].counts_errors:
        return cells.rows.cells(DemographicParity())
    return cells


def _n_gaps(constraint: Constraint) -> int:
    """How many independent differences one class has."""
    counted = constraint.cells.counted.max(axis=0)[:, constraint.groups.strata]
    return int(np.maximum(counted.sum(axis=-1) - 1, 0).sum())


def _slopes(constraints: Sequence[Constraint], point: Predictions, features: Floats) -> Floats:
    """A row for each cell and output: its derivative in the weights of ``features``."""
    if not features.size:
        return np.zeros((1, 0))
    parts = point.logits, point.cut, point.regression
    smoothed = Linearization(*parts, link=point.link, features=features, bandwidth=_BANDWIDTH)
    bands = (band for each in constraints for band in each.bands(smoothed, each.aim))
    width = features.shape[1]
    return np.vstack([np.zeros(width), *(band.slopes.reshape(-1, width) for band in bands)])


def _regressions(
    moments: list[Floats], slopes: list[Floats], used: list[Mask], most: int
) -> list[Floats]:
    """For each member, the cheapest moves of its ``used`` features along its ``slopes``.

    Cells whose slopes agree, in all members, share one direction, and the ``most`` shared are kept.
    """
    bases, white = [], []
    for moment, slope, own in zip(moments, slopes, used, strict=True):
        moment = moment[np.ix_(own, own)]
        basis = np.zeros((len(own), len(moment)))
        basis[own] = white_basis(moment, _RIDGE + 1e-4 * np.diag(moment))
        bases.append(basis)
        white.append(np.broadcast_to(slope @ basis, (max(map(len, slopes)), len(moment))))
    joined = np.hstack(white)
    joined = joined / (np.linalg.norm(joined, axis=1, keepdims=True) + 1e-300)
    _, sizes, axes = np.linalg.svd(joined, full_matrices=False)
    axes = axes[sizes > 1e-6][:most].T
    parts = np.split(axes, np.cumsum([basis.shape[1] for basis in bases])[:-1])
    return [basis @ part for basis, part in zip(bases, parts, strict=True)]
