"""How many threads a net may use."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from threadpoolctl import ThreadpoolController
from torch import nn

from skfairdro._utils.cores import spare_core
from skfairdro.networks._build import architecture_of

_SMALL_NET = 50_000


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def threads_for(module: nn.Module) -> Iterator[None]:
    """Hold a small net to one thread.

    More threads only slow its tiny products down, and would make the fitted weights depend on
    how many the machine or the worker has. One of them is kept for work that is always halved.
    """
    size = architecture_of(module).n_dense_weights
    with one_thread() if size is not None and size <= _SMALL_NET else nullcontext():
        yield


@contextmanager
def one_thread() -> Iterator[None]:
    """Hold torch and numpy to one thread."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with _thread_pools().limit(limits=1), spare_core() if before > 1 else nullcontext():
            yield
    finally:
        torch.set_num_threads(before)
