"""Reading a fitted model: by its exact type, and never from a list of children.

A reader gives None for a model of another kind, and raises ``Uncertifiable`` for one of its own
kind that it cannot read. A new reader joins ``READERS``, or for trees ``TREE_READERS``.
"""

from collections.abc import Callable
from typing import Any

from skfairdro._utils.types import LibraryModel
from skfairdro._verify.model import OpenedModel, StagedModel, Uncertifiable
from skfairdro._verify.readers.estimators import read_estimator
from skfairdro._verify.readers.lightgbm import read_lightgbm
from skfairdro._verify.readers.nets import read_net
from skfairdro._verify.readers.sklearn_trees import read_sklearn
from skfairdro._verify.readers.xgboost import read_xgboost
from skfairdro._verify.trees.ensemble import Ensemble

Reading = StagedModel | Ensemble

TREE_READERS = [read_sklearn, read_lightgbm, read_xgboost]


def read_ensemble(model: LibraryModel, sample: Any, probability: bool) -> Ensemble | None:
    """``sample`` holds rows of the model's inputs. Without ``probability``, margins are read."""
    return next(filter(None, (read(model, sample, probability) for read in TREE_READERS)), None)


def _read_trees(opened: OpenedModel) -> Ensemble | None:
    probability = opened.black_box.method == "predict_proba"
    return read_ensemble(opened.decider.model, opened.sample, probability)


READERS: list[Callable[[OpenedModel], Reading | None]] = [read_net, read_estimator, _read_trees]


def read_model(opened: OpenedModel, positions: list[int]) -> Reading:
    """The final estimator, if the numeric columns at ``positions`` reach it by affine steps."""
    if opened.decider.doubt is not None:
        raise Uncertifiable(opened.decider.doubt)
    if blocked := [why for j in positions if (why := opened.traced.blocked.get(j))]:
        raise Uncertifiable(blocked[0])
    for read in READERS:
        if (reading := read(opened)) is not None:
            return reading
    raise Uncertifiable(
        f"{opened.name} is not among the models that can be certified, which are known "
        "by their exact type: our nets, linear models, MLPClassifier, MLPRegressor, skorch nets, "
        "and the trees, forests and boosting of scikit-learn, LightGBM and XGBoost."
    )
