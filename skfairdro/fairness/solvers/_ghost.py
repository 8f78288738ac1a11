"""Stochastic Ghost: sequential quadratic programming with a multilevel estimate of the step.

Its two convex programs are solved in as many variables as there are constraints.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.optimize import linprog, minimize

from skfairdro._utils.types import Floats
from skfairdro._utils.validation import POSITIVE, Rule, integer, number
from skfairdro.fairness.solvers._base import Problem, Solver, State, setting

_LEVEL = Rule("an integer from 0 to 12", lambda n: integer(0).accepts(n) and n <= 12)
_TOLERANCE = 1e-9
_MAX_VERTICES = 100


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

    gamma: float = setting(0.3, number(0, 1, "(]"), paper=0.05)
    zeta: float = setting(0.001, number(0, 1), paper=0.05)
    tau: float = setting(1.0, POSITIVE)
    beta: float = setting(10.0, POSITIVE)
    rho: float = setting(0.8, POSITIVE)
    relaxation: float = setting(0.9, number(0, 1, "(]"), paper=0.5)
    p: float = setting(0.6, number(0, 1, "()"), paper=0.4)
    max_level: int = setting(3, _LEVEL, paper=10)
    max_constraints: int = setting(12, integer(1))

    _min_steps: ClassVar[int] = 400
    _step_size: ClassVar[str] = "gamma"

    def step(self, problem: Problem, state: State) -> None:
        if self.rho > self.beta:
            raise ValueError(
                f"solver__rho={self.rho} exceeds solver__beta={self.beta}, so a step may have no "
                "solution. Lower rho or raise beta."
            )
        gamma = state.get("gamma", self.gamma)
        problem.descend(problem.weights.new_tensor(-self._estimate(problem)), gamma)
        state["gamma"] = gamma * (1 - self.zeta * gamma)

    def _estimate(self, problem: Problem) -> Floats:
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

    def _direction(self, gradient: Floats, values: Floats, jacobian: Floats) -> Floats:
        if not np.isfinite(gradient.sum() + jacobian.sum()):
            return np.full_like(gradient, np.nan)  # the engine reports the divergence
        kappa = (1 - self.relaxation) * values.max(initial=0)
        kappa += self.relaxation * least_violation(values, jacobian, self.rho)
        return quadratic_direction(gradient, values - kappa, jacobian, self.tau, self.beta)


def least_violation(values: Floats, jacobian: Floats, radius: float) -> float:
    """The least ``max(0, max(values + jacobian @ d))`` over ``|d|_inf <= radius``.

    Column generation: the best mixture of the points found so far is a small linear program, and
    its dual solution names the corner of the box to add. The result is always attained by a point
    of the box, so it is safe to stop early.
    """
    violated = values > 0
    if not violated.any():
        return 0.0
    rows = jacobian[violated]
    shortest = rows.T @ np.linalg.lstsq(rows @ rows.T, -values[violated])[0]
    reached = [values, values + jacobian @ shortest.clip(-radius, radius)]
    best = reached[-1].max()
    while best > _TOLERANCE and len(reached) < _MAX_VERTICES:
        best, dual = _best_mixture(np.column_stack(reached))
        reached.append(values - radius * jacobian @ np.sign(dual @ jacobian))
        if dual @ reached[-1] >= best - _TOLERANCE:
            break
    return max(float(best), 0.0)


def _best_mixture(columns: Floats) -> tuple[float, Floats]:
    """The least largest entry of a convex mixture of the columns, and the rows' multipliers."""
    n_rows, n_columns = columns.shape
    result = linprog(
        c=np.append(np.zeros(n_columns), 1),
        A_ub=np.column_stack([columns, -np.ones(n_rows)]),
        b_ub=np.zeros(n_rows),
        A_eq=[np.append(np.ones(n_columns), 0)],
        b_eq=[1],
        bounds=[(0, None)] * n_columns + [(None, None)],
    )
    return result.fun, -result.ineqlin.marginals


def quadratic_direction(
    gradient: Floats, values: Floats, jacobian: Floats, curvature: float, radius: float
) -> Floats:
    """The ``d`` that minimises ``gradient . d + curvature |d|^2 / 2``.

    It is subject to ``values + jacobian @ d <= 0`` and ``|d|_inf <= radius``, which must have a
    solution. Given the multipliers ``d`` has a closed form, so only they are searched for.
    """

    def direction(multipliers: Floats) -> Floats:
        return ((gradient + multipliers @ jacobian) / -curvature).clip(-radius, radius)

    free = direction(np.zeros(len(values)))
    if (values + jacobian @ free <= 0).all():
        return free
    norms = np.sqrt(np.einsum("ij,ij->i", jacobian, jacobian))
    norms[norms == 0] = 1

    def negative_dual(scaled: Floats) -> tuple[float, Floats]:
        d = direction(scaled / norms)
        residual = (values + jacobian @ d) / norms
        return -(gradient @ d + curvature / 2 * (d @ d) + scaled @ residual), -residual

    result = minimize(
        negative_dual,
        np.zeros(len(values)),
        jac=True,
        method="L-BFGS-B",
        bounds=[(0, None)] * len(values),
        options={"ftol": 1e-14, "gtol": 1e-7},
    )
    return direction(result.x / norms)
