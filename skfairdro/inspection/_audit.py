"""The audit of a classifier, or of logged decisions."""

import platform
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import pandas as pd
from numpy.typing import ArrayLike

from skfairdro._data.containers import check_aligned
from skfairdro._data.groups.comparisons import GroupData
from skfairdro._data.screening import unscreened
from skfairdro._models.info import is_smoothed
from skfairdro._utils.types import Classifier, Indices, Model
from skfairdro._utils.validation import BOOLEAN, NONE, check_parameters, integer, number
from skfairdro._version import __version__
from skfairdro.inspection import _tables
from skfairdro.inspection._comparisons import attribute_names, control_names, reference_of
from skfairdro.inspection._document.comparisons import describe_comparisons
from skfairdro.inspection._document.summary import (
    describe_baseline,
    describe_decisions,
    describe_flips,
)
from skfairdro.inspection._flips import depends_on_more, flip_table
from skfairdro.inspection._guarantee import Guarantee, join_guarantees, read_guarantee
from skfairdro.inspection._inputs import AuditInputs, read_inputs
from skfairdro.inspection._report import AuditReport
from skfairdro.inspection._robustness import assess_robustness
from skfairdro.inspection._scorecard import linear_net, scorecard
from skfairdro.inspection._weights import weighted_rows

_RULES = {
    "confidence": number(0.5, 1, "[)"),
    "max_certified_rows": integer(0),
    "by_attribute": BOOLEAN | NONE,
}
_LIBRARIES = ("numpy", "pandas", "scipy", "scikit-learn", "torch")


def audit(
    model: Classifier | None = None,
    X: Any = None,
    y: ArrayLike | None = None,
    *,
    sensitive_features: Any = None,
    y_pred: ArrayLike | None = None,
    pos_label: Any = None,
    reference_group: Any = None,
    baseline: Any = None,
    y_proba: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    by_attribute: bool | None = None,
    control_features: Any = None,
    sensitive_proba: Any = None,
    missing_groups: str | None = None,
    min_group_size: int | None = None,
    confidence: float = 0.95,
    max_certified_rows: int = 2000,
) -> AuditReport:
    """Report how a classifier, or a log of decisions, treats each group.

    Parameters
    ----------
    model : estimator or None
        Any fitted classifier, or None for logged decisions.
    X : DataFrame, array or sparse matrix of shape (n_rows, n_features), or None
        The rows to decide on. The intervals hold for independent rows that the model has not seen.
    y : array-like of shape (n_rows,), optional
        The true labels. Without them the report covers decisions and scores, but not errors.
    sensitive_features : array-like of shape (n_rows,) or (n_rows, n_columns)
        Each row's group. By default the model's ``sensitive_columns``.
    y_pred : array-like of shape (n_rows,), optional
        Logged decisions, in place of a model.
    pos_label : label, optional
        The favourable outcome. Needed unless the model names it or the labels are 0/1, -1/1 or
        boolean.
    reference_group : label, tuple or dict, optional
        The base of the impact ratios and of the one-sided gaps. A dict by sensitive column reports
        each column on its own, and judges only being worse off than its reference. By default the
        model's; without one, ratios are relative to the group with the highest selection rate.
    baseline : estimator or array-like of shape (n_rows,), optional
        Another fitted classifier, or other decisions on the same rows, to compare with.
    y_proba : array-like of shape (n_rows,) or (n_rows, n_classes), optional
        Logged probabilities to go with ``y_pred``: of the favourable outcome, or of each class.
    sample_weight : array-like of shape (n_rows,), optional
        Survey weights: how many people each row stands for. Rates, gaps and scores are then
        weighted, and their intervals are approximate. A row of zero weight is absent.
    by_attribute : bool, optional
        Whether to report each sensitive column on its own, or to cross them. By default they are
        crossed, unless ``reference_group`` is a dict or the model bounds them one at a time.
    control_features : array-like of shape (n_rows,) or (n_rows, n_columns), optional
        Each row's stratum. Groups are compared only within a stratum.
    sensitive_proba : DataFrame of shape (n_rows, n_groups), optional
        In place of ``sensitive_features``: each row's probability of being in each group. The
        report then holds two **estimates** of each figure, and no interval or guarantee.
    missing_groups, min_group_size : optional
        As in :func:`~skfairdro.metrics.fairness_gap`. By default they follow the model.
    confidence : float, default=0.95
        The level of the intervals.
    max_certified_rows : int, default=2000
        A smoothed or WDRO model is certified on a seeded sample of at most this many rows, and
        the report says so. 0 skips that part. Everything else uses all rows.

    Returns
    -------
    AuditReport
        Print it, show it in a notebook, or call ``to_html`` or ``to_dict``.

    Examples
    --------
    >>> from skfairdro import audit
    >>> hired, sex = [1, 1, 1, 0] * 50 + [1, 0, 0, 0] * 50, ["m"] * 200 + ["f"] * 200
    >>> report = audit(y_pred=hired, sensitive_features=sex)
    >>> report.groups["impact_ratio"].round(2).to_dict()
    {'f': 0.33, 'm': 1.0}
    >>> report.guarantee
    'none'
    """
    check_parameters(_RULES, locals())
    weight, rows = weighted_rows(
        sample_weight,
        X=X,
        y=y,
        sensitive_features=sensitive_features,
        control_features=control_features,
        sensitive_proba=sensitive_proba,
        y_pred=y_pred,
        y_proba=y_proba,
        baseline=None if hasattr(baseline, "predict") else baseline,
    )
    data = GroupData(*map(rows.pop, GroupData._fields))
    baseline = baseline if (decided := rows.pop("baseline")) is None else decided
    audited = read_inputs(
        model,
        data=data,
        **rows,
        weight=weight,
        alpha=1 - confidence,
        reference_group=reference_group,
        by_attribute=by_attribute,
        pos_label=pos_label,
        missing_groups=missing_groups,
        min_group_size=min_group_size,
    )
    others = None if baseline is None else _baseline_decisions(audited, baseline, data)
    return _report(audited, others, confidence, max_certified_rows)


def _report(
    audited: AuditInputs, baseline: Indices | None, confidence: float, max_certified_rows: int
) -> AuditReport:
    model, parts = audited.model, audited.parts

    def by_group(table: Callable[[AuditInputs], pd.DataFrame]) -> pd.DataFrame:
        return _tables.by_attribute({n: table(part) for n, part in parts.items()}, of_groups=True)

    dependence = None if model is None else depends_on_more(audited)
    claims = {name: read_guarantee(part, dependence) for name, part in parts.items()}
    gaps = {name: _tables.gap_table(part, claims[name].bounds) for name, part in parts.items()}
    summary = describe_decisions(audited) + describe_comparisons(audited, gaps, claims)
    overall = changes = flips = None
    if baseline is not None:
        beside = {name: _tables.baseline_table(part, baseline) for name, part in parts.items()}
        summary += describe_baseline(audited, baseline, beside)
        overall = _tables.by_attribute(beside, of_groups=False)
        if not audited.estimated:
            changes = by_group(lambda part: _tables.change_table(part, baseline))
    if dependence is not None:
        how = "decides partly at random" if "random" in dependence else dependence
        summary.append(f"The model {how}; this audit describes one call of its predict.")
    elif model is not None:
        flips = flip_table(audited)
    scope, promises = join_guarantees(claims)
    bounded = [criterion for claim in claims.values() for criterion in claim.bounds]
    with unscreened():
        robustness = assess_robustness(audited, 0 if dependence else max_certified_rows, bounded)
    return AuditReport(
        summary=[*summary, *describe_flips(audited, flips), *promises, robustness.headline],
        guarantee=scope,
        groups=by_group(lambda part: _tables.group_table(part, _tables.find_bases(part))),
        gaps=_tables.by_attribute(gaps, of_groups=False),
        subgroups=_tables.subgroup_table(audited),
        baseline=overall,
        changes=changes,
        flips=flips,
        radii=robustness.radii,
        shift=robustness.shift,
        scorecard=None if model is None or linear_net(audited.stack) is None else scorecard(model),
        robustness_notes=list(robustness.notes),
        settings=_settings(audited, claims, confidence),
        parameters=_parameters(model),
        versions={"skfairdro": __version__, "python": platform.python_version()}
        | {name: version(name) for name in _LIBRARIES},
    )


def _baseline_decisions(audited: AuditInputs, baseline: Any, data: GroupData) -> Indices:
    if not hasattr(baseline, "predict"):
        check_aligned(**data.given, baseline=baseline)
        return audited.indices(baseline, "baseline")
    if audited.X is None:
        raise ValueError("baseline is a model, so it needs X. Pass X, or the baseline's decisions.")
    return audited.decide(baseline, audited.X, "baseline")


def _settings(
    audited: AuditInputs, claims: dict[str | None, Guarantee], confidence: float
) -> dict[str, Any]:
    """By attribute, ``reference_group`` and ``one_sided_bound`` are dicts."""
    decisions, compared = audited.decisions, [each.groups for each in audited.comparisons.values()]
    references = {name: _reference(part) for name, part in audited.parts.items()}
    one_sided = {name: claim.one_sided for name, claim in claims.items()}
    votes = is_smoothed(audited.stack.outer.model)
    return {
        "n_rows": audited.n_rows,
        "classes": decisions.classes,
        "pos_label": decisions.pos_label,
        "sensitive_features": [name for groups in compared for name in attribute_names(groups)],
        "reference_group": references.get(None, references),
        "min_group_size": decisions.min_group_size,
        "confidence": confidence,
        "scores": None if decisions.proba is None else "vote shares" if votes else "probabilities",
        "weighted": audited.weighted,
        "by_attribute": None not in claims,
        "control_features": control_names(compared[0]),
        "estimated": audited.estimated,
        "one_sided_bound": one_sided.get(None, one_sided),
    }


def _reference(audited: AuditInputs) -> Any:
    """The base of all the impact ratios; None if there are none, or each stratum has its own."""
    groups = audited.comparison.groups
    if groups.reference is not None or groups.n_controls:
        return reference_of(groups)
    bases = _tables.find_bases(audited)
    return None if bases is None else groups.labels[bases[0]]


def _parameters(model: Model | None) -> dict[str, Any]:
    if model is None:
        return {}
    parameters = model.get_params(deep=True) if hasattr(model, "get_params") else {}
    return {"model": type(model).__name__, **parameters}
