"""The first page of a report: what was audited, the verdicts and the guarantee."""

from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.groups.membership import own_names
from skfairdro._utils.text import count_of_rows, percent, some, spoken
from skfairdro.inspection._document.layout import (
    Document,
    Section,
    Verdict,
    figure,
    interval,
    places_for,
)
from skfairdro.inspection._document.sections import sections_of
from skfairdro.inspection._guarantee import IN_FULL
from skfairdro.inspection._phrases import outcome


def document_of(report: Any) -> Document:
    """An ``AuditReport`` as a reader sees it."""
    table, in_full = report.verdicts, list(report.guarantee_notes)
    rows = [] if table is None else [_verdict(key, row, report) for key, row in table.iterrows()]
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
        guarantee=guarantee,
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
        alerts.append(
            f"This report assumes that {label} is the favourable outcome. If it is not, the ratios "
            "and one-sided gaps are wrong: pass pos_label."
            if settings["favourable"]
            else f"No outcome was named as favourable, so rates are those of {label} and there are "
            "no ratios. Pass pos_label."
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


def _verdict(key: tuple[str, str], row: pd.Series, report: Any) -> Verdict:
    attribute, criterion = key
    ratio = criterion == "disparate_impact" or not np.isnan(row["ratio"])
    name = "ratio" if ratio else "gap"
    value, low, high = (float(row[name + end]) for end in ("", "_low", "_high"))
    places = places_for([value, row["bound"]]) if report.settings["regression"] else 3
    bound = f"at least {1 - row['bound']:.10g}" if ratio else f"at most {row['bound']:,.10g}"
    measure = "impact ratio" if criterion == "disparate_impact" else f"{spoken(criterion)} {name}"
    return Verdict(
        attribute=attribute if own_names([attribute]) else "groups",
        protected=row["protected"] or "-",
        reference=row["reference"] or "-",
        measure=measure + " (one-sided)" * bool(row["one_sided"]),
        value=figure(value, places=places),
        span="" if np.isnan(high) else interval(low, high, places),
        bound="-" if row["verdict"] is None else bound,
        verdict=row["verdict"] or "",
        note=row["note"],
    )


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
    if table["one_sided"].any():
        notes.append("One-sided means that only being worse off than the reference counts.")
        if (table["one_sided"] & (table["gap"] == 0)).any():
            notes.append("A group that is better off has a gap of 0, or a ratio of 1.")
    if not table["one_sided"].all():
        notes.append(
            f"{'Elsewhere, the' if table['one_sided'].any() else 'The'} groups shown are the two "
            "furthest apart, and a gap in either direction counts."
        )
    if settings["control_features"]:
        notes.append("Each line shows the stratum with the largest gap.")
    if settings["estimated"]:
        notes.append("Each gap is the larger of two estimates.")
    elif settings["weighted"] or settings["regression"]:
        notes.append("The intervals are approximate, and assume independent, unseen rows.")
    else:
        notes.append("The intervals assume independent rows that the model has not seen.")
    return [" ".join(notes)]
