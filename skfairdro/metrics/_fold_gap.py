"""The gap in one test fold, where a group that matters may have few rows, or none.

To drop such a group would hide its gap. To count it as it is would add its noise to the gap of
every fold, where no mean over the folds can cancel it.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from skfairdro._models.verdict import FairnessResult
from skfairdro._utils.types import Floats, Mask
from skfairdro.metrics._cells import Cells, DistributionCells, divide
from skfairdro.metrics._comparison import Comparison
from skfairdro.metrics._criteria import Criterion, resolve_criteria
from skfairdro.metrics._decisions import Decisions
from skfairdro.metrics._gaps import measure_gap, warn_of_omissions

_FEW = 20  # rows, for a model that has no min_group_size
# The chance that noise alone takes some small cell of a fold past its allowance. It can be lower
# where the model's own gap is there to show what the allowance hides.
_CHANCE, _CHANCE_BESIDE_OWN = 0.25, 0.05


def fold_gap(
    rows: Decisions, comparison: Comparison, criterion: Criterion, least: int | None
) -> float:
    """The gap, in which a cell with fewer than ``least`` rows counts only beyond its noise.

    ``least`` is the model's ``min_group_size``, if it has one. A cell that the model left out as
    too small stays out. One fold says little of a small cell, so the result is then no less than
    what the model's own verdict shows, which had more of its rows.
    """
    rows = replace(rows.within(comparison), min_group_size=_FEW if least is None else least)
    cells, verdict = rows.cells(criterion), _verdict_on_these(comparison)
    if least is None and not cells.large.any():  # too few rows in all to tell noise from a gap
        return measure_gap(replace(rows, min_group_size=1), criterion)
    bounded, absent = (True, False) if verdict is None else _bounded(cells, comparison, verdict)
    small = ~cells.large & bounded
    if not (absent or small.any()):
        return measure_gap(rows, criterion)
    values, centres, variances, of_one_row = _moments(cells, rows)
    small &= ~np.isnan(values)
    own = np.nan if verdict is None else _own_gap(cells, comparison, verdict)
    chance = _CHANCE if np.isnan(own) else _CHANCE_BESIDE_OWN
    allowance = special.ndtri(chance / 2 / max(small.sum(), 1)) ** 2 * variances
    beyond = np.sqrt(((values - centres) ** 2 - allowance).clip(0)) * np.sign(values - centres)
    every = cells.counting(cells.large | small)
    gap = float(every.spreads(np.where(small, centres + beyond, values)).max())
    if isinstance(cells, DistributionCells) and cells.comparable:  # small cells show only a mean
        gap = max(gap, cells.partial_gap(rows.predicted, rows.proba))
    if verdict is None or np.isnan(own):
        gap = gap if every.defined else np.nan
    else:
        noise = of_one_row / _fewest_fitted(cells, verdict) if every.defined else 0.0
        gap = float(np.maximum(gap, np.sqrt(max(own**2 - np.max(noise), 0.0))))
    warn_of_omissions(every, gap)
    return gap


def _verdict_on_these(comparison: Comparison) -> FairnessResult | None:
    """The model's verdict, if it seems to be on the same groups."""
    if comparison.verdict is None:
        return None
    fitted = Comparison.of_verdict(comparison.verdict)
    same = not comparison.other_attributes(fitted) and (comparison.places_in(fitted) >= 0).any()
    return comparison.verdict if same else None


def _bounded(cells: Cells, comparison: Comparison, verdict: FairnessResult) -> tuple[Mask, bool]:
    """The cells that were large in the fit, and whether a group that counted there is absent."""
    places = comparison.places_in(Comparison.of_verdict(verdict))
    counted, count = (np.append(verdict.groups[name], 0) for name in ("counted", "count"))
    # A group may have had enough rows for some of its rates only.
    scale = divide(count[places], np.rint(cells.groups.totals(cells.weight > 0)))
    bounded = (counted[places] > 0) | (cells.sizes * scale >= cells.rows.min_group_size)
    return bounded, bool(np.delete(counted, places).any())


def _moments(cells: Cells, rows: Decisions) -> tuple[Floats, Floats, Floats, Floats]:
    """Each cell's value, that of its stratum, and the variance of the distance between them.

    The variance takes the cell's own spread or its stratum's, whichever is larger: a few rows may
    all agree, or all be rare, by chance. Last comes, for each class and rate, the variance that
    one row has in the units of the gap.
    """
    members = (cells.groups.members() * (cells.weight / cells.weight.max())).tocsr()
    squared, strata = members * members, cells.groups.strata
    sums = np.zeros((5, *cells.sizes.shape))
    for c, r in np.ndindex(cells.sizes.shape[:2]):
        hit, trial = cells.row_terms((c, r), rows.predicted, rows.proba)
        sums[:2, c, r] = members @ hit, members @ trial
        sums[2:, c, r] = squared @ hit**2, squared @ (hit * trial), squared @ trial**2
    hits, trials, hit_squares, products, squares = sums

    def pooled(part: Floats) -> Floats:
        return part[..., strata].sum(axis=-1).repeat(strata.shape[1], axis=-1)

    centres = np.nan_to_num(divide(pooled(hits), pooled(trials)))
    residuals = hit_squares - 2 * centres * products + centres**2 * squares
    spread = np.nan_to_num(divide(pooled(residuals), pooled(squares)))
    others = 1 - divide(trials, pooled(trials))  # a cell is itself a part of its centre
    variances = divide(np.maximum(residuals, spread * squares), trials**2) * others
    of_one_row = np.nan_to_num(divide(spread, centres**2)) if cells.ratio else spread
    return divide(hits, trials), centres, variances, of_one_row.mean(axis=-1)


def _own_gap(cells: Cells, comparison: Comparison, verdict: FairnessResult) -> float:
    """The verdict's gap, on left-out rows if it has that; NaN unless it is the gap of ``cells``."""
    fitted, constraint = Comparison.of_verdict(verdict), verdict.request.constraint
    names = [] if constraint is None else [each.name for each in resolve_criteria(constraint)]
    if (
        cells.criterion.name not in names
        or verdict.pos_label != cells.rows.pos_label
        or comparison.other_reference(fitted)
        or fitted.other_reference(comparison)
        or comparison.partial_depth != fitted.partial_depth
    ):
        return np.nan
    gaps = verdict.gap if verdict.cross_fitted_gap is None else verdict.cross_fitted_gap
    return float(np.ravel(gaps)[names.index(cells.criterion.name)])


def _fewest_fitted(cells: Cells, verdict: FairnessResult) -> Floats:
    """For each class and rate, about how many rows the smallest cell of the verdict had."""
    entering = cells.sizes.sum(axis=-1) / cells.groups.totals(cells.weight > 0).sum()
    counts = verdict.groups["count"]
    fewest = counts[counts >= verdict.request.min_group_size].min() * entering
    return np.maximum(fewest, max(verdict.request.min_group_size, 1))
