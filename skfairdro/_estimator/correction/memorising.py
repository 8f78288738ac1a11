"""Whether an estimator knows some rows by heart, so that a gap on them says little of new ones.

Being accurate is no sign of that, and nor is being more accurate than its own scores foretell. The
sign is that it also fits what is noise to a rival that has not seen the row: wholly, as a deep tree
does, or by a steady share, as a forest does. A model that is merely better than the rival has
errors of its own, which follow the rival's only loosely.
"""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.preprocessing import scale

from skfairdro._data.containers import densify, evenly_spaced
from skfairdro._models.incumbent import ScoredTable
from skfairdro._models.predictions import probabilities
from skfairdro._utils.types import Floats

_FEWEST_ROWS, _MOST_ROWS, _MOST_COLUMNS = 50, 2000, 256
_SUSPECT = 0.25  # the estimator's squared error, as a share of the rival's
_IN_STEP = 0.7  # the correlation of its errors with those of a forest
_PERFECT, _PERFECT_NUMBERS = 0.015, 0.001  # that share again, for classes and for a regressor
_SURPRISE, _FEWEST_SURPRISES = 0.7, 10  # what the rival gave to other classes than a row's own
_NOISY = 0.05  # the least share of a numeric target's variance that the rival must leave


def check_not_memorised(table: ScoredTable, y: Any) -> None:
    """Refuse rows that their incumbent has learnt by heart. Milder overfitting is not noticed."""
    # No model can tell equal rows apart, so those that have a twin show nothing.
    _, first, counts = np.unique(table.checksums(), return_index=True, return_counts=True)
    if len(rows := np.sort(first[counts == 1])) < _FEWEST_ROWS:
        return
    rows = rows[evenly_spaced(len(rows), _MOST_ROWS)]
    incumbent, scores = table.scorers[0], table.scores[rows]
    if incumbent.classes is None:
        targets, fitted = y[rows, None], incumbent.link.mean(scores)[:, None]
    else:
        targets, fitted = np.eye(len(incumbent.classes))[y[rows]], probabilities(scores)
    if is_memorised(_inputs(table.values[rows], table.codes[rows]), targets, fitted):
        raise ValueError(
            "These look like the training rows of estimator: it knows their outcomes by heart, "
            "also where they are noise to any other model, so a bound that is met on them says "
            "little of new rows. Use rows that it has not seen, or pass an estimator that is not "
            "frozen, which is cross-fitted."
        )


def is_memorised(X: Floats, targets: Floats, fitted: Floats) -> bool:
    """``targets`` and a model's ``fitted`` values have a column for each class, or else one."""
    total, own = np.square(targets - targets.mean(axis=0)).sum(), targets - fitted
    if not total or np.square(own).sum() > 1.2 * _SUSPECT * total:  # spares most fits the rival
        return False
    rivals = _rival_errors(X, targets)
    if targets.shape[1] == 1:
        own, forest, linear = (errors[:, 0] for errors in (own, *rivals))
    else:
        own, forest, linear = (errors[targets == 1] for errors in (own, *rivals))
    rival = min(forest, linear, key=lambda errors: errors @ errors)
    # A model may follow a rule exactly that the rival is too small to learn, so being perfect
    # needs more noise to show anything than being in step does.
    if targets.shape[1] == 1:
        noise, perfect = rival @ rival / (_NOISY * total), _PERFECT_NUMBERS
    else:
        surprises = np.count_nonzero(rival > _SURPRISE)
        noise, perfect = surprises / max(_FEWEST_SURPRISES, 0.01 * len(rival)), _PERFECT
    if noise < 1 or (share := (own @ own) / (rival @ rival)) > _SUSPECT:
        return False
    if targets.shape[1] == 1 and np.ptp(fitted):
        # A timid model's errors follow its own predictions, and so whatever the rival missed.
        basis = np.column_stack([np.ones(len(own)), scale(fitted)])
        own, forest = (e - basis @ np.linalg.lstsq(basis, e)[0] for e in (own, forest))
    in_step = np.ptp(own) > 0 and np.corrcoef(own, forest)[0, 1] > _IN_STEP
    return bool(in_step or (share < perfect and noise >= 2))


def _rival_errors(X: Floats, targets: Floats) -> list[Floats]:
    """Those of a forest and of a linear model, each on rows that it was not fitted on."""
    X, y = scale(X), targets.squeeze()
    forest = RandomForestRegressor(
        40, min_samples_leaf=2, max_features=0.4, oob_score=True, random_state=0
    ).fit(X, y)
    linear = cross_val_predict(RidgeCV(), X, y, cv=KFold(shuffle=True, random_state=0))
    both = forest.oob_prediction_, linear.clip(y.min(), y.max())
    return [targets - each.reshape(targets.shape) for each in both]


def _inputs(values: Any, codes: Any) -> Floats:
    """Dense columns; of a wide table, those with the most cells that are not zero."""
    filled = (
        np.bincount(values.indices, minlength=values.shape[1])
        if sparse.issparse(values)
        else np.count_nonzero(values, axis=0)
    )
    values = densify(values[:, np.argsort(-filled, kind="stable")[:_MOST_COLUMNS]])
    least = np.nan_to_num(np.fmin.reduce(values))
    return np.hstack([np.where(np.isnan(values), least - 1, values), codes])
