"""The training method of ``solver="auto"``."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skfairdro._data.encoder import Batch
from skfairdro._training.state import TrainingMethod, TrainingState
from skfairdro._utils.types import Floats, Indices
from skfairdro.fairness._auto._constraint import Constraint
from skfairdro.fairness._auto._rates import RateConstraint
from skfairdro.fairness._auto._scores import MeanConstraint, WassersteinConstraint
from skfairdro.metrics._cells import Cells, DistributionCells, MeanCells, RateCells

_MIN_WINDOW = 4
_FEWEST_UPDATES, _MOST_UPDATES = 64, 200
CONSTRAINTS: dict[type[Cells], type[Constraint]] = {
    RateCells: RateConstraint,
    MeanCells: MeanConstraint,
    DistributionCells: WassersteinConstraint,
}


def make_constraint(cells: Cells, bound: float) -> Constraint:
    """The constraint of the right kind for a criterion."""
    return CONSTRAINTS[type(cells)](cells, bound)


class Multipliers(TrainingMethod):
    """Weights each row's push by its cells' multipliers, which it updates every few batches.

    ``state`` remembers every group that was ever seen, by label, as a chunk may lack some.
    """

    key = "Multipliers"

    def __init__(self, constraints: Sequence[tuple[Cells, float]]) -> None:
        self._bounds = constraints
        self.min_steps = max(CONSTRAINTS[type(cells)].min_steps(cells) for cells, _ in constraints)

    def start(self, training: TrainingState) -> None:
        self._constraints = [make_constraint(cells, bound) for cells, bound in self._bounds]
        steps = training.schedule.steps_per_epoch
        in_all = min(max(training.n_steps / 8, _FEWEST_UPDATES), _MOST_UPDATES)
        updates = max(1, min(round(in_all / training.n_epochs), steps // _MIN_WINDOW))
        self._window = math.ceil(steps / updates)
        self._recent: list[tuple[Indices, NDArray[Any]]] = []
        slots: dict[Any, int] = {}
        labels = [constraint.groups.labels for constraint in self._constraints]
        for label in chain(self.state.get("labels", ()), *labels):
            slots.setdefault(label, len(slots))
        self._present = [np.array([slots[label] for label in own], np.intp) for own in labels]
        self.state["labels"] = list(slots)
        for key, array, present in self._remembered():
            stored = np.zeros((*array.shape[:-1], len(slots)))
            stored[..., present] = array
            if key in self.state and self.state[key].shape[:-1] == array.shape[:-1]:
                stored[..., : self.state[key].shape[-1]] = self.state[key]
            self.state[key], array[...] = stored, stored[..., present]
        for constraint in self._constraints:
            constraint.refresh()

    def _remembered(self) -> Iterator[tuple[str, Floats, Indices]]:
        for index, constraint in enumerate(self._constraints):
            name = constraint.cells.criterion.name
            for part, array in enumerate(constraint.remembered):
                yield f"{index}/{name}/{part}", array, self._present[index]

    def start_epoch(self, training: TrainingState) -> None:
        """A push by group is one more thing to learn by heart, so weights decay faster under it."""
        if factor := training.architecture.decay_under_push:
            squares = sum((np.square(c.multipliers) @ c.share).sum() for c in self._constraints)
            training.optimizer.scale_decay(1 + factor * min(math.sqrt(squares), 1))

    def end_epoch(self, training: TrainingState) -> None:
        if self._recent:
            self._update(training.cut)
        for key, array, present in self._remembered():
            self.state[key][..., present] = array

    def logit_gradient(self, batch: Batch, logits: Tensor, training: TrainingState) -> Tensor:
        values = logits.cpu().numpy()
        gradient = sum(c.gradient(batch.rows, values, training.cut) for c in self._constraints)
        self._recent.append((batch.rows, values))
        if len(self._recent) >= self._window:
            self._update(training.cut)
        return torch.from_numpy(np.divide(gradient, len(batch))).to(logits)

    def _update(self, cut: float) -> None:
        rows, logits = map(np.concatenate, zip(*self._recent, strict=True))
        self._recent = []
        for constraint in self._constraints:
            constraint.update(rows, logits, cut)
            constraint.refresh()

    def record(self) -> dict[str, float]:
        return {"multiplier": max(float(np.abs(c.multipliers).max()) for c in self._constraints)}
