"""A network under fairness constraints, as the problem that solvers see."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from skfairdro._data.encoder import Batch
from skfairdro._models.modules import evaluating
from skfairdro._training.state import TrainingState
from skfairdro._utils.refusals import refuse
from skfairdro._utils.types import Floats, Indices
from skfairdro.fairness.solvers._surrogate import Surrogate

# Both keep steps stable on the rarest levels, which are seldom seen and strongly shrunk.
_EXTRA_ROWS = 64
_RAREST = 1 / 256
_PRIOR_ROOM = 8  # a unit is at most one over the root of this times its prior, which may grow


class NetworkProblem:
    """A ``Problem`` on a run's module.

    Solvers see the weights in the units of ``_weight_units``. ``running`` holds the moving averages
    of the surrogates. ``infeasible`` says of each sample whether it violated a constraint.
    """

    def __init__(
        self,
        training: TrainingState,
        surrogates: Sequence[Surrogate],
        running: Sequence[Floats],
        anneal: bool,
    ) -> None:
        self._training, self._anneal = training, anneal
        self._surrogates, self._running = surrogates, running
        self._values = [parameter.detach() for parameter in training.parameters]
        self._units = _weight_units(training)
        # A flat tensor written to the buffer can be read in the shapes of the parameters.
        self._buffer = torch.empty_like(self._units)
        parts = self._buffer.split([value.numel() for value in self._values])
        self._parts = [part.view_as(value) for part, value in zip(parts, self._values, strict=True)]
        self.n_constraints = sum(len(surrogate.keys) for surrogate in surrogates)
        self._backprop = training.architecture.gradients(training.table)
        self.infeasible: list[bool] = []
        self.descended = False
        self._follow_run()

    @property
    def weights(self) -> Tensor:
        torch._foreach_copy_(self._parts, self._values)
        return self._buffer / self._units

    @weights.setter
    def weights(self, weights: Tensor) -> None:
        torch.mul(weights.to(self._units), self._units, out=self._buffer)
        for parameter, part in zip(self._training.parameters, self._parts, strict=True):
            if parameter.requires_grad:
                parameter.data.copy_(part)

    def begin_step(self, batch: Batch) -> None:
        """Take the batch on which the next gradient of the objective is computed."""
        self._batch: Batch | None = batch
        self._follow_run()

    def end_step(self) -> tuple[Tensor, Tensor]:
        """The loss and the logits of the step's batch, also if the solver had no use for it."""
        if self._batch is None:
            return self._outcome
        with torch.no_grad():
            logits = self._training.logits(self._batch)
            return self._training.mean_loss(self._batch, logits), logits

    def violations(self) -> Floats:
        return self._constraints(1)[0] if self.n_constraints else np.zeros(0)

    def gradient(
        self, weigh: Callable[[Floats], Floats] | None = None, *, objective: bool = True
    ) -> Tensor:
        total = self._objective(1) if objective else torch.zeros_like(self._units)
        if weigh is not None and self.n_constraints:
            values, pullback = self._constraints(1)
            if (multipliers := weigh(values)).any():
                total += pullback(multipliers)
        return total

    def linearize(self, scale: int, chosen: Indices) -> tuple[Floats, Floats, Floats]:
        gradient = self._objective(scale).cpu().double().numpy()
        jacobian = np.empty((len(chosen), len(gradient)))
        if not len(chosen):
            return gradient, np.zeros(0), jacobian
        values, pullback = self._constraints(scale)
        for row, index in zip(jacobian, chosen, strict=True):
            row[:] = pullback(np.eye(1, len(values), index)[0]).cpu().numpy()
        return gradient, values[chosen], jacobian

    def descend(self, gradient: Tensor, size: float | None) -> None:
        training, self.descended = self._training, True
        (torch.div if size is None else torch.mul)(gradient, self._units, out=self._buffer)
        if size is not None and not training.shared:
            torch._foreach_add_(self._values, self._parts, alpha=-size * self._step_factor())
            return
        for parameter, part in zip(training.parameters, self._parts, strict=True):
            parameter.grad = part if parameter.requires_grad else None
        if training.show_gradients is not None:
            training.show_gradients()
        if size is not None:
            if not training.choice.is_default:
                refuse("a named solver", "optimizer")
            for parameter in training.parameters:
                if parameter.grad is not None:
                    parameter.data.add_(parameter.grad, alpha=-size * self._step_factor())
                parameter.grad = None
        training.optimizer.step()  # after a plain step it moves nothing, and a scheduler counts it

    def _step_factor(self) -> float:
        """The share of its size that a plain step has now. A scheduler replaces ``anneal``."""
        training = self._training
        if not (self._anneal or training.scheduled):
            return 1.0
        return training.optimizer.param_groups[0]["lr"] / training.schedule.learning_rate

    def _follow_run(self) -> None:
        self.epoch, self.rng = self._training.epoch, self._training.rng
        self.progress = self._training.step / self._training.n_steps

    def _objective(self, scale: int) -> Tensor:
        """The gradient on the step's batch the first time, and on new rows after that."""
        training, batch = self._training, self._batch
        if batch is None or scale != 1:
            drawn = self.rng.integers(len(training.rows), size=scale * training.schedule.batch_size)
            training.backward(training.prepare(training.batch(training.rows[drawn])))
        else:
            self._batch, batch = None, training.prepare(batch)
            logits = training.backward(batch)
            self._outcome = training.mean_loss(batch, logits), logits
        return self._flatten([parameter.grad for parameter in training.parameters])

    def _constraints(self, scale: int) -> tuple[Floats, Callable[[Floats], Tensor]]:
        """Values on a new sample, and the map from their weights to a gradient."""
        samples = [s.sampler.draw(scale * s.size, self.rng) for s in self._surrogates]
        logits, to_weights = self._trace(np.concatenate([sample.rows for sample in samples]))
        values, pullbacks, row, entry = [], [], 0, 0
        for surrogate, sample, running in zip(
            self._surrogates, samples, self._running, strict=True
        ):
            own = logits[row : row + len(sample.rows)]
            part, pullback = surrogate.evaluate(sample, own, self._training.cut, running)
            values.append(part)
            pullbacks.append((pullback, slice(entry, entry + len(part))))
            row, entry = row + len(own), entry + len(part)
        joined = np.concatenate(values)
        self.infeasible.append(joined.max() > 0)
        return joined, lambda weights: to_weights(
            np.concatenate([pullback(weights[own]) for pullback, own in pullbacks])
        )

    def _trace(self, rows: Indices) -> tuple[Floats, Callable[[Floats], Tensor]]:
        """The logits that ``predict`` would see, and their pullback to the weights."""
        training, backprop = self._training, self._backprop
        batch = training.batch(rows)
        if backprop is None:
            with evaluating(training.module):
                logits = training.logits(batch)
        else:
            logits = backprop.forward(batch)

        def to_weights(in_logits: Floats) -> Tensor:
            gradient = torch.from_numpy(in_logits).to(logits)
            if backprop is None:
                return self._flatten(training.gradients_of(logits, gradient))
            backprop.backward(batch, gradient)
            return self._flatten([parameter.grad for parameter in training.parameters])

        return logits.detach().cpu().double().numpy(), to_weights

    def _flatten(self, gradients: Sequence[Tensor | None]) -> Tensor:
        pairs = zip(gradients, self._training.parameters, strict=True)
        parts = [p.new_zeros(p.numel()) if g is None else g.ravel() for g, p in pairs]
        return torch.cat(parts).mul_(self._units)


def _weight_units(training: TrainingState) -> Tensor:
    """For each weight, the size of one of the solver's units.

    Plain gradient steps barely move the weights of a rare category level. Measuring those in units
    of one over the root of its frequency is the same as standardising its one-hot column. The
    units are powers of two, so converting loses nothing.
    """
    levels = training.architecture.level_weights
    units = [torch.ones_like(parameter) for parameter in training.parameters]
    for unit, parameter in zip(units, training.parameters, strict=True):
        if parameter is levels:
            counts = np.bincount(training.table.codes.ravel(), minlength=len(unit))
            share = ((counts + _EXTRA_ROWS) / len(training.table)).clip(_RAREST, 1)
            unit.mul_(unit.new_tensor(2 ** np.round(-np.log2(share) / 2))[:, None])
        for weights, size in training.architecture.step_sizes():
            if weights is parameter:
                unit.mul_(unit.new_tensor(size))
                for prior in (prior for shrunk, prior in training.priors if shrunk is parameter):
                    unit.clamp_(max=2 ** (prior * _PRIOR_ROOM).rsqrt().log2().floor())
    return parameters_to_vector(units)
