"""Balls for a model whose state is linear in the moves: a linear model or a plain net."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from skfairdro._utils.norms import dual_norm, steepest
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro._verify.balls.view import ModelView, StagedView, as_vectors
from skfairdro._verify.lipschitz.constants import MARGIN, lipschitz_constants
from skfairdro._verify.lipschitz.multipliers import unit_constants
from skfairdro._verify.model import StagedModel
from skfairdro._verify.network.relaxation import Enclosure, Intervals, Plane, Region, Relaxation
from skfairdro._verify.network.stages import Circuit, build_circuit, fold, run

_MOST_WORK = 2e6  # multiplications a row, for the range of one gate's inputs
_VALUES_AT_ONCE, _KEPT_INPUTS = 2**18, 2**21
_FAR = 1e6
_N_TRIALS, _N_STARTS, _N_STEPS = 256, 8, 30


class LineRelaxation(Relaxation):
    """A circuit as a function of the moves, and then of the vectors that stand for attention.

    Where substituting back from a gate would cost too much, ``constants`` has the Lipschitz
    constants of its inputs, by gate.
    """

    def __init__(self, circuit: Circuit, norm: float) -> None:
        super().__init__(circuit, inputs := torch.cat([circuit.entry, *circuit.extras]))
        self.n_moves, self.n_inputs = len(circuit.entry), len(inputs)
        self.n_extras = len(circuit.extras)
        self.widths = [gate.width for gate in circuit.gates]
        sizes = (sum(map(torch.numel, layer.terms.values())) for layer in self.layers)
        work = list(accumulate(sizes, initial=0))
        costly = [k for k, width in enumerate(self.widths) if width * work[k] > _MOST_WORK]
        constants = unit_constants(circuit, norm) if costly else []
        self.constants = {k: constants[k] for k in costly}

    def values_per_row(self, n_directions: int) -> int:
        """The size of the largest array that a bound holds for one row."""
        substituted = [
            width for k, width in enumerate(self.widths) if k and k not in self.constants
        ]
        return max([n_directions, *substituted]) * max([self.n_inputs, *self.widths])


@dataclass(eq=False)
class LineBalls(Region[Tensor]):
    """For each row, a radius and which moves it may make; ``None`` if every row may make all.

    With ``signs``, a ball is cut down to the moves that have them.
    """

    relaxation: LineRelaxation
    radii: Tensor
    movable: Tensor | None
    norm: float
    signs: Tensor | None = None

    def enclose(self) -> list[Enclosure]:
        """The range of each gate's inputs is itself a bound by substitution."""
        relaxation, found = self.relaxation, list[Enclosure]()
        for k, activation in enumerate(relaxation.activations):
            if k in relaxation.constants:
                reach = self.radii[:, None] * relaxation.constants[k]
                inputs = Intervals(torch.zeros_like(reach), reach)
            else:
                plane = relaxation.plane([each.chord for each in found])
                inputs = Intervals(plane.shift, rise := self._reach(plane))
                if self.signs is not None:
                    fall = self._reach(plane._replace(weights=-plane.weights))
                    inputs = Intervals.between(plane.shift - fall, plane.shift + rise)
            found.append(Enclosure(activation, self.centres[k], inputs))
        return found

    def highest(self, planes: list[Plane]) -> Tensor:
        return reduce(torch.minimum, (plane.shift + self._reach(plane) for plane in planes))

    def _reach(self, plane: Plane) -> Tensor:
        """How far above its shift a plane can be. Without signs, it can be as far below."""
        moves, extras = plane.weights.tensor_split([self.relaxation.n_moves], dim=-1)
        if self.signs is not None:
            moves = moves.masked_fill(moves * self.signs < 0, 0)
        slope = dual_norm(
            moves if self.movable is None else moves * self.movable[:, None], self.norm
        )
        if n_extras := self.relaxation.n_extras:
            slope = slope + dual_norm(extras.unflatten(-1, (n_extras, -1)), 2).sum(-1)
        return plane.slack + self.radii[:, None] * slope


class LinesView(StagedView):
    """The units, the scalers and the leading affine stages are folded into one matrix."""

    region = LineBalls

    def __init__(self, view: ModelView, model: StagedModel) -> None:
        super().__init__(view, model)
        folded, self.network = fold([*model.first, *model.stages], self._entry())
        later, self.stages = folded[len(model.first) :], self.network.stages
        self.origin = torch.cat([run(later, model.state(X)) for X in self._received()])
        self.weights = None if self.reason or self.stages else self.network.entry.T.numpy()
        self._constants: dict[tuple[float, str, bytes], float] = {}
        self._relaxations: dict[float, LineRelaxation | None] = {}

    def follow(self, signs: Indices, movable: Mask) -> None:
        self.signs, self.movable = signs, self.movable & movable

    def _entry(self) -> sparse.coo_array:
        """What a move of each of the columns ``driven`` adds to the model's inputs."""
        shape = len(self.scale), self.model.n_inputs
        return sparse.coo_array((self.steps, (self.feeds.columns, self.feeds.inputs)), shape=shape)

    def _moved(self, rows: Indices, moves: Tensor) -> Tensor:
        return torch.addmm(self._state(rows), moves, self.network.entry)

    def lipschitz(self, directions: ArrayLike, norm: float, method: str = "auto") -> Floats:
        """``"auto"`` is exact for the smallest ReLU networks, and otherwise tuned."""
        vectors = as_vectors(directions).numpy()
        if self.reason:
            return super().lipschitz(vectors, norm)
        if self.n_outputs == 2 and not self.black_box.regression:
            vectors = vectors * [0, 1]  # the first logit is constant
        leading = vectors[np.arange(len(vectors)), (vectors != 0).argmax(axis=1)]
        units = vectors / np.where(leading, leading, 1)[:, None] + 0.0
        keys = [(norm, method, unit.tobytes()) for unit in units]
        new = {
            key: unit
            for key, unit in zip(keys, units, strict=True)
            if unit.any() and key not in self._constants
        }
        if new:
            found = lipschitz_constants(
                self.network, self.origin, np.array([*new.values()]), norm, method
            )
            self._constants.update(zip(new, np.where(np.isnan(found), np.inf, found), strict=True))
        constants = np.array([self._constants.get(key, 0.0) for key in keys])
        return self._stretch(norm) * np.abs(leading) * constants

    def rays(self, directions: ArrayLike, norm: float) -> tuple[Floats, Floats]:
        """They come from a local search."""
        with torch.no_grad():
            here = run(self.stages, self.origin[:1])

        def slopes(moves: Tensor) -> Tensor:
            far = self._moved(np.zeros(1, np.intp), _FAR * moves[:, self.driven])
            return (run(self.stages, far) - here) / _FAR

        parts = as_vectors(directions).split(256)
        found = [_find_rays(slopes, part, len(self.scale), norm) for part in parts]
        moves, values = (torch.cat(each).numpy() for each in zip(*found, strict=True))
        return moves, np.nan_to_num(values, neginf=0.0)

    def _relaxation(self, norm: float) -> LineRelaxation | None:
        if norm not in self._relaxations:
            circuit = None if self.reason else build_circuit(self.network, norm)
            self._relaxations[norm] = None if circuit is None else LineRelaxation(circuit, norm)
        return self._relaxations[norm]

    def _rows_at_once(self, n_directions: int, norm: float, method: str) -> int:
        relaxation = self._relaxation(norm)
        per_row = relaxation.values_per_row(n_directions) if relaxation else len(self.scale)
        return min(max(_VALUES_AT_ONCE // per_row, 16), 4096)

    def _effective(self, rows: Indices, radii: Floats) -> Tensor:
        """Which of the columns ``driven`` can change each row's state within its radius."""
        return torch.from_numpy(self.movable[rows][:, self.driven])

    def _region(
        self, rows: Indices, centres: list[Tensor], radii: Floats, norm: float, method: str
    ) -> Region[Tensor] | None:
        if (relaxation := self._relaxation(norm)) is None:
            return None
        movable = self._effective(rows, radii)
        balls = self.region(
            relaxation, centres, torch.tensor(radii), None if movable.all() else movable, norm
        )
        balls.signs = None if self.signs is None else torch.tensor(self.signs[self.driven])
        return balls


class ClippedView(LinesView):
    """A net that clips its inputs. Clipping only shortens a move, so straight lines bound it."""

    def __init__(self, view: ModelView, model: StagedModel) -> None:
        super().__init__(view, model)
        assert model.limits is not None
        self.weights = None
        if not np.array_equal(self.feeds.columns, np.arange(len(self.scale))):  # a slice is quicker
            self.driven = self.feeds.columns
        self._limits = model.limits[:, None, self.feeds.inputs].numpy()
        parts = [model.inputs(X, self.feeds.inputs) for X in self._received()]
        self._inputs = sparse.vstack(parts, format="csr")
        small = math.prod(self._inputs.shape) <= _KEPT_INPUTS
        self._kept = self._room_of(self._inputs) if small else None

    def _entry(self) -> sparse.coo_array:
        n = len(self.steps)
        coordinates = np.arange(n), self.feeds.inputs
        return sparse.coo_array((self.steps, coordinates), shape=(n, self.model.n_inputs))

    def _room_of(self, inputs: sparse.csr_array) -> Floats:
        ends = (self._limits - inputs.toarray()) / self.steps
        least, most = np.where(self.steps > 0, ends, ends[::-1])
        return np.stack([least, most, np.clip(0, least, most)])

    def _room(self, rows: Indices) -> Floats:
        """The least, the greatest and the shortest move that leave each cell within its limits."""
        kept = self._kept
        return self._room_of(self._inputs[rows]) if kept is None else kept.take(rows, axis=1)

    def _moved(self, rows: Indices, moves: Tensor) -> Tensor:
        least, most, shortest = map(torch.from_numpy, self._room(rows))
        return super()._moved(rows, moves.clamp(least, most) - shortest)

    def _effective(self, rows: Indices, radii: Floats) -> Tensor:
        reaches = np.abs(self._room(rows)[2]) <= MARGIN * radii[:, None]
        return super()._effective(rows, radii) & torch.from_numpy(reaches)

    def rays(self, directions: ArrayLike, norm: float) -> tuple[Floats, Floats]:
        """Only an input with an open end can keep rising."""
        rises = np.isinf(self._limits).any()
        return super().rays(directions, norm) if rises else ModelView.rays(self, directions, norm)


def _find_rays(
    slopes: Callable[[Tensor], Tensor], directions: Tensor, n_moves: int, norm: float
) -> tuple[Tensor, Tensor]:
    """Unit moves that make each ``direction . slopes(move)`` large, and the values reached.

    ``slopes`` is differentiable and gives the outputs' rise per unit of distance, far out. This is
    a local search, each start the best of some seeded trials, so it serves lower bounds only.
    """
    generator = torch.Generator().manual_seed(0)
    wanted = directions.repeat_interleave(_N_STARTS, dim=0)
    trials = torch.randn(_N_TRIALS, n_moves, generator=generator, dtype=torch.float64)
    trials = F.normalize(trials, p=norm, dim=1)
    with torch.no_grad():
        scores = (directions @ slopes(trials).T).unflatten(1, (_N_STARTS, -1))
    chosen = scores.argmax(2) + torch.arange(0, _N_TRIALS, _N_TRIALS // _N_STARTS)
    moves = trials[chosen].flatten(0, 1)
    best_moves, best = torch.zeros_like(moves), torch.full_like(wanted[:, 0], -math.inf)
    for step in range(_N_STEPS):
        moves = F.normalize(moves, p=norm, dim=1).requires_grad_()
        with torch.enable_grad():
            values = (slopes(moves) * wanted).sum(1)
            (gradient,) = torch.autograd.grad(values.sum(), moves)
        moves, values = moves.detach(), values.detach()
        better = (values > best) & moves.any(1)
        best_moves[better], best[better] = moves[better], values[better]
        # Whole steps first, which end the search for a linear model, then shorter and shorter.
        length = min(1.0, 0.85 ** (step - 4))
        moves = (1 - length) * moves + length * steepest(gradient.nan_to_num(0, 0, 0), norm)
    best, start = best.unflatten(0, (-1, _N_STARTS)).max(1)
    return best_moves[torch.arange(len(best)) * _N_STARTS + start], best
