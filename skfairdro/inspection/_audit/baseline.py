"""Another model's decisions on the audited rows: at its own cut-off, and at the same rate."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.containers import check_aligned
from skfairdro._data.groups.comparisons import GroupData
from skfairdro._models.info import is_smoothed
from skfairdro._models.recorded import check_columns
from skfairdro._models.stack import ModelStack
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro.inspection._audit.bounds import Requirement
from skfairdro.inspection._audit.inputs import AuditInputs, ask_scores, margins
from skfairdro.inspection._audit.performance import performance_table
from skfairdro.inspection._audit.tables import has_direction, measurable
from skfairdro.inspection._audit.verdicts import verdict_table
from skfairdro.metrics._cells import divide

SAME_RATE, OWN_CUT_OFF = "same rate", "own cut-off"
_FAR_POINTS, _FAR_FACTOR = 0.05, 1.5


@dataclass(frozen=True)
class Baseline:
    """``own`` is what the baseline decides, and ``matched`` what it would at the audited rate.

    ``scores`` and ``proba`` have a column for each class, if the baseline has them. ``tied`` is
    the share of the rows that have one score at the moved cut-off, and that a lot had to divide.
    """

    own: Any
    matched: Indices | None = None
    scores: Floats | None = None
    proba: Floats | None = None
    tied: float = 0.0


def read_baseline(audited: AuditInputs, baseline: Any, data: GroupData) -> Baseline:
    """Ask a model, or check given decisions. Only a cut-off on a score can be moved."""
    if not hasattr(baseline, "predict"):
        check_aligned(**data.given, baseline=baseline)
        return Baseline(audited.indices(baseline, "baseline"))
    if audited.X is None:
        raise ValueError("baseline is a model, so it needs X. Pass X, or the baseline's decisions.")
    check_columns(baseline, audited.X)
    own, positive = audited.decide(baseline, audited.X, "baseline"), audited.decisions.positive
    if positive is None or is_smoothed(ModelStack.of(baseline).outer.model):
        return Baseline(own)
    selected = own == positive
    scores = proba = _ask(audited, baseline, "predict_proba")
    if not _cuts(scores, selected, positive):
        scores = _ask(audited, baseline, "decision_function")
    if scores is None or not _cuts(scores, selected, positive):
        return Baseline(own, None, proba, proba)
    weight, score = audited.decisions.weight, scores[:, positive]
    # Among equal scores, those that the baseline itself selects come first.
    chosen = select_best(score, selected, weight, weight[audited.predicted == positive].sum())
    last = (score == score[chosen].min(initial=np.inf)) & (selected == selected[chosen].all())
    tied = 0.0 if chosen[last].all() else audited.share(last)
    return Baseline(own, np.where(chosen, positive, 1 - positive), scores, proba, tied)


def _ask(audited: AuditInputs, baseline: Any, method: str) -> Floats | None:
    """A column of scores for each of the two audited classes; None if the baseline has none."""
    try:
        order = np.argsort(audited.indices(baseline.classes_, "baseline"))
        values = ask_scores(baseline, method, audited.X)
    except Exception:  # a baseline needs only predict, and may lack the rest in any way
        return None
    if method == "predict_proba" and values.ndim == 1:
        values = np.column_stack([1 - values, values])
    scores = margins(values, 2)
    return None if scores is None or len(order) != 2 else scores[:, order]


def select_best(scores: Floats, preferred: Mask, weight: Floats, total: float) -> Mask:
    """The best rows, whose weights come nearest to ``total``.

    A seeded lot settles the last ties, as the order of the rows may follow their groups.
    """
    lot = np.random.default_rng(0).random(len(scores))
    order = np.lexsort([lot, ~preferred, -scores])
    chosen = np.zeros(len(scores), dtype=bool)
    chosen[order[: np.abs(np.append(0, weight[order].cumsum()) - total).argmin()]] = True
    return chosen


def _cuts(scores: Floats | None, chosen: Mask, positive: int) -> bool:
    """Whether some cut-off on the scores gives these decisions."""
    if scores is None:
        return False
    own = scores[:, positive]
    return bool(own[~chosen].max(initial=-np.inf) <= own[chosen].min(initial=np.inf) + 1e-9)


def as_audited(audited: AuditInputs, baseline: Baseline) -> AuditInputs:
    """The same rows, with the baseline's answers."""
    proba = baseline.own[:, None] if audited.regression else baseline.proba
    decisions = replace(audited.decisions, predicted=baseline.own, proba=proba)
    return replace(audited, model=None, decisions=decisions, scores=baseline.scores)


def far_apart(rate: float, other: float) -> bool:
    """Whether two selection rates differ by over 5 points, or by half in the rarer outcome."""
    low, high = sorted([rate, other] if rate + other < 1 else [1 - rate, 1 - other])
    return bool(high - low > _FAR_POINTS or high > _FAR_FACTOR * low)


def baseline_verdicts(
    audited: AuditInputs,
    baseline: Baseline,
    requirements: Mapping[str | None, list[Requirement]],
    doubt: str | None,
) -> pd.DataFrame:
    """The baseline judged as the model is: at the audited rate if it can be, and as it decides."""
    if audited.regression and audited.decisions.link.power and (baseline.own <= 0).any():
        requirements = {  # it has no deviance
            name: [each for each in asked if each.criterion.name != "loss_parity"]
            for name, asked in requirements.items()
        }
    tables = {
        case: verdict_table(as_audited(audited, replace(baseline, own=each)), requirements, doubt)
        for case, each in {SAME_RATE: baseline.matched, OWN_CUT_OFF: baseline.own}.items()
        if each is not None
    }
    return pd.concat(tables, names=["cut_off"])


def baseline_performance(audited: AuditInputs, baseline: Baseline) -> pd.Series | None:
    """The baseline's values of the overall measures, at the audited rate if it can be matched."""
    if baseline.matched is not None:
        baseline = replace(baseline, own=baseline.matched)
    if audited.regression and audited.decisions.link.power and (baseline.own <= 0).any():
        audited = _with_squared_error(audited)
    table = performance_table(as_audited(audited, baseline))
    return None if table is None else table["value"]


def _with_squared_error(audited: AuditInputs) -> AuditInputs:
    link = replace(audited.decisions.link, power=0.0)
    return replace(audited, decisions=replace(audited.decisions, link=link))


def baseline_table(audited: AuditInputs, baseline: Any) -> pd.DataFrame:
    """The accuracy and the gaps of both sets of decisions, side by side."""
    decisions, both = audited.decisions, (audited.predicted, baseline)
    rows, criteria = {}, measurable(audited, audited.fitted_criteria * audited.regression)
    if audited.regression:
        if decisions.y is not None:
            rows["rmse"] = [audited.share((each - decisions.y) ** 2) ** 0.5 for each in both]
        rows["mean_prediction"] = list(map(audited.share, both))
        if decisions.link.power and (baseline <= 0).any():  # it has no deviance
            criteria = [criterion for criterion in criteria if criterion.name != "loss_parity"]
    else:
        if decisions.y is not None:
            rows["accuracy"] = [audited.share(predicted == decisions.y) for predicted in both]
        if decisions.positive is not None:
            rows["selection_rate"] = [audited.share(each == decisions.positive) for each in both]
        criteria = [criterion for criterion in criteria if criterion.on_decisions]
    for criterion in criteria:
        cells = decisions.cells(criterion)
        rows[criterion.name] = [cells.gap(each, each[:, None]) for each in both]
    for criterion in criteria if audited.comparison.one_sided else ():
        if has_direction(audited, criterion):
            cells = audited.against_reference.cells(criterion)
            rows[f"one_sided_{criterion.name}"] = [cells.gap(each, each[:, None]) for each in both]
    overall = pd.DataFrame.from_dict(rows, orient="index", columns=["audited", "baseline"])
    overall["change"] = overall["audited"] - overall["baseline"]
    return overall.rename_axis("measure")


def change_table(audited: AuditInputs, baseline: Any) -> pd.DataFrame:
    """By group, the decisions that differ from the baseline's: in rows, and by weight."""
    decisions, groups = audited.decisions, audited.decisions.groups
    changes = {} if audited.regression else {"changed": audited.predicted != baseline}
    if audited.favourable:
        changes["gained"] = changes["changed"] & (audited.predicted == decisions.positive)
        changes["lost"] = changes["changed"] & (baseline == decisions.positive)
    counted = {"count": np.ones(audited.n_rows), **changes}
    table = pd.DataFrame({name: groups.totals(rows) for name, rows in counted.items()})
    table, total = table.astype(np.int64), groups.totals(decisions.weight)
    means = {f"{name}_share": rows for name, rows in changes.items() if audited.weighted}
    if audited.regression:
        moves = audited.predicted - baseline
        means = {"mean_change": moves, "mean_absolute_change": np.abs(moves)}
    for name, values in means.items():
        table[name] = divide(groups.totals(decisions.weight * values), total)
    if audited.withheld.any():  # whole numbers have no NaN
        table = table.astype(dict.fromkeys(changes, "Int64"))
        table.loc[audited.withheld, table.columns[1:]] = np.nan
    return table.set_axis(groups.index())
