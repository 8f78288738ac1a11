"""How good the predictions are: over all rows, and in calibration by group."""

import numpy as np
import pandas as pd

from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.score_intervals import mean_and_margin
from skfairdro.metrics._intervals import Estimate, auc_interval, clopper_pearson, effective_counts
from skfairdro.metrics._regression import deviance

_MOST_BINS, _BIN_ROWS = 10, 50


def performance_table(audited: AuditInputs) -> pd.DataFrame | None:
    """The usual measures of a classifier or a regressor, with intervals where they have one."""
    if audited.decisions.y is None or audited.too_few:
        return None
    found = _of_regressor(audited) if audited.regression else _of_classifier(audited)
    columns = ["value", "value_low", "value_high"]
    return pd.DataFrame(list(found.values()), pd.Index(list(found), name="measure"), columns)


def ks_statistic(scores: Floats, positive: Mask, weight: Floats) -> float:
    """The largest distance between the distribution functions of the two classes' scores."""
    if positive.all() or not positive.any():
        return np.nan
    ranks = np.unique(scores, return_inverse=True)[1]
    signed = np.where(positive, weight / weight[positive].sum(), -weight / weight[~positive].sum())
    return float(np.abs(np.bincount(ranks, signed).cumsum()).max())


def _of_classifier(audited: AuditInputs) -> dict[str, Estimate]:
    decisions, scores, alpha = audited.decisions, audited.scores, audited.alpha
    y, weight, positive = decisions.y, decisions.weight, decisions.positive
    found = {"accuracy": _share(audited.predicted == y, weight, alpha)}
    if scores is not None and positive is not None:
        found["auc"] = auc_interval(scores[:, positive], y == positive, alpha, weight)
        found["ks"] = ks_statistic(scores[:, positive], y == positive, weight), np.nan, np.nan
    elif scores is not None:
        each = [auc_interval(scores[:, k], y == k, alpha, weight)[0] for k in np.unique(y)]
        found["auc"] = float(np.mean(each)), np.nan, np.nan
    if (proba := audited.probabilities) is not None:
        squares = np.square(proba).sum(axis=1) - 2 * proba[np.arange(len(y)), y] + 1
        found["brier"] = _mean(squares / (1 if positive is None else 2), weight, alpha, least=0)
    return found


def _of_regressor(audited: AuditInputs) -> dict[str, Estimate]:
    decisions, alpha = audited.decisions, audited.alpha
    y, weight, errors = decisions.y, decisions.weight, audited.predicted - decisions.y
    squared = _mean(errors**2, weight, alpha, least=0)
    spread = np.average((y - np.average(y, weights=weight)) ** 2, weights=weight)
    found = {
        "rmse": tuple(np.sqrt(squared)),
        "mae": _mean(np.abs(errors), weight, alpha, least=0),
        "r2": (1 - squared[0] / spread if spread else np.nan, np.nan, np.nan),
        "mean_residual": _mean(errors, weight, alpha),
    }
    if power := decisions.link.power:
        found["deviance"] = _mean(deviance(y, audited.predicted, power), weight, alpha, least=0)
    return found


def calibration_table(audited: AuditInputs) -> pd.DataFrame | None:
    """What was predicted beside what happened, in bins of about equal size within each group."""
    decisions, proba = audited.decisions, audited.probabilities
    if decisions.y is None or proba is None or audited.estimated:
        return None
    if audited.regression:
        said, happened = audited.predicted, decisions.y
    else:
        about = audited.predicted if decisions.positive is None else decisions.positive
        said, happened = proba[np.arange(audited.n_rows), about], decisions.y == about
    summarise, found = _mean if audited.regression else _share, {}
    for key, members in audited.largest_groups.items():
        bins = _bins(said[members])
        for number, each in enumerate(np.unique(bins), start=1):
            rows = members[bins == each]
            weight = decisions.weight[rows]
            predicted = np.average(said[rows], weights=weight)
            observed = summarise(happened[rows], weight, audited.alpha)
            found[*key, number] = len(rows), predicted, *observed
    if not found:
        return None
    index = pd.MultiIndex.from_tuples(list(found), names=["attribute", "group", "bin"])
    columns = ["count", "predicted", "observed", "observed_low", "observed_high"]
    return pd.DataFrame(list(found.values()), index, columns)


def _bins(values: Floats) -> Indices:
    """Each value's bin. Equal values are never parted, and no bin has only a few."""
    n_bins = int(np.clip(len(values) // _BIN_ROWS, 1, _MOST_BINS))
    edges = np.quantile(values, np.arange(1, n_bins) / n_bins, method="inverted_cdf")
    kept, below = [], 0
    for edge, count in zip(edges, np.sort(values).searchsorted(edges, "right"), strict=True):
        if min(count - below, len(values) - count) >= FEWEST_PEOPLE:
            kept.append(edge)
            below = count
    return np.searchsorted(kept, values)


def _share(hits: Mask, weight: Floats, alpha: float) -> Estimate:
    sums = [part.sum() for each in (weight, weight**2) for part in (each[hits], each)]
    low, high = clopper_pearson(*effective_counts(*sums), alpha)
    return float(sums[0] / sums[1]), float(low), float(high)


def _mean(values: Floats, weight: Floats, alpha: float, least: float = -np.inf) -> Estimate:
    mean, margin = mean_and_margin(values, weight, alpha)
    return mean, max(mean - margin, least), mean + margin
