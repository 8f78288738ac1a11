"""What a model is: what ours declare, and the one way to open Pipelines, searches and wrappers."""

import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, Protocol, TypeGuard, cast

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline
from torch import nn

from skfairdro._data.containers import sensitive_table, table_or_none
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.movement import Movement
from skfairdro._models.net import FittedNet
from skfairdro._models.verdict import FairnessRequest, FairnessResult
from skfairdro._utils.types import LibraryModel, Model
from skfairdro._utils.validation import own_method
from skfairdro.networks._build import architecture_of

_KNOWN_CONTAINERS = (Pipeline, FrozenEstimator, GridSearchCV, RandomizedSearchCV)


class Role(Enum):
    FOREIGN = auto()  # not one of this package's
    NET = auto()  # predicts with its net
    SMOOTHING = auto()  # votes under noise
    SHIFT = auto()  # brackets shifts, and hands on the predictions of its net or its estimator


@dataclass(frozen=True, eq=False)
class Smoothing:
    """What fixes a smoothed classifier's votes, beside its base."""

    noise: str
    sigma: float
    movement: Movement
    seed: int
    n_samples: int


@dataclass(frozen=True, eq=False)
class ModelInfo:
    """What an estimator is at this moment. A part is None where it has none, or is not fitted.

    ``net`` is its own or that of the estimator that it wraps, ``inner`` is that estimator, and
    ``encoder`` types the columns of its X. ``request`` is what its own parameters ask for now,
    and ``result`` the verdict on its own ``predict``.
    """

    role: Role = Role.FOREIGN
    net: FittedNet | None = None
    encoder: ColumnEncoder | None = None
    inner: Model | None = None
    request: FairnessRequest | None = None
    result: FairnessResult | None = None
    smoothing: Smoothing | None = None
    handle_unknown: str = "ignore"


class DescribedModel(BaseEstimator):
    """The base of every estimator here. Other packages read it through ``describe`` alone."""

    def __skfairdro_info__(self) -> ModelInfo:
        raise NotImplementedError


def describe(model: object) -> ModelInfo:
    """What ``model`` declares of itself; nothing, if it is not one of this package's."""
    return model.__skfairdro_info__() if isinstance(model, DescribedModel) else ModelInfo()


class SmoothedModel(Model, Protocol):
    """The public members of ``SmoothedClassifier`` that scorers and reports use."""

    sigma: float
    alpha: float
    certify: Callable[..., pd.DataFrame]
    class_certified_accuracy: Callable[..., pd.DataFrame]


class ShiftModel(Model, Protocol):
    """The public members of the WDRO estimators that scorers and reports use."""

    radius: float
    certify: Callable[..., Any]


def is_smoothed(model: object) -> TypeGuard[SmoothedModel]:
    """Whether the model decides by a vote under noise, and certifies radii."""
    return describe(model).role is Role.SMOOTHING


def gives_only_votes(info: ModelInfo) -> bool:
    """Whether a model is smoothed and its base has no scores, so that its own are vote shares."""
    scored = any(hasattr(info.inner, name) for name in ("predict_proba", "decision_function"))
    return info.role is Role.SMOOTHING and info.net is None and not scored


def bounds_shift(model: object) -> TypeGuard[ShiftModel]:
    """Whether the model certifies brackets under distribution shift."""
    return describe(model).role is Role.SHIFT


@dataclass(frozen=True, eq=False)
class NestedModel:
    """A model inside another, and what lies between the two.

    ``steps`` transform its rows, and ``samplers`` changed them in training only. ``prefix`` leads
    to its parameters. ``doubt`` says why it, or something around it, may not compute what its
    type does.
    """

    model: LibraryModel
    steps: tuple[LibraryModel, ...] = ()
    samplers: tuple[LibraryModel, ...] = ()
    searched: bool = False
    prefix: str = ""
    doubt: str | None = None

    @cached_property
    def info(self) -> ModelInfo:
        return describe(self.model)

    @property
    def module(self) -> nn.Module | None:
        """The torch module that it is or predicts with: one of ours, or one inside skorch."""
        found = (
            self.info.net.module if self.info.net else getattr(self.model, "module_", self.model)
        )
        return found if isinstance(found, nn.Module) else None

    @property
    def coefficients(self) -> list[Any]:
        """The weights of a linear model or an MLP in scikit-learn's manner; none for another."""
        found = getattr(self.model, "coefs_", [getattr(self.model, "coef_", None)])
        return [] if found[0] is None else found

    @property
    def n_weights(self) -> int | None:
        """The size of a net or a linear model of any library; None for another kind of model."""
        if (module := self.module) is None:
            return sum(map(np.size, self.coefficients)) or None
        known = architecture_of(module).n_dense_weights
        return sum(p.numel() for p in module.parameters()) if known is None else known

    def inputs(self, X: Any) -> Any:
        """``X`` as this model receives it."""
        for step in self.steps:
            X = step.transform(X)
        return X


class ModelStack(tuple[NestedModel, ...]):
    """The model that makes the predictions, then each model that it wraps.

    Pipelines, searches and frozen estimators hand on predictions unchanged and are not listed.
    """

    @classmethod
    def of(cls, model: object, fitted: bool = True) -> "ModelStack":
        """Open a fitted model, or follow the parameters of one that is not."""
        return cls(_open(NestedModel(cast(LibraryModel, model)), fitted))

    @property
    def outer(self) -> NestedModel:
        return self[0]

    @property
    def decider(self) -> NestedModel:
        """The model whose own predictions come out: the first that does not hand on another's."""
        return next(n for n in self if n.info.role is not Role.SHIFT or n.info.inner is None)

    @property
    def deciding_net(self) -> FittedNet | None:
        """Our net whose logits are the model's scores; None under a vote, or without a net."""
        info = self.decider.info
        return None if info.role is Role.SMOOTHING else info.net

    @property
    def categorical(self) -> list[Hashable]:
        """The columns of X that the model is known to read as categories, whatever their dtype."""
        encoder = None if self.outer.steps else self.outer.info.encoder
        return [encoder.names[j] for j in encoder.categorical] if encoder else []

    @property
    def fair(self) -> NestedModel | None:
        """The model that has fairness parameters, if any."""
        return next((nested for nested in self if nested.info.request), None)

    @property
    def request(self) -> FairnessRequest:
        """The parameters with which the model defines its gap, or else the metrics' defaults.

        Its ``pos_label`` is what the user gave. A default that the model took because its own
        criterion is symmetric must not decide which class is favourable for another criterion.
        """
        return (self.fair and self.fair.info.request) or FairnessRequest()

    def sensitive_features(self, X: Any) -> Any:
        """The model's ``sensitive_columns``, read where it reads them.

        None if it names none, or if X comes without them, as ``predict`` allows.
        """
        if self.fair is None or (columns := self.request.sensitive_columns) is None:
            return None
        inputs, encoder = self.fair.inputs(X), self.fair.info.encoder
        table = table_or_none(inputs)
        if encoder is not None and table is not None and table.shape[1] < len(encoder.names):
            return None
        return sensitive_table(inputs, columns, fitted=True)


def _open(nested: NestedModel, fitted: bool) -> Iterator[NestedModel]:
    model, name = nested.model, "estimator"
    if isinstance(model, Pipeline):
        *before, (name, inner) = model.steps
        steps = [step for _, step in before if step not in (None, "passthrough")]
        samplers = [step for step in steps if is_sampler(step)]
        steps = [step for step in steps if step not in samplers]
        nested = replace(
            nested, steps=(*nested.steps, *steps), samplers=(*nested.samplers, *samplers)
        )
    elif isinstance(model, FrozenEstimator):
        inner, fitted = model.estimator, True
    elif fitted and (inner := getattr(model, "best_estimator_", None)) is not None:
        nested = replace(nested, searched=True)
    else:
        foreign = describe(model).role is Role.FOREIGN
        doubt = overridden(model) if foreign else doubt_about(model)
        yield replace(nested, doubt=nested.doubt or doubt)
        if (inner := wrapped(model) if fitted else getattr(model, "estimator", None)) is None:
            return
    doubt, prefix = nested.doubt or doubt_about(model), f"{nested.prefix}{name}__"
    yield from _open(replace(nested, model=inner, doubt=doubt, prefix=prefix), fitted)


def library_of(value: object) -> str:
    """The top package that defines the class of ``value``, such as ``"sklearn"``."""
    return type(value).__module__.partition(".")[0]


def is_sampler(step: object) -> bool:
    """Whether a Pipeline's step resamples, as imbalanced-learn's do, and so acts only in a fit."""
    return hasattr(step, "fit_resample")


def wrapped(model: LibraryModel) -> Model | None:
    """The fitted model inside a wrapper: ours, or one that keeps scikit-learn's conventions."""
    if (info := describe(model)).role is not Role.FOREIGN:
        return info.inner
    if calibrated := getattr(model, "calibrated_classifiers_", None):
        return calibrated[0].estimator
    # An ensemble's estimator_ is only a template.
    return None if hasattr(model, "estimators_") else getattr(model, "estimator_", None)


def members(model: object) -> list[LibraryModel]:
    """The members of an ensemble; of a large one, whose members are alike, one of each type."""
    found = getattr(model, "estimators_", None)
    found = found if isinstance(found, list) else []
    return list({type(member): member for member in found}.values()) if len(found) > 20 else found


def doubt_about(model: object) -> str | None:
    """Why a container or one of our estimators may not do what is assumed of it, if it may not."""
    kind = type(model)
    resampling = getattr(sys.modules.get("imblearn.pipeline"), "Pipeline", None)
    ours = isinstance(model, DescribedModel) and library_of(model) == "skfairdro"
    if ours or kind in (*_KNOWN_CONTAINERS, resampling):
        return overridden(model)
    return f"{kind.__name__} is not known by its exact type, so it may decide in a way of its own."


def overridden(model: object) -> str | None:
    """Why ``model`` may not compute what its type does: a method set on the instance."""
    name = own_method(model)
    return name and f"{type(model).__name__} has its own {name}, set on the instance."
