"""How far the scores have moved from those of the reference rows, or of the first period.

The figure is the Kolmogorov-Smirnov distance: the most by which the share of the rows under any
cut-off has changed. A distance of 0.1 is tolerated, which for a normal score is a move of a
quarter of its standard deviation. The limits are those of Dvoretzky, Kiefer and Wolfowitz, in
their approximate form for two samples. As for the columns, rows are not weighted, and a person's
rows count as one piece of evidence.

A model that has memorised its training rows, as a forest does, gives them more extreme scores than
any new rows, and about the same mean. So a distance from the reference raises an alarm only if the
mean score has clearly moved too, or some column has.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.stats import ks_2samp

from skfairdro._data.containers import count_rows, take_rows
from skfairdro._data.screening import unscreened
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.text import quietly
from skfairdro._utils.types import Floats
from skfairdro.inspection._audit.checks import TRIFLE, Check
from skfairdro.inspection._audit.section import Audit
from skfairdro.metrics._intervals.single import Estimate, effective_size

_MOST_ROWS = 20_000  # of the reference
_CLEAR = 3.5  # standard errors


def reference_scores(audit: Audit) -> Floats | None:
    """The model's scores for a sample of the reference rows, if it gives any."""
    if audit.reference is None or not audit.can_try_rows or audit.inputs.score is None:
        return None
    order = np.random.default_rng(0).permutation(count_rows(audit.reference, "reference"))
    try:
        with unscreened(), quietly():
            scores = audit.inputs.ask_score(take_rows(audit.reference, np.sort(order[:_MOST_ROWS])))
    except Exception:  # it may refuse rows that it was not fitted on in any way
        return None
    return scores if len(scores) >= FEWEST_PEOPLE and np.isfinite(scores).all() else None


def drift_checks(audit: Audit, reference: Floats | None, columns_moved: bool) -> Iterator[Check]:
    """Against the scores of the ``reference`` rows, or without them against the first period."""
    audited, parts = audit.inputs, list(audit.over_time())
    if (scores := audited.score) is None or len(parts) < 1 + (reference is None):
        return

    def size(rows: slice | np.ndarray) -> float:
        return effective_size(np.ones(len(scores[rows])), audited.people(rows))

    if reference is None:
        _, (_, first), *parts = parts
        then, n_then = scores[first], size(first)
    else:
        then, n_then = reference, len(reference) / audited.rows_a_person
    for where, rows in parts:
        now, noise = scores[rows], np.sqrt(1 / size(rows) + 1 / n_then)
        moved = abs(now.mean() - then.mean()) > (TRIFLE + _CLEAR * noise) * then.std()
        most = TRIFLE if reference is None or columns_moved or moved else np.inf
        estimate = partial(_distance, now, then, noise)
        yield Check("score_drift", where, estimate, 0.0, (0.0, most))


def _distance(now: Floats, then: Floats, noise: float, alpha: float) -> Estimate:
    with np.errstate(divide="ignore"):
        distance = float(ks_2samp(now, then, method="asymp").statistic)
    margin = noise * np.sqrt(np.log(2 / alpha) / 2)
    return distance, max(distance - margin, 0.0), min(distance + margin, 1.0)
