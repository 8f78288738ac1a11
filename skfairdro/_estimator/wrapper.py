"""The base of the estimators with an ``estimator`` parameter: one switch over what that may be."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from enum import Enum
from typing import Any, ClassVar

import numpy as np
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping
from sklearn.utils.validation import check_is_fitted

from skfairdro._data.containers import check_aligned
from skfairdro._data.encoder import ColumnEncoder, EncodedTable
from skfairdro._data.movement import Movement
from skfairdro._data.screening import warn_of_outliers
from skfairdro._estimator.base import NetEstimator
from skfairdro._estimator.cloning import frozen_copy, seeded_clone
from skfairdro._estimator.inputs import FitInputs, changed_since_fit
from skfairdro._estimator.routing import route
from skfairdro._estimator.small_tables import has_levels, repeat_weighted, sort_small
from skfairdro._estimator.usefulness import large_moves
from skfairdro._models.boosters import as_estimator, is_booster
from skfairdro._models.net import FittedNet
from skfairdro._models.paths import refuse_read_index, type_columns
from skfairdro._models.probe import check_module
from skfairdro._models.stack import ModelInfo, ModelStack, Role, describe
from skfairdro._models.verdict import FairnessResult
from skfairdro._training.extras import TrainingExtras
from skfairdro._utils.text import advising_on
from skfairdro._utils.types import Array, Estimator, Floats, LibraryModel
from skfairdro._utils.validation import NONE, Rule, defaults, is_auto

NET_PARAMETERS = (
    *("hidden_layer_sizes", "module", "max_epochs", "batch_size", "learning_rate"),
    *("weight_decay", "shrinkage", "optimizer", "callbacks", "device", "checkpoint"),
)


class Wrapped(Enum):
    """What a wrapper works on, and why some of the wrapper's parameters then have no effect."""

    NOTHING = "the wrapper trains a net of its own"
    OUR_NET = "the net and its training belong to {}"
    FROZEN = "a frozen estimator is not trained"
    FOREIGN = "{} is trained by its own fit"


def estimator_rule(kind: str) -> Rule:
    """None, or a scikit-learn model that does not declare itself of another ``kind``."""

    def accepts(value: Any) -> bool:
        value = as_estimator(value)
        if isinstance(value, type) or not (hasattr(value, "fit") and hasattr(value, "predict")):
            return False
        if isinstance(value, FrozenEstimator) and not hasattr(value.estimator, "fit"):
            return False
        declared = get_tags(value).estimator_type if hasattr(value, "__sklearn_tags__") else None
        return declared in (None, kind)

    return NONE | Rule(
        f"an instance of a scikit-learn {kind} or a Booster with such an objective (a torch "
        "module goes in module)",
        accepts,
    )


def reading_like(tags: Tags, estimator: object) -> Tags:
    """``tags``, changed to accept the inputs that ``estimator`` does, if it declares them."""
    if is_booster(ModelStack.of(estimator, fitted=False).outer.model):
        return tags
    if hasattr(estimator, "__sklearn_tags__") and not isinstance(estimator, type):
        inner = get_tags(estimator).input_tags
        for name in ("allow_nan", "sparse", "categorical", "string"):
            setattr(tags.input_tags, name, getattr(inner, name))
    return tags


class Wrapper(NetEstimator):
    """Works on a net of its own, on one of our estimators, or on any other, fitted or frozen.

    Whoever owns the net trains it with the same ``_extras``.
    """

    estimator: LibraryModel | None
    estimator_: LibraryModel
    feature_scale: Any

    _move_size: ClassVar[str]  # the parameter that says how far rows move in training
    _encoder: ColumnEncoder | None = None  # the types of the columns, where there is no net

    def __sklearn_tags__(self) -> Any:
        return reading_like(super().__sklearn_tags__(), self.estimator)

    def get_metadata_routing(self) -> MetadataRouter:
        """This estimator's own requests, and those of ``estimator`` for its ``fit``.

        Returns
        -------
        sklearn.utils.metadata_routing.MetadataRouter
        """
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        if self._wrapped in (Wrapped.OUR_NET, Wrapped.FOREIGN):
            mapping = MethodMapping().add(caller="fit", callee="fit")
            router.add(estimator=self.estimator, method_mapping=mapping)
        return router

    @property
    def _screening(self) -> str:
        return (
            describe(self).handle_unknown if super()._screening == "warn" else self.handle_unknown
        )

    def __skfairdro_info__(self) -> ModelInfo:
        info = super().__skfairdro_info__()
        encoder = info.encoder or self._encoder
        inner, screening = self._inner, self.handle_unknown
        if screening == "warn" and inner is not None:  # the default follows an estimator of ours
            ours = [n.info for n in ModelStack.of(inner) if n.info.net and not n.steps]
            screening = ours[0].handle_unknown if ours else screening
        return replace(info, encoder=encoder, inner=inner, handle_unknown=screening)

    @property
    def _wrapped(self) -> Wrapped:
        if self.estimator is None:
            return Wrapped.NOTHING
        if isinstance(self.estimator, FrozenEstimator) or is_booster(self.estimator):
            return Wrapped.FROZEN
        # The fair regressor has a loss and a scale of its own, which robust training does not know.
        ours = describe(self.estimator).role is Role.NET and is_classifier(self.estimator)
        return Wrapped.OUR_NET if ours else Wrapped.FOREIGN

    @property
    def _given(self) -> LibraryModel:
        """``estimator``, where it is known that there is one."""
        assert self.estimator is not None
        return as_estimator(self.estimator)

    @property
    def _inner(self) -> Estimator | None:
        """``estimator_``, which a wrapper with a net of its own does not have."""
        return getattr(self, "estimator_", None)

    @property
    def _net_owner(self) -> LibraryModel:
        """The estimator whose parameters say how the net is trained."""
        return self._given if self._wrapped is Wrapped.OUR_NET else self

    @property
    def _trains_net(self) -> bool:
        """Whether the fit trains a net that decides alone, and corrects no other estimator."""
        has_net = self._wrapped in (Wrapped.NOTHING, Wrapped.OUR_NET)
        return has_net and self._net_owner.estimator is None

    @property
    def _scale(self) -> Any:
        """``feature_scale``, in which ``"auto"`` means raw units for a model that is another's."""
        return None if is_auto(self.feature_scale) and not self._trains_net else self.feature_scale

    def _has_effect(self) -> dict[str, bool]:
        """For each parameter that depends on ``estimator``, whether it has an effect with this."""
        return dict.fromkeys(NET_PARAMETERS, self._wrapped is Wrapped.NOTHING) | {
            "categorical_features": self._wrapped is not Wrapped.OUR_NET,
            "warm_start": self._wrapped in (Wrapped.NOTHING, Wrapped.OUR_NET),
        }

    def _extras(self, table: Any) -> TrainingExtras:
        """What this wrapper adds to the training of a net on ``table``, or on some of its rows."""
        raise NotImplementedError

    def _causes(self, encoder: ColumnEncoder) -> list[str]:
        """Why those extras may have left a model of no use."""
        movement = Movement.resolve(encoder, self._scale, may_be_empty=True)
        return large_moves(movement, encoder, getattr(self, self._move_size), self._move_size)

    def _fit_wrapped(self, X: Any, y: Any, metadata: Mapping[str, Any]) -> tuple[Array, Floats]:
        """Fit or take over whatever is wrapped. Returns the encoded targets and their weights."""
        self._refuse_idle_options()
        others = [name for name in metadata if name not in ("sample_weight", "sensitive_features")]
        if others and self._wrapped in (Wrapped.NOTHING, Wrapped.FROZEN):
            raise TypeError(f"fit got {others}, and there is no estimator to fit with them.")
        if self._wrapped is Wrapped.FROZEN:
            check_is_fitted((frozen := self._given).estimator)
            if hasattr(frozen, "classes_"):  # the rows at hand need not show them all
                self.classes_ = np.asarray(frozen.classes_)
        table, target, weight = self._read(X, y, metadata["sample_weight"])
        check_aligned(X=table, sensitive_features=metadata.get("sensitive_features"))
        match self._wrapped:
            case Wrapped.NOTHING:
                self._fit_own_net(table, target, weight)
            case Wrapped.OUR_NET:
                inner = self._clone_estimator()
                strict = self.handle_unknown == "error"
                extras = replace(self._extras(table), strict=strict, needs_units=self._trains_net)
                if self._inner is not None:  # a warm start
                    parameters = inner.get_params(deep=False) | {"warm_start": True}
                    inner = copy.deepcopy(self.estimator_).set_params(**parameters)
                # The one call by which an estimator of this package trains another.
                with advising_on("estimator"):
                    result = inner._fit(X, y, extras, **route(self._given, metadata))  # noqa: SLF001
                self.estimator_, self.history_, self.n_iter_ = inner, inner.history_, inner.n_iter_
                self._adopt(describe(inner).net, result)
            case Wrapped.FROZEN:
                self.estimator_ = frozen_copy(self._given)
                self._use_frozen(X)
            case Wrapped.FOREIGN:
                self.estimator_ = self._fit_foreign(X, y, metadata)
                self._encoder = type_columns(self.estimator_, X, self.categorical_features)
                refuse_read_index(self.estimator_, X)
        encoder = self.encoder_
        if self.handle_unknown == "error" and self._wrapped in (Wrapped.FROZEN, Wrapped.FOREIGN):
            if self._net is None:
                self._encoder = encoder.accepting(table)
            else:
                self._net = replace(self._net, encoder=encoder.accepting(table))
        if isinstance(self.feature_scale, str) and self.feature_scale == "std":
            names, use = [encoder.names[j] for j in encoder.numeric], "feature_scale='std' takes"
            warn_of_outliers(
                names, encoder.std, encoder.spread, use, "give feature_scale as a dict"
            )
        return target, weight

    def _fit_own_net(self, X: Any, target: Array, weight: Floats) -> None:
        """Train with the ``_net_for`` and ``_train`` that an inner estimator would use.

        A fair estimator cannot stand in. It has neither the hinge loss nor absolute error, and
        under noise its weights do not act exactly as repeated rows.
        """
        if not has_levels(X, self.categorical_features):
            X, target, weight = repeat_weighted(X, target, weight)
        extras = replace(self._extras(X), needs_units=True)
        net, table = self._net_for(FitInputs(X, target, weight, extras))
        check_module(net, table)
        self._train_own_net(net, *sort_small(table, target, weight), extras)
        self._net = net

    def _train_own_net(
        self, net: FittedNet, table: EncodedTable, y: Any, weight: Floats, extras: TrainingExtras
    ) -> None:
        self._train(net, table, y, weight, extras.methods(net, self._epochs_done))

    def _adopt(self, net: FittedNet | None, result: FairnessResult | None) -> None:
        """Keep what is needed of the estimator's net, and of the verdict on our predictions."""

    def _use_frozen(self, X: Any) -> None:
        self._encoder = type_columns(self.estimator_, X, self.categorical_features)

    def _fit_foreign(self, X: Any, y: Any, metadata: Mapping[str, Any]) -> LibraryModel:
        estimator = self._clone_estimator()
        # It may work in place.
        with advising_on("estimator") if isinstance(estimator, NetEstimator) else nullcontext():
            estimator.fit(copy.deepcopy(X), y, **route(estimator, metadata))
        return estimator

    def _clone_estimator(self) -> LibraryModel:
        return seeded_clone(self._given, self.random_state)

    def _refuse_idle_options(self) -> None:
        """Refuse a parameter that is set but has no effect, and a warm start that cannot be one."""
        info, default = describe(self), defaults(type(self))
        if info.encoder is not None and type(info.inner) is not type(as_estimator(self.estimator)):
            raise changed_since_fit("estimator")
        idle = [name for name, has in self._has_effect().items() if name in default and not has]
        corrects = self._wrapped is Wrapped.OUR_NET and not self._trains_net
        if "optimizer" in idle and (settings := list(self._settings("optimizer"))):
            reason = self._wrapped.value.format(type(self.estimator).__name__)
            raise ValueError(f"optimizer__{settings[0]} cannot apply: {reason}. Leave it out.")
        for name in idle:
            value = getattr(self, name)
            if value is default[name] or np.array_equal(np.array(value, object), default[name]):
                continue
            reason = self._wrapped.value.format(type(self.estimator).__name__)
            if corrects and name not in (*NET_PARAMETERS, "categorical_features"):
                raise ValueError(
                    f"{name} cannot apply: the net only corrects the scores of another estimator, "
                    f"which cannot be trained for robustness. Leave it at {default[name]!r}."
                )
            elsewhere = "" if self.estimator is None else ", or set it on an estimator that has it"
            raise ValueError(
                f"{name} cannot apply: {reason}. Leave it at its default, "
                f"{default[name]!r}{elsewhere}."
            )
