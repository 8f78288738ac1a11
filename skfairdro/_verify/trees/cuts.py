"""The exact raw values at which a monotone function of a column crosses some thresholds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from skfairdro._data.dtypes import held
from skfairdro._utils.types import Floats, Indices, Mask

_PROBES = 4096
_SIGN = np.uint64(2**63)


@dataclass(frozen=True, eq=False)
class Crossings:
    """Questions about columns that hold values from ``low`` to ``high``, one entry for each.

    A column holds only integers if it is ``whole``, and only floats of ``width`` bytes.
    The answer should be near ``guess``, to within a rounding error of ``size``.
    """

    low: Floats
    high: Floats
    whole: Mask
    width: Indices
    guess: Floats
    size: Floats

    @np.errstate(over="ignore", invalid="ignore")
    def solve(self, is_before: Callable[[Indices, Floats], Mask]) -> Floats:
        """For each question, a cut such that ``is_before`` holds for just the values up to it.

        ``is_before(questions, values)`` must hold up to some value and not beyond. The guesses
        only save time. The cut is infinite if all the column's values are on one side.
        """
        before, beyond = np.nextafter(self.low, -np.inf), np.nextafter(self.high, np.inf)
        margins = [1e-3, 1e-6, 1e-15, 0.0]
        while len(todo := np.flatnonzero(np.nextafter(before, np.inf) < beyond)):
            first, last = np.nextafter(before[todo], np.inf), np.nextafter(beyond[todo], -np.inf)
            if margins:
                guess, margin = self.guess[todo], margins.pop() * self.size[todo]
                tried = np.array([guess - margin, self._next(todo, guess + margin)])
            else:
                tried = _between(first, last, int(np.clip(_PROBES // len(todo), 1, 255)))
            tried = self._held(todo, np.fmin(np.fmax(tried, first), last))
            found = is_before(np.tile(todo, len(tried)), tried.ravel()).reshape(tried.shape)
            up_to = np.nextafter(self._next(todo, tried), -np.inf)
            before[todo] = np.maximum(before[todo], np.where(found, up_to, -np.inf).max(axis=0))
            beyond[todo] = np.minimum(beyond[todo], np.where(found, np.inf, tried).min(axis=0))
        return np.where(before < self.low, -np.inf, np.where(before >= self.high, np.inf, before))

    def _held(self, index: Indices, values: Floats) -> Floats:
        return held(values, self.whole[index], self.width[index])

    def _next(self, index: Indices, values: Floats) -> Floats:
        """The least values that the columns hold, above ``values``."""
        return 0.0 - self._held(index, -np.nextafter(values, np.inf))


def _between(first: Floats, last: Floats, count: int) -> Floats:
    """``count`` values from ``first`` to ``last``, evenly spread among the floats there."""
    start, end = _rank(first), _rank(last)
    step = np.maximum((end - start) // np.uint64(count + 1), np.uint64(1))
    ranks = np.minimum(start + step * np.arange(1, count + 1, dtype=np.uint64)[:, None] - 1, end)
    return np.where(ranks >= _SIGN, ranks ^ _SIGN, ~ranks).view(np.float64)


def _rank(values: Floats) -> Any:
    """Integers that are in the order of the floats."""
    bits = (values + 0.0).view(np.uint64)
    return np.where(bits >= _SIGN, ~bits, bits ^ _SIGN)
