"""The sentences that open a report."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from skfairdro._models.info import is_smoothed
from skfairdro._utils.text import count_of_rows, percent, some, spoken
from skfairdro.inspection._document.layout import interval
from skfairdro.inspection._inputs import AuditInputs
from skfairdro.inspection._tables import SUBGROUP_ROWS
from skfairdro.metrics._criteria import DemographicParity
from skfairdro.metrics._intervals import effective_size

_ERROR_GAPS = {
    "equal_opportunity": "the share of rightful cases that receive the outcome",
    "predictive_equality": "the share of other cases that receive the outcome wrongly",
    "error_parity": "the share of wrong decisions",
    "predictive_parity": "the share of cases given the outcome that merit it",
}


def describe_decisions(audited: AuditInputs) -> list[str]:
    """Who decided what, the favourable outcome and the cut-off."""
    decisions = audited.decisions
    source = "logged decisions" if audited.model is None else f"decisions of {_name(audited)}"
    opening = f"This audit covers {audited.n_rows:,} {source}"
    if decisions.y is None:
        opening += ". No true outcomes were given, so it says nothing about errors."
    else:
        opening += f", of which {audited.share(audited.predicted == decisions.y):.1%} were right."
    if audited.weighted:
        size = count_of_rows(round(effective_size(decisions.weight)))
        opening += (
            " Shares, gaps and scores are weighted, and counts are of rows. The weights leave "
            f"about the precision of {size} of equal weight, and intervals are approximate."
        )
    if decisions.positive is None:
        return [opening, "There are several outcomes; each is compared against the rest."]
    label = decisions.classes[decisions.positive]
    share = f"{audited.share(audited.predicted == decisions.positive):.1%} received it"
    outcome = (
        f"The favourable outcome is “{label}”; {share}."
        if audited.favourable
        else f"No outcome was named as favourable (pos_label). Rates are of “{label}”; {share}."
    )
    return [opening, f"{outcome} {_cutoff(audited, decisions.positive)}"]


def describe_gaps(audited: AuditInputs, gaps: pd.DataFrame) -> list[str]:
    """The groups furthest apart, the four-fifths rule, and the bounds on these rows."""
    decisions = audited.decisions
    cells = decisions.cells(DemographicParity())
    if not cells.comparable:
        least = count_of_rows(max(decisions.min_group_size, 1))
        return [f"There are no two groups of at least {least} to compare, so no gap is measured."]
    values = cells.values(audited.predicted)
    widest = int(cells.spreads(values).argmax())
    rates = np.where(cells.counted[widest, 0], values[widest, 0], np.nan)
    ends = np.argsort(rates, kind="stable")[[0, cells.counted[widest, 0].sum() - 1]]
    titles, sizes = decisions.groups.titles, cells.sizes[widest, 0]
    low, high = (f"{rates[g]:.1%} in group “{titles[g]}” ({count_of_rows(sizes[g])})" for g in ends)
    label = decisions.classes[cells.classes[widest]]
    sentences = [f"The share who received “{label}” ranges from {low} to {high}."]
    if sizes[ends].min() < SUBGROUP_ROWS:
        sentences[0] += " The share in so small a group is very uncertain."
    if audited.favourable and not np.isnan(gaps.loc["disparate_impact", "gap"]):
        sentences[0] += " " + _four_fifths(gaps.loc["disparate_impact"], audited.alpha)
    bounded = gaps.dropna(subset=["gap", "bound"])
    sentences += [_against_bound(str(name), row) for name, row in bounded.iterrows()]
    sentences += _largest_error_gap(gaps)
    if cells.left_out():
        sentences.append(f"Too small to count in the gaps: {some(cells.left_out(), '; ')}.")
    if missing := int((decisions.groups.atoms < 0).sum()):
        sentences.append(f"Left out of all groups for a missing value: {count_of_rows(missing)}.")
    return sentences


def describe_flips(audited: AuditInputs, flips: pd.DataFrame | None) -> list[str]:
    """Whether the decisions depend directly on a sensitive input."""
    if flips is None:
        return []
    return [
        f"The model uses “{name}” directly: changing it alone changes {row['flipped']:,} "
        f"decisions ({row['share']:.1%}{' by weight' * audited.weighted})."
        for name, row in flips.iterrows()
        if row["flipped"]
    ]


def describe_baseline(audited: AuditInputs, baseline: NDArray, overall: pd.DataFrame) -> list[str]:
    """How the audited decisions differ from the baseline's."""
    parts = [f"{audited.share(audited.predicted != baseline):.1%} of the decisions differ"]
    if "accuracy" in overall.index:
        after, before, _ = overall.loc["accuracy"]
        parts.append(f"accuracy goes from {before:.1%} to {after:.1%}")
    after, before, change = overall.loc["demographic_parity"]
    if not np.isnan(change):
        parts.append(f"the demographic parity gap goes from {before:.3f} to {after:.3f}")
    return [f"Against the baseline, {'; '.join(parts)}."]


def _name(audited: AuditInputs) -> str:
    return type(audited.stack.outer.model).__name__


def _cutoff(audited: AuditInputs, positive: int) -> str:
    """The model's own cut-off if it states one, or else what these rows show of it."""
    decisions = audited.decisions
    model, result = audited.stack.outer.model, audited.stack.outer.info.result
    if is_smoothed(model):
        return (
            "There is no cut-off on a score: a majority of votes on noisy copies of a row decides."
        )
    if result is not None and result.threshold is not None:
        return (
            f"The cut-off: “{result.pos_label}” is given when the model's probability of it is "
            f"above {result.threshold:.4g}."
        )
    if decisions.proba is None:
        return "The cut-off is not known, as there are no probabilities."
    scores, chosen = decisions.proba[:, positive], audited.predicted == positive
    refused, accepted = scores[~chosen].max(initial=0), scores[chosen].min(initial=1)
    if refused > accepted:
        return "The decisions do not follow one cut-off on the probability."
    if refused <= 0.5 <= accepted:
        return "The decisions agree with a cut-off of 0.5 on its probability."
    return f"The cut-off on its probability lies between {refused:.4g} and {accepted:.4g}."


def _four_fifths(row: pd.Series, alpha: float) -> str:
    ratio, high, low = 1 - row[["gap", "gap_low", "gap_high"]]
    passes = row["gap"] <= 0.2 + 1e-12
    sure = low >= 0.8 if passes else high < 0.8
    return (
        f"The lower share is {ratio:.3f} of the higher, which {'meets' if passes else 'fails'} the "
        f"four-fifths rule{'' if sure else ', though more rows could show otherwise'} "
        f"({percent(1 - alpha)} interval {interval(low, high)})."
    )


def _largest_error_gap(gaps: pd.DataFrame) -> list[str]:
    """The best-established difference in a kind of error that no bound covers."""
    on_errors = gaps.reindex(list(_ERROR_GAPS))
    clear = on_errors[on_errors["bound"].isna() & (on_errors["gap_low"] > 0)]
    if clear.empty:
        return []
    name = clear["gap_low"].idxmax()
    return [
        f"Errors also differ between groups: {_ERROR_GAPS[name]} differs by "
        f"{100 * clear.loc[name, 'gap']:.1f} points (the {spoken(name)} gap)."
    ]


def _against_bound(name: str, row: pd.Series) -> str:
    verdict = "within" if row["gap"] <= row["bound"] else "above"
    chance = ""
    if verdict == "above" and not np.isnan(row["gap_low"]):
        clear = row["gap_low"] > row["bound"]
        chance = ", by more than chance explains" if clear else ", by an amount that may be chance"
    return (
        f"On these rows the {spoken(name)} gap is {row['gap']:.4f}, {verdict} the model's bound of "
        f"{row['bound']:g}{chance}."
    )
