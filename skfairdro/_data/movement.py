"""``feature_scale``: which columns move, and in what units."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from skfairdro._data.batch import Batch
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.names import positions_of
from skfairdro._utils.types import Floats, Indices
from skfairdro._utils.validation import NONE, POSITIVE, check_parameters, instance, options

FEATURE_SCALE = NONE | options("std") | instance((Mapping, pd.Series), "a dict of units by column")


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
        """Apply ``feature_scale`` to the columns that ``encoder`` has seen."""
        check_parameters({"feature_scale": FEATURE_SCALE}, {"feature_scale": feature_scale})
        if feature_scale is None:
            scale = np.ones(len(encoder.numeric))
        elif isinstance(feature_scale, str):
            scale = encoder.std
        else:
            scale = _listed_scales(encoder, dict(feature_scale))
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
