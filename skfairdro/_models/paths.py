"""Wrappers and pipelines: what the final model is, and how each column of X reaches it."""

from collections import UserList
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from sklearn import preprocessing as pre
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline

from skfairdro._estimator.base import NetEstimator

# A package may not import its siblings, so the estimators are known by package and name.
_OUR_ESTIMATORS = {
    "fairness.ConstrainedNNClassifier",
    "wdro.WDROBoundEstimator",
    "wdro.WDROBoundRegressor",
}
_ENCODERS = (pre.OneHotEncoder, pre.OrdinalEncoder, pre.TargetEncoder)

# For each column of a step's input that is an affine function of a column of X: which, and how
# steeply.
Paths = dict[int, tuple[int, float]]


def is_ours(model: Any) -> bool:
    """Whether ``model`` is exactly one of our estimators that answer with a net or a model."""
    top, package, *_ = [*type(model).__module__.split("."), ""]
    return top == "skfairdro" and f"{package}.{type(model).__name__}" in _OUR_ESTIMATORS


def overridden(estimator: Any) -> str | None:
    """Why ``estimator`` may not compute what its type does: a method set on the instance."""
    for name, value in getattr(estimator, "__dict__", {}).items():
        if callable(value) and callable(getattr(type(estimator), name, None)):
            return f"{type(estimator).__name__} has its own {name}, set on the instance."
    return None


@dataclass
class Chain:
    """A model as transformers and then a final estimator. ``reason`` is any doubt about that."""

    steps: list[Any]
    final: Any
    reason: str | None = None

    @classmethod
    def unwrap(cls, model: Any) -> "Chain":
        """Open pipelines, frozen estimators, searches and our own wrappers."""
        chain = cls([], model)
        while True:
            outer = chain.final
            if isinstance(outer, Pipeline):
                *steps, chain.final = (step for _, step in outer.steps)
                chain.steps += [step for step in steps if hasattr(step, "transform")]
            elif isinstance(outer, FrozenEstimator):
                chain.final = outer.estimator
            elif isinstance(outer, GridSearchCV | RandomizedSearchCV):
                chain.final = outer.best_estimator_
            elif isinstance(outer, NetEstimator) and getattr(outer, "estimator_", None) is not None:
                chain.final = outer.estimator_  # type: ignore[attr-defined]
            else:
                return chain
            exact = type(outer) in (Pipeline, FrozenEstimator, GridSearchCV, RandomizedSearchCV)
            doubt = overridden(outer) if exact or is_ours(outer) else unknown_model(outer)
            chain.reason = chain.reason or doubt

    def transform(self, X: Any) -> Any:
        """What the final estimator receives."""
        for step in self.steps:
            X = step.transform(X)
        return X


def unknown_model(model: Any) -> str:
    """The reason that a model of this type gets no upper bound."""
    return (
        f"{type(model).__name__} is not among the models that can be certified, which are known "
        "by their exact type: our nets, linear models, MLPClassifier, MLPRegressor and skorch nets."
    )


@dataclass
class Flow:
    """What becomes of the columns of X, each known by its position."""

    paths: Paths = field(default_factory=dict)
    encoded: set[int] = field(default_factory=set)  # read as categories, so never moved
    blocked: dict[int, str] = field(default_factory=dict)  # pass an unknown step, and why

    @classmethod
    def trace(cls, steps: Sequence[Any], names: list[Hashable]) -> "Flow":
        """Follow the columns, whose labels are ``names``, through fitted transformers."""
        flow = cls()
        flow.paths = flow._chain(steps, {j: (j, 1.0) for j in range(len(names))}, names)
        return flow

    def _chain(self, steps: Sequence[Any], paths: Paths, names: list[Hashable] | None) -> Paths:
        entering = {source for source, _ in paths.values()}
        for step in steps:
            if step is None or (isinstance(step, str) and step == "passthrough"):
                continue
            if isinstance(step, _ENCODERS):
                self.encoded |= entering & self.blocked.keys()
            paths, names = self._step(step, paths, names), None
        return paths

    def _step(self, step: Any, paths: Paths, names: list[Hashable] | None) -> Paths:
        sources = [source for source, _ in paths.values()]
        if isinstance(step, _ENCODERS):
            self.encoded.update(sources)
            return {}
        exact = type(step) in (Pipeline, FrozenEstimator, ColumnTransformer)
        factors = None if exact else _factors(step)
        if why := overridden(step) or (None if exact or factors is not None else _unknown(step)):
            self.blocked = dict.fromkeys(sources, why) | self.blocked
        if isinstance(step, Pipeline):
            return self._chain([inner for _, inner in step.steps], paths, names)
        if isinstance(step, FrozenEstimator):
            return self._step(step.estimator, paths, names)
        if isinstance(step, ColumnTransformer):
            return self._columns(step, paths, names)
        if factors is None:
            return {}
        if np.ndim(factors) == 0:
            return paths
        kept = [j for j, factor in enumerate(factors) if factor]
        return {
            out: (paths[j][0], paths[j][1] * float(factors[j]))
            for out, j in enumerate(kept)
            if j in paths
        }

    def _columns(self, step: Any, paths: Paths, names: list[Hashable] | None) -> Paths:
        fitted = getattr(step, "feature_names_in_", None)
        positions = pd.Series(np.arange(step.n_features_in_), index=fitted)
        if fitted is not None and names is not None and isinstance(names[0], str):
            positions[:] = pd.Index(names).get_indexer(fitted)  # it selects by name
        result: Paths = {}
        for name, inner, columns in step.transformers_:
            output = step.output_indices_[name]
            if output.start == output.stop:
                continue
            taken = {k: paths[j] for k, j in enumerate(_select(positions, columns)) if j in paths}
            weight = (step.transformer_weights or {}).get(name, 1.0)
            for k, (source, factor) in self._chain([inner], taken, None).items():
                result[output.start + k] = source, factor * weight
        return result


def _select(positions: pd.Series, columns: Any) -> list[int]:
    """The positions that a ``ColumnTransformer`` takes for one entry."""
    if isinstance(columns, slice):
        by_name = isinstance(columns.start, str) or isinstance(columns.stop, str)
    else:
        # scikit-learn 1.6 keeps the remainder in a list that warns when it is read.
        columns = np.atleast_1d(columns.data if isinstance(columns, UserList) else columns).tolist()
        by_name = isinstance(columns[0], str)
    return (positions.loc if by_name else positions.iloc)[columns].tolist()


def _factors(step: Any) -> Any:
    """The slope of each column in a listed affine step: 0 if dropped, or one 1 for all of them."""
    kind = type(step)
    if kind is pre.FunctionTransformer and step.func is None:
        return 1
    if kind is pre.StandardScaler:
        return 1 / step.scale_ if step.with_std else 1
    if kind is pre.RobustScaler:
        return 1 / step.scale_ if step.with_scaling else 1
    if kind in (pre.MinMaxScaler, pre.MaxAbsScaler) and not getattr(step, "clip", False):
        return step.scale_ if kind is pre.MinMaxScaler else 1 / step.scale_
    if kind is SimpleImputer and pd.isna(step.missing_values):
        # It changes only missing cells, which never move.
        return 1 if step.keep_empty_features else ~pd.isna(step.statistics_)
    return None


def _unknown(step: Any) -> str:
    clips = " with clip=True" if getattr(step, "clip", False) is True else ""
    return (
        f"The step {type(step).__name__}{clips} is not one of the affine scalers that can be "
        "folded into a certificate. Replace it, or leave its columns out of a feature_scale dict."
    )
