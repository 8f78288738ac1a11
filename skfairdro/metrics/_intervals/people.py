"""How much less some rows say when several of them belong to one person."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from skfairdro._utils.types import Array, Floats, Indices
from skfairdro.metrics._cells import Cells, divide


def design_effects(members: Any, hits: Floats, trials: Floats, people: Indices | None) -> Floats:
    """By what factor people multiply the variance of ``members @ hits`` over ``members @ trials``.

    ``members`` has a row for each set of rows. The factor is the sum of the squared residuals of
    people over that of rows, and at least 1. A sample may by chance lack the few people who have a
    rare outcome in all their rows, so one such person is added to both sums. Where no residual is
    seen, a person's rows thus count as one.
    """
    if people is None or pd.Index(people).is_unique:
        return np.ones(members.shape[0])
    members, (codes, ids) = sparse.csr_array(members), pd.factorize(people)
    by_person = sparse.eye_array(len(ids), format="csr")[codes]
    rates = np.nan_to_num(divide(members @ hits, members @ trials))
    sizes = members * trials
    residuals = members * hits - sizes * rates[:, None]

    def squares(terms: Any) -> Floats:
        return (terms * terms).sum(axis=1)

    worst = divide(squares(sizes @ by_person), squares(sizes))  # if a person's rows all agree
    # A ratio of these powers is near the largest square.
    added = worst * divide(squares(residuals * residuals), squares(residuals))
    seen = divide(squares(residuals @ by_person) + worst * added, squares(residuals) + added)
    return np.fmax(np.where(np.isnan(seen), worst, seen), 1)


def design_effect(values: Array, weight: Floats, people: Indices | None) -> float:
    """The same factor for one weighted mean, or for one rate."""
    weight = weight / weight.max()
    return float(design_effects(np.ones((1, len(weight))), weight * values, weight, people)[0])


def cell_design_effects(cells: Cells, predicted: Any, proba: Any = None) -> Floats:
    """The same factor for each cell's statistic, shaped like ``cells.sizes``."""
    effects = np.ones(cells.sizes.shape)
    if cells.rows.people is not None:
        members = cells.groups.members() * (cells.weight / cells.weight.max())
        for c, r in np.ndindex(effects.shape[:2]):
            terms = cells.row_terms((c, r), predicted, proba)
            effects[c, r] = design_effects(members, *terms, cells.rows.people)
    return effects
