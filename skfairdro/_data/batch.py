"""Some encoded rows, as the tensors that a net reads."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skfairdro._utils.types import Indices


@dataclass
class Batch:
    """Some rows, ready for a net.

    ``numeric`` holds the scaled numeric columns and then the missing-value indicators, ``codes``
    one of ``n_levels`` codes for each categorical column, ``missing`` which numeric cells were
    missing, and ``rows`` the positions in the table. ``numeric`` is sparse only if that was asked
    for. An incumbent's scores are the ``offset`` of the logits, and the last numeric inputs too.
    """

    numeric: Tensor
    codes: Tensor
    n_levels: int
    rows: Indices
    missing: Tensor | None = None
    y: Tensor | None = None
    weight: Tensor | None = None
    offset: Tensor | None = None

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

    def dense(self) -> Tensor:
        """What the user's module receives: the numeric part, then one column a level."""
        if not self.n_levels:
            return self.numeric
        shape = self.codes.shape[0], self.n_levels  # len() would fix the rows of an exported graph
        return torch.cat(
            [self.numeric, self.numeric.new_zeros(shape).scatter_(1, self.codes, 1.0)], 1
        )

    def repeat(self, times: int) -> "Batch":
        """All the rows, then all again, ``times`` in all."""
        return self[np.tile(np.arange(len(self)), times)]


_BATCH_FIELDS = [field.name for field in fields(Batch)]
