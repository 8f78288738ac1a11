"""Any fitted model, seen from some rows as a float64 function of their moves."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from skfairdro._data.containers import slices
from skfairdro._data.movement import MovableRows
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro._verify.lipschitz.constants import MARGIN
from skfairdro._verify.model import OpenedModel, StagedModel
from skfairdro._verify.network.relaxation import Region
from skfairdro._verify.network.stages import Stage, run
from skfairdro._verify.trees.ensemble import Ensemble

Objective = Callable[[Tensor, Indices], Tensor]
"""One number a row, from the model's outputs and the positions of the rows."""

_ROWS_AT_ONCE, _CELLS_AT_ONCE = 4096, 2**22


class ModelView:
    """A model at ``n`` rows, as a function of moves ``delta`` of its ``m`` movable columns.

    A move of 1 changes a raw value by the column's ``scale``. The ``K`` outputs are logits, with
    ``(0, logit)`` for two classes, or a regressor's predictions. ``rows`` are always positions
    among the ``n``, and ``directions`` is a (D, K) matrix of combinations of the outputs.

    This class only asks the real model, and proves nothing. A ``StagedView`` gives ``logits`` as
    they were read, with gradients, and bounds on balls. A ``bounded`` one is flat far from the
    rows, and has ``spans`` and ``propose``; its ``bound`` is finite at an infinite radius too.

    Attributes
    ----------
    spread : ndarray of shape (m,)
        The usual size of each column's differences, in raw units.
    reading : StagedModel, Ensemble or None
        The model as it was read; None if it was not, or the guard refused the reading.
    reason : str or None
        Why no upper bound can be proved on balls, or None if one can.
    movable : ndarray of shape (n, m)
        Which cells may move: those that are not missing, unless :meth:`follow` has said otherwise.
    signs : ndarray of shape (m,) or None
        If the bounds hold only for moves with these signs, where 0 allows both.
    weights : ndarray of shape (K, m) or None
        For a linear model, the change of its outputs per scaled unit.
    rounding_error : float or ndarray of shape (n,)
        How far the real model's outputs may be from the reading around each row, if that is more
        than a millionth of their size.
    """

    differentiable = bounded = False
    weights: Floats | None = None
    signs: Indices | None = None
    reading: StagedModel | Ensemble | None = None
    reason: str | None = None
    rounding_error: Any = 0.0

    def __init__(self, opened: OpenedModel, table: MovableRows, spread: Floats) -> None:
        self.opened, self.table, self.spread = opened, table, spread
        self.black_box, self.n_outputs, self.cut = opened.black_box, opened.n_outputs, opened.cut
        self.scale, self.movable = table.scale, table.movable()

    def follow(self, signs: Indices, movable: Mask) -> None:
        """Cover only moves with these signs in these cells, if this kind of view gains by that."""

    def outputs(self, X: Any) -> Floats:
        """The outputs at raw rows, which pass through the model's own steps and encoder."""
        return self.black_box.scores(X)

    def logits(self, rows: ArrayLike, delta: Any = None) -> Tensor:
        """The (b, K) outputs at ``rows`` moved by ``delta``. Missing cells stay where they are."""
        moved = self.table.shifted(np.asarray(rows), delta)
        return torch.from_numpy(self.outputs(moved))

    def bound(
        self, rows: Indices, radii: ArrayLike, directions: Floats, norm: float, method: str = "auto"
    ) -> Floats:
        """(b, D) certified upper bounds on ``direction . logits`` within each row's radius."""
        return np.full((len(rows), len(np.atleast_2d(directions))), math.inf)

    def lipschitz(self, directions: ArrayLike, norm: float, method: str = "auto") -> Floats:
        """Certified slopes of each ``direction . logits``, per scaled unit in ``norm``.

        They hold from every row, for moves of any length, and are infinite where none is proved.
        """
        return np.where(np.atleast_2d(directions).any(axis=1), math.inf, 0.0)

    def rays(self, directions: ArrayLike, norm: float) -> tuple[Floats, Floats]:
        """(D, m) unit moves along which each ``direction . logits`` keeps rising, and slopes."""
        n_directions = len(np.atleast_2d(directions))
        return np.zeros((n_directions, len(self.scale))), np.zeros(n_directions)

    def spans(self, rows: Indices) -> Floats:
        """For each row, a distance within which it reaches every output that it can reach."""
        return np.full(len(rows), math.inf)

    def propose(
        self, objective: Objective, rows: Indices, start: Floats, radii: Floats, norm: float
    ) -> Floats:
        """Moves within ``radii`` that may beat the moves ``start``, past what gradients see."""
        return start


class StagedView(ModelView, ABC):
    """``stages`` applied to a state, which is each row's ``origin`` plus what its move adds.

    The state is moved by the columns ``driven``, in which a column that feeds several of the
    model's inputs may be repeated.
    """

    differentiable = True
    stages: Sequence[Stage]
    origin: Tensor
    driven: Indices | slice = slice(None)

    def __init__(self, view: ModelView, model: StagedModel) -> None:
        super().__init__(view.opened, view.table, view.spread)
        self.reading, self.reason = model, model.reason
        self.model, self.feeds = model, view.opened.feeds(view.table.positions)
        self.steps = self.feeds.factors * self.scale[self.feeds.columns]

    def _received(self) -> Iterator[Any]:
        """The rows as the final estimator gets them, in parts of bounded memory."""
        n_rows, n_moves = self.movable.shape
        n_parts = min(n_rows, math.ceil(n_rows * n_moves / _CELLS_AT_ONCE))
        for part in np.array_split(np.arange(n_rows), n_parts):
            yield self.opened.received(self.table.shifted(part))

    def _stretch(self, norm: float) -> float:
        """How much longer a move can be over the columns ``driven``."""
        repeats = np.bincount(np.arange(len(self.scale))[self.driven], minlength=1)
        return float(repeats.max(initial=1)) ** (1 / norm)

    @torch.no_grad()
    def outputs(self, X: Any) -> Floats:
        parts = self.model.state(self.opened.received(X)).split(_ROWS_AT_ONCE)
        return torch.cat([run(self.model.stages, part) for part in parts]).numpy()

    def logits(self, rows: ArrayLike, delta: Any = None) -> Tensor:
        return run(self.stages, self._state(np.asarray(rows), delta))

    def _state(self, rows: Indices, delta: Any = None) -> Tensor:
        if delta is None:
            return self.origin.index_select(0, torch.tensor(rows))
        delta = delta if isinstance(delta, Tensor) else torch.from_numpy(np.array(delta, float))
        moves = delta.double() * torch.from_numpy(self.movable[rows])
        return self._moved(rows, moves[:, self.driven])

    @torch.no_grad()
    def bound(
        self, rows: Indices, radii: ArrayLike, directions: Floats, norm: float, method: str = "auto"
    ) -> Floats:
        """Each is the lesser of the relaxation's and of the one that :meth:`lipschitz` gives."""
        rows, vectors = np.asarray(rows), as_vectors(directions)
        radii = np.broadcast_to(np.asarray(radii, dtype=np.float64), rows.shape)
        slopes = torch.from_numpy(self.lipschitz(vectors, norm, method))
        bounds = torch.outer(torch.tensor(radii), slopes).nan_to_num(0, math.inf)
        for part in like_radii(radii, self._rows_at_once(len(vectors), norm, method)):
            centres: list[Tensor] = []
            values = run(self.stages, self._state(rows[part]), centres) @ vectors.T
            reach = self._stretch(norm) * radii[part]
            if (region := self._region(rows[part], centres, reach, norm, method)) is not None:
                rise = region.rise(vectors).nan_to_num(math.inf, math.inf).clamp(min=0) * MARGIN
                bounds[part] = bounds[part].minimum(rise)
            bounds[part] += values
        return bounds.numpy()

    @abstractmethod
    def _moved(self, rows: Indices, moves: Tensor) -> Tensor:
        """The state after ``moves`` of the columns ``driven``."""

    @abstractmethod
    def _rows_at_once(self, n_directions: int, norm: float, method: str) -> int:
        """How many rows a region should hold."""

    @abstractmethod
    def _region(
        self, rows: Indices, centres: list[Tensor], radii: Floats, norm: float, method: str
    ) -> Region[Tensor] | None:
        """The balls around ``rows``, or None if the stages have no relaxation."""


def like_radii(radii: Floats, size: int) -> list[Indices]:
    """Positions in chunks of at most ``size``. A chunk's work grows with its largest radius."""
    order = np.argsort(radii, kind="stable")
    return [order[part] for part in slices(len(order), size)]


def as_vectors(directions: ArrayLike) -> Tensor:
    return torch.tensor(np.atleast_2d(np.asarray(directions, dtype=np.float64)))
