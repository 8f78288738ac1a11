"""The domain as training sees it: the rows of a batch as points, and points as a batch."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from skfairdro._data.batch import Batch
from skfairdro._data.containers import densify
from skfairdro._data.domain import Domain, Observed, extent
from skfairdro._data.encoder import EncodedTable
from skfairdro._data.points import Points
from skfairdro._utils.types import Floats, Indices, Mask


@dataclass(frozen=True, eq=False)
class DomainRequest:
    """The parameters that define a domain, and which numeric columns have an integer dtype."""

    feature_scale: Any
    category_cost: Any
    feature_range: Any
    integer: Mask


@dataclass(frozen=True, eq=False)
class TrainingDomain:
    """The ``domain`` of the rows that a net is trained on, and of no others.

    Its levels are those with a code of their own. A cell with the code for rare and unseen levels
    may be a missing one, and so it stays. ``columns`` are the places in a batch's codes of the
    categorical columns that move, and ``first_codes`` the codes of their first levels.
    """

    table: EncodedTable
    domain: Domain
    columns: Indices
    first_codes: Indices

    @classmethod
    def of(cls, table: EncodedTable, weight: Floats, asked: DomainRequest) -> "TrainingDomain":
        encoder = table.encoder
        levels = [[level for level in each if level is not None] for each in encoder.levels]
        values = table.values if weight.all() else table.values[np.flatnonzero(weight)]
        observed = Observed(*extent(values), asked.integer, encoder.categorical, levels)
        domain = Domain.resolve(
            encoder, asked.feature_scale, asked.category_cost, asked.feature_range, observed
        )
        columns = np.searchsorted(encoder.categorical, domain.positions[domain.n_numeric :])
        return cls(table, domain, columns, np.cumsum([1, *encoder.level_counts])[columns])

    def points(self, batch: Batch) -> Points:
        """The rows of an unmoved batch. They have no container to be written to."""
        domain = self.domain
        values = densify(self.table.values[batch.rows][:, domain.movement.columns])
        levels = self.table.codes[batch.rows][:, self.columns] - self.first_codes
        coded = (levels >= 0) & (levels <= domain.high[domain.n_numeric :])
        own = np.hstack([values, np.where(coded, levels, np.nan)])
        width = np.full(own.shape[1], 8)
        return Points(None, domain, [], own, domain.low, domain.high, width, domain.levels, [])

    def moved(self, batch: Batch, rows: Indices, points: Floats) -> Batch:
        """Some ``rows`` of ``batch``, at ``points``. A cell stays where a point is NaN."""
        batch, encoder, columns = batch[rows], self.table.encoder, self.domain.movement.columns
        values = (points[:, : len(columns)] - encoder.center[columns]) / encoder.scale[columns]
        codes = points[:, len(columns) :] + self.first_codes
        return replace(
            batch,
            numeric=_written(batch.numeric, columns, values),
            codes=_written(batch.codes, self.columns, codes),
        )


def _written(cells: torch.Tensor, columns: Indices, values: Floats) -> torch.Tensor:
    places = torch.tensor(columns, device=cells.device)
    stays = torch.from_numpy(np.isnan(values)).to(cells.device)
    new = torch.from_numpy(np.where(np.isnan(values), 0, values)).to(cells)
    return cells.index_copy(1, places, torch.where(stays, cells[:, places], new))
