"""Bounds on boxes for an incumbent under a net's correction."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import permutations

import numpy as np
from scipy.special import logit, logsumexp
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline

from skfairdro._data.columns import has_single
from skfairdro._data.containers import as_container, as_table, container_of, indexable
from skfairdro._data.levels import respell
from skfairdro._data.points import Points
from skfairdro._models.incumbent import LEAD, TIE, Incumbent, recorded_levels, visible_rows
from skfairdro._models.net import FittedNet
from skfairdro._utils.types import Floats
from skfairdro._verify.boxes.boxes import BoxBounds, Boxes, BoxProver, Retyped
from skfairdro._verify.boxes.nets import NetProver
from skfairdro._verify.model import OpenedModel, StagedModel, Uncertifiable

_SCORE_SHARE = 0.25  # of the range of a score, which is taken to be slack in the bound
_TWO_ROWS = np.zeros(2, dtype=np.intp)  # on which to try a model

Prove = Callable[[OpenedModel, Points], BoxProver]


def _as_received(
    opened: OpenedModel, net: FittedNet, incumbent: Incumbent, points: Points
) -> tuple[object, Points]:
    """The incumbent as a model of the same points, which may be in other columns and containers."""
    steps, encoder = list(opened.decider.steps), net.encoder
    knows = partial(recorded_levels, incumbent.estimator)
    if steps:
        sample = opened.received(points.write(_TWO_ROWS))
        if (container := container_of(sample)) != incumbent.container:
            raise Uncertifiable(
                f"The corrected estimator was fitted on rows of the kind {incumbent.container!r}, "
                f"and the Pipeline's steps now give it rows of the kind {container!r}."
            )
        inputs = indexable(opened.received(points.X))
        if encoder.respelt(inputs, knows) is not inputs:
            raise Uncertifiable(
                "The Pipeline's steps give the corrected model levels that are spelt in another "
                "way than at its fit. Clean their letter case, spaces and types."
            )
        if encoder.withheld:
            kept = ("passthrough", encoder.visible(as_table(sample)))
            step = make_column_transformer(
                kept, sparse_threshold=1, verbose_feature_names_out=False
            )
            output = container if container in ("pandas", "polars") else "default"
            steps.append(step.set_output(transform=output).fit(sample))
        return make_pipeline(*steps, incumbent.estimator), points
    visible = encoder.visible(as_table(points.X))
    X = visible_rows(points.X, encoder, incumbent.estimator)
    for name, position in zip(points.domain.names, points.positions, strict=True):
        if position not in visible:
            raise Uncertifiable(
                f"Column {name!r} moves, and is withheld from the corrected estimator. Leave it "
                "out of category_cost."
            )
    if container_of(X) != incumbent.container:
        X = as_container(X, incumbent.container, incumbent.names)
        if len(points.widened) and incumbent.container != "pandas" and has_single(X):
            raise Retyped  # short integers beside float32 became that, and our floats would not
    positions = [visible.index(position) for position in points.positions]
    fitted = {found: j for j, found in encoder.locate(as_table(points.X)).items()}
    coded, levels = dict(zip(encoder.categorical, encoder.levels, strict=True)), []
    for position, found in zip(points.positions[points.n_numeric :], points.levels, strict=True):
        j = fitted[position]
        levels.append(respell(found, set(coded.get(j, ())), knows(encoder.names[j])))
    return incumbent.estimator, replace(points, X=X, positions=positions, levels=levels)


class ScoreRanges:
    """The range of ``Incumbent.scores`` on boxes, for the incumbent that a model's net corrects.

    ``prove`` gives the ``prover`` of its estimator, whose outputs have the precision ``eps``.
    """

    def __init__(self, opened: OpenedModel, points: Points, prove: Prove) -> None:
        net = opened.net
        assert net is not None and net.incumbent is not None
        self.incumbent, name = net.incumbent, type(net.incumbent.estimator).__name__
        response = "margin" if self.incumbent.method == "decision_function" else "probability"
        if response == "margin" and net.n_classes > 2:
            raise Uncertifiable(
                f"The correction reads the decision_function of {name} for more than two classes, "
                "and only the differences between those scores can be bounded."
            )
        model, points = _as_received(opened, net, self.incumbent, points)
        self.prover = prove(OpenedModel(model, points.X, not net.n_classes, response), points)
        if (reason := self.prover.reason) is not None:
            raise Uncertifiable(f"The model corrects a {name} that has no bounds. {reason}")
        outputs = getattr(model, self.incumbent.method)(points.write(_TWO_ROWS))
        self.eps = float(np.finfo(np.result_type(np.asarray(outputs), np.float32)).eps)

    @cached_property
    def directions(self) -> Floats:
        """Each of our classes' lead over each other one, or both signs of a regressor's output."""
        if self.incumbent.classes is None:
            return np.array([[1.0], [-1.0]])
        units = np.eye(len(self.incumbent.classes))
        return np.array([second - first for first, second in permutations(units, 2)])

    def __call__(self, boxes: Boxes) -> tuple[Floats, Floats, BoxBounds]:
        """The least and greatest scores, and the prover's findings by direction and then box."""
        directions, n = self.directions, len(boxes.rows)
        if self.incumbent.classes is not None:
            directions = directions[:, np.argsort(self.incumbent.order)]
        every = np.tile(np.arange(n), len(directions))
        found = self.prover.bound(boxes.take(every), directions.repeat(n, axis=0))
        upper = np.where(np.isnan(found.upper), np.inf, found.upper).reshape(len(directions), n)
        low, high = self._one(-upper[1], upper[0]) if len(upper) == 2 else self._several(upper)
        return low, high, found

    def _one(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        incumbent, ends = self.incumbent, np.array([low, high])[..., None]
        if incumbent.method == "predict_proba":
            ends = ends.clip(logit(incumbent.floor), logit(1 - incumbent.floor))
            error = 4 * self.eps * (1 + np.exp(ends.clip(0)))  # of a probability near 1
        else:
            ends = (
                incumbent.link.score(ends) if incumbent.classes is None else ends * incumbent.scale
            )
            error = 4 * np.finfo(np.float64).eps * np.abs(np.nan_to_num(ends, posinf=0, neginf=0))
        low, high = ends[0] - error[0], ends[1] + error[1]
        cut = incumbent.cut
        tied = (low <= cut + TIE) & (high >= cut - TIE) & (incumbent.classes is not None)
        below, above = low.clip(max=cut - LEAD), high.clip(cut + LEAD)
        return np.where(tied, below, low), np.where(tied, above, high)

    def _several(self, upper: Floats) -> tuple[Floats, Floats]:
        """A class's log probability is minus the logsumexp of all the classes' leads over it."""
        assert self.incumbent.classes is not None
        n_classes, floor = len(self.incumbent.classes), np.log(self.incumbent.floor)
        leads = np.zeros((n_classes, n_classes, upper.shape[1]))
        leads[~np.eye(n_classes, dtype=bool)] = upper.clip(-1e300, 1e300)
        error = 4 * n_classes * self.eps * (1 - floor)
        low = (-logsumexp(leads, axis=1).T - error).clip(floor)
        high = (-logsumexp(-leads, axis=0).T + error).clip(floor)
        near = high >= low.max(axis=1, keepdims=True) - TIE
        return low, high + (near & (near.sum(axis=1, keepdims=True) > 1)) * (TIE + LEAD)


class CorrectedProver(NetProver):
    """The incumbent's scores are further columns of the net, each within its range on the box."""

    def __init__(
        self, opened: OpenedModel, model: StagedModel, points: Points, prove: Prove
    ) -> None:
        self.scores = ScoreRanges(opened, points, prove)
        super().__init__(opened, model, points)

    def bound(self, boxes: Boxes, directions: Floats) -> BoxBounds:
        (n, k), (low, high, found) = boxes.low.shape, self.scores(boxes)
        wider = Boxes(boxes.rows, np.hstack([boxes.low, low]), np.hstack([boxes.high, high]))
        upper, point, shares, varies = self.relax(wider, directions)
        column, cut = self.split(boxes, shares[:, :k])
        # What the incumbent's prover found in the same direction.
        same = (directions @ self.scores.directions.T).argmax(axis=1) * n + np.arange(n)
        flat, (_, factor) = found.constant[same], self.scores.incumbent.link.line
        with np.errstate(invalid="ignore"):
            spread = _SCORE_SHARE * factor * (high - low).max(axis=1) + shares[:, k:].sum(axis=1)
        theirs = ~flat & (spread >= shares[:, :k].max(axis=1))
        usable = theirs & ((found.column[same] >= 0) | (column < 0))
        column[usable], cut[usable] = found.column[same[usable]], found.cut[same[usable]]
        point = point[:, :k]
        if found.point is not None:
            point = np.where(theirs[:, None], found.point[same], point)
        constant = flat & ~varies[:, :k].any(axis=1)
        twofold = None if found.twofold is None else found.twofold[same]
        return BoxBounds(upper, column, cut, constant, self.allowed(boxes, point), twofold)
