"""Torch modules, rewritten as stages."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skfairdro._models.modules import evaluating, tensor_options
from skfairdro._utils.validation import own_method
from skfairdro._verify.model import Uncertifiable
from skfairdro._verify.network import stages as st
from skfairdro._verify.network.stages import Affine, Stage, dense, spectral_norm
from skfairdro._verify.readers.forward.operations import Read, Shape
from skfairdro._verify.readers.forward.reach import Reach
from skfairdro._verify.readers.forward.trace import read_forward
from skfairdro.networks import ResidualBlock, TabularNet
from skfairdro.networks._architecture import has_global_hooks, is_altered
from skfairdro.networks._curves.layers import CurveLayer
from skfairdro.networks._tabular import ClippedLayer, InputLayer
from skfairdro.networks._transformer import L2Attention, TokenLayer

_ROOT = "module"  # the path of the outermost module


def read_module(
    module: nn.Module, n_inputs: int, training: bool = False
) -> tuple[list[Stage], int]:
    """The stages of ``module`` on rows of ``n_inputs`` values, and its number of outputs.

    For ``training`` the stages follow the parameters' gradients, and describe the module as it
    will be in evaluation mode. A ``TabularNet`` starts with its stem on the numeric columns.
    """
    _check_global_hooks()
    stages, shape = _Reader(_ROOT, training, tensor_options(module)).read(module, (n_inputs,))
    if len(shape) > 1:
        raise Uncertifiable(f"The module returns an array of shape {shape} for each row.")
    return stages, math.prod(shape)


def as_relu_layers(module: nn.Module, n_inputs: int) -> nn.Sequential | None:
    """``module`` in float64, if it is linear layers with a ReLU between each two; else None."""
    try:
        stages, _ = read_module(module, n_inputs)
    except Uncertifiable:
        return None
    if len(stages) % 2 == 0 or any(stage is not st.RELU for stage in stages[1::2]):
        return None
    layers: list[nn.Module] = []
    for stage in stages[::2]:
        if not isinstance(stage, Affine) or stage.matrix is None:
            return None
        linear = nn.Linear(len(stage.matrix), len(stage.bias), device="meta")
        linear.weight, linear.bias = nn.Parameter(stage.matrix.T), nn.Parameter(stage.bias)
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def check_layers(module: nn.Module) -> None:
    """Refuse a module in which any layer may not compute what its type does."""
    _check_global_hooks()
    for path, layer in module.named_modules(prefix=_ROOT):
        _Reader(path, False).check(layer)


def _check_global_hooks() -> None:
    if has_global_hooks():
        raise Uncertifiable("A global forward hook is registered, and may change any layer.")


@dataclass(frozen=True)
class _Reader:
    """Where in the module the reading is. ``options`` are the dtype and device of its input."""

    path: str
    training: bool
    options: dict[str, Any] = field(default_factory=dict)

    def read(self, layer: nn.Module, shape: Shape) -> Read:
        if type(layer) not in _LAYERS and (why := _why_unknown(layer)):
            raise self.refusal(layer, why)
        self.check(layer)
        return _LAYERS.get(type(layer), _traced)(self, layer, shape)

    def inside(self, name: object) -> "_Reader":
        return replace(self, path=f"{self.path}.{name}")

    def refusal(self, layer: nn.Module, why: str) -> Uncertifiable:
        return Uncertifiable(f"{self.path} ({type(layer).__name__}) {why}.")

    def check(self, layer: nn.Module) -> None:
        """Refuse a layer that may not compute what its type does."""
        if name := own_method(layer):
            raise self.refusal(layer, f"has its own {name}, set on the instance")
        if is_altered(layer):
            raise self.refusal(layer, "has a forward hook, which may change what it computes")
        for tensor in layer.parameters(recurse=False):
            if type(tensor) not in (Tensor, nn.Parameter):
                raise self.refusal(layer, f"has weights of type {type(tensor).__name__}")
            if tensor.dtype not in (torch.float32, torch.float64):
                raise self.refusal(layer, f"computes in {tensor.dtype}; use float32 or float64")

    def check_mode(self, layer: nn.Module) -> None:
        if layer.training and not self.training:
            raise self.refusal(layer, "is in training mode; call eval() on the module")

    def weights(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to_dense()  # such as a graph's adjacency
        if self.training:
            return tensor.to("cpu", torch.float64)
        return tensor.detach().to("cpu", torch.float64, copy=True)

    def bias(self, layer: Any, width: int) -> Tensor:
        zeros = torch.zeros(width, dtype=torch.float64)
        return zeros if layer.bias is None else self.weights(layer.bias)


def _why_unknown(layer: nn.Module) -> str | None:
    """Why a layer that is not in ``_LAYERS`` is not worth tracing, if it is not."""
    attention = nn.MultiheadAttention | nn.TransformerEncoderLayer | nn.TransformerEncoder
    if any(isinstance(part, attention) for part in layer.modules()):
        return "uses dot-product attention, which has no Lipschitz constant"
    if any(map(nn.utils.parametrize.is_parametrized, layer.modules())):
        return "has a parametrization; remove it with torch's remove_parametrizations"
    if type(layer).__module__.startswith("torch."):
        return "is not among the layers that can be certified"
    return None


def _traced(reader: _Reader, layer: nn.Module, shape: Shape) -> Read:
    """A class with a ``forward`` of its own."""
    for path, part in layer.named_modules(prefix=reader.path):
        replace(reader, path=path).check(part)
        replace(reader, path=path).check_mode(part)

    def read_layer(kind: type, attributes: Any, shape: Shape) -> Read:
        try:
            return _LAYERS[kind](reader, attributes, shape)
        except Uncertifiable:  # the trace says which call it was
            raise ValueError from None

    mode = evaluating(layer) if reader.training else nullcontext()
    try:
        with mode, torch.inference_mode(False), torch.set_grad_enabled(reader.training):
            reach = Reach(layer)
            if any(map(is_altered, reach.of_type(nn.Module))):  # in a plain list, say
                raise Uncertifiable("it calls a layer that has a forward hook")
            example = torch.zeros(shape, **reader.options)
            return read_forward(layer, reach, example, read_layer, is_part=reader.path != _ROOT)
    except (Uncertifiable, RecursionError) as cause:
        raise reader.refusal(layer, f"has a forward that no trace can vouch for: {cause}") from None


def _sequential(reader: _Reader, layer: nn.Sequential, shape: Shape) -> Read:
    stages: list[Stage] = []
    for name, child in layer._modules.items():  # noqa: SLF001  # children() drops repeats
        assert child is not None
        more, shape = reader.inside(name).read(child, shape)
        stages += more
    return stages, shape


def _residual(reader: _Reader, layer: ResidualBlock, shape: Shape) -> Read:
    skip, skipped = reader.inside("skip").read(layer.skip, shape)
    branch, shape = reader.inside("branch").read(layer.branch, shape)
    if skipped != shape:
        raise reader.refusal(layer, f"adds shapes {skipped} and {shape} by broadcasting")
    return [st.Residual(skip, branch)], shape


def _tabular(reader: _Reader, layer: TabularNet, shape: Shape) -> Read:
    stem, inner = layer.stem, reader.inside("stem")
    inner.check(stem)
    if type(stem) in (InputLayer, ClippedLayer):
        first, shape = inner.inside("linear").read(stem.get_submodule("linear"), shape)
        if isinstance(stem, ClippedLayer) and not reader.training:  # it raises no constant
            ends = {"min": inner.weights(stem.low), "max": inner.weights(stem.high)}
            first = [st.Opaque(partial(torch.clamp, **ends), 1.0), *first]
    elif type(stem) is TokenLayer:
        first = [dense(inner.weights(stem.matrix()), inner.weights(stem.bias).flatten())]
        shape = tuple(stem.bias.shape)
    elif type(stem) is CurveLayer:
        why = "have no Lipschitz penalty" if reader.training else "are read only in an estimator"
        raise inner.refusal(stem, f"learns curves, which {why}")
    else:
        raise inner.refusal(stem, "is not a stem that the net was built with")
    body, shape = reader.inside("body").read(layer.body, shape)
    return first + body, shape


def _attention(reader: _Reader, layer: L2Attention, shape: Shape) -> Read:
    return [st.Attention(reader.weights(layer.query), reader.weights(layer.value), shape[0])], shape


def _linear(reader: _Reader, layer: nn.Linear, shape: Shape) -> Read:
    matrix = reader.weights(layer.weight).T
    n_inputs, width = matrix.shape
    if shape[-1:] != (n_inputs,):
        raise reader.refusal(layer, f"expects {n_inputs} inputs and gets the shape {shape}")
    if len(shape) == 1:
        return [dense(matrix, reader.bias(layer, width))], (width,)
    stage = Affine(
        lambda x: (x.unflatten(1, (-1, n_inputs)) @ matrix).flatten(1),
        reader.bias(layer, width).repeat(math.prod(shape[:-1])),
        lambda scale: spectral_norm(matrix * scale.view(-1, width).abs().amax(0)),
    )
    return [stage], (*shape[:-1], width)


def _shape_after(reader: _Reader, layer: nn.Module, function: st.Function, shape: Shape) -> Shape:
    """The shape of a row after ``function``, which must leave the rows apart."""
    refusal = reader.refusal(layer, f"does not work row by row on rows of shape {shape}")
    shapes = set()
    for n_rows in (2, 3):
        try:
            output = function(torch.zeros(n_rows, *shape, dtype=torch.float64))
        except (RuntimeError, IndexError, ValueError):
            raise refusal from None
        if output.shape[:1] != (n_rows,):
            raise refusal
        shapes.add(tuple(output.shape[1:]))
    if len(shapes) > 1:
        raise refusal
    return shapes.pop()


def _on_flat(function: st.Function, shape: Shape) -> st.Function:
    return lambda x: function(x.reshape(len(x), *shape))[..., None].flatten(1)


def _convolution(reader: _Reader, layer: nn.Conv2d, shape: Shape) -> Read:
    if layer.padding_mode != "zeros" or len(shape) != 3:
        raise reader.refusal(layer, "needs zero padding and rows of shape (channel, height, width)")
    kernel = reader.weights(layer.weight)
    options = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
    convolve = partial(F.conv2d, weight=kernel, **options)
    after = _shape_after(reader, layer, convolve, shape)

    def gain(scale: Tensor) -> Tensor:
        scaled = kernel.flatten(2) * scale.view(len(kernel), -1).abs().amax(1)[:, None, None]
        by_position = spectral_norm(scaled.permute(2, 0, 1)).sum()
        by_patch = math.sqrt(scaled.shape[2]) * spectral_norm(scaled.flatten(1))
        return torch.minimum(by_position, by_patch)

    bias = reader.bias(layer, len(kernel)).repeat_interleave(math.prod(after[1:]))
    return [Affine(_on_flat(convolve, shape), bias, gain)], after


def _batch_norm(reader: _Reader, layer: Any, shape: Shape) -> Read:
    reader.check_mode(layer)
    if layer.running_mean is None or layer.running_var is None:
        raise reader.refusal(layer, "keeps no running statistics, so rows affect each other")
    if shape[:1] != layer.running_mean.shape:
        raise reader.refusal(layer, f"does not fit rows of shape {shape}")
    scale = (reader.weights(layer.running_var) + layer.eps).rsqrt()
    if layer.weight is not None:
        scale = scale * reader.weights(layer.weight)
    bias = reader.bias(layer, shape[0]) - reader.weights(layer.running_mean) * scale
    scale, bias = (vector.repeat_interleave(math.prod(shape[1:])) for vector in (scale, bias))
    return [st.diagonal(scale, bias)], shape


def _average_pool(reader: _Reader, layer: nn.Module, shape: Shape) -> Read:
    after = _shape_after(reader, layer, layer.forward, shape)
    pool, width = _on_flat(layer.forward, shape), math.prod(after)

    @torch.inference_mode(False)  # in which every derivative would be zero
    def gain(scale: Tensor) -> Tensor:
        # All weights have one sign, so these are the absolute sums of the rows and the columns.
        ones = torch.ones(1, math.prod(shape), dtype=torch.float64)
        rows, columns = torch.autograd.functional.vjp(pool, ones, ones.new_ones(1, width))
        return scale.abs().max() * (rows.abs().max() * columns.abs().max()).sqrt()

    return [Affine(pool, torch.zeros(width, dtype=torch.float64), gain)], after


def _reshape(reader: _Reader, layer: nn.Module, shape: Shape) -> Read:
    return [], _shape_after(reader, layer, layer.forward, shape)


def _dropout(reader: _Reader, layer: nn.Module, shape: Shape) -> Read:
    reader.check_mode(layer)
    return [], shape


def _softmax(reader: _Reader, layer: Any, shape: Shape, log: bool = False) -> Read:
    if len(shape) != 1 or layer.dim not in (None, 1, -1):
        raise reader.refusal(layer, "does not act on each row's own outputs")
    return [st.log_softmax(shape[0]) if log else st.SOFTMAX], shape


def _entrywise(choose: Callable[[Any], Stage]) -> Callable[[_Reader, Any, Shape], Read]:
    return lambda reader, layer, shape: ([choose(layer)], shape)


_LAYERS: dict[type, Callable[[_Reader, Any, Shape], Read]] = {
    nn.Sequential: _sequential,
    ResidualBlock: _residual,
    TabularNet: _tabular,
    L2Attention: _attention,
    nn.Linear: _linear,
    nn.Conv2d: _convolution,
    nn.Identity: lambda reader, layer, shape: ([], shape),
    nn.ReLU: _entrywise(lambda layer: st.RELU),
    nn.LeakyReLU: _entrywise(lambda layer: st.leaky_relu(float(layer.negative_slope))),
    nn.Tanh: _entrywise(lambda layer: st.TANH),
    nn.Sigmoid: _entrywise(lambda layer: st.SIGMOID),
    nn.GELU: _entrywise(lambda layer: st.GELU if layer.approximate == "none" else st.TANH_GELU),
    nn.SiLU: _entrywise(lambda layer: st.SILU),
    **dict.fromkeys([nn.BatchNorm1d, nn.BatchNorm2d], _batch_norm),
    **dict.fromkeys([nn.AvgPool1d, nn.AvgPool2d], _average_pool),
    **dict.fromkeys([nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d], _average_pool),
    **dict.fromkeys([nn.Flatten, nn.Unflatten], _reshape),
    **dict.fromkeys([nn.Dropout, nn.Dropout1d, nn.Dropout2d], _dropout),
    nn.Softmax: _softmax,
    nn.LogSoftmax: partial(_softmax, log=True),
}
