"""How many decisions change when only a sensitive input changes."""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from skfairdro._data.containers import (
    as_table,
    column_names,
    indexable,
    take_columns,
    take_rows,
    write_columns,
)
from skfairdro._data.proxies import repeating_columns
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
    by_column = zip(repeating_columns(table, groups).items(), groups.atom_codes.T, strict=False)
    for (name, repeats), by_atom in by_column:
        if not repeats:
            continue
        codes = by_atom[groups.atoms[known]]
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
        donors = take_columns(take_rows(indexable(audited.X), [donor]), repeats)
        X = write_columns(indexable(X), repeats, take_rows(donors, np.zeros(len(rows), np.intp)))
    part = replace(audited, sensitive_features=take_rows(audited.sensitive_features, rows))
    assert audited.model is not None
    return part.decide(audited.model, X, "predict")
