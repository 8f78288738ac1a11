"""What a report holds. It is all plain values and frames, so that a saved one names no code."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

import pandas as pd

BY_GROUP = ("groups", "changes", "matched_changes")


class Settings(TypedDict):
    """What was audited, and how. ``reference_group`` is the base of all the impact ratios.

    It is None if there are none or each stratum has its own, and a dict if ``by_attribute``.
    """

    n_rows: int
    n_reference_rows: int | None
    seen_rows: bool
    weighted: bool
    confidence: float
    regression: bool
    classes: list[Any] | None
    pos_label: Any
    favourable: bool
    label_names: dict[Any, str] | None
    outcome_names: dict[Any, str] | None
    scores: str | None
    sensitive_features: list[str]
    control_features: list[str]
    estimated: bool
    by_attribute: bool
    reference_group: Any
    min_group_size: int


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ReportData:
    """The fields of ``AuditReport``, which describes them. Sections see nothing else."""

    title: str
    date: str | None
    fingerprint: str | None
    settings: Settings
    parameters: dict[str, Any]
    versions: dict[str, str]
    n_people: int | None = None

    alerts: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    verdicts: pd.DataFrame | None = None
    alarms: pd.DataFrame | None = None
    guarantee: str
    guarantee_summary: list[str]
    guarantee_notes: list[str]

    checks: pd.DataFrame | None = None
    periods: pd.DataFrame | None = None

    groups: pd.DataFrame | None = None
    gaps: pd.DataFrame | None = None
    subgroups: pd.DataFrame | None = None

    baseline: pd.DataFrame | None = None
    changes: pd.DataFrame | None = None
    matched_baseline: pd.DataFrame | None = None
    matched_changes: pd.DataFrame | None = None
    baseline_verdicts: pd.DataFrame | None = None

    performance: pd.DataFrame | None = None
    calibration: pd.DataFrame | None = None
    reasons: pd.DataFrame | None = None
    monotone: pd.DataFrame | None = None
    flips: pd.DataFrame | None = None
    scorecard: pd.DataFrame | None = None

    drift: pd.DataFrame | None = None
    mix: pd.DataFrame | None = None
    radii: pd.DataFrame | None = None
    shift: pd.DataFrame | None = None
    robustness_notes: list[str] = field(default_factory=list)

    details: dict[str, Any] = field(default_factory=dict)


def by_attribute(report: ReportData) -> Iterator[tuple[str | None, ReportData]]:
    """Each attribute's name and the report as if of it alone; or None and a report that is so."""
    settings = report.settings
    if not settings["by_attribute"]:
        yield None, report
        return
    for name in settings["sensitive_features"]:
        tables: dict[str, Any] = {}
        for part in (*BY_GROUP, "gaps", "baseline", "matched_baseline"):
            if (table := getattr(report, part)) is not None:
                table = table[table.index.get_level_values(0) == name].droplevel(0)
                levels = [*table.index.names[:-1], name]
                tables[part] = table.rename_axis(levels) if part in BY_GROUP else table
        for part in ("verdicts", "baseline_verdicts"):
            if (table := getattr(report, part)) is not None:
                tables[part] = table[table.index.get_level_values("attribute") == name]
        own: Settings = {**settings, "reference_group": settings["reference_group"][name]}
        yield name, replace(report, settings=own, **tables)
