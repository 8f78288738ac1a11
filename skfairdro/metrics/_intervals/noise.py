"""The sampling error of every cell at once, by a multiplier bootstrap.

Each person's residuals are multiplied by one normal draw, so the errors are dependent just as the
cells are: under weights, overlapping subgroups, estimated groups and several rows for one person.
All that follows from them is approximate.
"""

from functools import cache, cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import ndtri

from skfairdro._utils.types import Array, Floats
from skfairdro.metrics._cells import Cells, DistributionCells, divide

_BUCKETS = 1024  # the people of one bucket share a draw
_FEWEST_DRAWS, _MOST_DRAWS, _MOST_ENTRIES = 64, 1024, 2**19


class Noise:
    """How the ``cells`` of some predictions would differ on other rows of the same population.

    Attributes
    ----------
    values : array shaped like ``cells.sizes``
        Each cell's statistic. A distribution is stood for by its mean.
    draws : array
        Errors that the values may have, along a new first axis, in the units of the gap.
    unit : array that broadcasts to ``values``
        How much of a value makes one unit of the gap: for a ratio the stratum's highest, else 1.
    errors : array like ``values``
        The standard error of the gap between each cell and its partner: the reference group, or
        else the most precise other cell of its stratum. It is zero for a cell that is not compared.
    parts : array like ``values``
        The cell's own part of that error. Any two add up to at least the error of their gap.
    distances : array like ``values``
        How far each cell is from its partner.
    """

    def __init__(self, cells: Cells, predicted: Any, proba: Any) -> None:
        self.cells, self._predictions = cells, (predicted, proba)
        shape, strata = cells.sizes.shape, cells.groups.strata
        n_draws = int(np.clip(_MOST_ENTRIES // cells.sizes.size, _FEWEST_DRAWS, _MOST_DRAWS))
        self.values, self.draws = np.zeros(shape), np.zeros((n_draws, *shape))
        for at in np.ndindex(shape[:2]):
            terms = cells.row_terms(at, predicted, proba)
            self.values[at], self.draws[:, *at] = _draw_errors(cells, at, *terms, n_draws)
        self._known = cells.counted & ~np.isnan(self.values)
        self.values[~self._known], self.draws[:, ~self._known] = 0, 0
        highest = self.values[..., strata].max(axis=-1).repeat(strata.shape[1], axis=-1)
        self.unit = np.maximum(highest, 1e-9) if cells.ratio else np.ones(1)
        self.draws /= self.unit

        variances = self.draws.var(axis=0)
        rank = np.where(self._known, np.where(cells.groups.is_reference, -1, variances), np.inf)
        order = strata[:, :1] + rank[..., strata].argsort(axis=-1, kind="stable")
        first, second = order[..., :1], order[..., 1:2]
        partners = np.where(strata == first, second, first).reshape(shape)

        def partner(values: Array) -> Array:
            return np.take_along_axis(values, np.broadcast_to(partners, values.shape), axis=-1)

        compared = self._known & partner(self._known)
        self.errors = compared * (self.draws - partner(self.draws)).std(axis=0)
        self.parts = self.errors * variances / (variances + partner(variances) + 1e-300)
        self.distances = compared * np.abs(self.values - partner(self.values)) / self.unit

    def _gaps(self, values: Floats) -> Floats:
        """For each draw, the widest difference between two ``values`` that are compared."""
        strata = self.cells.groups.strata
        high, low = (self.cells.ends[:, None] & self._known)[..., strata]
        highest = values[..., strata].max(axis=-1, where=high, initial=-np.inf)
        lowest = values[..., strata].min(axis=-1, where=low, initial=np.inf)
        return (highest - lowest).reshape(len(values), -1).max(axis=1, initial=0)

    @cached_property
    def _chance_gaps(self) -> Floats:
        return self._gaps(self.draws)

    @property
    def n_gaps(self) -> int:
        """How many independent differences are compared, and at least one."""
        n_strata = (self.errors[..., self.cells.groups.strata] > 0).any(axis=-1).sum()
        return max(int(np.count_nonzero(self.errors) - n_strata), 1)

    def errors_by_chance(self, level: float) -> float:
        """The gap that groups of equal values stay within at this ``level``, in standard errors.

        Those are the errors of the least precise pair. For two groups it is the normal quantile.
        """
        return float(np.quantile(self._chance_gaps, level) / (self.errors.max() + 1e-300))

    def floor(self, alpha: float) -> float:
        """A figure that the population's gap is below with a chance of about ``alpha``."""
        margins = ndtri(alpha / self.n_gaps) * self.parts * self.unit
        return max(self.cells.partial_gap(*self._predictions, margins), 0.0)

    def ceiling(self, alpha: float) -> float:
        """A figure that the population's gap is above with a chance of about ``alpha``.

        Any cell may be the one that is off, so this holds also if the model was tuned until the
        cells agreed on these rows.
        """
        if isinstance(self.cells, DistributionCells):
            gaps = self.cells.partial_gap(*self._predictions) + self._chance_gaps
        else:
            gaps = self._gaps(self.values / self.unit + self.draws)
        return float(np.quantile(gaps, 1 - alpha))


def _draw_errors(
    cells: Cells, at: tuple[int, int], hits: Floats, trials: Floats, n_draws: int
) -> tuple[Floats, Floats]:
    """Each group's weighted ``hits`` over its ``trials``, and draws of the error of that."""
    groups, people = cells.groups, cells.rows.people
    rows = np.flatnonzero(groups.atoms >= 0)
    weight = cells.weight[rows] / cells.weight[cells.weight > 0].mean()
    squares = groups.totals(cells.weight**2 * trials) / cells.weight[cells.weight > 0].mean() ** 2
    hits, trials = hits[rows], trials[rows]
    places = groups.atoms[rows], (rows if people is None else people[rows]) % _BUCKETS
    above, below = (
        (groups.membership @ sparse.csr_array((weight * each, places), (groups.n_atoms, _BUCKETS)))
        for each in (hits, trials)
    )
    sizes = below.sum(axis=1)
    values = divide(above.sum(axis=1), sizes)
    residuals = (above - below * np.nan_to_num(values)[:, None]).toarray()
    # A small group may show no spread by chance, so it gets at least that of all the rows.
    total = weight @ trials + 1e-300
    spread = weight @ np.square(hits - trials * (weight @ hits) / total) / total
    if people is not None:  # and a few people show little of how people differ
        squares = squares + 2 * np.square(sizes / np.maximum(cells.headcounts[at], 1))
    lacking = np.sqrt(np.maximum(spread * squares - np.square(residuals).sum(axis=1), 0))
    draws = _normals()[:n_draws]
    own = np.random.default_rng(1).normal(size=(n_draws, len(sizes)))
    return values, divide(draws @ residuals.T.astype(draws.dtype) + own * lacking, sizes)


@cache
def _normals() -> Array:
    return np.random.default_rng(0).standard_normal((_MOST_DRAWS, _BUCKETS), np.float32)
