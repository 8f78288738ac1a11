"""The smoothing's part in the fit of a net: its own, or that of a fair estimator that it wraps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from skfairdro._data.batch import EncodedTable
from skfairdro._data.movement import Movement
from skfairdro._training.extras import Host, TrainingMethod
from skfairdro._utils.types import Floats
from skfairdro.networks import TabularNet
from skfairdro.smoothing._noise import Noise, NoiseDraws
from skfairdro.smoothing._training import AdversarialTraining, NoisyTraining
from skfairdro.smoothing._voters import net_voter
from skfairdro.smoothing._voting import VoteCounter, in_tasks
from skfairdro.smoothing._worst_class import CertifiedReweighting, EigenvaluePenalty

# A new net first learns under plain noise: the adversary and the class weights need a net that
# already tells the classes apart.
_DELAY = 0.5


@dataclass
class SmoothingHost(Host):
    """Trains under ``noise``, and scores rows as ``smoothed`` will predict them."""

    smoothed: Any
    noise: Noise

    def methods(self, model: Any) -> list[TrainingMethod]:
        settings, noise = self.smoothed, self.noise
        epochs_before = len(getattr(model, "history_", ()))
        is_new = isinstance(model.module_, TabularNet) and not epochs_before
        if is_new:
            self._standardize_noisy_columns(model.encoder_)
        movement = Movement.resolve(model.encoder_, settings.feature_scale)
        radius = noise.sigma if settings.target_radius is None else settings.target_radius
        delay = _DELAY if is_new else 0.0
        methods: list[TrainingMethod] = [NoisyTraining(noise, movement, epochs_before)]
        if settings.adversarial:
            methods = [AdversarialTraining(noise, movement, epochs_before, radius, delay)]
        if settings.class_weight == "certified":
            methods.append(CertifiedReweighting(noise, movement, radius, delay))
        if settings.eigenvalue_penalty:
            strength = settings.eigenvalue_penalty * self._emphasis(model)
            penalty = strength, settings.margin, settings.n_confusion_samples
            methods.append(EigenvaluePenalty(noise, movement, *penalty))
        return methods

    def _emphasis(self, model: Any) -> Any:
        """The user's class weights, at most 1. The penalty would otherwise cancel them."""
        given = model.class_weight
        if not isinstance(given, Mapping):
            return 1.0
        weights = np.array([given.get(label, 1) for label in model.classes_.tolist()])
        return weights / weights.max()

    def _standardize_noisy_columns(self, encoder: Any) -> None:
        """Scale each column by its spread with the noise, which may dwarf its own."""
        movement = Movement.resolve(encoder, self.smoothed.feature_scale)
        spread = np.hypot(encoder.std[movement.columns], self.noise.sigma * movement.scale)
        encoder.scale[movement.columns] = np.maximum(encoder.scale[movement.columns], spread)

    def scores(self, model: Any, table: EncodedTable) -> Floats:  # type: ignore[override]
        """Logit-like values from which ``model._decide`` gives the smoothed predictions."""
        settings, n_classes = self.smoothed, len(model.classes_)
        movement = Movement.resolve(model.encoder_, settings.feature_scale)
        voter = net_voter(
            model.module_, model.encoder_, movement, self.noise.sigma, n_classes, model._cut
        )
        noise_draws = NoiseDraws(self.noise, len(movement.columns), settings.seed_)
        shared = {"n_draws": settings.n_samples, "n_jobs": settings.n_jobs}
        if n_classes == 2:
            kept = settings.n_samples
            return in_tasks(
                voter.deciding_logit, table, noise_draws=noise_draws, kept_a_row=kept, **shared
            )
        counts = in_tasks(VoteCounter(voter, noise_draws).counts, table, **shared)
        return np.log((counts + 0.5) / settings.n_samples)
