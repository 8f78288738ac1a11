"""The columns in which a fitted model says that it is monotone, and those in which it surely is.

A direction is that of the probability of ``classes_[1]``, or of a regressor's prediction, between
any two values of one column that are not missing.
"""

import contextlib
import copy
import re
from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import preprocessing as pre
from sklearn.feature_selection import SelectorMixin
from sklearn.impute import MissingIndicator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV

from skfairdro._data.containers import (
    as_table,
    column_names,
    indexable,
    keep_columns,
    table_or_none,
    take_rows,
    write_columns,
)
from skfairdro._data.screening import unscreened
from skfairdro._models.net import Sign
from skfairdro._models.paths import ColumnPaths, Paths
from skfairdro._models.stack import ModelStack, Role, library_of, members, overridden, wrapped
from skfairdro._utils.text import quietly
from skfairdro._utils.types import Floats, Indices, LibraryModel
from skfairdro._verify.readers import read_ensemble
from skfairdro._verify.trees.ensemble import Ensemble, Nodes

_BEYOND = 1e300  # a threshold from here on parts only missing values from numbers
_Range = tuple[float, float, bool]  # above the first, up to the second, or perhaps missing
_RISING = (
    *(pre.QuantileTransformer, pre.PowerTransformer, pre.Binarizer),
    *(pre.MinMaxScaler, pre.MaxAbsScaler),
)
_CUT_OFFS = FixedThresholdClassifier, TunedThresholdClassifierCV
# From the worst to the best. A sign that is "broken" was declared, and the trees do not keep it.
_BASES = "broken", "unknown", "assumed", "proved"


class _SignPaths(ColumnPaths):
    """Paths whose factors are right only in their signs, and so lead through more steps."""

    _sparse = False  # whether a step may get sparse rows

    def _stack(self, stack: ModelStack, rows: Any, entering: Paths) -> Paths:
        self._sparse = sparse.issparse(rows)
        return super()._stack(stack, rows, entering)

    def _columns(self, step: LibraryModel, paths: Paths, names: list[Hashable] | None) -> Paths:
        paths = super()._columns(step, paths, names)
        self._sparse |= step.sparse_output_
        return paths

    def _slopes(self, step: LibraryModel) -> Any:
        kind = type(step)
        if kind is pre.QuantileTransformer and self._sparse:  # absent cells stay at zero
            return None if step.ignore_implicit_zeros or step.output_distribution == "normal" else 1
        if kind in _RISING or (kind is pre.KBinsDiscretizer and step.encode == "ordinal"):
            return 1
        if kind is pre.FunctionTransformer and step.func is np.negative and not step.kw_args:
            return -np.ones(step.n_features_in_)
        if kind is MissingIndicator and pd.isna(step.missing_values):
            return np.zeros(step.n_features_in_)
        if isinstance(step, SelectorMixin) and library_of(step) == "sklearn":
            return step.get_support()
        return super()._slopes(step)


class SignReader:
    """Any fitted model, followed through its Pipelines and wrappers from some rows ``X``."""

    def __init__(self, model: object, X: Any) -> None:
        self._rows = take_rows(X := indexable(X), np.arange(min(2, X.shape[0])))
        self._nested = nested = ModelStack.of(model).decider
        self._inputs = nested.inputs(copy.deepcopy(self._rows))  # a step may work in place
        readable = table_or_none(self._inputs) is not None
        inner = wrapped(nested.model) if nested.info.role is Role.FOREIGN and readable else None
        self._inner = None
        with contextlib.suppress(Exception):  # a wrapper may give its model other columns
            self._inner = None if inner is None else SignReader(inner, self._inputs)

    @cached_property
    def declared(self) -> dict[int, int]:
        """The direction that the model's settings give each column, perhaps wrongly.

        Past a step that is not known, a column is found by its name, and taken not to be reversed.
        """
        if not self._own:
            return {}
        names, found = column_names(as_table(self._rows)), {}
        received = column_names(as_table(self._inputs))
        for k, sign in self._own.items():
            if k in self._traced.paths:
                source, factor = self._traced.paths[k]
                found[source] = -sign if factor < 0 else sign
            elif (name := str(received[k]).rpartition("__")[2]) in names:
                found[names.index(name)] = sign
        return found

    @property
    def n_untraced(self) -> int:
        """How many constrained inputs are not known to come from one column of ``X``."""
        inner = 0 if self._inner is None else self._inner.n_untraced
        lost = [k for k in self._own if k not in self._traced.paths]
        traced = {self._traced.paths[k][0] for k in self._own if k not in lost}
        return inner + len(lost) - len(self.declared.keys() - traced)

    def basis(self, position: int, direction: int) -> str:
        """On what it rests that the model moves in ``direction`` with a column: see ``_BASES``."""
        traced = self._traced
        if self._nested.doubt or traced.obstacle(position) or position in traced.encoded:
            return "unknown"
        bases = [
            self._own_basis(k, direction if factor > 0 else -direction)
            for k, (source, factor) in traced.paths.items()
            if source == position and factor
        ]
        return min(bases, key=_BASES.index, default="proved")

    @cached_property
    def _traced(self) -> ColumnPaths:
        return _SignPaths.through(self._nested.steps, self._rows)

    @cached_property
    def _own(self) -> dict[int, int]:
        """The declared direction of each input of the final estimator."""
        if self._inner is not None:
            return self._inner.declared
        if self._nested.info.role is not Role.FOREIGN:
            return {k: sign.direction for k, sign in self._net_signs.items()}
        model = self._nested.model
        if len(getattr(model, "classes_", ())) > 2 or table_or_none(self._inputs) is None:
            return {}
        if hasattr(model, "named_estimators_"):  # a vote or a stack, whose members get all inputs
            each = (SignReader(member, self._inputs).declared for member in members(model))
            return dict(ChainMap(*each))
        signs = _settings(model, column_names(as_table(self._inputs)))
        return {k: int(sign) for k, sign in enumerate(signs) if sign in (1, -1)}

    def _own_basis(self, k: int, direction: int) -> str:
        if self._inner is not None:
            model = self._nested.model
            same_scores = type(model) in _CUT_OFFS and not overridden(model)
            basis = self._inner.basis(k, direction)
            return basis if same_scores or basis == "broken" else "unknown"
        if self._nested.info.role is not Role.FOREIGN:
            sign = self._net_signs.get(k)
            return sign.basis if sign and sign.basis and sign.direction == direction else "unknown"
        if (ensemble := self._ensemble) is None:
            return "unknown"
        # LightGBM's "advanced" method breaks its constraints, so does a loss that sets the leaves
        # after the splits, and a zero may be read as missing.
        if ensemble.blank is None and _never_falls(self._nodes, direction * self._nodes.values, k):
            return "proved"
        return "broken" if self._own.get(k) == direction else "unknown"

    @cached_property
    def _net_signs(self) -> dict[int, Sign]:
        info = self._nested.info
        net, result = info.net, info.result
        if net is None or info.role is Role.SMOOTHING or not net.signs:
            return {}
        if result and result.fingerprint != net.fingerprint():
            return {}
        where = net.encoder.locate(as_table(self._inputs))
        return {where[j]: sign for j, sign in net.signs.items()}

    @cached_property
    def _ensemble(self) -> Ensemble | None:
        try:
            ensemble = read_ensemble(self._nested.model, self._inputs, True)
        except Exception:  # the readers refuse what they do not know, and so may the library
            return None
        return ensemble if ensemble is not None and len(ensemble.offset) == 1 else None

    @cached_property
    def _nodes(self) -> Nodes:
        assert self._ensemble is not None
        return Nodes(self._ensemble.trees)


def swept_scores(
    score: Callable[[Any], Floats], X: Any, position: int, starts: Indices, donors: Indices
) -> Floats:
    """A row of scores for each of the rows ``starts``, as one cell takes those of ``donors``."""
    cells = take_rows(keep_columns(X, [position]), np.tile(donors, len(starts)))
    tried = write_columns(take_rows(X, starts.repeat(len(donors))), [position], cells)
    with unscreened(), quietly(), np.errstate(all="ignore"):
        return score(tried).reshape(len(starts), -1)


def _settings(model: LibraryModel, names: list[Any]) -> list[Any]:
    """The sign of each input, as a model was asked for it.

    LightGBM and XGBoost take many spellings, so theirs are read from what the booster made of them.
    """
    if hasattr(booster := getattr(model, "booster_", None), "model_to_string"):
        pattern, text = r"\nmonotone_constraints=(.*)", booster.model_to_string(num_iteration=1)  # type: ignore[union-attr]
    elif hasattr(model, "get_booster"):
        pattern, text = r'"monotone_constraints":"(.*?)"', model.get_booster().save_config()
    else:
        given: Any = getattr(model, "monotonic_cst", None)
        with contextlib.suppress(AttributeError):  # CatBoost's are only among its parameters
            given = model.get_params().get("monotone_constraints") if given is None else given
        if isinstance(given, str):  # "(1,0,-1)" or "income:1,2:-1"
            pairs = re.findall(r"(?:([^(,:]+):)?\s*(-?\d)", given)
            given = {key.strip() or k: int(sign) for k, (key, sign) in enumerate(pairs)}
        if isinstance(given, Mapping):
            signs = {str(key): sign for key, sign in given.items()}
            return [signs.get(str(name), signs.get(str(k), 0)) for k, name in enumerate(names)]
        return list(given) if np.shape(given) == (len(names),) else []
    found = re.search(pattern, text)
    return list(map(int, re.findall(r"-?\d+", found[1])))[: len(names)] if found else []


def _never_falls(nodes: Nodes, values: Floats, column: int) -> bool:
    """Whether no row can pass from a leaf to one of lower value as ``column`` alone rises.

    The two sides of each split on the column are descended together, within the ranges of the
    other columns that lead there, until all the leaves of one are below all those of the other.
    """
    tests, inner = nodes.tests, np.flatnonzero(nodes.test >= 0)
    splits = inner[tests.used[tests.feature[nodes.test[inner]]] == column]
    if (tests.group[nodes.test[splits]] >= 0).any():  # it is read as categories
        return False
    most, least = nodes.beneath(values, np.maximum), nodes.beneath(values, np.minimum)
    sides = nodes.children[splits[tests.threshold[nodes.test[splits]] < _BEYOND]]
    pending: list[tuple[list[int], dict[int, _Range]]] = [
        (pair, {}) for pair in sides[most[sides[:, 0]] > least[sides[:, 1]]].tolist()
    ]
    while pending:
        pair, ranges = pending.pop()
        if most[pair[0]] <= least[pair[1]]:
            continue
        side = int(nodes.test[pair[0]] < 0)
        if (test := nodes.test[pair[side]]) < 0:
            return False
        feature, cut = tests.used[tests.feature[test]], tests.threshold[test]
        low, high, missing = ranges.get(feature, (-np.inf, _BEYOND, feature != column))
        left = bool(tests.missing_left[test])
        parts = (low, min(high, cut), missing and left), (max(low, cut), high, missing and not left)
        for child, part in zip(nodes.children[pair[side]], parts, strict=True):
            below = [child, pair[1]] if side == 0 else [pair[0], child]
            if tests.group[test] >= 0:  # any category may go either way
                pending.append((below, ranges))
            elif part[0] < part[1] or part[2]:
                pending.append((below, ranges if feature == column else ranges | {feature: part}))
    return True
