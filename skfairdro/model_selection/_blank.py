"""An estimator that does without some columns, and still takes the whole table.

The columns are not removed but given one value. So every other column keeps its name and its
position, on which a Pipeline's steps, monotone constraints and lists of categories rely.
"""

from collections.abc import Hashable
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.pipeline import Pipeline, make_pipeline

from skfairdro._data.columns import distinct, holds_numbers
from skfairdro._data.containers import (
    as_container,
    as_table,
    column_at,
    column_names,
    container_of,
    indexable,
    is_frame,
    keep_columns,
    positions_of,
    sensitive_positions,
    take_rows,
    write_columns,
    write_levels,
)
from skfairdro._estimator.cloning import seeded_clone
from skfairdro._models.stack import ModelStack
from skfairdro._utils.types import LibraryModel

# The parameters of scikit-learn, LightGBM, XGBoost and CatBoost that may count inputs by position.
_POSITIONAL = """monotonic_cst monotone_constraints interaction_cst interaction_constraints
    categorical_features categorical_feature cat_features feature_types feature_weights"""


class BlankColumns(TransformerMixin, BaseEstimator):
    """Gives each of some ``columns`` its median or its commonest level, in every row.

    With ``shuffle``, the training rows get each other's values instead. That tells a model as
    little, and an encoder still finds every level.
    """

    def __init__(self, columns: list[Hashable], shuffle: bool = False) -> None:
        self.columns = columns
        self.shuffle = shuffle

    def fit(self, X: Any, y: Any = None) -> Self:
        X, table = indexable(X), as_table(X)
        self.container_, self.names_ = container_of(X), column_names(table)
        columns = [column_at(table, j) for j in self._positions(X)]
        self.cells_ = [(_typical(column), str(column.dtype)) for column in columns]
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        if not self.fit(X).shuffle:
            return self.transform(X)
        X = indexable(X)
        positions, rows = self._positions(X), np.random.default_rng(0).permutation(X.shape[0])
        mixed = write_columns(X, positions, take_rows(keep_columns(X, positions), rows))
        return mixed.set_axis(X.index) if isinstance(X, pd.DataFrame) else mixed

    def transform(self, X: Any) -> Any:
        if container_of(X := indexable(X)) != self.container_:
            X = as_container(X, self.container_, self.names_)
        for j, cell in zip(self._positions(X), self.cells_, strict=True):
            X = _filled(X, j, *cell)
        return X

    def _positions(self, X: Any) -> list[int]:
        return positions_of(self.columns, column_names(as_table(X)), "columns", "")


def _typical(column: Any) -> Any:
    """The median or the commonest level, as a plain value; NaN if every cell is missing."""
    codes, values = distinct(column)
    if not values:
        return np.nan
    counts = np.bincount(codes[codes >= 0])
    if not holds_numbers(column):
        return values[counts.argmax()]
    order = np.argsort(values)
    return values[order[counts[order].cumsum().searchsorted(counts.sum() / 2)]]


def _filled(X: Any, position: int, value: Any, dtype: Any) -> Any:
    """A copy of ``X`` with ``value`` all down one column, which had ``dtype`` at fit."""
    if isinstance(X, pd.DataFrame):
        if dtype == "category":  # the other levels stay, as a model may record them
            levels = X.iloc[:, position].astype(dtype).cat.categories
            dtype = pd.CategoricalDtype(
                levels if value in levels or pd.isna(value) else [*levels, value]
            )
        X = X.copy()
        X.isetitem(position, pd.Series(value, X.index).astype(dtype))
        return X
    if is_frame(X):
        return write_levels(X, position, np.zeros(X.shape[0], np.intp), [value])
    values = np.full((X.shape[0], 1), value, np.result_type(X.dtype, dtype))
    return write_columns(X, [position], sparse.csr_array(values) if sparse.issparse(X) else values)


def withhold(X: Any, columns: Any) -> Any:
    """``X`` without a model's ``sensitive_columns``, as the estimator that it corrects gets it."""
    withheld = sensitive_positions(X := indexable(X), columns, fitted=True)
    return keep_columns(X, [j for j in range(X.shape[1]) if j not in withheld])


def without(estimator: LibraryModel, columns: list[Hashable], X: Any, y: Any) -> Pipeline:
    """An unfitted copy of ``estimator`` that does without ``columns``, for a fit on these rows."""
    shuffle = _would_shift(estimator, BlankColumns(columns).fit_transform(X), X, y)
    blank = BlankColumns(columns, shuffle)
    return Pipeline([("blank", blank), ("model", seeded_clone(estimator, None))])


def _would_shift(estimator: LibraryModel, blank: Any, X: Any, y: Any) -> bool:
    """Whether the ``blank`` rows give fewer inputs to a model that counts them, as one-hot does."""
    last = ModelStack.of(estimator, fitted=False)[-1]
    parameters = last.model.get_params()
    given = (parameters.get(name) for name in _POSITIONAL.split())
    if not last.steps or all(
        value is None or str(value) in ("from_dtype", "auto") for value in given
    ):
        return False
    steps = seeded_clone(make_pipeline(*last.steps), None)
    return steps.fit_transform(blank, y).shape[1] != steps.fit_transform(X, y).shape[1]
