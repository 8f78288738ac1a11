"""The first page of a report: what was audited, the verdicts and the guarantee."""

from typing import Any

import pandas as pd

from skfairdro._utils.text import count_of_rows, percent, some
from skfairdro.inspection._audit.document.layout import Document, Section
from skfairdro.inspection._audit.document.sections import sections_of
from skfairdro.inspection._audit.document.verdicts import blocks, verdict_lines
from skfairdro.inspection._audit.guarantee import IN_FULL, NO_GUARANTEE
from skfairdro.inspection._audit.phrases import outcome


def document_of(report: Any) -> Document:
    """An ``AuditReport`` as a reader sees it."""
    table, in_full = report.verdicts, list(report.guarantee_notes)
    each = () if table is None else blocks(table)
    rows = [line for block in each for line in verdict_lines(*block, report.settings["regression"])]
    guarantee, sections = list(report.guarantee_summary), sections_of(report)
    if not set(in_full) <= set(guarantee):
        sections.append(Section(IN_FULL, in_full))
    return Document(
        title=report.title,
        facts=_facts(report),
        alerts=_alerts(report),
        level=percent(report.settings["confidence"]),
        verdicts=rows,
        verdict_notes=_verdict_notes(table, report.settings) if rows else [],
        guarantee=guarantee + _beside_verdicts(table, guarantee),
        findings=list(report.findings or report.summary),
        sections=sections,
    )


def _facts(report: Any) -> list[str]:
    facts = [report.date, report.parameters.get("model", "Logged decisions")]
    if report.parameters and report.date:
        facts.append(f"fingerprint {report.fingerprint or 'not available'}")
    return [*filter(None, facts), count_of_rows(report.settings["n_rows"])]


def _alerts(report: Any) -> list[str]:
    """What could turn the reading of the whole report."""
    settings, alerts = report.settings, []
    if settings.get("pos_label_assumed"):
        label = outcome(settings["pos_label"], settings["label_names"])
        alerts.append(  # only a report of an earlier release has assumed an outcome
            f"This report assumes that {label} is the favourable outcome. If it is not, the ratios "
            "and one-sided gaps are wrong: pass pos_label."
            if settings["favourable"]
            else f"No outcome was named as favourable, so rates are those of {label}. Ratios, "
            "reasons and whatever else depends on that are left out. Pass pos_label."
        )
    if settings.get("seen_rows"):
        alerts.append(
            "The model appears to have been fitted or tested on these rows, so the figures may "
            "flatter it and nothing can pass. Audit rows that it has not seen."
        )
    if report.drift is not None and len(blank := report.drift.query("status == 'blank'").index):
        names = some(f"“{name}”" for name in blank)
        alerts.append(f"Gone blank since the reference rows: {names}. See “Drift”.")
    return alerts


def _beside_verdicts(table: pd.DataFrame | None, guarantee: list[str]) -> list[str]:
    """Why a guarantee can stand beside a verdict that is not a pass."""
    found = set() if table is None else set(table["verdict"]) & {"inconclusive", "fail"}
    if not found or not guarantee or guarantee[0].startswith(NO_GUARANTEE):
        return []
    source = (
        "The guarantee comes from the rows that the model was given, whereas a verdict is evidence "
        "from the audited rows alone."
    )
    unsettled = (
        "An inconclusive verdict means that these rows do not settle the question by themselves. "
        "It does not contradict the guarantee."
    )
    return [source, *[unsettled] * ("inconclusive" in found)]


def _verdict_notes(table: pd.DataFrame, settings: dict[str, Any]) -> list[str]:
    judged = table[table["verdict"].notna()]
    if judged.empty:
        notes = ["There is no verdict, as no bound applies. Pass bound to set one."]
    else:
        whose = {"audit": "set for this audit", "model": "the model's own"}
        sources = [whose[each] for each in dict.fromkeys(judged["bound_from"])]
        notes = [
            "A pass means that the whole interval is within the bound, and a fail that it is "
            f"wholly outside. {'The bound is' if len(judged) == 1 else 'The bounds are'} "
            f"{' or '.join(sources)}."
        ]
    sided = table["one_sided"][table["gap"].notna()]
    if sided.any():
        notes.append("One-sided means that only being worse off than the reference counts.")
        if (table["one_sided"] & (table["gap"] == 0) & table["ratio"].isna()).any():
            notes.append("A group that is better off has a gap of 0.")
    if not sided.all():
        notes.append(f"{'Elsewhere, a' if sided.any() else 'A'} gap in either direction counts.")
    if not settings.get("verdict_by_group"):
        notes.append(
            "An earlier release made this report. Each line stands for all the groups, and a "
            "one-sided ratio above 1 is shown as 1."
        )
    elif (several := table.index.duplicated()).any():
        if not table["one_sided"][several].all():
            notes.append(
                "Unless it is one-sided, a pass needs a group to be within the bound of every "
                "other group, and not only of the one shown."
            )
        if not settings["estimated"]:
            notes.append("The end of an interval that decides a fail allows for the many groups.")
    if settings["control_features"]:
        notes.append("Each line shows a group's worst stratum, and its verdict covers them all.")
    if settings["estimated"]:
        notes.append("Each gap is the larger of two estimates.")
    elif settings["weighted"] or settings["regression"]:
        notes.append("The intervals are approximate, and assume independent, unseen rows.")
    else:
        notes.append("The intervals assume independent rows that the model has not seen.")
    return [" ".join(notes)]
