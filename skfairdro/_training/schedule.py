"""How long to train, in what batches and at what rate, and what ``"auto"`` means for each."""

import math
from dataclasses import dataclass

from skfairdro.networks._architecture import AutoSettings

_MIN_EPOCHS = 6
_MAX_EPOCHS = 200
_WARM_UP = 0.2


@dataclass(frozen=True)
class Schedule:
    """The plan of one call to ``fit``, or of one chunk of a stream."""

    n_epochs: int
    batch_size: int
    steps_per_epoch: int
    learning_rate: float
    steps_before: int | None = None  # set for a stream, whose end is not known

    @classmethod
    def plan(
        cls,
        n_rows: int,
        auto: AutoSettings,
        max_epochs: int | str,
        batch_size: int | str,
        learning_rate: float | str,
        min_steps: int = 0,
    ) -> "Schedule":
        """Resolve the ``"auto"`` values for a table of this size."""
        if isinstance(batch_size, str):
            batch_size = auto.batch_size
        batch_size = min(int(batch_size), n_rows)
        steps_per_epoch = math.ceil(n_rows / batch_size)
        if isinstance(max_epochs, str):
            steps = max(min_steps, auto.n_steps)
            max_epochs = min(max(math.ceil(steps / steps_per_epoch), _MIN_EPOCHS), _MAX_EPOCHS)
        if isinstance(learning_rate, str):
            learning_rate = auto.learning_rate
        return cls(int(max_epochs), batch_size, steps_per_epoch, float(learning_rate))

    @property
    def n_steps(self) -> int:
        return self.n_epochs * self.steps_per_epoch

    def rate_at(self, step: int) -> float:
        """One cycle: a linear rise, then a cosine fall. A stream falls as one over a root."""
        if self.steps_before is not None:
            return self.learning_rate * min(1, math.sqrt(100 / (self.steps_before + step + 1)))
        progress = (step + 0.5) / self.n_steps
        if progress < _WARM_UP:
            return self.learning_rate * (0.1 + 0.9 * progress / _WARM_UP)
        fall = (progress - _WARM_UP) / (1 - _WARM_UP)
        return self.learning_rate * (1 + math.cos(math.pi * fall)) / 2
