"""The training method of ``solver="auto"``."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skfairdro._engine import Batch, Run, TrainingMethod
from skfairdro.fairness._auto._distributions import WassersteinTerm
from skfairdro.fairness._auto._means import MeanTerm
from skfairdro.fairness._auto._rates import RateTerm
from skfairdro.fairness._auto._term import Term
from skfairdro.metrics._cells import Cells
from skfairdro.metrics._criteria import MeanCriterion, RateCriterion

_MIN_WINDOW = 4
_FEWEST_UPDATES, _MOST_UPDATES = 64, 200
# A group's loss answers slowly to its weight, and a faster multiplier overshoots.
_STEPS_FOR_MEANS = 1600


def make_term(cells: Cells, bound: float) -> Term:
    """The term of the right kind for a criterion."""
    if isinstance(cells.criterion, RateCriterion):
        return RateTerm(cells, bound)
    if isinstance(cells.criterion, MeanCriterion):
        return MeanTerm(cells, bound)
    return WassersteinTerm(cells, bound)


class Multipliers(TrainingMethod):
    """Weights each row's push by its cells' multipliers, which it updates every few batches.

    ``state`` remembers every group that was ever seen, by label, as a chunk may lack some.
    """

    def __init__(self, constraints: Sequence[tuple[Cells, float]]) -> None:
        self._constraints = constraints
        if any(isinstance(cells.criterion, MeanCriterion) for cells, _ in constraints):
            self.min_steps = _STEPS_FOR_MEANS

    def start(self, run: Run) -> None:
        self._terms = [make_term(cells, bound) for cells, bound in self._constraints]
        steps = run.schedule.steps_per_epoch
        in_all = min(max(run.n_steps / 8, _FEWEST_UPDATES), _MOST_UPDATES)
        updates = max(1, min(round(in_all / run.n_epochs), steps // _MIN_WINDOW))
        self._window = math.ceil(steps / updates)
        self._recent: list[tuple[NDArray[np.intp], NDArray[Any]]] = []
        slots: dict[Any, int] = {}
        labels = self._terms[0].groups.labels
        for label in (*self.state.get("labels", ()), *labels):
            slots.setdefault(label, len(slots))
        self._present = np.array([slots[label] for label in labels], dtype=np.intp)
        self.state["labels"] = list(slots)
        for key, array in self._remembered():
            stored = np.zeros((*array.shape[:-1], len(slots)))
            stored[..., self._present] = array
            if key in self.state:
                stored[..., : self.state[key].shape[-1]] = self.state[key]
            self.state[key], array[...] = stored, stored[..., self._present]
        for term in self._terms:
            term.refresh()

    def _remembered(self) -> Iterator[tuple[str, NDArray[np.float64]]]:
        for index, term in enumerate(self._terms):
            for part, array in enumerate(term.remembered):
                yield f"{index}/{term.cells.criterion.name}/{part}", array

    def end_epoch(self, run: Run) -> None:
        if self._recent:
            self._update(run.cut)
        for key, array in self._remembered():
            self.state[key][..., self._present] = array

    def logit_gradient(self, batch: Batch, logits: Tensor, run: Run) -> Tensor:
        values = logits.cpu().numpy()
        gradient = sum(term.gradient(batch.rows, values, run.cut) for term in self._terms)
        self._recent.append((batch.rows, values))
        if len(self._recent) >= self._window:
            self._update(run.cut)
        return torch.from_numpy(np.divide(gradient, len(batch))).to(logits)

    def _update(self, cut: float) -> None:
        rows, logits = map(np.concatenate, zip(*self._recent, strict=True))
        self._recent = []
        for term in self._terms:
            term.update(rows, logits, cut)
            term.refresh()

    def record(self) -> dict[str, float]:
        return {"multiplier": max(float(np.abs(term.pull).max()) for term in self._terms)}
