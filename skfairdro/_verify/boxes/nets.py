"""Bounds on boxes for linear models, plain nets and curves nets.

A net's state on a domain is a sum of terms, one for each column that moves.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from skfairdro._data.columns import has_single
from skfairdro._data.encoder import SCORE_UNIT
from skfairdro._data.points import Points
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro._verify.boxes.boxes import BoxBounds, Boxes, BoxProver, RowCache, bisection
from skfairdro._verify.model import Feeds, OpenedModel, StagedModel, Uncertifiable
from skfairdro._verify.network.curves import Curve, two_or_more
from skfairdro._verify.network.relaxation import (
    TINY,
    AffineForm,
    Band,
    Enclosure,
    Intervals,
    Plane,
    Region,
    Relaxation,
)
from skfairdro._verify.network.stages import WIDEST_CIRCUIT, Terms, fold, run

_MOST_LINES = 64  # past which the later layers know only the range of each entry
_LAYER_VALUES, _CURVE_VALUES, _KEPT_VALUES = 2**16, 2**23, 2**23  # that are held at once
_MOST_CURVES = 512
_DOUBLE, _SINGLE = (8 * torch.finfo(kind).eps for kind in (torch.float64, torch.float32))


@dataclass(frozen=True)
class ColumnSum:
    """``x @ slopes``, plus ``curves[j]`` of column j for each column that has a curve.

    A table of levels is a curve through the levels' indices. The ends of a box are given as
    matrices (column, box), and must be finite in the columns that have a slope. The net clips
    each column to its ``limits``, and so a point or a box must be ``clipped`` before it is given.
    """

    slopes: Tensor
    curves: Mapping[int, Curve]
    rounding_error: Tensor  # of each entry, if each curve's input is off by its own size
    limits: Tensor

    def clipped(self, x: Tensor) -> Tensor:
        return x.clamp(*self.limits[:, :, None])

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
    limits = torch.tensor([[-torch.inf], [torch.inf]], dtype=torch.float64).repeat(1, len(slopes))
    errors = [slopes.new_zeros(slopes.shape[1])]
    if not straight.all() or model.limits is not None:
        centers = np.append(_centers(opened, model, points, feeds), np.zeros(n_scores))
        for j, curve, center, factor in zip(
            columns.tolist(), curves, centers, factors, strict=True
        ):
            if curve is not None:
                terms.setdefault(j, []).append(_Term(curve, float(center), float(1 / factor)))
        if model.limits is not None and straight.all():
            ends = model.limits[:, inputs].numpy() / factors + centers
            limits[:, columns] = torch.from_numpy(_shared_limits(np.sort(ends, 0), columns, points))
            sizes = limits.abs().nan_to_num(posinf=0).amax(0)
            errors.append(sizes @ slopes.abs())
    whole = points.domain.whole[:k] & ~(points.own[:, :k] % 1 > 0).any(axis=0)
    raw = {j: _in_raw_units(terms[j], j < k and whole[j]) for j in sorted(terms)}
    errors += [term.rounding_error for each in terms.values() for term in each]
    return ColumnSum(slopes, raw, torch.stack(errors).sum(0), limits)


def _shared_limits(ends: Floats, columns: Indices, points: Points) -> Floats:
    """The raw limits of each input that is fed, if no column is clipped in two ways."""
    repeated = np.bincount(columns)[columns] > 1
    if len(unlike := columns[repeated & np.isfinite(ends).any(axis=0)]):
        raise Uncertifiable(
            f"Column {points.domain.names[unlike[0]]!r} reaches the net twice, and is clipped for "
            "its outliers. Pass it on once, or leave it out of a feature_scale dict."
        )
    return ends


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


class Peak(NamedTuple):
    """For each box, a bound and the plane's highest point, which is NaN where any value will do.

    ``size`` is that of the terms' sum there, and ``shares`` are each column's of the plane's slack.
    """

    upper: Tensor
    point: Tensor
    size: Tensor
    shares: Tensor


@dataclass(eq=False)
class TermBoxes(Region[Peak]):
    """States ``origin`` plus ``terms`` on boxes, as changes from a state of zero.

    The ends are matrices (column, box), and each box has one direction.
    """

    terms: ColumnSum
    origin: Tensor
    low: Tensor
    high: Tensor

    def __post_init__(self) -> None:
        endless, lines = torch.zeros_like(self.low, dtype=torch.bool), self.terms.lines
        endless[lines] = (self.high - self.low)[lines].isinf()
        self._bounded = ~endless.any(0)
        self._finite = self.low.masked_fill(endless, 0), self.high.masked_fill(endless, 0)
        self.state, self.radii = self.terms.intervals(self.origin, *self._finite)

    def enclose(self) -> list[Enclosure]:
        """Each line of the state's form is one column's, times a number from -1 to 1."""

        def extent(lines: list[Tensor]) -> tuple[Tensor, Tensor]:
            return (reach := lines[0].abs().sum(0)), reach

        return self.relaxation.forward(self.centres, self.state, extent)

    def choices(self) -> list[list[Band]]:
        """One is enough, since a split gains more than a second plane."""
        return [[each.chord if each.activation.leak else each.sided for each in self.enclosures]]

    def highest(self, planes: list[Plane]) -> Peak:
        (plane,) = planes
        weights = plane.weights[:, 0]
        rise, point = self.terms.highest(weights, self.low, self.high)
        upper = (weights * self.origin).sum(1) + rise + (plane.shift + plane.slack)[:, 0]
        if not self.enclosures:
            return Peak(upper, point, rise.abs(), torch.zeros_like(point))
        shares = self.terms.shares(self._slack_by_entry(plane), *self._finite, self.radii)
        upper, shares = upper.where(self._bounded, torch.inf), (shares * self._bounded).nan_to_num()
        return Peak(upper, point, rise.abs(), shares)

    def _slack_by_entry(self, plane: Plane) -> Tensor:
        """The plane's slack for each unit of the range of each entry of the state."""
        pending = Terms()
        for source, gate in reversed(list(enumerate(self.enclosures, start=1))):
            slack = plane.met[source][:, 0].abs().mul_(gate.chord.width)
            slack.div_(gate.radius.clamp(min=TINY))
            if source in pending:
                slack.addcmul_(pending.pop(source), gate.chord.slope.abs())
            self.relaxation.layers[source - 1].absolute.backward(slack, pending)
        return pending[0]


class NetProver(BoxProver):
    """A plane above the net on each box, and its highest point there.

    The net's columns are those of the domain, and then the scores of an incumbent if it has one.
    """

    def __init__(self, opened: OpenedModel, model: StagedModel, points: Points) -> None:
        super().__init__(points)
        if model.reason is not None:
            raise Uncertifiable(model.reason)
        self._opened, self._model, self._terms = opened, model, column_sum(opened, model, points)
        width, curves = self._terms.slopes.shape[1], self._terms.curves.values()
        if len(curves) > _MOST_CURVES:
            raise Uncertifiable(
                f"{len(curves):,} columns that move are curves or categories of the net, and at "
                f"most {_MOST_CURVES} can be split. Name fewer in feature_scale and category_cost."
            )
        if (relaxation := Relaxation.of(model.stages, width)) is None:
            raise Uncertifiable(
                f"The net of {opened.name} has layers other than affine ones and "
                f"activations, such as attention, or more than {WIDEST_CIRCUIT:,} hidden units."
            )
        self._relaxation, self._centres = relaxation, list[Tensor]()
        zero = torch.zeros(1, width, dtype=torch.float64)
        self._at_zero = run(model.stages, zero, self._centres)[0]
        self._origins = RowCache(self._origin, len(points), _KEPT_VALUES // width)
        widest = max(32, width, *(layer.width for layer in relaxation.layers))
        held = max((len(curve.points) for curve in curves), default=1) + len(curves) * width
        self._at_once = max(min(_LAYER_VALUES // widest, _CURVE_VALUES // held), 1)

        self._gains = _largest_outputs(relaxation, torch.eye(width, dtype=torch.float64))
        tops = sum((curve.values.abs().amax(0) for curve in curves), zero)
        size = _largest_outputs(relaxation, tops, self._centres) + self._at_zero.abs()
        coarse = bool(opened.decider.steps) and has_single(points.X)  # the steps work in float32
        in_curves = self._terms.rounding_error @ self._gains * (_SINGLE if coarse else _DOUBLE)
        self._own_rounding = size * _DOUBLE + in_curves

    def _origin(self, rows: Indices) -> Floats:
        """The state without the terms of the columns that move. A missing cell counts as zero."""
        own = torch.zeros((len(self._terms.slopes), len(rows)), dtype=torch.float64)
        values = self.points.own[rows]
        own[: values.shape[1]] = torch.from_numpy(np.nan_to_num(values).T)
        state = self._model.state(self._opened.received(self.points.write(rows)))
        return (state - self._terms(self._terms.clipped(own))).numpy()

    def bound(self, boxes: Boxes, directions: Floats) -> BoxBounds:
        upper, point, shares, varies = self.relax(boxes, directions)
        column, cut = self.split(boxes, shares)
        constant = np.logical_not(varies.any(axis=1))
        return BoxBounds(upper, column, cut, constant, self.allowed(boxes, point))

    def relax(self, boxes: Boxes, directions: Floats) -> tuple[Floats, Floats, Floats, Mask]:
        """The bound, point and shares of each box's ``Peak``, and the columns that matter."""
        shape, vectors = boxes.low.shape, torch.tensor(directions, dtype=torch.float64)
        found = np.empty(len(boxes.rows)), np.empty(shape), np.empty(shape), np.empty(shape, bool)
        ends = [torch.tensor(np.where(np.isnan(end), 0, end).T) for end in boxes[1:]]
        ends = list(map(self._terms.clipped, ends))
        measured = np.broadcast_to(self.rounding_error, len(self.points))[boxes.rows, None]
        for part, origins in self._origins.chunks(boxes.rows, self._at_once):
            origin, (low, high) = torch.from_numpy(origins), (end[:, part] for end in ends)
            region = TermBoxes(self._relaxation, self._centres, self._terms, origin, low, high)
            peak, state = region.rise(vectors[part, None]), region.state
            sizes = origin.abs().add_(state.middle.abs()).add_(state.radius) @ self._gains
            error = (sizes + peak.size[:, None]) * _DOUBLE + self._own_rounding
            error += torch.from_numpy(measured[part])
            rest = (vectors[part] * self._at_zero + vectors[part].abs() * error).sum(1)
            upper = (peak.upper + rest).nan_to_num(torch.inf, torch.inf, torch.inf)
            varies = self._terms.varies(low, high, region.radii)
            results = upper, peak.point.T, peak.shares.T, varies.T
            for whole, result in zip(found, results, strict=True):
                whole[part] = result.numpy()
        return found

    def allowed(self, boxes: Boxes, point: Floats) -> Floats:
        """Allowed points of the boxes. A column that is NaN or infinite stays nearest the row."""
        point = np.where(np.isfinite(point), point, self.points.own[boxes.rows])
        return self.points.towards(boxes.rows, point.clip(boxes.low, boxes.high))

    def split(self, boxes: Boxes, shares: Floats) -> tuple[Indices, Floats]:
        """Halve the column that has the largest share of the slack, if there is any slack."""
        column, cut = np.full(len(shares), -1), np.zeros(len(shares))
        shares = np.where(boxes.high > boxes.low, shares, 0)
        if len(loose := np.flatnonzero(shares.max(axis=1) > 0)):
            some, chosen = boxes.take(loose), shares[loose].argmax(axis=1)
            limits = self._terms.limits[:, : shares.shape[1]].numpy()  # past which nothing changes
            some = some._replace(low=some.low.clip(*limits), high=some.high.clip(*limits))
            others = np.arange(shares.shape[1]) != chosen[:, None]
            alone = some._replace(high=np.where(others, some.low, some.high))
            column[loose], cut[loose] = bisection(self.points, alone)
        return column, cut


def _largest_outputs(
    relaxation: Relaxation, state: Tensor, centres: Sequence[Tensor] = ()
) -> Tensor:
    """The most that changes of the sizes ``state`` can change each output.

    With ``centres``, it is the size that the sums reach on the way from a state of that size.
    """
    sizes = [state]
    for k, activation in enumerate(relaxation.activations):
        own = centres[k].abs() + 1 if centres else 0
        sizes.append((relaxation.layers[k].absolute(sizes) + own) * activation.gain())
    return relaxation.layers[-1].absolute(sizes)
