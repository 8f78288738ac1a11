"""The one implementation of each kind of gap and of its derivative, for fit, metrics and scorers.

Every criterion compares sums, by group, of some score of each row. ``Cells.row_scores`` gives
those scores in a differentiable form, and all solvers take their gradients from it.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, overload

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, softmax

from skfairdro._data.groups.membership import Groups
from skfairdro._data.groups.probabilities import with_linear_estimate
from skfairdro._models.predictions import IDENTITY, Link, Predictions
from skfairdro._utils.refusals import refuse
from skfairdro._utils.text import count_of_rows
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro.metrics._criteria import Criterion, MeanCriterion, RateCriterion, Wasserstein
from skfairdro.metrics._favourable import check_one_sided
from skfairdro.metrics._regression import DevianceParity, suited
from skfairdro.metrics._transport import farthest_pair

Pullback = Callable[[Floats], Floats]
"""From a gradient in some values to the gradient in the logits behind them."""

_WINDOW = 5.0  # in standard deviations of y, or under a logarithmic link in means of y


@dataclass(frozen=True, eq=False)
class GroupedRows:
    """Labelled, weighted and grouped rows.

    ``y`` holds indices into ``classes``, or numbers if ``classes`` is None; it is None without
    labels. ``positive`` is the index of the favourable class; None compares each class against
    the rest. A cell counts if it has ``min_group_size`` rows, and at least one. ``link`` gives a
    regressor's predictions from its scores. ``people`` has an integer for the person of each row,
    from the argument ``groups``; without it each row is a person of its own. With it, a cell also
    needs ``fewest_people`` to count.
    """

    groups: Groups
    y: Any
    weight: Floats
    classes: list[Any] | None
    positive: int | None
    min_group_size: int
    link: Link = field(default=IDENTITY, kw_only=True)
    people: Indices | None = field(default=None, kw_only=True)
    fewest_people: int = field(default=0, kw_only=True)

    @property
    def pos_label(self) -> Any:
        return (
            None if self.classes is None or self.positive is None else self.classes[self.positive]
        )

    @property
    def regression(self) -> bool:
        return self.classes is None

    @cached_property
    def people_span_groups(self) -> bool:
        """Whether one person is in two groups of a stratum, whose rates are then dependent."""
        if self.people is None:
            return False
        groups, known = self.groups, self.groups.atoms >= 0
        people, atoms = np.unique([self.people[known], groups.atoms[known]], axis=1)
        in_strata = np.column_stack([people, groups.atom_codes[atoms, : groups.n_controls]])
        return len(np.unique(in_strata, axis=0)) < len(people)

    def take(self, rows: Indices) -> Self:
        """Some of the rows, in the same groups."""
        y, people = (None if each is None else each[rows] for each in (self.y, self.people))
        groups = self.groups.take(rows)
        return replace(self, groups=groups, y=y, weight=self.weight[rows], people=people)

    @overload
    def cells(self, criterion: RateCriterion) -> "RateCells": ...
    @overload
    def cells(self, criterion: Criterion) -> "Cells": ...
    def cells(self, criterion: Criterion) -> "Cells":
        """``criterion`` on these rows."""
        criterion = suited(criterion, self.link.power if self.regression else None)
        if self.y is None and criterion.needs_labels:
            raise ValueError(f"{criterion.name} needs the true labels, and y_true is None.")
        return next(CELLS[kind] for kind in CELLS if isinstance(criterion, kind))(criterion, self)


class Cells:
    """A criterion on given rows. A cell is one statistic of one group, for one class.

    Which cells count is settled here, from the labels and groups alone.

    Attributes
    ----------
    classes : list of int
        The classes compared.
    sizes : int array of shape (len(classes), n_rates, n_groups)
        The rows of positive weight that can enter each cell's denominator. For a criterion on
        probabilities the shape is (1, 1, n_groups).
    large : bool array, of the same shape
        Whether a cell has ``min_group_size`` rows.
    counted : bool array, of the same shape
        With strata or a reference, a cell counts only if it has another to be compared with.
    comparable : bool
        Whether some statistic has two cells that count, so that training can act on it.
    defined : bool
        Whether every statistic has, so that there is a gap. A class without rows is excused.
    ratio : bool
        Whether the gap is 1 minus the lowest over the highest, and not their difference.
    """

    ratio = False

    def __init__(self, criterion: Criterion, rows: GroupedRows) -> None:
        self.criterion, self.rows = criterion, rows
        self.groups, self.weight, self.positive = rows.groups, rows.weight, rows.positive
        self.n_classes = 1 if rows.classes is None else len(rows.classes)
        self.classes = self._classes_compared()
        unlabelled = rows.y is None or rows.classes is None
        self.y = np.zeros(len(self.weight), np.intp) if unlabelled else np.asarray(rows.y, np.intp)
        counts = self.groups.crosstab(self.y, self.n_classes, self.weight > 0)
        self.sizes = np.rint(self._enters @ counts.T).astype(np.intp)
        large = self.sizes >= max(rows.min_group_size, 1)
        self._count(
            large & (self.headcounts >= rows.fewest_people) if rows.fewest_people else large
        )
        if self.groups.estimated:
            self.groups = with_linear_estimate(self.groups, self.weight, self._label_parts())

    def _count(self, large: Mask) -> None:
        self.large = large
        self.counted = large.copy() if self.groups.all_pairs else self._paired()
        pairs = self.counted.sum(axis=-1) >= 2
        absent = (self.sizes.sum(axis=-1) == 0) & (len(self.classes) > 1)
        self.comparable = bool(pairs.any())
        self.defined = self.comparable and bool((pairs | absent).all())

    def counting(self, large: Mask) -> Self:
        """The same cells, if those that are ``large`` were the ones with enough rows."""
        other = copy.copy(self)
        other._count(large)  # noqa: SLF001
        return other

    @cached_property
    def headcounts(self) -> Indices:
        """The people behind each of ``sizes``."""
        if (people := self.rows.people) is None:
            return self.sizes
        entering = self._enters.reshape(-1, self.n_classes)[:, self.y] & (self.weight > 0)
        counts = [self.rows.groups.headcounts(people, rows) for rows in entering]
        return np.reshape(counts, self.sizes.shape)

    def _paired(self) -> Mask:
        """The large cells that have another in their stratum, and its reference if there is one."""
        strata = self.groups.strata
        large = self.large[..., strata]
        paired = large.sum(axis=-1) >= 2
        if self.groups.reference is not None:
            paired &= (large & self.groups.is_reference[strata]).any(axis=-1)
        return (large & paired[..., None]).reshape(self.large.shape)

    def _label_parts(self) -> Indices:
        """The rows within which group probabilities give a linear estimate: all, or by label."""
        refuse("sensitive_proba", "this constraint", self.criterion.name)

    @cached_property
    def ends(self) -> Mask:
        """Which cells may be the higher end of a gap, and which the lower: (2, rates, groups).

        Against a reference, only it can be at the end that is better off.
        """
        ends = np.ones((2, *self.sizes.shape[1:]), dtype=bool)
        if self.groups.reference is not None:
            check_one_sided([self.criterion], self.rows.classes, self.rows.pos_label)
            for rate, direction in enumerate(self.criterion.directions):
                ends[int(direction < 0), rate] = self.groups.is_reference
        return ends

    def _classes_compared(self) -> list[int]:
        return list(range(self.n_classes)) if self.positive is None else [self.positive]

    @cached_property
    def _enters(self) -> Mask:
        """Whether a row of each true class can enter a cell: (classes, rates, n_classes)."""
        return np.ones((1, 1, self.n_classes), dtype=bool)

    @property
    def coverage(self) -> float:
        """The share of rows that count, among those of positive weight that the rates concern.

        A row counts if every cell that it can enter does, in each of its groups and subgroups.
        """
        if self.groups.estimated:  # the expected share
            known = np.average(self.groups.atoms >= 0, weights=self.weight > 0)
            return float(known * self.sizes[self.counted].sum() / max(self.sizes.sum(), 1))
        enters = self._enters.reshape(-1, self.n_classes)
        counted = self.counted.reshape(len(enters), self.groups.n_groups)
        unseen = (self.groups.membership.T @ (~counted).T.astype(np.float64)) > 0
        unseen[self.groups.dropped.atoms] = True
        left_out = np.vstack([unseen @ enters, np.ones(self.n_classes, dtype=bool)])  # last: -1
        concerned = (self.weight > 0) & (enters.sum(axis=0) > 0)[self.y]
        counts = concerned & ~left_out[self.groups.atoms, self.y]
        return float(counts.sum() / max(concerned.sum(), 1))

    @property
    def unit(self) -> float:
        """The size of one of the ``row_scores`` in the units of the gap. It suits the solvers."""
        return 1.0

    def values(self, predicted: Any, proba: Any = None) -> Floats:
        """Each cell's statistic; NaN where it is undefined."""
        raise NotImplementedError

    def row_terms(self, at: tuple[int, int], predicted: Any, proba: Any) -> tuple[Floats, Floats]:
        """What each row adds, before its weight, to the numerator and the denominator of a cell.

        ``at`` is the class and the rate. A distribution is stood for by its mean.
        """
        raise NotImplementedError

    def row_scores(self, rows: Indices, logits: Floats, cut: float) -> tuple[Floats, Pullback]:
        """The differentiable scores of some rows, with a column for each of ``classes``."""
        raise NotImplementedError

    def gap(self, predicted: Any, proba: Any = None) -> float:
        """The gap; NaN if a statistic has no two cells to compare, or a counted one is undefined.

        ``predicted`` holds class indices. ``proba``, of shape (n_rows, n_classes), is needed by
        the criteria on probabilities.
        """
        return self.partial_gap(predicted, proba) if self.defined else np.nan

    def partial_gap(self, predicted: Any, proba: Any = None, margins: Any = 0.0) -> float:
        """The gap in the statistics that can be compared. It guides training, and is no verdict.

        With ``margins``, it is the gap if each cell were off by its own in the worse direction.
        """
        return float(self.spreads(self.values(predicted, proba), margins).max())

    def spreads(self, values: Floats, margins: Any = 0.0) -> Floats:
        """The gap of each class and rate, given each cell's value; 0 where no cell counts."""
        return self.stratum_spreads(values, margins).max(axis=-1)

    def stratum_spreads(self, values: Floats, margins: Any = 0.0) -> Floats:
        """The same, with a last axis for the strata."""
        strata = self.groups.strata
        counted, (high, low) = self.counted[..., strata], self.ends[..., strata]
        highest = (values + margins)[..., strata].max(
            axis=-1, where=counted & high, initial=-np.inf
        )
        lowest = (values - margins)[..., strata].min(axis=-1, where=counted & low, initial=np.inf)
        present = counted.any(axis=-1)
        highest, lowest = np.where(present, highest, 1), np.where(present, lowest, 1)
        return 1 - divide(lowest, highest) if self.ratio else highest - lowest

    def left_out(self) -> list[str]:
        """The cells that do not count, as text."""
        whole = self._enters.all()  # then a group's cells all have the same rows
        cells = [
            f"{self.groups.titles[group]} ({'' if whole else self._name(c, r)}"
            f"{count_of_rows(self.sizes[c, r, group])}"
            f"{', with no group to compare' if self.large[c, r, group] else ''})"
            for group, c, r in np.argwhere(~self.counted.transpose(2, 0, 1)).tolist()
            if not whole or c == r == 0
        ]
        return cells + self.groups.dropped.texts

    def _name(self, c: int, r: int) -> str:
        raise NotImplementedError


class RateCells(Cells):
    """Rates of decisions. Their differentiable stand-in is a sigmoid or a softmax."""

    criterion: RateCriterion

    def __init__(self, criterion: RateCriterion, rows: GroupedRows) -> None:
        self.ratio = criterion.ratio
        # Against the rest, an error is spread thinly over the classes. So with many classes each
        # row is compared with its own, and a "positive" prediction is a right one.
        errors = all(rate.counts_errors for rate in criterion.rates)
        self.by_own_class = errors and rows.positive is None
        rates = [(rate.numerator, rate.denominator) for rate in criterion.rates]
        # Indexed by numerator or denominator, rate, actual and predicted class.
        self.entries = np.array(rates, dtype=np.float64).transpose(1, 0, 2, 3)
        # What a row adds when its prediction turns positive.
        self.adds = self.entries[..., 1] - self.entries[..., 0]
        super().__init__(criterion, rows)

    def _classes_compared(self) -> list[int]:
        return [0] if self.by_own_class else super()._classes_compared()

    def _label_parts(self) -> Indices:
        enters, fixed = self._enters, not self.adds[1].any()
        if fixed and enters.all():
            return np.zeros_like(self.y)
        return self.y if fixed and (enters.sum(axis=-1) == 1).all() else super()._label_parts()

    def targets(self, y: Indices) -> Indices:
        """For rows of the true classes ``y``, the class that is positive in each comparison."""
        if self.by_own_class:
            return y[:, None]
        return np.broadcast_to(self.classes, (len(y), len(self.classes)))

    @cached_property
    def _enters(self) -> Mask:
        base, slope = self.by_true_class[:, 1] != 0
        return (base | slope).transpose(1, 2, 0)

    @cached_property
    def by_true_class(self) -> Floats:
        """What a row adds if it is predicted negative, and what more if positive.

        Each is indexed by numerator or denominator, true class, class compared and rate.
        """
        y = np.arange(self.n_classes)
        actual = (self.targets(y) == y[:, None]).astype(np.intp)
        return np.array([self.entries[..., 0], self.adds]).transpose(0, 1, 3, 2)[:, :, actual]

    def _name(self, c: int, r: int) -> str:
        classes = self.rows.classes or []
        of = f" of class {classes[c]!r}" if self.positive is None else ""
        return f"{self.criterion.rates[r].name}{of}, "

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
        if self.by_own_class:
            return groups.crosstab(2 + right, 4, weight).reshape(1, -1, 2, 2)
        hits = groups.crosstab(y, self.n_classes, weight * right).T
        misses = groups.crosstab(y, self.n_classes, weight * ~right).T
        alarms = groups.crosstab(predicted, self.n_classes, weight * ~right).T
        total = (hits + misses).sum(axis=0)
        rest = total - hits - misses - alarms
        rest[abs(rest) < 1e-12 * total] = 0  # rounding must not make an empty entry look occupied
        return np.stack([rest, alarms, misses, hits], axis=-1).reshape(self.n_classes, -1, 2, 2)

    def fractions(self, predicted: ArrayLike) -> tuple[Floats, Floats]:
        """The weighted numerators and denominators of the rates, each shaped like ``sizes``."""
        confusion = self.confusion(predicted)
        parts = np.stack([rate.fraction(confusion) for rate in self.criterion.rates], axis=2)
        return parts[0], parts[1]

    def values(self, predicted: Any, proba: Any = None) -> Floats:
        return divide(*self.fractions(predicted))

    def row_terms(self, at: tuple[int, int], predicted: Any, proba: Any) -> tuple[Floats, Floats]:
        base, adds = self.by_true_class[:, :, self.y, *at]
        numerator, denominator = base + adds * (predicted == self.targets(self.y)[:, at[0]])
        return numerator, denominator

    def effects(self, values: Floats) -> Floats:
        """How each rate moves, times its denominator, when one row turns positive.

        ``values`` are the rates, shaped like ``sizes``. A last axis is added for whether the row's
        true class is the positive one.
        """
        return self.adds[0][:, None] - values[..., None] * self.adds[1][:, None]

    def row_scores(self, rows: Indices, logits: Floats, cut: float) -> tuple[Floats, Pullback]:
        if logits.ndim == 1:
            soft, sign = expit(logits - cut), 1 if self.positive else -1
            scores = soft if self.positive else 1 - soft
            return scores[:, None], lambda gradient: gradient[:, 0] * (soft * (1 - soft) * sign)
        soft = softmax(logits, axis=1)
        if self.by_own_class:
            own = self.y[rows, None] == np.arange(self.n_classes)
            return soft[own][:, None], lambda gradient: gradient * soft[own][:, None] * (own - soft)
        return soft, lambda gradient: soft * (gradient - (gradient * soft).sum(1, keepdims=True))


class MeanCells(Cells):
    """The mean of a criterion's row values."""

    criterion: MeanCriterion

    def _label_parts(self) -> Indices:
        return np.zeros_like(self.y)

    def values(self, predicted: Any, proba: Any = None) -> Floats:
        values, _ = self.row_terms((0, 0), predicted, proba)
        sums = self.groups.totals(self.weight * values), self.groups.totals(self.weight)
        return divide(*sums)[None, None]

    def row_terms(self, at: tuple[int, int], predicted: Any, proba: Any) -> tuple[Floats, Floats]:
        values = self.criterion.row_values(self._targets, _given(proba, self.criterion))
        return values, np.ones(len(values))

    @property
    def _targets(self) -> Any:
        return self.y if self.rows.y is None else np.asarray(self.rows.y)

    @property
    def unit(self) -> float:
        link = self.rows.link
        if isinstance(self.criterion, DevianceParity):
            return 2 * link.scale ** (2 - link.power)  # the scores are then the training loss
        return link.scale

    def row_scores(self, rows: Indices, logits: Floats, cut: float) -> tuple[Floats, Pullback]:
        link, regression = self.rows.link, self.rows.regression
        logits = logits.astype(np.float64) if regression else logits
        y, proba = self._targets[rows], Predictions(logits, cut, regression, link=link).proba

        def pullback(gradient: Floats) -> Floats:
            slopes = self.criterion.row_slopes(y, proba) * gradient
            if regression:
                return slopes[:, 0] * link.slope(logits) / self.unit
            return slopes[:, -1] if logits.ndim == 1 else slopes

        return self.criterion.row_values(y, proba)[:, None] / self.unit, pullback


class DistributionCells(Cells):
    """The distribution of the favourable class's probability, or of a regressor's predictions.

    The scores of the latter are scaled so that nearly all lie from 0 to 1.
    """

    @property
    def unit(self) -> float:
        return _WINDOW * self.rows.link.scale if self.rows.regression else 1.0

    def row_terms(self, at: tuple[int, int], predicted: Any, proba: Any) -> tuple[Floats, Floats]:
        return _given(proba, self.criterion)[:, self.classes[0]], np.ones(len(self.weight))

    def partial_gap(self, predicted: Any, proba: Any = None, margins: Any = 0.0) -> float:
        scores, _ = self.row_terms((0, 0), predicted, proba)
        among = [stratum[self.counted[0, 0, stratum]] for stratum in self.groups.strata]
        gap = max(farthest_pair(self.groups, g, scores, self.weight)[0] for g in among if len(g))
        each = np.broadcast_to(margins, self.sizes.shape)[self.counted]
        return gap + float(each[np.argsort(-abs(each))[:2]].sum())

    def row_scores(self, rows: Indices, logits: Floats, cut: float) -> tuple[Floats, Pullback]:
        if self.rows.regression:
            link = Link(0.5, 1 / _WINDOW, self.rows.link.power)
            return link.mean(logits)[:, None], lambda gradient: gradient[:, 0] * link.slope(logits)
        score = expit(logits)  # either class's probability gives the same distances
        return score[:, None], lambda gradient: gradient[:, 0] * score * (1 - score)


CELLS: dict[type[Criterion], Callable[[Any, GroupedRows], Cells]] = {
    RateCriterion: RateCells,
    MeanCriterion: MeanCells,
    Wasserstein: DistributionCells,
}


def _given(proba: ArrayLike | None, criterion: Criterion) -> Floats:
    if proba is None:
        raise ValueError(f"{criterion.name} compares probabilities, and none were given.")
    return np.asarray(proba, dtype=np.float64)


def divide(numerator: ArrayLike, denominator: ArrayLike) -> Floats:
    """The quotient, and NaN where the denominator is zero."""
    undefined = np.full(np.broadcast(numerator, denominator).shape, np.nan)
    return np.divide(numerator, denominator, out=undefined, where=np.not_equal(denominator, 0))
