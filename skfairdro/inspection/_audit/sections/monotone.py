"""Which way the score moves with each numeric column: as constrained, and as seen in trials."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.columns import spread_rows
from skfairdro._data.containers import (
    column_at,
    column_names,
    evenly_spaced,
    indexable,
    table_or_none,
    take_rows,
)
from skfairdro._utils.text import some
from skfairdro._utils.types import Indices
from skfairdro._verify import SignReader, swept_scores
from skfairdro.inspection._audit.checks import Check, Where
from skfairdro.inspection._audit.data import ReportData
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.layout import Block, TextTable
from skfairdro.inspection._audit.phrases import outcome
from skfairdro.inspection._audit.section import Audit, Section
from skfairdro.metrics._intervals.single import rate_interval

_N_ROWS, _N_VALUES = 24, 9
_HARDER_ROWS, _HARDER_VALUES, _HARDER_CELLS = 256, 33, 2**22  # for signs that are not proved
_MOST_COLUMNS = 40
_SAMPLE = 512  # rows from which those and the values are taken
_WIDEST = 1000  # columns of X
_WORDS = {1: "rises", -1: "falls", 0: ""}
_SEEN = "no effect", "rises", "falls", "both ways"


def _applies(audit: Audit) -> bool:
    scored = audit.inputs.regression or audit.inputs.decisions.positive is not None
    return audit.can_try_rows and scored and not audit.inputs.votes


def _compute(audit: Audit) -> dict[str, Any]:
    """For numeric columns, the direction of the favourable class's score or of the prediction."""
    audited = audit.inputs
    try:
        sample = take_rows(audited.X, evenly_spaced(audited.n_rows, _SAMPLE))
    except TypeError:
        return {}
    if (table := table_or_none(sample)) is None or table.shape[1] > _WIDEST:
        return {}
    reader, names = SignReader(audited.model, sample), column_names(table)
    bases = {j: reader.basis(j, sign) for j, sign in reader.declared.items()}
    doubtful = [j for j, basis in bases.items() if basis != "proved"]
    categorical = set(audited.stack.categorical)
    donors = {
        j: holders
        for j in sorted(range(len(names)), key=lambda j: j not in bases)
        for n_values in [_HARDER_VALUES if j in doubtful else _N_VALUES]
        if names[j] not in categorical
        and len(holders := spread_rows(column_at(table, j), n_values)) > 1
    }
    donors = dict(sorted(list(donors.items())[: max(_MOST_COLUMNS, len(bases))]))
    if not donors or (steps := _steps(audited, indexable(sample), donors, doubtful)) is None:
        return {}
    found, checks = [], []
    for j, (rises, falls) in zip(donors, steps, strict=True):
        sign, basis = reader.declared.get(j, 0) * audited.direction, bases.get(j)
        against = falls if sign > 0 else rises
        if basis == "unknown" and audited.stack.decider.steps:  # a step may have reversed it
            against = min(rises, falls, key=np.sum)
        if sign:
            estimate = partial(rate_interval, against, np.ones(len(against)))
            where = Where("column", str(names[j]), len(against))
            checks.append(Check("monotone", where, estimate, 0.0, (0.0, 0.0)))
        kept = basis in ("proved", "assumed") and not against.any()
        assumed = kept and basis == "assumed"
        words = _WORDS[sign * kept] + ", if the underlying model does" * assumed
        found.append((words, _SEEN[rises.any() + 2 * falls.any()]))
    index = pd.Index([names[j] for j in donors], name="column", tupleize_cols=False)
    return {
        "monotone": pd.DataFrame(found, index, ["constraint", "observed"]),
        "checks": checks,
        "unproved": [str(names[j]) for j in doubtful],
    }


def _steps(
    audited: AuditInputs, sample: Any, donors: dict[int, Indices], doubtful: list[int]
) -> list[tuple[Any, Any]] | None:
    """The rows whose score each column ever raised, and lowered; None if the model refuses."""
    (n_sample, width), swept = sample.shape, []
    affordable = _HARDER_CELLS // (_HARDER_VALUES * width * max(len(doubtful), 1))
    for j, rows in donors.items():
        n_rows = np.clip(affordable, _N_ROWS, _HARDER_ROWS) if j in doubtful else _N_ROWS
        starts = evenly_spaced(n_sample, n_rows)
        try:
            swept.append(swept_scores(audited.ask_score, sample, j, starts, rows))
        except Exception:  # these rows are made up, and a model may refuse them in any way
            return None
    if not np.isfinite(largest := np.max([np.abs(scores).max() for scores in swept])):
        return None
    slack = 1e-6 * max(largest, 0 if audited.regression else 1)  # for float32
    changes = map(np.diff, swept)
    return [((each > slack).any(axis=1), (each < -slack).any(axis=1)) for each in changes]


def _show(report: ReportData) -> Iterator[Block]:
    if (table := report.monotone) is None:
        return
    settings, what = report.settings, "the prediction"
    if not settings["regression"]:
        what = f"the score for {outcome(settings['pos_label'], settings['label_names'])}"
    note = (
        f"How {what} moves as one numeric column rises. A constraint is one that the model's "
        f"settings impose, and that it keeps. The trials set the column to up to {_N_VALUES} "
        f"values in {_N_ROWS} rows. They can show that a column is not monotone, but cannot prove "
        "that it is."
    )
    if unproved := report.details.get("unproved"):
        names = some(f"“{name}”" for name in unproved)
        note += f" The declared sign of {names} is not proved, so it had more trials."
    if len(table) >= _MOST_COLUMNS:
        note += f" Only {len(table):,} columns were tried."
    rows = [(name, kept or "none", seen) for name, kept, seen in table.itertuples()]
    shown = TextTable.of(["column", "constraint", "in trials"], rows)
    yield Block("Monotone columns", [note], [shown])


SECTION = Section(_compute, _applies, show=_show)
