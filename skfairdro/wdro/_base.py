"""What the classifier and the regressor share: fitting, and reading rows for a certificate."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self, cast

import numpy as np
from sklearn.utils.validation import check_is_fitted

from skfairdro._data.domain import (
    CATEGORY_COST,
    FEATURE_DIRECTION,
    FEATURE_RANGE,
    Domain,
    Observed,
    integer_dtypes,
)
from skfairdro._data.movement import FEATURE_SCALE, Movement
from skfairdro._data.screening import unscreened
from skfairdro._estimator.usefulness import warn_if_useless
from skfairdro._estimator.wrapper import Wrapped, Wrapper
from skfairdro._models.net import FittedNet
from skfairdro._models.paths import ColumnPaths
from skfairdro._models.probe import check_columns
from skfairdro._models.stack import ModelInfo, ModelStack, Role, describe
from skfairdro._training.extras import TrainingExtras
from skfairdro._training.losses import Loss
from skfairdro._training.state import TrainingMethod
from skfairdro._utils import limits
from skfairdro._utils.norms import NORM
from skfairdro._utils.refusals import refuse
from skfairdro._utils.settings import cpu_by_default, full_precision, threads_for_size
from skfairdro._utils.text import warn
from skfairdro._utils.types import Array, Floats, LibraryModel
from skfairdro._utils.validation import (
    NONE,
    Rule,
    integer,
    number,
    one_or_more,
    options,
)
from skfairdro._verify import METHODS, Uncertifiable, read_module
from skfairdro.networks._curves.architecture import Curves
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._brackets import quick_loss_bracket
from skfairdro.wdro._certificate import Certificate, as_curve
from skfairdro.wdro._losses import LOSSES
from skfairdro.wdro._training.adversaries import Adversary, DomainAdversary
from skfairdro.wdro._training.penalties import ConvexFinish, GradientPenalty, LipschitzPenalty
from skfairdro.wdro._worst_case import Sample, read_sample

_TRAININGS = {"lipschitz": LipschitzPenalty, "gradient": GradientPenalty, "adversarial": Adversary}


@dataclass(repr=False, eq=False)
class RobustEstimator(Wrapper):
    """Trains against a ball of distributions, and brackets its loss over that ball."""

    estimator: LibraryModel | None = None
    radius: float = 0.01
    _: KW_ONLY
    order: float = 1
    norm: float = 2
    label_cost: float = math.inf
    feature_scale: Any = "auto"
    category_cost: Any = None
    feature_range: Any = None
    feature_direction: Any = None
    loss: str = "log_loss"
    training: str | None = "auto"

    _move_size = "radius"
    _observed = cast(Observed | None, None)

    feature_scale_ = property(lambda self: self._domain().movement.units, doc=":meta private:")
    fixed_features_ = property(lambda self: self._domain().fixed, doc=":meta private:")
    _rules: ClassVar[dict[str, Rule]] = {
        "radius": number(0),
        "order": number(1, ends="[]"),
        "norm": NORM,
        "label_cost": number(0, ends="(]"),
        "feature_scale": FEATURE_SCALE,
        "category_cost": CATEGORY_COST,
        "feature_range": FEATURE_RANGE,
        "feature_direction": FEATURE_DIRECTION,
        "training": options("auto", *_TRAININGS) | NONE,
    }

    def __skfairdro_info__(self) -> ModelInfo:
        info = replace(super().__skfairdro_info__(), role=Role.SHIFT)
        if info.inner is None or self._encoder is not None:
            return info
        # Our predictions are the estimator's own, so the verdict is whatever it has now.
        inner = describe(info.inner)
        return replace(info, net=inner.net, encoder=inner.encoder, result=inner.result)

    def _domain(self, fixed: Sequence[Hashable] = ()) -> Domain:
        """What may move under the present parameters, if the columns ``fixed`` stay too."""

        def resolve(scale: Any, cost: Any, signs: Any) -> Domain:
            return Domain.resolve(
                self.encoder_, scale, cost, self.feature_range, self._observed, signs
            )

        domain = resolve(self._scale, self.category_cost, self.feature_direction)
        return resolve(*domain.without(fixed)) if fixed else domain

    def _loss(self) -> Loss:
        return LOSSES[self.loss]

    def _ball(self, radius: float) -> Ball:
        return Ball(float(radius), float(self.order), float(self.norm), float(self.label_cost))

    def _fit_and_bound(self, X: Any, y: Any, metadata: Mapping[str, Any]) -> Self:
        with self._fitting(resume=self.warm_start):
            target, weight = self._fit_wrapped(X, y, metadata)
            self._observed, net = self._observe(X), describe(self).net
            self.training_ = net and self._training_for(net)
            with self._proving():
                sample = self._sample(X, target, weight, "auto")
                if self._wrapped is not Wrapped.OUR_NET:  # which has said so itself
                    self._warn_if_useless(sample, weight)
                self._bound_training_rows(sample)
        return self

    def _observe(self, X: Any) -> Observed:
        stack, encoder = ModelStack.of(self), self.encoder_
        if (net := stack.decider.info.net) is not None and net.encoder.levels is encoder.levels:
            alone = net.incumbent is None
            return Observed.of(X, encoder, self.category_cost, False, coded_only=alone)
        traced = ColumnPaths.trace(ModelStack.of(self.estimator_), X)
        dropped = set(filter(traced.is_dropped, range(len(encoder.names))))
        return Observed.of(X, encoder, self.category_cost, True, dropped)

    @contextmanager
    def _proving(self) -> Iterator[None]:
        """The settings of torch under which bounds are found."""
        size = ModelStack.of(self).decider.n_weights
        with cpu_by_default(), full_precision(), threads_for_size(size):
            yield

    def _warn_if_useless(self, sample: Sample, weight: Floats) -> None:
        labels = [] if sample.classes is None else sample.classes.tolist()
        causes = self._causes(self.encoder_) if self.training_ else []
        causes = self._training_causes(self._net) + causes
        on_purpose = self.estimator is not None
        remedy = "pass sample_weight" * (self._wrapped is not Wrapped.FROZEN)
        warn_if_useless(sample.fitted_values, sample.y, weight, labels, causes, on_purpose, remedy)

    def _ask_estimator(self, method: str, X: Any) -> Any:
        """The estimator's own answer, for rows that ``handle_unknown`` lets through."""
        check_columns(self.estimator_, X)
        if self.handle_unknown == "error":
            self.encoder_.transform(X, "error")
        with unscreened() if self._screening != "warn" else nullcontext():
            return getattr(self.estimator_, method)(X)

    def _has_effect(self) -> dict[str, bool]:
        if self.training is None:
            return super()._has_effect()
        trains_another = self._trains_net and self._wrapped is Wrapped.OUR_NET
        return super()._has_effect() | {"loss": not trains_another, "training": self._trains_net}

    def _extras(self, table: Any) -> TrainingExtras:
        # The wrapper's own net stays the same without robust training, so that the two compare.
        robust = self._trains_net and (self.training is not None or self.estimator is None)
        return TrainingExtras(partial(self._methods, table), causes=self._causes, robust=robust)

    @property
    def _changes_levels(self) -> bool:
        return self.category_cost is not None and len(self.category_cost) > 0

    @property
    def _directed(self) -> bool:
        signs = {} if self.feature_direction is None else dict(self.feature_direction)
        return any(np.any(np.asarray(sign, dtype=object) != 0) for sign in signs.values())

    @property
    def _restricted(self) -> bool:
        return self._changes_levels or self.feature_range is not None or self._directed

    def _training_for(self, net: FittedNet) -> str | None:
        """The method for ``net``: by default the Lipschitz penalty, if the net has a constant.

        Only an adversary follows changes of level, ranges, directions and whole numbers.
        """
        auto = self.training == "auto"
        if not self._trains_net or (auto and self._net_owner.max_epochs == 0):
            return None
        if auto and self._restricted:
            return "adversarial"
        if self.training in ("lipschitz", "gradient") and self._changes_levels:
            refuse(f"training={self.training!r}", "category_cost")
        if self.training in ("lipschitz", "gradient") and self._directed:
            refuse(f"training={self.training!r}", "feature_direction")
        if self.training == "gradient" and isinstance(net.architecture, Curves):
            refuse("training='gradient'", "a curves net")
        if self.training not in ("auto", "lipschitz"):
            return self.training
        try:
            read_module(net.module, net.architecture.n_inputs(net.encoder), training=True)
        except Uncertifiable as refusal:
            if auto:
                return "adversarial"
            raise ValueError(
                f"training='lipschitz' cannot apply: {refusal} Use training='adversarial'."
            ) from None
        return "lipschitz"

    def _methods(self, table: Any, net: FittedNet, epochs_before: int) -> list[TrainingMethod]:
        """Only the size and the dtypes of ``table`` are read, as some rows may be held out."""
        movement = Movement.resolve(net.encoder, self._scale, self._changes_levels)
        training, loss = self._training_for(net), LOSSES[self.loss]
        limits.MOVABLE_CELLS.check(table.shape[0] * len(movement.columns), "X")
        # Training sees a regressor's targets in the units of its link.
        ball = replace(self._ball(self.radius), label_cost=float(self.label_cost) * net.link.scale)
        if training == "lipschitz" and net.architecture.linear_layer and self.estimator is None:
            return [ConvexFinish(ball, movement, loss)]
        if training is None or not ball.radius:
            return []
        if training == "adversarial" and self._restricted:
            domain = self._scale, self.category_cost, self.feature_range
            integer = integer_dtypes(table, net.encoder)
            return [DomainAdversary(ball, movement, loss, domain, integer, self.feature_direction)]
        return [_TRAININGS[training](ball, movement, loss)]

    def _bound_training_rows(self, sample: Sample) -> None:
        """Set the bounds of ``fit``: valid for all rows, from a short search."""
        bracket = quick_loss_bracket(sample, self._ball(self.radius))
        self.empirical_loss_ = bracket.empirical
        self.lower_bound_, self.upper_bound_ = bracket.lower, bracket.upper
        self.reason_ = bracket.reason
        if bracket.upper == math.inf and sample.reason is None and not self.category_cost:
            warn(str(bracket.reason))

    def _sample(
        self,
        X: Any,
        target: Array,
        weight: Any,
        method: str,
        max_splits: int | None = None,
        fixed: Sequence[Hashable] = (),
        always_split: bool = False,
    ) -> Sample:
        """The rows as the fitted model sees them. The columns ``fixed`` do not move."""
        return read_sample(
            self if self._inner is None else self._inner,
            X,
            target,
            weight,
            encoder=self.encoder_,
            domain=self._domain(fixed),
            loss=LOSSES[self.loss],
            classes=self._classes,
            norm=self.norm,
            method=method,
            max_splits=max_splits,
            verbose=bool(self.verbose),
            always_split=always_split,
            only_directed=self.feature_range is None and not self._changes_levels,
        )

    def _check_request(self, X: Any, max_splits: Any, method: Any = "auto") -> None:
        check_is_fitted(self, "upper_bound_")
        self._check_parameters()
        options(*METHODS).check("method", method)
        (NONE | integer(0)).check("max_splits", max_splits)
        self.encoder_.transform(X, self._screening)

    def _read_sample(
        self, X: Any, y: Any, radius: Any, sample_weight: Any, method: str, max_splits: Any
    ) -> tuple[Sample, list[Ball]]:
        """Check the arguments of ``certify``: the sample, and a ball for each distinct radius."""
        self._check_request(X, max_splits, method)
        radii = self._radii(radius)
        _, target, weight = self._read(X, y, sample_weight)
        balls = [self._ball(each) for each in np.unique(radii)]
        return self._sample(X, target, weight, method, max_splits), balls

    def _radii(self, radius: Any) -> Floats:
        return one_or_more("radius", self.radius if radius is None else radius, number(0))

    def _certificate(
        self,
        sample: Sample,
        radius: Any,
        brackets: dict[str, Any],
        notes: Sequence[str] = (),
        **scope: Any,
    ) -> Certificate:
        """Arrange the brackets of the distinct radii as ``radius`` asked for them."""
        radii = self._radii(radius)
        places = np.searchsorted(np.unique(radii), radii)

        def arrange(found: Any) -> Any:
            if isinstance(found, dict):
                return {name: arrange(each) for name, each in found.items() if each is not None}
            return as_curve([found[i] for i in places]) if radii.ndim else found[0]

        domain, ball = sample.domain, self._ball(0)
        return Certificate(
            radius=radii if radii.ndim else float(radii),
            order=ball.order,
            norm=ball.norm,
            label_cost=ball.label_cost,
            scale=domain.movement.units,
            fixed=domain.fixed,
            category_cost=domain.costs,
            ranges=domain.ranges,
            directions=domain.directions,
            whole=domain.whole_numbers,
            n_rows=len(sample),
            notes=[*notes, *sample.notes],
            **{"error": None, "gap": None} | arrange(brackets),
            **scope,
        )
