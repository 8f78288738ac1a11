"""Directions along which an output keeps rising fastest, however far a row is moved."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from skfairdro._utils.norms import steepest

_N_TRIALS = 256
_N_STARTS = 8
_N_STEPS = 30


def find_rays(
    slopes: Callable[[Tensor], Tensor], directions: Tensor, n_moves: int, norm: float
) -> tuple[Tensor, Tensor]:
    """Unit moves that make each ``direction . slopes(move)`` large, and the values reached.

    ``slopes`` is differentiable and gives the outputs' rise per unit of distance, far out. This is
    a local search, each start the best of some seeded trials, so it serves lower bounds only.
    """
    generator = torch.Generator().manual_seed(0)
    wanted = directions.repeat_interleave(_N_STARTS, dim=0)
    trials = torch.randn(_N_TRIALS, n_moves, generator=generator, dtype=torch.float64)
    trials = F.normalize(trials, p=norm, dim=1)
    with torch.no_grad():
        scores = (directions @ slopes(trials).T).unflatten(1, (_N_STARTS, -1))
    moves = trials[scores.argmax(2) + torch.arange(0, _N_TRIALS, _N_TRIALS // _N_STARTS)].flatten(
        0, 1
    )
    best_moves, best = torch.zeros_like(moves), torch.full_like(wanted[:, 0], -math.inf)
    for step in range(_N_STEPS):
        moves = F.normalize(moves, p=norm, dim=1).requires_grad_()
        with torch.enable_grad():
            values = (slopes(moves) * wanted).sum(1)
            (gradient,) = torch.autograd.grad(values.sum(), moves)
        moves, values = moves.detach(), values.detach()
        better = (values > best) & moves.any(1)
        best_moves[better], best[better] = moves[better], values[better]
        # Whole steps first, which end the search for a linear model, then shorter and shorter.
        length = min(1.0, 0.85 ** (step - 4))
        moves = (1 - length) * moves + length * steepest(gradient.nan_to_num(0, 0, 0), norm)
    best, start = best.unflatten(0, (-1, _N_STARTS)).max(1)
    return best_moves[torch.arange(len(best)) * _N_STARTS + start], best
