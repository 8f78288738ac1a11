"""What an estimator answers, as values of the graph: its scores, its probabilities, its class."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from skfairdro._data.containers import densify
from skfairdro._models.incumbent import LEAD, TIE, Incumbent
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import LARGEST_LOG, Link
from skfairdro._utils.types import Floats
from skfairdro._verify import Ensemble, StagedModel
from skfairdro._verify import ensemble as trees
from skfairdro.export._features import Features, Inputs, Probed
from skfairdro.export._graph import Graph, Value
from skfairdro.export._nets import (
    as_logits,
    can_write,
    class_index,
    encode,
    matrix_of,
    module_logits,
    vote_logits,
    write_stages,
)
from skfairdro.export._parts import ROUNDING, Part, refuse
from skfairdro.export._probes import Probes
from skfairdro.export._trees import RawTrees


class Answers(NamedTuple):
    """What one method of an estimator gives, and the index of a classifier's ``winner``.

    For a correction, ``risk`` is as in ``predict_risk``. Beside margins stand their ``logits``.
    """

    values: Value
    winner: Value | None = None
    risk: Value | None = None
    logits: Value | None = None


@dataclass
class Writer:
    """Writes each ``Part`` into the graph of ``inputs``, and collects the ``edges`` of its trees.

    ``direct`` is the part that gets the raw columns as they are, if it is a net.
    """

    inputs: Inputs
    probes: Probes
    direct: Part | None
    edges: dict[int, Floats] = field(default_factory=dict)

    @property
    def graph(self) -> Graph:
        return self.inputs.graph

    def answers(self, part: Part, method: str, n_classes: int) -> Answers:
        if isinstance(part.reading, FittedNet):
            return self._net(part, part.reading, method)
        if isinstance(part.reading, Ensemble):
            return self._trees(part, part.reading, method, n_classes)
        logits = self._stages(part, part.reading)
        return _classified(self.graph, logits, method, n_classes, part.cut)

    def _net(self, part: Part, net: FittedNet, method: str) -> Answers:
        graph, scores, risk = self.graph, None, None

        def encoded(X: Any) -> Floats:
            table = net.encoder.transform(part.receive(X))
            return np.hstack([densify(table.values), table.codes])

        if part is self.direct:
            features = Features.of_encoder(net.encoder, self.probes)
        else:
            features = Probed(self.probes, encoded).features()
        if (incumbent := net.incumbent) is not None:
            assert part.incumbent is not None
            own = self.answers(part.incumbent, incumbent.method, net.n_classes)
            risk, scores = _corrected(graph, incumbent, own)
            if (risk_method := incumbent.for_risk.method) != incumbent.method:
                proba = _classified(graph, own.logits, risk_method, net.n_classes, 0.0).values
                risk = graph.columns(proba, incumbent.order)
        rows = encode(graph, net.encoder, features.write(self.inputs), scores)
        if part.smoothing is None:
            logits = module_logits(graph, net, rows)
        else:
            logits = vote_logits(graph, net, part.smoothing, rows)
        logits = logits if scores is None else graph.add("Add", logits, scores)
        if not net.n_classes:
            return Answers(_mean(graph, net.link, logits), risk=risk)
        answers = _classified(graph, logits, method, net.n_classes, part.cut)
        if method == "decision_function":
            answers = answers._replace(values=graph.add("Sub", logits, np.float64(net.cut)))
        return answers._replace(risk=risk)

    def _stages(self, part: Part, model: StagedModel) -> Value:
        stages = [*model.first, *model.stages]
        if not model.first or not can_write(stages):
            why = model.reason or "Only dense layers, ReLU, tanh and sigmoids can be."
            refuse(part.opened.decider.model, why)
        features = Probed(self.probes, lambda X: trees.as_matrix(part.receive(X))).features()
        matrix, first = matrix_of(stages[0], model.n_inputs), model.first[0]
        state = self.graph.add("Add", features.times(self.inputs, matrix), first.bias.numpy())  # type: ignore[union-attr]
        return as_logits(self.graph, *write_stages(self.graph, stages[1:], state, matrix.shape[1]))

    def _trees(self, part: Part, ensemble: Ensemble, method: str, n_classes: int) -> Answers:
        graph, link = self.graph, ensemble.link
        blank = np.nan if ensemble.blank is None else sum(ensemble.blank) / 2
        probed = Probed(self.probes, lambda X: ensemble.encode(part.receive(X)), blank)
        raw = RawTrees(self.inputs, part, ensemble, probed)
        self.edges = raw.edges
        sums = as_logits(graph, raw.sums(), len(ensemble.offset))
        if isinstance(link, trees.Share):
            second = graph.add("Unsqueeze", sums, [1])
            shares = graph.add("Concat", graph.add("Sub", np.float64(1), second), second, axis=1)
            return Answers(shares, class_index(graph, sums, 2, expit(part.cut) + ROUNDING / 100))
        if isinstance(link, trees.Shares):  # the first of those that tie
            least = graph.add("Sub", graph.add("ReduceMax", sums, [1]), np.float64(ROUNDING))
            return Answers(sums, class_index(graph, graph.add("Min", sums, least), n_classes, 0))
        if isinstance(link, trees.Mean):
            sums = graph.add({np.exp: "Exp", expit: "Sigmoid"}[link.function], sums)  # type: ignore[index]
        answers = _classified(graph, sums, method, n_classes, part.cut)
        if link.eps == trees.SINGLE:  # which shows in the log-odds of a probability near 1
            single = graph.cast(answers.values, np.float32)
            return answers._replace(values=graph.cast(single, np.float64))
        return answers


def _classified(graph: Graph, logits: Value, method: str, n_classes: int, cut: float) -> Answers:
    if not n_classes:
        return Answers(logits)
    index = class_index(graph, logits, n_classes, cut)
    if method != "predict_proba":
        return Answers(logits, index, logits=logits)
    if n_classes == 2:  # the first class has the logit 0
        logits = graph.add("Pad", graph.add("Unsqueeze", logits, [1]), [0, 1, 0, 0])
    return Answers(graph.add("Softmax", logits, axis=1), index)


def _mean(graph: Graph, link: Link, scores: Value) -> Value:
    """As ``Link.mean``."""
    if link.power:
        limit = np.float64(LARGEST_LOG)
        scores = graph.add("Exp", graph.add("Clip", scores, -limit, limit))
    scaled = graph.add("Mul", scores, np.float64(link.scale))
    return graph.add("Add", scaled, np.float64(link.center))


def _score(graph: Graph, link: Link, means: Value) -> Value:
    """As ``Link.score``."""
    centred = graph.add("Sub", means, np.float64(link.center))
    scaled = graph.add("Div", centred, np.float64(link.scale))
    return (
        graph.add("Log", graph.add("Max", scaled, np.exp(-LARGEST_LOG))) if link.power else scaled
    )


def _corrected(graph: Graph, incumbent: Incumbent, own: Answers) -> tuple[Value, Value]:
    """``Incumbent.outputs`` and ``Incumbent.scores``, from the ``own`` answers of its estimator."""
    if incumbent.classes is None:
        return own.values, _score(graph, incumbent.link, own.values)
    order, floor, one = incumbent.order, np.float64(incumbent.floor), np.float64(1)
    binary, probable = len(order) == 2, incumbent.method == "predict_proba"
    if binary and not probable:
        outputs = graph.add("Mul", own.values, one if order[1] else -one)
    else:
        outputs = graph.columns(own.values, order)
    if not probable:
        scores = graph.add("Mul", outputs, np.float64(incumbent.scale))
    elif binary:
        second = graph.add("Clip", graph.columns(outputs, 1), floor, 1 - floor)
        scores = graph.add("Log", graph.add("Div", second, graph.add("Sub", one, second)))
    else:
        scores = graph.add("Log", graph.add("Max", outputs, floor))
    # A tie falls as it does in the estimator's own predict.
    winner = graph.add("Gather", np.argsort(order), own.winner)
    agrees = graph.add("Equal", class_index(graph, scores, len(order), incumbent.cut), winner)
    wrong, near = graph.add("Not", agrees), np.float64(np.inf if incumbent.votes else TIE)
    if binary:
        distance = graph.add("Abs", graph.add("Sub", scores, np.float64(incumbent.cut)))
        ahead = graph.add("Gather", incumbent.cut + np.array([-LEAD, LEAD]), winner)
    else:
        best = graph.add("ReduceMax", scores, [1])
        distance, ahead = graph.add("Sub", best, scores), graph.add("Add", best, LEAD * one)
        wins = graph.add("Equal", graph.add("Unsqueeze", winner, [1]), np.arange(len(order)))
        wrong = graph.add("And", graph.add("Unsqueeze", wrong, [1]), wins)
    tied = graph.add("And", wrong, graph.add("LessOrEqual", distance, near))
    return outputs, graph.add("Where", tied, ahead, scores)
