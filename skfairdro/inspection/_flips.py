"""How many decisions change when only a sensitive input changes."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from skfairdro._engine._reading import as_table, column_names, densify
from skfairdro._groups import take_rows
from skfairdro.inspection._case import Case

MOST_VALUES = 12
_FIRST_LOOK = 500


def is_random(case: Case) -> bool:
    """Whether the model answers differently when asked twice about the same rows."""
    rows = np.arange(min(case.n_rows, _FIRST_LOOK))
    first, second = (_decide_rows(case, rows, [], 0) for _ in range(2))
    return not np.array_equal(first, second)


def flip_table(case: Case) -> pd.DataFrame:
    """For each sensitive column that X repeats, the rows whose decision some other value changes.

    All the inputs that the column determines, such as its one-hot columns, change together. The
    values tried are the ``MOST_VALUES`` commonest.
    """
    groups, table = case.decisions.groups, as_table(case.X)
    known = np.flatnonzero(groups.atoms >= 0)
    names, found = column_names(table), []
    for name, by_atom in zip(groups.names, groups.atom_codes.T, strict=True):
        codes = by_atom[groups.atoms[known]]
        inputs = _determined_inputs(table, known, codes)
        inputs = sorted({*inputs, *(j for j, other in enumerate(names) if other == name)})
        if not inputs:
            continue
        flipped = np.zeros(len(known), dtype=bool)
        values = pd.Series(codes).value_counts().index[:MOST_VALUES]
        for value in values:
            if len(others := np.flatnonzero(codes != value)):
                rows, donor = known[others], known[np.argmax(codes == value)]
                flipped[others] |= _decide_rows(case, rows, inputs, donor) != case.predicted[rows]
        listed = ", ".join(str(names[j]) for j in inputs)
        found.append((name, listed, len(values), len(known), flipped.sum(), flipped.mean()))
    columns = ["sensitive_feature", "inputs", "values_tried", "count", "flipped", "share"]
    return pd.DataFrame(found, columns=columns).set_index("sensitive_feature")


def _decide_rows(case: Case, rows: NDArray, inputs: list[int], donor: int) -> NDArray:
    """The decisions for some rows, with their ``inputs`` taken from the row ``donor``."""
    X = take_rows(case.X, rows)
    if inputs:
        X = _overwrite(X, inputs, take_rows(case.X, np.full(len(rows), donor)))
    part = replace(case, sensitive_features=take_rows(case.sensitive_features, rows))
    return part.decide(case.model, X, "predict")


def _overwrite(X: Any, inputs: list[int], donors: Any) -> Any:
    """``X`` with some columns of ``donors``, in the same container and types."""
    if isinstance(X, pd.DataFrame):
        X = X.copy()
        for j in inputs:
            X.isetitem(j, donors.iloc[:, j].array)
        return X
    if hasattr(X, "with_columns"):
        return X.with_columns(donors[:, inputs])
    if sparse.issparse(X):
        taken = np.isin(np.arange(X.shape[1]), inputs)
        return (X.multiply(~taken) + donors.multiply(taken)).tocsr()
    X, donors = (np.array(v, dtype=None if hasattr(v, "shape") else object) for v in (X, donors))
    X[:, inputs] = donors[:, inputs]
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
