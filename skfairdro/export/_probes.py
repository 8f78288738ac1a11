"""Made-up rows in the user's container and dtypes, on which the model and its steps are tried."""

from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from skfairdro._data.columns import column_dtypes, float_widths, has_single, numbers, plain
from skfairdro._data.containers import column_at, densify
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.levels import made_up_level
from skfairdro._models.incumbent import Incumbent
from skfairdro._utils.types import Floats, Indices, Mask, Model
from skfairdro.export._inputs import InputColumn
from skfairdro.export._parts import Reader


def samples(encoder: ColumnEncoder, incumbent: Incumbent | None) -> Iterator[Any]:
    """Two rows as those of the fit may have been, which does not record which were categories."""
    cells = np.zeros((2, len(encoder.names)))
    cells[:, encoder.numeric] = encoder.median
    widths = encoder.widths
    single = [] if widths is None else list(compress(encoder.numeric, widths < 8))
    named = encoder.names != list(range(len(encoder.names)))
    if (
        not named
        and not encoder.categorical
        and not (incumbent and incumbent.container == "pandas")
    ):
        yield cells.astype(np.float32 if len(single) else np.float64)
        return
    frame = pd.DataFrame(cells).astype(dict.fromkeys(single, np.float32))
    for j, levels, rare in zip(encoder.categorical, encoder.levels, encoder.seen.rare, strict=True):
        frame[j] = [next((v for v in [*levels, *rare] if v is not None), "")] * 2
    texts = [j for j in encoder.categorical if frame[j].dtype.kind not in "biuf"]
    as_matrix = incumbent is not None and incumbent.container in ("array", "sparse")
    for coded in [texts] if as_matrix else [encoder.categorical, texts]:
        yield frame.astype(dict.fromkeys(coded, "category")).set_axis(encoder.names, axis=1)


class Probes:
    """Writes rows from *cells*: a float for each of ``columns``, which is NaN where it is missing.

    The cell of a text column is a position among its ``levels``. ``known`` has the cell of each
    level, and ``unseen`` that of a value which is none. ``base`` is a row that the model accepts,
    and ``width`` the bytes of the floats in which it reckons with each column.
    """

    def __init__(self, reader: Reader, columns: list[InputColumn]) -> None:
        self.columns, self.sample = columns, reader.rows
        self.positions = [column.position for column in columns]
        self.levels = [reader.levels[j] or [] for j in self.positions]
        self.dtypes = column_dtypes(self.sample, self.positions)
        short = [plain(each).kind in "biu" and plain(each).itemsize < 4 for each in self.dtypes]
        single = (float_widths(self.dtypes) < 8) | (np.array(short) & has_single(self.sample))
        self.width = np.where(single, 4, 8)
        self.base, self.unseen = np.zeros((2, len(columns)))
        self.known: list[Floats] = []
        self._values: list[dict[float, Any]] = []
        self._blanks = [None if j in reader.nones else np.nan for j in self.positions]
        first = densify(self.sample[:1])
        for k, (column, levels) in enumerate(zip(columns, self.levels, strict=True)):
            is_text = column.missing is not None
            new = made_up_level(levels, [""] if is_text else [0])
            # It sorts last: XGBoost refuses only such a level, and misreads other unseen ones.
            values = [*levels, f"~{new}" if is_text else new]
            cells = np.arange(len(values)) if is_text else values
            self._values.append(dict(zip(map(float, cells), values, strict=True)))
            self.known.append(np.array(cells[:-1], float))
            self.base[k], self.unseen[k] = cells[0], cells[-1]
            if not is_text and not levels:
                self.base[k] = np.nan_to_num(numbers(column_at(first, column.position), "")[0])

    def _is_coded(self, k: int) -> bool:
        return bool(self.levels[k]) or self.columns[k].levels is not None

    def changed(self, columns: Any, values: Any) -> Floats:
        """The cells of rows that are ``base``, but for one of ``values`` in one of ``columns``."""
        cells = np.tile(self.base, (len(values), 1))
        cells[np.arange(len(values)), columns] = values
        return cells

    @np.errstate(over="ignore")
    def write(self, cells: Floats) -> Any:
        sample, first = self.sample, np.zeros(len(cells), np.intp)
        if not isinstance(sample, pd.DataFrame) and sample.dtype.kind in "biuf":
            X = densify(sample[:1]).astype(f"f{self.width[0]}")[first]
            X[:, self.positions] = cells
            return sparse.csr_matrix(X) if sparse.issparse(sample) else X
        frame, written = pd.DataFrame(sample), dict(zip(self.positions, cells.T, strict=True))
        place = {j: k for k, j in enumerate(self.positions)}
        X = pd.DataFrame(
            {
                j: self._column(place[j], written[j]) if j in place else column.array.take(first)
                for j, (_, column) in enumerate(frame.items())
            }
        ).set_axis(frame.columns, axis=1)
        return X if isinstance(sample, pd.DataFrame) else X.to_numpy(object)

    def _column(self, k: int, cells: Floats) -> Any:
        coded = isinstance(self.dtypes[k], pd.CategoricalDtype) and self._blanks[k] is not None
        if not coded and self.columns[k].missing is None:
            return cells.astype(f"f{self.width[k]}")
        codes, found = pd.factorize(cells)
        values = [self._values[k].get(cell, cell) for cell in found.tolist()]
        if coded:
            return pd.Categorical.from_codes(codes, pd.Index(values, tupleize_cols=False))
        return (
            pd.Series([*values, self._blanks[k]], dtype=object).iloc[codes].reset_index(drop=True)
        )

    def accepted(self, model: Model, columns: Indices, values: Floats) -> Mask:
        """For each of some ``changed`` rows, whether ``predict`` answers."""
        try:
            # A column of nothing but missing cells would lose its type.
            model.predict(self.write(np.vstack([self.base, self.changed(columns, values)])))
        except (TypeError, ValueError):
            if len(values) < 2:
                return np.zeros(len(values), bool)
            halves = zip(np.array_split(columns, 2), np.array_split(values, 2), strict=True)
            return np.concatenate([self.accepted(model, *half) for half in halves])
        return np.ones(len(values), bool)

    def learn_refusals(self, model: Model) -> None:
        """Mark the columns in which ``predict`` refuses some values, and forget such levels."""
        model.predict(self.write(np.tile(self.base, (2, 1))))
        every = np.arange(len(self.columns))
        coded = np.flatnonzero(list(map(self._is_coded, every.tolist())))
        for k in every[~self.accepted(model, every, np.full(len(every), np.nan))]:
            self.columns[k].required = True
        for k in coded[~self.accepted(model, coded, self.unseen[coded])]:
            self.columns[k].closed = True
            kept = self.accepted(model, np.full(len(self.known[k]), k), self.known[k])
            self.levels[k] = [v for v, keep in zip(self.levels[k], kept, strict=True) if keep]
            self.known[k] = self.known[k][kept]

    def mixed(self, n_rows: int, spread: Floats, edges: dict[int, Floats]) -> Any:
        """Rows whose cells are drawn apart: levels, missing cells, and numbers around ``base``.

        A column with ``edges`` takes those in most rows, each once before any comes again.
        """
        rng = np.random.default_rng(0)
        cells = self.base + spread * rng.normal(size=(n_rows, len(spread)))
        for k, column in enumerate(self.columns):
            special = [self.known[k], edges.get(k, np.zeros(0))]
            if self._is_coded(k) and not column.closed:
                special.append(self.unseen[k : k + 1])
            if len(values := np.concatenate(special)):
                rows = rng.permutation(n_rows)[: None if self._is_coded(k) else -n_rows // 4]
                cells[rows, k] = np.resize(rng.permutation(values), len(rows))
            if not column.required:
                cells[1:][rng.random(n_rows - 1) < 0.05, k] = np.nan
        return self.write(cells)
