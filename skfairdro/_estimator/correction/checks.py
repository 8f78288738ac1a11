"""What is asked of an incumbent, and of its folds, before a net corrects it."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from scipy.special import logit
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold

from skfairdro._data.containers import as_table, count_rows, evenly_spaced, take_rows
from skfairdro._data.encoder import ColumnEncoder, EncodedTable
from skfairdro._data.groups.columns import parts_a_person
from skfairdro._estimator.correction.memorising import check_not_memorised
from skfairdro._models.incumbent import Incumbent, ScoredTable, visible_rows
from skfairdro._models.paths import ColumnPaths
from skfairdro._models.predictions import decide
from skfairdro._models.probe import check_class_scores, require_row_wise, telling_rows
from skfairdro._models.stack import ModelStack, Role, describe
from skfairdro._utils.text import some
from skfairdro._utils.types import Array, Floats, Indices, Model
from skfairdro._utils.validation import Rule, integer, number

_TRIED_ROWS = 2048
_TIED_VOTES = 0.1  # the most rows in which one-against-one votes may overrule the highest score
CV = integer(2) | Rule(
    "a splitter, or a list of (train, test) positions",
    lambda cv: isinstance(cv, list | tuple) or hasattr(cv, "get_n_splits"),
)


def score_methods(estimator: Model, regression: bool) -> list[str]:
    """The methods that may give the estimator's scores, the best first."""
    names = ["predict"] if regression else ["predict_proba", "decision_function"]
    if offered := [name for name in names if hasattr(estimator, name)]:
        return offered
    raise ValueError(
        f"estimator must have scores to correct, and {type(estimator).__name__} has neither "
        "predict_proba nor decision_function."
    )


def tried_rows(X: Any) -> Any:
    """Enough rows of ``X``, from all over it, to see how an estimator behaves."""
    return take_rows(X, evenly_spaced(count_rows(X, "X"), _TRIED_ROWS))


def own_cut(estimator: Model, classes: list[Any] | None) -> float:
    """The log-odds of the second class at which an estimator says that it cuts; else 0."""
    if classes is None or len(classes) != 2:
        return 0.0
    model = ModelStack.of(estimator, fitted=False).outer.model
    threshold = getattr(model, "best_threshold_", getattr(model, "threshold", None))
    on_margins = getattr(model, "response_method", None) == "decision_function"
    foreign = describe(model).role is Role.FOREIGN and hasattr(model, "predict_proba")
    if on_margins or not foreign or not number(0, 1, "()").accepts(threshold):
        return 0.0
    of_first = getattr(model, "pos_label", None) == classes[0]
    return float(logit(float(threshold))) * (-1 if of_first else 1) + 0.0  # type: ignore[arg-type]


def following_predict(incumbent: Incumbent, rows: Any, same_cut: bool) -> Incumbent:
    """``incumbent`` with a method whose scores decide as its ``predict`` does.

    ``same_cut`` says that the user has asked for no other cut-off, so that one is needed. Under
    another, ``predict`` plays no part, and probabilities are kept because they are the risk.
    """
    if incumbent.classes is None:
        return incumbent
    own, changed = incumbent.decisions(rows), {}
    for method in score_methods(incumbent.estimator, False):
        candidate = replace(incumbent, method=method)
        outputs = candidate.outputs(rows)
        check_class_scores(incumbent.estimator, method, outputs.reshape(len(own), -1))
        changed[method] = np.mean(decide(candidate.scores(rows, outputs), incumbent.cut) != own)
        if not changed[method] or not same_cut:
            return candidate
    if len(incumbent.classes) > 2 and changed.get("decision_function", 1) <= _TIED_VOTES:
        return replace(incumbent, method="decision_function", votes=True)
    raise ValueError(
        f"The predict of estimator, a {type(incumbent.estimator).__name__}, differs from its "
        f"{incumbent.method} in {changed[incumbent.method]:.1%} of the rows, and its cut-off "
        "cannot be read, so the correction would lose it. Pass it as threshold, or set "
        "selection_rate. If the estimator tunes it, fit that first and freeze it."
    )


def check_blind(incumbent: Incumbent, X: Any, encoder: ColumnEncoder) -> None:
    """Refuse a frozen estimator that needs the columns of ``X`` that ``encoder`` withholds."""
    if not encoder.withheld:
        return
    names = some(repr(encoder.names[j]) for j in encoder.withheld)
    refusal = ValueError(
        f"sensitive_columns withholds {names}, and the frozen estimator does not give its scores "
        "without that. Fit it on the other columns. To let it read all of X, pass the groups as "
        "sensitive_features."
    )
    try:
        blind = incumbent.outputs(visible_rows(X, encoder, incumbent.estimator))
    except Exception as error:  # each library has errors of its own
        raise refusal from error
    saw_all = getattr(incumbent.estimator, "n_features_in_", None) == len(encoder.names)
    if saw_all and not np.allclose(blind, incumbent.outputs(X)):
        raise refusal


def categorical_for(incumbent: Incumbent, X: Any, encoder: ColumnEncoder) -> list[bool] | None:
    """Which columns are categories, if the estimator's steps know of more than ``encoder`` does."""
    rows, visible = visible_rows(X, encoder, incumbent.estimator), encoder.visible(as_table(X))
    coded = {
        visible[j] for j in ColumnPaths.trace(ModelStack.of(incumbent.estimator), rows).encoded
    }
    if coded.isdisjoint(encoder.numeric):
        return None
    return [j in coded or j in encoder.categorical for j in range(len(encoder.names))]


def check_row_wise(incumbent: Incumbent, rows: Any) -> None:
    """Refuse an estimator that is not a function of one row."""

    def answer(chosen: Indices) -> Floats:
        return incumbent.outputs(take_rows(rows, chosen))

    require_row_wise(answer, count_rows(rows, "X"), "estimator", telling_rows(rows))


def check_unseen(table: EncodedTable, y: Any) -> None:
    """Refuse the very rows on which we fitted an incumbent, and others that it knows by heart."""
    if not isinstance(table, ScoredTable):
        return
    (incumbent,), total = table.scorers, table.scores.sum()
    if incumbent.fitted_on and np.isclose(total, incumbent.fitted_on, rtol=1e-11, atol=0):
        raise ValueError(
            "These are the rows on which estimator was fitted, and its scores for them say little "
            "of new ones. Pass other rows, or call fit again, which uses out-of-fold scores."
        )
    if y is not None:
        check_not_memorised(table, y)


def split_folds(
    cv: Any, X: Any, y: Array, classes: Any, seed: int, people: Indices | None
) -> tuple[list[Indices], Indices]:
    """The training rows of each fold, and for each row the one fold that is to score it."""
    if isinstance(cv, Integral) and people is not None:
        cv = GroupKFold(cv, shuffle=True, random_state=seed)
    elif isinstance(cv, Integral):
        cv = (KFold if classes is None else StratifiedKFold)(cv, shuffle=True, random_state=seed)
    splits = cv if isinstance(cv, list | tuple) else list(cv.split(X, y, people))
    trains, tests = ([np.asarray(split[side], np.intp) for split in splits] for side in (0, 1))
    scored = np.concatenate([np.zeros(0, np.intp), *tests])
    covers = np.array_equal(np.sort(scored), np.arange(len(y)))
    if not covers or any(np.isin(test, train).any() for train, test in splits):
        raise ValueError(
            f"cv must put each of the {len(y):,} training rows in exactly one test part, and in no "
            "training part of the same split, as KFold does."
        )
    if parts_a_person(people, zip(trains, tests, strict=True)):
        raise ValueError(
            "cv puts rows of one person on both sides of a split. With groups, use a number of "
            "folds, or a splitter that reads groups, such as GroupKFold."
        )
    for train in trains if classes is not None else ():
        if len(absent := np.delete(np.asarray(classes), y[train])):
            raise ValueError(
                f"cv leaves a fold without a training row of class {absent.tolist()[0]!r}. Merge "
                "rare classes, or fit the estimator on other rows and freeze it."
            )
    fold = np.empty(len(y), np.intp)
    fold[scored] = np.arange(len(tests)).repeat([len(test) for test in tests])
    return trains, fold
