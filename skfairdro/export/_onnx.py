"""A fitted estimator as one ONNX model, from raw columns to the user's labels."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from skfairdro._estimator.base import NetEstimator
from skfairdro._version import __version__
from skfairdro.export._encoding import EncodedNames, encode
from skfairdro.export._graph import ML_DOMAIN, ML_OPSET, OPSET, ROWS, Graph
from skfairdro.export._inputs import METADATA_KEY, Layout
from skfairdro.export._net import logits
from skfairdro.export._votes import class_index, votes
from skfairdro.smoothing import SmoothedClassifier

_IR_VERSION = 10


def to_onnx(model: Any, path: str | os.PathLike[str] | None = None) -> Any:
    """Export a fitted model, with its column encoding and its cut-off, to ONNX.

    Parameters
    ----------
    model : estimator
        A fitted estimator of this package that predicts with a net: a built-in one or your own
        module. A ``SmoothedClassifier`` is exported as its vote, with the noise of ``predict``.
    path : path, optional
        A file to write the model to.

    Returns
    -------
    onnx.ModelProto
        It has one input of shape (rows,) for each column that the net reads, named as the column:
        float64 for numbers and numeric levels, with NaN for a missing value, and text otherwise,
        with ``"<NA>"``. A model that was fitted on an array of numbers has one float64 matrix,
        ``X``. ``sensitive_columns`` are left out. The outputs are ``label`` and ``probabilities``
        (``scores`` under the hinge loss), or for a regressor ``prediction``.

    See Also
    --------
    skfairdro.export.onnx_inputs : Fill those inputs from a table.

    Notes
    -----
    The graph computes in float64, and your own module in its own dtype. Its labels are those of
    ``predict`` on every row whose logit is not within rounding of the cut-off; so is each vote
    of a smoothed model.

    Examples
    --------
    >>> from onnxruntime import InferenceSession
    >>> from skfairdro import ConstrainedNNClassifier, to_onnx
    >>> from skfairdro.datasets import load_acs_income
    >>> from skfairdro.export import onnx_inputs
    >>> acs = load_acs_income("OK")
    >>> model = ConstrainedNNClassifier(random_state=0)
    >>> model = model.fit(acs.data, acs.target, sensitive_features=acs.sensitive["SEX"])
    >>> session = InferenceSession(to_onnx(model).SerializeToString())
    >>> label, probabilities = session.run(None, onnx_inputs(session, acs.data))
    >>> bool((label == model.predict(acs.data)).all())
    True
    """
    graph = Graph()
    model = _predictor(model)
    layout = Layout.of(model.encoder_)
    rows = encode(graph, model.encoder_, layout)
    if is_regressor(model):
        value = logits(graph, model.module_, model.encoder_, rows)
        graph.output("prediction", value, np.float64, [ROWS])
    else:
        _classify(graph, model, rows)
    helper = graph.onnx.helper
    exported = helper.make_model(
        graph.proto(type(model).__name__, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(ML_DOMAIN, ML_OPSET)],
        ir_version=_IR_VERSION,
        producer_name="skfairdro",
        producer_version=__version__,
    )
    helper.set_model_props(exported, {METADATA_KEY: layout.to_json()})
    graph.onnx.checker.check_model(exported)
    if path is not None:
        Path(path).write_bytes(exported.SerializeToString())
    return exported


def _predictor(model: Any) -> Any:
    """The estimator whose net, or vote of a net, gives the predictions of ``model``."""
    if isinstance(model, FrozenEstimator):
        return _predictor(model.estimator)
    if not isinstance(model, NetEstimator):
        advice = (
            "Pass its best_estimator_."
            if hasattr(model, "best_estimator_")
            else "They read raw columns, and need no Pipeline; skl2onnx exports other models."
        )
        raise TypeError(
            f"{type(model).__name__} cannot be exported: to_onnx takes skfairdro's estimators. "
            + advice
        )
    check_is_fitted(model, "encoder_")
    if not isinstance(model, SmoothedClassifier):
        return _predictor(model.estimator_) if hasattr(model, "estimator_") else model
    if not hasattr(model, "module_"):
        base = model.estimator_
        base = base.estimator if isinstance(base, FrozenEstimator) else base
        raise TypeError(
            f"A SmoothedClassifier round {type(base).__name__} cannot be exported: its vote needs "
            "a built-in net, or a torch module passed as module."
        )
    return model


def _classify(graph: Graph, model: Any, rows: EncodedNames) -> None:
    """Give out the labels, and beside them the probabilities or scores."""
    classes, n_classes = _labels(model.classes_), len(model.classes_)
    name, shape = "probabilities", [ROWS, n_classes]
    if isinstance(model, SmoothedClassifier):
        counts = votes(graph, model, rows)
        index = graph.add("ArgMax", counts, axis=1, keepdims=0)
        values = graph.add("Div", counts, np.float64(model.n_samples))
    else:
        scores = logits(graph, model.module_, model.encoder_, rows)
        index = class_index(graph, scores, n_classes, model._cut)
        if hasattr(model, "predict_proba"):
            if n_classes == 2:  # the first class has the logit 0
                scores = graph.add("Pad", graph.add("Unsqueeze", scores, [1]), [0, 1, 0, 0])
            values = graph.add("Softmax", scores, axis=1)
        else:
            name, shape = "scores", [ROWS] if n_classes == 2 else shape
            values = graph.add("Sub", scores, np.float64(model._cut))
    graph.output("label", graph.add("Gather", classes, index), classes.dtype, [ROWS])
    graph.output(name, values, np.float64, shape)  # type: ignore[arg-type]


def _labels(classes: Any) -> Any:
    if classes.dtype.kind in "biuf":
        return classes
    if all(isinstance(label, str) for label in classes.tolist()):
        return np.array(classes.tolist(), dtype=object)
    raise TypeError(
        f"Labels such as {classes[0]!r} cannot be exported: ONNX has numbers, booleans and text. "
        "Convert y and fit again."
    )
