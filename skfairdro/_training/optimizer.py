"""How weights descend: the schedule of a fit, and AdamW that goes straight to torch's kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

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


class AdamW(torch.optim.Optimizer):
    """The steps of ``torch.optim.AdamW``, for one group of parameters.

    Each of torch's own methods that is replaced here imports its compiler, which takes longer than
    most fits, and on a small net their checks take three times as long as the step.
    """

    def __init__(self, parameters: list[Tensor], learning_rate: float, weight_decay: float) -> None:
        settings = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": weight_decay}
        super().__init__(parameters, {"lr": learning_rate, **settings})
        self._moving: tuple[bool, ...] = ()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append(self.defaults | param_group)

    @property
    def moments(self) -> dict[int, Any]:
        """The state of each parameter that has one, by its position."""
        parameters = self.param_groups[0]["params"]
        return {index: self.state[p] for index, p in enumerate(parameters) if p in self.state}

    @moments.setter
    def moments(self, moments: dict[int, Any]) -> None:
        for index, state in moments.items():
            parameter = self.param_groups[0]["params"][index]
            self.state[parameter] = {k: v.to(parameter, copy=True) for k, v in state.items()}
            self.state[parameter]["step"] = state["step"].to(parameter.device, torch.float32)
        self._moving = ()

    def scale_decay(self, factor: float) -> None:
        """Set the weight decay to ``factor`` times the first one."""
        self.param_groups[0]["weight_decay"] = factor * self.defaults["weight_decay"]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Nothing to do, as each backward pass replaces the gradients."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is not None:
            closure()
        group = self.param_groups[0]
        gradients = [parameter.grad for parameter in group["params"]]
        moving = tuple(gradient is not None for gradient in gradients)
        if not any(moving):
            return
        if moving != self._moving:
            self._moving = moving
            self._arguments = self._gather([p for p in group["params"] if p.grad is not None])
        counts, (weights, steps, averages, squares) = self._arguments
        counts += 1
        torch._fused_adamw_(
            weights,
            [gradient for gradient in gradients if gradient is not None],
            averages,
            squares,
            [],
            steps,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )

    step.hooked = True  # type: ignore[attr-defined]  # or torch wraps it for its profiler

    def _gather(self, parameters: list[Tensor]) -> tuple[Tensor, list[list[Tensor]]]:
        """The counts of steps as one tensor, and the kernel's arguments, which view it."""
        for parameter in parameters:
            if parameter not in self.state:
                self.state[parameter] = {
                    "step": parameter.new_zeros((), dtype=torch.float32),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }
        counts = torch.stack([self.state[parameter]["step"] for parameter in parameters])
        for parameter, count in zip(parameters, counts, strict=True):
            self.state[parameter]["step"] = count
        names = "step", "exp_avg", "exp_avg_sq"
        states = [[self.state[parameter][name] for parameter in parameters] for name in names]
        return counts, [[parameter.detach() for parameter in parameters], *states]
