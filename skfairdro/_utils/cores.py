"""A second core for work that is split in the same way whether or not there is one."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch

from skfairdro._utils.context import holding

Result = TypeVar("Result")
_spare: ContextVar[ThreadPoolExecutor | None] = ContextVar("spare", default=None)


@contextmanager
def spare_core() -> Iterator[None]:
    """Let ``side_by_side`` use a second thread, which starts when it is first needed."""
    pool = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))
    with pool, holding(_spare, pool):
        yield


def side_by_side(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """The results of ``jobs``. All but the first run on the spare core, if there is one."""
    if (pool := _spare.get()) is None:
        return [job() for job in jobs]
    others = [pool.submit(job) for job in jobs[1:]]
    return [jobs[0](), *(other.result() for other in others)]
