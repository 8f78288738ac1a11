"""What training carries beside the weights, and a file from which it resumes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import joblib
import torch

from skfairdro._engine._methods import TrainingMethod
from skfairdro._engine._run import Run
from skfairdro._engine._state import pack, unpack
from skfairdro.networks import TabularNet


def method_states(methods: Sequence[TrainingMethod]) -> dict[str, Any]:
    """The state of each method, by its key."""
    return {method.key: method.state for method in methods if method.state}


def restore_methods(methods: Sequence[TrainingMethod], states: dict[str, Any]) -> None:
    """Give each method a copy of the state that was saved under its key."""
    for method in methods:
        method.state.update(unpack(pack(states.get(method.key, {}))))


def optimizer_state(optimizer: torch.optim.Optimizer) -> dict[int, Any]:
    """The optimizer's moments, without its settings."""
    return optimizer.state_dict()["state"]


def restore_optimizer(optimizer: torch.optim.Optimizer, state: dict[int, Any]) -> None:
    optimizer.load_state_dict({**optimizer.state_dict(), "state": unpack(pack(state))})


@dataclass(frozen=True)
class Checkpoint:
    """A file in ``folder`` that belongs to one fit: these rows, with these parameters."""

    folder: Path
    fingerprint: str

    @property
    def path(self) -> Path:
        return self.folder / f"{self.fingerprint}.joblib"

    def save(self, run: Run, history: list[dict[str, Any]]) -> None:
        state = {
            "module": dict(run.module.state_dict()),
            "optimizer": optimizer_state(run.optimizer),
            "methods": method_states(run.methods),
            "history": history,
            "global_generator": torch.get_rng_state(),  # dropout in the user's module
        }
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".partial")
        joblib.dump(pack(state), partial)
        partial.replace(self.path)

    def restore(self, run: Run) -> list[dict[str, Any]]:
        """Put ``run`` where the file left off, if there is one; return the epochs done."""
        if not self.path.exists():
            return []
        state = unpack(joblib.load(self.path))
        run.module.load_state_dict(state["module"])
        restore_optimizer(run.optimizer, state["optimizer"])
        restore_methods(run.methods, state["methods"])
        if not isinstance(run.module, TabularNet):
            torch.set_rng_state(state["global_generator"])
        run.go_to_epoch(len(state["history"]))
        return [{**epoch, "batches": []} for epoch in state["history"]]
