"""How weights descend: the schedule of a fit, the user's optimizer, and a quick AdamW."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import Any

import torch
from torch import Tensor

from skfairdro._utils.refusals import refuse
from skfairdro._utils.text import some
from skfairdro._utils.validation import NONE, POSITIVE, Rule, defaults, is_auto, number
from skfairdro.networks._architecture import AutoSettings

_MIN_EPOCHS = 6
_MAX_EPOCHS = 200
_WARM_UP = 0.2
_PLAIN_RATE = 0.3  # of gradient steps that nothing normalises, as the published solvers take
WEIGHT_DECAY = 0.1
OPTIMIZER = NONE | Rule("an optimizer's class, such as torch.optim.SGD", callable)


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


@dataclass(frozen=True)
class OptimizerChoice:
    """The parameters ``weight_decay`` and ``optimizer``, and the ``settings`` of the latter."""

    weight_decay: float
    kind: Any = None
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_default(self) -> bool:
        return self.kind is None and not self.settings

    def rate(self, learning_rate: float | str) -> float | str:
        """The rate that was asked for, under either of its names."""
        if "lr" not in self.settings:
            return learning_rate
        if not is_auto(learning_rate):
            refuse("learning_rate", "optimizer__lr")
        POSITIVE.check("optimizer__lr", self.settings["lr"])
        return self.settings["lr"]

    def suited(self, auto: AutoSettings) -> AutoSettings:
        """``auto``, whose rate is AdamW's, unless this optimizer usually takes a higher one."""
        given = {} if self.kind is None else defaults(self.kind) | dict(self.settings)
        usual: Any = given.get("lr")
        if getattr(self.kind, "func", self.kind) is torch.optim.SGD:
            momentum = given["momentum"]
            usual = _PLAIN_RATE * (1 - momentum) if number(0, 1).accepts(momentum) else None
        if not POSITIVE.accepts(usual):
            return auto
        return auto._replace(learning_rate=max(auto.learning_rate, usual))

    def build(self, named: Mapping[str, Tensor], rate: float) -> torch.optim.Optimizer:
        """The optimizer of these parameters. Only AdamW gets ``weight_decay``."""
        if self.is_default:
            return AdamW(list(named.values()), rate, self.weight_decay)
        kind, settings = self.kind or torch.optim.AdamW, {"lr": rate, **self.settings}
        given = getattr(kind, "keywords", {}) | settings  # of a partial
        decoupled = getattr(kind, "func", kind) is torch.optim.AdamW
        if decoupled and "weight_decay" not in given:
            settings["weight_decay"] = self.weight_decay
        elif self.weight_decay not in (0, WEIGHT_DECAY):
            refuse("weight_decay", "optimizer__weight_decay" if decoupled else "another optimizer")
        groups = _parameter_groups(named, settings.pop("param_groups", ()))
        try:
            optimizer = kind(groups, **settings)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"optimizer={getattr(kind, '__name__', kind)} cannot be built with "
                f"{[f'optimizer__{name}' for name in self.settings]}: {error}"
            ) from error
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ValueError(f"optimizer gave a {type(optimizer).__name__}, not a torch optimizer.")
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            refuse("optimizer", "a line search", type(optimizer).__name__)
        return optimizer


def check_pattern(subject: str, pattern: str, names: Sequence[str]) -> None:
    """Refuse a pattern that matches the name of no parameter."""
    if not any(fnmatch(name, pattern) for name in names):
        raise ValueError(
            f"{subject} has the pattern {pattern!r}, which matches none of the net's parameters: "
            f"{some(names, most=12)}."
        )


def _parameter_groups(named: Mapping[str, Tensor], patterns: Any) -> list[dict[str, Any]]:
    """skorch's groups: each ``(pattern, settings)`` takes what matches, and the rest come last."""
    groups, left = [], dict(named)
    for pattern, settings in patterns:
        check_pattern("optimizer__param_groups", pattern, list(named))
        taken = [left.pop(name) for name in list(left) if fnmatch(name, pattern)]
        groups.append({**settings, "params": taken})
    return [group for group in (*groups, {"params": list(left.values())}) if group["params"]]


def moments_of(optimizer: torch.optim.Optimizer, parameters: list[Tensor]) -> dict[int, Any]:
    """The state of each parameter that has one, by its position."""
    return {i: dict(optimizer.state[p]) for i, p in enumerate(parameters) if p in optimizer.state}


def restore_moments(
    optimizer: torch.optim.Optimizer, parameters: list[Tensor], moments: Mapping[int, Any]
) -> None:
    """Give a copy of ``moments`` to an optimizer that has taken no step."""
    for index, state in copy.deepcopy(moments).items():
        parameter = parameters[index]
        for name, value in state.items():
            if isinstance(value, Tensor) and value.is_floating_point():
                dtype = torch.float32 if name == "step" else parameter.dtype
                state[name] = value.to(parameter.device, dtype)
        optimizer.state[parameter] = state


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
