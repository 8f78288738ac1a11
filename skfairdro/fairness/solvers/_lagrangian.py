"""The solvers that descend the loss plus weighted constraints. They differ in those weights."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from skfairdro._utils.types import Floats
from skfairdro._utils.validation import NONE, POSITIVE, integer, number, options
from skfairdro.fairness.solvers._base import Problem, Solver, State, setting

_MULTIPLIER_RANGE = (1e-9, 100.0)  # both are PBM's
_PENALTY_RANGE = (0.1, 1.0)


@dataclass(kw_only=True, repr=False, eq=False)
class Penalty(Solver):
    """Descent on ``F + strength * sum(max(c, 0))``, ``solver="penalty"``.

    Nothing adapts ``strength`` to the bound. Too little misses the bound; too much overshoots it,
    since noise in a sample looks like a violation.

    Parameters
    ----------
    tau : float or None, default=None
        The size of plain gradient steps. None uses the estimator's ``optimizer``.
    strength : float, default=1.0
        The weight of the penalty. Zero trains without constraints.
    constraint_batch_size, hard_rates, anneal
        See :class:`Solver`.

    Examples
    --------
    >>> from skfairdro.fairness.solvers import Penalty
    >>> Penalty(strength=2.0)
    Penalty(strength=2.0)
    """

    constraint_batch_size: int | str = setting("auto", options("auto") | integer(1), paper=12)
    tau: float | None = setting(None, NONE | POSITIVE, paper=0.05)
    strength: float = setting(1.0, number(0), paper=0.5)

    def step(self, problem: Problem, state: State) -> None:
        weigh = (lambda values: self.strength * (values > 0)) if self.strength else None
        problem.descend(problem.gradient(weigh), self.tau)


@dataclass(kw_only=True, repr=False, eq=False)
class PrimalDual(Solver):
    """Projected descent-ascent, ``solver="primal_dual"``.

    On one sample, a step moves the multipliers ``y`` by ``eta c``, keeps them between zero and
    ``max_multiplier``, and then descends ``F + y . c``.

    Parameters
    ----------
    tau : float or None, default=None
        The size of plain gradient steps. None uses the estimator's ``optimizer``.
    eta : float, default=0.1
        The step size of the multipliers: the integral gain of a PI controller.
    proportional_gain : float, default=0.0
        If positive, multipliers also move by this times the change in a moving average of ``c``.
        That damps their oscillation.
    nu : float, default=0.9
        The share of its old value that the moving average keeps.
    max_multiplier : float, default=100.0
        The largest multiplier.
    constraint_batch_size, hard_rates, anneal
        See :class:`Solver`.

    References
    ----------
    The PI controller is nuPI, arXiv 2406.04558, as implemented in Cooper 1.0.

    Examples
    --------
    >>> from skfairdro.fairness.solvers import PrimalDual
    >>> PrimalDual(proportional_gain=1.0)
    PrimalDual(proportional_gain=1.0)
    """

    tau: float | None = setting(None, NONE | POSITIVE)
    eta: float = setting(0.1, number(0), paper=0.01)
    proportional_gain: float = setting(0.0, number(0))
    nu: float = setting(0.9, number(0, 1), paper=0.01)
    max_multiplier: float = setting(100.0, POSITIVE)

    def initial(self) -> dict[str, float]:
        return {"multipliers": 0.0, "average": 0.0}

    def step(self, problem: Problem, state: State) -> None:
        def weigh(values: Floats) -> Floats:
            change = (1 - self.nu) * (values - state["average"])
            state["average"] = state["average"] + change
            moved = state["multipliers"] + self.eta * values + self.proportional_gain * change
            state["multipliers"] = moved.clip(0, self.max_multiplier)
            return state["multipliers"]

        problem.descend(problem.gradient(weigh), self.tau)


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
        average = average if average.shape == weights.shape else weights  # some were frozen since
        drift = weights - average
        slack_drift = state["slacks"] - state["slack_average"]
        state["average"] = average.add(drift, alpha=self.beta)
        state["slack_average"] = state["slack_average"] + self.beta * slack_drift
        return gradient.add_(drift, alpha=self.mu), slack_gradient + self.mu * slack_drift


@dataclass(kw_only=True, repr=False, eq=False)
class PBM(Solver):
    """Stochastic penalty-barrier method, ``solver="pbm"``.

    A step descends ``F + sum(y p phi(c / p))``, where ``phi`` is quadratic above -1/2 and
    logarithmic below. Then each multiplier ``y`` moves towards ``y phi'(c / p)``, and each penalty
    ``p`` towards ``p / phi'(c)``.

    Parameters
    ----------
    tau : float or None, default=None
        The size of plain gradient steps. None uses the estimator's ``optimizer``.
    multiplier_memory, penalty_memory : float, default=0.9
        The share of its old value that each keeps at a step of the first epoch. In epoch ``e`` a
        memory ``m`` becomes ``1 - 1 / (sqrt(e) + 1 / (1 - m))``.
    initial_multiplier : float, default=0.1
        Multipliers change only by factors, so where they start matters.
    constraint_batch_size, hard_rates, anneal
        See :class:`Solver`.

    References
    ----------
    Bosak et al., arXiv 2605.18618, as implemented in humancompatible-train 0.4.2.

    Examples
    --------
    >>> from skfairdro.fairness.solvers import PBM
    >>> PBM.paper().initial_multiplier
    1e-09
    """

    tau: float | None = setting(None, NONE | POSITIVE)
    multiplier_memory: float = setting(0.9, number(0, 1))
    penalty_memory: float = setting(0.9, number(0, 1))
    initial_multiplier: float = setting(0.1, number(*_MULTIPLIER_RANGE, "[]"), paper=1e-9)

    def initial(self) -> dict[str, float]:
        return {"multipliers": self.initial_multiplier, "penalties": _PENALTY_RANGE[1]}

    def step(self, problem: Problem, state: State) -> None:
        def weigh(values: Floats) -> Floats:
            y, p = state["multipliers"], state["penalties"]
            coefficients = y * _slope(values / p)
            y = y + _pace(self.multiplier_memory, problem.epoch) * (coefficients - y)
            p = p + _pace(self.penalty_memory, problem.epoch) * (p / _slope(values) - p)
            state.update(multipliers=y.clip(*_MULTIPLIER_RANGE), penalties=p.clip(*_PENALTY_RANGE))
            return coefficients

        problem.descend(problem.gradient(weigh), self.tau)


def _slope(v: Floats) -> Floats:
    """The derivative of the quadratic-logarithmic barrier."""
    return np.where(v >= -0.5, 1 + v, -0.25 / np.minimum(v, -0.5))


def _pace(memory: float, epoch: int) -> float:
    return 1 / (math.sqrt(epoch) + 1 / (1 - memory))
