"""The classifier that trains under a fairness bound."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from skfairdro._data.groups.arguments import GroupData
from skfairdro._data.labels import class_weights, find_classes, read_labels
from skfairdro._estimator.classifier import NetClassifier
from skfairdro._estimator.prefixed import accepting_prefixed
from skfairdro._training.extras import TrainingExtras
from skfairdro._utils.refusals import refuse
from skfairdro._utils.types import Array, Floats
from skfairdro._utils.validation import NONE, Rule, instance, number, options
from skfairdro.fairness._base import FairEstimator
from skfairdro.fairness._task import FairnessTask
from skfairdro.fairness._validation_rows import ValidationRows

_SHARE = number(0, 1, "()")


@accepting_prefixed
@dataclass(repr=False, eq=False, kw_only=True)
class ConstrainedNNClassifier(NetClassifier, FairEstimator):
    """A neural network whose fairness gap is meant to stay within ``bound`` for new people.

    The gap is the highest minus the lowest group rate of the hard predictions of ``predict``.
    It is measured exactly on the rows that ``fit`` received, and estimated for new rows.
    Predictions are deterministic and need no sensitive attribute. If the bound is missed,
    ``feasible_`` is False and a warning gives the figures.

    Parameters
    ----------
    constraint : str, Criterion, list of these or None, default="auto"
        ``"demographic_parity"``, ``"equal_opportunity"``, ``"predictive_equality"``,
        ``"equalized_odds"``, ``"error_parity"``, ``"predictive_parity"``,
        ``"disparate_impact"``, ``"loss_parity"`` or ``"wasserstein"``. ``"auto"`` is
        demographic parity, and None trains without a bound.
    bound : float, list of float, dict or "auto", default="auto"
        The largest gap allowed: one for all criteria, or one each. A dict by sensitive column
        bounds each of those attributes on its own. ``"auto"`` is 0.05. If a bound or a criterion
        is set, a fit without groups is refused.
    margin : "auto", float or None, default="auto"
        How many standard errors inside the bound to aim, on rows that the net has not learnt.
        ``"auto"`` is 1.645 for two groups and a little more for many, so that new people get a gap
        within the bound in most fits. None bounds the given rows alone.
        ``partial_fit`` uses no margin, but the ``enforce_bound`` that ends a stream does.
    estimator : classifier, optional
        A classifier or Pipeline with ``predict_proba`` or ``decision_function``, whose scores the
        net then only corrects: see :doc:`/guide/incumbent`. A copy is fitted, unless it is a
        :class:`~sklearn.frozen.FrozenEstimator` or a native Booster of LightGBM or XGBoost. If it
        meets the bound, no decision changes. A Booster's classes are 0, 1 and so on, and a ranking
        or custom objective is refused. LightGBM's stops at its best iteration and XGBoost's does
        not, so pass ``booster[: booster.best_iteration + 1]`` if you serve that.
    cv : int, splitter or list of splits, default=5
        The folds that give out-of-fold scores of an ``estimator`` that is not frozen. The
        correction is learnt on those, and a copy fitted on all rows serves ``predict``.
    reference_group : label or dict, optional
        Compare each other group with this one alone, and count only being worse off. With several
        sensitive columns, a dict by column; each column is then compared on its own.
    solver : str or Solver, default="auto"
        ``"auto"``, or a published method: ``"ssl_alm"``, ``"alm"``, ``"switching"``,
        ``"ghost"``, ``"pbm"``, ``"primal_dual"``, ``"penalty"`` or an object from
        :mod:`skfairdro.fairness.solvers`.
    repair : bool, default=True
        After training, move the last layer until the exact gap is within the bound.
    confidence : float, optional
        Set ``feasible_`` only if a test shows that the bound holds on the population. The test is
        on ``X_val``, or else on about half of the rows, which are held out. For one fit on
        independent rows, the chance that ``feasible_`` is True while the population's gap exceeds
        ``bound`` is at most ``1 - confidence``. If the test fails, the model is the one that None
        gives. For criteria on rates, without ``sample_weight``, ``sensitive_proba`` or
        ``warm_start``.
    pos_label : label, optional
        The favourable class, which ``"disparate_impact"`` and ``reference_group`` always need.
        Other criteria and the cut-off take 1 or True for positive, and need it for other labels.
    threshold : float, default=0.5
        Predict ``pos_label`` where its probability is above this.
    selection_rate : float, optional
        In place of ``threshold``: predict ``pos_label`` for this share of new rows, or with
        ``margin=None`` of the training rows.
    class_weight : dict or "balanced", optional
        Weights the loss, not the gap.
    sensitive_columns : name, position or list of these, optional
        Columns of X that define the groups. They are withheld from the net and from
        ``estimator``, and ``predict`` works with or without them.
    missing_groups : {"raise", "ignore"}, default="raise"
        With ``"ignore"``, rows without a group train but stay out of the gap.
    min_group_size : int, default=30
        Cells with fewer rows are left out of the gap, with a warning.
    subgroup_depth : int, optional
        Constrain every conjunction of up to this many sensitive columns that has
        ``min_group_size`` rows. By default the groups are the combinations of all columns.
    monotonic_cst : dict or array-like, optional
        For each numeric column, by name or in the order of X: 1 if the probability of
        ``classes_[1]`` may only rise with it, -1 if it may only fall, and 0 if it is free. This
        holds between any two non-missing values. For two classes and the ``"curves"`` net. By
        default a correction keeps the constraints of its ``estimator``, and ``{}`` drops them.
    hidden_layer_sizes : tuple of int or "auto", default="auto"
        The widths of the hidden layers. ``()`` is an additive model, or with ``module="mlp"`` a
        linear one. ``"auto"`` follows the net.
    module : {"auto", "curves", "mlp", "resnet", "transformer"} or torch module, default="auto"
        ``"auto"`` is ``"curves"``, which learns a curve for each numeric column, except under
        robust training: see :doc:`/guide/networks`. Your own module is copied with its weights,
        receives numeric columns unscaled, and returns one logit or one a class. A class is built
        at ``fit`` with the ``module__*`` parameters, and with the table's ``input_dim`` and
        ``output_dim`` if its constructor takes those. It may also call them ``input_units``,
        ``in_features``, ``n_features`` or ``n_inputs``, and ``output_units``, ``out_features``,
        ``n_classes`` or ``n_outputs``, or use lazy layers or skorch's ``InputShapeSetter``.
    categorical_features : "from_dtype" or list, default="from_dtype"
        Category and text columns are categorical; list names or positions to add others.
    handle_unknown : {"warn", "error", "ignore"}, default="warn"
        For a level that ``fit`` did not see, or a missing value in a column that had none.
        ``"warn"`` names a column in which most rows are so, and ``"error"`` refuses any such row.
    max_epochs : int or "auto", default="auto"
        Passes over the rows. ``"auto"`` follows the numbers of rows and classes.
    batch_size : int or "auto", default="auto"
        ``"auto"`` is 128 to 4,096 rows, by the net and the size of the table.
    learning_rate : float or "auto", default="auto"
        The peak of the one-cycle schedule.
    weight_decay : float, default=0.1
        AdamW's decay.
    shrinkage : float, default=1.0
        Scales a penalty on a built-in net's squared weights, which fades as one over the number
        of rows.
    optimizer : class, optional
        A torch optimizer, which gets the ``optimizer__*`` parameters. None is AdamW.
    callbacks : list, optional
        skorch callbacks, or pairs of a name and a callback, which ``callbacks__name__*``
        parameters then reach. They are copied before use.
    device : str or torch.device, default="cpu"
        Where the net trains and predicts.
    warm_start : bool, default=False
        Let ``fit`` carry on from the last fit's columns, weights and multipliers.
    checkpoint : path, optional
        A folder to save to after each epoch. The same fit, run again, resumes from there.
    random_state : int or numpy generator, optional
        Seeds the weights and the order of the rows.
    verbose : int, default=0
        Show a progress bar.

    Attributes
    ----------
    gap_ : float, ndarray, Series or DataFrame
        The gap on the training rows, one for each criterion of a list. Attributes that are bounded
        on their own have a row each. NaN if there is nothing to compare. With ``sensitive_proba``
        it is the larger of two estimates, and no bound on the true gap.
    cross_fitted_gap_ : shaped like ``gap_``, or None
        The gap when each row is scored by a model that has not learnt it: a member of the net, a
        copy of ``estimator``, or both. It estimates what new rows get, and is no guarantee.
        It is None with ``margin=None``, for any net but ``"curves"`` with hidden layers, under
        smoothing and with a published solver, unless the fit also fits an ``estimator``. It is
        None too after ``enforce_bound``, a continued ``warm_start``, or a test by ``confidence``
        that passes.
    cross_fitted_interval_ : tuple or None
        The two ends, each shaped like ``gap_``, of an approximate 95% interval for the gap that
        new rows get.
    feasible_ : bool
        Whether every bound is met, by both of those gaps. False if there is no bound, if some
        rate has no two groups to compare, or after ``partial_fit``. Under a ``margin`` it is also
        False if a group under ``min_group_size`` is outside the bound beyond doubt: it has at
        least 5 rows, and a joint test at the 0.5% level puts it there.
    coverage_ : shaped like ``gap_``
        The share of rows that count towards each gap, in every group or subgroup that has them.
    gap_upper_bound_ : shaped like ``gap_``
        With ``confidence``, an upper bound on the population's gap at that confidence, which is
        often ``bound`` itself, and 1 if the test failed; otherwise NaN. Each of several values
        holds separately at that confidence.
    groups_ : DataFrame
        A row for each group: its ``count``, its rates, and whether all its cells ``counted``.
        With more than two classes a rate has a column for each, such as ``selection_rate[a]``.
        A group of under 5 rows has no rates.
    threshold_ : float or None
        The cut-off on the probability of ``pos_label_``. None for more than two classes.
    pos_label_ : label or None
        The favourable class. None for more than two classes.
    classes_ : ndarray
        The labels.
    estimator_ : classifier
        The fitted ``estimator``, if one was given.
    monotone_ : DataFrame
        A row for each column in which the model is monotone: its ``sign``, and its ``basis``. That
        is ``"proved"``, or ``"assumed"`` if it holds only as far as ``estimator`` keeps it.
    module_ : torch.nn.Module
        The trained net. With an ``estimator`` it gives only the correction.
    history_ : DataFrame
        A row for each epoch: its ``train_loss`` and its seconds (``dur``), and under a bound the
        ``gap`` before the repair, its ``violation`` of the bound and the largest ``multiplier``. Of
        several gaps it is the one furthest over its bound, and the default solver counts each row
        as it was scored in its own step. A published solver adds ``infeasible_share``, the share
        of its samples that violated a constraint.
    n_iter_ : int
        The epochs of the last call to ``fit`` or ``partial_fit``.
    n_features_in_ : int
        The number of columns of X.
    feature_names_in_ : ndarray
        Their names, if X had any.

    See Also
    --------
    skfairdro.metrics.fairness_gap : The same gap, for any predictions.
    skfairdro.audit : A report on a fitted model.

    Notes
    -----
    The bound covers this estimator's own ``predict``. Another cut-off on ``predict_proba``,
    calibration afterwards, or a cross-fitted encoder before, voids it.

    Examples
    --------
    >>> from skfairdro import ConstrainedNNClassifier
    >>> from skfairdro.datasets import load_acs_income
    >>> acs = load_acs_income("OK")
    >>> model = ConstrainedNNClassifier(bound=0.02, random_state=0)
    >>> model = model.fit(acs.data, acs.target, sensitive_features=acs.sensitive["SEX"])
    >>> model.feasible_, model.gap_ <= 0.02
    (True, True)
    """

    confidence: float | None = None
    pos_label: Any = None
    threshold: float = 0.5
    selection_rate: float | None = None
    class_weight: Any = None

    _rules: ClassVar[dict[str, Rule]] = {
        "confidence": NONE | _SHARE,
        "threshold": _SHARE,
        "selection_rate": NONE | _SHARE,
        "class_weight": NONE | options("balanced") | instance(Mapping, "a dict by label"),
    }

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        sensitive_features: Any = None,
        *,
        control_features: Any = None,
        sensitive_proba: Any = None,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sensitive_features_val: Any = None,
        control_features_val: Any = None,
        **fit_params: Any,
    ) -> Self:
        """Train under the bound.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            Raw columns: no scaling or encoding is needed, and values may be missing.
        y : array-like of shape (n_samples,)
            The labels.
        sample_weight : array-like of shape (n_samples,), optional
            Weights both the loss and the rates.
        sensitive_features : array-like of shape (n_samples,) or (n_samples, n_columns), optional
            Each row's group, matched by position. Not needed with ``sensitive_columns``.
        control_features : array-like of shape (n_samples,) or (n_samples, n_columns), optional
            Each row's stratum. Groups are compared within strata, and the gap is the largest.
        sensitive_proba : DataFrame of shape (n_samples, n_groups), optional
            In place of ``sensitive_features``: each row's probability of being in each group.
        groups : array-like of shape (n_samples,), optional
            As in scikit-learn, an id for the person of each row, if one may have several rows.
            No split parts a person's rows, and margins and intervals allow for them.
            ``confidence`` then tests one random row of each held-out person.
        X_val, y_val, sensitive_features_val, control_features_val : optional
            Other rows for ``confidence`` to test, so that all of X trains. The claim is then about
            their population. ``y_val`` is needed only by criteria that use labels.
        **fit_params
            For each fit of ``estimator``, such as ``eval_set``. Those with an entry for each row
            are cut to its fold. Write ``estimator__`` before a name that this method has too.

        Returns
        -------
        self
        """
        data = GroupData(sensitive_features, control_features, sensitive_proba, groups)
        validation = ValidationRows(X_val, y_val, sensitive_features_val, control_features_val)
        others = data._asdict() | validation._asdict() | fit_params
        self._fit(X, y, TrainingExtras(), sample_weight, **others)
        return self

    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
        sensitive_features: Any = None,
        *,
        control_features: Any = None,
        sensitive_proba: Any = None,
        groups: Any = None,
    ) -> Self:
        """Make one pass over a chunk, carrying on from the multipliers and optimizer so far.

        Afterwards ``gap_`` describes the present model **on this chunk only**. No repair is made,
        and ``feasible_`` is False until the stream is finished with :meth:`enforce_bound`.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            The first chunk fixes the scaling and the levels, which include those that a
            ``category`` dtype declares. A column that is empty or constant there gets its curve
            from the first chunk in which it varies.
        y : array-like of shape (n_samples,)
            The labels. A chunk may lack a class.
        classes : array-like, optional
            All the labels; needed with the first chunk if it lacks some.
        sample_weight : array-like of shape (n_samples,), optional
            Weights both the loss and the rates.
        sensitive_features : array-like of shape (n_samples,) or (n_samples, n_columns), optional
            Each row's group. A chunk may lack a group.
        control_features, sensitive_proba, groups : optional
            As in :meth:`fit`.

        Returns
        -------
        self
        """
        with self._fitting(resume=True):
            if self.confidence is not None:
                refuse("confidence", "partial_fit")
            if self.class_weight == "balanced":
                refuse("class_weight='balanced'", "partial_fit")
            if classes is not None:
                self._declare_classes(find_classes(read_labels(classes), classes))
            data = GroupData(sensitive_features, control_features, sensitive_proba, groups)
            self._fit_chunk(X, y, sample_weight, data)
        return self

    @property
    def _weights_classes(self) -> bool:
        return self.class_weight is not None

    def _loss_weight(self, task: FairnessTask) -> Floats:
        return class_weights(self.class_weight, self.classes_, task.y, task.weight)

    def _declare_classes(self, classes: Array) -> None:
        if self._classes is None:
            self.classes_ = classes
        elif not np.array_equal(self.classes_, classes):
            raise ValueError(
                f"classes={classes.tolist()} is not the same as on the first call to "
                f"partial_fit, {self.classes_.tolist()}."
            )
