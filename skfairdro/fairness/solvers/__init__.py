"""Published methods for training under constraints, as objects that hold their settings."""

from skfairdro.fairness.solvers._base import Problem, Solver
from skfairdro.fairness.solvers._ghost import Ghost
from skfairdro.fairness.solvers._lagrangian import ALM, PBM, SSLALM, Penalty, PrimalDual
from skfairdro.fairness.solvers._switching import Switching

__all__ = [
    "ALM",
    "PBM",
    "SSLALM",
    "Ghost",
    "Penalty",
    "PrimalDual",
    "Problem",
    "Solver",
    "Switching",
]

SOLVERS: dict[str, type[Solver]] = {
    "ssl_alm": SSLALM,
    "alm": ALM,
    "switching": Switching,
    "ghost": Ghost,
    "pbm": PBM,
    "primal_dual": PrimalDual,
    "penalty": Penalty,
}


def resolve_solver(solver: object) -> Solver:
    """The solver that a name or an object stands for."""
    if isinstance(solver, Solver):
        return solver
    if isinstance(solver, str) and solver in SOLVERS:
        return SOLVERS[solver]()
    raise ValueError(
        f"solver must be 'auto', one of {', '.join(map(repr, SOLVERS))}, or an object from "
        f"skfairdro.fairness.solvers such as ALM(); got {solver!r}."
    )
