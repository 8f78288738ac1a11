"""The stochastic switching subgradient method."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from skfairdro._utils.types import Floats
from skfairdro._utils.validation import NONE, POSITIVE, number, options
from skfairdro.fairness.solvers._base import Problem, Solver, State, setting


@dataclass(kw_only=True, repr=False, eq=False)
class Switching(Solver):
    """Stochastic switching subgradient, ``solver="switching"``.

    If no constraint exceeds ``tolerance`` on a sample, a step descends the loss. Otherwise it
    descends the most violated constraint on a second sample, if that sample violates it too. There
    are no multipliers.

    Parameters
    ----------
    tau : float, default=0.5
        The step size on the loss.
    constraint_tau : float, default=0.5
        The step size on a constraint.
    tolerance : float or "auto", default="auto"
        The violation that still counts as feasible. Among many constraints some one is always
        violated by chance, and the loss would never get a step. So ``"auto"`` allows each of ``m``
        constraints half the error expected of the worst pair: ``sqrt(log(m / 2) / 2)`` of its own
        standard errors, which is nothing for one gap between two groups.
    step_rule : {"constant", "diminishing", "polyak"}, default="constant"
        ``"diminishing"`` divides a step by the root of the number of steps of its kind in this
        epoch. ``"polyak"`` multiplies a constraint step by the violation over the squared norm of
        its gradient.
    output_from : float or None, default=0.9
        The result is a random iterate among those found feasible after this share of the run,
        drawn in proportion to its step size. It is the last iterate if there is no such one, or if
        this is None.
    constraint_batch_size, hard_rates, anneal
        See :class:`Solver`.

    References
    ----------
    Huang and Lin, arXiv 2301.13314.

    Examples
    --------
    >>> from skfairdro.fairness.solvers import Switching
    >>> Switching.paper().constraint_tau
    0.05
    """

    tau: float = setting(0.5, POSITIVE, paper=0.5)
    constraint_tau: float = setting(0.5, POSITIVE, paper=0.05)
    tolerance: float | str = setting("auto", options("auto") | number(0), paper=1e-4)
    step_rule: str = setting("constant", options("constant", "diminishing", "polyak"))
    output_from: float | None = setting(0.9, NONE | number(0, 1))

    _min_steps: ClassVar[int] = 1200

    def initial(self) -> dict[str, float]:
        return {"previous": 0.0, "variance": 0.0}

    def step(self, problem: Problem, state: State) -> None:
        if state.get("epoch") != problem.epoch:
            state.update(epoch=problem.epoch, loss_steps=0, constraint_steps=0)
        violations = problem.violations()
        excess = violations - self._tolerance(violations, state)
        if (excess <= 0).all():
            size = self._size(self.tau, state, "loss_steps")
            self._consider(problem, state, size)
            problem.descend(problem.gradient(), size)
            return
        only_worst = np.eye(1, len(violations), int(excess.argmax()))[0]
        gradient = problem.gradient(lambda values: only_worst * (values > 0), objective=False)
        size = self._size(self.constraint_tau, state, "constraint_steps")
        if self.step_rule == "polyak":
            square = float(gradient @ gradient)
            size *= only_worst @ violations / square if square > 1e-12 else 0
        problem.descend(gradient, size)

    def finish(self, problem: Problem, state: State) -> None:
        if "candidate" in state:
            problem.weights = state["candidate"]
        for name in ("candidate", "candidate_mass", "epoch"):
            state.pop(name, None)

    def _tolerance(self, violations: Floats, state: State) -> Floats | float:
        if not isinstance(self.tolerance, str):
            return self.tolerance
        standard_errors = np.sqrt(state["variance"])
        square = (violations - state["previous"]) ** 2 / 2
        state.update(previous=violations, variance=0.95 * state["variance"] + 0.05 * square)
        return standard_errors * math.sqrt(math.log(max(len(violations) / 2, 1)) / 2)

    def _size(self, size: float, state: State, kind: str) -> float:
        state[kind] += 1
        return size / math.sqrt(state[kind]) if self.step_rule == "diminishing" else size

    def _consider(self, problem: Problem, state: State, size: float) -> None:
        """Reservoir sampling: only one candidate for the result is ever stored."""
        if self.output_from is None or problem.progress < self.output_from:
            return
        state["candidate_mass"] = state.get("candidate_mass", 0.0) + size
        if problem.rng.random() * state["candidate_mass"] < size:
            state["candidate"] = problem.weights
