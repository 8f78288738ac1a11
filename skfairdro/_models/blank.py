"""Steps by which an estimator does without some columns, and still takes the whole table.

A blank column is not removed but given one value. So every other column keeps its name and its
position, on which a Pipeline's steps, monotone constraints and lists of categories rely.
"""

from collections.abc import Hashable
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin

from skfairdro._data.columns import distinct, holds_numbers
from skfairdro._data.containers import (
    as_container,
    as_table,
    check_names,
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
        self.positions_ = positions_of(self.columns, self.names_, "columns", "")
        columns = [column_at(table, j) for j in self.positions_]
        self.cells_ = [(_typical(column), str(column.dtype)) for column in columns]
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        if not self.fit(X).shuffle:
            return self.transform(X)
        X = indexable(X)
        positions, rows = self.positions_, np.random.default_rng(0).permutation(X.shape[0])
        mixed = write_columns(X, positions, take_rows(keep_columns(X, positions), rows))
        return mixed.set_axis(X.index) if isinstance(X, pd.DataFrame) else mixed

    def transform(self, X: Any) -> Any:
        if container_of(X := indexable(X)) != self.container_:
            X = as_container(X, self.container_, self.names_)
        check_names(column_names(as_table(X)), self.names_)
        for j, cell in zip(self.positions_, self.cells_, strict=True):
            X = _filled(X, j, *cell)
        return X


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


class WithholdColumns(TransformerMixin, BaseEstimator):
    """Removes the ``sensitive_columns``, which an estimator under a correction never gets."""

    def __init__(self, columns: Any) -> None:
        self.columns = columns

    def fit(self, X: Any, y: Any = None) -> Self:
        withheld = sensitive_positions(X, self.columns, fitted=True)
        self.names_ = column_names(as_table(X))
        self.kept_ = np.array([j not in withheld for j in range(len(self.names_))])
        return self

    def transform(self, X: Any) -> Any:
        if is_frame(X) and isinstance(self.names_[0], str):
            check_names(column_names(as_table(X)), self.names_)
        return keep_columns(indexable(X), np.flatnonzero(self.kept_).tolist())
