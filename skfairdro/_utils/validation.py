"""What a call needs: parameter values, by one table of rules a caller, and optional libraries."""

import copy
import importlib
import inspect
import math
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array

from skfairdro._utils.types import Floats

_EXTRAS = {
    "folktables": "acs",
    "matplotlib": "plot",
    "onnx": "onnx",
    "onnx_ir": "onnx",
    "onnxruntime": "onnx",
    "onnxscript": "onnx",
    "ot": "transport",
}


@dataclass(frozen=True)
class Rule:
    """The values that a parameter accepts. ``a | b`` accepts those of either."""

    description: str
    accepts: Callable[[Any], bool]

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(
            f"{self.description} or {other.description}",
            lambda value: self.accepts(value) or other.accepts(value),
        )

    def check(self, name: str, value: Any) -> None:
        """Raise a ``ValueError`` if the ``value`` of the parameter ``name`` is not accepted."""
        if not self.accepts(value):
            raise ValueError(f"{name} must be {self.description}; got {reprlib.repr(value)}.")


def number(low: float = 0, high: float = math.inf, ends: str = "[)") -> Rule:
    """A real number between ``low`` and ``high``; ``ends`` are the interval's brackets."""

    def accepts(value: Any) -> bool:
        if isinstance(value, bool) or not isinstance(value, Real):
            return False
        value = float(value)
        above = value >= low if ends[0] == "[" else value > low
        return above and (value <= high if ends[1] == "]" else value < high)

    return Rule(f"a number in {ends[0]}{low}, {high}{ends[1]}", accepts)


def integer(low: int = 0) -> Rule:
    """An integer of at least ``low``."""
    return Rule(
        f"an integer of at least {low}",
        lambda value: isinstance(value, Integral) and number(low).accepts(value),
    )


def options(*names: str) -> Rule:
    """One of some strings."""
    return Rule(
        " or ".join(map(repr, names)), lambda value: isinstance(value, str) and value in names
    )


def instance(kind: Any, description: str) -> Rule:
    """An instance of a class, or of one in a tuple of classes."""
    return Rule(description, lambda value: isinstance(value, kind))


def sequence(item: Rule) -> Rule:
    """A list, tuple or array whose items all pass ``item``."""
    return Rule(
        f"a list (each item {item.description})",
        lambda value: (
            isinstance(value, list | tuple | np.ndarray) and all(map(item.accepts, value))
        ),
    )


def or_by_attribute(item: Rule) -> Rule:
    """``item``, or a dict that gives one for each of some sensitive columns."""
    return item | Rule(
        "a dict of those by sensitive column",
        lambda v: isinstance(v, Mapping) and len(v) > 0 and all(map(item.accepts, v.values())),
    )


NONE = Rule("None", lambda value: value is None)
BOOLEAN = instance((bool, np.bool_), "True or False")
POSITIVE = number(0, ends="()")
is_auto = options("auto").accepts


def check_parameters(rules: Mapping[str, Rule], values: Mapping[str, Any]) -> None:
    """Raise a ``ValueError`` for the first of ``values`` that breaks its rule."""
    for name, rule in rules.items():
        rule.check(name, values[name])


def one_or_more(name: str, value: Any, item: Rule) -> Floats:
    """A number that passes ``item`` as a 0-d array, or a list, range or array of them as 1-d."""
    if hasattr(value, "__array__") or isinstance(value, range):
        value = np.asarray(value).tolist()
    (item | sequence(item)).check(name, value)
    if not np.size(value):
        raise ValueError(f"{name} is empty; pass a number, or a list of at least one.")
    return np.asarray(value, dtype=np.float64)


def check_sample_weight(sample_weight: ArrayLike | None, n_rows: int) -> Floats:
    """One finite, non-negative weight a row, not all zero; ones when none are given."""
    if sample_weight is None:
        return np.ones(n_rows)
    weight = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weight.shape != (n_rows,):
        raise ValueError(
            f"sample_weight has shape {weight.shape}; pass one weight for each of {n_rows} rows."
        )
    if (weight < 0).any():
        raise ValueError("sample_weight has negative values; weights must be zero or more.")
    if not weight.any():
        raise ValueError("Every sample_weight is zero; at least one weight must be positive.")
    return weight


def own_method(instance: object) -> str | None:
    """The name of a method that was replaced on the instance itself, if one was."""
    replaced = getattr(instance, "__dict__", {}).items()
    return next(
        (n for n, v in replaced if callable(v) and callable(getattr(type(instance), n, None))), None
    )


def defaults(kind: type) -> dict[str, Any]:
    """The parameters of a constructor that have a default, with it."""
    parameters = inspect.signature(kind).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def draw_seed(random_state: Any) -> int:
    """One integer from ``random_state``, which is left as it was."""
    source = copy.deepcopy(random_state)
    if isinstance(source, np.random.RandomState):
        return int(source.randint(2**31))
    return int(np.random.default_rng(source).integers(2**31))


def inherited(kind: type, table: str) -> dict[str, Any]:
    """A class's own dict of that name, over those of its bases."""
    return {k: v for base in reversed(kind.__mro__) for k, v in vars(base).get(table, {}).items()}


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
