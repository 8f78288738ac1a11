"""What ``certify`` returns."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from skfairdro._estimator.saving.state import Saved
from skfairdro._utils.certified_table import describe_domain
from skfairdro._utils.text import column_label, listed, rounded
from skfairdro._utils.types import Array, Floats, Indices


@dataclass(frozen=True, eq=False)
class Witness:
    """A shifted data set inside the ball, on which the model attains a lower bound.

    A witness for the loss may send a tiny weight very far. Recompute its loss from
    ``decision_function`` with ``numpy.logaddexp``: ``sklearn.metrics.log_loss`` clips at 36.

    Attributes
    ----------
    X : DataFrame, array or sparse matrix
        The shifted rows, in the container, dtypes and raw units of the rows that were certified.
        An integer column that moves by fractions becomes float64.
    y : ndarray
        Their labels or targets.
    weight : ndarray
        Their weights, which sum to one.
    source : ndarray
        The position of the row that each came from. A row that moves in part appears twice.
        Index ``sensitive_features`` with this to get the groups.
    distance : ndarray
        How far each moved, in scaled units, including the cost of a change of label.

    Examples
    --------
    >>> from sklearn.datasets import make_classification
    >>> from skfairdro import WDROBoundEstimator
    >>> X, y = make_classification(random_state=0)
    >>> model = WDROBoundEstimator(radius=0.05, max_epochs=20, random_state=0).fit(X, y)
    >>> witness = model.certify(X, y).error.witness
    >>> round(float(witness.weight @ witness.distance), 6)
    0.05
    """

    X: Any
    y: Array
    weight: Floats
    source: Indices
    distance: Floats

    def __repr__(self) -> str:
        return f"<Witness: {len(self.source):,} rows, {np.count_nonzero(self.distance):,} moved>"


@dataclass(frozen=True, eq=False)
class Bracket:
    """The worst value of one quantity over the ball lies between ``lower`` and ``upper``.

    For a list of radii, each number is an array and ``witness`` is a list.

    Attributes
    ----------
    name : str
        The loss, ``"error"``, ``"flips"`` or the fairness criterion.
    empirical : float
        The value on the rows as they are.
    lower : float
        The value on ``witness``.
    upper : float
        A proved bound: for the ball around the rows given, or with ``confidence`` for the ball
        around the population that they were drawn from. For a net that computes in float32 it
        includes a measured allowance for rounding.
    witness : Witness
    sample_upper : float
        The bound for the ball around the rows given, whatever the ``confidence``.
    reason : str or None
        Why ``upper`` is trivial (infinite, or one for a rate), if that is for want of a proof or
        because the worst case is itself infinite.

    Examples
    --------
    >>> from sklearn.datasets import make_classification
    >>> from sklearn.linear_model import LogisticRegression
    >>> from skfairdro import WDROBoundEstimator
    >>> X, y = make_classification(random_state=0)
    >>> WDROBoundEstimator(LogisticRegression()).fit(X, y).certify(X, y).loss.closed
    True
    """

    name: str
    empirical: Any
    lower: Any
    upper: Any
    witness: Any = field(repr=False)
    sample_upper: Any = field(repr=False)
    reason: str | None = None

    @property
    def closed(self) -> Any:
        """Whether the ends agree to six digits, so that the worst case is known."""
        agree = np.isclose(self.upper, self.lower, rtol=1e-6, atol=0)
        return agree if np.ndim(agree) else bool(agree)


_BY_RADIUS = ("empirical", "lower", "upper", "sample_upper")


def as_curve(brackets: Sequence[Bracket]) -> Bracket:
    """One bracket of arrays, from a bracket for each radius."""
    arrays = {name: np.array([getattr(b, name) for b in brackets]) for name in _BY_RADIUS}
    reason = next((b.reason for b in brackets if b.reason), None)
    return Bracket(brackets[0].name, witness=[b.witness for b in brackets], reason=reason, **arrays)


class BracketTable(Saved):
    """A dataclass with brackets for one size of shift, or for a curve of sizes."""

    _size: ClassVar[str]  # the field that holds the sizes
    _columns: ClassVar[tuple[str, ...]] = ("empirical", "lower", "upper")

    def _brackets(self: Any) -> dict[str, Bracket]:
        values = {part.name: getattr(self, part.name) for part in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Bracket)}

    def _listed(self) -> dict[str, Bracket]:
        """The rows of the table."""
        return self._brackets()

    def _sentences(self) -> list[str]:
        """What is printed below the table."""
        raise NotImplementedError

    def to_frame(self) -> pd.DataFrame:
        """The brackets as a table, with a row for each quantity and size of shift."""
        tables = [
            pd.DataFrame(
                {self._size: np.atleast_1d(getattr(self, self._size)), "quantity": name}
                | {column: getattr(bracket, column) for column in self._columns}
            )
            for name, bracket in self._listed().items()
        ]
        return pd.concat(tables, ignore_index=True)

    def __repr__(self) -> str:
        brackets = self._listed()
        table = self.to_frame().replace({"quantity": {k: b.name for k, b in brackets.items()}})
        reasons = dict.fromkeys(b.reason for b in brackets.values() if b.reason)
        text = table.to_string(index=False, float_format="{:.4g}".format)
        return "\n".join([text, *self._sentences(), *reasons])


@dataclass(frozen=True, eq=False, repr=False)
class Certificate(BracketTable):
    """How bad a model can get when the rows shift. Printing it states what it covers.

    With a list of radii the brackets hold arrays, and ``certificate[i]`` is the certificate of
    one radius.

    Attributes
    ----------
    loss : Bracket
        The mean loss.
    error : Bracket or None
        The share of wrong predictions; None for a regressor.
    gap : Bracket or None
        The fairness gap; None without groups. For several attributes it is the worst of theirs,
        with the witness of the one whose ``lower`` is largest.
    gap_by_attribute : dict of Bracket, or None
        The gap of each attribute, if they are compared one at a time.
    flips : dict of Bracket
        For each class that some row gets, the share of those rows whose decision a shift can
        change. Each class has a shift of its own. It is empty for a regressor, and for more than
        10 classes. With ``confidence``, ``upper`` is 1 unless ``order=inf``.
    pos_label : label or None
        The favourable one of two classes, if the call or the model names it.
    radius : float or ndarray
    order, norm, label_cost : float
        The ball, as in the estimator's parameters.
    scale : dict
        For each column that moves, the raw change that counts as a distance of one.
    category_cost : dict
        For each categorical column that moves, the distance that a change of level counts as.
    ranges : dict
        The lowest and highest value of each numeric column that moves and has limits.
    directions : dict
        For each column that moves one way only, 1 if it rises and -1 if it falls.
    whole : list
        The numeric columns that move in whole numbers.
    fixed : list
        The columns that were held fixed. Missing cells never move either.
    fixed_for_gap : tuple
        The columns that moved for the loss and the error, but not for the gap, as
        they repeat the groups.
    n_rows : int
    per_group : bool
        Whether, for the gap, each group had its own budget; for rates within a true label, each
        group and label.
    confidence : float or None
    notes : list of str
        What the gap compares, if not every two groups, and other limits: cells too small to
        count, sensitive inputs held fixed, integer columns that had to stay so.

    Examples
    --------
    >>> from sklearn.datasets import make_classification
    >>> from skfairdro import WDROBoundEstimator
    >>> X, y = make_classification(random_state=0)
    >>> model = WDROBoundEstimator(max_epochs=20, random_state=0).fit(X, y)
    >>> model.certify(X, y, radius=[0.01, 0.1]).to_frame().columns.tolist()
    ['radius', 'quantity', 'empirical', 'lower', 'upper', 'closed']
    """

    loss: Bracket
    error: Bracket | None
    gap: Bracket | None
    radius: Any
    order: float
    norm: float
    label_cost: float
    scale: dict[Hashable, float]
    fixed: list[Hashable]
    n_rows: int
    per_group: bool = False
    confidence: float | None = None
    notes: list[str] = field(default_factory=list)
    fixed_for_gap: tuple[Hashable, ...] = ()
    gap_by_attribute: dict[str, Bracket] | None = None
    category_cost: dict[Hashable, float] = field(default_factory=dict)
    ranges: dict[Hashable, tuple[float, float]] = field(default_factory=dict)
    whole: list[Hashable] = field(default_factory=list)
    directions: dict[Hashable, int] = field(default_factory=dict)
    flips: dict[Hashable, Bracket] = field(default_factory=dict)
    pos_label: Any = None

    _saved_as = "certificate"
    _size = "radius"
    _columns = ("empirical", "lower", "upper", "closed")

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if not np.ndim(self.radius):
            raise TypeError("This certificate is for one radius; pass a list of radii for a curve.")
        return len(self.radius)

    def __getitem__(self, index: int) -> "Certificate":
        index = range(len(self))[index]

        def pick(bracket: Bracket) -> Bracket:
            values: dict[str, Any] = {k: float(getattr(bracket, k)[index]) for k in _BY_RADIUS}
            return replace(bracket, witness=bracket.witness[index], **values)

        brackets: dict[str, Any] = {name: pick(b) for name, b in self._brackets().items()}
        if self.gap_by_attribute:
            brackets["gap_by_attribute"] = {a: pick(b) for a, b in self.gap_by_attribute.items()}
        brackets["flips"] = {label: pick(b) for label, b in self.flips.items()}
        return replace(self, radius=float(self.radius[index]), **brackets)

    def _listed(self) -> dict[str, Bracket]:
        """The rows of the table, with those of the attributes if there are several."""
        parts = self.gap_by_attribute or {}
        return self._brackets() | {
            f"gap for {attribute}": replace(bracket, name=f"{bracket.name} for {attribute}")
            for attribute, bracket in parts.items()
            if len(parts) > 1
        }

    def _sentences(self) -> list[str]:
        """What the ball is, and the notes."""
        radius = np.max(self.radius)
        moves = listed(
            [
                f"{rounded(radius * unit)} in {column_label(name)}"
                for name, unit in self.scale.items()
            ],
            "and" if self.norm == math.inf else "or",
        )
        means: dict[float, str] = {1: "on average", 2: "in root mean square"}
        how = f"the rows may change {means.get(self.order, 'in power mean')}"
        how = "each row may change" if self.order == math.inf else how
        lines = [
            f"These are the worst cases for shifts of the {self.n_rows:,} rows given (order "
            f"{self.order:g}, norm {self.norm:g}).",
            *[f"At radius {radius:g}, {how} by up to {moves}."] * bool(self.scale),
            *describe_domain(self.category_cost, self.ranges, self.directions, self.whole),
            "Labels do not change."
            if self.label_cost == math.inf
            else f"A change of label costs {self.label_cost:g}.",
        ]
        if self.fixed:
            lines.append(f"Held fixed: {listed(list(map(column_label, self.fixed)), 'and')}.")
        lines += describe_flips(self[int(np.argmax(self.radius))] if np.ndim(self.radius) else self)
        if self.per_group:
            lines.append(
                "For the gap each group has its own radius, and so has each true label in it if "
                "the rates are by label: budgets cannot be pooled. Loss and error share one budget."
            )
        if self.confidence is not None:
            lines.append(
                f"Each upper bound in the table also holds around the population with confidence "
                f"{self.confidence:g}, if these are independent rows that the model has not seen."
                + (" The gap is between the groups compared here." if self.gap else "")
            )
        return lines + self.notes


def describe_flips(certificate: Certificate) -> list[str]:
    """What share of each decision on these rows can flip at the one radius, in a sentence."""
    parts, favourable = [], certificate.pos_label
    for label, bracket in sorted(certificate.flips.items(), key=lambda each: each[0] != favourable):
        rows = "positive decisions" if label == favourable else "negative decisions"
        rows = f"decisions for class {label!r}" if favourable is None else rows
        low, high = round(1000 * bracket.lower, 6), round(1000 * bracket.sample_upper, 6)
        share = f"{math.ceil(high) / 1000:.1%}"
        if high - low > 0.5:
            share = f"{math.floor(low) / 1000:.1%} to {share}"
        parts.append(f"{share} of the {rows}")
    if not parts or not certificate.radius:
        return []
    shares = " or ".join(parts) if certificate.order < math.inf else " and ".join(parts)
    return [f"At worst, a shift of radius {certificate.radius:g} flips {shares}."]
