"""The training method through which the engine runs a solver."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from skfairdro._data.batch import Batch
from skfairdro._training.state import Stepper, TrainingState
from skfairdro.fairness.solvers._network import NetworkProblem
from skfairdro.fairness.solvers._problem import Problem
from skfairdro.fairness.solvers._surrogate import Surrogate
from skfairdro.metrics._cells import Cells


class StepRule(Protocol):
    """A ``Solver``, as its stepper sees it."""

    constraint_batch_size: int | str
    hard_rates: bool
    anneal: bool

    def initial(self) -> dict[str, float]: ...
    def step(self, problem: Problem, state: dict[str, Any]) -> None: ...
    def finish(self, problem: Problem, state: dict[str, Any]) -> None: ...


class SolverStepper(Stepper):
    """Gives a solver its problem at each step, and keeps its state."""

    def __init__(
        self, solver: StepRule, constraints: Sequence[tuple[Cells, float]], min_steps: int
    ) -> None:
        self.solver, self.constraints, self.min_steps = solver, constraints, min_steps
        self.key = type(solver).__name__  # public, so never renamed

    def start(self, training: TrainingState) -> None:
        solver, surrogates, keys = self.solver, [], []
        for position, (cells, bound) in enumerate(self.constraints):
            if cells.comparable:
                surrogate = Surrogate(cells, bound, solver.constraint_batch_size, solver.hard_rates)
                surrogates.append(surrogate)
                keys += [f"{position} {key}" for key in surrogate.keys]
        shapes = [running.shape for running in self.state.get("running", ())]
        if self.state.get("keys") != keys or shapes != [s.counted.shape for s in surrogates]:
            self._match_constraints(keys)
            self.state["running"] = [np.zeros(s.counted.shape) for s in surrogates]
        self._problem = NetworkProblem(training, surrogates, self.state["running"], solver.anneal)

    def step(self, batch: Batch, training: TrainingState) -> float:
        self._problem.begin_step(batch)
        self.solver.step(self._problem, self.state["solver"])
        return self._problem.end_step()

    def record(self) -> dict[str, float]:
        multipliers = self.state["solver"].get("multipliers")
        if multipliers is None:
            return {}
        return {"multiplier": float(np.abs(multipliers).max(initial=0))}

    def finish(self, training: TrainingState) -> None:
        self.solver.finish(self._problem, self.state["solver"])

    def _match_constraints(self, keys: list[str]) -> None:
        """Line the solver's vectors up with these constraints.

        A chunk of a stream may lack a group. Its entries are set aside until it comes back.
        """
        own, aside = self.state.setdefault("solver", {}), self.state.setdefault("aside", {})
        for name, initial in self.solver.initial().items():
            known = aside.get(name, {})
            if name in own:
                known.update(zip(self.state["keys"], own[name].tolist(), strict=True))
            own[name] = np.array([known.pop(key, initial) for key in keys], dtype=np.float64)
            aside[name] = known
        self.state["keys"] = keys
