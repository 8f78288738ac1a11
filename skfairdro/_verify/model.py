"""What a reader is given, and the form in which it gives back a net or a linear model."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import skorch
import torch
from scipy import sparse
from scipy.special import logit
from torch import Tensor

from skfairdro._data.columns import has_single
from skfairdro._data.containers import as_table, count_rows, take_rows
from skfairdro._data.encoder import Batch
from skfairdro._models.modules import tensor_options
from skfairdro._models.net import FittedNet
from skfairdro._models.paths import ColumnPaths
from skfairdro._models.probe import BlackBox
from skfairdro._models.stack import ModelStack
from skfairdro._utils.types import Floats, Indices
from skfairdro._verify.network.curves import Curve
from skfairdro._verify.network.stages import Stage

SKORCH_NETS = (
    skorch.NeuralNet,
    skorch.NeuralNetClassifier,
    skorch.NeuralNetBinaryClassifier,
    skorch.NeuralNetRegressor,
)


class Uncertifiable(ValueError):
    """No upper bound can be proved for a model; the message says why."""


class Feeds(NamedTuple):
    """A raw unit of each of ``columns`` changes one of ``inputs`` by one of ``factors``."""

    columns: Indices
    inputs: Indices
    factors: Floats


class OpenedModel:
    """A fitted model, or a bare torch module, with its Pipelines and wrappers opened on rows ``X``.

    Its outputs are those of ``BlackBox.scores``. With ``response="margin"`` they come from
    ``decision_function``, where that differs from the logits of ``predict_proba``.
    """

    def __init__(self, model: object, X: Any, regression: bool, response: str) -> None:
        self.X, self.stack = X, ModelStack.of(model)
        self.decider = self.stack.decider
        self.black_box = BlackBox(model, self.decider.model, regression, response)
        self.name = type(self.decider.model).__name__
        self.net = self.stack.deciding_net
        self.first_rows = take_rows(X, np.arange(min(2, count_rows(X, "X"))))

    def received(self, X: Any) -> Any:
        """Rows as the final estimator gets them."""
        # A step may work in place.
        return self.decider.inputs(copy.deepcopy(X)) if self.decider.steps else X

    @cached_property
    def sample(self) -> Any:
        """A few rows on which to try the final estimator."""
        return self.received(self.first_rows)

    @cached_property
    def n_outputs(self) -> int:
        return self.black_box.scores(self.first_rows).shape[1]

    @cached_property
    def cut(self) -> float:
        """With two classes, the second is predicted where its output leads by more than this."""
        if type(self.decider.model) in SKORCH_NETS:
            return float(logit(getattr(self.decider.model, "threshold", 0.5)))
        from_cut = self.black_box.method == "decision_function"
        return 0.0 if self.net is None or self.decider.doubt or from_cut else float(self.net.cut)

    @cached_property
    def single(self) -> bool:
        """Whether some weights are not float64, or the code of others gets float32 rows."""
        modules = (nested.module for nested in self.stack if nested.module is not None)
        if any(tensor_options(module)["dtype"] != torch.float64 for module in modules):
            return True
        decider = self.decider
        if any(getattr(weights, "dtype", None) == np.float32 for weights in decider.coefficients):
            return True
        return (bool(decider.steps) or decider.info.net is None) and has_single(self.X)

    @cached_property
    def traced(self) -> ColumnPaths:
        return ColumnPaths.trace(self.stack, self.X)

    def feeds(self, positions: Sequence[int]) -> Feeds:
        """The numeric inputs of the final estimator that the columns at ``positions`` move."""
        paths, net = self.traced.paths, self.net
        if net is not None and net.incumbent is not None:  # the tracing stops before a correction
            before = ColumnPaths.through(self.decider.steps, self.X)
            where, paths = net.encoder.locate(as_table(self.sample)), {}
            for k, j in enumerate(net.encoder.numeric):
                source, factor = before.paths.get(where[j], (-1, 0.0))
                paths[k] = source, factor / net.encoder.scale[k]
        column = {position: index for index, position in enumerate(positions)}
        found = [
            (column[j], k, factor) for k, (j, factor) in paths.items() if j in column and factor
        ]
        columns, inputs, factors = np.array(found).reshape(-1, 3).T
        return Feeds(columns.astype(np.intp), inputs.astype(np.intp), factors)


@dataclass(frozen=True)
class StagedModel:
    """A model as a *state*, which is a sum of one term for each input, and then ``stages``.

    ``state`` takes rows as the final estimator gets them. A numeric input's term is its ``curve``,
    or where that is None, a straight line with the slope of the affine stages ``first``. With
    ``limits``, each term is such a line of the input clipped to its own lowest and highest value,
    which may be infinite. With a ``reason`` the stages compute the model, but prove nothing.

    Only a ``net`` of ours has curves or limits. If it corrects an incumbent, the last inputs are
    that one's scores, which count as zero in ``state``; and the last entries of the state are
    the scores too.
    """

    state: Callable[[Any], Tensor]
    n_inputs: int
    first: Sequence[Stage]
    stages: Sequence[Stage]
    reason: str | None = None
    net: FittedNet | None = None
    curve: Callable[[int], Curve | None] = lambda _: None
    limits: Tensor | None = None

    def inputs(self, X: Any, which: Indices) -> sparse.csr_array:
        """Some of the net's numeric inputs, for rows as it gets them."""
        assert self.net is not None
        parts = (batch.numeric[:, which].numpy() for batch in batches(self.net, X))
        return sparse.vstack(list(map(sparse.csr_array, parts)), format="csr")


def batches(net: FittedNet, X: Any) -> Iterator[Batch]:
    """The encoded rows in chunks, with zeros for any scores of an incumbent."""
    table = net.encoder.transform(X)
    if n_scores := net.encoder.n_scores:
        table = replace(table, scores=np.zeros((len(table), n_scores)))
    return map(table.batch, table.chunks())
