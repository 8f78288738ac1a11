"""The audit of a classifier, or of logged decisions."""

import platform
from importlib.metadata import version
from typing import Any

from numpy.typing import ArrayLike

from skfairdro._data.containers import check_aligned
from skfairdro._data.screening import unscreened
from skfairdro._models.info import is_smoothed
from skfairdro._utils.types import Classifier, Model
from skfairdro._utils.validation import check_parameters, integer, number
from skfairdro._version import __version__
from skfairdro.inspection import _tables
from skfairdro.inspection._document.summary import (
    describe_baseline,
    describe_decisions,
    describe_flips,
    describe_gaps,
)
from skfairdro.inspection._flips import depends_on_more, flip_table
from skfairdro.inspection._guarantee import read_guarantee
from skfairdro.inspection._inputs import AuditInputs, read_inputs
from skfairdro.inspection._report import AuditReport
from skfairdro.inspection._robustness import assess_robustness
from skfairdro.inspection._scorecard import linear_net, scorecard
from skfairdro.inspection._weights import weighted_rows

_RULES = {"confidence": number(0.5, 1, "[)"), "max_certified_rows": integer(0)}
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
    reference_group : label or tuple, optional
        The base of the impact ratios. By default the group with the highest selection rate.
    baseline : estimator or array-like of shape (n_rows,), optional
        Another fitted classifier, or other decisions on the same rows, to compare with.
    y_proba : array-like of shape (n_rows,) or (n_rows, n_classes), optional
        Logged probabilities to go with ``y_pred``: of the favourable outcome, or of each class.
    sample_weight : array-like of shape (n_rows,), optional
        Survey weights: how many people each row stands for. Rates, gaps and scores are then
        weighted, and their intervals are approximate. A row of zero weight is absent.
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
        y_pred=y_pred,
        y_proba=y_proba,
        baseline=None if hasattr(baseline, "predict") else baseline,
    )
    baseline = baseline if (decided := rows.pop("baseline")) is None else decided
    audited = read_inputs(
        model,
        **rows,
        weight=weight,
        alpha=1 - confidence,
        pos_label=pos_label,
        missing_groups=missing_groups,
        min_group_size=min_group_size,
    )
    reference = _tables.find_reference(audited, reference_group)
    settings = _settings(audited, reference, confidence)
    dependence = None if model is None else depends_on_more(audited)
    guarantee = read_guarantee(audited, dependence)
    gaps = _tables.gap_table(audited, guarantee.bounds)
    summary = describe_decisions(audited) + describe_gaps(audited, gaps)
    overall = changes = flips = None
    if baseline is not None:
        others = _baseline_decisions(audited, baseline)
        overall, changes = _tables.baseline_tables(audited, others)
        summary += describe_baseline(audited, others, overall)
    if dependence is not None:
        how = "decides partly at random" if "random" in dependence else dependence
        summary.append(f"The model {how}; this audit describes one call of its predict.")
    elif model is not None:
        flips = flip_table(audited)
    certified_rows = 0 if dependence else max_certified_rows
    with unscreened():
        robustness = assess_robustness(audited, certified_rows, list(guarantee.bounds))
    return AuditReport(
        summary=[
            *summary,
            *describe_flips(audited, flips),
            *guarantee.sentences,
            robustness.headline,
        ],
        guarantee=guarantee.scope,
        groups=_tables.group_table(audited, reference),
        gaps=gaps,
        subgroups=_tables.subgroup_table(audited),
        baseline=overall,
        changes=changes,
        flips=flips,
        radii=robustness.radii,
        shift=robustness.shift,
        scorecard=None if model is None or linear_net(audited.stack) is None else scorecard(model),
        robustness_notes=list(robustness.notes),
        settings=settings,
        parameters=_parameters(model),
        versions={"skfairdro": __version__, "python": platform.python_version()}
        | {name: version(name) for name in _LIBRARIES},
    )


def _baseline_decisions(audited: AuditInputs, baseline: Any) -> Any:
    if not hasattr(baseline, "predict"):
        check_aligned(sensitive_features=audited.sensitive_features, baseline=baseline)
        return audited.indices(baseline, "baseline")
    if audited.X is None:
        raise ValueError("baseline is a model, so it needs X. Pass X, or the baseline's decisions.")
    return audited.decide(baseline, audited.X, "baseline")


def _settings(audited: AuditInputs, reference: int | None, confidence: float) -> dict[str, Any]:
    decisions = audited.decisions
    votes = is_smoothed(audited.stack.outer.model)
    return {
        "n_rows": audited.n_rows,
        "classes": decisions.classes,
        "pos_label": decisions.pos_label,
        "sensitive_features": list(decisions.groups.names),
        "reference_group": None if reference is None else decisions.groups.labels[reference],
        "min_group_size": decisions.min_group_size,
        "confidence": confidence,
        "weighted": audited.weighted,
        "scores": None if decisions.proba is None else "vote shares" if votes else "probabilities",
    }


def _parameters(model: Model | None) -> dict[str, Any]:
    if model is None:
        return {}
    parameters = model.get_params(deep=True) if hasattr(model, "get_params") else {}
    return {"model": type(model).__name__, **parameters}
