"""An ONNX graph, written one operator at a time."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from skfairdro._utils.validation import require

ML_DOMAIN = "ai.onnx.ml"
ROWS = "rows"
OPSETS = {"": 20, ML_DOMAIN: 4}
_IR_VERSION = 10

Value: TypeAlias = Any  # of onnx-ir, which comes with an extra


class Graph:
    """The operators of a model, or of the body of a loop, which onnx-ir holds as ``native``."""

    def __init__(self, name: str) -> None:
        self.ir = require("onnx_ir")
        self.native = self.ir.Graph([], [], nodes=[], name=name, opset_imports=dict(OPSETS))
        self._refusals: dict[Value, str] = {}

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

    def columns(self, matrix: Value, which: Any) -> Value:
        """Some columns of a matrix, or one as a vector."""
        return self.add("Gather", matrix, np.asarray(which, np.int64), axis=1)

    def zeros_unless(self, refused: Value, message: str) -> Value:
        """A zero for each entry. If one is ``refused``, the run fails and quotes ``message``.

        ONNX has no assertion, but an index out of range is an error that names its node.
        """
        zeros = self.add("Gather", np.zeros(1), self.cast(refused, np.int64))
        self._refusals[zeros] = message
        return zeros

    def input(self, name: str, dtype: Any, shape: Sequence[int | str]) -> Value:
        self.native.inputs.append(value := self.ir.val(name, self._type(dtype), shape))
        return value

    def output(self, name: str, value: Value, dtype: Any, shape: Sequence[int | str]) -> None:
        """Give out ``value`` as ``name``, with underscores added if an input has that name."""
        while any(each.name == name for each in self.native.inputs):
            name += "_"
        value.name, value.dtype, value.shape = name, self._type(dtype), self.ir.Shape(shape)
        self.native.outputs.append(value)

    def inline(self, other: Any, inputs: Sequence[Value]) -> Value:
        """Apply the graph ``other``, which is used up."""
        result, nodes = other.outputs.pop(), list(other)
        weights = list(other.initializers.values())
        constants = [self.add("Constant", value=each.const_value) for each in weights]
        self.ir.convenience.replace_all_uses_with([*other.inputs, *weights], [*inputs, *constants])
        other.remove(nodes)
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
        for value, message in self._refusals.items():
            value.producer().name += f": {message}"
        return self.ir.to_proto(self.ir.Model(self.native, ir_version=_IR_VERSION, **fields))

    def _type(self, dtype: Any) -> Any:
        return self.ir.DataType.from_numpy(np.dtype(dtype))
