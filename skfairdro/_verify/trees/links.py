"""From ranges of the sums of trees to bounds on a model's outputs, as ``BlackBox`` gives them.

Each link allows for the model's own rounding, in a type whose machine epsilon is ``eps``.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from skfairdro._utils.types import Floats

DOUBLE, SINGLE = float(np.finfo(np.float64).eps), float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class Link:
    """The outputs are the sums: a regressor's prediction, or a margin for each of many classes."""

    eps: float = DOUBLE

    def outputs(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """The least and greatest value of each output, for sums from ``low`` to ``high``."""
        return low, high

    def bound(self, low: Floats, high: Floats, directions: Floats) -> Floats:
        """At least ``directions[i] . outputs`` for all sums from ``low[i]`` to ``high[i]``."""
        least, most = self.outputs(low, high)
        ends = np.where(directions > 0, most, np.where(directions < 0, least, 0))
        return (directions * ends).sum(axis=1)

    def _log(self, probabilities: Floats, side: int) -> Floats:
        """The clipped logarithm, rounded up or down."""
        logs = np.log(probabilities.clip(self.eps, None))
        return logs + side * 4 * DOUBLE * (1 + np.abs(logs))


@dataclass(frozen=True)
class Mean(Link):
    """A regressor predicts an increasing, positive function of the sum."""

    function: Callable[[Floats], Floats] = np.exp

    @np.errstate(over="ignore")
    def outputs(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        slack, tiny = 4 * self.eps, float(np.finfo(np.float32).tiny)
        return self.function(low) * (1 - slack) - tiny, self.function(high) * (1 + slack) + tiny


@dataclass(frozen=True)
class Margin(Link):
    """The sum is the lead of the second of two classes."""

    def outputs(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        zeros = np.zeros_like(low)
        return np.hstack([zeros, self._lead(low, -1)]), np.hstack([zeros, self._lead(high, 1)])

    def _lead(self, sums: Floats, side: int) -> Floats:
        return sums + side * 4 * self.eps  # a lead that is smaller may not win the decision


@dataclass(frozen=True)
class Sigmoid(Margin):
    """The sum is the logit of the second class. The first has one less its probability."""

    def _lead(self, sums: Floats, side: int) -> Floats:
        slack = side * self.eps
        second, first = expit(sums) * (1 + 4 * slack), expit(-sums) * (1 - 6 * slack) - slack
        return self._log(second, side) - self._log(first, -side)


@dataclass(frozen=True)
class Share(Margin):
    """The sum is the second class's probability. The first's is the rest, give or take ``gap``."""

    gap: float = 0.0

    def _lead(self, sums: Floats, side: int) -> Floats:
        return self._log(sums, side) - self._log(1 - sums - side * self.gap, -side)


@dataclass(frozen=True)
class Shares(Link):
    """Each sum is the probability of one of many classes."""

    def outputs(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        return self._log(low, -1), self._log(high, 1)


@dataclass(frozen=True)
class Softmax(Link):
    """Each sum is the logit of one of many classes."""

    def outputs(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        slack, floor = self._slack(low, high), np.log(self.eps)
        least = low - np.logaddexp(low, _of_others(high)) - slack
        most = high - np.logaddexp(high, _of_others(low)) + slack
        return np.maximum(least, floor - slack), np.maximum(most, floor + slack)

    def bound(self, low: Floats, high: Floats, directions: Floats) -> Floats:
        # Between two classes the normaliser cancels, unless the one that is added is clipped.
        added, taken, at = directions.argmax(axis=1), directions.argmin(axis=1), np.arange(len(low))
        clipped = np.log(self.eps) - self.outputs(low, high)[0][at, taken]
        lead = np.maximum(high[at, added] - low[at, taken], clipped)
        lead += 2 * self._slack(low, high)[:, 0]
        identity = np.eye(low.shape[1])
        is_pair = (directions == identity[added] - identity[taken]).all(axis=1) & (added != taken)
        return np.minimum(super().bound(low, high, directions), np.where(is_pair, lead, np.inf))

    def _slack(self, low: Floats, high: Floats) -> Floats:
        largest = np.maximum(np.abs(low), np.abs(high)).max(axis=1, keepdims=True)
        return (self.eps + 4 * DOUBLE) * (low.shape[1] + 8 + 2 * largest) + 64 * DOUBLE


def _of_others(logits: Floats) -> Floats:
    """For each column, the logarithm of the sum of the exponentials of the other columns."""
    padded = np.pad(logits, [(0, 0), (1, 1)], constant_values=-np.inf)
    before = np.logaddexp.accumulate(padded, axis=1)[:, :-2]
    return np.logaddexp(before, np.logaddexp.accumulate(padded[:, ::-1], axis=1)[:, -3::-1])


def class_link(n_channels: int, probability: bool, eps: float = DOUBLE) -> Link:
    """The link of a boosted classifier, to its probabilities or to its margins."""
    if n_channels == 1:
        return Sigmoid(eps) if probability else Margin(eps)
    return Softmax(eps) if probability else Link(eps)
