"""``contributions`` and ``reason_codes``."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from skfairdro._data.containers import (
    as_table,
    column_names,
    evenly_spaced,
    indexable,
    table_or_none,
    take_rows,
)
from skfairdro._data.screening import unscreened
from skfairdro._models.modules import threads_for
from skfairdro._models.probe import check_class_scores, check_columns, require_row_wise
from skfairdro._models.stack import ModelStack
from skfairdro._utils import limits
from skfairdro._utils.settings import cpu_by_default
from skfairdro._utils.text import some
from skfairdro._utils.types import Array, Classifier, Floats
from skfairdro._utils.validation import integer
from skfairdro.inspection._explain.games import ModelGame, StemGame, has_additive_stem
from skfairdro.inspection._explain.pool import Pool
from skfairdro.inspection._explain.shapley import Game, shapley_values
from skfairdro.metrics._criteria import find_positive, unknown_favourable

_ROUNDING = 1e-12

Solver = Callable[[Game, Floats, Iterable[int]], Floats]


@cpu_by_default()
def contributions(model: Classifier, X: Any, *, reference: Any) -> pd.DataFrame:
    """How much each column moves each row's score away from the mean score of ``reference``.

    These are interventional Shapley values: a column's mean effect on the score when a reference
    row is turned into the explained row one column at a time, over all orders and all reference
    rows. The score is ``decision_function`` or, for a model that has none, the probability of
    ``classes_[1]``. Either way a positive value counts towards ``classes_[1]``.

    Parameters
    ----------
    model : classifier
        Any fitted classifier of two classes that has ``decision_function`` or ``predict_proba``.
        For a Pipeline the columns are those that enter it.
    X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
        The rows to explain.
    reference : DataFrame, array or sparse matrix of shape (n_reference, n_features)
        The rows to compare with, such as the training rows, in the same kind of table as ``X``.

    Returns
    -------
    DataFrame of shape (n_samples, n_features)
        With the index and columns of ``X``. A row sums to its score less the mean score of all of
        ``reference``, which is ``attrs["base_value"]``. ``attrs["score"]`` names the method that
        gave the scores. A column that the model does not read gets exactly 0.

    See Also
    --------
    reason_codes : The columns that count most against the favourable class.
    ReasonsDisplay : One row's reasons as bars.

    Notes
    -----
    The values are exact if ``n_reference * 2**n_features`` is at most 32,768, or if the score is a
    sum of one term a column. Otherwise they are estimated by a fixed design, whose error the
    :doc:`guide </guide/reasons>` states. A row's values repeat, and do not depend on the other
    rows of ``X``.

    Examples
    --------
    >>> import pandas as pd
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> from skfairdro.inspection import contributions
    >>> X = pd.DataFrame({"income": [20, 20, 60, 60], "debt": [0, 9, 0, 9]})
    >>> model = DecisionTreeClassifier().fit(X, [0, 0, 1, 0])
    >>> contributions(model, X[2:], reference=X)
       income   debt
    2   0.375  0.375
    3   0.125 -0.375
    """
    return explain(model, ModelStack.of(model), X, reference, shapley_values)


def explain(
    model: Classifier, stack: ModelStack, X: Any, reference: Any, solve: Solver
) -> pd.DataFrame:
    """``contributions``, with the values that ``solve`` finds."""
    _labels(model)
    method = _score_method(model)
    table = _check_tables(X, reference)
    X, reference = indexable(X), indexable(reference)
    for rows in (X, reference):
        check_columns(model, rows)
    pool, score = Pool.of(reference, X), partial(_scores, model, method)
    # The model screens the user's own rows, in a copy as it may work in place.
    own, scores = score(copy.deepcopy(X)), score(copy.deepcopy(reference))
    require_row_wise(lambda rows: score(take_rows(reference, rows)), len(scores), "model")
    base, starts = float(scores.mean(dtype=np.float64)), scores
    if pool.converted:
        with unscreened():
            starts = score(pool.mix(np.indices((len(scores), table.shape[1]))[0]))
    values = _values(stack, score, pool, starts.astype(np.float64), solve)
    if pool.converted:
        values = _summing_to(own.astype(np.float64) - base, values, pool.converted)
    # Rounding must not pass for a reason.
    size = np.abs(values).max(axis=1, keepdims=True) + np.abs(scores).mean()
    values[np.abs(values) <= size * max(_ROUNDING, np.finfo(scores.dtype).eps)] = 0.0
    index = X.index if isinstance(X, pd.DataFrame) else None
    result = pd.DataFrame(values, index, getattr(table, "columns", None))
    result.attrs = {"score": method, "base_value": base}
    return result


def _summing_to(totals: Floats, values: Floats, converted: list[int]) -> Floats:
    """Credit the ``converted`` columns with what their other type did to the scores.

    They share it in proportion to their values, so that one which is not read gets nothing.
    """
    shares = np.zeros_like(values)
    shares[:, converted] = np.abs(values[:, converted])
    shares[:, converted] += ~shares.any(axis=1, keepdims=True)
    return values + (totals - values.sum(axis=1))[:, None] * shares / shares.sum(axis=1)[:, None]


def reason_codes(
    model: Classifier, X: Any, *, reference: Any, top: int = 4, pos_label: Any = None
) -> pd.DataFrame:
    """For each row, the columns that count most against the favourable class.

    They are ranked by their :func:`contributions`. A column that counts in favour, or not at all,
    is never a reason. Every row gets its reasons, whatever the model decides for it.

    Parameters
    ----------
    model : classifier
        Any fitted classifier of two classes that has ``decision_function`` or ``predict_proba``.
    X : DataFrame, array or sparse matrix of shape (n_samples, n_features)
        The rows to explain.
    reference : DataFrame, array or sparse matrix of shape (n_reference, n_features)
        The rows to compare with, such as the approved applicants.
    top : int, default=4
        The most reasons for a row.
    pos_label : label, optional
        The favourable class. It is needed, unless the model is one of this package's that was
        given a ``pos_label``.

    Returns
    -------
    DataFrame of shape (n_samples, top)
        With the index of ``X``, and the columns ``reason_1`` and on, the strongest first. A cell
        holds a column's name (for an array, its position), or None if the row has no more reasons.

    See Also
    --------
    contributions : The values behind the ranking.
    ReasonsDisplay : One row's reasons as bars.

    Examples
    --------
    >>> import pandas as pd
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> from skfairdro.inspection import reason_codes
    >>> X = pd.DataFrame({"income": [20, 20, 60, 60], "debt": [0, 9, 0, 9]})
    >>> model = DecisionTreeClassifier().fit(X, ["no", "no", "yes", "no"])
    >>> reason_codes(model, X[2:], reference=X, top=2, pos_label="yes")
      reason_1 reason_2
    2     None     None
    3     debt     None
    """
    integer(1).check("top", top)
    limits.EXPLAINED_COLUMNS.check(top, "top")
    _, sign = favourable_class(model, pos_label)
    table = contributions(model, X, reference=reference)
    values = sign * table.to_numpy()
    worst = np.argsort(values, axis=1, kind="stable")[:, :top]
    names = np.fromiter([*table.columns.tolist(), None], dtype=object)
    against = np.take_along_axis(values, worst, axis=1) < 0
    reasons = np.full((len(table), top), None)
    reasons[:, : worst.shape[1]] = names[np.where(against, worst, -1)]
    return pd.DataFrame(reasons, table.index, [f"reason_{k + 1}" for k in range(top)], dtype=object)


def favourable_class(model: Classifier, pos_label: Any) -> tuple[Any, int]:
    """The favourable label, and the sign that makes a contribution count towards it."""
    labels, request = _labels(model), ModelStack.of(model).request.overridden(pos_label=pos_label)
    if request.pos_label is None:
        raise unknown_favourable("What counts against an applicant", labels)
    second = find_positive(labels, request.pos_label, []) == 1
    return labels[second], 1 if second else -1


def _labels(model: Classifier) -> list[Any]:
    """The two classes of a fitted classifier."""
    if not hasattr(model, "classes_"):
        if hasattr(model, "fit"):
            check_is_fitted(model)
        raise TypeError(
            f"model must be a fitted classifier, and {type(model).__name__} has no classes_."
        )
    if np.ndim(model.classes_[0]):
        raise ValueError("model predicts several outputs. Explain a model of one at a time.")
    labels = np.asarray(model.classes_).tolist()
    if len(labels) != 2:
        raise ValueError(
            f"Contributions and reasons are defined for two classes, and model has {len(labels)}: "
            f"{some(map(repr, labels))}. Explain a model of one class against the rest."
        )
    return labels


def _score_method(model: Classifier) -> str:
    for method in ("decision_function", "predict_proba"):
        if hasattr(model, method):
            return method
    raise TypeError(
        f"model must have scores, and {type(model).__name__} has neither decision_function nor "
        "predict_proba."
    )


def _scores(model: Classifier, method: str, X: Any) -> Array:
    """One score a row that rises with ``classes_[1]``, in the model's own precision."""
    scores = np.asarray(getattr(model, method)(X))
    scores = scores.reshape(len(scores), -1)
    scores = scores if scores.dtype.kind == "f" else scores.astype(np.float64)
    if not np.isfinite(scores).all():
        raise ValueError(
            f"The model's {method} is not finite for some rows of X or reference, or for a "
            "mixture of two, so it cannot be shared among the columns."
        )
    check_class_scores(model, method, scores)
    if method == "decision_function" and scores.shape[1] == 2:
        return scores[:, 1] - scores[:, 0]
    return scores[:, -1]


def _check_tables(X: Any, reference: Any) -> Any:
    """``X`` as a table, if ``reference`` has its columns and both are within the limits."""
    table, other = as_table(X), table_or_none(reference)
    if other is None:
        raise ValueError(
            "reference must be a table with at least one row and the columns of X, such as the "
            f"training rows; got {type(reference).__name__} of shape {np.shape(reference)}."
        )
    limits.EXPLAINED_COLUMNS.check(table.shape[1], "X")
    limits.REFERENCE_CELLS.check(other.shape[0] * other.shape[1], "reference")
    names, found = column_names(table), column_names(other)
    named = isinstance(table, pd.DataFrame) and isinstance(other, pd.DataFrame)
    if len(names) != len(found) or (named and names != found):
        odd = [name for name in names if name not in found] + [n for n in found if n not in names]
        fault = f"only one has {some(map(repr, odd))}" if named and odd else "the order differs"
        fault = fault if named else f"they have {len(found):,} and {len(names):,}"
        raise ValueError(f"reference must have the columns of X, in the same order, but {fault}.")
    return table


def _values(
    stack: ModelStack, score: Callable[[Any], Floats], pool: Pool, scores: Floats, solve: Solver
) -> Floats:
    """The values of the rows of ``pool`` after the reference rows, whose ``scores`` are given."""
    (n_rows, n_columns), decider = pool.table.shape, stack.decider
    rows, values = range(len(scores), n_rows), np.zeros((n_rows - len(scores), n_columns))
    net = None if decider.steps or decider.doubt else decider.info.net
    read = list(range(n_columns) if net is None else net.encoder.locate(pool.table).values())
    if net is not None and net.incumbent is not None:
        read = net.encoder.visible(pool.table)
    if net is not None and net is stack.deciding_net and has_additive_stem(net):
        game = StemGame(net, net.encoder.transform(pool.table))
        tried = evenly_spaced(len(scores), 32)
        # A layer may have been replaced, so the terms must first give the model's own scores.
        if np.allclose(game.scores(tried), scores[tried], rtol=1e-9, atol=1e-9):
            with threads_for(net.module):
                values[:, read] = solve(game, scores, rows)
            return values
    values[:, read] = solve(ModelGame(score, pool, read), scores, rows)
    return values
