"""A net or a linear model, parted into a first layer that adds up its inputs, and the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F

from skfairdro._data.batch import Batch
from skfairdro._data.containers import as_table
from skfairdro._data.encoder import SCORE_UNIT
from skfairdro._models.forward import concatenate, tensor_options
from skfairdro._models.net import FittedNet
from skfairdro._verify.network.circuit import fold
from skfairdro._verify.network.curves import Curve
from skfairdro._verify.network.stages import Residual, Stage, dense, run
from skfairdro._verify.readers.curves import read_curves_net, read_input
from skfairdro._verify.readers.estimators import net_outputs, read_estimator
from skfairdro._verify.readers.modules import Uncertifiable, read_module
from skfairdro.networks._curves.architecture import Curves


class Term(NamedTuple):
    """What a value adds to a state, up to a constant.

    It is a slope or a curve, which is applied to ``(value - center) / scale``.
    """

    shape: Tensor | Curve
    center: float = 0.0
    scale: float = 1.0


@dataclass(frozen=True)
class Parted:
    """A model as ``stages`` applied to the ``state`` of the rows that it receives.

    ``terms(j)`` are those of column j of such rows, if that is read as a number. An incumbent's
    scores are zero in the state, and ``score_terms`` has the terms of each.
    """

    state: Callable[[Any], Tensor]
    stages: Sequence[Stage]
    terms: Callable[[int], list[Term]]
    score_terms: Sequence[list[Term]] = ()


class _PartedModule(NamedTuple):
    stem: Callable[[Batch], Tensor]
    stages: list[Stage]
    n_outputs: int
    shape: Callable[[int], Tensor | Curve]  # of each numeric input


def part_estimator(model: Any, sample: Any, regression: bool, response: str) -> Parted:
    """Part a model of another library, or a bare module, which accepts the rows ``sample``."""
    parsed = read_estimator(model, sample, regression, response)
    if parsed.reason:
        raise Uncertifiable(parsed.reason)
    n_leading, slope = _leading(parsed.stages, parsed.n_inputs)
    state = partial(parsed.apply, n_stages=n_leading)
    return Parted(state, parsed.stages[n_leading:], lambda j: [Term(slope(j))])


def part_net(net: FittedNet, sample: Any, regression: bool, response: str) -> Parted:
    """Part one of our nets. The state of a correction ends in a place for each score."""
    encoder, n_scores, module = net.encoder, net.encoder.n_scores, _part_module(net)
    where = encoder.locate(as_table(sample))
    inputs = {where[position]: k for k, position in enumerate(encoder.numeric)}

    @torch.no_grad()
    def state(X: Any) -> Tensor:
        table = encoder.transform(X)
        table = replace(table, scores=np.zeros((len(table), n_scores))) if n_scores else table
        states = map(module.stem, map(table.batch, table.chunks()))
        return F.pad(concatenate(states, len(table)), (0, n_scores))

    def shape(k: int) -> Tensor | Curve:
        if isinstance(found := module.shape(k), Curve):
            return replace(found, values=F.pad(found.values, (0, n_scores)))
        return F.pad(found, (0, n_scores))

    def terms(j: int) -> list[Term]:
        k = inputs.get(j)
        return [] if k is None else [Term(shape(k), encoder.center[k], encoder.scale[k])]

    stages, score_terms = module.stages, []
    if n_scores:
        places = torch.eye(state(sample).shape[1], dtype=torch.float64)
        own, scores = places[:, :-n_scores], places[:, -n_scores:]
        stages = [Residual([dense(scores)], [dense(own), *stages])]
        first = encoder.n_numeric_inputs - n_scores
        score_terms = [
            [Term(shape(k), scale=SCORE_UNIT), Term(place)]
            for k, place in enumerate(scores.T, start=first)
        ]
    stages = net_outputs(net, stages, module.n_outputs, regression, response)[0]
    return Parted(state, stages, terms, score_terms)


def _part_module(net: FittedNet) -> _PartedModule:
    architecture = net.architecture
    if type(architecture) is Curves:
        layer, trunk = read_curves_net(net.module)
        stem, shape = partial(_through_stem, layer), partial(read_input, layer)
        return _PartedModule(stem, trunk.stages(), trunk.skip.shape[1], shape)
    n_inputs = architecture.n_inputs(net.encoder)
    stages, n_outputs = read_module(net.module, n_inputs)
    if architecture.built_in:
        stem = partial(_through_stem, net.module.get_submodule("stem"))
        return _PartedModule(stem, stages[1:], n_outputs, _leading(stages[:1], n_inputs)[1])
    if net.incumbent is not None:
        raise Uncertifiable("The correction is a module of the user's own, which is not read.")
    n_leading, slope = _leading(stages, n_inputs)
    return _PartedModule(
        lambda batch: run(stages[:n_leading], batch.dense()), stages[n_leading:], n_outputs, slope
    )


def _through_stem(stem: nn.Module, batch: Batch) -> Tensor:
    numeric = batch.numeric.to(**tensor_options(stem))
    return stem(numeric, batch.codes.to(numeric.device)).flatten(1).cpu().double()


def _leading(stages: Sequence[Stage], n_inputs: int) -> tuple[int, Callable[[int], Tensor]]:
    """How many affine stages come first, and the slope of their outputs in each input."""

    def folded(j: int) -> Any:
        return fold(stages, sparse.coo_array(1.0 * (np.arange(n_inputs)[None] == j)))

    return len(folded(0)[0]), lambda j: folded(j)[1].entry[0]
