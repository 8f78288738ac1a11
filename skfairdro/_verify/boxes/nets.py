"""Bounds on boxes for linear models, plain nets and curves nets."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skfairdro._data.dtypes import has_single
from skfairdro._models.info import Role
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro._verify.boxes.boxes import BoxBounds, Boxes, BoxProver, bisection
from skfairdro._verify.boxes.states import RowCache, States, two_rows
from skfairdro._verify.boxes.subject import Subject
from skfairdro._verify.network.circuit import WIDEST_CIRCUIT
from skfairdro._verify.network.relaxation import Relaxation
from skfairdro._verify.readers.estimators import is_foreign_net
from skfairdro._verify.readers.first_layers import part_estimator, part_net
from skfairdro._verify.readers.modules import Uncertifiable

_LAYER_VALUES, _CURVE_VALUES = 2**16, 2**23  # that are held at once
_MOST_CURVES = 512
_DOUBLE, _SINGLE = (8 * torch.finfo(kind).eps for kind in (torch.float64, torch.float32))


def read_net(subject: Subject) -> BoxProver | None:
    """The prover of a linear model or a net that corrects no incumbent."""
    decider, net = subject.decider, subject.decider.info.net
    ours = net is not None and net.incumbent is None and decider.info.role is not Role.SMOOTHING
    if not ours and not is_foreign_net(decider.model):
        return None
    return NetProver(subject.points, net=BoxedNet(subject))


@dataclass(eq=False)
class NetProver(BoxProver):
    """A plane above the net on each box, and its highest point there."""

    net: "BoxedNet" = field(kw_only=True)

    def bound(self, boxes: Boxes, directions: Floats) -> BoxBounds:
        upper, point, shares, varies = self.net.bound(boxes, directions)
        column, cut = self.split(boxes, shares)
        constant = np.logical_not(varies.any(axis=1))
        return BoxBounds(upper, column, cut, constant, self.allowed(boxes, point))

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
            others = np.arange(shares.shape[1]) != chosen[:, None]
            alone = some._replace(high=np.where(others, some.low, some.high))
            column[loose], cut[loose] = bisection(self.points, alone)
        return column, cut


class NetBounds(NamedTuple):
    """For each box, a bound and the plane's highest point, which is NaN where any value will do.

    For each column, its share of the plane's slack, and whether the net's state varies with it.
    """

    upper: Floats
    point: Floats
    shares: Floats
    varies: Mask


class BoxedNet:
    """A net as a sum of one term a column, under layers that are relaxed on each box.

    The columns are those of the domain, and then the scores of an incumbent if there is one.
    """

    def __init__(self, subject: Subject) -> None:
        points, decider, box = subject.points, subject.decider, subject.black_box
        sample = decider.inputs(two_rows(points))
        if (net := decider.info.net) is None:
            parted = part_estimator(decider.model, sample, box.regression, box.response)
        else:
            parted = part_net(net, sample, box.regression, box.response)
        self._states = States(points, decider, parted)
        self._sum, blur = self._states.column_sum(subject.traced)
        width, curves = len(blur), self._sum.curves.values()
        if len(curves) > _MOST_CURVES:
            raise Uncertifiable(
                f"{len(curves):,} columns that move are curves or categories of the net, and at "
                f"most {_MOST_CURVES} can be split. Name fewer in feature_scale and category_cost."
            )
        if (relaxation := Relaxation.of(parted.stages, width)) is None:
            raise Uncertifiable(
                f"The net of {type(decider.model).__name__} has layers other than affine ones and "
                f"activations, such as attention, or more than {WIDEST_CIRCUIT:,} hidden units."
            )
        self._relaxation, self._origins = relaxation, RowCache(self._origin, len(points), width)
        widest = max(32, width, *(len(layer.bias) for layer in relaxation.layers))
        held = max((len(curve.points) for curve in curves), default=1) + len(curves) * width
        self._at_once = max(min(_LAYER_VALUES // widest, _CURVE_VALUES // held), 1)
        self._gains = relaxation.gains(torch.eye(width, dtype=torch.float64))
        tops = sum((curve.values.abs().amax(0) for curve in curves), 0 * blur)
        self._size = relaxation.gains(tops, biases=True)
        coarse = bool(decider.steps) and has_single(points.X)  # the steps then work in float32
        self._blur = blur @ self._gains * (_SINGLE if coarse else _DOUBLE)

    def _origin(self, rows: Indices) -> Tensor:
        """The state without the terms of the columns that move. A missing cell counts as zero."""
        own = torch.zeros((len(self._sum.slopes), len(rows)), dtype=torch.float64)
        values = self._states.points.own[rows]
        own[: values.shape[1]] = torch.from_numpy(np.nan_to_num(values).T)
        return self._states.at(rows) - self._sum(own)

    def bound(self, boxes: Boxes, directions: Floats) -> NetBounds:
        """Bound ``directions[i] . outputs`` on box i."""
        n, shape = len(boxes.rows), boxes.low.shape
        found = NetBounds(np.empty(n), np.empty(shape), np.empty(shape), np.empty(shape, bool))
        low, high = (torch.tensor(np.where(np.isnan(end), 0, end).T) for end in boxes[1:])
        weights = torch.tensor(directions, dtype=torch.float64)
        for part, origin in self._origins.chunks(boxes.rows, self._at_once):
            results = self._bound(origin, low[:, part], high[:, part], weights[part])
            for whole, result in zip(found, results, strict=True):
                whole[part] = result.numpy()
        return found

    def _bound(
        self, origin: Tensor, low: Tensor, high: Tensor, directions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        relaxation, terms = self._relaxation, self._sum
        endless = torch.zeros_like(low, dtype=torch.bool)
        endless[terms.lines] = (high - low)[terms.lines].isinf()
        finite = low.masked_fill(endless, 0), high.masked_fill(endless, 0)
        cloud, radii = terms.cloud(origin, *finite)
        plane = relaxation.plane(relaxation.bands(cloud), directions)
        rise, point = terms.highest(plane.weights, low, high)
        upper = (plane.weights * origin).sum(1) + rise + plane.shift
        sizes = origin.abs().add_(cloud.middle.abs()).add_(cloud.radius) @ self._gains
        sizes += self._size + rise.abs()[:, None]
        upper += ((sizes * _DOUBLE + self._blur) * directions.abs()).sum(1)
        shares, bounded = terms.shares(plane.blame, *finite, radii), ~endless.any(0)
        if relaxation.activations:
            upper = upper.where(bounded, torch.inf)
        upper = upper.nan_to_num(torch.inf, torch.inf, torch.inf)
        return upper, point.T, (shares * bounded).nan_to_num().T, terms.varies(low, high, radii).T
