"""The share of each decision that a shift can flip: a fractional knapsack over its rows."""

import math
from collections.abc import Hashable

import numpy as np

from skfairdro._utils.types import Indices
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._certificate import Bracket
from skfairdro.wdro._worst_case.distances import Distances
from skfairdro.wdro._worst_case.error import sampling_term
from skfairdro.wdro._worst_case.gap import KnapsackItems, attack, fill

_MOST_CLASSES = 10  # each has a shifted copy of all the rows


class WorstFlips:
    """The share of some ``rows`` whose decision changes, if the whole budget is spent on them."""

    def __init__(self, boundary: Distances, rows: Indices, confidence: float | None) -> None:
        weight = boundary.sample.weight[rows]
        self.boundary, self.confidence = boundary, confidence
        self.items = KnapsackItems(boundary, rows, weight / weight.sum(), weight)

    def bracket(self, ball: Ball) -> Bracket:
        """The bracket in ``ball``, once the distances are settled."""
        sample, pool, reason = self.boundary.sample, [self.items], self.boundary.reason
        if not ball.radius:
            return Bracket("flips", 0.0, 0.0, 0.0, sample.unmoved, 0.0)
        lower, upper = (min(fill(pool, ball, proved)[0], 1.0) for proved in (False, True))
        widened = upper = 1.0 if reason else upper
        if self.confidence is not None and ball.order == math.inf:
            widened = min(upper + sampling_term(len(self.items.rows), 1 - self.confidence), 1.0)
        elif self.confidence is not None:
            widened = 1.0
            reason = reason or (
                "No finite-sample term is derived for this share unless order=inf. sample_upper "
                "bounds it around these rows."
            )
        witness = sample.witness(*attack(pool, ball)[:2])
        return Bracket("flips", 0.0, lower, widened, witness, upper, reason)


def worst_flips(
    boundary: Distances, largest: Ball, confidence: float | None
) -> dict[Hashable, WorstFlips]:
    """One for each class that some row gets. They ask ``boundary`` to settle their rows."""
    sample, found = boundary.sample, {}
    assert sample.classes is not None
    for k, label in enumerate(sample.classes.tolist()):
        rows = np.flatnonzero((sample.predicted == k) & (sample.weight > 0))
        if len(rows) and len(sample.classes) <= _MOST_CLASSES:
            found[label] = WorstFlips(boundary, rows, confidence)
            if largest.radius:
                boundary.want(rows, sample.weight[rows], largest, last=True)
    return found
