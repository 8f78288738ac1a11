"""The rule by which a search picks its best model within a gap."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

import numpy as np

from skfairdro._utils.types import Floats
from skfairdro._utils.validation import NONE, check_parameters, instance, number

_MEAN = "mean_test_"
_NAME = instance(str, "a key of the search's scoring dict")
_RULES = {"bound": number(0), "score": _NAME | NONE, "gap": _NAME}


def best_within(
    bound: float, score: str | None = None, gap: str = "fairness"
) -> Callable[[Mapping[str, Any]], int]:
    """Make a ``refit=`` rule: the best-scoring candidate whose held-out gap is within a bound.

    Parameters
    ----------
    bound : float
        The largest gap allowed, as a mean over the test folds.
    score : str, optional
        The key, in the search's ``scoring`` dict, of the score to maximise. By default it is the
        only key beside ``gap``, or ``"accuracy"`` among several.
    gap : str, default="fairness"
        The key of the :func:`~skfairdro.metrics.fairness_scorer`.

    Returns
    -------
    callable
        Maps ``cv_results_`` to the index of a candidate; of equal scores, the one with the
        smaller gap. It raises a ``ValueError`` that names the closest candidate if none is within
        the bound. A fold in which no candidate has a gap is passed over, and a candidate
        that lacks one in any other fold is never chosen.

    See Also
    --------
    fairness_frontier : The score and the gap over many bounds, with intervals.

    Notes
    -----
    This is a choice, not a guarantee: the gap on new rows may exceed ``bound``. Noise widens
    the gap of each fold, which the scorer allows for only in the smallest groups.

    Examples
    --------
    >>> from skfairdro.model_selection import best_within
    >>> results = {
    ...     "params": [{"bound": 0.01}, {"bound": 0.03}, {"bound": 0.1}],
    ...     "mean_test_accuracy": [0.78, 0.79, 0.80],
    ...     "mean_test_fairness": [-0.02, -0.04, -0.11],
    ... }
    >>> best_within(0.05)(results)
    1
    """
    check_parameters(_RULES, locals())
    return _BestWithin(bound, score, gap)


@dataclass(frozen=True, repr=False)
class _BestWithin:
    bound: float
    score: str | None
    gap: str

    def __repr__(self) -> str:
        return f"best_within({self.bound}, score={self.score!r}, gap={self.gap!r})"

    def __call__(self, results: Mapping[str, Any]) -> int:
        others = [key for key in _scored(results) if key != self.gap]
        score = self.score or (others[0] if len(others) == 1 else "accuracy")
        scores = _means(results, "score", score)
        gaps = np.abs(_means(results, "gap", self.gap))
        keys = takewhile(results.__contains__, (f"split{k}_test_{self.gap}" for k in count()))
        folds = [results[key] for key in keys if not np.isnan(results[key]).all()]
        if folds and np.isnan(gaps).all():  # some fold has no two groups to compare
            gaps = np.abs(np.mean(folds, axis=0))
        if np.isnan(gaps).all():
            raise ValueError(
                f"The {self.gap!r} score is NaN for every candidate. Usually the scorer did not "
                "get sensitive_features: call sklearn.set_config(enable_metadata_routing=True) "
                "and pass sensitive_features to the search's fit, or name the columns in the "
                "estimator's sensitive_columns. Otherwise no test fold has two groups to "
                "compare. error_score='raise' shows the scorer's own error."
            )
        scored = np.flatnonzero(~np.isnan(scores + gaps))
        if not scored.size:
            raise ValueError(
                f"No candidate has both a {score!r} and a {self.gap!r} score that is not "
                "NaN. Set error_score='raise' on the search to see why."
            )
        within = scored[gaps[scored] <= self.bound]
        if not within.size:
            closest = scored[gaps[scored].argmin()]
            raise ValueError(
                f"No candidate has a mean test gap within {self.bound}. The closest is "
                f"{results['params'][closest]}, with {gaps[closest]:.4g}. Search over tighter "
                "bounds on the estimator, or loosen this one."
            )
        return int(min(within, key=lambda index: (-scores[index], gaps[index])))


def _scored(results: Mapping[str, Any]) -> list[str]:
    return [key.removeprefix(_MEAN) for key in results if key.startswith(_MEAN)]


def _means(results: Mapping[str, Any], argument: str, name: str) -> Floats:
    if name not in (found := _scored(results)):
        raise ValueError(
            f"best_within has {argument}={name!r}, but the search's scores are {found}. Give the "
            "search scoring={'accuracy': 'accuracy', 'fairness': fairness_scorer(...)}, or pass "
            "your own keys as score and gap."
        )
    return np.asarray(results[_MEAN + name], dtype=np.float64)
