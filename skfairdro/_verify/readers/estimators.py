"""Final estimators of known types, rewritten as stages that end in one logit a class."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import skorch
import torch
from scipy import sparse
from scipy.special import logit
from sklearn import linear_model
from sklearn.base import BaseEstimator
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.svm import LinearSVC, LinearSVR
from sklearn.utils import check_array
from torch import Tensor, nn

from skfairdro._data.containers import count_rows, densify
from skfairdro._models.forward import concatenate, tensor_options
from skfairdro._models.info import Role, describe
from skfairdro._models.link import IDENTITY
from skfairdro._models.net import FittedNet
from skfairdro._utils.types import Model
from skfairdro._verify.network import stages as st
from skfairdro._verify.network.stages import Affine, Opaque, Stage, dense
from skfairdro._verify.readers.modules import Uncertifiable, read_module

_LINEAR_NAMES = """ARDRegression BayesianRidge ElasticNet ElasticNetCV GammaRegressor HuberRegressor
    Lars LarsCV Lasso LassoCV LassoLars LassoLarsCV LassoLarsIC LinearRegression LogisticRegression
    LogisticRegressionCV OrthogonalMatchingPursuit OrthogonalMatchingPursuitCV Perceptron
    PassiveAggressiveClassifier PassiveAggressiveRegressor PoissonRegressor QuantileRegressor Ridge
    RidgeCV RidgeClassifier RidgeClassifierCV SGDClassifier SGDRegressor TheilSenRegressor
    TweedieRegressor"""
_LINEAR = {LinearSVC, LinearSVR, LinearDiscriminantAnalysis} | {
    getattr(linear_model, name, None) for name in _LINEAR_NAMES.split()
}
_SKORCH = (
    skorch.NeuralNet,
    skorch.NeuralNetClassifier,
    skorch.NeuralNetBinaryClassifier,
    skorch.NeuralNetRegressor,
)
_ACTIVATIONS = {"identity": [], "logistic": [st.SIGMOID], "tanh": [st.TANH], "relu": [st.RELU]}
_LOG = Opaque(lambda x: x.clamp(min=torch.finfo(torch.float32).tiny).log(), math.inf)
_LOGIT = Opaque(lambda x: x.logit(torch.finfo(torch.float32).eps), math.inf)
_CHUNK = 4096


@dataclass(frozen=True)
class ParsedModel:
    """A model as ``stages``. With a ``reason`` they compute it, but prove nothing.

    ``inputs(X)`` yields the rows in chunks, each with the number of stages already applied.
    """

    stages: Sequence[Stage]
    n_inputs: int
    inputs: Callable[[Any], Iterator[tuple[Tensor, int]]]
    cut: float = 0.0
    reason: str | None = None

    def apply(self, X: Any, n_stages: int | None = None) -> Tensor:
        """The rows of ``X`` after the first ``n_stages`` stages, or after all."""
        with torch.no_grad():
            parts = (st.run(self.stages[first:n_stages], x) for x, first in self.inputs(X))
            return concatenate(parts, count_rows(X, "X"))


def read_estimator(
    model: Model | nn.Module, sample: Any, regression: bool, response: str
) -> ParsedModel:
    """Read a final estimator, which accepts the rows ``sample``."""
    if isinstance(model, nn.Module):
        stages, width, reason = _module_stages(model, sample.shape[1])
        stages = stages if regression else class_logits(stages, width)
        return _on_matrix(stages, sample.shape[1], reason)
    if (info := describe(model)).net is not None and info.role is not Role.SMOOTHING:
        return _our_net(info.net, regression, response)
    if type(model) in _LINEAR:
        return _linear(model, regression, response)
    if type(model) in (MLPClassifier, MLPRegressor):
        return _perceptron(model)
    if type(model) in _SKORCH:
        return _skorch(model, sample, regression)
    raise Uncertifiable(unknown_model(model))


def is_foreign_net(model: object) -> bool:
    """Whether ``read_estimator`` knows the type of this model of another library."""
    known = (*_LINEAR, MLPClassifier, MLPRegressor, *_SKORCH)
    return isinstance(model, nn.Module) or type(model) in known


def unknown_model(model: Model) -> str:
    """The reason that a model of this type gets no upper bound."""
    return (
        f"{type(model).__name__} is not among the models that can be certified, which are known "
        "by their exact type: our nets, linear models, MLPClassifier, MLPRegressor, skorch nets, "
        "and the trees, forests and boosting of scikit-learn, LightGBM and XGBoost."
    )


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


def _on_matrix(stages: Sequence[Stage], n_inputs: int, reason: str | None = None) -> ParsedModel:
    """The reading of a model that takes a matrix of numbers as it is."""
    first = stages[0] if stages and isinstance(stages[0], Affine) else None

    def inputs(X: Any) -> Iterator[tuple[Tensor, int]]:
        X = check_array(X, accept_sparse="csr", input_name="X")
        for start in range(0, X.shape[0], _CHUNK):
            chunk = X[start : start + _CHUNK]
            if sparse.issparse(chunk) and first is not None and first.matrix is not None:
                yield _tensor(chunk @ first.matrix.numpy()) + first.bias, 1
            else:
                yield _tensor(chunk), 0

    return ParsedModel(stages, n_inputs, inputs, reason=reason)


def _module_stages(module: nn.Module, n_inputs: int) -> tuple[list[Stage], int, str | None]:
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


def require_no_incumbent(net: FittedNet) -> None:
    """Refuse to take a net's module for the whole model, if it is only a correction."""
    if net.incumbent is not None:
        raise Uncertifiable(
            f"The model adds a net's correction to the scores of "
            f"{type(net.incumbent.estimator).__name__}, and such a sum cannot be certified."
        )


def _our_net(net: FittedNet, regression: bool, response: str) -> ParsedModel:
    require_no_incumbent(net)
    module, architecture = net.module, net.architecture
    n_inputs = architecture.n_inputs(net.encoder)
    if architecture.built_in:
        (stages, width), reason = read_module(module, n_inputs), None
    else:
        stages, width, reason = _module_stages(module, n_inputs)

    def inputs(X: Any) -> Iterator[tuple[Tensor, int]]:
        table = net.encoder.transform(X)
        for chunk in table.chunks():
            if architecture.built_in:
                batch, stem = table.batch(chunk, **tensor_options(module)), architecture.layers()[0]
                yield stem(batch.numeric, batch.codes).flatten(1).cpu().double(), 1
            else:
                yield table.batch(chunk).dense(), 0

    stages, cut = net_outputs(net, stages, width, regression, response)
    return ParsedModel(stages, n_inputs, inputs, cut, reason)


def net_outputs(
    net: FittedNet, stages: list[Stage], width: int, regression: bool, response: str
) -> tuple[list[Stage], float]:
    """The stages of a net's module, carried on to the outputs of its view; and the cut there."""
    if (link := net.link).power:
        raise Uncertifiable("The regressor predicts through exp, which has no Lipschitz constant.")
    if link != IDENTITY:
        stages = [*stages, dense(_tensor([[link.scale]]), _tensor([link.center]))]
    stages = stages if regression else class_logits(stages, width)
    cut = float(net.cut)
    if cut and response == "margin":  # decision_function is measured from the cut
        return [*stages, dense(_tensor(np.eye(2)), _tensor([0, -cut]))], 0.0
    return stages, cut


def _through_exp(stages: Sequence[Stage], model: BaseEstimator) -> ParsedModel:
    reason = f"{type(model).__name__} predicts through exp, which has no Lipschitz constant."
    return _on_matrix([*stages, Opaque(torch.exp, math.inf)], model.n_features_in_, reason)


def _linear(model: BaseEstimator, regression: bool, response: str) -> ParsedModel:
    matrix = torch.atleast_2d(_tensor(model.coef_)).T
    n_inputs, width = matrix.shape
    stages: list[Stage] = [dense(matrix, _tensor(model.intercept_).flatten().expand(width))]
    if regression:
        link = getattr(model, "link", "auto")
        power = {"PoissonRegressor": 1, "GammaRegressor": 2}.get(type(model).__name__, 0)
        if link == "log" or (link == "auto" and getattr(model, "power", power) > 0):
            return _through_exp(stages, model)
        return _on_matrix(stages, n_inputs)
    if response == "probability" and hasattr(model, "predict_proba"):
        stages += _probability_link(model, width)
    return _on_matrix(class_logits(stages, width), n_inputs)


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


def _perceptron(model: BaseEstimator) -> ParsedModel:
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
    return _on_matrix(stages, len(model.coefs_[0]))


def _skorch(net: skorch.NeuralNet, sample: Any, regression: bool) -> ParsedModel:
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
    stages, width, reason = _module_stages(net.module_, n_inputs)
    if regression:
        return _on_matrix(stages, n_inputs, reason)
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
    parsed = _on_matrix(class_logits(stages, width), n_inputs, reason)
    return replace(parsed, cut=foreign_cut(net))


def foreign_cut(model: object) -> float:
    """The logit above which a known model of another library predicts its second class."""
    return float(logit(getattr(model, "threshold", 0.5))) if type(model) in _SKORCH else 0.0
