"""The swap set: the rows that one model selects and another does not."""

from typing import NamedTuple

import numpy as np

from skfairdro._utils.types import Floats, Mask
from skfairdro.metrics._cells import divide


class SwapSet(NamedTuple):
    """Three shares of all the rows, and the mean outcome of each side, which is NaN if empty."""

    changed: float
    swapped_in: float
    swapped_out: float
    outcome_in: float
    outcome_out: float


def swap_sides(selected: Mask, before: Mask) -> Mask:
    """The rows that are swapped in, and below them those that are swapped out."""
    return np.array([selected & ~before, before & ~selected])


def swap_set(
    selected: Mask, before: Mask, outcome: Mask | Floats | None, weight: Floats | None = None
) -> SwapSet:
    """Compare the rows that are ``selected`` with those that were selected ``before``.

    A row is swapped in if it is only selected now, and swapped out if it only was before.
    ``outcome`` marks the rows whose label is the selected class, and is None without labels.
    """
    weight = np.ones(len(selected)) if weight is None else weight
    sides = swap_sides(selected, before) * weight
    sizes = sides.sum(axis=1)
    rates = np.full(2, np.nan) if outcome is None else divide(sides @ outcome, sizes)
    return SwapSet(*map(float, [*divide([sizes.sum(), *sizes], weight.sum()), *rates]))
