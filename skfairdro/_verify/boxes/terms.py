"""A net's state on a domain: a term for each column that moves, and their sum on boxes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from skfairdro._data.encoder import SCORE_UNIT
from skfairdro._data.points import Points
from skfairdro._utils.types import Floats
from skfairdro._verify.model import Feeds, OpenedModel, StagedModel, Uncertifiable
from skfairdro._verify.network.circuit import fold
from skfairdro._verify.network.curves import Curve, two_or_more
from skfairdro._verify.network.relaxation import AffineForm, Intervals

_MOST_LINES = 64  # past which the later layers know only the range of each entry


@dataclass(frozen=True)
class ColumnSum:
    """``x @ slopes``, plus ``curves[j]`` of column j for each column that has a curve.

    A table of levels is a curve through the levels' indices. The ends of a box are given as
    matrices (column, box), and must be finite in the columns that have a slope.
    """

    slopes: Tensor
    curves: Mapping[int, Curve]
    rounding_error: Tensor  # of each entry, if each curve's input is off by its own size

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

    def intervals(
        self, origin: Tensor, low: Tensor, high: Tensor
    ) -> tuple[Intervals, list[Tensor]]:
        """The values of ``origin`` plus the sum on each box, and each curve's half ranges."""
        half, radii = (high - low)[self.lines] / 2, []
        middle = torch.addmm(origin, (low[self.lines] + half).T, self._slopes)
        rest = torch.zeros_like(middle)
        for column, curve in self.curves.items():
            # Many boxes share a range of levels or of whole numbers.
            pairs = torch.complex(low[column], high[column]).numpy()
            ends, index = map(torch.from_numpy, np.unique(pairs, return_inverse=True))
            own = Intervals.between(
                *curve.extremes_between(*torch.view_as_real(ends).T.contiguous())
            )
            radii.append(own.radius.index_select(0, index))
            middle += own.middle.index_select(0, index)
            rest += radii[-1]
        form = None
        if 0 < len(half) <= _MOST_LINES:
            form = AffineForm(middle, [half[:, :, None] * self._slopes[:, None]], rest)
        return Intervals(middle, torch.addmm(rest, half.T, self._slopes.abs()), form), radii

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


class _Term(NamedTuple):
    """A curve of ``(raw value - center) / scale``."""

    curve: Curve
    center: float = 0.0
    scale: float = 1.0

    @property
    def rounding_error(self) -> Tensor:
        """The largest slope of each entry, times the size of the values that meet there."""
        sizes = self.curve.points.abs() + abs(self.center / self.scale)
        return (self.curve.slopes.abs() * sizes[1:].maximum(sizes[:-1])[:, None]).amax(0)


def column_sum(opened: OpenedModel, model: StagedModel, points: Points) -> ColumnSum:
    """The terms of the domain's columns in raw units, and then those of an incumbent's scores."""
    k, n_columns = points.n_numeric, len(points.positions)
    for name, position in zip(points.domain.names, points.positions[:k], strict=False):
        if position in opened.traced.encoded:
            raise Uncertifiable(
                f"Column {name!r} moves as a number, and the model reads it as a category."
            )
    feeds = opened.feeds(points.positions[:k])
    encoder = model.net and model.net.encoder
    n_scores, n_numeric = (encoder.n_scores, encoder.n_numeric_inputs) if encoder else (0, 0)
    scores = np.arange(n_scores)
    columns = np.append(feeds.columns, n_columns + scores)
    inputs = np.append(feeds.inputs, n_numeric - n_scores + scores)
    factors = np.append(feeds.factors, np.full(n_scores, 1 / SCORE_UNIT))

    curves = [model.curve(each) for each in inputs.tolist()]
    straight = np.array([curve is None for curve in curves], dtype=bool)
    entry = sparse.coo_array(
        (factors * straight, (columns, inputs)), (n_columns + n_scores, model.n_inputs)
    )
    slopes = fold(model.first, entry)[1].entry
    slopes[n_columns + scores, scores - n_scores] += 1

    terms = {j: [_Term(curve)] for j, curve in _level_curves(opened, model, points).items()}
    if not straight.all():
        centers = np.append(_centers(opened, model, points, feeds), np.zeros(n_scores))
        for j, curve, center, factor in zip(
            columns.tolist(), curves, centers, factors, strict=True
        ):
            if curve is not None:
                terms.setdefault(j, []).append(_Term(curve, float(center), float(1 / factor)))
    whole = points.domain.whole[:k] & ~(points.own[:, :k] % 1 > 0).any(axis=0)
    raw = {j: _in_raw_units(terms[j], j < k and whole[j]) for j in sorted(terms)}
    errors = (term.rounding_error for each in terms.values() for term in each)
    return ColumnSum(slopes, raw, sum(errors, slopes.new_zeros(slopes.shape[1])))


def _centers(opened: OpenedModel, model: StagedModel, points: Points, feeds: Feeds) -> Floats:
    """The raw value at which each input that is fed is zero."""
    assert model.net is not None
    if not opened.decider.steps or not len(feeds.inputs):
        return model.net.encoder.center[feeds.inputs]
    # The value that is nearest to zero leaves the least rounding.
    rows = np.nan_to_num(np.abs(points.own[:, feeds.columns]), nan=np.inf).argmin(axis=0)
    inputs = model.inputs(opened.received(points.write(rows)), feeds.inputs).diagonal()
    return np.nan_to_num(points.own[rows, feeds.columns] - inputs / feeds.factors)


def _level_curves(opened: OpenedModel, model: StagedModel, points: Points) -> dict[int, Curve]:
    """A curve through each column's levels, from a row in which that column is not missing."""
    curves = {}
    for j, levels in enumerate(points.levels, start=points.n_numeric):
        present = np.flatnonzero(~np.isnan(points.own[:, j]))
        if len(levels) > 1 and len(present):
            # The row with the least numbers leaves the least rounding in the differences.
            sizes = np.nansum(np.abs(points.own[present, : points.n_numeric]), axis=1)
            rows = np.full(len(levels), present[sizes.argmin()])
            values = points.own[rows]
            values[:, j] = np.arange(len(levels))
            table = model.state(opened.received(points.write(rows, values)))
            curves[j] = Curve(torch.arange(len(levels), dtype=torch.float64), table - table[0])
    return curves


def _in_raw_units(terms: Sequence[_Term], whole: bool) -> Curve:
    """The sum of some curves of one column. If it is ``whole``, only integers need be right."""
    bends = torch.cat([curve.points * scale + center for curve, center, scale in terms])
    bends = two_or_more(torch.cat([bends.floor(), bends.ceil()]) if whole else bends)
    values = torch.stack([curve((bends - center) / scale) for curve, center, scale in terms])
    return Curve(bends, values.sum(0))
