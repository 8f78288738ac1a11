"""What each table of a report shows, and how to read it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.groups.probabilities import ESTIMATES
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.text import percent, spoken
from skfairdro.inspection._audit.baseline import OWN_CUT_OFF, SAME_RATE, far_apart
from skfairdro.inspection._audit.comparisons import label_text
from skfairdro.inspection._audit.document import validation
from skfairdro.inspection._audit.document.layout import (
    Chart,
    Section,
    TextTable,
    chart,
    measure_title,
    tabulate,
    tabulate_rows,
)
from skfairdro.inspection._audit.document.verdicts import blocks, verdict_lines
from skfairdro.inspection._audit.phrases import outcome
from skfairdro.inspection._audit.tables import ONE_SIDED, SUBGROUP_DEPTH, SUBGROUP_ROWS

_MOST_ROWS = 120
_ERROR_RATES = ["true_positive_rate", "false_positive_rate", "precision", "error_rate"]
_MEANINGS = {
    "demographic_parity": "selection rate",
    "equal_opportunity": "true positive rate",
    "predictive_equality": "false positive rate",
    "equalized_odds": "true or false positive rate",
    "error_parity": "error rate",
    "predictive_parity": "precision",
    "disparate_impact": "1 minus ratio of selection rates",
    "loss_parity": "mean log loss",
    "wasserstein": "distribution of scores",
}
_OF_REGRESSOR = {
    "mean_parity": "mean prediction",
    "residual_parity": "mean residual",
    "loss_parity": "mean loss",
    "wasserstein": "distribution of predictions",
}
_BY_GROUP = ("groups", "changes", "matched_changes")


def sections_of(report: Any) -> list[Section]:
    """The sections that an ``AuditReport`` has material for."""
    each = list(_attributes(report))

    def by_attribute(*parts: Callable[[Any], Iterator[Section]]) -> list[Section]:
        return [
            replace(section, title=section.title + suffix)
            for suffix, alone in each
            for part in parts
            for section in part(alone)
        ]

    def overall(*parts: Callable[[Any], Iterator[Section]]) -> list[Section]:
        return [section for part in parts for section in part(report)]

    return [
        *overall(validation.performance),
        *by_attribute(_baseline),
        *by_attribute(_groups, _gaps),
        *overall(_subgroups, validation.calibration, validation.reasons, validation.monotone),
        *overall(_flips, validation.drift, validation.mix, _radii, _shift, _scorecard),
    ]


def _attributes(report: Any) -> Iterator[tuple[str, Any]]:
    """The end of a title, and the report as if of that attribute alone, for each that it has."""
    settings = report.settings
    if not settings.get("by_attribute"):
        yield "", report
        return
    for name in settings["sensitive_features"]:
        tables = {
            part: table.loc[table.index.get_level_values(0) == name].droplevel(0)
            for part in (*_BY_GROUP, "gaps", "baseline", "matched_baseline")
            if (table := getattr(report, part)) is not None
        }
        for part in set(_BY_GROUP) & set(tables):
            tables[part] = tables[part].rename_axis([*tables[part].index.names[:-1], name])
        if (judged := report.baseline_verdicts) is not None:
            tables["baseline_verdicts"] = judged[judged.index.get_level_values("attribute") == name]
        own = {key: settings[key][name] for key in ("reference_group", "one_sided_bound")}
        yield f": {name}", replace(report, settings=settings | own, **tables)


def titles(index: pd.Index) -> list[str]:
    """The rows of a table by group as text. Labels that would read alike are quoted."""
    texts = _titles(index, str)
    distinct = {" ".join(text.split()) for text in texts} - {""}
    return texts if len(distinct) == len(texts) else _titles(index, repr)


def heading(index: pd.Index) -> str:
    """What to call the groups of a table: their column's name, if the user gave it one."""
    return "group" if index.name in (None, "sensitive_feature_0") else str(index.name)


def _titles(index: pd.Index, show: Any) -> list[str]:
    if index.nlevels == 1:
        return [show(label) for label in index.tolist()]
    levels = [level.tolist() for level in index.levels]
    return [
        ", ".join(f"{index.names[j]}={show(levels[j][c])}" for j, c in enumerate(row) if c >= 0)
        for row in np.transpose(index.codes)
    ]


def _shorten(table: pd.DataFrame, by: pd.Series, attribute: str) -> tuple[pd.DataFrame, list[str]]:
    """At most ``_MOST_ROWS`` rows, those at the two ends of ``by``, and a note if any are cut."""
    if len(table) <= _MOST_ROWS:
        return table, []
    order, half = np.argsort(by.dropna().to_numpy(), kind="stable"), _MOST_ROWS // 2
    kept = np.flatnonzero(by.notna())[np.union1d(order[:half], order[-half:])]
    note = (
        f"Of {len(table):,} lines, those with the lowest and highest {spoken(str(by.name))} are "
        f"shown. The report's “{attribute}” table has them all."
    )
    return table.iloc[kept], [note]


def _estimates(table: pd.DataFrame, name: str) -> pd.DataFrame:
    return table[[name, f"{name}_low", f"{name}_high"]]


def _charts(table: pd.DataFrame, labels: list[str], names: list[str], strata: bool) -> list[Chart]:
    """A chart of each of those columns that has intervals. ``strata`` stay together."""
    return [
        chart(spoken(name).capitalize(), labels, _estimates(table, name), sort=not strata)
        for name in names
        if f"{name}_low" in table
    ]


def _group_notes(settings: dict[str, Any], meaning: str, has_ratios: bool) -> list[str]:
    notes = [f"{meaning} "]
    if settings.get("estimated"):
        notes[0] += (
            "Every figure is an estimate, and rows are those expected from the probabilities. The "
            "weighted estimate counts each row in a group by its probability. The linear one fits "
            "the decisions to the probabilities by least squares, and can lie outside 0 to 1."
        ) + " Both use the survey weights." * settings["weighted"]
    else:
        notes[0] += (
            f"Ranges are {percent(settings['confidence'])} intervals. Each holds on its own, "
            "for independent rows that the model has not seen."
        )
        if settings.get("weighted"):
            notes.append(
                "The figures are weighted, so their intervals are approximate. They do not allow "
                "for a sample drawn in clusters, such as households. “Effective rows” is the "
                "number of rows of equal weight that would be about as precise."
            )
    if has_ratios:
        reference = settings["reference_group"]
        base = (
            "the most favoured group" if reference is None else f"group “{label_text(reference)}”"
        )
        within = " in the same stratum" * bool(settings.get("control_features"))
        notes[0] += (
            f" The impact ratio divides the selection rate by that of {base}{within}. Its interval "
            "here combines separate intervals of the two rates, which is rough and usually wide. "
            "The verdicts bound the ratio directly, so their interval differs, and is the one to "
            "judge by."
        )
    return notes


def _groups(report: Any) -> Iterator[Section]:
    settings = report.settings
    main = "mean_prediction" if settings.get("regression") else "selection_rate"
    table, cut = _shorten(report.groups, report.groups[main], "groups")
    if (table["count"].between(1, FEWEST_PEOPLE - 1) & table[main].isna()).any():
        cut.append(
            f"A group of under {FEWEST_PEOPLE} rows has no rates, as they would give it away."
        )
    table = _with_names(table, settings)
    strata = bool(settings.get("control_features"))
    why = "not counted" if strata else "too small to count"
    labels = [
        title if counted else f"{title} ({why})"
        for title, counted in zip(titles(table.index), table["counted"], strict=True)
    ]
    corner, kind = heading(table.index), " (estimates)" * settings.get("estimated", False)
    label, names = settings["pos_label"], settings.get("label_names")
    given = "each outcome" if label is None else outcome(label, names)
    has_ratios = "impact_ratio" in table and table["impact_ratio"].notna().any()
    if "effective_count" in table:
        table = table.assign(effective_count=table["effective_count"].round().astype(int))
    if settings.get("regression"):
        shown = ["count", "effective_count", main, "mean_target", "mean_residual", "mean_loss"]
        meaning = "A residual is the prediction minus the true value."
        yield Section(
            f"Predictions by group{kind}",
            _group_notes(settings, meaning, has_ratios=False) + cut,
            [tabulate(table, corner, labels, shown, scaled=True)],
            _charts(table, labels, [main, "mean_residual"], strata),
        )
        return
    shown = ["count", "effective_count", "selection_rate", "impact_ratio"]
    meaning = f"The selection rate is the share of a group whose decision is {given}."
    yield Section(
        f"Decisions by group{kind}",
        _group_notes(settings, meaning, has_ratios) + cut,
        [tabulate(table, corner, labels, shown)],
        _charts(table, labels, ["selection_rate"], strata),
    )
    if "error_rate" in table:
        note = (
            f"Among the rows whose true outcome is {given}, the true positive rate is the share "
            "with that decision. The false positive rate is that share among the other rows. "
        )
        if "precision" in table:
            note += "Precision is the share of those decisions that were right. "
        yield Section(
            f"Errors by group{kind}",
            [f"{note}A dash marks a rate that is undefined."],
            [tabulate(table, corner, labels, _ERROR_RATES)],
            _charts(table, labels, _ERROR_RATES[:2], strata),
        )
    if "auc" in table or "mean_score" in table:
        scores = tabulate(table, corner, labels, ["auc", "mean_score", "base_rate"])
        yield Section("Scores by group", _score_notes(table, settings["scores"]), [scores])


def _with_names(table: pd.DataFrame, settings: dict[str, Any]) -> pd.DataFrame:
    """A table by class and group, with the names that the user gave to the classes."""
    if settings["pos_label"] is not None or not (names := settings.get("label_names")):
        return table
    return table.rename(index=names, level=0)


def _score_notes(table: pd.DataFrame, kind: str | None) -> list[str]:
    notes = (
        ["AUC is 1 if scores rank a group perfectly and 0.5 by chance."] if "auc" in table else []
    )
    if kind == "vote shares":
        notes.append("Scores are shares of votes: how stable a decision is, not how likely.")
    elif kind and "base_rate" in table:
        notes.append("A mean score far from the observed rate misstates that group's chances.")
    return [" ".join([*notes, "The intervals of scores are approximate."])]


def _gaps(report: Any) -> Iterator[Section]:
    gaps, settings = report.gaps, report.settings
    regression = settings.get("regression", False)
    meanings = _OF_REGRESSOR if regression else _MEANINGS
    labels = [f"{spoken(n)} ({meanings[n]})" if n in meanings else n for n in gaps.index]
    lay_out = tabulate_rows if regression else tabulate
    within = " in any one stratum" * bool(settings.get("control_features"))
    notes = [
        f"A gap is the distance between the two groups furthest apart{within}, and 0 is equal "
        "treatment. A bound here is one that the model was fitted under. Closing one gap often "
        "widens another. Coverage is the share of the relevant rows that the gap counts"
        f"{', unweighted' * settings.get('weighted', False)}."
    ]
    estimated, one_sided_bound = settings.get("estimated", False), settings.get("one_sided_bound")
    kinds = [f"_{name}" for name in ESTIMATES] if estimated else [""]
    if estimated:
        notes.append("These are estimates. Neither bounds the true gap, from above or from below.")
    columns = [*(f"gap{kind}" for kind in kinds), *["bound"] * (not one_sided_bound), "coverage"]
    drawn = {"gap": "Gap"}
    if ONE_SIDED in gaps and gaps[ONE_SIDED].notna().any():
        than = f"than group “{label_text(settings['reference_group'])}”"
        how = f"has more error or loss {than}"
        if settings.get("favourable", True):
            how = (
                f"is worse off {than}: it gets the favourable outcome less often, or has more "
                "error or loss"
            )
        notes.append(
            f"A one-sided gap is the most by which a group {how}. A dash marks a criterion that "
            "has no direction, or too few rows."
        )
        columns += [f"{ONE_SIDED}{kind}" for kind in kinds]
        columns += [*["bound"] * bool(one_sided_bound), "one_sided_coverage"]
        drawn[ONE_SIDED] = "One-sided gap"
    charts = [
        chart(title, list(map(spoken, shown.index)), _estimates(shown, name))
        for name, title in drawn.items()
        if not regression and len(shown := gaps.dropna(subset=f"{name}_low"))
    ]
    table = lay_out(gaps, "criterion", labels, columns)
    yield Section("Gaps" + " (estimates)" * estimated, notes, [table], charts)


def _subgroups(report: Any) -> Iterator[Section]:
    found = report.subgroups
    if found is None or found.empty or len(report.settings["sensitive_features"]) < 2:
        return
    least = max(report.settings["min_group_size"], SUBGROUP_ROWS)
    note = (
        f"From all combinations of up to {SUBGROUP_DEPTH} sensitive columns with at least {least} "
        "rows. The intervals are widened to allow for the search."
    )
    if report.settings.get("by_attribute") or report.settings.get("control_features"):
        note += " This search crosses the attributes and has no strata, unlike the gaps above."
    tables = [
        tabulate(
            part,
            "highest error rate" if measure == "error_rate" else "lowest selection rate",
            part.index.get_level_values("subgroup"),
            ["count", "rate", "overall_rate"],
        )
        for measure, part in found.groupby(level="measure", sort=False)
    ]
    yield Section("Worst subgroups", [note], tables)


def _side_by_side(
    matched: pd.DataFrame, own: pd.DataFrame, shared: list[str], names: list[str]
) -> pd.DataFrame:
    cases = {SAME_RATE: matched, OWN_CUT_OFF: own}
    return own[shared].assign(
        **{f"{n}, {case}": table[n].array for case, table in cases.items() for n in names}
    )


def _baseline(report: Any) -> Iterator[Section]:
    if report.baseline is None:
        return
    regression = report.settings.get("regression", False)
    notes = ["The model and the baseline are compared on the same rows."]
    overall, changes = report.baseline, report.changes
    if (matched := report.matched_baseline) is not None:
        notes[0] += (
            " A cut-off alone moves accuracy and gaps, so the baseline is shown twice: with its "
            "cut-off moved until it has the model's selection rate, and at its own cut-off."
        )
        if far_apart(*overall.loc["selection_rate", ["audited", "baseline"]]):
            notes[0] += " The two selection rates are far apart there, so go by “same rate”."
        overall = _side_by_side(matched, overall, ["audited"], ["baseline"])
        if changes is not None:
            shown = [name for name in changes.columns[1:] if "changed" not in name]
            changes = _side_by_side(
                report.matched_changes, changes, ["count"], shown or list(changes)[1:]
            )
    lay_out = tabulate_rows if regression else tabulate
    tables = [lay_out(overall, "measure", list(map(measure_title, overall.index)), list(overall))]
    if (judged := report.baseline_verdicts) is not None and len(judged):
        verdicts, remarks = _baseline_verdicts(judged, report.settings, matched is not None)
        tables.insert(0, verdicts)
        notes.append(
            "The baseline is judged by the same bounds as the model, on the assumption that it has "
            "not seen these rows."
            + " Its intervals at the same rate take the moved cut-off as fixed."
            * (matched is not None)
        )
        notes += remarks
    if changes is not None:
        changes, cut = _shorten(changes, changes[changes.columns[1]], "changes")
        corner, labels = heading(changes.index), titles(changes.index)
        tables.append(tabulate(changes, corner, labels, list(changes), scaled=regression))
        notes += cut
    if report.changes is None:
        notes[0] += " Each gap is the larger of its two estimates."
    elif "gained" in report.changes:
        notes[0] += " “Gained” and “lost” count favourable outcomes."
    if report.changes is not None and "changed_share" in report.changes:
        notes[0] += " Counts are of rows, and shares are of the group's weight."
    yield Section("Against the baseline", notes, tables)


def _baseline_verdicts(
    table: pd.DataFrame, settings: dict[str, Any], matched: bool
) -> tuple[TextTable, list[str]]:
    """The table and its notes."""
    labels, cells, notes = [], [], list[str]()
    for key, rows in blocks(table):
        for line in verdict_lines(key, rows, settings["regression"]):
            groups = f": {line.protected} against {line.reference}" * (len(rows) > 1)
            labels.append(line.measure + f", {key[0]}" * matched + groups)
            cells.append([(line.value, line.span), (line.bound, ""), (line.verdict or "-", "")])
            notes += filter(None, [line.note, line.closing])
    value = (
        "value" if settings["estimated"] else f"value ({percent(settings['confidence'])} interval)"
    )
    headings = ["baseline", value, "bound", "verdict"]
    return TextTable(headings, labels, cells), list(dict.fromkeys(notes))


def _flips(report: Any) -> Iterator[Section]:
    flips = report.flips
    if flips is None:
        return
    note = (
        "No column of X was found that repeats a sensitive column."
        if flips.empty
        else "A decision is “flipped” if another value of these inputs changes it, all else equal."
    )
    if len(flips) and report.settings.get("weighted"):
        note += " The share is weighted."
    tables = [tabulate(flips, "sensitive column", flips.index, list(flips))] if len(flips) else []
    yield Section("Sensitive inputs", [f"{note} Other inputs may still stand in for one."], tables)


def _radii(report: Any) -> Iterator[Section]:
    if report.radii is None:
        return
    radii, cut = _shorten(report.radii, report.radii["median_radius"], "radii")
    named = {("class", str(k)): v for k, v in (report.settings.get("label_names") or {}).items()}
    labels = [n if by == "all" else f"{by} {named.get((by, n), n)}" for by, n in radii.index]
    plot = chart(
        "Radius that nine rows in ten reach",
        labels,
        np.floor(radii[["low_radius"] * 3] * 1000) / 1000,
    )
    table = tabulate(radii, "", labels, list(radii))
    yield Section("Certified radii", report.robustness_notes + cut, [table], [plot])


def _shift(report: Any) -> Iterator[Section]:
    shift = report.shift
    if shift is None:
        return
    parted = {name: name.partition(" by ") for name, _ in shift.index}
    names = {name: measure_title(what) + by + whom for name, (what, by, whom) in parted.items()}
    labels = [f"{names[name]}, radius {radius:g}" for name, radius in shift.index]
    charts = []
    for name, part in shift.groupby(level="quantity", sort=False):
        ends = [[part["empirical"].iloc[0]] * 3, *part[["upper", "lower", "upper"]].to_numpy()]
        rounded = pd.DataFrame(np.ceil(np.round(np.multiply(ends, 1000), 6)) / 1000)
        rows = ["no shift", *(f"radius {radius:g}" for _, radius in part.index)]
        charts.append(chart(f"{names[name][0].upper()}{names[name][1:]}, at most", rows, rounded))
    table = tabulate(shift, "quantity", labels, list(shift))
    yield Section("Under shift", report.robustness_notes, [table], charts)


def _scorecard(report: Any) -> Iterator[Section]:
    card = report.scorecard
    if card is None:
        return
    note = (
        "A row's score is the intercept, plus each number times its points per unit, plus the "
        "points of its levels. "
    )
    if card.attrs:
        label = outcome(card.attrs["label"], report.settings.get("label_names"))
        note += f"The decision is {label} if the score is above {card.attrs['cutoff']:.6g}."
    elif report.settings.get("regression"):
        note += "It is the prediction or, under the Poisson and Tweedie losses, its logarithm."
    else:
        note += "The class with the highest score is given."
    labels = [f"{feature}: {level}" if level != "" else feature for feature, level in card.index]
    headings = ["term", *(["points"] if card.shape[1] == 1 else map(str, card.columns))]
    cells = [[(f"{value:.6g}", "") for value in row] for row in card.to_numpy()]
    yield Section("Scorecard", [note], [TextTable(headings, labels, cells)])
