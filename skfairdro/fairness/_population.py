"""What rows that a model never saw say about its gap on the population, and how many it takes."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import ndtri

from skfairdro._data.groups.membership import Groups
from skfairdro._utils.types import Floats, Indices
from skfairdro.metrics._cells import Cells
from skfairdro.metrics._criteria import RateCriterion
from skfairdro.metrics._proportions import largest_gap_bound, largest_gap_floor

_POWER = 0.95  # the chance of passing for which rows are counted; overfitting takes some away


def gap_upper_bound(cells: Cells, predicted: Indices, alpha: float) -> float:
    """A figure below the population's gap with probability at most ``alpha``.

    Every cell takes part, however small. The rows must be unweighted and independent of the model.
    """
    hits, trials = _counts(cells, predicted)
    return max(
        largest_gap_bound(*counts, alpha, _is_ratio(cells), cells.groups.codes)
        for counts in zip(hits, trials, strict=True)
    )


def gap_interval(cells: Cells, predicted: Indices, alpha: float) -> tuple[float, float]:
    """Limits on the population's gap among the counted cells, each wrong at most ``alpha / 2``."""
    hits, trials = _counts(cells, predicted)
    low = high = 0.0
    for at, counted in enumerate(cells.counted.reshape(hits.shape)):
        if counted.sum() >= 2:
            counts = hits[at, counted], trials[at, counted]
            rest = _is_ratio(cells), cells.groups.codes[counted]
            low = max(low, largest_gap_floor(*counts, alpha / 2 / len(hits), *rest))
            high = max(high, largest_gap_bound(*counts, alpha / 2, *rest))
    return low, high


def standard_error(cells: Cells, predicted: Indices | None = None) -> float:
    """About the standard error of the gap between the two least certain counted cells."""
    hits, trials = _expected_fractions(cells, predicted)
    variances = cells.counted * _row_variance(cells, hits, trials) / np.maximum(trials, 1)
    return float(np.sqrt(np.sort(variances)[..., -2:].sum(axis=-1).max()))


def rows_needed(
    cells: Cells, predicted: Indices, bound: float, alpha: float, held_share: float
) -> Floats:
    """About how many rows each group needs, both parts together, for a fair model to pass."""
    hits, trials = _expected_fractions(cells, predicted)
    ordered_pairs = hits.size * (cells.groups.n_groups - 1)
    # The test's own width, plus the chance gap between the held-out rows and the training rows.
    errors = max(-ndtri(alpha), 0) - ndtri((1 - _POWER) / ordered_pairs) / np.sqrt(1 - held_share)
    held_trials = 2 * _row_variance(cells, hits, trials) * (errors / bound) ** 2
    rows = cells.groups.totals(cells.weight)
    usual = (trials.sum(axis=-1, keepdims=True) + 1) / (rows.sum() + 1)
    trials_a_row = (trials + 2 * usual) / (rows + 2)
    return (held_trials / held_share / trials_a_row).max(axis=(0, 1))


def with_every_value(groups: Groups) -> Groups:
    """Subgroups, with any value of a single column put back that was dropped as too small."""
    if groups.n_groups == groups.n_atoms and (groups.codes >= 0).all():
        return groups
    codes, members = [groups.codes], [groups.membership]
    alone = (groups.codes >= 0).sum(axis=1) == 1
    for column, values in enumerate(groups.atom_codes.T):
        dropped = np.setdiff1d(values, groups.codes[alone, column])
        codes.append(np.where(np.arange(len(groups.names)) == column, dropped[:, None], -1))
        atoms = np.flatnonzero(np.isin(values, dropped))
        entries = np.ones(len(atoms)), (np.searchsorted(dropped, values[atoms]), atoms)
        members.append(sparse.csr_array(entries, shape=(len(dropped), groups.n_atoms)))
    return replace(groups, codes=np.vstack(codes), membership=sparse.vstack(members, "csr"))


def _is_ratio(cells: Cells) -> bool:
    return isinstance(cells.criterion, RateCriterion) and cells.criterion.ratio


def _counts(cells: Cells, predicted: Indices) -> NDArray[np.int64]:
    """Hits and trials, each with a row for every class and rate and a column for every group."""
    counts = np.rint(cells.fractions(predicted)).astype(np.int64)
    return counts.reshape(2, -1, cells.groups.n_groups)


def _expected_fractions(cells: Cells, predicted: Indices | None) -> Floats:
    """Hits and trials. For want of a useful model, those of one between perfect and blind."""
    if predicted is not None and predicted.min() < predicted.max():
        return np.array(cells.fractions(predicted))
    assert isinstance(cells.criterion, RateCriterion)
    perfect = cells.confusion(cells.y)
    prior = perfect.sum(axis=(1, 2), keepdims=True) / perfect[0].sum()
    confusion = (perfect + perfect.sum(axis=-1, keepdims=True) * prior) / 2
    return np.stack([rate.fraction(confusion) for rate in cells.criterion.rates], axis=2)


def _row_variance(cells: Cells, hits: Floats, trials: Floats) -> Floats:
    """The variance that one trial adds to the gap, if all groups had the pooled rate."""
    rate = (hits.sum(axis=-1, keepdims=True) + 1) / (trials.sum(axis=-1, keepdims=True) + 2)
    return (1 - rate) / rate if _is_ratio(cells) else rate * (1 - rate)
