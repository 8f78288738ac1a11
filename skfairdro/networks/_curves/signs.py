"""The signs of weights that make a curves net monotone in some columns.

Each unit has a direction: it moves with the logit (1), against it (-1), or does not see those
columns (0). A ReLU keeps a direction. So does a weighted sum, if each weight has the sign of the
directions at its two ends multiplied, and is zero from a unit with a direction to one without.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from skfairdro.networks._curves.layers import CurveLayer, Members

Limits = tuple[Tensor, Tensor, Tensor]
"""A parameter, and the least and the greatest value of each entry."""


def directions(n_units: int) -> Tensor:
    """The direction of each unit of one member's hidden layer."""
    return torch.tensor([1, -1, 0])[torch.arange(n_units) % 3]


def sign_limits(
    stem: CurveLayer, members: Members | None, monotone: Sequence[Sequence[int]]
) -> list[Limits]:
    """The limits for ``monotone``, which pairs each constrained column with its sign.

    They are those of each layer of the members, of the stem's lines and of its increments.
    """
    columns = torch.zeros(stem.linear.in_features, dtype=torch.int64)
    for column, sign in monotone:
        columns[column] = sign
    first, limits = torch.ones(stem.linear.out_features, dtype=torch.int64), []
    if members is not None:
        layers = [directions(weight.shape[1]) for weight in members.weights] + [first[:1].clone()]
        first[: members.n_hidden] = layers[0].repeat(members.n_members)
        limits = [
            _limits(weight, before[:, None], after)
            for weight, before, after in zip(members.weights, layers, layers[1:], strict=False)
        ]
    return [
        *limits,
        _limits(stem.linear.weight, columns, first[:, None]),
        _limits(stem.increments, columns[stem.curved.cpu(), None, None], first),
    ]


def _limits(weights: Tensor, source: Tensor, target: Tensor) -> Limits:
    free, sign = source == 0, source * target
    low = torch.where(free | (sign < 0), -torch.inf, 0.0)
    high = torch.where(free | (sign > 0), torch.inf, 0.0)
    return weights.detach(), low.to(weights), high.to(weights)
