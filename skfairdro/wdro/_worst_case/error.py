"""The worst error rate: a fractional knapsack over the rows that are classified correctly."""

import math

import numpy as np

from skfairdro._utils.types import Indices
from skfairdro.wdro._ball import Ball, knapsack
from skfairdro.wdro._certificate import Bracket
from skfairdro.wdro._worst_case.distances import Distances
from skfairdro.wdro._worst_case.sample import BUDGET, Shift


def sampling_term(n_rows: int, alpha: float) -> float:
    """How far a worst rate around the population can exceed that around ``n_rows`` of it.

    This is the one-sided Dvoretzky-Kiefer-Wolfowitz bound, for ``alpha`` of at most one half.
    """
    return math.sqrt(math.log(1 / alpha) / (2 * n_rows))


class WorstError:
    """The error rate of a sample, whose ``boundary`` it asks to settle the rows that matter."""

    def __init__(self, boundary: Distances, largest: Ball, confidence: float | None) -> None:
        self.boundary, self.sample = boundary, boundary.sample
        right = self.sample.predicted == self.sample.y
        self.rows = np.flatnonzero(right & (self.sample.weight > 0))
        self.weight = self.sample.weight[self.rows]
        self.empirical = float(np.average(~right, weights=self.sample.weight))
        self.term = 0.0 if confidence is None else sampling_term(len(right), 1 - confidence)
        if largest.radius:
            boundary.want(self.rows, self.weight, largest)

    def bracket(self, ball: Ball) -> Bracket:
        """The bracket in ``ball``, once the flips are settled."""
        lower = upper = self.empirical
        witness, reason = None, None
        if ball.radius:
            certified = np.minimum(self.boundary.certified[self.rows], ball.label_cost)
            upper += float(knapsack(self.weight, self.weight * ball.cost(certified)) @ self.weight)
            found = np.minimum(self.boundary.found[self.rows], ball.label_cost)
            shares = knapsack(self.weight, self.weight * ball.cost(found), BUDGET)
            lower += float(shares @ self.weight)
            shift = self._shift(self.rows[shares > 0], ball)
            witness = self.sample.witness(shift, shares[shares > 0])
            reason = self.boundary.reason
        upper = 1.0 if reason else min(upper, 1.0)
        lower, widened = min(lower, 1.0), min(upper + self.term, 1.0)
        witness = witness or self.sample.unmoved
        return Bracket("error", self.empirical, lower, widened, witness, upper, reason)

    def _shift(self, rows: Indices, ball: Ball) -> Shift:
        """Each row across the boundary, or with another label if that is cheaper."""
        found, y = self.boundary.found[rows], self.sample.y[rows]
        relabelled = ball.label_cost < found
        return Shift(
            rows,
            np.where(relabelled[:, None], self.sample.stay(rows).moves, self.boundary.moves[rows]),
            np.where(relabelled, (y + 1) % self.sample.view.n_outputs, y),
            np.minimum(found, ball.label_cost),
        )
