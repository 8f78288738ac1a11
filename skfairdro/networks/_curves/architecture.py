"""The curves net, as the rest of the package sees it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from skfairdro._data.encoder import Batch, ColumnEncoder, EncodedTable
from skfairdro._utils.text import some, warn
from skfairdro._utils.types import Floats
from skfairdro.networks._architecture import (
    AutoSettings,
    BuiltIn,
    FirstFit,
    is_altered,
    with_offset,
)
from skfairdro.networks._curves.backprop import CurvesBackprop
from skfairdro.networks._curves.knots import CLIP, MOST_CURVED
from skfairdro.networks._curves.layers import SKIP_GAIN, CurveLayer, Limits, Members, sign_limits
from skfairdro.networks._curves.layout import knots_by_column, lay_out, sample_rows

_N_MEMBERS = 4
_LARGER_BATCHES_FROM = 3000, 16_000, 120_000, 500_000  # rows
_WIDE = 512  # numeric columns, past which none has knots
_VERY_WIDE = 2048  # inputs, past which the first layer is most of the work
# The priors, each the factor on some squared weights over the rows.
_WEIGHT = 0.3
_SKIPPING_LINE = 0.015
_INCREMENT = 4.0
_LEVEL_OR_SPIKE = 8.0
_LEAST_VARIANCE = 1e-3


class Curves(BuiltIn):
    """A ``CurveLayer`` under ``Members``; without hidden layers, an additive model."""

    reads_sparse = additive_stem = keeps_signs = True
    may_rescale = False

    @staticmethod
    def encoding(encoder: ColumnEncoder) -> ColumnEncoder:
        """Distances from the median in typical distances, which no outlier can change."""
        return replace(
            encoder,
            center=np.where(encoder.binary, 0.0, encoder.median),
            scale=np.where(encoder.binary | (encoder.spread == 0), 1.0, encoder.spread),
            compact=encoder.compact or len(encoder.numeric) > _WIDE,
        )

    @staticmethod
    def default_sizes(encoder: ColumnEncoder) -> list[int]:
        """With one logit the first layer is then 48 or 112 wide, which suits the look-ups.

        A correction has less to learn, and is 32 wide.
        """
        if encoder.n_scores:
            return [7, 8]
        return [11, 12] if encoder.n_numeric_inputs > _VERY_WIDE else [27, 24]

    @staticmethod
    def lay_out(fit: FirstFit, sizes: list[int]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """An additive model has no spikes, so that its scorecard has few ranges."""
        return lay_out(fit, spikes_allowed=bool(sizes))

    @staticmethod
    @torch.no_grad()
    def build(
        spec: Mapping[str, Any], generator: torch.Generator
    ) -> tuple[nn.Module, nn.Sequential]:
        sizes, n_outputs = spec["hidden_layer_sizes"], spec["n_outputs"]
        members = Members(_N_MEMBERS, [*sizes, n_outputs], generator) if sizes else None
        n_hidden = members.n_hidden if members else 0
        stem = CurveLayer(spec, n_hidden + n_outputs * (_N_MEMBERS if sizes else 1), generator)
        stem.linear.weight[n_hidden:] = stem.linear.bias[n_hidden:] = 0
        (members.biases[-1] if members else stem.linear.bias).fill_(spec["base_score"])
        if spec["monotone"]:  # a weight of the wrong sign starts with the right one
            for weights, low, high in sign_limits(stem, members, spec):
                weights.copy_(weights.clamp(low, high) + (-weights).clamp(low, high))
        return stem, nn.Sequential(*([members] if members else []))

    @property
    def stem(self) -> CurveLayer:
        return cast(CurveLayer, self.module.stem)

    @property
    def members(self) -> Members | None:
        return cast(Members, self.module.body[0]) if self.module.body else None

    @property
    def n_members(self) -> int:
        return self.members.n_members if self.members else 1

    @property
    def n_dense_weights(self) -> int:
        return sum(p.numel() for p in self.module.body.parameters())

    @property
    def monotone(self) -> dict[int, int]:
        return dict(self.module.spec["monotone"])

    @property
    def decay_under_push(self) -> float:  # type: ignore[override]
        """It would keep a monotone correction from cancelling more than half of its incumbent."""
        return 0.0 if self.corrects and self.monotone else 15.0

    def bends(self, encoder: ColumnEncoder, column: int) -> Floats:
        """The raw values at which a numeric column's curve may bend, without their rounding."""
        stem = self.stem
        points = stem.knots.new_tensor([-CLIP, CLIP]) if stem.wide else stem.knots[column]
        if column in (spiked := stem.spiked.tolist()):
            rank = spiked.index(column)
            spikes, reach = stem.spikes[rank], stem.half_widths[rank]
            points = torch.cat([points, spikes - reach, spikes, spikes + reach])
        distances = (points.cpu().double().numpy() * encoder.scale[column]).tolist()
        center = float(encoder.center[column])
        # Float32 keeps six digits of a point's distance from the centre.
        return 0.0 + np.unique(
            [
                round(center + d, 5 - int(np.floor(np.log10(abs(d))))) if d else center
                for d in distances
            ]
        )

    def auto_settings(self, n_rows: int, n_classes: int, free: bool = True) -> AutoSettings:
        """A step costs as much as 500 of its rows, so batches are large and few."""
        if not free:
            return super().auto_settings(n_rows, n_classes)._replace(learning_rate=0.01)
        batch_size = 256 * 2 ** int(np.searchsorted(_LARGER_BATCHES_FROM, n_rows))
        rate = 0.02 if self.members else 0.04
        if self.members and not self.stem.wide:  # a step of each of many weights adds up
            rate *= min(MOST_CURVED / max(self.stem.n_columns, 1), 1) ** 0.5
        steps = 350 + 150 * min(max(n_classes - 2, 0), 20)
        if self.corrects:
            # Under signs it has to relearn what it cancels of the incumbent.
            return AutoSettings(batch_size, 2 * steps if self.monotone else steps // 2, 2 * rate)
        return AutoSettings(batch_size, steps, rate)

    def step_sizes(self) -> list[tuple[Tensor, Any]]:
        """A member's loss counts for a quarter, and each increment moves half of its curve."""
        stem, n_hidden = self.stem, self.members.n_hidden if self.members else 0
        by_output = np.where(np.arange(len(stem.linear.bias)) < n_hidden, 2.0, 1.0)
        halved = [(stem.increments, by_output / 2), (stem.levels, by_output / 2)]
        return [
            *halved,
            (stem.linear.weight, by_output[:, None] / 2),
            (stem.heights, 4 * by_output),
        ]

    def each_member(self, batch: Batch) -> Tensor:
        assert self.members is not None
        each = self.members.each(self.stem(batch.numeric, batch.codes))
        return with_offset(each.squeeze(2), batch)

    def gradients(self, table: EncodedTable | None = None) -> CurvesBackprop | None:
        plain = list(map(type, self.own_layers())) in ([CurveLayer], [CurveLayer, Members])
        plain &= not any(map(is_altered, self.module.modules())) and self.level_weights.is_cpu
        return CurvesBackprop(self.stem, self.members, table) if plain else None

    def priors(self, encoder: ColumnEncoder, restraint: float = 1.0) -> list[tuple[Tensor, Any]]:
        stem, members = self.stem, self.members
        n_hidden = members.n_hidden if members else 0
        by_name = _stem_priors(self.module.spec, n_hidden, stem.linear.out_features, restraint)
        priors: list[tuple[Tensor, Any]] = [
            (stem.get_parameter(name), prior) for name, prior in by_name.items()
        ]
        priors += [(w, _WEIGHT * restraint) for w in (members.weights if members else ())]
        # The loss is the mean of the members' losses.
        return [(weights, prior / self.n_members) for weights, prior in priors if weights.numel()]

    def sign_limits(self) -> list[Limits]:
        """The weights that keep the net monotone, with their limits."""
        spec = self.module.spec
        return sign_limits(self.stem, self.members, spec) if spec["monotone"] else []

    def projection(self) -> Callable[[], None]:
        limits = self.sign_limits()

        def project() -> None:
            for weights, low, high in limits:
                weights.clamp_(low, high)

        return project

    @torch.no_grad()
    def scale_output(self, factor: float, offset: float) -> None:
        if (members := self.members) is None:
            return super().scale_output(factor, offset)
        for tensor in (members.weights[-1], members.biases[-1], members.gain):
            tensor.mul_(factor)
        members.biases[-1].add_(offset)

    @torch.no_grad()
    def start_at_zero(self) -> None:
        if (members := self.members) is None:
            return super().start_at_zero()
        members.weights[-1].zero_()  # the inputs that skip the members start at zero anyway
        members.biases[-1].zero_()

    def adapt_to(self, table: EncodedTable, weight: Floats, resumed: bool) -> None:
        """Give knots to columns that have had one value so far, and name those past their knots."""
        if not resumed:
            return
        stem, rows = self.stem, sample_rows(table, np.flatnonzero(weight))
        ends = torch.tensor([[-CLIP, CLIP]], dtype=torch.float64)
        if not stem.wide:
            if (flat := (stem.knots[:, 0] == stem.knots[:, -1]).nonzero()[:, 0].tolist()) != []:
                self._place_again(table[rows], flat)
            ends = stem.knots[:, [0, -1]].cpu()
        batch = table.batch(rows[:: len(rows) // table.rows_at_once(512) + 1])
        values = batch.numeric[:, : stem.n_columns].float().double()
        outside = (values < ends[:, 0]) | (values > ends[:, 1])
        if batch.missing is not None:
            outside &= ~batch.missing
        encoder, counts = table.encoder, outside.sum(0).numpy()
        if len(far := np.flatnonzero(counts > max(len(batch) / 2, 30))):
            warn(
                f"Column {some(repr(encoder.names[encoder.numeric[j]]) for j in far)} lies mostly "
                "outside the range that the first fit or chunk fixed, where its curve is flat. "
                "Start from rows that are typical of all."
            )

    @torch.no_grad()
    def _place_again(self, table: EncodedTable, columns: list[int]) -> None:
        """A flat column has had no effect, and has none after this until it is trained."""
        stem, points = self.stem, knots_by_column(table)
        curved = stem.curved.tolist()
        for j in columns:
            stem.linear.weight[:, j] = 0
            stem.knots[j] = torch.tensor(points[j].knots)
            stem.scores[j] = torch.tensor(points[j].scores).float()
            if j in curved:
                stem.passed[curved.index(j)] = torch.tensor(points[j].passed).float()


def _stem_priors(
    spec: Mapping[str, Any], n_hidden: int, width: int, restraint: float
) -> dict[str, Floats]:
    """By parameter name, priors that broadcast to it. The first ``n_hidden`` outputs are hidden.

    The others skip the hidden layers. They form an additive model, and get the very priors that the
    evidence gives. Those of the hidden units are weaker on curves, which may matter only together,
    and stronger on levels with few rows. ``restraint`` scales what lets a net learn rows by heart.
    """
    variances, counts = spec["variances"], np.array(spec["level_counts"], dtype=np.intp)
    gain = SKIP_GAIN if n_hidden else 1.0

    def by_output(name: str, most: float, caution: Any = 1.0) -> Floats:
        precision = 1 / np.maximum(np.atleast_1d(variances[name]), _LEAST_VARIANCE)
        hidden = np.clip(precision, 1, most) * caution
        skipping = gain**2 / 2 * precision
        return np.where(np.arange(width) < n_hidden, hidden[:, None], skipping[:, None])

    def caution(n_levels: Any) -> Any:
        return np.minimum(1 + 15 * np.sqrt(n_levels / spec["n_rows"]), 6)

    if spec["wide"]:
        lines = by_output("lines", _LEVEL_OR_SPIKE, caution(spec["n_numeric"]))[0]
        lines[:n_hidden] = np.maximum(lines[:n_hidden], _WEIGHT * restraint)
    else:
        skipping = _SKIPPING_LINE * restraint if n_hidden else 1.0
        lines = np.where(np.arange(width) < n_hidden, _WEIGHT * restraint, skipping)
    return {
        "linear.weight": lines[:, None],
        "levels": by_output("levels", _LEVEL_OR_SPIKE, caution(counts)).repeat(counts, axis=0),
        "increments": by_output("increments", _INCREMENT * restraint)[:, None],
        "heights": by_output("heights", _LEVEL_OR_SPIKE)[:, None],
    }
