"""Late imports of the libraries that come with an extra."""

import importlib
from typing import Any

_EXTRAS = {
    "folktables": "acs",
    "matplotlib": "plot",
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "onnxscript": "onnx",
    "ot": "transport",
}


def require(module: str) -> Any:
    """Import ``module``, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        extra = _EXTRAS[package]
        raise ImportError(
            f"This needs {package}, which comes with the extra skfairdro[{extra}]. "
            f'In a clone of the project, run: pip install ".[{extra}]"'
        ) from error
