"""An ONNX graph, written one operator at a time."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from skfairdro._utils.optional import require

OPSET = 20
ML_DOMAIN = "ai.onnx.ml"
ML_OPSET = 4
# Inputs are named for the user's columns, so every other value gets a name that none would have.
PREFIX = "skfairdro/"
ROWS = "rows"


class Graph:
    """Nodes in the order of their use. A value is known by its name."""

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self.onnx = require("onnx")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        self._numbers = numbers or count()

    def new_name(self) -> str:
        return f"{PREFIX}{next(self._numbers)}"

    def nested(self) -> "Graph":
        """The body of a loop. It can read this graph's values, and shares its constants."""
        body = Graph(self._numbers)
        body.constants = self.constants
        return body

    def add(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """Apply ``operator`` to values, by name, or to constants."""
        names = [each if isinstance(each, str) else self.constant(each) for each in operands]
        result = self.new_name()
        self.nodes.append(self.onnx.helper.make_node(operator, names, [result], **attributes))
        return result

    def constant(self, values: Any) -> str:
        name = self.new_name()
        self.constants.append(self.onnx.numpy_helper.from_array(np.asarray(values), name))
        return name

    def cast(self, value: str, dtype: Any) -> str:
        return self.add("Cast", value, to=self._code(dtype))

    def input(self, name: str, dtype: Any, shape: Sequence[int | str]) -> str:
        self.inputs.append(self.onnx.helper.make_tensor_value_info(name, self._code(dtype), shape))
        return name

    def output(self, name: str, value: str, dtype: Any, shape: Sequence[int | str]) -> None:
        """Give out ``value`` as ``name``, with underscores added if an input has that name."""
        while any(each.name == name for each in self.inputs):
            name += "_"
        helper = self.onnx.helper
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, self._code(dtype), shape))

    def include(self, other: Any, operands: dict[str, str]) -> str:
        """Apply a ``GraphProto`` with one output to values, given by the names of its inputs."""
        prefix = self.new_name() + "/"
        other = self.onnx.compose.add_prefix_graph(other, prefix)
        for name, value in operands.items():
            self.nodes.append(self.onnx.helper.make_node("Identity", [value], [prefix + name]))
        for node in other.node:
            del node.metadata_props[:]  # stack traces, with the paths of this machine
        self.nodes.extend(other.node)
        self.constants.extend(other.initializer)
        return other.output[0].name

    def proto(self, name: str, constants: Sequence[Any] = ()) -> Any:
        return self.onnx.helper.make_graph(self.nodes, name, self.inputs, self.outputs, constants)

    def _code(self, dtype: Any) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
