"""Compare solvers that train a network under a fairness bound, as in arXiv 2507.04033."""

import argparse
import itertools
import json
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

from skfairdro import metrics
from skfairdro._cli.shared import Dataset, Options, new_figure, run_all
from skfairdro._data.encoder import Batch
from skfairdro._models.modules import predict_logits
from skfairdro._models.predictions import probabilities
from skfairdro._training.extras import TrainingExtras
from skfairdro._training.state import TrainingMethod, TrainingState
from skfairdro._utils.types import Floats
from skfairdro._utils.validation import Rule, integer, number
from skfairdro._version import __version__
from skfairdro.datasets import load_acs_income
from skfairdro.fairness import ConstrainedNNClassifier
from skfairdro.fairness.solvers import SOLVERS, Penalty
from skfairdro.metrics._criteria import CRITERIA
from skfairdro.networks._architecture import LEARNING_RATE

METHODS = ["sgd", *SOLVERS, "auto"]
STEP_SIZES = {
    "sgd": ["solver__tau"],
    "ssl_alm": ["solver__tau", "solver__eta"],
    "alm": ["solver__tau", "solver__eta"],
    "switching": ["solver__tau", "solver__constraint_tau"],
    "ghost": ["solver__gamma"],
    "pbm": ["learning_rate"],
    "primal_dual": ["learning_rate", "solver__eta"],
    "penalty": ["solver__tau", "solver__strength"],
    "auto": ["learning_rate"],
}
# For each attribute: the column that is withheld, the upper ends of its bands, and their names.
ATTRIBUTES = {
    "race": ("RAC1P", [1], ["White", "non-White"]),
    "sex": ("SEX", [1], ["male", "female"]),
    "age": ("AGEP", [29, 44, 59], ["under 30", "30 to 44", "45 to 59", "60 or over"]),
    "marital": ("MAR", [1, 2, 3, 4], ["married", "widowed", "divorced", "separated", "single"]),
}
N_BINS = 50
_N_TRACE_POINTS = 20
_MIN_GROUP_SIZE = 30

# The paper gave each run 30 seconds. Budgets in steps do not depend on the machine.
_PAPER_TRAINING: dict[str, dict[str, Any]] = {
    "ghost": {"max_epochs": 1},
    "penalty": {"batch_size": 24, "max_epochs": 15},
    "pbm": {"learning_rate": 0.01, "weight_decay": 0},
    "primal_dual": {"learning_rate": 0.01, "weight_decay": 0},
}

MEASURES = ["Ind", "Sp", "Ina", "Sf", "Wd", "train_gap", "test_gap"]
_SETTING = ["criterion", "bound", "attribute"]
_COLOURS = {method: f"C{index}" for index, method in enumerate(METHODS)}
_PAPER_METHODS = ["sgd", "penalty", "ghost", "alm", "ssl_alm", "switching"]
_SWEEP = (0.1, 0.3, 3.0, 10.0)
_ATTRIBUTE = Rule(
    f"one of {', '.join(ATTRIBUTES)}, or several joined by '+'",
    lambda text: set(text.split("+")) <= set(ATTRIBUTES),
)
_KEY = """
Ind, Sp and Sf are three fairness gaps on the test rows: independence, separation and sufficiency.
Ina is the test error rate. Wd is the squared 2-Wasserstein distance between the groups' scores.
train_gap and test_gap measure the criterion that was bounded. Lower is better for all of these.
bound_met counts the runs that kept the bound on their training rows."""

Results = dict[str, list[dict[str, Any]]]


@dataclass(frozen=True)
class Trial:
    """The settings of one fit. The parameter ``swept``, if any, is multiplied by ``factor``."""

    solver: str
    seed: int
    criterion: str = "loss_parity"
    bound: float = 0.005
    attribute: str = "race"
    swept: str = ""
    factor: float = 1.0
    state: str = "OK"
    settings: str = "paper"
    epochs: int | None = None
    repair: bool = False


def _gap(rows: Dataset, proba: Floats, criterion: str) -> float:
    options = {"sensitive_features": rows.groups, "min_group_size": _MIN_GROUP_SIZE, "pos_label": 1}
    predicted = proba.argmax(axis=1)
    return metrics.fairness_gap(rows.y, predicted, constraint=criterion, y_proba=proba, **options)


def run_trial(trial: Trial) -> dict[str, Any]:
    """Fit and measure. The result is plain data: ``summary``, ``trace`` and ``histograms``."""
    train, test = load_rows(trial)
    model, tracer = build_model(trial), _Tracer(train, trial.criterion)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a missed bound is a result here, and is in the table
        try:
            extras = TrainingExtras(lambda *_: [tracer])  # no public argument sees every step
            model._fit(train.X, train.y, extras, None, train.groups)  # noqa: SLF001
        except ValueError as error:
            if "diverged" not in str(error):
                raise
            return {"summary": asdict(trial) | {"diverged": True}, "trace": [], "histograms": {}}
        final = tracer.note(lambda: model.predict_proba(train.X))
        proba = model.predict_proba(test.X)
        gaps = {"test_gap": _gap(test, proba, trial.criterion), "train_gap": final["gap"]}
        summary = {"diverged": False, **_test_metrics(test, proba), **gaps}
    summary |= {"feasible": bool(model.feasible_), "seconds": final["seconds"]}
    histograms = {
        group: np.histogram(proba[test.groups == group, 1], N_BINS, (0, 1))[0].tolist()
        for group in np.unique(test.groups)
    }
    return {"summary": asdict(trial) | summary, "trace": tracer.points, "histograms": histograms}


def load_rows(trial: Trial) -> list[Dataset]:
    """The paper's protocol: codes standardised as numbers, and one 80/20 split by group."""
    bunch = load_acs_income(trial.state)
    frame = pd.concat([bunch.data, bunch.sensitive], axis=1).astype(float)
    bands = []
    for name in dict.fromkeys(trial.attribute.split("+")):
        column, ends, labels = ATTRIBUTES[name]
        if (name, trial.state) == ("marital", "OK"):  # that table merges the other four
            ends, labels = [1], ["married", "unmarried"]
        bands.append(np.take(labels, np.searchsorted(ends, frame.pop(column))))
    groups = np.array([", ".join(row) for row in zip(*bands, strict=True)], dtype=object)
    _, codes, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    rows = Dataset(frame.to_numpy(), bunch.target.to_numpy(), groups)
    parts = rows.split(test_size=0.2, stratify=codes if sizes.min() > 1 else None, random_state=42)
    scaler = StandardScaler().fit(parts[0].X)
    return [part._replace(X=scaler.transform(part.X)) for part in parts]


def build_model(trial: Trial) -> ConstrainedNNClassifier:
    """The paper's net for a trial. The solver ``"auto"`` has its defaults, and the repair."""
    model = ConstrainedNNClassifier(
        trial.criterion,
        trial.bound,
        margin=None,  # the paper bounds the training rows
        min_group_size=_MIN_GROUP_SIZE,
        module="mlp",
        random_state=trial.seed,
    )
    if trial.solver != "auto":
        kind = Penalty if trial.solver == "sgd" else SOLVERS[trial.solver]
        paper = trial.settings == "paper"
        model.set_params(solver=kind.paper() if paper else kind(), repair=trial.repair)
        if paper:
            model.set_params(batch_size=8, max_epochs=5, shrinkage=0)
            model.set_params(**_PAPER_TRAINING.get(trial.solver, {}))
        if trial.solver == "sgd":
            model.set_params(solver__strength=0, solver__tau=0.005 if paper else 0.3, repair=False)
    if trial.epochs is not None:
        model.set_params(max_epochs=trial.epochs)
    if trial.swept:
        _scale(model, trial.swept, trial.factor)
    return model


def _scale(model: ConstrainedNNClassifier, name: str, factor: float) -> None:
    value = model.get_params()[name]
    if value is None:  # this solver leaves its steps to the optimizer
        name, value = "learning_rate", model.learning_rate
    value = factor * (LEARNING_RATE if value == "auto" else value)
    model.set_params(**{name: min(value, 1.0) if name == "solver__gamma" else value})


def _test_metrics(rows: Dataset, proba: Floats) -> dict[str, float]:
    """The paper's five, for the worst pair of groups."""
    predicted = proba.argmax(axis=1)
    options = {"sensitive_features": rows.groups, "min_group_size": _MIN_GROUP_SIZE}
    names, sizes = np.unique(rows.groups, return_counts=True)
    names = names[sizes >= _MIN_GROUP_SIZE]
    levels = (np.arange(1000) + 0.5) / 1000
    quantiles = np.array([np.quantile(proba[rows.groups == name, 1], levels) for name in names])
    return {
        "Ind": metrics.independence(rows.y, predicted, **options),
        "Sp": metrics.separation(rows.y, predicted, **options),
        "Ina": float(np.mean(predicted != rows.y)),
        "Sf": metrics.sufficiency(rows.y, predicted, **options),
        "Wd": float(((quantiles[:, None] - quantiles) ** 2).mean(axis=-1).max()),
    }


class _Tracer(TrainingMethod):
    """Notes the training loss and gap against CPU time, leaving out the time that this takes."""

    def __init__(self, rows: Dataset, criterion: str) -> None:
        self.points: list[dict[str, float]] = []
        self._rows, self._criterion, self._origin = rows, criterion, time.thread_time()

    def start(self, training: TrainingState) -> None:
        self._origin = time.thread_time()

    def prepare(self, batch: Batch, training: TrainingState) -> Batch:
        if training.step * _N_TRACE_POINTS >= len(self.points) * training.n_steps:
            self.note(lambda: probabilities(predict_logits(training.module, training.table)))
        return batch

    def note(self, predict_proba: Callable[[], Floats]) -> dict[str, float]:
        now = time.thread_time()
        proba = predict_proba()
        loss = gap = np.nan
        if np.isfinite(proba).all():
            loss, gap = log_loss(self._rows.y, proba), _gap(self._rows, proba, self._criterion)
        self.points.append({"seconds": now - self._origin, "loss": loss, "gap": gap})
        self._origin += time.thread_time() - now
        return self.points[-1]


def add_arguments(options: Options) -> None:
    """The options. With none of them, the command runs the paper's experiment on Oklahoma."""
    add = options.add
    solvers = "sgd trains without a bound, and auto is this package's default solver"
    add("--solvers", solvers, [*_PAPER_METHODS, "auto"], choices=METHODS)
    add("--seeds", "runs of each setting", 10, integer(1), type=int)
    criteria = f"what to bound: {', '.join(CRITERIA)}"
    add("--criteria", criteria, ["loss_parity"], choices=CRITERIA, metavar="CRITERION")
    add("--bounds", "the largest gaps to allow", [0.005], number(0, 1, "[]"), type=float)
    groups = f"what defines the groups: {', '.join(ATTRIBUTES)}, or a combination such as race+sex"
    add("--attributes", groups, ["race"], _ATTRIBUTE)
    add("--state", "whose census table to use", "OK", type=str.upper, choices=["OK", "CO"])
    settings = "the solvers' published settings, or this package's defaults"
    add("--settings", settings, "paper", choices=["paper", "default"])
    add(
        "--epochs",
        "passes over the rows (default: depends on the solver)",
        rule=integer(1),
        type=int,
    )
    repair = "after a published solver, adjust the network to meet the bound, as auto does"
    add("--repair", repair, action="store_true")
    add("--sweep", "also scale each step size by 0.1, 0.3, 3 and 10", action="store_true")


def run(args: argparse.Namespace) -> None:
    """Run what the output folder does not hold yet, then write the tables and plots."""
    results = collect(plan(args), args.output / "runs", args.n_jobs)
    runs = pd.DataFrame([result["summary"] for result in results])
    table = summarise(runs)
    runs.to_csv(args.output / "runs.csv", index=False)
    table.to_csv(args.output / "table.csv", index=False)
    write_plots(results, args.output)
    for setting, part in table.groupby(_SETTING, sort=False):
        print(f"\n{_title(*setting)}: mean (standard deviation)")
        print(part.drop(columns=_SETTING).to_string(index=False))
    print(_KEY)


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
    results = run_all([joblib.delayed(run_trial)(trial) for trial in missing], n_jobs)
    for result, trial in zip(results, missing, strict=True):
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


def summarise(runs: pd.DataFrame) -> pd.DataFrame:
    """The paper's table: the mean and standard deviation over seeds of each measure."""
    runs = _complete(runs)
    lines = []
    keys = [*_SETTING, "solver", "swept", "factor"]
    for (*setting, solver, swept, factor), seeds in runs.groupby(keys, sort=False):
        line = dict(zip(_SETTING, setting, strict=True))
        line["solver"] = f"{solver}, {_short(swept)} x{factor:g}" if swept else solver
        line |= {name: _mean_and_sd(seeds[name], 4 if name == "Wd" else 3) for name in MEASURES}
        line["bound_met"] = f"{seeds['feasible'].eq(True).sum()} of {len(seeds)}"
        if runs["diverged"].any():
            line["diverged"] = seeds["diverged"].sum()
        lines.append(line | {"seconds": round(seeds["seconds"].mean(), 1)})
    return pd.DataFrame(lines)


def write_plots(results: list[dict[str, Any]], folder: Path) -> None:
    """For each criterion, bound and attribute: progress, scores by group, and any sweep."""
    runs = _complete(pd.DataFrame([result["summary"] for result in results]))
    for (criterion, bound, attribute), part in runs.groupby(_SETTING):
        plain: Results = defaultdict(list)
        for index, solver in part["solver"][(part["swept"] == "") & ~part["diverged"]].items():
            plain[solver].append(results[index])
        figures: dict[str, Any] = {}
        if plain:
            figures.update(progress=_progress(plain, bound), scores=_scores(plain))
        if part["swept"].ne("").any():
            figures["sweep"] = _sweep(part, bound)
        for name, figure in figures.items():
            figure.suptitle(_title(criterion, bound, attribute))
            figure.savefig(folder / f"{name}_{criterion}_{bound:g}_{attribute}.png", dpi=120)


def _complete(runs: pd.DataFrame) -> pd.DataFrame:
    """With every column, which is not a given if all the runs diverged."""
    return runs.reindex(columns=runs.columns.union([*MEASURES, "feasible", "seconds"], sort=False))


def _short(parameter: str) -> str:
    return parameter.removeprefix("solver__")


def _mean_and_sd(values: pd.Series, digits: int) -> str:
    mean = f"{values.mean():.{digits}f}"
    return f"{mean} ({values.std():.{digits}f})" if values.count() > 1 else mean


def _title(criterion: str, bound: float, attribute: str) -> str:
    return f"{criterion} at most {bound:g}, by {attribute}"


def _finish_panels(axes: Any, bound: float, xlabel: str, first: str) -> Any:
    """Label a figure whose left panel shows ``first``, and whose right one the gap."""
    axes[1].axhline(bound, color="black", linestyle="--", linewidth=1, label="bound")
    for ax, label in zip(axes, (first, "Training gap"), strict=True):
        ax.set(xlabel=xlabel, ylabel=label)
    axes[1].figure.legend(*axes[1].get_legend_handles_labels(), loc="outside right center")
    return axes[1].figure


def _progress(results: Results, bound: float) -> Any:
    axes = new_figure(11, 4.2).subplots(1, 2, sharex=True)
    for solver, seeds in results.items():
        traces = [pd.DataFrame(seed["trace"]) for seed in seeds]
        ends = [trace["seconds"].iloc[-1] for trace in traces]
        times = np.linspace(0, np.median(ends), 100)
        # Each seed is stretched to the median duration, so that all the curves end together.
        traces = [t.assign(seconds=t["seconds"] / t["seconds"].iloc[-1]) for t in traces]
        for ax, name in zip(axes, ("loss", "gap"), strict=True):
            curves = [np.interp(times, t["seconds"] * times[-1], t[name]) for t in traces]
            low, median, high = np.quantile(curves, [0.25, 0.5, 0.75], axis=0)
            ax.plot(times, median, color=_COLOURS[solver], label=solver, marker="o", markevery=[-1])
            ax.fill_between(times, low, high, color=_COLOURS[solver], alpha=0.15, linewidth=0)
    xlabel = "CPU seconds (median and quartiles of the seeds)"
    return _finish_panels(axes, bound, xlabel, "Training loss")


def _scores(results: Results) -> Any:
    n_columns = min(len(results), 4)
    n_rows = -(-len(results) // n_columns)
    figure = new_figure(3 * n_columns + 2, 2.5 * n_rows + 0.8)
    axes = figure.subplots(n_rows, n_columns, sharey=True, squeeze=False).ravel()
    for ax, (solver, seeds) in zip(axes, results.items(), strict=False):
        for group in seeds[0]["histograms"]:
            counts = np.sum([seed["histograms"][group] for seed in seeds], axis=0)
            ax.stairs(N_BINS * counts / counts.sum(), np.linspace(0, 1, N_BINS + 1), label=group)
        ax.set(title=solver, yscale="log")
    for ax in axes[len(results) :]:
        ax.remove()
    figure.supxlabel("Predicted probability on the test rows", fontsize="medium")
    figure.supylabel("Density", fontsize="medium")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def _sweep(runs: pd.DataFrame, bound: float) -> Any:
    axes = new_figure(11, 4.2).subplots(1, 2, sharex=True)
    for solver, own in runs.groupby("solver", sort=False):
        names = own["swept"][own["swept"] != ""].unique()
        for name, style in zip(names, ("o-", "s:"), strict=False):
            means = own[own["swept"].isin(["", name])].groupby("factor")[MEASURES].mean()
            for ax, measure in zip(axes, ("Ina", "train_gap"), strict=True):
                label = f"{solver}, {_short(name)}"
                ax.semilogx(means[measure], style, color=_COLOURS[solver], label=label)
    return _finish_panels(axes, bound, "Factor on the step size", "Test error")
