"""The commonest main reasons for the unfavourable decisions in each group, at a bounded cost."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.containers import as_table, count_rows, indexable, table_or_none, take_rows
from skfairdro._data.screening import unscreened
from skfairdro._shapley.players import Players
from skfairdro._shapley.rows import explain
from skfairdro._shapley.walks import rough_values
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.types import Indices
from skfairdro.inspection._audit.data import ReportData
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.layout import (
    Block,
    Cell,
    TextTable,
    largest_groups,
    largest_groups_note,
)
from skfairdro.inspection._audit.section import Audit, Section
from skfairdro.inspection._explain.dummies import reason_names
from skfairdro.metrics._favourable import unknown_favourable

_ROWS, _CELLS = 400, 2**13  # explained by default
_WIDEST = 200  # columns, by default
_REFERENCE_ROWS = 512
_REASONS = 5  # for each group


def check_feature_groups(feature_groups: Any, model: Any, X: Any) -> None:
    """Refuse groups that do not fit ``X``, whether or not the report will have reasons."""
    if feature_groups is None:
        return
    if model is None or (table := table_or_none(X)) is None:
        raise ValueError("feature_groups is for the reasons, which need a model and a table X.")
    Players.of(table, feature_groups)


def _applies(audit: Audit) -> bool:
    audited = audit.inputs
    if audited.model is None or audited.estimated or audit.max_explained_rows == 0:
        return False
    return audited.decisions.positive is not None and table_or_none(audited.X) is not None


def _compute(audit: Audit) -> dict[str, Any]:
    """The table, or else why there is none."""
    audited, reference, most_rows = audit.inputs, audit.reference, audit.max_explained_rows
    assert audited.model is not None
    if not audited.favourable:
        if most_rows is not None:
            raise unknown_favourable("What max_explained_rows asks for", audited.decisions.classes)
        return {"no_reasons": "They need pos_label."}
    if most_rows is None:
        if reference is None:
            return {"no_reasons": "Pass the training rows as reference, or set max_explained_rows."}
        width = len(Players.of(as_table(audited.X), audit.feature_groups).names)
        if width > _WIDEST or audited.votes:
            return {"no_reasons": "They are slow to find for this model. Set max_explained_rows."}
        most_rows = min(_ROWS, _CELLS // width)
    rng, X = np.random.default_rng(0), indexable(audited.X)
    samples = _samples(audited, most_rows, rng)
    if not samples:
        return {"no_reasons": f"No group had {FEWEST_PEOPLE} rows with the unfavourable decision."}
    rows = np.unique(np.concatenate(list(samples.values())))
    reference = X if reference is None else reference
    compared = np.sort(rng.permutation(count_rows(reference, "reference"))[:_REFERENCE_ROWS])
    tables = take_rows(X, rows), take_rows(reference, compared)
    try:
        with unscreened():
            found = explain(
                audited.model, audited.stack, *tables, rough_values, audit.feature_groups
            )
    except (TypeError, ValueError):  # its text may quote people's values
        return {"no_reasons": "The model or the rows rule them out. Call reason_codes to see why."}
    values = audited.direction * found.to_numpy()
    main = np.where(values.min(axis=1) < 0, values.argmin(axis=1), -1)
    main, names = pd.factorize(reason_names(main[:, None], *tables, audit.feature_groups)[:, 0])
    lines = {}
    for key, own in samples.items():
        weight = audited.decisions.weight[own]
        shares = np.bincount(main[rows.searchsorted(own)] + 1, weight)[1:] / weight.sum()
        for j in np.argsort(-shares, kind="stable")[: min(_REASONS, np.count_nonzero(shares))]:
            lines[*key, names[j]] = len(own), shares[j]
    if not lines:
        return {"no_reasons": "No column counts against any of the rows that were explained."}
    index = pd.MultiIndex.from_tuples(list(lines), names=["attribute", "group", "reason"])
    return {"reasons": pd.DataFrame(list(lines.values()), index, ["explained", "share"])}


def _samples(
    audited: AuditInputs, most_rows: int, rng: np.random.Generator
) -> dict[tuple[str, str], Indices]:
    """As many refused rows of each group as of any other, where it has that many."""
    refused = audited.predicted != audited.decisions.positive
    groups = {key: rows[refused[rows]] for key, rows in audited.largest_groups.items()}
    groups = {key: rows for key, rows in groups.items() if audited.n_people(rows) >= FEWEST_PEOPLE}
    samples = {}
    for done, key in enumerate(sorted(groups, key=lambda key: len(groups[key]))):
        samples[key] = rng.permutation(groups[key])[: most_rows // (len(groups) - done)]
        most_rows -= len(samples[key])
    return {key: samples[key] for key in groups if len(samples[key])}


def _show(report: ReportData) -> Iterator[Block]:
    title = "Commonest reasons"
    if why := report.details.get("no_reasons"):
        yield Block(title, [f"They were not computed. {why}"])
    if (table := report.reasons) is None:
        return
    rows = []
    for group, part in largest_groups(table):
        found = [Cell(str(key[-1]), f"{share:.0%}") for key, share in part["share"].items()]
        rows.append([group, f"{part['explained'].iloc[0]:,}", *[*found, "-", "-"][:3]])
    compared = "the reference rows" if report.settings["n_reference_rows"] else "the audited rows"
    note = (
        f"A row's main reason is the column that lowers its score most, compared with {compared}. "
        "The shares are estimates from a random sample of each group's rows that had the "
        f"unfavourable decision.{largest_groups_note(table)}"
    )
    headings = ["group", "rows sampled", "commonest", "second", "third"]
    yield Block(title, [note], [TextTable.of(headings, rows)])


SECTION = Section(_compute, _applies, show=_show)
