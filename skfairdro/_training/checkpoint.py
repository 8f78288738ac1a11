"""What training carries beside the weights, and a file from which it resumes."""

import functools
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass, replace
from numbers import Real
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypedDict

import joblib
import numpy as np
import torch
from skorch.callbacks import Callback, EarlyStopping, GradientNormClipping, LRScheduler, ParamMapper

from skfairdro._data.encoder import EncodedTable
from skfairdro._models.modules import seeded_globally
from skfairdro._models.net import FittedNet
from skfairdro._models.packing import pack, unpack
from skfairdro._training.callbacks import Named
from skfairdro._training.loop import TrainingLoop
from skfairdro._training.optimizer import moments_of, restore_moments
from skfairdro._training.state import TrainingMethod, TrainingState
from skfairdro._utils.text import warn
from skfairdro._utils.types import Array

_NOT_COMPARED = "callbacks", "checkpoint", "device", "estimator", "module", "optimizer", "verbose"
_SCHEDULERS = (torch.optim.lr_scheduler.LRScheduler,)


class Carried(TypedDict, total=False):
    """What a warm start or the next chunk takes over. The keys are part of the saved format."""

    methods: dict[str, Any]  # as ``method_states`` gives them
    steps: int
    rows: int
    levels: Array  # the weight of the rows with each code
    optimizer: dict[int, Any]  # only in a stream
    optimized: list[Any]  # what that is the state of, unless it is the default on all the weights


def method_states(methods: Sequence[TrainingMethod]) -> dict[str, Any]:
    """The state of each method, by its key."""
    assert all(method.key for method in methods if method.state), "saved state needs a key"
    return {method.key: method.state for method in methods if method.state}


def restore_methods(methods: Sequence[TrainingMethod], states: dict[str, Any]) -> None:
    """Give each method a copy of the state that was saved under its key."""
    for method in methods:
        method.state.update(unpack(pack(states.get(method.key, {}))))


def _optimized(training: TrainingState) -> list[Any]:
    kind, settings = type(training.optimizer).__name__, sorted(training.choice.settings)
    n_frozen = sum(not p.requires_grad for p in training.parameters)
    return (
        []
        if training.choice.is_default and not n_frozen
        else [kind, len(training.parameters), *settings]
    )


def stream_state(training: TrainingState) -> Carried:
    """What the optimizer hands on to the next chunk."""
    moments = moments_of(training.optimizer, training.parameters)
    kind = _optimized(training)
    return {"optimizer": moments, "optimized": kind} if kind else {"optimizer": moments}


def resume_stream(training: TrainingState, carried: Carried) -> None:
    """Give the optimizer the state of the last chunk's, if that was of the same kind."""
    if carried.get("optimized", []) == _optimized(training):
        restore_moments(training.optimizer, training.parameters, carried.get("optimizer", {}))


class FitCheckpoint(Callback):
    """Saves a fit after each epoch, and resumes it. It must be the last callback.

    Its file in ``parameters["checkpoint"]`` belongs to one fit: these rows, under these parameters.
    """

    def __init__(
        self, parameters: Mapping[str, Any], training: TrainingState, callbacks: Named
    ) -> None:
        if parameters["random_state"] is None:
            raise ValueError("checkpoint needs a random_state, to resume the same fit. Set one.")
        table = training.table
        identity = [
            {k: v for k, v in parameters.items() if k.partition("__")[0] not in _NOT_COMPARED},
            as_plain([training.choice.kind, training.choice.settings], depth=8),
            [table.values, table.codes, training.y, training.weight],
            [[type(method).__name__, vars(method)] for method in training.methods],
            [dict(training.module.state_dict()), len(training.parameters)],
            _behaviour(training.net, table),
            _shaping_callbacks(callbacks),
        ]
        self.path = Path(parameters["checkpoint"]) / f"{joblib.hash(pack(identity))}.joblib"

    def on_epoch_end(self, net: TrainingLoop, **kwargs: Any) -> None:
        training = net.training
        state = {
            "module": dict(training.module.state_dict()),
            "optimizer": moments_of(training.optimizer, training.parameters),
            "methods": method_states(training.methods),
            "history": net.records(),
            "settings": [group | {"params": None} for group in training.optimizer.param_groups],
            "trainable": [parameter.requires_grad for parameter in training.parameters],
            "callbacks": {key: _callback_state(each) for key, each in _keyed(net)},
            "global_generator": torch.get_rng_state(),  # dropout in the user's module
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".partial")
        joblib.dump(pack(state), partial)
        partial.replace(self.path)

    def on_train_begin(self, net: TrainingLoop, **kwargs: Any) -> None:
        if not self.path.exists():
            return
        try:
            saved = unpack(joblib.load(self.path))
        except Exception as error:  # a damaged pickle can raise anything
            warn(
                f"The checkpoint {self.path} cannot be read ({error!r}), so this fit starts afresh."
            )
            return
        training = net.training
        training.module.load_state_dict(saved["module"])
        restore_moments(training.optimizer, training.parameters, saved["optimizer"])
        for group, settings in zip(training.optimizer.param_groups, saved["settings"], strict=True):
            group.update(settings, params=group["params"])
        for parameter, trainable in zip(training.parameters, saved["trainable"], strict=True):
            parameter.requires_grad_(trainable)
        restore_methods(training.methods, saved["methods"])
        if not training.architecture.built_in:
            torch.set_rng_state(saved["global_generator"])
        training.go_to_epoch(len(saved["history"]))
        net.history.extend({**epoch, "batches": []} for epoch in saved["history"])
        for key, callback in _keyed(net):
            for name, value in saved["callbacks"].get(key, {}).items():
                if isinstance(own := getattr(callback, name, None), _SCHEDULERS):
                    own.load_state_dict(value)
                else:
                    setattr(callback, name, value)


def _keyed(net: TrainingLoop) -> Iterator[tuple[str, Callback]]:
    """Each callback under its class and its rank in it, so that others may come and go."""
    callbacks = [callback for _, callback in net.callbacks_]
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


def _shaping_callbacks(callbacks: Named) -> list[Any]:
    """The callbacks that shape the weights, with their settings. Others may differ on resuming."""
    shaping = EarlyStopping | GradientNormClipping | LRScheduler | ParamMapper
    return [
        [type(each).__name__, {k: as_plain(v) for k, v in vars(each).items() if k[-1] != "_"}]
        for _, each in callbacks
        if isinstance(each, shaping)
    ]


def _behaviour(net: FittedNet, table: EncodedTable) -> list[Any]:
    """What tells one module from another with the same weights.

    That is its layers, their code and plain attributes, and its outputs in use and in training.
    """
    parts, inherited = list(net.module.modules()), vars(torch.nn.Module())
    code = {type(part).__qualname__: as_plain(type(part).forward) for part in parts}
    layers = [
        [part.extra_repr(), {k: as_plain(v) for k, v in vars(part).items() if k not in inherited}]
        for part in parts
    ]
    modules = [net.module] if net.architecture.built_in else [net.module, net.copy().module.train()]
    rows = table[np.arange(64) % len(table)]
    with seeded_globally(net.seed):
        outputs = np.ravel([replace(net, module=each).predictions(rows).logits for each in modules])
    return [code, layers, [f"{value:.3g}" for value in outputs]]


def as_plain(value: Any, depth: int = 4) -> Any:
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
        return sorted(str(as_plain(item, depth - 1)) for item in value)
    if isinstance(value, functools.partial):
        value = [value.func, value.args, value.keywords]
    elif (code := getattr(value, "__code__", None)) is not None:
        value = [value.__qualname__, code.co_names, code.co_consts, value.__defaults__]
    elif hasattr(value, "__qualname__"):
        return value.__qualname__
    elif is_dataclass(value) or isinstance(value, SimpleNamespace | Namespace):
        value = getattr(value, "__dict__", None)
    if isinstance(value, Mapping):
        return {str(key): as_plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item, depth - 1) for item in value]
    return type(value).__qualname__
