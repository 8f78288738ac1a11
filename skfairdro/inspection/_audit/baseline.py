"""Another model's decisions on the audited rows: at its own cut-off, and at the same rate."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skfairdro._data.containers import check_aligned
from skfairdro._models.probe import check_columns
from skfairdro._models.stack import ModelStack, gives_only_votes
from skfairdro._utils.types import Classifier, Floats, Indices, Mask
from skfairdro.inspection._audit.claim.seen import seen_by_fit
from skfairdro.inspection._audit.inputs import AuditInputs, ask_scores, by_class, predict


@dataclass(frozen=True)
class Baseline:
    """The audited rows with the baseline's ``own`` decisions, and with those at the audited rate.

    ``tied`` is the share of the rows that have one score at the moved cut-off, and that a lot had
    to divide. ``seen`` and ``dependence`` are as for the audited model.
    """

    own: AuditInputs
    matched: AuditInputs | None = None
    tied: float = 0.0
    seen: bool = False
    dependence: str | None = None


def read_baseline(audited: AuditInputs, baseline: Any, X: Any) -> Baseline:
    """Ask a model, or check given decisions. ``X`` has the rows of zero weight too."""
    if not hasattr(baseline, "predict"):
        check_aligned(**audited.data.given, y_pred=audited.predicted, baseline=baseline)
        return Baseline(_as_logged(audited, audited.indices(baseline, "baseline")))
    if audited.X is None:
        raise ValueError("baseline is a model, so it needs X. Pass X, or the baseline's decisions.")
    check_columns(baseline, audited.X)
    stack, groups = ModelStack.of(baseline), audited.data.sensitive_features
    own = audited.indices(predict(baseline, audited.X, groups), "baseline")
    if audited.decisions.positive is None or gives_only_votes(stack.outer.info):
        found = Baseline(_as_logged(audited, own))
    else:
        found = _at_same_rate(audited, baseline, own)
    asked = replace(found.own, model=baseline, stack=stack)
    return replace(found, seen=seen_by_fit(asked, X), dependence=asked.dependence())


def _at_same_rate(audited: AuditInputs, baseline: Classifier, own: Indices) -> Baseline:
    """Only a cut-off on a score can be moved."""
    positive, weight = audited.decisions.positive, audited.decisions.weight
    assert positive is not None
    selected = own == positive
    scores = proba = _ask(audited, baseline, "predict_proba")
    if not _cuts(scores, selected, positive):
        scores = _ask(audited, baseline, "decision_function")
    if scores is None or not _cuts(scores, selected, positive):
        return Baseline(_as_logged(audited, own, proba, proba))
    score = scores[:, positive]
    # Among equal scores, those that the baseline itself selects come first.
    chosen = _select_best(score, selected, weight, weight[audited.predicted == positive].sum())
    last = (score == score[chosen].min(initial=np.inf)) & (selected == selected[chosen].all())
    tied = 0.0 if chosen[last].all() else audited.mean(last)
    matched = _as_logged(audited, np.where(chosen, positive, 1 - positive), scores, proba)
    return Baseline(_as_logged(audited, own, scores, proba), matched, tied)


def _as_logged(
    audited: AuditInputs, predicted: Any, scores: Floats | None = None, proba: Floats | None = None
) -> AuditInputs:
    proba = predicted[:, None] if audited.regression else proba
    decisions = replace(audited.decisions, predicted=predicted, proba=proba)
    return replace(
        audited, model=None, stack=ModelStack.of(None), decisions=decisions, scores=scores
    )


def _ask(audited: AuditInputs, baseline: Classifier, method: str) -> Floats | None:
    """A column of scores for each of the two audited classes; None if the baseline has none."""
    try:
        order = np.argsort(audited.indices(baseline.classes_, "baseline"))
        values = ask_scores(baseline, method, audited.X)
    except Exception:  # a baseline needs only predict, and may lack the rest in any way
        return None
    if method == "predict_proba" and values.ndim == 1:
        values = np.column_stack([1 - values, values])
    scores = by_class(values, 2)
    return None if scores is None or len(order) != 2 else scores[:, order]


def _select_best(scores: Floats, preferred: Mask, weight: Floats, total: float) -> Mask:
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
