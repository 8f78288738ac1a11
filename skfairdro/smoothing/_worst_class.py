"""Two ways to train for the worst class: a spectral penalty, and reweighting."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import softmax
from torch import Tensor
from torch.nn import functional as F

from skfairdro._engine import Batch, Movement, Run, TrainingMethod
from skfairdro.smoothing._confusion import MarginConfusion
from skfairdro.smoothing._net_voters import net_voter
from skfairdro.smoothing._noise import Noise
from skfairdro.smoothing._training import evaluating

_ROWS_A_BANK = 256
_FEW_DRAWS = 16
_MOST_REFRESHES = 30
_ROUNDS = 10
_ROWS_A_CLASS = 1000


class _WorstClassMethod(TrainingMethod):
    """A method that watches the smoothed net's votes on the training rows."""

    min_steps = 2000

    def __init__(self, noise: Noise, movement: Movement) -> None:
        self.noise, self.movement = noise, movement

    def votes(self, run: Run, rows: NDArray[np.intp], n_draws: int) -> NDArray[np.int64]:
        """Votes by class of the net as it stands.

        Rows share draws only in small random sets, so that the errors of a class average out.
        """
        counts = np.zeros((len(rows), run.n_classes), dtype=np.int64)
        order = run.rng.permutation(len(rows))
        with evaluating(run.module):
            model = run.module, run.table.encoder, self.movement
            voter = net_voter(*model, self.noise.sigma, run.n_classes, run.cut)
            for start in range(0, len(rows), _ROWS_A_BANK):
                some = order[start : start + _ROWS_A_BANK]
                read = voter.read(run.table[rows[some]])
                for done in range(0, n_draws, _ROWS_A_BANK):
                    shape = min(_ROWS_A_BANK, n_draws - done), len(self.movement.columns)
                    draws = self.noise.draw(run.rng, shape)
                    counts[some] += voter.count(read, np.arange(len(some)), draws)
        return counts


def _class_shares(run: Run) -> NDArray[np.float64]:
    return np.bincount(run.y, run.weight, minlength=run.n_classes) / len(run.y)


class EigenvaluePenalty(_WorstClassMethod):
    """Principal eigenvalue regularization (arXiv 2503.17172).

    The top singular value of the margin confusion matrix C has the gradient G = u v^T. With G
    and the failing rows held fixed between refreshes, each failing row's count in C is replaced
    by its cross-entropy with the margin taken off its own logit. ``strength`` is the penalty's
    weight: one number, or one a class.
    """

    def __init__(
        self, noise: Noise, movement: Movement, strength: Any, margin: float, n_draws: int
    ) -> None:
        super().__init__(noise, movement)
        self.strength, self.margin, self.n_draws = strength, margin, n_draws

    def start_epoch(self, run: Run) -> None:
        if run.epoch % math.ceil(run.n_epochs / _MOST_REFRESHES):
            return
        confusion = MarginConfusion.measure(self._shares(run), run.y, run.weight, self.margin)
        self.state["top"], gradient = confusion.leading()
        slope = confusion.fails * gradient[confusion.rival, run.y]
        class_share = _class_shares(run)
        by_class = self.strength / np.where(class_share > 0, class_share, 1)
        self.state["factor"] = by_class[run.y] * slope * run.weight

    def _shares(self, run: Run) -> NDArray[np.float64]:
        """Shares of the votes. Rows that nearly sweep a few draws are spared the others."""
        every, few = np.arange(len(run.y)), min(_FEW_DRAWS, self.n_draws)
        counts = self.votes(run, every, few)
        lead = 2 * counts[every, run.y] / few - 1
        close = every[lead < max(0.85, (1 + self.margin) / 2)]
        counts[close] += self.votes(run, close, self.n_draws - few)
        return counts / counts.sum(axis=1, keepdims=True)

    def logit_gradient(self, batch: Batch, logits: Tensor, run: Run) -> Tensor:
        assert batch.y is not None
        factor = logits.new_tensor(self.state["factor"][batch.rows] / len(batch))
        if logits.ndim == 1:
            return factor * run.loss.gradient(logits - self.margin * (2 * batch.y - 1), batch.y)
        lowered = logits.sub(F.one_hot(batch.y, run.n_classes).to(logits), alpha=self.margin)
        return factor[:, None] * run.loss.gradient(lowered, batch.y)

    def record(self) -> dict[str, float]:
        return {"top_singular_value": self.state["top"]}

    def finish(self, run: Run) -> None:
        self.state.clear()  # it describes these rows only


class CertifiedReweighting(_WorstClassMethod):
    """Multiplicative weights over the classes.

    In each of a few rounds, spread over the steps after the first ``delay`` of them, a class's
    log weight grows by the share of its rows that have too few votes to certify ``radius``.
    """

    def __init__(self, noise: Noise, movement: Movement, radius: float, delay: float) -> None:
        super().__init__(noise, movement)
        self.needed, self.delay = noise.share(radius), delay

    def start(self, run: Run) -> None:
        if not self.state:
            self.state.update(rounds=0, log_weight=np.zeros(run.n_classes), failures=math.nan)
            self.state["factor"] = torch.ones(run.n_classes)

    def prepare(self, batch: Batch, run: Run) -> Batch:
        progress = (run.step / run.n_steps - self.delay) / (1 - self.delay)
        if progress >= 0 and (due := math.floor(progress * _ROUNDS) + 1 - self.state["rounds"]):
            self._reweight(run, due)
        assert batch.weight is not None
        return replace(batch, weight=batch.weight * self.state["factor"].to(batch.weight)[batch.y])

    def _reweight(self, run: Run, n_rounds: int) -> None:
        failures, class_share = self._failures(run), _class_shares(run)
        present = class_share > 0
        self.state["rounds"] += n_rounds
        self.state["log_weight"] += n_rounds * failures
        factor = np.zeros(run.n_classes)
        factor[present] = softmax(self.state["log_weight"][present]) / class_share[present]
        self.state.update(factor=torch.from_numpy(factor), failures=float(failures.max()))

    def _failures(self, run: Run) -> NDArray[np.float64]:
        """The share of each class with too few votes, on a sample of its rows."""
        order = run.rng.permutation(np.flatnonzero(run.weight))
        rows = np.concatenate(
            [order[run.y[order] == label][:_ROWS_A_CLASS] for label in range(run.n_classes)]
        )
        y, weight = run.y[rows], run.weight[rows]
        n_draws = math.ceil(2.5 / max(1 - self.needed, 0.005))  # so that two lost votes pass
        n_draws = max(n_draws, _FEW_DRAWS)
        fails = self.votes(run, rows, n_draws)[np.arange(len(rows)), y] < self.needed * n_draws
        totals = np.bincount(y, weight, minlength=run.n_classes)
        return np.bincount(y, weight * fails, run.n_classes) / np.where(totals > 0, totals, 1)

    def record(self) -> dict[str, float]:
        return {"worst_class_failures": self.state["failures"]}

    def finish(self, run: Run) -> None:
        self.state.clear()  # each fit plays its own rounds
