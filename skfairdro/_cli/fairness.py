"""Compare solvers that train a network under a fairness bound, as in arXiv 2507.04033."""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
from tqdm.auto import tqdm

from skfairdro._cli.arguments import count, output_folder
from skfairdro._cli.fairness_report import summarise, write_plots
from skfairdro._cli.fairness_trial import (
    ATTRIBUTES,
    METHODS,
    STEP_SIZES,
    Trial,
    run_trial,
)
from skfairdro._utils.optional import require
from skfairdro._version import __version__
from skfairdro.metrics._criteria import CRITERIA

_PAPER_METHODS = ["sgd", "penalty", "ghost", "alm", "ssl_alm", "switching"]
_SWEEP = (0.1, 0.3, 3.0, 10.0)
_KEY = """
Ind, Sp and Sf are three fairness gaps on the test rows: independence, separation and sufficiency.
Ina is the test error rate. Wd is the squared 2-Wasserstein distance between the groups' scores.
train_gap and test_gap measure the criterion that was bounded. Lower is better for all of these.
bound_met counts the runs that kept the bound on their training rows."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The options. With none of them, the command runs the paper's experiment on Oklahoma."""
    add = parser.add_argument
    add("--output", type=Path, default=Path("skfairdro-fairness"), help="folder for the results")
    add(
        "--solvers",
        nargs="+",
        choices=METHODS,
        default=[*_PAPER_METHODS, "auto"],
        help="sgd trains without a bound, and auto is this package's default solver "
        "(default: the paper's six, and auto)",
    )
    add("--seeds", type=count, default=10, help="runs of each setting (default: 10)")
    add(
        "--criteria",
        nargs="+",
        choices=CRITERIA,
        default=["loss_parity"],
        metavar="CRITERION",
        help=f"what to bound: {', '.join(CRITERIA)} (default: loss_parity)",
    )
    add(
        "--bounds",
        nargs="+",
        type=_bound,
        default=[0.005],
        help="the largest gaps to allow (default: 0.005)",
    )
    add(
        "--attributes",
        nargs="+",
        type=_attribute,
        default=["race"],
        help=f"what defines the groups: {', '.join(ATTRIBUTES)}, or a combination such as "
        "race+sex (default: race)",
    )
    add(
        "--state",
        type=str.upper,
        choices=["OK", "CO"],
        default="OK",
        help="whose census table to use: Oklahoma or Colorado (default: OK)",
    )
    add(
        "--settings",
        choices=["paper", "default"],
        default="paper",
        help="the solvers' published settings, or this package's defaults (default: paper)",
    )
    add("--epochs", type=count, help="passes over the rows (default: depends on the solver)")
    add(
        "--repair",
        action="store_true",
        help="after a published solver, adjust the network to meet the bound, as auto does",
    )
    add("--sweep", action="store_true", help="also scale each step size by 0.1, 0.3, 3 and 10")
    add("--n-jobs", type=int, default=None, help="parallel runs; -1 uses every core")


def run(args: argparse.Namespace) -> None:
    """Run what the output folder does not hold yet, then write the tables and plots."""
    require("matplotlib")  # before the long part
    output_folder(args.output)
    trials = plan(args)
    results = collect(trials, args.output / "runs", args.n_jobs)
    runs = pd.DataFrame([result["summary"] for result in results])
    table = summarise(runs)
    runs.to_csv(args.output / "runs.csv", index=False)
    table.to_csv(args.output / "table.csv", index=False)
    write_plots(results, args.output)
    for (criterion, bound, attribute), part in table.groupby(
        ["criterion", "bound", "attribute"], sort=False
    ):
        print(f"\n{criterion} at most {bound:g}, by {attribute}: mean (standard deviation)")
        print(part.drop(columns=["criterion", "bound", "attribute"]).to_string(index=False))
    print(_KEY)
    print(f"\nTables and plots are in {args.output}")


def plan(args: argparse.Namespace) -> list[Trial]:
    """Every fit that the options ask for."""
    trials = []
    shared = {name: getattr(args, name) for name in ("state", "settings", "epochs", "repair")}
    grid = itertools.product(args.criteria, args.bounds, args.attributes, args.solvers)
    for criterion, bound, attribute, solver in dict.fromkeys(grid):
        swept = itertools.product(STEP_SIZES[solver], _SWEEP) if args.sweep else ()
        for (size, factor), seed in itertools.product([("", 1.0), *swept], range(args.seeds)):
            trials.append(Trial(solver, seed, criterion, bound, attribute, size, factor, **shared))
    return trials


def collect(trials: list[Trial], folder: Path, n_jobs: int | None) -> list[dict[str, Any]]:
    """The result of each trial. Each is stored as it arrives, and is not computed twice."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = {t: folder / f"{joblib.hash(repr((__version__, t)))}.json" for t in trials}
    missing = [trial for trial, path in paths.items() if not _is_whole(path)]
    parallel = joblib.Parallel(n_jobs=n_jobs, return_as="generator")
    results = parallel(joblib.delayed(run_trial)(trial) for trial in missing)
    bar = tqdm(results, total=len(paths), initial=len(paths) - len(missing), unit="fit")
    for result, trial in zip(bar, missing, strict=True):
        partial = paths[trial].with_suffix(".partial")
        partial.write_text(json.dumps(result), encoding="utf-8")
        partial.replace(paths[trial])
    return [json.loads(path.read_text(encoding="utf-8")) for path in paths.values()]


def _is_whole(path: Path) -> bool:
    """Whether a run's file is there and complete. One that was cut short is run again."""
    try:
        return path.exists() and "summary" in json.loads(path.read_text(encoding="utf-8"))
    except ValueError:
        print(f"{path} is damaged, so that run is repeated.")
        return False


def _bound(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"must be between 0 and 1; got {text!r}")
    return float(text)


def _attribute(text: str) -> str:
    if not set(text.split("+")) <= set(ATTRIBUTES):
        raise argparse.ArgumentTypeError(
            f"must be one of {', '.join(ATTRIBUTES)}, or several joined by '+'; got {text!r}"
        )
    return text
