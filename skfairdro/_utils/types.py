"""Short names for the arrays, and the kinds of model, that the whole package passes about."""

from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]


class Model(Protocol):
    """Anything that predicts: one of this package's estimators, or any other."""

    def predict(self, X: Any) -> Any: ...


class Estimator(Model, Protocol):
    """A model with scikit-learn's parameters and ``fit``."""

    def fit(self, X: Any, y: Any, *args: Any, **metadata: Any) -> Self: ...
    def get_params(self, deep: bool = True) -> dict[str, Any]: ...
    def set_params(self, **parameters: Any) -> Self: ...


class Classifier(Model, Protocol):
    """A fitted classifier. It may lack either kind of score."""

    classes_: Array

    def predict_proba(self, X: Any) -> Any: ...
    def decision_function(self, X: Any) -> Any: ...


class LibraryModel(Estimator, Protocol):
    """A fitted model of any library, whose attributes are read by the names that it gives them."""

    def predict(self, X: Any, **options: Any) -> Any: ...
    def __getattr__(self, name: str) -> Any: ...
