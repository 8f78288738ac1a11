"""Built-in networks by name."""

from collections.abc import Sequence

import torch
from torch import nn

from skfairdro.networks._architecture import Architecture, BuiltIn
from skfairdro.networks._mlp import MLP
from skfairdro.networks._residual import ResNet
from skfairdro.networks._tabular import TabularNet
from skfairdro.networks._transformer import Transformer

ARCHITECTURES: dict[str, type[BuiltIn]] = {"mlp": MLP, "resnet": ResNet, "transformer": Transformer}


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
) -> TabularNet:
    """The network ``name``, for a table with ``level_counts`` levels in its categorical columns."""
    spec = {
        "name": name,
        "n_numeric": int(n_numeric),
        "level_counts": [int(count) for count in level_counts],
        "hidden_layer_sizes": [int(size) for size in hidden_layer_sizes],
        "n_outputs": int(n_outputs),
    }
    stem, body = ARCHITECTURES[name].build(spec, torch.Generator().manual_seed(seed))
    return TabularNet(stem, body, spec)
