"""Fitted models as ONNX graphs, which run without Python or torch."""

from skfairdro.export._inputs import onnx_inputs
from skfairdro.export._onnx import to_onnx

__all__ = ["onnx_inputs", "to_onnx"]
