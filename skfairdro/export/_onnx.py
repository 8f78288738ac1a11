"""A fitted estimator as one ONNX model, from raw columns to the user's labels."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from skfairdro._models.net import FittedNet
from skfairdro._models.stack import ModelStack, Role, Smoothing
from skfairdro._utils.settings import cpu_by_default
from skfairdro._utils.types import Model
from skfairdro._utils.validation import require
from skfairdro._version import __version__
from skfairdro.export._graph import Graph, classify, encode, regress
from skfairdro.export._inputs import METADATA_KEY, Layout


@cpu_by_default()
def to_onnx(model: Model, path: str | os.PathLike[str] | None = None) -> Any:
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
    outer = ModelStack.of(model).outer.info
    model, net, smoothing = _predictor(model)
    layout = Layout.of(outer.encoder or net.encoder, outer.handle_unknown)
    graph = Graph(type(model).__name__)
    rows = encode(graph, net.encoder, layout)
    if net.classes is None:
        regress(graph, net, rows)
    else:
        classify(graph, net, smoothing, rows, hasattr(model, "predict_proba"))
    exported = graph.model(
        producer_name="skfairdro",
        producer_version=__version__,
        metadata_props={METADATA_KEY: layout.to_json()},
    )
    require("onnx").checker.check_model(exported)
    _try_out(exported)
    if path is not None:
        Path(path).write_bytes(exported.SerializeToString())
    return exported


def _try_out(exported: Any) -> None:
    """Refuse a graph that onnxruntime cannot load, or cannot run on no rows, one or several."""
    runtime = require("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = runtime.InferenceSession(
            exported.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        for n_rows in (0, 1, 3):
            blank = {
                each.name: np.zeros((n_rows, *each.shape[1:]))
                if "double" in each.type
                else np.full(n_rows, "", dtype=object)
                for each in session.get_inputs()
            }
            session.run(None, blank)
    except Exception as error:  # onnxruntime's errors share no base class
        raise ValueError(
            f"module cannot be exported, as onnxruntime does not run its graph: {error} Some "
            "activations exist there in float32 only; if so, convert the module with .float()."
        ) from error


def _predictor(model: Model) -> tuple[Model, FittedNet, Smoothing | None]:
    """The estimator whose net, or vote of a net, gives the predictions of ``model``."""
    stack = ModelStack.of(model)
    decider, piped = stack.decider, isinstance(model, Pipeline)
    if decider.info.role is Role.FOREIGN or decider.steps or decider.searched or piped:
        advice = "They read raw columns, and need no Pipeline; skl2onnx exports other models."
        other = model if stack.outer is decider or decider.steps else decider.model
        raise TypeError(
            f"{type(other).__name__} cannot be exported: to_onnx takes skfairdro's estimators. "
            + ("Pass its best_estimator_." if decider.searched else advice)
        )
    check_is_fitted(decider.model, "encoder_")
    if decider.info.net is None:
        base = stack[stack.index(decider) + 1].model
        raise TypeError(
            f"A SmoothedClassifier around {type(base).__name__} cannot be exported: its vote needs "
            "a built-in net, or a torch module passed as module."
        )
    decider.info.net.refuse_incumbent("to_onnx")
    return decider.model, decider.info.net, decider.info.smoothing
