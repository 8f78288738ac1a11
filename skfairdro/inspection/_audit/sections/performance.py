"""How good the predictions are over all rows, beside the baseline's."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_curve

from skfairdro._utils.types import Floats, Mask
from skfairdro.inspection._audit.data import ReportData
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.layout import Block, Cell, TextTable, with_ends
from skfairdro.inspection._audit.phrases import measure_title, outputs_of
from skfairdro.inspection._audit.section import Audit, Section
from skfairdro.metrics._intervals.single import Estimate
from skfairdro.metrics._regression import deviance

_MEANINGS = {
    "auc": "AUC is 1 if the scores rank the rows perfectly, and 0.5 by chance.",
    "ks": "KS is the largest distance between the score distributions of the two true outcomes.",
    "brier": "The Brier score is the mean squared error of the probabilities: lower is better.",
    "mean_residual": "A residual is the prediction minus the true value.",
}


def _applies(audit: Audit) -> bool:
    return audit.inputs.y is not None and not audit.inputs.too_few


def _compute(audit: Audit) -> dict[str, Any]:
    """The usual measures, with intervals where they have one."""
    measure = _of_regressor if audit.inputs.regression else _of_classifier
    found = measure(audit.inputs)
    index = pd.Index(list(found), name="measure")
    table = pd.DataFrame(list(found.values()), index, with_ends("value"))
    if audit.baseline is not None:
        others = measure(audit.baseline.matched or audit.baseline.own)
        table["baseline"] = pd.Series({name: each[0] for name, each in others.items()})
    return {"performance": table}


def _of_classifier(audited: AuditInputs) -> dict[str, Estimate]:
    decisions, scores = audited.decisions, audited.scores
    y, weight, positive = decisions.y, decisions.weight, decisions.positive
    found = {"accuracy": audited.rate_interval(audited.predicted == y)}
    if scores is not None and positive is not None:
        found["auc"] = audited.auc_interval(positive)
        found["ks"] = _ks_statistic(scores[:, positive], y == positive, weight), np.nan, np.nan
    elif scores is not None:
        each = [audited.auc_interval(label)[0] for label in np.unique(y)]
        found["auc"] = float(np.mean(each)), np.nan, np.nan
    if (proba := audited.probabilities) is not None:
        squares = np.square(proba).sum(axis=1) - 2 * proba[np.arange(len(y)), y] + 1
        found["brier"] = audited.mean_interval(squares / (1 if positive is None else 2), least=0)
    return found


def _ks_statistic(scores: Floats, positive: Mask, weight: Floats) -> float:
    if positive.all() or not positive.any():
        return np.nan
    # A margin may be infinite, which roc_curve refuses.
    false, true, _ = roc_curve(positive, np.nan_to_num(scores), sample_weight=weight)
    return float(np.abs(true - false).max())


def _of_regressor(audited: AuditInputs) -> dict[str, Estimate]:
    y, power = audited.decisions.y, audited.decisions.link.power
    errors, spread = audited.predicted - y, audited.mean((y - audited.mean(y)) ** 2)
    squared = audited.mean_interval(errors**2, least=0)
    found = {
        "rmse": tuple(np.sqrt(squared)),
        "mae": audited.mean_interval(np.abs(errors), least=0),
        "r2": (1 - squared[0] / spread if spread else np.nan, np.nan, np.nan),
        "mean_residual": audited.mean_interval(errors),
    }
    if power and audited.has_loss:
        found["deviance"] = audited.mean_interval(deviance(y, audited.predicted, power), least=0)
    return found


def _alerts(report: ReportData) -> Iterator[str]:
    assert report.performance is not None
    if report.performance["value_high"].get("auc", 1) < 0.5:
        yield (
            "The scores rank the rows worse than chance, with an AUC of "
            f"{report.performance['value']['auc']:.3f}. Check that y is coded as at the fit."
        )


def _show(report: ReportData) -> Iterator[Block]:
    if (table := report.performance) is None:
        return
    outputs, rows = outputs_of(report.settings), []
    notes = [_MEANINGS[name] for name in table.index if name in _MEANINGS]
    if report.settings["pos_label"] is None and "auc" in table.index:
        notes.append("AUC is the mean over the classes, each against the rest.")
    if report.details.get("risk") == "incumbent":
        notes.append("These are of the fair score, and not of the underlying model's risk.")
    compared = ["baseline"] * ("baseline" in table)
    if compared and "accuracy" in table.index:
        at = "its own cut-off" if report.matched_baseline is None else "the same selection rate"
        notes.append(f"The baseline's accuracy is at {at}.")
    for name, row in table.iterrows():
        places = 3 if name == "r2" else outputs.places([row["value"]])
        rows.append([measure_title(name), *(Cell.of(row, n, places) for n in ["value", *compared])])
    shown = TextTable.of(["measure", "audited", *compared], rows)
    yield Block("Overall performance", [" ".join(notes)] * bool(notes), [shown])


SECTION = Section(_compute, _applies, alerts=_alerts, show=_show)
