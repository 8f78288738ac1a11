"""Which columns a foreign classifier reads as numbers, so that noise may move them."""

from typing import Any

import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, TargetEncoder

from skfairdro._data.columns import (
    as_table,
    column_at,
    column_names,
    listed_categoricals,
    positions_of,
)
from skfairdro._data.encoder import ColumnEncoder

_MANY_LEVELS = 100
_NOT_NUMBERS = {"string", "bytes", "categorical", "date", "datetime", "datetime64", "timedelta64"}


def type_columns(estimator: Any, X: Any, categorical_features: Any) -> ColumnEncoder:
    """Type the columns of ``X``. Only numbers that ``estimator`` reads as numbers can move."""
    table = as_table(X)
    names = column_names(table)
    fixed = set(_encoded_positions(estimator, table, list(range(len(names)))))
    fixed.update(listed_categoricals(categorical_features, names))
    if isinstance(table, pd.DataFrame) or table.dtype.kind not in "biuf":
        kinds = (pd.api.types.infer_dtype(column_at(table, j)) for j in range(len(names)))
        fixed.update(j for j, kind in enumerate(kinds) if kind in _NOT_NUMBERS)
    # Identifiers, dates and free text are the estimator's business: they are not even read.
    unread = [j for j in fixed if len(pd.unique(column_at(table, j))) > _MANY_LEVELS]
    mask = [j in fixed for j in range(len(names))]
    return ColumnEncoder.fit(table, mask, standardize=False, withheld=unread[: len(names) - 1])


def _encoded_positions(model: Any, table: Any, positions: list[int]) -> list[int]:
    """Those of ``positions`` that ``model`` takes for category codes, as far as can be seen."""
    if getattr(model, "estimator", None) is not None:  # frozen, a search, a calibration
        return _encoded_positions(model.estimator, table, positions)
    if isinstance(model, OneHotEncoder | OrdinalEncoder | TargetEncoder):
        return positions
    if isinstance(model, Pipeline):
        steps = [step for _, step in model.steps if "Imputer" not in type(step).__name__]
        return _encoded_positions(steps[0], table, positions) if steps else []
    if isinstance(model, ColumnTransformer):
        part = table.iloc[:, positions] if isinstance(table, pd.DataFrame) else table[:, positions]
        found = []
        for _, step, columns in model.transformers:
            chosen = [positions[j] for j in _selected(part, columns)]
            found += _encoded_positions(step, table, chosen)
        return found
    declared = getattr(model, "categorical_features", None)
    if declared is None or isinstance(declared, str):
        return []
    names = [column_names(table)[j] for j in positions]
    return [positions[j] for j in positions_of(declared, names, "categorical_features")]


def _selected(table: Any, columns: Any) -> list[int]:
    """The positions that a ``ColumnTransformer`` reads for one of its steps."""
    names = column_names(table)
    columns = columns(table) if callable(columns) else columns
    if not isinstance(columns, slice):
        return positions_of(columns, names, "The ColumnTransformer")
    by_name = isinstance(columns.start, str) or isinstance(columns.stop, str)
    every = pd.Series(range(len(names)), index=names)
    return (every.loc[columns] if by_name else every.iloc[columns]).tolist()
