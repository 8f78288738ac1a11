"""What the commands share: options, data sets, parallel runs and figures."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from joblib import Parallel
from sklearn.model_selection import train_test_split
from tqdm.auto import tqdm

from skfairdro._data.containers import take_rows
from skfairdro._utils.validation import Rule, require


class Options(argparse.ArgumentParser):
    def add(
        self, flag: str, meaning: str, default: Any = None, rule: Rule | None = None, **rest: Any
    ) -> None:
        """An option whose help states its default. If that is a list, it takes several values."""
        if several := isinstance(default, list):
            rest["nargs"] = "+"
        if default is not None:
            rest["default"] = default
            meaning += f" (default: {' '.join(map(str, default)) if several else default})"
        if rule is not None:
            rest["type"] = _checked(rest.get("type", str), rule)
        self.add_argument(flag, help=meaning, **rest)


def _checked(kind: Callable[[str], Any], rule: Rule) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        with suppress(ValueError):
            if rule.accepts(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"must be {rule.description}; got {text!r}")

    return read


class Dataset(NamedTuple):
    X: Any
    y: Any
    groups: Any = None  # if they are known

    def take(self, rows: Any) -> "Dataset":
        return Dataset(*(take_rows(part, rows) for part in self))

    def split(self, **options: Any) -> list["Dataset"]:
        """The training and the test rows, as ``train_test_split`` draws them."""
        return list(map(self.take, train_test_split(np.arange(len(self.y)), **options)))


def run_all(runs: Sequence[Any], n_jobs: int | None) -> Iterator[Any]:
    """The results of joblib's delayed ``runs`` as they finish, in order, under a progress bar."""
    return iter(tqdm(Parallel(n_jobs, return_as="generator")(runs), total=len(runs), unit="run"))


def new_figure(width: float, height: float) -> Any:
    return require("matplotlib.figure").Figure(figsize=(width, height), layout="constrained")
