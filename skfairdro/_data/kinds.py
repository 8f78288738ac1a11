"""Kinds of people: the combinations of some columns, with numbers in deciles."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from skfairdro._data.columns import distinct, holds_numbers, numbers
from skfairdro._data.containers import as_table, column_at, column_names, positions_of
from skfairdro._utils.text import column_label
from skfairdro._utils.types import Array, Floats, Indices

_BANDS = 10


@dataclass(frozen=True, eq=False)
class Kinds:
    """Row i is of the kind ``of_row[i]``, and is described by ``texts[j][codes[j][i]]``."""

    names: list[Hashable]
    codes: list[Indices]
    texts: list[Array]
    of_row: Indices

    @classmethod
    def read(
        cls, X: Any, columns: Any, weight: Floats, categorical: Collection[Hashable] = ()
    ) -> Self:
        """The kinds in ``columns`` of X. Those named in ``categorical`` are never banded."""
        table = as_table(X)
        known = column_names(table)
        if not (positions := positions_of(columns, known, "columns")):
            raise ValueError("columns is empty; name at least one column of X, or pass None.")
        codes, texts, of_row = [], [], np.zeros(len(weight), dtype=np.intp)
        for position in positions:
            name, column = known[position], column_at(table, position)
            code, levels = distinct(column)
            banded = len(levels) > _BANDS and holds_numbers(column) and name not in categorical
            if banded:
                code, levels = _deciles(numbers(column, name), weight)
            title = column_label(name)
            codes.append(code + 1)
            texts.append(np.array([f"{title} {_text(v)}" for v in ("missing", *levels)], object))
            of_row = pd.factorize(of_row * (len(levels) + 1) + code + 1)[0]
        return cls([known[position] for position in positions], codes, texts, of_row)

    def describe(self, rows: Indices) -> list[str]:
        """The kind of each of ``rows`` in words, such as ``AGEP 17 to 24, MAR 5``."""
        parts = (texts[codes[rows]] for texts, codes in zip(self.texts, self.codes, strict=True))
        return list(map(", ".join, zip(*parts, strict=True)))


def _deciles(values: Floats, weight: Floats) -> tuple[Indices, list[str]]:
    """Each row's band, or -1 if its value is missing, and the bands in words.

    A band holds its upper edge, so equal values are never parted.
    """
    present = ~np.isnan(values)
    values, weight = values[present], weight[present]
    shares, weights = np.arange(1, _BANDS) / _BANDS, weight if weight.any() else None
    edges = np.quantile(values, shares, method="inverted_cdf", weights=weights)
    band = np.searchsorted(np.unique(edges), values)
    ends = pd.Series(values).groupby(band).agg(["min", "max"]).to_numpy().tolist()
    codes = np.full(len(present), -1)
    codes[present] = band
    return codes, [" to ".join(dict.fromkeys(map(_text, pair))) for pair in ends]


def _text(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:g}"
