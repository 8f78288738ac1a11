"""The stochastic penalty-barrier method."""

import math
from dataclasses import dataclass

import numpy as np

from skfairdro._utils.types import Floats
from skfairdro._utils.validation import NONE, POSITIVE, number
from skfairdro.fairness.solvers._base import Problem, Solver, State, setting

_MULTIPLIER_RANGE = (1e-9, 100.0)
_PENALTY_RANGE = (0.1, 1.0)


@dataclass(kw_only=True, repr=False, eq=False)
class PBM(Solver):
    """Stochastic penalty-barrier method, ``solver="pbm"``.

    A step descends ``F + sum(y p phi(c / p))``, where ``phi`` is quadratic above -1/2 and
    logarithmic below. Then each multiplier ``y`` moves towards ``y phi'(c / p)``, and each penalty
    ``p`` towards ``p / phi'(c)``.

    Parameters
    ----------
    tau : float or None, default=None
        The size of plain gradient steps. None uses the estimator's AdamW and ``learning_rate``.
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
