"""Survey weights, as an audit reads them."""

from typing import Any

import numpy as np

from skfairdro._data.containers import check_aligned, count_rows, take_rows
from skfairdro._utils.types import Floats
from skfairdro._utils.validation import check_sample_weight

_WIDEST_RATIO = 1e100  # the squares of the weights must not vanish


def weighted_rows(sample_weight: Any, **given: Any) -> tuple[Floats | None, dict[str, Any]]:
    """The positive weights, scaled to at most 1, and the same rows of each ``given`` container.

    Equal weights come back as None, so that their audit is the unweighted one.
    """
    if sample_weight is None:
        return None, given
    check_aligned(**given, sample_weight=sample_weight)
    try:
        np.asarray(sample_weight, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"sample_weight must hold a number for each row ({error}).") from error
    weight = check_sample_weight(sample_weight, count_rows(sample_weight, "sample_weight"))
    if not weight.all():
        rows = np.flatnonzero(weight)
        weight, given = weight[rows], {name: take_rows(each, rows) for name, each in given.items()}
    weight = weight / weight.max()
    if weight.min() < 1 / _WIDEST_RATIO:
        raise ValueError(
            f"sample_weight has weights more than {_WIDEST_RATIO:g} times as large as others. Set "
            "the negligible ones to zero."
        )
    return (None if (weight == 1).all() else weight), given
