"""How many threads a net may use."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from threadpoolctl import ThreadpoolController
from torch import nn

from skfairdro.networks import TabularNet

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
    size = sum(p.numel() for name, p in module.named_parameters() if name != "stem.levels")
    if size > _SMALL_NET or not isinstance(module, TabularNet):
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with _thread_pools().limit(limits=1):
            yield
    finally:
        torch.set_num_threads(before)
