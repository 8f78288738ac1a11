"""The user's rows, moved, in the container that they came in."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from skfairdro._data.columns import as_table, column_names, densify, number_block
from skfairdro._utils.types import Floats, Indices, Mask


@dataclass(frozen=True)
class MovableRows:
    """A table, and the raw ``values`` of the columns at ``positions``, which move."""

    X: Any
    positions: Indices
    scale: Floats
    values: Any
    dtype: Any

    @classmethod
    def read(cls, X: Any, positions: Indices, scale: Floats, keep_single: bool) -> "MovableRows":
        """Moved cells are float64, or with ``keep_single`` float32 where all of them were."""
        table = as_table(X)
        names = column_names(table)
        values = number_block(table, positions.tolist(), [names[j] for j in positions])
        if sparse.issparse(X):
            X = X.tocsr()
        elif not hasattr(X, "get_columns"):
            X = table
        frame = isinstance(table, pd.DataFrame)
        dtypes = set(table.dtypes.iloc[positions]) if frame else {X.dtype}
        single = keep_single and dtypes == {np.dtype(np.float32)}
        return cls(X, positions, scale, values, np.float32 if single else np.float64)

    def movable(self) -> Mask:
        """Which cells are not missing."""
        if sparse.issparse(self.values):
            missing = self.values.copy()
            missing.data = np.isnan(missing.data)
            if missing.data.any():
                return ~missing.toarray()
        elif np.isnan(self.values).any():
            return ~np.isnan(self.values)
        return np.broadcast_to(True, self.values.shape)

    def _moved(self, rows: Any, delta: Any) -> tuple[Floats, NDArray[Any]]:
        """The old and new values. Rounding is towards the old, so no move grows."""
        old = densify(self.values[rows])
        change = np.asarray(delta, dtype=np.float64) * self.scale
        new = (old + change).astype(self.dtype)
        too_far = np.abs(new - old) > np.abs(change)
        return old, np.where(too_far, np.nextafter(new, old.astype(self.dtype)), new)

    def moves(self, rows: Any, delta: Any) -> Floats:
        """The moves that :meth:`shifted` stores, in scaled units."""
        old, new = self._moved(rows, delta)
        return np.nan_to_num((new - old) / self.scale)

    def shifted(self, rows: Any, delta: Any) -> Any:
        """A copy of the given rows, moved by ``delta``."""
        new = self._moved(rows, delta)[1]
        if isinstance(self.X, pd.DataFrame):
            frame = self.X.iloc[rows].reset_index(drop=True)
            frame.isetitem(self.positions.tolist(), new)
            return frame
        if hasattr(self.X, "get_columns"):
            columns = [self.X.to_series(int(j)) for j in self.positions]
            return self.X[rows].with_columns(
                type(column)(column.name, values, nan_to_null=column.null_count() > 0)
                for column, values in zip(columns, new.T, strict=True)
            )
        if sparse.issparse(self.X):
            kept = self.X[rows].astype(self.dtype)
            kept.data[np.isin(kept.indices, self.positions)] = 0
            moved = sparse.csr_array(new)
            columns = self.positions[moved.indices].astype(moved.indices.dtype)
            return kept + type(kept)((moved.data, columns, moved.indptr), shape=kept.shape)
        array = self.X[rows].astype(self.dtype if self.X.dtype.kind in "biuf" else object)
        array[:, self.positions] = new
        return array
