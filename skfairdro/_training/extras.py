"""The hooks through which fairness, noise and robustness take part in the one training loop."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import Tensor

from skfairdro._data.batch import Batch, EncodedTable
from skfairdro._utils.types import Floats

if TYPE_CHECKING:
    from skfairdro._training.state import TrainingState


class TrainingMethod:
    """Something that the engine calls at each step. Override the hooks that you need.

    Whatever must survive a checkpoint, a warm start or a call to ``partial_fit`` goes in
    ``state``, as plain values, arrays and tensors. It is restored before ``start``, so ``start``
    fills in only what is absent. Random numbers come from ``training``.
    """

    min_steps = 0
    """The fewest steps that ``max_epochs="auto"`` may give."""

    @cached_property
    def state(self) -> dict[str, Any]:
        return {}

    @property
    def key(self) -> str:
        """The name under which ``state`` is saved."""
        return type(self).__name__

    def start(self, training: "TrainingState") -> None:
        """Called once, before the first epoch."""

    def start_epoch(self, training: "TrainingState") -> None:
        """Called before each epoch."""

    def prepare(self, batch: Batch, training: "TrainingState") -> Batch:
        """The rows to train on: moved, reweighted or repeated."""
        return batch

    def logit_gradient(
        self, batch: Batch, logits: Tensor, training: "TrainingState"
    ) -> Tensor | None:
        """What to add to the gradient of the loss in the (detached) logits."""
        return None

    def weight_gradients(self, training: "TrainingState") -> Sequence[Tensor]:
        """What to add to each parameter's gradient, asked after ``logit_gradient``."""
        return ()

    def penalty(self, batch: Batch, logits: Tensor, training: "TrainingState") -> Tensor | None:
        """A differentiable term to add to the loss. Overriding this makes steps use autograd."""
        return None

    def end_epoch(self, training: "TrainingState") -> None:
        """Called after each epoch, before ``state`` goes into a checkpoint."""

    def record(self) -> dict[str, float]:
        """Figures for this epoch's row of ``history_``."""
        return {}

    def finish(self, training: "TrainingState") -> None:
        """Called once, after the last epoch."""


class Stepper(TrainingMethod):
    """A method that updates the weights itself, in place of the engine's optimizer."""

    def step(self, batch: Batch, training: "TrainingState") -> float:
        """Take one step on a batch that is not yet prepared, and return its loss."""
        raise NotImplementedError


class Host:
    """What a wrapper hands to the estimator that owns the net, to have a say in its fit."""

    scores: Callable[[Any, EncodedTable], Floats] | None = None
    """Set this if the wrapper's ``predict`` is not the net's own. ``scores(model, table)`` are
    logit-like values from which ``model._decide`` gives the wrapper's predictions."""

    def methods(self, model: Any) -> list[TrainingMethod]:
        """The wrapper's methods, once ``model`` has its encoder, classes, module and seed."""
        return []
