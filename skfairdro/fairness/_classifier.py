"""The classifier that trains under a fairness bound."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from skfairdro._data.containers import check_aligned, take_rows
from skfairdro._data.encoder import EncodedTable
from skfairdro._data.groups.encode import MISSING_GROUPS
from skfairdro._data.labels import class_weights, find_classes, read_labels
from skfairdro._data.names import sensitive_positions
from skfairdro._estimator.choice import MONOTONIC_CST
from skfairdro._estimator.classifier import NetClassifier
from skfairdro._models.info import ModelInfo
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import Predictions
from skfairdro._models.probe import check_module
from skfairdro._models.verdict import FairnessRequest, FairnessResult
from skfairdro._training.extras import TrainingExtras, Vote
from skfairdro._training.state import TrainingMethod
from skfairdro._utils.validation import (
    BOOLEAN,
    NONE,
    Rule,
    instance,
    integer,
    number,
    options,
    sequence,
)
from skfairdro.fairness._auto._multipliers import Multipliers
from skfairdro.fairness._confidence import HeldOutTest, check_certifiable, knows_the_labels, refuse
from skfairdro.fairness._cutoff import FloatingCut
from skfairdro.fairness._enforce import enforce, place_cut
from skfairdro.fairness._task import FairnessTask
from skfairdro.fairness.solvers import resolve_solver

_SHARE = number(0, 1, "()")


@dataclass(repr=False, eq=False)
class ConstrainedNNClassifier(NetClassifier):
    """A neural network whose fairness gap on the training rows is at most ``bound``.

    The gap is the highest minus the lowest group rate of the hard predictions of ``predict``,
    on the rows that ``fit`` received. Predictions are deterministic and need no sensitive
    attribute. If the bound is missed, ``feasible_`` is False and a warning gives the figures.

    Parameters
    ----------
    constraint : str, Criterion, list of these or None, default="demographic_parity"
        ``"demographic_parity"``, ``"equal_opportunity"``, ``"predictive_equality"``,
        ``"equalized_odds"``, ``"error_parity"``, ``"predictive_parity"``,
        ``"disparate_impact"``, ``"loss_parity"`` or ``"wasserstein"``. None trains without a
        bound.
    bound : float or list of float, default=0.05
        The largest gap allowed: one for all criteria, or one each.
    solver : str or Solver, default="auto"
        ``"auto"``, or a published method: ``"ssl_alm"``, ``"alm"``, ``"switching"``,
        ``"ghost"``, ``"pbm"``, ``"primal_dual"``, ``"penalty"`` or an object from
        :mod:`skfairdro.fairness.solvers`.
    repair : bool, default=True
        After training, move the last layer until the exact gap is within the bound.
    confidence : float, optional
        Hold out half of the rows, and set ``feasible_`` only if a test on them shows that
        the bound holds on the population. For one fit on independent rows, the chance that
        ``feasible_`` is True while the population's gap exceeds ``bound`` is at most
        ``1 - confidence``. For criteria on rates, without ``sample_weight`` or ``warm_start``.
    pos_label : label, optional
        The favourable class. Criteria that depend on it need it, unless the labels are 0/1,
        -1/1 or boolean. Otherwise it defaults to ``classes_[1]``.
    threshold : float, default=0.5
        Predict ``pos_label`` where its probability is above this.
    selection_rate : float, optional
        In place of ``threshold``: predict ``pos_label`` for this share of the training rows.
    class_weight : dict or "balanced", optional
        Weights the loss, not the gap.
    sensitive_columns : name, position or list of these, optional
        Columns of X that define the groups. They are withheld from the net, and ``predict``
        works with or without them.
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
        holds between any two non-missing values. For two classes and the ``"curves"`` net.
    hidden_layer_sizes : tuple of int or "auto", default="auto"
        The widths of the hidden layers. ``()`` is a linear model, or with ``module="curves"`` an
        additive one. ``"auto"`` follows the net.
    module : {"auto", "curves", "mlp", "resnet", "transformer"} or torch.nn.Module, default="auto"
        ``"auto"`` is ``"curves"``, which learns a curve for each numeric column, unless other
        settings call for ``"mlp"``: see :doc:`/guide/networks`. Your own module is copied with its
        weights, receives numeric columns unscaled, and returns one logit or one a class.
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
        The peak of AdamW's one-cycle schedule.
    weight_decay : float, default=0.1
        AdamW's decay.
    shrinkage : float, default=1.0
        Scales a penalty on a built-in net's squared weights, which fades as one over the number
        of rows.
    callbacks : list, optional
        skorch callbacks. They are copied before use.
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
    gap_ : float or ndarray
        The gap on the training rows, one for each criterion of a list. NaN if there is nothing
        to compare.
    feasible_ : bool
        Whether every bound is met. False if there is no bound, or if some rate has no two groups
        to compare.
    coverage_ : float or ndarray
        The share of rows that count towards each gap, in every group or subgroup that has them.
    gap_upper_bound_ : float or ndarray
        With ``confidence``, an upper bound on the population's gap at that confidence, which is
        often ``bound`` itself; otherwise NaN.
    groups_ : DataFrame
        A row for each group: its ``count``, its rates, and whether all its cells ``counted``.
    threshold_ : float or None
        The cut-off on the probability of ``pos_label_``. None for more than two classes.
    pos_label_ : label or None
        The favourable class. None for more than two classes.
    classes_ : ndarray
        The labels.
    module_ : torch.nn.Module
        The trained net.
    history_ : DataFrame
        A row for each epoch.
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

    constraint: Any = "demographic_parity"
    bound: Any = 0.05
    _: KW_ONLY
    solver: Any = "auto"
    repair: bool = True
    confidence: float | None = None
    pos_label: Any = None
    threshold: float = 0.5
    selection_rate: float | None = None
    class_weight: Any = None
    sensitive_columns: Any = None
    missing_groups: str = "raise"
    min_group_size: int = 30
    subgroup_depth: int | None = None
    monotonic_cst: Any = None
    hidden_layer_sizes: Any = "auto"
    module: Any = "auto"

    __metadata_request__fit: ClassVar = {"sensitive_features": True}
    __metadata_request__partial_fit: ClassVar = {"sensitive_features": True}

    _rules: ClassVar[dict[str, Rule]] = {
        "bound": number(0) | sequence(number(0)),
        "repair": BOOLEAN,
        "confidence": NONE | _SHARE,
        "threshold": _SHARE,
        "selection_rate": NONE | _SHARE,
        "class_weight": NONE | options("balanced") | instance(Mapping, "a dict by label"),
        "missing_groups": MISSING_GROUPS,
        "min_group_size": integer(0),
        "subgroup_depth": NONE | integer(1),
        "monotonic_cst": MONOTONIC_CST,
    }

    def __skfairdro_info__(self) -> ModelInfo:
        return replace(super().__skfairdro_info__(), request=FairnessRequest.of(vars(self)))

    def set_params(self, **params: Any) -> Self:
        """Set parameters. A solver given by name becomes an object to take ``solver__*`` ones.

        Parameters
        ----------
        **params : dict
            The parameters to set.

        Returns
        -------
        self
        """
        if nested := [name for name in params if name.startswith("solver__")]:
            solver = params.get("solver", self.solver)
            if solver == "auto":
                raise ValueError(f"{nested[0]} cannot apply: solver='auto' has no settings.")
            params["solver"] = clone(resolve_solver(solver))
        return super().set_params(**params)

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, sensitive_features: Any = None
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

        Returns
        -------
        self
        """
        self._fit(X, y, TrainingExtras(), sample_weight, sensitive_features)
        return self

    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
        sensitive_features: Any = None,
    ) -> Self:
        """Make one pass over a chunk, carrying on from the multipliers and optimizer so far.

        Afterwards ``gap_`` and ``feasible_`` describe the present model **on this chunk only**,
        and no repair is made. Finish a stream with :meth:`enforce_bound`.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            The first chunk fixes the scaling and the levels, which include those that a
            ``category`` dtype declares.
        y : array-like of shape (n_samples,)
            The labels. A chunk may lack a class.
        classes : array-like, optional
            All the labels; needed with the first chunk if it lacks some.
        sample_weight : array-like of shape (n_samples,), optional
            Weights both the loss and the rates.
        sensitive_features : array-like of shape (n_samples,) or (n_samples, n_columns), optional
            Each row's group. A chunk may lack a group.

        Returns
        -------
        self
        """
        with self._fitting(resume=True):
            if self.confidence is not None:
                refuse("partial_fit", "a test repeated on every chunk would pass by chance")
            if self.class_weight == "balanced":
                raise ValueError(
                    "class_weight='balanced' needs all the labels at once, so it cannot apply to "
                    "partial_fit. Pass a dict of weights."
                )
            if classes is not None:
                self._declare_classes(find_classes(read_labels(classes), classes))
            X, task = self._read_task(X, y, sample_weight, sensitive_features)
            net, table = self._start(
                X, task.y, task.weight, TrainingExtras(), self._withheld(X), stream=True
            )
            if self._net is None:
                task.warn_of_inputs(X, net.encoder.withheld)
            self._train_under(task, net, table, [], stream=True)
            net, measured = place_cut(net, table, task)
            self._publish(net, task.verdict(net, table, measured))
        return self

    def enforce_bound(
        self, X: Any, y: Any, sample_weight: Any = None, sensitive_features: Any = None
    ) -> Self:
        """Repair a fitted model, without training, so that the bound holds on these rows.

        Afterwards ``gap_``, ``feasible_`` and ``groups_`` describe these rows, exactly as they
        describe the training rows after ``fit``.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            A sample of the rows on which the bound matters.
        y : array-like of shape (n_samples,)
            The labels.
        sample_weight : array-like of shape (n_samples,), optional
            Weights the rates.
        sensitive_features : array-like of shape (n_samples,) or (n_samples, n_columns), optional
            Each row's group.

        Returns
        -------
        self
        """
        check_is_fitted(self, "encoder_")
        with self._fitting(resume=True):
            if self.confidence is not None:
                refuse("enforce_bound", "the repaired net would not be the one that was tested")
            X, task = self._read_task(X, y, sample_weight, sensitive_features)
            task.warn_of_cells()
            net, table = self._start(X, task.y, task.weight, TrainingExtras(), self._withheld(X))
            check_module(net, table)
            net, measured, result = _repaired(net, table, task, True, None)
            task.warn_of_use(measured, [], self.class_weight is not None)
            self._publish(net, result)
        return self

    def _fit(
        self,
        X: Any,
        y: Any,
        extras: TrainingExtras,
        sample_weight: Any = None,
        sensitive_features: Any = None,
    ) -> FairnessResult:
        with self._fitting(resume=self.warm_start):
            X, task = self._read_task(X, y, sample_weight, sensitive_features)
            test, rows, trained = None, X, task
            if self.confidence is not None:
                check_certifiable(task, sample_weight, self.warm_start)
            if self.confidence is not None and task.groups.n_groups > 1:
                test = HeldOutTest.split(task, self.confidence, self.seed_)
                rows, trained = take_rows(X, test.train_rows), test.tightened
            net, table = self._start(rows, trained.y, trained.weight, extras, self._withheld(X))
            if test is None:
                task.warn_of_cells()
            else:
                everything = net.encoder.transform(X)
                pretrained = knows_the_labels(net, table, trained.y)
            trained.warn_of_inputs(rows, net.encoder.withheld)
            self._train_under(trained, net, table, extras.methods(net, self._epochs_done))
            if test is None:
                net, measured, result = _repaired(net, table, task, self.repair, extras.vote)
            else:
                table = everything
                net, measured, result = test.certify(net, table, self.repair, extras.vote)
                net = replace(net, encoder=net.encoder.having_seen(X))
                result = replace(result, pretrained=pretrained)
            weighted = self.class_weight is not None or extras.weights_classes
            task.warn_of_use(measured, extras.causes(net.encoder), weighted)
            own = result
            if (
                extras.vote is not None
            ):  # the net's own predictions were neither repaired nor tested
                own = task.verdict(net, table, net.predictions(table))
                own = replace(own, feasible=own.feasible and test is None)
            self._publish(net, own)
        return result

    def _publish(self, net: FittedNet, result: FairnessResult) -> None:
        """Replace the net and its verdict in one step, as another thread may be predicting."""
        self.__dict__.update(_net=net, _fairness=result)

    def _withheld(self, X: Any) -> list[int]:
        columns = self.sensitive_columns
        return [] if columns is None else sensitive_positions(X, columns)

    def _declare_classes(self, classes: NDArray[Any]) -> None:
        known = self.__dict__.setdefault("classes_", classes)
        if not np.array_equal(known, classes):
            raise ValueError(
                f"classes={classes.tolist()} is not the same as on the first call to "
                f"partial_fit, {known.tolist()}."
            )

    def _read_task(
        self, X: Any, y: Any, sample_weight: Any, sensitive_features: Any
    ) -> tuple[Any, FairnessTask]:
        """Check the arguments of a fit: X as a table, and what the fit must achieve on it."""
        table, target, weight = self._read(X, y, sample_weight)
        check_aligned(X=X, y=y, sample_weight=sample_weight, sensitive_features=sensitive_features)
        request, classes = FairnessRequest.of(vars(self)), self.classes_.tolist()
        return table, FairnessTask.read(request, table, target, weight, classes, sensitive_features)

    def _train_under(
        self,
        task: FairnessTask,
        net: FittedNet,
        table: EncodedTable,
        methods: list[TrainingMethod],
        stream: bool = False,
    ) -> None:
        if task.constraints:  # now for a quick refusal, and again once no weights are zero
            check_module(net, table)
        floating = [FloatingCut(task.cutoff, task.weight)] if task.cutoff.floating else []
        methods = [*methods, *floating, *self._solver_methods(task, stream)]
        weight = class_weights(self.class_weight, self.classes_, task.y, task.weight)
        self._train(replace(net, cut=task.cutoff.fixed_cut), table, task.y, weight, methods, stream)
        if task.constraints:
            check_module(net, table)

    def _solver_methods(self, task: FairnessTask, stream: bool) -> list[TrainingMethod]:
        # In a chunk with one group, the multipliers that earlier chunks set still apply.
        constraints = task.constraints if stream else task.comparable
        if isinstance(self.solver, str) and self.solver == "auto":
            return [Multipliers(constraints)] if constraints else []
        solver = resolve_solver(self.solver)
        if self.learning_rate != "auto" and vars(solver).get("tau") is not None:
            raise ValueError(
                f"learning_rate cannot apply: {solver!r} takes steps of its own. Set its step "
                "sizes instead, such as solver__tau."
            )
        return [solver.training_method(constraints)] if constraints else []


def _repaired(
    net: FittedNet, table: EncodedTable, task: FairnessTask, may_repair: bool, vote: Vote | None
) -> tuple[FittedNet, Predictions, FairnessResult]:
    """Enforce the bounds on the training rows, and say if they are missed."""
    net, measured = enforce(net, table, task, may_repair, vote)
    result = task.verdict(net, table, measured)
    advice = "Loosen bound, or raise min_group_size or max_epochs."
    task.warn_of_result(result, advice if may_repair else "Set repair=True.")
    return net, measured, result
