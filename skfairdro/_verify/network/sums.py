"""A vector that is a sum of one term for each column, and what it does on boxes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skfairdro._verify.network.curves import Curve

MOST_LINES = 64  # past which the later layers know only the range of each entry


class Zonotope(NamedTuple):
    """For each box, ``centre`` plus each of ``lines`` times a number from -1 to 1, give or take
    ``rest`` in each entry. ``lines`` has the shape (line, box, entry).
    """

    centre: Tensor
    lines: Tensor
    rest: Tensor


class Cloud(NamedTuple):
    """For each box, vectors within ``radius`` of ``middle`` in each entry, and in any ``form``."""

    middle: Tensor
    radius: Tensor
    form: Zonotope | None

    @classmethod
    def between(cls, low: Tensor, high: Tensor, form: Zonotope | None) -> "Cloud":
        radius = (high - low).mul_(0.5).clamp_(min=0)
        return cls(low + radius, radius, form)


@dataclass(frozen=True)
class ColumnSum:
    """``x @ slopes``, plus ``curves[j]`` of column j for each column that has a curve.

    A table of levels is a curve through the levels' indices. The ends of a box are given as
    matrices (column, box), and must be finite in the columns that have a slope.
    """

    slopes: Tensor
    curves: Mapping[int, Curve]

    @cached_property
    def lines(self) -> Tensor:
        """The columns that have a slope."""
        return self.slopes.any(1).nonzero()[:, 0]

    @cached_property
    def _slopes(self) -> Tensor:
        return self.slopes[self.lines]

    def __call__(self, x: Tensor) -> Tensor:
        total = x[self.lines].T @ self._slopes
        for column, curve in self.curves.items():
            total += curve(x[column])
        return total

    def cloud(self, origin: Tensor, low: Tensor, high: Tensor) -> tuple[Cloud, list[Tensor]]:
        """The values of ``origin`` plus the sum on each box, and each curve's half ranges."""
        half, radii = (high - low)[self.lines] / 2, []
        middle = torch.addmm(origin, (low[self.lines] + half).T, self._slopes)
        rest = torch.zeros_like(middle)
        for column, curve in self.curves.items():
            # Many boxes share a range of levels or of whole numbers.
            pairs = torch.complex(low[column], high[column]).numpy()
            ends, index = map(torch.from_numpy, np.unique(pairs, return_inverse=True))
            own = Cloud.between(
                *curve.extremes_between(*torch.view_as_real(ends).T.contiguous()), None
            )
            radii.append(own.radius.index_select(0, index))
            middle += own.middle.index_select(0, index)
            rest += radii[-1]
        form = None
        if 0 < len(half) <= MOST_LINES:
            form = Zonotope(middle, half[:, :, None] * self._slopes[:, None], rest)
        return Cloud(middle, torch.addmm(rest, half.T, self._slopes.abs()), form), radii

    def highest(self, weights: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The largest ``weights . sum`` on each box, and a point (column, box) that attains it.

        The point is NaN in the columns that do not matter.
        """
        lines, point = self.lines, torch.full_like(low, torch.nan)
        pull = self._slopes @ weights.T
        point[lines] = torch.where(pull > 0, high[lines], low[lines])
        total = (pull * point[lines]).where(pull != 0, 0).sum(0)
        point[lines] = point[lines].where(pull != 0, torch.nan)
        for column, curve in self.curves.items():
            value, point[column] = curve.highest(weights, low[column], high[column])
            total += value
        return total, point

    def shares(self, weights: Tensor, low: Tensor, high: Tensor, radii: list[Tensor]) -> Tensor:
        """For each column and box, the half ranges of its terms' entries, summed with weights."""
        shares = torch.zeros_like(low)
        shares[self.lines] = (self._slopes.abs() @ weights.T) * (high - low)[self.lines] / 2
        for column, radius in zip(self.curves, radii, strict=True):
            shares[column] += (radius * weights).sum(1)
        return shares

    def varies(self, low: Tensor, high: Tensor, radii: list[Tensor]) -> Tensor:
        """For each column and box, whether its terms take more than one value."""
        varies = torch.zeros_like(low, dtype=torch.bool)
        varies[self.lines] = True
        for column, radius in zip(self.curves, radii, strict=True):
            varies[column] |= radius.sum(1) != 0
        return varies & (low < high)
