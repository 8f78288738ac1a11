"""The commonest main reasons for the unfavourable decisions in each group, at a bounded cost."""

from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.containers import count_rows, indexable, table_or_none, take_rows
from skfairdro._data.screening import unscreened
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.types import Indices
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._explain.reasons import explain
from skfairdro.inspection._explain.shapley import rough_values
from skfairdro.metrics._criteria import unknown_favourable

_ROWS, _CELLS = 400, 2**13  # explained by default
_WIDEST = 200  # columns, by default
_REFERENCE_ROWS = 512
_REASONS = 5  # for each group


def commonest_reasons(
    audited: AuditInputs, reference: Any, most_rows: int | None
) -> tuple[pd.DataFrame | None, str | None]:
    """The table, or else why there is none where one could be expected."""
    if audited.model is None or audited.estimated or most_rows == 0:
        return None, None
    if audited.decisions.positive is None or (table := table_or_none(audited.X)) is None:
        return None, None
    if not audited.favourable:
        if most_rows is not None:
            raise unknown_favourable("What max_explained_rows asks for", audited.decisions.classes)
        return None, "They need pos_label."
    if most_rows is None:
        if reference is None:
            return None, "Pass the training rows as reference, or set max_explained_rows."
        if audited.votes or table.shape[1] > _WIDEST:
            return None, "They are slow to find for this model. Set max_explained_rows."
        most_rows = min(_ROWS, _CELLS // table.shape[1])
    rng, X = np.random.default_rng(0), indexable(audited.X)
    samples = _samples(audited, most_rows, rng)
    if not samples:
        return None, f"No group had {FEWEST_PEOPLE} rows with the unfavourable outcome."
    rows = np.unique(np.concatenate(list(samples.values())))
    reference = X if reference is None else reference
    compared = np.sort(rng.permutation(count_rows(reference, "reference"))[:_REFERENCE_ROWS])
    try:
        with unscreened():
            found = explain(
                audited.model, take_rows(X, rows), take_rows(reference, compared), rough_values
            )
    except (TypeError, ValueError):  # its text may quote people's values
        return None, "The model or the rows do not allow them. Call reason_codes to see why."
    sign = 1 if audited.model.classes_[1] == audited.decisions.pos_label else -1
    values = sign * found.to_numpy()
    main = np.where(values.min(axis=1) < 0, values.argmin(axis=1), -1)
    names, lines = found.columns.tolist(), {}
    for key, own in samples.items():
        weight = audited.decisions.weight[own]
        shares = np.bincount(main[rows.searchsorted(own)] + 1, weight)[1:] / weight.sum()
        for j in np.argsort(-shares, kind="stable")[: min(_REASONS, np.count_nonzero(shares))]:
            lines[*key, names[j]] = len(own), shares[j]
    if not lines:
        return None, "No column counts against any of the rows that were explained."
    index = pd.MultiIndex.from_tuples(list(lines), names=["attribute", "group", "reason"])
    return pd.DataFrame(list(lines.values()), index, ["explained", "share"]), None


def _samples(
    audited: AuditInputs, most_rows: int, rng: np.random.Generator
) -> dict[tuple[str, str], Indices]:
    """As many refused rows of each group as of any other, where it has that many."""
    refused = audited.predicted != audited.decisions.positive
    groups = {key: rows[refused[rows]] for key, rows in audited.largest_groups.items()}
    groups = {key: rows for key, rows in groups.items() if len(rows) >= FEWEST_PEOPLE}
    samples = {}
    for done, key in enumerate(sorted(groups, key=lambda key: len(groups[key]))):
        samples[key] = rng.permutation(groups[key])[: most_rows // (len(groups) - done)]
        most_rows -= len(samples[key])
    return {key: samples[key] for key in groups if len(samples[key])}
