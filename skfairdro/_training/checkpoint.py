"""What training carries beside the weights, and a file from which it resumes."""

import functools
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from numbers import Real
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import joblib
import numpy as np
import torch
from skorch.callbacks import EarlyStopping, GradientNormClipping, LRScheduler, ParamMapper

from skfairdro._data.encoder import EncodedTable
from skfairdro._models.modules import seeded_globally
from skfairdro._models.net import FittedNet
from skfairdro._models.packing import pack, unpack
from skfairdro._training.optimizer import AdamW
from skfairdro._training.state import TrainingMethod, TrainingState
from skfairdro._utils.text import warn

_SCHEDULERS = (torch.optim.lr_scheduler.LRScheduler,)


def method_states(methods: Sequence[TrainingMethod]) -> dict[str, Any]:
    """The state of each method, by its key."""
    assert all(method.key for method in methods if method.state), "saved state needs a key"
    return {method.key: method.state for method in methods if method.state}


def restore_methods(methods: Sequence[TrainingMethod], states: dict[str, Any]) -> None:
    """Give each method a copy of the state that was saved under its key."""
    for method in methods:
        method.state.update(unpack(pack(states.get(method.key, {}))))


def restore_optimizer(optimizer: AdamW, moments: dict[int, Any]) -> None:
    """Give the optimizer a copy of some saved moments."""
    optimizer.moments = unpack(pack(moments))


@dataclass(frozen=True)
class Checkpoint:
    """A file in ``folder`` that belongs to one fit: these rows, with these parameters."""

    folder: Path
    fingerprint: str

    @property
    def path(self) -> Path:
        return self.folder / f"{self.fingerprint}.joblib"

    def save(
        self, training: TrainingState, history: list[dict[str, Any]], callbacks: list[Any]
    ) -> None:
        state = {
            "module": dict(training.module.state_dict()),
            "optimizer": training.optimizer.moments,
            "methods": method_states(training.methods),
            "history": history,
            "settings": [{**group, "params": None} for group in training.optimizer.param_groups],
            "callbacks": {key: _callback_state(each) for key, each in _keyed(callbacks)},
            "global_generator": torch.get_rng_state(),  # dropout in the user's module
        }
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".partial")
        joblib.dump(pack(state), partial)
        partial.replace(self.path)

    def load(self) -> dict[str, Any] | None:
        """What was saved, if there is a file that can be read."""
        if not self.path.exists():
            return None
        try:
            return unpack(joblib.load(self.path))
        except Exception as error:  # a damaged pickle can raise anything
            warn(
                f"The checkpoint {self.path} cannot be read ({error!r}), so this fit starts afresh."
            )
            return None


def restore_training(training: TrainingState, saved: dict[str, Any]) -> None:
    """Put the weights, the optimizer and the methods where a checkpoint left them."""
    training.module.load_state_dict(saved["module"])
    restore_optimizer(training.optimizer, saved["optimizer"])
    restore_methods(training.methods, saved["methods"])
    if not training.architecture.built_in:
        torch.set_rng_state(saved["global_generator"])
    training.go_to_epoch(len(saved["history"]))


def restore_callbacks(training: TrainingState, callbacks: list[Any], saved: dict[str, Any]) -> None:
    """The same for callbacks that have begun, and for the learning rate that they may set."""
    for group, settings in zip(training.optimizer.param_groups, saved["settings"], strict=True):
        group.update(settings, params=group["params"])
    for key, callback in _keyed(callbacks):
        for name, value in saved["callbacks"].get(key, {}).items():
            if isinstance(own := getattr(callback, name, None), _SCHEDULERS):
                own.load_state_dict(value)
            else:
                setattr(callback, name, value)


def _keyed(callbacks: list[Any]) -> Iterator[tuple[str, Any]]:
    """Each callback under its class and its rank in it, so that others may come and go."""
    names = [type(callback).__name__ for callback in callbacks]
    return ((f"{name}/{names[:i].count(name)}", callbacks[i]) for i, name in enumerate(names))


def _callback_state(callback: Any) -> dict[str, Any]:
    """What a callback has learnt, as far as it is numbers, weights or a scheduler."""
    learnt = {name: value for name, value in vars(callback).items() if name.endswith("_")}
    return {
        name: value.state_dict() if isinstance(value, _SCHEDULERS) else value
        for name, value in learnt.items()
        if isinstance(value, (Real, *_SCHEDULERS)) or name == "best_model_weights_"
    }


def callback_identity(callbacks: Any) -> list[Any]:
    """The callbacks that shape the weights, with their settings. Others may differ on resuming."""
    listed = [each[1] if isinstance(each, tuple) else each for each in callbacks or ()]
    shaping = EarlyStopping | GradientNormClipping | LRScheduler | ParamMapper
    return [
        [
            type(each).__name__,
            {k: getattr(v, "__qualname__", v) for k, v in vars(each).items() if k[-1] != "_"},
        ]
        for each in listed
        if isinstance(each, shaping)
    ]


def behaviour(net: FittedNet, table: EncodedTable) -> list[Any]:
    """What tells one module from another with the same weights.

    That is its layers, their code and plain attributes, and its outputs in use and in training.
    """
    parts, inherited = list(net.module.modules()), vars(torch.nn.Module())
    code = {type(part).__qualname__: _plain(type(part).forward) for part in parts}
    layers = [
        [part.extra_repr(), {k: _plain(v) for k, v in vars(part).items() if k not in inherited}]
        for part in parts
    ]
    modules = [net.module] if net.architecture.built_in else [net.module, net.copy().module.train()]
    rows = table[np.arange(64) % len(table)]
    with seeded_globally(net.seed):
        outputs = np.ravel([replace(net, module=each).predictions(rows).logits for each in modules])
    return [code, layers, [f"{value:.3g}" for value in outputs]]


def _plain(value: Any, depth: int = 4) -> Any:
    """``value`` as data that is the same in every process: no address, and no order of a set."""
    if value is None or isinstance(value, Real | str | bytes):
        return value
    if isinstance(value, torch.Tensor):
        return list(value.shape)  # a cache as often as a setting; the outputs show the latter
    if isinstance(value, np.ndarray | np.generic):
        return joblib.hash(value)
    if not depth or isinstance(value, torch.nn.Module):
        return type(value).__qualname__
    if isinstance(value, set | frozenset):
        return sorted(str(_plain(item, depth - 1)) for item in value)
    if isinstance(value, functools.partial):
        value = [value.func, value.args, value.keywords]
    elif (code := getattr(value, "__code__", None)) is not None:
        value = [value.__qualname__, code.co_names, code.co_consts, value.__defaults__]
    elif hasattr(value, "__qualname__"):
        return value.__qualname__
    elif is_dataclass(value) or isinstance(value, SimpleNamespace | Namespace):
        value = getattr(value, "__dict__", None)
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value]
    return type(value).__qualname__
