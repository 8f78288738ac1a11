"""Any scikit-learn classifier as the base: asking it about noisy rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from skfairdro._data.batch import EncodedTable
from skfairdro._data.columns import as_table, densify
from skfairdro._data.containers import take_rows
from skfairdro._data.labels import class_indices
from skfairdro._data.movement import Movement
from skfairdro._utils.types import Floats, Indices
from skfairdro.smoothing._voting import Voter

_CELLS_AT_ONCE = 2**20


def container_of(X: Any) -> str:
    """``"polars"``, ``"pandas"``, ``"sparse"`` or ``"array"``."""
    if hasattr(X, "get_columns"):
        return "polars"
    if isinstance(X, pd.DataFrame):
        return "pandas"
    return "sparse" if sparse.issparse(X) else "array"


@dataclass
class RawRows:
    """Rows in the container that the estimator knows, and their movable columns as numbers."""

    X: Any
    values: Any
    positions: list[int]

    @classmethod
    def read(cls, X: Any, encoded: EncodedTable, movement: Movement, container: str) -> "RawRows":
        """``X``, whose ``encoded`` form has been checked, as ``container``."""
        table, encoder = as_table(X), encoded.encoder
        values = encoded.values[:, movement.columns]
        where = encoder.locate(table)
        if container == "sparse":
            X = sparse.csr_array(table)
        elif container == "array":
            X = table.toarray() if sparse.issparse(table) else np.asarray(table)
        elif not isinstance(table, pd.DataFrame):
            X = pd.DataFrame(densify(table), columns=encoder.names).infer_objects()
        elif container == "pandas":
            X = table
        return cls(X, values, [where[j] for j in movement.positions])

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, rows: slice) -> "RawRows":
        X = take_rows(self.X, np.arange(*rows.indices(len(self))))
        return RawRows(X, self.values[rows], self.positions)

    def moved(self, rows: Indices, moves: Floats) -> Any:
        """``rows`` plus ``moves`` (raw units), in the same container. Missing cells stay so."""
        values = densify(self.values[rows]) + moves
        X = take_rows(self.X, rows)
        if isinstance(X, pd.DataFrame):
            columns = {j: X.iloc[:, j].reset_index(drop=True) for j in range(X.shape[1])}
            for j, new in zip(self.positions, values.T, strict=True):
                columns[j] = new.astype(_float_type(columns[j]))
            return pd.DataFrame(columns).set_axis(X.columns, axis=1)
        if container_of(X) == "polars":
            old = [X.to_series(j) for j in self.positions]
            return X.with_columns(
                type(column)(column.name, new, nan_to_null=True)
                for column, new in zip(old, values.T, strict=True)
            )
        dense = densify(X)
        dense = dense.astype(_float_type(dense) if dense.dtype.kind in "biuf" else object)
        dense[:, self.positions] = values
        return sparse.csr_array(dense) if sparse.issparse(X) else dense


def _float_type(values: Any) -> Any:
    """Float32 stays so, as a torch model needs. The sum is rounded, never the noise alone."""
    return np.float32 if values.dtype == np.float32 else np.float64


class EstimatorVoter(Voter):
    """Counts the answers of ``estimator.predict``."""

    def __init__(self, estimator: Any, classes: NDArray[Any], movement: Movement) -> None:
        self.estimator, self.classes, self.scale = estimator, classes, movement.scale
        self.n_classes = len(classes)

    def count(self, read: Any, active: Indices, draws: Any) -> NDArray[np.int64]:
        moves = draws * self.scale
        size = max(1, _CELLS_AT_ONCE // (len(draws) * max(read.X.shape[1], 32)))
        counts = []
        for start in range(0, len(active), size):
            rows = active[start : start + size]
            noisy = read.moved(rows.repeat(len(draws)), np.tile(moves, (len(rows), 1)))
            votes = class_indices(np.asarray(self.estimator.predict(noisy)).ravel(), self.classes)
            cells = votes + self.n_classes * np.arange(len(rows)).repeat(len(draws))
            counts.append(np.bincount(cells, minlength=len(rows) * self.n_classes))
        return np.concatenate(counts).reshape(-1, self.n_classes)
