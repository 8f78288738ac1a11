"""What training carries beside the weights, and a file from which it resumes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import joblib
import torch

from skfairdro._models.packing import pack, unpack
from skfairdro._training.state import TrainingMethod, TrainingState


def method_states(methods: Sequence[TrainingMethod]) -> dict[str, Any]:
    """The state of each method, by its key."""
    assert all(method.key for method in methods if method.state), "saved state needs a key"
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

    def save(self, training: TrainingState, history: list[dict[str, Any]]) -> None:
        state = {
            "module": dict(training.module.state_dict()),
            "optimizer": optimizer_state(training.optimizer),
            "methods": method_states(training.methods),
            "history": history,
            "global_generator": torch.get_rng_state(),  # dropout in the user's module
        }
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".partial")
        joblib.dump(pack(state), partial)
        partial.replace(self.path)

    def restore(self, training: TrainingState) -> list[dict[str, Any]]:
        """Put ``training`` where the file left off, if there is one; return the epochs done."""
        if not self.path.exists():
            return []
        state = unpack(joblib.load(self.path))
        training.module.load_state_dict(state["module"])
        restore_optimizer(training.optimizer, state["optimizer"])
        restore_methods(training.methods, state["methods"])
        if not training.architecture.built_in:
            torch.set_rng_state(state["global_generator"])
        training.go_to_epoch(len(state["history"]))
        return [{**epoch, "batches": []} for epoch in state["history"]]
