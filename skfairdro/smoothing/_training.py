"""Training under noise: plain, against an adversary, or for the worst class."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor
from torch.nn import functional as F

from skfairdro._data.containers import slices
from skfairdro._data.encoder import Batch
from skfairdro._data.movement import Movement
from skfairdro._models.modules import evaluating
from skfairdro._training.state import TrainingMethod, TrainingState
from skfairdro._utils.norms import steepest
from skfairdro._utils.types import Floats, Indices
from skfairdro.smoothing._noise import Noise
from skfairdro.smoothing._statistics import MarginConfusion
from skfairdro.smoothing._voters import net_voter
from skfairdro.smoothing._voting import Counts

_ATTACK_DRAWS = 2
_ATTACK_STEPS = 2
_ROWS_SHARING_DRAWS = 256
_FEW_DRAWS = 16
_MOST_REFRESHES = 30
_ROUNDS = 10
_ROWS_A_CLASS = 1000


@dataclass(eq=False)
class NoisyTraining(TrainingMethod):
    """Adds fresh noise to every row of every batch."""

    min_steps = 800
    noise: Noise
    movement: Movement
    epochs_before: int

    def start_epoch(self, training: TrainingState) -> None:
        """Keep a warm start from drawing the noise of the fit before it again."""
        training.generator.manual_seed(training.generator.initial_seed() + self.epochs_before)

    def prepare(self, batch: Batch, training: TrainingState) -> Batch:
        shape = len(batch), len(self.movement.columns)
        return self.movement.apply(batch, self.noise.draw_tensor(training.generator, shape))


@dataclass(eq=False)
class AdversarialTraining(NoisyTraining):
    """Moves each row within ``radius`` to where the smoothed net is worst, then adds noise.

    This is SmoothAdv (arXiv 1906.04584). The first ``delay`` of the steps, as a share, are plain
    noisy ones.
    """

    radius: float
    delay: float

    def prepare(self, batch: Batch, training: TrainingState) -> Batch:
        if training.step < self.delay * training.n_steps:
            return super().prepare(batch, training)
        noisy = super().prepare(batch.repeat(_ATTACK_DRAWS), training)
        with evaluating(training.module), torch.enable_grad():
            delta = self.attack(noisy, training)
        return self.movement.apply(noisy, delta.repeat(_ATTACK_DRAWS, 1))

    def attack(self, noisy: Batch, training: TrainingState) -> Tensor:
        """One move a row that lowers its class's mean probability over the row's noisy copies."""
        delta = noisy.numeric.new_zeros(len(noisy) // _ATTACK_DRAWS, len(self.movement.columns))
        for _ in range(_ATTACK_STEPS):
            delta.requires_grad_()
            moved = self.movement.apply(noisy, delta.repeat(_ATTACK_DRAWS, 1))
            losses = training.losses(moved, training.logits(moved))
            log_probability = -losses.view(_ATTACK_DRAWS, -1)
            (gradient,) = torch.autograd.grad(-log_probability.logsumexp(dim=0).sum(), delta)
            delta = delta.detach() + self.radius * steepest(gradient, self.noise.norm)
            delta = delta.renorm(self.noise.norm, 0, self.radius)
        return delta


@dataclass(eq=False)
class _WorstClassMethod(TrainingMethod):
    """A method that watches the smoothed net's votes on the training rows."""

    min_steps = 2000
    noise: Noise
    movement: Movement

    def finish(self, training: TrainingState) -> None:
        self.state.clear()  # it describes these rows only, and each fit plays its own rounds

    def votes(self, training: TrainingState, rows: Indices, n_draws: int) -> Counts:
        """Votes by class of the net as it stands.

        Rows share draws only in small random sets, so that the errors of a class average out.
        """
        counts = np.zeros((len(rows), training.n_classes), dtype=np.int64)
        order = training.rng.permutation(len(rows))
        with evaluating(training.module):
            net = replace(training.net, cut=training.cut)
            voter = net_voter(net, self.movement, self.noise.sigma)
            for part in slices(len(rows), _ROWS_SHARING_DRAWS):
                some = order[part]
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
        by_class = (order[training.y[order] == label] for label in range(training.n_classes))
        rows = np.concatenate([each[:_ROWS_A_CLASS] for each in by_class])
        y, weight = training.y[rows], training.weight[rows]
        needed = self.noise.share(self.radius)
        n_draws = math.ceil(2.5 / max(1 - needed, 0.005))  # so that two lost votes pass
        n_draws = max(n_draws, _FEW_DRAWS)
        fails = self.votes(training, rows, n_draws)[np.arange(len(rows)), y] < needed * n_draws
        totals = np.bincount(y, weight, minlength=training.n_classes)
        return np.bincount(y, weight * fails, training.n_classes) / np.where(totals > 0, totals, 1)

    def record(self) -> dict[str, float]:
        return {"worst_class_failures": self.state["failures"]}
