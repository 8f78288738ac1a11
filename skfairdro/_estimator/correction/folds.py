"""The folds over which an estimator is cross-fitted."""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import KFold, StratifiedKFold

from skfairdro._utils.types import Indices
from skfairdro._utils.validation import Rule, integer

CV = integer(2) | Rule(
    "a splitter, or a list of (train, test) positions",
    lambda cv: isinstance(cv, list | tuple) or hasattr(cv, "get_n_splits"),
)


def split_folds(
    cv: Any, X: Any, y: NDArray[Any], classes: NDArray[Any] | None, seed: int
) -> tuple[list[Indices], Indices]:
    """The training rows of each fold, and for each row the one fold that is to score it."""
    if isinstance(cv, Integral):
        cv = (KFold if classes is None else StratifiedKFold)(cv, shuffle=True, random_state=seed)
    splits = cv if isinstance(cv, list | tuple) else list(cv.split(X, y))
    trains, tests = ([np.asarray(split[side], np.intp) for split in splits] for side in (0, 1))
    scored = np.concatenate([np.zeros(0, np.intp), *tests])
    covers = np.array_equal(np.sort(scored), np.arange(len(y)))
    if not covers or any(np.isin(test, train).any() for train, test in splits):
        raise ValueError(
            f"cv must put each of the {len(y):,} training rows in exactly one test part, and in no "
            "training part of the same split, as KFold does."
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
