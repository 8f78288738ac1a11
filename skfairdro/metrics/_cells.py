"""The one implementation of the fairness gap, for fit, metrics and scorers."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skfairdro._data.groups.membership import Groups
from skfairdro._utils.types import Floats, Mask
from skfairdro._utils.validation import check_sample_weight
from skfairdro.metrics._criteria import Criterion, MeanCriterion, RateCriterion
from skfairdro.metrics._transport import farthest_pair


class Cells:
    """A criterion on given rows. A cell is one rate of one group, for one class.

    Which cells count is settled here, from the labels and groups alone.

    Parameters
    ----------
    criterion : Criterion
    groups : Groups
    y : array of shape (n_rows,)
        Class indices.
    n_classes : int
    positive : int or None
        The index of the favourable class; None compares each class against the rest.
    sample_weight : array of shape (n_rows,), optional
    min_group_size : int
        A cell counts if it has this many rows, and at least one.

    Attributes
    ----------
    classes : list of int
        The classes compared.
    sizes : int array of shape (len(classes), n_rates, n_groups)
        The rows of positive weight that can enter each cell's denominator. For a criterion on
        probabilities the shape is (1, 1, n_groups).
    counted : bool array, of the same shape
    comparable : bool
        Whether some rate has two cells that count.
    """

    def __init__(
        self,
        criterion: Criterion,
        groups: Groups,
        y: ArrayLike,
        *,
        n_classes: int,
        positive: int | None,
        sample_weight: ArrayLike | None = None,
        min_group_size: int = 1,
    ) -> None:
        self.criterion = criterion
        self.groups = groups
        self.y = np.asarray(y, dtype=np.intp)
        self.n_classes = n_classes
        self.positive = positive
        self.weight = check_sample_weight(sample_weight, len(self.y))
        self.min_group_size = min_group_size
        self.classes = list(range(n_classes)) if positive is None else [positive]
        rows = groups.crosstab(self.y, n_classes, self.weight > 0)
        self.sizes = np.rint(self._enters @ rows.T).astype(np.intp)
        self.counted = self.sizes >= max(min_group_size, 1)
        self.comparable = bool((self.counted.sum(axis=-1) >= 2).any())

    @cached_property
    def _enters(self) -> Mask:
        """Whether a row of each true class can enter a rate: (classes, rates, n_classes)."""
        if not isinstance(self.criterion, RateCriterion):
            return np.ones((1, 1, self.n_classes), dtype=bool)
        by_actual = np.array([np.any(rate.denominator, axis=1) for rate in self.criterion.rates])
        actual = np.equal.outer(self.classes, np.arange(self.n_classes)).astype(np.intp)
        return by_actual[:, actual].transpose(1, 0, 2)

    @cached_property
    def coverage(self) -> float:
        """The share of rows that count, among those of positive weight that the rates concern.

        A row counts if, for each rate that it can enter, one of its groups has a cell that counts.
        """
        enters = self._enters.reshape(-1, self.n_classes)
        counted = self.counted.reshape(len(enters), self.groups.n_groups)
        unseen = (self.groups.membership.T @ counted.T.astype(np.float64)) == 0
        left_out = np.vstack([unseen @ enters, np.ones(self.n_classes, dtype=bool)])  # last: -1
        concerned = (self.weight > 0) & (enters.sum(axis=0) > 0)[self.y]
        counts = concerned & ~left_out[self.groups.atoms, self.y]
        return float(counts.sum() / max(concerned.sum(), 1))

    def confusion(self, predicted: ArrayLike, rows: Any = slice(None)) -> Floats:
        """Weighted confusion matrices, of shape (len(classes), n_groups, actual, predicted).

        If ``predicted`` is for some of the rows only, ``rows`` says which.
        """
        predicted = np.asarray(predicted, dtype=np.intp)
        groups, y, weight = self.groups.take(rows), self.y[rows], self.weight[rows]
        if self.positive is not None:
            kinds = 2 * (y == self.positive) + (predicted == self.positive)
            return groups.crosstab(kinds, 4, weight).reshape(1, -1, 2, 2)
        right = predicted == y
        hits = groups.crosstab(y, self.n_classes, weight * right).T
        misses = groups.crosstab(y, self.n_classes, weight * ~right).T
        alarms = groups.crosstab(predicted, self.n_classes, weight * ~right).T
        total = (hits + misses).sum(axis=0)
        rest = total - hits - misses - alarms
        rest[rest < 1e-12 * total] = 0  # rounding must not make an empty entry look occupied
        return np.stack([rest, alarms, misses, hits], axis=-1).reshape(self.n_classes, -1, 2, 2)

    def fractions(self, predicted: ArrayLike) -> tuple[Floats, Floats]:
        """The weighted numerators and denominators of the rates, each shaped like ``sizes``."""
        assert isinstance(self.criterion, RateCriterion)
        confusion = self.confusion(predicted)
        parts = np.stack([rate.fraction(confusion) for rate in self.criterion.rates], axis=2)
        return parts[0], parts[1]

    def values(self, predicted: ArrayLike | None, proba: ArrayLike | None = None) -> NDArray:
        """Each cell's rate, or mean under a ``MeanCriterion``; NaN where it is undefined."""
        if isinstance(self.criterion, MeanCriterion):
            rows = self.criterion.row_values(self.y, self._probabilities(proba))
            sums = self.groups.totals(self.weight * rows), self.groups.totals(self.weight)
            return divide(*sums)[None, None]
        return divide(*self.fractions(np.asarray(predicted)))

    def gap(self, predicted: ArrayLike | None, proba: ArrayLike | None = None) -> float:
        """The gap; NaN if no two cells can be compared, or if a counted rate is undefined.

        ``predicted`` holds class indices. ``proba``, of shape (n_rows, n_classes), is needed by
        the criteria on probabilities.
        """
        if not self.comparable:
            return np.nan
        if isinstance(self.criterion, RateCriterion | MeanCriterion):
            return float(self.spreads(self.values(predicted, proba)).max())
        scores = self._probabilities(proba)[:, self.classes[0]]
        return farthest_pair(self.groups, np.flatnonzero(self.counted), scores, self.weight)[0]

    def spreads(self, values: NDArray) -> Floats:
        """The gap of each class and rate, given each cell's value; 0 where no cell counts."""
        highest = values.max(axis=-1, where=self.counted, initial=-np.inf)
        lowest = values.min(axis=-1, where=self.counted, initial=np.inf)
        present = self.counted.any(axis=-1)
        highest, lowest = np.where(present, highest, 1), np.where(present, lowest, 1)
        if isinstance(self.criterion, RateCriterion) and self.criterion.ratio:
            return 1 - divide(lowest, highest)
        return highest - lowest

    def left_out(self, classes: ArrayLike | None = None) -> list[str]:
        """The cells that do not count, as text; ``classes`` are the labels to call classes by."""
        labels = list(range(self.n_classes)) if classes is None else np.asarray(classes).tolist()
        rates = self.criterion.rates if isinstance(self.criterion, RateCriterion) else ()
        whole = self._enters.all()  # then a group's cells all have the same rows
        found = []
        for group, c, r in np.argwhere(~self.counted.transpose(2, 0, 1)).tolist():
            size = f"{self.sizes[c, r, group]} row{'' if self.sizes[c, r, group] == 1 else 's'}"
            if not whole:
                of = f" of class {labels[c]!r}" if self.positive is None else ""
                found.append(f"{self.groups.titles[group]} ({rates[r].name}{of}, {size})")
            elif c == r == 0:
                found.append(f"{self.groups.titles[group]} ({size})")
        return found

    def _probabilities(self, proba: ArrayLike | None) -> Floats:
        if proba is None:
            raise ValueError(f"{self.criterion.name} compares probabilities, and none were given.")
        return np.asarray(proba, dtype=np.float64)


def divide(numerator: ArrayLike, denominator: ArrayLike) -> Floats:
    """The quotient, and NaN where the denominator is zero."""
    undefined = np.full(np.broadcast(numerator, denominator).shape, np.nan)
    return np.divide(numerator, denominator, out=undefined, where=np.not_equal(denominator, 0))
