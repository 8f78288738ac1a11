"""A model's own answers, asked for through its public methods."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import skorch
import torch
from numpy.typing import NDArray
from scipy.special import softmax
from torch import nn

from skfairdro._data.screening import unscreened
from skfairdro._models.forward import tensor_options
from skfairdro._models.predictions import decide
from skfairdro._models.probe import check_class_scores, require_row_wise, telling_rows
from skfairdro._utils.settings import full_precision
from skfairdro._utils.types import Floats, Indices


@dataclass(frozen=True)
class BlackBox:
    """The scores and decisions of ``model``, whatever it is. ``final`` is its last step."""

    model: Any  # a model, or a bare torch module
    final: object
    regression: bool
    response: str

    @property
    def method(self) -> str:
        """The name of the method that gives the scores."""
        if isinstance(self.model, nn.Module):
            return "forward"
        names = ["predict_proba", "decision_function"][
            :: 1 if self.response == "probability" else -1
        ]
        offered = [name for name in names if hasattr(self.model, name) and not self.regression]
        return [*offered, "predict"][0]

    def scores(self, X: Any) -> Floats:
        """One logit a class, ``(0, logit)`` for two classes; for regression, the predictions.

        Probabilities are clipped as ``sklearn.metrics.log_loss`` clips them.
        """
        if self.method == "predict" and not self.regression:
            return np.eye(len(self.model.classes_))[self.predictions(X)]
        values = self._call(self.method, X)
        values = values.reshape(len(values), -1)
        check_class_scores(self.model, self.method, values)
        if self.method == "predict_proba":
            floor = np.finfo(np.result_type(values, np.float32)).eps
            values = np.column_stack([1 - values, values]) if values.shape[1] == 1 else values
            values = np.log(values.astype(np.float64).clip(floor))
        values = values.astype(np.float64)
        if self.regression or values.shape[1] > 2:
            return values
        lead = values[:, 0] if values.shape[1] == 1 else values[:, 1] - values[:, 0]
        return np.column_stack([np.zeros(len(lead)), lead])

    def predictions(self, X: Any) -> Indices:
        """The position of each row's predicted label among the model's classes."""
        if self.method == "forward" or type(self.final) is skorch.NeuralNet:
            return decide(self.scores(X), 0.0)
        labels = self._call("predict", X).ravel()
        if isinstance(self.final, skorch.NeuralNet) and labels.dtype.kind in "iu":
            return labels.astype(np.intp)  # skorch predicts positions
        return pd.Index(self.model.classes_).get_indexer(labels)

    def agrees(self, X: Any, other: Any, tolerance: float) -> bool:
        """Whether two ways to write some rows get the same probabilities or predictions."""
        first, second = self.scores(X), self.scores(other)
        if not self.regression:
            first, second = softmax(first, axis=1), softmax(second, axis=1)
        size = np.abs(first).mean() if self.regression else 1
        return bool(np.allclose(first, second, tolerance, tolerance * size, equal_nan=True))

    def check_row_wise(self, rows_at: Callable[[Indices], Any], n_rows: int) -> None:
        """Refuse a model that is not a function of one row: an attack would keep its luck."""

        def answer(rows: Indices) -> Floats:
            scores = self.scores(rows_at(rows))
            if self.regression:
                return scores
            return np.column_stack([self.predictions(rows_at(rows)), softmax(scores, axis=1)])

        require_row_wise(answer, n_rows, "estimator", telling_rows(rows_at(np.arange(n_rows))))

    @full_precision()
    def _call(self, method: str, X: Any) -> NDArray[Any]:
        if method != "forward":
            with unscreened():
                return np.asarray(
                    getattr(self.model, method)(copy.deepcopy(X))
                )  # it may work in place
        module = self.model
        if any(part.training for part in module.modules()):
            module = copy.deepcopy(module).eval()
        with torch.no_grad():
            rows = torch.tensor(np.asarray(X, dtype=np.float64), **tensor_options(module))
            return module(rows).cpu().numpy()
