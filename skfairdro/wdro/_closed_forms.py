"""Worst cases that follow from Lipschitz constants alone."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array, check_X_y

from skfairdro._utils.types import Floats
from skfairdro._utils.validation import check_sample_weight, number
from skfairdro.wdro._ball import Ball, knapsack


def squared_bound(empirical: float, slope: float, ball: Ball) -> float:
    """A bound on the mean squared error, if the residual rises at most at ``slope``."""
    if ball.order < 2 and slope > 0:
        return math.inf
    return (math.sqrt(empirical) + ball.radius * slope) ** 2


def relabelling_bound(gains: Floats, weight: Floats, slope: float, ball: Ball) -> float:
    """The most that a loss rises if labels may change too.

    ``gains`` is what each row's worst other label adds to its loss, and ``slope`` bounds the rise
    of the loss with distance under every label. The budget goes to each change of label that
    gains more than moving would, and the rest to moving.
    """
    surplus = weight * (gains - slope * ball.label_cost)
    shares = knapsack(surplus, weight * ball.label_cost, ball.radius)
    return float(ball.radius * slope + shares @ surplus)


def per_row_bracket(
    losses: Any, slopes: Any, radius: float, *, sample_weight: Any = None
) -> tuple[float, float]:
    """Bracket the worst mean loss at order 1, from each row's own Lipschitz constant.

    Parameters
    ----------
    losses : array-like of shape (n_samples,)
        The loss of each row.
    slopes : array-like of shape (n_samples,)
        For each row, the supremum over **all** points of the change in loss divided by the
        distance from that row. The upper end needs no more. The lower end needs each row to
        approach its slope at distances of at least ``radius``, as rows do under a linear model.
        The norm of the gradient at the row is not such a constant, and voids both ends.
    radius : float
        The largest mean distance that the rows move.
    sample_weight : array-like of shape (n_samples,), optional

    Returns
    -------
    lower, upper : float
        The mean loss plus ``radius`` times the mean slope, and times the largest slope.

    Examples
    --------
    >>> from skfairdro.wdro import per_row_bracket
    >>> per_row_bracket([0.25, 0.75], slopes=[1.0, 3.0], radius=0.5)
    (1.5, 2.0)
    """
    number(0).check("radius", radius)
    losses = check_array(losses, ensure_2d=False, dtype=np.float64, input_name="losses")
    slopes = check_array(slopes, ensure_2d=False, dtype=np.float64, input_name="slopes")
    if losses.ndim != 1 or slopes.shape != losses.shape or (slopes < 0).any():
        raise ValueError(
            f"losses has shape {losses.shape} and slopes {slopes.shape}; pass one loss and one "
            "slope of zero or more for each row."
        )
    weight = check_sample_weight(sample_weight, len(losses))
    empirical = np.average(losses, weights=weight)
    return (
        float(empirical + radius * np.average(slopes, weights=weight)),
        float(empirical + radius * slopes[weight > 0].max()),
    )


def ridge_worst_case(
    X: ArrayLike, y: ArrayLike, coef: ArrayLike, radius: float, *, sample_weight: Any = None
) -> float:
    """The worst mean squared error of ``X @ coef`` under the cost that gives ridge regression.

    Inputs and target move together: taking z = (x, y) to z' costs ``|z' - z| |z' + z|`` in the
    Euclidean norm, and the mean cost is at most ``radius``. The worst case is then exactly the
    mean squared error plus ``radius * (|coef|^2 + 1)``, so ``Ridge(alpha=n_samples * radius,
    fit_intercept=False)`` minimises it.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
    y : array-like of shape (n_samples,)
    coef : array-like of shape (n_features,)
        The weights of a linear model without intercept.
    radius : float
    sample_weight : array-like of shape (n_samples,), optional

    Returns
    -------
    float

    Examples
    --------
    >>> from skfairdro.wdro import ridge_worst_case
    >>> ridge_worst_case([[1.0], [2.0]], [2.0, 4.0], coef=[2.0], radius=0.5)
    2.5
    """
    number(0).check("radius", radius)
    inputs, target = check_X_y(X, y, accept_sparse="csr", dtype=np.float64, y_numeric=True)
    weights = check_array(coef, ensure_2d=False, dtype=np.float64, input_name="coef")
    if weights.shape != inputs.shape[1:]:
        raise ValueError(
            f"coef has shape {weights.shape}; pass one weight for each of the {inputs.shape[1]} "
            "columns of X."
        )
    weight = check_sample_weight(sample_weight, len(target))
    empirical = np.average((inputs @ weights - target) ** 2, weights=weight)
    return float(empirical + radius * (weights @ weights + 1))
