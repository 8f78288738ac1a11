"""``feature_scale``: which columns move and in what units, and the user's rows so moved."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from skfairdro._data.columns import (
    column_dtypes,
    float_widths,
    for_fractions,
    number_block,
    plain,
    round_down,
    write_numbers,
)
from skfairdro._data.containers import as_table, densify, indexable, positions_of, take_rows
from skfairdro._data.encoder import Batch, ColumnEncoder
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro._utils.validation import NONE, POSITIVE, instance, options

FEATURE_SCALE = (
    NONE | options("auto", "std") | instance((Mapping, pd.Series), "a dict of units by column")
)


@dataclass(frozen=True, eq=False)
class Movement:
    """The columns that may move. A move of 1 changes a raw value by the column's ``scale``."""

    columns: Indices  # among the numeric columns, so also in ``Batch.numeric``
    positions: Indices  # among the columns of X at fit
    names: list[Hashable]
    scale: Floats
    step: Floats  # the same move in encoded units
    fixed: list[Hashable]

    @classmethod
    def resolve(
        cls, encoder: ColumnEncoder, feature_scale: Any, may_be_empty: bool = False
    ) -> "Movement":
        """Apply ``feature_scale`` to the columns that ``encoder`` has seen.

        ``"auto"`` means raw units if the encoder has no others, as that of a user's module.
        """
        FEATURE_SCALE.check("feature_scale", feature_scale)
        if isinstance(feature_scale, str):
            scale = encoder.std if feature_scale == "std" else encoder.units
        else:
            scale = None if feature_scale is None else _listed_scales(encoder, dict(feature_scale))
        if scale is None:
            scale = np.ones(len(encoder.numeric))
        columns = np.flatnonzero(scale)
        if not len(columns) and not may_be_empty:
            raise ValueError(
                "No column can move. feature_scale covers only numeric columns, and of those not "
                "sensitive ones, constant ones under feature_scale='std', those that a dict leaves "
                "out, or those of a wide sparse table that were all zero at fit. Name a numeric "
                "column in feature_scale; a WDRO estimator also takes category_cost."
            )
        positions = np.array(encoder.numeric, dtype=np.intp)[columns]
        moving = set(positions.tolist())
        return cls(
            columns=columns,
            positions=positions,
            names=[encoder.names[j] for j in positions],
            scale=scale[columns],
            step=scale[columns] / encoder.scale[columns],
            fixed=[name for j, name in enumerate(encoder.names) if j not in moving],
        )

    @property
    def units(self) -> dict[Hashable, float]:
        """For each column that moves, the raw change that counts as a move of one."""
        return dict(zip(self.names, self.scale.tolist(), strict=True))

    def on_inputs(self, delta: Floats, n_inputs: int) -> Floats:
        """Moves as changes to a batch's numeric part, with zeros for the inputs that stay."""
        changes = np.zeros((len(delta), n_inputs))
        changes[:, self.columns] = delta * self.step
        return changes

    def apply(self, batch: Batch, delta: Tensor) -> Batch:
        """``batch`` moved by ``delta`` (rows by movable columns). Missing cells stay."""
        numeric = batch.numeric
        columns = torch.tensor(self.columns, device=numeric.device)
        move = delta.to(numeric) * numeric.new_tensor(self.step)
        if batch.missing is not None:
            move = move.masked_fill(batch.missing[:, columns], 0)
        if len(columns) == numeric.shape[1]:
            return replace(batch, numeric=numeric + move)
        return replace(batch, numeric=numeric.index_add(1, columns, move))


def _listed_scales(encoder: ColumnEncoder, units: dict[Any, Any]) -> Floats:
    """A named column that a compact encoder left out is read by nothing, and so stays fixed."""
    scale = np.zeros(len(encoder.numeric))
    places = {position: place for place, position in enumerate(encoder.numeric)}
    for column, unit in units.items():
        position, *_ = positions_of([column], encoder.names, "feature_scale")
        if position in encoder.withheld or position in encoder.categorical:
            fault = (
                "is withheld from the net and never moves. Remove it."
                if position in encoder.withheld
                else "is categorical. Remove it; a WDRO estimator takes it in category_cost."
            )
            raise ValueError(f"feature_scale names {column!r}, which {fault}")
        if not POSITIVE.accepts(unit):
            raise ValueError(
                f"feature_scale gives {column!r} the unit {unit!r}; a unit is a positive number. "
                "To hold a column fixed, leave it out."
            )
        if position in places:
            scale[places[position]] = unit
    return scale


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
            new = sign * round_down(sign * new, False, self._widths)
        return old, new

    def moves(self, rows: Any, delta: Any) -> Floats:
        """The moves that :meth:`shifted` stores, in scaled units."""
        old, new = self._moved(rows, delta)
        moves = np.nan_to_num((new - old) / self.scale)
        # A quotient that was rounded down would stop one value short when it is written.
        short = np.abs(moves * self.scale) < np.abs(new - old)
        return np.nextafter(moves, np.copysign(np.inf, moves), out=moves, where=short)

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
