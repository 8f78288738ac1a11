"""The stochastic linearized augmented Lagrangian method."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from skfairdro._utils.validation import POSITIVE, Rule, number
from skfairdro.fairness.solvers._base import Solver, State
from skfairdro.fairness.solvers._problem import Problem, Vector


@dataclass(kw_only=True, repr=False, eq=False)
class ALM(Solver):
    """Stochastic linearized augmented Lagrangian, ``solver="alm"``.

    Slacks ``s >= 0`` turn the constraints into equalities ``h = c(w) + s = 0``. A step moves the
    multipliers ``y`` by ``eta h``, then ``w`` and ``s`` down the gradient of
    ``F + y . h + rho |h|^2 / 2``. The value of ``h`` and its Jacobian come from independent
    samples: squaring one sample would also penalise its variance.

    Parameters
    ----------
    tau : float, default=0.3
        The step size of the weights and slacks.
    eta : float, default=0.05
        The step size of the multipliers.
    rho : float, default=1.0
        The weight of the quadratic penalty.
    max_multiplier : float, default=10.0
        The multipliers are projected onto the ball of this radius.
    constraint_batch_size, hard_rates, anneal
        See :class:`Solver`.

    References
    ----------
    Huang, Zhang and Alacaoglu, arXiv 2504.07607.

    Examples
    --------
    >>> from skfairdro.fairness.solvers import ALM
    >>> ALM.paper().tau
    0.01
    """

    tau: float = 0.3
    eta: float = 0.05
    rho: float = 1.0
    max_multiplier: float = 10.0

    _paper: ClassVar[dict[str, Any]] = {"tau": 0.01, "eta": 0.05, "rho": 1.0}
    _rules: ClassVar[dict[str, Rule]] = {
        "tau": POSITIVE,
        "eta": number(0),
        "rho": number(0),
        "max_multiplier": POSITIVE,
    }

    def initial(self) -> dict[str, float]:
        return {"multipliers": 0.0, "slacks": 0.0}

    def step(self, problem: Problem, state: State) -> None:
        gradient, slack_gradient = self._gradients(problem, state)
        problem.descend(gradient, self.tau)
        state["slacks"] = np.maximum(state["slacks"] - self.tau * slack_gradient, 0)

    def _gradients(self, problem: Problem, state: State) -> tuple[Tensor, Vector]:
        """Move the multipliers; return the gradients in the weights and in the slacks."""
        residual = problem.violations() + state["slacks"]
        multipliers = state["multipliers"] + self.eta * residual
        multipliers /= max(1, np.sqrt(multipliers @ multipliers) / self.max_multiplier)
        state["multipliers"] = multipliers
        coefficients = multipliers + self.rho * residual
        return problem.gradient(lambda _: coefficients), coefficients
