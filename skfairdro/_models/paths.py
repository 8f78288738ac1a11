"""How each column of X reaches a fitted model, and which ones it reads as categories."""

import copy
from collections import UserList
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn import preprocessing as pre
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import VotingClassifier, VotingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline

from skfairdro._data.columns import (
    distinct,
    non_numeric,
    refuse_indexes,
    saved_indexes,
)
from skfairdro._data.containers import (
    as_table,
    column_at,
    column_names,
    count_rows,
    indexable,
    is_from_dtype,
    listed_categoricals,
    take_rows,
)
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._models.blank import BlankColumns, WithholdColumns
from skfairdro._models.probe import check_columns
from skfairdro._models.stack import ModelStack, NestedModel, library_of, members, overridden
from skfairdro._utils.types import LibraryModel, Model

_MANY_LEVELS = 100
_ENCODERS = (pre.OneHotEncoder, pre.OrdinalEncoder, pre.TargetEncoder)

# For each column of a step's input that is a function of one column of X: which, and how steeply.
# The slope is NaN past a step that is not affine.
Paths = dict[int, tuple[int, float]]
Step = LibraryModel | str | None


@dataclass
class ColumnPaths:
    """What becomes of the columns of X, each known by its position.

    ``paths`` lead to the inputs of the model that decides; for a net of ours, to its numeric ones.
    """

    paths: Paths = field(default_factory=dict)
    encoded: set[int] = field(default_factory=set)  # read as categories, so never moved
    blocked: dict[int, str] = field(default_factory=dict)  # pass an unknown step, and why
    mixed: dict[int, str] = field(default_factory=dict)  # their codes pass one, and why
    reaching: set[int] = field(default_factory=set)  # arrive at some model as numbers
    _log: list[int | str] = field(default_factory=list)  # columns encoded, and unknown steps met

    @classmethod
    def trace(cls, stack: ModelStack, X: Any) -> "ColumnPaths":
        """Follow the columns of ``X`` through every model of a stack."""
        rows = take_rows(indexable(X), np.arange(min(2, count_rows(X, "X"))))
        traced = cls()
        traced.paths = traced._stack(stack, rows, {j: (j, 1.0) for j in range(rows.shape[1])})
        return traced

    @classmethod
    def through(cls, steps: tuple[LibraryModel, ...], X: Any) -> "ColumnPaths":
        """Follow the columns of ``X`` through some steps alone."""
        return cls.trace(ModelStack([replace(ModelStack.of(None).outer, steps=steps)]), X)

    def is_dropped(self, position: int) -> bool:
        """Whether a column is known to reach no model."""
        return not any(position in each for each in (self.reaching, self.encoded, self.blocked))

    def obstacle(self, position: int) -> str | None:
        """Why the inputs that a column moves may not be functions of that column alone."""
        return self.blocked.get(position) or self.mixed.get(position)

    def _stack(self, stack: ModelStack, rows: Any, entering: Paths) -> Paths:
        result, names = Paths(), column_names(as_table(rows))
        for nested in stack:
            paths = self._chain(nested.steps, entering, names)
            inputs = nested.inputs(copy.deepcopy(rows))  # a step may work in place
            library = library_of(nested.model)
            # A vote only passes its columns on. A wrapper of another library may read them too.
            votes = type(nested.model) in (VotingClassifier, VotingRegressor)
            votes = votes and len(members(nested.model)) == len(nested.model.estimators_)
            if (nested is stack[-1] and not votes) or library not in ("sklearn", "skfairdro"):
                self.reaching.update(source for source, _ in paths.values())
            paths = self._model(nested, inputs, paths)
            result = paths if nested is stack.decider else result
        return result

    def _model(self, nested: NestedModel, rows: Any, paths: Paths) -> Paths:
        """Note the columns that one model, or a member of an ensemble, takes for categories."""
        model, net = nested.model, nested.info.net
        if net is not None and nested.info.inner is None:
            where = net.encoder.locate(as_table(rows))
            inputs = {where[j]: k for k, j in enumerate(net.encoder.numeric)}
            self.encoded |= {source for j, (source, _) in paths.items() if j not in inputs}
            if net.incumbent is not None:
                return {}  # a column also reaches the logits through the incumbent
            return {
                inputs[j]: (source, factor / net.encoder.scale[inputs[j]])
                for j, (source, factor) in paths.items()
                if j in inputs
            }
        width = np.shape(rows)[1:]
        for member in [model, *members(model)]:
            if (getattr(member, "n_features_in_", None),) not in (width, (None,)):
                continue  # it reads some of the columns, as under feature selection
            if member is not model:
                self._stack(ModelStack.of(member), rows, paths)
            elif not is_from_dtype(declared := getattr(model, "categorical_features", None)):
                names = column_names(as_table(rows))
                names = names if isinstance(names[0], str) else list(range(len(names)))
                listed = listed_categoricals(declared, names)
                self.encoded |= {paths[j][0] for j in listed if j in paths}
        return paths

    def _chain(self, steps: Sequence[Step], paths: Paths, names: list[Hashable] | None) -> Paths:
        entering, first = {source for source, _ in paths.values()}, len(self._log)
        for step in steps:
            if step is None or isinstance(step, str):  # "passthrough"
                continue
            if isinstance(step, _ENCODERS):
                self.encoded |= entering & self.blocked.keys()
            before = len(self._log)
            paths, names = self._step(step, paths, names), names if _keeps_order(step) else None
            for why in (entry for entry in self._log[before:] if isinstance(entry, str)):
                coded = (entry for entry in self._log[first:before] if not isinstance(entry, str))
                self.mixed = dict.fromkeys(coded, why) | self.mixed
        return paths

    def _step(self, step: LibraryModel, paths: Paths, names: list[Hashable] | None) -> Paths:
        sources = [source for source, _ in paths.values()]
        if isinstance(step, _ENCODERS):
            self.encoded.update(sources)
            self._log += sources
            if type(step) not in _ENCODERS or overridden(step):
                self.mixed |= dict.fromkeys(sources, _unknown(step))
            return {}
        if type(step) is BlankColumns and not overridden(step):
            return {k: path for k, path in paths.items() if k not in step.positions_}
        exact = type(step) in (Pipeline, FrozenEstimator, ColumnTransformer)
        factors = None if exact else self._slopes(step)
        if why := overridden(step) or (None if exact or factors is not None else _unknown(step)):
            self.blocked = dict.fromkeys(sources, why) | self.blocked
            self._log.append(why)
        if isinstance(step, Pipeline):
            return self._chain([inner for _, inner in step.steps], paths, names)
        if isinstance(step, FrozenEstimator):
            return self._step(step.estimator, paths, names)
        if isinstance(step, ColumnTransformer):
            return self._columns(step, paths, names)
        if factors is None:
            return _by_name(step, paths)
        if np.ndim(factors) == 0:
            return paths
        kept = [j for j, factor in enumerate(factors) if factor]
        return {
            out: (paths[j][0], paths[j][1] * float(factors[j]))
            for out, j in enumerate(kept)
            if j in paths
        }

    def _slopes(self, step: LibraryModel) -> Any:
        return _factors(step)

    def _columns(self, step: LibraryModel, paths: Paths, names: list[Hashable] | None) -> Paths:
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


def type_columns(model: Model, X: Any, categorical_features: Any = "from_dtype") -> ColumnEncoder:
    """Type the columns of ``X`` for ``model``. Only numbers that it reads as numbers can move."""
    check_columns(model, X)
    stack, table = ModelStack.of(model), as_table(X)
    net = stack.decider.info.net
    if net is not None and not stack.decider.steps and is_from_dtype(categorical_features):
        return net.encoder
    names = column_names(table)
    traced = ColumnPaths.trace(stack, X)
    listed = listed_categoricals(categorical_features, names)
    fixed = {*traced.encoded, *listed, *non_numeric(table)}
    # Identifiers, dates and free text are the model's business: they are not even read. Nor are
    # levels that it drops, or that a step which we do not know may drop.
    unread = [
        j
        for j in sorted(fixed)
        if traced.is_dropped(j)
        or (j in traced.blocked and j not in traced.encoded)
        or len(distinct(column_at(table, j))[1]) > _MANY_LEVELS
    ]
    mask = [j in fixed for j in range(len(names))]
    encoder = ColumnEncoder.fit(X, mask, standardize=False, withheld=unread[: len(names) - 1])
    # Either may be somebody's cell. The spread only serves a warning.
    spread = np.array([float(f"{value:.2g}") for value in encoder.spread])
    return replace(encoder, median=np.zeros_like(spread), spread=spread, respells=False)


def refuse_read_index(model: Model, X: Any) -> None:
    """Refuse a model that we have just fitted on ``X``, if a saved row index reaches it."""
    if indexes := saved_indexes(table := as_table(X), []):
        traced = ColumnPaths.trace(ModelStack.of(model), X)
        # A step that we do not know may be there to drop it.
        refuse_indexes(table, [j for j in indexes if j in traced.reaching or j in traced.encoded])


def _keeps_order(step: Step) -> bool:
    """Whether a step hands on a frame's columns as they come, perhaps not in the order of fit."""
    if isinstance(step, Pipeline):
        return all(_keeps_order(inner) for _, inner in step.steps)
    if isinstance(step, FrozenEstimator):
        return _keeps_order(step.estimator)
    if isinstance(step, pre.FunctionTransformer):
        return step.func in (None, np.negative) and step.feature_names_out in (None, "one-to-one")
    return step is None or isinstance(step, str)


def _by_name(step: LibraryModel, paths: Paths) -> Paths:
    """The paths through a step that is not affine, for the columns whose names it keeps."""
    try:
        names = getattr(step, "feature_names_in_", [f"x{j}" for j in range(step.n_features_in_)])
        kept = pd.Index(names).get_indexer(step.get_feature_names_out())
    except (AttributeError, ValueError):
        return {}
    return {out: (paths[j][0], np.nan) for out, j in enumerate(kept.tolist()) if j in paths}


def _select(positions: pd.Series, columns: Any) -> list[int]:
    """The positions that a ``ColumnTransformer`` takes for one entry."""
    if isinstance(columns, slice):
        by_name = isinstance(columns.start, str) or isinstance(columns.stop, str)
    else:
        # scikit-learn 1.6 keeps the remainder in a list that warns when it is read.
        columns = np.atleast_1d(columns.data if isinstance(columns, UserList) else columns).tolist()
        by_name = isinstance(columns[0], str)
    return (positions.loc if by_name else positions.iloc)[columns].tolist()


def _factors(step: LibraryModel) -> Any:
    """The slope of each column in a listed affine step: 0 if dropped, or one 1 for all of them."""
    kind = type(step)
    if kind is pre.FunctionTransformer and step.func is None:
        return 1
    if kind is WithholdColumns:
        return step.kept_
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


def _unknown(step: LibraryModel) -> str:
    clips = " with clip=True" if getattr(step, "clip", False) is True else ""
    return (
        f"The step {type(step).__name__}{clips} is not one of the affine scalers that can be "
        "folded into a certificate. Replace it, or leave its columns out of a feature_scale dict."
    )
