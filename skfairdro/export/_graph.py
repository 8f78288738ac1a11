"""An ONNX graph, written one operator at a time; a module enters it through torch's exporter."""

import copy
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from skfairdro._data.batch import Batch
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._models.forward import tensor_options
from skfairdro._utils.optional import require
from skfairdro._utils.settings import shared
from skfairdro.networks._build import architecture_of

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

    def add(self, operator: str, *operands: Any, domain: str = "", **attributes: Any) -> Value:
        """Apply ``operator`` to values, or to constants."""
        inputs = [v if isinstance(v, self.ir.Value) else self._constant(v) for v in operands]
        return self.ir.node(operator, inputs, attributes, domain=domain, graph=self.native).outputs[
            0
        ]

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
