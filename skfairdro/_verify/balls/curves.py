"""The prover for curves nets, whose first layer is a sum of one curve for each column."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse
from torch import Tensor

from skfairdro._models.info import Role
from skfairdro._models.paths import ColumnPaths
from skfairdro._models.stack import NestedModel
from skfairdro._utils.types import Floats, Indices
from skfairdro._utils.validation import check_parameters, options
from skfairdro._verify.balls.networks import NetworkView, link_moves, table_parts
from skfairdro._verify.balls.view import ModelView, as_floats
from skfairdro._verify.network.circuit import Network
from skfairdro._verify.network.curves import Curve
from skfairdro._verify.network.lipschitz import METHODS
from skfairdro._verify.network.separable import N_RINGS, CurveRegions, best_moves
from skfairdro._verify.network.stages import Affine, Stage, run
from skfairdro._verify.network.trunk import Trunk, box_rise, curve_constants, trunk_rise
from skfairdro._verify.readers.curves import read_curve, read_curves_net
from skfairdro._verify.readers.estimators import ParsedModel, net_outputs, require_no_incumbent
from skfairdro.networks._curves.architecture import Curves
from skfairdro.networks._curves.knots import CLIP

_VALUES_AT_ONCE = 2**22
_ROWS_AT_ONCE = 512
_TIGHT_ROWS_AT_ONCE = 256  # each holds a vector for each corner


def prove_curves(view: ModelView, decider: NestedModel, traced: ColumnPaths) -> ModelView | None:
    """Read a curves net, with the units and the scalers as each curve's step."""
    net, box = decider.info.net, view.black_box
    if net is None or decider.info.role is Role.SMOOTHING or type(net.architecture) is not Curves:
        return None
    require_no_incumbent(net)
    links = link_moves(view, traced)
    moves, columns, steps = (part[links[2] != 0] for part in links)
    stem, trunk = read_curves_net(net.module)
    tail, cut = net_outputs(net, [], trunk.skip.shape[1], box.regression, box.response)

    def read(X: Any) -> Iterator[tuple[Tensor, Tensor]]:
        table = net.encoder.transform(X)
        for batch in map(table.batch, table.chunks()):
            yield stem(batch.numeric, batch.codes), batch.numeric[:, columns]

    states, parts = [], []
    for part in table_parts(view, decider):
        for state, numeric in read(part):
            states.append(state)
            parts.append(sparse.csr_array(numeric.numpy()))
    origin, inputs = torch.cat(states), sparse.vstack(parts, format="csr")
    stages = [*trunk.stages(), *tail]
    parsed = ParsedModel(stages, len(trunk.skip), lambda X: ((s, 0) for s, _ in read(X)), cut)
    known: dict[str, Any] = vars(view) | {"cut": cut, "decider": decider, "parsed": parsed}
    if len(moves) and not stem.wide:
        curves = [read_curve(stem, *link) for link in zip(columns, steps.tolist(), strict=True)]
        known |= {"inputs": torch.from_numpy(inputs.toarray()), "origin": origin}
        return CurvesView(**known, links=moves, curves=curves, trunk=trunk, tail=tail)
    entry = (stem.linear.weight[:, columns] * torch.from_numpy(steps)).T
    if not trunk.matrices:
        entry, origin, stages = _linear_part(stages, entry), run(stages, origin), []
    by_link: dict[str, Any] = known | {"movable": view.movable[:, moves]}
    lines = NetworkView(**by_link, network=Network(entry, stages), origin=origin)
    return ClippedView(**known, links=moves, lines=lines, inputs=inputs, steps=steps)


def _linear_part(stages: list[Stage], x: Tensor) -> Tensor:
    """Affine stages without their biases."""
    for stage in stages:
        x = cast(Affine, stage).linear(x)
    return x


@dataclass
class _LinkedView(ModelView):
    """A net some of whose inputs move; ``links`` has the movable column that drives each."""

    decider: NestedModel
    parsed: ParsedModel
    links: Indices

    differentiable = True

    def outputs(self, X: Any) -> Floats:
        return self.parsed.apply(self.decider.inputs(copy.deepcopy(X))).numpy()

    def _by_link(self, rows: Indices, delta: Any) -> Tensor:
        delta = delta.double() if isinstance(delta, Tensor) else torch.tensor(as_floats(delta))
        return (delta * torch.from_numpy(self.movable[rows]))[:, self.links]

    def _stretch(self, norm: float) -> float:
        """How much longer a move can be over the inputs, if a column drives several of them."""
        return float(np.bincount(self.links, minlength=1).max(initial=1)) ** (1 / norm)


@dataclass
class ClippedView(_LinkedView):
    """The net of a wide table. Clipping only shortens a move, so straight ``lines`` bound it."""

    lines: NetworkView
    inputs: sparse.csr_array
    steps: Floats

    def logits(self, rows: ArrayLike, delta: Any = None) -> Tensor:
        rows = np.asarray(rows)
        if delta is None:
            return self.lines.logits(rows)
        x, steps = torch.from_numpy(self.inputs[rows].toarray()), torch.from_numpy(self.steps)
        change = (x + self._by_link(rows, delta) * steps).clamp(-CLIP, CLIP) - x.clamp(-CLIP, CLIP)
        return self.lines.logits(rows, change / steps)

    def lipschitz(self, directions: ArrayLike, norm: float, method: str = "auto") -> Floats:
        return self._stretch(norm) * self.lines.lipschitz(directions, norm, method)

    def bound(
        self,
        rows: ArrayLike,
        radii: ArrayLike,
        directions: ArrayLike,
        norm: float,
        method: str = "auto",
    ) -> Floats:
        if not len(self.links):
            return super().bound(rows, radii, directions, norm, method)
        radii = self._stretch(norm) * np.asarray(radii, dtype=np.float64)
        return self.lines.bound(rows, radii, directions, norm, method)


@dataclass
class CurvesView(_LinkedView):
    """``tail`` of ``trunk`` of a state, which is ``origin`` plus the change of each curve."""

    curves: list[Curve]
    inputs: Tensor
    origin: Tensor
    trunk: Trunk
    tail: list[Stage]
    _constants: dict[tuple[float, bytes], Floats] = field(default_factory=dict)

    bounded = True

    @cached_property
    def _rest(self) -> Tensor:
        """Each row's state without the curves that move."""
        rest = self.origin.clone()
        for part, inputs in zip(rest.split(4096), self.inputs.split(4096), strict=True):
            for curve, x in zip(self.curves, inputs.T, strict=True):
                part.sub_(curve(x))
        return rest

    def _state(self, rows: Indices, delta: Any = None) -> Tensor:
        index = torch.tensor(rows)
        if delta is None:
            return self.origin[index]
        state, parts = self._rest[index], (self.inputs[index].T, self._by_link(rows, delta).T)
        for curve, x, move in zip(self.curves, *parts, strict=True):
            state = state.add_(curve(x + move * curve.step))
        return state

    def logits(self, rows: ArrayLike, delta: Any = None) -> Tensor:
        return run(self.tail, self.trunk(self._state(np.asarray(rows), delta)))

    def _on_trunk(self, directions: ArrayLike) -> Tensor:
        """Combinations of the outputs as combinations of the trunk's, less a constant."""
        basis = torch.eye(self.trunk.skip.shape[1], dtype=torch.float64)
        matrix = _linear_part(self.tail, basis)
        return torch.tensor(np.atleast_2d(as_floats(directions))) @ matrix.T

    def lipschitz(self, directions: ArrayLike, norm: float, method: str = "auto") -> Floats:
        """Every ``method`` gives the same constant, which is exact for an additive net."""
        check_parameters({"method": options(*METHODS)}, {"method": method})
        if method == "exact" and self.trunk.matrices:
            raise ValueError(
                "The 'exact' Lipschitz constant cannot apply to a curves net with hidden layers: "
                "use 'auto' instead."
            )
        vectors = self._on_trunk(directions)
        if (key := (norm, vectors.numpy().tobytes())) not in self._constants:
            self._constants[key] = curve_constants(self.curves, self.trunk, vectors, norm).numpy()
        return self._stretch(norm) * self._constants[key]

    def spans(self, rows: ArrayLike) -> Floats:
        return self._spans[np.asarray(rows)]

    @cached_property
    def _spans(self) -> Floats:
        parts = zip(self.curves, self.inputs.T, self.links, strict=True)
        lengths = (curve.farthest(x).numpy() * self.movable[:, j] for curve, x, j in parts)
        return sum(lengths, np.zeros(len(self.inputs)))

    def _regions(
        self, rows: Indices, radii: Floats, norm: float, n_directions: int, most_rows: int
    ) -> Iterator[tuple[Indices, CurveRegions]]:
        """The rows in chunks of like radius, each with its positions among ``rows``."""
        radii = np.minimum(radii, self.spans(rows))
        most = max(len(self.curves) * N_RINGS, *(max(c.values.shape) for c in self.curves))
        size = min(max(_VALUES_AT_ONCE // (3 * n_directions * most), 4), most_rows)
        order = np.argsort(radii, kind="stable")
        for part in (order[start : start + size] for start in range(0, len(rows), size)):
            inputs = self.inputs[torch.tensor(rows[part])]
            movable = torch.from_numpy(self.movable[rows[part]][:, self.links])
            yield part, CurveRegions(self.curves, inputs, movable, torch.tensor(radii[part]), norm)

    @torch.no_grad()
    def bound(
        self,
        rows: ArrayLike,
        radii: ArrayLike,
        directions: ArrayLike,
        norm: float,
        method: str = "auto",
    ) -> Floats:
        """The lesser of :meth:`lipschitz`'s and the curves' own, which "auto" makes tighter."""
        rows, vectors = np.asarray(rows), self._on_trunk(directions)
        radii = np.broadcast_to(np.asarray(radii, dtype=np.float64), rows.shape)
        slopes = torch.from_numpy(self.lipschitz(directions, norm, method))
        rise = (torch.tensor(radii)[:, None] * slopes).nan_to_num(0.0, math.inf)
        prove, most = (
            (trunk_rise, _TIGHT_ROWS_AT_ONCE) if method == "auto" else (box_rise, _ROWS_AT_ONCE)
        )
        radii = self._stretch(norm) * radii
        for part, regions in self._regions(rows, radii, norm, len(vectors), most):
            found = prove(self.trunk, self._state(rows[part]), regions, vectors)
            rise[part] = rise[part].minimum(found)
        return self.logits(rows).numpy() @ np.atleast_2d(as_floats(directions)).T + rise.numpy()

    def leap(
        self,
        objective: Callable[[Tensor, Indices], Tensor],
        rows: Indices,
        start: Floats,
        radii: Floats,
        norm: float,
    ) -> Floats:
        """The trunk is taken as linear at ``start``, and the curves as they are."""
        moves = np.zeros(start.shape)
        for part, regions in self._regions(rows, radii, norm, 1, _ROWS_AT_ONCE):
            with torch.enable_grad():
                state = self._state(rows[part], start[part]).requires_grad_()
                values = objective(run(self.tail, self.trunk(state)), rows[part])
                (weights,) = torch.autograd.grad(values.sum(), state)
            moves[part[:, None], self.links] = best_moves(regions, weights.nan_to_num(0, 0, 0))
        return moves * self.movable[rows]
