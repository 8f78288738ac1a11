"""What ``predict`` computes, as an ONNX graph: the encoding, the net, its vote and the labels.

The graph is written one operator at a time. A module enters it through torch's exporter.
"""

import copy
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from skfairdro._data.encoder import Batch, ColumnEncoder
from skfairdro._models.incumbent import LEAD
from skfairdro._models.modules import tensor_options
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import LARGEST_LOG
from skfairdro._models.stack import Smoothing
from skfairdro._utils import limits
from skfairdro._utils.settings import shared
from skfairdro._utils.validation import require
from skfairdro.export._inputs import MATRIX, InputColumn, Layout
from skfairdro.networks._build import architecture_of
from skfairdro.smoothing._noise import NoiseDraws, NoiseUse

ML_DOMAIN = "ai.onnx.ml"
ROWS = "rows"
_OPSETS = {"": 20, ML_DOMAIN: 4}
_IR_VERSION = 10

Value: TypeAlias = Any  # of onnx-ir, which comes with an extra


class Graph:
    """The operators of a model, or of the body of a loop, which onnx-ir holds as ``native``."""

    def __init__(self, name: str) -> None:
        self.ir = require("onnxscript").ir
        self.native = self.ir.Graph([], [], nodes=[], name=name, opset_imports=dict(_OPSETS))

    def add(
        self, operator: str, *operands: Any, domain: str = "", n_outputs: int = 1, **attributes: Any
    ) -> Value:
        """Apply ``operator`` to values, or to constants. The result is its first output."""
        inputs = [v if isinstance(v, self.ir.Value) else self._constant(v) for v in operands]
        node = self.ir.node(
            operator, inputs, attributes, domain=domain, num_outputs=n_outputs, graph=self.native
        )
        return node.outputs[0]

    def tensor(self, values: Any) -> Any:
        return self.ir.from_proto(require("onnx").numpy_helper.from_array(np.asarray(values)))

    def _constant(self, values: Any) -> Value:
        return self.add("Constant", value=self.tensor(values))

    def cast(self, value: Value, dtype: Any) -> Value:
        return self.add("Cast", value, to=self._type(dtype))

    def input(self, name: str, dtype: Any, shape: Sequence[int | str]) -> Value:
        self.native.inputs.append(value := self.ir.val(name, self._type(dtype), shape))
        return value

    def output(self, name: str, value: Value, dtype: Any, shape: Sequence[int | str]) -> None:
        """Give out ``value`` as ``name``, with underscores added if an input has that name."""
        while any(each.name == name for each in self.native.inputs):
            name += "_"
        value.name, value.dtype, value.shape = name, self._type(dtype), self.ir.Shape(shape)
        self.native.outputs.append(value)

    def logits(self, module: nn.Module, encoder: ColumnEncoder, **parts: Value | None) -> Value:
        """Apply ``module`` to the ``numeric`` part and the ``codes`` of some encoded rows."""
        given = {name: value for name, value in parts.items() if value is not None}
        net = _translate(module, encoder, list(given))
        result, nodes, weights = net.outputs.pop(), list(net), list(net.initializers.values())
        constants = [self.add("Constant", value=each.const_value) for each in weights]
        self.ir.convenience.replace_all_uses_with(
            [*net.inputs, *weights], [*given.values(), *constants]
        )
        net.remove(nodes)
        self.native.extend(nodes)
        return result

    def model(self, **fields: Any) -> Any:
        """The finished ``ModelProto``."""
        for number, node in enumerate(self.native.all_nodes()):
            node.metadata_props.clear()  # stack traces, with the paths of this machine
            # Inputs are named for the user's columns, so the rest get names that none would have.
            node.name = f"skfairdro/{number}"
            for place, value in enumerate(node.outputs):
                if value not in self.native.outputs:
                    value.name = f"{node.name}/{place}"
        return self.ir.to_proto(self.ir.Model(self.native, ir_version=_IR_VERSION, **fields))

    def _type(self, dtype: Any) -> Any:
        return self.ir.DataType.from_numpy(np.dtype(dtype))


class _Logits(nn.Module):
    """From encoded rows in float64 to logits in float64, through the module's own dtype."""

    def __init__(self, module: nn.Module, n_levels: int) -> None:
        super().__init__()
        self.module = copy.deepcopy(module).cpu().eval()
        self.n_levels, self.dtype = n_levels, tensor_options(module)["dtype"]
        self.architecture = architecture_of(self.module)

    def forward(self, numeric: Tensor | None = None, codes: Tensor | None = None) -> Tensor:
        n_rows = next(part for part in (numeric, codes) if part is not None).shape[0]
        numeric = torch.zeros((n_rows, 0)) if numeric is None else numeric
        codes = torch.zeros((n_rows, 0), dtype=torch.int64) if codes is None else codes
        batch = Batch(numeric.to(self.dtype), codes, self.n_levels, np.arange(0))
        return self.architecture.forward(batch).double()


def _translate(module: nn.Module, encoder: ColumnEncoder, parts: list[str]) -> Any:
    example = {
        "numeric": torch.zeros((7, encoder.n_numeric_inputs), dtype=torch.float64),
        "codes": torch.zeros((7, len(encoder.categorical)), dtype=torch.int64),
    }
    net = _Logits(module, encoder.n_levels).eval()
    try:
        with _quietly():
            captured = _capture(net, {part: example[part] for part in parts})
            program = torch.onnx.export(
                captured, input_names=parts, opset_version=_OPSETS[""], dynamo=True, verbose=False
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


class EncodedRows(NamedTuple):
    """The values that stand for the parts of a ``Batch``; None for a part without columns."""

    numeric: Value | None
    codes: Value | None
    missing: Value | None = None


def encode(graph: Graph, encoder: ColumnEncoder, layout: Layout) -> EncodedRows:
    """Declare the graph's inputs, and encode them."""
    columns = {column.position: column for column in layout.columns}
    places = {position: place for place, position in enumerate(columns)}
    if layout.matrix:
        inputs = [graph.input(MATRIX, np.float64, [ROWS, len(columns)])]
    else:
        inputs = [
            graph.input(column.name, np.float64 if column.missing is None else object, [ROWS])
            for column in layout.columns
        ]

    def block(positions: list[int]) -> Value:
        if layout.matrix:
            return graph.add("Gather", *inputs, [places[j] for j in positions], axis=1)
        parts = (graph.add("Unsqueeze", inputs[places[j]], [1]) for j in positions)
        return graph.add("Concat", *parts, axis=1)

    coded = zip(encoder.categorical, encoder.levels, encoder.first_codes.tolist(), strict=True)
    each = [_codes(graph, block([j]), columns[j], levels, first) for j, levels, first in coded]
    codes = graph.add("Concat", *each, axis=1) if each else None
    numeric = missing = None
    if encoder.numeric:
        numeric, missing = _scaled(graph, block(encoder.numeric), encoder)
    # Loops and reshapes fail on no rows, so there is always one more, which the outputs drop.
    parts = numeric, codes, missing
    return EncodedRows(*(part and graph.add("Pad", part, [0, 0, 1, 0]) for part in parts))


def _scaled(graph: Graph, values: Value, encoder: ColumnEncoder) -> tuple[Value, Value]:
    """The scaled numbers followed by their indicators, and which cells are missing."""
    missing = graph.add("IsNaN", values)
    filled = graph.add("Where", missing, encoder.median, values)
    scaled = graph.add("Div", graph.add("Sub", filled, encoder.center), encoder.scale)
    if len(encoder.flagged):
        flags = graph.cast(graph.add("Gather", missing, encoder.flagged, axis=1), np.float64)
        scaled = graph.add("Concat", scaled, flags, axis=1)
    return scaled, missing


def _codes(
    graph: Graph, values: Value, column: InputColumn, levels: list[Any], unseen: int
) -> Value:
    """The code of each value: ``unseen``, or one of those after it for each of ``levels``."""
    codes = {level: unseen + 1 + index for index, level in enumerate(levels)}
    missing = codes.pop(None, unseen)
    keys, found = [*codes], [*codes.values()]
    if column.missing is not None:
        keys, found = [*map(str, keys), *column.missing], found + [missing] * len(column.missing)
    looked_up = graph.add(
        "LabelEncoder",
        values,
        domain=ML_DOMAIN,
        keys_tensor=graph.tensor(np.array(keys, np.float64 if column.missing is None else object)),
        values_tensor=graph.tensor(np.array(found, np.int64)),
        default_tensor=graph.tensor(np.array([unseen], np.int64)),
    )
    if column.missing is None:
        return graph.add("Where", graph.add("IsNaN", values), missing, looked_up)
    return looked_up


def _logits(graph: Graph, net: FittedNet, rows: EncodedRows) -> Value:
    """One logit a row, or one a class."""
    return graph.logits(net.module, net.encoder, numeric=rows.numeric, codes=rows.codes)


def _class_index(graph: Graph, scores: Value, n_classes: int, cut: float) -> Value:
    """Class indices from logits: 1 above the cut for two classes, or else the largest."""
    if n_classes == 2:
        return graph.cast(graph.add("Greater", scores, np.float64(cut)), np.int64)
    return graph.add("ArgMax", scores, axis=1, keepdims=0)


def _votes(graph: Graph, net: FittedNet, smoothing: Smoothing, rows: EncodedRows) -> Value:
    """Each row's logits, which decide as its vote does under the draws that ``predict`` uses.

    The graph scans the rows, so that it holds the noisy copies of only one at a time.
    """
    encoder, n_classes = net.encoder, net.n_classes
    width = encoder.n_numeric_inputs
    limits.EXPORTED_NOISE.check(smoothing.n_samples * width, "The model")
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
    logits = _deciding_logits(body, _logits(body, net, copies), net, smoothing.n_samples)
    body.output("logits", logits, np.float64, [] if n_classes == 2 else [n_classes])
    return graph.add("Scan", *scanned, body=body.native, num_scan_inputs=len(scanned))


def _deciding_logits(graph: Graph, logits: Value, net: FittedNet, n_draws: int) -> Value:
    """The logits of one row from those of its draws, as ``smoothing._scores`` computes them."""
    classes, most = np.arange(net.n_classes), np.int64(n_draws // 2 + 1)
    winners = graph.add("Unsqueeze", _class_index(graph, logits, net.n_classes, net.cut), [1])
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


def regress(graph: Graph, net: FittedNet, rows: EncodedRows) -> None:
    """Give out a regressor's predictions, as ``Link.mean`` computes them."""
    scores, link = _logits(graph, net, rows), net.link
    if link.power:
        limit = np.float64(LARGEST_LOG)
        scores = graph.add("Exp", graph.add("Clip", scores, -limit, limit))
    scaled = graph.add("Mul", scores, np.float64(link.scale))
    predictions = graph.add("Add", scaled, np.float64(link.center))
    _output(graph, "prediction", predictions, np.float64, [ROWS])


def classify(
    graph: Graph, net: FittedNet, smoothing: Smoothing | None, rows: EncodedRows, as_proba: bool
) -> None:
    """Give out the labels, and beside them the probabilities or scores."""
    classes, n_classes = _labels(net.classes), net.n_classes
    name, shape = "probabilities", [ROWS, n_classes]
    scores = _logits(graph, net, rows) if smoothing is None else _votes(graph, net, smoothing, rows)
    index = _class_index(graph, scores, n_classes, net.cut)
    if as_proba:
        if n_classes == 2:  # the first class has the logit 0
            scores = graph.add("Pad", graph.add("Unsqueeze", scores, [1]), [0, 1, 0, 0])
        values = graph.add("Softmax", scores, axis=1)
    else:
        name, shape = "scores", [ROWS] if n_classes == 2 else shape
        values = graph.add("Sub", scores, np.float64(net.cut))
    _output(graph, "label", graph.add("Gather", classes, index), classes.dtype, [ROWS])
    _output(graph, name, values, np.float64, shape)


def _output(graph: Graph, name: str, value: Value, dtype: Any, shape: list[Any]) -> None:
    """Give out ``value`` without the row that ``encode`` added."""
    graph.output(name, graph.add("Slice", value, [0], [-1], [0]), dtype, shape)


def _labels(classes: Any) -> Any:
    if classes.dtype.kind in "biuf":
        return classes
    if all(isinstance(label, str) for label in classes.tolist()):
        return np.array(classes.tolist(), dtype=object)
    raise TypeError(
        f"Labels such as {classes[0]!r} cannot be exported: ONNX has numbers, booleans and text. "
        "Convert y and fit again."
    )
