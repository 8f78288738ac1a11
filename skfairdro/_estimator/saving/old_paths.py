"""Where the classes that earlier files name are now, so that any module may move.

pickle and skops find a class by the path that it had when the file was written.
"""

import importlib
import pkgutil
import sys
from types import ModuleType

# Each class, under the path that a file gives it, and its present one.
MOVED = {
    "fairness.solvers._alm:ALM": "fairness.solvers:ALM",
    "fairness.solvers._alm:SSLALM": "fairness.solvers:SSLALM",
    "fairness.solvers._pbm:PBM": "fairness.solvers:PBM",
    "fairness.solvers._penalty:Penalty": "fairness.solvers:Penalty",
    "fairness.solvers._primal_dual:PrimalDual": "fairness.solvers:PrimalDual",
    "fairness.solvers._ssl_alm:SSLALM": "fairness.solvers:SSLALM",
    "inspection._plot.mix:MixCurveDisplay": "inspection:MixCurveDisplay",
    "inspection._report:AuditReport": "inspection:AuditReport",
    "wdro._mix.certificate:MixCertificate": "wdro:MixCertificate",
    "wdro._mix_certificate:MixCertificate": "wdro:MixCertificate",
}


def register_old_paths() -> None:
    """Put each class at its old path too. A module that is gone gets an empty one in its place."""
    for old, new in MOVED.items():
        path, name = f"skfairdro.{old}".split(":")
        try:
            module = importlib.import_module(path)
        except ModuleNotFoundError:
            module = sys.modules[path] = ModuleType(path)
        setattr(module, name, pkgutil.resolve_name(f"skfairdro.{new}"))
