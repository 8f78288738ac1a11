"""Votes of a base classifier under noise, in tasks that run on any joblib backend."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from joblib import effective_n_jobs
from numpy.typing import NDArray
from sklearn.utils.parallel import Parallel, delayed
from tqdm.auto import tqdm

from skfairdro._data.containers import slices
from skfairdro._utils.settings import cpu_by_default, full_precision
from skfairdro._utils.types import Array, Floats, Indices, Mask
from skfairdro.smoothing._noise import NoiseDraws, NoiseUse
from skfairdro.smoothing._scores import agreeing, deciding_logits
from skfairdro.smoothing._statistics import SequentialTest

Counts = NDArray[np.int64]  # of votes, with a row for each row of X

N_SELECTION = 100
_ROWS_A_TASK = 2048
_LOGITS_A_TASK = 2**22


class Voter:
    """A base classifier, asked about the same draws of noise for many rows.

    Its ``rows`` are any container that has a length and takes slices and arrays of positions.
    The votes for one row never depend on the other rows.
    """

    n_classes: int
    cut: float  # of two classes, the second wins a draw whose logit is above it

    def read(self, rows: Any) -> Any:
        """Whatever about ``rows`` can be computed once for all draws."""
        return rows

    def count(self, read: Any, active: Indices, draws: Floats) -> Counts:
        """Votes by class for the ``active`` rows, each moved by every one of ``draws``."""
        raise NotImplementedError

    def poll(self, read: Any, active: Indices, draws: Floats) -> tuple[Counts, Array]:
        """``count``, and the logits: (rows, draws) for two classes, or (rows, classes, draws)."""
        raise NotImplementedError

    def summary(self, logits: Array, counts: Counts) -> Floats:
        """The logits of some rows, from those of all their draws."""
        return deciding_logits(logits, counts)


@dataclass(frozen=True)
class VoteCounter:
    """A voter and its noise. Each method is a pure function of one task's rows."""

    voter: Voter
    noise_draws: NoiseDraws

    def counts(self, rows: Any, n_draws: int) -> Counts:
        """Votes by class."""
        return self._counts(self.voter.read(rows), np.arange(len(rows)), n_draws, NoiseUse.PREDICT)

    def plurality(self, rows: Any, n_draws: int) -> Indices:
        """``counts(...).argmax(axis=1)``, without the draws that could no longer change it."""
        read, active = self.voter.read(rows), np.arange(len(rows))
        counts = np.zeros((len(rows), self.voter.n_classes), dtype=np.int64)
        left = n_draws
        for draws in self.noise_draws.blocks(NoiseUse.PREDICT, n_draws):
            counts[active] += self.voter.count(read, active, draws)
            left -= len(draws)
            second, first = np.sort(counts[active], axis=1)[:, -2:].T
            if not len(active := active[first - second <= left]):
                break
        return counts.argmax(axis=1)

    def leads(self, rows: Any, n_draws: int) -> Floats:
        """Logits that decide as ``plurality`` does. For two classes they start at the cut."""
        voter, read, every = self.voter, self.voter.read(rows), np.arange(len(rows))
        blocks = self.noise_draws.blocks(NoiseUse.PREDICT, n_draws)
        counted, parts = zip(*(voter.poll(read, every, draws) for draws in blocks), strict=True)
        counts = np.sum(counted, axis=0)
        logits = voter.summary(np.concatenate(parts, axis=-1), counts)
        return agreeing(logits - voter.cut if logits.ndim == 1 else logits, counts.argmax(axis=1))

    def select_and_count(self, rows: Any, n_draws: int) -> Counts:
        """Two columns: the class that some draws select, and its votes among ``n_draws`` others."""
        read, every = self.voter.read(rows), np.arange(len(rows))
        selected = self._select(read, every)
        counts = self._counts(read, every, n_draws, NoiseUse.ESTIMATE)
        return np.column_stack([selected, counts[every, selected]])

    def passes(self, rows: Any, y: Indices, test: SequentialTest) -> Mask:
        """Which rows select their class ``y`` and pass ``test`` for it."""
        read, every = self.voter.read(rows), np.arange(len(rows))
        active = every[self._select(read, every) == y]
        votes, passed = np.zeros(len(rows), dtype=np.int64), np.zeros(len(rows), dtype=bool)
        done = 0
        for draws in self.noise_draws.blocks(NoiseUse.ESTIMATE, test.n_samples):
            if not len(active):
                break
            counts = self.voter.count(read, active, draws)
            votes[active] += counts[np.arange(len(active)), y[active]]
            done += len(draws)
            if done in test.looks:
                no, yes = test.looks[done]
                passed[active] = votes[active] >= yes
                active = active[~passed[active] & (votes[active] >= no)]
        return passed

    def _select(self, read: Any, active: Indices) -> Indices:
        return self._counts(read, active, N_SELECTION, NoiseUse.SELECT).argmax(axis=1)

    def _counts(self, read: Any, active: Indices, n_draws: int, use: NoiseUse) -> Counts:
        counts = np.zeros((len(active), self.voter.n_classes), dtype=np.int64)
        for draws in self.noise_draws.blocks(use, n_draws):
            counts += self.voter.count(read, active, draws)
        return counts


def in_tasks(
    function: Callable[..., Array],
    *by_row: Any,
    n_jobs: int | None = None,
    verbose: int = 0,
    kept_a_row: int = 1,
    **shared: Any,
) -> Array:
    """``function(*by_row, **shared)``, some rows at a time; it keeps ``kept_a_row`` values each."""
    n_rows, n_workers = len(by_row[0]), effective_n_jobs(n_jobs)
    most = max(1, min(_ROWS_A_TASK, _LOGITS_A_TASK // kept_a_row))
    if verbose:
        most = min(most, max(32, n_rows // 20))  # enough tasks for the bar to move
    n_tasks = math.ceil(n_rows / most / n_workers) * n_workers
    size = math.ceil(n_rows / n_tasks)
    with tqdm(total=n_rows, unit="row", desc="voting", disable=not verbose) as bar:

        def tasks() -> Any:
            for rows in slices(n_rows, size):
                parts = [part[rows] for part in by_row]
                # Under Dask, joblib scatters array arguments, which a dying worker would lose.
                yield partial(function, *parts, **shared)
                bar.update(len(parts[0]))

        if n_workers == 1:  # scikit-learn's tasks swap the warning filters, which threads share
            return np.concatenate([_run(task) for task in tasks()])
        return np.concatenate(Parallel(n_jobs=n_jobs)(map(delayed(_run), tasks())))


@cpu_by_default()
@full_precision()
def _run(task: Callable[[], Array]) -> Array:
    return task()
