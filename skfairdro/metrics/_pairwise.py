"""Independence, separation, sufficiency and Wasserstein distance, for the farthest two groups."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array

from skfairdro._data.containers import check_aligned
from skfairdro._utils.refusals import refuse
from skfairdro._utils.types import Indices
from skfairdro.metrics._cells import Cells
from skfairdro.metrics._criteria import (
    FALSE_POSITIVE_RATE,
    NEGATIVE_PREDICTIVE_VALUE,
    PRECISION,
    TRUE_POSITIVE_RATE,
    Criterion,
    RateSet,
    Wasserstein,
)
from skfairdro.metrics._gaps import fairness_gap, read_rows, shape_gaps, warn_of_omissions
from skfairdro.metrics._group_options import group_arguments


def independence(y_true: ArrayLike | None, y_pred: ArrayLike, **options: Any) -> Any:
    """The largest difference in selection rate between two groups: the demographic parity gap.

    Parameters
    ----------
    y_true, y_pred
        As in :func:`fairness_gap`.
    **options
        ``sensitive_features``, its other options on groups, and ``sample_weight``, likewise.

    Examples
    --------
    >>> from skfairdro.metrics import independence
    >>> independence([1, 0, 1, 0], [1, 1, 1, 0], sensitive_features=list("aabb"))
    0.5
    """
    return fairness_gap(y_true, y_pred, **options)


def separation(y_true: ArrayLike, y_pred: ArrayLike, **options: Any) -> Any:
    """The difference in true positive rate plus that in false positive rate, for the worst pair.

    This is a sum, from 0 to 2, where the equalized odds gap is the larger of the two.

    Parameters
    ----------
    y_true, y_pred, **options
        As in :func:`independence`, except for ``reference_group``.

    Examples
    --------
    >>> from skfairdro.metrics import separation
    >>> separation([1, 1, 0, 1, 0], [1, 0, 1, 1, 0], sensitive_features=list("aaabb"))
    1.5
    """
    criterion = RateSet("separation", TRUE_POSITIVE_RATE, FALSE_POSITIVE_RATE)
    return _measure(criterion, y_true, y_pred, options, _largest_sum)


def sufficiency(y_true: ArrayLike, y_pred: ArrayLike, **options: Any) -> Any:
    """The difference in precision plus that in negative predictive value, for the worst pair.

    It is NaN if some group always gets the same prediction.

    Parameters
    ----------
    y_true, y_pred, **options
        As in :func:`independence`, except for ``reference_group``.

    Examples
    --------
    >>> from skfairdro.metrics import sufficiency
    >>> sufficiency([1, 0, 0, 1, 0], [1, 1, 0, 1, 0], sensitive_features=list("aaabb"))
    0.5
    """
    criterion = RateSet("sufficiency", PRECISION, NEGATIVE_PREDICTIVE_VALUE)
    return _measure(criterion, y_true, y_pred, options, _largest_sum)


def wasserstein_distance(y_score: ArrayLike, **options: Any) -> Any:
    """The largest 1-Wasserstein distance between two groups' scores, in the units of the scores.

    Parameters
    ----------
    y_score : array-like of shape (n_rows,)
        A score for each row, usually the probability of the favourable class.
    **options
        As in :func:`independence`, except for ``reference_group``.

    Examples
    --------
    >>> from skfairdro.metrics import wasserstein_distance
    >>> wasserstein_distance([0.25, 0.5, 0.5, 0.75], sensitive_features=list("aabb"))
    0.25
    """
    check_aligned(y_score=y_score, **group_arguments(options)[0].given)
    scores = check_array(y_score, ensure_2d=False, dtype=np.float64, input_name="y_score")
    if scores.ndim != 1:
        raise ValueError(
            f"y_score has shape {scores.shape}; pass one score a row, such as proba[:, 1]."
        )
    both = np.column_stack([scores, scores])
    return _measure(Wasserstein(), None, None, options, lambda cells, _: cells.gap(None, both))


def _measure(
    criterion: Criterion,
    y_true: Any,
    y_pred: Any,
    options: dict[str, Any],
    gap: Callable[[Cells, Indices], float],
) -> Any:
    """A ``gap`` that has no direction, in each comparison."""
    data, known = group_arguments(options)
    accepted = {*data._fields, *known, "pos_label", "sample_weight"} - {"groups"}
    if unknown := options.keys() - accepted:
        raise TypeError(f"{criterion.name} got an unexpected keyword argument {min(unknown)!r}.")
    if options.get("reference_group") is not None:
        refuse("reference_group", "this constraint", criterion.name)
    rows, comparisons = read_rows(y_true, y_pred, [criterion], None, options)
    gaps = []
    for comparison in comparisons:
        cells = rows.within(comparison).cells(criterion)
        gaps.append(gap(cells, rows.predicted))
        warn_of_omissions(cells, gaps[-1])
    return shape_gaps(np.array(gaps), criterion, comparisons)


def _largest_sum(cells: Cells, predicted: Indices) -> float:
    """The largest ``|a - a'| + |b - b'|`` over pairs: the wider range of ``a + b``, ``a - b``."""
    (a, b), strata = cells.values(predicted).swapaxes(0, 1), cells.groups.strata
    sums, both = np.array([a + b, a - b])[..., strata], cells.counted.min(axis=1)[..., strata]
    highest = sums.max(axis=-1, where=both, initial=-np.inf)
    ranges = (highest - sums.min(axis=-1, where=both, initial=np.inf))[:, both.sum(axis=-1) >= 2]
    return float(ranges.max()) if ranges.size and cells.defined else np.nan
