"""Reading and writing the containers that users hold, and finding the columns that they name.

Nothing else tells containers apart. A *table* is any of them as a pandas frame, a 2-d array or a
CSR matrix. narwhals reads and writes the frames of other libraries, such as polars and Arrow.
"""

import reprlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from narwhals.dependencies import is_into_dataframe, is_into_series
from scipy import sparse
from sklearn.utils import check_array

from skfairdro._utils.text import some
from skfairdro._utils.types import Indices, Mask
from skfairdro._utils.validation import integer

_AFTER_STEPS = (
    " In a Pipeline, name the columns that reach the model; set_output(transform='pandas') keeps "
    "their names."
)


def other_frame(X: Any) -> nw.DataFrame[Any] | None:
    """``X`` through narwhals, if it is a frame of another library than pandas."""
    if isinstance(X, pd.DataFrame | np.ndarray) or not is_into_dataframe(X):
        return None
    return nw.from_native(X, eager_only=True)


def is_frame(X: Any) -> bool:
    """Whether ``X`` is a frame of any library."""
    return isinstance(X, pd.DataFrame) or other_frame(X) is not None


def as_table(X: Any, min_rows: int = 1) -> Any:
    """``X`` as a pandas frame, a 2-d array or a CSR matrix, with at least one column."""
    if (frame := other_frame(X)) is not None:
        X = pd.DataFrame({column.name: _as_pandas(column) for column in frame.iter_columns()})
    if isinstance(X, pd.DataFrame):
        if len(X) < min_rows or not X.shape[1]:
            raise ValueError(f"X has shape {X.shape}; it needs at least one row and one column.")
        return in_native_order(X)
    if isinstance(X, list | tuple):
        X = np.asarray(X, dtype=object)  # numbers stay numbers beside text
    X = check_array(
        X,
        accept_sparse="csr",
        dtype=None,
        ensure_all_finite=False,
        ensure_min_samples=min_rows,
        input_name="X",
    )
    return sparse.csr_array(X, dtype=np.float64) if sparse.issparse(X) else in_native_order(X)


def table_or_none(X: Any) -> Any:
    """``as_table(X)``, or None for rows that only a model can read, such as texts or images."""
    try:
        return as_table(X)
    except (TypeError, ValueError):
        return None


def _as_pandas(column: Any) -> Any:
    if column.dtype in (nw.Categorical, nw.Enum):
        # Arrow's conversion gives a null the value of another cell.
        values = pd.Categorical(column.to_numpy())
        values[column.is_null().to_numpy()] = np.nan
        return values
    if column.dtype.is_integer() and column.null_count():  # floats would merge large integers
        return pd.arrays.IntegerArray(column.fill_null(0).to_numpy(), column.is_null().to_numpy())
    return column.to_numpy()


def as_column(values: Any) -> Any:
    """A series of another library as a pandas array; anything else as it is."""
    if isinstance(values, pd.Series) or not is_into_series(values):
        return values
    return _as_pandas(nw.from_native(values, series_only=True))


def in_native_order(values: Any) -> Any:
    """An array, series or frame in this machine's byte order, as pandas and torch need."""
    if isinstance(values, pd.DataFrame):
        dtypes = values.dtypes.tolist()
        swapped = [j for j, dtype in enumerate(dtypes) if _is_swapped(dtype)]
        values = values.copy() if swapped else values
        for j in swapped:
            values.isetitem(j, in_native_order(values.iloc[:, j].to_numpy()))
    elif _is_swapped(getattr(values, "dtype", None)):
        values = values.astype(values.dtype.newbyteorder("="))
    return values


def _is_swapped(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and not dtype.isnative


def indexable(X: Any) -> Any:
    """``X`` itself if its rows and columns can be taken, or else as a table."""
    if sparse.issparse(X):
        return X.tocsr()
    if isinstance(X, list | tuple) and (numbers := np.asarray(X)).dtype.kind in "biuf":
        return as_table(numbers)  # as a model would read them
    return as_table(X) if other_frame(X) is None else X


def container_of(X: Any) -> str:
    """``"sparse"``, ``"array"``, or the library of a frame, such as ``"pandas"``."""
    if (frame := other_frame(X)) is not None:
        return str(frame.implementation)
    return "pandas" if isinstance(X, pd.DataFrame) else "sparse" if sparse.issparse(X) else "array"


def as_container(X: Any, container: str, names: Sequence[Hashable]) -> Any:
    """``X`` as the ``container`` that a model was fitted on, whose columns had ``names``."""
    if container == "sparse" and sparse.issparse(X):
        return X
    table = as_table(densify(X))
    if container == "sparse":
        return sparse.csr_matrix(table)  # not every library takes a sparse array
    if container == "array":
        return np.asarray(table)
    if not isinstance(table, pd.DataFrame):
        return pd.DataFrame(table, columns=names).infer_objects()
    return table if container == "pandas" else X


def densify(values: Any) -> Any:
    """A sparse matrix as an array; anything else as it is."""
    return values.toarray() if sparse.issparse(values) else values


def column_names(X: Any) -> list[Hashable]:
    """The column labels of a frame, or else the positions."""
    return X.columns.tolist() if isinstance(X, pd.DataFrame) else list(range(X.shape[1]))


def column_at(X: Any, position: int) -> Any:
    """One column of a table, as a Series or a 1-d array."""
    if isinstance(X, pd.DataFrame):
        return X.iloc[:, position]
    return X[:, [position]].toarray().ravel() if sparse.issparse(X) else X[:, position]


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
        first, expected = indexed[0]
        if not (index.equals(expected) or index.astype(object).equals(expected.astype(object))):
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
    if isinstance(container, pd.DataFrame | pd.Series):
        return in_native_order(container).iloc[rows]
    return container[rows]


def slices(n_rows: int, size: int) -> list[slice]:
    """Consecutive slices of ``size`` rows that cover ``n_rows``. The last may end beyond them."""
    return [slice(start, start + size) for start in range(0, n_rows, size)]


def evenly_spaced(n_rows: int, most: int, also: Sequence[Indices] = ()) -> Indices:
    """Up to ``most`` evenly spaced positions of rows, and those in ``also``, each once."""
    return np.unique(np.concatenate([np.linspace(0, n_rows - 1, most).astype(np.intp), *also]))


def keep_columns(X: Any, positions: list[int]) -> Any:
    """Some columns of an ``indexable`` container, in the same kind."""
    if (frame := other_frame(X)) is not None:
        return frame[:, positions].to_native()
    return getattr(X, "iloc", X)[:, positions]


def write_columns(X: Any, positions: list[int], values: Any) -> Any:
    """A copy of an ``indexable`` container with ``values`` in some columns, in their own types.

    ``values`` is an array, or what ``keep_columns`` gives. A sparse matrix stores the cells that
    sparse ``values`` store. Given an array, it keeps the zeros that it stores and stores no others.
    """
    if isinstance(X, pd.DataFrame):
        X = X.reset_index(drop=True)
        indexed = isinstance(values, pd.DataFrame)
        X.isetitem(positions, values.reset_index(drop=True) if indexed else values)
        return X
    if (frame := other_frame(X)) is not None:
        if (new := other_frame(values)) is not None:
            return frame.with_columns(*new.iter_columns()).to_native()
        for old, column in zip(frame[:, positions].iter_columns(), values.T, strict=True):
            series = nw.new_series(old.name, column, backend=frame.implementation)
            frame = frame.with_columns(series.fill_nan(None) if old.null_count() else series)
        return frame.to_native()
    if sparse.issparse(X):
        return _write_sparse(X, positions, values)
    X = X.astype(values.dtype if X.dtype.kind in "biuf" else object)
    X[:, positions] = values
    return X


def write_levels(X: Any, position: int, rows: Indices, levels: list[Any]) -> Any:
    """A copy of a frame or an array in which a column has ``levels[rows]``; -1 is missing.

    A column of categories stays one, with ``levels`` as its categories.
    """
    old = column_at(as_table(X), position)
    values = np.where(rows < 0, np.asarray(old, object), np.array([*levels, None], object)[rows])
    if (frame := other_frame(X)) is not None:
        cells, name = [None if k < 0 else levels[k] for k in rows], frame.columns[position]
        new = nw.new_series(name, cells, backend=frame.implementation)
        coded = isinstance(old.dtype, pd.CategoricalDtype) and new.dtype == nw.String
        return frame.with_columns(new.cast(nw.Categorical) if coded else new).to_native()
    if not isinstance(X, pd.DataFrame):
        return write_columns(X.astype(object), [position], values[:, None])
    column, X = pd.Series(values, X.index).infer_objects(), X.copy()
    if isinstance(old.dtype, pd.CategoricalDtype):
        column = column.astype(pd.CategoricalDtype(list(dict.fromkeys(levels)), old.dtype.ordered))
    X.isetitem(position, column)
    return X


def _write_sparse(X: Any, positions: list[int], values: Any) -> Any:
    old, slot = X.tocoo(), np.full(X.shape[1], -1)
    slot[positions] = np.arange(len(positions))
    kept = slot[old.col] < 0
    if not sparse.issparse(values):
        stored, zeros = values != 0, ~kept & (old.data == 0)
        stored[old.row[zeros], slot[old.col[zeros]]] = True
        values = sparse.coo_array((values[stored], np.nonzero(stored)), values.shape)
    new = values.tocoo()
    data = np.concatenate([old.data[kept].astype(new.dtype), new.data])
    parts = (old.row[kept], new.row), (old.col[kept], np.array(positions)[new.col])
    places = tuple(np.concatenate(part).astype(X.indices.dtype) for part in parts)
    return type(X)((data, places), shape=X.shape)


def stored_cells(X: Any) -> Mask:
    """The cells that a matrix stores, zeros too: XGBoost reads an absent cell as missing."""
    stored = np.full(X.shape, not sparse.issparse(X))
    if sparse.issparse(X):
        stored[X.tocoo().coords] = True
    return stored


def in_format_of(X: Any, given: Any) -> Any:
    """Sparse rows, which are worked on as CSR, in the format of the ``given`` ones."""
    return X.asformat(given.format) if sparse.issparse(given) else X


def positions_of(
    columns: Any, names: Sequence[Hashable], argument: str, advice: str = _AFTER_STEPS
) -> list[int]:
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
                f"{some(map(repr, names), most=20)}.{advice}"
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
    return densify(keep_columns(table, sensitive_positions(table, columns, fitted)))


def check_names(found: list[Hashable], expected: list[Hashable]) -> None:
    """Refuse other column names or another order, in the words of scikit-learn's refusal."""
    if found == expected:
        return
    message = "The feature names should match those that were passed during fit.\n"
    for title, names in (
        ("Feature names unseen at fit time", set(found) - set(expected)),
        ("Feature names seen at fit time, yet now missing", set(expected) - set(found)),
    ):
        if names:
            message += f"{title}:\n" + "".join(f"- {n}\n" for n in sorted(map(str, names))[:20])
    if set(found) == set(expected):
        message += (
            "Feature names must be in the same order as they were in fit.\n"
            f"Expected {expected[:20]}, got {found[:20]}."
        )
    raise ValueError(message)
