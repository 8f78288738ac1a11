"""Local search for the worst move of a given length. It yields witnesses, never upper bounds."""

from collections.abc import Sequence

import numpy as np
import torch

from skfairdro._utils.norms import steepest, unit
from skfairdro._utils.types import Floats, Indices
from skfairdro._verify import Objective
from skfairdro.wdro._worst_case.sample import Sample, tolerating


def evaluate(sample: Sample, objective: Objective, rows: Indices, moves: Floats) -> Floats:
    """``objective`` of the moved rows; minus infinity where the model gives no number."""
    values = np.full(len(rows), -np.inf)
    for part in sample.chunks(len(rows)):
        with torch.no_grad(), tolerating(not sample.view.differentiable):
            values[part] = objective(sample.view.logits(rows[part], moves[part]), rows[part])
    return np.where(np.isfinite(values), values, -np.inf)


def gradient(
    sample: Sample, objective: Objective, rows: Indices, moves: Floats
) -> tuple[Floats, Floats]:
    """``objective`` and its gradient in the moves, which is zero if the model has none."""
    gradients = np.zeros(moves.shape)
    if not sample.view.differentiable:
        return evaluate(sample, objective, rows, moves), gradients
    values = np.empty(len(rows))
    with torch.enable_grad():
        for part in sample.chunks(len(rows)):
            delta = torch.tensor(moves[part], requires_grad=True)
            value = objective(sample.view.logits(rows[part], delta), rows[part])
            values[part] = value.detach().numpy()
            gradients[part] = torch.autograd.grad(value.sum(), delta)[0].numpy()
    gradients[~np.isfinite(gradients)] = 0
    return np.where(np.isfinite(values), values, -np.inf), sample.one_way(gradients)


def random_directions(sample: Sample, rows: Indices, rng: np.random.Generator) -> Floats:
    """A move of length one for each row, in the cells that can move."""
    noise = rng.standard_normal((len(rows), sample.n_movable))
    return steepest(sample.one_way(noise) * sample.view.movable[rows], sample.norm)


def climb(
    sample: Sample,
    objective: Objective,
    rows: Indices,
    distance: float,
    starts: Sequence[Floats],
    n_steps: int,
    rng: np.random.Generator,
) -> tuple[Floats, Floats]:
    """The best direction found for each row at ``distance``, and ``objective`` there.

    From the best of ``starts``, each step blends in the direction of steepest ascent. A model
    without gradients gets random directions, blended into the best so far.
    """
    values = np.array([evaluate(sample, objective, rows, distance * start) for start in starts])
    best = np.array(starts)[values.argmax(axis=0), np.arange(len(rows))]
    best_value, current = values.max(axis=0), best.copy()
    for step in range(n_steps + 1 if n_steps else 0):
        value, gradients = gradient(sample, objective, rows, distance * current)
        better = value > best_value
        best[better], best_value[better] = current[better], value[better]
        towards = steepest(gradients, sample.norm)
        if not sample.view.differentiable:
            current, towards = best, random_directions(sample, rows, rng)
        blend = 0.7 ** (step + 1)
        current = unit((1 - blend) * current + blend * towards, sample.norm)
    return best, best_value


def best_within(
    sample: Sample, objective: Objective, rows: Indices, radii: Floats, start: Floats, n_steps: int
) -> tuple[Floats, Floats]:
    """The best move found within each row's radius, and ``objective`` there, for a bounded view.

    The view proposes each move from the last, while that gains. ``start`` is within the radii.
    """
    best, best_value = start.copy(), evaluate(sample, objective, rows, start)
    active = np.arange(len(rows))
    for _ in range(n_steps):
        some = rows[active]
        moves = sample.view.propose(objective, some, best[active], radii[active], sample.norm)
        values = evaluate(sample, objective, some, moves)
        better = values > best_value[active]
        active = active[better]
        best[active], best_value[active] = moves[better], values[better]
    return best, best_value
