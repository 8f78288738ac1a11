"""The labelled rows at the centre of the ball, as a model sees them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skfairdro._data.containers import in_format_of
from skfairdro._data.domain import Domain
from skfairdro._models.predictions import decide
from skfairdro._utils.norms import dual_norm
from skfairdro._utils.types import Floats, Indices
from skfairdro._verify.balls.view import ModelView
from skfairdro.wdro._certificate import Witness
from skfairdro.wdro._losses import MarginLoss, margins

Objective = Callable[[Tensor, Indices], Tensor]
"""One number a row, from the model's outputs and the positions of the rows."""

BUDGET = 1 - 1e-12
"""What a witness may spend, so that its cost is within the budget however it is summed."""

_CELLS_AT_ONCE = 2**21
_PAIRS_AT_ONCE = 2048
_NEGLIGIBLE_WEIGHT = 1e-100


@dataclass(frozen=True)
class Shift:
    """Some rows, each with a move in scaled units, its label there and the whole distance."""

    rows: Indices
    moves: Floats
    y: NDArray[Any]
    distance: Floats

    def __getitem__(self, index: Any) -> "Shift":
        return Shift(self.rows[index], self.moves[index], self.y[index], self.distance[index])


def join(shifts: Sequence[Shift]) -> Shift:
    """Several shifts as one."""
    return Shift(*map(np.concatenate, zip(*(vars(s).values() for s in shifts), strict=True)))


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows with their targets (class indices or numbers) and weights that sum to one.

    ``method`` names the Lipschitz constant; ``local`` adds bounds on balls around each row.
    ``saturates`` says that the model shows only probabilities, which hide the loss of far rows,
    and ``single`` that it computes in less than float64.
    """

    view: ModelView
    X: Any
    y: NDArray[Any]
    weight: Floats
    classes: NDArray[Any] | None
    loss: MarginLoss
    norm: float
    method: str = "auto"
    local: bool = True
    saturates: bool = False
    single: bool = False
    domain: Domain = field(kw_only=True, default=None)  # type: ignore[assignment]

    @property
    def reason(self) -> str | None:
        return self.view.reason

    @property
    def notes(self) -> list[str]:
        return []

    @property
    def fitted_values(self) -> NDArray[Any]:
        return self.logits[:, 0] if self.classes is None else decide(self.logits, self.view.cut)

    def __len__(self) -> int:
        return len(self.y)

    @property
    def n_movable(self) -> int:
        return len(self.view.scale)

    @property
    def moving(self) -> dict[Hashable, int]:
        """Where in X each column that moves is."""
        return dict(zip(self.view.movement.names, self.view.table.positions, strict=True))

    @property
    def linear(self) -> bool:
        return self.view.weights is not None

    @cached_property
    def everyone(self) -> Indices:
        return np.arange(len(self))

    @cached_property
    def logits(self) -> Floats:
        """The outputs of the rows as they are, with one column a class or one for a number."""
        parts = [self.view.logits(self.everyone[part]).detach() for part in self.chunks(len(self))]
        return torch.cat(parts).numpy()

    @cached_property
    def near_tie(self) -> Floats:
        """For each row, a lead so small that the real model's rounding may decide it."""
        usual = (1e-5 if self.single else 1e-12) * (1 + np.abs(self.logits).max(axis=1))
        return np.maximum(usual, 2 * self.view.rounding_error)

    @cached_property
    def losses(self) -> Floats:
        return self.loss_at(self.logits, self.y)

    @cached_property
    def empirical(self) -> float:
        return float(self.weight @ self.losses)

    @cached_property
    def predicted(self) -> Indices:
        """The real model's decisions."""
        return self.view.predictions(self.X)

    def loss_at(self, outputs: Floats, y: NDArray[Any]) -> Floats:
        return self.loss.of(torch.from_numpy(margins_at(outputs, y))).numpy()

    def chunks(self, n_rows: int, width: int = 1) -> Iterator[slice]:
        """Slices of bounded memory, for arrays of ``width`` times the larger side of the model."""
        cells = width * max(self.view.n_outputs, self.n_movable if width == 1 else 1)
        size = min(max(_CELLS_AT_ONCE // cells, 1), 4096)
        return (slice(start, start + size) for start in range(0, n_rows, size))

    def evaluate(self, objective: Objective, rows: Indices, moves: Floats) -> Floats:
        """``objective`` of the moved rows; minus infinity where the model gives no number."""
        values = np.full(len(rows), -np.inf)
        # An unknown model may refuse moved rows, as a logarithm refuses negative ones.
        refusals = () if self.view.differentiable else (ValueError,)
        for part in self.chunks(len(rows)):
            with torch.no_grad(), np.errstate(all="ignore"), suppress(*refusals):
                values[part] = objective(self.view.logits(rows[part], moves[part]), rows[part])
        return np.where(np.isfinite(values), values, -np.inf)

    def gradient(self, objective: Objective, rows: Indices, moves: Floats) -> tuple[Floats, Floats]:
        """``objective`` and its gradient in the moves, which is zero if the model has none."""
        gradients = np.zeros(moves.shape)
        if not self.view.differentiable:
            return self.evaluate(objective, rows, moves), gradients
        values = np.empty(len(rows))
        with torch.enable_grad():
            for part in self.chunks(len(rows)):
                delta = torch.tensor(moves[part], requires_grad=True)
                value = objective(self.view.logits(rows[part], delta), rows[part])
                values[part] = value.detach()
                gradients[part] = torch.autograd.grad(value.sum(), delta)[0]
        gradients[~np.isfinite(gradients)] = 0
        return np.where(np.isfinite(values), values, -np.inf), gradients

    def directions(self, label: int) -> Floats:
        """The matrix that takes outputs to the margins of ``label``."""
        if self.loss.regression:
            return np.array([[1.0], [-1.0]])
        identity = np.eye(self.view.n_outputs)
        return np.delete(identity, label, axis=0) - identity[label]

    def by_label(self, y: NDArray[Any]) -> Iterator[tuple[int, Indices]]:
        """Each label in ``y`` and where it stands. Numeric targets all count as one label."""
        labels = np.zeros(len(y), dtype=np.intp) if self.loss.regression else y
        return ((label, np.flatnonzero(labels == label)) for label in np.unique(labels).tolist())

    @cached_property
    def label_slopes(self) -> Floats:
        """A Lipschitz constant of each margin of each label."""
        if self.loss.regression:
            return np.tile(self.view.lipschitz(np.ones((1, 1)), self.norm, self.method), (1, 2))
        n_classes = self.view.n_outputs
        identity, table = np.eye(n_classes), np.zeros((n_classes, n_classes))
        pairs = np.array(np.triu_indices(n_classes, 1))
        for start in range(0, pairs.shape[1], _PAIRS_AT_ONCE):
            j, k = pairs[:, start : start + _PAIRS_AT_ONCE]
            constants = self.view.lipschitz(identity[k] - identity[j], self.norm, self.method)
            table[j, k] = table[k, j] = constants
        return table[identity == 0].reshape(n_classes, -1)

    @cached_property
    def label_rays(self) -> Floats:
        """For each margin of each label, a unit move along which it keeps rising far away."""
        labels = range(1 if self.loss.regression else self.view.n_outputs)
        moves, _ = self.view.rays(np.vstack([self.directions(k) for k in labels]), self.norm)
        return moves.reshape(len(labels), -1, self.n_movable)

    def slopes(self, rows: Indices, y: NDArray[Any]) -> Floats:
        """A Lipschitz constant of each margin of each row, given which of its cells can move."""
        movable = self.view.movable[rows]
        slopes = self.label_slopes[np.zeros(len(rows), np.intp) if self.loss.regression else y]
        slopes[~movable.any(axis=1)] = 0
        if self.view.weights is not None:
            partial = np.flatnonzero(~movable.all(axis=1))
            for label, found in self.by_label(y[partial]):
                for k, weights in enumerate(self.directions(label) @ self.view.weights):
                    exact = dual_norm(movable[partial[found]] * weights, self.norm)
                    slopes[partial[found], k] = exact * (1 + 1e-12)
        return slopes

    def reach(self, rows: Indices, y: NDArray[Any], radii: Floats, quick: bool = False) -> Floats:
        """An upper bound on each margin of each row, anywhere within its radius."""
        bounds = np.empty((len(rows), self.label_slopes.shape[1]))
        method = self.method if self.local and not quick else "fast"
        for label, found in self.by_label(y):
            bounds[found] = self.view.bound(
                rows[found], radii[found], self.directions(label), self.norm, method
            )
        return bounds - np.outer(y, [1, -1]) if self.loss.regression else bounds

    def stay(self, rows: Indices) -> Shift:
        """The shift that leaves ``rows`` where they are."""
        return Shift(rows, np.zeros((len(rows), self.n_movable)), self.y[rows], np.zeros(len(rows)))

    def place(self, shift: Shift, shares: Floats) -> tuple[Shift, Floats]:
        """All rows and their weights, once ``shares`` of the shifted rows' weight has moved."""
        shares = np.where(shares * self.weight[shift.rows] > _NEGLIGIBLE_WEIGHT, shares, 0)
        left = 1 - np.bincount(shift.rows, shares, len(self))
        whole = join([self.stay(self.everyone), shift])
        weight = np.concatenate([left, shares], dtype=np.float64) * self.weight[whole.rows]
        kept = np.flatnonzero(weight > 0)
        kept = kept[np.argsort(whole.rows[kept], kind="stable")]
        return whole[kept], weight[kept]

    def witness(self, shift: Shift, weight: Floats) -> Witness:
        """The rows that ``place`` gave, in the user's terms."""
        y = shift.y if self.classes is None else self.classes[shift.y]
        X = in_format_of(self.view.shifted(shift.rows, shift.moves), self.X)
        return Witness(X, y, weight, shift.rows, shift.distance)

    @cached_property
    def unmoved(self) -> Witness:
        return self.witness(*self.place(self.stay(self.everyone[:0]), np.zeros(0)))


def margins_at(outputs: Floats, y: NDArray[Any]) -> Floats:
    """``margins`` for arrays."""
    return margins(torch.tensor(outputs), torch.tensor(y)).numpy()
