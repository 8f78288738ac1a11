"""What the classifier and the regressor share: fitting, and reading rows for a certificate."""

import copy
import math
import warnings
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.frozen import FrozenEstimator
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from skfairdro._data.batch import EncodedTable
from skfairdro._data.containers import check_aligned
from skfairdro._data.movement import FEATURE_SCALE, Movement
from skfairdro._estimator.base import NetEstimator
from skfairdro._estimator.small_tables import repeat_weighted, sort_small
from skfairdro._estimator.wrapper import (
    NET_PARAMETERS,
    adopt_frozen_classes,
    fit_inner_net,
    fit_keywords,
    follow_input_tags,
    owns_net,
    refuse_changed_estimator,
    refuse_options,
    seeded_clone,
)
from skfairdro._training.losses import Loss
from skfairdro._utils import limits
from skfairdro._utils.types import Floats
from skfairdro._utils.validation import NONE, Rule, check_parameters, number, options, sequence
from skfairdro.wdro._ball import NORM, Ball
from skfairdro.wdro._bounds.provers import column_types, view_model
from skfairdro.wdro._certificate import Bracket, Certificate, stack
from skfairdro.wdro._losses import LOSSES
from skfairdro.wdro._network.lipschitz import METHODS as CONSTANTS
from skfairdro.wdro._robust_training.extras import RobustHost
from skfairdro.wdro._robust_training.methods import METHODS
from skfairdro.wdro._worst_case.brackets import loss_brackets
from skfairdro.wdro._worst_case.rounding import computes_in_single, rounding_notes
from skfairdro.wdro._worst_case.sample import Sample

# Below this many rows, or above this many classes, tuning the constant would outlast training.
_TUNED_FROM_ROWS = 200
_TUNED_TO_CLASSES = 8


def estimator_rule(kind: str) -> Rule:
    """None, or a scikit-learn model that does not declare itself of another ``kind``."""

    def accepts(value: Any) -> bool:
        if isinstance(value, type) or not (hasattr(value, "fit") and hasattr(value, "predict")):
            return False
        declared = get_tags(value).estimator_type if hasattr(value, "__sklearn_tags__") else None
        return declared in (None, kind)

    return NONE | Rule(f"a scikit-learn {kind} (a torch module goes in module)", accepts)


class RobustEstimator(NetEstimator):
    """Trains against a ball of distributions, and brackets its loss over that ball."""

    estimator: Any
    radius: float
    order: float
    norm: float
    label_cost: float
    feature_scale: Any
    loss: str
    training: str | None

    _rules: ClassVar[dict[str, Rule]] = {
        **NetEstimator._rules,
        "radius": number(0),
        "order": number(1, ends="[]"),
        "norm": NORM,
        "label_cost": number(0, ends="(]"),
        "feature_scale": FEATURE_SCALE,
        "training": options("auto", *METHODS) | NONE,
    }

    def __sklearn_tags__(self) -> Any:
        return follow_input_tags(super().__sklearn_tags__(), self.estimator)

    def _loss(self) -> Loss:
        return LOSSES[self.loss]

    def _ball(self, radius: float) -> Ball:
        return Ball(float(radius), float(self.order), float(self.norm), float(self.label_cost))

    def _fit_and_bound(self, X: Any, y: Any, sample_weight: Any, sensitive_features: Any) -> Self:
        with self._fitting(resume=self.warm_start):
            self._refuse_idle_options()
            refuse_changed_estimator(self)
            adopt_frozen_classes(self)
            table, target, weight = self._read(X, y, sample_weight)
            check_aligned(X=table, sensitive_features=sensitive_features)
            keywords = {"sample_weight": sample_weight, "sensitive_features": sensitive_features}
            host = RobustHost(
                self._ball(self.radius),
                LOSSES[self.loss],
                self.feature_scale,
                self.training,
                len(target),
                alone=self.estimator is None,
            )
            if self.estimator is None:
                self._fit_net(table, target, weight, host)
            elif owns_net(self.estimator):
                fit_inner_net(self, host, X, y, **keywords)
            else:
                host.training = None
                self._fit_foreign(X, y, keywords)
            self.training_ = host.training
            self._bound_training_rows(self._sample(X, target, weight, "auto"))
        return self

    def _refuse_idle_options(self) -> None:
        if self.estimator is None:
            return
        name = type(self.estimator).__name__
        idle: tuple[str, ...] = NET_PARAMETERS
        if owns_net(self.estimator):
            reason = f"the net and its training belong to {name}"
            idle += ("categorical_features",)
            idle += () if self.training is None else ("loss",)
        else:
            frozen = isinstance(self.estimator, FrozenEstimator)
            reason = "a frozen estimator is not trained" if frozen else f"{name} trains itself"
            idle += ("warm_start",) if self.training is None else ("warm_start", "training")
        refuse_options(self, idle, reason)

    def _fit_net(self, X: Any, target: NDArray[Any], weight: Any, host: RobustHost) -> None:
        X, target, weight = repeat_weighted(X, target, weight)
        self._train_net(*sort_small(self._start(X), target, weight), host)

    def _train_net(
        self, table: EncodedTable, target: NDArray[Any], weight: Any, host: RobustHost
    ) -> None:
        self._train(table, target, weight, host.methods(self))

    def _fit_foreign(self, X: Any, y: Any, keywords: dict[str, Any]) -> None:
        if isinstance(self.estimator, FrozenEstimator):
            self.estimator_ = self.estimator
        else:
            self.estimator_ = seeded_clone(self)
            keywords = fit_keywords(self.estimator_, **keywords)
            self.estimator_.fit(copy.deepcopy(X), y, **keywords)  # it may work in place
        self.encoder_ = column_types(self.estimator_, X, self.categorical_features)

    def _bound_training_rows(self, sample: Sample) -> None:
        """Set the bounds of ``fit``: valid for all rows, from a short search."""
        tuned = len(sample) >= _TUNED_FROM_ROWS and sample.view.n_outputs <= _TUNED_TO_CLASSES
        sample = replace(sample, method="auto" if tuned else "fast", local=False)
        (bracket,) = loss_brackets(sample, [self._ball(self.radius)], thorough=False)
        self.empirical_loss_ = bracket.empirical
        self.lower_bound_, self.upper_bound_ = bracket.lower, bracket.upper
        self.reason_ = bracket.reason
        self.feature_scale_ = dict(zip(sample.view.names, sample.view.scale.tolist(), strict=True))
        self.fixed_features_ = list(sample.view.fixed)
        if bracket.upper == math.inf and sample.view.reason is None:
            warnings.warn(str(bracket.reason), stacklevel=4)

    def _sample(
        self, X: Any, target: NDArray[Any], weight: Any, method: str, feature_scale: Any = None
    ) -> Sample:
        """The rows as the fitted model sees them, with ``feature_scale`` in place of our own."""
        loss = LOSSES[self.loss]
        feature_scale = self.feature_scale if feature_scale is None else feature_scale
        n_movable = len(Movement.resolve(self.encoder_, feature_scale).columns)
        limits.MOVABLE_CELLS.check(len(target) * n_movable, "X")
        view = view_model(
            getattr(self, "estimator_", self),
            X,
            feature_scale,
            encoder=self.encoder_,
            regression=loss.regression,
            response="margin" if loss.name == "hinge" else "probability",
        )
        classes = None if loss.regression else self.classes_
        if view.n_outputs != (1 if classes is None else len(classes)):
            wanted = "one output" if classes is None else f"one for each of {len(classes)} classes"
            raise ValueError(f"estimator has {view.n_outputs} outputs, where y needs {wanted}.")
        norm, weight = float(self.norm), weight / weight.sum()
        saturates = loss.name == "log_loss" and not hasattr(self, "decision_function")
        local, single = method == "auto", computes_in_single(self)
        return Sample(
            view, X, target, weight, classes, loss, norm, method, local, saturates, single
        )

    def _pose(
        self, X: Any, y: Any, radius: Any, sample_weight: Any, method: str
    ) -> tuple[Sample, list[Ball]]:
        """Check the arguments of ``certify``: the sample, and a ball for each distinct radius."""
        check_is_fitted(self, "upper_bound_")
        self._check_parameters()
        radii = self._radii(radius)
        check_parameters({"method": options(*CONSTANTS)}, {"method": method})
        _, target, weight = self._read(X, y, sample_weight)
        balls = [self._ball(each) for each in np.unique(radii)]
        return self._sample(X, target, weight, method), balls

    def _radii(self, radius: Any) -> Floats:
        radius = self.radius if radius is None else radius
        if hasattr(radius, "__array__") or isinstance(radius, range):
            radius = np.asarray(radius).tolist()
        check_parameters({"radius": number(0) | sequence(number(0))}, {"radius": radius})
        if not np.size(radius):
            raise ValueError("radius is an empty list; pass at least one radius.")
        return np.asarray(radius, dtype=np.float64)

    def _certificate(
        self, sample: Sample, radius: Any, brackets: dict[str, list[Bracket] | None], **scope: Any
    ) -> Certificate:
        """Arrange the brackets of the distinct radii as ``radius`` asked for them."""
        radii = self._radii(radius)
        places = np.searchsorted(np.unique(radii), radii)
        arranged: dict[str, Any] = {"error": None, "gap": None}
        for name, found in brackets.items():
            if found is not None:
                arranged[name] = stack([found[i] for i in places]) if radii.ndim else found[0]
        view, ball = sample.view, self._ball(0)
        scope["notes"] = [*scope.get("notes", []), *rounding_notes(sample, radii)]
        return Certificate(
            radius=radii if radii.ndim else float(radii),
            order=ball.order,
            norm=ball.norm,
            label_cost=ball.label_cost,
            scale=dict(zip(view.names, view.scale.tolist(), strict=True)),
            fixed=list(view.fixed),
            n_rows=len(sample),
            **arranged,
            **scope,
        )
