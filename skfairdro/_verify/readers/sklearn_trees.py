"""scikit-learn's trees, forests and both kinds of gradient boosting."""

from typing import Any

import numpy as np
from scipy.special import logit
from sklearn import ensemble, tree
from sklearn.base import is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor

from skfairdro._data.containers import as_table, column_names
from skfairdro._models.stack import overridden
from skfairdro._utils.types import Floats, LibraryModel
from skfairdro._verify.trees.ensemble import (
    DOUBLE,
    Ensemble,
    Mean,
    Share,
    Shares,
    Tree,
    TreeLink,
    as_matrix,
    before_rounding,
    check_size,
    class_link,
    is_exactly,
    reject,
    set_bits,
)

_TREES = (
    tree.DecisionTreeClassifier,
    tree.DecisionTreeRegressor,
    tree.ExtraTreeClassifier,
    tree.ExtraTreeRegressor,
)
_FORESTS = (
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
)
_BOOSTING = ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor
_HISTOGRAMS = ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor
_NODE_FIELDS = """value count feature_idx num_threshold missing_go_to_left left right gain depth
    is_leaf bin_threshold is_categorical bitset_idx"""


def read_sklearn(model: LibraryModel, sample: Any, probability: bool) -> Ensemble | None:
    if is_exactly(model, *_TREES, *_FORESTS):
        return _forest(model, getattr(model, "estimators_", [model]))
    if is_exactly(model, *_BOOSTING):
        return _boosting(model, probability)
    if not is_exactly(model, *_HISTOGRAMS):
        return None
    try:
        return _histograms(model, sample, probability)
    except (AttributeError, TypeError, KeyError) as error:
        reject(model, f"keeps its trees in a form that is not known ({error}).")


def _structures(model: LibraryModel, members: list[LibraryModel], n_copies: int = 1) -> list[Any]:
    if any(type(member) not in _TREES or overridden(member) for member in members):
        reject(model, "has a member that is not one of scikit-learn's own trees.")
    check_size(model, n_copies * sum(member.tree_.node_count for member in members))
    return [member.tree_ for member in members]


def _tree(nodes: Any, value: Floats, channel: int) -> Tree:
    """scikit-learn rounds the rows to float32, and compares them with float64 thresholds."""
    threshold, missing_left = before_rounding(nodes.threshold), nodes.missing_go_to_left > 0
    left, right = nodes.children_left, nodes.children_right
    return Tree(left, right, nodes.feature, threshold, missing_left, value, channel)


def _forest(model: LibraryModel, members: list[LibraryModel]) -> Ensemble:
    if model.n_outputs_ > 1:
        reject(model, "was fitted on several targets a row.")
    width = model.n_classes_ if is_classifier(model) else 1
    if is_classifier(model) and width == 1:
        reject(model, "was fitted on one class.")
    columns = [1] if width == 2 else range(width)
    structures = _structures(model, members, len(columns))
    trees = [
        _tree(nodes, nodes.value[:, 0, column] / len(members), channel)
        for nodes in structures
        for channel, column in enumerate(columns)
    ]
    link = Shares() if width > 2 else TreeLink()
    if width == 2:
        gap = max(np.abs(nodes.value.sum(axis=2) - 1).max() for nodes in structures)
        link = Share(gap=gap + (len(members) + 4) * DOUBLE)
    return Ensemble(trees, link, np.zeros(len(columns)), as_matrix)


def _boosting(model: LibraryModel, probability: bool) -> Ensemble:
    width = model.estimators_.shape[1]
    if not isinstance(model.loss, str):
        reject(model, "has a loss of its own.")
    halved = model.loss == "exponential"  # its sums are half the logits
    scale = 2 if halved and probability else 1
    trees = [
        _tree(nodes, nodes.value[:, 0, 0] * model.learning_rate * scale, index % width)
        for index, nodes in enumerate(_structures(model, model.estimators_.ravel()))
    ]
    offset = _start(model, width) * (scale / 2 if halved else 1)
    if not is_classifier(model):
        return Ensemble(trees, TreeLink(), offset, as_matrix)
    return Ensemble(trees, class_link(width, probability), offset, as_matrix, error=256 * DOUBLE)


def _start(model: LibraryModel, width: int) -> Floats:
    """The constant that boosting starts from: a prediction, or logits."""
    init, row = model.init_, np.zeros((1, model.n_features_in_))
    if isinstance(init, str):
        return np.zeros(width)
    dummy = type(init) in (DummyClassifier, DummyRegressor) and not overridden(init)
    if not dummy or init.strategy == "stratified":
        reject(model, f"starts from a {type(init).__name__}, given as init, and not a constant.")
    if not is_classifier(model):
        return init.predict(row).astype(np.float64)
    shares = init.predict_proba(row)[0].clip(DOUBLE, 1 - DOUBLE)
    return logit(shares[1:]) if width == 1 else np.log(shares) - np.log(shares).mean()


def _histograms(model: LibraryModel, sample: Any, probability: bool) -> Ensemble:
    """These trees are private, so all that is read of them is checked."""
    rounds, offset = model._predictors, np.ravel(model._baseline_prediction)  # noqa: SLF001
    if not isinstance(model.loss, str):
        reject(model, "has a loss of its own.")
    names = column_names(as_table(sample))
    if isinstance(names[0], str) and names != list(getattr(model, "feature_names_in_", names)):
        reject(model, "gets other columns than in its fit, or gets them in another order.")
    declared = (
        np.zeros(len(names), bool) if model.is_categorical_ is None else model.is_categorical_
    )
    order = np.argsort(~declared, kind="stable")  # it puts the categorical columns first
    trees = []
    for channel, predictor in (pair for each in rounds for pair in enumerate(each)):
        nodes, sets = predictor.nodes, predictor.raw_left_cat_bitsets
        inner, feature = nodes["is_leaf"] == 0, order[nodes["feature_idx"]]
        usual = set(nodes.dtype.names) == set(_NODE_FIELDS.split()) and sets.dtype == np.uint32
        if not usual or (declared[feature] != nodes["is_categorical"])[inner].any():
            reject(model, "keeps its trees in a form that is not known.")
        coded = np.flatnonzero(inner & declared[feature]).tolist()
        trees.append(
            Tree(
                left=np.where(inner, nodes["left"].astype(np.intp), -1),
                right=nodes["right"].astype(np.intp),
                feature=feature,
                threshold=nodes["num_threshold"],
                missing_left=nodes["missing_go_to_left"] > 0,
                value=nodes["value"],
                channel=channel,
                categories={node: set_bits(sets[nodes["bitset_idx"][node]]) for node in coded},
            )
        )
    prepare = model._preprocess_X  # noqa: SLF001
    link = Mean() if model.loss in ("poisson", "gamma") else TreeLink()
    link = class_link(len(offset), probability) if is_classifier(model) else link
    back, steps = np.argsort(order), model._preprocessor  # noqa: SLF001
    known = steps.named_transformers_["encoder"].categories_ if declared.any() else []
    levels = dict(zip(np.flatnonzero(declared).tolist(), known, strict=True))

    def encode(inputs: Any) -> Floats:
        return as_matrix(prepare(inputs, reset=False))[:, back]

    return Ensemble(trees, link, offset, encode, levels=levels)
