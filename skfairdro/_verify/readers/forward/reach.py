"""All that the Python code of a ``forward`` can reach, if none of it differs between calls."""

import builtins
import dis
import inspect
import math
import re
import sys
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import pairwise, takewhile
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skfairdro._verify.model import Uncertifiable

_CONSTANTS = (type(None), bool, int, float, str, range, slice, np.bool_, np.ufunc)
_OF_TORCH = (Tensor, nn.Parameter, torch.dtype, torch.device, torch.Size)
_CONTAINERS = (list, tuple, set, frozenset, dict, OrderedDict)
_PLAIN_BASES = (object, nn.Module, SimpleNamespace, Namespace, *Namespace.__bases__)
_COMPILED = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
_LOOPS = (range, enumerate, zip, reversed, super)
_DATA_TYPES = (bool, int, float, str, list, tuple, Tensor, torch.FloatTensor, torch.DoubleTensor)
_FUNCTIONS = (len, abs, min, max, sum, round, any, all, iter, next, getattr, isinstance, F)
_TYPE_TESTS = (type, hasattr, callable, issubclass, torch.is_tensor)
# The trace sees every call of a function from here.
_TRACED = ("torch.nn.functional", "torch.functional", "torch._C._nn")
_LAYERS = "torch.nn.modules."
_CALLING = ("__call__", "_call_impl", "_wrapped_call_impl", "_compiled_call_impl")
# Special methods that make, copy, compare or print an object, and so take no part in a forward.
_ASIDE = {
    *("__init__", "__post_init__", "__new__", "__setattr__", "__delattr__", "__eq__", "__hash__"),
    *("__getstate__", "__setstate__", "__reduce__", "__deepcopy__", "__replace__", "__repr__"),
    *("__str__", "__annotate_func__"),
}
_KEEPS_STATE = "keeps state between calls"
_REFUSED_STEPS = {
    **dict.fromkeys(["STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"], _KEEPS_STATE),
    **dict.fromkeys(["STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"], "assigns to an item"),
    **dict.fromkeys(["MATCH_CLASS", "MATCH_SEQUENCE", "MATCH_MAPPING"], "branches on types"),
    "PUSH_EXC_INFO": "has a try or with block, which may branch on an error",
    "IMPORT_NAME": "imports a module",
}
# Any release may change what a step does. One joins once the tests of the trace have run on it.
_PYTHONS = ((3, 11), (3, 12), (3, 13), (3, 14))
_KNOWN_STEPS = re.compile(
    r"""NOP|RESUME|NOT_TAKEN|POP_TOP|COPY|SWAP|PUSH_NULL
    |(LOAD|STORE|DELETE)_(FAST\w*|DEREF)|LOAD_CLOSURE|MAKE_CELL|COPY_FREE_VARS
    |LOAD_(CONST|SMALL_INT|COMMON_CONSTANT|ASSERTION_ERROR|GLOBAL|ATTR|METHOD|SUPER_ATTR)
    |UNARY_\w+|BINARY_(OP|SUBSCR|SLICE)|(COMPARE|CONTAINS|IS)_OP|TO_BOOL
    |BUILD_(TUPLE|LIST|SET|MAP|CONST_KEY_MAP|SLICE|STRING)|UNPACK_(SEQUENCE|EX)
    |LIST_(APPEND|EXTEND|TO_TUPLE)|SET_(ADD|UPDATE)|MAP_ADD|DICT_(MERGE|UPDATE)
    |FORMAT_(VALUE|SIMPLE|WITH_SPEC)|CONVERT_VALUE
    |(POP_)?JUMP_\w+|(GET|FOR|POP)_ITER|END_FOR
    |KW_NAMES|PRECALL|CALL(_KW|_FUNCTION_EX|_INTRINSIC_1)?|MAKE_FUNCTION|SET_FUNCTION_ATTRIBUTE
    |RETURN_(VALUE|CONST|GENERATOR)|YIELD_VALUE|RAISE_VARARGS|RERAISE""",
    re.VERBOSE,
)


@lru_cache(maxsize=1024)
def instructions(code: CodeType) -> list[dis.Instruction]:
    """The steps of some compiled code, which exist also where its source does not."""
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


class Reach:
    """The functions, objects and tensors that a call of ``module`` may use, on any of its paths.

    An attribute counts as used on every object if any of the code names it. Raises
    ``Uncertifiable`` at anything that could make one call run otherwise than another.
    """

    def __init__(self, module: nn.Module) -> None:
        if sys.implementation.name != "cpython" or sys.version_info[:2] not in _PYTHONS:
            first, *_, last = (f"{major}.{minor}" for major, minor in _PYTHONS)
            raise Uncertifiable(f"its code can be checked only on CPython {first} to {last}")
        self._found: dict[int, Any] = {}
        self._names = {"forward"}
        self._holders: list[Any] = []
        self._contents: list[tuple[Any, list[Any]]] = []
        self._visit(module, "module")
        size = None
        while size != (size := (len(self._found), len(self._names))):
            for holder in self._holders:
                for name, value in self._attributes(holder):
                    self._visit(value, f"{type(holder).__name__}.{name}")
        if self._has([isinstance]) and self._has(_DATA_TYPES):  # a test of a layer's type is safe
            raise Uncertifiable("it branches on types, with isinstance")

    def of_type(self, kind: type) -> list[Any]:
        return [value for value in self._found.values() if isinstance(value, kind)]

    def check_unchanged(self) -> None:
        """Refuse a module that a call has changed, as the next call may then differ."""
        for container, before in self._contents:
            if list(map(id, _items(container))) != list(map(id, before)):
                raise Uncertifiable(f"it {_KEEPS_STATE}")

    def _has(self, values: Iterable[Any]) -> bool:
        return any(id(value) in self._found for value in values)

    def _visit(self, value: Any, name: str) -> None:
        if id(value) in self._found:
            return
        self._found[id(value)] = value
        if any(value is test for test in _TYPE_TESTS):
            raise Uncertifiable(f"it branches on types, with {name}")
        if not _is_inert(value):
            for part, label in self._parts(value, name):
                self._visit(part, label)

    def _parts(self, value: Any, name: str) -> Iterator[tuple[Any, str]]:
        """What ``value`` holds or uses, each with a name for messages."""
        parts: list[Any]
        if isinstance(value, FunctionType) and _home(value).startswith(_LAYERS):
            self._names.update(value.__code__.co_names)  # a subclass may define these
            return
        if isinstance(value, FunctionType) and not _is_of_torch(_home(value)):
            yield from self._uses(value, value.__code__)
            parts = [value.__defaults__, value.__kwdefaults__, vars(value)]
        elif type(value) in _CONTAINERS:
            self._contents.append((value, parts := _items(value)))
        elif isinstance(value, MethodType):
            parts = [value.__self__, value.__func__]
        elif type(value) is partial:
            parts = [value.func, value.args, value.keywords]
        elif type(value) in (property, staticmethod):
            parts = [value.fget if type(value) is property else value.__func__]
        elif all(map(_is_plain, type(value).__mro__)) and hasattr(value, "__dict__"):
            parts = self._hold(value)
        else:
            raise Uncertifiable(f"it uses {name}, which may be random, keep state or hide a branch")
        yield from ((part, name) for part in parts)

    def _hold(self, value: Any) -> list[Any]:
        """Follow the attributes of an object from here on. Gives a module's layers and tensors."""
        state = vars(value)
        self._holders.append(value)
        self._contents.append((state, _items(state)))
        if not isinstance(value, nn.Module):
            return []
        for name in _CALLING:
            if inspect.getattr_static(value, name) is not vars(nn.Module)[name]:
                raise Uncertifiable(f"{type(value).__name__} has a __call__ of its own")
        return [state["_modules"], state["_parameters"], state["_buffers"]]

    def _attributes(self, holder: Any) -> Iterator[tuple[str, Any]]:
        """Those that the code names or Python calls by itself, in every class that defines them."""
        any_name, kinds = self._has([getattr]), type(holder).__mro__
        for owner in (holder, *(kind for kind in kinds if kind not in _PLAIN_BASES)):
            for name, value in list(vars(owner).items()):
                if name.startswith("__"):
                    used = callable(value) and name not in _ASIDE
                else:
                    used = any_name or name in self._names
                if used:
                    yield name, value

    def _uses(self, function: FunctionType, code: CodeType) -> Iterator[tuple[Any, str]]:
        """What some ``code`` in ``function`` reads from outside it."""
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        steps = instructions(code)
        self._names.update(code.co_names)
        if why := _why_refused(steps, cells):
            raise Uncertifiable(f"{function.__qualname__} {why}")
        for at, step in enumerate(steps):
            name, before = step.argval, steps[at - 1]
            if (before.opname, before.argval) == ("LOAD_GLOBAL", "super"):
                continue  # the class in super(Net, self) is not called
            if step.opname == "LOAD_GLOBAL":
                value = function.__globals__.get(name, getattr(builtins, name, None))
                yield _followed(value, name, steps[at + 1 :])
            elif step.opname == "LOAD_DEREF" and name in cells:
                yield _followed(cells[name].cell_contents, name, steps[at + 1 :])
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield from self._uses(function, inner)


def _why_refused(steps: list[dis.Instruction], cells: dict[str, Any]) -> str | None:
    """Why some code is refused for its own steps, if it is. ``cells`` outlive the call."""
    for before, step in pairwise(steps):
        if step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in cells:
            return _KEEPS_STATE
        if step.opcode in dis.hasname and step.argval.startswith("__"):
            return f"uses {step.argval}, which may hide a branch on types"
        is_flag = before.opname == "LOAD_CONST" and isinstance(before.argval, bool | None)
        if step.opname == "IS_OP" and not is_flag:
            return "branches on the identity of objects, with is"
        if step.opname in _REFUSED_STEPS:
            return _REFUSED_STEPS[step.opname]
    unknown = [step.opname for step in steps if not _KNOWN_STEPS.fullmatch(step.opname)]
    return f"has the bytecode {unknown[0]}, which is not known to be safe" if unknown else None


def _followed(value: Any, name: str, steps: list[dis.Instruction]) -> tuple[Any, str]:
    """What a dotted name such as ``torch.nn.functional.relu`` stands for, and that name."""
    for step in takewhile(lambda step: step.opname in ("LOAD_ATTR", "LOAD_METHOD"), steps):
        if not isinstance(value, ModuleType | type):
            break
        value, name = getattr(value, step.argval, None), f"{name}.{step.argval}"
    return value, name


def _is_inert(value: Any) -> bool:
    """Whether it is a constant, or all that it does is fixed by its arguments or traced."""
    if type(value) in (*_CONSTANTS, *_OF_TORCH) or isinstance(value, np.number):
        return True
    if any(value is known for known in (*_LOOPS, *_DATA_TYPES, *_FUNCTIONS)):
        return True
    if isinstance(value, type):
        return issubclass(value, Exception) or value.__module__.startswith(_LAYERS)
    if inspect.isbuiltin(value):
        is_operator = value.__qualname__.startswith("_VariableFunctions")
        return is_operator or value.__self__ is math or value.__module__ in _TRACED
    return isinstance(value, FunctionType) and _home(value) in _TRACED


def _is_plain(kind: type) -> bool:
    """Whether a class is written in Python, so that its attributes show all that it does."""
    if kind in _PLAIN_BASES or kind.__module__.startswith(_LAYERS):
        return True
    in_c = any(isinstance(part, _COMPILED) for part in vars(kind).values())
    return not in_c and not _is_of_torch(kind.__module__)


def _home(function: FunctionType) -> str:
    """The module whose code it is. A decorator's wrapper claims that of what it wraps."""
    return function.__globals__.get("__name__", "")


def _is_of_torch(home: str) -> bool:
    return home.partition(".")[0] == "torch"


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
