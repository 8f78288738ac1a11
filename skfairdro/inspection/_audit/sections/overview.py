"""Who decided what: the favourable outcome, the cut-off, and the selection rate that it gave."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from skfairdro._models.verdict import FairnessResult
from skfairdro._utils.text import count_of_rows
from skfairdro.inspection._audit.checks import Check, trifle_in_rate
from skfairdro.inspection._audit.data import ReportData, Settings
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.phrases import outcome
from skfairdro.inspection._audit.section import Audit, Section
from skfairdro.metrics._intervals.single import Estimate, clopper_pearson, effective_size

_CUT_OFFS = {
    "votes": ("A majority of votes on noisy copies of a row decides."),
    "stated": "The cut-off is a probability of {threshold:.4g} for {outcome}.",
    "corrected": "The cut-off is a fair score (not a risk) of {threshold:.4g} for {outcome}.",
    "unknown": "The cut-off is not known, as there are no probabilities.",
    "none": "The decisions do not follow one cut-off on the probability.",
    "half": "The decisions agree with a cut-off of 0.5 on its probability.",
    "between": "The cut-off on its probability lies between {low:.4g} and {high:.4g}.",
}


def _compute(audit: Audit) -> dict[str, Any]:
    audited, known = audit.inputs, not audit.inputs.too_few
    result = audited.stack.fair and audited.stack.fair.info.result
    by_person = (each.info.result and each.info.result.by_person for each in audited.stack)
    return {
        "dependence": audit.dependence,
        "lacks_groups": any(by_person) and audited.data.groups is None,
        "effective_rows": round(effective_size(audited.decisions.weight, audited.people())),
        "overall": audited.overall() if known else None,
        "cut_off": find_cut_off(audited) if known else None,
        "unjudged": not audited.parts
        and bool(result and len(result.groups) and result.request.constraint),
    } | _check_rate(audit)


def _check_rate(audit: Audit) -> dict[str, Any]:
    """The selection rate against the model's ``selection_rate``, and its course over time."""
    audited, result = audit.inputs, audit.inputs.stack.decider.info.result
    decisions, parts = audited.decisions, list(audit.over_time())
    if audited.regression:

        def mean(rows: Any, alpha: float) -> Estimate:
            return replace(audited, alpha=alpha).mean_interval(audited.predicted, rows)

        checks = [Check("mean_prediction", where, partial(mean, rows)) for where, rows in parts[1:]]
        return {"checks": checks}
    if decisions.positive is None:
        return {}
    label, asked, n_fitted = decisions.pos_label, np.nan, np.inf
    if result is not None and result.request.selection_rate is not None:
        label, asked = result.pos_label, result.request.selection_rate
        n_fitted = _rows_behind_cut_off(audited, result)
    selected = audited.predicted == decisions.classes.index(label)

    def estimate(rows: Any, alpha: float) -> Estimate:
        rate, low, high = replace(audited, alpha=alpha).rate_interval(selected, rows)
        if np.isnan(asked):
            return rate, low, high
        least, most = clopper_pearson(asked * n_fitted, n_fitted, alpha)
        down, up = np.hypot([rate - low, high - rate], [most - asked, asked - least])
        return rate, max(rate - down, 0.0), min(rate + up, 1.0)

    tolerated = asked - trifle_in_rate(asked), asked + trifle_in_rate(asked)
    checks = [
        Check("selection_rate", where, partial(estimate, rows), asked, tolerated)
        for where, rows in parts[int(np.isnan(asked)) :]
    ]
    return {"checks": checks, "selected": label}


def _rows_behind_cut_off(audited: AuditInputs, result: FairnessResult) -> float:
    """The size of the sample whose quantile the cut-off is. Its error adds to the audit's own.

    A fit that was not told of people is taken to have as many rows a person as the audit, and one
    that recorded no size as many rows. Under ``confidence``, as few as a third of them may train.
    """
    rows, people = result.effective_sizes or (audited.n_rows, np.inf)
    split = result.request.confidence is not None and result.validation is None
    return min(rows / audited.rows_a_person, people) / (3 if split else 1)


def find_cut_off(audited: AuditInputs) -> dict[str, Any] | None:
    """The model's own cut-off if it states one, or else what these rows show of it."""
    decisions, result = audited.decisions, audited.stack.outer.info.result
    if decisions.positive is None:
        return None
    if audited.votes:
        return {"kind": "votes"}
    if result is not None and result.threshold is not None:
        kind = "corrected" if result.incumbent and result.request.constraint else "stated"
        return {"kind": kind, "threshold": result.threshold, "label": result.pos_label}
    if decisions.proba is None:
        return {"kind": "unknown"}
    scores, chosen = decisions.proba[:, decisions.positive], audited.predicted == decisions.positive
    refused, accepted = scores[~chosen].max(initial=0), scores[chosen].min(initial=1)
    if refused > accepted:
        return {"kind": "none"}
    if refused <= 0.5 <= accepted:
        return {"kind": "half"}
    # They are two people's scores, so no more of them is kept than is printed.
    return {"kind": "between", "low": float(f"{refused:.4g}"), "high": float(f"{accepted:.4g}")}


def describe_cut_off(cut_off: dict[str, Any], settings: Settings) -> str:
    """What ``find_cut_off`` found, as a sentence."""
    label = outcome(cut_off.get("label"), settings["label_names"])
    return _CUT_OFFS[cut_off["kind"]].format(outcome=label, **cut_off)


def _alerts(report: ReportData) -> Iterator[str]:
    """What could turn the reading of the whole report."""
    settings = report.settings
    if settings["pos_label"] is not None and not settings["favourable"]:
        yield (
            "No outcome was named as favourable, so rates are those of "
            f"{outcome(settings['pos_label'], settings['label_names'])}. Ratios, reasons and "
            "whatever else depends on that are left out. Pass pos_label."
        )
    if settings["seen_rows"]:
        yield (
            "The model appears to have been fitted or tested on these rows, so the figures may "
            "flatter it and nothing can pass. Audit rows that it has not seen."
        )
    if (report.details["overall"] or {}).get("selection_rate") in (0, 1):
        yield "Every row gets the same decision, so a small gap says nothing of the model's worth."
    if report.details["unjudged"]:
        yield (
            "The model has a fairness bound, and this audit was given no groups to judge it by. "
            "Pass sensitive_features."
        )
    if report.details["lacks_groups"]:
        yield (
            "The model was fitted with groups, and this audit was given none. If a person has "
            "several of these rows, the intervals are too narrow. Pass groups."
        )


def _findings(report: ReportData) -> Iterator[str]:
    settings, details = report.settings, report.details
    if (overall := details["overall"]) is None:
        yield "The rows are too few to give any rate without giving people away."
    elif "selection_rate" in overall:
        which = (
            "The favourable decision" if settings["favourable"] else "The decision that rates count"
        )
        yield (
            f"{which} is {outcome(settings['pos_label'], settings['label_names'])}. It goes to "
            f"{overall['selection_rate']:.1%} of the rows: that is the selection rate. "
            f"{describe_cut_off(details['cut_off'], settings)}"
        )
    if overall is not None and report.performance is None:
        yield "No true outcomes were given, so the audit says nothing about errors."
    if settings["weighted"]:
        yield (
            "All figures but the drift and the counts of rows are weighted. They are about as "
            f"precise as those of {count_of_rows(details['effective_rows'])} of equal weight, and "
            "their intervals are approximate."
        )
    if dependence := details["dependence"]:
        how = "decides partly at random" if "random" in dependence else dependence
        yield f"The model {how}; this audit describes one call of its predict."


SECTION = Section(_compute, alerts=_alerts, findings=_findings)
