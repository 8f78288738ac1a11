"""The guard: a reading proves nothing until the real model has agreed with it on some probes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.special import expit, log_softmax

from skfairdro._data.containers import densify
from skfairdro._data.points import Points
from skfairdro._models.predictions import decide
from skfairdro._models.probe import BlackBox
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro._verify.balls.view import ModelView
from skfairdro._verify.boxes.boxes import Boxes, BoxProver, whole_domain
from skfairdro._verify.model import OpenedModel, Uncertifiable

Leads = Callable[[Indices, Indices, Indices], Floats]
"""At some probes, a bound on the lead of one output over another. See ``_with_zero``."""

_N_STEPPED, _N_PROBES, _PROBE_CELLS = 48, 144, 2**21
_STEPS = [0, 0.1, 1, 3, 10, 100]  # in the columns' spreads
_TOO_FAR = 1e9  # in those: a step back from such an outlier would land wherever rounding takes it
_SLACK = 1e-3  # as a share of the outputs' size: enough for a model that computes in float32
_SMALLEST = -12  # a logarithm of a probability below this may have been clipped

_N_MEASURED, _ROWS_AT_ONCE = 256, 4096
_SAFETY = 4  # times the largest error that is seen
_NEGLIGIBLE, _TOO_COARSE = 1e-6, 1e-3  # as shares of the size of the outputs
_PROBABILITY_STEP = 8 * float(np.finfo(np.float32).eps)


class Misread(Uncertifiable):
    """The real model has disagreed with its reading, which is then of no use on any region."""


def _spaced(n_rows: int, count: int) -> Indices:
    return np.linspace(0, n_rows - 1, count).astype(np.intp)


def _probes(own: Floats, spread: Floats, scale: Floats) -> tuple[Floats, Mask]:
    """Values to try for the numeric cells ``own`` of some rows, and which rows they take far.

    The first rows take random steps of many sizes. In the rest, none, some or all of the cells
    take about another row's value.
    """
    rng = np.random.default_rng(0)
    noise = rng.normal(size=own.shape)
    changed = rng.random(own.shape) < np.resize([0, 0.3, 1], len(own))[:, None]
    others = rng.permuted(own, axis=0)
    changed &= ~(np.abs(others - own) / _TOO_FAR > spread)
    values = np.where(changed, others + noise * scale, own)
    steps = np.zeros(len(own))
    steps[:_N_STEPPED] = np.resize(_STEPS, _N_STEPPED)
    values[:_N_STEPPED] = (own + noise * steps[:, None] * spread)[:_N_STEPPED]
    return values, steps > 1


def _probed_rows(n_rows: int, count: int) -> Indices:
    return np.append(_spaced(n_rows, _N_STEPPED), _spaced(n_rows, count - _N_STEPPED))


def check_view(view: ModelView) -> None:
    """Refuse a view that differs from the real model. For float32, measure how far it does."""
    table, opened = view.table, view.opened
    count = min(max(_PROBE_CELLS // len(view.scale), _N_STEPPED), _N_PROBES)
    rows = _probed_rows(len(table), count)
    own = densify(table.values[rows])
    values, far = _probes(own, view.spread, view.scale)
    delta = table.moves(rows, np.nan_to_num((values - own) / view.scale))
    with torch.no_grad():
        ours = view.logits(rows, delta).numpy()
    if ours.shape[1] != view.n_outputs:
        raise _misread(opened)
    ours = _with_zero(ours)
    _compare(opened, table.shifted(rows, delta), lambda at, a, b: ours[at, a] - ours[at, b], far)
    if opened.single:
        view.rounding_error = _rounding_on_balls(view)


def check_prover(opened: OpenedModel, prover: BoxProver, points: Points, spread: Floats) -> None:
    """Refuse a prover that the real model beats at some allowed ``points``; as ``check_view``."""
    rows, k, rng = _probed_rows(len(points), _N_PROBES), points.n_numeric, np.random.default_rng(1)
    values, ends = points.own[rows], whole_domain(points, rows)
    values[:, :k], far = _probes(values[:, :k], spread, points.domain.movement.scale)
    levels = rng.random(values[:, k:].shape) * (points.high[k:] + 1) // 1
    changed = rng.random(levels.shape) < np.resize([0, 0.3, 1], len(rows))[:, None]
    values[:, k:] = np.where(changed, levels, values[:, k:])
    values = points.towards(rows, values.clip(ends.low, ends.high))
    more_rows, more_values = prover.probes(points)
    rows, values = np.append(rows, more_rows), np.vstack([values, more_values])
    outputs = _unit_directions(opened.n_outputs)

    def leads(at: Indices, first: Indices, second: Indices) -> Floats:
        boxes = Boxes(rows[at], values[at], values[at])
        return prover.bound(boxes, outputs[first] - outputs[second]).upper

    far = np.pad(far, (0, len(more_rows)))
    _compare(opened, points.write(rows, values), leads, far, exact=prover.steps)
    if opened.single and not prover.steps:
        prover.rounding_error = _rounding_on_boxes(opened, prover, rows[~far], values[~far])


def _with_zero(outputs: Floats) -> Floats:
    """A regressor's outputs as a lead over zero."""
    return np.pad(outputs, [(0, 0), (int(outputs.shape[1] == 1), 0)])


def _unit_directions(n_outputs: int) -> Floats:
    """The direction of each column of ``_with_zero``."""
    return np.eye(max(n_outputs, 2))[:, -n_outputs:]


@np.errstate(over="ignore", invalid="ignore")
def _compare(opened: OpenedModel, X: Any, leads: Leads, far: Mask, exact: bool = False) -> None:
    """Refuse unless the real outputs at the rows ``X`` are within ``leads``, and decide as they do.

    ``far`` rows may have outputs so large that rounding changes all their leads. Bounds that
    are ``exact`` get no slack.
    """
    # What float32 needs past the tight slack is measured afterwards, and added to the bounds.
    black_box, loose = opened.black_box, far | opened.single
    real = _with_zero(scores := black_box.scores(X))
    predicted = np.zeros(len(real), np.intp) if black_box.regression else black_box.predictions(X)
    probabilities, n_outputs = black_box.method == "predict_proba", real.shape[1]
    clipped = probabilities & (n_outputs > 2) & (real.min(axis=1) < _SMALLEST)
    at, first, second = _pairs(predicted, n_outputs, clipped)
    low, high = -leads(at, second, first), leads(at, first, second)

    lead, sizes = real[at, first] - real[at, second], np.abs(real).max(axis=1)
    unmoved = np.abs(scores[: _N_STEPPED : len(_STEPS)])
    usual = np.where(loose, unmoved.max(), unmoved.mean())
    slack = _SLACK * (np.where(loose[at], sizes[at], np.abs(lead)) + usual[at] + 0.01)
    slack = np.nan_to_num(slack) * (not exact)
    values, allowed = np.array([low, lead, high]), slack
    if probabilities and not exact:  # which show little of a large lead
        values, allowed = expit(values), np.where(loose[at], slack, np.minimum(slack, _SLACK))
    if not (values[:-1] <= values[1:] + allowed).all():
        raise _misread(opened)

    cut = opened.cut * (first - second) * (n_outputs == 2)
    beaten = (second == predicted[at]) & (low > cut + slack)
    favour = 1e-4 * (1 + np.abs(real)) * (np.arange(n_outputs) == predicted[:, None])
    astray = ~far & (decide(real + favour, opened.cut) != predicted)
    if not black_box.regression and (beaten.any() or astray.any()):
        raise Misread(f"{opened.name} does not predict the class that its scores imply.")


def _pairs(predicted: Indices, n_outputs: int, clipped: Mask) -> tuple[Indices, Indices, Indices]:
    """Probes, each with two outputs to compare.

    The guard's own probes set every class against the predicted one. All probes set a random
    class against another, which is the predicted one where the rest may be ``clipped``.
    """
    rng, n = np.random.default_rng(2), len(predicted)
    n_own = min(n, _N_PROBES) * (n_outputs > 2)
    at, offset = np.divmod(np.arange(n_own * (n_outputs - 1)), n_outputs - 1)
    second = np.where(clipped | (n_outputs == 2), predicted, rng.integers(n_outputs, size=n))
    second = np.append(predicted[at], second)
    offset = np.append(offset, rng.integers(n_outputs - 1, size=n))
    return np.append(at, np.arange(n)), (second + offset + 1) % n_outputs, second


def _misread(opened: OpenedModel) -> Misread:
    return Misread(
        f"{opened.name} does not give the outputs that its parameters and steps imply, so "
        "something that cannot be read changes them."
    )


def _rounding_on_balls(view: ModelView) -> Floats | float:
    """The allowance for a view, from the real model on all rows and on some moved ones."""

    def errors(rows: Indices, delta: Floats | None = None) -> Floats:
        with torch.no_grad():
            ours = view.logits(rows, delta).numpy()
        return _errors(view.black_box, ours, view.black_box.scores(view.table.shifted(rows, delta)))

    rng, rows = np.random.default_rng(0), _spaced(len(view.table), _N_MEASURED)
    sizes = np.resize([0.01, 0.1, 1], _N_MEASURED)[:, None] * (view.spread / view.scale)
    moved = errors(rows, view.table.moves(rows, rng.normal(size=sizes.shape) * sizes))
    return _allowance(view.black_box, len(view.table), errors, moved)


def _rounding_on_boxes(
    opened: OpenedModel, prover: BoxProver, probed: Indices, probes: Floats
) -> Floats | float:
    """The allowance for a prover, from the real model on all rows and at the guard's ``probes``."""
    black_box, outputs = opened.black_box, _unit_directions(opened.n_outputs)

    def errors(rows: Indices, values: Floats | None = None) -> Floats:
        values = prover.points.own[rows] if values is None else values
        real = _with_zero(black_box.scores(prover.points.write(rows, values)))
        # The outputs that are nearest to the real ones, of those that the bounds allow.
        boxes, ours = Boxes(rows, values, values), real.copy()
        for k in range(1, len(outputs)):
            lead = np.tile(outputs[k] - outputs[0], (len(rows), 1))
            low, high = -prover.bound(boxes, -lead).upper, prover.bound(boxes, lead).upper
            ours[:, k] = real[:, k].clip(real[:, 0] + low, real[:, 0] + high)
        return _errors(black_box, ours, real)

    return _allowance(black_box, len(prover.points), errors, errors(probed, probes))


def _allowance(
    black_box: BlackBox, n_rows: int, errors_at: Callable[[Indices], Floats], moved: Floats
) -> Floats | float:
    """How far each row's outputs may be off, given the ``_errors`` of rows and of ``moved`` ones.

    It is a measured margin. A model that needs a large one is refused.
    """
    parts = np.array_split(np.arange(n_rows), n_rows // _ROWS_AT_ONCE + 1)
    errors, outputs = np.hstack([*map(errors_at, parts), moved])
    size = outputs + np.median(outputs) + (not black_box.regression)
    share = (errors / np.where(size, size, 1)).max()
    if share > _TOO_COARSE:
        raise Misread(
            "The model computes in float32 or less, and rounding changes its outputs by "
            f"{share:.1%}. Centre columns whose values are large beside their spread, or use "
            "float64 for X, also in the fit, and by .double() for a module."
        )
    return _SAFETY * share * size[:n_rows] if share > _NEGLIGIBLE else 0.0


def _errors(black_box: BlackBox, ours: Floats, real: Floats) -> Floats:
    """For each of some rows, the real model's distance from the reading, and its size."""
    errors, size = np.abs(ours - real), np.abs(ours).max(axis=1)
    if black_box.method == "predict_proba":  # which shows little of a small probability
        ours, real = log_softmax(ours, axis=1), log_softmax(real, axis=1)
        unclear = _PROBABILITY_STEP * np.exp(-np.minimum(ours, real).clip(-80))
        errors = 2 * (np.abs(ours - real) - unclear).clip(0) * (ours > -10)
    return np.array([np.nan_to_num(errors).max(axis=1), size])
