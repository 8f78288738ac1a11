"""Accuracy of each architecture, and how near its Lipschitz constants come to a real slope."""

import math
from itertools import permutations

import cvxpy as cp
import numpy as np
import pandas as pd
from _common import parser, report

from skfairdro import ConstrainedNNClassifier
from skfairdro._cli.wdro import load_split
from skfairdro._data.movement import Movement
from skfairdro._verify import view_model

MODULES = ["mlp", "resnet", "transformer"]


def fit(train, seed, **options):
    model = ConstrainedNNClassifier(constraint=None, random_state=seed, **options)
    return model.fit(train.X, train.y)


def constants(model, test, methods, norm=2):
    """Over all pairs of classes: each method's largest constant, and the steepest ray."""
    view = view_model(model, test.X, model.encoder_, Movement.resolve(model.encoder_, "std"))
    pairs = np.array([a - b for a, b in permutations(np.eye(view.n_outputs), 2)])
    found = {method: view.lipschitz(pairs, norm, method).max() for method in methods}
    return found | {"steepest ray": view.rays(pairs, norm)[1].max()}


def semidefinite_constant(model):
    """LipSDP by CVXPY, for a binary net with two hidden layers on standardised columns."""
    net = model.module_
    w1, w2, w3 = (layer.weight.detach().numpy() for layer in (net.stem.linear, *net.body[1::2]))
    x, h1, h2 = np.split(np.eye(sum(w1.shape) + len(w2)), [w1.shape[1], sum(w1.shape)])
    units, feeds = np.vstack([h1, h2]), np.vstack([w1 @ x, w2 @ h1])
    t, square = cp.Variable(len(units), nonneg=True), cp.Variable()
    sector = units.T @ cp.diag(t) @ (units - feeds)
    matrix = square * (x.T @ x) + sector + sector.T - (w3 @ h2).T @ (w3 @ h2)
    return math.sqrt(cp.Problem(cp.Minimize(square), [matrix >> 0]).solve(cp.CLARABEL))


args = parser(__doc__).parse_args()
splits = {name: load_split(name) for name in ("acs", "satimage")}
rows = []
for name, (train, test) in splits.items():
    for module in MODULES:
        models = [fit(train, seed, module=module) for seed in range(3)]
        scores = [model.score(test.X, test.y) for model in models]
        row = {"data": name, "module": module, "accuracy": np.mean(scores)}
        row["lowest to highest"] = f"{min(scores):.3f} to {max(scores):.3f}"
        rows.append(row | constants(models[0], test, ["product", "fast", "tuned"]))
report(args.output, "networks", pd.DataFrame(rows), ["", "", ".3f", "", *[".1f"] * 4])

rows, (train, test) = [], splits["acs"]
for sizes in [(8, 8), (12, 8), (32, 16)]:
    model = fit(train, 0, module="mlp", hidden_layer_sizes=sizes)
    methods = ["product", "fast", "tuned"] + ["exact"] * (sum(sizes) <= 20)
    row = constants(model, test, methods) | {"CVXPY": semidefinite_constant(model)}
    rows.append({"hidden layers": str(sizes)} | row)
order = ["hidden layers", "product", "fast", "tuned", "CVXPY", "exact", "steepest ray"]
table = pd.DataFrame(rows)[order].astype(object)
report(args.output, "networks_constants", table.where(table.notna(), None))
