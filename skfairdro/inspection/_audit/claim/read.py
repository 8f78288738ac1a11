"""The claim about one comparison. There is none unless model, outcome and groups are recognised."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from skfairdro._data.groups.membership import own_names
from skfairdro._models.stack import NestedModel
from skfairdro._models.verdict import FairnessResult
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro.inspection._audit.claim.claim import Assumption, Caveat, Claim, Reason
from skfairdro.inspection._audit.claim.match import GroupMatch
from skfairdro.inspection._audit.claim.model import learns, withdrawals
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.metrics._comparison import label_text, listed
from skfairdro.metrics._criteria import counts_errors, needs_favourable


def read_claims(audited: AuditInputs, dependence: str | None) -> tuple[Claim, ...]:
    """One for each comparison. ``dependence`` is what ``row_dependence`` found."""
    if audited.estimated:
        return (Claim(Reason.ESTIMATED_HERE),)
    withdrawn = next(withdrawals(audited.stack, dependence), None)
    return tuple(withdrawn or _claim(part) for part in audited.parts)


def _claim(audited: AuditInputs) -> Claim:
    fair, result = audited.stack.fair, audited.stack.decider.info.result
    assert fair is not None and result is not None
    if (verdict := _part(result, audited.fitted_attribute)) is None:
        return Claim(Reason.OTHER_ATTRIBUTE, listed(result.parts or ()))
    trained = tested = GroupMatch(audited, verdict)
    if result.validation is not None:
        held = _part(result.validation, audited.fitted_attribute) or result.validation
        tested = GroupMatch(audited, held)
    if withdrawn := _other_outcome(trained):
        return withdrawn
    if np.isnan(verdict.gap).all():
        return Claim(Reason.UNMEASURED)
    # A gap that a group of a few people may have set would give their rate away.
    few = verdict.groups["count"].between(max(result.request.min_group_size, 1), FEWEST_PEOPLE - 1)
    claim = Claim(
        comparison=trained.fitted,
        attribute=audited.fitted_attribute,
        bounds=dict(trained.bounds),
        confidence=result.request.confidence,
        call=result.call,
        on_x_val=result.validation is not None,
        gap=verdict.gap,
        cross_fitted_gap=verdict.cross_fitted_gap,
        upper_limit=verdict.gap_upper_bound,
        withheld=bool(few.any()),
    )
    if reason := tested.mismatch(shifted=claim.on_x_val):
        return replace(claim, reason=reason)
    if trained.contradicted:
        return replace(claim, reason=Reason.OTHER_MEMBERS)
    if obstacle := _obstacle(result, verdict, fair):
        return replace(claim, recognised=True, reason=obstacle[0], subject=obstacle[1])
    return replace(
        claim,
        recognised=True,
        uncovered=_uncovered(tested),
        assumptions=tuple(_assumptions(result, fair)),
        caveats=tuple(_caveats(result, tested)),
    )


def _part(result: FairnessResult, attribute: str | None) -> FairnessResult | None:
    return result.parts.get(attribute or "") if result.parts else result


def _other_outcome(match: GroupMatch) -> Claim | None:
    """Why a bound that depends on the favourable outcome is not about this audit's."""
    criteria, one_sided = [each for each, _ in match.bounds], match.result.reference is not None
    now, then = match.audited.decisions.pos_label, match.result.pos_label
    guessed = any(needs_favourable(c) or (one_sided and not counts_errors(c)) for c in criteria)
    if guessed and not match.audited.favourable:
        return Claim(Reason.GUESSED_OUTCOME, then)
    if now != then and (one_sided or any(c.needs_pos_label for c in criteria)):
        return Claim(Reason.OTHER_OUTCOME, (then, now))
    return None


def _obstacle(
    result: FairnessResult, verdict: FairnessResult, fair: NestedModel
) -> tuple[Reason, str] | None:
    """Why nothing is promised even about the right groups, and the subject of that."""
    # The whole result must be feasible: an attribute that passed alone would be picked for passing.
    if result.request.confidence is None:
        missed = Reason.MISSED_ELSEWHERE if verdict.feasible else Reason.MISSED
        return None if result.feasible else (missed, "")
    if not result.feasible:
        return Reason.UNCONFIRMED, " together with its other bounds" if verdict.feasible else ""
    if result.pretrained:
        return Reason.PRETRAINED, ""
    if result.validation is not None and fair.steps:
        return Reason.BYPASSED_STEPS, ""
    if fair.searched or any(map(learns, fair.steps)):
        return Reason.SEEN_TEST, "a search" if fair.searched else "an earlier step of the Pipeline"
    return None


def _uncovered(match: GroupMatch) -> list[str]:
    titles, table = match.audited.decisions.groups.titles, match.result.groups
    return [
        *(title for title, place in zip(titles, match.places, strict=True) if place < 0),
        *map(label_text, table.index[~table["counted"].astype(bool)]),
        *match.result.left_out,
    ]


def _assumptions(result: FairnessResult, fair: NestedModel) -> Iterator[Assumption]:
    if fair.steps:
        yield Assumption.SAME_STEPS
    if result.incumbent is not None:
        yield Assumption.SAME_ESTIMATOR
    if result.request.confidence is None:
        return
    if fair.steps:
        yield Assumption.BLIND_STEPS
    if fair.info.net and not fair.info.net.architecture.built_in:
        yield Assumption.BLIND_MODULE
    if result.incumbent == "frozen":
        yield Assumption.BLIND_ESTIMATOR
    if result.validation is not None:
        yield Assumption.BLIND_TUNING


def _caveats(result: FairnessResult, match: GroupMatch) -> Iterator[Caveat]:
    if len(result.parts or ()) > 1:
        yield Caveat.ALONE
    if match.fitted.controls:
        yield Caveat.WITHIN_STRATA
    if match.fitted.reference is not None:
        yield Caveat.ONE_SIDED
    if match.audited.weighted:
        yield Caveat.OWN_WEIGHTS
    if not (match.named and match.proved):
        yield Caveat.UNPROVED if match.named else Caveat.UNNAMED
    if match.fitted.controls and not match.same_rows:
        named = own_names(match.audited.comparison.controls) and own_names(match.fitted.controls)
        yield Caveat.NAMED_STRATA if named else Caveat.UNNAMED_STRATA
