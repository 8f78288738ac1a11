"""Whether an audit's decisions are those of the very net that a verdict was about."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import TargetEncoder
from sklearn.utils import get_tags

from skfairdro._models.stack import ModelStack
from skfairdro._models.verdict import FairnessRequest
from skfairdro.fairness._task import pair_bounds
from skfairdro.inspection._audit.claim.claim import Claim, Reason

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


def _all_steps(steps: Iterable[Any]) -> Iterator[Any]:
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
