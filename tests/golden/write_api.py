"""Record the public interface of a release: ``python tests/golden/write_api.py RELEASE``.

A file in ``api/`` is never written again. It stands for the programs written against that release.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import re
import sys
from pathlib import Path

from skfairdro import __main__ as command

PACKAGES = (
    "skfairdro",
    "skfairdro.datasets",
    "skfairdro.export",
    "skfairdro.fairness",
    "skfairdro.fairness.solvers",
    "skfairdro.inspection",
    "skfairdro.metrics",
    "skfairdro.model_selection",
    "skfairdro.networks",
    "skfairdro.smoothing",
    "skfairdro.wdro",
)


def parameters(function):
    """Each parameter as its name, its kind and the text of its default, or None without one."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def members(kind):
    """The public methods and attributes that this package gives a class."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("skfairdro")]
    names = {name for base in own for name in vars(base) if not name.startswith("_")}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    for name in sorted(names):
        member = getattr(kind, name, None)
        if not re.fullmatch(r"set_\w+_request", name):  # scikit-learn's, from the signatures
            yield name, parameters(member) if inspect.isroutine(member) else None


def flags(parser, path="skfairdro"):
    """Each option of each command, with its default and its choices."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from flags(inner, f"{path} {name}")
        for flag in action.option_strings:
            choices = [[f"={choice}", "KEYWORD_ONLY", "0"] for choice in action.choices or ()]
            yield f"{path} {flag}", [["default", "KEYWORD_ONLY", str(action.default)], *choices]


def command_parser():
    """The parser that ``main`` builds, caught as it is about to read the arguments."""

    class Caught(Exception):
        pass

    def catch(parser, *_):
        raise Caught(parser)

    parse, argparse.ArgumentParser.parse_args = argparse.ArgumentParser.parse_args, catch
    try:
        command.main([])
    except Caught as caught:
        return caught.args[0]
    finally:
        argparse.ArgumentParser.parse_args = parse


def interface():
    """Every public name, with its parameters if it can be called."""
    found = dict(flags(command_parser()))
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            found[path] = parameters(value) if callable(value) else None
            if isinstance(value, type):
                found |= {f"{path}.{member}": each for member, each in members(value)}
    return found


if __name__ == "__main__":
    file = Path(__file__).with_name("api") / f"{sys.argv[1]}.json"
    file.parent.mkdir(exist_ok=True)
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in interface().items())
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
