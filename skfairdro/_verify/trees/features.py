"""The features that the trees test, as functions of the columns that move."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from scipy import sparse

from skfairdro._data.points import Points
from skfairdro._models.stack import NestedModel
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro._verify.trees.ensemble import ABSENT, Ensemble, refuse

_CELLS = 4_000_000


@dataclass(frozen=True, eq=False)
class Features:
    """Passes points through the real steps before ``decider``, to the features in ``used``."""

    points: Points
    decider: NestedModel
    ensemble: Ensemble
    used: Indices

    def at(self, rows: Indices, points: Floats) -> Floats:
        size = max(1, _CELLS // max(self.decider.model.n_features_in_, np.shape(self.points.X)[1]))
        parts = []
        for start in range(0, len(rows), size):
            X = self.points.write(rows[start : start + size], points[start : start + size])
            parts.append(self.of(X))
        return np.concatenate(parts)

    def of(self, X: Any) -> Floats:
        with np.errstate(over="ignore"):
            inputs = self.decider.inputs(copy.deepcopy(X))  # a step may work in place
        return self.ensemble.encode(inputs)[:, self.used]

    @cached_property
    def origin(self) -> Floats:
        """A point at which no numeric cell is missing."""
        point, k = self.points.own[0].copy(), self.points.n_numeric
        point[:k] = np.where(np.isnan(point[:k]), 0, point[:k])
        return point

    def along(self, column: int, values: Floats) -> Floats:
        """The features when one column takes ``values``, and the others stay."""
        points = np.tile(self.origin, (len(values), 1))
        points[:, column] = values
        return self.at(np.zeros(len(points), dtype=np.intp), points)

    @property
    def tells_zeros(self) -> bool:
        return self.ensemble.blank == ABSENT and sparse.issparse(self.points.X)

    def at_stored_zero(self, column: int) -> Floats:
        """The features when one column of a sparse X stores a 0, and the others stay."""
        point = self.origin.copy()
        point[column] = 1
        X = self.points.write(np.zeros(1, dtype=np.intp), point[None])
        X.data[X.indices == self.points.positions[column]] = 0
        return np.asarray(self.of(X)[0])

    def picked(self, columns: Indices, features: Indices, values: Floats) -> Floats:
        """Each of ``features`` where its numeric column has a value. Columns share rows."""
        order = np.argsort(columns, kind="stable")
        row = np.empty_like(order)
        row[order] = np.arange(len(order)) - np.searchsorted(columns[order], columns[order])
        result, size = np.empty(len(row)), max(1, _CELLS // max(len(self.used), len(self.origin)))
        for start in range(0, row.max(initial=-1) + 1, size):
            part = np.flatnonzero(row // size == start // size)
            at = row[part] - start
            points = np.tile(self.origin, (at.max() + 1, 1))
            points[at, columns[part]] = values[part]
            result[part] = self.at(np.zeros(len(points), dtype=np.intp), points)[at, features[part]]
        blank = self.ensemble.blank
        return result if blank is None else np.where(np.isnan(result), blank[0], result)

    def refuse(self, column: int, cause: str) -> NoReturn:
        refuse(self.decider.model, cause.format(repr(self.points.domain.names[column])))


def varying(values: Floats) -> Mask:
    """Which columns hold more than one value. NaN is one value."""
    return ((values != values[0]) & ~(np.isnan(values) & np.isnan(values[0]))).any(axis=0)
