"""The worst class: its margin confusion matrix, a penalty on that matrix, and reweighting."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import softmax
from torch import Tensor
from torch.nn import functional as F

from skfairdro._data.encoder import Batch
from skfairdro._data.movement import Movement
from skfairdro._training.extras import evaluating
from skfairdro._training.state import TrainingMethod, TrainingState
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro.smoothing._noise import Noise
from skfairdro.smoothing._voters import net_voter

_ROWS_SHARING_DRAWS = 256
_FEW_DRAWS = 16
_MOST_REFRESHES = 30
_ROUNDS = 10
_ROWS_A_CLASS = 1000


@dataclass(frozen=True)
class MarginConfusion:
    """``matrix[i, j]`` is the share of class j that fails, with class i as its strongest rival.

    A row fails if its own class leads by at most the margin, in shares of the votes. The diagonal
    is zero, and each column sums to that class's margin error.
    """

    matrix: Floats
    rival: Indices
    fails: Mask

    @classmethod
    def measure(
        cls, shares: Floats, y: Indices, weight: Floats, margin: float
    ) -> "MarginConfusion":
        """From each row's shares of the votes by class, its class and its weight."""
        n_classes, every = shares.shape[1], np.arange(len(y))
        others = np.where(np.arange(n_classes) == y[:, None], -1.0, shares)
        rival = others.argmax(axis=1)
        fails = shares[every, y] <= others[every, rival] + margin
        cells = np.bincount(rival * n_classes + y, weight * fails, minlength=n_classes**2)
        totals = np.bincount(y, weight, minlength=n_classes)
        matrix = cells.reshape(n_classes, n_classes) / np.where(totals > 0, totals, 1)
        return cls(matrix, rival, fails)

    def leading(self) -> tuple[float, Floats]:
        """The top singular value and its gradient in the matrix, u v^T."""
        u, values, vt = np.linalg.svd(self.matrix)
        return float(values[0]), np.outer(np.abs(u[:, 0]), np.abs(vt[0]))

    def worst_class_bound(self) -> float:
        """sqrt(K) times the top singular value, which no column sum exceeds."""
        return math.sqrt(len(self.matrix)) * self.leading()[0]


@dataclass(eq=False)
class _WorstClassMethod(TrainingMethod):
    """A method that watches the smoothed net's votes on the training rows."""

    min_steps = 2000
    noise: Noise
    movement: Movement

    def finish(self, training: TrainingState) -> None:
        self.state.clear()  # it describes these rows only, and each fit plays its own rounds

    def votes(self, training: TrainingState, rows: Indices, n_draws: int) -> NDArray[np.int64]:
        """Votes by class of the net as it stands.

        Rows share draws only in small random sets, so that the errors of a class average out.
        """
        counts = np.zeros((len(rows), training.n_classes), dtype=np.int64)
        order = training.rng.permutation(len(rows))
        with evaluating(training.module):
            voter = net_voter(
                replace(training.net, cut=training.cut), self.movement, self.noise.sigma
            )
            for start in range(0, len(rows), _ROWS_SHARING_DRAWS):
                some = order[start : start + _ROWS_SHARING_DRAWS]
                read = voter.read(training.table[rows[some]])
                for done in range(0, n_draws, _ROWS_SHARING_DRAWS):
                    shape = min(_ROWS_SHARING_DRAWS, n_draws - done), len(self.movement.columns)
                    draws = self.noise.draw(training.rng, shape)
                    counts[some] += voter.count(read, np.arange(len(some)), draws)
        return counts


def _class_shares(training: TrainingState) -> Floats:
    return np.bincount(training.y, training.weight, minlength=training.n_classes) / len(training.y)


@dataclass(eq=False)
class EigenvaluePenalty(_WorstClassMethod):
    """Principal eigenvalue regularization (arXiv 2503.17172).

    The top singular value of the margin confusion matrix C has the gradient G = u v^T. With G
    and the failing rows held fixed between refreshes, each failing row's count in C is replaced
    by its cross-entropy with the margin taken off its own logit. ``strength`` is the penalty's
    weight: one number, or one a class.
    """

    key = "EigenvaluePenalty"
    strength: float | Floats
    margin: float
    n_draws: int

    def start_epoch(self, training: TrainingState) -> None:
        if training.epoch % math.ceil(training.n_epochs / _MOST_REFRESHES):
            return
        confusion = MarginConfusion.measure(
            self._shares(training), training.y, training.weight, self.margin
        )
        self.state["top"], gradient = confusion.leading()
        slope = confusion.fails * gradient[confusion.rival, training.y]
        class_share = _class_shares(training)
        by_class = self.strength / np.where(class_share > 0, class_share, 1)
        self.state["factor"] = by_class[training.y] * slope * training.weight

    def _shares(self, training: TrainingState) -> Floats:
        """Shares of the votes. Rows that nearly sweep a few draws are spared the others."""
        every, few = np.arange(len(training.y)), min(_FEW_DRAWS, self.n_draws)
        counts = self.votes(training, every, few)
        lead = 2 * counts[every, training.y] / few - 1
        close = every[lead < max(0.85, (1 + self.margin) / 2)]
        counts[close] += self.votes(training, close, self.n_draws - few)
        return counts / counts.sum(axis=1, keepdims=True)

    def logit_gradient(self, batch: Batch, logits: Tensor, training: TrainingState) -> Tensor:
        assert batch.y is not None
        factor = logits.new_tensor(self.state["factor"][batch.rows] / len(batch))
        if logits.ndim == 1:
            return factor * training.loss.gradient(
                logits - self.margin * (2 * batch.y - 1), batch.y
            )
        lowered = logits.sub(F.one_hot(batch.y, training.n_classes).to(logits), alpha=self.margin)
        return factor[:, None] * training.loss.gradient(lowered, batch.y)

    def record(self) -> dict[str, float]:
        return {"top_singular_value": self.state["top"]}


@dataclass(eq=False)
class CertifiedReweighting(_WorstClassMethod):
    """Multiplicative weights over the classes.

    In each of a few rounds, spread over the steps after the first ``delay`` of them, a class's
    log weight grows by the share of its rows that have too few votes to certify ``radius``.
    """

    key = "CertifiedReweighting"
    radius: float
    delay: float

    def start(self, training: TrainingState) -> None:
        if not self.state:
            self.state.update(rounds=0, log_weight=np.zeros(training.n_classes), failures=math.nan)
            self.state["factor"] = torch.ones(training.n_classes)

    def prepare(self, batch: Batch, training: TrainingState) -> Batch:
        progress = (training.step / training.n_steps - self.delay) / (1 - self.delay)
        if progress >= 0 and (due := math.floor(progress * _ROUNDS) + 1 - self.state["rounds"]):
            self._reweight(training, due)
        assert batch.weight is not None
        return replace(batch, weight=batch.weight * self.state["factor"].to(batch.weight)[batch.y])

    def _reweight(self, training: TrainingState, n_rounds: int) -> None:
        failures, class_share = self._failures(training), _class_shares(training)
        present = class_share > 0
        self.state["rounds"] += n_rounds
        self.state["log_weight"] += n_rounds * failures
        factor = np.zeros(training.n_classes)
        factor[present] = softmax(self.state["log_weight"][present]) / class_share[present]
        self.state.update(factor=torch.from_numpy(factor), failures=float(failures.max()))

    def _failures(self, training: TrainingState) -> Floats:
        """The share of each class with too few votes, on a sample of its rows."""
        order = training.rng.permutation(np.flatnonzero(training.weight))
        rows = np.concatenate(
            [
                order[training.y[order] == label][:_ROWS_A_CLASS]
                for label in range(training.n_classes)
            ]
        )
        y, weight = training.y[rows], training.weight[rows]
        needed = self.noise.share(self.radius)
        n_draws = math.ceil(2.5 / max(1 - needed, 0.005))  # so that two lost votes pass
        n_draws = max(n_draws, _FEW_DRAWS)
        fails = self.votes(training, rows, n_draws)[np.arange(len(rows)), y] < needed * n_draws
        totals = np.bincount(y, weight, minlength=training.n_classes)
        return np.bincount(y, weight * fails, training.n_classes) / np.where(totals > 0, totals, 1)

    def record(self) -> dict[str, float]:
        return {"worst_class_failures": self.state["failures"]}
