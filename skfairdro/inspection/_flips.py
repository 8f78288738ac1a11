"""How many decisions change when only a sensitive input changes."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from skfairdro._data.columns import as_table, column_names, densify
from skfairdro._data.containers import take_rows
from skfairdro.inspection._inputs import AuditInputs

MOST_VALUES = 12
_FIRST_LOOK = 500


def is_random(audited: AuditInputs) -> bool:
    """Whether the model answers differently when asked twice about the same rows."""
    rows = np.arange(min(audited.n_rows, _FIRST_LOOK))
    first, second = (_decide_rows(audited, rows, [], 0) for _ in range(2))
    return not np.array_equal(first, second)


def flip_table(audited: AuditInputs) -> pd.DataFrame:
    """For each sensitive column that X repeats, the rows whose decision some other value changes.

    All the inputs that the column determines, such as its one-hot columns, change together. The
    values tried are the ``MOST_VALUES`` commonest.
    """
    groups, table = audited.decisions.groups, as_table(audited.X)
    known = np.flatnonzero(groups.atoms >= 0)
    names, found = column_names(table), []
    for name, by_atom in zip(groups.names, groups.atom_codes.T, strict=True):
        codes = by_atom[groups.atoms[known]]
        repeats = _determined_inputs(table, known, codes)
        repeats = sorted({*repeats, *(j for j, other in enumerate(names) if other == name)})
        if not repeats:
            continue
        flipped = np.zeros(len(known), dtype=bool)
        values = pd.Series(codes).value_counts().index[:MOST_VALUES]
        for value in values:
            if len(others := np.flatnonzero(codes != value)):
                rows, donor = known[others], known[np.argmax(codes == value)]
                flipped[others] |= (
                    _decide_rows(audited, rows, repeats, donor) != audited.predicted[rows]
                )
        listed = ", ".join(str(names[j]) for j in repeats)
        found.append((name, listed, len(values), len(known), flipped.sum(), flipped.mean()))
    columns = ["sensitive_feature", "inputs", "values_tried", "count", "flipped", "share"]
    return pd.DataFrame(found, columns=columns).set_index("sensitive_feature")


def _decide_rows(audited: AuditInputs, rows: NDArray, repeats: list[int], donor: int) -> NDArray:
    """The decisions for some rows, with their ``repeats`` taken from the row ``donor``."""
    X = take_rows(audited.X, rows)
    if repeats:
        X = _overwrite(X, repeats, take_rows(audited.X, np.full(len(rows), donor)))
    part = replace(audited, sensitive_features=take_rows(audited.sensitive_features, rows))
    return part.decide(audited.model, X, "predict")


def _overwrite(X: Any, repeats: list[int], donors: Any) -> Any:
    """``X`` with some columns of ``donors``, in the same container and types."""
    if isinstance(X, pd.DataFrame):
        X = X.copy()
        for j in repeats:
            X.isetitem(j, donors.iloc[:, j].array)
        return X
    if hasattr(X, "with_columns"):
        return X.with_columns(donors[:, repeats])
    if sparse.issparse(X):
        taken = np.isin(np.arange(X.shape[1]), repeats)
        return (X.multiply(~taken) + donors.multiply(taken)).tocsr()
    X, donors = (np.array(v, dtype=None if hasattr(v, "shape") else object) for v in (X, donors))
    X[:, repeats] = donors[:, repeats]
    return X


def _determined_inputs(table: Any, rows: NDArray, codes: NDArray) -> list[int]:
    """The columns that vary, but never among rows with the same code."""
    if len(rows) < 4 * len(np.unique(codes)):
        return []  # with so few rows to a value, any column could pass by chance
    few = slice(None, None, len(rows) // _FIRST_LOOK + 1)
    sample = _frame(take_rows(table, rows[few]))
    suspects = [j for j, (_, v) in enumerate(sample.items()) if _follows(v, codes[few], least=1)]
    columns = (_frame(getattr(table, "iloc", table)[:, [j]]).iloc[rows, 0] for j in suspects)
    return [j for j, v in zip(suspects, columns, strict=True) if _follows(v, codes, least=2)]


def _follows(column: pd.Series, codes: NDArray, least: int) -> bool:
    """Whether the codes determine the column, and it has at least ``least`` values."""
    values, distinct = pd.factorize(column, use_na_sentinel=False)
    example = np.zeros(codes.max() + 1, dtype=np.intp)
    example[codes] = values
    return len(distinct) >= least and bool((example[codes] == values).all())


def _frame(table: Any) -> pd.DataFrame:
    return pd.DataFrame(densify(table))
