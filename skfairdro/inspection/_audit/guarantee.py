"""Whether a model's fairness bound applies to an audit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from skfairdro._data.groups.membership import own_names
from skfairdro._models.verdict import FairnessRequest, FairnessResult
from skfairdro._utils.text import some
from skfairdro.fairness._task import pair_bounds
from skfairdro.inspection._audit.comparisons import label_text
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.phrases import by, listed
from skfairdro.inspection._audit.promise import Promise
from skfairdro.inspection._audit.recognition import GroupMatch, unrecognised_model
from skfairdro.metrics._criteria import Criterion, counts_errors, needs_favourable

IN_FULL = "The guarantee in full"
NO_GUARANTEE = "No fairness guarantee applies"
_UNCOVERED = "does not fully cover"


@dataclass(frozen=True)
class Guarantee:
    """``scope`` is "population", "training rows" or "none", and ``claim`` says so, or why not.

    ``bounds`` concern these groups: their gap against the reference if ``one_sided``.
    ``terms`` and ``where`` are the two halves of the claim in brief, and ``limits`` what it lacks.
    """

    scope: str
    claim: str
    caveats: list[str] = field(default_factory=list)
    bounds: dict[Criterion, float] = field(default_factory=dict)
    one_sided: bool = False
    terms: str = ""
    where: str = ""
    limits: Sequence[str] = ()


def read_guarantee(audited: AuditInputs, dependence: str | None) -> Guarantee:
    """The fairness guarantee for the model's own ``predict``, one comparison and this outcome.

    There is none unless each is recognised. ``dependence`` is what ``row_dependence`` found.
    """
    if reason := _model_without_claim(audited, dependence):
        return _none(reason)
    fair, result = audited.stack.fair, audited.stack.decider.info.result
    assert fair is not None and result is not None
    if (verdict := _verdict(audited, result)) is None:
        return _none(
            f"the model bounds {listed(result.parts or ())}, each alone, and says nothing about "
            "the groups audited here."
        )
    bounds = dict(pair_bounds(verdict.request.constraint, verdict.request.bound))
    one_sided, pos_label = verdict.reference is not None, audited.decisions.pos_label
    guessed = any(needs_favourable(c) or (one_sided and not counts_errors(c)) for c in bounds)
    if guessed and not audited.favourable:
        return _none(
            f"the model's bound took {result.pos_label!r} as the favourable outcome without being "
            "told so. Pass pos_label."
        )
    if pos_label != result.pos_label and (one_sided or any(c.needs_pos_label for c in bounds)):
        return _none(
            f"the model's bound is about the outcome {result.pos_label!r}, and this audit is about "
            f"{pos_label!r}."
        )
    if np.isnan(verdict.gap).all():
        return _none("the gap could not be measured in training, as with only one group.")
    promise = Promise(result, verdict, fair, bounds)
    match = GroupMatch(audited, promise.tested, bounds)
    if reason := match.other_strata() or match.other_reference():
        return _none(f"the model's bound holds {promise.comparison}, {reason}.")
    if reason := match.other_weights():
        return _none(f"{reason}.")
    if match.broken_on_training_rows():
        return _none(
            "the audited groups are exactly as large as in training and their gap is above the "
            "bound, so the Pipeline may no longer transform the training rows as it did then."
        )
    reason = match.mismatch(shifted=promise.on_x_val)
    if promise.on_x_val and not reason:
        reason = replace(match, result=verdict).contradiction()
    if reason:
        return _none(f"the model's bound concerns the groups {promise.groups}, {reason}.")
    if reason := promise.obstacle():
        return replace(_none(reason), bounds=bounds, one_sided=one_sided)
    caveats = [*promise.caveats(), *_caveats(audited, match, promise)]
    brief = promise.terms, promise.where, promise.limits
    return Guarantee(promise.scope, promise.claim(), caveats, bounds, one_sided, *brief)


def join_guarantees(claims: Mapping[str | None, Guarantee]) -> tuple[str, list[str]]:
    """The scope that holds for every comparison, and the sentences on them all."""
    kept = [claim for claim in claims.values() if claim.scope != "none"]
    lost = {name: claim.claim for name, claim in claims.items() if claim.scope == "none"}
    if not kept and len(set(lost.values())) == 1:
        return "none", [lost.popitem()[1]]
    sentences = [claim.claim for claim in kept]
    sentences += dict.fromkeys(caveat for claim in kept for caveat in claim.caveats)
    sentences += [by(name, reason) for name, reason in lost.items()]
    if kept and lost:
        sentences.append(
            "So the report as a whole, which covers every attribute, has no guarantee."
        )
    return "none" if lost else kept[0].scope, sentences


def in_brief(claims: Mapping[str | None, Guarantee]) -> list[str]:
    """What ``join_guarantees`` says, in two or three sentences that claim no more."""
    kept = [claim for claim in claims.values() if claim.scope != "none"]
    lost = {name: claim.claim for name, claim in claims.items() if claim.scope == "none"}
    if not kept:
        reasons = set(lost.values())
        if len(reasons) > 1:
            return [f"{NO_GUARANTEE}.", f"The reasons are under “{IN_FULL}”."]
        return [reasons.pop(), "The figures in this report are measurements on the audited rows."]
    terms = ", and ".join(claim.terms for claim in kept)
    limits = list(kept[0].limits)
    if any(_UNCOVERED in caveat for claim in kept for caveat in claim.caveats):
        limits.append("for groups that had too few rows")
    return [
        f"{kept[0].where}, {terms}.",
        f"That is not guaranteed {', or '.join(limits)}"
        + f", and nothing is guaranteed for {listed(lost)}" * bool(lost)
        + ".",
        f"The assumptions are listed under “{IN_FULL}”.",
    ]


def _model_without_claim(audited: AuditInputs, dependence: str | None) -> str | None:
    """Why no groups at all have a guarantee in this audit."""
    stack = audited.stack
    fair, request = stack.fair, stack.request
    if audited.estimated:
        return "the groups are known only as probabilities, and an estimate proves no bound."
    if fair is None or request.constraint is None:
        known = "these decisions" if stack.outer.model is None else "this model"
        return f"none is known for {known}."
    if (result := stack.decider.info.result) is None:
        return (
            f"the network inside was trained under a bound, but "
            f"{type(stack.decider.model).__name__} changes its decisions, which voids that bound."
        )
    if result.call == "partial_fit":
        return (
            "the model was last trained by partial_fit, which sees only a chunk of the rows. Call "
            "enforce_bound."
        )
    if result.estimated:
        return (
            "the model's bound was kept on estimates from the groups' probabilities, and those do "
            "not bound the true gap."
        )
    if reason := unrecognised_model(stack.decider, fair, result):
        return reason
    if dependence is not None:
        return f"the model {dependence}."
    if _terms(request) != _terms(result.request):
        return "the model's constraint, bound or confidence was changed after it was fitted."
    now, then = (np.array(each.reference_group, object) for each in (request, result.request))
    if not np.array_equal(now, then):
        return "the model's reference_group was changed after it was fitted."
    return None


def _terms(request: FairnessRequest) -> tuple[Any, ...]:
    each = request.bound if isinstance(request.bound, Mapping) else {None: request.bound}
    bounds = {name: pair_bounds(request.constraint, bound) for name, bound in each.items()}
    return bounds, request.confidence


def _verdict(audited: AuditInputs, result: FairnessResult) -> FairnessResult | None:
    """The part of ``result`` on the audited attribute; None if it has none."""
    if not result.parts:
        return result
    attribute = audited.comparison.attribute
    return None if attribute is None else result.parts.get(attribute)


def _caveats(audited: AuditInputs, match: GroupMatch, promise: Promise) -> list[str]:
    """What the claim leaves out among these groups, and takes on trust about them."""
    groups, table, sentences = audited.decisions.groups, match.result.groups, []
    uncovered = [
        *(title for title, place in zip(groups.titles, match.places, strict=True) if place < 0),
        *map(label_text, table.index[~table["counted"].astype(bool)]),
        *match.result.left_out,
    ]
    if uncovered:
        of = f" on “{promise.attribute}”" if promise.attribute else ""
        sentences.append(
            f"The bound{of} {_UNCOVERED} {some(uncovered, '; ')}: too few or no "
            f"{'validation rows' if promise.on_x_val else 'rows when it was set'}."
        )
    if audited.weighted:
        sentences.append("It does not hold for other weights than those that it was kept under.")
    if not match.named:
        sentences.append(
            "The audited groups have the same labels as those of the fit; without column names, "
            "that they are the same attribute was not checked."
        )
    elif not match.proved:
        sentences.append(
            "It assumes that the audited groups and those of the fit are the same attribute. Their "
            "column names and labels match, but the audit cannot check that they were defined in "
            "the same way."
        )
    if groups.n_controls and not match.same_rows:
        named = own_names(groups.names[: groups.n_controls]) and own_names(match.result.controls)
        sentences.append(
            "It assumes that the audited strata are defined as in the fit: only their "
            f"{'names and ' * bool(named)}labels were checked."
        )
    return sentences


def _none(reason: str) -> Guarantee:
    return Guarantee("none", f"{NO_GUARANTEE}: {reason}")
