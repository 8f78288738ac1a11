"""A vector that is a sum of one term for each column, and what it does on boxes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from skfairdro.wdro._network.curves import Curve

# Past these numbers, a term is known to the later layers only by the range of each entry.
MOST_LINES = 64
MOST_CORNERS = 8


class Cloud(NamedTuple):
    """For each box, a set of vectors: a sum of parts, which also lies from ``low`` to ``high``.

    The parts are ``centre``; any vector of entries no larger than those of ``rest``; each of the
    first ``sizes[0]`` ``vertices`` times a number from -1 to 1; and for each later size, a point
    of the convex hull of that many vertices. ``vertices`` has the shape (vertex, box, entry).
    """

    centre: Tensor
    rest: Tensor
    vertices: Tensor
    sizes: list[int]
    low: Tensor
    high: Tensor

    def extent(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest of each entry, by the parts alone."""
        lines, *hulls = self.vertices.split(self.sizes)
        reach = self.rest + lines.abs().sum(0) if len(lines) else self.rest
        low, high = self.centre - reach, self.centre + reach
        for hull in hulls:
            low, high = low.add_(hull.amin(0)), high.add_(hull.amax(0))
        return low, high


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

    def corner_counts(self, low: Tensor, high: Tensor) -> Tensor:
        """For each curve and box, the number of vertices; 0 if there are none or too many."""
        counts = torch.zeros((len(self.curves), low.shape[1]), dtype=torch.int64)
        for count, (column, curve) in zip(counts, self.curves.items(), strict=True):
            first, last = curve.span(low[column], high[column])
            count += (last - first + 1) * (low[column] < high[column])
        return counts.masked_fill_(counts > MOST_CORNERS, 0)

    def cloud(
        self, origin: Tensor, low: Tensor, high: Tensor, counts: Tensor
    ) -> tuple[Cloud, list[Tensor]]:
        """The values of ``origin`` plus the sum on each box, and each curve's half ranges."""
        half = (high - low)[self.lines] / 2
        centre = torch.addmm(origin, (low[self.lines] + half).T, self._slopes)
        reach = half.T @ self._slopes.abs()
        least, most, radii = centre - reach, centre + reach, []
        if len(self.lines) <= MOST_LINES:
            parts, rest = [half[:, :, None] * self._slopes[:, None]], torch.zeros_like(reach)
        else:
            parts, rest = [reach[None][:0]], reach
        for count, (column, curve) in zip(counts, self.curves.items(), strict=True):
            start, stop, few = low[column], high[column], count > 0
            if few.all():
                parts.append(curve(curve.corners_between(start, stop).T))
                bottom, top = parts[-1].amin(0), parts[-1].amax(0)
                radius = (top - bottom).mul_(0.5)
            else:
                bottom, top = curve.extremes_between(start, stop)
                radius, many = (top - bottom).mul_(0.5), (~few).double()[:, None]
                centre.addcmul_(bottom + radius, many)
                rest.addcmul_(radius, many)
                if few.any():
                    corners = curve.corners_between(start, stop.where(few, start))
                    parts.append(curve(corners.T).mul_(1 - many))
            least, most = least.add_(bottom), most.add_(top)
            radii.append(radius)
        return Cloud(centre, rest, torch.cat(parts), [*map(len, parts)], least, most), radii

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
