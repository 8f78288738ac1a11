"""The rows at the centre of the ball, when their moves are searched by splitting boxes."""

from collections.abc import Hashable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from skfairdro._data.containers import evenly_spaced, in_format_of, take_rows
from skfairdro._data.domain import Domain
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.points import Points
from skfairdro._models.black_box import BlackBox
from skfairdro._models.predictions import decide
from skfairdro._models.stack import ModelStack
from skfairdro._utils import limits
from skfairdro._utils.types import Floats, Indices
from skfairdro._verify.balls.provers import view_model
from skfairdro._verify.balls.rounding import computes_in_single
from skfairdro._verify.boxes.boxes import BoxProver, Retyped
from skfairdro._verify.boxes.provers import box_prover
from skfairdro._verify.boxes.search import Splitting
from skfairdro.wdro._certificate import Witness
from skfairdro.wdro._losses import MarginLoss
from skfairdro.wdro._worst_case.sample import Sample, Shift

_FEW_COLUMNS = 3  # in which splitting needs no help
_N_PROBES = 256


@dataclass(frozen=True, eq=False, kw_only=True)
class BoxSample(Sample):
    """A sample whose shifts hold points of a domain, in place of moves."""

    splitting: Splitting
    retyped: bool

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.retyped:
            notes.append(
                "The model answers otherwise once an integer column is made a float, so the "
                "rows keep the dtypes of X. To cover fractions, convert X to float64."
            )
        if stopped := self.splitting.stopped:
            notes.append(
                f"The search ran out of splits for the {' and the '.join(stopped)}. The bounds "
                "hold, and a larger max_splits may narrow them."
            )
        return notes

    @property
    def points(self) -> Points:
        return self.splitting.points

    @property
    def moving(self) -> dict[Hashable, int]:
        return dict(zip(self.points.domain.names, self.points.positions, strict=True))

    @cached_property
    def unrestricted(self) -> Sample | None:
        """The same rows with free numeric moves, if bounds on those are proved and may help."""
        points, k = self.points, self.points.n_numeric
        small = k <= _FEW_COLUMNS and np.isfinite(points.high - points.low).all()
        alone = small and self.splitting.prover.reason is None and self.local
        if self.view.reason is not None or alone or not k:
            return None
        return Sample(**{part.name: getattr(self, part.name) for part in fields(Sample)})

    @cached_property
    def cheapest_level(self) -> Floats:
        """For each row, the least distance of a move that changes a level."""
        missing = np.isnan(self.points.own[:, self.points.n_numeric :])
        return np.where(missing, np.inf, self.points.domain.cost).min(axis=1, initial=np.inf)

    def stay(self, rows: Indices) -> Shift:
        return Shift(rows, self.points.own[rows], self.y[rows], np.zeros(len(rows)))

    def witness(self, shift: Shift, weight: Floats) -> Witness:
        y = shift.y if self.classes is None else self.classes[shift.y]
        X = in_format_of(self.points.write(shift.rows, shift.moves), self.X)
        return Witness(X, y, weight, shift.rows, shift.distance)

    def beyond(self, rows: Indices, numeric: Floats) -> Floats:
        """The allowed points just past some ``numeric`` values, or else the last ones before."""
        points = self.points
        wanted = np.hstack([numeric, points.own[rows, points.n_numeric :]])
        up = wanted > points.own[rows]
        past = np.where(up, points.at_least(rows, wanted), points.at_most(rows, wanted))
        return np.where(np.isinf(past), points.towards(rows, wanted), past)


def read_sample(
    model: object,
    X: Any,
    y: Any,
    weight: Floats,
    *,
    encoder: ColumnEncoder,
    domain: Domain,
    loss: MarginLoss,
    classes: Any,
    norm: float,
    method: str = "auto",
    max_splits: int | None = None,
    verbose: bool = False,
    always_split: bool = False,
) -> Sample:
    """The rows as the fitted ``model`` sees them."""
    limits.MOVABLE_CELLS.check(len(y) * len(domain.names), "X")
    response = "margin" if loss.name == "hinge" else "probability"
    view = view_model(
        model,
        X,
        encoder=encoder,
        regression=loss.regression,
        response=response,
        movement=domain.movement,
    )
    if view.n_outputs != (1 if classes is None else len(classes)):
        wanted = "one output" if classes is None else f"one for each of {len(classes)} classes"
        raise ValueError(f"estimator has {view.n_outputs} outputs, where y needs {wanted}.")
    saturates = loss.name == "log_loss" and not hasattr(model, "decision_function")
    local, single = method == "auto", computes_in_single(model, X)
    sample = Sample(
        view,
        X,
        y,
        weight / weight.sum(),
        classes,
        loss,
        float(norm),
        method,
        local,
        saturates,
        single,
        domain=domain,
    )
    closes = view.reason is None and (not max_splits or sample.linear)
    if closes and not always_split and not domain.restricted:
        return sample
    points = Points.read(view.table, encoder, domain)
    return with_splitting(sample, points, max_splits, verbose, always_split)


def with_splitting(
    sample: Sample, points: Points, max_splits: int | None, verbose: bool, always: bool
) -> Sample:
    """``sample`` as a ``BoxSample``, if its domain calls for that or a prover reads its model."""
    try:
        prover = _read(sample, points)
    except Retyped:
        prover = _read_in_own_dtypes(sample, points)
    view, points = sample.view, prover.points
    needed = always or points.domain.restricted
    if prover.reason is None and not _decides_by_its_outputs(sample):
        name = type(view.black_box.final).__name__
        prover = BoxProver(points, f"{name} does not predict the class that its scores imply.")
    if prover.reason is not None and not needed:
        # For trees and corrections, only the prover on boxes knows what cannot be read.
        unread = view.reason is not None and not view.differentiable
        return replace(sample, view=replace(view, reason=prover.reason)) if unread else sample
    if prover.reason is not None and sparse.issparse(points.X):
        prover.tells_zeros = _tells_zeros(view.black_box, points)
    parts = {part.name: getattr(sample, part.name) for part in fields(Sample)}
    retyped = bool((points.domain.whole != sample.domain.whole).any())
    parts["domain"] = points.domain
    return BoxSample(**parts, splitting=Splitting(prover, max_splits, verbose), retyped=retyped)


def _read(sample: Sample, points: Points) -> BoxProver:
    """The prover on ``points``, once the model has answered for them as for the rows as given."""
    view, decider = sample.view, ModelStack.of(sample.view.black_box.model).decider
    net = decider.info.net  # ours reads every dtype as float64
    if net is None or net.incumbent is not None or decider.steps:
        # A net's rounding has been measured, and is allowed for.
        tolerance = 1e-2 if view.reason is None else 1e-5
        for part in sample.chunks(len(sample)):
            rows = sample.everyone[part]
            given = take_rows(sample.X if sparse.issparse(sample.X) else points.X, rows)
            pair = in_format_of(given, sample.X), points.write(rows, points.own[rows])
            if not view.black_box.agrees(*pair, tolerance):
                raise Retyped
    return BoxProver(points, view.reason) if view.misread else box_prover(view.black_box, points)


def _read_in_own_dtypes(sample: Sample, points: Points) -> BoxProver:
    """A fraction in an integer column would change the model, so that column moves in steps."""
    try:
        return _read(sample, points.with_integers())
    except Retyped:
        raise ValueError(
            f"{type(sample.view.black_box.final).__name__} answers otherwise for a copy of these "
            "rows with the same values, so no bound would be about them. The usual causes are a "
            "sparse matrix that stores a cell twice (call sum_duplicates), integers beyond 2**53, "
            "and a model that reads the index or the codes of a category dtype."
        ) from None


def _tells_zeros(black_box: BlackBox, points: Points) -> bool:
    """Whether a model that is not read changes its answers when stored zeros are dropped."""
    stored = points.X[evenly_spaced(len(points), _N_PROBES)]
    stored.data[np.isin(stored.indices, points.positions)] = 0
    (absent := stored.copy()).eliminate_zeros()
    return not black_box.agrees(stored, absent, 1e-5)


def _decides_by_its_outputs(sample: Sample) -> bool:
    if sample.classes is None:
        return True
    view, rows = sample.view, sample.everyone[:: len(sample) // _N_PROBES + 1]
    X = view.shifted(rows)
    wanted, outputs = view.predictions(X), view.black_box.scores(X)
    favoured = outputs + 1e-4 * (1 + np.abs(outputs)) * np.eye(view.n_outputs)[wanted]
    return bool((decide(favoured, view.cut) == wanted).all())
