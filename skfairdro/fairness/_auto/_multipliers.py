"""The training method of ``solver="auto"``.

To read each row's decision from a member that leaves it out is the two-dataset method of Cotter et
al. (arXiv 1807.00028), with no row lost.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skfairdro._data.encoder import Batch
from skfairdro._models.predictions import Predictions
from skfairdro._training.state import TrainingMethod, TrainingState
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.types import Array, Floats, Indices
from skfairdro.fairness._auto._constraint import Constraint
from skfairdro.fairness._auto._rates import RateConstraint
from skfairdro.fairness._auto._scores import MeanConstraint, WassersteinConstraint
from skfairdro.fairness._margin import Aim, cell_margins, may_be_noisy
from skfairdro.metrics._cells import Cells, DistributionCells, MeanCells, RateCells
from skfairdro.metrics._intervals.noise import Noise

_MIN_WINDOW = 4
_SIGNED_PACE = 4.0  # signs bar the cheapest ways to close a gap, so it takes a harder push
_AIMS = 5  # how often in a fit the margins are set
_UNSTEERED = -1e3  # a margin that no value can exceed
_FEWEST_UPDATES, _MOST_UPDATES = 64, 200
CONSTRAINTS: dict[type[Cells], type[Constraint]] = {
    RateCells: RateConstraint,
    MeanCells: MeanConstraint,
    DistributionCells: WassersteinConstraint,
}


def make_constraint(aim: Aim) -> Constraint:
    """The constraint of the right kind for a criterion."""
    return CONSTRAINTS[type(aim.cells)](aim)


class Multipliers(TrainingMethod):
    """Weights each row's push by its cells' multipliers, which it updates every few batches.

    ``state`` remembers every group that was ever seen, by label, as a chunk may lack some.

    Under a ``margin`` the multipliers follow the logits of the members that left the rows out, if
    there are any. Cells that may be noisy are first left alone, to see how far apart they are.
    """

    key = "Multipliers"

    def __init__(self, constraints: Sequence[tuple[Cells, float]], margin: Any = None) -> None:
        self._bounds, self._margin = constraints, margin
        self.min_steps = max(CONSTRAINTS[type(cells)].min_steps(cells) for cells, _ in constraints)

    def start(self, training: TrainingState) -> None:
        self._constraints = [make_constraint(Aim(*pair)) for pair in self._bounds]
        for constraint in self._constraints:
            constraint.pace = _SIGNED_PACE if training.architecture.monotone else 1.0
        if self._margin is not None:
            self._start_margins(training)
        steps = training.schedule.steps_per_epoch
        in_all = min(max(training.n_steps / 8, _FEWEST_UPDATES), _MOST_UPDATES)
        updates = max(1, min(round(in_all / training.n_epochs), steps // _MIN_WINDOW))
        self._window = math.ceil(steps / updates)
        self._recent: list[tuple[Indices, Array]] = []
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

    def _start_margins(self, training: TrainingState) -> None:
        n_rows, n_classes = len(training.y), training.n_classes
        self._latest = np.zeros((n_rows, n_classes) if n_classes > 2 else n_rows)  # logits
        self._evidence = [np.zeros_like(c.margins) for c in self._constraints]
        for constraint, evidence in zip(self._constraints, self._evidence, strict=True):
            constraint.remembered += [constraint.margins, evidence]
            if not isinstance(constraint, WassersteinConstraint):
                noisy = may_be_noisy(constraint.cells, constraint.bound)
                constraint.margins[noisy] = _UNSTEERED * constraint.cells.unit

    def _remembered(self) -> Iterator[tuple[str, Floats, Indices]]:
        for index, constraint in enumerate(self._constraints):
            name = constraint.cells.criterion.name
            for part, array in enumerate(constraint.remembered):
                yield f"{index}/{name}/{part}", array, self._present[index]

    def start_epoch(self, training: TrainingState) -> None:
        """A push by group is one more thing to learn by heart, so weights decay faster under it."""
        if factor := training.architecture.decay_under_push:
            squares = sum((np.square(c.multipliers) @ c.share).sum() for c in self._constraints)
            training.scale_decay(1 + factor * min(math.sqrt(squares), 1))

    def end_epoch(self, training: TrainingState) -> None:
        if self._recent:
            self._update(training.cut)
        done, every = training.epoch + 1, max(training.n_epochs // _AIMS, 1)
        if self._margin is not None and done % every == 0 and done < training.n_epochs:
            regression, link = not training.n_classes, training.net.link
            self._aim(Predictions(self._latest, training.cut, regression, link=link))
        for key, array, present in self._remembered():
            self.state[key][..., present] = array

    def logit_gradient(self, batch: Batch, logits: Tensor, training: TrainingState) -> Tensor:
        values = logits.cpu().numpy()
        gradient = sum(c.gradient(batch.rows, values, training.cut) for c in self._constraints)
        unseen = training.left_out_logits
        self._recent.append((batch.rows, values if unseen is None else unseen))
        if len(self._recent) >= self._window:
            self._update(training.cut)
        return torch.from_numpy(np.divide(gradient, len(batch))).to(logits)

    def _update(self, cut: float) -> None:
        rows, logits = map(np.concatenate, zip(*self._recent, strict=True))
        self._recent = []
        if self._margin is not None:
            self._latest[rows] = logits
        for constraint in self._constraints:
            constraint.update(rows, logits, cut)
            constraint.refresh()

    def _aim(self, point: Predictions) -> None:
        for constraint, evidence in zip(self._constraints, self._evidence, strict=True):
            noise = Noise(constraint.cells, point.predicted, point.proba)
            storable = constraint.cells.headcounts >= FEWEST_PEOPLE
            np.maximum(evidence, noise.distances, out=evidence, where=storable)
            constraint.margins[...] = cell_margins(noise, constraint.bound, self._margin, evidence)

    def record(self) -> dict[str, float]:
        return {"multiplier": max(float(np.abs(c.multipliers).max()) for c in self._constraints)}
