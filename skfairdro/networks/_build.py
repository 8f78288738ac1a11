"""Built-in networks by name, and the user's from its class."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from skfairdro.networks._architecture import Architecture, BuiltIn, FirstFit
from skfairdro.networks._curves.architecture import Curves
from skfairdro.networks._mlp import MLP
from skfairdro.networks._residual import ResNet
from skfairdro.networks._tabular import TabularNet
from skfairdro.networks._transformer import Transformer

ARCHITECTURES: dict[str, type[BuiltIn]] = {
    "curves": Curves,
    "mlp": MLP,
    "resnet": ResNet,
    "transformer": Transformer,
}
# A constructor with one of these parameters is told the size, unless the user has set it.
_INPUT_NAMES = "input_dim", "input_units", "in_features", "n_features", "n_inputs"
_OUTPUT_NAMES = "output_dim", "output_units", "out_features", "n_classes", "n_outputs"


def builds_module(module: object) -> bool:
    """Whether ``module`` is a class or a function that gives a module, and not one itself."""
    return callable(module) and not isinstance(module, nn.Module)


def build_module(
    kind: Callable[..., Any], settings: Mapping[str, Any], n_inputs: int, n_classes: int
) -> nn.Module:
    """The user's module, from its class and its ``module__*`` parameters."""
    sizes = dict.fromkeys(_INPUT_NAMES, n_inputs) | dict.fromkeys(_OUTPUT_NAMES, n_classes or 1)
    signature, bound = inspect.signature(kind), getattr(kind, "keywords", {})  # of a partial
    told = sizes.keys() & signature.parameters.keys() - bound.keys()
    arguments = {name: sizes[name] for name in told} | dict(settings)
    name = getattr(kind, "__name__", kind)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise ValueError(
            f"module={name} cannot be built: {error}. Its parameters are "
            f"{list(signature.parameters)}, and each is set as module__<name>. One named input_dim "
            f"gets the number of inputs ({n_inputs}), and output_dim that of outputs."
        ) from None
    if not isinstance(module := kind(**arguments), nn.Module):
        raise ValueError(f"module={name} gave a {type(module).__name__}, not a torch.nn.Module.")
    return module


def architecture_of(module: nn.Module) -> Architecture:
    """What is known of ``module``. This is the one test of whether a net is built in."""
    if type(module) is TabularNet:
        return ARCHITECTURES[module.spec["name"]](module)
    return Architecture(module)


def build_network(
    name: str,
    n_numeric: int,
    level_counts: Sequence[int],
    hidden_layer_sizes: Sequence[int],
    n_outputs: int,
    seed: int = 0,
    **layout: Any,
) -> TabularNet:
    """The network ``name``, for a table with ``level_counts`` levels in its categorical columns."""
    spec = {
        "name": name,
        "n_numeric": int(n_numeric),
        "level_counts": [int(count) for count in level_counts],
        "hidden_layer_sizes": [int(size) for size in hidden_layer_sizes],
        "n_outputs": int(n_outputs),
        **layout,
    }
    stem, body = ARCHITECTURES[name].build(spec, torch.Generator().manual_seed(seed))
    return TabularNet(stem, body, spec)


def network_for(name: str, sizes: list[int] | None, fit: FirstFit, seed: int) -> TabularNet:
    """A new network ``name`` for the rows of ``fit``; without ``sizes``, of its default ones."""
    kind, encoder = ARCHITECTURES[name], fit.table.encoder
    sizes = kind.default_sizes(encoder) if sizes is None else sizes
    layout, buffers = kind.lay_out(fit, sizes)
    layout |= {"corrects": True} if encoder.n_scores else {}
    shape = encoder.n_numeric_inputs, encoder.level_counts, sizes
    network = build_network(name, *shape, fit.n_classes if fit.n_classes > 2 else 1, seed, **layout)
    network.load_state_dict(buffers, strict=False)
    if encoder.n_scores:
        kind(network).start_at_zero()
    return network
