"""Encoded rows: a whole table as arrays, and a batch of it as tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from skfairdro._utils.types import Indices

if TYPE_CHECKING:
    from skfairdro._data.encoder import ColumnEncoder

_CELLS_AT_ONCE = 2**21


@dataclass
class Batch:
    """Some rows, ready for a net.

    ``numeric`` holds the scaled numeric columns and then the missing-value indicators, ``codes``
    one of ``n_levels`` codes for each categorical column, ``missing`` which numeric cells were
    missing, and ``rows`` the positions in the table.
    """

    numeric: Tensor
    codes: Tensor
    n_levels: int
    rows: Indices
    missing: Tensor | None = None
    y: Tensor | None = None
    weight: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> "Batch":
        if isinstance(index, Tensor):
            index = index.cpu().numpy()
        parts = (getattr(self, name) for name in _BATCH_FIELDS)
        return Batch(*(p if p is None or isinstance(p, int) else p[index] for p in parts))  # type: ignore[arg-type]

    def split(self, sizes: list[int]) -> Iterator["Batch"]:
        """Consecutive pieces of the given sizes."""
        pieces: list[Any] = []
        for name in _BATCH_FIELDS:
            part = getattr(self, name)
            if isinstance(part, np.ndarray):
                pieces.append(np.split(part, np.cumsum(sizes[:-1], dtype=int)))
            else:
                pieces.append(
                    part.split(sizes) if isinstance(part, Tensor) else [part] * len(sizes)
                )
        return map(Batch, *pieces)

    def repeat(self, times: int) -> "Batch":
        """All the rows, then all again, ``times`` in all."""
        return self[np.tile(np.arange(len(self)), times)]


_BATCH_FIELDS = [field.name for field in fields(Batch)]


@dataclass
class EncodedTable:
    """The numeric columns in raw units (NaN where missing, perhaps sparse) and the level codes.

    Scaling happens a batch at a time, in float64, so memory follows the raw data.
    """

    encoder: "ColumnEncoder"
    values: Any
    codes: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> "EncodedTable":
        return EncodedTable(self.encoder, self.values[rows], self.codes[rows])

    def batch(
        self, rows: Any = slice(None), dtype: torch.dtype = torch.float64, device: Any = "cpu"
    ) -> Batch:
        """The given rows (positions or a slice) as tensors."""
        encoder = self.encoder
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.asarray(rows)
        dense = not sparse.issparse(self.values)
        values = self.values.take(rows, axis=0) if dense else self.values[rows].toarray()
        missing = np.isnan(values)
        any_missing = missing.any()
        if any_missing:
            values = np.where(missing, encoder.median, values)
        values -= encoder.center
        values /= encoder.scale
        if len(encoder.flagged):
            values = np.hstack([values, missing[:, encoder.flagged]])
        return Batch(
            numeric=torch.from_numpy(values).to(device, dtype),
            codes=torch.from_numpy(self.codes.take(rows, axis=0)).to(device, torch.int64),
            n_levels=sum(encoder.level_counts),
            rows=rows,
            missing=torch.from_numpy(missing).to(device) if any_missing else None,
        )

    def rows_at_once(self, most: int) -> int:
        """How many rows, up to ``most``, may be dense at one time."""
        width = self.encoder.n_numeric_inputs + self.codes.shape[1]
        return max(1, min(most, _CELLS_AT_ONCE // width))

    def chunks(self, most: int = 2048) -> Iterator[slice]:
        """Slices that cover the table in pieces of bounded memory."""
        size = self.rows_at_once(most)
        return (slice(start, start + size) for start in range(0, len(self), size))
