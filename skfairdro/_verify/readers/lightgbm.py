"""LightGBM's estimators, from the text in which it saves a model."""

import sys
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit

from skfairdro._data.containers import container_of, indexable
from skfairdro._utils.types import Floats, LibraryModel
from skfairdro._verify.trees.ensemble import (
    Ensemble,
    Mean,
    Tree,
    TreeLink,
    as_matrix,
    categorical_columns,
    class_link,
    is_exactly,
    reject,
    set_bits,
)

_ZERO = float(np.float32(1e-35))  # LightGBM reads all that is no larger than this as 0
_DOUBLES = float, object  # the arrays that it does not round to float32
_MEANS = dict.fromkeys(
    ["regression", "regression_l1", "huber", "fair", "quantile", "mape"], TreeLink()
)
_MEANS |= dict.fromkeys(["poisson", "gamma", "tweedie"], Mean())
_MEANS |= {"cross_entropy": Mean(function=expit)}
# The bits of a node's decision type.
_CATEGORICAL, _DEFAULT_LEFT, _ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 2, 4, 8


def read_lightgbm(model: LibraryModel, sample: Any, probability: bool) -> Ensemble | None:
    library: Any = sys.modules.get("lightgbm")
    if library is None or not is_exactly(model, library.LGBMClassifier, library.LGBMRegressor):
        return None
    text = model.booster_.model_to_string().partition("\nend of trees")[0]
    header, *blocks = map(_fields, text.split("\nTree="))
    if model.get_params().get("pred_early_stop"):
        reject(model, "has pred_early_stop, so it sums only some of its trees for some rows.")
    if any(block.get("is_linear", "0") != "0" for block in blocks):
        reject(model, "has linear_tree, so its leaves are not constant.")
    width = int(header["num_tree_per_iteration"])
    link, scale = _link(model, header, type(model) is library.LGBMClassifier, probability)
    if "average_output" in header and (probability or type(model) is library.LGBMRegressor):
        scale /= len(blocks) // width
    # Rows from Arrow and from sparse matrices other than CSC keep their tiny values.
    snaps = container_of(sample) in ("array", "pandas") or isinstance(sample, sparse.csc_matrix)
    trees = [_tree(block, scale, index % width, snaps) for index, block in enumerate(blocks)]
    blanked, fitted = _blanked(model, blocks), model.booster_.pandas_categorical
    # LightGBM matches the categorical columns, in order, with those of its fit.
    coded = categorical_columns(model, sample)
    categories = dict.fromkeys(coded) if fitted is None else dict(zip(coded, fitted, strict=False))

    def encode(inputs: Any) -> Floats:
        matrix = as_matrix(inputs, categories)
        if container_of(inputs) in ("array", "sparse") and indexable(inputs).dtype not in _DOUBLES:
            matrix = matrix.astype(np.float32).astype(np.float64)
        matrix[:, blanked] = np.where(abs(matrix[:, blanked]) <= _ZERO, np.nan, matrix[:, blanked])
        return matrix

    blank = (-_ZERO, _ZERO) if blanked else None
    return Ensemble(trees, link, np.zeros(width), encode, blank=blank, levels=categories)


def _fields(text: str) -> dict[str, str]:
    return {key: value for key, _, value in (line.partition("=") for line in text.split("\n"))}


def _array(block: dict[str, str], key: str, dtype: type = np.int64) -> Any:
    return np.array(block.get(key, "").split(), dtype=dtype)


def _link(
    model: LibraryModel, header: dict[str, str], classifier: bool, probability: bool
) -> tuple[TreeLink, float]:
    """The link, and the factor by which it multiplies the sums first."""
    if callable(model.objective_):
        reject(model, "has an objective of its own.")
    name, *options = header.get("objective", "custom").split()
    if classifier and name in ("binary", "cross_entropy", "multiclass"):
        slope = dict(option.split(":") for option in options).get("sigmoid", 1)
        width = int(header["num_tree_per_iteration"])
        if model.n_classes_ != max(width, 2) or width == 2:
            reject(model, f"has the objective {name!r} for {model.n_classes_} classes.")
        return class_link(width, probability), float(slope) if probability else 1.0
    if classifier or name not in _MEANS or options:
        reject(model, f"has the objective {' '.join([name, *options])!r}, which cannot be read.")
    return _MEANS[name], 1.0


def _tree(block: dict[str, str], scale: float, channel: int, snaps: bool) -> Tree:
    """The leaves follow the inner nodes. With ``snaps``, a tiny value is compared as 0."""
    kind, threshold = _array(block, "decision_type"), _array(block, "threshold", float)
    value = _array(block, "leaf_value", float) * scale
    left, right = (_array(block, side) for side in ("left_child", "right_child"))
    left, right = (np.where(child < 0, len(kind) + ~child, child) for child in (left, right))
    ends, words = _array(block, "cat_boundaries"), _array(block, "cat_threshold")
    coded = kind & _CATEGORICAL > 0
    sets = zip(np.flatnonzero(coded).tolist(), threshold[coded].astype(np.intp), strict=True)
    categories = {node: set_bits(words[ends[at] : ends[at + 1]]) for node, at in sets}
    has_default = kind & (_ZERO_IS_MISSING | _NAN_IS_MISSING) > 0  # or else NaN is read as 0
    missing_left = np.where(has_default, kind & _DEFAULT_LEFT > 0, threshold >= 0) & ~coded
    around_zero = np.where(threshold < 0, np.nextafter(-_ZERO, -1), _ZERO)
    threshold = np.where(snaps & (abs(threshold) <= _ZERO), around_zero, threshold)
    inner = left, right, _array(block, "split_feature"), threshold, missing_left
    filler = np.full(len(value), -1)
    left, right, feature, threshold, missing_left = (
        np.append(part, filler.astype(part.dtype)) for part in inner
    )
    value = np.append(np.zeros(len(kind)), value)
    return Tree(left, right, feature, threshold, missing_left, value, channel, categories)


def _blanked(model: LibraryModel, blocks: list[dict[str, str]]) -> list[int]:
    """The features in which 0 stands for a missing value."""
    kind, feature = (
        np.concatenate([_array(block, key) for block in blocks])
        for key in ("decision_type", "split_feature")
    )
    blanks = kind & (_ZERO_IS_MISSING | _CATEGORICAL) == _ZERO_IS_MISSING
    if np.isin(feature[~blanks], feature[blanks]).any():
        reject(model, "has zero_as_missing in some of its trees and not in others.")
    return np.unique(feature[blanks]).tolist()
