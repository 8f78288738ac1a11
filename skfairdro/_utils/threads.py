"""How many threads a net may use, and a second core for work that is always halved."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

from skfairdro._utils.settings import holding, shared

Result = TypeVar("Result")
_SMALL_NET = 50_000
_spare: ContextVar[ThreadPoolExecutor | None] = ContextVar("spare", default=None)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


_one_blas_thread = shared(lambda: _thread_pools().limit(limits=1))


def threads_for_size(n_weights: int | None) -> AbstractContextManager[None]:
    """Hold a small net to one thread.

    More threads only slow its tiny products down, and would make the fitted weights depend on
    how many the machine or the worker has. One of them is kept for work that is always halved.
    """
    return one_thread() if n_weights is not None and n_weights <= _SMALL_NET else nullcontext()


@contextmanager
def one_thread() -> Iterator[None]:
    """Hold torch and numpy to one thread. If there were more, ``side_by_side`` keeps a second."""
    before = torch.get_num_threads()
    spare = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))  # starts on use
    torch.set_num_threads(1)
    try:
        with _one_blas_thread(), spare, holding(_spare, spare) if before > 1 else nullcontext():
            yield
    finally:
        torch.set_num_threads(before)


def side_by_side(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """The results of ``jobs``. All but the first run on the spare core, if there is one."""
    if (pool := _spare.get()) is None:
        return [job() for job in jobs]
    others = [pool.submit(job) for job in jobs[1:]]
    return [jobs[0](), *(other.result() for other in others)]
