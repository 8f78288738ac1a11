"""The inputs of an exported model, and how to fill them from a table."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from itertools import compress
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.columns import distinct, number_block
from skfairdro._data.containers import as_table, column_at, column_names, densify
from skfairdro._data.levels import respell
from skfairdro._data.screening import count_missing, screen_levels, screen_missing
from skfairdro._utils.text import some
from skfairdro._utils.types import Array
from skfairdro.export._parts import Reader

METADATA_KEY = "skfairdro.columns"
MATRIX = "X"
# onnxruntime turns each object of a text input into its str(), and so a missing value into these.
_MISSING_TEXT = ("<NA>", "nan", "None")


@dataclass
class InputColumn:
    """A column that the model reads. For a text input, ``missing`` lists what means no value.

    ``levels`` to ``rare_share`` are what our fit saw, as in ``Seen``. ``others`` are the further
    levels that the graph names. The model refuses a missing cell if the column is ``required``,
    and a level that is in none of the lists if it is ``closed``.
    """

    name: str
    position: int
    missing: list[str] | None = None
    missing_share: float = 0.0
    levels: list[Any] | None = None
    rare: list[Any] = field(default_factory=list)
    rare_share: float = 0.0
    others: list[Any] = field(default_factory=list)
    required: bool = False
    closed: bool = False

    def note(self, levels: Iterable[Any]) -> None:
        """Add the ``others`` among some levels."""
        listed = {*(self.levels or ()), *self.others}
        self.others += [level for level in map(_plain, levels) if level not in listed]


@dataclass
class Layout:
    """The columns that an exported model reads, as one matrix or as an input each."""

    columns: list[InputColumn]
    n_columns: int  # at fit, with the withheld ones
    named: bool
    matrix: bool
    handle_unknown: str = "ignore"

    @classmethod
    def of(cls, reader: Reader, handle_unknown: str) -> "Layout":
        names, strict, columns = column_names(reader.rows), handle_unknown == "error", []
        named = names != list(range(len(names)))
        for position, levels in sorted(reader.levels.items()):
            column = InputColumn(str(names[position]) if named else f"x{position}", position)
            columns.append(column)
            if levels is not None:
                column.missing, column.levels = _missing_text(levels, column.name), []
            if position not in reader.typed:
                continue
            encoder, index = reader.typed[position]
            column.missing_share = float(encoder.seen.missing[index])
            column.required = strict and not column.missing_share
            if (at := index - len(encoder.numeric)) >= 0:
                column.levels = [_plain(level) for level in encoder.levels[at] if level is not None]
                column.rare = list(map(_plain, encoder.seen.rare[at] * strict))
                column.rare_share, column.closed = encoder.seen.rare_share[at], strict
            elif column.missing is None:
                column.levels = None
        for name, times in Counter(column.name for column in columns).items():
            if times > 1 or not name:
                raise ValueError(
                    f"The column name {name!r} is empty or repeated, so it cannot name an ONNX "
                    "input. Rename the columns and fit again."
                )
        matrix = not named and all(column.missing is None for column in columns)
        return cls(columns, len(names), named, matrix, handle_unknown)

    @classmethod
    def from_json(cls, text: str) -> "Layout":
        fields = json.loads(text)
        columns = [InputColumn(**column) for column in fields["columns"]]
        for column in columns:
            if column.missing is not None and column.levels is None:  # the first files list none
                column.levels = []
        return cls(**fields | {"columns": columns})

    def to_json(self) -> str:
        return json.dumps(asdict(self))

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


def _missing_text(levels: list[Any], name: str) -> list[str] | None:
    """The spellings of a missing value, or None for a column that float64 holds exactly."""
    exact = all(isinstance(level, Real) and abs(float(level)) < 2**53 for level in levels)
    if levels and exact:
        return None
    spellings = set(map(str, levels))
    missing = [text for text in _MISSING_TEXT if text not in spellings]
    if len(spellings) < len(levels) or not missing:
        raise ValueError(
            f"Column {name!r} has levels that cannot be told apart as text, from each other or "
            "from a missing value. Rename them and fit again."
        )
    return missing


def onnx_inputs(session: Any, X: Any) -> dict[str, Array]:
    """The rows ``X`` as the inputs of an exported model.

    Parameters
    ----------
    session : onnxruntime.InferenceSession
        A session on a model from :func:`to_onnx`.
    X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
        Raw rows, as for ``predict``, with its warnings and refusals. A frame's columns are found
        by name; others are ignored.

    Returns
    -------
    dict
        The second argument of ``session.run``. See :func:`to_onnx` for an example.
    """
    described = session.get_modelmeta().custom_metadata_map
    if METADATA_KEY not in described:
        raise ValueError("session runs a model that did not come from skfairdro.to_onnx.")
    layout = Layout.from_json(described[METADATA_KEY])
    table = as_table(X, min_rows=0)
    positions, columns = layout.locate(table), layout.columns
    texts, missing = {}, np.zeros(len(columns), dtype=np.intp)
    for index, (column, position) in enumerate(zip(columns, positions, strict=True)):
        if column.levels is not None:
            rows, found = distinct(column_at(table, position))
            found = respell(list(map(_plain, found)), set(column.levels), set(column.others))
            seen = column.levels, column.rare, column.rare_share
            screen_levels(column.name, rows, found, *seen, layout.handle_unknown)
            _refuse_unseen(column, found)
            missing[index] = np.count_nonzero(rows < 0)
            texts[index] = _spelt(found, column)[rows]
    numeric = [index for index in range(len(columns)) if index not in texts]
    block = number_block(table, [positions[j] for j in numeric], [columns[j].name for j in numeric])
    missing[numeric] = count_missing(block)
    shares = np.array([column.missing_share for column in columns])
    names = [column.name for column in columns]
    screen_missing(names, missing, table.shape[0], shares, layout.handle_unknown)
    for column in compress(columns, missing):
        if column.required:
            raise ValueError(f"Column {column.name!r} has missing values, which the model refuses.")
    values = dict(zip(numeric, np.ascontiguousarray(densify(block).T), strict=True)) | texts
    if layout.matrix:
        return {MATRIX: np.column_stack([values[j] for j in range(len(columns))])}
    return {column.name: values[j] for j, column in enumerate(columns)}


def _refuse_unseen(column: InputColumn, found: list[Any]) -> None:
    known = {*(column.levels or ()), *column.rare, *column.others}
    if column.closed and (new := [value for value in found if value not in known]):
        raise ValueError(
            f"Column {column.name!r} has levels that the model refuses: {some(map(repr, new))}."
        )


def _plain(level: Any) -> Any:
    """A level as JSON can hold it."""
    return level if isinstance(level, str | int | float) else str(level)


def _spelt(found: list[Any], column: InputColumn) -> Array:
    """Each distinct value as the graph's input takes it, and then the missing value."""
    if column.missing is None:  # text among numbers is an unseen level, as infinity is
        return np.array([*(np.inf if isinstance(v, str) else v for v in found), np.nan], float)
    known = {level: str(level) for level in [*(column.levels or ()), *column.others]}
    texts = [known.get(value, str(value)) for value in found]
    # A new value that happens to spell a level, or a missing value, must stay an unseen one.
    taken = {*column.missing, *known.values()}
    texts = [
        f"{text} (new)" if text in taken and value not in known else text
        for value, text in zip(found, texts, strict=True)
    ]
    return np.array([*texts, column.missing[0]], dtype=object)
