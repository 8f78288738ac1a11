"""The types of the options that the commands share."""

import argparse
import tempfile
from pathlib import Path


def count(text: str) -> int:
    """A whole number of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1; got {text!r}")
    return int(text)


def output_folder(path: str | Path) -> Path:
    """Make the folder for the results, and show that it can be written to, before any training."""
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise ValueError(
            f"--output {path} is not a folder that can be written to: {error}"
        ) from None
    return Path(path)
