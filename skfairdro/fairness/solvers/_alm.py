"""The stochastic linearized augmented Lagrangian method, and its smoothed form."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from skfairdro._utils.types import Floats
from skfairdro._utils.validation import POSITIVE, number
from skfairdro.fairness.solvers._base import Problem, Solver, State, setting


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

    tau: float = setting(0.3, POSITIVE, paper=0.01)
    eta: float = setting(0.05, number(0), paper=0.05)
    rho: float = setting(1.0, number(0), paper=1.0)
    max_multiplier: float = setting(10.0, POSITIVE)

    def initial(self) -> dict[str, float]:
        return {"multipliers": 0.0, "slacks": 0.0}

    def step(self, problem: Problem, state: State) -> None:
        gradient, slack_gradient = self._gradients(problem, state)
        problem.descend(gradient, self.tau)
        state["slacks"] = np.maximum(state["slacks"] - self.tau * slack_gradient, 0)

    def _gradients(self, problem: Problem, state: State) -> tuple[Tensor, Floats]:
        """Move the multipliers; return the gradients in the weights and in the slacks."""
        residual = problem.violations() + state["slacks"]
        multipliers = state["multipliers"] + self.eta * residual
        multipliers /= max(1, np.sqrt(multipliers @ multipliers) / self.max_multiplier)
        state["multipliers"] = multipliers
        coefficients = multipliers + self.rho * residual
        return problem.gradient(lambda _: coefficients), coefficients


@dataclass(kw_only=True, repr=False, eq=False)
class SSLALM(ALM):
    """Stochastic smoothed and linearized augmented Lagrangian, ``solver="ssl_alm"``.

    This is :class:`ALM` with a further term ``mu |x - z|^2 / 2``, which holds the weights and
    slacks ``x`` near a moving average ``z`` of their past values.

    Parameters
    ----------
    mu : float, default=0.5
        The weight of the smoothing term.
    beta : float, default=0.5
        The share of the way that ``z`` moves to ``x`` at each step.
    tau, eta, rho, max_multiplier
        See :class:`ALM`.
    constraint_batch_size, hard_rates, anneal
        See :class:`Solver`.

    References
    ----------
    Huang, Zhang and Alacaoglu, arXiv 2504.07607.

    Examples
    --------
    >>> from skfairdro.fairness.solvers import SSLALM
    >>> SSLALM.paper().mu
    2.0
    """

    mu: float = setting(0.5, number(0), paper=2.0)
    beta: float = setting(0.5, number(0, 1, "(]"), paper=0.5)

    def initial(self) -> dict[str, float]:
        return super().initial() | {"slack_average": 0.0}

    def _gradients(self, problem: Problem, state: State) -> tuple[Tensor, Floats]:
        gradient, slack_gradient = super()._gradients(problem, state)
        weights = problem.weights
        average = state.get("average", weights).to(weights)
        drift = weights - average
        slack_drift = state["slacks"] - state["slack_average"]
        state["average"] = average.add(drift, alpha=self.beta)
        state["slack_average"] = state["slack_average"] + self.beta * slack_drift
        return gradient.add_(drift, alpha=self.mu), slack_gradient + self.mu * slack_drift
