"""What is asked of an incumbent before a net corrects it."""

from dataclasses import replace
from typing import Any

import numpy as np

from skfairdro._data.containers import as_table, count_rows, take_columns, take_rows, write_columns
from skfairdro._data.encoder import ColumnEncoder, EncodedTable
from skfairdro._data.screening import unscreened
from skfairdro._models.incumbent import Incumbent, ScoredTable, visible_rows
from skfairdro._models.paths import ColumnPaths
from skfairdro._models.predictions import decide, probabilities
from skfairdro._models.probe import require_row_wise, spread_rows, telling_rows
from skfairdro._models.stack import ModelStack
from skfairdro._utils.text import some, warn
from skfairdro._utils.types import Floats, Indices

_TRIED_ROWS = 2048
_PROBE_ROWS, _PROBE_BLOCKS = 128, 16
_FEWEST_ROWS = 200
_FEW_ERRORS, _SHARE_OF_EXPECTED = 0.05, 0.4


def score_methods(estimator: Any, regression: bool) -> list[str]:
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
    return take_rows(X, spread_rows(count_rows(X, "X"), _TRIED_ROWS))


def following_predict(incumbent: Incumbent, rows: Any, same_cut: bool) -> Incumbent:
    """``incumbent`` with a method whose scores decide as its ``predict`` does, if it has one.

    ``same_cut`` says that the user has asked for no other cut-off, and so expects that.
    """
    if incumbent.classes is None:
        return incumbent
    own, methods = incumbent.decisions(rows), score_methods(incumbent.estimator, False)
    for candidate in (replace(incumbent, method=method) for method in methods):
        if np.array_equal(decide(candidate.scores(rows), 0.0), own):
            return candidate
    if same_cut:
        changed = np.mean(decide(incumbent.scores(rows), 0.0) != own)
        warn(
            f"The predict of estimator does not always give the class with the highest score in "
            f"{incumbent.method}, as this model does, so {changed:.1%} of its decisions change "
            "before any correction. If it has a cut-off of its own, pass that as threshold."
        )
    return incumbent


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
        blind = incumbent.outputs(visible_rows(X, encoder))
    except Exception as error:  # each library has errors of its own
        raise refusal from error
    saw_all = getattr(incumbent.estimator, "n_features_in_", None) == len(encoder.names)
    if saw_all and not np.allclose(blind, incumbent.outputs(X)):
        raise refusal


def categorical_for(incumbent: Incumbent, X: Any, encoder: ColumnEncoder) -> list[bool] | None:
    """Which columns are categories, if the estimator's steps know of more than ``encoder`` does."""
    rows, visible = visible_rows(X, encoder), encoder.visible(as_table(X))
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


def with_probe(incumbent: Incumbent, rows: Any) -> Incumbent:
    """``incumbent`` with its scores for some mixtures of ``rows``, none of which is a person."""
    rng, (n_rows, n_columns) = np.random.default_rng(0), rows.shape
    blocks = np.array_split(np.arange(n_columns), min(n_columns, _PROBE_BLOCKS))
    probe, *others = (take_rows(rows, rng.integers(n_rows, size=_PROBE_ROWS)) for _ in blocks)
    for block, other in zip(blocks[1:], others, strict=True):
        probe = write_columns(probe, block.tolist(), take_columns(other, block.tolist()))
    with unscreened():
        return replace(incumbent, probe=probe, probe_scores=incumbent.scores(probe))


def check_unseen(table: EncodedTable, y: Indices | None) -> None:
    """Refuse the very rows on which we fitted an incumbent, and warn of others that it knows."""
    if not isinstance(table, ScoredTable):
        return
    (incumbent,), total = table.scorers, table.scores.sum()
    if incumbent.fitted_on and np.isclose(total, incumbent.fitted_on, rtol=1e-11, atol=0):
        raise ValueError(
            "These are the rows on which estimator was fitted, and its scores for them say little "
            "of new ones. Pass other rows, or call fit again, which uses out-of-fold scores."
        )
    if y is not None:
        warn_if_memorised(incumbent, table.scores, y)


def warn_if_memorised(incumbent: Incumbent, scores: Floats, y: Indices) -> None:
    """Warn if the estimator errs far less on these rows than its own probabilities foretell."""
    if incumbent.classes is None or len(y) < _FEWEST_ROWS:
        return
    errors = np.count_nonzero(decide(scores, 0.0) != y)
    foretold = len(y) - probabilities(scores).max(axis=1).sum()
    too_few = min(_SHARE_OF_EXPECTED * foretold, foretold - 4 * np.sqrt(foretold))
    if not errors or errors < min(too_few, _FEW_ERRORS * len(y)):
        warn(
            f"These rows look like the training rows of estimator: it is right on "
            f"{1 - errors / len(y):.1%} of them, more than its scores foretell. A gap that is "
            "met on rows which it has learnt by heart says little of new ones. Use rows that it "
            "has not seen, or fit with an estimator that is not frozen, which is cross-fitted."
        )
