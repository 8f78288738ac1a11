"""Fairness criteria: what must be alike between groups."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from skfairdro._models.verdict import usual_request
from skfairdro._utils.types import Array, Floats, Indices
from skfairdro._utils.validation import BOOLEAN, NONE
from skfairdro.metrics._autograd import autograd_slopes, autograd_values

Entries = tuple[tuple[float, float], tuple[float, float]]


@dataclass(frozen=True)
class Rate:
    """A ratio of two weighted sums of the entries of a confusion matrix.

    Parameters
    ----------
    name : str
        What tables and messages call the rate.
    numerator, denominator : tuple of shape (2, 2)
        The coefficient of each entry, indexed ``[actual][predicted]`` with 1 for the positive
        class: ``((true negatives, false positives), (false negatives, true positives))``.

    Examples
    --------
    >>> from skfairdro.metrics import Rate
    >>> Rate("false_omission_rate", ((0, 0), (1, 0)), ((1, 0), (1, 0))).name
    'false_omission_rate'
    """

    name: str
    numerator: Entries
    denominator: Entries

    @property
    def needs_labels(self) -> bool:
        """Whether the rate depends on the true labels."""
        return self.numerator[0] != self.numerator[1] or self.denominator[0] != self.denominator[1]

    @property
    def counts_errors(self) -> bool:
        """Whether the rate tells only right decisions from wrong ones, as accuracy does."""
        parts = np.array([self.numerator, self.denominator])
        return bool((parts == parts[:, ::-1, ::-1]).all())

    @property
    def direction(self) -> int:
        """1 if a group with a higher rate is better off, -1 if it is worse off, and else 0."""
        adds, varies = np.diff([self.numerator, self.denominator])[..., 0]
        if varies.any() or not adds.any():
            return 0
        if self.counts_errors:
            return int(np.sign(adds[1]))
        return int((adds >= 0).all()) - int((adds <= 0).all())

    def fraction(self, confusion: Array) -> tuple[Array, NDArray]:
        """Numerators and denominators for confusion matrices of shape (..., 2, 2)."""
        entries = confusion.reshape(*confusion.shape[:-2], 4)
        return entries @ np.ravel(self.numerator), entries @ np.ravel(self.denominator)


SELECTION_RATE = Rate("selection_rate", ((0, 1), (0, 1)), ((1, 1), (1, 1)))
BASE_RATE = Rate("base_rate", ((0, 0), (1, 1)), ((1, 1), (1, 1)))
TRUE_POSITIVE_RATE = Rate("true_positive_rate", ((0, 0), (0, 1)), ((0, 0), (1, 1)))
FALSE_POSITIVE_RATE = Rate("false_positive_rate", ((0, 1), (0, 0)), ((1, 1), (0, 0)))
ERROR_RATE = Rate("error_rate", ((0, 1), (1, 0)), ((1, 1), (1, 1)))
PRECISION = Rate("precision", ((0, 0), (0, 1)), ((0, 1), (0, 1)))
NEGATIVE_PREDICTIVE_VALUE = Rate("negative_predictive_value", ((1, 0), (0, 0)), ((1, 0), (1, 0)))
RATES = {
    rate.name: rate
    for rate in (
        SELECTION_RATE,
        BASE_RATE,
        TRUE_POSITIVE_RATE,
        FALSE_POSITIVE_RATE,
        PRECISION,
        ERROR_RATE,
    )
}


class Criterion:
    """The base of all criteria. A criterion holds no data.

    Attributes
    ----------
    name : str
        What tables and messages call the criterion.
    needs_pos_label : bool
        Whether the gap depends on which class is the favourable one.
    multiclass : bool
        Whether the gap has a meaning for more than two classes.
    on_decisions : bool
        Whether it compares hard predictions, and not probabilities.
    """

    name: str
    needs_pos_label: bool = False
    multiclass: bool = True
    on_decisions: bool = False

    @property
    def directions(self) -> tuple[int, ...]:
        """For each statistic, 1 if more is better for a group, -1 if worse, and 0 if neither."""
        return (0,)

    @property
    def needs_labels(self) -> bool:
        """Whether the gap depends on the true labels."""
        return True

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and _comparable(self) == _comparable(other)

    def __hash__(self) -> int:
        return hash(type(self))


def _comparable(criterion: object) -> dict[str, Any]:
    held = vars(criterion).items()
    return {k: v.tolist() if isinstance(v, Tensor | np.ndarray) else v for k, v in held}


class RateCriterion(Criterion):
    """A criterion on hard predictions: each of ``rates`` must be alike between groups.

    The gap is the largest, over the rates, of the highest group's rate minus the lowest group's.
    With more than two classes it is also the largest over classes, each against the rest, except
    that the error rate counts every wrong decision.

    Attributes
    ----------
    rates : tuple of Rate
        The rates to compare.
    ratio : bool
        If True, the gap is 1 minus the lowest rate over the highest.

    Examples
    --------
    >>> from skfairdro.metrics import Rate, RateCriterion, fairness_gap
    >>> class FalseOmissionParity(RateCriterion):
    ...     name = "false_omission_parity"
    ...     needs_pos_label = True
    ...     rates = (Rate("false_omission_rate", ((0, 0), (1, 0)), ((1, 0), (1, 0))),)
    >>> fairness_gap([0, 1, 0, 0], [0, 0, 0, 0], sensitive_features=list("aabb"),
    ...              constraint=FalseOmissionParity())
    0.5
    """

    rates: tuple[Rate, ...]
    ratio: bool = False
    on_decisions = True

    @property
    def needs_labels(self) -> bool:
        """Whether the gap depends on the true labels."""
        return any(rate.needs_labels for rate in self.rates)

    @property
    def directions(self) -> tuple[int, ...]:
        """The direction of each rate."""
        return tuple(rate.direction for rate in self.rates)


class DemographicParity(RateCriterion):
    """Groups are predicted positive equally often."""

    name = "demographic_parity"
    rates = (SELECTION_RATE,)


class EqualOpportunity(RateCriterion):
    """Groups have the same true positive rate."""

    name = "equal_opportunity"
    needs_pos_label = True
    rates = (TRUE_POSITIVE_RATE,)


class PredictiveEquality(RateCriterion):
    """Groups have the same false positive rate."""

    name = "predictive_equality"
    needs_pos_label = True
    rates = (FALSE_POSITIVE_RATE,)


class EqualizedOdds(RateCriterion):
    """Groups have the same true and false positive rates; the gap is the larger of the two."""

    name = "equalized_odds"
    rates = (TRUE_POSITIVE_RATE, FALSE_POSITIVE_RATE)


class ErrorParity(RateCriterion):
    """Groups have the same error rate: the share of wrong decisions, however many classes."""

    name = "error_parity"
    rates = (ERROR_RATE,)


class PredictiveParity(RateCriterion):
    """Groups have the same precision: a positive prediction is right equally often."""

    name = "predictive_parity"
    needs_pos_label = True
    rates = (PRECISION,)


class DisparateImpact(RateCriterion):
    """The gap is 1 minus the lowest selection rate over the highest: 0.2 is four fifths.

    It always needs ``pos_label``: the ratio of approvals is not that of refusals.
    """

    name = "disparate_impact"
    needs_pos_label = True
    multiclass = False
    rates = (SELECTION_RATE,)
    ratio = True


class RateSet(RateCriterion):
    """A criterion made on the spot, to read several rates through one set of cells."""

    def __init__(self, name: str, *rates: Rate, needs_pos_label: bool = False) -> None:
        self.name, self.rates, self.needs_pos_label = name, rates, needs_pos_label


class MeanCriterion(Criterion):
    """A criterion on probabilities: the mean of a row value must be alike between groups.

    Write ``forward`` in torch, and the derivative follows. Or write ``row_values`` and
    ``row_slopes`` in numpy, which is faster. For a regressor, ``y`` holds the targets, the one
    column of ``proba`` holds the predictions, and the slopes are derivatives in those.

    Examples
    --------
    >>> from skfairdro.metrics import MeanCriterion, fairness_gap
    >>> class BrierParity(MeanCriterion):
    ...     name = "brier_parity"
    ...     def forward(self, y, proba):
    ...         return (proba[:, 1] - y).square()
    >>> fairness_gap([0, 1, 0, 1], [0.5, 0.5, 0.0, 1.0], sensitive_features=list("aabb"),
    ...              constraint=BrierParity())
    0.25
    """

    def __init_subclass__(cls) -> None:
        """A ``forward`` replaces all that describes the values of a class further up."""

        def distance(name: str) -> float:
            return next((i for i, kind in enumerate(cls.__mro__) if name in vars(kind)), np.inf)

        if cls.forward is MeanCriterion.forward:
            return
        if distance("forward") < distance("name"):
            cls.name = cls.__name__
        for name in ("row_values", "row_slopes", "needs_labels"):
            if distance("forward") < distance(name):
                setattr(cls, name, getattr(MeanCriterion, name))

    def forward(self, y: Tensor, proba: Tensor) -> Tensor:
        """``row_values`` for tensors. Each value must depend on its own row alone."""
        raise NotImplementedError(
            f"{type(self).__name__} needs a method forward(y, proba), written in torch, or else "
            "both row_values and row_slopes, written in numpy."
        )

    def row_values(self, y: Indices, proba: Floats) -> Floats:
        """One value a row, from class indices and probabilities of shape (n_rows, n_classes)."""
        return autograd_values(self.forward, self.name, y, proba)

    def row_slopes(self, y: Indices, proba: Floats) -> Floats:
        """The derivative of each row's value in each class's logit, shaped like ``proba``."""
        return autograd_slopes(self.forward, self.name, y, proba)


class LossParity(MeanCriterion):
    """Groups have the same mean cross-entropy, in nats; for a regressor, its own mean loss."""

    name = "loss_parity"
    directions = (-1,)

    def row_values(self, y: Indices, proba: Floats) -> Floats:
        """Each row's cross-entropy, kept finite as in :func:`sklearn.metrics.log_loss`."""
        return -np.log(np.maximum(proba[np.arange(len(y)), y], np.finfo(np.float64).eps))

    def row_slopes(self, y: Indices, proba: Floats) -> Floats:
        """The probabilities, less one for the true class."""
        return proba - (y[:, None] == np.arange(proba.shape[1]))


class LevelCriterion(MeanCriterion):
    """A criterion on how high a regressor's predictions are."""

    def __init__(self, higher_is_better: bool | None = None) -> None:
        self.higher_is_better = higher_is_better
        (NONE | BOOLEAN).check("higher_is_better", self.higher_is_better)

    def __repr__(self) -> str:
        given = self.higher_is_better
        return f"{type(self).__name__}({'' if given is None else f'higher_is_better={given}'})"

    @property
    def directions(self) -> tuple[int, ...]:
        """1 if higher predictions are better for a group, -1 if worse, and 0 if that is unsaid."""
        return (0 if self.higher_is_better is None else 2 * int(self.higher_is_better) - 1,)

    def row_slopes(self, y: Any, proba: Floats) -> Floats:
        """The derivative of each row's value in its prediction, which is one."""
        return np.ones_like(proba)


class MeanParity(LevelCriterion):
    """Groups get the same mean prediction.

    Parameters
    ----------
    higher_is_better : bool, optional
        True for a wage and False for a price. Only ``reference_group`` needs it.
    """

    name = "mean_parity"
    needs_labels = False

    def row_values(self, y: Any, proba: Floats) -> Floats:
        """Each row's prediction."""
        return proba[:, 0]


class ResidualParity(LevelCriterion):
    """Groups are overestimated by the same amount: the mean of the prediction minus the target.

    Parameters
    ----------
    higher_is_better : bool, optional
        True for a wage and False for a price. Only ``reference_group`` needs it.
    """

    name = "residual_parity"

    def row_values(self, y: Any, proba: Floats) -> Floats:
        """Each row's prediction minus its target."""
        return proba[:, 0] - y


class Wasserstein(Criterion):
    """Groups have the same distribution of positive-class probabilities, or of predicted numbers.

    The gap is the largest 1-Wasserstein distance between two groups. For a pair of groups, that
    distance is their demographic parity gap averaged over all thresholds from 0 to 1.
    """

    name = "wasserstein"
    needs_labels = False
    multiclass = False


CRITERIA: dict[str, type[Criterion]] = {
    kind.name: kind
    for kind in (
        DemographicParity,
        EqualOpportunity,
        PredictiveEquality,
        EqualizedOdds,
        ErrorParity,
        PredictiveParity,
        DisparateImpact,
        LossParity,
        Wasserstein,
    )
}
REGRESSION_CRITERIA: dict[str, type[Criterion]] = {
    kind.name: kind for kind in (MeanParity, ResidualParity)
}


def is_binomial(criterion: Criterion) -> bool:
    """Whether each of the criterion's rates is the share of some rows among others."""
    return isinstance(criterion, RateCriterion) and all(
        np.isin([rate.numerator, rate.denominator], (0, 1)).all()
        and np.less_equal(rate.numerator, rate.denominator).all()
        for rate in criterion.rates
    )


def resolve_criterion(constraint: Any) -> Criterion:
    """The criterion that a name or an object stands for."""
    if isinstance(constraint, RateCriterion | MeanCriterion | Wasserstein):
        return constraint
    named = CRITERIA | REGRESSION_CRITERIA
    if isinstance(constraint, str) and constraint in named:
        return named[constraint]()
    raise ValueError(
        f"constraint must be one of {', '.join(map(repr, named))}, or a criterion object from "
        f"skfairdro.metrics such as DemographicParity(); got {constraint!r}."
    )


def resolve_criteria(constraint: Any) -> list[Criterion]:
    """The criteria of a list, or the one criterion as a list."""
    listed = constraint if isinstance(constraint, list | tuple) else [constraint]
    return [resolve_criterion(item) for item in listed]


def own_criterion(constraint: Any, regression: bool, n_classes: int = 2) -> Criterion:
    """One criterion for a model's ``constraint``, whose gap is the largest that it bounds.

    A model without one is measured by the usual criterion.
    """
    usual = usual_request(regression)["constraint"]
    criteria = list(dict.fromkeys(resolve_criteria(usual if constraint is None else constraint)))
    if len(criteria) == 1:
        return criteria[0]
    name = " and ".join(criterion.name for criterion in criteria)
    on_rates = [each for each in criteria if isinstance(each, RateCriterion) and not each.ratio]
    if len(on_rates) < len(criteria) or (n_classes > 2 and any(map(counts_errors, on_rates))):
        raise ValueError(
            f"The model bounds {name}, which have no joint gap. Pass one as constraint."
        )
    rates = dict.fromkeys(rate for criterion in on_rates for rate in criterion.rates)
    return RateSet(name, *rates, needs_pos_label=any(each.needs_pos_label for each in criteria))


def counts_errors(criterion: Criterion) -> bool:
    """Whether the gap is the same whichever class is called positive, and so is its direction."""
    rates = criterion.rates if isinstance(criterion, RateCriterion) else ()
    return all(rate.counts_errors for rate in rates)
