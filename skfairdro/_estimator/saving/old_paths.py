"""Where the classes that earlier files name are now, so that any module may move.

pickle and skops find a class by the path of the module that defined it when the file was written.
"""

import importlib
import sys
from functools import partial
from types import ModuleType

# The module that a file names, the package that exports its classes now, and those classes.
MOVED = {
    "inspection._report": ("inspection", "AuditReport"),
    "wdro._mix_certificate": ("wdro", "MixCertificate"),
}


def register_old_paths() -> None:
    """Give each path that is gone a module which leads to its classes."""
    for old, (package, *names) in MOVED.items():
        module = sys.modules.setdefault(f"skfairdro.{old}", ModuleType(f"skfairdro.{old}"))
        module.__getattr__ = partial(_find, package, names)  # type: ignore[method-assign]


def _find(package: str, names: list[str], name: str) -> type:
    if name not in names:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"skfairdro.{package}"), name)
