"""The prover for linear models and networks, which reads them into stages."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse
from torch import Tensor

from skfairdro._models.paths import ColumnPaths
from skfairdro._models.stack import NestedModel
from skfairdro._utils.types import Floats, Indices
from skfairdro._utils.validation import check_parameters, options
from skfairdro._verify.balls.view import ModelView, as_floats
from skfairdro._verify.network.circuit import Network, build_circuit, fold
from skfairdro._verify.network.crown import Crown, RowRegions
from skfairdro._verify.network.lipschitz import METHODS, lipschitz_constants
from skfairdro._verify.network.rays import find_rays
from skfairdro._verify.network.stages import run
from skfairdro._verify.readers.estimators import ParsedModel, read_estimator
from skfairdro._verify.readers.modules import Uncertifiable

_FAR = 1e6
_VALUES_AT_ONCE = 2**18


def link_moves(view: ModelView, traced: ColumnPaths) -> tuple[Indices, Indices, Floats]:
    """For each input of the model that moves: its movable column, itself, and its step."""
    table = view.table
    if blocked := [traced.blocked[j] for j in table.positions if j in traced.blocked]:
        raise Uncertifiable(blocked[0])
    move = {position: index for index, position in enumerate(table.positions)}
    links = [(move[j], k, factor) for k, (j, factor) in traced.paths.items() if j in move]
    indices, inputs, factors = np.array(links).reshape(-1, 3).T
    indices, inputs = indices.astype(np.intp), inputs.astype(np.intp)
    return indices, inputs, factors * table.scale[indices]


def table_parts(view: ModelView, decider: NestedModel) -> Iterator[Any]:
    """The rows as the final estimator receives them, in parts of bounded memory."""
    n_rows, n_moves = view.table.values.shape
    for part in np.array_split(np.arange(n_rows), min(n_rows, -(-n_rows * n_moves // 2**22))):
        yield decider.inputs(view.table.shifted(part))


def prove_network(view: ModelView, decider: NestedModel, traced: ColumnPaths) -> "NetworkView":
    """Read the final estimator, and fold the units and the scalers into its first layer."""
    table, box = view.table, view.black_box
    indices, inputs, steps = link_moves(view, traced)
    sample = decider.inputs(table.shifted(np.arange(min(2, len(table)))))
    parsed = read_estimator(decider.model, sample, box.regression, box.response)
    moves = sparse.coo_array((steps, (indices, inputs)), shape=(len(view.scale), parsed.n_inputs))
    leading, network = fold(parsed.stages, moves)
    origin = torch.cat([parsed.apply(part, len(leading)) for part in table_parts(view, decider)])
    known: dict[str, Any] = vars(view) | {"cut": parsed.cut, "reason": parsed.reason}
    return NetworkView(**known, decider=decider, parsed=parsed, network=network, origin=origin)


@dataclass
class NetworkView(ModelView):
    """A model as ``network`` applied to each row's ``origin`` plus its move, in float64."""

    decider: NestedModel
    parsed: ParsedModel
    network: Network
    origin: Tensor
    _constants: dict[tuple[float, str, bytes], float] = field(default_factory=dict)
    _crowns: dict[float, Crown | None] = field(default_factory=dict)

    differentiable = True

    @property
    def weights(self) -> Floats | None:
        return None if self.reason or self.network.stages else self.network.entry.T.numpy()

    def outputs(self, X: Any) -> Floats:
        X = self.decider.inputs(copy.deepcopy(X))  # a step may work in place
        return self.parsed.apply(X).numpy()

    def logits(self, rows: ArrayLike, delta: Any = None) -> Tensor:
        rows = np.asarray(rows)
        state = self.origin[torch.tensor(rows)]
        if delta is not None:
            delta = delta.double() if isinstance(delta, Tensor) else torch.tensor(as_floats(delta))
            delta = delta * torch.from_numpy(self.movable[rows])
            state = torch.addmm(state, delta, self.network.entry)
        return run(self.network.stages, state)

    def lipschitz(self, directions: ArrayLike, norm: float, method: str = "auto") -> Floats:
        """``method`` is ``"product"``, ``"fast"``, ``"tuned"``, ``"exact"`` or ``"auto"``.

        ``"auto"`` is exact for the smallest ReLU networks, and otherwise tuned.
        """
        check_parameters({"method": options(*METHODS)}, {"method": method})
        vectors = np.atleast_2d(as_floats(directions))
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
        return np.abs(leading) * [self._constants.get(key, 0.0) for key in keys]

    def rays(self, directions: ArrayLike, norm: float) -> tuple[Floats, Floats]:
        """They come from a local search."""
        vectors = torch.tensor(np.atleast_2d(as_floats(directions)))
        network, start = self.network, self.origin[:1]
        with torch.no_grad():
            here = run(network.stages, start)

        def slopes(moves: Tensor) -> Tensor:
            return (run(network.stages, start + _FAR * moves @ network.entry) - here) / _FAR

        found = [find_rays(slopes, part, len(self.scale), norm) for part in vectors.split(256)]
        moves, values = (torch.cat(parts).numpy() for parts in zip(*found, strict=True))
        return moves, np.nan_to_num(values, neginf=0.0)

    def bound(
        self,
        rows: ArrayLike,
        radii: ArrayLike,
        directions: ArrayLike,
        norm: float,
        method: str = "auto",
    ) -> Floats:
        """Each is the lesser of CROWN's and of the value plus the radius times :meth:`lipschitz`.

        For a linear model it is the exact maximum.
        """
        rows, vectors = np.asarray(rows), torch.tensor(np.atleast_2d(as_floats(directions)))
        radii = torch.tensor(np.broadcast_to(as_floats(radii), rows.shape))
        slopes = torch.from_numpy(self.lipschitz(vectors, norm, method))
        bounds = (radii[:, None] * slopes).nan_to_num(0.0, math.inf)
        crown = self._crown(norm)
        per_row = crown.values_per_row(len(vectors)) if crown else len(self.scale) * len(vectors)
        size = min(max(_VALUES_AT_ONCE // max(per_row, 1), 16), 4096)
        with torch.no_grad():
            for start in range(0, len(rows), size):
                part = slice(start, start + size)
                movable = torch.from_numpy(self.movable[rows[part]])
                regions = RowRegions(radii[part], None if movable.all() else movable, norm)
                values, rise = self._rise(rows[part], regions, vectors)
                bounds[part] = values + torch.minimum(bounds[part], rise)
        return bounds.numpy()

    def _crown(self, norm: float) -> Crown | None:
        if self.reason or self.weights is not None:
            return None
        if norm not in self._crowns:
            circuit = build_circuit(self.network, norm)
            self._crowns[norm] = None if circuit is None else Crown(circuit, norm)
        return self._crowns[norm]

    def _rise(self, rows: Any, regions: RowRegions, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The directions' values at the rows, and a bound on their rise within the balls."""
        crown = self._crown(regions.norm)
        if crown is None:
            values, weights = self.logits(rows) @ vectors.T, self.weights
            if weights is None:
                return values, values.new_tensor(math.inf)
            slopes = regions.slopes(vectors @ torch.tensor(weights))
            return values, (regions.radii[:, None] * slopes).nan_to_num(0.0, math.inf)
        centres: list[Tensor] = []
        logits = run(self.network.stages, self.origin[torch.tensor(rows)], centres)
        return logits @ vectors.T, crown.rise(centres, regions, vectors)
