"""The user's rows, moved, in the container that they came in."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from skfairdro._data.columns import number_block
from skfairdro._data.containers import as_table, densify, indexable, take_rows
from skfairdro._data.dtypes import (
    column_dtypes,
    float_widths,
    for_fractions,
    held,
    plain,
    write_numbers,
)
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.movement import Movement
from skfairdro._utils.types import Floats, Indices, Mask


@dataclass(frozen=True)
class MovableRows:
    """A table, and the raw ``values`` of the columns at ``positions``, which move.

    They are written in ``dtypes``: a float column in its own, and any other in float64.
    """

    X: Any
    positions: list[int]
    scale: Floats
    values: Any
    dtypes: list[Any]

    @classmethod
    def read(cls, X: Any, encoder: ColumnEncoder, movement: Movement) -> "MovableRows":
        X, table = indexable(X), as_table(X)
        where = encoder.locate(table)
        positions = [where[j] for j in movement.positions]
        values = number_block(table, positions, movement.names)
        dtypes = list(map(for_fractions, column_dtypes(X, positions)))
        return cls(X, positions, movement.scale, values, dtypes)

    @classmethod
    def for_noise(cls, X: Any, encoder: ColumnEncoder, movement: Movement) -> "MovableRows":
        """The same, in floats as wide as at the fit, which a vote must not depend on.

        Rows that are moved by a fraction come back as float64, and must meet the same base.
        """
        rows = cls.read(X, encoder, movement)
        if encoder.widths is None:
            return rows
        pairs = zip(rows.dtypes, encoder.widths[movement.columns].tolist(), strict=True)
        least = 4 if sparse.issparse(X) else 2  # scipy has no float16
        dtypes = [d if plain(d).itemsize == w else np.dtype(f"f{max(w, least)}") for d, w in pairs]
        return replace(rows, dtypes=dtypes)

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

    @cached_property
    def _widths(self) -> Indices:
        return float_widths(self.dtypes)

    def _moved(self, rows: Any, delta: Any) -> tuple[Floats, Floats]:
        """The old and new values. Rounding is towards the old, so no move grows."""
        old = densify(self.values[rows])
        change = np.asarray(delta, dtype=np.float64) * self.scale
        new = old + change
        new = np.where(np.abs(new - old) > np.abs(change), np.nextafter(new, old), new)
        if (self._widths < 8).any():
            sign = np.where(change < 0, -1, 1)
            new = sign * held(sign * new, False, self._widths)
        return old, new

    def moves(self, rows: Any, delta: Any) -> Floats:
        """The moves that :meth:`shifted` stores, in scaled units."""
        old, new = self._moved(rows, delta)
        return np.nan_to_num((new - old) / self.scale)

    def shifted(self, rows: Indices, delta: Any = None) -> Any:
        """A copy of the given rows, moved by at most ``delta``; if that is zero, as they came."""
        X = take_rows(self.X, rows)
        if not np.any(delta):
            return X.reset_index(drop=True) if isinstance(X, pd.DataFrame) else X
        return write_numbers(X, self.positions, self._moved(rows, delta)[1], self.dtypes)

    def noisy(self, rows: Indices, noise: Floats) -> Any:
        """The same, rounded to the nearest value: a model must see a function of the sum alone."""
        values = densify(self.values[rows]) + noise * self.scale
        return write_numbers(take_rows(self.X, rows), self.positions, values, self.dtypes)
