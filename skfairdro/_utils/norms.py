"""The l1, l2 and maximum norms of moves, along the last axis of a tensor or an array."""

import math
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from skfairdro._utils.types import Floats
from skfairdro._utils.validation import Rule, number

Vectors = TypeVar("Vectors", Tensor, Floats)

DUAL_NORM = {1: math.inf, 2: 2, math.inf: 1}
NORM = Rule("1, 2 or inf", lambda norm: number(1, ends="[]").accepts(norm) and norm in DUAL_NORM)


def length(moves: Vectors, norm: float) -> Vectors:
    """The norm of each move, which may have no entries."""
    if not moves.shape[-1]:
        return moves.sum(-1)
    if isinstance(moves, Tensor):
        return torch.linalg.vector_norm(moves, norm, dim=-1)
    return np.linalg.norm(moves, norm, axis=-1)


def dual_norm(gradients: Vectors, norm: float) -> Vectors:
    """The most that a linear function gains from a move of length one in ``norm``."""
    return length(gradients, DUAL_NORM[norm])


def unit(moves: Vectors, norm: float) -> Vectors:
    """Each move at length one; no move stays none."""
    lengths = length(moves, norm)[..., None]
    return moves / (lengths + (lengths == 0))


def steepest(gradients: Vectors, norm: float) -> Vectors:
    """The moves of length one that attain ``dual_norm``."""
    if norm == 2:
        return unit(gradients, 2)
    if not isinstance(gradients, Tensor):
        return steepest(torch.tensor(gradients), norm).numpy()
    if norm == math.inf:
        return gradients.sign()
    return gradients.sign() * F.one_hot(gradients.abs().argmax(-1), gradients.shape[-1])
