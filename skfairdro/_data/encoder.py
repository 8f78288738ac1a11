"""What ``fit`` learns about the columns of X, and the tables and batches that follow from it."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from skfairdro._data.columns import (
    categorical_positions,
    column_dtypes,
    common_widths,
    distinct,
    number_block,
)
from skfairdro._data.containers import (
    as_table,
    check_names,
    column_at,
    column_names,
    slices,
    write_levels,
)
from skfairdro._data.levels import count_levels, find_levels, respell
from skfairdro._data.screening import Seen, count_missing, screen_levels, screen_missing, summarise
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.types import Floats, Indices, Mask

_CELLS_AT_ONCE = 2**21
_WIDE = 2**14  # columns
SCORE_UNIT = 4.0  # of an incumbent's scores, as inputs


@dataclass
class Batch:
    """Some rows, ready for a net.

    ``numeric`` holds the scaled numeric columns and then the missing-value indicators, ``codes``
    one of ``n_levels`` codes for each categorical column, ``missing`` which numeric cells were
    missing, and ``rows`` the positions in the table. ``numeric`` is sparse only if that was asked
    for. An incumbent's scores are the ``offset`` of the logits, and the last numeric inputs too.
    """

    numeric: Tensor
    codes: Tensor
    n_levels: int
    rows: Indices
    missing: Tensor | None = None
    y: Tensor | None = None
    weight: Tensor | None = None
    offset: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> "Batch":
        if isinstance(index, Tensor):
            index = index.cpu().numpy()
        parts = (getattr(self, name) for name in _BATCH_FIELDS)
        return Batch(*(p if p is None or isinstance(p, int) else p[index] for p in parts))  # type: ignore[arg-type]

    def split(self, sizes: list[int]) -> Iterator["Batch"]:
        """Consecutive pieces of the given sizes."""
        pieces: list[Any] = []
        for name in _BATCH_FIELDS:
            part = getattr(self, name)
            if isinstance(part, np.ndarray):
                pieces.append(np.split(part, np.cumsum(sizes[:-1], dtype=int)))
            else:
                pieces.append(
                    part.split(sizes) if isinstance(part, Tensor) else [part] * len(sizes)
                )
        return map(Batch, *pieces)

    def dense(self) -> Tensor:
        """What the user's module receives: the numeric part, then one column a level."""
        if not self.n_levels:
            return self.numeric
        shape = self.codes.shape[0], self.n_levels  # len() would fix the rows of an exported graph
        return torch.cat(
            [self.numeric, self.numeric.new_zeros(shape).scatter_(1, self.codes, 1.0)], 1
        )

    def repeat(self, times: int) -> "Batch":
        """All the rows, then all again, ``times`` in all."""
        return self[np.tile(np.arange(len(self)), times)]


_BATCH_FIELDS = [field.name for field in fields(Batch)]


@dataclass(frozen=True, eq=False)
class ColumnEncoder:
    """The type of each column, the statistics of the numeric ones and the levels of the others.

    A numeric column is encoded as ``(value - center) / scale``. A missing number becomes the
    median; if the column had any at ``fit``, it also gets an indicator. Each categorical column
    owns a run of codes: one for rare and unseen levels, then one for each of its ``levels``,
    among which ``None`` stands for a missing value, and then a stream's ``spare`` ones. A column
    that is neither numeric, categorical nor withheld is not read, but must be there.

    If it ``respells``, a value that is a level in another spelling is that level. One that only
    types the columns of another library's model does not, since that model may not either.
    ``widths`` are the bytes of the floats in which the numeric columns came, if that is known.

    ``units`` are those of ``feature_scale="auto"``, which a wrapper has asked for. ``limits`` are
    the lowest and the highest raw values that the net tells apart: it clips moved rows itself.

    A ``compact`` encoder keeps a wide sparse table sparse: it centres no column that is mostly
    zero, and may leave out those that were all zero.

    A net that corrects an incumbent also reads ``n_scores`` scores, which ``transform`` cannot
    give: its tables come from ``FittedNet.encode``.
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
    spread: Floats  # the median distance from the median, where there is one
    seen: Seen
    averages_unseen: bool = False  # training sets the code of unseen levels to an average one
    compact: bool = False
    n_scores: int = 0
    spare: list[int] | None = None
    widths: Indices | None = None
    respells: bool = True
    units: Floats | None = None
    limits: Floats | None = None

    @classmethod
    def fit(
        cls,
        X: Any,
        categorical_features: Any = "from_dtype",
        standardize: bool = True,
        withheld: Sequence[int] = (),
        stream: bool = False,
        unread: Sequence[int] = (),
    ) -> "ColumnEncoder":
        """Learn the encoding of ``X``, without the columns at ``withheld`` and at ``unread``."""
        given, X = X, as_table(X)
        names = column_names(X)
        kept = np.delete(np.arange(len(names)), [*withheld, *unread]).tolist()
        if not kept:
            raise ValueError(
                "X has no column to learn from, beside dates and those in sensitive_columns."
                if unread
                else "sensitive_columns names every column of X; none is left to learn from."
            )
        categorical = categorical_positions(X, kept, categorical_features)
        coded = [find_levels(column_at(X, j), names[j], stream) for j in categorical]
        numeric = np.setdiff1d(kept, categorical)
        compact = standardize and sparse.issparse(X) and X.shape[1] > _WIDE
        if compact and not stream and len(used := np.intersect1d(numeric, X.indices)):
            numeric = used
        block = number_block(X, numeric.tolist(), [names[j] for j in numeric])
        found = summarise(block)
        scaled = ~found.binary & standardize
        scale = found.largest if compact else found.std
        encoder = cls(
            names=names,
            withheld=list(withheld),
            numeric=numeric.tolist(),
            categorical=categorical,
            levels=[levels for levels, _ in coded],
            center=np.where(scaled & (not compact), found.mean, 0.0),
            scale=np.where(scaled & (scale > 0), scale, 1.0),
            std=found.std,
            median=found.median,
            binary=found.binary,
            flagged=np.flatnonzero(found.missing),
            spread=found.spread,
            seen=Seen(found.missing, [[] for _ in coded], [0.0] * len(coded)),  # completed below
            averages_unseen=standardize,
            compact=compact,
            spare=[spare for _, spare in coded] if stream else None,
            widths=common_widths(column_dtypes(given if sparse.issparse(given) else X, numeric)),
        )
        return encoder.having_seen(X, found.missing)

    def having_seen(self, X: Any, missing: Floats | None = None) -> "ColumnEncoder":
        """The same coding, for which the values of the table ``X`` are not unknown."""
        if missing is None:
            missing = count_missing(self.transform(X).values) / X.shape[0]
        shares, rare_share = [], []
        for index, position in enumerate(self.categorical):
            rows, found = self._levels_in(X, position, index)
            counts = np.bincount(rows + 1, minlength=len(found) + 1) / len(rows)
            shares.append(counts[0])
            rare_share.append(float(counts[1:] @ [v not in self._codes[index] for v in found]))
        return replace(self, seen=Seen(np.append(missing, shares), self.seen.rare, rare_share))

    def accepting(self, X: Any) -> "ColumnEncoder":
        """The same coding, which also names the levels of the table ``X`` that have no code."""
        where, rare = self.locate(X), []
        for index, position in enumerate(self.categorical):
            found = [*self.seen.rare[index], *self._levels_in(X, where[position], index)[1]]
            rare.append([v for v in dict.fromkeys(found) if v not in self._codes[index]])
        return replace(self, seen=replace(self.seen, rare=rare))

    def grown(self, X: Any) -> "ColumnEncoder":
        """The coding in which levels that are common in the chunk ``X`` have taken spare codes."""
        if self.spare is None or not any(self.spare):
            return self
        where, levels, spare = self.locate(X), [], []
        for position, known, room in zip(self.categorical, self.levels, self.spare, strict=True):
            counts = count_levels(column_at(X, where[position])).most_common()
            common = respell([v for v, n in counts if n >= FEWEST_PEOPLE], taken := set(known))
            levels.append(known + (new := [v for v in common if v not in taken][:room]))
            spare.append(room - len(new))
        return replace(self, levels=levels, spare=spare)

    def _levels_in(self, X: Any, position: int, index: int) -> tuple[Indices, list[Any]]:
        """``distinct`` of a column of the table ``X``, spelt as the levels at ``index`` are."""
        rows, found = distinct(column_at(X, position))
        return rows, self._spelt(found, index)

    def _spelt(self, values: list[Any], index: int) -> list[Any]:
        return respell(values, self._codes[index]) if self.respells else values

    def respelt(self, X: Any, knows: Callable[[Hashable], Collection[Any]]) -> Any:
        """An ``indexable`` container with each level spelt as at the fit, for another reader.

        A level that this reader ``knows`` in a column stays as it is.
        """
        table = as_table(X)
        where = self.locate(table)
        for position, coded in zip(self.categorical, self._codes, strict=True):
            rows, found = distinct(column := column_at(table, where[position]))
            if respell(found, coded) == found:
                continue
            if isinstance(column.dtype, pd.CategoricalDtype):  # also those that no row has
                rows, found = column.cat.codes.to_numpy(np.intp), column.cat.categories.tolist()
            if (levels := respell(found, coded, knows(self.names[position]))) != found:
                X = write_levels(X, where[position], rows, levels)
        return X

    @property
    def clipped_std(self) -> Floats:
        """``std``, or about that of a column within its ``limits``, which set its scale."""
        return self.std if self.limits is None else np.minimum(self.std, self.scale)

    @property
    def n_numeric_inputs(self) -> int:
        """The width of a batch's numeric part: the numeric columns, indicators and scores."""
        return len(self.numeric) + len(self.flagged) + self.n_scores

    @property
    def level_counts(self) -> list[int]:
        """How many codes each categorical column owns."""
        spare = self.spare or [0] * len(self.levels)
        return [len(levels) + 1 + n for levels, n in zip(self.levels, spare, strict=True)]

    @property
    def n_levels(self) -> int:
        return sum(self.level_counts)

    @property
    def first_codes(self) -> Indices:
        """Each categorical column's code for rare and unseen levels."""
        return np.cumsum([0, *self.level_counts])[:-1]

    @cached_property
    def _codes(self) -> list[dict[Any, int]]:
        """The code of each level, for each categorical column."""
        return [
            {level: first + 1 + index for index, level in enumerate(levels)}
            for first, levels in zip(self.first_codes.tolist(), self.levels, strict=True)
        ]

    def locate(self, X: Any) -> dict[int, int]:
        """Where in the table ``X`` each column that the net reads is, by its position at fit.

        Withheld columns may be absent from ``X``. Frame columns in another order are refused.
        """
        kept = sorted(self.numeric + self.categorical)
        if X.shape[1] == len(self.names) and not self._by_name(X):
            if isinstance(X, pd.DataFrame) and set(X.columns) == set(self.names):
                check_names(X.columns.tolist(), self.names)
            return dict(zip(kept, kept, strict=True))
        found, fitted = self.visible(X), np.delete(np.arange(len(self.names)), self.withheld)
        if self._by_name(X):
            check_names(X.columns[found].tolist(), [self.names[j] for j in fitted])
        elif len(found) != len(fitted):
            raise ValueError(
                f"X has {X.shape[1]} features, but the model is expecting {len(self.names)} "
                "features as input."
            )
        return dict(zip(kept, np.take(found, fitted.searchsorted(kept)).tolist(), strict=True))

    def visible(self, X: Any) -> list[int]:
        """The positions in the table ``X`` of all its columns that are not withheld."""
        if self._by_name(X):
            withheld = {self.names[j] for j in self.withheld}
            return [j for j, name in enumerate(X.columns.tolist()) if name not in withheld]
        present = self.withheld if X.shape[1] == len(self.names) else []
        return np.delete(np.arange(X.shape[1]), present).tolist()

    def _by_name(self, X: Any) -> bool:
        return isinstance(X, pd.DataFrame) and self.names != list(range(len(self.names)))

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

    def transform(self, X: Any, handle_unknown: str = "ignore") -> "EncodedTable":
        """Read ``X`` into numbers and codes, and act on values that the fit did not see."""
        X = as_table(X)
        where, seen, as_spelt = self.locate(X), self.seen, self.respells
        names = [self.names[j] for j in self.numeric]
        values = number_block(X, [where[j] for j in self.numeric], names)
        codes = np.empty((X.shape[0], len(self.categorical)), dtype=np.int32)
        missing = np.zeros(len(self.categorical), dtype=np.intp)
        for index, other in enumerate(self.first_codes.tolist()):
            position, known = self.categorical[index], self._codes[index]
            rows, given = distinct(column_at(X, where[position]))
            found = self._spelt(given, index)
            if any(value not in known for value in found):
                at_fit = self.levels[index], seen.rare[index], seen.rare_share[index]
                screen_levels(self.names[position], rows, found, *at_fit, handle_unknown)
            codes[:, index] = np.array([known.get(v, other) for v in [*found, None]])[rows]
            missing[index] = np.count_nonzero(rows < 0)
            as_spelt &= found == given
        if handle_unknown != "ignore":
            names += [self.names[j] for j in self.categorical]
            counts = np.append(count_missing(values), missing)
            screen_missing(names, counts, len(codes), seen.missing, handle_unknown)
        return EncodedTable(self, values, codes, as_spelt=as_spelt)


@dataclass(frozen=True, eq=False)
class EncodedTable:
    """The numeric columns in raw units (NaN where missing, perhaps sparse) and the level codes.

    Scaling happens a batch at a time, in float64, so memory follows the raw data.
    """

    encoder: ColumnEncoder
    values: Any
    codes: NDArray[np.int32]
    scores: Floats | None = None  # an incumbent's
    as_spelt: bool = False  # its rows are known to need no respelling

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> "EncodedTable":
        scores = None if self.scores is None else self.scores[rows]
        return EncodedTable(self.encoder, self.values[rows], self.codes[rows], scores)

    def batch(
        self,
        rows: Any = slice(None),
        dtype: torch.dtype = torch.float64,
        device: Any = "cpu",
        keep_sparse: bool = False,
    ) -> Batch:
        """Some rows (positions or a slice) as tensors, which ``keep_sparse`` may leave sparse."""
        encoder = self.encoder
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.asarray(rows)
        codes = torch.from_numpy(self.codes.take(rows, axis=0)).to(device, torch.int64)
        if encoder.n_scores and self.scores is None:
            raise TypeError(
                "This net corrects the scores of an estimator, and these rows were encoded "
                "without them."
            )
        offset, score_inputs = None, np.empty((len(rows), 0))
        if self.scores is not None:
            scores = self.scores.take(rows, axis=0)
            offset = torch.from_numpy(scores).to(device, dtype)
            score_inputs = scores.reshape(len(rows), encoder.n_scores) / SCORE_UNIT
        if keep_sparse and self.stays_sparse:
            numeric = self._sparse(rows, score_inputs).to(device, dtype)
            return Batch(numeric, codes, encoder.n_levels, rows, offset=offset)
        dense = not sparse.issparse(self.values)
        values = self.values.take(rows, axis=0) if dense else self.values[rows].toarray()
        missing = np.isnan(values)
        any_missing = missing.any()
        if any_missing:
            values = np.where(missing, encoder.median, values)
        values -= encoder.center
        values /= encoder.scale
        if len(encoder.flagged) or encoder.n_scores:
            values = np.hstack([values, missing[:, encoder.flagged], score_inputs])
        return Batch(
            numeric=torch.from_numpy(values).to(device, dtype),
            codes=codes,
            n_levels=encoder.n_levels,
            rows=rows,
            missing=torch.from_numpy(missing).to(device) if any_missing else None,
            offset=offset,
        )

    @property
    def stays_sparse(self) -> bool:
        return self.encoder.compact and sparse.issparse(self.values)

    def _sparse(self, rows: Indices, score_inputs: Floats) -> Tensor:
        encoder, cells = self.encoder, self.values[rows].tocoo()
        (row, column), missing = cells.coords, np.isnan(cells.data)
        values = np.where(missing, encoder.median[column], cells.data) / encoder.scale[column]
        flags = missing & np.isin(column, encoder.flagged)
        flag_columns = len(encoder.numeric) + encoder.flagged.searchsorted(column[flags])
        centred = np.flatnonzero(encoder.center)  # a cell is the sum of its entries
        full = np.append(centred, encoder.n_numeric_inputs + np.arange(-encoder.n_scores, 0))
        places = [
            np.concatenate([row, row[flags], np.arange(len(rows)).repeat(len(full))]),
            np.concatenate([column, flag_columns, np.tile(full, len(rows))]),
        ]
        shifts = np.tile(-encoder.center[centred] / encoder.scale[centred], (len(rows), 1))
        shifts = np.hstack([shifts, score_inputs]).ravel()
        tensor = torch.sparse_coo_tensor(
            torch.from_numpy(np.array(places)),
            torch.from_numpy(np.concatenate([values, np.ones(flags.sum()), shifts])),
            (len(rows), encoder.n_numeric_inputs),
            check_invariants=False,
        )
        return tensor.coalesce() if len(centred) else tensor

    def checksums(self) -> Floats:
        """A number for each row that another row is unlikely to share."""
        values = self.values.copy() if sparse.issparse(self.values) else np.nan_to_num(self.values)
        if sparse.issparse(values):
            values.data = np.nan_to_num(values.data)
        mixed = values @ (np.sin(1.0 + np.arange(values.shape[1])) / self.encoder.scale)
        return np.sin(mixed + self.codes @ np.cos(np.arange(self.codes.shape[1])))

    def rows_at_once(self, most: int) -> int:
        """How many rows, up to ``most``, may be dense at one time."""
        width = self.encoder.n_numeric_inputs + self.codes.shape[1]
        return max(1, min(most, _CELLS_AT_ONCE // width))

    def chunks(self, most: int = 2048, keep_sparse: bool = False) -> list[slice]:
        """Slices that cover the table in pieces of bounded memory."""
        stays_sparse = keep_sparse and self.stays_sparse
        return slices(len(self), most if stays_sparse else self.rows_at_once(most))
