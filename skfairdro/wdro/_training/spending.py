"""How one row spends a distance on changes of level and on numeric moves within their ranges."""

import math

import numpy as np

from skfairdro._data.points import Points
from skfairdro._utils.norms import steepest
from skfairdro._utils.types import Floats, Indices, Mask

_SLACK = 1 + 1e-12  # a step that is as long as the budget is affordable, however it is rounded
_TOP_UPS = 3


def affordable_changes(
    gains: Floats, cost: Floats, budgets: Floats, norm: float
) -> tuple[Mask, Mask]:
    """Which columns each row changes: greedily by gain per cost, and the best single one.

    ``gains`` has a row for each of ``budgets`` and a column for each ``cost``.
    """
    useful, rows = (gains > 0) & (cost <= budgets[:, None] * _SLACK), np.arange(len(gains))
    best = np.where(useful, gains, 0).argmax(axis=1)
    single = useful & (np.arange(len(cost)) == best[:, None])
    if norm == math.inf:
        return useful, single
    left, prices, greedy = (budgets * _SLACK) ** norm, cost**norm, np.zeros_like(useful)
    for column in np.argsort(-gains / prices, axis=1).T:
        greedy[rows, column] = bought = useful[rows, column] & (prices[column] <= left)
        left = left - bought * prices[column]
    return greedy, single


def ascend(
    points: Points, rows: Indices, start: Floats, gradients: Floats, budgets: Floats, norm: float
) -> Floats:
    """From ``start``, whose levels may have changed, move the numbers with the budget that is left.

    The steepest move is cut back to allowed values. What that saves goes to one column at a time.
    """
    k, own = points.n_numeric, points.own[rows]
    units = np.sign(gradients) * points.domain.movement.scale * _SLACK

    def allowed(sizes: Floats) -> Floats:
        """The allowed points that are at most ``sizes`` along the gradient in each column."""
        return points.towards(rows, np.hstack([own[:, :k] + sizes * units, start[:, k:]]))

    def spare(at: Floats) -> Floats:
        return np.maximum(budgets**norm - (points.steps(rows, at) ** norm).sum(axis=1), 0)[:, None]

    if norm == math.inf:
        return allowed(budgets[:, None])
    left = spare(start) ** (1 / norm)
    free = points.steps(rows, allowed(left))[:, :k] > 0
    found, each = allowed(left * np.abs(steepest(gradients * free, norm))), np.arange(len(rows))
    for _ in range(min(k - 1, _TOP_UPS)):
        sizes = points.steps(rows, found)[:, :k]
        further = allowed((spare(found) + sizes**norm) ** (1 / norm))
        gains = np.abs(gradients) * (points.steps(rows, further)[:, :k] - sizes)
        column = gains.argmax(axis=1)
        found[each, column] = further[each, column]
    return found
