"""From a fitted model and the user's tables to a game, and to the values of each row."""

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
from skfairdro._shapley.games import ModelGame, StemGame, has_additive_stem
from skfairdro._shapley.players import Players
from skfairdro._shapley.pool import Pool
from skfairdro._shapley.walks import Game
from skfairdro._utils import limits
from skfairdro._utils.text import some
from skfairdro._utils.types import Array, Classifier, Floats, Indices

_ROUNDING = 1e-12

Solver = Callable[[Game, Floats, Iterable[int]], Floats]


def explain(
    model: Classifier,
    stack: ModelStack,
    X: Any,
    reference: Any,
    solve: Solver,
    feature_groups: Any = None,
) -> pd.DataFrame:
    """``contributions``, with the values that ``solve`` finds."""
    method = score_method(model)
    table = _check_tables(X, reference)
    players = Players.of(table, feature_groups)
    X, reference = indexable(X), indexable(reference)
    for rows in (X, reference):
        check_columns(model, rows)
    pool, score = Pool.of(reference, X), partial(scores_of, model, method)
    # The model screens the user's own rows, in a copy as it may work in place.
    own, scores = score(copy.deepcopy(X)), score(copy.deepcopy(reference))
    require_row_wise(lambda rows: score(take_rows(reference, rows)), len(scores), "model")
    base, starts = float(scores.mean(dtype=np.float64)), scores
    if pool.converted:
        with unscreened():
            starts = score(pool.mix(np.indices((len(scores), table.shape[1]))[0]))
    values = solved(stack, score, pool, starts.astype(np.float64), players.owns, solve)
    if pool.converted:
        converted = np.unique(players.owns[pool.converted]).tolist()
        values = summing_to(own.astype(np.float64) - base, values, converted)
    values = without_rounding(values, scores)
    index = X.index if isinstance(X, pd.DataFrame) else None
    result = pd.DataFrame(values, index, players.names)
    result.attrs = {"score": method, "base_value": base}
    return result


def without_rounding(values: Floats, scores: Array) -> Floats:
    """``values``, with 0 for those that the rounding of such ``scores`` could give."""
    size = np.abs(values).max(axis=1, keepdims=True) + np.abs(scores).mean()
    noise = size * max(_ROUNDING, np.finfo(scores.dtype).eps)
    return np.where(np.abs(values) <= noise, 0.0, values)


def summing_to(totals: Floats, values: Floats, among: list[int]) -> Floats:
    """Share what each row of ``values`` lacks of its total ``among`` some players.

    They get it in proportion to their values, so that one which is not read gets nothing.
    """
    shares = np.zeros_like(values)
    shares[:, among] = np.abs(values[:, among])
    shares[:, among] += ~shares.any(axis=1, keepdims=True)
    return values + (totals - values.sum(axis=1))[:, None] * shares / shares.sum(axis=1)[:, None]


def two_classes(model: Classifier) -> list[Any]:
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


def score_method(model: Classifier) -> str:
    """The method that gives the scores of a fitted classifier of two classes."""
    two_classes(model)
    for method in ("decision_function", "predict_proba"):
        if hasattr(model, method):
            return method
    raise TypeError(
        f"model must have scores, and {type(model).__name__} has neither decision_function nor "
        "predict_proba."
    )


def scores_of(model: Classifier, method: str, X: Any) -> Array:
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


def solved(
    stack: ModelStack,
    score: Callable[[Any], Floats],
    pool: Pool,
    scores: Floats,
    owns: Indices,
    solve: Solver,
) -> Floats:
    """What ``solve`` finds for the rows of ``pool`` after the reference rows, of these ``scores``.

    ``owns`` has the player of each column. One whose columns are not read gets 0.
    """
    (n_rows, n_columns), decider = pool.table.shape, stack.decider
    net = None if decider.steps or decider.doubt else decider.info.net
    read = list(range(n_columns) if net is None else net.encoder.locate(pool.table).values())
    if net is not None and net.incumbent is not None:
        read = net.encoder.visible(pool.table)
    playing, owners = np.unique(owns[read], return_inverse=True)

    def play(game: Game) -> Floats:
        found = solve(game, scores, range(len(scores), n_rows))
        values = np.zeros((len(found), owns.max() + 1))
        values[:, playing] = found
        return values

    if net is not None and net is stack.deciding_net and has_additive_stem(net):
        game = StemGame(net, net.encoder.transform(pool.table), owners)
        tried = evenly_spaced(len(scores), 32)
        # A layer may have been replaced, so the terms must first give the model's own scores.
        if np.allclose(game.scores(tried), scores[tried], rtol=1e-9, atol=1e-9):
            with threads_for(net.module):
                return play(game)
    return play(ModelGame(score, pool, read, owners))
