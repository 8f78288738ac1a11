"""The stochastic smoothed and linearized augmented Lagrangian method."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from skfairdro._utils.validation import Rule, number
from skfairdro.fairness.solvers._alm import ALM
from skfairdro.fairness.solvers._base import State
from skfairdro.fairness.solvers._problem import Problem, Vector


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

    mu: float = 0.5
    beta: float = 0.5

    _paper: ClassVar[dict[str, Any]] = {"mu": 2.0, "beta": 0.5}
    _rules: ClassVar[dict[str, Rule]] = {"mu": number(0), "beta": number(0, 1, "(]")}

    def initial(self) -> dict[str, float]:
        return super().initial() | {"slack_average": 0.0}

    def _gradients(self, problem: Problem, state: State) -> tuple[Tensor, Vector]:
        gradient, slack_gradient = super()._gradients(problem, state)
        weights = problem.weights
        average = state.get("average", weights).to(weights)
        drift = weights - average
        slack_drift = state["slacks"] - state["slack_average"]
        state["average"] = average.add(drift, alpha=self.beta)
        state["slack_average"] = state["slack_average"] + self.beta * slack_drift
        return gradient.add_(drift, alpha=self.mu), slack_gradient + self.mu * slack_drift
