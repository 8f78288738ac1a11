"""How long to train, in what batches and at what rate, and what ``"auto"`` means for each."""

import math
from dataclasses import dataclass

LEARNING_RATE = 0.005
_LINEAR_RATE = 0.05  # the weights of a single layer have much further to go
_MIN_STEPS = 500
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
        n_classes: int,
        max_epochs: int | str,
        batch_size: int | str,
        learning_rate: float | str,
        min_steps: int = 0,
        linear: bool = False,
    ) -> "Schedule":
        """Resolve the ``"auto"`` values for a table of this size."""
        if isinstance(batch_size, str):
            # More classes mean finer boundaries, which take more and smaller steps.
            batch_size = 2 ** int(math.log2(max(n_rows / max(n_classes, 2) / 20, 1)))
            batch_size = min(max(batch_size, 128), 1024)
        batch_size = min(int(batch_size), n_rows)
        steps_per_epoch = math.ceil(n_rows / batch_size)
        if isinstance(max_epochs, str):
            steps = max(min_steps, _MIN_STEPS * min(max(n_classes - 1, 1), 20))
            max_epochs = min(max(math.ceil(steps / steps_per_epoch), _MIN_EPOCHS), _MAX_EPOCHS)
        if isinstance(learning_rate, str):
            learning_rate = _LINEAR_RATE if linear else LEARNING_RATE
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
