"""A fitted net, as one value."""

import copy
import hashlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from skfairdro._data.encoder import ColumnEncoder, EncodedTable
from skfairdro._models.incumbent import Incumbent, ScoredTable
from skfairdro._models.modules import concatenate, predict_logits, tensor_options
from skfairdro._models.predictions import IDENTITY, Link, Predictions
from skfairdro._utils.types import Array, Indices
from skfairdro.networks._architecture import Architecture
from skfairdro.networks._build import architecture_of


class Sign(NamedTuple):
    """A model rises (1) or falls (-1) with a column.

    The ``basis`` is ``"proved"``, or ``"assumed"`` if it rests on an incumbent that was only tried.
    It is empty if the net only adds no violation to those that its incumbent may have.
    """

    direction: int
    basis: str


@dataclass(frozen=True, eq=False)
class FittedNet:
    """An encoder, a module in evaluation mode and a cut-off: all that predicting needs.

    Nothing changes any of them. Training and the repair work on a ``copy``, so that a net which
    an estimator has published can serve one thread while another fits. ``classes`` is None for a
    regressor, whose ``link`` gives its predictions. ``cut`` is the logit above which a binary net
    decides for class 1.

    With an ``incumbent``, the module gives only a correction, which is added to that one's scores.
    """

    encoder: ColumnEncoder
    module: nn.Module
    classes: Array | None
    seed: int
    cut: float = 0.0
    link: Link = IDENTITY
    incumbent: Incumbent | None = None

    @property
    def architecture(self) -> Architecture:
        return architecture_of(self.module)

    @property
    def labels(self) -> list[Any]:
        """The classes as plain values; none for a regressor."""
        return [] if self.classes is None else self.classes.tolist()

    @property
    def n_classes(self) -> int:
        return len(self.labels)

    @property
    def signs(self) -> dict[int, Sign]:
        """The columns in which the net keeps a sign, by their positions at fit."""
        own = {self.encoder.numeric[k]: sign for k, sign in self.architecture.monotone.items()}
        bases = dict.fromkeys(own, "proved") if self.incumbent is None else self.incumbent.bases
        return {j: Sign(sign, bases.get(j, "")) for j, sign in own.items()}

    def encode(self, X: Any, handle_unknown: str = "ignore") -> EncodedTable:
        """The user's rows, in their own container, as the table that ``predictions`` takes."""
        return self.scored(self.encoder.transform(X, handle_unknown), X)

    def scored(self, table: EncodedTable, X: Any) -> EncodedTable:
        """The encoder's ``table`` of ``X``, with the incumbent's scores if there is one."""
        return table if self.incumbent is None else ScoredTable.of(table, X, (self.incumbent,))

    def refuse_incumbent(self, user: str) -> None:
        """Raise if ``user``, which reads only the module, would miss an incumbent."""
        if self.incumbent is not None:
            raise TypeError(
                f"{user} cannot apply to a model with estimator="
                f"{type(self.incumbent.estimator).__name__}: its net is only a correction to that "
                "estimator's scores."
            )

    def predictions(self, table: EncodedTable) -> Predictions:
        """The one way from rows to decisions, for ``predict`` and for every reported gap."""
        logits = predict_logits(self.module, table)
        return Predictions(logits, self.cut, self.classes is None, link=self.link)

    @torch.no_grad()
    def member_predictions(self, table: EncodedTable, member: Indices) -> Predictions:
        """The same, if each row were decided by one ``member`` of the net alone."""
        architecture, options = self.architecture, tensor_options(self.module)
        sparse = options["keep_sparse"] = architecture.reads_sparse
        batches = (table.batch(chunk, **options) for chunk in table.chunks(keep_sparse=sparse))
        parts = (architecture.each_member(b)[member[b.rows], np.arange(len(b))] for b in batches)
        logits = concatenate(parts, len(table)).numpy()
        return Predictions(logits, self.cut, self.classes is None, link=self.link)

    def fingerprint(self) -> str:
        """A digest of the weights and the cut, by which a change from outside is noticed."""
        digest = hashlib.sha256(np.float64(self.cut).tobytes())
        if self.incumbent is not None:
            digest.update(b"\x01")  # the same weights then give other scores
        for tensor in self.module.state_dict().values():
            if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
                digest.update(tensor.cpu().double().numpy().tobytes())
        return digest.hexdigest()

    def copy(self) -> "FittedNet":
        """The same net, with a module of its own that the caller may change."""
        return replace(self, module=copy.deepcopy(self.module))

    def towards(self, other: "FittedNet", share: float) -> "FittedNet":
        """The net whose weights lie ``share`` of the way to those of ``other``."""
        net = self.copy()
        ends = net.module.state_dict().values(), other.module.state_dict().values()
        for own, end in zip(*ends, strict=True):
            if own.is_floating_point():
                own.lerp_(end, share)
        return net
