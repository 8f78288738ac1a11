"""How many threads a net may use."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import nn

from skfairdro._models.stack import NestedModel
from skfairdro._utils.cores import spare_core
from skfairdro._utils.settings import shared
from skfairdro.networks._build import architecture_of

_SMALL_NET = 50_000


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


_one_blas_thread = shared(lambda: _thread_pools().limit(limits=1))


def threads_for(module: nn.Module) -> AbstractContextManager[None]:
    """``threads_for_size`` for training and running a module."""
    return threads_for_size(architecture_of(module).n_dense_weights)


def count_weights(nested: NestedModel) -> int | None:
    """The size of a net or a linear model of any library; None for another kind of model."""
    if (module := nested.module) is None:
        return sum(map(np.size, nested.coefficients)) or None
    known = architecture_of(module).n_dense_weights
    return sum(p.numel() for p in module.parameters()) if known is None else known


def threads_for_size(n_weights: int | None) -> AbstractContextManager[None]:
    """Hold a small net to one thread.

    More threads only slow its tiny products down, and would make the fitted weights depend on
    how many the machine or the worker has. One of them is kept for work that is always halved.
    """
    return one_thread() if n_weights is not None and n_weights <= _SMALL_NET else nullcontext()


@contextmanager
def one_thread() -> Iterator[None]:
    """Hold torch and numpy to one thread."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with _one_blas_thread(), spare_core() if before > 1 else nullcontext():
            yield
    finally:
        torch.set_num_threads(before)
