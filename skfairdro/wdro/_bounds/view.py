"""Any fitted model, seen from some rows as a float64 function of their moves."""

import copy
import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from skfairdro._data.movable_rows import MovableRows
from skfairdro._models.black_box import BlackBox, decide
from skfairdro._models.paths import Chain
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro._utils.validation import check_parameters, options
from skfairdro.wdro._network.circuit import Network, build_circuit
from skfairdro.wdro._network.crown import Crown, RowRegions
from skfairdro.wdro._network.lipschitz import METHODS, lipschitz_constants
from skfairdro.wdro._network.rays import find_rays
from skfairdro.wdro._network.stages import run
from skfairdro.wdro._parsing.estimators import ParsedModel

_FAR = 1e6
_VALUES_AT_ONCE = 2**18


@dataclass(frozen=True)
class ComposedModel:
    """A model that has been read: its steps, its stages, and those as a function of moves."""

    chain: Chain
    parsed: ParsedModel
    network: Network
    origin: Tensor


@dataclass
class ModelView:
    """A model at ``n`` rows, as a function of moves ``delta`` of its ``m`` movable columns.

    A move of 1 changes a raw value by the column's ``scale``. The ``K`` outputs are logits, with
    ``(0, logit)`` for two classes, or a regressor's predictions. ``rows`` are always positions
    among the ``n``, and ``directions`` is a (D, K) matrix of combinations of the outputs.

    Attributes
    ----------
    names, fixed : list
        The columns that move, and those that do not.
    movable : ndarray of shape (n, m)
        Which cells may move: those that are not missing.
    n_outputs : int
        ``K``.
    cut : float
        With two classes, the second is predicted where its logit leads by more than this.
    reason : str or None
        Why no upper bound can be proved, or None if one can.
    """

    names: list[Hashable]
    fixed: list[Hashable]
    movable: Mask
    n_outputs: int
    cut: float
    reason: str | None
    _rows: MovableRows
    black_box: BlackBox
    _folded: ComposedModel | None
    _constants: dict[tuple[float, str, bytes], float] = field(default_factory=dict)
    _crowns: dict[float, Crown | None] = field(default_factory=dict)

    @property
    def n_rows(self) -> int:
        return len(self.movable)

    @property
    def positions(self) -> Indices:
        """Where in X the movable columns are."""
        return self._rows.positions

    @property
    def scale(self) -> Floats:
        """Raw units in a scaled unit, for each movable column."""
        return self._rows.scale

    @property
    def differentiable(self) -> bool:
        """Whether :meth:`logits` carries gradients; if not, it asks the real model."""
        return self._folded is not None

    @property
    def weights(self) -> Floats | None:
        """For a linear model, the (K, m) change of its outputs per scaled unit; else None."""
        if self.reason or self._folded is None or self._folded.network.stages:
            return None
        return self._folded.network.entry.T.numpy()

    def logits(self, rows: ArrayLike, delta: Any = None) -> Tensor:
        """The (b, K) outputs at ``rows`` moved by ``delta``. Missing cells stay where they are."""
        rows = np.asarray(rows)
        if self._folded is None:
            return torch.from_numpy(self.outputs(self.shifted(rows, delta)))
        network, state = self._folded.network, self._folded.origin[torch.tensor(rows)]
        if delta is not None:
            delta = delta.double() if isinstance(delta, Tensor) else torch.tensor(_array(delta))
            state = torch.addmm(state, delta * torch.from_numpy(self.movable[rows]), network.entry)
        return run(network.stages, state)

    def decide(self, logits: Any) -> Indices:
        """The class indices that (b, K) logits stand for."""
        return decide(_array(logits), self.cut)

    def shifted(self, rows: ArrayLike, delta: Any = None) -> Any:
        """Raw ``rows`` moved by ``delta``, in the container of X."""
        return self._rows.shifted(np.asarray(rows), 0 if delta is None else _array(delta))

    def moves(self, rows: ArrayLike, delta: Any) -> Floats:
        """The moves that :meth:`shifted` stores after rounding; none is longer than asked for."""
        return self._rows.moves(np.asarray(rows), _array(delta))

    def outputs(self, X: Any) -> Floats:
        """The outputs at raw rows, which pass through the model's own steps and encoder.

        Known layers are then applied in float64. Any other model is simply asked.
        """
        if self._folded is None:
            return self.black_box.scores(X)
        X = self._folded.chain.transform(copy.deepcopy(X))  # a step may work in place
        return self._folded.parsed.apply(X).numpy()

    def predictions(self, X: Any) -> Indices:
        """The class indices that the real model's ``predict`` gives to raw rows."""
        return self.black_box.predictions(X)

    def lipschitz(self, directions: ArrayLike, norm: float, method: str = "auto") -> Floats:
        """Certified slopes of each ``direction . logits``, per scaled unit in ``norm``.

        They hold from every row, for moves of any length, and are infinite if there is a
        ``reason``. ``method`` is ``"product"``, ``"fast"``, ``"tuned"``, ``"exact"`` or ``"auto"``:
        exact for the smallest ReLU networks, and otherwise tuned.
        """
        check_parameters({"method": options(*METHODS)}, {"method": method})
        vectors = np.atleast_2d(_array(directions))
        if self.reason or self._folded is None:
            return np.where(vectors.any(axis=1), math.inf, 0.0)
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
            network, origin = self._folded.network, self._folded.origin
            found = lipschitz_constants(network, origin, np.array([*new.values()]), norm, method)
            self._constants.update(zip(new, np.where(np.isnan(found), np.inf, found), strict=True))
        return np.abs(leading) * [self._constants.get(key, 0.0) for key in keys]

    def rays(self, directions: ArrayLike, norm: float) -> tuple[Floats, Floats]:
        """(D, m) unit moves along which each ``direction . logits`` keeps rising, and its slopes.

        They come from a local search, and are all zero for a model without gradients.
        """
        vectors = torch.tensor(np.atleast_2d(_array(directions)))
        if self._folded is None:
            return np.zeros((len(vectors), len(self.names))), np.zeros(len(vectors))
        network, start = self._folded.network, self._folded.origin[:1]
        with torch.no_grad():
            here = run(network.stages, start)

        def slopes(moves: Tensor) -> Tensor:
            return (run(network.stages, start + _FAR * moves @ network.entry) - here) / _FAR

        found = [find_rays(slopes, part, len(self.names), norm) for part in vectors.split(256)]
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
        """(b, D) certified upper bounds on ``direction . logits`` within each row's radius.

        Each is the lesser of CROWN's and of the value plus the radius times :meth:`lipschitz`.
        For a linear model it is the exact maximum.
        """
        rows, vectors = np.asarray(rows), torch.tensor(np.atleast_2d(_array(directions)))
        radii = torch.tensor(np.broadcast_to(_array(radii), rows.shape))
        slopes = torch.from_numpy(self.lipschitz(vectors, norm, method))
        bounds = (radii[:, None] * slopes).nan_to_num(0.0, math.inf)
        crown = self._crown(norm)
        per_row = crown.values_per_row(len(vectors)) if crown else len(self.names) * len(vectors)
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
        if self.reason or self._folded is None or self.weights is not None:
            return None
        if norm not in self._crowns:
            circuit = build_circuit(self._folded.network, norm)
            self._crowns[norm] = None if circuit is None else Crown(circuit, norm)
        return self._crowns[norm]

    def _rise(self, rows: Any, regions: RowRegions, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The directions' values at the rows, and a bound on their rise within the balls."""
        crown = self._crown(regions.norm)
        if crown is None or self._folded is None:
            values, weights = self.logits(rows) @ vectors.T, self.weights
            if weights is None:
                return values, values.new_tensor(math.inf)
            slopes = regions.slopes(vectors @ torch.tensor(weights))
            return values, (regions.radii[:, None] * slopes).nan_to_num(0.0, math.inf)
        centres: list[Tensor] = []
        logits = run(self._folded.network.stages, self._folded.origin[torch.tensor(rows)], centres)
        return logits @ vectors.T, crown.rise(centres, regions, vectors)


def _array(values: Any) -> Floats:
    values = values.detach().numpy() if isinstance(values, Tensor) else values
    return np.ascontiguousarray(values, dtype=np.float64)
