"""One call of a module, watched through a ``TorchFunctionMode``.

The module gets real tensors, and only this thread is affected. ``torch.fx`` would hand it proxies,
on which tests of types go astray, and would patch ``nn.Module`` for all threads meanwhile.
"""

import dis
import inspect
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from skfairdro._verify.model import Uncertifiable
from skfairdro._verify.readers.forward.operations import (
    CASTS,
    OPERATIONS,
    Call,
    Read,
    ReadLayer,
    RowCount,
    Value,
    with_rows,
)
from skfairdro._verify.readers.forward.reach import Reach, instructions

_N_ROWS = 3
_ON_ROWS = "it depends on the number of rows"
_SQUEEZED = f"{_ON_ROWS}, as its squeeze drops the axis of a single row"
_SIZES = ("shape", "size", "dim", "ndim")
_LOANS = {"__len__": _ON_ROWS, "dtype": "it branches on types, with dtype"}
_VALUES = (
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
    "__array__",
    "item",
    "tolist",
    "numpy",
    "data",
)
_IN_PLACE = ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__")
# What weights may go through: nothing that is random, or that reads gradients or stale memory.
_ON_CONSTANTS = {
    *("add", "sub", "mul", "div", "neg", "pow", "matmul", "__rsub__", "__rdiv__", "__rpow__"),
    *("abs", "exp", "log", "sqrt", "rsqrt", "square", "clamp", "clamp_min", "tril", "triu"),
    *("relu", "tanh", "sigmoid", "softplus", "softmax", "normalize", "norm", "sum", "mean"),
    *("t", "T", "mT", "transpose", "view", "reshape", "flatten", "squeeze", "unsqueeze", "clone"),
    *("__getitem__", "cat", "stack", "diag", "tensor", "zeros", "ones", "full", "eye", "arange"),
    *("device", *_SIZES, *_LOANS),
}


def read_forward(
    module: nn.Module, reach: Reach, example: Tensor, read_layer: ReadLayer, is_part: bool
) -> Read:
    """The stages of ``module`` on rows like the one ``example``, and the shape of its answer.

    Of several outputs it is the first, which skorch predicts from. If it ``is_part`` of a larger
    module, that may go on to compute with its answer.
    """
    x = example.expand(_N_ROWS, *example.shape).clone()
    trace = _Trace(x, reach.of_type(Tensor), read_layer)
    try:
        with trace:
            output = module(x)
    except Uncertifiable:
        raise
    except Exception as error:  # the user's code may fail in any way
        raise trace.refusal or Uncertifiable(f"it fails with {error!r}") from None
    if trace.refusal is not None:
        raise trace.refusal
    reach.check_unchanged()
    if trace.loan is not None:
        raise Uncertifiable(_LOANS[trace.loan.name])
    value = trace.described(output[0] if isinstance(output, tuple) and output else output)
    if not isinstance(value, Value):
        raise Uncertifiable("it returns no tensor that depends on its input")
    if trace.squeezed and is_part and value.shape:
        raise Uncertifiable(_SQUEEZED)
    return list(value.stages), value.shape


class _Unknown(Uncertifiable):
    """An operation that has no stages."""

    def __init__(
        self, name: str, how: str = ", which is not among the operations that can be certified"
    ) -> None:
        super().__init__(f"it calls {name.strip('_')}{how}")


class _Loan(NamedTuple):
    """``len(x)`` or ``x.dtype``, which may differ between calls and for which nothing can stand in.

    It must go straight into the operation that ``frame`` calls at one of ``offsets``.
    """

    name: str
    frame: FrameType
    offsets: range

    @classmethod
    def of(cls, name: str) -> "_Loan":
        frame = _caller()
        steps = instructions(frame.f_code)
        done = sum(step.offset <= frame.f_lasti for step in steps)
        later = steps[done + (steps[done - 1].opname == "PRECALL") :]
        pushing = ("LOAD_", "KW_NAMES", "PRECALL")
        between = list(takewhile(lambda step: step.opname.startswith(pushing), later))
        call, loads = later[len(between)], [s for s in between if s.opname.startswith("LOAD_")]
        n_after = sum(dis.stack_effect(step.opcode, step.arg) for step in loads)
        n_arguments = {"CALL": call.argval, "CALL_KW": (call.arg or 0) + 1}.get(call.opname, 0)
        if n_after >= n_arguments or later[0].opname in ("LOAD_ATTR", "LOAD_METHOD"):
            raise Uncertifiable(_LOANS[name])
        return cls(name, frame, range(later[0].offset, later[len(between) + 1].offset))

    def repaid(self, name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The arguments of the next operation, if that is the one."""
        if _caller() is self.frame and self.frame.f_lasti in self.offsets:
            if self.name == "dtype":
                return args
            if name in ("view", "reshape") and args[1:2] == (_N_ROWS,):
                return args[0], RowCount(), *args[2:]
        raise Uncertifiable(_LOANS[self.name])


def _caller() -> FrameType:
    """The frame of the user's code that has called torch."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("torch.", __name__)):
        frame = frame.f_back
    assert frame is not None
    return frame


class _Trace(TorchFunctionMode):
    """Knows each tensor as a constant or as a ``Value``. Any other has come by an unseen way."""

    def __init__(self, x: Tensor, constants: list[Tensor], read_layer: ReadLayer) -> None:
        super().__init__()
        self.read_layer, self.dtypes = read_layer, (x.dtype, torch.float64)
        # A tensor is kept beside its meaning, so that no other can take its id.
        self.known: dict[int, tuple[Tensor, Any]] = {id(c): (c, c) for c in constants}
        self.known[id(x)] = x, Value((), tuple(x.shape[1:]))
        self.loan: _Loan | None = None
        self.refusal: Uncertifiable | None = None
        self.squeezed = False  # whether a batch of one row would have lost its first axis

    def described(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        if id(argument) not in self.known:
            raise Uncertifiable("it uses a tensor that was made out of torch's sight")
        if (meaning := self.known[id(argument)][1]) is None:
            raise Uncertifiable("it changes a tensor in place, and then uses another view of it")
        return meaning

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _VALUES:
            raise Uncertifiable(f"it may branch on values, which it reads with {name.strip('_')}")
        if self.refusal is None:
            try:
                return self._follow(func, name, args, kwargs or {})
            except _Unknown as refusal:  # the call goes on, as a branch would be the better reason
                self.refusal = refusal
        args, kwargs = with_rows((args, kwargs or {}), _N_ROWS)
        return func(*args, **kwargs)

    def _follow(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.loan is not None and name != "device":
            args, self.loan = self.loan.repaid(name, args), None
        described = map_aggregate((args, kwargs), self.described)
        call = Call(func, *described, self.read_layer)
        first: Any = call.args[0] if args else None
        in_place = name in _IN_PLACE or kwargs.get("inplace") or (name[-1] == "_" != name[-2])
        if kwargs.get("out") is not None or (in_place and not isinstance(first, Value)):
            raise Uncertifiable(f"it keeps state between calls, with {name}")
        operands = _found(Value, described)
        if in_place and any(x is not first and x.memory is first.memory for x in operands):
            raise Uncertifiable("it changes a tensor in place by another view of it")
        if _found(RowCount, described) and name not in ("view", "reshape"):
            raise Uncertifiable(_ON_ROWS)
        if not (_found(Value, first) if func in CASTS and args else operands):
            if _found(RowCount, described) or not (name in _ON_CONSTANTS or func in CASTS):
                raise _Unknown(name)
            if isinstance(result := func(*args, **kwargs), Tensor):
                self.known[id(result)] = result, result
            return result
        if self.squeezed and (name in (*_SIZES, *_LOANS) or getattr(first, "shape", True)):
            raise Uncertifiable(_SQUEEZED)
        if name in (*_SIZES, *_LOANS, "device"):
            return self._answer(name, lambda: func(*args, **kwargs), first, *args[1:], **kwargs)
        value = self._read(call, name)
        args, kwargs = with_rows((args, kwargs), _N_ROWS)
        return self._record(func(*args, **kwargs), value, name, first if in_place else None)

    def _answer(self, name: str, real: Callable[[], Any], x: Value, dim: int | None = None) -> Any:
        """What the code may learn of a tensor: all that is the same for every batch."""
        if name in _LOANS:
            self.loan = _Loan.of(name)
        if name in ("shape", "size"):
            shape = RowCount(), *x.shape
            return shape if dim is None else shape[dim]
        return real()

    def _read(self, call: Call, name: str) -> Value:
        if call.function not in OPERATIONS:
            raise _Unknown(name)
        try:
            value = call.read()
        except Uncertifiable:
            raise
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            raise _Unknown(name, " across rows, or with arguments that are not known") from None
        if name.startswith("squeeze"):
            self.squeezed |= call.on(torch.zeros(1, *call.args[0].shape)).shape != (1, *value.shape)
        return value

    def _record(self, result: Any, value: Value, name: str, changed: Value | None) -> Tensor:
        if not isinstance(result, Tensor) or result.shape != (_N_ROWS, *value.shape):
            raise _Unknown(name)
        if result.dtype not in self.dtypes:
            raise Uncertifiable(f"it rounds to {result.dtype}, which is coarser than its weights")
        if changed is None:
            result = result.clone()  # a cast returns its argument for some dtypes only
        else:
            value = replace(value, memory=changed.memory)
            for key, (tensor, other) in self.known.items():
                if isinstance(other, Value) and other.memory is changed.memory:
                    self.known[key] = tensor, None
        self.known[id(result)] = result, value
        return result


def _found(kind: type, arguments: Any) -> list[Any]:
    """Those of some nested arguments that are of this kind."""
    parts: list[Any] = []
    map_aggregate(arguments, parts.append)
    return [part for part in parts if isinstance(part, kind)]
