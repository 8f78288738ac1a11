"""From the columns that a parameter names to their positions."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from skfairdro._data.containers import as_table, column_names, take_columns
from skfairdro._utils.text import some
from skfairdro._utils.validation import integer


def positions_of(columns: Any, names: Sequence[Hashable], argument: str) -> list[int]:
    """The positions of ``columns``: labels, positions or a mask. A label goes before a position."""
    columns = _listed(columns)
    if len(columns) == len(names) and all(isinstance(c, bool | np.bool_) for c in columns):
        return np.flatnonzero(columns).tolist()
    labelled: dict[Hashable, list[int]] = {}
    for position, name in enumerate(names if columns else ()):
        labelled.setdefault(name, []).append(position)
    positions = []
    for column in columns:
        if isinstance(column, Hashable) and column in labelled:
            positions += labelled[column]
        elif _is_position(column, names):
            positions.append(int(column) % len(names))
        else:
            raise ValueError(
                f"{argument} names {column!r}, which is not a column of X. Its columns are "
                f"{some(map(repr, names), most=20)}. In a Pipeline, name the columns that reach "
                "the model; set_output(transform='pandas') keeps their names."
            )
    return list(dict.fromkeys(positions))


def _listed(columns: Any) -> list[Any]:
    single = isinstance(columns, str) or not isinstance(columns, Iterable)
    return [columns] if single else list(columns)


def _is_position(column: Any, names: Sequence[Hashable]) -> bool:
    return integer(-len(names)).accepts(column) and column < len(names)


def is_from_dtype(categorical_features: Any) -> bool:
    """Whether ``categorical_features`` leaves the choice to the columns' dtypes."""
    if isinstance(categorical_features, str):
        return categorical_features == "from_dtype"
    return categorical_features is None


def listed_categoricals(categorical_features: Any, names: list[Hashable]) -> list[int]:
    """The positions that ``categorical_features`` adds to those of the dtypes."""
    if is_from_dtype(categorical_features):
        return []
    return positions_of(categorical_features, names, "categorical_features")


def sensitive_positions(X: Any, columns: Any, fitted: bool = False) -> list[int]:
    """Where ``sensitive_columns`` stand in ``X``.

    An integer that labels one column and is the position of another is refused, as a bound on the
    wrong column would pass unnoticed. For a model that is already ``fitted`` it is a position.
    """
    names, columns = column_names(as_table(X)), _listed(columns)
    if not columns:
        raise ValueError("sensitive_columns is empty; name at least one column, or pass None.")
    for index, column in enumerate(columns):
        if _is_position(column, names) and names[column] != column and column in names:
            if not fitted:
                raise ValueError(
                    f"sensitive_columns is ambiguous: {column} is the label of one column of X, "
                    f"and the position of column {names[column]!r}. Give the columns text names, "
                    "for example with X.rename(columns=str)."
                )
            columns[index] = names[column]
    return positions_of(columns, names, "sensitive_columns")


def sensitive_table(X: Any, columns: Any, fitted: bool = False) -> Any:
    """The ``sensitive_columns`` of ``X``, in a container that ``encode_groups`` reads."""
    table = as_table(X)
    return take_columns(table, sensitive_positions(table, columns, fitted))
