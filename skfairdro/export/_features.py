"""What an estimator gets, as functions of the graph's inputs.

Past the steps that can be exported, each *feature* depends on one raw column: as a straight line,
or level by level. They are found by passing probes through the real steps, so that none of those
is written a second time here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from skfairdro._data.columns import round_down
from skfairdro._data.containers import slices
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.levels import respell
from skfairdro._utils import limits
from skfairdro._utils.types import Array, Floats, Indices
from skfairdro.export._graph import ML_DOMAIN, ROWS, Graph, Value
from skfairdro.export._inputs import MATRIX, Layout
from skfairdro.export._probes import Probes

_FAR = 2.0**60  # no level is there, and a line's slope shows beside any intercept
_COLUMNS_AT_ONCE, _CELLS_AT_ONCE = 32, 2**22


class Inputs:
    """The inputs of a graph. Columns are known by their places in the ``layout``."""

    def __init__(self, graph: Graph, layout: Layout) -> None:
        self.graph, self.columns = graph, layout.columns
        floats = [k for k, column in enumerate(self.columns) if column.missing is None]
        self._place = {k: place for place, k in enumerate(floats)}
        self._finite = {k for k in floats if self.columns[k].levels is None}
        self._each: list[Value] = []
        if layout.matrix:
            self._matrix = graph.input(MATRIX, np.float64, [ROWS, len(floats)])
            return
        for column in self.columns:
            dtype = np.float64 if column.missing is None else object
            self._each.append(graph.input(column.name, dtype, [ROWS]))
        parts = [graph.add("Unsqueeze", self._each[k], [1]) for k in floats]
        self._matrix = graph.add("Concat", *parts, axis=1) if parts else None

    def column(self, k: int) -> Value:
        return self._each[k] if self._each else self.graph.columns(self._matrix, self._place[k])

    def numbers(self, columns: Sequence[int] | Indices) -> Value:
        """Some columns as a matrix. The graph then refuses infinity in them."""
        self._finite.update(map(int, columns))
        return self.graph.columns(self._matrix, [self._place[k] for k in columns])

    def codes(
        self, k: int, levels: list[Any], rows: Array, values: Value | None = None
    ) -> tuple[Value, Array]:
        """The distinct ``rows`` of a table, and the position among them of each input's.

        The rows are those of an unseen level, of a missing one, and then of ``levels``. The file
        names no level that has the row of an unseen one. ``values`` stand in for the column.
        """
        graph, column, seen = self.graph, self.columns[k], dict[bytes, int]()
        codes = np.array([seen.setdefault(row.tobytes(), len(seen)) for row in rows])
        named = {level: code for level, code in zip(levels, codes[2:], strict=True) if code}
        if values is None:
            values = self.column(k)
            column.note(named)
        keys, found = [*named], [*named.values()]
        if column.missing is None:  # the operator needs a key, and NaN is looked up apart
            keys, found = [*keys, np.inf], [*found, 0]
        else:
            keys = [*map(str, keys), *column.missing]
            found += [codes[1]] * len(column.missing)
        index = graph.add(
            "LabelEncoder",
            values,
            domain=ML_DOMAIN,
            keys_tensor=graph.tensor(np.array(keys, float if column.missing is None else object)),
            values_tensor=graph.tensor(np.array(found, np.int64)),
            default_tensor=graph.tensor(np.zeros(1, np.int64)),
        )
        if column.missing is None:
            index = graph.add("Where", graph.add("IsNaN", values), np.int64(codes[1]), index)
        return index, rows[np.unique(codes, return_index=True)[1]]

    def guarded(self, value: Value, levels: list[list[Any]]) -> Value:
        """A vector of floats, which the graph does not give for rows that the model refuses."""
        graph, zeros = self.graph, []
        if self._finite:
            values = self.numbers(columns := sorted(self._finite))
            required = np.array([self.columns[k].required for k in columns])
            missing = graph.add("And", graph.add("IsNaN", values), required)
            refused = graph.add("Or", graph.add("IsInf", values), missing)
            message = "a number is infinite, or is missing where the model needs one"
            zeros.append(
                graph.add("ReduceSum", graph.zeros_unless(refused, message), [1], keepdims=0)
            )
        for k, column in enumerate(self.columns):
            if column.closed or (column.required and k not in self._finite):
                flags = np.array([column.closed, column.required, *[False] * len(levels[k])])
                index, flags = self.codes(k, levels[k], flags)
                message = f"column {column.name!r} has a value that the model refuses"
                zeros.append(graph.zeros_unless(graph.add("Gather", flags, index), message))
        for each in zeros:
            value = graph.add("Add", value, each)
        return value


class Table(NamedTuple):
    """Some ``features`` of a ``column``, in the ``rows`` that ``Inputs.codes`` takes."""

    column: int
    features: Indices
    levels: list[Any]
    rows: Floats


class Lines(NamedTuple):
    """Each of ``features`` is ``level + slope * (x - anchor)``, or ``fill`` where x is missing."""

    features: Indices
    columns: Indices
    anchor: Floats
    slope: Floats
    level: Floats
    fill: Floats

    def take(self, which: Any) -> "Lines":
        return Lines._make(each[which] for each in self)

    def write(self, inputs: Inputs) -> Value:
        graph, x = inputs.graph, inputs.numbers(self.columns)
        if not (self.anchor.any() or self.level.any() or (self.slope != 1).any()):
            line = x
        else:
            line = graph.add("Mul", graph.add("Sub", x, self.anchor), self.slope)
            line = graph.add("Add", line, self.level)
        if np.isnan(self.fill).all():
            return line
        return graph.add("Where", graph.add("IsNaN", x), self.fill, line)


@dataclass(frozen=True, eq=False)
class Features:
    lines: Lines
    tables: list[Table]

    @classmethod
    def of_encoder(cls, encoder: ColumnEncoder, probes: Probes) -> "Features":
        """The numbers and then the codes of an encoder that gets the raw columns as they are."""
        place = {j: k for k, j in enumerate(probes.positions)}
        where, n, tables = encoder.locate(probes.sample), len(encoder.numeric), []
        for index, first in enumerate(encoder.first_codes.tolist()):
            k = place[where[encoder.categorical[index]]]
            codes = {level: first + 1 + at for at, level in enumerate(encoder.levels[index])}
            found = [codes.get(v, first) for v in [None, *respell(probes.levels[k], codes)]]
            rows = np.array([first, *found], float)[:, None]
            tables.append(Table(k, np.array([n + index]), probes.levels[k], rows))
        columns = np.array([place[where[j]] for j in encoder.numeric], np.intp)
        zeros = np.zeros(n)
        return cls(Lines(np.arange(n), columns, zeros, zeros + 1, zeros, zeros * np.nan), tables)

    def write(self, inputs: Inputs) -> Value:
        """All the features, as a matrix."""
        graph, parts = inputs.graph, []
        if len(self.lines.features):
            parts.append(self.lines.write(inputs))
        for table in self.tables:
            index, rows = inputs.codes(table.column, table.levels, table.rows)
            parts.append(graph.add("Gather", rows, index))
        order = np.concatenate([self.lines.features, *(table.features for table in self.tables)])
        return graph.columns(graph.add("Concat", *parts, axis=1), np.argsort(order))

    def times(self, inputs: Inputs, matrix: Floats) -> Value:
        """The features times ``matrix``. A column of many levels then needs no wide table."""
        graph, terms = inputs.graph, []
        if len(self.lines.features):
            terms.append(graph.add("MatMul", self.lines.write(inputs), matrix[self.lines.features]))
        for column, features, levels, rows in self.tables:
            index, rows = inputs.codes(column, levels, rows @ matrix[features])
            terms.append(graph.add("Gather", rows, index))
        return graph.add("Sum", *terms)


@dataclass(frozen=True, eq=False)
class Probed:
    """The matrix of features that ``function`` makes from raw rows.

    A line is NaN only where the model takes it for missing, which is at the value ``blank``.
    """

    probes: Probes
    function: Callable[[Any], Floats]
    blank: float = np.nan

    @cached_property
    def width(self) -> int:
        return self.function(self.probes.write(np.tile(self.probes.base, (2, 1)))).shape[1]

    def at(self, columns: Indices, features: Indices, values: Floats) -> Floats:
        """Each of ``features`` where its column has a value. Columns share rows."""
        order, base = np.argsort(columns, kind="stable"), self.probes.base
        row, result = np.empty_like(order), np.empty(len(order))
        row[order] = np.arange(len(order)) - np.searchsorted(columns[order], columns[order])
        size = max(_CELLS_AT_ONCE // max(len(base), self.width), 1)
        for start in range(0, row.max(initial=-1) + 1, size):
            part = np.flatnonzero(row // size == start // size)
            cells = np.tile(base, ((at := row[part] - start).max() + 1, 1))
            cells[at, columns[part]] = values[part]
            result[part] = self.function(self.probes.write(cells))[at, features[part]]
        return result

    def on_line(self, columns: Indices, features: Indices, values: Floats) -> Floats:
        found = self.at(columns, features, values)
        return np.where(np.isnan(found), self.blank, found)

    def features(self) -> Features:
        probes, blocks, tables = self.probes, list[Floats](), list[Table]()
        lines = [np.zeros((5, 0))]
        limits.EXPORTED_LEVELS.check(sum(map(len, probes.levels)) * self.width, "The model")
        for part in slices(len(probes.columns), _COLUMNS_AT_ONCE):
            group = np.arange(len(probes.columns))[part]
            tried = [self._tried(k) for k in group]
            sizes = list(map(len, tried))
            cells = probes.changed(group.repeat(sizes), np.concatenate(tried))
            blocks = np.split(self.function(probes.write(cells)), np.cumsum(sizes)[:-1])
            for k, block in zip(group.tolist(), blocks, strict=True):
                (low, high, zero), rows = block[:3], block[3:]
                sloping = np.flatnonzero(np.abs(high - low) > 0)
                slope = (high - low)[sloping] / (2 * _FAR)
                zero = np.where(np.isnan(zero), self.blank, zero)[sloping]
                lines.append(np.array([sloping, [k] * len(slope), slope, zero, rows[1, sloping]]))
                same = (rows == rows[0]) | (np.isnan(rows) & np.isnan(rows[0]))
                if len(coded := np.setdiff1d(np.flatnonzero(~same.all(axis=0)), sloping)):
                    tables.append(Table(k, coded, probes.levels[k], rows[:, coded]))
        found, columns, slope, zero, fill = np.hstack(lines)
        found, columns = found.astype(np.intp), columns.astype(np.intp)
        moved = np.concatenate([found, *(table.features for table in tables)])
        if len(fixed := np.delete(np.arange(self.width), moved)):
            tables.append(Table(0, fixed, [], blocks[0][[0, 0]][:, fixed]))
        # Where a line is about zero, its value shows nothing of the rounding of its intercept.
        anchor = round_down(0.0 - zero / slope, False, probes.width[columns])
        level = self.on_line(columns, found, anchor)
        return Features(Lines(found, columns, anchor, slope, level, fill), tables)

    def _tried(self, k: int) -> Floats:
        """Three cells that show a line, then those of a ``Table``. None is one that is refused."""
        probes, column = self.probes, self.probes.columns[k]
        base = probes.base[k]
        line = [base] * 3 if column.closed or column.missing is not None else [-_FAR, _FAR, 0]
        unseen, missing = probes.unseen[k], np.nan
        others = [base if column.closed else unseen, missing]
        if column.required:
            others[1] = others[0]
        return np.concatenate([line, others, probes.known[k]])
