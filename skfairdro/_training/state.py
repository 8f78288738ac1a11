"""The state of a training run, and the hooks through which methods read and change it."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skfairdro._data.encoder import Batch, EncodedTable
from skfairdro._models.modules import tensor_options
from skfairdro._models.net import FittedNet
from skfairdro._training.losses import Loss
from skfairdro._training.optimizer import AdamW, OptimizerChoice, Schedule
from skfairdro._utils.types import Array, Floats, Indices

# On fewer rows than this the priors grow no further, or they would flatten the net.
_FEW_ROWS = 600


class TrainingMethod:
    """Something that the loop calls at each step. Override the hooks that you need.

    Whatever must survive a checkpoint, a warm start or a call to ``partial_fit`` goes in
    ``state``, as plain values, arrays and tensors. It is restored before ``start``, so ``start``
    fills in only what is absent. Random numbers come from ``training``.
    """

    min_steps = 0
    """The fewest steps that ``max_epochs="auto"`` may give."""

    key = ""
    """The name under which ``state`` is saved. It is part of the format of saved models."""

    @cached_property
    def state(self) -> dict[str, Any]:
        return {}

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

    def member_weights(
        self, batch: Batch, logits: Tensor, training: "TrainingState"
    ) -> Tensor | None:
        """A factor on the loss by member and row, given the logits of each member."""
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

    plain_rate: tuple[str, float] | None = None
    """The parameter that sizes its steps, with its value, unless they are the optimizer's."""

    def step(self, batch: Batch, training: "TrainingState") -> tuple[Tensor, Tensor]:
        """Take one step on a batch that is not yet prepared. Returns its loss and its logits."""
        raise NotImplementedError


class TrainingState:
    """The state of training.

    ``y`` holds class indices (or standardised targets), ``weight`` each row's weight in the loss
    with a mean of one, and ``cut`` the logit above which a binary net decides for class 1.

    ``people`` has the person of each row, if one may have several. With ``left_out``, each row
    teaches nothing to the member that it names there, whose logits in the last step are then
    ``left_out_logits``.

    With ``has_callbacks``, ``parameters`` includes the frozen ones, since any may be unfrozen.
    """

    def __init__(
        self,
        net: FittedNet,
        table: EncodedTable,
        y: Array,
        weight: Floats,
        *,
        loss: Loss,
        methods: Sequence[TrainingMethod],
        schedule: Schedule,
        optimizer: OptimizerChoice,
        shrinkage: float,
        rows_seen: int,
        people: Indices | None = None,
        left_out: Indices | None = None,
        has_callbacks: bool = False,
    ) -> None:
        self.people, self.left_out = people, left_out
        self.left_out_logits: Floats | None = None
        self.net, self.module, self.architecture = net, net.module, net.architecture
        self.n_classes, self.cut = net.n_classes, net.cut
        self.table, self.weight = table, weight / weight.mean()
        self.y = y if net.n_classes else np.asarray(net.link.standardised(y), y.dtype)
        self.loss, self.methods = loss, methods
        self.schedule, self.n_epochs, self.n_steps = schedule, schedule.n_epochs, schedule.n_steps
        named: dict[str, Tensor] = {
            name: p
            for name, p in self.module.named_parameters()
            if p.numel() and (p.requires_grad or (has_callbacks and p.is_floating_point()))
        }
        self.parameters, self.choice = list(named.values()), optimizer
        self.optimizer = optimizer.build(named, schedule.learning_rate)
        groups = self.optimizer.param_groups
        self._first_settings = [(group["lr"], group.get("weight_decay", 0)) for group in groups]
        self.shared = has_callbacks or not optimizer.is_default  # others may write the weights
        self._storage = [p.data for p in self.parameters] if self.shared else []
        # The loop sets these: the rows that are not held out, whether a callback sets the rate,
        # and how to show a stepper's gradients to the callbacks, if any of them looks.
        self.rows, self.scheduled = np.arange(len(table)), False
        self.show_gradients: Callable[[], None] | None = None
        self.stepper = next((m for m in methods if isinstance(m, Stepper)), None)
        self.generator = torch.Generator()
        self.go_to_epoch(0)
        self._options = tensor_options(self.module)
        self._project = self.architecture.projection()
        self._several = self.architecture.n_members > 1
        self._shrinkage, self._restraint = shrinkage / max(rows_seen, _FEW_ROWS), math.nan
        self.restrain(1.0)
        self._normalises = any("BatchNorm" in type(m).__name__ for m in self.module.modules())
        closed_form = all(type(m).penalty is TrainingMethod.penalty for m in methods)
        moved = any(type(m).prepare is not TrainingMethod.prepare for m in methods)
        self._sparse = self.architecture.reads_sparse and table.stays_sparse
        self._sparse &= closed_form and not moved
        unmoved = None if moved else table
        self._backprop = self.architecture.gradients(unmoved) if closed_form else None

    def set_mode(self, train: bool) -> None:
        """Switch dropout and batch statistics. A net with hand-derived passes has neither."""
        if self._backprop is None or self.shared:
            self.module.train(train)

    def follow_schedule(self) -> None:
        """Set this step's rates, each in proportion to its first, unless a callback does."""
        if not self.scheduled:
            rate, peak = self.schedule.rate_at(self.step), self.schedule.learning_rate
            for group, first in zip(
                self.optimizer.param_groups, self._first_settings, strict=False
            ):
                group["lr"] = rate * (first[0] / peak)

    def scale_decay(self, factor: float) -> None:
        """Set AdamW's weight decay to ``factor`` times the first one. Other kinds are left."""
        if isinstance(self.optimizer, AdamW | torch.optim.AdamW):
            for group, first in zip(
                self.optimizer.param_groups, self._first_settings, strict=False
            ):
                group["weight_decay"] = factor * first[1]

    def project(self) -> None:
        """Restore the signs that the weights need, whoever has changed them.

        Weights that were assigned, as in ``p.data = ...``, first return to their old storage, which
        the projection, the solvers and the hand-derived passes all read.
        """
        for parameter, stored in zip(self.parameters, self._storage, strict=False):
            if parameter.data_ptr() != stored.data_ptr():
                parameter.data = stored.copy_(parameter.data)
        self._project()

    def gradients_of(self, value: Tensor, upstream: Tensor | None = None) -> list[Tensor]:
        """The gradient in each of ``parameters``, which is zero in a frozen one."""
        free = [p for p in self.parameters if p.requires_grad] if value.requires_grad else []
        options: Any = {"retain_graph": True, "materialize_grads": True}
        found = iter(torch.autograd.grad(value, free, upstream, **options) if free else ())
        return [
            next(found).detach() if free and p.requires_grad else torch.zeros_like(p)
            for p in self.parameters
        ]

    def restrain(self, restraint: float) -> None:
        """Set ``priors`` to those that the architecture gives at this ``restraint``."""
        if restraint != self._restraint:
            priors = self.architecture.priors(self.table.encoder, restraint)
            self.priors = [
                (weights, weights.new_tensor(prior * self._shrinkage))
                for weights, prior in (priors if self._shrinkage else [])
            ]
        self._restraint = restraint

    def go_to_epoch(self, epoch: int) -> None:
        """Start the epoch's own random streams, so that a resumed run draws the same."""
        self.epoch, self.step = epoch, epoch * self.schedule.steps_per_epoch
        self.rng = np.random.default_rng([self.net.seed, epoch, self.schedule.steps_before or 0])
        self.generator.manual_seed(int(self.rng.integers(2**63)))

    def batch(self, rows: Any) -> Batch:
        """The given rows as they are in the table, with labels and weights."""
        batch = self.table.batch(rows, keep_sparse=self._sparse, **self._options)
        y = torch.from_numpy(self.y[batch.rows])
        batch.y = y.to(**self._options) if y.is_floating_point() else y.to(batch.codes)
        batch.weight = torch.from_numpy(self.weight[batch.rows]).to(**self._options)
        return batch

    def batches(self, rows: Indices) -> Iterator[Batch]:
        """``rows`` in that order, in batches of nearly equal size, encoded many at a time."""
        n_batches = math.ceil(len(rows) / self.schedule.batch_size)
        edges = (np.arange(n_batches + 1) * len(rows) // n_batches).tolist()
        if self._sparse:
            yield from (self.batch(rows[start:stop]) for start, stop in pairwise(edges))
            return
        at_once = max(1, self.table.rows_at_once(32_768) // self.schedule.batch_size)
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
        return self.architecture.forward(batch)

    def losses(self, batch: Batch, logits: Tensor) -> Tensor:
        """The unweighted loss of each row."""
        assert batch.y is not None
        return self.loss.rows(logits, batch.y)

    def mean_loss(self, batch: Batch, logits: Tensor) -> Tensor:
        assert batch.weight is not None
        return self.losses(batch, logits).dot(batch.weight) / len(batch)

    def backward(self, batch: Batch) -> Tensor:
        """Set the gradients of the objective on a prepared batch, and return its logits."""
        if self._backprop is not None:
            logits = self._backprop.forward(batch)
            each = self._backprop.each_member if self._several else None
            self._backprop.backward(batch, self._logit_gradient(batch, logits, each))
        else:
            self.module.zero_grad()
            logits, loss = self._traced_loss(batch)
            if (objective := loss + self._method_terms(batch, logits)).requires_grad:
                objective.backward()
            logits = logits.detach()
        if shrunk := [(p.grad, p.data, prior) for p, prior in self.priors if p.grad is not None]:
            gradients, weights, priors = zip(*shrunk, strict=True)
            torch._foreach_addcmul_(gradients, weights, priors, 2)
        for method in self.methods:
            for parameter, extra in zip(
                self.parameters, method.weight_gradients(self), strict=False
            ):
                if parameter.grad is not None:
                    parameter.grad.add_(extra)
        return logits

    def _traced_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The logits, and a value whose gradient is that of the loss."""
        if not self._several:
            logits = self.logits(batch)
            return logits, self.mean_loss(batch, logits)
        each = self.architecture.each_member(batch)
        if self.left_out is not None:
            each = each.detach().lerp(each, self._learners(batch, each.detach()))
        return each.mean(0), (each * self._member_gradient(batch, each.detach())).sum()

    def _logit_gradient(self, batch: Batch, logits: Tensor, each: Tensor | None) -> Tensor:
        """The objective's gradient in the logits, or in those of ``each`` member."""
        assert batch.y is not None and batch.weight is not None
        if each is None:
            weight = batch.weight / len(batch)
            gradient = self.loss.gradient(logits, batch.y)
            gradient = gradient * (weight if logits.ndim == 1 else weight[:, None])
        else:
            gradient = self._member_gradient(batch, each)
        learners = None if each is None or self.left_out is None else self._learners(batch, each)
        for method in self.methods:
            if (extra := method.logit_gradient(batch, logits, self)) is not None:
                gradient.add_(extra, alpha=1 if each is None else 1 / len(each))
        return gradient if learners is None else gradient.mul_(learners)

    def _learners(self, batch: Batch, each: Tensor) -> Tensor:
        """1 where a member learns a row, to broadcast to ``each``. Notes the others' logits."""
        assert self.left_out is not None
        member = self.left_out.take(batch.rows)
        self.left_out_logits = each.cpu().numpy()[member, np.arange(len(member))]
        learns = torch.from_numpy(member != np.arange(len(each))[:, None]).to(each)
        return learns if each.ndim == 2 else learns[..., None]

    def _member_gradient(self, batch: Batch, each: Tensor) -> Tensor:
        """The gradient of the mean of the members' own losses, which keeps them different."""
        assert batch.y is not None and batch.weight is not None
        weight = batch.weight / (len(batch) * len(each))
        for method in self.methods:
            if (factor := method.member_weights(batch, each, self)) is not None:
                weight = weight * factor
        gradient = self.loss.gradient(each.flatten(0, 1), torch.cat([batch.y] * len(each)))
        return gradient.view_as(each) * (weight if each.ndim == 2 else weight[..., None])

    def _method_terms(self, batch: Batch, logits: Tensor) -> Tensor | float:
        total: Tensor | float = 0.0
        for method in self.methods:
            if (penalty := method.penalty(batch, logits, self)) is not None:
                total = total + penalty
            if (extra := method.logit_gradient(batch, logits.detach(), self)) is not None:
                total = total + (extra * (logits - logits.detach())).sum()
        return total
