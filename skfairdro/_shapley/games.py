"""Scores of mixed rows: from any model's public method, or faster from the terms of a net's stem.

If the stem is a sum of one term for each raw column, a step of a walk swaps one term of a running
sum, and only the body is run.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from skfairdro._data.columns import distinct
from skfairdro._data.containers import column_at, slices
from skfairdro._data.encoder import EncodedTable
from skfairdro._data.screening import unscreened
from skfairdro._models.modules import tensor_options
from skfairdro._models.net import FittedNet
from skfairdro._shapley.players import joint_cells
from skfairdro._shapley.pool import Pool
from skfairdro._shapley.walks import Walks
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro.networks._architecture import as_logits, has_global_hooks, is_altered

_CELLS_AT_ONCE = 2**21
_ROWS_AT_ONCE = 1024  # so that a hidden layer stays in the cache


class ModelGame:
    """Builds each mixed row and asks for its ``score``.

    Only the ``columns`` of the pool change, each in the step of the player that ``owns`` it.
    """

    def __init__(
        self, score: Callable[[Any], Floats], pool: Pool, columns: list[int], owns: Indices
    ) -> None:
        self._score, self._pool, self._columns, self._owns = score, pool, columns, owns
        self._at_once = max(1, _CELLS_AT_ONCE // pool.table.shape[1])
        # Missing cells get a negative code, as a model may tell None from NaN.
        cells = np.column_stack([distinct(column_at(pool.table, j))[0] for j in columns])
        if pool.stored is not None:  # or a stored zero from an absent one
            cells = 2 * cells + pool.stored[:, columns]
        self.cells = joint_cells(cells, owns)

    def along(self, walks: Walks) -> Floats:
        walk, step = np.nonzero(walks.taken)
        turns, scores = np.argsort(walks.orders, axis=1), np.zeros(walks.orders.shape)
        for part in slices(len(walk), self._at_once):
            i, masks = walk[part], turns[walk[part]] <= step[part, None]
            scores[i, step[part]] = self._mixed(walks.starts[i], walks.ends[i, None], masks)
        return scores

    def corners(self, starts: Indices, end: int, masks: Mask) -> Floats:
        start, mask = np.divmod(np.arange(len(starts) * len(masks)), len(masks))
        parts = slices(len(start), self._at_once)
        scores = [self._mixed(starts[start[part]], end, masks[mask[part]]) for part in parts]
        return np.concatenate(scores).reshape(len(starts), -1)

    def _mixed(self, starts: Indices, ends: Any, masks: Mask) -> Floats:
        sources = np.repeat(starts[:, None], self._pool.table.shape[1], axis=1)
        sources[:, self._columns] = np.where(masks[:, self._owns], ends, starts[:, None])
        with unscreened():
            return self._score(self._pool.mix(sources))


def has_additive_stem(net: FittedNet) -> bool:
    """Whether the net is built with such a stem, and no hook may change what it computes."""
    altered = has_global_hooks() or any(map(is_altered, net.module.modules()))
    return net.architecture.additive_stem and net.incumbent is None and not altered


class StemGame:
    """The decision function of ``net`` on mixtures of the rows of a dense ``table``.

    ``owns`` has the player of each column that the net reads, in their order in X. The *term* of a
    player's cells is what they add to the stem's output for a blank row, one of zeros and unseen
    levels.
    """

    def __init__(self, net: FittedNet, table: EncodedTable, owns: Indices) -> None:
        encoder, module = net.encoder, net.module
        self._table, self._cut, self._options = table, net.cut, tensor_options(module)
        self._stem, self._body = module.get_submodule("stem"), module.get_submodule("body")
        order = np.argsort(encoder.numeric + encoder.categorical)
        raw = [*table.values.T, *table.codes.T]
        cells = [pd.factorize(raw[j], use_na_sentinel=False)[0] for j in order]
        self.cells = joint_cells(np.column_stack(cells), owns)
        # The player that each of the stem's inputs belongs to.
        owners, n_numeric = owns[np.argsort(order)], len(encoder.numeric)
        self._numeric_owners = np.append(owners[:n_numeric], owners[encoder.flagged])
        self._code_owners = owners[n_numeric:]
        self._blank_codes = self._tensor(encoder.first_codes[None])
        zeros = torch.zeros((1, encoder.n_numeric_inputs), **self._options)
        with torch.no_grad():
            self._blank = self._stem(zeros, self._blank_codes)
        self._kept: tuple[Indices, Tensor, Indices, Tensor] | None = None

    @torch.no_grad()
    def scores(self, rows: Indices) -> Floats:
        """The scores of whole rows, from their terms."""
        return self._finish(self._sums(*self._terms(rows))).cpu().numpy()

    @torch.no_grad()
    def along(self, walks: Walks) -> Floats:
        starts, start = np.unique(walks.starts, return_inverse=True)
        ends, end = np.unique(walks.ends, return_inverse=True)
        (old, old_places, sums), (new, new_places) = self._starting(starts), self._terms(ends)
        leaving = self._tensor(old_places[start, walks.orders.T])
        entering = self._tensor(new_places[end, walks.orders.T])
        running = sums.index_select(0, self._tensor(start))
        scores = running.new_zeros(leaving.shape)
        for step, n in enumerate(np.trim_zeros(walks.taken.sum(axis=0)).tolist()):
            running = running[:n]
            running -= old.index_select(0, leaving[step, :n])
            running += new.index_select(0, entering[step, :n])
            scores[step, :n] = self._finish(running)
        return scores.T.double().cpu().numpy()

    @torch.no_grad()
    def corners(self, starts: Indices, end: int, masks: Mask) -> Floats:
        old, old_places, sums = self._starting(starts)
        new, new_places = self._terms(np.array([end]))
        chosen, entering = self._tensor(masks).to(new.dtype), new[self._tensor(new_places)]
        size, scores = max(1, _ROWS_AT_ONCE // len(masks)), []
        for places, total in zip(
            self._tensor(old_places).split(size), sums.split(size), strict=True
        ):
            mixed = chosen @ (entering - old[places]) + total[:, None]
            scores.append(self._finish(mixed.flatten(0, 1)))
        return torch.cat(scores).reshape(len(starts), -1).double().cpu().numpy()

    def _starting(self, rows: Indices) -> tuple[Tensor, Indices, Tensor]:
        """``_terms`` and their sums, kept because every explained row has the same starts."""
        if self._kept is None or not np.array_equal(self._kept[0], rows):
            terms, places = self._terms(rows)
            self._kept = rows, terms, places, self._sums(terms, places)
        return self._kept[1:]

    def _terms(self, rows: Indices) -> tuple[Tensor, Indices]:
        """The terms of the distinct cells of ``rows``, and where each cell's is among them."""
        n_columns = self.cells.shape[1]
        keys = self.cells[rows] + len(self.cells) * np.arange(n_columns)
        _, first, places = np.unique(keys.ravel(), return_index=True, return_inverse=True)
        batch, terms = self._table.batch(rows, **self._options), []
        for part in slices(len(first), _ROWS_AT_ONCE):
            row, column = np.divmod(first[part, None], n_columns)
            chosen = self._tensor(row[:, 0])
            numeric = batch.numeric[chosen].where(self._tensor(column == self._numeric_owners), 0)
            codes = batch.codes[chosen].where(
                self._tensor(column == self._code_owners), self._blank_codes
            )
            terms.append(self._stem(numeric, codes) - self._blank)
        return torch.cat(terms), places.reshape(keys.shape)

    def _sums(self, terms: Tensor, places: Indices) -> Tensor:
        return sum((terms.index_select(0, each) for each in self._tensor(places.T)), self._blank)

    def _finish(self, hidden: Tensor) -> Tensor:
        return as_logits(self._body(hidden)) - self._cut

    def _tensor(self, values: Any) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self._options["device"])
