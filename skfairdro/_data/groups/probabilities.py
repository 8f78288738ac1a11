"""Groups that are known only as probabilities, and the two estimates of their rates.

Each estimate is a weighted mean of the rows' values. So each is a stratum of groups, in which a row
is a member in part, and the gap over both strata is the larger of the two estimates.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from skfairdro._data.columns import number_block
from skfairdro._data.containers import as_table, column_names, densify
from skfairdro._data.groups.membership import Groups
from skfairdro._utils.limits import ESTIMATED_GROUPS
from skfairdro._utils.types import Floats, Indices

ESTIMATES = ["weighted", "linear"]
_ROUNDING = 0.0051  # of each probability, as if written with two decimals


def estimated_groups(sensitive_proba: Any, missing_groups: str = "raise") -> Groups:
    """Each row as an atom. Both strata hold the probabilities, until ``with_linear_estimate``."""
    names, proba = _read(sensitive_proba)
    known = ~np.isnan(proba).any(axis=1)
    if missing_groups == "raise" and not known.all():
        raise ValueError(
            "sensitive_proba has missing values. Fill them in, or set missing_groups='ignore' to "
            "leave those rows out of the gap."
        )
    proba = _checked(proba[known], np.flatnonzero(known))
    return Groups(
        names=("estimate", "group"),
        levels=(ESTIMATES, names),
        codes=np.indices((2, len(names))).reshape(2, -1).T,
        atoms=np.where(known, known.cumsum() - 1, -1),
        atom_codes=np.zeros((len(proba), 2), dtype=np.int8),
        membership=sparse.csr_array(np.vstack([proba.T, proba.T])),
        n_controls=1,
        estimated=True,
    )


def _read(given: Any) -> tuple[list[Any], Floats]:
    given = pd.DataFrame(given) if isinstance(given, dict) else given
    if len(shape := getattr(given, "shape", None) or np.shape(given)) != 2 or shape[1] < 2:
        raise ValueError(
            f"sensitive_proba has shape {shape}; it needs a column for each of two or more groups."
        )
    table = as_table(given)
    names = column_names(table)
    ESTIMATED_GROUPS.check(len(names), "sensitive_proba")
    if len(set(names)) < len(names):
        raise ValueError("sensitive_proba has two columns of the same name. Rename one.")
    try:
        return names, densify(number_block(table, list(range(len(names))), names))
    except ValueError as error:
        raise ValueError(f"sensitive_proba must hold numbers. {error}") from error


def _checked(proba: Floats, rows: Indices) -> Floats:
    totals = proba.sum(axis=1)
    wrong = (np.abs(totals - 1) > _ROUNDING * min(proba.shape[1], 8)) | (proba < -1e-9).any(axis=1)
    if wrong.any():
        at = wrong.argmax()
        raise ValueError(
            "Each row of sensitive_proba must hold probabilities that sum to one, and row "
            f"{rows[at]} has {proba[at].round(4).tolist()}. Include every group, and write 5% as "
            "0.05."
        )
    proba = proba.clip(0) / totals[:, None]
    used = proba[:, proba.any(axis=0)]
    if not used.size or np.linalg.matrix_rank(used, rtol=1e-6) < used.shape[1]:
        raise ValueError(
            "The columns of sensitive_proba do not vary enough from row to row to tell the groups "
            "apart. Merge groups whose probabilities are in a fixed proportion."
        )
    return proba / proba.sum(axis=1, keepdims=True)


def group_probabilities(groups: Groups) -> Floats:
    """A row for each row and a column for each group; zeros where they are missing."""
    by_atom = groups.membership[: groups.n_groups // 2].toarray().T
    return np.vstack([by_atom, np.zeros(by_atom.shape[1])])[groups.atoms]


def with_linear_estimate(groups: Groups, weight: Floats, parts: Indices) -> Groups:
    """Memberships under which a group's mean is its coefficient in a least-squares fit.

    The fit is of the rows' values on their probabilities B, within each of some ``parts`` of the
    rows. With weights D it is (B'DB)^-1 B'D values, and each group keeps its size, B'D1.
    """
    proba, known = group_probabilities(groups), groups.atoms >= 0
    linear = np.zeros((groups.n_atoms, proba.shape[1]))
    for part in np.unique(parts):
        rows = known & (parts == part)
        weighted = proba[rows].T * weight[rows]
        inverse = np.linalg.pinv(weighted @ proba[rows], 1e-13, hermitian=True)
        linear[groups.atoms[rows]] = proba[rows] @ inverse * weighted.sum(axis=1)
    halves = groups.membership[: proba.shape[1]], sparse.csr_array(linear.T)
    return replace(groups, membership=sparse.vstack(halves, "csr"))
