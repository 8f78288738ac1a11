"""Settings of a thread or of the process that hold for a while: device, precision and threads."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")
_SMALL_NET = 50_000
_spare: ContextVar[ThreadPoolExecutor | None] = ContextVar("spare", default=None)


@contextmanager
def holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Give ``variable`` a value, and then back the one that it had."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def shared(
    setting: Callable[[], AbstractContextManager[object]],
) -> Callable[[], Any]:
    """A context for a ``setting`` of the process: the first thread in makes it, the last undoes it.

    If each thread saved and restored it, one would restore what another had set.
    """
    lock, held, n_inside = threading.Lock(), ExitStack(), 0

    @contextmanager
    def context() -> Iterator[None]:
        nonlocal n_inside
        with lock:
            if not n_inside:
                held.enter_context(setting())
            n_inside += 1
        try:
            yield
        finally:
            with lock:
                n_inside -= 1
                if not n_inside:
                    held.close()

    return context


@contextmanager
def cpu_by_default() -> Iterator[None]:
    """Make new tensors on the CPU, and outside inference mode, as our own code assumes."""
    # Entering a device slows every operation down.
    device = nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")
    mode = torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
    with device, mode:
        yield


@shared
@contextmanager
def full_precision() -> Iterator[None]:
    """Compute float32 in float32. TF32 keeps three digits, and our margins allow for seven.

    torch has older switches and, from 2.9, newer ones. It refuses to read those if they disagree.
    """
    backends = torch.backends
    parts = [(backends.cuda, "matmul"), (backends.cudnn, "conv"), (backends.cudnn, "rnn")]
    parts += [(backends.mkldnn, name) for name in ("matmul", "conv", "rnn")]
    newer = [getattr(*part) for part in parts] if hasattr(backends, "fp32_precision") else []
    precisions = [each.fp32_precision for each in newer]
    products = _older(torch.get_float32_matmul_precision, "highest")
    convolutions = _older(lambda: backends.cudnn.allow_tf32, True)
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False
    for each in newer:
        each.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(products)
        backends.cudnn.allow_tf32 = convolutions
        for each, precision in zip(newer, precisions, strict=True):
            each.fp32_precision = precision


def _older(read: Callable[[], Any], default: Any) -> Any:
    try:
        return read()
    except RuntimeError:  # the user has set only the newer switch
        return default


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
