"""What ``fit`` learns about the columns of X, and the encoding that follows from it."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import sparse

from skfairdro._data.batch import Batch
from skfairdro._data.columns import distinct, is_categorical, number_block
from skfairdro._data.containers import as_table, column_at, column_names
from skfairdro._data.levels import check_unseen, find_levels
from skfairdro._data.names import listed_categoricals
from skfairdro._utils.text import warn
from skfairdro._utils.types import Floats, Indices, Mask

_CELLS_AT_ONCE = 2**21


@dataclass(frozen=True, eq=False)
class ColumnEncoder:
    """The type of each column, the statistics of the numeric ones and the levels of the others.

    A numeric column is encoded as ``(value - center) / scale``. A missing number becomes the
    median; if the column had any at ``fit``, it also gets an indicator. Each categorical column
    owns a run of codes: one for rare and unseen levels, then one for each of its ``levels``,
    among which ``None`` stands for a missing value.
    """

    names: list[Hashable]
    withheld: list[int]
    numeric: list[int]
    categorical: list[int]
    levels: list[list[Any]]
    center: Floats
    scale: Floats
    std: Floats
    median: Floats
    binary: Mask  # numeric columns of 0 and 1, which are treated as levels are
    flagged: Indices  # numeric columns that have an indicator

    @classmethod
    def fit(
        cls,
        X: Any,
        categorical_features: Any = "from_dtype",
        standardize: bool = True,
        withheld: Sequence[int] = (),
        stream: bool = False,
    ) -> "ColumnEncoder":
        """Learn the encoding of ``X``, leaving out the columns at the positions ``withheld``.

        The first chunk of a ``stream`` keeps every level that it has or that its dtypes declare.
        """
        X = as_table(X)
        names = column_names(X)
        kept = [position for position in range(len(names)) if position not in withheld]
        if not kept:
            raise ValueError(
                "sensitive_columns names every column of X; none is left to learn from."
            )
        _warn_of_unnamed([names[j] for j in kept])
        categorical = _categorical_positions(X, names, kept, categorical_features)
        levels = [find_levels(column_at(X, j), names[j], stream) for j in categorical]
        numeric = sorted(set(kept) - set(categorical))
        block = number_block(X, numeric, [names[j] for j in numeric])
        summaries = [_summarise(column, X.shape[0]) for column in _nonzero_values(block)]
        mean, std, median, binary, has_missing = np.array(summaries).reshape(-1, 5).T.copy()
        scaled = (binary == 0) & standardize
        return cls(
            names=names,
            withheld=list(withheld),
            numeric=numeric,
            categorical=categorical,
            levels=levels,
            center=np.where(scaled, mean, 0.0),
            scale=np.where(scaled & (std > 0), std, 1.0),
            std=std,
            median=median,
            binary=binary > 0,
            flagged=np.flatnonzero(has_missing),
        )

    @property
    def n_numeric_inputs(self) -> int:
        """The width of a batch's numeric part: the numeric columns, then their indicators."""
        return len(self.numeric) + len(self.flagged)

    @property
    def level_counts(self) -> list[int]:
        """How many codes each categorical column owns."""
        return [len(levels) + 1 for levels in self.levels]

    @property
    def n_levels(self) -> int:
        return sum(self.level_counts)

    @cached_property
    def _codes(self) -> list[tuple[int, dict[Any, int]]]:
        starts = np.cumsum([0, *self.level_counts]).tolist()
        return [
            (start, {level: start + 1 + index for index, level in enumerate(levels)})
            for start, levels in zip(starts, self.levels, strict=False)
        ]

    def locate(self, X: Any) -> dict[int, int]:
        """Where in the table ``X`` each column that the net reads is, by its position at fit.

        Withheld columns may be absent from ``X``. Frame columns in another order are refused.
        """
        kept = sorted(self.numeric + self.categorical)
        if isinstance(X, pd.DataFrame) and self.names != list(range(len(self.names))):
            withheld = {self.names[j] for j in self.withheld}
            found = [(j, name) for j, name in enumerate(X.columns.tolist()) if name not in withheld]
            _check_names([name for _, name in found], [self.names[j] for j in kept])
            return dict(zip(kept, (j for j, _ in found), strict=True))
        if X.shape[1] == len(self.names):
            if isinstance(X, pd.DataFrame) and set(X.columns) == set(self.names):
                _check_names(X.columns.tolist(), self.names)
            return dict(zip(kept, kept, strict=True))
        if X.shape[1] == len(kept):
            return {position: index for index, position in enumerate(kept)}
        raise ValueError(
            f"X has {X.shape[1]} features, but the model is expecting {len(self.names)} features "
            "as input."
        )

    def check_withheld(self, X: Any, positions: Sequence[int]) -> None:
        """Refuse to withhold some columns of the table ``X`` if the net already reads one."""
        read = {found: fitted for fitted, found in self.locate(X).items()}
        for position in positions:
            if position in read:
                raise ValueError(
                    f"sensitive_columns names {self.names[read[position]]!r}, but the net that "
                    "this call continues reads that column. Fit once with warm_start=False to "
                    "withhold it, or pass it as sensitive_features."
                )

    def transform(self, X: Any) -> "EncodedTable":
        """Read ``X`` into numbers and codes."""
        X = as_table(X)
        where = self.locate(X)
        values = number_block(
            X, [where[j] for j in self.numeric], [self.names[j] for j in self.numeric]
        )
        codes = np.empty((X.shape[0], len(self.categorical)), dtype=np.int32)
        for index, position in enumerate(self.categorical):
            rows, found = distinct(column_at(X, where[position]))
            other, known = self._codes[index]
            if unseen := [value for value in found if value not in known]:
                check_unseen(unseen, len(found), self.levels[index], self.names[position])
            codes[:, index] = np.array([known.get(v, other) for v in [*found, None]])[rows]
        return EncodedTable(self, values, codes)


@dataclass(frozen=True, eq=False)
class EncodedTable:
    """The numeric columns in raw units (NaN where missing, perhaps sparse) and the level codes.

    Scaling happens a batch at a time, in float64, so memory follows the raw data.
    """

    encoder: ColumnEncoder
    values: Any
    codes: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> "EncodedTable":
        return EncodedTable(self.encoder, self.values[rows], self.codes[rows])

    def batch(
        self, rows: Any = slice(None), dtype: torch.dtype = torch.float64, device: Any = "cpu"
    ) -> Batch:
        """The given rows (positions or a slice) as tensors."""
        encoder = self.encoder
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.asarray(rows)
        dense = not sparse.issparse(self.values)
        values = self.values.take(rows, axis=0) if dense else self.values[rows].toarray()
        missing = np.isnan(values)
        any_missing = missing.any()
        if any_missing:
            values = np.where(missing, encoder.median, values)
        values -= encoder.center
        values /= encoder.scale
        if len(encoder.flagged):
            values = np.hstack([values, missing[:, encoder.flagged]])
        return Batch(
            numeric=torch.from_numpy(values).to(device, dtype),
            codes=torch.from_numpy(self.codes.take(rows, axis=0)).to(device, torch.int64),
            n_levels=encoder.n_levels,
            rows=rows,
            missing=torch.from_numpy(missing).to(device) if any_missing else None,
        )

    def rows_at_once(self, most: int) -> int:
        """How many rows, up to ``most``, may be dense at one time."""
        width = self.encoder.n_numeric_inputs + self.codes.shape[1]
        return max(1, min(most, _CELLS_AT_ONCE // width))

    def chunks(self, most: int = 2048) -> Iterator[slice]:
        """Slices that cover the table in pieces of bounded memory."""
        size = self.rows_at_once(most)
        return (slice(start, start + size) for start in range(0, len(self), size))


def _warn_of_unnamed(names: list[Hashable]) -> None:
    if unnamed := [name for name in names if str(name).startswith("Unnamed: ")]:
        warn(
            f"Column {unnamed[0]!r} had no name in its file, and is used as an input. A saved row "
            "index or a separator at the end of each line is the usual cause: drop the column."
        )


def _categorical_positions(X: Any, names: list[Hashable], kept: list[int], given: Any) -> list[int]:
    listed = listed_categoricals(given, names)
    typed = isinstance(X, pd.DataFrame) or X.dtype.kind not in "biuf"
    return [j for j in kept if j in listed or (typed and is_categorical(column_at(X, j), names[j]))]


def _check_names(found: list[Hashable], expected: list[Hashable]) -> None:
    if found == expected:
        return
    message = "The feature names should match those that were passed during fit.\n"
    for title, names in (
        ("Feature names unseen at fit time", set(found) - set(expected)),
        ("Feature names seen at fit time, yet now missing", set(expected) - set(found)),
    ):
        if names:
            message += f"{title}:\n" + "".join(f"- {n}\n" for n in sorted(map(str, names))[:20])
    if set(found) == set(expected):
        message += (
            "Feature names must be in the same order as they were in fit.\n"
            f"Expected {expected[:20]}, got {found[:20]}."
        )
    raise ValueError(message)


def _nonzero_values(block: Any) -> Iterator[Floats]:
    """The non-zero values of each column, which is all that sparse and dense tables share."""
    columns = block.T
    if sparse.issparse(block):
        by_column = block.tocsc()
        by_column.sum_duplicates()
        columns = np.split(by_column.data, by_column.indptr[1:-1])[: block.shape[1]]
    return (column[column != 0] for column in columns)


def _summarise(nonzero: Floats, n_rows: int) -> tuple[float, ...]:
    """Mean, standard deviation, median, whether all is 0 or 1, and whether any is missing."""
    n_zeros = n_rows - len(nonzero)
    present = nonzero[~np.isnan(nonzero)]
    has_missing = len(present) < len(nonzero)
    if not len(present):
        return 0, 0, 0, False, has_missing
    if not n_zeros and (present == present[0]).all():
        return present[0], 0, present[0], False, has_missing
    count = len(present) + n_zeros
    size = np.abs(present).max()  # squares of very large or small values would leave float64
    unit = present / size
    mean = unit.sum() / count
    std = np.sqrt((np.square(unit - mean).sum() + n_zeros * mean**2) / count)
    median = 0.0 if n_zeros > count / 2 else np.median(np.append(present, np.zeros(n_zeros)))
    return mean * size, std * size, float(median), bool((present == 1).all()), has_missing
