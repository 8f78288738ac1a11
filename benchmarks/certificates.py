"""How tight and fast the brackets are: for nets, for trees and for linear models."""

import contextlib
import io
import math
import warnings

import cvxpy as cp
import numpy as np
import pandas as pd
import veritas
from _common import parser, read, report, timed
from lightgbm import LGBMClassifier
from sklearn.datasets import load_diabetes
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale
from skwdro import linear_models

from skfairdro import WDROBoundEstimator, WDROBoundRegressor
from skfairdro._cli.wdro import summarise, tightness
from skfairdro.datasets import load_acs_income

N_ROWS = 2000
# The order, the norm and the radius, in interquartile ranges.
BALLS = [(math.inf, math.inf, 0.25), (math.inf, math.inf, 0.5), (math.inf, 2, 1), (1, 2, 0.02)]
LINEAR_RADIUS = 0.05
STRIDES = 100, 32, 1  # every so many rows of Colorado
MOST_SKWDRO_ROWS = 1000  # it builds two constraints a row in Python


def nets():
    runs = [
        tightness(data, 0, ["auto"], training=training)
        for data in ("acs", "satimage")
        for training in (None, "lipschitz")
    ]
    titles = {"data": "Table", "training": "Training", "accuracy": "Accuracy"}
    titles |= {"loss, order 1": "Loss", "error": "Error", "parity": "Gap", "seconds": "Seconds"}
    table = summarise(pd.concat(runs), ["data", "training"]).replace({"acs": "Colorado"})
    return table[list(titles)].rename(columns=titles)


def load_credit(folder):
    """The test rows are complete, as the peer reads no missing values."""
    frame = read(folder, "give_me_some_credit")
    train, test = train_test_split(frame, test_size=0.3, random_state=0)
    return [(part, part.pop("SeriousDlqin2yrs")) for part in (train, test.dropna()[:N_ROWS].copy())]


def veritas_error(model, train, X, y, steps):
    """The share of rows that are wrong somewhere in their box, by the peer's exact search."""
    whole = (train.fillna(0) % 1 == 0).all()
    steps = steps.mask(whole, np.floor(steps))
    lows = np.minimum((X - steps).clip(train.min(), axis=1), X).to_numpy()
    highs = np.maximum((X + steps).clip(upper=train.max(), axis=1), X).to_numpy()
    with contextlib.redirect_stdout(io.StringIO()):  # it warns of missing values at every split
        trees = veritas.get_addtree(model, silent=True)
    against = trees, trees.negate_leaf_values()
    config = veritas.Config(veritas.HeuristicType.MAX_OUTPUT)
    config.ignore_state_when_worse_than = 0.0
    config.stop_when_num_solutions_exceeds = 1
    wrong = model.predict(X) != y.to_numpy()
    for row in np.flatnonzero(~wrong):
        ends = zip(lows[row], np.nextafter(highs[row], np.inf), strict=True)
        search = config.get_search(against[y.iloc[row]], [veritas.Interval(*end) for end in ends])
        while search.steps(100) == veritas.StopReason.NONE:
            pass
        wrong[row] = search.num_solutions() > 0
    return wrong.mean()


def trees(folder):
    (X, y), test = load_credit(folder)
    model = LGBMClassifier(num_leaves=20, n_jobs=1, verbose=-1, random_state=0).fit(X, y)
    units = (X.quantile(0.75) - X.quantile(0.25)).replace(0, 1)
    moves = {"feature_scale": units.to_dict(), "feature_range": "observed"}
    for order, norm, radius in BALLS:
        ball = {"radius": 0, "order": order, "norm": norm}
        bounds = WDROBoundEstimator(FrozenEstimator(model), **ball, **moves).fit(X, y)
        found, seconds = timed(bounds.certify, *test, radius)
        peer = None, None
        if order == norm == math.inf:
            peer = timed(veritas_error, model, X, *test, radius * units)
        yield {
            "Order": order,
            "Norm": norm,
            "Radius": radius,
            "Worst error": f"{found.error.lower:.4f} to {found.error.upper:.4f}",
            "Seconds": seconds,
            "Veritas": peer[0],
            "Its seconds": peer[1],
        }


def objective(X, y, w, b, regression):
    """The exact worst case; for squared error, its root."""
    scores = X @ w + b
    if regression:
        return cp.norm(scores - y) / np.sqrt(len(y)) + LINEAR_RADIUS * cp.norm(w)
    return cp.sum(cp.logistic(-cp.multiply(2 * y - 1, scores))) / len(y) + LINEAR_RADIUS * cp.norm(
        w
    )


def our_weights(X, y, regression):
    kind = WDROBoundRegressor if regression else WDROBoundEstimator
    model = kind(radius=LINEAR_RADIUS, feature_scale=None, hidden_layer_sizes=(), random_state=0)
    model.fit(X, y)
    scores = model.predict if regression else model.decision_function
    b = scores(np.zeros((1, X.shape[1])))[0]
    return scores(np.eye(X.shape[1])) - b, b


def cvxpy_weights(X, y, regression):
    w, b = cp.Variable(X.shape[1]), cp.Variable()
    cp.Problem(cp.Minimize(objective(X, y, w, b, regression))).solve(cp.CLARABEL)
    return w.value, b.value


def skwdro_weights(X, y, regression):
    kind = linear_models.LinearRegression if regression else linear_models.LogisticRegression
    model = kind(rho=LINEAR_RADIUS, solver="dedicated").fit(X, y)
    return np.ravel(model.coef_), np.ravel(model.intercept_)[0]


def linear(name, X, y, regression):
    """Each solver's seconds, and how far our worst loss is above the least."""
    solvers = {"skfairdro": our_weights, "CVXPY": cvxpy_weights, "skwdro": skwdro_weights}
    row, losses = {"Problem": name, "Rows": f"{len(y):,}"}, {}
    for solver, solve in solvers.items():
        if solver == "skwdro" and len(y) > MOST_SKWDRO_ROWS:
            continue
        try:
            (w, b), seconds = timed(solve, X, y, regression)
        except cp.SolverError:
            row[solver] = "failed"
            continue
        row[solver] = f"{seconds:.2f}"
        losses[solver] = objective(X, y, cp.Constant(w), b, regression).value
    return row | {"Our excess": losses["skfairdro"] - min(losses.values())}


def linear_problems():
    acs = load_acs_income()
    X, y = scale(acs.data.astype(float)), acs.target.to_numpy(int)
    our_weights(X[::500], y[::500], False)  # so that no time includes an import
    yield linear("Least squares", *map(scale, load_diabetes(return_X_y=True)), True)
    for stride in STRIDES:
        yield linear("Logistic", X[::stride], y[::stride], False)


def main():
    args = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    formats = "g", "g", "g", "", ".1f", ".4f", ".1f"
    report(args.output, "certificates_trees", pd.DataFrame(trees(args.data)), formats)
    report(args.output, "certificates_nets", nets(), ("", "", ".3f", ".2f", ".2f", ".2f", ".1f"))
    formats = "", "", ".2f", ".2f", ".2f", ".0e"
    report(args.output, "certificates_linear", pd.DataFrame(linear_problems()), formats)


if __name__ == "__main__":
    main()
