"""Nets and linear models as operators: from the verifier's stages, or by torch's exporter."""

import copy
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from skfairdro._data.containers import slices
from skfairdro._data.encoder import SCORE_UNIT, Batch, ColumnEncoder
from skfairdro._models.incumbent import LEAD
from skfairdro._models.modules import tensor_options
from skfairdro._models.net import FittedNet
from skfairdro._models.stack import Smoothing
from skfairdro._utils.settings import shared
from skfairdro._utils.types import Floats
from skfairdro._utils.validation import require
from skfairdro._verify import Curve, StagedModel, Uncertifiable, read_own_module
from skfairdro._verify import stages as st
from skfairdro.export._graph import OPSETS, Graph, Value
from skfairdro.networks._build import architecture_of
from skfairdro.smoothing._noise import NoiseDraws, NoiseUse

_OPERATORS = {
    st.RELU.function: "Relu",
    torch.tanh: "Tanh",
    torch.sigmoid: "Sigmoid",
    torch.exp: "Exp",
}
_VECTORS_AT_ONCE = 16  # for each row


def can_write(stages: Sequence[st.Stage]) -> bool:
    return all(
        isinstance(stage, st.Affine)
        or stage is st.LOG_SIGMOID
        or getattr(stage, "function", None) in _OPERATORS
        for stage in st.leaves(stages)
    )


def matrix_of(stage: st.Stage, width: int) -> Floats:
    """The matrix of an affine stage on ``width`` inputs."""
    assert isinstance(stage, st.Affine)
    known = stage.matrix
    return (stage.linear(torch.eye(width, dtype=torch.float64)) if known is None else known).numpy()


def write_stages(
    graph: Graph, stages: Sequence[st.Stage], x: Value, width: int
) -> tuple[Value, int]:
    """Apply ``stages`` to rows of ``width`` values. Returns the new rows and their width."""
    for stage in stages:
        if isinstance(stage, st.Affine):
            x = graph.add("MatMul", x, matrix_of(stage, width))
            x, width = graph.add("Add", x, stage.bias.numpy()), len(stage.bias)
        elif isinstance(stage, st.Residual):
            skip, _ = write_stages(graph, stage.skip, x, width)
            branch, width = write_stages(graph, stage.branch, x, width)
            x = graph.add("Add", skip, branch)
        elif stage is st.LOG_SIGMOID:  # of two classes, with the logits 0 and x
            pairs = graph.add("Pad", graph.add("Unsqueeze", x, [2]), [0, 0, 1, 0, 0, 0])
            x = graph.add("Gather", graph.add("LogSoftmax", pairs, axis=2), 1, axis=2)
        else:
            assert not isinstance(stage, st.Attention)
            x = graph.add(_OPERATORS[stage.function], x)
    return x, width


def as_logits(graph: Graph, outputs: Value, width: int) -> Value:
    """One logit a row for up to two outputs, or else one a class."""
    if width > 2:
        return outputs
    last = graph.columns(outputs, width - 1)
    return last if width == 1 else graph.add("Sub", last, graph.columns(outputs, 0))


def class_index(graph: Graph, logits: Value, n_classes: int, cut: float) -> Value:
    """Class indices from logits: 1 above the cut for two classes, or else the largest."""
    if n_classes == 2:
        return graph.cast(graph.add("Greater", logits, np.float64(cut)), np.int64)
    return graph.add("ArgMax", logits, axis=1, keepdims=0)


class EncodedRows(NamedTuple):
    """The values that stand for the parts of a ``Batch``; None for a part without columns."""

    numeric: Value | None
    codes: Value | None
    missing: Value | None = None


def encode(graph: Graph, encoder: ColumnEncoder, table: Value, scores: Value | None) -> EncodedRows:
    """As ``EncodedTable.batch``, from a matrix of the numbers and then the codes."""
    n, parts, missing, codes = len(encoder.numeric), [], None, None
    if encoder.categorical:
        codes = graph.cast(graph.columns(table, n + np.arange(len(encoder.categorical))), np.int64)
    if n:
        missing = graph.add("IsNaN", values := graph.columns(table, np.arange(n)))
        filled = graph.add("Where", missing, encoder.median, values)
        parts.append(graph.add("Div", graph.add("Sub", filled, encoder.center), encoder.scale))
    if len(encoder.flagged):
        parts.append(graph.cast(graph.columns(missing, encoder.flagged), np.float64))
    if scores is not None:
        scores = graph.add("Unsqueeze", scores, [1]) if encoder.n_scores == 1 else scores
        parts.append(graph.add("Div", scores, np.float64(SCORE_UNIT)))
    return EncodedRows(graph.add("Concat", *parts, axis=1) if parts else None, codes, missing)


def module_logits(graph: Graph, net: FittedNet, rows: EncodedRows) -> Value:
    """One logit a row, or one a class, without the scores of an incumbent.

    torch's exporter takes seconds, so it gets only what the verifier does not read.
    """
    with suppress(Uncertifiable):
        if net.architecture.built_in and can_write((model := read_own_module(net)[0]).stages):
            state, width = _state(graph, net, model, rows)
            return as_logits(graph, *write_stages(graph, model.stages, state, width))
    parts = {"numeric": rows.numeric, "codes": rows.codes}
    given = {name: _padded(graph, part) for name, part in parts.items() if part is not None}
    logits = graph.inline(_translate(net.module, net.encoder, list(given)), list(given.values()))
    return _unpadded(graph, logits)


def _padded(graph: Graph, matrix: Value) -> Value:
    """One more row, since loops and reshapes fail on none."""
    return graph.add("Pad", matrix, [0, 0, 1, 0])


def _unpadded(graph: Graph, value: Value) -> Value:
    return graph.add("Slice", value, [0], [-1], [0])


@torch.no_grad()
def _state(
    graph: Graph, net: FittedNet, model: StagedModel, rows: EncodedRows
) -> tuple[Value, int]:
    """What a built-in stem gives: a constant, a term for each numeric input, and one a level."""
    stem = copy.deepcopy(net.module.get_submodule("stem")).to("cpu", torch.float64)
    zero = torch.zeros(1, model.n_inputs, dtype=torch.float64)
    constant = stem(zero, zero[:, :0].long()).flatten().numpy().copy()
    terms: list[Value] = []
    if rows.numeric is not None:
        matrix, numeric = matrix_of(model.first[0], model.n_inputs).copy(), rows.numeric
        if model.limits is not None:
            low, high = model.limits.numpy()
            numeric = graph.add("Min", graph.add("Max", numeric, low), high)
            constant -= np.clip(0, low, high) @ matrix
        else:
            curves = {k: each for k in range(model.n_inputs) if (each := model.curve(k))}
            matrix[list(curves)] = 0
            constant -= sum(curve(zero[0, :1])[0].numpy() for curve in curves.values())
            terms += _curves(graph, curves, numeric)
        terms.append(graph.add("MatMul", numeric, matrix))
    if rows.codes is not None:
        vectors = graph.add("Gather", stem.get_parameter("levels").numpy(), rows.codes)
        terms.append(graph.add("ReduceSum", vectors, [1], keepdims=0))
    return graph.add("Sum", *terms, constant), len(constant)


def _curves(graph: Graph, curves: dict[int, Curve], numeric: Value) -> Iterator[Value]:
    """Terms that add up to the curves of some inputs."""
    if not curves:
        return
    points = torch.cat([curve.points for curve in curves.values()]).numpy()
    sizes = np.array([len(curve.points) for curve in curves.values()])
    first, last = sizes.cumsum() - sizes, sizes.cumsum() - 1
    x = graph.add("Max", graph.columns(numeric, list(curves)), points[first])
    x, below, points = graph.add("Min", x, points[last]), first, graph.add("Identity", points)
    for power in reversed(range(int(sizes.max() - 1).bit_length())):  # ONNX has no search
        tried = graph.add("Min", graph.add("Add", below, 2**power), last - 1)
        reached = graph.add("GreaterOrEqual", x, graph.add("Gather", points, tried))
        below = graph.add("Where", reached, tried, below)
    above = graph.add("Add", below, 1)
    low, high = graph.add("Gather", points, below), graph.add("Gather", points, above)
    share = graph.add("Div", graph.add("Sub", x, low), graph.add("Sub", high, low))
    index = graph.add("Concat", below, above, axis=1)
    weights = graph.add("Concat", graph.add("Sub", np.float64(1), share), share, axis=1)
    values = graph.add("Identity", torch.cat([curve.values for curve in curves.values()]).numpy())
    for part in slices(2 * len(curves), _VECTORS_AT_ONCE):
        which = np.arange(2 * len(curves))[part]
        vectors = graph.add("Gather", values, graph.columns(index, which))
        term = graph.add("MatMul", graph.columns(weights, which[None]), vectors)
        yield graph.add("Squeeze", term, [1])


def vote_logits(graph: Graph, net: FittedNet, smoothing: Smoothing, rows: EncodedRows) -> Value:
    """Each row's logits, which decide as its vote does under the draws that ``predict`` uses.

    The graph scans the rows, so that it holds the noisy copies of only one at a time.
    """
    encoder, n_classes = net.encoder, net.n_classes
    width = encoder.n_numeric_inputs
    draws = NoiseDraws.of(smoothing).first(NoiseUse.PREDICT, smoothing.n_samples)
    moves = smoothing.movement.on_inputs(draws, width)
    present = graph.cast(graph.add("Not", rows.missing), np.float64)
    scanned = [rows.numeric, graph.add("Pad", present, [0, 0, 0, len(encoder.flagged)])]

    body = Graph("votes")
    row, may_move = (body.input(f"skfairdro/{n}", np.float64, [width]) for n in ("row", "moves"))
    copies = EncodedRows(body.add("Add", row, body.add("Mul", moves, may_move)), None)
    if rows.codes is not None:
        scanned.append(rows.codes)
        codes = body.input("skfairdro/codes", np.int64, [len(encoder.categorical)])
        copies = copies._replace(
            codes=body.add("Expand", codes, [len(moves), len(encoder.categorical)])
        )
    logits = _deciding_logits(body, module_logits(body, net, copies), net, smoothing.n_samples)
    body.output("logits", logits, np.float64, [] if n_classes == 2 else [n_classes])
    scanned = [_padded(graph, part) for part in scanned]
    votes = graph.add("Scan", *scanned, body=body.native, num_scan_inputs=len(scanned))
    return _unpadded(graph, votes)


def _deciding_logits(graph: Graph, logits: Value, net: FittedNet, n_draws: int) -> Value:
    """The logits of one row from those of its draws, as ``smoothing._scores`` computes them."""
    classes, most = np.arange(net.n_classes), np.int64(n_draws // 2 + 1)
    winners = graph.add("Unsqueeze", class_index(graph, logits, net.n_classes, net.cut), [1])
    ballots = graph.cast(graph.add("Equal", winners, classes), np.int64)
    counts = graph.add("ReduceSum", ballots, [0], keepdims=0)
    winner = graph.add("ArgMax", counts, keepdims=0)
    one, zero, cut = np.float64(1), np.float64(0), np.float64(net.cut)
    if net.n_classes == 2:
        leads, enough = graph.add("Sub", logits, cut), most
        side = graph.add("Gather", np.array([-1.0, 1.0]), winner)
    else:
        leads = graph.add("Sub", logits, graph.add("ReduceMax", logits, [1]))
        enough, side = graph.add("Min", graph.add("Gather", counts, winner), most), -one
    largest = graph.add("TopK", leads, [most], axis=0, n_outputs=2)
    distance = graph.add("Mul", side, graph.add("Gather", largest, graph.add("Sub", enough, 1)))
    least = graph.add("Div", LEAD * one, graph.add("Sub", one, graph.add("Min", distance, zero)))
    leads = graph.add("Mul", side, graph.add("Max", distance, least))
    if net.n_classes == 2:
        return graph.add("Add", leads, cut)
    return graph.add("Where", graph.add("Equal", classes, winner), zero, leads)


class _Logits(nn.Module):
    """From encoded rows in float64 to logits in float64, through the module's own dtype."""

    def __init__(self, module: nn.Module, n_levels: int) -> None:
        super().__init__()
        self.module = copy.deepcopy(module).cpu().eval()
        self.n_levels, self.dtype = n_levels, tensor_options(module)["dtype"]
        self.architecture = architecture_of(self.module)
        self.offset = torch.zeros((), dtype=self.dtype)  # an incumbent's scores are added apart

    def forward(self, numeric: Tensor | None = None, codes: Tensor | None = None) -> Tensor:
        n_rows = next(part for part in (numeric, codes) if part is not None).shape[0]
        numeric = torch.zeros((n_rows, 0)) if numeric is None else numeric
        codes = torch.zeros((n_rows, 0), dtype=torch.int64) if codes is None else codes
        batch = Batch(
            numeric.to(self.dtype), codes, self.n_levels, np.arange(0), offset=self.offset
        )
        return self.architecture.forward(batch).double()


def _translate(module: nn.Module, encoder: ColumnEncoder, parts: list[str]) -> Any:
    require("onnxscript")
    example = {
        "numeric": torch.zeros((7, encoder.n_numeric_inputs), dtype=torch.float64),
        "codes": torch.zeros((7, len(encoder.categorical)), dtype=torch.int64),
    }
    net = _Logits(module, encoder.n_levels).eval()
    try:
        with _quietly():
            captured = _capture(net, {part: example[part] for part in parts})
            program = torch.onnx.export(
                captured, input_names=parts, opset_version=OPSETS[""], dynamo=True, verbose=False
            )
    except Exception as error:  # torch's exporters share no narrower base class
        raise ValueError(
            f"module ({type(module).__name__}) cannot be exported to ONNX. Branches on the values "
            "or the number of rows, and operators that ONNX lacks, are the usual causes; torch's "
            "error is chained to this one."
        ) from error
    return program.model.graph  # type: ignore[union-attr]


def _capture(net: nn.Module, example: dict[str, Tensor]) -> Any:
    """``net`` as a graph for any number of rows.

    Left to itself, the ONNX exporter may settle for the branch or the size that the example has.
    """
    rows = torch.export.Dim("rows")
    shapes = {name: {0: rows} for name in example}
    try:
        return torch.export.export(net, (), example, dynamic_shapes=shapes, strict=False)
    except RuntimeError:  # the strict mode is slower, but can follow len(x)
        return torch.export.export(net, (), example, dynamic_shapes=shapes, strict=True)


@shared
@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the exporter's notes about torch's own internals and about torchvision."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)
