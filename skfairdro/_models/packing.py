"""Fitted state as plain values and numpy arrays, for saved models and checkpoints.

A value that is not plain is saved as a dict with the key ``"__saved__"``, which names its kind.
Private classes thus never appear in a file, and may be moved or renamed freely.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from skfairdro._data.domain import Observed
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.movement import Movement
from skfairdro._data.screening import Seen
from skfairdro._models.incumbent import Incumbent
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import Link
from skfairdro._models.verdict import FairnessRequest, FairnessResult
from skfairdro.networks import TabularNet
from skfairdro.networks._build import build_network

_KIND = "__saved__"
# Dataclasses that are saved by their fields. These names and the fields are part of the format.
RECORDS: dict[str, Any] = {
    "columns": ColumnEncoder,
    "movement": Movement,
    "seen": Seen,
    "link": Link,
    "observed": Observed,
    "incumbent": Incumbent,
    "net": FittedNet,
    "fairness_request": FairnessRequest,
    "fairness_result": FairnessResult,
}


def pack(value: Any) -> Any:
    """``value`` with frames, tensors, modules and records replaced by plain values."""
    if type(value) is dict and _KIND not in value and all(type(key) is str for key in value):
        return {key: pack(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(pack, value))
    if isinstance(value, np.ndarray):
        return value.copy()
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, nn.Module) and type(value) is not TabularNet:
        return {_KIND: "module", "module": _convert_tensors(value, _pack_weight)}
    if (described := _describe(value)) is None:
        return value
    kind, parts = described
    return {_KIND: kind, **pack(parts)}


def unpack(value: Any, complete: Callable[[str, Any], Any] = lambda kind, parts: parts) -> Any:
    """The inverse of ``pack``, on the CPU. ``complete`` adds the parts that an older one lacks."""
    if type(value) in (list, tuple):
        return type(value)(unpack(item, complete) for item in value)
    if type(value) is not dict:
        return value
    kind = value.get(_KIND)
    if kind == "module":
        return _convert_tensors(value["module"], _unpack_weight)
    parts = {key: unpack(item, complete) for key, item in value.items() if key != _KIND}
    return parts if kind is None else (_BUILDERS | RECORDS)[kind](**complete(kind, parts))


def _describe(value: Any) -> tuple[str, dict[str, Any]] | None:
    """The kind of ``value`` and the arguments of its builder, or None to save it as it is."""
    if type(value) is dict:  # skops writes keys as JSON text, where False comes back as True
        return "dict", {"keys": list(value), "values": list(value.values())}
    if isinstance(value, Tensor):
        return "tensor", _tensor_parts(value)
    if type(value) is TabularNet:
        return "network", {"spec": value.spec, "weights": dict(value.state_dict())}
    for name, record in RECORDS.items():
        if type(value) is record:
            return name, {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    return _describe_pandas(value)


def _describe_pandas(value: Any) -> tuple[str, dict[str, Any]] | None:
    """pandas objects do not pickle across its versions, and skops cannot save most of them."""
    if isinstance(value, pd.DataFrame):
        values = [pd.Index(column, name="") for _, column in value.items()]
        parts = {"index": value.index, "columns": value.columns, "values": values}
        typed = {j: dtype for j, dtype in enumerate(value.dtypes) if not _is_inferred(dtype)}
        return "frame", parts | ({"dtypes": typed} if typed else {})
    if isinstance(value, pd.CategoricalDtype):
        return "categories", {"categories": value.categories, "ordered": value.ordered}
    if isinstance(value, pd.api.extensions.ExtensionDtype):
        return "dtype", {"dtype": str(value)}
    if value is pd.NA:
        return "missing", {}
    if isinstance(value, pd.Series):
        return "series", {"index": value.index, "values": pd.Index(value), "name": value.name}
    if isinstance(value, pd.MultiIndex):
        levels, codes = list(value.levels), [np.array(codes) for codes in value.codes]
        return "multi_index", {"levels": levels, "codes": codes, "names": list(value.names)}
    if isinstance(value, pd.Index):
        plain = isinstance(value.dtype, np.dtype) and value.dtype != object
        values = value.to_numpy() if plain else value.tolist()
        return "index", {"values": values, "name": value.name, "objects": value.dtype == object}
    if isinstance(value, pd.Interval):
        return "interval", {"left": value.left, "right": value.right, "closed": value.closed}
    if isinstance(value, pd.Timestamp):
        return "timestamp", {"utc": np.array(value.asm8), "zone": value.tz and str(value.tz)}
    if isinstance(value, pd.Timedelta):
        return "timedelta", {"length": np.array(value.asm8)}
    return None


def _is_inferred(dtype: Any) -> bool:
    """Whether a column gets its type back from its values alone."""
    return isinstance(dtype, np.dtype | pd.DatetimeTZDtype) or str(dtype) == "str"


def _tensor_parts(tensor: Tensor) -> dict[str, Any]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    tensor = tensor.float() if dtype == "bfloat16" else tensor  # numpy has no such type
    return {"values": tensor.detach().cpu().numpy().copy(), "dtype": dtype}


def _tensor(values: Any, dtype: str) -> Tensor:
    return torch.tensor(values, dtype=getattr(torch, dtype))


def _network(spec: dict[str, Any], weights: dict[str, Tensor]) -> TabularNet:
    network = build_network(**spec)
    network.load_state_dict(weights, assign=True)
    return network.eval()


def _frame(
    index: pd.Index, columns: pd.Index, values: list[pd.Index], dtypes: Any = None
) -> pd.DataFrame:
    frame = pd.DataFrame(dict(enumerate(values)), index=range(len(index))).astype(dtypes or {})
    return frame.set_axis(index).set_axis(columns, axis=1)


def _index(values: Any, name: Any, objects: bool) -> pd.Index:
    return pd.Index(values, dtype=object if objects else None, name=name, tupleize_cols=False)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "tensor": _tensor,
    "network": _network,
    "frame": _frame,
    "categories": pd.CategoricalDtype,
    "dtype": pd.api.types.pandas_dtype,
    "missing": lambda: pd.NA,
    "series": lambda index, values, name: pd.Series(values, index).rename(name),
    "multi_index": pd.MultiIndex,
    "index": _index,
    "interval": pd.Interval,
    "timestamp": lambda utc, zone: pd.Timestamp(utc[()], tz="UTC").tz_convert(zone),
    "timedelta": lambda length: pd.Timedelta(length[()]),
}


def _pack_weight(tensor: Tensor) -> dict[str, Any]:
    trainable = tensor.requires_grad if isinstance(tensor, nn.Parameter) else None
    return {**_tensor_parts(tensor), "trainable": trainable}


def _unpack_weight(weight: dict[str, Any]) -> Tensor:
    tensor = _tensor(weight["values"], weight["dtype"])
    return tensor if weight["trainable"] is None else nn.Parameter(tensor, weight["trainable"])


def _convert_tensors(module: nn.Module, convert: Callable[[Any], Any]) -> nn.Module:
    """A copy of the user's module with each parameter and buffer converted. Tied ones stay so."""
    converted = {
        id(tensor): convert(tensor)
        for part in module.modules()
        # torch's public lists cannot hold weights that are already packed.
        for tensor in (part._parameters | part._buffers).values()  # noqa: SLF001
        if tensor is not None and not nn.parameter.is_lazy(tensor)
    }
    return copy.deepcopy(module, memo=converted)
