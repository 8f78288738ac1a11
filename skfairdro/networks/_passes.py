"""The pieces that hand-derived passes share."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]

relu_backward = torch.ops.aten.threshold_backward.default


class LookUp:
    """Each row's weighted sum of some ``places`` in a table of ``size`` vectors."""

    def __init__(self, places: Array, size: int, weight: Array | None = None) -> None:
        (n_rows, width), self._size = places.shape, size
        self._places, self._weight, self._width = places.ravel(), weight, max(width, 1)
        self._kept, self._starts = None, np.arange(n_rows) * width
        if weight is not None:  # a value on a knot, or on no spike, has a place of no weight
            self._kept = np.flatnonzero(weight != 0)
            self._places, self._weight = places.take(self._kept), weight.take(self._kept)
            self._starts = self._kept.searchsorted(self._starts)

    def sums(self, table: Array) -> Array:
        """The sum for each row."""
        return _bag_sums(
            table, self._places.astype(np.int64, copy=False), self._starts, self._weight
        )

    def transposed(self, values: Array) -> Array:
        """For each place, the weighted sum of ``values`` over its rows."""
        # A narrow integer type makes the stable sort a radix sort.
        order = self._places.astype(np.min_scalar_type(self._size), copy=False).argsort(
            kind="stable"
        )
        counts = np.bincount(self._places, minlength=self._size)
        rows = (order if self._kept is None else self._kept.take(order)) // self._width
        weight = None if self._weight is None else self._weight.take(order)
        return _bag_sums(values, rows, counts.cumsum() - counts, weight)


def _bag_sums(values: Array, rows: Array, starts: Array, weight: Array | None) -> Array:
    """The sum of ``values[rows]`` over each run of ``rows`` from one start to the next."""
    if not len(rows):
        return np.zeros((len(starts), values.shape[1]), values.dtype)
    weights = None if weight is None else torch.from_numpy(weight)
    tensors = torch.from_numpy(values), torch.from_numpy(rows), torch.from_numpy(starts)
    return torch.embedding_bag(*tensors, False, 0, False, weights)[0].numpy()
