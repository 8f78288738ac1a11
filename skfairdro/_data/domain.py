"""``category_cost``, ``feature_range`` and ``feature_direction``: where a moved row may go."""

import math
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from skfairdro._data.columns import are_integers, column_dtypes, distinct, number_block
from skfairdro._data.containers import as_table, column_at, densify, positions_of
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.levels import level_order, made_up_level, respell
from skfairdro._data.movement import Movement
from skfairdro._utils import limits
from skfairdro._utils.refusals import refuse
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro._utils.validation import NONE, POSITIVE, instance, number, options

CATEGORY_COST = NONE | instance((Mapping, pd.Series), "a dict of costs by column")
FEATURE_RANGE = NONE | options("observed") | instance(Mapping, "a dict of (low, high) by column")
FEATURE_DIRECTION = NONE | instance((Mapping, pd.Series), "a dict of 1 or -1 by column")


@dataclass(frozen=True, eq=False)
class Observed:
    """What the training rows held: in each of an encoder's numeric columns, and in the others.

    ``whole`` columns had only whole numbers, and ``integer`` ones a dtype that holds nothing else.
    At the positions in ``made_up``, the last of the ``levels`` stands for all that have no code.
    """

    low: Floats
    high: Floats
    whole: Mask
    integer: Mask
    level_positions: list[int]
    levels: list[list[Any]]
    made_up: Sequence[int] = ()

    @classmethod
    def of(
        cls,
        X: Any,
        encoder: ColumnEncoder,
        category_cost: Any,
        unread: bool,
        dropped: Set[int] = frozenset(),
        coded_only: bool = False,
    ) -> "Observed":
        """Record a fit's rows, without ``dropped`` columns or rare levels that nobody asked for.

        With ``unread``, the columns that ``encoder`` withholds are categories of the model's.
        ``coded_only`` says that the model gets nothing of a level but its code in ``encoder``.
        """
        table = as_table(X)
        where = locate_all(table, encoder)
        positions = [where[j] for j in encoder.numeric]
        low, high, whole = extent(
            number_block(table, positions, [encoder.names[j] for j in encoder.numeric])
        )
        unused = np.isin(encoder.numeric, list(dropped))
        low[unused], high[unused] = np.inf, -np.inf
        named, levels, made_up = _named(category_cost, encoder, "category_cost"), {}, []
        for j in encoder.categorical + [j for j in encoder.withheld if unread and j in named]:
            found = [] if j in dropped else distinct(column_at(table, where[j]))[1]
            limits.LEVELS.check(len(found), f"Column {encoder.names[j]!r}")
            index = encoder.categorical.index(j) if j in encoder.categorical else None
            coded = set() if index is None else set(encoder.levels[index]) - {None}
            found = list(dict.fromkeys(respell(found, coded) if encoder.respells else found))
            rare = [level for level in found if level not in coded]
            if coded_only and index is not None:
                # The model accepts a level that it names, whatever its handle_unknown.
                other = encoder.seen.rare[index][:1] or [made_up_level(coded, found)]
                levels[j] = sorted(coded, key=level_order) + other * bool(rare)
                made_up += [j] * bool(rare)
            elif j in named or not rare:
                levels[j] = sorted(found, key=level_order)
        integer = integer_dtypes(table, encoder)
        return cls(low, high, whole, integer, [*levels], [*levels.values()], made_up)


def integer_dtypes(table: Any, encoder: ColumnEncoder) -> Mask:
    """Which of the encoder's numeric columns have a dtype in ``table`` that holds only integers."""
    where = encoder.locate(table)
    return are_integers(column_dtypes(table, [where[j] for j in encoder.numeric]))


def extent(block: Any) -> tuple[Floats, Floats, Mask]:
    """Each column's least and greatest value, and whether all are whole. NaN is passed over."""
    if sparse.issparse(block):
        low, high = (densify(end).ravel() for end in (block.nanmin(axis=0), block.nanmax(axis=0)))
        fractions = np.bincount(block.indices, block.data % 1 > 0, block.shape[1])
    else:
        low, high, fractions = np.fmin.reduce(block), np.fmax.reduce(block), (block % 1 > 0).sum(0)
    empty = np.isnan(low)
    return np.where(empty, np.inf, low), np.where(empty, -np.inf, high), fractions == 0


def locate_all(table: Any, encoder: ColumnEncoder) -> dict[int, int]:
    """As ``ColumnEncoder.locate``, and also for the withheld columns that ``table`` has."""
    where = encoder.locate(table)
    if isinstance(table, pd.DataFrame):
        found = {name: j for j, name in enumerate(table.columns)}
        where |= {j: found[n] for j in encoder.withheld if (n := encoder.names[j]) in found}
    whole = table.shape[1] == len(encoder.names)
    return {j: j for j in encoder.withheld if whole} | where


@dataclass(frozen=True, eq=False)
class Domain:
    """The columns that move: first the numeric ones of ``movement``, then the categorical ones.

    A point has a number for each: a raw value, or the index of a level among that column's
    ``levels``. It lies from ``low`` to ``high``, and is an integer where ``whole``. It is not below
    its row's own value where ``direction`` is 1, and not above it where that is -1. A change of
    level is a step of ``cost``. ``restricted`` says that this is more than ``movement`` says.
    In the columns at the positions ``made_up``, the last level stands for every rare one.
    """

    movement: Movement
    positions: Indices  # among the columns of X at fit
    names: list[Hashable]
    low: Floats
    high: Floats
    whole: Mask
    direction: Indices
    cost: Floats
    levels: list[list[Any]]
    restricted: bool
    made_up: Sequence[int] = ()

    @classmethod
    def resolve(
        cls,
        encoder: ColumnEncoder,
        feature_scale: Any,
        category_cost: Any = None,
        feature_range: Any = None,
        observed: Observed | None = None,
        feature_direction: Any = None,
    ) -> "Domain":
        """Apply the four parameters to the columns that ``encoder`` has seen."""
        costs = _named(category_cost, encoder, "category_cost")
        movement = Movement.resolve(encoder, feature_scale, may_be_empty=bool(costs))
        signs = _directions(encoder, feature_direction, feature_scale)
        if observed is None and (costs or feature_range is not None or signs.any()):
            raise ValueError(
                "category_cost, feature_range and feature_direction need the values of the "
                "training rows, which this saved model does not hold. Fit it again."
            )
        levels = [_levels(encoder, observed, position, cost) for position, cost in costs.items()]
        ranges = _numeric_ranges(encoder, feature_range, observed, signs[encoder.numeric])
        low, high, whole = (part[movement.columns] for part in ranges)
        direction = signs[movement.positions]
        return cls(
            movement=movement,
            positions=np.array([*movement.positions, *costs], dtype=np.intp),
            names=movement.names + [encoder.names[j] for j in costs],
            low=np.append(low, np.zeros(len(costs))),
            high=np.append(high, [len(each) - 1 for each in levels]),
            whole=np.append(whole, np.ones(len(costs), dtype=bool)),
            direction=np.pad(direction, (0, len(costs))),
            cost=np.array(list(costs.values()), dtype=np.float64),
            levels=levels,
            restricted=bool(costs) or feature_range is not None or bool(direction.any()),
            made_up=observed.made_up if observed else (),
        )

    def without(self, names: Sequence[Hashable]) -> tuple[Any, Any, Any]:
        """The units, costs and directions under which some columns stay too."""
        parts = self.movement.units, self.costs, self.directions
        units, costs, signs = ({k: v for k, v in part.items() if k not in names} for part in parts)
        return units, costs, signs

    @property
    def n_numeric(self) -> int:
        return len(self.movement.names)

    @property
    def costs(self) -> dict[Hashable, float]:
        """For each categorical column that moves, the distance that a change counts as."""
        return dict(zip(self.names[self.n_numeric :], self.cost.tolist(), strict=True))

    @property
    def ranges(self) -> dict[Hashable, tuple[float, float]]:
        """The limits of each numeric column that moves and has any."""
        ends = zip(self.movement.names, self.low.tolist(), self.high.tolist(), strict=False)
        return {name: (a, b) for name, a, b in ends if a <= b and (a, b) != (-math.inf, math.inf)}

    @property
    def directions(self) -> dict[Hashable, int]:
        """For each column that moves one way only, 1 if it rises and -1 if it falls."""
        return {name: s for name, s in zip(self.names, self.direction.tolist(), strict=True) if s}

    @property
    def whole_numbers(self) -> list[Hashable]:
        """The numeric columns that move in whole steps."""
        return [name for name, whole in zip(self.movement.names, self.whole, strict=False) if whole]

    @property
    def fixed(self) -> list[Hashable]:
        """The columns that never move."""
        return [name for name in self.movement.fixed if name not in self.costs]


def _named(given: Any, encoder: ColumnEncoder, argument: str) -> dict[int, Any]:
    """A dict by column as one by position, in the order of the columns."""
    pairs = () if given is None else given.items()
    return dict(
        sorted({positions_of([c], encoder.names, argument)[0]: v for c, v in pairs}.items())
    )


def _levels(encoder: ColumnEncoder, observed: Any, position: int, cost: Any) -> list[Any]:
    name = encoder.names[position]
    if not POSITIVE.accepts(cost):
        raise ValueError(
            f"category_cost gives {name!r} the cost {cost!r}; a cost is a positive number. To hold "
            "a column fixed, leave it out."
        )
    if position in observed.level_positions:
        return observed.levels[observed.level_positions.index(position)]
    if position not in encoder.categorical + encoder.withheld:
        raise ValueError(
            f"category_cost names {name!r}, which is read as a number. Give it a unit in "
            "feature_scale, or if its values are codes, name it in categorical_features."
        )
    raise ValueError(
        f"category_cost names {name!r}, whose levels the fit did not record. A column that is "
        "withheld from the net never moves. For any other, fit again with this category_cost."
    )


def _directions(encoder: ColumnEncoder, feature_direction: Any, feature_scale: Any) -> Indices:
    """The sign of each column of X. One that moves either way, or not at all, has 0."""
    signs, listed = np.zeros(len(encoder.names), dtype=np.intp), None
    if isinstance(feature_scale, Mapping | pd.Series):
        listed = _named(feature_scale, encoder, "feature_scale")
    for position, sign in _named(feature_direction, encoder, "feature_direction").items():
        name = encoder.names[position]
        if not number(-1, 1, ends="[]").accepts(sign) or sign % 1:
            raise ValueError(
                f"feature_direction gives {name!r} the direction {sign!r}; a direction is 1 (only "
                "rises), -1 (only falls) or 0 (either way)."
            )
        if sign and position in encoder.categorical:
            refuse("feature_direction", "a categorical column", repr(name))
        if sign and (position in encoder.withheld or not (listed is None or position in listed)):
            refuse("feature_direction", "a column that is held fixed", repr(name))
        signs[position] = sign
    return signs


def _numeric_ranges(
    encoder: ColumnEncoder, feature_range: Any, observed: Any, signs: Indices
) -> tuple[Floats, Floats, Mask]:
    """The least and greatest value of each numeric column, and whether it stays whole."""
    if isinstance(feature_range, str):
        return observed.low, observed.high, observed.whole
    high, whole = np.full(len(encoder.numeric), np.inf), np.zeros(len(encoder.numeric), dtype=bool)
    low = -high
    for j in (j for j in np.flatnonzero(signs).tolist() if observed.low[j] <= observed.high[j]):
        whole[j] = observed.whole[j]
        low[j], high[j] = _natural_limits(observed.low[j], observed.high[j], whole[j], signs[j])
    for position, given in _named(feature_range, encoder, "feature_range").items():
        name = encoder.names[position]
        if position not in encoder.numeric:
            raise ValueError(
                f"feature_range names {name!r}, which is not a numeric input. A categorical column "
                "moves among its levels if it is in category_cost."
            )
        j = encoder.numeric.index(position)
        if isinstance(given, str) and given == "observed":
            low[j], high[j], whole[j] = observed.low[j], observed.high[j], observed.whole[j]
        else:
            whole[j] = observed.integer[j]
            low[j], high[j] = _limits(given, name, whole[j])
    return low, high, whole


def _natural_limits(least: float, most: float, whole: bool, sign: int) -> tuple[float, float]:
    """The default range of a column with a direction: it keeps its sign, and a flag stays one."""
    if sign < 0:
        return (0 if least >= 0 else -math.inf), math.inf
    if whole and (least, most) == (0, 1):
        return 0, 1
    return -math.inf, (0 if least < 0 and most <= 0 else math.inf)


def _limits(given: Any, name: Hashable, whole: bool) -> tuple[float, float]:
    ends = list(given) if isinstance(given, tuple | list | np.ndarray) else []
    if len(ends) != 2 or not all(e is None or (isinstance(e, Real) and e == e) for e in ends):
        raise ValueError(
            f"feature_range gives {name!r} the range {given!r}; a range is 'observed' or a pair "
            "(low, high), with None for an open end."
        )
    low, high = -math.inf if ends[0] is None else ends[0], math.inf if ends[1] is None else ends[1]
    low, high = (np.ceil(low), np.floor(high)) if whole else (low, high)
    if low > high or low == math.inf or high == -math.inf:
        kind = "whole number" if whole else "value"
        raise ValueError(
            f"feature_range gives {name!r} the range {given!r}, which holds no {kind}."
        )
    return low, high
