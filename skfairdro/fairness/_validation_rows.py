"""The rows that a user sets aside for ``confidence``, and the checks that they can serve."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from skfairdro._data.containers import check_aligned, densify
from skfairdro._data.encoder import EncodedTable
from skfairdro._data.groups.arguments import GroupData
from skfairdro._data.groups.membership import own_names
from skfairdro._estimator.correction.parameters import FitParameters, is_table
from skfairdro._utils.refusals import refuse
from skfairdro._utils.text import some
from skfairdro._utils.types import Floats
from skfairdro.fairness._task import FairnessTask

_FAR = 4  # times the range of a column
_MOST_COLUMNS = 256
_FEWEST_RARER = 10


class ValidationRows(NamedTuple):
    """The arguments of ``fit`` that end in ``_val``."""

    X_val: Any = None
    y_val: Any = None
    sensitive_features_val: Any = None
    control_features_val: Any = None

    @property
    def data(self) -> GroupData:
        return GroupData(self.sensitive_features_val, self.control_features_val)

    def check(self, confidence: float | None, task: FairnessTask) -> None:
        """Refuse arguments that do not go with each other, or with the training ``task``."""
        if not (given := [name for name, value in self._asdict().items() if value is not None]):
            return
        if confidence is None:
            raise ValueError(
                f"{given[0]} is for the rows that confidence tests, and has no other use. Set "
                f"confidence, or leave it out. For estimator, write estimator__{given[0]}."
            )
        if self.X_val is None:
            raise ValueError(f"{given[0]} was given without X_val, the rows that it describes.")
        if task.people is not None:
            refuse("confidence", "groups and X_val together")
        check_aligned(**self._asdict())
        if not task.groups.names:
            raise ValueError("X_val tests a gap, and the training rows have no sensitive_features.")
        needed = {
            "sensitive_features": task.request.sensitive_columns is None,
            "control_features": task.groups.n_controls > 0 and not task.groups.estimated,
        }
        for name, used in needed.items():
            if used != (f"{name}_val" in given) and not task.groups.estimated:
                raise ValueError(f"With X_val, pass {name}_val exactly when {name} is passed.")
        if self.y_val is None and (named := [c.name for c, _ in task.bounds if c.needs_labels]):
            raise ValueError(f"{named[0]} needs the labels of X_val. Pass y_val.")

    @staticmethod
    def matched(held: FairnessTask, train: FairnessTask) -> FairnessTask:
        """``held``, if it has the attributes and all the groups of the training rows."""
        both = [[each.groups.names for each in task.comparisons] for task in (train, held)]
        named = [own_names(sum(names, ())) for names in both]
        if len(both[0]) != len(both[1]) or (all(named) and named[0] != named[1]):
            raise ValueError(
                f"The groups of X_val come from the columns {named[1]}, and those of the training "
                f"rows from {named[0]}. Pass the same attributes for both."
            )
        for then, now in zip(train.comparisons, held.comparisons, strict=True):
            found, titled = (
                set(now.groups.labels),
                zip(then.groups.titles, then.groups.labels, strict=True),
            )
            if absent := [title for title, label in titled if label not in found]:
                raise ValueError(
                    f"X_val has no row in the group {some(absent, '; ')}, so it cannot test the "
                    "bound. Check that sensitive_features_val is coded as in training."
                )
        return held


def check_not_repeated(train: Floats, held: Floats) -> None:
    """Refuse the rows of ``X_val``, given as checksums, if they are largely those of ``X``."""
    if _repeats(train, held):
        raise ValueError(
            "X_val repeats rows of X, so a test on it would not hold for new rows. Pass rows that "
            "were kept out of training."
        )


def check_kept_from(parameters: FitParameters, tested: EncodedTable, labels: Any) -> None:
    """Refuse to give an estimator's fit, as for early stopping, rows that a test may use.

    Where a Pipeline's steps have changed those rows, they are known only by their ``labels``.
    """
    for name, value in parameters.arrays():
        if is_table(value):
            try:
                shared = _repeats(tested.checksums(), tested.encoder.transform(value).checksums())
            except (TypeError, ValueError):  # it has other columns
                continue
        else:
            shared = _are_among(value, labels, getattr(tested, "X", None))
        if shared:
            raise ValueError(
                f"{name} repeats rows that confidence may test, so the estimator would be tuned on "
                "its own test. Give it rows that are in neither X nor X_val."
            )


def _are_among(values: Any, labels: Any, X: Any) -> bool:
    """Whether ``values`` are the ``labels`` of some rows of X: its first, or those of an index."""
    if labels is None or np.ndim(values) != 1 or len(values) > len(labels):
        return False
    found, choices = np.asarray(values, object), [np.arange(len(values))]
    if isinstance(values, pd.Series) and isinstance(X, pd.DataFrame) and X.index.is_unique:
        choices.append(X.index.get_indexer(values.index))
    # A short run, or one of nearly all one label, may agree by chance.
    counts = pd.Series(found).value_counts()
    telling = len(found) == len(labels) or len(found) - counts.max() >= _FEWEST_RARER
    return telling and any(rows.min() >= 0 and (labels[rows] == found).all() for rows in choices)


def _repeats(train: Floats, held: Floats) -> bool:
    """Whether some rows, given as checksums, are largely copies of others.

    Rows of few columns repeat by chance. By Good and Turing's estimate, a new row equals one that
    training had just once about as often as a training row has exactly one twin.
    """
    train, held = train.round(9), held.round(9)
    values, counts = np.unique(train, return_counts=True)
    found = np.isin(held, values[counts == 1]).sum()
    expected = len(held) * (2 * (counts == 2).sum() + 1) / len(train)
    # Twice the estimate leaves room for a population that has shifted.
    copied = found > 2 * expected + 5 * np.sqrt(expected)
    same = np.sort(train), train[: len(held)], train[-len(held) :]
    in_step = any(map(np.array_equal, same, (np.sort(held), held, held))) and len(values) > 1
    return bool(copied or in_step)


def check_prepared_alike(train: EncodedTable, held: EncodedTable) -> None:
    """Refuse held-out rows that have skipped a step, as they do in a Pipeline.

    They may come from a later time or another place, which moves a column or two, and not far.
    """
    then, now = (_some_cells(each.values) for each in (train, held))
    low, high = then.min(), then.max()
    varied = ((then > low) & (then < high)).any() & (now.count() > 0)
    beyond = np.maximum(low - now, now - high)

    def mostly(cells: pd.DataFrame) -> pd.Series:
        return varied & (cells.sum() > now.count() / 2)

    # A scaler leaves its mark on the rows that it was fitted on.
    standard = (then.mean().abs() < 1e-4) & ((then.std(ddof=0) - 1).abs() < 1e-4)
    scaled = varied & (standard | ((low == 0) & (high == 1)) | (then.median() == 0) & (low < 0))
    ratio = now.std() / then.std()
    unlike = (now.mean() - then.mean()).abs() > 1.5 * then.std()
    unlike |= (now.count() >= 100) & standard & ((ratio > 3) | (ratio < 1 / 3))
    later = ((now.min() - high).abs() <= (high - low) / 10) & (ratio < 1.5)  # as a clock goes on
    varied, scaled = varied & ~later, scaled & ~later
    off = mostly(beyond > 0) | (scaled & unlike)
    far = mostly(beyond > _FAR * (high - low))
    if far.any() or 2 * off.sum() > varied.sum() or 2 * (off & scaled).sum() > scaled.sum():
        names = [repr(train.encoder.names[train.encoder.numeric[j]]) for j in off.index[off]]
        raise ValueError(
            f"X_val is on another scale than X in column {some(names)}, so a test on it would say "
            "nothing of the rows that predict gets. A Pipeline does not transform X_val unless "
            "transform_input names it. Pass the Pipeline as estimator, or prepare both alike."
        )


def _some_cells(values: Any) -> pd.DataFrame:
    """The first columns. Of a sparse table, which a scaler does not centre, some rows will do."""
    step = values.shape[0] // 20_000 + 1 if sparse.issparse(values) else 1
    return pd.DataFrame(densify(values[::step, :_MOST_COLUMNS]))
