"""Values that hold for a while, in one thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any


@contextmanager
def holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Give ``variable`` a value, and then back the one that it had."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
