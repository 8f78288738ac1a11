"""What the rest of the package may ask of a module, whoever built it."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from skfairdro._data.encoder import Batch, ColumnEncoder, EncodedTable
from skfairdro._data.screening import warn_of_outliers
from skfairdro._utils.norms import Vectors
from skfairdro._utils.text import some, warn
from skfairdro._utils.types import Array, Floats, Indices
from skfairdro._utils.validation import own_method
from skfairdro.networks._tabular import ClippedLayer, InputLayer, TabularNet

# Gaussian priors: each adds (its value) x (sum of squared weights) / rows to the mean loss.
_LEVEL_PRIOR = 15.0
# More columns give more ways to memorise, so the prior on other weights grows with them.
_PRIOR_PER_COLUMN = 0.3
_MAX_WEIGHT_PRIOR = 5.0
# A linear model has no later layers to scale shrunken weights up again.
_LINEAR_PRIOR = 1.0
_FAR = 30  # standard deviations
LEARNING_RATE = 0.005
_LINEAR_RATE = 0.05  # the weights of a single layer have much further to go


class FirstFit(NamedTuple):
    """The rows that a new net is built for, and the monotone sign of each numeric column."""

    table: EncodedTable
    y: Array
    weight: Floats
    n_classes: int  # zero for a regressor
    signs: Indices
    stream: bool
    # For a net that corrects an incumbent: each row's share in some groups, which it must foretell.
    memberships: list[Floats] | None = None
    # Whether some rows are to stay unseen, so that what they foretell by chance must not count.
    cautious: bool = False


class AutoSettings(NamedTuple):
    """What ``"auto"`` means for a net: the batch size, the fewest steps and the peak rate."""

    batch_size: int
    n_steps: int
    learning_rate: float


class Gradients(Protocol):
    """A net's passes without autograd: one forward pass at a time, and its gradients."""

    each_member: Tensor
    """For a net of several members, the logits of each in the last pass."""

    def forward(self, batch: Batch) -> Tensor:
        """The logits of ``batch``."""

    def backward(self, batch: Batch, logit_gradient: Tensor) -> None:
        """Set each trainable parameter's ``grad``, given the gradient in the last logits.

        That gradient may also be in the logits of each member.
        """


def as_logits(output: Vectors) -> Vectors:
    """A net's output as one logit a row for two classes, or else one a class."""
    if output.ndim == 1 or output.shape[1] > 2:
        return output
    return output[:, 0] if output.shape[1] == 1 else output[:, 1] - output[:, 0]


def with_offset(logits: Tensor, batch: Batch) -> Tensor:
    """``logits``, of one net or of each member, plus an incumbent's scores if there are any."""
    return logits if batch.offset is None else logits + batch.offset


def has_global_hooks() -> bool:
    """Whether a forward hook is registered for every module, and so may change any."""
    registry = torch.nn.modules.module
    return bool(registry._global_forward_hooks or registry._global_forward_pre_hooks)  # noqa: SLF001


def is_altered(module: nn.Module) -> bool:
    """Whether hooks or a method set on the instance may make it do more than its type says."""
    hooks = module._forward_hooks or module._forward_pre_hooks  # noqa: SLF001  # no public list
    return bool(hooks) or own_method(module) is not None


class Architecture:
    """The user's module, of which nothing is assumed. ``BuiltIn`` knows more."""

    built_in = False
    reads_sparse = False  # whether a batch's numeric part may be a sparse tensor
    additive_stem = False  # whether its stem gives a sum of one term for each raw column

    may_rescale = False  # whether the untrained net suits any scale of its inputs
    # How many times its weight decay a multiplier of one adds, so that it cannot learn each
    # training row's group by heart.
    decay_under_push = 0.0
    keeps_signs = False  # whether it can be monotone in chosen columns

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def forward(self, batch: Batch) -> Tensor:
        """The logits of ``batch``, shaped as ``as_logits`` gives them."""
        rows = batch.dense()
        if len(rows) == 1:  # a squeeze would leave one row's logits looking like several rows'
            return as_logits(self.module(rows.repeat(2, 1)))[:1]
        return as_logits(self.module(rows.clone()))  # it may work in place

    @property
    def n_members(self) -> int:
        """How many nets, each with a loss of its own, the logits are the mean of."""
        return 1

    def each_member(self, batch: Batch) -> Tensor:
        """The logits of each member, stacked."""
        return self.forward(batch)[None]

    @property
    def monotone(self) -> dict[int, int]:
        """The sign of each numeric column, by its rank among those, in which it is monotone."""
        return {}

    def projection(self) -> Callable[[], None]:
        """A function that restores, after any change of the weights, the signs that they need."""
        return lambda: None

    def auto_settings(self, n_rows: int, n_classes: int, free: bool = True) -> AutoSettings:
        """``free`` is False for a stream, a solver with steps of its own, or a set batch size."""
        # More classes mean finer boundaries, which take more and smaller steps.
        batch_size = 2 ** int(math.log2(max(n_rows / max(n_classes, 2) / 20, 1)))
        rate = LEARNING_RATE if self.linear_layer is None else _LINEAR_RATE
        return AutoSettings(
            min(max(batch_size, 128), 1024), 500 * min(max(n_classes - 1, 1), 20), rate
        )

    def step_sizes(self) -> list[tuple[Tensor, Any]]:
        """Weights that a plain gradient step should move in other units, each with its unit."""
        return []

    @property
    def n_dense_weights(self) -> int | None:
        """How many weights take part in matrix products, if that is known."""
        return None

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

    def priors(self, encoder: ColumnEncoder, restraint: float = 1.0) -> list[tuple[Tensor, Any]]:
        """The weights that are shrunk, each with its prior: a number, or an array like it.

        A net of several members has some that grow with ``restraint``.
        """
        return []

    def average_unseen(self, counts: Floats) -> None:
        """Make unseen levels act as average ones, given the weight of the rows with each code."""

    def adapt_to(self, table: EncodedTable, weight: Floats, resumed: bool) -> None:
        """Prepare to train on ``table``, and name the columns whose scaling hides their values."""

    def gradients(self, table: EncodedTable | None = None) -> Gradients | None:
        """Passes that are derived by hand, if there are any for the module as it stands.

        Give ``table`` if every batch will hold rows of it, unmoved.
        """
        return None


class BuiltIn(Architecture):
    """A ``TabularNet``. A new architecture implements ``build`` and joins ``ARCHITECTURES``."""

    built_in = may_rescale = True
    clips = False  # whether, with hidden layers, it keeps its inputs within the encoder's limits
    module: TabularNet

    @staticmethod
    def encoding(encoder: ColumnEncoder) -> ColumnEncoder:
        """The coding that the net reads, from the standardising one."""
        return encoder

    @staticmethod
    def default_sizes(encoder: ColumnEncoder) -> list[int]:
        """What ``hidden_layer_sizes="auto"`` means."""
        return [64, 32]

    @staticmethod
    def lay_out(fit: FirstFit, sizes: list[int]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """What the rows decide: more entries for the spec, and the values of some buffers."""
        return {}, {}

    @staticmethod
    def build(
        spec: Mapping[str, Any], generator: torch.Generator
    ) -> tuple[nn.Module, nn.Sequential]:
        """The stem and the body, for the sizes that ``build_network`` lists."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        if self.corrects and batch.offset is None:
            raise TypeError("This net corrects the scores of an estimator, and was given none.")
        return with_offset(as_logits(self.module(batch.numeric, batch.codes)), batch)

    @property
    def corrects(self) -> bool:
        """Whether the logits are an incumbent's scores plus the module's output."""
        return bool(self.module.spec.get("corrects"))

    def n_inputs(self, encoder: ColumnEncoder) -> int:
        return encoder.n_numeric_inputs

    def adapt_to(self, table: EncodedTable, weight: Floats, resumed: bool) -> None:
        encoder = table.encoder
        names = [encoder.names[j] for j in encoder.numeric]
        if encoder.compact:
            return
        if not resumed:
            use, remedy = "This net divides it by", "use module='curves', which reads ranks"
            std = (
                encoder.std
                if encoder.limits is None
                else encoder.std * np.isinf(encoder.limits).all(0)
            )
            return warn_of_outliers(names, std, encoder.spread, use, remedy)
        rows = np.linspace(0, len(table) - 1, table.rows_at_once(512)).astype(np.intp)
        given = table.batch(rows, device=self.level_weights.device).numeric
        read = stem.clip(given) if isinstance(stem := self.module.stem, ClippedLayer) else given
        unlike = (read.square().mean(0).sqrt() > _FAR) | ((read != given).double().mean(0) > 0.5)
        if far := [names[j] for j in np.flatnonzero(unlike.cpu()[: len(names)])]:
            warn(
                f"Column {some(map(repr, far))} lies far outside the scale that the first fit or "
                "chunk fixed, as when it was empty there, and may swamp the others. Start from "
                "rows that are typical of all, or use module='curves'."
            )

    @property
    def n_dense_weights(self) -> int:
        return sum(p.numel() for p in self.module.parameters()) - self.level_weights.numel()

    @torch.no_grad()
    def scale_output(self, factor: float, offset: float) -> None:
        """Make the net return ``factor`` times its output plus ``offset``."""
        for name, parameter in self.own_layers()[-1].named_parameters():
            parameter.mul_(factor).add_(offset if name.endswith("bias") else 0)

    def start_at_zero(self) -> None:
        """Make a new net return zero for every row, in a way that it can learn from."""
        self.scale_output(0.0, 0.0)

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
        if self.corrects:
            raise TypeError("This net corrects the scores of an estimator, which are in no layer.")
        return self.own_layers()

    def own_layers(self) -> list[nn.Module]:
        """The module's layers, which give only the correction if it ``corrects``."""
        return [self.module.stem, *self.module.body]

    def priors(self, encoder: ColumnEncoder, restraint: float = 1.0) -> list[tuple[Tensor, Any]]:
        indicators = np.append(
            encoder.binary, np.repeat([True, False], [len(encoder.flagged), encoder.n_scores])
        )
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
