"""The findings on the gaps between groups."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from skfairdro._data.groups.probabilities import ESTIMATES
from skfairdro._utils.text import count_of_rows, percent, some, spoken
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro.inspection._audit.bounds import Requirement
from skfairdro.inspection._audit.comparisons import control_names
from skfairdro.inspection._audit.document.layout import interval
from skfairdro.inspection._audit.document.summary import amount
from skfairdro.inspection._audit.estimates import copied_input
from skfairdro.inspection._audit.guarantee import Guarantee
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.phrases import by, listed
from skfairdro.inspection._audit.tables import ONE_SIDED, SUBGROUP_ROWS
from skfairdro.inspection._audit.verdicts import decide
from skfairdro.metrics._cells import Cells, RateCells
from skfairdro.metrics._criteria import DemographicParity, MeanParity
from skfairdro.metrics._proportions import rate_gap

_ERROR_GAPS = {
    "equal_opportunity": "true positive rate",
    "predictive_equality": "false positive rate",
    "error_parity": "error rate",
    "predictive_parity": "precision",
}
_FIFTH = 0.2
_Shown = Mapping[tuple[str, bool], float]
"""The bound of each line of the verdicts, by its criterion and whether it is one-sided."""


def describe_comparisons(
    audited: AuditInputs,
    gaps: Mapping[str | None, pd.DataFrame],
    claims: Mapping[str | None, Guarantee],
    shown: Mapping[str | None, Sequence[Requirement]],
) -> list[str]:
    """How the groups are compared, and what each comparison shows beyond the verdicts ``shown``."""
    parts, sentences = audited.parts, []
    if audited.estimated:
        return _estimates(parts[None], gaps[None])
    if None not in parts:
        sentences.append(f"The attributes {listed(parts)} are each compared on their own.")
    if controls := control_names(next(iter(parts.values())).decisions.groups):
        sentences.append(
            f"Groups are compared only within each stratum of {listed(controls)}, and a gap is the "
            "largest in any stratum. Differences between the strata are not judged."
        )
    for name, part in parts.items():
        bounds = {(each.criterion.name, each.one_sided): each.bound for each in shown.get(name, ())}
        found = _gaps(part, gaps[name], claims[name].one_sided, bounds)
        sentences += [by(name, text) for text in found]
    return sentences


def _gaps(
    audited: AuditInputs, gaps: pd.DataFrame, one_sided_bound: bool, shown: _Shown
) -> list[str]:
    """The groups furthest apart, the four-fifths rule, and the bounds on these rows."""
    decisions, one_sided = audited.decisions, audited.comparison.one_sided
    cells = _main_cells(audited)
    if not cells.comparable:
        least = count_of_rows(decisions.min_group_size)
        where = " in any stratum" * bool(decisions.groups.n_controls)
        return [
            f"There are no two groups of at least {least} to compare{where}, so no gap is measured."
        ]
    sentences = [_range(audited, cells) if isinstance(cells, RateCells) else _means(audited, cells)]
    if audited.favourable and not one_sided:
        ratio = _estimate(gaps, "disparate_impact", "gap")
        bound = shown.get(("disparate_impact", False))
        sentences[0] += _four_fifths(audited, cells, ratio, bound, "The lower rate", "the higher")
    if audited.favourable and audited.comparison.groups.reference is not None:
        if one_sided and decisions.groups.n_groups == 2 and gaps[ONE_SIDED].iloc[0] > 0:
            sentences.clear()  # the next names the same two rates
        sentences.append(_against_reference(audited, gaps, shown.get(("disparate_impact", True))))
    column = ONE_SIDED if one_sided_bound else "gap"
    show = amount if audited.regression else "{:.4f}".format
    for name, bound in gaps["bound"].dropna().items():
        gap, low, _ = _estimate(gaps, str(name), column)
        if not np.isnan(gap) and shown.get((str(name), one_sided_bound)) != bound:
            title = f"{'one-sided ' * one_sided_bound}{spoken(str(name))}"
            title += " gap" + " (1 minus the ratio)" * (name == "disparate_impact")
            title += " among the groups that count" * bool(cells.left_out())
            sentences.append(_against_bound(f"{title} is {show(gap)}", gap, low, bound))
    sentences += _largest_error_gap(gaps, shown)
    if left_out := cells.left_out():
        sentences.append(f"Too small to count in the gaps: {some(left_out, '; ')}.")
        sentences[-1] += _coverage(gaps) if decisions.groups.n_controls else ""
    if missing := int((decisions.groups.atoms < 0).sum()):
        sentences.append(f"Left out of all groups for a missing value: {count_of_rows(missing)}.")
    return sentences


def _main_cells(audited: AuditInputs) -> Cells:
    return audited.decisions.cells(MeanParity() if audited.regression else DemographicParity())


def _coverage(gaps: pd.DataFrame) -> str:
    """How much the strata that are left out take from the first of the gaps."""
    row = gaps.iloc[0]
    text = f" The {spoken(str(row.name))} gap covers {row['coverage']:.1%} of the rows"
    if row.get("one_sided_coverage", np.nan) < row["coverage"]:
        text += f", and the one-sided gap {row['one_sided_coverage']:.1%}"
    return f"{text}."


def _estimate(gaps: pd.DataFrame, criterion: str, column: str) -> Floats:
    """A gap and the two ends of its interval."""
    return gaps.loc[criterion].reindex([column, f"{column}_low", f"{column}_high"]).to_numpy()


def _extremes(rates: Floats, stratum: Indices, counted: Mask) -> Indices:
    """The counted groups of a stratum with the lowest and with the highest rate."""
    among = stratum[counted[stratum]]
    return among[np.argsort(rates[among], kind="stable")[[0, -1]]]


def _widest(rates: Floats, pairs: list[Indices], ratio: bool) -> Indices:
    """Of pairs of a lower and a higher group, that with the largest gap; 0 over 0 has none."""
    low, high = rates[np.transpose(pairs)]
    return pairs[int(np.argmax(rate_gap(high, low, ratio) * (high > 0)))]


def _in_group(audited: AuditInputs, cells: RateCells, rates: Floats, group: int) -> str:
    title, size = audited.decisions.groups.titles[group], count_of_rows(cells.sizes[0, 0, group])
    return f"{rates[group]:.1%} in group “{title}” ({size})"


def _range(audited: AuditInputs, cells: RateCells) -> str:
    """The selection rates furthest apart: as a ratio, if there is a favourable outcome."""
    values, groups = cells.values(audited.predicted), cells.groups
    widest = int(cells.spreads(values).argmax())
    rates, counted = values[widest, 0], cells.counted[widest, 0]
    pairs = [_extremes(rates, each, counted) for each in groups.strata if counted[each].any()]
    ends = _widest(rates, pairs, audited.favourable)
    low, high = (_in_group(audited, cells, rates, group) for group in ends)
    many = audited.decisions.positive is None
    rate = f"share with {audited.outcome(cells.classes[widest])}" if many else "selection rate"
    opening = "Where groups differ most, the" if groups.n_controls else "The"
    sentence = f"{opening} {rate} ranges from {low} to {high}."
    if cells.sizes[widest, 0, ends].min() < SUBGROUP_ROWS:
        sentence += " The rate in so small a group is very uncertain."
    return sentence


def _means(audited: AuditInputs, cells: Cells) -> str:
    """A regressor's mean predictions that are furthest apart."""
    means, counted = cells.values(None, audited.decisions.proba)[0, 0], cells.counted[0, 0]
    pairs = [_extremes(means, each, counted) for each in cells.groups.strata if counted[each].any()]
    low, high = (
        f"{amount(means[g])} in group “{cells.groups.titles[g]}” "
        f"({count_of_rows(cells.sizes[0, 0, g])})"
        for g in max(pairs, key=lambda pair: np.ptp(means[pair]))
    )
    opening = "Where groups differ most, the" if cells.groups.n_controls else "The"
    return f"{opening} mean prediction ranges from {low} to {high}."


def _against_reference(audited: AuditInputs, gaps: pd.DataFrame, shown: float | None) -> str:
    """The group that is worst off beside the reference, and the four-fifths rule for it."""
    cells = audited.against_reference.cells(DemographicParity())
    groups, reference = cells.groups, audited.comparison.reference_text
    if not cells.comparable:
        return f"The reference “{reference}” has too few rows to compare another group with."
    rates, counted = cells.values(audited.predicted)[0, 0], cells.counted[0, 0]
    pairs = [
        np.append(
            _extremes(rates, each, counted & ~groups.is_reference)[0],
            each[groups.is_reference[each]],
        )
        for each in groups.strata
        if counted[each].any()
    ]
    lowest, base = _widest(rates, pairs, ratio=True)
    ratio = _estimate(gaps, "disparate_impact", ONE_SIDED)
    none = "No group" + " that counts" * bool(cells.left_out())
    if rates[lowest] >= rates[base]:
        rule = _four_fifths(
            audited, cells, ratio, shown, "The lowest rate", "the reference's", capped=True
        )
        return f"{none} has a lower selection rate than the reference “{reference}”.{rule}"
    rule = _four_fifths(audited, cells, ratio, shown, "That", "the reference's rate")
    return (
        f"The selection rate is {_in_group(audited, cells, rates, lowest)}, against "
        f"{rates[base]:.1%} in the reference group “{reference}”."
        + f" {none} is further below its reference." * (groups.n_groups > 2)
        + rule
    )


def _four_fifths(
    audited: AuditInputs,
    cells: Cells,
    gap: Floats,
    shown: float | None,
    lower: str,
    higher: str,
    capped: bool = False,
) -> str:
    """The rule's verdict on a gap in disparate impact, after a space; nothing if that is NaN.

    ``shown`` is the bound beside this ratio in the verdicts: NaN if it has none, None if the ratio
    is not among them.
    """
    if np.isnan(gap[0]) or shown == _FIFTH:
        return ""
    ratio, high, low = 1 - gap
    verbs = {"fail": "fails"} | ({} if cells.left_out() else {"pass": "meets"})
    found, alpha = verbs.get(decide(gap[1], gap[2], _FIFTH) or ""), audited.alpha
    rule = f"{found or 'is inconclusive under'} the four-fifths rule"
    if shown is not None:
        return f" The ratio {rule}."
    size = "at least" if capped else f"{ratio:.3f} of"
    span = f"from {np.floor(low * 1000) / 1000:.3f} upwards" if capped else interval(low, high)
    return f" {lower} is {size} {higher}, which {rule} ({percent(1 - alpha)} interval {span})."


def _largest_error_gap(gaps: pd.DataFrame, shown: _Shown) -> list[str]:
    """The best-established difference in a kind of error that no bound covers."""
    on_errors = gaps.reindex([name for name in _ERROR_GAPS if (name, False) not in shown])
    clear = on_errors[on_errors["bound"].isna() & (on_errors["gap_low"] > 0)]
    if clear.empty:
        return []
    name = clear["gap_low"].idxmax()
    return [
        f"The {_ERROR_GAPS[name]} differs between groups by {100 * clear.loc[name, 'gap']:.1f} "
        f"points. That is the {spoken(name)} gap."
    ]


def _against_bound(finding: str, gap: float, low: float, bound: float) -> str:
    verdict, chance = "within" if gap <= bound else "above", ""
    if gap > bound and not np.isnan(low):
        chance = (
            ", by more than chance explains" if low > bound else ", by an amount that may be chance"
        )
    return f"On these rows the {finding}, {verdict} the model's bound of {bound:g}{chance}."


def _estimates(audited: AuditInputs, gaps: pd.DataFrame) -> list[str]:
    """Both estimates of the gap in selection rates, and what they cannot show."""
    comparison, decisions = audited.comparison, audited.decisions
    sentences = [
        "Groups are known only as probabilities, so every figure by group is an estimate, made in "
        "two ways: weighted and linear. Neither bounds the true gap, which can be larger than both."
    ]

    def both(criterion: str, column: str, ratio: bool = False) -> str | None:
        found = gaps.loc[criterion].reindex([f"{column}_{name}" for name in ESTIMATES])
        if found.isna().any():
            return None
        weighted, linear = 1 - found if ratio else found
        show = amount if audited.regression else "{:.3f}".format
        return f"{show(weighted)} by the weighted estimate and {show(linear)} by the linear one"

    subjects = {"gap": ("The", "the highest")}
    if ONE_SIDED in gaps:
        worse = f"Counting only groups that are worse off than “{comparison.reference_text}”, the"
        subjects[ONE_SIDED] = worse, "the reference's"
    for column, (opening, base) in subjects.items():
        if gap := both(main := str(gaps.index[0]), column):
            sentences.append(f"{opening} {spoken(main)} gap is {gap}.")
            if audited.favourable and (ratio := both("disparate_impact", column, ratio=True)):
                sentences[-1] += f" The lowest selection rate over {base} is {ratio}."
    sentences.append(
        "Inputs that track the probabilities within a group, as a postcode does, weaken both "
        "estimates: a model that reads them can look fair here and not be."
    )
    if (copied := copied_input(audited)) is not None:
        sentences[-1] += f" Column “{copied}” of X repeats them, so do not rely on either."
    if left_out := _main_cells(audited).left_out():
        sentences.append(f"Too small to count, by expected rows: {some(left_out, '; ')}.")
    if missing := int((decisions.groups.atoms < 0).sum()):
        sentences.append(f"Left out for missing probabilities: {count_of_rows(missing)}.")
    return sentences
