"""The user's skorch callbacks: their names, their parameters, and those that are refused."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any

from skorch.callbacks import (
    Checkpoint,
    EarlyStopping,
    LoadInitState,
    LRScheduler,
    ParamMapper,
    TrainEndCheckpoint,
)
from torch import nn

from skfairdro._training.optimizer import check_pattern
from skfairdro._utils.refusals import refuse
from skfairdro._utils.validation import NONE, Rule, instance

Named = list[tuple[str, Any]]


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)


def _is_callback(item: Any) -> bool:
    item = item[1] if _is_pair(item) else item
    return item is None or hasattr(item, "on_epoch_end")


_LIST = instance((list, tuple), "a list")
CALLBACKS = NONE | Rule(
    "a list of skorch callbacks, or of (name, callback) pairs",
    lambda given: _LIST.accepts(given) and all(map(_is_callback, given)),
)


def named_callbacks(given: Any) -> Named:
    """Each callback under skorch's name for it: its own, or its class's, numbered if need be."""
    items = list(given) if _LIST.accepts(given) else []
    names = [
        item[0] if _is_pair(item) else (item if isinstance(item, type) else type(item)).__name__
        for item in items
    ]
    return [
        (name, item[1])
        if _is_pair(item)
        else (f"{name}_{names[: i + 1].count(name)}" if names.count(name) > 1 else name, item)
        for i, (name, item) in enumerate(zip(names, items, strict=True))
    ]


def callback_parameters(given: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """``callbacks__name`` and each ``callbacks__name__parameter``, as the callbacks hold them."""
    found = {}
    for name, listed in named_callbacks(given):
        callback = found[f"callbacks__{name}"] = settings.get(name, listed)
        if hasattr(callback, "get_params") and not isinstance(callback, type):
            found |= {f"callbacks__{name}__{k}": v for k, v in callback.get_params().items()}
    return found


def configured_callbacks(given: Any, settings: Mapping[str, Any]) -> Named:
    """Copies for one fit. ``settings`` may replace a callback, drop it or set its parameters."""
    named, ready = named_callbacks(given), []
    for name, count in Counter(name for name, _ in named).items():
        if count > 1:
            raise ValueError(f"callbacks has {count} named {name!r}. Give each a name of its own.")
    for name, listed in named:
        if (callback := settings.get(name, listed)) is None:
            continue
        prefix = f"{name}__"
        own = {k.removeprefix(prefix): v for k, v in settings.items() if k.startswith(prefix)}
        try:
            ready.append((name, _with_settings(*copy.deepcopy((callback, own)))))
        except (TypeError, ValueError) as error:
            raise ValueError(f"callbacks__{name} cannot be set up: {error}") from error
    return ready


def _with_settings(callback: Any, settings: dict[str, Any]) -> Any:
    if isinstance(callback, type):
        return callback(**settings)
    if isinstance(callback, LRScheduler):  # it takes whatever its policy does
        vars(callback).update(settings)
    elif settings:
        if unknown := sorted(settings.keys() - (known := callback.get_params().keys())):
            raise ValueError(f"it has no parameter {unknown[0]!r}, only {sorted(known)}.")
        callback.set_params(**settings)
    return callback


def check_callbacks(callbacks: Named, module: nn.Module, stream: bool, resumes: bool) -> None:
    """Refuse callbacks that would have no effect on ``module``, or a misleading one."""
    names = [name for name, _ in module.named_parameters()]
    for name, callback in callbacks:
        if isinstance(callback, LoadInitState):
            refuse("callbacks", "weights from another fit", name)
        if isinstance(callback, Checkpoint | TrainEndCheckpoint) and callback.f_pickle:
            refuse("callbacks", "f_pickle", name)
        loads_best = isinstance(callback, Checkpoint) and callback.load_best
        if stream and (loads_best or isinstance(callback, EarlyStopping)):
            refuse("partial_fit", "a callback that picks an epoch", name)
        if stream and isinstance(callback, LRScheduler) and callback.step_every == "batch":
            refuse("partial_fit", "a scheduler that steps by batch", name)
        if loads_best and resumes:
            refuse("checkpoint", "Checkpoint(load_best=True)")
        if not getattr(callback, "use_caching", True):
            refuse("callbacks", "use_caching=False", name)
        if isinstance(callback, ParamMapper):
            patterns = callback.patterns
            for pattern in patterns if _LIST.accepts(patterns) else [patterns]:
                if isinstance(pattern, str):
                    check_pattern(f"callbacks__{name}", pattern, names)
