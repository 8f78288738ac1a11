"""The interface through which this package's estimators declare what they are."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol, TypeGuard

import pandas as pd
from sklearn.base import BaseEstimator

from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.movement import Movement
from skfairdro._models.net import FittedNet
from skfairdro._models.verdict import FairnessRequest, FairnessResult
from skfairdro._utils.types import Model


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


def bounds_shift(model: object) -> TypeGuard[ShiftModel]:
    """Whether the model certifies brackets under distribution shift."""
    return describe(model).role is Role.SHIFT
