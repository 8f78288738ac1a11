"""What the commands share: options, rows of people, parallel runs and figures."""

import argparse
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from joblib import Parallel
from tqdm.auto import tqdm

from skfairdro._data.containers import take_rows
from skfairdro._utils.validation import require


class Options(argparse.ArgumentParser):
    def add(self, flag: str, meaning: str, default: Any = None, **rest: Any) -> None:
        """An option whose help states its default. If that is a list, it takes several values."""
        if several := isinstance(default, list):
            rest["nargs"] = "+"
        if default is not None:
            rest["default"] = default
            meaning += f" (default: {' '.join(map(str, default)) if several else default})"
        self.add_argument(flag, help=meaning, **rest)


def count(text: str) -> int:
    """A whole number of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1; got {text!r}")
    return int(text)


class People(NamedTuple):
    X: Any
    y: Any
    sex: Any  # None if the table lacks it

    def take(self, rows: Any) -> "People":
        return People(*(take_rows(part, rows) for part in self))


def run_all(runs: Sequence[Any], n_jobs: int | None) -> Iterator[Any]:
    """The results of joblib's delayed ``runs`` as they finish, in order, under a progress bar."""
    return iter(tqdm(Parallel(n_jobs, return_as="generator")(runs), total=len(runs), unit="run"))


def new_figure(width: float, height: float) -> Any:
    return require("matplotlib.figure").Figure(figsize=(width, height), layout="constrained")
