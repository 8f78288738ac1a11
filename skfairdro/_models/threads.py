"""Moved; this goes once its importers have followed."""

from skfairdro._models.forward import threads_for as threads_for
from skfairdro._models.stack import NestedModel
from skfairdro._utils.threads import one_thread as one_thread
from skfairdro._utils.threads import threads_for_size as threads_for_size


def count_weights(nested: NestedModel) -> int | None:
    return nested.n_weights
