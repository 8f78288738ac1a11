"""A second core for work that is split in the same way whether or not there is one."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch

Result = TypeVar("Result")
_spare: ContextVar[ThreadPoolExecutor | None] = ContextVar("spare", default=None)


@contextmanager
def spare_core() -> Iterator[None]:
    """Let ``side_by_side`` use a second thread, which starts when it is first needed."""
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        token = _spare.set(pool)
        try:
            yield
        finally:
            _spare.reset(token)


def side_by_side(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """The results of ``jobs``. All but the first run on the spare core, if there is one."""
    if (pool := _spare.get()) is None:
        return [job() for job in jobs]
    others = [pool.submit(job) for job in jobs[1:]]
    return [jobs[0](), *(other.result() for other in others)]
