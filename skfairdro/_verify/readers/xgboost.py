"""XGBoost's estimators, from the JSON in which it saves a model."""

import itertools
import json
import sys
from bisect import bisect_left
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit

from skfairdro._utils.types import Floats, LibraryModel
from skfairdro._verify.trees.ensemble import (
    ABSENT,
    SINGLE,
    Ensemble,
    Mean,
    Tree,
    TreeLink,
    as_matrix,
    before_rounding,
    categorical_columns,
    class_link,
    is_exactly,
    reject,
)

_KINDS = "XGBClassifier", "XGBRFClassifier", "XGBRegressor", "XGBRFRegressor"
_ERRORS = "squared", "squaredlog", "pseudohuber", "absolute", "quantile"
_MEANS = {f"reg:{name}error": TreeLink(SINGLE) for name in _ERRORS}
_MEANS |= dict.fromkeys(["count:poisson", "reg:gamma", "reg:tweedie"], Mean(SINGLE))
_MEANS |= dict.fromkeys(["reg:logistic", "binary:logistic"], Mean(SINGLE, expit))


def read_xgboost(model: LibraryModel, sample: Any, probability: bool) -> Ensemble | None:
    library = sys.modules.get("xgboost")
    if library is None or not is_exactly(model, *(getattr(library, kind) for kind in _KINDS)):
        return None
    learner = json.loads(model.get_booster().save_raw("json"))["learner"]
    booster, shape = learner["gradient_booster"], learner["learner_model_param"]
    # Later releases save dart as a gbtree with weights.
    name = "dart" if booster.get("model", {}).get("weight_drop") else booster["name"]
    if name != "gbtree":
        reject(model, f"has the booster {name!r}, and only 'gbtree' can be read.")
    saved, width = booster["model"], max(1, int(shape["num_class"]))
    if int(shape["num_target"]) > 1:
        reject(model, "predicts several targets a row.")
    if any(int(each["tree_param"]["size_leaf_vector"]) > 1 for each in saved["trees"]):
        reject(model, "has multi_strategy='multi_output_tree', whose leaves cannot be read.")
    link, rounds = _link(model, learner["objective"]["name"], width), saved["iteration_indptr"]
    if len(rounds) < 2:
        reject(model, "has no trees.")
    used = rounds[int(learner["attributes"].get("best_iteration", -2)) + 1]
    trees = list(map(_tree, saved["trees"][:used], saved["tree_info"]))
    categories = _categories(model, sample, saved.get("cats", {}).get("enc"))
    coded = sorted({tree.feature[node] for tree in trees for node in tree.categories})
    missing = np.float32(model.missing)
    if not np.isnan(missing) and (categories or (sparse.issparse(sample) and missing != 0)):
        reject(model, f"has missing={model.missing!r} beside categories or sparse rows. Use NaN.")

    @np.errstate(over="ignore")
    def encode(inputs: Any) -> Floats:
        matrix = as_matrix(inputs, categories, absent=np.nan)
        for j, known in categories.items():
            if known is not None:
                matrix[:, j] = _codes(inputs.iloc[:, j], known)
        rounded = matrix.astype(np.float32)
        matrix[:, coded] = np.floor(rounded[:, coded])
        matrix[rounded == missing] = np.nan
        return matrix

    blank = ABSENT if sparse.issparse(sample) else None
    if not np.isnan(missing):
        below, last = before_rounding(np.array([np.nextafter(missing, -np.inf), missing]))
        blank = np.nextafter(below, np.inf), last
    offset, error = _start(model, sample, trees[: rounds[1]], width)
    return Ensemble(trees, link, offset, encode, error, blank, categories)


def _codes(column: Any, known: list[Any]) -> Floats:
    """XGBoost takes a level that it has not seen for the next in sorted order, or else raises."""
    order = sorted(range(len(known)), key=known.__getitem__)
    places = [bisect_left(order, level, key=known.__getitem__) for level in column.cat.categories]
    return np.append(order, np.nan)[[*places, -1]][column.cat.codes]


def _link(model: LibraryModel, objective: str, width: int) -> TreeLink:
    if callable(model.objective):
        reject(model, "has an objective of its own.")
    if not hasattr(model, "predict_proba"):
        if objective in _MEANS:
            return _MEANS[objective]
    elif objective in ("binary:logistic", "reg:logistic", "multi:softprob", "multi:softmax"):
        if model.n_classes_ != max(width, 2) or width == 2:
            reject(model, f"has the objective {objective!r} for {model.n_classes_} classes.")
        return class_link(width, True, SINGLE)
    reject(model, f"has the objective {objective!r}, which cannot be read.")


def _tree(saved: dict[str, Any], channel: int) -> Tree:
    """XGBoost goes left below a float32 threshold, and right for a category that is listed."""
    left, right = np.array(saved["left_children"]), np.array(saved["right_children"])
    conditions = np.array(saved["split_conditions"], dtype=np.float32)  # a leaf's is its value
    lists = (saved[f"categories_{key}"] for key in ("nodes", "segments", "sizes"))
    categories = {
        node: np.array(saved["categories"][start : start + size], dtype=np.intp)
        for node, start, size in zip(*lists, strict=True)
        if left[node] >= 0
    }
    coded = (np.array(saved["split_type"]) > 0) & (left >= 0)
    return Tree(
        left=np.where(coded, right, left),
        right=np.where(coded, left, right),
        feature=np.array(saved["split_indices"]),
        threshold=before_rounding(np.nextafter(conditions, -np.inf)),
        missing_left=(np.array(saved["default_left"]) > 0) != coded,
        value=conditions.astype(np.float64),
        channel=channel,
        categories=categories,
    )


def _start(model: LibraryModel, sample: Any, first: list[Tree], width: int) -> tuple[Floats, float]:
    """The base margins, and their error: a row's margins after one round, less its leaves.

    What the saved base score means depends on the objective and on the version.
    """
    margins = model.predict(sample, output_margin=True, iteration_range=(0, 1))[0]
    reading = {"missing": model.missing, "feature_types": model.feature_types}
    rows = sys.modules["xgboost"].DMatrix(sample, enable_categorical=True, **reading)
    reached = model.get_booster().predict(rows, pred_leaf=True, iteration_range=(0, 1))
    leaves = np.ravel(reached[0]).astype(np.intp)
    values = np.array([tree.value[leaf] for tree, leaf in zip(first, leaves, strict=True)])
    offset = margins - np.bincount([tree.channel for tree in first], values, width)
    return offset, (len(first) // width + 1) * SINGLE * (abs(offset).max() + abs(values).sum())


def _categories(model: LibraryModel, sample: Any, encodings: list[Any] | None) -> dict[int, Any]:
    """Since version 3.1 the model keeps the categories of its fit. Before, it read the codes."""
    own = categorical_columns(model, sample)
    if not encodings:
        return dict.fromkeys(own)
    fitted = {}
    for j in own:
        values, offsets = encodings[j]["values"], encodings[j].get("offsets")
        if offsets is None:
            fitted[j] = values
        elif all(0 <= octet < 128 for octet in values):
            fitted[j] = [bytes(values[a:b]).decode() for a, b in itertools.pairwise(offsets)]
        else:
            reject(model, "has category names that are not ASCII, and does not save them in full.")
    return fitted
