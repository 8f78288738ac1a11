"""The classifier that brackets its loss, error and fairness gap under a shift."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from skfairdro._data.containers import as_table
from skfairdro._estimator.classifier import NetClassifier
from skfairdro._estimator.prefixed import accepting_prefixed
from skfairdro._estimator.wrapper import estimator_rule
from skfairdro._models.boosters import as_estimator
from skfairdro._models.stack import ModelStack
from skfairdro._utils.refusals import refuse
from skfairdro._utils.types import Array, Floats
from skfairdro._utils.validation import (
    BOOLEAN,
    NONE,
    Rule,
    check_parameters,
    number,
    options,
)
from skfairdro.metrics._comparison import Comparison
from skfairdro.metrics._criteria import Criterion
from skfairdro.metrics._favourable import find_positive
from skfairdro.metrics._group_options import group_arguments
from skfairdro.wdro._base import RobustEstimator
from skfairdro.wdro._brackets import (
    decision_brackets,
    loss_brackets,
    without_population_bound,
)
from skfairdro.wdro._certificate import Certificate
from skfairdro.wdro._changes import radius_table
from skfairdro.wdro._worst_case.gap import check_criterion
from skfairdro.wdro._worst_case.gap_request import find_gap, gap_request, if_measurable

_CERTIFY_RULES = {"per_group": BOOLEAN, "confidence": NONE | number(0.5, 1)}


def _offers(method: str) -> Callable[["WDROBoundEstimator"], bool]:
    def check(self: "WDROBoundEstimator") -> bool:
        if self.estimator is None:
            return method != "predict_proba" or self.loss != "hinge"
        return hasattr(as_estimator(getattr(self, "estimator_", self.estimator)), method)

    return check


@accepting_prefixed
class WDROBoundEstimator(RobustEstimator, NetClassifier):
    """A classifier with a proved bracket on how bad it can get when the data shifts.

    The shifts are all distributions within a Wasserstein distance ``radius`` of the rows given.
    The lower end of each bracket is attained by a shifted data set, and the upper end is proved.
    It trains a net against the worst case, or certifies the ``estimator`` that you pass.

    Parameters
    ----------
    estimator : classifier, optional
        A model to work on in place of the built-in net. It is cloned and fitted, or in a
        ``FrozenEstimator`` used as it stands. A ``ConstrainedNNClassifier`` is trained robustly
        under its fairness bound. Linear models, nets of known layers, trees, forests and boosting
        are certified, also after scalers and encoders in a ``Pipeline``. Any other model gets
        exact bounds if its moves are few enough to try, and otherwise lower bounds and a reason.
    radius : float, default=0.01
        How far the rows may move, in the units of ``feature_scale``.
    order : float, default=1
        The radius bounds this power mean of the distances: 1 is their mean, so that a few rows
        can go far, and ``inf`` lets every row move by the radius.
    norm : {1, 2, inf}, default=2
        How one row's move is measured.
    label_cost : float, default=inf
        The distance that a change of label counts as. By default labels stay.
    feature_scale : "auto", "std", dict or None, default="auto"
        The raw change that counts as a distance of one. For a built-in net that this fit trains,
        ``"auto"`` is each column's standard deviation without its outliers. For your own module or
        any other model it is None: the units of X. ``"std"`` is the plain standard deviation. A
        dict such as ``{"age": 5}`` names the columns that may move. Missing cells never move.
    category_cost : dict, optional
        For each categorical column that may move, the distance that a change of level counts as.
        It may take any level that ``fit`` saw. To a built-in net all rare levels are one, so in a
        witness a made-up value stands for them.
    feature_range : "observed" or dict, optional
        ``"observed"`` keeps each numeric column within its range at ``fit``, and whole if it was.
        A dict gives some columns ``"observed"`` or ``(low, high)``, with None for an open end. With
        a pair, a column of integer dtype stays whole, and an open end is as far as that dtype
        goes. A row may always keep its own value.
    feature_direction : dict, optional
        1 for each numeric column that may only rise from a row's own value, and -1 for each that
        may only fall, such as ``{"income": 1, "debt": -1}``. The signs are those of the columns of
        X, whatever the steps of ``estimator`` do with them. Other columns move both ways.
        Unless ``feature_range`` covers it, such a column stays whole if it was at ``fit``, does not
        cross zero if its values never did, and stays 0 or 1 if it was a flag.
    loss : {"log_loss", "hinge"}, default="log_loss"
        Cross-entropy in nats, or the hinge loss of ``decision_function``. For a model without
        probabilities, cross-entropy reads ``decision_function`` as logits.
    training : {"auto", "lipschitz", "gradient", "adversarial"} or None, default="auto"
        Descend the certified bound, its first-order estimate, the loss on attacked rows, or the
        plain loss. ``"auto"`` is ``"lipschitz"`` for a net, ``"adversarial"`` for a curves
        net, a module that cannot be certified, or with ``category_cost``, ``feature_range`` or
        ``feature_direction``, and None for any other ``estimator``.
    hidden_layer_sizes : tuple of int or "auto", default="auto"
        The widths of the hidden layers. ``()`` is a linear model, which the Lipschitz penalty
        trains to the optimum of its bound, without ``weight_decay``.
    module : {"auto", "mlp", "curves", "resnet", "transformer"} or torch module, default="auto"
        ``"auto"`` is ``"mlp"``. Your own module is copied with its weights and receives numeric
        columns unscaled. With ``max_epochs=0`` it is only certified. A class is built at ``fit``,
        with the ``module__*`` parameters.
    categorical_features : "from_dtype" or list, default="from_dtype"
        Category and text columns are categorical; list names or positions to add others.
    handle_unknown : {"warn", "error", "ignore"}, default="warn"
        For a level that ``fit`` did not see, or a missing value in a column that had none.
        ``"warn"`` names a column in which most rows are so, and ``"error"`` refuses any such row.
    max_epochs, batch_size, learning_rate : number or "auto", default="auto"
    weight_decay : float, default=0.1
    shrinkage : float, default=1.0
    optimizer : class, optional
    callbacks : list, optional
    device : str or torch.device, default="cpu"
    warm_start : bool, default=False
    checkpoint : path, optional
    random_state : int or numpy generator, optional
    verbose : int, default=0
        These train the net, as in :class:`~skfairdro.ConstrainedNNClassifier`.

    Attributes
    ----------
    empirical_loss_ : float
        The mean loss on the training rows.
    lower_bound_, upper_bound_ : float
        The worst mean loss over the ball around the training rows lies between these. They come
        from a short search; :meth:`certify` narrows them.
    reason_ : str or None
        Why ``upper_bound_`` is infinite, if it is.
    training_ : str or None
        The method that ``training`` resolved to.
    feature_scale_ : dict
        For each column that moves, the raw change that counts as a distance of one.
    fixed_features_ : list
        The columns that never move.
    estimator_ : estimator
        The fitted ``estimator``, if one was given.
    module_, history_, n_iter_
        The trained net, a row for each epoch, and their number.
    gap_, feasible_, groups_, coverage_, threshold_, pos_label_, gap_upper_bound_, \
cross_fitted_gap_, cross_fitted_interval_
        With a ``ConstrainedNNClassifier`` as ``estimator``, its figures for the training rows.
    classes_ : ndarray
    n_features_in_ : int
    feature_names_in_ : ndarray

    See Also
    --------
    WDROBoundRegressor : The same for a numeric target.
    skfairdro.wdro.estimate_radius : The distance between two tables, in the same units.

    Notes
    -----
    A torch module gets upper bounds if it is made of these layers or their functions: ``Linear``,
    ``Conv2d`` with zero padding, ``BatchNorm1d`` and ``2d``, ``AvgPool1d`` and ``2d`` and their
    adaptive forms, ``ReLU``, ``LeakyReLU``, ``Tanh``, ``Sigmoid``, ``GELU``, ``SiLU``, ``Softmax``,
    ``LogSoftmax``, ``Flatten``, ``Unflatten``, ``Identity`` and dropout. Pruning and weight
    normalization work through hooks or parametrizations, so remove them first. A scaler in a
    Pipeline must not ``clip``, and an imputer must fill NaN.

    Examples
    --------
    >>> from sklearn.datasets import make_classification
    >>> from skfairdro import WDROBoundEstimator
    >>> X, y = make_classification(n_samples=300, random_state=0)
    >>> model = WDROBoundEstimator(radius=0.05, max_epochs=30, random_state=0).fit(X[:200], y[:200])
    >>> error = model.certify(X[200:], y[200:]).error
    >>> error.empirical < error.lower <= error.upper < 1
    True
    """

    __metadata_request__fit: ClassVar = {"sensitive_features": True}

    _rules: ClassVar[dict[str, Rule]] = {
        "estimator": estimator_rule("classifier"),
        "loss": options("log_loss", "hinge"),
    }

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        sensitive_features: Any = None,
        **fit_params: Any,
    ) -> Self:
        """Train, and bracket the worst loss around the training rows.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
        sample_weight : array-like of shape (n_samples,), optional
            Weights the loss, and the rows at the centre of the ball.
        sensitive_features : array-like of shape (n_samples,) or (n_samples, n_columns), optional
            Passed on to an ``estimator`` that takes it, and otherwise unused.
        **fit_params : dict
            For the ``fit`` of ``estimator``. Under metadata routing it gets what it has requested,
            and the arguments above unless it has declined them.

        Returns
        -------
        self
        """
        own = {"sample_weight": sample_weight, "sensitive_features": sensitive_features}
        return self._fit_and_bound(X, y, own | fit_params)

    def certify(
        self,
        X: Any,
        y: Any,
        radius: Any = None,
        *,
        sample_weight: Any = None,
        confidence: float | None = None,
        constraint: Any = "auto",
        pos_label: Any = None,
        per_group: bool = False,
        sensitive_features: Any = None,
        control_features: Any = None,
        by_attribute: bool | None = None,
        reference_group: Any = None,
        missing_groups: str | None = None,
        min_group_size: int | None = None,
        subgroup_depth: int | None = None,
        method: str = "auto",
        max_splits: int | None = None,
    ) -> Certificate:
        """Bracket the worst loss, error rate and fairness gap in a ball around these rows.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
        radius : float or list of float, optional
            By default the estimator's. A list gives a curve, for little more than one radius.
        sample_weight : array-like of shape (n_samples,), optional
        confidence : float, optional
            At least 0.5. Widen the upper bounds on error and gap so that each holds, with this
            probability, for the ball around the population. The rows must be independent draws
            that played no part in training or selecting the model. The gap needs ``per_group``,
            ``order=inf`` or a radius of 0, and is between the groups compared here. The loss is
            unbounded, so its upper bound becomes infinite.
        constraint : str, Criterion or None, default="auto"
            ``"demographic_parity"``, ``"equalized_odds"``, ``"equal_opportunity"``,
            ``"predictive_equality"``, ``"error_parity"`` or ``"disparate_impact"`` (1 minus the
            lowest rate over the highest). ``"auto"`` is a fair model's own criterion, and for any
            other model demographic parity. None asks for no gap.
        pos_label : label, optional
            The favourable class; by default a fair model's. Its decisions are called positive.
        per_group : bool, default=False
            For the gap, give each group (and label, if the rate is within a label) its own
            radius. A shared budget can all be spent on the smallest group.
        sensitive_features : array-like of shape (n_samples,) or (n_samples, n_columns), optional
            Each row's group, which moves with it. By default a fair model's ``sensitive_columns``.
            An input whose values repeat one of these is held fixed for the gap, whatever its name,
            and is listed in the certificate's ``fixed_for_gap``.
        control_features : array-like of shape (n_samples,) or (n_samples, n_columns), optional
            Each row's stratum, which moves with it. Groups are compared within strata.
        by_attribute, reference_group, missing_groups, min_group_size, subgroup_depth : optional
            As in :func:`skfairdro.metrics.fairness_gap`. Each one left out follows a fair model,
            and ``reference_group={}`` means none.
        method : {"auto", "product", "fast", "tuned", "exact"}, default="auto"
            ``"auto"`` uses the best affordable Lipschitz constant and bounds around each row.
            The others use one global constant alone, and for a curves net interval arithmetic
            too, which is quicker and looser. From the loosest, that constant is the product of the
            layers' norms, a closed-form refinement (up to 2,048 hidden units), a semidefinite
            program (up to about 1,000 units and moving columns), or the worst pattern of up to 20
            ReLU units. On a larger net, ``"tuned"`` and ``"fast"`` fall back by one.
        max_splits : int, optional
            The most boxes to split for the loss at each radius, and again for the decisions. More
            splits narrow the brackets, and the bounds hold for any number. The default is up to
            about a million if the model is made of trees, or if ``category_cost``,
            ``feature_range`` or ``feature_direction`` is set; with directions alone, a plain net or
            a linear model gets half as many for each column past the third. Otherwise no box is
            split. ``verbose`` shows the progress.

        Returns
        -------
        Certificate
            With ``loss``, ``error``, ``flips`` and, given groups, ``gap``.
        """
        data, options = group_arguments(locals())
        check_parameters(_CERTIFY_RULES, locals())
        if confidence is not None and sample_weight is not None:
            refuse("confidence", "sample_weight")
        check_is_fitted(self, "upper_bound_")
        gap = find_gap(self, X, data, constraint, pos_label, options, self._check_gap, per_group)
        favourable = self._favourable(pos_label)
        with self._proving():
            sample, balls = self._read_sample(X, y, radius, sample_weight, method, max_splits)
            gap, request = if_measurable(gap, sample), None
            if gap.criterion is not None:
                request = gap_request(sample, gap, balls[-1], per_group, confidence)
            if request is not None and request.fixed:
                part = self._sample(X, sample.y, sample.weight, method, max_splits, request.fixed)
                request = replace(request, sample=part)
            losses = loss_brackets(sample, balls, thorough=True)
            decisions = decision_brackets(sample, balls, confidence, request)
        if confidence is not None:
            losses = [without_population_bound(bracket) for bracket in losses]
        return self._certificate(
            sample,
            radius,
            {"loss": losses, **decisions},
            pos_label=favourable,
            per_group=bool(per_group),
            confidence=confidence,
            fixed_for_gap=() if request is None else tuple(request.fixed),
            notes=gap.notes if request is None else request.notes,
        )

    def _favourable(self, pos_label: Any) -> Any:
        """The one of two classes that the call or a fair model names, or else None."""
        named = ModelStack.of(self).request.overridden(pos_label=pos_label).pos_label
        classes = self.classes_.tolist()
        index = None if named is None or len(classes) > 2 else find_positive(classes, named, [])
        return None if index is None else classes[index]

    def _check_gap(self, criterion: Criterion, comparisons: Sequence[Comparison]) -> None:
        check_criterion(criterion, self._ball(0).labels_move)

    def decision_radius(self, X: Any, *, max_splits: int | None = None) -> pd.DataFrame:
        """The cheapest allowed change to each row that ``predict`` decides otherwise.

        ``feature_scale``, ``category_cost`` and ``norm`` say what a change costs, and
        ``feature_range`` and ``feature_direction`` which changes are allowed.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
        max_splits : int, optional
            The most boxes to split, for all rows together. By default up to about a million.

        Returns
        -------
        DataFrame
            One row for each row of X, whose decision is ``label``. ``lower`` is proved: no nearer
            row gets another decision. It is 0 where nothing is proved, and infinite if no allowed
            change alters the decision. ``upper`` is the length of the ``change``, which gives
            ``new_label``, and is infinite if no change was found. Its fractions are rounded, and
            the rounded values have been put to ``predict``. ``status`` is ``"proved cheapest"``
            (exactly for levels and whole numbers, and otherwise to within 0.3% or a millionth of
            a unit) or ``"proved impossible"``; or ``"cheapest found"`` or ``"none found"`` if the
            search ended without a proof. ``attrs["held_fixed"]`` lists the columns that never move.
        """
        self._check_request(X, max_splits)
        n_rows = as_table(X).shape[0]
        y, weight = np.zeros(n_rows, np.intp), np.ones(n_rows)
        index = X.index if isinstance(X, pd.DataFrame) else None
        with self._proving():
            sample = self._sample(X, y, weight, "auto", max_splits, always_split=True)
            return radius_table(sample, self.encoder_, index)

    def predict(self, X: Any) -> Array:
        """The label of each row of ``X``."""
        return self._answer("predict", X)

    @available_if(_offers("predict_proba"))
    def predict_proba(self, X: Any) -> Floats:
        """The probability of each of ``classes_``. A net trained on the hinge loss has none."""
        return self._answer("predict_proba", X)

    @available_if(_offers("decision_function"))
    def decision_function(self, X: Any) -> Floats:
        """The logits; for two classes, one a row, positive where ``classes_[1]`` is predicted."""
        return self._answer("decision_function", X)

    def _answer(self, method: str, X: Any) -> Array:
        if self._inner is None:
            return getattr(super(), method)(X)
        return self._ask_estimator(method, X)
