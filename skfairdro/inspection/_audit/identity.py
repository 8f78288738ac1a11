"""What ties a report to its model: a digest of the fitted values, and the parameters.

A pickle will not do for the digest: its bytes depend on which objects are shared, on the order of
sets, on the padding in arrays and on what a model has cached. The parameters are kept as plain
values, which hold neither the model nor any of its data.
"""

import dataclasses
import dis
import hashlib
import operator
import types
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from types import FunctionType
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.frozen import FrozenEstimator
from sklearn.neighbors import BallTree, KDTree

from skfairdro._data.containers import column_names, table_or_none
from skfairdro._estimator.saving.records import added_fields, without_guesses
from skfairdro._models.incumbent import Incumbent
from skfairdro._models.packing import RECORDS, pack
from skfairdro._models.stack import DescribedModel, NestedModel, describe, doubt_about, library_of
from skfairdro.metrics._criteria import Criterion

_DIGITS = 16
# These differ between copies of one model, or between two runs of one fit.
_INCIDENTAL = {"_sklearn_version", "_stop_words_id", "n_threads", "cv_results_", "refit_time_"}
_BY_FORMAT = {"format_version", "_net", "_fairness"}  # what is saved of these changes with it
_KINDS = {record: kind for kind, record in RECORDS.items()}
_TORCH_STATE = set(vars(torch.nn.Module()))
_SCALARS = (type(None), bool, int, float, str)
_MOST_ITEMS = 100


def fingerprint(model: object, outer: NestedModel) -> str | None:
    """Sixteen hexadecimal digits; None if part of the model cannot be read, such as a socket."""
    # A container that is not known may decide in a way of its own.
    whole = model if outer.doubt else (outer.steps, outer.model)
    try:
        return _Digests().of(whole).hex()[:_DIGITS]
    except Exception:  # an object may refuse to be copied in any way
        return None


class _Digests:
    """Remembers each object that it has met, so that one which refers to itself has an end."""

    def __init__(self) -> None:
        self._met: dict[int, tuple[object, bytes]] = {}

    def of(self, value: Any) -> bytes:
        if isinstance(value, np.generic) and not isinstance(value, np.void):
            value = value.item()
        if isinstance(value, bytes):
            return hashlib.sha256(value).digest()
        if isinstance(value, (*_SCALARS, complex)):
            return hashlib.sha256(repr(value).encode(errors="backslashreplace")).digest()
        if id(value) not in self._met:
            self._met[id(value)] = value, b""
            digest = hashlib.sha256()
            for part in self._parts(value):
                digest.update(self.of(part))
            self._met[id(value)] = value, digest.digest()
        return self._met[id(value)][1]

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, np.ndarray | torch.Tensor) or sparse.issparse(value):
            yield from _array_parts(value)
        elif isinstance(value, pd.DataFrame | pd.Series | pd.Index):
            yield from (value.to_numpy(), getattr(value, "axes", None))
        elif type(value) in (list, tuple):
            yield from ("sequence", *value)
        elif isinstance(value, set | frozenset):
            yield from ("set", *sorted(map(self.of, value)))
        elif isinstance(value, dict) and not hasattr(value, "predict"):
            yield from ("dict", *sorted(self.of(k) + self.of(v) for k, v in value.items()))
        elif isinstance(value, type | types.FunctionType | types.CodeType | types.ModuleType):
            yield from _code_parts(value)
        else:
            yield from (type(value).__name__, _state(value))


def _array_parts(array: Any) -> Iterator[Any]:
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu().to_dense()
        array = (array.double() if array.is_floating_point() else array).numpy()
    yield array.shape
    if sparse.issparse(array):
        rows = sparse.csr_array(array, copy=True)
        rows.sum_duplicates()
        yield from (rows.data, rows.indices.astype(np.int64), rows.indptr.astype(np.int64))
    elif array.dtype.names:
        yield from (array[name] for name in array.dtype.names)
    elif array.dtype.kind in "biufc":
        array = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        yield from (array.dtype.str, hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest())
    else:
        yield from array.ravel().tolist()


def _code_parts(code: Any) -> Iterator[Any]:
    """A name and, for a function that no library stands behind, its instructions and globals."""
    if isinstance(code, types.CodeType):
        yield from (code.co_code, code.co_consts, code.co_names)
        return
    yield (name := getattr(code, "__qualname__", code.__name__))
    if isinstance(code, types.FunctionType) and ("<" in name or code.__module__ == "__main__"):
        yield from (code.__code__, code.__defaults__, code.__kwdefaults__)
        yield [cell.cell_contents for cell in code.__closure__ or ()]
        yield {name: code.__globals__.get(name) for name in _global_names(code.__code__)}


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _global_names(inner)


def _module_state(module: torch.nn.Module, known: bool) -> Any:
    """Without gradients and hooks. What a ``known`` kind keeps in private is only scratch."""
    own = {k: v for k, v in vars(module).items() if k not in _TORCH_STATE}
    settings = {k: v for k, v in own.items() if not (known and k[0] == "_")}
    buffers = {} if known else dict(module.named_buffers(recurse=False))
    return settings, list(module.named_children()), buffers | dict(module.state_dict())


def _fields(record: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The first fields of a dataclass, and those added since that differ from an older model's."""
    kind = _KINDS.get(type(record), "")
    values = {part.name: getattr(record, part.name) for part in dataclasses.fields(record)}
    values, older = without_guesses(kind, values), added_fields(kind)
    added = {name: values.pop(name) for name in older}
    digest = _Digests().of
    return values, {name: new for name, new in added.items() if digest(new) != digest(older[name])}


def _state(value: Any) -> Any:
    """What an object's answers depend on."""
    kind, library = type(value), library_of(value)
    if isinstance(value, DescribedModel):
        info = describe(value)
        decides = info.net, info.smoothing, info.inner
        if doubt_about(value) is None:
            return decides
        # A subclass may read any attribute. None is what an older model has for a newer parameter.
        saved: Any = value.__getstate__()
        if "dur" in (history := vars(value).get("history_", ())):  # no two runs take the same time
            saved["history_"] = pack(history.drop(columns="dur"))
        return decides, {k: v for k, v in saved.items() if v is not None and k not in _BY_FORMAT}
    if isinstance(value, Incumbent):
        scoring = value.estimator, value.method, value.link, value.floor, value.scale
        return (*scoring, added) if (added := _fields(value)[1]) else scoring
    if dataclasses.is_dataclass(value) and library == "skfairdro":
        return operator.or_(*_fields(value))
    if isinstance(value, torch.nn.Module):
        return _module_state(value, known=library in ("skfairdro", "torch"))
    if isinstance(value, KDTree | BallTree):  # they count their own queries
        return np.asarray(value.data)
    if isinstance(value, np.random.RandomState | np.random.Generator):  # predict may advance it
        return None
    if kind.__name__ == "Booster" and library == "lightgbm":
        return value.model_to_string().partition("end of trees")[0], value.pandas_categorical
    if kind.__name__ == "Booster" and library == "xgboost":
        return bytes(value.save_raw())
    if isinstance(reduced := value.__reduce_ex__(4), str):
        return reduced
    _, arguments, state, *items = (*reduced, None, None, None)[:5]
    if isinstance(state, Mapping):
        state = {
            name: part
            for name, part in state.items()
            if name not in _INCIDENTAL
            and not isinstance(getattr(kind, str(name), None), cached_property)
        }
    return arguments, state, [None if each is None else list(each) for each in items]


def type_name(model: object) -> str:
    """The name of the model's type; for a frozen model, of what is inside."""
    if isinstance(model, FrozenEstimator):
        return type_name(model.estimator)
    return type(model).__name__


def plain_parameters(model: object, X: Any, called: str) -> dict[str, Any]:
    """What the model is ``called``, and its parameters at every depth; none without a model."""
    if model is None:
        return {}
    table, found = table_or_none(X), _parameters(model)
    columns = set() if table is None else set(column_names(table))
    plain: dict[str, Any] = {"model": called}
    for name, value in found.items():
        owner = found.get(name.rpartition("__")[0], model)
        plain[name] = _setting(value, None if isinstance(owner, DescribedModel) else columns)
    return plain


def _parameters(model: object) -> dict[str, Any]:
    """A frozen estimator keeps those of its own estimator to itself."""
    found = dict(model.get_params(deep=True)) if hasattr(model, "get_params") else {}
    for name, value in [("", model), *found.items()]:
        if isinstance(value, FrozenEstimator):
            prefix = f"{name}__" * bool(name) + "estimator__"
            found |= {prefix + key: each for key, each in _parameters(value.estimator).items()}
    return found


def _setting(value: Any, texts: Collection[Any] | None) -> Any:
    """A number or a text, or a short list or dict of them; for anything else, its type's name.

    A list of texts could be a column's levels, so it must be among ``texts``. None allows any, for
    the parameters of our own estimators, whose dicts may also hold lists.
    """
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Criterion | torch.device | np.dtype):
        return str(value)
    if type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
        items = [*value, *value.values()] if isinstance(value, Mapping) else value
        if texts is None or all(_is_harmless(item, texts) for item in items):
            if isinstance(value, Mapping):
                return {_setting(k, texts): _setting(v, texts) for k, v in value.items()}
            return type(value)(_setting(item, texts) for item in value)
    named = isinstance(value, type | FunctionType)
    return (value if named else type(value)).__name__


def _is_harmless(item: Any, texts: Collection[Any]) -> bool:
    return item in texts if isinstance(item, str) else isinstance(item, (*_SCALARS, np.number))
