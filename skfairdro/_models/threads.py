"""How many threads a net may use."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from threadpoolctl import ThreadpoolController
from torch import nn

from skfairdro.networks._build import architecture_of

_SMALL_NET = 50_000


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def threads_for(module: nn.Module) -> Iterator[None]:
    """Hold a small net to one thread.

    More threads only slow its tiny products down, and would make the fitted weights depend on
    how many the machine or the worker has.
    """
    levels = architecture_of(module).level_weights
    if (
        levels is None
        or sum(p.numel() for p in module.parameters() if p is not levels) > _SMALL_NET
    ):
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with _thread_pools().limit(limits=1):
            yield
    finally:
        torch.set_num_threads(before)
