"""Robust linear models beside CVXPY and skwdro: the worst case that each reaches, and the time."""

import time

import cvxpy as cp
import numpy as np
import pandas as pd
from _common import parser, report
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import scale
from skwdro import linear_models

from skfairdro import WDROBoundEstimator, WDROBoundRegressor
from skfairdro.datasets import load_acs_income

RADIUS = 0.05


def objective(X, y, w, b, regression):
    """The exact worst case; for squared error, its root."""
    scores = X @ w + b
    if regression:
        return cp.norm(scores - y) / np.sqrt(len(y)) + RADIUS * cp.norm(w)
    return cp.sum(cp.logistic(-cp.multiply(2 * y - 1, scores))) / len(y) + RADIUS * cp.norm(w)


def ours(X, y, regression):
    kind = WDROBoundRegressor if regression else WDROBoundEstimator
    model = kind(radius=RADIUS, module="mlp", hidden_layer_sizes=(), random_state=0).fit(X, y)
    scores = model.predict if regression else model.decision_function
    b = scores(np.zeros((1, X.shape[1])))[0]
    return scores(np.eye(X.shape[1])) - b, b


def convex(X, y, regression):
    w, b = cp.Variable(X.shape[1]), cp.Variable()
    cp.Problem(cp.Minimize(objective(X, y, w, b, regression))).solve(cp.CLARABEL)
    return w.value, b.value


def peer(X, y, regression):
    kind = linear_models.LinearRegression if regression else linear_models.LogisticRegression
    model = kind(rho=RADIUS, solver="dedicated").fit(X, y)
    return np.ravel(model.coef_), np.ravel(model.intercept_)[0]


args = parser(__doc__).parse_args()
acs = load_acs_income()
X_acs, y_acs = scale(acs.data.astype(float)), acs.target.to_numpy(int)
X_diabetes, y_diabetes = map(scale, load_diabetes(return_X_y=True))
ours(X_acs[::500], y_acs[::500], False)  # pays for torch's lazy imports
solvers = {"skfairdro": ours, "CVXPY": convex, "skwdro": peer}
rows = []
for name, X, y, regression in [
    ("squared error, diabetes", X_diabetes, y_diabetes, True),
    ("logistic, Colorado", X_acs[::100], y_acs[::100], False),
    ("logistic, Colorado", X_acs[::32], y_acs[::32], False),
    ("logistic, Colorado", X_acs, y_acs, False),
]:
    for solver, solve in solvers.items():
        if solver == "skwdro" and len(y) > 1000:
            continue  # it builds two constraints a row in Python
        start = time.process_time()
        try:
            w, b = solve(X, y, regression)
            worst = (
                f"{objective(X, y, cp.Constant(w), b, regression).value ** (1 + regression):.8f}"
            )
        except cp.SolverError:
            worst = "solver failed"
        seconds = time.process_time() - start
        rows.append((name, len(y), solver, worst, seconds))
table = pd.DataFrame(rows, columns=["problem", "rows", "solver", "worst loss", "seconds"])
report(args.output, "wdro_linear", table, ("", "", "", ".8f", ".2f"))
