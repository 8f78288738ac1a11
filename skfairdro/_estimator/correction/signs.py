"""Which monotone signs a correction keeps, and which of those it may claim."""

import numpy as np

from skfairdro._data.columns import numbers, spread_rows
from skfairdro._data.containers import as_table, column_at, evenly_spaced
from skfairdro._estimator.correction.checks import categorical_for
from skfairdro._models.incumbent import ScoredTable, visible_rows
from skfairdro._models.net import Sign
from skfairdro._models.probe import telling_rows
from skfairdro._utils.text import some, warn
from skfairdro._utils.types import Floats
from skfairdro._verify import SignReader, swept_scores

_N_ROWS, _N_VALUES = 128, 48  # that an attack on one column tries
_ROUNDING = 1e-5  # of a score, in float32
_STRAY = 0.05  # the share of its movement that may go against a sign which is kept, and not claimed
_MEND = (
    "In LightGBM, use monotone_constraints_method='basic' or 'intermediate', without "
    "zero_as_missing."
)
_NAME = "Name the signs in monotonic_cst to have them tested, or set monotonic_cst={}."
_WORDS = {1: "rise", -1: "fall"}


def correction_signs(table: ScoredTable, asked: dict[int, int] | None) -> dict[int, Sign]:
    """The signs for the net that corrects the only scorer of ``table``, by position in X.

    They are those ``asked`` for, or with None the incumbent's own. One that the incumbent is not
    known to keep has no basis: the net then adds no violation of its own, and claims nothing.
    """
    if asked == {} or table.scores.ndim > 1:
        return {}
    trials = _Trials(table)
    if asked is None:
        return _inherited(trials)
    signs = {
        j: Sign(sign, _tested(trials, j, sign))
        for j, sign in asked.items()
        if j in table.encoder.numeric
    }
    if broken := [trials.name(j) for j, sign in signs.items() if not sign.basis]:
        warn(
            f"The trees of estimator do not keep the sign that it declares for {some(broken)}, so "
            f"none is claimed, although the correction adds no violation of its own. {_MEND}"
        )
    return signs


class _Trials:
    """The incumbent of a table, as a model of the columns of X."""

    def __init__(self, table: ScoredTable) -> None:
        (self.incumbent,), self.encoder = table.scorers, table.encoder
        self.rows = visible_rows(table.X, self.encoder, self.incumbent.estimator)
        self.visible = self.encoder.visible(as_table(table.X))
        self.reader = SignReader(self.incumbent.estimator, self.rows)
        coded = categorical_for(self.incumbent, table.X, self.encoder)
        self.numeric = [j for j in self.encoder.numeric if not (coded and coded[j])]
        # Its second class may be our first.
        self.turn = 1 if self.incumbent.classes is None or self.incumbent.order[1] else -1

    def name(self, position: int) -> str:
        return repr(self.encoder.names[position])

    def basis(self, position: int, direction: int) -> str:
        return self.reader.basis(self.visible.index(position), direction * self.turn)

    def declared(self) -> dict[int, int]:
        return {self.visible[k]: sign * self.turn for k, sign in self.reader.declared.items()}

    def sweep(self, position: int) -> tuple[Floats, Floats]:
        """Rising values of a column, and the change in some rows' scores from each to the next."""
        k = self.visible.index(position)
        column = column_at(as_table(self.rows), k)
        donors = spread_rows(column, _N_VALUES)
        if len(donors) < 2:
            return np.zeros(1), np.zeros((1, 0))
        starts = evenly_spaced(len(column), _N_ROWS, [r[:2] for r in telling_rows(self.rows)])
        scores = swept_scores(self.incumbent.scores, self.rows, k, starts, donors)
        changes = np.diff(scores)
        changes[np.abs(changes) <= _ROUNDING * (1 + np.abs(scores[:, 1:]))] = 0
        return numbers(column, "")[donors], changes


def _inherited(trials: _Trials) -> dict[int, Sign]:
    signs, doubtful, advice = {}, [], _NAME
    for j, direction in trials.declared().items():
        basis = trials.basis(j, direction) if j in trials.numeric else None
        if basis in ("proved", "assumed"):
            signs[j] = Sign(direction, basis)
            continue
        doubtful.append(trials.name(j))
        advice = f"Its trees can break them. {_MEND}" if basis == "broken" else advice
        if basis is not None:  # a step that is not known may reverse the column, or bend it
            changes = trials.sweep(j)[1]
            for each in (-direction, direction):
                if (-each * changes).clip(0).sum() <= _STRAY * np.abs(changes).sum():
                    signs[j] = Sign(each, "")
    if n_untraced := trials.reader.n_untraced:
        doubtful.append(f"{n_untraced} of the inputs that its steps make")
    if doubtful:
        held = [trials.name(j) for j, sign in signs.items() if not sign.basis]
        warn(
            f"estimator has monotone constraints on {some(doubtful)}, which it cannot be proved to "
            "keep in the numeric columns of X, so the correction does not claim them. "
            + f"In {some(held)} it adds no violation of its own. " * bool(held)
            + advice
        )
    return signs


def _tested(trials: _Trials, position: int, direction: int) -> str:
    """The basis of a sign that the user asks for. One that the incumbent contradicts is refused."""
    if (basis := trials.basis(position, direction)) in ("proved", "assumed"):
        return basis
    values, changes = trials.sweep(position)
    against = (-direction * changes).max(axis=0)
    asks = f"monotonic_cst says that the score may only {_WORDS[direction]} with"
    if (against > 0).any():
        low, high = values[against.argmax() :][:2]
        raise ValueError(
            f"{asks} {trials.name(position)}, but that of estimator can {_WORDS[-direction]} as it "
            f"goes from {low:g} to {high:g}, and a correction cannot undo that. A sign is that of "
            "classes_[1], or of a regressor's prediction. Fit the estimator under the constraint, "
            "or leave the column out."
        )
    return "" if basis == "broken" else "assumed"
