"""The inputs of an exported model, and how to fill them from a table."""

import json
from collections import Counter
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from skfairdro._data.columns import distinct, number_block
from skfairdro._data.containers import as_table, column_at, densify
from skfairdro._data.encoder import ColumnEncoder

METADATA_KEY = "skfairdro.columns"
MATRIX = "X"
# onnxruntime turns each object of a text input into its str(), and so a missing value into these.
_MISSING_TEXT = ("<NA>", "nan", "None")


@dataclass
class InputColumn:
    """A column that the net reads. For a text input, ``missing`` lists what means no value."""

    name: str
    position: int
    missing: list[str] | None = None


@dataclass
class Layout:
    """The columns that an exported model reads, as one matrix or as an input each."""

    columns: list[InputColumn]
    n_columns: int  # at fit, with the withheld ones
    named: bool
    matrix: bool

    @classmethod
    def of(cls, encoder: ColumnEncoder) -> "Layout":
        named = encoder.names != list(range(len(encoder.names)))
        levels = dict(zip(encoder.categorical, encoder.levels, strict=True))
        columns = []
        for position in sorted(encoder.numeric + encoder.categorical):
            name = str(encoder.names[position]) if named else f"x{position}"
            columns.append(InputColumn(name, position, _missing_text(levels.get(position), name)))
        for name, times in Counter(column.name for column in columns).items():
            if times > 1 or not name:
                raise ValueError(
                    f"The column name {name!r} is empty or repeated, so it cannot name an ONNX "
                    "input. Rename the columns and fit again."
                )
        matrix = not named and all(column.missing is None for column in columns)
        return cls(columns, len(encoder.names), named, matrix)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Layout":
        fields = json.loads(text)
        return cls(**{**fields, "columns": [InputColumn(**column) for column in fields["columns"]]})

    def locate(self, table: Any) -> list[int]:
        """The position in ``table`` of each column: by name if both have names."""
        if self.named and isinstance(table, pd.DataFrame):
            found = {str(name): position for position, name in enumerate(table.columns)}
            if absent := [column.name for column in self.columns if column.name not in found]:
                raise ValueError(f"X lacks the columns {absent[:20]}, which the model reads.")
            return [found[column.name] for column in self.columns]
        if table.shape[1] == self.n_columns:
            return [column.position for column in self.columns]
        if table.shape[1] == len(self.columns):
            return list(range(len(self.columns)))
        raise ValueError(f"X has {table.shape[1]} columns; the model had {self.n_columns} at fit.")


def _missing_text(levels: list[Any] | None, name: str) -> list[str] | None:
    """The spellings of a missing value, or None for a column that float64 holds exactly."""
    known = [level for level in levels or () if level is not None]
    exact = all(isinstance(level, Real) and abs(float(level)) < 2**53 for level in known)
    if levels is None or (known and exact):
        return None
    spellings = set(map(str, known))
    missing = [text for text in _MISSING_TEXT if text not in spellings]
    if len(spellings) < len(known) or not missing:
        raise ValueError(
            f"Column {name!r} has levels that cannot be told apart as text, such as 1 and '1'. "
            "Give its values one type and fit again."
        )
    return missing


def onnx_inputs(session: Any, X: Any) -> dict[str, NDArray[Any]]:
    """The rows ``X`` as the inputs of an exported model.

    Parameters
    ----------
    session : onnxruntime.InferenceSession
        A session on a model from :func:`to_onnx`.
    X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
        Raw rows, as for ``predict``. A frame's columns are found by name; others are ignored.

    Returns
    -------
    dict
        The second argument of ``session.run``. See :func:`to_onnx` for an example.
    """
    described = session.get_modelmeta().custom_metadata_map
    if METADATA_KEY not in described:
        raise ValueError("session runs a model that did not come from skfairdro.to_onnx.")
    layout = Layout.from_json(described[METADATA_KEY])
    table = as_table(X)
    positions = layout.locate(table)
    if layout.matrix:
        block = number_block(table, positions, list(positions))
        return {MATRIX: densify(block)}
    return {
        column.name: _values(table, position, column)
        for column, position in zip(layout.columns, positions, strict=True)
    }


def _values(table: Any, position: int, column: InputColumn) -> NDArray[Any]:
    if column.missing is None:
        block = number_block(table, [position], [column.name])
        return densify(block)[:, 0]
    rows, values = distinct(column_at(table, position))
    # Text that happens to spell a missing value is an unseen level, and must stay one.
    texts = [f"{text} (text)" if text in column.missing else text for text in map(str, values)]
    return np.array([*texts, column.missing[0]], dtype=object)[rows]
