"""A fitted net as ONNX operators, through torch's exporter."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skfairdro._data.batch import Batch
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._models.forward import tensor_options
from skfairdro._models.net import FittedNet
from skfairdro._utils.optional import require
from skfairdro._utils.settings import shared
from skfairdro.export._encoding import EncodedNames
from skfairdro.export._graph import OPSET, Graph
from skfairdro.networks._build import architecture_of


class _Logits(nn.Module):
    """From encoded rows in float64 to logits in float64, through the module's own dtype."""

    def __init__(self, module: nn.Module, n_levels: int) -> None:
        super().__init__()
        self.module = copy.deepcopy(module).cpu().eval()
        self.n_levels, self.dtype = n_levels, tensor_options(module)["dtype"]
        self.architecture = architecture_of(self.module)

    def forward(self, numeric: Tensor | None = None, codes: Tensor | None = None) -> Tensor:
        n_rows = next(part for part in (numeric, codes) if part is not None).shape[0]
        numeric = torch.zeros((n_rows, 0)) if numeric is None else numeric
        codes = torch.zeros((n_rows, 0), dtype=torch.int64) if codes is None else codes
        batch = Batch(numeric.to(self.dtype), codes, self.n_levels, np.arange(0))
        return self.architecture.forward(batch).double()


def logits(graph: Graph, net: FittedNet, rows: EncodedNames) -> str:
    """Apply ``net`` to encoded rows: one logit a row, or one a class."""
    operands = {"numeric": rows.numeric, "codes": rows.codes}
    given = {name: value for name, value in operands.items() if value is not None}
    return graph.include(_translate(net.module, net.encoder, list(given)), given)


def _translate(module: nn.Module, encoder: ColumnEncoder, parts: list[str]) -> Any:
    require("onnxscript")
    example = {
        "numeric": torch.zeros((7, encoder.n_numeric_inputs), dtype=torch.float64),
        "codes": torch.zeros((7, len(encoder.categorical)), dtype=torch.int64),
    }
    net = _Logits(module, encoder.n_levels).eval()
    try:
        with _quietly():
            captured = _capture(net, {part: example[part] for part in parts})
            program = torch.onnx.export(
                captured, input_names=parts, opset_version=OPSET, dynamo=True, verbose=False
            )
    except Exception as error:  # torch's exporters share no narrower base class
        raise ValueError(
            f"module ({type(module).__name__}) cannot be exported to ONNX. Branches on the values "
            "or the number of rows, and operators that ONNX lacks, are the usual causes; torch's "
            "error is chained to this one."
        ) from error
    return program.model_proto.graph  # type: ignore[union-attr]


def _capture(net: nn.Module, example: dict[str, Tensor]) -> Any:
    """``net`` as a graph for any number of rows.

    Left to itself, the ONNX exporter may settle for the branch or the size that the example has.
    """
    rows = torch.export.Dim("rows")
    shapes = {name: {0: rows} for name in example}
    try:
        return torch.export.export(net, (), example, dynamic_shapes=shapes, strict=False)
    except RuntimeError:  # the strict mode is slower, but can follow len(x)
        return torch.export.export(net, (), example, dynamic_shapes=shapes, strict=True)


@shared
@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the exporter's notes about torch's own internals and about torchvision."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)
