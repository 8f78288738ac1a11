"""Scorers for searches and cross-validation. Higher is better, so gaps and losses are negated."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils.metadata_routing import UNUSED

from skfairdro._data.containers import check_aligned, sensitive_table
from skfairdro._data.groups.arguments import GroupData
from skfairdro._models.stack import ModelStack, bounds_shift, is_smoothed
from skfairdro._utils.text import warn
from skfairdro._utils.types import Model
from skfairdro._utils.validation import NONE, is_auto, number
from skfairdro.metrics._comparison import Comparison
from skfairdro.metrics._criteria import (
    Criterion,
    own_criterion,
    resolve_criteria,
    resolve_criterion,
)
from skfairdro.metrics._decisions import Decisions, power_of
from skfairdro.metrics._fold_gap import fold_gap
from skfairdro.metrics._gaps import measure_gap
from skfairdro.metrics._group_options import find_comparisons, group_arguments
from skfairdro.metrics._mix import RATIO, MixRequest, check_exact, worst_error, worst_gap

_FOLDS = 5  # a subgroup of a test fold may be this many times smaller than in the fit


def fairness_scorer(
    constraint: str | Criterion = "auto",
    *,
    sensitive_columns: Any = None,
    by_attribute: bool | None = None,
    reference_group: Any = None,
    missing_groups: str | None = None,
    min_group_size: int | None = None,
    subgroup_depth: int | None = None,
    pos_label: Any = None,
) -> Any:
    """A scorer for any model: minus its :func:`fairness_gap` on the scored rows.

    It requests ``sensitive_features``, ``control_features`` and ``sensitive_proba`` through
    metadata routing. Without routing, the groups must be columns of X, named in
    ``sensitive_columns`` here or in the model. If each attribute is compared on its own, the
    score is minus the largest of their gaps. For a regressor, ``"loss_parity"`` compares the loss
    of a :class:`~skfairdro.ConstrainedNNRegressor`, and the squared error of any other.

    A test fold has few rows of a small group. So a rate that rests on fewer than the model's
    ``min_group_size`` rows, or than 20 if it has none, counts only as far as it differs beyond
    chance. If a group that the model bounds is that small or is absent, the model's own gap counts
    too, less its noise. A group that was too small for the model's own bound stays out, with a
    warning. For a model without a gap of its own, a dozen rows cannot show a modest gap, so the
    mean score understates it; if no rate has 20 rows, all count as they are; and without two groups
    the score is NaN. To score exactly :func:`fairness_gap`, set ``min_group_size``.

    Parameters
    ----------
    constraint : str or Criterion, default="auto"
        As in :func:`fairness_gap`. ``"auto"`` is demographic parity, or a regressor's mean parity.
        It refuses a model that bounds another criterion, so that a search never ranks unlike gaps.
    sensitive_columns : list of str or int, optional
        The columns of the scored X that define the groups.
    by_attribute, reference_group, missing_groups, min_group_size, subgroup_depth, pos_label
        As in :func:`fairness_gap`. Each one left out follows the scored model, also inside a
        Pipeline, search or wrapper.

    Returns
    -------
    callable
        ``scorer(model, X, y, sensitive_features=None, sample_weight=None,
        control_features=None, sensitive_proba=None)``. Like scikit-learn's scorers it has
        ``set_score_request``.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> from skfairdro.metrics import fairness_scorer
    >>> X, y = [[0, 1], [0, 1], [1, 1], [1, 0]], [1, 1, 1, 0]
    >>> model = DecisionTreeClassifier().fit(X, y)
    >>> fairness_scorer(sensitive_columns=[0])(model, X, y)
    -0.5
    """
    if not is_auto(constraint):
        resolve_criterion(constraint)
    return FairnessScorer(**locals())


def worst_class_scorer(radius: float) -> Any:
    """A scorer for smoothed models: the lowest certified accuracy of any class.

    Parameters
    ----------
    radius : float
        In the model's scaled units. Inside a Pipeline it applies to the transformed columns.

    Returns
    -------
    callable
        ``scorer(model, X, y)``.

    Examples
    --------
    >>> from skfairdro.metrics import worst_class_scorer
    >>> worst_class_scorer(0.25)
    WorstClassScorer(radius=0.25)
    """
    number().check("radius", radius)
    return WorstClassScorer(radius)


def wdro_scorer(radius: float | None = None) -> Any:
    """A scorer for WDRO models: minus the upper bound on the loss under shift of the scored rows.

    Parameters
    ----------
    radius : float, optional
        The Wasserstein radius, in the model's scaled units. By default the model's own; fix it
        when the search is over ``radius``, so that candidates face the same shift.

    Returns
    -------
    callable
        ``scorer(model, X, y)``.

    Examples
    --------
    >>> from skfairdro.metrics import wdro_scorer
    >>> wdro_scorer(0.05)
    WDROScorer(radius=0.05)
    """
    (number() | NONE).check("radius", radius)
    return WDROScorer(radius)


def mix_scorer(
    ratio: float = 1.5,
    *,
    columns: Any = None,
    constraint: str | Criterion | None = None,
    sensitive_columns: Any = None,
    by_attribute: bool | None = None,
    reference_group: Any = None,
    missing_groups: str | None = None,
    min_group_size: int | None = None,
    pos_label: Any = None,
) -> Any:
    """A scorer for any model: minus its worst error, or gap, under another mix of the scored rows.

    Parameters
    ----------
    ratio : float, default=1.5
        As in :func:`~skfairdro.wdro.worst_case_mix`.
    columns : list of str or int, optional
        The columns of the scored X that define the kinds of people. Without them the worst error
        rises with the plain error, and ranks classifiers on one set of rows as accuracy does.
    constraint : str or Criterion, optional
        Score this gap, and not the error.
    sensitive_columns, by_attribute, reference_group, missing_groups, min_group_size, pos_label
        As in :func:`fairness_scorer`, and the groups are found in the same way.

    Returns
    -------
    callable
        ``scorer(model, X, y, sensitive_features=None, sample_weight=None, control_features=None)``.

    Examples
    --------
    >>> from sklearn.dummy import DummyClassifier
    >>> from skfairdro.metrics import mix_scorer
    >>> X, y = [[0], [0], [1], [1]], [1, 0, 0, 0]
    >>> round(mix_scorer(2, columns=[0])(DummyClassifier().fit(X, y), X, y), 6)
    -0.375
    """
    scorer = MixScorer(**locals())
    RATIO.check("ratio", ratio)
    given = {"sensitive_columns": sensitive_columns} | group_arguments(locals())[1]
    if constraint is not None:
        check_exact(resolve_criterion(constraint))
    elif idle := [name for name, value in given.items() if value is not None]:
        raise ValueError(f"{idle[0]} concerns the gap. Say which gap with constraint.")
    return scorer


class Scorer(BaseEstimator):
    """Gets cloning, pickling, a repr and metadata routing from its base class."""

    __metadata_request__score: ClassVar = {"estimator": UNUSED}
    score: Any

    def __call__(self, estimator: Model, X: Any, y: Any = None, **metadata: Any) -> float:
        return self.score(estimator, X, y, **metadata)

    def _accept_sample_weight(self) -> bool:
        """Searches ask this of each scorer in a dictionary when routing is off."""
        return "sample_weight" in inspect.signature(self.score).parameters


@dataclass(repr=False, eq=False, kw_only=True)
class GapScorer(Scorer):
    """A scorer that compares groups. A field that a saved one lacks reads as its default."""

    sensitive_columns: Any = None
    by_attribute: bool | None = None
    reference_group: Any = None
    missing_groups: str | None = None
    min_group_size: int | None = None
    pos_label: Any = None

    def _comparisons(
        self, name: str, stack: ModelStack, X: Any, data: GroupData
    ) -> tuple[Comparison, ...]:
        """The groups that were routed to the scorer ``name``, or else those in columns of X."""
        if not data.has_groups:
            columns = self.sensitive_columns
            found = stack.sensitive_features(X) if columns is None else sensitive_table(X, columns)
            data = data._replace(sensitive_features=found)
        if not data.has_groups:
            routing = "on" if get_config()["enable_metadata_routing"] else "off"
            raise ValueError(
                f"{name} received no sensitive_features (routing is {routing}). Switch metadata "
                "routing on with sklearn.set_config(enable_metadata_routing=True) and pass "
                "sensitive_features=... to the search's fit (params={'sensitive_features': ...} in "
                "cross_validate), or name columns of X in sensitive_columns."
            )
        _, options = group_arguments(self.get_params(deep=False))
        if self.min_group_size is None:  # fold_gap settles which of the small ones count
            options["min_group_size"] = max(stack.request.min_group_size // _FOLDS, 1)
        comparisons = find_comparisons(data, stack, **options)
        result = stack.fair and stack.fair.info.result
        if result and result.controls and data.control_features is None:
            warn(
                f"The model's bound holds within strata of {list(result.controls)}, and the scorer "
                "received no control_features, so it measures the gap over all rows."
            )
        if options["reference_group"] is None and options["subgroup_depth"] is None:
            return tuple(map(_with_own_reference, comparisons))
        return comparisons

    def _gap(
        self,
        stack: ModelStack,
        rows: Decisions,
        comparisons: Sequence[Comparison],
        criterion: Criterion,
    ) -> float:
        """The largest gap in any of the ``comparisons``."""
        if self.min_group_size is not None:
            gaps = [measure_gap(rows.within(each), criterion) for each in comparisons]
        else:
            least = stack.request.min_group_size if stack.fair else None
            gaps = [fold_gap(rows, each, criterion, least) for each in comparisons]
        return float(np.max(gaps))


@dataclass(repr=False, eq=False)
class FairnessScorer(GapScorer):
    """What :func:`fairness_scorer` returns."""

    __metadata_request__score: ClassVar = dict.fromkeys(
        ("sensitive_features", "control_features", "sensitive_proba"), True
    )

    constraint: str | Criterion
    subgroup_depth: int | None = None

    def score(
        self,
        estimator: Model,
        X: Any,
        y: Any,
        sensitive_features: Any = None,
        sample_weight: Any = None,
        control_features: Any = None,
        sensitive_proba: Any = None,
    ) -> float:
        stack = ModelStack.of(estimator)
        data = GroupData(sensitive_features, control_features, sensitive_proba)
        check_aligned(X=X, y=y, sample_weight=sample_weight, **data.given)
        comparisons = self._comparisons("fairness_scorer", stack, X, data)
        criterion = self._criterion(stack)
        rows = Decisions.of_model(
            estimator, X, y, comparisons, criterion, self.pos_label, sample_weight
        )
        return -self._gap(stack, rows, comparisons, criterion)

    def _criterion(self, stack: ModelStack) -> Criterion:
        if not is_auto(self.constraint):
            return resolve_criterion(self.constraint)
        usual = own_criterion(None, power_of(stack, None) is not None)
        own = stack.request.constraint
        if own is not None and (others := [c.name for c in resolve_criteria(own) if c != usual]):
            raise ValueError(
                f"fairness_scorer has no constraint, which stands for {usual.name}, and the model "
                f"bounds {others[0]}. Say which gap to score, as in fairness_scorer({others[0]!r})."
            )
        return usual


@dataclass(repr=False, eq=False)
class WorstClassScorer(Scorer):
    """What :func:`worst_class_scorer` returns."""

    radius: float

    def score(self, estimator: Model, X: Any, y: Any) -> float:
        nested = ModelStack.of(estimator).outer
        if not is_smoothed(nested.model):
            raise TypeError(_wrong_model("worst_class_scorer", "SmoothedClassifier", nested.model))
        table = nested.model.class_certified_accuracy(nested.inputs(X), y, self.radius)
        return float(table["certified_accuracy"].min())


@dataclass(repr=False, eq=False)
class WDROScorer(Scorer):
    """What :func:`wdro_scorer` returns."""

    radius: float | None = None

    def score(self, estimator: Model, X: Any, y: Any) -> float:
        nested = ModelStack.of(estimator).outer
        if not bounds_shift(nested.model):
            needed = "WDROBoundEstimator or WDROBoundRegressor"
            raise TypeError(_wrong_model("wdro_scorer", needed, nested.model))
        options = {"radius": self.radius} | (
            {"constraint": None} if is_classifier(nested.model) else {}
        )
        return -float(nested.model.certify(nested.inputs(X), y, **options).loss.upper)


@dataclass(repr=False, eq=False)
class MixScorer(GapScorer):
    """What :func:`mix_scorer` returns."""

    __metadata_request__score: ClassVar = {"sensitive_features": True, "control_features": True}

    ratio: float
    columns: Any = None
    constraint: str | Criterion | None = None

    def score(
        self,
        estimator: Model,
        X: Any,
        y: Any,
        sensitive_features: Any = None,
        sample_weight: Any = None,
        control_features: Any = None,
    ) -> float:
        data = GroupData(sensitive_features, control_features)
        check_aligned(X=X, y=y, sample_weight=sample_weight, **data.given)
        criterion = None if self.constraint is None else resolve_criterion(self.constraint)
        stack = ModelStack.of(estimator)
        comparisons = self._comparisons("mix_scorer", stack, X, data) if criterion else ()
        request = MixRequest.read(
            estimator, X, y, comparisons, criterion, self.columns, self.pos_label, sample_weight
        )
        if criterion is None:
            return -worst_error(request.error, self.ratio).value
        gap = self._gap(stack, request.rows, comparisons, criterion)
        # The worst gap is over the large cells, and is at least the present gap of all.
        least = stack.request.overridden(min_group_size=self.min_group_size).min_group_size
        large = [replace(rows, min_group_size=least) for rows in request.compared]
        if not np.isnan((request := replace(request, compared=large)).gap):
            gap = max(gap, worst_gap(request.gaps, self.ratio).value)
        return -gap


def _with_own_reference(comparison: Comparison) -> Comparison:
    """A fold without the model's reference must not get the score of another gap."""
    fitted = comparison.verdict and Comparison.of_verdict(comparison.verdict)
    if not fitted or not comparison.other_reference(fitted) or comparison.other_attributes(fitted):
        return comparison
    if (comparison.places_in(fitted) < 0).any():
        raise ValueError(
            f"The model's reference_group {fitted.reference!r} is not one of the groups of the "
            "scored rows. For the gap between all of them, give the scorer reference_group={}."
        )
    return comparison.against(fitted.reference, may_be_absent=True)


def _wrong_model(scorer: str, needed: str, model: Model) -> str:
    return (
        f"{scorer} needs a {needed}, alone or as the last step of a Pipeline; "
        f"got {type(model).__name__}."
    )
