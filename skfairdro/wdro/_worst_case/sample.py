"""The labelled rows at the centre of the ball, as a model sees them."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from skfairdro._data.containers import in_format_of, slices
from skfairdro._data.domain import Domain
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.points import Points
from skfairdro._models.predictions import decide
from skfairdro._utils import limits
from skfairdro._utils.norms import dual_norm
from skfairdro._utils.types import Array, Floats, Indices
from skfairdro._verify import (
    ModelView,
    Splitting,
    box_prover,
    view_model,
    whole_domain,
    without_reading,
)
from skfairdro.wdro._ball import Ball, allocate
from skfairdro.wdro._certificate import Witness
from skfairdro.wdro._losses import MarginLoss, margins, worst_labels

BUDGET = 1 - 1e-12
"""What a witness may spend, so that its cost is within the budget however it is summed."""

_CELLS_AT_ONCE = 2**21
_PAIRS_AT_ONCE = 2048
_NEGLIGIBLE_WEIGHT = 1e-100
_FEW_COLUMNS = 3  # in which splitting needs no help


@dataclass(frozen=True)
class Shift:
    """Some rows, each with a move (see ``Sample``), its label there and the whole distance."""

    rows: Indices
    moves: Floats
    y: Array
    distance: Floats

    def __getitem__(self, index: Any) -> "Shift":
        return Shift(self.rows[index], self.moves[index], self.y[index], self.distance[index])


def join(shifts: Sequence[Shift]) -> Shift:
    """Several shifts as one."""
    parts = ((each.rows, each.moves, each.y, each.distance) for each in shifts)
    return Shift(*map(np.concatenate, zip(*parts, strict=True)))


class Offer(NamedTuple):
    """Moves that some rows could make, and their loss after each."""

    shift: Shift
    losses: Floats


class Purchase(NamedTuple):
    """The moves that a budget buys, each for a share of its row's weight.

    They raise the mean loss by ``gain``, and one more unit of budget would gain ``price``.
    """

    shift: Shift
    shares: Floats
    gain: float
    price: float


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows with their targets (class indices or numbers) and weights that sum to one.

    ``method`` names the Lipschitz constant; ``local`` adds bounds on balls around each row.
    A move is a step in scaled units, or with ``splitting`` a point of ``domain``.
    """

    view: ModelView
    domain: Domain
    X: Any
    y: Array
    weight: Floats
    classes: Array | None
    loss: MarginLoss
    norm: float
    method: str
    local: bool
    splitting: Splitting | None = None
    retyped: bool = False  # some integer columns move in steps, though that was not asked for

    def __len__(self) -> int:
        return len(self.y)

    @property
    def n_movable(self) -> int:
        return len(self.view.scale)

    @property
    def moving(self) -> dict[Hashable, int]:
        """Where in X each column that moves is."""
        positions = (self.splitting.points if self.splitting else self.view.table).positions
        return dict(zip(self.domain.names, positions, strict=True))

    @property
    def reason(self) -> str | None:
        """Why nothing is proved about free numeric moves, if nothing is."""
        return self.view.reason

    @property
    def notes(self) -> list[str]:
        """What a certificate must say about the search that it rests on."""
        notes = []
        if self.retyped:
            notes.append(
                "The model answers otherwise once an integer column is made a float, so the "
                "rows keep the dtypes of X. To cover fractions, convert X to float64."
            )
        if self.splitting and (stopped := self.splitting.stopped):
            notes.append(
                f"The search ran out of splits for the {' and the '.join(stopped)}. The bounds "
                "hold, and a larger max_splits may narrow them."
            )
        return notes

    @cached_property
    def unrestricted(self) -> "Sample | None":
        """The same rows with free numeric moves, if bounds on those are proved and may help."""
        assert self.splitting is not None
        points = self.splitting.points
        small = points.n_numeric <= _FEW_COLUMNS and np.isfinite(points.high - points.low).all()
        alone = small and self.splitting.prover.reason is None and self.local
        return None if self.reason is not None or alone else replace(self, splitting=None)

    def one_way(self, vectors: Floats) -> Floats:
        """The part of some moves or gradients that has the signs which the view follows."""
        signs = self.view.signs
        return vectors if signs is None else np.where(signs * vectors < 0, 0, vectors)

    @property
    def single(self) -> bool:
        """Whether the model computes in less than float64."""
        return self.view.opened.single

    @property
    def linear(self) -> bool:
        return self.view.weights is not None

    @cached_property
    def everyone(self) -> Indices:
        return np.arange(len(self))

    @cached_property
    def logits(self) -> Floats:
        """The outputs of the rows as they are, with one column a class or one for a number."""
        parts = [self.view.logits(self.everyone[part]).detach() for part in self.chunks(len(self))]
        return torch.cat(parts).numpy()

    @cached_property
    def near_tie(self) -> Floats:
        """For each row, a lead so small that rounding may decide it, even if none was measured."""
        return (1e-5 if self.single else 1e-12) * (1 + np.abs(self.logits).max(axis=1))

    @cached_property
    def losses(self) -> Floats:
        return self.loss_at(self.logits, self.y)

    @cached_property
    def empirical(self) -> float:
        return float(self.weight @ self.losses)

    @cached_property
    def predicted(self) -> Indices:
        """The real model's decisions."""
        return self.view.black_box.predictions(self.X)

    @property
    def fitted_values(self) -> Array:
        """The decisions, or a regressor's predictions, that ``logits`` imply."""
        return self.logits[:, 0] if self.classes is None else decide(self.logits, self.view.cut)

    @cached_property
    def worst_labels(self) -> Indices:
        """The other label that gives each row the largest loss."""
        return worst_labels(torch.from_numpy(self.logits), torch.tensor(self.y)).numpy()

    def loss_of(self, margins: Floats) -> Floats:
        return self.loss.of(torch.from_numpy(margins)).numpy()

    def loss_at(self, outputs: Floats, y: Array) -> Floats:
        return self.loss_of(margins_at(outputs, y))

    def chunks(self, n_rows: int) -> list[slice]:
        """Slices of bounded memory, for arrays as wide as the larger side of the model."""
        width = max(self.view.n_outputs, self.n_movable)
        return slices(n_rows, min(max(_CELLS_AT_ONCE // width, 1), 4096))

    def directions(self, label: int) -> Floats:
        """The matrix that takes outputs to the margins of ``label``."""
        if self.loss.regression:
            return np.array([[1.0], [-1.0]])
        identity = np.eye(self.view.n_outputs)
        return np.delete(identity, label, axis=0) - identity[label]

    def by_label(self, y: Array) -> Iterator[tuple[int, Indices]]:
        """Each label in ``y`` and where it stands. Numeric targets all count as one label."""
        labels = np.zeros(len(y), dtype=np.intp) if self.loss.regression else y
        return ((label, np.flatnonzero(labels == label)) for label in np.unique(labels).tolist())

    @cached_property
    def label_slopes(self) -> Floats:
        """A Lipschitz constant of each margin of each label."""
        if self.loss.regression:
            return np.tile(self.view.lipschitz(np.ones((1, 1)), self.norm, self.method), (1, 2))
        n_classes = self.view.n_outputs
        identity, table = np.eye(n_classes), np.zeros((n_classes, n_classes))
        pairs = np.array(np.triu_indices(n_classes, 1))
        for j, k in (pairs[:, part] for part in slices(pairs.shape[1], _PAIRS_AT_ONCE)):
            constants = self.view.lipschitz(identity[k] - identity[j], self.norm, self.method)
            table[j, k] = table[k, j] = constants
        return table[identity == 0].reshape(n_classes, -1)

    @cached_property
    def label_rays(self) -> Floats:
        """For each margin of each label, a unit move along which it keeps rising far away."""
        labels = range(1 if self.loss.regression else self.view.n_outputs)
        moves, _ = self.view.rays(np.vstack([self.directions(k) for k in labels]), self.norm)
        return moves.reshape(len(labels), -1, self.n_movable)

    def slopes(self, rows: Indices, y: Array) -> Floats:
        """A Lipschitz constant of each margin of each row, given which of its cells can move."""
        movable = self.view.movable[rows]
        slopes = self.label_slopes[np.zeros(len(rows), np.intp) if self.loss.regression else y]
        slopes[~movable.any(axis=1)] = 0
        if self.view.weights is not None:
            partial = np.flatnonzero(~movable.all(axis=1) | (self.view.signs is not None))
            for label, found in self.by_label(y[partial]):
                for k, weights in enumerate(self.directions(label) @ self.view.weights):
                    exact = dual_norm(movable[partial[found]] * self.one_way(weights), self.norm)
                    slopes[partial[found], k] = exact * (1 + 1e-12)
        return slopes

    def reach(self, rows: Indices, y: Array, radii: Floats, quick: bool = False) -> Floats:
        """An upper bound on each margin of each row, anywhere within its radius."""
        bounds = np.empty((len(rows), self.label_slopes.shape[1]))
        method = self.method if self.local and not quick else "fast"
        for label, found in self.by_label(y):
            bounds[found] = self.view.bound(
                rows[found], radii[found], self.directions(label), self.norm, method
            )
        return bounds - np.outer(y, [1, -1]) if self.loss.regression else bounds

    def stay(self, rows: Indices) -> Shift:
        """The shift that leaves ``rows`` where they are."""
        points = self.splitting.points if self.splitting else None
        still = np.zeros((len(rows), self.n_movable)) if points is None else points.own[rows]
        return Shift(rows, still, self.y[rows], np.zeros(len(rows)))

    def write(self, shift: Shift) -> Any:
        """The moved rows, in the user's container and dtypes."""
        write = self.splitting.points.write if self.splitting else self.view.table.shifted
        return write(shift.rows, shift.moves)

    def spend(self, offers: Sequence[Offer], ball: Ball, ceiling: float = math.inf) -> Purchase:
        """The best mixture within ``ball`` of the moves whose loss is at most ``ceiling``."""
        parts = ((shift.rows, ball.cost(shift.distance), losses) for shift, losses in offers)
        rows, costs, losses = map(np.concatenate, zip(*parts, strict=True))
        rises, shares = losses - self.losses[rows], np.zeros(len(rows))
        usable = np.flatnonzero(np.isfinite(costs) & (rises > 0) & (losses <= ceiling))
        usable = usable[np.argsort(rows[usable], kind="stable")]
        # A table of each row's options, the first of which is to stay.
        counts = np.bincount(rows[usable], minlength=len(self))
        some, width = np.flatnonzero(counts), counts.max() + 1
        offered = (np.arange(width) <= counts[some, None]) & (np.arange(width) > 0)
        values, charges = np.full(offered.shape, -np.inf), np.zeros(offered.shape)
        values[:, 0], values[offered] = self.losses[some], losses[usable]
        charges[offered] = costs[usable]
        plan, taken = allocate(values, charges, self.weight[some], BUDGET), np.zeros(offered.shape)
        taken[np.arange(len(some)), plan.cheap] = 1 - plan.share
        taken[np.arange(len(some)), plan.dear] += plan.share
        shares[usable] = taken[offered]
        bought = shares > 0
        chosen = np.split(bought, np.cumsum([len(offer.losses) for offer in offers])[:-1])
        shift = join(
            [o.shift[np.flatnonzero(each)] for o, each in zip(offers, chosen, strict=True)]
        )
        gain = (shares[bought] * self.weight[shift.rows]) @ rises[bought]
        return Purchase(shift, shares[bought], float(gain), plan.price)

    def place(self, shift: Shift, shares: Floats) -> tuple[Shift, Floats]:
        """All rows and their weights, once ``shares`` of the shifted rows' weight has moved."""
        shares = np.where(shares * self.weight[shift.rows] > _NEGLIGIBLE_WEIGHT, shares, 0)
        left = 1 - np.bincount(shift.rows, shares, len(self))
        whole = join([self.stay(self.everyone), shift])
        weight = np.concatenate([left, shares], dtype=np.float64) * self.weight[whole.rows]
        kept = np.flatnonzero(weight > 0)
        kept = kept[np.argsort(whole.rows[kept], kind="stable")]
        return whole[kept], weight[kept]

    def witness(self, shift: Shift, shares: Floats) -> Witness:
        """The rows that ``place`` gives, in the user's terms."""
        shift, weight = self.place(shift, shares)
        y = shift.y if self.classes is None else self.classes[shift.y]
        X = in_format_of(self.write(shift), self.X)
        return Witness(X, y, weight, shift.rows, shift.distance)

    @cached_property
    def unmoved(self) -> Witness:
        return self.witness(self.stay(self.everyone[:0]), np.zeros(0))


def read_sample(
    model: object,
    X: Any,
    y: Array,
    weight: Floats,
    *,
    encoder: ColumnEncoder,
    domain: Domain,
    loss: MarginLoss,
    classes: Array | None,
    norm: float,
    method: str = "auto",
    max_splits: int | None = None,
    verbose: bool = False,
    always_split: bool = False,
    only_directed: bool = False,
) -> Sample:
    """The rows as the fitted ``model`` sees them.

    Boxes are split if ``domain`` calls for it, if only they bound the model, or if that is asked
    for: by ``max_splits`` where it can help, and by ``always_split`` in any case.
    ``only_directed`` says that the user has restricted the moves by directions alone.
    """
    limits.MOVABLE_CELLS.check(len(y) * len(domain.names), "X")
    response = "margin" if loss.name == "hinge" else "probability"
    view = view_model(model, X, encoder, domain.movement, loss.regression, response)
    if view.n_outputs != (1 if classes is None else len(classes)):
        wanted = "one output" if classes is None else f"one for each of {len(classes)} classes"
        raise ValueError(f"estimator has {view.n_outputs} outputs, where y needs {wanted}.")
    weight, local = weight / weight.sum(), method == "auto"
    sample = Sample(view, domain, X, y, weight, classes, loss, float(norm), method, local)
    needed = always_split or domain.restricted
    if not needed and view.reason is None and (not max_splits or sample.linear):
        return sample
    prover = box_prover(view, points := Points.read(view.table, encoder, domain), X)
    if prover.misread and view.differentiable:
        view = without_reading(view, str(prover.reason))
        sample, prover = replace(sample, view=view), box_prover(view, points, X)
    if prover.reason is not None and not needed:
        # For trees and corrections, only the prover on boxes knows what cannot be read.
        view.reason = view.reason if view.differentiable else prover.reason
        return sample
    allowed, k = prover.points.reachable, domain.n_numeric
    if domain.directions and view.reason is None:
        _, low, high = whole_domain(prover.points, sample.everyone)
        view.follow(domain.direction[:k], (low < high)[:, :k])
    splitting, followed = Splitting(prover, max_splits, verbose), view.signs is not None
    if only_directed and followed and not (always_split or splitting.ends):
        # With each further column, splits add less to balls that follow the directions.
        splitting.effort = 0.5 ** max(k - _FEW_COLUMNS, 0)
    retyped = bool((allowed.whole != domain.whole).any())
    return replace(sample, domain=allowed, splitting=splitting, retyped=retyped)


def margins_at(outputs: Floats, y: Array) -> Floats:
    """``margins`` for arrays."""
    return margins(torch.tensor(outputs), torch.tensor(y)).numpy()


@contextmanager
def tolerating(refusals: bool) -> Iterator[None]:
    """An unknown model may refuse moved rows, as a logarithm refuses negative ones."""
    with np.errstate(all="ignore"), suppress(*[ValueError] * refusals):
        yield
