"""The fit under a fairness bound, which the classifier and the regressor share."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin, clone
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from skfairdro._data.containers import as_table, check_aligned, indexable, sensitive_positions
from skfairdro._data.encoder import EncodedTable
from skfairdro._data.groups.arguments import GroupData
from skfairdro._data.groups.encode import MISSING_GROUPS
from skfairdro._estimator.cloning import holds_frozen
from skfairdro._estimator.correction.checks import CV, check_unseen, own_cut
from skfairdro._estimator.correction.fitting import Correction, largest_memberships
from skfairdro._estimator.correction.parameters import FitParameters
from skfairdro._estimator.inputs import MONOTONIC_CST, FitInputs
from skfairdro._estimator.wrapper import estimator_rule
from skfairdro._models.boosters import as_estimator
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import Predictions
from skfairdro._models.probe import check_module
from skfairdro._models.stack import ModelInfo
from skfairdro._models.verdict import FairnessRequest, FairnessResult
from skfairdro._training.extras import TrainingExtras, Vote
from skfairdro._training.state import TrainingMethod
from skfairdro._utils.refusals import refuse
from skfairdro._utils.text import advised
from skfairdro._utils.types import Floats
from skfairdro._utils.validation import (
    BOOLEAN,
    NONE,
    Rule,
    check_sample_weight,
    integer,
    is_auto,
    number,
    options,
    or_by_attribute,
    sequence,
)
from skfairdro.fairness._auto._multipliers import Multipliers
from skfairdro.fairness._confidence import (
    HeldOutTest,
    check_certifiable,
    knows_the_labels,
    unconfirmed,
)
from skfairdro.fairness._correcting import CorrectingEstimator
from skfairdro.fairness._cutoff import FloatingCut
from skfairdro.fairness._enforce import (
    enforce,
    needs_no_correction,
    place_cut,
)
from skfairdro.fairness._progress import GapRecord
from skfairdro.fairness._task import FairnessTask
from skfairdro.fairness._validation_rows import ValidationRows, check_kept_from
from skfairdro.fairness._verdict import full_verdict, warn_of_misses
from skfairdro.fairness.solvers import resolve_solver

_ROUNDING = 1e-6  # a multiplier that never pushed may be this far from zero
Fit = tuple[FittedNet, EncodedTable, Predictions, FairnessResult]
"""A net, the rows of X for it, its predictions on those, and the verdict."""


@dataclass(repr=False, eq=False)
class FairEstimator(CorrectingEstimator):
    """A ``NetEstimator`` with a ``constraint`` and a ``bound``."""

    constraint: Any = "auto"
    bound: Any = "auto"
    _: KW_ONLY
    margin: Any = "auto"
    estimator: Any = None
    cv: Any = 5
    solver: Any = "auto"
    repair: bool = True
    reference_group: Any = None
    sensitive_columns: Any = None
    missing_groups: str = "raise"
    min_group_size: int = 30
    subgroup_depth: int | None = None
    monotonic_cst: Any = None

    __metadata_request__fit: ClassVar = dict.fromkeys(GroupData._fields, True)
    __metadata_request__partial_fit: ClassVar = __metadata_request__fit

    _rules: ClassVar[dict[str, Rule]] = {
        "cv": CV,
        "margin": NONE | options("auto") | number(0),
        "bound": options("auto") | or_by_attribute(number(0) | sequence(number(0))),
        "repair": BOOLEAN,
        "missing_groups": MISSING_GROUPS,
        "min_group_size": integer(0),
        "subgroup_depth": NONE | integer(1),
        "monotonic_cst": MONOTONIC_CST,
    }

    def __skfairdro_info__(self) -> ModelInfo:
        return replace(super().__skfairdro_info__(), request=self._request)

    @property
    def _request(self) -> FairnessRequest:
        return FairnessRequest.of(vars(self), isinstance(self, RegressorMixin))

    @property
    def monotone_(self) -> pd.DataFrame:
        """:meta private:"""
        check_is_fitted(self, "encoder_")
        assert self._net is not None
        signs = {j: sign for j, sign in self._net.signs.items() if sign.basis}
        names = self._net.encoder.names
        index = pd.Index([names[j] for j in signs], name="column", tupleize_cols=False)
        return pd.DataFrame(list(signs.values()), index, ["sign", "basis"])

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

    def enforce_bound(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        sensitive_features: Any = None,
        *,
        control_features: Any = None,
        sensitive_proba: Any = None,
        groups: Any = None,
    ) -> Self:
        """Repair a fitted model, without training, so that the bound holds on these rows.

        Afterwards ``gap_``, ``feasible_`` and ``groups_`` describe these rows, exactly as they
        describe the training rows after ``fit``.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
            A sample of the rows on which the bound matters.
        y : array-like of shape (n_samples,), optional
            The targets. None will do for criteria that do not use them.
        sample_weight : array-like of shape (n_samples,), optional
            Weights the rates.
        sensitive_features, control_features, sensitive_proba, groups : optional
            As in :meth:`fit`.

        Returns
        -------
        self
        """
        check_is_fitted(self, "encoder_")
        data = GroupData(sensitive_features, control_features, sensitive_proba, groups)
        with self._fitting(resume=True):
            if self._request.confidence is not None:
                refuse("confidence", "enforce_bound")
            X, task = self._read_task(X, y, sample_weight, data, unlabelled=True)
            if task.bounds and not task.groups.names:
                raise ValueError("enforce_bound needs groups to compare: pass sensitive_features.")
            task.warn_of_cells()
            net, table = self._start_under(task, X, TrainingExtras(), repairs=True)
            check_unseen(table, task.y)
            check_module(net, table)
            net, measured, result = self._repaired(
                net, table, task.leaving_out(net), True, None, trained=False
            )
            task.warn_of_use(measured, [], self._weights_classes, self._for_rare(task))
            self._publish(net, result.made_by("enforce_bound"))
        return self

    def _fit(
        self,
        X: Any,
        y: Any,
        extras: TrainingExtras,
        sample_weight: Any = None,
        sensitive_features: Any = None,
        control_features: Any = None,
        sensitive_proba: Any = None,
        groups: Any = None,
        **others: Any,
    ) -> FairnessResult:
        """``others`` are the arguments of ``fit`` that end in ``_val``, and the estimator's."""
        validation = ValidationRows(*(others.pop(name, None) for name in ValidationRows._fields))
        if others and not self._fits_estimator:
            raise TypeError(f"fit got {list(others)}, and there is no estimator to fit with them.")
        data = GroupData(sensitive_features, control_features, sensitive_proba, groups)
        with self._fitting(resume=self.warm_start):
            X, task = self._read_task(X, y, sample_weight, data)
            passed = FitParameters.read(others, X)
            test = self._plan_test(task, sample_weight, validation, passed)
            certified = None if test is None else self._fit_tested(test, X, extras, passed)
            net, table, measured, result = certified or self._fit_all_rows(task, X, extras, passed)
            if test is not None and certified is None:
                result = unconfirmed(result)
            weighted = self._weights_classes or extras.weights_classes
            causes = [*self._training_causes(net), *extras.causes(net.encoder)]
            task.warn_of_use(measured, causes, weighted, self._for_rare(task), self._bound_acted)
            own = result
            if extras.vote is not None:  # the net's own decisions were neither repaired nor tested
                own = full_verdict(task, net, table, net.predictions(table))
                own = own if test is None else own.failed()
            self._publish(net, own)
        return result

    def _fit_all_rows(
        self, task: FairnessTask, X: Any, extras: TrainingExtras, passed: FitParameters
    ) -> Fit:
        """The fit without ``confidence``."""
        net, table = self._start_under(task, X, extras, passed)
        task.warn_of_cells()
        task.warn_of_inputs(as_table(X), net.encoder.withheld)
        if extras.vote is None and is_auto(self.solver):
            task = task.leaving_out(net)
        self._train_if_needed(task, net, table, extras)
        net, measured, result = self._repaired(net, table, task, self.repair, extras.vote)
        return net, table, measured, result

    def _fit_tested(
        self, test: HeldOutTest, X: Any, extras: TrainingExtras, passed: FitParameters
    ) -> Fit | None:
        """The fit that ``test`` certifies. If there is none, its training leaves no trace."""
        passed = passed.take(test.train_rows)
        net, table = self._start_under(test.train, test.training_part(X), extras, passed)
        everything, held = test.tables(net, X, table, partial(self._encode, screening="warn"))
        tested, task = (held, test.held) if test.held_rows is None else (everything, test.task)
        check_kept_from(passed, tested, None if task.y is None else self.classes_[task.y])
        pretrained = knows_the_labels(net, table, test.train.y)
        self._train_if_needed(test.aim(net, table, self.repair), net, table, extras)
        if (certified := test.certify(net, everything, held, self.repair, extras.vote)) is None:
            del self.history_
            self._carried = {}
            return None
        net, measured, result = certified
        test.task.warn_of_inputs(as_table(X), net.encoder.withheld)
        net = self._accepting(replace(net, encoder=net.encoder.having_seen(as_table(X))), X, extras)
        return net, everything, measured, replace(result, pretrained=pretrained)

    def _train_if_needed(
        self, task: FairnessTask, net: FittedNet, table: EncodedTable, extras: TrainingExtras
    ) -> None:
        if self._net is None and needs_no_correction(net, table, task, extras.vote):
            self._record_no_epochs()
        else:
            self._train_under(task, net, table, extras.methods(net, self._epochs_done))

    def _start_under(
        self,
        task: FairnessTask,
        X: Any,
        extras: TrainingExtras,
        passed: FitParameters = FitParameters(),  # noqa: B008  # it cannot change
        stream: bool = False,
        repairs: bool = False,
    ) -> tuple[FittedNet, EncodedTable]:
        """The net to train for ``task``, and the rows ``X`` for it."""
        columns, correction = self.sensitive_columns, None
        withheld = [] if columns is None else sensitive_positions(as_table(X), columns)
        if self.estimator is not None:
            self._check_correctable(stream)
            cut = None if task.request.has_cut_off else task.cutoff.fixed_cut
            for_new_rows = bool(task.constraints) or task.selects_new_rows
            asked = largest_memberships(task.comparisons), cut, for_new_rows, repairs
            estimator, cautious = as_estimator(self.estimator), task.margin is not None
            correction = Correction(
                estimator, passed, self.cv, self.seed_, task.people, *asked, cautious
            )
        net, table = self._net_for(
            FitInputs(
                X, task.y, task.weight, extras, withheld, stream, correction, self.monotonic_cst
            )
        )
        task.refuse_probabilities_in(table)
        return net, table

    def _plan_test(
        self,
        task: FairnessTask,
        sample_weight: Any,
        validation: ValidationRows,
        passed: FitParameters,
    ) -> HeldOutTest | None:
        """The test that ``confidence`` asks for, if there are groups to compare."""
        confidence = task.request.confidence
        validation.check(confidence, task)
        if confidence is None:
            return None
        check_certifiable(task, sample_weight, self.warm_start)
        task = replace(task, margin=None)  # the test takes its place
        if validation.X_val is not None:
            X, held = self._read_task(
                validation.X_val, validation.y_val, None, validation.data, unlabelled=True
            )
            held = validation.matched(replace(held, margin=None), task)
            return HeldOutTest(task, np.arange(len(task.y)), held, 1 - confidence, X_val=X)
        if holds_frozen(as_estimator(self.estimator)) or passed.continues:
            refuse("confidence", "a frozen estimator without X_val")
        if all(each.groups.n_groups < 2 for each in task.comparisons):
            return None
        return HeldOutTest.split(task, confidence, self.seed_, self.repair)

    def _fit_chunk(self, X: Any, y: Any, sample_weight: Any, data: GroupData) -> None:
        """One pass of ``partial_fit``, inside ``_fitting``."""
        X, task = self._read_task(X, y, sample_weight, data, chunk=self._net is not None)
        task = replace(task, margin=None)  # a chunk's errors are not those of the stream
        net, table = self._start_under(task, X, TrainingExtras(), stream=True)
        if self._net is None:
            task.warn_of_inputs(as_table(X), net.encoder.withheld)
        self._train_under(task, net, table, [], stream=True)
        net, measured = place_cut(net, table, task)
        self._publish(net, full_verdict(task, net, table, measured).failed().made_by("partial_fit"))

    def _publish(self, net: FittedNet, result: FairnessResult) -> None:
        """Replace the net and its verdict in one step, as another thread may be predicting."""
        self.__dict__.update(_net=net, _fairness=result)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        rule = estimator_rule(get_tags(self).estimator_type)
        rule.check("estimator", self.estimator)

    def _read_task(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        data: GroupData,
        unlabelled: bool = False,
        chunk: bool = False,
    ) -> tuple[Any, FairnessTask]:
        """Check the arguments of a fit: X, and what the fit must achieve on it.

        X comes back as a table, or for an ``estimator`` in the user's own container.
        """
        if y is None and unlabelled:
            table, target = as_table(X), None
            weight = check_sample_weight(sample_weight, table.shape[0])
        else:
            table, target, weight = self._read(X, y, sample_weight)
        check_aligned(X=X, y=y, sample_weight=sample_weight, **data.given)
        if not data.has_groups and self.sensitive_columns is None:
            self._refuse_bound_without_groups()
        classes = None if self._classes is None else self._classes.tolist()
        link = self._link(target, weight) if self._net is None else self._net.link
        task = FairnessTask.read(self._request, table, target, weight, classes, data, link, chunk)
        if self.estimator is None:
            return table, task
        if not task.request.has_cut_off:
            fitted = self._net and self._net.incumbent
            cut = fitted.cut if fitted else own_cut(self.estimator, classes)
            task = replace(task, cutoff=task.cutoff.at(cut))
        return indexable(X), task

    def _refuse_bound_without_groups(self) -> None:
        """An estimator with no such settings is a plain net, as scikit-learn's checks need."""
        given = self.get_params(deep=False)
        asked = [name for name in ("bound", "constraint") if not is_auto(given[name])]
        others = ("confidence", "reference_group", "subgroup_depth")
        asked += [name for name in others if given.get(name) is not None]
        if asked and self.constraint is not None:
            raise ValueError(
                f"{asked[0]}={given[asked[0]]!r} needs groups to compare, and none were given. "
                "Pass sensitive_features to fit, or set sensitive_columns. In a Pipeline or a "
                "search, sensitive_features must be routed. For no bound, set constraint=None."
            )

    @property
    def _bound_acted(self) -> bool:
        """False if training shows that the bound never held the net back."""
        pushes = "multiplier" if is_auto(self.solver) else "infeasible_share"
        signs = self.history_.filter(["violation", pushes])
        return signs.empty or not (signs <= _ROUNDING).all(axis=None)

    def _for_rare(self, task: FairnessTask) -> list[str]:
        """The parameters that this fit would accept for the sake of a rare class."""
        cuts = ["selection_rate"] * (task.cutoff.floating or not task.request.has_cut_off)
        cuts = ["threshold"] * (not task.cutoff.floating) + cuts
        return cuts * (task.positive is not None) + ["class_weight"] * (self.estimator is None)

    def _loss_weight(self, task: FairnessTask) -> Floats:
        return task.weight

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
        weight = self._loss_weight(task)
        start = replace(net, cut=task.cutoff.fixed_cut)
        self._train(start, table, task.y, weight, methods, stream, task.people, task.left_out)
        if task.constraints:
            check_module(net, table)

    def _solver_methods(self, task: FairnessTask, stream: bool) -> list[TrainingMethod]:
        # In a chunk with one group, the multipliers that earlier chunks set still apply.
        constraints = task.constraints if stream else task.comparable
        if is_auto(self.solver):
            return (
                [GapRecord(constraints), Multipliers(constraints, task.margin)]
                if constraints
                else []
            )
        stepper = resolve_solver(self.solver).training_method(constraints)
        if stepper.plain_rate is not None:
            size = f"its steps follow {advised(stepper.plain_rate[0])}"
            if self.learning_rate != "auto":
                refuse("a named solver", "learning_rate", size)
            if self.optimizer is not None or self._settings("optimizer"):
                refuse("a named solver", "optimizer", size)
        for each in task.comparisons:
            if each.estimated:
                refuse("a named solver", "sensitive_proba")
            if each.controls:
                refuse("a named solver", "control_features")
            if each.reference is not None:
                refuse("a named solver", "reference_group")
        return [GapRecord(constraints), stepper] if constraints else []

    def _repaired(
        self,
        net: FittedNet,
        table: EncodedTable,
        task: FairnessTask,
        may_repair: bool,
        vote: Vote | None,
        trained: bool = True,
    ) -> tuple[FittedNet, Predictions, FairnessResult]:
        """Enforce the bounds, and say if they are missed."""
        net, measured = enforce(net, table, task, may_repair, vote)
        if self._net is not None and task.left_out is not None:
            # An earlier fit may have taught every member these rows, so none counts as unseen.
            task = replace(task, left_out=None)
            net, measured = enforce(net, table, replace(task, margin=None), may_repair)
        result = full_verdict(task, net, table, measured, vote)
        more = f" or {advised('max_epochs')}" * trained
        advice = f"Loosen {advised('bound')}, or raise {advised('min_group_size')}{more}."
        advice = advice if may_repair else f"Set {advised('repair')}=True."
        warn_of_misses(task, result, measured, advice)
        return net, measured, result
