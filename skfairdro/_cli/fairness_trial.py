"""One fit of the fairness benchmark: its data, its model and what is measured."""

import time
import warnings
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

from skfairdro import metrics
from skfairdro._data.encoder import Batch
from skfairdro._data.groups.encode import encode_groups
from skfairdro._models.modules import predict_logits
from skfairdro._models.predictions import probabilities
from skfairdro._training.extras import TrainingExtras
from skfairdro._training.state import TrainingMethod, TrainingState
from skfairdro._utils.types import Floats, Indices
from skfairdro.datasets import load_acs_income
from skfairdro.fairness import ConstrainedNNClassifier
from skfairdro.fairness.solvers import SOLVERS, Penalty
from skfairdro.metrics._cells import Cells, GroupedRows
from skfairdro.metrics._criteria import resolve_criterion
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


@dataclass(frozen=True)
class Split:
    """The training or the test rows, with the trial's criterion on them."""

    X: Floats
    y: Indices
    groups: NDArray[Any]
    cells: Cells

    def loss_and_gap(self, proba: Floats) -> tuple[float, float]:
        return log_loss(self.y, proba), self.cells.gap(proba.argmax(axis=1), proba)


def run_trial(trial: Trial) -> dict[str, Any]:
    """Fit and measure. The result is plain data: ``summary``, ``trace`` and ``histograms``."""
    train, test = load_rows(trial)
    model, tracer = build_model(trial), _Tracer(train)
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
        summary = {"diverged": False, **_test_metrics(test, proba), "train_gap": final["gap"]}
    summary |= {"feasible": bool(model.feasible_), "seconds": final["seconds"]}
    histograms = {
        group: np.histogram(proba[test.groups == group, 1], N_BINS, (0, 1))[0].tolist()
        for group in np.unique(test.groups)
    }
    return {"summary": asdict(trial) | summary, "trace": tracer.points, "histograms": histograms}


def load_rows(trial: Trial) -> tuple[Split, Split]:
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
    X, y = frame.to_numpy(), bunch.target.to_numpy()
    _, codes, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    strata = codes if sizes.min() > 1 else None
    parts = train_test_split(np.arange(len(y)), test_size=0.2, stratify=strata, random_state=42)
    X = StandardScaler().fit(X[parts[0]]).transform(X)
    criterion = resolve_criterion(trial.criterion)
    rows = GroupedRows(encode_groups(groups), y, np.ones(len(y)), [0, 1], 1, _MIN_GROUP_SIZE)
    train, test = (Split(X[i], y[i], groups[i], rows.take(i).cells(criterion)) for i in parts)
    return train, test


def build_model(trial: Trial) -> ConstrainedNNClassifier:
    """The paper's net for a trial. ``"auto"`` always has its defaults, the repair included."""
    model = ConstrainedNNClassifier(
        trial.criterion,
        trial.bound,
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


def _test_metrics(rows: Split, proba: Floats) -> dict[str, float]:
    """The paper's five, for the worst pair of groups, and the criterion's gap."""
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
        "test_gap": rows.loss_and_gap(proba)[1],
    }


class _Tracer(TrainingMethod):
    """Notes the training loss and gap against CPU time, leaving out the time that this takes."""

    def __init__(self, rows: Split) -> None:
        self.points: list[dict[str, float]] = []
        self._rows, self._origin = rows, time.thread_time()

    def start(self, training: TrainingState) -> None:
        self._origin = time.thread_time()

    def prepare(self, batch: Batch, training: TrainingState) -> Batch:
        if training.step * _N_TRACE_POINTS >= len(self.points) * training.n_steps:
            self.note(lambda: probabilities(predict_logits(training.module, training.table)))
        return batch

    def note(self, predict_proba: Any) -> dict[str, float]:
        now = time.thread_time()
        proba = predict_proba()
        loss, gap = self._rows.loss_and_gap(proba) if np.isfinite(proba).all() else (np.nan, np.nan)
        self.points.append({"seconds": now - self._origin, "loss": loss, "gap": gap})
        self._origin += time.thread_time() - now
        return self.points[-1]
