"""The gap of each epoch, for ``history_``. It steers nothing, and is no verdict."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from skfairdro._data.encoder import Batch
from skfairdro._models.modules import predict_logits
from skfairdro._models.predictions import Predictions
from skfairdro._training.state import TrainingMethod, TrainingState
from skfairdro.metrics._cells import Cells


class GapRecord(TrainingMethod):
    """Records the gap that is furthest over its bound, or nearest to it, and its violation.

    Under the default solver a row counts as it was scored in its step, as it does in the training
    loss, which costs no further pass. The published solvers swing within an epoch, which that would
    average away, so their rows are scored at its end. So are rows that a callback holds out.
    """

    def __init__(self, constraints: Sequence[tuple[Cells, float]]) -> None:
        self._constraints = [(cells, bound) for cells, bound in constraints if cells.comparable]

    def start(self, training: TrainingState) -> None:
        n_rows, n_classes = len(training.y), training.n_classes
        self._logits = np.zeros((n_rows, n_classes) if n_classes > 2 else n_rows)

    def logit_gradient(self, batch: Batch, logits: Tensor, training: TrainingState) -> None:
        if training.stepper is None:
            self._logits[batch.rows] = logits.cpu().double().numpy()

    def end_epoch(self, training: TrainingState) -> None:
        self._worst = math.nan, math.nan
        if not self._constraints:
            return
        if training.stepper is not None:
            self._logits = predict_logits(training.module, training.table)
        elif len(training.rows) < len(self._logits):
            held = np.setdiff1d(np.arange(len(self._logits)), training.rows)
            self._logits[held] = predict_logits(training.module, training.table[held])
        if not np.isfinite(self._logits).all():
            return
        point = Predictions(
            self._logits, training.cut, not training.n_classes, link=training.net.link
        )
        with np.errstate(all="ignore"):  # a net may be on its way to diverging
            gaps = [
                cells.partial_gap(
                    point.predicted, None if cells.criterion.on_decisions else point.proba
                )
                for cells, _ in self._constraints
            ]
        excess = np.subtract(gaps, [bound for _, bound in self._constraints])
        self._worst = gaps[excess.argmax()], float(np.maximum(excess.max(), 0))

    def record(self) -> dict[str, float]:
        return dict(zip(("gap", "violation"), self._worst, strict=True))
