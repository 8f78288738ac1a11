"""Which way the score moves with each numeric column: as constrained, and as seen in trials."""

from collections.abc import Iterator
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
from skfairdro._data.screening import unscreened
from skfairdro._shapley.pool import Pool
from skfairdro._utils.text import quietly
from skfairdro._utils.types import Floats, Indices
from skfairdro._verify import kept_signs
from skfairdro.inspection._audit.data import ReportData
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.layout import Block, TextTable
from skfairdro.inspection._audit.phrases import outcome
from skfairdro.inspection._audit.section import Audit, Section

_N_ROWS, _N_VALUES = 24, 9
_MOST_COLUMNS = 40
_SAMPLE = 512  # rows from which those and the values are taken
_WIDEST = 1000  # columns of X
_WORDS = {1: "rises", -1: "falls", 0: ""}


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
    signs, names = kept_signs(audited.model, sample), column_names(table)
    categorical = set(audited.stack.categorical)
    donors = {
        j: holders
        for j in sorted(range(len(names)), key=lambda j: j not in signs)
        if names[j] not in categorical
        and len(holders := spread_rows(column_at(table, j), _N_VALUES)) > 1
    }
    donors = dict(sorted(list(donors.items())[: max(_MOST_COLUMNS, len(signs))]))
    if not donors or (steps := _steps(audited, indexable(sample), donors)) is None:
        return {}
    found = []
    for j, (rises, falls) in zip(donors, steps, strict=True):
        sign = signs[j].direction * audited.direction if j in signs else 0
        kept = not (falls if sign > 0 else rises)
        seen = ("no effect", "rises", "falls", "both ways")[rises + 2 * falls]
        assumed = sign and kept and signs[j].basis == "assumed"
        found.append((_WORDS[sign * kept] + ", if the incumbent does" * assumed, seen))
    index = pd.Index([names[j] for j in donors], name="column", tupleize_cols=False)
    return {"monotone": pd.DataFrame(found, index, ["constraint", "observed"])}


def _steps(
    audited: AuditInputs, sample: Any, donors: dict[int, Indices]
) -> list[tuple[bool, bool]] | None:
    """Whether each column ever raised and ever lowered a score; None if the model refuses."""
    pool = Pool.of(sample, take_rows(sample, [0]))
    starts, blocks = evenly_spaced(pool.table.shape[0] - 1, _N_ROWS), []
    for j, rows in donors.items():
        sources = np.tile(starts.repeat(len(rows))[:, None], pool.table.shape[1])
        sources[:, j] = np.tile(rows, len(starts))
        blocks.append(sources)
    try:
        with unscreened(), quietly(), np.errstate(all="ignore"):
            scores = _scores(audited, pool.mix(np.vstack(blocks)))
    except Exception:  # these rows are made up, and a model may refuse them in any way
        return None
    if not np.isfinite(scores).all():
        return None
    slack = 1e-6 * np.abs(scores).mean()  # for the rounding of float32
    parts = np.split(scores, np.cumsum([len(block) for block in blocks])[:-1])
    changes = [np.diff(part.reshape(len(starts), -1)) for part in parts]
    return [(bool((each > slack).any()), bool((each < -slack).any())) for each in changes]


def _scores(audited: AuditInputs, X: Any) -> Floats:
    """A prediction, or a score that rises with the favourable class."""
    methods = ["predict"] if audited.regression else ["predict_proba", "decision_function"]
    method = next(getattr(audited.model, name) for name in methods if hasattr(audited.model, name))
    scores = np.asarray(method(X), dtype=np.float64)
    return audited.direction * scores.reshape(len(scores), -1)[:, -1]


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
    if len(table) >= _MOST_COLUMNS:
        note += f" Only {len(table):,} columns were tried."
    rows = [(name, kept or "none", seen) for name, kept, seen in table.itertuples()]
    shown = TextTable.of(["column", "constraint", "in trials"], rows)
    yield Block("Monotone columns", [note], [shown])


SECTION = Section(_compute, _applies, show=_show)
