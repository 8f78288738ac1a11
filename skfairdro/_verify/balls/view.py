"""Any fitted model, seen from some rows as a float64 function of their moves."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from skfairdro._data.movable_rows import MovableRows
from skfairdro._data.movement import Movement
from skfairdro._models.black_box import BlackBox
from skfairdro._utils.types import Floats, Indices, Mask


@dataclass
class ModelView:
    """A model at ``n`` rows, as a function of moves ``delta`` of its ``m`` movable columns.

    A move of 1 changes a raw value by the column's ``scale``. The ``K`` outputs are logits, with
    ``(0, logit)`` for two classes, or a regressor's predictions. ``rows`` are always positions
    among the ``n``, and ``directions`` is a (D, K) matrix of combinations of the outputs.

    This class only asks the real model, and proves nothing. A prover's subclass gives ``logits``
    as it has read them, and ``bound``. Gradients, ``weights``, ``lipschitz`` and ``rays`` are
    further abilities that it may lack. A ``bounded`` view is flat far from the rows, and has
    ``spans`` and ``leap``; its ``bound`` is finite at an infinite radius too.

    Attributes
    ----------
    movable : ndarray of shape (n, m)
        Which cells may move: those that are not missing.
    n_outputs : int
        ``K``.
    cut : float
        With two classes, the second is predicted where its logit leads by more than this.
    reason : str or None
        Why no upper bound can be proved, or None if one can.
    misread : bool
        Whether a prover read the model, and its reading differed from the real model.
    rounding_error : float or ndarray of shape (n,)
        How far the real model's outputs may be from the reading around each row, if that is more
        than a millionth of their size.
    """

    movement: Movement
    table: MovableRows
    black_box: BlackBox
    movable: Mask
    n_outputs: int
    cut: float
    reason: str | None
    misread: bool = field(default=False, kw_only=True)
    rounding_error: Any = field(default=0.0, kw_only=True)

    differentiable: ClassVar[bool] = False
    bounded: ClassVar[bool] = False

    @property
    def scale(self) -> Floats:
        """Raw units in a scaled unit, for each movable column."""
        return self.movement.scale

    @property
    def weights(self) -> Floats | None:
        """For a linear model, the (K, m) change of its outputs per scaled unit; else None."""
        return None

    def shifted(self, rows: ArrayLike, delta: Any = None) -> Any:
        """Raw ``rows`` moved by ``delta``, in the container of X."""
        return self.table.shifted(np.asarray(rows), 0 if delta is None else as_floats(delta))

    def moves(self, rows: ArrayLike, delta: Any) -> Floats:
        """The moves that :meth:`shifted` stores after rounding; none is longer than asked for."""
        return self.table.moves(np.asarray(rows), as_floats(delta))

    def predictions(self, X: Any) -> Indices:
        """The class indices that the real model's ``predict`` gives to raw rows."""
        return self.black_box.predictions(X)

    def outputs(self, X: Any) -> Floats:
        """The outputs at raw rows, which pass through the model's own steps and encoder."""
        return self.black_box.scores(X)

    def logits(self, rows: ArrayLike, delta: Any = None) -> Tensor:
        """The (b, K) outputs at ``rows`` moved by ``delta``. Missing cells stay where they are."""
        return torch.from_numpy(self.outputs(self.shifted(rows, delta)))

    def bound(
        self,
        rows: ArrayLike,
        radii: ArrayLike,
        directions: ArrayLike,
        norm: float,
        method: str = "auto",
    ) -> Floats:
        """(b, D) certified upper bounds on ``direction . logits`` within each row's radius."""
        radii = np.broadcast_to(as_floats(radii), np.shape(rows))[:, None]
        values = self.logits(rows).detach().numpy() @ np.atleast_2d(directions).T
        return values + np.where(radii > 0, self.lipschitz(directions, norm, method), 0) * radii

    def lipschitz(self, directions: ArrayLike, norm: float, method: str = "auto") -> Floats:
        """Certified slopes of each ``direction . logits``, per scaled unit in ``norm``.

        They hold from every row, for moves of any length, and are infinite where none is proved.
        """
        return np.where(np.atleast_2d(directions).any(axis=1), math.inf, 0.0)

    def rays(self, directions: ArrayLike, norm: float) -> tuple[Floats, Floats]:
        """(D, m) unit moves along which each ``direction . logits`` keeps rising, and slopes."""
        n_directions = len(np.atleast_2d(directions))
        return np.zeros((n_directions, len(self.scale))), np.zeros(n_directions)

    def spans(self, rows: ArrayLike) -> Floats:
        """For each row, a distance within which it reaches every output that it can reach."""
        return np.full(np.shape(rows), math.inf)

    def leap(
        self,
        objective: Callable[[Tensor, Indices], Tensor],
        rows: Indices,
        start: Floats,
        radii: Floats,
        norm: float,
    ) -> Floats:
        """Moves within ``radii`` that may beat the moves ``start``, past what gradients see."""
        return start


def as_floats(values: Any) -> Floats:
    """A tensor or an array as a contiguous float64 array."""
    values = values.detach().numpy() if isinstance(values, Tensor) else values
    return np.ascontiguousarray(values, dtype=np.float64)
