"""The vote of a smoothed classifier as ONNX operators."""

import numpy as np

from skfairdro._models.info import Smoothing
from skfairdro._models.net import FittedNet
from skfairdro._utils import limits
from skfairdro.export._encoding import EncodedNames
from skfairdro.export._graph import Graph
from skfairdro.export._net import logits
from skfairdro.smoothing._noise import NoiseDraws, NoiseUse


def class_index(graph: Graph, scores: str, n_classes: int, cut: float) -> str:
    """Class indices from logits: 1 above the cut for two classes, or else the largest."""
    if n_classes == 2:
        return graph.cast(graph.add("Greater", scores, np.float64(cut)), np.int64)
    return graph.add("ArgMax", scores, axis=1, keepdims=0)


def votes(graph: Graph, net: FittedNet, smoothing: Smoothing, rows: EncodedNames) -> str:
    """Each row's votes by class, under the draws that ``predict`` uses.

    The graph scans the rows, so that it holds the noisy copies of only one at a time.
    """
    encoder, n_classes = net.encoder, net.n_classes
    width = encoder.n_numeric_inputs
    limits.EXPORTED_NOISE.check(smoothing.n_samples * width, "The model")
    draws = NoiseDraws.of(smoothing).first(NoiseUse.PREDICT, smoothing.n_samples)
    moves = smoothing.movement.on_inputs(draws, width)
    present = graph.cast(graph.add("Not", rows.missing), np.float64)
    scanned = [rows.numeric, graph.add("Pad", present, [0, 0, 0, len(encoder.flagged)])]

    body = graph.nested()
    row, may_move = (body.input(body.new_name(), np.float64, [width]) for _ in range(2))
    copies = EncodedNames(body.add("Add", row, body.add("Mul", moves, may_move)), None, None)
    if rows.codes is not None:
        scanned.append(rows.codes)
        codes = body.input(body.new_name(), np.int64, [len(encoder.categorical)])
        copies.codes = body.add("Expand", codes, [len(moves), len(encoder.categorical)])
    winners = class_index(body, logits(body, net, copies), n_classes, net.cut)
    ballots = body.add("Equal", body.add("Unsqueeze", winners, [1]), np.arange(n_classes))
    counts = body.add("ReduceSum", body.cast(ballots, np.float64), [0], keepdims=0)
    body.output(body.new_name(), counts, np.float64, [n_classes])
    return graph.add("Scan", *scanned, body=body.proto("votes"), num_scan_inputs=len(scanned))
