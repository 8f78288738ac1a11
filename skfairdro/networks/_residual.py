"""Residual blocks, and the residual network for tables."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from skfairdro.networks._architecture import BuiltIn
from skfairdro.networks._tabular import InputLayer, linear_layer


class ResidualBlock(nn.Module):
    """The sum ``skip(x) + branch(x)``, in a form that can be certified.

    A module with its own ``forward`` gets no upper bound, because its children do not say what
    it computes. Write a skip connection with this block instead.

    Parameters
    ----------
    branch : torch.nn.Module
        The residual branch: linear layers, convolutions, batch norms, activations or further
        blocks, usually in a ``Sequential``.
    skip : torch.nn.Module, default=None
        The projection, for a branch that changes the shape. ``None`` is the identity.

    Notes
    -----
    The block's Lipschitz constant in the Euclidean norm is at most that of ``skip`` plus that of
    ``branch``. Each receives its own copy of the input, so in-place layers are safe.

    Examples
    --------
    >>> import torch
    >>> from torch import nn
    >>> from skfairdro.networks import ResidualBlock
    >>> branch = nn.Sequential(nn.Conv2d(1, 4, 3, stride=2, padding=1), nn.BatchNorm2d(4))
    >>> block = ResidualBlock(branch, skip=nn.Conv2d(1, 4, 1, stride=2))
    >>> block(torch.ones(5, 1, 8, 8)).shape
    torch.Size([5, 4, 4, 4])
    """

    def __init__(self, branch: nn.Module, skip: nn.Module | None = None) -> None:
        super().__init__()
        self.branch = branch
        self.skip = nn.Identity() if skip is None else skip

    def forward(self, x: Tensor) -> Tensor:
        """Add the two paths."""
        return self.skip(x.clone()) + self.branch(x.clone())


def dense_block(width: int, inner: int, generator: torch.Generator) -> ResidualBlock:
    """``x + W_2 relu(W_1 x + b_1) + b_2``, with ``inner`` units in the branch."""
    return ResidualBlock(
        nn.Sequential(
            linear_layer(width, inner, generator), nn.ReLU(), linear_layer(inner, width, generator)
        )
    )


class ResNet(BuiltIn):
    """A residual block for each hidden size.

    The blocks add to a stream as wide as the first size, which a linear layer reads at the end.
    """

    reads_sparse = True

    @staticmethod
    def build(
        spec: Mapping[str, Any], generator: torch.Generator
    ) -> tuple[nn.Module, nn.Sequential]:
        if not (sizes := spec["hidden_layer_sizes"]):
            raise ValueError(
                "module='resnet' has one block for each of hidden_layer_sizes, which is empty. "
                "Give at least one size, or use module='mlp' for a linear model."
            )
        stem = InputLayer(spec["n_numeric"], sum(spec["level_counts"]), sizes[0], generator)
        blocks = [dense_block(sizes[0], inner, generator) for inner in sizes]
        return stem, nn.Sequential(*blocks, linear_layer(sizes[0], spec["n_outputs"], generator))
