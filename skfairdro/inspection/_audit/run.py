"""The audit of a model, or of logged decisions."""

import platform
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import pandas as pd
from numpy.typing import ArrayLike

from skfairdro._data.containers import as_table
from skfairdro._data.groups.comparisons import GroupData
from skfairdro._data.screening import unscreened
from skfairdro._utils.settings import cpu_by_default
from skfairdro._utils.types import Model
from skfairdro._utils.validation import BOOLEAN, NONE, check_parameters, instance, integer, number
from skfairdro._version import __version__
from skfairdro.inspection._audit import baseline as _baseline
from skfairdro.inspection._audit import tables as _tables
from skfairdro.inspection._audit.bounds import BOUND, Requirement, find_requirements
from skfairdro.inspection._audit.commonest import commonest_reasons
from skfairdro.inspection._audit.comparisons import attribute_names, control_names, reference_of
from skfairdro.inspection._audit.document.comparisons import describe_comparisons
from skfairdro.inspection._audit.document.summary import (
    describe_baseline,
    describe_decisions,
    describe_drift,
    describe_flips,
)
from skfairdro.inspection._audit.drift import drift_table, read_reference
from skfairdro.inspection._audit.fingerprint import fingerprint
from skfairdro.inspection._audit.flips import depends_on_more, flip_table
from skfairdro.inspection._audit.guarantee import (
    Guarantee,
    in_brief,
    join_guarantees,
    read_guarantee,
)
from skfairdro.inspection._audit.inputs import AuditInputs, read_inputs
from skfairdro.inspection._audit.mix import mix_table
from skfairdro.inspection._audit.monotone import monotone_table
from skfairdro.inspection._audit.parameters import plain_parameters
from skfairdro.inspection._audit.performance import calibration_table, performance_table
from skfairdro.inspection._audit.report import TITLE, AuditReport
from skfairdro.inspection._audit.robustness import assess_robustness
from skfairdro.inspection._audit.seen import seen_by_fit, shares_rows
from skfairdro.inspection._audit.verdicts import verdict_table
from skfairdro.inspection._audit.weights import weighted_rows
from skfairdro.inspection._explain.scorecard import linear_net, scorecard

_RULES = {
    "confidence": number(0.5, 1, "[)"),
    "max_certified_rows": integer(0),
    "max_explained_rows": integer(0) | NONE,
    "by_attribute": BOOLEAN | NONE,
    "bound": BOUND,
    "title": instance(str, "a string"),
    "label_names": instance(Mapping, "a dict from each class to its name") | NONE,
}
_LIBRARIES = ("numpy", "pandas", "scipy", "scikit-learn", "torch")


@cpu_by_default()
def audit(
    model: Model | None = None,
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
    constraint: Any = None,
    bound: Any = None,
    reference: Any = None,
    max_explained_rows: int | None = None,
    title: str = TITLE,
    label_names: Mapping[Any, str] | None = None,
) -> AuditReport:
    """Report how a model, or a log of decisions, treats each group.

    Read more in the :doc:`guide </guide/audit>`.

    Parameters
    ----------
    model : estimator or None
        Any fitted classifier or regressor, or None for logged decisions.
    X : DataFrame, array or sparse matrix of shape (n_rows, n_features), or None
        The rows to decide on. The intervals hold for independent rows that the model has not seen.
    y : array-like of shape (n_rows,), optional
        The true outcomes. Without them the report covers decisions and scores, but not errors.
    sensitive_features : array-like of shape (n_rows,) or (n_rows, n_columns)
        Each row's group. By default the model's ``sensitive_columns``.
    y_pred : array-like of shape (n_rows,), optional
        Logged decisions, in place of a model. For a regressor's predictions, also pass a
        regressor's criterion as ``constraint``, such as ``"mean_parity"``.
    pos_label : label, optional
        The favourable outcome, by default the model's ``pos_label``. It is never guessed: without
        it the report has no impact ratios or reasons, and ``"disparate_impact"`` and
        ``reference_group`` are refused.
    reference_group : label, tuple or dict, optional
        The base of the impact ratios and of the one-sided gaps. A dict by sensitive column reports
        each column on its own, and judges only being worse off than its reference. By default the
        model's; without one, ratios are relative to the group with the highest selection rate.
    baseline : estimator or array-like of shape (n_rows,), optional
        Another fitted model, or other decisions on the same rows, to compare with. A classifier
        with scores is compared first at the audited selection rate, and then as its ``predict``
        decides. If you deploy another cut-off, wrap it in a ``FixedThresholdClassifier``.
    y_proba : array-like of shape (n_rows,) or (n_rows, n_classes), optional
        Logged probabilities to go with ``y_pred``: of ``pos_label`` (or else of 1), or of each
        class. A DataFrame's columns are matched by class name.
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
        As in :func:`~skfairdro.metrics.fairness_gap`. By default they follow the model. A group
        of under 5 rows never counts, and gets its size but no rates.
    confidence : float, default=0.95
        The level of the intervals.
    max_certified_rows : int, default=2000
        A smoothed or WDRO model is certified on a seeded sample of at most this many rows, and
        the report says so. 0 skips that part. Everything else uses all rows.
    constraint : str, Criterion or a list of them, optional
        The criteria to judge. By default the model's, or else demographic parity, or for a
        regressor mean parity.
    bound : float, list of float or dict, optional
        The largest gap that passes: one for all criteria, or one each. For ``"disparate_impact"``
        the gap is 1 minus the ratio, so 0.2 is the four-fifths rule. A dict by sensitive column
        reports each column on its own. By default the model's; without any there is no verdict.
        It never changes what is guaranteed.
    reference : DataFrame, array or sparse matrix, optional
        The training rows, with the columns of ``X``. They add ``drift`` and ``reasons``, and show
        whether the model has seen the audited rows.
    max_explained_rows : int, optional
        How many refused rows to find reasons for. By default up to 400 with ``reference``, and
        none without. Without ``reference``, reasons compare a row with the audited rows.
    title : str, default="Fairness audit"
        The report's heading.
    label_names : dict, optional
        What the report calls each class, such as ``{0: "approved", 1: "declined"}``. It does not
        say which is favourable: ``pos_label`` does.

    Returns
    -------
    AuditReport
        Print it, show it in a notebook, or call ``to_html`` or ``to_dict``.

    Examples
    --------
    >>> from skfairdro import audit
    >>> hired, sex = [1, 1, 1, 0] * 50 + [1, 0, 0, 0] * 50, ["m"] * 200 + ["f"] * 200
    >>> report = audit(y_pred=hired, sensitive_features=sex, pos_label=1)
    >>> report.groups["impact_ratio"].round(2).to_dict()
    {'f': 0.33, 'm': 1.0}
    >>> report.guarantee
    'none'
    >>> audit(y_pred=hired, sensitive_features=sex, bound=0.1).verdicts["verdict"].tolist()
    ['fail']
    """
    check_parameters(_RULES, locals())
    reference = None if reference is None else read_reference(reference, X, model)
    if isinstance(bound, Mapping) and by_attribute is None and sensitive_proba is None:
        by_attribute = True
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
        constraint=constraint,
        label_names=label_names,
    )
    requirements = find_requirements(audited, constraint, bound)
    others = None if baseline is None else _baseline.read_baseline(audited, baseline, data)
    others = None if audited.too_few else others
    dependence = None if model is None else depends_on_more(audited)
    seen, drift = seen_by_fit(audited, X), None
    if reference is not None:
        tables = as_table(audited.X), as_table(reference)
        seen, drift = seen or shares_rows(*tables), drift_table(*tables, audited.categorical)
    judged = None
    if others is not None:
        doubt = _baseline_doubt(audited, others, baseline, X, seen)
        judged = _baseline.baseline_verdicts(audited, others, requirements, doubt)
    report = _report(
        audited, requirements, others, judged, dependence, drift, confidence, max_certified_rows
    )
    reasons, why_not = commonest_reasons(audited, reference, max_explained_rows)
    return replace(
        report,
        title=title,
        verdicts=verdict_table(audited, requirements, _doubt(seen, dependence)),
        mix=mix_table(audited, requirements),
        reasons=reasons,
        settings=report.settings
        | {
            "pos_label_assumed": audited.decisions.positive is not None and not audited.favourable,
            "verdict_by_group": True,
            "seen_rows": seen,
            "n_reference_rows": None if reference is None else as_table(reference).shape[0],
            "no_reasons": why_not,
        },
    )


def _doubt(seen: bool, dependence: str | None) -> str | None:
    """Why the intervals may not hold for new rows. Independent chance decisions are no reason."""
    if seen:
        return "The model has seen these rows."
    if dependence is not None and "random" not in dependence:
        return "A row's decision depends on other rows."
    return None


def _baseline_doubt(
    audited: AuditInputs, answers: _baseline.Baseline, baseline: Any, X: Any, seen: bool
) -> str | None:
    """The same for the baseline. Rows that the audited model has ``seen`` may be its own too."""
    other = _baseline.as_audited(audited, answers)
    if is_model := hasattr(baseline, "predict"):
        other = replace(other, model=baseline)
    if seen or (is_model and seen_by_fit(other, X)):
        return "The baseline may have seen these rows."
    return _doubt(False, depends_on_more(other) if is_model else None)


def _report(
    audited: AuditInputs,
    requirements: Mapping[str | None, list[Requirement]],
    baseline: _baseline.Baseline | None,
    judged: pd.DataFrame | None,
    dependence: str | None,
    drift: pd.DataFrame | None,
    confidence: float,
    max_certified_rows: int,
) -> AuditReport:
    """The tables on the groups and on the model, and the sentences on them."""
    model, parts = audited.model, audited.parts

    def by_group(table: Callable[[AuditInputs], pd.DataFrame]) -> pd.DataFrame:
        return _tables.by_attribute({n: table(part) for n, part in parts.items()}, of_groups=True)

    def beside(others: Any) -> tuple[pd.DataFrame | None, pd.DataFrame | None]:
        if others is None:
            return None, None
        tables = {name: _baseline.baseline_table(part, others) for name, part in parts.items()}
        overall = _tables.by_attribute(tables, of_groups=False)
        if audited.estimated:
            return overall, None
        return overall, by_group(lambda part: _baseline.change_table(part, others))

    claims = {name: read_guarantee(part, dependence) for name, part in parts.items()}
    gaps = {name: _tables.gap_table(part, claims[name].bounds) for name, part in parts.items()}
    opening, rest = describe_decisions(audited), []
    overall, changes = beside(baseline and baseline.own)
    matched, matched_changes = beside(baseline and baseline.matched)
    performance, flips, monotone = performance_table(audited), None, None
    if baseline is not None and overall is not None and judged is not None:
        rest += describe_baseline(audited, baseline, overall, matched, judged)
        if performance is not None:
            performance["baseline"] = _baseline.baseline_performance(audited, baseline)
    rest += describe_drift(drift)
    if dependence is not None:
        how = "decides partly at random" if "random" in dependence else dependence
        rest.append(f"The model {how}; this audit describes one call of its predict.")
    elif model is not None:
        flips, monotone = flip_table(audited), monotone_table(audited)
    scope, promises = join_guarantees(claims)
    criteria = [criterion for claim in claims.values() for criterion in claim.bounds]
    criteria += [each.criterion for asked in requirements.values() for each in asked]
    with unscreened():
        robustness = assess_robustness(audited, 0 if dependence else max_certified_rows, criteria)
    rest += describe_flips(audited, flips)
    whole, brief = (describe_comparisons(audited, gaps, claims, r) for r in ({}, requirements))
    return AuditReport(
        summary=[*opening, *whole, *rest, *promises, robustness.headline],
        findings=[*opening, *brief, *rest, robustness.headline],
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
        parameters=plain_parameters(model, audited.X),
        versions={"skfairdro": __version__, "python": platform.python_version()}
        | {name: version(name) for name in _LIBRARIES},
        date=datetime.now(UTC).date().isoformat(),
        fingerprint=None if model is None else fingerprint(model),
        guarantee_summary=in_brief(claims),
        guarantee_notes=promises,
        matched_baseline=matched,
        matched_changes=matched_changes,
        performance=performance,
        calibration=calibration_table(audited),
        monotone=monotone,
        drift=drift,
        baseline_verdicts=judged,
    )


def _settings(
    audited: AuditInputs, claims: dict[str | None, Guarantee], confidence: float
) -> dict[str, Any]:
    """By attribute, ``reference_group`` and ``one_sided_bound`` are dicts."""
    decisions, compared = audited.decisions, [each.groups for each in audited.comparisons.values()]
    references = {name: _reference(part) for name, part in audited.parts.items()}
    one_sided = {name: claim.one_sided for name, claim in claims.items()}
    scores = "vote shares" if audited.votes else "probabilities"
    return {
        "n_rows": audited.n_rows,
        "classes": decisions.classes,
        "pos_label": decisions.pos_label,
        "sensitive_features": [name for groups in compared for name in attribute_names(groups)],
        "reference_group": references.get(None, references),
        "min_group_size": decisions.min_group_size,
        "confidence": confidence,
        "scores": None if decisions.proba is None or audited.regression else scores,
        "weighted": audited.weighted,
        "by_attribute": None not in claims,
        "control_features": control_names(compared[0]),
        "estimated": audited.estimated,
        "one_sided_bound": one_sided.get(None, one_sided),
        "regression": audited.regression,
        "favourable": audited.favourable,
        "label_names": audited.label_names,
    }


def _reference(audited: AuditInputs) -> Any:
    """The base of all the impact ratios; None if there are none, or each stratum has its own."""
    groups = audited.comparison.groups
    if groups.reference is not None or groups.n_controls:
        return reference_of(groups)
    bases = _tables.find_bases(audited)
    return None if bases is None else groups.labels[bases[0]]
