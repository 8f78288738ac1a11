"""The smoothing's part in the fit of a net: its own, or that of a fair estimator that it wraps."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skfairdro._data.encoder import ColumnEncoder, EncodedTable
from skfairdro._data.movement import Movement
from skfairdro._estimator.usefulness import large_moves
from skfairdro._models.net import FittedNet
from skfairdro._training.extras import TrainingExtras
from skfairdro._training.state import TrainingMethod
from skfairdro._utils.types import Floats, Indices
from skfairdro.smoothing._noise import NOISES, Noise, NoiseDraws
from skfairdro.smoothing._training import AdversarialTraining, NoisyTraining
from skfairdro.smoothing._voters import NetVoter, net_voter
from skfairdro.smoothing._voting import VoteCounter, in_tasks
from skfairdro.smoothing._worst_class import CertifiedReweighting, EigenvaluePenalty

# A new net first learns under plain noise: the adversary and the class weights need a net that
# already tells the classes apart.
_DELAY = 0.5


@dataclass(frozen=True)
class SmoothingExtras:
    """Trains under noise, and decides rows as the smoothed classifier will.

    ``settings`` are that classifier's parameters, and ``class_weight`` is that of the net's owner.
    """

    settings: Mapping[str, Any]
    seed: int
    class_weight: Any = None

    def extras(self) -> TrainingExtras:
        lifts = self.settings["eigenvalue_penalty"] or self.settings["class_weight"] is not None
        return TrainingExtras(
            self.methods, self.rescale, self, self.causes, bool(lifts), robust=True
        )

    def causes(self, encoder: ColumnEncoder) -> list[str]:
        return large_moves(self._movement(encoder), encoder, self._noise.sigma, "sigma")

    @property
    def _noise(self) -> Noise:
        return NOISES[self.settings["noise"]](float(self.settings["sigma"]))

    def _movement(self, encoder: ColumnEncoder) -> Movement:
        return Movement.resolve(encoder, self.settings["feature_scale"])

    def rescale(self, encoder: ColumnEncoder) -> ColumnEncoder:
        """Scale each column by its spread with the noise, which may dwarf its own."""
        movement, scale = self._movement(encoder), encoder.scale.copy()
        spread = np.hypot(encoder.std[movement.columns], self._noise.sigma * movement.scale)
        scale[movement.columns] = np.maximum(scale[movement.columns], spread)
        return replace(encoder, scale=scale)

    def methods(self, net: FittedNet, epochs_before: int) -> list[TrainingMethod]:
        settings, noise, movement = self.settings, self._noise, self._movement(net.encoder)
        radius = settings["target_radius"] or noise.sigma
        delay = _DELAY if net.architecture.built_in and not epochs_before else 0.0
        methods: list[TrainingMethod] = [NoisyTraining(noise, movement, epochs_before)]
        if settings["adversarial"]:
            methods = [AdversarialTraining(noise, movement, epochs_before, radius, delay)]
        if settings["class_weight"] == "certified":
            methods.append(CertifiedReweighting(noise, movement, radius, delay))
        if strength := settings["eigenvalue_penalty"]:
            # At most 1 for each class. The penalty would otherwise cancel the user's weights.
            if isinstance(self.class_weight, Mapping):
                weights = np.array([self.class_weight.get(c, 1) for c in net.labels])
                strength = strength * (weights / weights.max())
            penalty = strength, settings["margin"], settings["n_confusion_samples"]
            methods.append(EigenvaluePenalty(noise, movement, *penalty))
        return methods

    def _voting(self, net: FittedNet) -> tuple[NetVoter, NoiseDraws, dict[str, Any]]:
        movement = self._movement(net.encoder)
        shared = {"n_draws": self.settings["n_samples"], "n_jobs": self.settings["n_jobs"]}
        draws = NoiseDraws(self._noise, len(movement.columns), self.seed)
        return net_voter(net, movement, self._noise.sigma), draws, shared

    def decide(self, net: FittedNet, table: EncodedTable) -> Indices:
        voter, draws, shared = self._voting(net)
        return in_tasks(VoteCounter(voter, draws).plurality, table, **shared)

    def scores(self, net: FittedNet, table: EncodedTable) -> Floats:
        voter, draws, shared = self._voting(net)
        n_draws = shared["n_draws"]
        if net.n_classes == 2:
            return in_tasks(
                voter.deciding_logit, table, noise_draws=draws, kept_a_row=n_draws, **shared
            )
        return np.log((in_tasks(VoteCounter(voter, draws).counts, table, **shared) + 0.5) / n_draws)
