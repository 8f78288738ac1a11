"""Saved models: fitted state as plain values and numpy arrays, under a format version.

A value that is not plain is saved as a dict with the key ``"__saved__"``, which names its kind.
Private classes thus never appear in a file, and may be moved or renamed freely.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from skfairdro.networks import TabularNet
from skfairdro.networks._build import build_network

FORMAT_VERSION = 1
_KIND = "__saved__"
_RECORDS: dict[str, type] = {}

T = TypeVar("T", bound=type)


def saved(name: str) -> Callable[[T], T]:
    """Let a dataclass be saved by its fields. ``name`` and the fields are part of the format."""

    def register(record: T) -> T:
        _RECORDS[name] = record
        return record

    return register


def pack(value: Any) -> Any:
    """``value`` with frames, tensors, modules and records replaced by plain values."""
    if type(value) is dict:
        return {key: pack(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(pack, value))
    if isinstance(value, Tensor):
        return {_KIND: "tensor", "values": value.detach().cpu().numpy().copy()}
    if isinstance(value, pd.DataFrame):
        columns = [value.iloc[:, j].to_numpy() for j in range(value.shape[1])]
        return {
            _KIND: "frame",
            "index": value.index.tolist(),
            "index_names": list(value.index.names),
            "columns": value.columns.tolist(),
            "values": [column.tolist() for column in columns],
        }
    if type(value) is TabularNet:
        return {_KIND: "network", "spec": value.spec, "weights": pack(dict(value.state_dict()))}
    if isinstance(value, nn.Module):
        return {_KIND: "module", "module": _convert_tensors(value, _pack_weight)}
    for name, record in _RECORDS.items():
        if type(value) is record:
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return {_KIND: name, **pack(fields)}
    return value.copy() if isinstance(value, np.ndarray) else value


def unpack(value: Any) -> Any:
    """The inverse of ``pack``. Tensors come back on the CPU."""
    if type(value) in (list, tuple):
        return type(value)(map(unpack, value))
    if type(value) is not dict:
        return value
    kind = value.get(_KIND)
    if kind == "module":
        return _convert_tensors(value["module"], _unpack_weight)
    parts = {key: unpack(item) for key, item in value.items() if key != _KIND}
    if kind is None:
        return parts
    if kind == "tensor":
        return torch.tensor(parts["values"])
    if kind == "frame":
        return _frame(**parts)
    if kind == "network":
        network = build_network(**parts["spec"])
        network.load_state_dict(parts["weights"], assign=True)
        return network.eval()
    return _RECORDS[kind](**parts)


def _frame(
    index: list[Any], index_names: list[Any], columns: list[Any], values: list[list[Any]]
) -> pd.DataFrame:
    frame = pd.DataFrame(dict(enumerate(values)), index=range(len(index)))
    frame.columns = columns
    if len(index_names) > 1:
        frame.index = pd.MultiIndex.from_tuples(index, names=index_names)
    else:
        frame.index = pd.Index(index, name=index_names[0], tupleize_cols=False)
    return frame


def _pack_weight(tensor: Tensor) -> dict[str, Any]:
    trainable = tensor.requires_grad if isinstance(tensor, nn.Parameter) else None
    return {"values": tensor.detach().cpu().numpy().copy(), "trainable": trainable}


def _unpack_weight(weight: dict[str, Any]) -> Tensor:
    tensor = torch.tensor(weight["values"])
    return tensor if weight["trainable"] is None else nn.Parameter(tensor, weight["trainable"])


def _convert_tensors(module: nn.Module, convert: Callable[[Any], Any]) -> nn.Module:
    """A copy of the user's module with each parameter and buffer converted. Tied ones stay so."""
    converted = {
        id(tensor): convert(tensor)
        for part in module.modules()
        for tensor in (*part._parameters.values(), *part._buffers.values())
        if tensor is not None and not nn.parameter.is_lazy(tensor)
    }
    return copy.deepcopy(module, memo=converted)


def dump_state(attributes: dict[str, Any]) -> dict[str, Any]:
    """An estimator's attributes as a state to pickle."""
    return {**pack(attributes), "format_version": FORMAT_VERSION}


def load_state(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes in a saved state. A newer format is refused."""
    state = dict(state)
    version = state.pop("format_version")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This model was saved in format version {version}, and this release of skfairdro "
            f"reads up to version {FORMAT_VERSION}. Upgrade skfairdro to open it."
        )
    return unpack(state)
