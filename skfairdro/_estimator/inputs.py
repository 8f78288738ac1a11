"""What a fit starts from: its rows, their coding, and the signs of ``monotonic_cst``."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.containers import as_table, positions_of, take_rows
from skfairdro._data.encoder import ColumnEncoder, EncodedTable
from skfairdro._data.outliers import with_limits, with_units
from skfairdro._estimator.correction.fitting import Correction, unread_columns
from skfairdro._estimator.correction.signs import correction_signs
from skfairdro._models.incumbent import Incumbent, ScoredTable
from skfairdro._training.extras import TrainingExtras
from skfairdro._utils.refusals import refuse
from skfairdro._utils.types import Array, Floats, Indices
from skfairdro._utils.validation import NONE, instance
from skfairdro.networks._build import ARCHITECTURES

MONOTONIC_CST = NONE | instance(
    (Mapping, pd.Series, list, tuple, np.ndarray), "a dict of signs by column, or an array of them"
)


@dataclass(frozen=True, eq=False)
class FitInputs:
    """The rows that a net is started or resumed on, and what is asked of it beside its sizes.

    With a ``correction``, ``X`` is in the user's own container. The net reads none of the
    ``withheld`` columns. ``name`` is that of a built-in net, or None for the user's module.
    """

    X: Any
    y: Array
    weight: Floats
    extras: TrainingExtras
    withheld: Sequence[int] = ()
    stream: bool = False
    correction: Correction | None = None
    monotonic_cst: Any = None

    def first_table(
        self, name: str | None, sizes: list[int] | None, categorical_features: Any
    ) -> EncodedTable:
        """``X`` under a new coding, for a net with hidden layers of these or the default sizes."""
        X, weight = as_table(self.X), self.weight
        counted = X if weight.all() else take_rows(X, np.flatnonzero(weight))
        unread = unread_columns(X, self.withheld, self.correction)
        encoder = ColumnEncoder.fit(
            counted, categorical_features, name is not None, self.withheld, self.stream, unread
        )
        encoder = encoder if weight.all() else encoder.having_seen(X)
        table = encoder.transform(X)
        if name is None:
            return table
        if self.extras.needs_units:
            table = with_units(table, weight)
        if ARCHITECTURES[name].clips and sizes != []:
            table = with_limits(table, self.y, weight)
        encoder = ARCHITECTURES[name].encoding(table.encoder)
        return replace(table, encoder=self.extras.rescale(encoder))

    def around(self, table: ScoredTable, name: str | None) -> tuple["FitInputs", Incumbent]:
        """The same with the signs that a correction to ``table`` keeps, and its incumbent.

        ``name`` is that of the net, if the user chose one.
        """
        given = _signs_by_position(self.monotonic_cst, table.encoder)
        asked = {j: int(given[j]) for j in np.flatnonzero(given).tolist()}
        signs = correction_signs(table, None if self.monotonic_cst is None else asked)
        if signs and name and not ARCHITECTURES[name].keeps_signs:
            refuse("a monotone estimator", "this module", f"module={name!r}")
        kept = [signs[j].direction if j in signs else 0 for j in range(len(given))]
        bases = {j: sign.basis for j, sign in signs.items() if sign.basis}
        incumbent = replace(table.scorers[0], bases=bases)
        return replace(self, monotonic_cst=kept if signs else None), incumbent

    def signs(self, name: str | None, encoder: ColumnEncoder, n_classes: int) -> Indices:
        """The sign that ``monotonic_cst`` gives each numeric column, if the net can keep it."""
        signs = _signs_by_position(self.monotonic_cst, encoder)
        if signs.any() and not (name and ARCHITECTURES[name].keeps_signs):
            refuse("monotonic_cst", "this module", f"module={name!r}" if name else "your own")
        if signs.any() and n_classes > 2:
            refuse("monotonic_cst", "more than two classes")
        for position in encoder.categorical:
            if signs[position]:
                raise ValueError(
                    f"monotonic_cst names {encoder.names[position]!r}, which is categorical and "
                    "has no order. Code its levels as numbers in their order, or leave it out."
                )
        return signs[encoder.numeric]


def changed_since_fit(what: str) -> ValueError:
    """The error for a fit that cannot continue the last one."""
    return ValueError(
        f"{what} has changed since the fit that this one continues. Fit once with "
        "warm_start=False to start afresh."
    )


def _signs_by_position(given: Any, encoder: ColumnEncoder) -> Indices:
    signs = np.zeros(len(encoder.names), dtype=np.intp)
    if given is None:
        return signs
    if isinstance(given, Mapping | pd.Series):
        pairs = [
            (positions_of([c], encoder.names, "monotonic_cst")[0], s) for c, s in given.items()
        ]
    elif np.shape(np.array(given, dtype=object)) == signs.shape:
        pairs = list(enumerate(np.array(given, dtype=object)))
    else:
        raise ValueError(
            f"monotonic_cst needs a sign for each of the {len(signs)} columns of X, sensitive ones "
            f"included, and has the shape {np.shape(np.array(given, dtype=object))}. A dict by "
            "column name is easier."
        )
    for position, sign in pairs:
        if not np.isscalar(sign) or sign not in (-1, 0, 1):
            raise ValueError(
                f"monotonic_cst gives {encoder.names[position]!r} the sign {sign!r}; a sign is "
                "1 (increasing), -1 (decreasing) or 0 (free)."
            )
        signs[position] = sign
    return signs
