"""Any scikit-learn classifier as the base: asking it about noisy rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skfairdro._data.labels import class_indices
from skfairdro._data.movable_rows import MovableRows
from skfairdro._data.screening import unscreened
from skfairdro._utils.types import Indices, Model
from skfairdro.smoothing._voting import Voter

_CELLS_AT_ONCE = 2**20


def noisy_copies(read: MovableRows, active: Indices, draws: Any) -> Iterator[tuple[Indices, Any]]:
    """For some of ``active`` at a time, each row's position once a draw, and the rows so moved."""
    size = max(1, _CELLS_AT_ONCE // (len(draws) * max(read.X.shape[1], 32)))
    for start in range(0, len(active), size):
        rows = active[start : start + size]
        copies = rows.repeat(len(draws))
        yield copies, read.noisy(copies, np.tile(draws, (len(rows), 1)))


class EstimatorVoter(Voter):
    """Counts the answers of ``estimator.predict``."""

    def __init__(self, estimator: Model, classes: NDArray[Any]) -> None:
        self.estimator, self.classes, self.n_classes = estimator, classes, len(classes)

    def count(self, read: MovableRows, active: Indices, draws: Any) -> NDArray[np.int64]:
        counts = []
        for rows, noisy in noisy_copies(read, active, draws):
            with unscreened():
                votes = class_indices(self.estimator.predict(noisy), self.classes, "predict")
            cells = votes + self.n_classes * (np.arange(len(rows)) // len(draws))
            counts.append(np.bincount(cells, minlength=len(rows) // len(draws) * self.n_classes))
        return np.concatenate(counts).reshape(-1, self.n_classes)
