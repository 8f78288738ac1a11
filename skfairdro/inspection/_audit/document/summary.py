"""The findings on the decisions as a whole, on the baseline and on the inputs."""

from typing import Any

import numpy as np
import pandas as pd

from skfairdro._models.info import is_smoothed
from skfairdro._utils.text import count_of_rows, percent, some, spoken
from skfairdro.inspection._audit.baseline import (
    OWN_CUT_OFF,
    SAME_RATE,
    Baseline,
    as_audited,
    far_apart,
)
from skfairdro.inspection._audit.document.layout import figure, measure_title, places_for
from skfairdro.inspection._audit.document.verdicts import blocks, tally, verdict_line
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.metrics._intervals import effective_size

_MOST_BLANK = 3
_NEAR_RATE = 0.001
_FEW_TIED = 0.02  # of the rows
_NOT_COMPARABLE = "so their accuracies and gaps do not show which is better or fairer"
_VERBS = {"pass": "passes", "fail": "fails", "inconclusive": "is inconclusive"}


def describe_decisions(audited: AuditInputs) -> list[str]:
    """Who decided what, the favourable outcome and the cut-off."""
    decisions = audited.decisions
    what = "predictions" if audited.regression else "decisions"
    source = f"logged {what}" if audited.model is None else f"{what} of {_name(audited)}"
    opening = f"This audit covers {audited.n_rows:,} {source}"
    if audited.too_few:
        return [f"{opening}, which are too few to give any rate without giving people away."]
    if decisions.y is None:
        opening += ". No true outcomes were given, so it says nothing about errors."
    elif audited.regression:
        error = audited.share((audited.predicted - decisions.y) ** 2) ** 0.5
        opening += f". Their root mean squared error is {amount(error)}."
    else:
        opening += f", of which {audited.share(audited.predicted == decisions.y):.1%} were right."
    if audited.weighted:
        size = count_of_rows(round(effective_size(decisions.weight)))
        opening += (
            " All figures but the counts of rows are weighted. They are about as precise as those "
            f"of {size} of equal weight, and their intervals are approximate."
        )
    if audited.regression:
        return [opening, f"The mean prediction is {amount(audited.share(audited.predicted))}."]
    if decisions.positive is None:
        return [opening, "There are several outcomes, and each is compared against the rest."]
    label = audited.outcome(decisions.positive)
    share = f"It goes to {audited.share(audited.predicted == decisions.positive):.1%}"
    outcome = (
        f"The favourable outcome is {label}."
        if audited.favourable
        else f"No outcome was named as favourable (pos_label), so there are no impact ratios or "
        f"reasons, and rates are those of {label}."
    )
    cutoff = _cutoff(audited, decisions.positive)
    return [opening, f"{outcome} {share} of the rows: that is the selection rate. {cutoff}"]


def amount(value: float) -> str:
    """A number in a regressor's units, to four digits."""
    return figure(float(value), places=places_for([value]))


def describe_flips(audited: AuditInputs, flips: pd.DataFrame | None) -> list[str]:
    """Whether the decisions depend directly on a sensitive input."""
    if flips is None:
        return []
    what = "predictions" if audited.regression else "decisions"
    return [
        f"The model uses “{name}” directly: changing it alone changes {row['flipped']:,} "
        f"{what} ({row['share']:.1%}{' by weight' * audited.weighted})."
        for name, row in flips.iterrows()
        if row["flipped"]
    ]


def describe_drift(drift: pd.DataFrame | None) -> list[str]:
    """The columns that went blank, and those that shifted."""
    if drift is None:
        return []
    blank, shifted = (drift[drift["status"] == status] for status in ("blank", "shifted"))
    sentences = [
        f"Column “{name}” has gone blank: it is missing in {row.missing:.0%} of these rows, "
        f"against {row.missing_reference:.0%} of the reference rows."
        for name, row in blank.iloc[:_MOST_BLANK].iterrows()
    ]
    if len(blank) > _MOST_BLANK:
        sentences.append(f"Also gone blank: {some(f'“{n}”' for n in blank.index[_MOST_BLANK:])}.")
    if len(shifted):
        largest = shifted["psi"].sort_values(ascending=False, kind="stable")
        names = some(f"“{name}”" for name in largest.index)
        sentences.append(f"These columns have shifted far from the reference rows: {names}.")
    return sentences or [
        "No column has clearly shifted from the reference rows. The largest population stability "
        f"index is {drift['psi'].max():.3f}."
    ]


def describe_baseline(
    audited: AuditInputs,
    baseline: Baseline,
    own: pd.DataFrame,
    matched: pd.DataFrame | None,
    verdicts: pd.DataFrame,
) -> list[str]:
    """How the audited decisions differ from the baseline's, at the same selection rate first."""
    positive, as_it_decides = audited.decisions.positive, _changes(audited, baseline.own, own)
    if audited.regression or positive is None:
        judged = _judged(audited, verdicts, OWN_CUT_OFF, "The baseline")
        return [f"Against the baseline, {as_it_decides}", *judged]
    ours, theirs = (audited.share(each == positive) for each in (audited.predicted, baseline.own))
    rate, far = f"a selection rate of {theirs:.1%}", far_apart(ours, theirs)
    if matched is None:
        return [
            f"Against the baseline, which has {rate}, {as_it_decides} The baseline has no cut-off "
            "to move, so it is not compared at the same selection rate."
            + f" The model's rate of {ours:.1%} is far from it, {_NOT_COMPARABLE}."
            * far,
            *_judged(audited, verdicts, OWN_CUT_OFF, "The baseline"),
        ]
    where, moved = "the same selection rate", audited.share(baseline.matched == positive)
    if abs(ours - moved) > _NEAR_RATE:
        where = f"the nearest selection rate that the weights allow ({moved:.1%})"
    lot = (
        f" No cut-off gives the baseline that rate, so a lot divides the {baseline.tied:.0%} of "
        "the rows that have the same score there."
    ) * (baseline.tied > _FEW_TIED)
    cut = _cutoff(as_audited(audited, baseline), positive)
    second = f"Against the baseline at its own cut-off ({rate}), {as_it_decides}"
    if far:
        second = (
            f"Against the baseline at its own cut-off, the selection rates are far apart: "
            f"{theirs:.1%} for the baseline and {ours:.1%} for the model, {_NOT_COMPARABLE}. Go by "
            "the comparison at the same rate."
        )
    return [
        f"Against the baseline at {where}, {_changes(audited, baseline.matched, matched)}{lot}",
        *_judged(audited, verdicts, SAME_RATE, "At that rate, the baseline"),
        f"{second} The baseline's own decisions are those of its predict. {cut}"
        + " If you deploy another cut-off, pass the baseline in a FixedThresholdClassifier." * far,
        *_judged(audited, verdicts, OWN_CUT_OFF, "At its own cut-off, the baseline"),
    ]


def _judged(audited: AuditInputs, verdicts: pd.DataFrame, case: str, subject: str) -> list[str]:
    """The baseline's verdicts at one cut-off, as one finding; none without a bound."""
    found = []
    for (cut_off, attribute, criterion), rows in blocks(verdicts.dropna(subset="verdict")):
        if cut_off == case and rows["gap"].notna().any():
            line = verdict_line(attribute, criterion, rows.iloc[0], audited.regression)
            span = f" ({percent(1 - audited.alpha)} interval {line.span})" * bool(line.span)
            by = "" if None in audited.parts else f" by “{attribute}”"
            by += f" (of its groups, {tally(rows)})" * (len(rows) > 1)
            of = f" for “{line.protected}”" * (len(rows) > 1)
            value = f": its {line.measure}{of} is {line.value}{span}, and must be {line.bound}"
            shown = value * (line.value != "-")
            found.append(f"{_VERBS[line.verdict]}{by}{shown}. {line.note}".rstrip())
    return [f"{subject} {' It '.join(found)}"] if found else []


def _changes(audited: AuditInputs, others: Any, table: pd.DataFrame) -> str:
    """The accuracy and, for each attribute, the gap that the model bounds or else the usual one."""
    each = {n: table if n is None else table.loc[n] for n in audited.parts}
    first, parts, gaps = next(iter(each.values())), [], []
    if "accuracy" in first.index:
        after, before, _ = first.loc["accuracy"]
        parts.append(f"accuracy goes from {before:.1%} to {after:.1%}")
    if "rmse" in first.index:
        after, before, _ = first.loc["rmse"]
        parts.append(f"the {measure_title('rmse')} goes from {amount(before)} to {amount(after)}")
    criteria = [criterion.name for criterion in audited.fitted_criteria]
    criteria.append("mean_parity" if audited.regression else "demographic_parity")
    for name, rows in each.items():
        row = next(r for c in criteria for r in (f"one_sided_{c}", c) if r in rows.index)
        after, before, change = rows.loc[row]
        if not np.isnan(change):
            gap = "estimated " * audited.estimated + spoken(row).replace("one sided", "one-sided")
            by = "" if name is None else f" by “{name}”"
            show = amount if audited.regression else figure
            gap += " gap"
            if row.endswith("disparate_impact"):
                gap = gap.replace("disparate impact gap", "impact ratio")
                before, after = 1 - before, 1 - after
            gaps.append(f" The {gap}{by} goes from {show(before)} to {show(after)}.")
    if not audited.regression:
        parts.append(f"{audited.share(audited.predicted != others):.1%} of the decisions differ")
    elif not parts:
        after, before, _ = first.loc["mean_prediction"]
        parts.append(f"the mean prediction goes from {amount(before)} to {amount(after)}")
    return f"{' and '.join(parts)}.{''.join(gaps)}"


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
        label = audited.outcome(decisions.classes.index(result.pos_label))
        return f"The cut-off is a probability of {result.threshold:.4g} for {label}."
    if decisions.proba is None:
        return "The cut-off is not known, as there are no probabilities."
    scores, chosen = decisions.proba[:, positive], audited.predicted == positive
    refused, accepted = scores[~chosen].max(initial=0), scores[chosen].min(initial=1)
    if refused > accepted:
        return "The decisions do not follow one cut-off on the probability."
    if refused <= 0.5 <= accepted:
        return "The decisions agree with a cut-off of 0.5 on its probability."
    return f"The cut-off on its probability lies between {refused:.4g} and {accepted:.4g}."
