"""Which way the score moves with each numeric column: as constrained, and as seen in trials."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.columns import holds_numbers, numbers
from skfairdro._data.containers import (
    column_at,
    column_names,
    evenly_spaced,
    indexable,
    table_or_none,
    take_rows,
)
from skfairdro._data.screening import unscreened
from skfairdro._models.stack import Role
from skfairdro._utils.text import quietly
from skfairdro._utils.types import Floats, Indices, LibraryModel
from skfairdro._verify import Nodes, read_ensemble
from skfairdro.inspection._audit.data import ReportData
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.layout import Block, TextTable
from skfairdro.inspection._audit.phrases import outcome
from skfairdro.inspection._audit.section import Audit, Section
from skfairdro.inspection._explain.pool import Pool

_BEYOND = 1e300  # a threshold from here on parts only missing values from numbers
_Range = tuple[float, float, bool]  # above the first, up to the second, or perhaps missing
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
    signs, names = _constraints(audited, sample, table), column_names(table)
    categorical = set(audited.stack.categorical)
    donors = {
        j: holders
        for j in sorted(range(len(names)), key=lambda j: not signs.get(j))
        if names[j] not in categorical and len(holders := _donors(column_at(table, j))) > 1
    }
    donors = dict(sorted(list(donors.items())[: max(_MOST_COLUMNS, len(signs))]))
    if not donors or (steps := _steps(audited, indexable(sample), donors)) is None:
        return {}
    found = []
    for j, (rises, falls) in zip(donors, steps, strict=True):
        sign = signs.get(j, 0)
        kept = not (falls if sign > 0 else rises)
        seen = ("no effect", "rises", "falls", "both ways")[rises + 2 * falls]
        found.append((_WORDS[sign * kept], seen))
    index = pd.Index([names[j] for j in donors], name="column", tupleize_cols=False)
    return {"monotone": pd.DataFrame(found, index, ["constraint", "observed"])}


def _donors(column: Any) -> Indices:
    """Rows that hold values from a numeric column's lowest to its highest."""
    if not holds_numbers(column) or column.dtype.kind == "c":
        return np.zeros(0, np.intp)
    values, first = np.unique(numbers(column, ""), return_index=True)
    first = first[~np.isnan(values)]
    return first[evenly_spaced(len(first), _N_VALUES)] if len(first) else first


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


def _constraints(audited: AuditInputs, sample: Any, table: Any) -> dict[int, int]:
    """The signs that the model itself keeps, by position in X. None pass through a Pipeline."""
    decider = audited.stack.decider
    if decider.steps or decider.doubt or decider.info.role is Role.SMOOTHING:
        return {}
    net, result = decider.info.net, decider.info.result
    if decider.info.role is Role.FOREIGN:
        signs = _kept_by_trees(decider.model, sample, column_names(table))
    elif net is None or net.incumbent or (result and result.fingerprint != net.fingerprint()):
        return {}
    else:
        where, numeric = net.encoder.locate(table), net.encoder.numeric
        signs = {where[numeric[rank]]: sign for rank, sign in net.architecture.monotone.items()}
    return {j: sign * audited.direction for j, sign in signs.items() if sign}


def _kept_by_trees(model: LibraryModel, sample: Any, names: list[Hashable]) -> dict[int, int]:
    """The model's constraints that are proved, by column. ``sample`` holds rows of the inputs.

    LightGBM's "advanced" method breaks them, a zero may be read as missing, and a parameter can be
    set after the fit. So the trees are read, and each must be monotone by itself.
    """
    signs = _declared(model, names)
    try:
        ensemble = read_ensemble(model, sample, True) if signs else None
    except Exception:  # the readers refuse what they do not know, and so may the library
        return {}
    if ensemble is None or ensemble.blank is not None:
        return {}
    nodes = Nodes(ensemble.trees)
    return {j: sign for j, sign in signs.items() if _never_falls(nodes, sign * nodes.values, j)}


def _declared(model: object, names: list[Hashable]) -> dict[int, int]:
    """The signs in the parameters of scikit-learn's, LightGBM's or XGBoost's trees."""
    losses = " ".join(str(getattr(model, name, "")) for name in ("loss", "objective"))
    if "absolute" in losses or "quantile" in losses:  # the leaves are set after the splits
        return {}
    given: Any = getattr(model, "monotonic_cst", None)
    given = getattr(model, "monotone_constraints", None) if given is None else given
    if isinstance(given, str):
        given = [part.strip() for part in given.strip("()[] ").split(",")]
    if isinstance(given, Mapping):
        given = [given.get(name, 0) for name in names]
    if np.ndim(given) != 1 or len(given) != len(names):
        return {}
    return {j: int(sign) for j, sign in enumerate(given) if sign in (1, -1, "1", "-1")}


def _never_falls(nodes: Nodes, values: Floats, column: int) -> bool:
    """Whether no row can pass from a leaf to one of lower value as ``column`` alone rises.

    The two sides of each split on the column are descended together, within the ranges of the
    other columns that lead there, until all the leaves of one are below all those of the other.
    """
    tests, inner = nodes.tests, np.flatnonzero(nodes.test >= 0)
    splits = inner[tests.used[tests.feature[nodes.test[inner]]] == column]
    if (tests.group[nodes.test[splits]] >= 0).any():  # it is read as categories
        return False
    most, least = nodes.beneath(values, np.maximum), nodes.beneath(values, np.minimum)
    sides = nodes.children[splits[tests.threshold[nodes.test[splits]] < _BEYOND]]
    pending: list[tuple[list[int], dict[int, _Range]]] = [
        (pair, {}) for pair in sides[most[sides[:, 0]] > least[sides[:, 1]]].tolist()
    ]
    while pending:
        pair, ranges = pending.pop()
        if most[pair[0]] <= least[pair[1]]:
            continue
        side = int(nodes.test[pair[0]] < 0)
        if (test := nodes.test[pair[side]]) < 0:
            return False
        feature, cut = tests.used[tests.feature[test]], tests.threshold[test]
        low, high, missing = ranges.get(feature, (-np.inf, _BEYOND, feature != column))
        left = bool(tests.missing_left[test])
        parts = (low, min(high, cut), missing and left), (max(low, cut), high, missing and not left)
        for child, part in zip(nodes.children[pair[side]], parts, strict=True):
            below = [child, pair[1]] if side == 0 else [pair[0], child]
            if tests.group[test] >= 0:  # any category may go either way
                pending.append((below, ranges))
            elif part[0] < part[1] or part[2]:
                pending.append((below, ranges if feature == column else ranges | {feature: part}))
    return True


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
