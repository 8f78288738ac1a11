"""Stochastic Ghost: sequential quadratic programming with a multilevel estimate of the step."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from skfairdro._utils.validation import POSITIVE, Rule, integer, number
from skfairdro.fairness.solvers._base import Solver, State
from skfairdro.fairness.solvers._problem import Problem, Vector
from skfairdro.fairness.solvers._subproblems import least_violation, quadratic_direction


@dataclass(kw_only=True, repr=False, eq=False)
class Ghost(Solver):
    """Stochastic Ghost, ``solver="ghost"``.

    On a sample, the direction ``d`` minimises ``g . d + tau |d|^2 / 2`` subject to
    ``c + J d <= kappa`` and ``|d|_inf <= beta``, where ``kappa`` is relaxed just enough to leave a
    solution. That is not linear in the sample, so it is biased. A multilevel estimator removes the
    bias: to the direction on a small sample it adds the change in direction between a sample of
    random size and its two halves, divided by the probability of that size.

    Parameters
    ----------
    gamma : float, default=0.3
        The first step size.
    zeta : float, default=0.001
        After each step, the step size is multiplied by one minus ``zeta`` times itself.
    tau : float, default=1.0
        The weight of the quadratic term.
    beta : float, default=10.0
        The largest change of one weight in ``d``.
    rho : float, default=0.8
        The largest change of one weight when finding ``kappa``; at most ``beta``.
    relaxation : float, default=0.9
        The share of the way that ``kappa`` goes from the present violation to the least one that
        the linear model allows within ``rho``.
    p : float, default=0.6
        Level ``N``, with halves ``2**N`` times the batch, is drawn in proportion to
        ``(1 - p)**N``.
    max_level : int, default=3
        The highest level. The estimate's mean is the mean direction on ``2**(max_level + 1)``
        batches.
    max_constraints : int, default=12
        With more constraints than this, a step takes the ones that are most violated on a separate
        sample. Each costs a backward pass.
    constraint_batch_size, hard_rates, anneal
        See :class:`Solver`.

    References
    ----------
    Facchinei and Kungurtsev (2023), as used in arXiv 2507.04033.

    Examples
    --------
    >>> from skfairdro.fairness.solvers import Ghost
    >>> Ghost.paper().p
    0.4
    """

    gamma: float = 0.3
    zeta: float = 0.001
    tau: float = 1.0
    beta: float = 10.0
    rho: float = 0.8
    relaxation: float = 0.9
    p: float = 0.6
    max_level: int = 3
    max_constraints: int = 12

    _min_steps: ClassVar[int] = 400
    _paper: ClassVar[dict[str, Any]] = {
        "gamma": 0.05,
        "zeta": 0.05,
        "relaxation": 0.5,
        "p": 0.4,
        "max_level": 10,
    }
    _rules: ClassVar[dict[str, Rule]] = {
        "gamma": number(0, 1, "(]"),
        "zeta": number(0, 1),
        "tau": POSITIVE,
        "beta": POSITIVE,
        "rho": POSITIVE,
        "relaxation": number(0, 1, "(]"),
        "p": number(0, 1, "()"),
        "max_level": Rule("an integer from 0 to 12", lambda n: integer(0).accepts(n) and n <= 12),
        "max_constraints": integer(1),
    }

    def step(self, problem: Problem, state: State) -> None:
        if self.rho > self.beta:
            raise ValueError(
                f"solver__rho={self.rho} exceeds solver__beta={self.beta}, so a step may have no "
                "solution. Lower rho or raise beta."
            )
        gamma = state.get("gamma", self.gamma)
        problem.descend(problem.weights.new_tensor(-self._estimate(problem)), gamma)
        state["gamma"] = gamma * (1 - self.zeta * gamma)

    def _estimate(self, problem: Problem) -> Vector:
        chosen = np.arange(problem.n_constraints)
        if len(chosen) > self.max_constraints:
            chosen = np.argsort(problem.violations())[-self.max_constraints :]
        chances = (1 - self.p) ** np.arange(self.max_level + 1)
        chances /= chances.sum()
        level = int(problem.rng.choice(len(chances), p=chances))
        small, first, second = (problem.linearize(n, chosen) for n in (1, 2**level, 2**level))
        both = [(a + b) / 2 for a, b in zip(first, second, strict=True)]
        halves = (self._direction(*first) + self._direction(*second)) / 2
        return self._direction(*small) + (self._direction(*both) - halves) / chances[level]

    def _direction(self, gradient: Vector, values: Vector, jacobian: Vector) -> Vector:
        if not np.isfinite(gradient.sum() + jacobian.sum()):
            return np.full_like(gradient, np.nan)  # the engine reports the divergence
        kappa = (1 - self.relaxation) * values.max(initial=0)
        kappa += self.relaxation * least_violation(values, jacobian, self.rho)
        return quadratic_direction(gradient, values - kappa, jacobian, self.tau, self.beta)
