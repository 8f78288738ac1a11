"""The stochastic constrained problem that every solver sees."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Vector = NDArray[np.float64]


class Problem(Protocol):
    """Minimise an expected loss ``F(w)`` subject to expectations ``c(w) <= 0``.

    Every call estimates ``c`` on a new, independent sample. Values of ``c`` are numpy vectors;
    weights and gradients are flat tensors.

    Attributes
    ----------
    weights : Tensor of shape (n_weights,)
        A copy of the current point. Assigning to it changes the model.
    n_constraints : int
        The length of ``c``, which may be zero.
    epoch : int
        The number of passes over the rows completed so far.
    progress : float
        The share of the steps taken so far.
    rng : numpy.random.Generator
        The source of the solver's own random choices.
    """

    weights: Tensor
    n_constraints: int
    epoch: int
    progress: float
    rng: np.random.Generator

    def violations(self) -> Vector:
        """An estimate of ``c``."""

    def gradient(
        self, weigh: Callable[[Vector], Vector] | None = None, *, objective: bool = True
    ) -> Tensor:
        """The gradient of ``F + u . c``, where the constant ``u`` is ``weigh(c)``.

        ``weigh`` sees the sample that is differentiated. Without ``weigh`` the gradient is that of
        ``F`` alone, and with ``objective=False`` that of ``u . c`` alone.
        """

    def linearize(self, scale: int, chosen: NDArray[np.intp]) -> tuple[Vector, Vector, Vector]:
        """The gradient of ``F``, and the values and Jacobian of the ``chosen`` constraints.

        The samples are ``scale`` times their usual size.
        """

    def descend(self, gradient: Tensor, size: float | None) -> None:
        """Step against ``gradient``: plainly by ``size``, or if None by the estimator's AdamW."""
