"""The claim about one comparison. There is none unless model, outcome and groups are recognised.

``Reason`` lists all that withdraws a claim, and ``Assumption`` and ``Caveat`` what stays on trust.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import TargetEncoder
from sklearn.utils import get_tags

from skfairdro._data.groups.membership import own_names
from skfairdro._models.stack import ModelStack, NestedModel
from skfairdro._models.verdict import FairnessRequest, FairnessResult
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro.fairness._task import pair_bounds
from skfairdro.inspection._audit.claim.claim import Assumption, Caveat, Claim, Reason
from skfairdro.inspection._audit.claim.match import GroupMatch
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.metrics._comparison import label_text, listed
from skfairdro.metrics._criteria import Criterion, counts_errors
from skfairdro.metrics._favourable import needs_favourable
from skfairdro.metrics._intervals.single import Estimate

# Their fit_transform gives what transform gives afterwards, unless a step inside does not.
_CONSISTENT = (
    "compose",
    "feature_extraction",
    "feature_selection",
    "frozen",
    "impute",
    "pipeline",
    "preprocessing",
)


def read_claims(audited: AuditInputs, dependence: str | None) -> tuple[Claim, ...]:
    """One for each comparison. ``dependence`` is what ``row_dependence`` found."""
    if not audited.parts:
        return (Claim(Reason.NO_GROUPS),)
    if audited.estimated:
        return (Claim(Reason.ESTIMATED_HERE),)
    withdrawn = next(withdrawals(audited.stack, dependence), None)
    return tuple(replace(withdrawn or _claim(p), name=p.comparison.name) for p in audited.parts)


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
        by_person=result.by_person,
        gap=verdict.gap,
        estimates={} if few.any() else _estimates(trained),
        upper_limit=verdict.gap_upper_bound,
        withheld=bool(few.any()),
    )
    if reason := tested.mismatch(shifted=claim.on_x_val):
        return replace(claim, reason=reason)
    if trained.contradicted:
        return replace(claim, reason=Reason.OTHER_MEMBERS)
    if obstacle := _obstacle(audited, result, verdict, fair):
        return replace(claim, recognised=True, reason=obstacle[0], subject=obstacle[1])
    return replace(
        claim,
        recognised=True,
        uncovered=list(dict.fromkeys([*_uncovered(tested), *_untrained(result, trained, tested)])),
        assumptions=tuple(_assumptions(result, fair)),
        caveats=tuple(_caveats(result, tested)),
    )


def _part(result: FairnessResult, attribute: str | None) -> FairnessResult | None:
    return result.parts.get(attribute or "") if result.parts else result


def _estimates(match: GroupMatch) -> dict[Criterion, Estimate]:
    """The cross-fitted gap in each criterion that has one, with its interval if there is one."""
    if (gaps := match.result.cross_fitted_gap) is None:
        return {}
    ends = match.result.cross_fitted_interval or (np.nan, np.nan)
    rows = np.column_stack(np.broadcast_arrays(gaps, *ends)).tolist()
    found = zip(match.bounds, rows, strict=True)
    return {criterion: tuple(row) for (criterion, _), row in found if not np.isnan(row[0])}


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
    audited: AuditInputs, result: FairnessResult, verdict: FairnessResult, fair: NestedModel
) -> tuple[Reason, str] | None:
    """Why nothing is promised even about the right groups, and the subject of that."""
    # The whole result must hold: an attribute that passed alone would be picked for passing.
    if result.request.confidence is None:
        missed = Reason.MISSED_ELSEWHERE if verdict.holds else Reason.MISSED
        return None if result.holds else (missed, "")
    if not _passed(result):
        return Reason.UNCONFIRMED, " together with its other bounds" * _passed(verdict)
    if result.pretrained:
        return Reason.PRETRAINED, ""
    if result.validation is not None and fair.steps:
        return Reason.BYPASSED_STEPS, ""
    if fair.searched or any(map(learns, fair.steps)):
        return Reason.SEEN_TEST, "a search" if fair.searched else "an earlier step of the Pipeline"
    if audited.decisions.people is not None and not result.by_person:
        return Reason.REPEATED_PEOPLE, ""
    return None


def _passed(result: FairnessResult) -> bool:
    """Whether a verdict holds, and its test put an upper limit within each bound."""
    if result.parts:
        return result.holds and all(map(_passed, result.parts.values()))
    bounds = [bound for _, bound in pair_bounds(result.request.constraint, result.request.bound)]
    return bool(result.holds and (np.ravel(result.gap_upper_bound) <= bounds).all())


def _uncovered(match: GroupMatch) -> list[str]:
    titles, table = match.audited.decisions.groups.titles, match.result.groups
    return [
        *(title for title, place in zip(titles, match.places, strict=True) if place < 0),
        *map(label_text, table.index[~table["counted"].astype(bool)]),
        *match.result.left_out,
    ]


def _untrained(result: FairnessResult, trained: GroupMatch, tested: GroupMatch) -> list[str]:
    """The groups that only ``X_val`` has. The proof covers them only if no row is in two groups."""
    if len(result.parts or ()) < 2 and result.request.subgroup_depth is None:
        return []
    counts = np.append(trained.result.groups["count"], 0)[tested.fitted.places_in(trained.fitted)]
    return list(map(label_text, tested.result.groups.index[counts == 0]))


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
    if not result.feasible:
        yield Caveat.NOT_FEASIBLE
    if result.by_person:
        yield Caveat.BY_PERSON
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


def withdrawals(stack: ModelStack, dependence: str | None) -> Iterator[Claim]:
    """Why the model promises nothing about any groups. ``dependence`` is on other rows or luck."""
    decider, fair, request = stack.decider, stack.fair, stack.request
    if fair is None or request.constraint is None:
        yield Claim(Reason.NO_BOUND, "these decisions" if decider.model is None else "this model")
        return
    if (result := decider.info.result) is None:
        yield Claim(Reason.WRAPPED, type(decider.model).__name__)
        return
    if result.call == "partial_fit":
        yield Claim(Reason.STREAMED)
    if result.estimated:
        yield Claim(Reason.ESTIMATED_IN_FIT)
    if doubt := decider.doubt or fair.doubt:
        yield Claim(Reason.UNKNOWN_CODE, doubt)
    if (net := decider.info.net) is None or net.fingerprint() != result.fingerprint:
        yield Claim(Reason.OTHER_WEIGHTS)
    for sampler in fair.samplers:
        yield Claim(Reason.RESAMPLED, type(sampler).__name__)
    for step in _all_steps(fair.steps):
        if isinstance(step, TargetEncoder):
            yield Claim(Reason.OTHER_INPUTS, f"{type(step).__name__} gave")
        if not _transforms_as_in_training(step):
            yield Claim(Reason.OTHER_INPUTS, f"{type(step).__name__} may have given")
    if dependence is not None:
        yield Claim(Reason.NOT_ROW_WISE, dependence)
    if _terms(request) != _terms(result.request):
        yield Claim(Reason.OTHER_SETTINGS, "constraint, bound or confidence")
    now, then = (np.array(each.reference_group, object) for each in (request, result.request))
    if not np.array_equal(now, then):
        yield Claim(Reason.OTHER_SETTINGS, "reference_group")


def _terms(request: FairnessRequest) -> tuple[Any, ...]:
    each = request.bound if isinstance(request.bound, Mapping) else {None: request.bound}
    bounds = {name: pair_bounds(request.constraint, bound) for name, bound in each.items()}
    return bounds, request.confidence


def _all_steps(steps: Iterable[object]) -> Iterator[object]:
    """Every transformer, as fitted and however deeply nested, except inside a frozen one."""
    for step in steps:
        if isinstance(step, FrozenEstimator | type) or not hasattr(step, "transform"):
            continue
        yield step
        if isinstance(step, ColumnTransformer):
            parts = [part for _, part, _ in getattr(step, "transformers_", step.transformers)]
        elif isinstance(step, Pipeline | FeatureUnion):
            named = step.steps if isinstance(step, Pipeline) else step.transformer_list
            parts = [part for _, part in named]
        else:
            parts = list(step.get_params().values()) if hasattr(step, "get_params") else []
        yield from _all_steps(parts)


def _transforms_as_in_training(step: object) -> bool:
    owner = next((kind for kind in type(step).__mro__ if "fit_transform" in vars(kind)), None)
    if owner in (None, TransformerMixin):
        return True
    if owner is PCA:
        return _is_exact(step)
    library, package, *_ = [*owner.__module__.split("."), ""]
    return library == "sklearn" and package in _CONSISTENT


def _is_exact(pca: PCA) -> bool:
    """Whether a PCA's factors, which ``fit_transform`` returns, are the projections of its rows.

    They are not if the solver approximates, or if whitening divides rounding errors by nothing.
    """
    solver = getattr(pca, "_fit_svd_solver", pca.svd_solver)
    variances = getattr(pca, "explained_variance_", np.zeros(1))
    floor = np.finfo(variances.dtype).eps * variances.max(initial=1)
    exact = solver in ("full", "covariance_eigh") or (solver == "arpack" and not pca.tol)
    return exact and not (pca.whiten and (variances <= floor).any())


def learns(step: object) -> bool:
    """Whether a step may remember rows. Even without labels, an encoder can."""
    if isinstance(step, FrozenEstimator):
        return False
    return not hasattr(step, "__sklearn_tags__") or get_tags(step).requires_fit
