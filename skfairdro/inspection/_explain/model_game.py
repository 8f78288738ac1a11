"""Scores of mixed rows, from any model's public method."""

from collections.abc import Callable
from typing import Any

import numpy as np

from skfairdro._data.columns import distinct
from skfairdro._data.containers import column_at
from skfairdro._data.screening import unscreened
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro.inspection._explain.pool import Pool
from skfairdro.inspection._explain.shapley import Walks

_CELLS_AT_ONCE = 2**21


class ModelGame:
    """Builds each mixed row and asks for its ``score``. Only the ``columns`` of the pool change."""

    def __init__(self, score: Callable[[Any], Floats], pool: Pool, columns: list[int]) -> None:
        self._score, self._pool, self._columns = score, pool, columns
        # Missing cells get a negative code, as a model may tell None from NaN.
        self.cells = np.column_stack([distinct(column_at(pool.table, j))[0] for j in columns])
        if pool.stored is not None:  # or a stored zero from an absent one
            self.cells = 2 * self.cells + pool.stored[:, columns]

    def along(self, walks: Walks) -> Floats:
        walk, step = np.nonzero(walks.taken)
        turns, scores = np.argsort(walks.orders, axis=1), np.zeros(walks.orders.shape)
        for part in self._parts(len(walk)):
            i, masks = walk[part], turns[walk[part]] <= step[part, None]
            scores[i, step[part]] = self._mixed(walks.starts[i], walks.ends[i, None], masks)
        return scores

    def corners(self, starts: Indices, end: int, masks: Mask) -> Floats:
        start, mask = np.divmod(np.arange(len(starts) * len(masks)), len(masks))
        parts = self._parts(len(start))
        scores = [self._mixed(starts[start[part]], end, masks[mask[part]]) for part in parts]
        return np.concatenate(scores).reshape(len(starts), -1)

    def _parts(self, n_rows: int) -> list[slice]:
        size = max(1, _CELLS_AT_ONCE // self._pool.table.shape[1])
        return [slice(first, first + size) for first in range(0, n_rows, size)]

    def _mixed(self, starts: Indices, ends: Any, masks: Mask) -> Floats:
        sources = np.repeat(starts[:, None], self._pool.table.shape[1], axis=1)
        sources[:, self._columns] = np.where(masks, ends, starts[:, None])
        with unscreened():
            return self._score(self._pool.mix(sources))
