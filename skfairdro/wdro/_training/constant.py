"""The Lipschitz constant that training descends."""

from itertools import combinations

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from skfairdro._utils.types import Floats, Indices
from skfairdro._verify import (
    build_circuit,
    class_logits,
    fast_constant,
    fold,
    product_constant,
    read_module,
)

# A network with more hidden units than this is trained against its product of norms.
_WIDEST_PENALTY = 640
_MOST_PAIRED_CLASSES = 64


def training_constant(
    module: nn.Module,
    n_inputs: int,
    columns: Indices,
    step: Floats,
    norm: float,
    regression: bool = False,
) -> Tensor:
    """A Lipschitz constant of a module that is being trained, differentiable in its weights.

    It bounds the slope of every difference of two logits, or of the prediction, when a unit of
    move changes the numeric inputs ``columns`` by ``step``. Raises ``Uncertifiable`` if none does.
    """
    stages, width = read_module(module, n_inputs, training=True)
    coordinates = np.arange(len(columns)), columns
    moves = sparse.coo_array((step, coordinates), shape=(len(columns), n_inputs))
    network = fold(stages if regression else class_logits(stages, width), moves)[1]
    directions = torch.eye(width if regression else max(width, 2), dtype=torch.float64)
    if not regression and width > _MOST_PAIRED_CLASSES:
        directions = 2 * (directions - 1 / width)  # the triangle inequality, through the mean
    elif not regression:
        first, second = torch.tensor(list(combinations(range(len(directions)), 2))).T
        directions = directions[first] - directions[second]
    circuit = build_circuit(network, norm, _WIDEST_PENALTY) if network.stages else None
    if circuit is None:
        return product_constant(network, directions, norm).max()
    return fast_constant(circuit, directions, norm).max()
