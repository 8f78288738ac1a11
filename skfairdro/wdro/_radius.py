"""Choosing a radius: from a shift that was observed, or from the size of the sample."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from skfairdro._data.encoder import ColumnEncoder, EncodedTable
from skfairdro._data.movement import Movement
from skfairdro._data.outliers import with_units
from skfairdro._utils.limits import PROFILE_COLUMNS, TRANSPORT_ROWS
from skfairdro._utils.norms import NORM
from skfairdro._utils.text import column_label, rounded, warn
from skfairdro._utils.types import Floats
from skfairdro._utils.validation import (
    NONE,
    check_parameters,
    integer,
    is_auto,
    number,
    options,
    require,
)

_METRICS = {1: "cityblock", 2: "euclidean", math.inf: "chebyshev"}
_SEED = NONE | integer(0)
_N_DRAWS = 10_000
_ALIKE = 1.25  # a ratio of units


@dataclass(frozen=True)
class RadiusEstimate:
    """A measured Wasserstein distance, beside the one that sampling alone would give.

    Attributes
    ----------
    distance : float
        The distance between the two samples, in scaled units. ``float(estimate)`` gives it too.
    floor : float
        The distance between two samples of the same sizes from one distribution. A ``distance``
        near the floor is no evidence of a shift.
    n_rows : tuple of int
        How many rows of each table were used.
    scale : dict
        The raw units in one scaled unit, for each column that was compared.
    fixed : list
        The columns that were left out. A change in these, or in the labels, is not measured.
    """

    distance: float
    floor: float
    n_rows: tuple[int, int]
    scale: dict[Hashable, float]
    fixed: list[Hashable]

    def __float__(self) -> float:
        return self.distance

    def __str__(self) -> str:
        name, unit = next(iter(self.scale.items()))
        left_out = f" Not compared: {', '.join(map(str, self.fixed))}." if self.fixed else ""
        return (
            f"Distance {self.distance:.3g} between {self.n_rows[0]:,} and {self.n_rows[1]:,} rows, "
            f"as if every row had moved by {self.distance * unit:.3g} in column {name}. "
            f"Sampling alone gives {self.floor:.3g}.{left_out}"
        )


def estimate_radius(
    X: Any,
    X_new: Any,
    *,
    order: float = 1,
    norm: float = 2,
    feature_scale: Any = "warn",
    categorical_features: Any = "from_dtype",
    max_rows: int = 2000,
    random_state: int | None = 0,
) -> RadiusEstimate:
    """Measure how far one table lies from another, in the units of ``radius``.

    This is the exact Wasserstein distance between the two samples over the columns that can
    move. It needs the extra ``skfairdro[transport]``.

    Parameters
    ----------
    X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
        The rows on which the model was trained. They define the units ``"auto"`` and ``"std"``.
    X_new : DataFrame, array or sparse matrix of shape (n_new, n_features)
        Rows from another time or place. In both tables a missing number counts as the median
        of its column in ``X``.
    order : float, default=1
        The order of the distance: finite, and at least 1.
    norm : {1, 2, inf}, default=2
        How the move of one row is measured.
    feature_scale : "warn", "auto", "std", dict or None, default="warn"
        The units of the columns, as for the built-in net of :class:`WDROBoundEstimator`. For
        those of any fitted model, pass its ``feature_scale_``. ``"warn"`` is ``"auto"``, with a
        warning if that is far from the raw units in which other models are certified.
    categorical_features : "from_dtype" or list, default="from_dtype"
        The columns that hold categories, and so are not compared.
    max_rows : int, default=2000
        A longer table is sampled down to this many rows.
    random_state : int or None, default=0
        Seeds the samples.

    Returns
    -------
    RadiusEstimate
        The ``distance``, and the ``floor`` that sampling alone gives.

    See Also
    --------
    profile_radius : A training radius for linear models, from one table.

    Notes
    -----
    The floor compares two disjoint samples of ``X``, or of both tables pooled when ``X`` is too
    short for that. It shrinks very slowly with more rows once there are more than a few columns.

    Examples
    --------
    >>> import numpy as np
    >>> from skfairdro.wdro import estimate_radius
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> estimate = estimate_radius(X, X + [3, 4], feature_scale=None)
    >>> round(estimate.distance, 6), estimate.floor < 1
    (5.0, True)
    """
    rules = {"order": number(1), "norm": NORM, "max_rows": integer(1), "random_state": _SEED}
    check_parameters(rules, locals())
    old, movement = _read(X, categorical_features, feature_scale)
    try:
        new = old.encoder.transform(X_new)
    except ValueError as error:
        raise ValueError(f"X_new cannot be compared with X: {error}") from error
    tables = old, new
    n_old, n_new = (min(len(table), max_rows) for table in tables)
    TRANSPORT_ROWS.check(max(n_old, n_new), "The larger sample")
    seed = np.random.SeedSequence(random_state)

    def sample(table: EncodedTable, size: int) -> Floats:
        rows = np.random.default_rng(seed).choice(len(table), size, replace=False)
        return _points(table, rows, movement)

    first, second = sample(tables[0], n_old), sample(tables[1], n_new)
    if len(tables[0]) >= n_old + n_new:
        pool = sample(tables[0], n_old + n_new)
    else:
        pool = np.random.default_rng(seed).permutation(np.vstack([first, second]))
    return RadiusEstimate(
        distance=_wasserstein(first, second, order, norm),
        floor=_wasserstein(pool[:n_old], pool[n_old:], order, norm),
        n_rows=(n_old, n_new),
        scale=movement.units,
        fixed=movement.fixed,
    )


def _read(X: Any, categorical_features: Any, feature_scale: Any) -> tuple[EncodedTable, Movement]:
    table = ColumnEncoder.fit(X, categorical_features, standardize=False).transform(X)
    unsaid = isinstance(feature_scale, str) and feature_scale == "warn"
    if unsaid or is_auto(feature_scale):
        table, feature_scale = with_units(table, np.ones(len(table))), "auto"
    movement = Movement.resolve(table.encoder, feature_scale)
    if unsaid and (ratios := np.abs(np.log(movement.scale))).max() > math.log(_ALIKE):
        name, unit = movement.names[ratios.argmax()], movement.scale[ratios.argmax()]
        warn(
            f"This radius is in the units of a built-in net, in which 1 is a change of "
            f"{rounded(unit)} in {column_label(name)}. Any other model is certified in raw units "
            "by default. Pass feature_scale=model.feature_scale_, or 'auto' for a built-in net."
        )
    return table, movement


def _points(table: EncodedTable, rows: Any, movement: Movement) -> Floats:
    """The movable columns of some rows, in scaled units."""
    return table.batch(rows).numeric.numpy()[:, movement.columns] / movement.scale


def _wasserstein(first: Floats, second: Floats, order: float, norm: float) -> float:
    ot = require("ot")
    cost = cdist(first, second, _METRICS[norm])
    longest = cost.max() or 1.0
    cost /= longest
    cost **= order
    return float(longest * ot.emd2([], [], cost, numItermax=2**31 - 1) ** (1 / order))


def profile_radius(
    X: Any,
    *,
    loss: str = "log_loss",
    confidence: float = 0.95,
    norm: float = 2,
    feature_scale: Any = "warn",
    categorical_features: Any = "from_dtype",
    random_state: int | None = 0,
) -> float:
    """A training radius for a linear model, by the profile-function rule.

    In large samples from a true linear model, a ball of this radius holds, with at least the
    given probability, a distribution under which the true coefficients are the best ones. The
    radius covers the noise of sampling, and says nothing about a future shift or about networks.

    Parameters
    ----------
    X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
        The training rows.
    loss : {"log_loss", "squared_error"}, default="log_loss"
        Binary logistic regression at ``order=1``, or least squares with Gaussian errors at
        ``order=2``.
    confidence : float, default=0.95
        The probability above.
    norm : {1, 2, inf}, default=2
        How the move of one row is measured.
    feature_scale : "warn", "auto", "std", dict or None, default="warn"
        The units of the columns, as for the built-in net of :class:`WDROBoundEstimator`. For
        those of any fitted model, pass its ``feature_scale_``. ``"warn"`` is ``"auto"``, with a
        warning if that is far from the raw units in which other models are certified.
    categorical_features : "from_dtype" or list, default="from_dtype"
        The columns that hold categories, and so do not move.
    random_state : int or None, default=0
        Seeds the simulation of the quantile.

    Returns
    -------
    float
        The ``confidence`` quantile of ``|Z| / sqrt(n_samples)`` in ``norm``, where ``Z`` is normal
        with the covariance of the scaled columns; for least squares, ``sqrt(pi / (pi - 2))``
        times that.

    See Also
    --------
    estimate_radius : The size of a shift that was observed.

    Notes
    -----
    The statement is about the coefficients of the movable columns. These are centred, as the
    models here have an intercept that no move affects.

    Examples
    --------
    >>> import numpy as np
    >>> from skfairdro.wdro import profile_radius
    >>> X = np.random.default_rng(0).normal(size=(400, 1))
    >>> round(profile_radius(X, feature_scale="std"), 1)  # 1.96 / sqrt(400)
    0.1
    """
    rules = {
        "loss": options("log_loss", "squared_error"),
        "confidence": number(0, 1, "()"),
        "norm": NORM,
        "random_state": _SEED,
    }
    check_parameters(rules, locals())
    table, movement = _read(X, categorical_features, feature_scale)
    PROFILE_COLUMNS.check(len(movement.columns), "X")
    mean = sum(_points(table, rows, movement).sum(axis=0) for rows in table.chunks()) / len(table)
    centred = (_points(table, rows, movement) - mean for rows in table.chunks())
    variances, axes = np.linalg.eigh(sum(part.T @ part for part in centred) / len(table))
    noise = np.random.default_rng(random_state).normal(size=(_N_DRAWS, len(variances)))
    lengths = np.linalg.norm(noise * np.sqrt(variances.clip(0)) @ axes.T, norm, axis=1)
    factor = 1 if loss == "log_loss" else math.pi / (math.pi - 2)
    return float(np.quantile(lengths, confidence) * math.sqrt(factor / len(table)))
