"""The user's cut-off: a threshold on the favourable class's probability, or a selection rate."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logit
from torch import Tensor

from skfairdro._data.encoder import Batch
from skfairdro._training.state import TrainingMethod, TrainingState
from skfairdro._utils.refusals import refuse
from skfairdro._utils.types import Floats

# Logits closer than this count as tied, so that rounding cannot take one across the cut.
_TIE = 1e-9


@dataclass(frozen=True)
class Cutoff:
    """Where to cut the logit of class 1. ``positive`` is the favourable class's index."""

    threshold: float
    selection_rate: float | None
    positive: int | None

    @classmethod
    def checked(
        cls, threshold: float, selection_rate: float | None, n_classes: int, positive: int | None
    ) -> "Cutoff":
        """The cut-off that the parameters ask for; ``positive`` is None for many classes."""
        if selection_rate is not None and threshold != 0.5:
            refuse("threshold", "selection_rate")
        if positive is not None:
            return cls(float(threshold), selection_rate, positive)
        if selection_rate is not None or threshold != 0.5:
            raise ValueError(
                f"{'threshold' if selection_rate is None else 'selection_rate'} applies to two "
                f"classes only, and there are {n_classes}. Leave it at its default."
            )
        return cls(0.5, None, None)

    @property
    def floating(self) -> bool:
        return self.selection_rate is not None

    @property
    def _sign(self) -> int:
        return -1 if self.positive == 0 else 1

    @property
    def fixed_cut(self) -> float:
        return self._sign * float(logit(self.threshold)) + 0.0

    def at(self, cut: float) -> "Cutoff":
        """The threshold whose ``fixed_cut`` is ``cut``."""
        return replace(self, threshold=float(expit(self._sign * cut).round(15)))

    def cut(self, logits: Floats, weight: Floats) -> float:
        """The cut for these rows. A selection rate is met as nearly as tied scores allow."""
        if self.selection_rate is None:
            return self.fixed_cut
        scores = self._sign * logits.astype(np.float64)
        order = np.argsort(-scores)
        scores, selected = scores[order], weight[order].cumsum()
        breaks = np.flatnonzero(scores[:-1] - scores[1:] > _TIE)
        if not len(breaks):
            return self._sign * float(scores[0] + 1)
        last = breaks[np.abs(selected[breaks] - self.selection_rate * selected[-1]).argmin()]
        return self._sign * float(scores[last] + scores[last + 1]) / 2

    def as_threshold(self, cut: float) -> float:
        """The probability of the favourable class at ``cut``."""
        return float(expit(self._sign * cut)) if self.floating else self.threshold


class FloatingCut(TrainingMethod):
    """Keeps ``training.cut`` at the selection rate while the logits change."""

    key = "FloatingCut"

    def __init__(self, cutoff: Cutoff, weight: Floats) -> None:
        self._cutoff, self._weight = cutoff, weight

    def start(self, training: TrainingState) -> None:
        training.cut = self.state.setdefault("cut", training.cut)

    def logit_gradient(self, batch: Batch, logits: Tensor, training: TrainingState) -> None:
        cut = self._cutoff.cut(logits.cpu().numpy(), self._weight[batch.rows])
        training.cut = self.state["cut"] = training.cut + min(1, len(batch) / 1024) * (
            cut - training.cut
        )
