"""Built-in networks by name."""

from collections.abc import Sequence

import torch

from skfairdro.networks._residual import resnet
from skfairdro.networks._tabular import TabularNet, mlp
from skfairdro.networks._transformer import transformer

ARCHITECTURES = {"mlp": mlp, "resnet": resnet, "transformer": transformer}


def build_network(
    name: str,
    n_numeric: int,
    level_counts: Sequence[int],
    hidden_layer_sizes: Sequence[int],
    n_outputs: int,
    seed: int = 0,
) -> TabularNet:
    """The network ``name``, for a table with ``level_counts`` levels in its categorical columns."""
    sizes = {
        "n_numeric": int(n_numeric),
        "level_counts": [int(count) for count in level_counts],
        "hidden_layer_sizes": [int(size) for size in hidden_layer_sizes],
        "n_outputs": int(n_outputs),
    }
    generator = torch.Generator().manual_seed(seed)
    stem, body = ARCHITECTURES[name](
        n_numeric, level_counts, hidden_layer_sizes, n_outputs, generator
    )
    return TabularNet(stem, body, {"name": name, **sizes})
