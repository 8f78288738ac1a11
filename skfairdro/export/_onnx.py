"""A fitted estimator as one ONNX model, from raw columns to the user's labels."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_is_fitted

from skfairdro._data.containers import as_table, column_names, indexable, take_rows
from skfairdro._data.screening import unscreened
from skfairdro._models.boosters import as_estimator
from skfairdro._models.net import FittedNet
from skfairdro._models.stack import ModelStack, Role
from skfairdro._utils import limits
from skfairdro._utils.settings import cpu_by_default
from skfairdro._utils.text import quietly
from skfairdro._utils.types import Array, Floats, Model
from skfairdro._utils.validation import require
from skfairdro._version import __version__
from skfairdro.export._answers import Answers, Writer
from skfairdro.export._check import Trial
from skfairdro.export._features import Inputs
from skfairdro.export._graph import ROWS, Graph
from skfairdro.export._inputs import METADATA_KEY, Layout
from skfairdro.export._parts import Part, Reader, refuse
from skfairdro.export._probes import Probes, samples

_N_PROBES, _MOST_PROBES, _PROBE_CELLS = 256, 8192, 2**21
_N_VOTED = 16  # probes of a smoothed model


@cpu_by_default()
def to_onnx(model: Model, path: str | os.PathLike[str] | None = None, *, X: Any = None) -> Any:
    """Export a fitted model, from raw columns to labels, as one ONNX graph.

    Parameters
    ----------
    model : estimator
        A fitted estimator of this package, which may be in a Pipeline or a search. Its net may be
        a built-in one or your own module. Its ``estimator`` is exported with it, if that is a tree
        model, a linear one or one of ours. A ``SmoothedClassifier`` is exported as its vote, with
        the noise of ``predict``. Such a tree or linear model is also exported on its own, and so is
        the result of :func:`~skfairdro.model_selection.refit_without`.
    path : path, optional
        A file to write the model to.
    X : DataFrame, array or sparse matrix of shape (n_samples, n_features), optional
        Rows as ``predict`` takes them, in which the graph must give the same labels. They are not
        stored. They are needed where the model does not record the types of its columns, as when
        it is the last step of a Pipeline, or is not of this package.

    Returns
    -------
    onnx.ModelProto
        It has one input of shape (rows,) for each column that the net reads, named as the column:
        float64 for numbers and numeric levels, with NaN for a missing value, and text otherwise,
        with ``"<NA>"``. A model that was fitted on an array of numbers has one float64 matrix,
        ``X``. ``sensitive_columns`` are left out. The outputs are ``label`` and ``probabilities``
        (``scores`` under the hinge loss), or for a regressor ``prediction``. A correction also
        gives ``risk``, its estimator's own answer, as ``predict_risk`` does.

    Raises
    ------
    TypeError
        If an estimator or a step in the model cannot be exported.
    ValueError
        If the graph differs from the model, on ``X`` or on rows that are made up from its levels
        and from both sides of its trees' thresholds. Nothing is written then.

    See Also
    --------
    skfairdro.export.onnx_inputs : Fill those inputs from a table.

    Notes
    -----
    The graph computes in float64, and your own module in its own dtype. Its labels are those of
    ``predict`` on every row whose logit is not within rounding of the cut-off; so is each vote
    of a smoothed model. It fails on infinite numbers, and on the missing cells and unseen levels
    that ``predict`` refuses. That rounding is about 1e-15 of the logit in float64, and 1e-7 for
    XGBoost, a float32 module and a vote. A tree's thresholds are exact. With its own categories,
    XGBoost takes an unseen level for the next one in the alphabet, so the graph refuses it.

    Levels such as intervals, dates and integers from 2**53 up are text, as ``str`` writes them. An
    output that has the name of an input gets a final underscore.

    Your own module goes through ``torch.export``, and so may not branch on values. onnxruntime
    lacks convolutions and some activations in float64, so keep a module with those in float32.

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
    stack = ModelStack.of(model := as_estimator(model))
    ours = next((nested for nested in stack if nested.info.role is not Role.FOREIGN), None)
    if ours is None:
        check_is_fitted(stack.outer.model)
    else:
        check_is_fitted(ours.model, "encoder_")
    require("onnxruntime")
    with unscreened(), quietly():
        exported = _export(model, stack, X)
    if path is not None:
        Path(path).write_bytes(exported.SerializeToString())
    return exported


def _export(model: Model, stack: ModelStack, X: Any) -> Any:
    classes = getattr(stack.decider.model, "classes_", None)
    methods = ["predict_proba", "decision_function"] if classes is not None else ["predict"]
    method = next(name for name in methods if hasattr(model, name))
    if (info := stack.decider.info).smoothing and info.net:
        n_values = info.smoothing.n_samples * info.net.encoder.n_numeric_inputs
        limits.EXPORTED_NOISE.check(n_values, "The model")
    reader = Reader(rows=_sample(model, stack, X))
    part = reader.open(model, classes is None)
    direct = isinstance(part.reading, FittedNet) and not part.opened.decider.steps
    layout = Layout.of(reader, part.opened.stack.outer.info.handle_unknown if direct else "ignore")
    probes = Probes(reader, layout.columns)
    if not direct or part.incumbent is not None:
        limits.EXPORTED_COLUMNS.check(len(layout.columns), "The model")
        probes.learn_refusals(model)

    graph = Graph(type(stack.decider.model).__name__)
    writer = Writer(Inputs(graph, layout), probes, part if direct else None)
    answers = writer.answers(part, method, 0 if classes is None else len(classes))
    _give_out(writer, part, answers, method, classes)
    exported = graph.model(
        producer_name="skfairdro",
        producer_version=__version__,
        metadata_props={METADATA_KEY: layout.to_json()},
    )
    require("onnx").checker.check_model(exported)

    trial = Trial.of(exported, model, part, method)
    if X is not None:
        trial.check(indexable(X), given=True)
    n_rows = min(max([_N_PROBES, *(2 * len(each) for each in writer.edges.values())]), _MOST_PROBES)
    n_rows = _N_VOTED if part.smoothing else min(n_rows, _PROBE_CELLS // reader.rows.shape[1] + 2)
    trial.check(probes.mixed(n_rows, _spread(reader, probes, direct), writer.edges), given=False)
    return exported


def _sample(model: Model, stack: ModelStack, X: Any) -> Any:
    """Two rows with the columns of the fit, which show their container and their dtypes."""
    encoder, net = None if stack.outer.steps else stack.outer.info.encoder, stack.decider.info.net
    plain = net is not None and net.incumbent is None and not stack.decider.steps
    if X is not None:
        table = indexable(X) if sparse.issparse(X) else as_table(X)
        if np.size(model.predict(rows := take_rows(table, [0, -1]))) > 2:
            refuse(model, "It predicts several targets a row. Export a model for each.")
        if encoder is None or (column_names(table) == encoder.names and not plain):
            return rows
    for rows in samples(encoder, net.incumbent if net else None) if encoder else ():
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            model.predict(rows)
            return rows
    raise ValueError(
        f"This {type(model).__name__} does not record the types of all its columns. Pass some rows "
        "as X, with the columns and dtypes of its fit. They are not stored."
    )


def _spread(reader: Reader, probes: Probes, direct: bool) -> Floats:
    """How far the probes of each column of numbers lie from the sample's."""
    spread = np.maximum(np.abs(probes.base) / 2, 1)
    for k, j in enumerate(probes.positions):
        if direct and j in reader.typed and reader.levels[j] is None:
            encoder, index = reader.typed[j]
            spread[k] = 2 * encoder.spread[index]
    return spread


def _give_out(
    writer: Writer, part: Part, answers: Answers, method: str, classes: Array | None
) -> None:
    graph, n_classes = writer.graph, 0 if classes is None else len(classes)

    def shape(method: str) -> list[Any]:
        return [ROWS, n_classes] if method == "predict_proba" or n_classes > 2 else [ROWS]

    if classes is None:
        prediction = writer.inputs.guarded(answers.values, writer.probes.levels)
        graph.output("prediction", prediction, np.float64, [ROWS])
    else:
        index = writer.inputs.guarded(graph.cast(answers.winner, np.float64), writer.probes.levels)
        labels = _labels(classes)
        label = graph.add("Gather", labels, graph.cast(index, np.int64))
        graph.output("label", label, labels.dtype, [ROWS])
        name = "probabilities" if method == "predict_proba" else "scores"
        graph.output(name, answers.values, np.float64, shape(method))
    if isinstance(net := part.reading, FittedNet) and net.incumbent is not None:
        graph.output("risk", answers.risk, np.float64, shape(net.incumbent.for_risk.method))


def _labels(classes: Array) -> Array:
    if classes.dtype.kind in "biuf":
        return classes
    if all(isinstance(label, str) for label in classes.tolist()):
        return np.array(classes.tolist(), dtype=object)
    raise TypeError(
        f"Labels such as {classes[0]!r} cannot be exported: ONNX has numbers, booleans and text. "
        "Convert y and fit again."
    )
