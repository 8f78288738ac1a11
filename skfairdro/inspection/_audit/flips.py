"""How many decisions change when only a sensitive input changes."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from skfairdro._data.columns import holds_numbers, numbers
from skfairdro._data.containers import (
    column_at,
    column_names,
    indexable,
    keep_columns,
    table_or_none,
    take_rows,
    write_columns,
)
from skfairdro._data.proxies import repeating_columns
from skfairdro._data.screening import unscreened
from skfairdro._models.probe import row_dependence, telling_rows
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.types import Indices
from skfairdro.inspection._audit.inputs import AuditInputs

MOST_VALUES = 12
_FIRST_LOOK = 256


def depends_on_more(audited: AuditInputs) -> str | None:
    """How the model's answer for a row depends on more than that row, if it is seen to."""

    def answer(rows: Indices) -> Any:
        decided = _decide_rows(audited, rows, [], 0)
        if audited.model is None or audited.decisions.proba is None or audited.regression:
            return decided
        return np.column_stack([decided, audited.model.predict_proba(take_rows(audited.X, rows))])

    return row_dependence(answer, audited.n_rows, _FIRST_LOOK, telling_rows(audited.X))


def flip_table(audited: AuditInputs) -> pd.DataFrame | None:
    """For each sensitive column that X repeats, the rows whose decision some other value changes.

    All the inputs that the column determines, such as its one-hot columns, change together, and so
    does one that defines it, such as age: to the median of the other group. The values tried are
    the ``MOST_VALUES`` commonest. It is None if X has no columns, as with texts, or if
    only a few rows' groups are known.
    """
    groups, table = audited.decisions.groups, table_or_none(audited.X)
    known = np.flatnonzero(groups.atoms >= 0)
    if table is None or len(known) < FEWEST_PEOPLE:
        return None
    names, found = column_names(table), []
    rounding = 1e-6 * np.abs(audited.predicted).mean() if audited.regression else 0
    by_column = zip(
        repeating_columns(table, groups, defining=True).items(), groups.atom_codes.T, strict=False
    )
    for (name, repeats), by_atom in by_column:
        if not repeats:
            continue
        codes = by_atom[groups.atoms[known]]
        flipped = np.zeros(len(known), dtype=bool)
        values = pd.Series(codes).value_counts().index[:MOST_VALUES]
        for value in values:
            if len(others := np.flatnonzero(codes != value)):
                rows, donor = known[others], _typical(table, repeats[0], known[codes == value])
                moves = _decide_rows(audited, rows, repeats, donor) - audited.predicted[rows]
                flipped[others] |= np.abs(moves) > rounding
        listed = ", ".join(str(names[j]) for j in repeats)
        share = np.average(flipped, weights=audited.decisions.weight[known])
        found.append((name, listed, len(values), len(known), flipped.sum(), share))
    columns = ["sensitive_feature", "inputs", "values_tried", "count", "flipped", "share"]
    return pd.DataFrame(found, columns=columns).set_index("sensitive_feature")


def _typical(table: Any, position: int, rows: Indices) -> int:
    """The one of ``rows`` that has the median of a numeric column, or else the first."""
    column = take_rows(column_at(table, position), rows)
    return int(
        rows[np.argsort(numbers(column, ""))[(len(rows) - 1) // 2] if holds_numbers(column) else 0]
    )


def _decide_rows(audited: AuditInputs, rows: NDArray, repeats: list[int], donor: int) -> NDArray:
    """The decisions for some rows, with their ``repeats`` taken from the row ``donor``."""
    X = (
        _with_cells(indexable(audited.X), rows, repeats, donor)
        if repeats
        else take_rows(audited.X, rows)
    )
    part = replace(audited, sensitive_features=take_rows(audited.sensitive_features, rows))
    assert audited.model is not None
    with unscreened():
        return part.decide(audited.model, X, "predict")


def _with_cells(X: Any, rows: Indices, columns: list[int], donor: int) -> Any:
    """Some rows with the donor's ``columns``. A sparse cell is stored where its source is."""
    own = take_rows(X, rows)
    given = take_rows(keep_columns(take_rows(X, [donor]), columns), np.zeros(len(rows), np.intp))
    if not sparse.issparse(X):
        return write_columns(own, columns, given)
    own, given, order = own.tocoo(), given.tocoo(), np.array(columns, dtype=X.indices.dtype)
    kept = ~np.isin(own.col, columns)
    parts = (
        (own.data[kept], given.data),
        (own.row[kept], given.row),
        (own.col[kept], order[given.col]),
    )
    values, *places = map(np.concatenate, parts)
    return type(X)((values, tuple(places)), shape=own.shape)
