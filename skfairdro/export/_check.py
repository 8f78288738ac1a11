"""The trial of an exported graph against the model's own answers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from skfairdro._data.containers import count_rows, slices, take_rows
from skfairdro._utils.text import count_of_rows
from skfairdro._utils.types import Floats, Mask, Model
from skfairdro._utils.validation import require
from skfairdro.export._inputs import onnx_inputs
from skfairdro.export._parts import Part

_ROWS_AT_ONCE = 8192
_DOUBLE, _SINGLE = 1e-7, 5e-4  # how far the outputs may be off, as a share of their size


@dataclass(frozen=True, eq=False)
class Trial:
    """A ``session`` on the graph of ``model``, which gives the scores of ``method``."""

    session: Any
    model: Model
    part: Part
    method: str

    @classmethod
    def of(cls, exported: Any, model: Model, part: Part, method: str) -> "Trial":
        """Refuse a graph that onnxruntime cannot load, or cannot run on no rows."""
        runtime = require("onnxruntime")
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        try:
            session = runtime.InferenceSession(
                exported.SerializeToString(), options, ["CPUExecutionProvider"]
            )
            none = {
                each.name: np.zeros(
                    (0, *each.shape[1:]), float if "double" in each.type else object
                )
                for each in session.get_inputs()
            }
            session.run(None, none)
        except Exception as error:  # onnxruntime's errors share no base class
            raise _does_not_run(error) from error
        return cls(session, model, part, method)

    def check(self, X: Any, given: bool) -> None:
        """Refuse a graph that answers otherwise for the rows ``X``.

        One made-up row may get another label within rounding of the cut-off, and no ``given`` one.
        Several show that a whole leaf lies there.
        """
        n_rows = count_rows(X, "X")
        parts = (take_rows(X, np.arange(n_rows)[at]) for at in slices(n_rows, _ROWS_AT_ONCE))
        wrong, rounded = np.hstack([self._differences(rows) for rows in parts])
        name = type(self.model).__name__
        if wrong.any():
            rows = "the rows of X" if given else "the rows that were made up to try it"
            raise ValueError(
                f"The ONNX graph of {name} differs from the model in {wrong.sum():,} of {rows}, so "
                "it is not exported. The usual causes are a step or a model that was changed after "
                "its fit, and missing text that is written in two ways, such as None and NaN."
            )
        if given and rounded.any():
            raise ValueError(
                f"The ONNX graph of {name} gives another label than predict in "
                f"{count_of_rows(rounded.sum())} of X, whose scores are within rounding of the "
                "cut-off, so it is not exported. To accept that, leave those rows out of X. The "
                f"first is at position {rounded.argmax()}."
            )
        if rounded.sum() > 1:
            raise ValueError(
                f"The cut-off of {name} is within rounding of a score that many rows share, and "
                "the ONNX graph gives them another label, so it is not exported. Move the cut-off "
                "a little, to lie between two scores."
            )

    def _differences(self, X: Any) -> Mask:
        """The rows whose answers differ by more than rounding, and those whose labels differ."""
        expected = [getattr(self.model, self.method)(X)]
        if (inner := self.part.incumbent) is not None:
            incumbent = self.part.reading.incumbent.for_risk  # type: ignore[union-attr]
            expected.append(incumbent.outputs(inner.given(X)))
        feed = onnx_inputs(self.session, X)
        try:
            found = self.session.run(None, feed)
        except Exception as error:
            raise _does_not_run(error) from error
        tolerance = _SINGLE if self.part.single else _DOUBLE
        differs = near = np.zeros(len(expected[0]), bool)
        if self.method != "predict":
            differs = found.pop(0) != self.model.predict(X)
            near = self._leads(expected[0]) <= tolerance * (1 + np.abs(expected[0]).max())
        wrong = differs & ~near
        for ours, theirs in zip(found, expected, strict=True):
            size = np.abs(theirs).max(initial=0, where=np.isfinite(theirs))
            size = size if self.method == "predict" else max(size, 1)
            close = np.isclose(ours, theirs, 0, tolerance * size, equal_nan=True)
            wrong |= ~close.reshape(len(close), -1).all(axis=1)
        return np.array([wrong, differs])

    def _leads(self, scores: Floats) -> Floats:
        """How far each row is from another label."""
        if scores.ndim == 1:
            return np.abs(scores)
        if scores.shape[1] == 2:
            return np.abs(scores[:, 1] - expit(self.part.cut))
        return np.diff(np.sort(scores)[:, -2:]).ravel()


def _does_not_run(error: Exception) -> ValueError:
    return ValueError(
        f"The model cannot be exported, as onnxruntime does not run its graph: {error} Some "
        "activations exist there in float32 only; if so, convert the module with .float()."
    )
