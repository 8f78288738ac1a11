"""Rows and columns of the containers that users hold."""

import reprlib
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse


def count_rows(container: Any, name: str) -> int:
    """The number of rows of an array, frame, list or dictionary of columns."""
    if isinstance(container, Mapping) and not sparse.issparse(container) and container:
        return count_rows(next(iter(container.values())), name)
    if hasattr(container, "__array__") and not hasattr(container, "__len__"):
        container = np.asarray(container)
    shape = getattr(container, "shape", None)
    if shape:
        return int(shape[0])
    if shape is None and hasattr(container, "__len__") and not isinstance(container, str | set):
        return len(container)
    advice = " To name columns of X, use sensitive_columns." if isinstance(container, str) else ""
    raise ValueError(
        f"{name} must hold one entry for each row; got {reprlib.repr(container)}.{advice}"
    )


def check_aligned(**containers: Any) -> None:
    """Refuse containers of different lengths, or pandas objects whose indexes differ.

    Rows are always matched by position, so indexes that differ are a sign that one container
    was shuffled or filtered without the others. Arguments that are ``None`` are skipped.
    """
    given = {name: value for name, value in containers.items() if value is not None}
    lengths = {name: count_rows(value, name) for name, value in given.items()}
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
        raise ValueError(
            f"Found inconsistent numbers of samples: {found}. Pass one entry for each row, "
            "and split or filter them all together."
        )
    indexed = [(k, v.index) for k, v in given.items() if isinstance(v, pd.Series | pd.DataFrame)]
    for name, index in indexed[1:]:
        first, reference = indexed[0]
        if not (index.equals(reference) or index.astype(object).equals(reference.astype(object))):
            raise ValueError(
                f"{first} and {name} have different pandas indexes, and rows are matched by "
                f"position. Align them with {name}.loc[{first}.index], or pass "
                f"{name}.to_numpy() if the rows are already in the same order."
            )


def take_rows(container: Any, rows: Any) -> Any:
    """Some rows, by position, in the same kind of container; None stays None."""
    if container is None:
        return None
    if isinstance(container, list | tuple):
        return [container[row] for row in rows]
    if sparse.issparse(container):
        return container.tocsr()[rows]
    if isinstance(container, Mapping):
        return {name: take_rows(column, rows) for name, column in container.items()}
    if hasattr(container, "to_pylist"):
        return container.take(rows)
    return getattr(container, "iloc", container)[rows]


def column_positions(X: Any, columns: Any) -> list[int]:
    """Where ``sensitive_columns`` stand in ``X``. Text is a name; an integer is a position."""
    names = list(getattr(X, "column_names" if _is_arrow(X) else "columns", []))
    shape = X.shape if hasattr(X, "shape") else np.asarray(X[:1], dtype=object).shape
    if len(shape) != 2:
        raise ValueError(f"sensitive_columns needs a two-dimensional X; got shape {shape}.")
    positions: list[int] = []
    for column in [columns] if np.isscalar(columns) else columns:
        if isinstance(column, Integral) and not isinstance(column, bool):
            if not -shape[1] <= int(column) < shape[1]:
                raise ValueError(
                    f"sensitive_columns holds the position {column}, but X has {shape[1]} columns."
                )
            positions.append(int(column) % shape[1])
        elif column in names:
            positions.extend(i for i, name in enumerate(names) if name == column)
        else:
            held = f"its columns are {reprlib.repr(names)}" if names else "it has no column names"
            raise ValueError(
                f"sensitive_columns names {column!r}, which is not in X: {held}. Give names or "
                "positions of the columns that reach the model; in a Pipeline, "
                "set_output(transform='pandas') keeps the names."
            )
    if not positions:
        raise ValueError("sensitive_columns is empty; name at least one column, or pass None.")
    return list(dict.fromkeys(positions))


def take_columns(X: Any, columns: Any) -> Any:
    """The ``sensitive_columns`` of ``X``, in a container that ``encode_groups`` reads."""
    positions = column_positions(X, columns)
    if isinstance(X, pd.DataFrame):
        return X.iloc[:, positions]
    if sparse.issparse(X):
        return X.tocsr()[:, positions].toarray()
    if _is_arrow(X):
        return X.select(positions)
    if not hasattr(X, "shape"):
        X = np.asarray(X, dtype=object)
    return X[:, positions]


def _is_arrow(X: Any) -> bool:
    return not isinstance(X, pd.DataFrame) and hasattr(X, "column_names")
