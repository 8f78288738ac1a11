"""Where a column's curve may bend, and where a value lies among those points."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from skfairdro._utils.types import Array, Floats, Indices

N_KNOTS = 32
N_SPIKES = 255
MOST_CURVED = 32  # columns that learn increments
CLIP = 8.0  # where a score that is the value itself turns flat, in encoded units
_SPIKE_ROWS = 5
_LARGEST = 1e30  # differences between knots must fit in float32
_SMALLEST = 1e-20  # so that no two knots are within _TINY of each other
_TINY = 1e-30


class ColumnKnots(NamedTuple):
    """One column's points. Each array is filled up to its length by repeating its last entry.

    ``scores`` holds the normal score at each of the ``knots``, and ``passed`` the share of the rows
    above each interval. A spike is a narrow hat around a frequent value, and no two overlap.
    """

    knots: Floats
    scores: Floats
    passed: Floats
    spikes: Floats
    half_widths: Floats


def place_knots(column: Floats, crowded: bool = False) -> ColumnKnots:
    """The points for a column's non-missing values. All are exact in float32.

    Ranks make a jump beside a value that most rows have. In a ``crowded`` table no increments may
    be left to undo it, so there such a column is scored by its values.
    """
    single = column.clip(-_LARGEST, _LARGEST).astype(np.float32)
    single[np.abs(single) < _SMALLEST] = 0
    values, counts = np.unique(single if len(single) else [0], return_counts=True)
    values, ranks = values.astype(np.float64), (counts.cumsum() - counts / 2) / counts.sum()
    chosen = np.arange(len(values))
    if len(values) > N_KNOTS:
        # By the root of each value's frequency, so that one common value does not take them all.
        middles = np.sqrt(counts).cumsum() - np.sqrt(counts) / 2
        chosen = np.unique(middles.searchsorted(np.linspace(middles[0], middles[-1], N_KNOTS)))
    chosen = _filled(chosen, N_KNOTS)
    scores = np.array([-0.5, 0.5]) if len(values) == 2 else ndtri(ranks)
    if crowded and len(values) > 2 and counts.max() > counts.sum() / 2:
        scores = (values - values[counts.argmax()]).clip(-CLIP, CLIP)
    passed = (1 - (ranks[chosen][1:] + ranks[chosen][:-1]) / 2) * (np.diff(chosen) > 0)
    return ColumnKnots(values[chosen], scores[chosen], passed, *_place_spikes(values, counts))


def _place_spikes(values: Floats, counts: Indices) -> tuple[Floats, Floats]:
    """Hats that reach no other value. A column whose every value is a knot needs none."""
    chosen = largest(counts, N_SPIKES, above=_SPIKE_ROWS - 1)
    if len(values) <= N_KNOTS or not len(chosen):
        return np.empty(0), np.empty(0)
    spikes = values[chosen]
    # Wider than the rounding between training, in float32, and prediction.
    reach = np.maximum(_nearest(values)[chosen], 1e-4 * np.maximum(np.abs(spikes), 1))
    half_widths = 0.49 * np.minimum(reach, _nearest(spikes))
    return _filled(spikes, N_SPIKES), _filled(half_widths.astype(np.float32), N_SPIKES)


def largest(values: Array, most: int, above: float = -np.inf) -> Indices:
    """The positions, in order, of the ``most`` largest values, if they are ``above`` that."""
    best = np.argsort(-values, kind="stable")[:most]
    return np.sort(best[values[best] > above])


def _nearest(values: Floats) -> Floats:
    """The distance from each of some sorted values to the nearest other."""
    gaps = np.diff(values, prepend=-np.inf, append=np.inf)
    return np.minimum(gaps[:-1], gaps[1:])


def _filled(values: np.ndarray, length: int) -> np.ndarray:
    return values[np.arange(length).clip(max=len(values) - 1)]


def among_knots(values: Tensor, knots: Tensor) -> tuple[Tensor, Tensor]:
    """For rows by columns: the knot below each value, and the share of the way to the next.

    The knot is a position in the flattened ``knots``. A value past the ends counts as the end.
    """
    values = values.maximum(knots[:, 0]).minimum(knots[:, -1])
    below, flat = _first_reaching(values, knots[:, 1:], knots.shape[1]), knots.flatten()
    low = flat[below]
    return below, (values - low) / (flat[below + 1] - low).clamp(min=_TINY)


def among_spikes(values: Tensor, spikes: Tensor, half_widths: Tensor) -> tuple[Tensor, Tensor]:
    """For rows by columns: the nearest of the flattened ``spikes``, and the height of its hat."""
    nearest = _first_reaching(values, (spikes[:, 1:] + spikes[:, :-1]) / 2, spikes.shape[1])
    distance = (values - spikes.flatten()[nearest]).abs()
    height = (1 - distance / half_widths.flatten()[nearest].clamp(min=_TINY)).clamp(min=0)
    # Repeats of the last spike stand for that spike.
    n_repeats = (spikes == spikes[:, -1:]).sum(1) - 1
    last = (torch.arange(len(spikes), device=spikes.device) + 1) * spikes.shape[1] - 1 - n_repeats
    return nearest.minimum(last), height


def _first_reaching(values: Tensor, edges: Tensor, stride: int) -> Tensor:
    """The number of its column's sorted ``edges`` below each value, plus ``stride`` a column."""
    if torch.compiler.is_compiling():  # ONNX has no search
        below = (values[:, :, None] > edges).sum(2)
    else:
        below = torch.searchsorted(edges.contiguous(), values.detach().T.contiguous()).T
    return below + stride * torch.arange(len(edges), device=edges.device)
