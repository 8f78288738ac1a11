"""Every row of the table of refusals is refused by a public call, and the manual prints it."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from skorch import callbacks
from torch import nn, optim

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator
from skfairdro._utils.refusals import REFUSALS
from skfairdro.fairness.solvers import Solver
from skfairdro.metrics import fairness_gap, fairness_scorer
from skfairdro.model_selection import fairness_frontier, refit_without
from skfairdro.wdro import worst_case_mix

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(240, 2)), columns=["a", "b"])
Y, THREE = (X["a"] + RNG.normal(size=240) > 0) * 1, np.arange(240) % 3
PEOPLE = pd.DataFrame({"sex": RNG.choice(["f", "m"], 240), "old": RNG.random(240) < 0.5})
SEX, BOTH = {"sensitive_features": PEOPLE["sex"]}, {"sensitive_features": PEOPLE}
STRATA = SEX | {"control_features": PEOPLE["old"]}
PROBA = {"sensitive_proba": RNG.dirichlet([1, 1], 240)}
LINEAR = LogisticRegression().fit(X, Y)


def fair(**settings):
    return ConstrainedNNClassifier(**{"max_epochs": 1, "random_state": 0} | settings)


def fit(given=SEX, y=Y, **settings):
    return fair(**settings).fit(X, y, **given)


def gap(**options):
    return fairness_gap(Y, LINEAR.predict(X), pos_label=1, **options)


def certify(y=Y, label_cost=np.inf, **options):
    model = WDROBoundEstimator(LogisticRegression(), label_cost=label_cost)
    return model.fit(X, y).certify(X, y, **SEX | options)


def robust(**settings):
    return WDROBoundEstimator(max_epochs=1, **settings).fit(X.assign(sex=PEOPLE["sex"]), Y)


def search(given=SEX, y=Y, baseline=LINEAR):
    return fairness_frontier(fair(), X, y, bounds=[0.1], baseline=baseline, drop=1, **given)


class Assigning(Solver):
    def step(self, problem, state):
        problem.weights = problem.weights - 0.1 * problem.gradient()


CALLS = {
    "confidence": {
        "sample_weight": lambda: fit(SEX | {"sample_weight": 1 + Y}, confidence=0.9),
        "warm_start=True": lambda: fit(confidence=0.9, warm_start=True),
        "partial_fit": lambda: fair(confidence=0.9).partial_fit(X, Y, **SEX),
        "enforce_bound": lambda: fit().set_params(confidence=0.9).enforce_bound(X, Y, **SEX),
        "sensitive_proba": lambda: fit(PROBA, confidence=0.9),
        "constraint=None": lambda: fit(confidence=0.9, constraint=None),
        "bound=0": lambda: fit(confidence=0.9, bound=0),
        "this constraint": lambda: fit(confidence=0.9, constraint="loss_parity"),
        "a regressor": lambda: worst_case_mix(LinearRegression().fit(X, Y), X, Y, confidence=0.9),
        "a frozen estimator without X_val": lambda: fit(
            confidence=0.9, estimator=FrozenEstimator(LINEAR)
        ),
        "groups and X_val together": lambda: fit(
            SEX | {"groups": X.index // 3, "X_val": X}, confidence=0.9
        ),
        "a budget that groups share": lambda: certify(confidence=0.9),
        "a rate within a label, among more than two classes": lambda: certify(
            THREE, confidence=0.9, per_group=True, constraint="equalized_odds"
        ),
    },
    "estimator": {
        "class_weight": lambda: fit(estimator=LINEAR, class_weight="balanced"),
        "your own module": lambda: fit(estimator=LINEAR, module=nn.Linear(2, 1)),
        "warm_start=True": lambda: fit(estimator=LINEAR, warm_start=True),
        "partial_fit": lambda: fair(estimator=LINEAR).partial_fit(X, Y, **SEX),
    },
    "sensitive_columns": {"sensitive_features": lambda: fit(sensitive_columns=["a"])},
    "subgroup_depth": {
        "sensitive_proba": lambda: gap(subgroup_depth=1, **PROBA),
        "control_features": lambda: certify(subgroup_depth=1, **STRATA),
        "one attribute at a time": lambda: fit(BOTH, subgroup_depth=1, bound={"sex": 0.1}),
        "reference_group": lambda: gap(subgroup_depth=1, reference_group="m", **SEX),
        "per_group=True": lambda: certify(subgroup_depth=1, per_group=True, **BOTH),
        "another mix of people": lambda: worst_case_mix(fit(BOTH, subgroup_depth=1), X, Y, **BOTH),
    },
    "sensitive_proba": {
        "sensitive_features or sensitive_columns": lambda: gap(**PROBA, **SEX),
        "control_features": lambda: gap(control_features=THREE, **PROBA),
        "one attribute at a time": lambda: gap(by_attribute=True, **PROBA),
        "this constraint": lambda: gap(constraint="predictive_parity", **PROBA),
    },
    "reference_group": {
        "this constraint": lambda: gap(reference_group="m", constraint="predictive_parity", **SEX),
    },
    "by_attribute=False": {
        "a dict in reference_group": lambda: fairness_scorer(
            by_attribute=False, reference_group={"sex": "m"}
        )(LINEAR, X, Y, **BOTH),
    },
    "a named solver": {
        "reference_group": lambda: fit(solver="alm", reference_group="m", pos_label=1),
        "control_features": lambda: fit(STRATA, solver="alm"),
        "sensitive_proba": lambda: fit(PROBA, solver="alm"),
        "learning_rate": lambda: fit(solver="alm", learning_rate=0.1),
        "optimizer": lambda: fit(solver="ghost", optimizer=optim.SGD),
        "a callback that acts on steps": lambda: fit(
            solver=Assigning(), callbacks=[callbacks.GradientNormClipping(1)]
        ),
    },
    "optimizer": {"a line search": lambda: fit(optimizer=optim.LBFGS)},
    "learning_rate": {"optimizer__lr": lambda: fit(learning_rate=0.1, optimizer__lr=0.1)},
    "weight_decay": {
        "another optimizer": lambda: fit(weight_decay=1, optimizer=optim.SGD),
        "optimizer__weight_decay": lambda: fit(weight_decay=1, optimizer__weight_decay=1),
    },
    "callbacks": {
        "weights from another fit": lambda: fit(
            callbacks=[callbacks.LoadInitState(callbacks.Checkpoint())]
        ),
        "f_pickle": lambda: fit(callbacks=[callbacks.Checkpoint(f_pickle="net.pkl")]),
        "use_caching=False": lambda: fit(
            callbacks=[callbacks.EpochScoring("accuracy", use_caching=False)]
        ),
    },
    "checkpoint": {
        "Checkpoint(load_best=True)": lambda: fit(
            checkpoint="unused", callbacks=[callbacks.Checkpoint(load_best=True)]
        ),
    },
    "partial_fit": {
        "a callback that picks an epoch": lambda: ConstrainedNNClassifier(
            None, callbacks=[callbacks.EarlyStopping()]
        ).partial_fit(X, Y),
        "a scheduler that steps by batch": lambda: ConstrainedNNClassifier(
            None, callbacks=[callbacks.LRScheduler("ExponentialLR", step_every="batch", gamma=0.9)]
        ).partial_fit(X, Y),
    },
    "InputShapeSetter": {
        "a module that is no class": lambda: fit(callbacks=[callbacks.InputShapeSetter()]),
    },
    "threshold": {"selection_rate": lambda: fit(threshold=0.3, selection_rate=0.3)},
    "class_weight='balanced'": {
        "partial_fit": lambda: fair(class_weight="balanced").partial_fit(X, Y, **SEX),
    },
    "a monotone estimator": {
        "this module": lambda: fit(
            estimator=fair(constraint=None, monotonic_cst={"a": 1}), module="mlp"
        ),
    },
    "monotonic_cst": {
        "this module": lambda: fit(monotonic_cst={"a": 1}, module="mlp"),
        "more than two classes": lambda: fit(y=THREE, monotonic_cst={"a": 1}),
    },
    "feature_direction": {
        "a categorical column": lambda: robust(feature_direction={"sex": 1}),
        "a column that is held fixed": lambda: robust(
            feature_scale={"a": 1}, feature_direction={"b": 1}
        ),
    },
    "training='lipschitz'": {
        "feature_direction": lambda: robust(training="lipschitz", feature_direction={"a": 1}),
        "category_cost": lambda: robust(training="lipschitz", category_cost={"sex": 1}),
    },
    "training='gradient'": {
        "feature_direction": lambda: robust(training="gradient", feature_direction={"a": 1}),
        "category_cost": lambda: robust(training="gradient", category_cost={"sex": 1}),
        "a curves net": lambda: robust(training="gradient", module="curves"),
    },
    "a finite label_cost": {
        "this constraint": lambda: certify(label_cost=1, constraint="equalized_odds"),
    },
    "drop": {
        "a frozen incumbent": lambda: search(baseline=FrozenEstimator(LINEAR)),
        "sensitive_proba": lambda: search(PROBA),
        "more than two classes": lambda: search(y=THREE),
    },
    "params": {
        "a correction inside a Pipeline": lambda: refit_without(
            make_pipeline("passthrough", fair(estimator=LINEAR)), X, Y, "a", params={"eval_set": []}
        ),
    },
    "smoothing": {
        "this constraint": lambda: SmoothedClassifier(fair(constraint="loss_parity")).fit(
            X, Y, **SEX
        ),
    },
}
ROWS = [(option, other) for option, others in REFUSALS.items() for other in others]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("option", "other"), ROWS)
def test_a_public_call_is_refused_by_name_with_the_reason(option, other):
    opening, reason = f"{option} cannot be combined with {other}", REFUSALS[option][other]
    with pytest.raises(ValueError, match=rf"^{re.escape(opening)}( \(.+\))?: {re.escape(reason)}$"):
        CALLS[option][other]()


def test_the_manual_names_every_pair():
    page = (Path(__file__).parents[1] / "docs" / "guide" / "limits.md").read_text("utf-8")
    section = page.split("## Options that cannot be combined")[1].split("\n## ")[0]
    printed = [line for line in section.replace("`", "").splitlines() if line.startswith("| ")]
    assert printed[1:] == [f"| {option} | {'; '.join(rest)} |" for option, rest in REFUSALS.items()]
