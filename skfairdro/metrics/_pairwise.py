"""Independence, separation, sufficiency and Wasserstein distance, for the farthest two groups."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array

from skfairdro._data.containers import check_aligned
from skfairdro.metrics._criteria import (
    FALSE_POSITIVE_RATE,
    NEGATIVE_PREDICTIVE_VALUE,
    PRECISION,
    TRUE_POSITIVE_RATE,
    RateSet,
    Wasserstein,
)
from skfairdro.metrics._decisions import read_decisions
from skfairdro.metrics._gaps import fairness_gap, warn_of_omissions


def independence(
    y_true: ArrayLike | None, y_pred: ArrayLike, *, sensitive_features: Any, **options: Any
) -> float:
    """The largest difference in selection rate between two groups: the demographic parity gap.

    Parameters
    ----------
    y_true, y_pred, sensitive_features
        As in :func:`fairness_gap`.
    **options
        ``sample_weight``, ``missing_groups``, ``min_group_size`` or ``subgroup_depth``, likewise.

    Examples
    --------
    >>> from skfairdro.metrics import independence
    >>> independence([1, 0, 1, 0], [1, 1, 1, 0], sensitive_features=list("aabb"))
    0.5
    """
    return fairness_gap(y_true, y_pred, sensitive_features=sensitive_features, **options)


def separation(
    y_true: ArrayLike, y_pred: ArrayLike, *, sensitive_features: Any, **options: Any
) -> float:
    """The difference in true positive rate plus that in false positive rate, for the worst pair.

    This is a sum, from 0 to 2, where the equalized odds gap is the larger of the two.

    Parameters
    ----------
    y_true, y_pred, sensitive_features, **options
        As in :func:`independence`.

    Examples
    --------
    >>> from skfairdro.metrics import separation
    >>> separation([1, 1, 0, 1, 0], [1, 0, 1, 1, 0], sensitive_features=list("aaabb"))
    1.5
    """
    criterion = RateSet("separation", TRUE_POSITIVE_RATE, FALSE_POSITIVE_RATE)
    return _largest_sum(criterion, y_true, y_pred, sensitive_features, options)


def sufficiency(
    y_true: ArrayLike, y_pred: ArrayLike, *, sensitive_features: Any, **options: Any
) -> float:
    """The difference in precision plus that in negative predictive value, for the worst pair.

    It is NaN if some group always gets the same prediction.

    Parameters
    ----------
    y_true, y_pred, sensitive_features, **options
        As in :func:`independence`.

    Examples
    --------
    >>> from skfairdro.metrics import sufficiency
    >>> sufficiency([1, 0, 0, 1, 0], [1, 1, 0, 1, 0], sensitive_features=list("aaabb"))
    0.5
    """
    criterion = RateSet("sufficiency", PRECISION, NEGATIVE_PREDICTIVE_VALUE)
    return _largest_sum(criterion, y_true, y_pred, sensitive_features, options)


def wasserstein_distance(y_score: ArrayLike, *, sensitive_features: Any, **options: Any) -> float:
    """The largest 1-Wasserstein distance between two groups' scores, in the units of the scores.

    Parameters
    ----------
    y_score : array-like of shape (n_rows,)
        A score for each row, usually the probability of the favourable class.
    sensitive_features, **options
        As in :func:`independence`.

    Examples
    --------
    >>> from skfairdro.metrics import wasserstein_distance
    >>> wasserstein_distance([0.25, 0.5, 0.5, 0.75], sensitive_features=list("aabb"))
    0.25
    """
    check_aligned(y_score=y_score, sensitive_features=sensitive_features)
    scores = check_array(y_score, ensure_2d=False, dtype=np.float64, input_name="y_score")
    if scores.ndim != 1:
        raise ValueError(
            f"y_score has shape {scores.shape}; pass one score a row, such as proba[:, 1]."
        )
    decisions = read_decisions(None, None, sensitive_features, [], **options)
    cells = decisions.cells(Wasserstein())
    distance = cells.gap(None, np.column_stack([scores, scores]))
    warn_of_omissions(cells, distance)
    return distance


def _largest_sum(
    criterion: RateSet, y_true: Any, y_pred: Any, sensitive_features: Any, options: dict
) -> float:
    """The largest ``|a - a'| + |b - b'|`` over pairs: the wider range of ``a + b``, ``a - b``."""
    decisions = read_decisions(y_true, y_pred, sensitive_features, [criterion], **options)
    cells = decisions.cells(criterion)
    ranges = [
        np.ptp([a[both] + b[both], a[both] - b[both]], axis=1)
        for (a, b), both in zip(
            cells.values(decisions.predicted),
            cells.counted[:, 0] & cells.counted[:, 1],
            strict=True,
        )
        if both.sum() >= 2
    ]
    largest = float(np.max(ranges)) if ranges and cells.defined else np.nan
    warn_of_omissions(cells, largest)
    return largest
