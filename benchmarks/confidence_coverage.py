"""How often a fit claims a bound that the population breaks, and what a certificate costs.

The national income table is the population, and each sample is drawn from it with replacement.
Every fit is logged as it ends, so an interrupted run carries on where it stopped.
"""

import itertools
import warnings
from pathlib import Path
from typing import NamedTuple

import _common
import numpy as np
import pandas as pd
from fairlearn.postprocessing import ThresholdOptimizer
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from tqdm.auto import tqdm

from skfairdro import ConstrainedNNClassifier

METHODS = ["confidence=0.95", "confidence=None", "fairlearn"]
SIZES = [5_000, 20_000]
CRITERIA = ["demographic_parity", "equalized_odds"]
BOUNDS = {2: 0.05, 3: 0.10, 4: 0.10}  # by the number of groups
CROSSED = [2, 4]
ATTRIBUTES = {"sex": 2, "race": 3}
REFERENCES = {3: 0}  # the three races are compared only with White
SOUTH = ["AL", "AR", "FL", "GA", "KY", "LA", "MS", "NC", "OK", "SC", "TN", "TX", "VA", "WV"]
SETTING = ["rows", "criterion", "groups"]
KEY = ["method", *SETTING, "seed"]
LOGGED = [*KEY, "claimed", "upper", "gap", "accuracy"]
STAGES = [45_000, 120_000, 300_000, None]


class Case(NamedTuple):
    """A fit with ``confidence=0.95`` and the options of fair lending."""

    criterion: str
    attributes: tuple[str, ...]
    x_val: bool = False
    shifted: bool = False


CASES = {
    "each attribute": Case(CRITERIA[0], ("sex", "race")),
    "each attribute (odds)": Case(CRITERIA[1], ("sex", "race")),
    "X_val": Case(CRITERIA[0], ("sex",), x_val=True),
    "X_val and y_val (odds)": Case(CRITERIA[1], ("sex",), x_val=True),
    "each attribute and X_val from the South": Case(CRITERIA[0], ("sex", "race"), True, True),
}
CASE_ROWS = 10_000  # to train on, and as many to test


class Population:
    def __init__(self, folder):
        X, y, sensitive = _common.load_national(folder)
        order = np.random.default_rng(0).permutation(len(y))
        self.X, self.y, sensitive = X.iloc[order], y.to_numpy()[order], sensitive.iloc[order]
        female, race = (sensitive["SEX"] == 2).to_numpy(int), sensitive["RAC1P"].to_numpy(int)
        self.groups = {2: female, 3: race.clip(max=3) - 1, 4: female + 2 * (race == 1)}
        self.everyone, self.south = np.arange(len(y)), sensitive["STATE"].isin(SOUTH).to_numpy()
        one_hot = OneHotEncoder(min_frequency=0.001), _common.ACS_CATEGORIES
        encoder = make_column_transformer(one_hot, remainder=StandardScaler())
        self.one_hot = encoder.fit_transform(self.X).tocsr()

    def gap(self, rows, predicted, criterion, n_groups):
        """The gap on some rows, and its standard error if they were drawn with replacement."""
        cells = self.groups[n_groups][rows] + n_groups * self.y[rows] * (criterion == CRITERIA[1])
        counts = np.bincount(cells)
        rates = np.bincount(cells, predicted) / counts
        by_label = rates.reshape(-1, n_groups)
        top = by_label[:, REFERENCES[n_groups]] if n_groups in REFERENCES else by_label.max(axis=1)
        variance = np.sort(rates * (1 - rates) / counts)[-2:].sum()
        return (top - by_label.min(axis=1)).max(), np.sqrt(variance)

    def measure(self, predict, criterion, limits, among):
        """Gaps and the accuracy, on enough of the rows ``among`` to tell each from its limits.

        ``limits`` and the gaps are keyed by the number of groups.
        """
        predicted = np.empty(0)
        for stop in STAGES:
            rows = among[:stop]
            predicted = np.append(predicted, predict(rows[len(predicted) :]))
            found = {n: self.gap(rows, predicted, criterion, n) for n in limits}
            unseen = np.sqrt(1 - len(rows) / len(among))
            if not unseen or not any(
                abs(gap - limit) <= 4 * error * unseen
                for n, (gap, error) in found.items()
                for limit in limits[n]
            ):
                break
        accuracy = np.mean((predicted == self.y[rows])[: STAGES[0]])
        return {n: gap for n, (gap, _) in found.items()}, accuracy


def outcomes(population, predict, criterion, claimed, uppers, among):
    """For each number of groups in ``uppers``: the claim, upper bound, true gap and accuracy."""
    limits = {n: [BOUNDS[n] if claimed else np.nan, upper] for n, upper in uppers.items()}
    gaps, accuracy = population.measure(predict, criterion, limits, among)
    return {n: (claimed, upper, gaps[n], accuracy) for n, upper in uppers.items()}


def run_case(population, case, seed):
    """The ``outcomes`` of one fit, on the population that its tested rows come from."""
    rng, everyone = np.random.default_rng([seed, CASE_ROWS]), population.everyone
    south = population.south
    source, target = (everyone[~south], everyone[south]) if case.shifted else (everyone, everyone)
    rows, held = rng.choice(source, CASE_ROWS), rng.choice(target, CASE_ROWS)
    sizes = {name: ATTRIBUTES[name] for name in case.attributes}
    people = pd.DataFrame({name: population.groups[n] for name, n in sizes.items()})
    model = ConstrainedNNClassifier(
        case.criterion,
        {name: BOUNDS[n] for name, n in sizes.items()},
        reference_group={name: REFERENCES[n] for name, n in sizes.items() if n in REFERENCES},
        confidence=0.95,
        pos_label=1,
        random_state=seed,
    )

    def given(rows):
        return population.X.iloc[rows].reset_index(drop=True), people.iloc[rows].to_dict("list")

    validation = {}
    if case.x_val:
        validation["X_val"], validation["sensitive_features_val"] = given(held)
        if case.criterion == CRITERIA[1]:
            validation["y_val"] = population.y[held]
    else:
        rows = np.append(rows, held)
    X, groups = given(rows)
    model.fit(X, population.y[rows], sensitive_features=groups, **validation)
    uppers = {n: model.gap_upper_bound_[name] for name, n in sizes.items()}

    def predict(part):
        return model.predict(population.X.iloc[part])

    return outcomes(population, predict, case.criterion, model.feasible_, uppers, target)


def run(population, method, n_rows, criterion, n_groups, seed):
    """The ``outcomes`` of one fit."""
    if method in CASES:
        return run_case(population, CASES[method], seed)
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
            return model.predict(X[part], sensitive_features=groups[part], random_state=len(part))

    else:
        confidence = 0.95 if method == METHODS[0] else None
        model = ConstrainedNNClassifier(criterion, bound, confidence=confidence, random_state=seed)
        model.fit(population.X.iloc[rows], population.y[rows], sensitive_features=groups[rows])
        claimed, upper = model.feasible_, model.gap_upper_bound_

        def predict(part):
            return model.predict(population.X.iloc[part])

    return outcomes(population, predict, criterion, claimed, {n_groups: upper}, population.everyone)


def share(flags):
    return f"{flags.sum()}/{len(flags)} ({flags.mean():.1%})"


def summary(lines):
    """The figures of one setting, from a line for each attribute of each of its fits."""
    fits = lines.groupby("seed")
    return {
        "certified": share(fits["claimed"].all()),
        "claimed and broken": share(fits["false"].any()),
        "gap above gap_upper_bound_": share(lines["gap"] > lines["upper"]),
        "accuracy, %": 100 * lines["accuracy"].mean(),
    }


def report_one_gap(log, folder):
    table = []
    for (n_rows, method), fits in log.groupby(["rows", "method"], sort=False):
        claimed, above = fits[fits["claimed"]], fits["gap"] > fits["upper"]
        table.append(
            {
                "rows": 2 * n_rows if method in CASES else n_rows,
                "method": method,
                "claimed": share(fits["claimed"]),
                "claimed and broken": share(fits["false"]),
                "gap above gap_upper_bound_": share(above) if fits["upper"].notna().any() else "",
                "gap if claimed, points": 100 * claimed["gap"].mean(),
                "accuracy if claimed, %": 100 * claimed["accuracy"].mean(),
                "accuracy, %": 100 * fits["accuracy"].mean(),
            }
        )
    _common.report(folder, "confidence_one_gap", pd.DataFrame(table), ".2f")


def report_several_gaps(log, folder):
    table = [
        {"setting": f"{n_rows:,} rows, {criterion}, {n_groups} groups"} | summary(lines)
        for (n_rows, criterion, n_groups), lines in log[log["method"] == METHODS[0]].groupby(
            SETTING
        )
    ]
    for name, lines in log[log["method"].isin(CASES)].groupby("method", sort=False):
        table.append({"setting": name} | summary(lines))
    _common.report(folder, "confidence_several_gaps", pd.DataFrame(table), ".2f")


def has_one_gap(method, n_rows, criterion, n_groups):
    one_attribute = method not in CASES or len(CASES[method].attributes) == 1
    return one_attribute and criterion == CRITERIA[0] and n_groups == 2


def main():
    parser = _common.parser(__doc__)
    parser.add_argument("--gaps", choices=["one", "several"], default="one")
    parser.add_argument("--samples", type=int, default=80, help="for confidence=0.95")
    parser.add_argument("--large-samples", type=int, help="for it on 20,000 rows, if fewer")
    parser.add_argument("--baseline-samples", type=int, default=25, help="for the other methods")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    population, one = Population(args.data), args.gaps == "one"
    path = Path(f"skfairdro-coverage-{args.gaps}.csv")
    if not path.exists():
        path.write_text(",".join(LOGGED) + "\n")
    done = set(pd.read_csv(path)[KEY].itertuples(index=False, name=None))
    cases = [(name, CASE_ROWS, case.criterion, ATTRIBUTES["sex"]) for name, case in CASES.items()]
    plain = itertools.product(SIZES, METHODS if one else METHODS[:1], CRITERIA, CROSSED)
    settings = [(method, n_rows, *rest) for n_rows, method, *rest in plain] + cases

    def n_samples(method, n_rows, *_):
        if method in METHODS[1:]:
            return args.baseline_samples
        return args.large_samples if args.large_samples and n_rows > SIZES[0] else args.samples

    tasks = [
        (*setting, seed)
        for seed in range(args.samples)
        for setting in settings
        if has_one_gap(*setting) == one and seed < n_samples(*setting)
    ]
    for task in tqdm([task for task in tasks if task not in done], disable=None):
        found = run(population, *task)
        lines = [",".join(map(str, [*task[:3], n, task[4], *rest])) for n, rest in found.items()]
        with path.open("a") as file:
            print(*lines, sep="\n", file=file)
    log = pd.read_csv(path)
    log["false"] = log["claimed"] & (log["gap"] > log["groups"].map(BOUNDS))
    (report_one_gap if one else report_several_gaps)(log, args.output)


if __name__ == "__main__":
    main()
