"""One training run: its rows, its objective and its steps, as the training methods see them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from skfairdro._data.batch import Batch, EncodedTable
from skfairdro._models.forward import forward, is_linear, tensor_options
from skfairdro._training.extras import Stepper, TrainingMethod
from skfairdro._training.losses import Loss
from skfairdro._training.schedule import Schedule
from skfairdro._utils.types import Floats, Indices
from skfairdro.networks import TabularNet
from skfairdro.networks._backprop import Backprop

# Gaussian priors: each adds (its value) x (sum of squared weights) / rows to the mean loss.
_LEVEL_PRIOR = 15.0
# More columns give more ways to memorise, so the prior on other weights grows with them.
_PRIOR_PER_COLUMN = 0.3
_MAX_WEIGHT_PRIOR = 5.0
# A linear model has no later layers to scale shrunken weights up again.
_LINEAR_PRIOR = 1.0
# On fewer rows than this the priors grow no further, or they would flatten the net.
_FEW_ROWS = 600


class TrainingState:
    """The state of training.

    ``y`` holds class indices (or regression targets), ``weight`` each row's weight in the loss
    with a mean of one, and ``cut`` the logit above which a binary net decides for class 1.
    """

    optimizer: torch.optim.Optimizer

    def __init__(
        self,
        module: nn.Module,
        table: EncodedTable,
        y: NDArray[Any],
        weight: Floats,
        *,
        n_classes: int,
        loss: Loss,
        methods: Sequence[TrainingMethod],
        schedule: Schedule,
        shrinkage: float,
        rows_seen: int,
        seed: int,
        cut: float = 0.0,
    ) -> None:
        self.module, self.table, self.y, self.weight = module, table, y, weight / weight.mean()
        self.n_classes, self.loss, self.methods, self.cut = n_classes, loss, methods, cut
        self.schedule, self.seed = schedule, seed
        self.n_epochs, self.n_steps = schedule.n_epochs, schedule.n_steps
        self.batch_size = schedule.batch_size
        self.parameters: list[Tensor] = [
            p for p in module.parameters() if p.requires_grad and p.numel()
        ]
        self.stepper = next((m for m in methods if isinstance(m, Stepper)), None)
        self.generator = torch.Generator()
        self.go_to_epoch(0)
        self._options = tensor_options(module)
        self.priors = _priors(module, table, shrinkage / max(rows_seen, _FEW_ROWS))
        self._normalises = any("BatchNorm" in type(m).__name__ for m in module.modules())
        closed_form = all(type(m).penalty is TrainingMethod.penalty for m in methods)
        by_hand = closed_form and Backprop.supports(module)
        self._backprop = Backprop(module) if by_hand and isinstance(module, TabularNet) else None

    def go_to_epoch(self, epoch: int) -> None:
        """Start the epoch's own random streams, so that a resumed run draws the same."""
        self.epoch, self.step = epoch, epoch * self.schedule.steps_per_epoch
        self.rng = np.random.default_rng([self.seed, epoch, self.schedule.steps_before or 0])
        self.generator.manual_seed(int(self.rng.integers(2**63)))

    def batch(self, rows: Any) -> Batch:
        """The given rows as they are in the table, with labels and weights."""
        batch = self.table.batch(rows, **self._options)
        y = torch.from_numpy(self.y[batch.rows])
        batch.y = y.to(**self._options) if y.is_floating_point() else y.to(batch.codes)
        batch.weight = torch.from_numpy(self.weight[batch.rows]).to(**self._options)
        return batch

    def batches(self, rows: Indices) -> Iterator[Batch]:
        """``rows`` in that order, in batches of nearly equal size, encoded many at a time."""
        n_batches = math.ceil(len(rows) / self.batch_size)
        edges = (np.arange(n_batches + 1) * len(rows) // n_batches).tolist()
        at_once = max(1, self.table.rows_at_once(32_768) // self.batch_size)
        for first in range(0, n_batches, at_once):
            inner = edges[first : first + at_once + 1]
            block = self.batch(rows[inner[0] : inner[-1]])
            for batch in block.split(np.diff(inner).tolist()):
                # Batch normalisation cannot take the variance of one row.
                yield batch.repeat(2) if self._normalises and len(batch) == 1 else batch

    def prepare(self, batch: Batch) -> Batch:
        """``batch`` after every method has moved or reweighted it."""
        for method in self.methods:
            batch = method.prepare(batch, self)
        return batch

    def logits(self, batch: Batch) -> Tensor:
        return forward(self.module, batch)

    def losses(self, batch: Batch, logits: Tensor) -> Tensor:
        """The unweighted loss of each row."""
        assert batch.y is not None
        return self.loss.rows(logits, batch.y)

    def mean_loss(self, batch: Batch, logits: Tensor) -> Tensor:
        assert batch.weight is not None
        return self.losses(batch, logits).dot(batch.weight) / len(batch)

    @property
    def by_hand(self) -> bool:
        """Whether ``backward`` does without autograd."""
        return self._backprop is not None

    def backward(self, batch: Batch) -> Tensor:
        """Set the gradients of the objective on a prepared batch, and return its logits."""
        if self._backprop is None:
            self.module.zero_grad()
            logits = self.logits(batch)
            (self.mean_loss(batch, logits) + self._method_terms(batch, logits)).backward()
            logits = logits.detach()
        else:
            logits = self._backprop.forward(batch)
            self._backprop.backward(batch, self._logit_gradient(batch, logits))
        for parameter, prior in self.priors:
            if (gradient := parameter.grad) is not None:
                gradient.addcmul_(parameter.detach(), prior, value=2)
        for parameter, extra in self._weight_gradients():
            if parameter.grad is not None:
                parameter.grad.add_(extra)
        return logits

    def _weight_gradients(self) -> Iterator[tuple[Tensor, Tensor]]:
        for method in self.methods:
            yield from zip(self.parameters, method.weight_gradients(self), strict=False)

    def _logit_gradient(self, batch: Batch, logits: Tensor) -> Tensor:
        assert batch.y is not None and batch.weight is not None
        weight = batch.weight / len(batch)
        gradient = self.loss.gradient(logits, batch.y)
        gradient = gradient * (weight if logits.ndim == 1 else weight[:, None])
        for method in self.methods:
            if (extra := method.logit_gradient(batch, logits, self)) is not None:
                gradient += extra
        return gradient

    def _method_terms(self, batch: Batch, logits: Tensor) -> Tensor | float:
        total: Tensor | float = 0.0
        for method in self.methods:
            if (penalty := method.penalty(batch, logits, self)) is not None:
                total = total + penalty
            if (extra := method.logit_gradient(batch, logits.detach(), self)) is not None:
                total = total + (extra * (logits - logits.detach())).sum()
        return total


def _priors(
    module: nn.Module, table: EncodedTable, shrinkage: float
) -> list[tuple[Tensor, Tensor]]:
    """The weights of a built-in net that are shrunk, each with its factor in the loss."""
    if not shrinkage or not isinstance(module, TabularNet):
        return []
    encoder = table.encoder
    indicators = np.append(encoder.binary, np.ones(len(encoder.flagged), dtype=bool))
    n_columns = len(encoder.numeric) + len(encoder.categorical)
    other = min(_PRIOR_PER_COLUMN * n_columns, _MAX_WEIGHT_PRIOR) / module.spec["n_outputs"]
    level = _LINEAR_PRIOR if is_linear(module) else _LEVEL_PRIOR
    other = min(other, level)
    priors: list[tuple[Tensor, Tensor]] = []
    for name, parameter in module.named_parameters():
        if parameter.ndim < 2 or not parameter.numel():
            continue
        prior: Any = level if name == "stem.levels" else other
        if name == "stem.linear.weight":
            prior = np.where(indicators, level, other)
        priors.append((parameter, parameter.new_tensor(prior * shrinkage)))
    return priors
