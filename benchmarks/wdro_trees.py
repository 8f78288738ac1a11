"""The worst error of 100 boosted trees when every column moves, beside ``dtai-veritas``."""

import contextlib
import io
import math
import time

import numpy as np
import pandas as pd
import veritas
from _common import parser, read, report
from lightgbm import LGBMClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import train_test_split

from skfairdro import WDROBoundEstimator

N_ROWS = 2000
# The order, the norm and the radius, in interquartile ranges.
BALLS = [(math.inf, math.inf, radius) for radius in (0.25, 0.5, 1)]
BALLS += [(math.inf, 2, 1), (math.inf, 1, 1), (1, math.inf, 0.02), (1, 2, 0.02), (1, 1, 0.02)]


def load(folder):
    """The test rows are complete, as the peer reads no missing values."""
    frame = read(folder, "give_me_some_credit")
    train, test = train_test_split(frame, test_size=0.3, random_state=0)
    return [(part, part.pop("SeriousDlqin2yrs")) for part in (train, test.dropna()[:N_ROWS].copy())]


def peer_error(model, train, X, y, steps):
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


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def rows(folder):
    (X, y), test = load(folder)
    model = LGBMClassifier(num_leaves=20, n_jobs=1, verbose=-1, random_state=0).fit(X, y)
    scale = (X.quantile(0.75) - X.quantile(0.25)).replace(0, 1)
    moves = {"feature_scale": scale.to_dict(), "feature_range": "observed"}
    for order, norm, radius in BALLS:
        ball = {"radius": 0, "order": order, "norm": norm}
        bounds = WDROBoundEstimator(FrozenEstimator(model), **ball, **moves).fit(X, y)
        found, seconds = timed(bounds.certify, *test, radius)
        error, peer = found.error, (None, None)
        if order == norm == math.inf:
            peer = timed(peer_error, model, X, *test, radius * scale)
        yield {
            "order": order,
            "norm": norm,
            "radius": radius,
            "error": error.empirical,
            "worst error": f"{error.lower:.4f} to {error.upper:.4f}",
            "tightness": (error.upper - error.empirical) / (error.lower - error.empirical),
            "seconds": seconds,
            "Veritas, worst error": peer[0],
            "Veritas, seconds": peer[1],
        }


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    table = pd.DataFrame(rows(args.data)).replace({np.nan: None})
    report(args.output, "wdro_trees", table, ("g", "g", "g", ".4f", "", ".3f", ".1f", ".4f", ".1f"))
