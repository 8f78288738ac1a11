"""Torch's functions as stages. Most are read as the layer that does the same."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import islice, takewhile
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.nn import functional as F

from skfairdro._verify.model import Uncertifiable
from skfairdro._verify.network import stages as st

Shape = tuple[int, ...]  # of one row
Read = tuple[list[st.Stage], Shape]
ReadLayer = Callable[[type, Any, Shape], Read]
"""Reads a layer of some type, from any object that has its attributes."""

_MOST_STAGES = 2000  # crossing connections repeat the stages that they share


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor as ``stages`` of the module's input. Views of one another have one ``memory``."""

    stages: tuple[st.Stage, ...]
    shape: Shape
    memory: object = field(default_factory=object)

    def then(self, stages: Sequence[st.Stage], shape: Shape) -> "Value":
        return Value((*self.stages, *stages), shape)


class RowCount(torch.SymInt):
    """Stands for the number of rows. Torch takes it as a size, and it has no value to give away."""

    def __init__(self) -> None:
        pass

    def _refuse(self, *_: Any) -> Any:
        raise Uncertifiable("it depends on the number of rows")

    node = property(_refuse)
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __bool__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __mod__ = _refuse


@dataclass(frozen=True)
class Call:
    """A call of ``function``, with a ``Value`` for each tensor that depends on the input."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    read_layer: ReadLayer

    def read(self) -> Value:
        """The result. Any error means that these arguments are not known."""
        return OPERATIONS[self.function](self, *self.args, **self.kwargs)

    def on(self, x: Tensor) -> Tensor:
        """The same call with another first argument, of any number of rows."""
        args, kwargs = with_rows((self.args[1:], self.kwargs), len(x))
        return self.function(x, *args, **kwargs)

    def as_layer(self, kind: type, x: Value, **attributes: Any) -> Value:
        return x.then(
            *self.read_layer(kind, SimpleNamespace(training=False, **attributes), x.shape)
        )

    def as_pool(self, x: Value, function: st.Function) -> Value:
        """Pooling stands for every linear ``function`` that has no negative weight."""
        return self.as_layer(nn.AvgPool1d, x, forward=function)


def with_rows(arguments: Any, n_rows: int) -> Any:
    """Nested arguments, with a number for each ``RowCount``."""
    return map_aggregate(arguments, lambda part: n_rows if isinstance(part, RowCount) else part)


def _same(call: Call, x: Value, *args: Any, **kwargs: Any) -> Value:
    return replace(x)


def _clone(call: Call, x: Value) -> Value:
    return x.then([], x.shape)


def _dropout(call: Call, x: Value, p: float, training: bool, inplace: bool) -> Value:
    if training and p:
        raise Uncertifiable("its dropout stays active; pass training=self.training")
    return replace(x)


def _reshape(call: Call, x: Value, *args: Any, **kwargs: Any) -> Value:
    return replace(call.as_layer(nn.Flatten, x, forward=call.on), memory=x.memory)


def _pool(call: Call, x: Value, *args: Any, **kwargs: Any) -> Value:
    return call.as_pool(x, call.on)


def _select(call: Call, x: Value, index: Any) -> Value:
    first, *rest = index
    past_rows = first is ... and sum(part is not None for part in rest) <= len(x.shape)
    if not (past_rows or (isinstance(first, slice) and first == slice(None))):
        raise ValueError("rows are selected")
    return replace(call.as_pool(x, call.on), memory=x.memory)


def _linear(call: Call, x: Value, weight: Tensor, bias: Tensor | None = None) -> Value:
    return call.as_layer(
        nn.Linear, x, weight=weight, bias=bias if bias is None else bias.expand(len(weight))
    )


def _product(call: Call, x: Value, other: Tensor) -> Value:
    if other.ndim == 1:
        return replace(_linear(call, x, other[None]), shape=x.shape[:-1])
    return _linear(call, x, other.t())


def _convolution(
    call: Call,
    x: Value,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return call.as_layer(nn.Conv2d, x, weight=weight, bias=bias, padding_mode="zeros", **options)


def _batch_norm(
    call: Call, x: Value, mean: Any, variance: Any, training: bool, **rest: Any
) -> Value:
    if training:
        raise Uncertifiable("its batch norm uses the statistics of the batch, so rows interact")
    return call.as_layer(nn.BatchNorm1d, x, running_mean=mean, running_var=variance, **rest)


def _activation(kind: type) -> Callable[..., Value]:
    return lambda call, x, inplace=False: call.as_layer(kind, x)


def _leaky_relu(call: Call, x: Value, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    return call.as_layer(nn.LeakyReLU, x, negative_slope=negative_slope)


def _gelu(call: Call, x: Value, approximate: str = "none") -> Value:
    return call.as_layer(nn.GELU, x, approximate=approximate)


def _softmax(kind: type) -> Callable[..., Value]:
    return lambda call, x, dim, dtype=None, _stacklevel=0: call.as_layer(kind, x, dim=dim)


def _for_each_entry(constant: Any, shape: Shape) -> Tensor:
    values = torch.as_tensor(constant, dtype=torch.float64, device="cpu")
    return values.broadcast_to(1, *shape).flatten().clone()


def _scaled(x: Value, factor: Any, shift: Any = 0.0) -> Value:
    stage = st.diagonal(_for_each_entry(factor, x.shape), _for_each_entry(shift, x.shape))
    return x.then([stage], x.shape)


def _sum(first: Value, second: Value) -> Value:
    """The stages that both start with, and then the sum of what remains of each."""
    if first.shape != second.shape:
        raise ValueError("the shapes are broadcast")
    pairs = zip(first.stages, second.stages, strict=False)
    n_shared = len(list(takewhile(lambda pair: pair[0] is pair[1], pairs)))
    skip, branch = sorted((first.stages[n_shared:], second.stages[n_shared:]), key=len)
    stages = (*first.stages[:n_shared], st.Residual(skip, branch))
    if any(islice(st.leaves(stages), _MOST_STAGES, None)):
        raise Uncertifiable(
            f"its connections cross so often that they make over {_MOST_STAGES} stages"
        )
    return Value(stages, first.shape)


def _add(call: Call, first: Any, other: Any) -> Value:
    x, other = (first, other) if isinstance(first, Value) else (other, first)
    return _sum(x, other) if isinstance(other, Value) else _scaled(x, 1.0, other)


def _subtract(call: Call, first: Any, other: Any) -> Value:
    if isinstance(other, Value):
        return _add(call, first, _scaled(other, -1.0))
    return _scaled(first, 1.0, -_for_each_entry(other, first.shape).view(1, *first.shape))


def _multiply(call: Call, first: Any, other: Any) -> Value:
    x, other = (first, other) if isinstance(first, Value) else (other, first)
    if isinstance(other, Value):
        raise Uncertifiable(
            "it multiplies two functions of the input, which has no Lipschitz constant"
        )
    return _scaled(x, other)


def _divide(call: Call, x: Value, other: Any) -> Value:
    return _scaled(x, 1 / torch.as_tensor(other, dtype=torch.float64))


def _join(call: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    """Side by side, as the sum of each part among zeros."""

    def placed(place: int, x: Tensor) -> Tensor:
        parts = [x.new_zeros(len(x), *each.shape) for each in tensors]
        return torch.cat([*parts[:place], x, *parts[place + 1 :]], dim)

    return reduce(_sum, (call.as_pool(x, partial(placed, at)) for at, x in enumerate(tensors)))


def _named(names: str, owners: Sequence[Any] = (torch, Tensor, F)) -> list[Any]:
    """The functions and methods of these names, and their forms that work in place."""
    found = (
        getattr(o, name + end, None) for o in owners for name in names.split() for end in ("", "_")
    )
    return [function for function in found if callable(function)]


CASTS = [*_named("float double to type type_as contiguous detach cpu", [Tensor]), torch.as_tensor]
_READERS: list[tuple[list[Any], Callable[..., Value]]] = [
    (CASTS, _same),
    (_named("clone"), _clone),
    ([F.dropout, F.dropout1d, F.dropout2d], _dropout),
    (_named("view reshape flatten unflatten squeeze unsqueeze"), _reshape),
    (_named("avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d mean sum"), _pool),
    ([Tensor.__getitem__], _select),
    ([F.linear], _linear),
    (_named("matmul mm __matmul__"), _product),
    ([F.conv2d], _convolution),
    ([F.batch_norm], _batch_norm),
    (_named("relu"), _activation(nn.ReLU)),
    (_named("tanh"), _activation(nn.Tanh)),
    (_named("sigmoid"), _activation(nn.Sigmoid)),
    ([F.silu], _activation(nn.SiLU)),
    (_named("leaky_relu"), _leaky_relu),
    ([F.gelu], _gelu),
    (_named("softmax"), _softmax(nn.Softmax)),
    (_named("log_softmax"), _softmax(nn.LogSoftmax)),
    (_named("add __add__ __radd__ __iadd__"), _add),
    (_named("sub __sub__ __isub__"), _subtract),
    ([Tensor.__rsub__], lambda call, x, other: _subtract(call, other, x)),
    (_named("neg __neg__"), lambda call, x: _scaled(x, -1.0)),
    (_named("mul __mul__ __rmul__ __imul__"), _multiply),
    (_named("div __truediv__ __itruediv__"), _divide),
    (_named("cat concat concatenate"), _join),
]
OPERATIONS = {function: read for functions, read in _READERS for function in functions}
