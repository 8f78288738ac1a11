"""The ``skfairdro`` command."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from skfairdro._cli import demo, fairness, smoothing, wdro
from skfairdro._cli.shared import Options
from skfairdro._utils.validation import require
from skfairdro._version import __version__

# Each experiment's module, and its default output folder.
_BENCHMARKS = {
    "fairness": (fairness, "skfairdro-fairness"),
    "smoothing": (smoothing, "benchmark-smoothing"),
    "wdro": (wdro, "benchmark-wdro"),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run ``skfairdro demo`` or ``skfairdro benchmark``."""
    parser = Options(
        "skfairdro", description="Neural networks with fairness and robustness guarantees."
    )
    parser.add_argument("--version", action="version", version=f"skfairdro {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    _add(commands, "demo", demo, "skfairdro-demo")
    benchmark = commands.add_parser(
        "benchmark", help="Run a benchmark: fairness, smoothing or wdro."
    )
    experiments = benchmark.add_subparsers(required=True, metavar="experiment")
    for name, (module, folder) in _BENCHMARKS.items():
        options = _add(experiments, name, module, folder)
        options.add("--n-jobs", "parallel runs; -1 uses every core", type=int)
        options.set_defaults(plot=True)
    args = parser.parse_args(argv)
    try:  # what can fail is tried before the long part
        if args.plot:
            require("matplotlib")
        _make_folder(args.output)
        args.module.run(args)
    except (ImportError, OSError, ValueError) as error:
        parser.exit(1, f"skfairdro: {error}\n")
    if args.module is not demo:
        print(f"\nTables and plots are in {args.output}")


def _add(commands: Any, name: str, module: ModuleType, folder: str) -> Options:
    options = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
    module.add_arguments(options)
    options.add("--output", "folder for the results", folder, type=Path)
    options.set_defaults(module=module)
    return options


def _make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise ValueError(
            f"--output {path} is not a folder that can be written to: {error}"
        ) from None


if __name__ == "__main__":
    main()
