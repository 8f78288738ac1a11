"""Record the brackets and decision radii of every kind of model, to check a change of the verifier.

    python benchmarks/wdro_brackets.py before.json --models models.pkl
    python benchmarks/wdro_brackets.py after.json --models models.pkl --against before.json

The models are fitted once and kept in ``--models``, so that both runs bound the same ones. The
comparison fails if a bracket is wider, a radius is smaller, or the CPU time has grown by a tenth.
A search that runs out of splits takes another path after a change in the last bit of a weight, and
single ends then move by up to some percent. Such cases fail only if they are wider on average.
"""

import argparse
import json
import math
import pickle
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy import sparse
from sklearn import ensemble, linear_model
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler
from torch import nn
from xgboost import XGBClassifier

from skfairdro import (
    ConstrainedNNClassifier,
    ConstrainedNNRegressor,
    WDROBoundEstimator,
    WDROBoundRegressor,
)
from skfairdro.networks import ResidualBlock

NUMBERS = ["age", "late", "debt", "pay", "rate", "score"]
N_ROWS, N_RADIUS_ROWS, SPLITS = 80, 12, 600
ROUNDING, DRIFT, SLOWER = 1e-6, 1e-4, 1.1

FREE = {
    "l2 order 1": {"norm": 2, "order": 1, "radius": 0.05},
    "l1 order 2": {"norm": 1, "order": 2, "radius": 0.2},
    "linf order inf": {"norm": math.inf, "order": math.inf, "radius": 0.15},
    "l2 order 2, labels": {"norm": 2, "order": 2, "radius": 0.2, "label_cost": 2.0},
    "l2 order inf, labels": {"norm": 2, "order": math.inf, "radius": 0.6, "label_cost": 0.5},
}
FEW = {"feature_scale": {"age": 5, "late": 1, "debt": 1}, "feature_range": "observed"}
RESTRICTED = {
    "ranges": {"norm": 2, "order": 1, "radius": 0.05, "feature_range": "observed"},
    "levels": {"norm": 1, "order": math.inf, "radius": 1.0, "category_cost": {"job": 0.7}} | FEW,
    "whole, labels": {"norm": math.inf, "order": 2, "radius": 0.3, "label_cost": 2.0} | FEW,
    "splits": {"norm": 2, "order": math.inf, "radius": 0.3, "feature_scale": {"debt": 1, "pay": 1}},
}


def people(n_classes, n=1500):
    """Whole, continuous and categorical columns, some cells missing; and labels or targets."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(n, 4)), columns=NUMBERS[2:])
    X = X.assign(age=rng.integers(20, 60, n), late=rng.poisson(1, n))[NUMBERS]
    X["job"] = pd.Categorical(rng.choice(list("abcd"), n))
    merit = np.sin(X.age / 4) - 0.6 * X.late + X.debt * X.pay + X.rate + (X.job == "b")
    merit += np.abs(X.score) + rng.normal(size=n) / 2
    X.loc[::9, "pay"] = np.nan
    return X, (pd.qcut(merit, n_classes, labels=False) if n_classes else merit).to_numpy()


def table(kind, n_classes):
    X, y = people(n_classes)
    if kind == "wide":
        noise = sparse.random_array((len(y), 600), density=0.02, random_state=0)
        return sparse.hstack([X[NUMBERS[2:]].fillna(0).to_numpy(), noise], format="csr"), y
    if kind in ("float64", "float32"):
        X = X[NUMBERS].fillna(0)
        return X.assign(age=X.age / 10 - 4).astype(kind), y
    return X, y


def encoded(model):
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    parts = (numbers, NUMBERS), (OneHotEncoder(), ["job"]), (MinMaxScaler(), ["age"])
    return make_pipeline(make_column_transformer(*parts), model)


def ours(module, sizes="auto", kind=ConstrainedNNClassifier, **options):
    return kind(
        None, module=module, hidden_layer_sizes=sizes, max_epochs=12, random_state=0, **options
    )


def own(*layers, dtype=torch.float64):
    return ours(nn.Sequential(*layers).to(dtype))


def stack(activation, widths=(12, 8), **options):
    sizes = [len(NUMBERS), *widths]
    layers = [[nn.Linear(a, b), activation] for a, b in zip(sizes, widths, strict=False)]
    return own(*(each for pair in layers for each in pair), nn.Linear(widths[-1], 1), **options)


def models():
    """By name: the model, the kind of its table and the number of classes."""
    torch.manual_seed(0)
    logistic, trees = linear_model.LogisticRegression, {"n_estimators": 12, "n_jobs": 1}
    small = {"max_iter": 40, "solver": "lbfgs", "random_state": 0}
    block = ResidualBlock(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)))
    boosting = ensemble.HistGradientBoostingClassifier(max_iter=10, max_depth=3)
    forest = ensemble.RandomForestClassifier(5, max_depth=5, random_state=0)
    one_against_rest = linear_model.SGDClassifier("log_loss", alpha=0.05, random_state=0)
    return {
        "logistic": (encoded(logistic()), "frame", 2),
        "logistic, 3 classes": (encoded(logistic()), "frame", 3),
        "one against rest": (encoded(one_against_rest), "frame", 3),
        "ridge": (encoded(linear_model.Ridge()), "frame", 0),
        "MLPClassifier": (encoded(MLPClassifier((10, 6), **small)), "frame", 2),
        "MLPRegressor": (encoded(MLPRegressor(hidden_layer_sizes=8, **small)), "frame", 0),
        "mlp": (ours("mlp", (64, 32)), "frame", 2),
        "mlp, 3 classes": (ours("mlp", (16, 8)), "frame", 3),
        "mlp regressor": (ours("mlp", (16, 8), ConstrainedNNRegressor), "frame", 0),
        "resnet": (ours("resnet", (12, 12)), "frame", 2),
        "transformer": (ours("transformer"), "frame", 2),
        "curves": (ours("curves"), "frame", 2),
        "curves, 3 classes": (ours("curves", (6, 4)), "frame", 3),
        "curves regressor": (ours("curves", (6,), ConstrainedNNRegressor), "frame", 0),
        "additive": (ours("curves", ()), "frame", 2),
        "curves in a Pipeline": (encoded(ours("curves", (5, 4))), "frame", 2),
        "ReLU": (stack(nn.ReLU(), (5, 4)), "float64", 2),
        "wide ReLU": (stack(nn.ReLU(), (160, 160, 160)), "float64", 2),
        "LeakyReLU": (stack(nn.LeakyReLU(0.2)), "float64", 2),
        "Tanh": (stack(nn.Tanh()), "float64", 2),
        "Sigmoid": (stack(nn.Sigmoid()), "float64", 2),
        "GELU": (stack(nn.GELU()), "float64", 2),
        "SiLU": (stack(nn.SiLU()), "float64", 2),
        "float32": (stack(nn.ReLU(), dtype=torch.float32), "float32", 2),
        "residual": (own(nn.Linear(6, 8), block, nn.Tanh(), nn.Linear(8, 1)), "float64", 2),
        "sparse logistic": (logistic(), "wide", 2),
        "sparse mlp": (ours("mlp", (8, 8)), "wide", 2),
        "sparse curves": (ours("curves", (6, 4)), "wide", 2),
        "sparse additive": (ours("curves", ()), "wide", 2),
        "sparse XGBoost": (XGBClassifier(**trees, max_depth=3), "wide", 2),
        "forest, 3 classes": (encoded(forest), "frame", 3),
        "histograms": (boosting, "frame", 2),
        "LightGBM": (LGBMClassifier(**trees, num_leaves=8, verbose=-1), "frame", 2),
        "LightGBM regressor": (LGBMRegressor(**trees, num_leaves=8, verbose=-1), "frame", 0),
        "XGBoost": (XGBClassifier(**trees, max_depth=3, enable_categorical=True), "frame", 2),
        "corrected linear": (ours("mlp", (6,), estimator=encoded(logistic())), "frame", 2),
        "corrected trees": (ours("curves", (5, 4), estimator=boosting), "frame", 2),
        "neighbours": (encoded(KNeighborsClassifier(15)), "frame", 2),
    }


def fitted(path):
    if not path.exists():
        found = {
            name: (model.fit(*table(kind, n_classes)), kind, n_classes)
            for name, (model, kind, n_classes) in models().items()
        }
        path.write_bytes(pickle.dumps(found))
    return pickle.loads(path.read_bytes())


def regions(index, name, kind):
    """Each model gets some of the regions in turn, and the default nets get them all."""
    free, restricted = list(FREE.items()), list(RESTRICTED.items())
    if name not in ("mlp", "curves"):
        free = [free[(index + step) % len(free)] for step in (0, 2)]
        restricted = [restricted[index % len(restricted)]]
    for label, options in free + restricted:
        options = {"feature_scale": "std"} | options
        if kind != "frame":
            options.pop("category_cost", None)
        if kind == "wide" and (label in RESTRICTED or "XGBoost" in name):
            options["feature_scale"] = {0: 1, 1: 1, 7: 1}
        yield label, options


def measure(model, kind, n_classes, label, options):
    """The ends of each bracket, and of each row's decision radius."""
    X, y = (part[:N_ROWS] for part in table(kind, n_classes))
    searched = label in RESTRICTED or "max_depth" in str(model) or "LGBM" in str(model)
    request = {"max_splits": SPLITS if searched or "estimator=" in str(model) else None}
    if n_classes:
        bounds = WDROBoundEstimator(FrozenEstimator(model), **options)
        request["sensitive_features"] = np.arange(N_ROWS) % 2
    else:
        loss = "absolute_error" if options["order"] == 1 else "squared_error"
        bounds = WDROBoundRegressor(FrozenEstimator(model), loss=loss, **options)
    certificate = bounds.fit(X, y).certify(X, y, **request)
    ends = {"fit": [bounds.lower_bound_, bounds.upper_bound_]}
    for name in ("loss", "error", "gap"):
        if (bracket := getattr(certificate, name)) is not None:
            ends[name] = [bracket.lower, bracket.upper]
    if n_classes and label in ("l2 order 1", "levels", "ranges", "splits"):
        radii = bounds.decision_radius(X[:N_RADIUS_ROWS], max_splits=SPLITS)
        ends["radius"] = radii[["lower", "upper"]].to_numpy().T.tolist()
    return ends


def record(path, only):
    found = {}
    for index, (name, (model, kind, n_classes)) in enumerate(fitted(path).items()):
        for label, options in regions(index, name, kind):
            if only in (case := f"{name} | {label}"):
                start = time.process_time()
                ends = measure(model, kind, n_classes, label, options)
                found[case] = {"ends": ends, "seconds": time.process_time() - start}
    return found


@np.errstate(invalid="ignore")
def compare(before, after):
    """Print each end that has moved outwards. Returns whether none has, in no more time."""
    n_wider, n_strayed, drifts = 0, 0, [0.0]
    for case, found in after.items():
        searched = case.partition(" | ")[2] in RESTRICTED
        for name, ends in found["ends"].items():
            old, new = np.array(before[case]["ends"][name]), np.array(ends)
            size = np.abs(np.nan_to_num(old, posinf=0)) + 1e-6
            outwards = np.nan_to_num(np.array([old[0] - new[0], new[1] - old[1]]) / size)
            drifts += [outwards.clip(-1, 1).mean()] * searched
            if (wider := outwards > ROUNDING).any():
                strayed = searched and outwards.max() <= 0.1
                n_wider, n_strayed = n_wider + (not strayed), n_strayed + strayed
                print(f"{case} | {name}: from {old[wider]} to {new[wider]}")
    old, new = (sum(each[case]["seconds"] for case in after) for each in (before, after))
    print(f"{len(after)} cases: {n_strayed} searches end wider, and {n_wider} other brackets are.")
    print(f"The ends of searches have moved outwards by {np.mean(drifts):.1e} on average.")
    print(f"CPU: {new:.1f} s against {old:.1f} s, or {new / old:.2f} times.")
    return not n_wider and np.mean(drifts) <= DRIFT and new <= SLOWER * old


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("record", type=Path, help="the JSON file to write")
    parser.add_argument("--models", type=Path, required=True, help="written if it does not exist")
    parser.add_argument("--against", type=Path, help="an earlier record")
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    results = record(arguments.models, arguments.only)
    arguments.record.write_text(json.dumps(results, indent=1))
    if arguments.against and not compare(json.loads(arguments.against.read_text()), results):
        sys.exit(1)
