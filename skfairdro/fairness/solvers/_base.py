"""What the published solvers share: the problem that they see, and their place in training."""

from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from sklearn.base import BaseEstimator
from torch import Tensor

from skfairdro._data.encoder import Batch
from skfairdro._training.state import Stepper, TrainingState
from skfairdro._utils.refusals import refuse
from skfairdro._utils.types import Floats, Indices
from skfairdro._utils.validation import BOOLEAN, POSITIVE, Rule, integer, options
from skfairdro.fairness.solvers._network import NetworkProblem
from skfairdro.fairness.solvers._surrogate import Surrogate
from skfairdro.metrics._cells import Cells

State = dict[str, Any]


class Problem(Protocol):
    """Minimise an expected loss ``F(w)`` subject to expectations ``c(w) <= 0``.

    Every call estimates ``c`` on a new, independent sample. Values of ``c`` are numpy vectors;
    weights and gradients are flat tensors.

    Attributes
    ----------
    weights : Tensor of shape (n_weights,)
        A copy of the current point. Assigning to it changes the model.
    n_constraints : int
        The length of ``c``, which may be zero.
    epoch : int
        The number of passes over the rows completed so far.
    progress : float
        The share of the steps taken so far.
    rng : numpy.random.Generator
        The source of the solver's own random choices.
    """

    weights: Tensor
    n_constraints: int
    epoch: int
    progress: float
    rng: np.random.Generator

    def violations(self) -> Floats:
        """An estimate of ``c``."""

    def gradient(
        self, weigh: Callable[[Floats], Floats] | None = None, *, objective: bool = True
    ) -> Tensor:
        """The gradient of ``F + u . c``, where the constant ``u`` is ``weigh(c)``.

        ``weigh`` sees the sample that is differentiated. Without ``weigh`` the gradient is that of
        ``F`` alone, and with ``objective=False`` that of ``u . c`` alone.
        """

    def linearize(self, scale: int, chosen: Indices) -> tuple[Floats, Floats, Floats]:
        """The gradient of ``F``, and the values and Jacobian of the ``chosen`` constraints.

        The samples are ``scale`` times their usual size.
        """

    def descend(self, gradient: Tensor, size: float | None) -> None:
        """Step against ``gradient``: plainly by ``size``, or if None by the optimizer.

        Callbacks act here: they may clip the gradient, freeze weights and schedule the size.
        """


def setting(default: Any, rule: Rule, paper: Any = MISSING) -> Any:
    """A solver's field: the values that it accepts, and the one that its authors published."""
    return field(
        default=default, metadata={"rule": rule, "paper": default if paper is MISSING else paper}
    )


@dataclass(kw_only=True, repr=False, eq=False)
class Solver(BaseEstimator):
    """The base of the published solvers: settings, and a rule for one step.

    A solver holds no data. What it learns goes in the ``state`` that ``step`` receives, which
    checkpoints, warm starts and ``partial_fit`` carry along. Among the callbacks, clipping limits
    the whole direction of a step, and an ``LRScheduler`` sets the size of plain steps in place of
    ``anneal``.

    Parameters
    ----------
    constraint_batch_size : int or "auto", default="auto"
        The rows drawn from each group, or from each label within a group, to estimate the
        constraints. ``"auto"`` shares 512 rows among them, with at least 32 each.
    hard_rates : bool, default=True
        Whether constraint values are rates of hard predictions, the ones that ``bound`` is about.
        If False they are means of the sigmoid. Gradients always come from the sigmoid.
    anneal : bool, default=True
        Whether plain steps rise and fall over the run as the estimator's learning rate does, with
        the solver's step size as the peak. If False they stay at that size.

    Examples
    --------
    >>> from skfairdro.fairness.solvers import Solver
    >>> class QuadraticPenalty(Solver):
    ...     def step(self, problem, state):
    ...         gradient = problem.gradient(lambda c: 10 * c.clip(min=0))
    ...         problem.descend(gradient, None)
    >>> QuadraticPenalty(constraint_batch_size=256)
    QuadraticPenalty(constraint_batch_size=256)
    """

    constraint_batch_size: int | str = setting("auto", options("auto") | integer(1), paper=8)
    hard_rates: bool = setting(True, BOOLEAN, paper=False)
    anneal: bool = setting(True, BOOLEAN, paper=False)

    _min_steps: ClassVar[int] = 600
    _step_size: ClassVar[str] = "tau"

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """The solver with its authors' settings, except for ``changes``."""
        return cls(
            **{f.name: f.metadata["paper"] for f in fields(cls) if "paper" in f.metadata} | changes
        )

    def initial(self) -> dict[str, float]:
        """The vectors in ``state`` that have an entry for each constraint, and where they start."""
        return {}

    def step(self, problem: Problem, state: State) -> None:
        """Update ``problem.weights`` and ``state`` once."""
        raise NotImplementedError

    def finish(self, problem: Problem, state: State) -> None:
        """Choose the weights to return. By default they are the last ones."""

    def training_method(self, constraints: Sequence[tuple[Cells, float]]) -> Stepper:
        """What the engine runs, for each criterion on the training rows with its bound."""
        for each in fields(self):
            if rule := each.metadata.get("rule"):
                rule.check(f"solver__{each.name}", getattr(self, each.name))
        stepper = SolverStepper(self, constraints, self._min_steps)
        size: Any = getattr(self, self._step_size, None)
        if POSITIVE.accepts(size):
            stepper.plain_rate = f"solver__{self._step_size}", size
        return stepper


class SolverStepper(Stepper):
    """Gives a solver its problem at each step, and keeps its state."""

    def __init__(
        self, solver: Solver, constraints: Sequence[tuple[Cells, float]], min_steps: int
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

    def step(self, batch: Batch, training: TrainingState) -> tuple[Tensor, Tensor]:
        self._problem.begin_step(batch)
        self.solver.step(self._problem, self.state["solver"])
        return self._problem.end_step()

    def end_epoch(self, training: TrainingState) -> None:
        if not self._problem.descended:
            if training.scheduled or training.show_gradients is not None:
                refuse("a named solver", "a callback that acts on steps")
            if not training.choice.is_default:
                refuse("a named solver", "optimizer")

    def record(self) -> dict[str, float]:
        samples, self._problem.infeasible = self._problem.infeasible, []
        record = {"infeasible_share": float(sum(samples) / max(len(samples), 1))}
        if (multipliers := self.state["solver"].get("multipliers")) is not None:
            record["multiplier"] = float(np.abs(multipliers).max(initial=0))
        return record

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
