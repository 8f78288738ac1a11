"""Who decided what: the favourable outcome, how many get it, and the cut-off."""

from collections.abc import Iterator
from typing import Any

from skfairdro._utils.text import count_of_rows
from skfairdro.inspection._audit.data import ReportData, Settings
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.phrases import amount, outcome, outputs_of
from skfairdro.inspection._audit.section import Audit, Section
from skfairdro.metrics._intervals.single import effective_size

_CUT_OFFS = {
    "votes": ("A majority of votes on noisy copies of a row decides."),
    "stated": "The cut-off is a probability of {threshold:.4g} for {outcome}.",
    "unknown": "The cut-off is not known, as there are no probabilities.",
    "none": "The decisions do not follow one cut-off on the probability.",
    "half": "The decisions agree with a cut-off of 0.5 on its probability.",
    "between": "The cut-off on its probability lies between {low:.4g} and {high:.4g}.",
}


def _compute(audit: Audit) -> dict[str, Any]:
    audited, known = audit.inputs, not audit.inputs.too_few
    by_person = (each.info.result and each.info.result.by_person for each in audited.stack)
    return {
        "decider": None if audited.model is None else type(audited.stack.outer.model).__name__,
        "dependence": audit.dependence,
        "lacks_groups": any(by_person) and audited.data.groups is None,
        "effective_rows": round(effective_size(audited.decisions.weight, audited.people())),
        "overall": audited.overall() if known else None,
        "cut_off": find_cut_off(audited) if known else None,
    }


def find_cut_off(audited: AuditInputs) -> dict[str, Any] | None:
    """The model's own cut-off if it states one, or else what these rows show of it."""
    decisions, result = audited.decisions, audited.stack.outer.info.result
    if decisions.positive is None:
        return None
    if audited.votes:
        return {"kind": "votes"}
    if result is not None and result.threshold is not None:
        return {"kind": "stated", "threshold": result.threshold, "label": result.pos_label}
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
    if report.details["lacks_groups"]:
        yield (
            "The model was fitted with groups, and this audit was given none. If a person has "
            "several of these rows, the intervals are too narrow. Pass groups."
        )


def _findings(report: ReportData) -> Iterator[str]:
    settings, details = report.settings, report.details
    what = outputs_of(settings).noun
    source = f"{what} of {details['decider']}" if details["decider"] else f"logged {what}"
    opening = f"This audit covers {settings['n_rows']:,} {source}"
    if (overall := details["overall"]) is None:
        yield f"{opening}, which are too few to give any rate without giving people away."
    else:
        yield opening + _errors(overall) + _weights(report) * settings["weighted"]
        yield _outcomes(report)
    if report.n_people is not None:
        yield (
            f"The rows are those of {report.n_people:,} people. Every row counts in the figures, "
            "and all intervals and verdicts allow for a person's rows being alike."
        )
    if dependence := details["dependence"]:
        how = "decides partly at random" if "random" in dependence else dependence
        yield f"The model {how}; this audit describes one call of its predict."


def _errors(overall: dict[str, float]) -> str:
    if "rmse" in overall:
        return f". Their root mean squared error is {amount(overall['rmse'])}."
    if "accuracy" in overall:
        return f", of which {overall['accuracy']:.1%} were right."
    return ". No true outcomes were given, so it says nothing about errors."


def _weights(report: ReportData) -> str:
    return (
        " All figures but the counts of rows are weighted. They are about as precise as those of "
        f"{count_of_rows(report.details['effective_rows'])} of equal weight, and their intervals "
        "are approximate."
    )


def _outcomes(report: ReportData) -> str:
    settings, overall = report.settings, report.details["overall"]
    if "mean_prediction" in overall:
        return f"The mean prediction is {amount(overall['mean_prediction'])}."
    if "selection_rate" not in overall:
        return "There are several outcomes, and each is compared against the rest."
    which = "The favourable outcome" if settings["favourable"] else "The outcome that rates count"
    return (
        f"{which} is {outcome(settings['pos_label'], settings['label_names'])}. It goes to "
        f"{overall['selection_rate']:.1%} of the rows: that is the selection rate. "
        f"{describe_cut_off(report.details['cut_off'], settings)}"
    )


SECTION = Section(_compute, alerts=_alerts, findings=_findings)
