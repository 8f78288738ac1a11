"""The column encoding as ONNX operators: what ``ColumnEncoder`` and a batch compute."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from skfairdro._data.encoder import ColumnEncoder
from skfairdro.export._graph import ML_DOMAIN, ROWS, Graph
from skfairdro.export._inputs import MATRIX, InputColumn, Layout


@dataclass
class EncodedNames:
    """The values that stand for the parts of a ``Batch``; None for a part without columns."""

    numeric: str | None
    codes: str | None
    missing: str | None


def encode(graph: Graph, encoder: ColumnEncoder, layout: Layout) -> EncodedNames:
    """Declare the graph's inputs, and encode them."""
    columns = {column.position: column for column in layout.columns}
    if layout.matrix:
        graph.input(MATRIX, np.float64, [ROWS, len(columns)])
    else:
        for column in layout.columns:
            graph.input(column.name, np.float64 if column.missing is None else object, [ROWS])
    places = {position: place for place, position in enumerate(columns)}

    def block(positions: list[int]) -> str:
        if layout.matrix:
            return graph.add("Gather", MATRIX, [places[j] for j in positions], axis=1)
        parts = (graph.add("Unsqueeze", columns[j].name, [1]) for j in positions)
        return graph.add("Concat", *parts, axis=1)

    starts = np.cumsum([0, *encoder.level_counts]).tolist()
    codes = [
        _codes(graph, block([position]), columns[position], levels, start)
        for position, levels, start in zip(
            encoder.categorical, encoder.levels, starts, strict=False
        )
    ]
    encoded = EncodedNames(None, graph.add("Concat", *codes, axis=1) if codes else None, None)
    if encoder.numeric:
        encoded.numeric, encoded.missing = _scaled(graph, block(encoder.numeric), encoder)
    # Loops and reshapes fail on no rows, so there is always one more, which the outputs drop.
    parts = (part and graph.add("Pad", part, [0, 0, 1, 0]) for part in vars(encoded).values())
    return EncodedNames(*parts)


def _scaled(graph: Graph, values: str, encoder: ColumnEncoder) -> tuple[str, str]:
    """The scaled numbers followed by their indicators, and which cells are missing."""
    missing = graph.add("IsNaN", values)
    filled = graph.add("Where", missing, encoder.median, values)
    scaled = graph.add("Div", graph.add("Sub", filled, encoder.center), encoder.scale)
    if len(encoder.flagged):
        flags = graph.cast(graph.add("Gather", missing, encoder.flagged, axis=1), np.float64)
        scaled = graph.add("Concat", scaled, flags, axis=1)
    return scaled, missing


def _codes(graph: Graph, values: str, column: InputColumn, levels: list[Any], unseen: int) -> str:
    """The code of each value: ``unseen``, or one of those after it for each of ``levels``."""
    codes = {level: unseen + 1 + index for index, level in enumerate(levels)}
    missing = codes.pop(None, unseen)
    if column.missing is None:
        keys = np.array(list(codes), dtype=np.float64)
        found = _look_up(graph, values, keys, list(codes.values()), unseen)
        return graph.add("Where", graph.add("IsNaN", values), missing, found)
    keys = np.array([*map(str, codes), *column.missing], dtype=object)
    return _look_up(
        graph, values, keys, [*codes.values(), *[missing] * len(column.missing)], unseen
    )


def _look_up(graph: Graph, values: str, keys: Any, codes: list[int], default: int) -> str:
    tensor = graph.onnx.numpy_helper.from_array
    return graph.add(
        "LabelEncoder",
        values,
        domain=ML_DOMAIN,
        keys_tensor=tensor(keys),
        values_tensor=tensor(np.array(codes, dtype=np.int64)),
        default_tensor=tensor(np.array([default], dtype=np.int64)),
    )
