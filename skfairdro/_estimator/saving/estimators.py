"""How an estimator that was saved in an earlier format is brought up to the present one."""

import copy
import math
from dataclasses import fields, replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator

from skfairdro._estimator.saving.records import Attributes, completed
from skfairdro._models.net import FittedNet
from skfairdro._models.packing import unpack
from skfairdro._models.stack import ModelStack, describe, is_smoothed, library_of
from skfairdro._models.verdict import FairnessRequest, FairnessResult, usual_request
from skfairdro._utils.text import quietly, warn
from skfairdro._utils.validation import defaults, is_auto
from skfairdro.metrics._criteria import CRITERIA, Criterion, RateCriterion, resolve_criteria


def migrate_estimator(kind: type, state: Attributes, version: int) -> Attributes:
    """The attributes of an estimator of this ``kind``. An absent parameter gets its default."""
    state, probe = _without_probe(state)
    attributes = defaults(kind) | unpack(state, completed)
    for migrate in _MIGRATIONS[version - 1 :]:
        migrate(attributes)
    if probe is not None:
        _check_probe(attributes, *probe)
    return attributes


def _from_format_1(saved: Attributes) -> None:
    """Format 1 held the net and the verdict as loose attributes, and copies in every wrapper."""
    encoder, module, cut = (saved.pop(name, None) for name in ("encoder_", "module_", "_cut"))
    names = [part.name for part in fields(FairnessResult)[1:8]]
    verdict = {name: saved.pop(f"{name}_") for name in names if f"{name}_" in saved}
    for derived in ("feature_scale_", "fixed_features_"):
        saved.pop(derived, None)
    inner = describe(saved.get("estimator_"))
    if module is None:
        saved.update({} if encoder is None else {"_encoder": encoder})
    elif "estimator_" not in saved or "_smoothing" in saved:  # WDRO now reads its estimator's
        saved["_net"] = FittedNet(
            encoder, module, saved.get("classes_"), saved["seed_"], cut or 0.0
        )
        if verdict:
            request = inner.result.request if inner.result else _request_at_fit(saved)
            result = FairnessResult(request, **verdict, fingerprint=saved["_net"].fingerprint())
            untrained = not saved["_net"].architecture.built_in and not len(saved["history_"])
            result = replace(result, pretrained=untrained, holds=result.feasible)
            result = _corrected(result, saved["classes_"])
            saved["_fairness"] = _with_known_coverage(result)


def _request_at_fit(saved: Attributes) -> FairnessRequest:
    """Format 1 kept the criteria's names, their bounds and the confidence of the last fit."""
    request, (pairs, confidence) = FairnessRequest.of(saved), saved.pop("_asked")
    names, bounds = [name for name, _ in pairs], [bound for _, bound in pairs]
    constraint = request.constraint
    listed = constraint if isinstance(constraint, list | tuple) else [constraint]
    if names != [getattr(each, "name", each) for each in listed]:
        constraint = names if names and set(names) <= set(CRITERIA) else None
    return replace(request, constraint=constraint, bound=bounds, confidence=confidence)


def _corrected(result: FairnessResult, classes: Any) -> FairnessResult:
    """Withdraw the gaps that format 1 measured wrongly, and the claim that rested on them."""
    constraint = result.request.constraint
    criteria = [] if constraint is None else resolve_criteria(constraint)
    whole_groups = int(result.groups["counted"].sum())
    wrong = np.array(
        [_mismeasured(each, len(classes), whole_groups) for each in criteria] or [False]
    )
    wrong &= ~np.isnan(result.gap)  # without a gap, as without groups, nothing was claimed
    if not wrong.any():
        return result
    warn(
        f"This model's gap in {criteria[wrong.argmax()].name} was saved by a release that did not "
        "measure all of it, so gap_ is now NaN and feasible_ False. Its predictions are unchanged. "
        "Call enforce_bound, or fit again, for a new verdict."
    )
    gap, upper = (np.where(wrong, np.nan, value) for value in (result.gap, result.gap_upper_bound))
    if not np.ndim(result.gap):
        gap, upper = gap.item(), upper.item()
    return replace(result.failed(), gap=gap, gap_upper_bound=upper)


def _mismeasured(criterion: Criterion, n_classes: int, whole_groups: int) -> bool:
    """Whether format 1 may have left out part of a gap. ``whole_groups`` had every cell counted."""
    rates = criterion.rates if isinstance(criterion, RateCriterion) else ()
    if n_classes > 2 and rates and all(rate.counts_errors for rate in rates):
        return True
    # Of several rates that each concern some of the labels, one may have had no two groups.
    by_label = any(not all(map(any, rate.denominator)) for rate in rates)
    return by_label and (n_classes > 2 or len(rates) > 1) and whole_groups < 2


def _with_known_coverage(result: FairnessResult) -> FairnessResult:
    """Format 1 took a row for covered if any subgroup of it counted, and noted none it dropped."""
    table, depth = result.groups, result.request.subgroup_depth
    fixed = table.index.to_frame(index=False).notna()  # the columns that each group has a value in
    if result.request.constraint is None or fixed.to_numpy().all():
        return result
    # With nothing dropped, the subgroups on each set of columns hold every row.
    totals = table["count"].groupby([column.to_numpy() for _, column in fixed.items()]).sum()
    depth = max(depth or 0, int(fixed.sum(axis=1).max()))
    n_sets = sum(math.comb(fixed.shape[1], size) for size in range(1, depth + 1))
    dropped = len(totals) < n_sets or totals.nunique() > 1
    if not dropped and table["counted"].all():
        return result
    warn(
        "This model's bound leaves out subgroups that were under min_group_size, and the release "
        "that saved it took their rows for covered, so coverage_ is unknown and now NaN. Its "
        "predictions and gap_ are unchanged. Call enforce_bound, or fit again, to measure it."
    )
    left_out = ("some subgroups, which the saved model does not name",) * dropped
    return replace(result, coverage=result.coverage * np.nan, left_out=left_out)


def _from_format_2(saved: Attributes) -> None:
    """Format 2 shared a frozen estimator with its owner, and could not tell unset parameters."""
    net, result = saved.get("_net"), saved.get("_fairness")
    if net is not None and net.incumbent is not None:
        saved["_net"] = replace(net, incumbent=copy.deepcopy(net.incumbent))
    if isinstance(saved.get("estimator_"), FrozenEstimator):
        saved["estimator_"] = copy.deepcopy(saved["estimator_"])
    if saved.get("_encoder") is not None:
        decider = ModelStack.of(saved["estimator_"]).decider
        ours = decider.info.net is not None and not decider.steps
        saved["_encoder"] = replace(saved["_encoder"], respells=ours)
    if "_smoothing" in saved:  # format 1 did not check the base, so that is left to ``certify``
        saved.setdefault("_base_is_checked", False)
    if "bound" in saved and (result is None or result.groups.empty):
        for name, value in usual_request("power" in saved).items():
            if type(saved[name]) is type(value) and saved[name] == value:
                saved[name] = "auto"


def _without_probe(state: Attributes) -> tuple[Attributes, tuple[Any, Any] | None]:
    """A packed state without the rows and scores that watched format 2's incumbent; and those."""
    incumbent = dict((state.get("_net") or {}).get("incumbent") or {})
    if "probe" not in incumbent:
        return state, None
    probe = unpack(incumbent.pop("probe")), incumbent.pop("probe_scores")
    return state | {"_net": state["_net"] | {"incumbent": incumbent}}, probe


def _check_probe(saved: Attributes, rows: Any, scores: Any) -> None:
    """Withdraw the verdict on a model whose incumbent had been refitted before it was saved."""
    with quietly():
        if saved["_net"].incumbent.gives(rows, scores):
            return
    if saved.get("_fairness") is not None:
        warn(
            "This model's frozen estimator was refitted after the correction, so gap_ does not "
            "describe its predictions, and feasible_ is now False. Fit it again."
        )
        saved["_fairness"] = replace(saved["_fairness"].failed(), fingerprint="")


def _from_format_3(saved: Attributes) -> None:
    """Sizes or callbacks chose the MLP, and wrappers named it by default. A refit is the same.

    A fair estimator had no margin.
    """
    module, sizes, net = saved["module"], saved["hidden_layer_sizes"], saved.get("_net")
    if "bound" in saved:
        saved["margin"] = None
    if "bound" not in saved:
        if saved["estimator"] is not None and isinstance(sizes, tuple) and sizes == (64, 32):
            saved["hidden_layer_sizes"] = "auto"
        if saved["estimator"] is not None and isinstance(module, str) and module == "mlp":
            saved["module"] = "auto"
    elif is_auto(module) and saved["monotonic_cst"] is None:
        chosen = not is_auto(sizes) or bool(saved["callbacks"])
        if chosen and (net is None or getattr(net.module, "spec", {}).get("name") == "mlp"):
            saved["module"] = "mlp"


def _from_format_4(saved: Attributes) -> None:
    """A saved ``feature_scale=None`` still means raw units."""
    if (net := saved.get("_net")) is not None and net.incumbent is not None:
        _keep_vote_shares(net.incumbent.estimator)


def _keep_vote_shares(part: Any) -> None:
    """A correction was fitted to a smoothed model's shares of the vote, so it must read those."""
    if is_smoothed(part):
        vars(part)["_scores_are_shares"] = True
    elif isinstance(part, list | tuple):
        for each in part:
            _keep_vote_shares(each)
    elif isinstance(part, BaseEstimator) or library_of(part) == "sklearn":
        _keep_vote_shares(list(getattr(part, "__dict__", {}).values()))


_MIGRATIONS = [_from_format_1, _from_format_2, _from_format_3, _from_format_4]
