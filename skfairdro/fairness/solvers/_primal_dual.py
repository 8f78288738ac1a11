"""Projected gradient descent-ascent on the Lagrangian, with optional PI control."""

from dataclasses import dataclass

from skfairdro._utils.types import Floats
from skfairdro._utils.validation import NONE, POSITIVE, number
from skfairdro.fairness.solvers._base import Problem, Solver, State, setting


@dataclass(kw_only=True, repr=False, eq=False)
class PrimalDual(Solver):
    """Projected descent-ascent, ``solver="primal_dual"``.

    On one sample, a step moves the multipliers ``y`` by ``eta c``, keeps them between zero and
    ``max_multiplier``, and then descends ``F + y . c``.

    Parameters
    ----------
    tau : float or None, default=None
        The size of plain gradient steps. None uses the estimator's AdamW and ``learning_rate``.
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
