"""How a report that was saved in an earlier format is brought up to the present one."""

from typing import Any

import numpy as np
import pandas as pd

from skfairdro._utils.text import some

# What the first reports lack. They took a favourable outcome without saying that it was a guess.
_SETTINGS = {
    **dict.fromkeys(["seen_rows", "weighted", "regression", "estimated", "by_attribute"], False),
    "n_reference_rows": None,
    "label_names": None,
}
_ABSENT = [
    *("date", "fingerprint", "matched_baseline", "matched_changes", "baseline_verdicts"),
    *("performance", "calibration", "reasons", "monotone", "drift", "mix"),
]
_DROPPED = ("one_sided_bound", "pos_label_assumed", "verdict_by_group", "no_reasons")


def with_checks(state: dict[str, Any]) -> dict[str, Any]:
    """A report from before format 5 made no checks, and had no names for the true outcomes."""
    settings = {"outcome_names": None} | state["settings"]
    return dict.fromkeys(["checks", "alarms", "periods"]) | state | {"settings": settings}


def migrate_report(state: dict[str, Any]) -> dict[str, Any]:
    """A report without a version, as one of format 4. Sentences stay as they were written."""
    state = dict.fromkeys(_ABSENT) | {"title": "Fairness audit", "verdicts": None} | state
    old = state["settings"]
    old = _SETTINGS | {"control_features": [], "favourable": old["pos_label"] is not None} | old
    summary = state.pop("summary")
    if (verdicts := state["verdicts"]) is None:
        index = pd.MultiIndex.from_tuples([], names=["attribute", "criterion"])
        verdicts = pd.DataFrame(index=index, columns=["verdict", "one_sided"])
    return state | {
        "settings": {name: value for name, value in old.items() if name not in _DROPPED},
        "alerts": _alerts(old, state["drift"], len(verdicts) > 0),
        "parameters": {name: _printable(value) for name, value in state["parameters"].items()},
        "findings": list(state.get("findings") or summary),
        "verdicts": verdicts,
        "guarantee_summary": list(state.get("guarantee_summary", ())),
        "guarantee_notes": list(state.get("guarantee_notes", ())),
        "gaps": _judged_gaps(state["gaps"], verdicts, old),
        "details": {"summary": summary, "no_reasons": old.get("no_reasons")},
    }


def _printable(value: Any) -> Any:
    """The first reports held estimators, which a later scikit-learn may fail to print."""
    try:
        repr(value)
    except AttributeError:
        return type(value).__name__
    return value


def _alerts(settings: dict[str, Any], drift: pd.DataFrame | None, judged: bool) -> list[str]:
    """Those that were worded when a report was printed, and how an earlier one is to be read."""
    alerts, label = [], settings["pos_label"]
    if settings.get("pos_label_assumed"):
        name = (settings["label_names"] or {}).get(label, label)
        outcome = f"“{name}”" if isinstance(name, str) else f"class {name}"
        alerts.append(
            f"This report assumes that {outcome} is the favourable outcome. If it is not, the "
            "ratios and one-sided gaps are wrong: pass pos_label."
            if settings["favourable"]
            else f"No outcome was named as favourable, so rates are those of {outcome}. Ratios, "
            "reasons and whatever else depends on that are left out. Pass pos_label."
        )
    if settings["seen_rows"]:
        alerts.append(
            "The model appears to have been fitted or tested on these rows, so the figures may "
            "flatter it and nothing can pass. Audit rows that it has not seen."
        )
    if drift is not None and len(blank := drift.index[drift["status"] == "blank"]):
        names = some(f"“{name}”" for name in blank)
        alerts.append(f"Gone blank since the reference rows: {names}. See “Drift”.")
    if judged and not settings.get("verdict_by_group"):
        alerts.append(
            "An earlier release made this report. Each line of its verdicts stands for all the "
            "groups, and a one-sided ratio above 1 is shown as 1."
        )
    return alerts


def _judged_gaps(
    gaps: pd.DataFrame, verdicts: pd.DataFrame, settings: dict[str, Any]
) -> pd.DataFrame:
    """``gap`` as the bound or else the verdicts meant it. Both sides stay, in further columns."""
    if "one_sided_gap" not in gaps:
        return gaps.assign(one_sided=False)
    judged, bounded = verdicts["one_sided"].any(), settings.get("one_sided_bound", False)
    if settings["by_attribute"]:
        attributes = gaps.index.get_level_values(0)
        judged = attributes.map(verdicts["one_sided"].groupby(level=0).any())
        bounded = attributes.map(bounded)
    judged = gaps["one_sided_gap"].notna().to_numpy() & np.asarray(judged, dtype=bool)
    side = np.where(gaps["bound"].notna(), np.asarray(bounded, dtype=bool), judged)
    both = [name for name in gaps if f"one_sided_{name}" in gaps]
    return gaps.assign(
        **{name: gaps[name].mask(side, gaps[f"one_sided_{name}"]) for name in both},
        **{f"two_sided_{name}": gaps[name] for name in both},
        one_sided=side,
    )
