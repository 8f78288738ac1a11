"""One column's piecewise-linear curve, and what it does within some distance of each row."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F


def two_or_more(points: Tensor) -> Tensor:
    """The distinct ``points`` in order, and a further one if there is only one."""
    points = points.unique()
    return points if len(points) > 1 else torch.cat([points, points + points.abs() + 1])


@dataclass(frozen=True)
class Curve:
    """Vectors ``values`` at two or more increasing ``points``: straight between, flat outside.

    A move of 1 changes its input by ``step``, which is not zero.
    """

    points: Tensor
    values: Tensor
    step: float = 1.0

    def locate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The point below each ``x``, and the share of the way to the next."""
        below = torch.searchsorted(self.points[1:-1], x.detach().contiguous())
        return below, ((x - self.points.take(below)) / self._gaps.take(below)).clamp(0, 1)

    def __call__(self, x: Tensor) -> Tensor:
        below, share = self.locate(x)
        return F.embedding(below, self.values).addcmul_(
            F.embedding(below, self._rises), share[..., None]
        )

    def along(self, weights: Tensor, x: Tensor) -> Tensor:
        """``weights . curve(x)`` for weights (rows, D, width) and x (rows, S), as (rows, D, S)."""
        below, share = self.locate(x)
        table, below = weights @ self.values.T, below[:, None].expand(-1, weights.shape[1], -1)
        return torch.lerp(table.gather(2, below), table.gather(2, below + 1), share[:, None])

    @cached_property
    def _gaps(self) -> Tensor:
        return self.points.diff()

    @cached_property
    def _rises(self) -> Tensor:
        return self.values.diff(dim=0)

    @property
    def slopes(self) -> Tensor:
        """The change of the vector per unit of move, on each straight piece."""
        return self._rises / self._gaps[:, None] * self.step

    def farthest(self, x: Tensor) -> Tensor:
        """The length of move past which the curve is flat on both sides of each ``x``."""
        return torch.maximum(x - self.points[0], self.points[-1] - x) / abs(self.step)

    def corners(self, x: Tensor, radii: Tensor) -> Tensor:
        """For each row, inputs within its radius whose values span all the values there.

        They are the points inside the interval and, where the curve reaches them, its ends.
        """
        low, high = self._interval(x, radii)
        first = (torch.searchsorted(self.points, low, right=True) - 1).clamp(min=0)
        last = torch.searchsorted(self.points, high).clamp(max=len(self.points) - 1)
        index = first[:, None] + torch.arange(int((last - first).max()) + 1)
        return self.points.take(index.minimum(last[:, None])).clamp(low[:, None], high[:, None])

    def extremes(self, x: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest of each entry of the vector within each row's radius."""
        return self.extremes_between(*self._interval(x, radii))

    def extremes_between(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """As ``extremes``, for intervals that are given by their ends."""
        ends = self(torch.stack([low, high]))
        least, most = torch.minimum(*ends), torch.maximum(*ends)
        first = torch.searchsorted(self.points, low)
        count = torch.searchsorted(self.points, high, right=True) - first
        if not len(rows := count.nonzero()[:, 0]):
            return least, most
        # Two runs of 2^level points, one from each end, cover the points inside.
        level = torch.frexp(count[rows].double()).exponent.long() - 1
        lowest, highest = self._runs
        starts = torch.stack([first[rows], (first + count)[rows] - 2**level])
        starts += level * len(self.points)
        for end, runs, pick in ((least, lowest, torch.minimum), (most, highest, torch.maximum)):
            inside = pick(*F.embedding(starts, runs))
            end.index_copy_(0, rows, pick(end.index_select(0, rows), inside))
        return least, most

    def highest(self, weights: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The largest ``weights . curve(x)`` in each interval, and an ``x`` that attains it."""
        table, ends = weights @ self.values.T, torch.stack([low, high], 1)
        below, share = self.locate(ends)
        at_ends, end = torch.lerp(table.gather(1, below), table.gather(1, below + 1), share).max(1)
        outside = (self.points < low[:, None]) | (self.points > high[:, None])
        inside, index = table.masked_fill_(outside, -torch.inf).max(1)
        x = torch.where(inside >= at_ends, self.points[index], ends.gather(1, end[:, None])[:, 0])
        return inside.maximum(at_ends), x

    def _interval(self, x: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        return x - radii * abs(self.step), x + radii * abs(self.step)

    @cached_property
    def _runs(self) -> tuple[Tensor, Tensor]:
        """For each level in turn, the extremes of the ``2^level`` values from each point on."""
        lowest, highest, n_points = [self.values], [self.values], len(self.points)
        for level in range(n_points.bit_length() - 1):
            later = (torch.arange(n_points) + 2**level).clamp(max=n_points - 1)
            lowest.append(lowest[-1].minimum(lowest[-1][later]))
            highest.append(highest[-1].maximum(highest[-1][later]))
        return torch.cat(lowest), torch.cat(highest)
