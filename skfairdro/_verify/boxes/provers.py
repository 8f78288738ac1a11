"""From a fitted model to its prover on boxes. A new one joins ``BOX_PROVERS``."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit

from skfairdro._data.points import Points
from skfairdro._models.black_box import BlackBox
from skfairdro._models.paths import ColumnPaths
from skfairdro._models.stack import ModelStack
from skfairdro._utils.types import Floats, Indices
from skfairdro._verify.boxes.boxes import Boxes, BoxProver, whole_domain
from skfairdro._verify.boxes.corrected import read_corrected
from skfairdro._verify.boxes.nets import read_net
from skfairdro._verify.boxes.subject import Subject
from skfairdro._verify.boxes.trees import read_trees
from skfairdro._verify.readers.estimators import unknown_model
from skfairdro._verify.readers.modules import Uncertifiable

_N_PROBES = 96

ReadModel = Callable[[Subject], BoxProver | None]
"""None leaves a model of another kind to the others. ``Uncertifiable`` says why it is not read."""

BOX_PROVERS: list[ReadModel] = [
    read_trees,
    read_net,
    lambda subject: read_corrected(subject, box_prover),
]


def box_prover(black_box: BlackBox, points: Points) -> BoxProver:
    """The first prover that reads the model and agrees with it, or else one with the reason."""
    stack = ModelStack.of(black_box.model)
    try:
        if (doubt := stack.decider.doubt) is not None:
            raise Uncertifiable(doubt)
        traced = ColumnPaths.trace(stack, points.X)
        if blocked := [why for j in points.positions if (why := traced.obstacle(j))]:
            raise Uncertifiable(blocked[0])
        subject = Subject(black_box, points, stack.decider, traced)
        for read in BOX_PROVERS:
            if (prover := read(subject)) is not None:
                compare(prover, black_box)
                return prover
        raise Uncertifiable(unknown_model(stack.decider.model))
    except Uncertifiable as refusal:
        return BoxProver(points, str(refusal))


def compare(prover: BoxProver, black_box: BlackBox) -> None:
    """The last guard: refuse a prover that differs from the real model, near the rows or far."""
    points, rng = prover.points, np.random.default_rng(0)
    rows = np.linspace(0, len(points) - 1, _N_PROBES).astype(np.intp)
    probes = _probes(points, rows, rng)
    with np.errstate(over="ignore"):
        theirs = black_box.scores(points.write(rows, probes))
    identity = np.eye(theirs.shape[1])
    pairs = rng.permuted(np.tile(np.arange(len(identity)), (len(rows), 1)), axis=1)
    directions = identity[pairs[:, 0]] - (0 if black_box.regression else identity[pairs[:, 1]])
    real = (theirs * directions).sum(axis=1)
    for sign in (1, -1):
        found = prover.bound(Boxes(rows, probes, probes), sign * directions)
        ours = sign * found.upper
        ours = ours if found.twofold is None else np.where(found.twofold, real, ours)
        if not _agree(ours, real, black_box, theirs):
            raise Uncertifiable(
                f"{type(black_box.final).__name__} does not give the outputs that its parameters "
                "and steps imply, so something that cannot be read changes them."
            )


def _probes(points: Points, rows: Indices, rng: np.random.Generator) -> Floats:
    """Allowed points: the rows, and the rows with others' values or with any levels."""
    own, k = points.own[rows], points.n_numeric
    others = points.own[rng.integers(len(points), size=own.shape), np.arange(own.shape[1])]
    others[:, :k] += rng.normal(size=(len(rows), k)) * points.domain.movement.scale
    others[:, k:] = rng.random(others[:, k:].shape) * (points.high[k:] + 1) // 1
    changed = rng.random(own.shape) < np.resize([0, 0.3, 1], len(rows))[:, None]
    boxes = whole_domain(points, rows)
    return points.towards(rows, np.where(changed, others, own).clip(boxes.low, boxes.high))


def _agree(ours: Floats, real: Floats, black_box: BlackBox, outputs: Any) -> bool:
    """Enough for a model that computes in float32. Probabilities that small are clipped."""
    slack = 1e-3 * (np.abs(real) + np.abs(outputs).mean() + 0.01)
    if black_box.method == "predict_proba":
        tiny = outputs.min(axis=1) < -12 if outputs.shape[1] > 2 else False
        return bool(((np.abs(expit(ours) - expit(real)) <= 1e-3) | tiny).all())
    return bool((np.abs(ours - real) <= slack).all())
