"""Training under noise, plain or against an adversary (SmoothAdv, arXiv 1906.04584)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from skfairdro._data.encoder import Batch
from skfairdro._data.movement import Movement
from skfairdro._training.extras import evaluating
from skfairdro._training.state import TrainingMethod, TrainingState
from skfairdro._utils.norms import steepest
from skfairdro.smoothing._noise import Noise

_ATTACK_DRAWS = 2
_ATTACK_STEPS = 2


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

    The first ``delay`` of the steps, as a share, are plain noisy ones.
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
