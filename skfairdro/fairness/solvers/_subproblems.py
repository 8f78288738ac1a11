"""Ghost's two convex programs, solved in as many variables as there are constraints."""

import numpy as np
from scipy.optimize import linprog, minimize

from skfairdro.fairness.solvers._problem import Vector

_TOLERANCE = 1e-9
_MAX_VERTICES = 100


def least_violation(values: Vector, jacobian: Vector, radius: float) -> float:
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


def _best_mixture(columns: Vector) -> tuple[float, Vector]:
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
    gradient: Vector, values: Vector, jacobian: Vector, curvature: float, radius: float
) -> Vector:
    """The ``d`` that minimises ``gradient . d + curvature |d|^2 / 2``.

    It is subject to ``values + jacobian @ d <= 0`` and ``|d|_inf <= radius``, which must have a
    solution. Given the multipliers ``d`` has a closed form, so only they are searched for.
    """

    def direction(multipliers: Vector) -> Vector:
        return ((gradient + multipliers @ jacobian) / -curvature).clip(-radius, radius)

    free = direction(np.zeros(len(values)))
    if (values + jacobian @ free <= 0).all():
        return free
    norms = np.sqrt(np.einsum("ij,ij->i", jacobian, jacobian))
    norms[norms == 0] = 1

    def negative_dual(scaled: Vector) -> tuple[float, Vector]:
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
