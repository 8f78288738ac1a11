"""AdamW with a step that goes straight to the fused kernel."""

from typing import Any

import torch
from torch import Tensor


class AdamW(torch.optim.AdamW):
    """On a small net, the checks and hooks around ``step`` take three times as long as it does."""

    def __init__(self, parameters: list[Tensor], learning_rate: float, weight_decay: float) -> None:
        super().__init__(parameters, lr=learning_rate, weight_decay=weight_decay, fused=True)
        self._moments: list[Any] = []

    def quick_step(self) -> None:
        """The same update as ``step``, if every parameter has a gradient. Use one or the other."""
        group = self.param_groups[0]
        parameters = group["params"]
        if not self._moments:
            self.step()
            states = [self.state[parameter] for parameter in parameters]
            self._count = states[0]["step"]
            for state in states:
                state["step"] = self._count
            self._moments = [
                [state[name] for state in states] for name in ("exp_avg", "exp_avg_sq")
            ]
            self._weights = [parameter.detach() for parameter in parameters]
            return
        self._count += 1
        torch._fused_adamw_(
            self._weights,
            [parameter.grad for parameter in parameters],
            self._moments[0],
            self._moments[1],
            [],
            [self._count] * len(parameters),
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )
