"""How often a fit claims a bound that the population breaks, and what a certificate costs.

The national income table is the population, and each sample is drawn from it with replacement.
Every fit is logged as it ends, so an interrupted run carries on where it stopped.
"""

import itertools
import warnings
from pathlib import Path

import _common
import numpy as np
import pandas as pd
from fairlearn.postprocessing import ThresholdOptimizer
from scipy.stats import binomtest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from tqdm.auto import tqdm

from skfairdro import ConstrainedNNClassifier

METHODS = ["confidence=0.95", "confidence=None", "fairlearn"]
SIZES = [5_000, 20_000]
CRITERIA = ["demographic_parity", "equalized_odds"]
BOUNDS = {2: 0.05, 4: 0.10}  # by the number of groups
SETTING = ["rows", "criterion", "groups"]
KEY = ["method", *SETTING, "seed"]
LOGGED = [*KEY, "claimed", "upper", "gap", "accuracy"]
STAGES = [45_000, 120_000, 300_000, None]


class Population:
    def __init__(self, folder):
        X, y, sensitive = _common.load_national(folder)
        order = np.random.default_rng(0).permutation(len(y))
        self.X, self.y = X.iloc[order], y.to_numpy()[order]
        female = (sensitive["SEX"] == 2).to_numpy(int)[order]
        self.groups = {2: female, 4: female + 2 * (sensitive["RAC1P"] == 1).to_numpy()[order]}
        one_hot = OneHotEncoder(min_frequency=0.001), _common.ACS_CATEGORIES
        encoder = make_column_transformer(one_hot, remainder=StandardScaler())
        self.one_hot = encoder.fit_transform(self.X).tocsr()

    def measure(self, predict, criterion, n_groups, limits):
        """The gap and the accuracy, on enough rows to tell on which side of each limit it is."""
        predicted = np.empty(0)
        for stop in STAGES:
            predicted = np.append(predicted, predict(slice(len(predicted), stop)))
            y, groups = self.y[:stop], self.groups[n_groups][:stop]
            cells = groups + n_groups * y * (criterion == "equalized_odds")
            counts = np.bincount(cells)
            rates = np.bincount(cells, predicted) / counts
            gap = np.ptp(rates.reshape(-1, n_groups), axis=1).max()
            variance = np.sort(rates * (1 - rates) / counts)[-2:].sum()
            error = np.sqrt(variance * (1 - len(y) / len(self.y)))
            if all(abs(gap - limit) > 4 * error for limit in limits):
                break
        return gap, np.mean((predicted == y)[: STAGES[0]])


def run(population, method, n_rows, criterion, n_groups, seed):
    """Whether one fit claims its bound, its upper bound, and its true gap and accuracy."""
    rows = np.random.default_rng([seed, n_rows]).integers(len(population.y), size=n_rows)
    groups, bound = population.groups[n_groups], BOUNDS[n_groups]
    if method == "fairlearn":
        claimed, upper = True, np.nan
        base = LogisticRegression(max_iter=300).fit(population.one_hot[rows], population.y[rows])
        # fairlearn takes no sparse input, so it gets the model's score as its only column.
        X = base.decision_function(population.one_hot)[:, None]
        tol = bound if criterion == "demographic_parity" else None
        model = ThresholdOptimizer(estimator=LogisticRegression(), constraints=criterion, tol=tol)
        model.fit(X[rows], population.y[rows], sensitive_features=groups[rows])

        def predict(part):
            return model.predict(X[part], sensitive_features=groups[part], random_state=part.start)

    else:
        confidence = 0.95 if method == METHODS[0] else None
        model = ConstrainedNNClassifier(criterion, bound, confidence=confidence, random_state=seed)
        model.fit(population.X.iloc[rows], population.y[rows], sensitive_features=groups[rows])
        claimed, upper = model.feasible_, model.gap_upper_bound_

        def predict(part):
            return model.predict(population.X.iloc[part])

    limits = [limit for limit in (bound if claimed else np.nan, upper) if np.isfinite(limit)]
    return claimed, upper, *population.measure(predict, criterion, n_groups, limits)


def share(flags):
    return f"{flags.sum()}/{len(flags)} ({flags.mean():.1%})"


def report(log, folder):
    log = log.assign(bound=log["groups"].map(BOUNDS))
    log["false"] = log["claimed"] & (log["gap"] > log["bound"])
    shares = log.groupby([*SETTING, "bound", "method"])["false"].agg(share).unstack()
    _common.report(folder, "confidence_coverage", shares.reset_index(), ".2f")
    table = []
    for setting, fits in log.groupby([*SETTING, "bound"]):
        ours, plain = (fits[fits["method"] == name].set_index("seed") for name in METHODS[:2])
        interval = binomtest(int(ours["claimed"].sum()), len(ours)).proportion_ci()
        table.append(
            dict(zip([*SETTING, "bound"], setting, strict=True))
            | {
                "certified": share(ours["claimed"]),
                "95% interval": f"{interval.low:.0%} to {interval.high:.0%}",
                "gap above gap_upper_bound_": share(ours["gap"] > ours["upper"]),
                "accuracy, %": 100 * ours["accuracy"].mean(),
                "cost, points": 100 * (plain["accuracy"] - ours["accuracy"]).mean(),
            }
        )
    _common.report(folder, "confidence_usefulness", pd.DataFrame(table), ".2f")


def main():
    parser = _common.parser(__doc__)
    parser.add_argument("--samples", type=int, default=200, help="for confidence=0.95")
    parser.add_argument("--baseline-samples", type=int, default=200, help="for the other two")
    parser.add_argument("--log", type=Path, default=Path("skfairdro-coverage.csv"))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    population = Population(args.data)
    if not args.log.exists():
        args.log.write_text(",".join(LOGGED) + "\n")
    done = set(pd.read_csv(args.log)[KEY].itertuples(index=False, name=None))
    tasks = [
        (method, *setting, seed)
        for seed in range(args.samples)
        for method in (METHODS if seed < args.baseline_samples else METHODS[:1])
        for setting in itertools.product(SIZES, CRITERIA, BOUNDS)
    ]
    for task in tqdm([task for task in tasks if task not in done], disable=None):
        line = ",".join(map(str, [*task, *run(population, *task)]))
        with args.log.open("a") as file:
            print(line, file=file)
    report(pd.read_csv(args.log), args.output)


if __name__ == "__main__":
    main()
