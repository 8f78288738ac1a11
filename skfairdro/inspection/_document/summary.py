"""The sentences that open a report."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from skfairdro._models.info import is_smoothed
from skfairdro._utils.text import count_of_rows
from skfairdro.inspection._inputs import AuditInputs
from skfairdro.metrics._intervals import effective_size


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


def describe_baseline(
    audited: AuditInputs, baseline: NDArray, tables: Mapping[str | None, pd.DataFrame]
) -> list[str]:
    """How the audited decisions differ from the baseline's. There is a table a comparison."""
    parts = [f"{audited.share(audited.predicted != baseline):.1%} of the decisions differ"]
    if "accuracy" in (first := next(iter(tables.values()))).index:
        after, before, _ = first.loc["accuracy"]
        parts.append(f"accuracy goes from {before:.1%} to {after:.1%}")
    for name, table in tables.items():
        one_sided = "one_sided_demographic_parity" in table.index
        after, before, change = table.loc[f"{'one_sided_' * one_sided}demographic_parity"]
        if not np.isnan(change):
            kind = "estimated " * audited.estimated + "one-sided " * one_sided
            by = "" if name is None else f" by “{name}”"
            parts.append(
                f"the {kind}demographic parity gap{by} goes from {before:.3f} to {after:.3f}"
            )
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
