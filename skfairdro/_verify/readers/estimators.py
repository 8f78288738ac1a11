"""Linear models and nets of other libraries, as stages that end in one logit a class."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import skorch
import torch
from scipy import sparse
from sklearn import linear_model
from sklearn.base import BaseEstimator
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.svm import LinearSVC, LinearSVR
from sklearn.utils import check_array
from torch import Tensor, nn

from skfairdro._data.containers import densify, slices
from skfairdro._models.modules import concatenate, tensor_options
from skfairdro._verify.model import SKORCH_NETS, OpenedModel, StagedModel, Uncertifiable
from skfairdro._verify.network import stages as st
from skfairdro._verify.network.stages import Affine, Opaque, Stage, dense, fold
from skfairdro._verify.readers.modules import read_module

_LINEAR_NAMES = """ARDRegression BayesianRidge ElasticNet ElasticNetCV GammaRegressor HuberRegressor
    Lars LarsCV Lasso LassoCV LassoLars LassoLarsCV LassoLarsIC LinearRegression LogisticRegression
    LogisticRegressionCV OrthogonalMatchingPursuit OrthogonalMatchingPursuitCV Perceptron
    PassiveAggressiveClassifier PassiveAggressiveRegressor PoissonRegressor QuantileRegressor Ridge
    RidgeCV RidgeClassifier RidgeClassifierCV SGDClassifier SGDRegressor TheilSenRegressor
    TweedieRegressor"""
_LINEAR = {LinearSVC, LinearSVR, LinearDiscriminantAnalysis} | {
    getattr(linear_model, name, None) for name in _LINEAR_NAMES.split()
}
_ACTIVATIONS = {"identity": [], "logistic": [st.SIGMOID], "tanh": [st.TANH], "relu": [st.RELU]}
_LOG = Opaque(lambda x: x.clamp(min=torch.finfo(torch.float32).tiny).log(), math.inf)
_LOGIT = Opaque(lambda x: x.logit(torch.finfo(torch.float32).eps), math.inf)
_CHUNK = 4096


def read_estimator(opened: OpenedModel) -> StagedModel | None:
    """Read a bare module, a skorch net, or a linear model or MLP of scikit-learn."""
    model, regression = opened.decider.model, opened.black_box.regression
    if isinstance(model, nn.Module):
        stages, width, reason = module_stages(model, n_inputs := opened.sample.shape[1])
        return on_matrix(stages if regression else class_logits(stages, width), n_inputs, reason)
    if type(model) in _LINEAR:
        return _linear(model, regression, opened.black_box.response)
    if type(model) in (MLPClassifier, MLPRegressor):
        return _perceptron(model)
    return _skorch(model, opened.sample, regression) if type(model) in SKORCH_NETS else None


def class_logits(stages: Sequence[Stage], width: int) -> list[Stage]:
    """Stages whose ``width`` outputs are logits, ending in ``(0, logit)`` for two classes."""
    stages = list(stages)
    if width > 1 and stages and st.is_log_softmax(stages[-1]):
        stages.pop()  # it shifts a row's logits by one amount
    if width > 2:
        return stages
    return [*stages, dense(_tensor([[0, 1]] if width == 1 else [[0, -1], [0, 1]]))]


def _tensor(values: Any) -> Tensor:
    return torch.from_numpy(np.array(densify(values), dtype=np.float64))


def on_matrix(stages: Sequence[Stage], n_inputs: int, reason: str | None = None) -> StagedModel:
    """A model that takes a matrix of numbers as it is. A sparse one is not made dense."""
    first, rest = fold(stages, sparse.coo_array((1, n_inputs)))
    layer = first[0] if first else None

    def through_first(X: Any) -> Tensor:
        if sparse.issparse(X) and isinstance(layer, Affine) and layer.matrix is not None:
            return st.run(first[1:], _tensor(X @ layer.matrix.numpy()) + layer.bias)
        return st.run(first, _tensor(X))

    def state(X: Any) -> Tensor:
        X = check_array(X, accept_sparse="csr", input_name="X")
        chunks = (X[part] for part in slices(X.shape[0], _CHUNK))
        return concatenate(map(through_first, chunks), X.shape[0])

    return StagedModel(state, n_inputs, first, rest.stages, reason)


def module_stages(module: nn.Module, n_inputs: int) -> tuple[list[Stage], int, str | None]:
    """The stages and width of a module; failing that, the module itself as one, and the reason."""
    try:
        return *read_module(module, n_inputs), None
    except Uncertifiable as refusal:
        reason = str(refusal)
    if any(part.training for part in module.modules()):
        module = copy.deepcopy(module).eval()
    options = tensor_options(module)

    def call(x: Tensor) -> Tensor:
        output = module(x.to(**options, copy=True))
        output = output[0] if isinstance(output, tuple) else output
        return output.to("cpu", torch.float64).reshape(len(x), -1)

    with torch.no_grad():
        width = call(torch.zeros(2, n_inputs)).shape[1]
    return [Opaque(call, math.inf)], width, reason


def _through_exp(stages: Sequence[Stage], model: BaseEstimator) -> StagedModel:
    reason = f"{type(model).__name__} predicts through exp, which has no Lipschitz constant."
    return on_matrix([*stages, Opaque(torch.exp, math.inf)], model.n_features_in_, reason)


def _linear(model: BaseEstimator, regression: bool, response: str) -> StagedModel:
    matrix = torch.atleast_2d(_tensor(model.coef_)).T
    n_inputs, width = matrix.shape
    stages: list[Stage] = [dense(matrix, _tensor(model.intercept_).flatten().expand(width))]
    if regression:
        link = getattr(model, "link", "auto")
        power = {"PoissonRegressor": 1, "GammaRegressor": 2}.get(type(model).__name__, 0)
        if link == "log" or (link == "auto" and getattr(model, "power", power) > 0):
            return _through_exp(stages, model)
        return on_matrix(stages, n_inputs)
    if response == "probability" and hasattr(model, "predict_proba"):
        stages += _probability_link(model, width)
    return on_matrix(class_logits(stages, width), n_inputs)


def _probability_link(model: BaseEstimator, width: int) -> list[Stage]:
    """The stages from a linear classifier's scores to the logits of its ``predict_proba``."""
    if getattr(model, "loss", None) == "modified_huber":
        raise Uncertifiable(
            "SGDClassifier(loss='modified_huber') gives probabilities of exactly 0, so its log "
            "loss has no bound. Use loss='hinge' here, which reads decision_function."
        )
    scheme = getattr(model, "multi_class", "auto")  # a parameter of older logistic regressions
    if width == 1:
        return [dense(_tensor([[2]]))] if scheme == "multinomial" else []
    against_rest = (
        type(model) is linear_model.SGDClassifier
        or scheme == "ovr"
        or getattr(model, "solver", None) == "liblinear"
    )
    return [st.LOG_SIGMOID] if against_rest else []


def _perceptron(model: BaseEstimator) -> StagedModel:
    stages: list[Stage] = []
    for weight, bias in zip(model.coefs_, model.intercepts_, strict=True):
        stages += _ACTIVATIONS[model.activation] if stages else []
        stages.append(dense(_tensor(weight), _tensor(bias)))
    if model.out_activation_ == "exp":
        return _through_exp(stages, model)
    if model.out_activation_ == "logistic" and model.n_outputs_ > 1:
        raise Uncertifiable("MLPClassifier was fitted on several labels a row.")
    if type(model) is MLPClassifier:
        stages = class_logits(stages, model.n_outputs_)
    return on_matrix(stages, len(model.coefs_[0]))


def _skorch(net: skorch.NeuralNet, sample: Any, regression: bool) -> StagedModel:
    net.predict(copy.deepcopy(sample))  # as any prediction does, this sets evaluation mode
    if (
        net.dataset is not skorch.dataset.Dataset
        or net.iterator_valid is not torch.utils.data.DataLoader
        or "collate_fn" in net.get_params_for("iterator_valid")
    ):
        raise Uncertifiable("The skorch net has a dataset or loader of its own.")
    if callable(net.predict_nonlinearity):
        raise Uncertifiable("The skorch net has a predict_nonlinearity of its own.")
    n_inputs = sample.shape[1]
    stages, width, reason = module_stages(net.module_, n_inputs)
    if regression:
        return on_matrix(stages, n_inputs, reason)
    squashes = nn.CrossEntropyLoss if width > 1 else nn.BCEWithLogitsLoss
    criterion = getattr(net, "criterion_", None)
    if not (net.predict_nonlinearity == "auto" and isinstance(criterion, squashes)):
        # The module's own outputs are the probabilities.
        if stages and stages[-1] is (st.SOFTMAX if width > 1 else st.SIGMOID):
            stages.pop()
        elif reason:
            stages.append(_LOG if width > 1 else _LOGIT)
        else:
            raise Uncertifiable(
                "The skorch net takes its module's outputs for probabilities, but the module does "
                "not end in Softmax or Sigmoid. Set criterion=torch.nn.CrossEntropyLoss."
            )
    return on_matrix(class_logits(stages, width), n_inputs, reason)
