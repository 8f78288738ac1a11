"""Settings of a thread or of the process that hold for a while, and are left as they were."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch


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
    """Make new tensors on the CPU whatever torch's default is, as our own code assumes."""
    # Entering a device slows every operation down.
    with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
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
