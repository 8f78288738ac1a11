"""What the rest of the package may ask of a module, whoever built it."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from skfairdro._data.batch import Batch
from skfairdro._data.encoder import ColumnEncoder, EncodedTable
from skfairdro._data.summary import warn_of_outliers
from skfairdro._utils.text import some, warn
from skfairdro._utils.types import Floats
from skfairdro._utils.validation import own_method
from skfairdro.networks._tabular import InputLayer, TabularNet

# Gaussian priors: each adds (its value) x (sum of squared weights) / rows to the mean loss.
_LEVEL_PRIOR = 15.0
# More columns give more ways to memorise, so the prior on other weights grows with them.
_PRIOR_PER_COLUMN = 0.3
_MAX_WEIGHT_PRIOR = 5.0
# A linear model has no later layers to scale shrunken weights up again.
_LINEAR_PRIOR = 1.0
_FAR = 30  # standard deviations


class Gradients(Protocol):
    """A net's passes without autograd: one forward pass at a time, and its gradients."""

    def forward(self, batch: Batch) -> Tensor:
        """The logits of ``batch``."""

    def backward(self, batch: Batch, logit_gradient: Tensor) -> None:
        """Set each trainable parameter's ``grad``, given the gradient in the last logits."""


def as_logits(output: Tensor) -> Tensor:
    """A net's output as one logit a row for two classes, or else one a class."""
    if output.ndim == 1 or output.shape[1] > 2:
        return output
    return output[:, 0] if output.shape[1] == 1 else output[:, 1] - output[:, 0]


def is_altered(module: nn.Module) -> bool:
    """Whether hooks or a method set on the instance may make it do more than its type says."""
    hooks = module._forward_hooks or module._forward_pre_hooks  # noqa: SLF001  # no public list
    return bool(hooks) or own_method(module) is not None


class Architecture:
    """The user's module, of which nothing is assumed. ``BuiltIn`` knows more."""

    built_in = False
    reads_sparse = False  # whether a batch's numeric part may be a sparse tensor
    additive_stem = False  # whether its stem gives a sum of one term for each raw column

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def forward(self, batch: Batch) -> Tensor:
        """The logits of ``batch``, shaped as ``as_logits`` gives them."""
        return as_logits(self.module(batch.dense().clone()))  # it may work in place

    def n_inputs(self, encoder: ColumnEncoder) -> int:
        """The width of the module's first argument."""
        return encoder.n_numeric_inputs + encoder.n_levels

    @property
    def linear_layer(self) -> InputLayer | None:
        """The only layer of a built-in linear model."""
        return None

    @property
    def level_weights(self) -> Tensor | None:
        """The parameter that has a row for each level."""
        return None

    def layers(self) -> list[nn.Module]:
        """The parts that the module applies in turn, as far as its type tells."""
        if type(self.module) is not nn.Sequential:
            return [self.module]
        return [layer for part in self.module for layer in Architecture(part).layers()]

    def priors(self, encoder: ColumnEncoder) -> list[tuple[Tensor, Any]]:
        """The weights that are shrunk, each with its prior: a number, or an array like it."""
        return []

    def average_unseen(self, counts: Floats) -> None:
        """Make unseen levels act as average ones, given the weight of the rows with each code."""

    def warn_of_scale(self, table: EncodedTable, resumed: bool) -> None:
        """Name the columns of a table to train on whose scaling hides their values."""

    def gradients(self) -> Gradients | None:
        """Passes that are derived by hand, if there are any for the module as it stands."""
        return None


class BuiltIn(Architecture):
    """A ``TabularNet``. A new architecture implements ``build`` and joins ``ARCHITECTURES``."""

    built_in = True
    module: TabularNet

    @staticmethod
    def build(
        spec: Mapping[str, Any], generator: torch.Generator
    ) -> tuple[nn.Module, nn.Sequential]:
        """The stem and the body, for the sizes that ``build_network`` lists."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        return as_logits(self.module(batch.numeric, batch.codes))

    def n_inputs(self, encoder: ColumnEncoder) -> int:
        return encoder.n_numeric_inputs

    def warn_of_scale(self, table: EncodedTable, resumed: bool) -> None:
        encoder = table.encoder
        names = [encoder.names[j] for j in encoder.numeric]
        if encoder.compact:
            return
        if not resumed:
            use, remedy = "This net divides it by", "use module='curves', which reads ranks"
            return warn_of_outliers(names, encoder.std, encoder.spread, use, remedy)
        rows = np.linspace(0, len(table) - 1, table.rows_at_once(512)).astype(np.intp)
        sizes = table.batch(rows).numeric[:, : len(names)].square().mean(0).sqrt()
        if far := [names[j] for j in np.flatnonzero(sizes > _FAR)]:
            warn(
                f"Column {some(map(repr, far))} lies far outside the scale that the first fit or "
                "chunk fixed, as when it was empty there, and may swamp the others. Start from "
                "rows that are typical of all, or use module='curves'."
            )

    @torch.no_grad()
    def average_unseen(self, counts: Floats) -> None:
        sizes = self.module.spec["level_counts"]
        for weights, count in zip(
            self.level_weights.split(sizes), np.split(counts, np.cumsum(sizes)), strict=False
        ):
            if total := count[1:].sum():
                unseen = np.append(True, count[1:] == 0)
                weights[unseen] = weights.new_tensor(count[1:] / total) @ weights[1:]

    @property
    def linear_layer(self) -> InputLayer | None:
        stem = self.module.stem
        return stem if type(stem) is InputLayer and not self.module.body else None

    @property
    def level_weights(self) -> Tensor:
        return self.module.get_parameter("stem.levels")

    def layers(self) -> list[nn.Module]:
        return [self.module.stem, *self.module.body]

    def priors(self, encoder: ColumnEncoder) -> list[tuple[Tensor, Any]]:
        indicators = np.append(encoder.binary, np.ones(len(encoder.flagged), dtype=bool))
        n_columns = len(encoder.numeric) + len(encoder.categorical)
        level = _LINEAR_PRIOR if self.linear_layer else _LEVEL_PRIOR
        other = (
            min(_PRIOR_PER_COLUMN * n_columns, _MAX_WEIGHT_PRIOR) / self.module.spec["n_outputs"]
        )
        other = min(other, level)
        by_name = {"stem.levels": level, "stem.linear.weight": np.where(indicators, level, other)}
        return [
            (parameter, by_name.get(name, other))
            for name, parameter in self.module.named_parameters()
            if parameter.ndim >= 2 and parameter.numel()
        ]
