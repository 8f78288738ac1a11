"""What the published solvers share: their settings and their place in the engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from sklearn.base import BaseEstimator

from skfairdro._training.state import TrainingMethod
from skfairdro._utils.validation import BOOLEAN, Rule, check_parameters, inherited, integer, options
from skfairdro.fairness.solvers._problem import Problem
from skfairdro.fairness.solvers._stepper import SolverStepper
from skfairdro.metrics._cells import Cells

State = dict[str, Any]

_PUBLISHED: dict[str, Any] = {"constraint_batch_size": 8, "hard_rates": False, "anneal": False}


@dataclass(kw_only=True, repr=False, eq=False)
class Solver(BaseEstimator):
    """The base of the published solvers: settings, and a rule for one step.

    A solver holds no data. What it learns goes in the ``state`` that ``step`` receives, which
    checkpoints, warm starts and ``partial_fit`` carry along.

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

    constraint_batch_size: int | str = "auto"
    hard_rates: bool = True
    anneal: bool = True

    _min_steps: ClassVar[int] = 600
    _paper: ClassVar[dict[str, Any]] = {}
    _rules: ClassVar[dict[str, Rule]] = {
        "constraint_batch_size": options("auto") | integer(1),
        "hard_rates": BOOLEAN,
        "anneal": BOOLEAN,
    }

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """The solver with its authors' settings, except for ``changes``."""
        return cls(**(_PUBLISHED | inherited(cls, "_paper") | changes))

    def initial(self) -> dict[str, float]:
        """The vectors in ``state`` that have an entry for each constraint, and where they start."""
        return {}

    def step(self, problem: Problem, state: State) -> None:
        """Update ``problem.weights`` and ``state`` once."""
        raise NotImplementedError

    def finish(self, problem: Problem, state: State) -> None:
        """Choose the weights to return. By default they are the last ones."""

    def training_method(self, constraints: Sequence[tuple[Cells, float]]) -> TrainingMethod:
        """What the engine runs, for each criterion on the training rows with its bound."""
        check_parameters(
            {f"solver__{name}": rule for name, rule in inherited(type(self), "_rules").items()},
            {f"solver__{name}": value for name, value in vars(self).items()},
        )
        return SolverStepper(self, constraints, self._min_steps)
