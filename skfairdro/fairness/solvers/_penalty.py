"""The regularised baseline: a fixed penalty on violations."""

from dataclasses import dataclass

from skfairdro._utils.validation import NONE, POSITIVE, integer, number, options
from skfairdro.fairness.solvers._base import Problem, Solver, State, setting


@dataclass(kw_only=True, repr=False, eq=False)
class Penalty(Solver):
    """Descent on ``F + strength * sum(max(c, 0))``, ``solver="penalty"``.

    Nothing adapts ``strength`` to the bound. Too little misses the bound; too much overshoots it,
    since noise in a sample looks like a violation.

    Parameters
    ----------
    tau : float or None, default=None
        The size of plain gradient steps. None uses the estimator's AdamW and ``learning_rate``.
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
