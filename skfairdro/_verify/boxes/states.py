"""A net's first layer on a domain: a term for each column that moves, and the rest of each row."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skfairdro._data.columns import number_block
from skfairdro._data.containers import as_table
from skfairdro._data.points import Points
from skfairdro._models.paths import ColumnPaths
from skfairdro._models.stack import ModelStack, NestedModel
from skfairdro._utils.types import Indices
from skfairdro._verify.network.curves import Curve
from skfairdro._verify.network.sums import ColumnSum
from skfairdro._verify.readers.first_layers import Parted, Term
from skfairdro._verify.readers.modules import Uncertifiable

_MOST_CELLS = 2**23  # that are kept of the rows
_ROWS_AT_ONCE = 2**14


@dataclass(frozen=True, eq=False)
class States:
    """Reads the first layer of ``parted``, which is ``decider``, through the model's own steps."""

    points: Points
    decider: NestedModel
    parted: Parted

    def received(self, rows: Indices, values: Any = None) -> Any:
        """Some rows, or the points ``values`` of them, as the decider gets them."""
        X = self.points.write(rows, self.points.own[rows] if values is None else values)
        return self.decider.inputs(copy.deepcopy(X))  # a step may work in place

    def at(self, rows: Indices, values: Any = None) -> Tensor:
        return self.parted.state(self.received(rows, values))

    def column_sum(self, traced: ColumnPaths) -> tuple[ColumnSum, Tensor]:
        """The terms of the domain's columns in raw units, and then those of any scores.

        The tensor says how far the state can be off, if each value is off by its own size.
        """
        points = self.points
        columns = [*self._numeric_terms(traced), *self._level_terms(), *self.parted.score_terms]
        width = self.at(np.zeros(1, dtype=np.intp)).shape[1]
        slopes = torch.zeros((len(columns), width), dtype=torch.float64)
        curves, blur = {}, slopes.new_zeros(width)
        for j, terms in enumerate(columns):
            for term in terms:
                if isinstance(term.shape, Tensor):
                    slopes[j] += term.shape / term.scale
            if bent := [term for term in terms if isinstance(term.shape, Curve)]:
                whole = j < points.n_numeric and points.domain.whole[j]
                curves[j] = _in_raw_units(bent, whole and not (points.own[:, j] % 1 > 0).any())
                blur += sum(map(_blur, bent))
        return ColumnSum(slopes, curves), blur

    def _numeric_terms(self, traced: ColumnPaths) -> list[list[Term]]:
        points = self.points
        positions = points.positions[: points.n_numeric]
        columns = {position: j for j, position in enumerate(positions)}
        if coded := [columns[position] for position in positions if position in traced.encoded]:
            raise Uncertifiable(
                f"Column {points.domain.names[coded[0]]!r} moves as a number, and the model reads "
                "it as a category."
            )
        steps = ModelStack([NestedModel(None, self.decider.steps)])
        terms: list[list[Term]] = [[] for _ in positions]
        for k, (position, factor) in ColumnPaths.trace(steps, points.X).paths.items():
            if (j := columns.get(position)) is not None and factor:
                terms[j] += [self._before(term, j, k, factor) for term in self.parted.terms(k)]
        return terms

    def _before(self, term: Term, j: int, k: int, factor: float) -> Term:
        """A term of the decider's column k as one of column j, which the steps turn into that."""
        shift, sizes = 0.0, np.abs(self.points.own[:, j])
        if self.decider.steps and isinstance(term.shape, Curve) and not np.isnan(sizes).all():
            row = np.nanargmin(sizes, keepdims=True)
            value = number_block(as_table(self.received(row)), [k], [k])[0, 0]
            shift = value - factor * self.points.own[row[0], j]
        return Term(term.shape, float((term.center - shift) / factor), float(term.scale / factor))

    def _level_terms(self) -> list[list[Term]]:
        """A curve through each column's levels, from a row in which that column is not missing."""
        points, terms = self.points, list[list[Term]]()
        for j, levels in enumerate(points.levels, start=points.n_numeric):
            present = np.flatnonzero(~np.isnan(points.own[:, j]))
            if len(levels) < 2 or not len(present):
                terms.append([])
                continue
            # The row with the least numbers leaves the least rounding in the differences.
            sizes = np.nansum(np.abs(points.own[present, : points.n_numeric]), axis=1)
            rows = np.full(len(levels), present[sizes.argmin()])
            values = points.own[rows]
            values[:, j] = np.arange(len(levels))
            table, codes = self.at(rows, values), torch.arange(len(levels), dtype=torch.float64)
            terms.append([Term(Curve(codes, table - table[0], 1.0))])
        return terms


def two_rows(points: Points) -> Any:
    """A small copy of X, on which to try a model."""
    first = np.zeros(2, dtype=np.intp)
    return points.write(first, points.own[first])


def _in_raw_units(terms: Sequence[Term], whole: bool) -> Curve:
    """The sum of some curves of one column. If it is ``whole``, only integers need be right."""
    curves = [(shape, center, scale) for shape, center, scale in terms if isinstance(shape, Curve)]
    bends = torch.cat([curve.points * scale + center for curve, center, scale in curves])
    bends = (torch.cat([bends.floor(), bends.ceil()]) if whole else bends).unique()
    if len(bends) == 1:
        bends = torch.cat([bends, bends + bends.abs() + 1])
    values = torch.stack([curve((bends - center) / scale) for curve, center, scale in curves])
    return Curve(bends, values.sum(0), 1.0)


def _blur(term: Term) -> Tensor:
    """The largest slope of each entry of a curve, times the size of the values that meet there."""
    curve = term.shape
    assert isinstance(curve, Curve)
    sizes = curve.points.abs() + abs(term.center / term.scale)
    return (curve.slopes.abs() * sizes[1:].maximum(sizes[:-1])[:, None]).amax(0)


class RowCache:
    """A vector for each row, which is computed when it is first asked for. Memory is bounded."""

    def __init__(self, compute: Callable[[Indices], Tensor], n_rows: int, width: int) -> None:
        self._compute, self._slots, self._used = compute, np.full(n_rows, -1), 0
        self._capacity = min(n_rows, max(_MOST_CELLS // width, 1))
        self._values = torch.empty((self._capacity, width), dtype=torch.float64)

    def chunks(self, rows: Indices, size: int) -> Iterator[tuple[slice, Tensor]]:
        """Runs of at most ``size`` of ``rows``, each with its vectors."""
        at_once = self._capacity if self._capacity < len(self._slots) else max(len(rows), 1)
        for start in range(0, len(rows), at_once):
            for slots in self._slots_of(rows[start : start + at_once]).split(size):
                yield slice(start, start := start + len(slots)), self._values.index_select(0, slots)

    def _slots_of(self, rows: Indices) -> Tensor:
        """Where the vectors of ``rows`` are, until the next call. All of them must fit."""
        new = np.unique(rows[self._slots[rows] < 0])
        if self._used + len(new) > self._capacity:
            self._slots[:], self._used, new = -1, 0, np.unique(rows)
        for start in range(0, len(new), _ROWS_AT_ONCE):
            part = new[start : start + _ROWS_AT_ONCE]
            self._values[self._used : self._used + len(part)] = self._compute(part)
            self._slots[part] = self._used + np.arange(len(part))
            self._used += len(part)
        return torch.from_numpy(self._slots[rows])
