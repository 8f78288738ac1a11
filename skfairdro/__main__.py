"""The ``skfairdro`` command."""

import argparse
from collections.abc import Sequence
from types import ModuleType

from skfairdro._cli import demo as _demo
from skfairdro._cli import fairness as _fairness
from skfairdro._cli import smoothing as _smoothing
from skfairdro._cli import wdro as _wdro
from skfairdro._version import __version__

_BENCHMARKS = {"fairness": _fairness, "smoothing": _smoothing, "wdro": _wdro}


def main(argv: Sequence[str] | None = None) -> None:
    """Run ``skfairdro demo`` or ``skfairdro benchmark``."""
    parser = argparse.ArgumentParser(
        prog="skfairdro", description="Neural networks with fairness and robustness guarantees."
    )
    parser.add_argument("--version", action="version", version=f"skfairdro {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    _add(commands, "demo", _demo)
    benchmark = commands.add_parser(
        "benchmark", help="Run a benchmark: fairness, smoothing or wdro."
    )
    experiments = benchmark.add_subparsers(required=True, metavar="experiment")
    for name, module in _BENCHMARKS.items():
        _add(experiments, name, module)
    args = parser.parse_args(argv)
    try:
        vars(args).pop("run")(args)
    except (ImportError, OSError, ValueError) as error:
        parser.exit(1, f"skfairdro: {error}\n")


def _add(commands: argparse._SubParsersAction, name: str, module: ModuleType) -> None:
    summary = (module.__doc__ or "").partition("\n")[0]
    parser = commands.add_parser(name, help=summary, description=summary)
    module.add_arguments(parser)
    parser.set_defaults(run=module.run)


if __name__ == "__main__":
    main()
