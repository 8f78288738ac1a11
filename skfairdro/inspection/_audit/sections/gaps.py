"""The gap in every criterion, and what the groups furthest apart show beyond the verdicts."""

from collections.abc import Hashable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from skfairdro._data.columns import holds_numbers, numbers
from skfairdro._data.containers import column_at, column_names, table_or_none, take_rows
from skfairdro._data.groups.probabilities import ESTIMATES, group_probabilities
from skfairdro._data.proxies import copying_column
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.text import count_of_rows, percent, some, spoken
from skfairdro.inspection._audit.claim.claim import Claim
from skfairdro.inspection._audit.data import ReportData, by_attribute
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.judge import verdict_on
from skfairdro.inspection._audit.layout import Block, Chart, tabulate, titled, with_ends
from skfairdro.inspection._audit.phrases import (
    DECISIONS,
    Outputs,
    by,
    interval,
    outcome,
    outputs_of,
    outwards,
)
from skfairdro.inspection._audit.requirements import Requirement
from skfairdro.inspection._audit.score_intervals import score_gap_interval
from skfairdro.inspection._audit.section import Audit, Section
from skfairdro.metrics._cells import Cells, RateCells
from skfairdro.metrics._comparison import label_text, listed
from skfairdro.metrics._criteria import Criterion, DisparateImpact, is_binomial
from skfairdro.metrics._intervals.gaps import gap_interval, widest_pair

_FIFTH = 0.2
_ESTIMATE = "cross_fitted_gap"
_FEW_ROWS = 30
_ROWS_READ = 1000  # in search of a column that repeats the probabilities
_ERROR_GAPS = {
    "equal_opportunity": "true positive rate",
    "predictive_equality": "false positive rate",
    "error_parity": "error rate",
    "predictive_parity": "precision",
}
_OF_CLASSIFIER = _ERROR_GAPS | {
    "demographic_parity": "selection rate",
    "equalized_odds": "true or false positive rate",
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
_Figures = dict[str, Any]


def _compute(audit: Audit) -> dict[str, Any]:
    found = list(map(_compare, audit.inputs.parts, audit.requirements, audit.claims))
    return {
        "gaps": audit.inputs.stacked([table for table, _ in found]),
        "comparisons": [figures for _, figures in found],
    }


def _compare(
    audited: AuditInputs, asked: list[Requirement], claim: Claim
) -> tuple[pd.DataFrame, _Figures]:
    """Every gap that the rows allow, on the side on which it is judged; and the findings' figures.

    The model's bound and the fit's estimate stand only beside the very gap that they are on.
    """
    measure, rows = cache(partial(_gap, audited)), {}
    bounds = claim.bounds if claim.recognised else {}
    bounded_side = bool(bounds) and claim.comparison.reference is not None
    judged = {each.criterion.name: each.one_sided for each in asked}
    fitted = {criterion: {"bound": bound} for criterion, bound in bounds.items()}
    for criterion in fitted.keys() & claim.estimates:
        fitted[criterion].update(zip(with_ends(_ESTIMATE), claim.estimates[criterion], strict=True))
    for criterion in (criteria := audited.measurable(bounds)):
        side = audited.is_one_sided(criterion) and judged.get(criterion.name, True)
        own = fitted.get(criterion, {}) if side == bounded_side else {}
        rows[criterion.name] = measure(criterion, side) | {"bound": np.nan} | own
    table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="criterion"))
    cells, ratio = audited.decisions.cells(audited.outputs.usual), DisparateImpact()
    unmeasured = {"gap": np.nan, "one_sided": bounded_side}
    figures: _Figures = {
        "reference": audited.comparison.reference,
        "left_out": some(cells.left_out(), "; "),
        "ungrouped": audited.n_ungrouped,
        "ratio": measure(ratio, audited.is_one_sided(ratio)) if ratio in criteria else None,
        "bounds": {
            each.name: own | (measure(each, bounded_side) if each in criteria else unmeasured)
            for each, own in fitted.items()
        },
    }
    if audited.estimated:
        return table, figures | {"copied": _copied_input(audited)}
    if not audited.favourable:
        return table, figures | {"widest": _widest(audited, cells)}
    figures["widest"] = _widest(audited, audited.decisions.cells(ratio))
    if audited.is_one_sided(ratio):
        figures["to_reference"] = _widest(audited, audited.compared(True).cells(ratio))
    return table, figures


def _gap(audited: AuditInputs, criterion: Criterion, one_sided: bool) -> _Figures:
    """A gap with its interval or, from probabilities, with the two estimates behind it."""
    cells, proba = audited.compared(one_sided).cells(criterion), audited.decisions.proba
    gap, ends, estimates = cells.gap(audited.predicted, proba), (np.nan, np.nan), {}
    if audited.estimated:
        values = cells.values(audited.predicted, proba)
        # With one estimate's values in the place of both, the larger of the two gaps is its own.
        for name, stratum in zip(ESTIMATES, cells.groups.strata, strict=True):
            own = cells.spreads(np.tile(values[..., stratum], 2)).max()
            estimates[f"gap_{name}"] = float(own) if cells.defined else np.nan
    elif isinstance(cells, RateCells):
        if is_binomial(cells.criterion) and not np.isnan(gap):
            ends = gap_interval(cells, audited.predicted, audited.alpha)
    elif proba is not None and not np.isnan(gap):
        ends = score_gap_interval(cells, proba, gap, audited.alpha)
    # The rows that are left out of a rate could show a few people's true outcomes.
    few = 0 < audited.headcounts[audited.withheld].sum() < FEWEST_PEOPLE
    coverage = np.nan if few and (cells.sizes != audited.sizes).any() else cells.coverage
    found = dict(zip(with_ends("gap"), (gap, *ends), strict=True))
    return found | estimates | {"one_sided": one_sided, "coverage": coverage}


def _widest(audited: AuditInputs, cells: Cells) -> _Figures | None:
    """The title, value and size of the two groups furthest apart, and the class compared."""
    if not cells.comparable:
        return None
    values = cells.values(audited.predicted, audited.decisions.proba)
    at = int(cells.spreads(values).argmax())
    nudged = values[at, 0] + 1e-100  # so that 0 over 0 is no gap
    if (pair := widest_pair(cells, (at, 0), nudged, nudged)) is None:
        return None
    high, low = (
        (cells.groups.titles[g], float(values[at, 0, g]), int(cells.sizes[at, 0, g]))
        for g in pair[1:]
    )
    label = audited.decisions.classes[cells.classes[at]] if len(cells.classes) > 1 else None
    return {"low": low, "high": high, "class": label, "partial": bool(cells.left_out())}


def _copied_input(audited: AuditInputs) -> Hashable | None:
    """A column of X that repeats the probability of some group, if there is one."""
    if audited.X is None or (table := table_or_none(audited.X)) is None:
        return None
    rows = np.arange(0, audited.n_rows, audited.n_rows // _ROWS_READ + 1)
    table, proba = take_rows(table, rows), group_probabilities(audited.decisions.groups)[rows]
    if sparse.issparse(table):
        return copying_column(table, proba)
    columns = {j: column_at(table, j) for j in range(table.shape[1])}
    numeric = pd.DataFrame(
        {j: numbers(c, j) for j, c in columns.items() if holds_numbers(c) and c.dtype.kind != "c"}
    )
    found = None if numeric.empty else copying_column(numeric.to_numpy(), proba)
    return None if found is None else column_names(table)[numeric.columns[found]]


def _findings(report: ReportData) -> Iterator[str]:
    settings = report.settings
    if settings["by_attribute"]:
        names = listed(settings["sensitive_features"])
        yield f"The attributes {names} are each compared on their own."
    if controls := settings["control_features"]:
        yield (
            f"Groups are compared only within each stratum of {listed(controls)}, and a gap is the "
            "largest in any stratum. Differences between the strata are not judged."
        )
    describe = _estimated if settings["estimated"] else _measured
    figures = report.details["comparisons"]
    for (name, alone), found in zip(by_attribute(report), figures, strict=True):
        yield from (by(name, sentence) for sentence in describe(alone, found))


def _measured(report: ReportData, found: _Figures) -> Iterator[str]:
    """The groups furthest apart, the four-fifths rule, and the bounds on these rows."""
    settings, strata = report.settings, bool(report.settings["control_features"])
    if found["widest"] is None:
        yield (
            f"There are no two groups of at least {count_of_rows(settings['min_group_size'])} to "
            f"compare{' in any stratum' * strata}, so no gap is measured."
        )
        return
    if "to_reference" in found:
        yield from _against_reference(report, found)
    else:
        rule = _four_fifths(report, found["ratio"], found["widest"], "The lower rate", "the higher")
        yield _range(report, found["widest"]) + rule
    for name, row in found["bounds"].items():
        if not np.isnan(row["gap"]) and _judged_by(report, name, row["one_sided"]) != row["bound"]:
            yield _against_bound(report, name, row, partial=bool(found["left_out"]))
        if _ESTIMATE in row:
            yield _for_new_people(report, name, row)
    yield from _largest_error_gap(report)
    if found["left_out"]:
        first = report.gaps.iloc[0]
        covers = f" The {_gap_title(first.name, first)} covers {first['coverage']:.1%} of the rows."
        yield f"Too small to count in the gaps: {found['left_out']}.{covers * strata}"
    if found["ungrouped"]:
        yield f"Left out of all groups for a missing value: {count_of_rows(found['ungrouped'])}."


def _judged_by(report: ReportData, criterion: str, one_sided: bool) -> float | None:
    """The bound beside a gap in the verdicts: NaN if it has none, None if the gap is not there."""
    table = report.verdicts
    same = (table.index.get_level_values(1) == criterion) & (table["one_sided"] == one_sided)
    return table["bound"][same].iloc[0] if same.any() else None


def _gap_title(criterion: Any, row: Any) -> str:
    return f"{'one-sided ' * bool(row['one_sided'])}{spoken(criterion)} gap"


def _in_group(outputs: Outputs, title: str, value: float, size: int) -> str:
    return f"{outputs.mean(value)} in group “{title}” ({count_of_rows(size)})"


def _range(report: ReportData, widest: _Figures) -> str:
    settings, outputs = report.settings, outputs_of(report.settings)
    low, high = (_in_group(outputs, *widest[end]) for end in ("low", "high"))
    what = spoken(outputs.level)
    if widest["class"] is not None:
        what = f"share with {outcome(widest['class'], settings['label_names'])}"
    opening = "Where groups differ most, the" if settings["control_features"] else "The"
    small = not outputs.scaled and min(widest["low"][-1], widest["high"][-1]) < _FEW_ROWS
    doubt = " The rate in so small a group is very uncertain."
    return f"{opening} {what} ranges from {low} to {high}.{doubt * small}"


def _against_reference(report: ReportData, found: _Figures) -> Iterator[str]:
    """The group that is worst off beside the reference, and the four-fifths rule for it."""
    pair, reference = found["to_reference"], f"“{label_text(found['reference'])}”"
    behind, several = pair is not None and pair["low"][1] < pair["high"][1], len(report.groups) > 2
    if several or not behind:  # otherwise the next sentence names the same two rates
        yield _range(report, found["widest"])
    if pair is None:
        yield f"The reference {reference} has too few rows to compare another group with."
        return
    none, rule = "No group" + " that counts" * pair["partial"], partial(_four_fifths, report)
    if behind:
        yield (
            f"The selection rate is {_in_group(DECISIONS, *pair['low'])}, against "
            f"{pair['high'][1]:.1%} in the reference group {reference}."
            + f" {none} is further below its reference." * several
            + rule(found["ratio"], pair, "That", "the reference's rate")
        )
    else:
        verdict = rule(found["ratio"], pair, "The lowest rate", "the reference's", capped=True)
        yield f"{none} has a lower selection rate than the reference {reference}.{verdict}"


def _four_fifths(
    report: ReportData, row: Any, pair: _Figures, lower: str, higher: str, capped: bool = False
) -> str:
    """The rule's verdict on a ``row`` of disparate impact, after a space, unless it is known."""
    if row is None or np.isnan(row["gap"]):
        return ""
    if (judged := _judged_by(report, "disparate_impact", row["one_sided"])) == _FIFTH:
        return ""
    verbs = {"fail": "fails"} | ({} if pair["partial"] else {"pass": "meets"})
    verb = verbs.get(verdict_on(row["gap_low"], row["gap_high"], _FIFTH) or "")
    rule = f"{verb or 'is inconclusive under'} the four-fifths rule"
    if judged is not None:
        return f" The ratio {rule}."
    ratio, high, low = (1 - row[name] for name in with_ends("gap"))
    size = "at least" if capped else f"{ratio:.3f} of"
    span = f"from {outwards(low, np.floor):.3f} upwards" if capped else interval(low, high)
    level = percent(report.settings["confidence"])
    return f" {lower} is {size} {higher}, which {rule} ({level} interval {span})."


def _bounded_title(criterion: str, row: _Figures) -> str:
    return _gap_title(criterion, row) + " (1 minus the ratio)" * (criterion == "disparate_impact")


def _for_new_people(report: ReportData, criterion: str, row: _Figures) -> str:
    gap, low, high = (row[name] for name in with_ends(_ESTIMATE))
    outputs, bound = outputs_of(report.settings), row["bound"]
    span = f", with an approximate 95% interval of {interval(low, high, outputs.places([high]))}"
    return (
        "In the fit, with each training row scored by a model that had not learnt it, the "
        f"{_bounded_title(criterion, row)} was {outputs.gap(gap, places=4)} (cross_fitted_gap_)"
        f"{'' if np.isnan(high) else span}. That is an estimate for new people, and no guarantee."
    ) + f" It is above the model's bound of {bound:g}." * (gap > bound)


def _against_bound(report: ReportData, criterion: str, row: _Figures, partial: bool) -> str:
    title = _bounded_title(criterion, row)
    gap, low, bound, chance = row["gap"], row["gap_low"], row["bound"], ""
    if gap > bound and not np.isnan(low):
        sure = low > bound
        chance = ", by more than chance explains" if sure else ", by an amount that may be chance"
    return (
        f"On these rows the {title}{' among the groups that count' * partial} is "
        f"{outputs_of(report.settings).gap(gap, places=4)}, "
        f"{'within' if gap <= bound else 'above'} the model's bound of {bound:g}{chance}."
    )


def _largest_error_gap(report: ReportData) -> Iterator[str]:
    """The best-established difference in a kind of error that no bound covers."""
    judged = report.verdicts.index.get_level_values("criterion")
    on_errors = report.gaps.reindex([name for name in _ERROR_GAPS if name not in judged])
    if len(clear := on_errors[on_errors["bound"].isna() & (on_errors["gap_low"] > 0)]):
        row = clear.loc[name := clear["gap_low"].idxmax()]
        yield (
            f"The {_ERROR_GAPS[name]} differs between groups by {100 * row['gap']:.1f} points. "
            f"That is the {_gap_title(name, row)}."
        )


def _estimated(report: ReportData, found: _Figures) -> Iterator[str]:
    """Both estimates of the first gap, and what they cannot show."""
    yield (
        "Groups are known only as probabilities, so every figure by group is an estimate, made in "
        "two ways: weighted and linear. Neither bounds the true gap, which can be larger than both."
    )

    def both(row: Any, ratio: bool = False) -> str | None:
        gaps = np.array([row[f"gap_{name}"] for name in ESTIMATES])
        show = outputs_of(report.settings).gap
        weighted, linear = map(show, 1 - gaps if ratio else gaps)
        text = f"{weighted} by the weighted estimate and {linear} by the linear one"
        return None if np.isnan(gaps).any() else text

    first, opening = report.gaps.iloc[0], "The"
    if first["one_sided"]:
        reference = label_text(found["reference"])
        opening = f"Counting only groups that are worse off than “{reference}”, the"
    if gap := both(first):
        sentence = f"{opening} {spoken(first.name)} gap is {gap}."
        if found["ratio"] and (ratio := both(found["ratio"], ratio=True)):
            base = "the reference's" if found["ratio"]["one_sided"] else "the highest"
            sentence += f" The lowest selection rate over {base} is {ratio}."
        yield sentence
    copied = f" Column “{found['copied']}” of X repeats them, so do not rely on either."
    yield (
        "Inputs that track the probabilities within a group, as a postcode does, weaken both "
        "estimates: a model that reads them can look fair here and not be."
    ) + copied * (found["copied"] is not None)
    if found["left_out"]:
        yield f"Too small to count, by expected rows: {found['left_out']}."
    if found["ungrouped"]:
        yield f"Left out for missing probabilities: {count_of_rows(found['ungrouped'])}."


def _show(report: ReportData) -> Iterator[Block]:
    for attribute, alone in by_attribute(report):
        gaps, settings = alone.gaps, alone.settings
        outputs, estimated = outputs_of(settings), settings["estimated"]
        meanings = _OF_REGRESSOR if outputs.scaled else _OF_CLASSIFIER
        sides = pd.Series(np.where(gaps["one_sided"], "one-sided ", ""), gaps.index)
        labels = [
            side + (f"{spoken(name)} ({meanings[name]})" if name in meanings else name)
            for name, side in sides.items()
        ]
        values = [f"gap_{name}" for name in ESTIMATES] if estimated else ["gap"]
        columns, charts = [*values, "bound", _ESTIMATE, "coverage"], []
        if not outputs.scaled and len(drawn := gaps.dropna(subset="gap_low")):
            names = [sides[name] + spoken(name) for name in drawn.index]
            charts.append(Chart.of("Gap", names, drawn[with_ends("gap")]))
        title = titled("Gaps" + " (estimates)" * estimated, attribute)
        table = tabulate(gaps, "criterion", labels, columns, outputs, by_row=True)
        yield Block(title, list(_notes(alone)), [table], charts)


def _notes(report: ReportData) -> Iterator[str]:
    settings = report.settings
    yield (
        "A gap is the distance between the two groups furthest apart"
        f"{' in any one stratum' * bool(settings['control_features'])}, and 0 is equal treatment. "
        "A bound here is one that the model was fitted under. Closing one gap often widens "
        "another. Coverage is the share of the relevant rows that the gap counts"
        f"{', unweighted' * settings['weighted']}."
    )
    if _ESTIMATE in report.gaps and report.gaps[_ESTIMATE].notna().any():
        yield (
            "The fit's estimate is of the gap for new people. It comes from the training rows, "
            "with an approximate 95% interval, and is no guarantee."
        )
    if settings["estimated"]:
        yield "These are estimates. Neither bounds the true gap, from above or from below."
    if report.gaps["one_sided"].any():
        than = f"than group “{label_text(settings['reference_group'])}”"
        how = f"is worse off {than}" if settings["regression"] else f"has more error or loss {than}"
        if settings["favourable"]:
            how = f"gets the favourable outcome less often, or {how}"
        yield f"A one-sided gap is the most by which a group {how}."


SECTION = Section(_compute, findings=_findings, show=_show)
