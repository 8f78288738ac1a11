"""The user's rows, moved, in the container that they came in."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from skfairdro._data.columns import number_block
from skfairdro._data.containers import as_table, densify, indexable, take_rows, write_columns
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.movement import Movement
from skfairdro._utils.types import Floats, Indices, Mask


@dataclass(frozen=True)
class MovableRows:
    """A table, and the raw ``values`` of the columns at ``positions``, which move."""

    X: Any
    positions: list[int]
    scale: Floats
    values: Any
    dtype: Any

    @classmethod
    def read(
        cls, X: Any, encoder: ColumnEncoder, movement: Movement, keep_single: bool = True
    ) -> "MovableRows":
        """Moved cells are float64, or with ``keep_single`` float32 where all of them were."""
        X, table = indexable(X), as_table(X)
        where = encoder.locate(table)
        positions = [where[j] for j in movement.positions]
        values = number_block(table, positions, movement.names)
        dtypes = set(table.dtypes.iloc[positions]) if isinstance(table, pd.DataFrame) else {X.dtype}
        single = keep_single and dtypes == {np.dtype(np.float32)}
        return cls(X, positions, movement.scale, values, np.float32 if single else np.float64)

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, rows: slice) -> "MovableRows":
        X = take_rows(self.X, np.arange(*rows.indices(len(self))))
        return replace(self, X=X, values=self.values[rows])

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

    def shifted(self, rows: Indices, delta: Any = 0) -> Any:
        """A copy of the given rows, moved by at most ``delta``."""
        if not self.positions:
            return take_rows(self.X, rows)
        return write_columns(take_rows(self.X, rows), self.positions, self._moved(rows, delta)[1])

    def noisy(self, rows: Indices, noise: Floats) -> Any:
        """The same, rounded to the nearest value: a model must see a function of the sum alone."""
        values = (densify(self.values[rows]) + noise * self.scale).astype(self.dtype)
        return write_columns(take_rows(self.X, rows), self.positions, values)
