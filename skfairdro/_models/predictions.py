"""From logits to decisions and probabilities."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from skfairdro._models.link import IDENTITY, Link
from skfairdro._utils.types import Floats, Indices


def probabilities(logits: Floats) -> Floats:
    """One column a class, from one logit a row or one a class."""
    if logits.ndim == 1:
        return np.column_stack([expit(-logits), expit(logits)])
    return softmax(logits, axis=1)


def decide(logits: Floats, cut: float) -> Indices:
    """Class indices: of two classes the second if it leads by over ``cut``, or else the largest."""
    if logits.shape[1:] == (2,):
        logits = logits[:, 1] - logits[:, 0]
    return (logits > cut).astype(np.intp) if logits.ndim == 1 else logits.argmax(axis=1)


@dataclass(frozen=True, eq=False)
class Predictions:
    """What a net's ``logits`` stand for. In ``regression``, ``link`` makes them predictions.

    ``votes`` are the decisions of a wrapper that does not decide by the logits.
    """

    logits: Floats
    cut: float = 0.0
    regression: bool = False
    votes: Indices | None = None
    link: Link = IDENTITY

    @cached_property
    def predicted(self) -> NDArray[Any]:
        if self.votes is not None:
            return self.votes
        return self.link.mean(self.logits) if self.regression else decide(self.logits, self.cut)

    @cached_property
    def proba(self) -> Floats:
        """A column for each class; in regression, the predictions as one column."""
        return self.predicted[:, None] if self.regression else probabilities(self.logits)
