"""The gap that new people get: a large table stands for the population, and a fit sees a sample.

Each draw is fitted by the default, by ``margin=None`` and, for the first few, by the peers. Three
more fits at other bounds trace the accuracy that each way of fitting has at a given gap.
"""

import time
import warnings
from dataclasses import dataclass, field
from functools import cache
from itertools import product

import _peers
import numpy as np
import pandas as pd
from _common import load_by_sex, load_national, parser, read, report
from _tables import COVERAGE_CATEGORIES
from joblib import Parallel, delayed
from lightgbm import LGBMClassifier
from probabilities import surname_probabilities
from threadpoolctl import threadpool_limits

from skfairdro import ConstrainedNNClassifier, ConstrainedNNRegressor, audit
from skfairdro.metrics import fairness_gap

MOST_NEW_ROWS = 60_000
PEERS = {"fairlearn": _peers.exponentiated_gradient, "OxonFair": _peers.oxonfair}


@dataclass(frozen=True)
class Setting:
    population: str
    rows: int
    bound: float
    constraint: str = "demographic_parity"
    variant: str = ""
    options: dict = field(default_factory=dict)  # of the estimator, and of the gap

    @property
    def plain(self):
        """Whether the peers can be asked the same."""
        return self.constraint == "demographic_parity" and not self.variant


RATIO = {"reference_group": True, "pos_label": 1}
SETTINGS = {
    "Income, by sex": Setting("income", 5000, 0.03),
    "Income, by sex, more rows": Setting("income", 20_000, 0.02),
    "Income, sex by White": Setting("income, four groups", 5000, 0.1),
    "Adult, by sex": Setting("adult", 5000, 0.03),
    "HMDA 2024, by White": Setting("hmda", 5000, 0.03),
    "Coverage, by Black": Setting("coverage", 5000, 0.05),
    "Dutch census, by sex": Setting("dutch", 5000, 0.05),
    "Credit, by age": Setting("credit", 10_000, 0.03, variant="top"),
    "Texas, ratio for Black people": Setting("texas", 10_000, 0.08, "disparate_impact", "", RATIO),
    "Coverage, equalized odds": Setting("coverage", 20_000, 0.06, "equalized_odds"),
    "Adult, equalized odds": Setting("adult", 15_000, 0.05, "equalized_odds"),
    "Income, predictive parity": Setting("income", 5000, 0.07, "predictive_parity"),
    "Adult, around LightGBM": Setting("adult", 5000, 0.03, variant="estimator"),
    "Adult, from probabilities": Setting("adult", 10_000, 0.03, variant="probabilities"),
    "Log wages, by ethnicity": Setting("wages", 8000, 0.05, "mean_parity", "regressor"),
    "Income, by sex, few rows": Setting("income", 800, 0.05),
    "Income, equal opportunity by race": Setting("income, races", 10_000, 0.1, "equal_opportunity"),
}


@cache
def population(folder, name):
    """Inputs, targets and groups."""
    if name.startswith("income"):
        X, y, people = load_national(folder)
        sex, race = people["SEX"], people["RAC1P"]
        groups = {"income": sex, "income, four groups": 2 * sex + (race == 1)}
        return X, y, groups.get(name, race.where(race.isin([1, 2, 6]), 9))
    if name in ("adult", "dutch"):
        X, y, groups = load_by_sex(folder, name)
    else:
        file, target, group, dropped = {
            "hmda": ("hmda_2024_approval", "approved", "race_group == 'White'", "race_group"),
            "coverage": ("acs_public_coverage_2018_us_sample", "PUBCOV", "RAC1P == 2", "SEX RAC1P"),
            "credit": ("give_me_some_credit", "SeriousDlqin2yrs", "age >= 62", "age"),
            "texas": (
                "hmda_2022_texas",
                "approved",
                "race != 3",
                "race applicant_sex applicant_age",
            ),
            "wages": ("cps1988_wages", "wage", "ethnicity == 'afam'", "ethnicity"),
        }[name]
        frame = read(folder, file).rename(columns={"applicant_race-1": "race"})
        X, groups = frame.drop(columns=[target, *dropped.split()]), frame.eval(group)
        y = np.log(frame[target]) if name == "wages" else frame[target].astype(int)
    text = [c for c in X if c in COVERAGE_CATEGORIES or not pd.api.types.is_numeric_dtype(X[c])]
    return X.astype(dict.fromkeys(text, "category")), y, groups.rename("group")


class Draw:
    """Training rows of a population, and other rows of it."""

    def __init__(self, folder, setting, seed):
        self.setting, self.seed = setting, seed
        parts, n = population(folder, setting.population), setting.rows
        order = np.random.default_rng([seed, n]).permutation(len(parts[0]))
        self.train = [part.iloc[order[:n]] for part in parts]
        self.new = [part.iloc[order[n : n + MOST_NEW_ROWS]] for part in parts]
        self.asked = {"constraint": setting.constraint, **setting.options}

    def ours(self, factor=1.0, **parameters):
        (X, y, groups), variant = self.train, self.setting.variant
        kind = ConstrainedNNRegressor if variant == "regressor" else ConstrainedNNClassifier
        model = kind(bound=factor * self.setting.bound, random_state=self.seed, **self.asked)
        if variant == "estimator":
            parameters["estimator"] = LGBMClassifier(n_jobs=1, verbose=-1)
        elif variant == "top":
            parameters["selection_rate"] = 0.1
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            start = time.process_time()
            model.set_params(**parameters).fit(X, y, **self.given(groups))
            seconds = time.process_time() - start
        low, high = model.cross_fitted_interval_ or (np.nan, np.nan)
        warned = any("cannot support" in str(each.message) for each in caught)
        found = {"seconds": seconds, "feasible": model.feasible_ and not warned}
        return model, found | {"low": low, "high": high} | self.score(model.predict(self.new[0]))

    def given(self, groups):
        """What a model or a report is told of the groups."""
        if self.setting.variant != "probabilities":
            return {"sensitive_features": groups}
        proba = surname_probabilities(groups == "Male", 2, np.random.default_rng(self.seed))
        return {"sensitive_proba": proba.set_axis(groups.index)}

    def peer(self, fit):
        X, y, groups = self.train
        task = _peers.Task(self.setting.constraint, self.setting.bound, groups.nunique() > 2)
        predict = fit(X, y, pd.factorize(groups)[0], task, self.seed)
        return self.score(np.asarray(predict(self.new[0], None)))

    def score(self, predicted):
        _, y, groups = self.new
        regression = self.setting.variant == "regressor"
        loss = {"loss": "squared_error"} if regression else {}
        gap = fairness_gap(y, predicted, sensitive_features=groups, **self.asked, **loss)
        error = np.mean((y - predicted) ** 2) / y.var() if regression else np.mean(y != predicted)
        return {"gap": gap, "accuracy": 1 - error}

    def audited_width(self, model):
        """Of the report's interval, on as many new rows as the fit had."""
        X, y, groups = (part.iloc[: self.setting.rows] for part in self.new)
        regression = self.setting.variant == "regressor"
        answers = {"model": model, "X": X} if regression else {"y_pred": model.predict(X)}
        gaps = audit(**answers, y=y, **self.given(groups), **self.asked).gaps
        return float(
            np.ptp(gaps.loc[self.setting.constraint, ["gap_low", "gap_high"]].to_numpy(float))
        )

    def sampling_error(self, model):
        """From the new rows alone: the error of the widest pair, and the gap of chance 9 in 10."""
        (X, y, groups), setting = self.new, self.setting
        predicted = pd.Series(model.predict(X), X.index)
        labels = {"equal_opportunity": [1], "equalized_odds": [0, 1]}.get(setting.constraint)
        errors, subsets = [], [y == label for label in labels] if labels else [y.notna()]
        if setting.constraint == "predictive_parity":
            subsets, predicted = [predicted == 1], y
        for rows in subsets:
            sizes = groups[rows].value_counts().to_numpy() * setting.rows / len(X)
            unit = predicted[rows].mean() if setting.constraint == "disparate_impact" else 1
            errors.append(predicted[rows].std() / unit / np.sqrt(sizes))
        errors = np.array(errors)
        if (proba := self.given(groups).get("sensitive_proba")) is not None:
            errors *= np.std(groups == "Male") / proba["in"].std()
        draws = errors * np.random.default_rng(0).normal(size=(10_000, *errors.shape))
        pair = np.sqrt(np.sort(errors**2)[:, -2:].sum(axis=1).max())
        return {"error": pair, "chance": np.quantile(np.ptp(draws, axis=2).max(axis=1), 0.9)}


def run(folder, name, seed, n_traced, n_peers):
    warnings.simplefilter("ignore")
    threadpool_limits(1)
    draw = Draw(folder, SETTINGS[name], seed)
    model, default = draw.ours()
    unmargined, plain = draw.ours(margin=None)
    found = {"default": default, "margin=None": plain}
    if seed % 1000 < n_traced:
        default |= draw.sampling_error(unmargined) | {"audited": draw.audited_width(model)}
        found |= {f"default x{f}": draw.ours(f)[1] for f in (1.5, 2.25)}
        found["margin=None x0.3"] = draw.ours(0.3, margin=None)[1]
    if seed % 1000 < n_peers and draw.setting.plain:
        found |= {peer: draw.peer(fit) for peer, fit in PEERS.items()}
    return [{"setting": name, "seed": seed, "fit": fit, **each} for fit, each in found.items()]


def lead_at_equal_gap(runs, others):
    """The default's accuracy less that of ``others``, at their mean gaps that it reaches too."""
    theirs = runs[runs["fit"].str.startswith(others)]
    shared = runs[
        runs["seed"].isin(theirs["seed"])
        & runs["seed"].isin(runs["seed"][runs["fit"] == "default x1.5"])
    ]
    means = shared.groupby("fit")[["gap", "accuracy"]].mean().sort_values("gap")
    ours, theirs = (means[means.index.str.startswith(start)] for start in ("default", others))
    if theirs.empty:
        return np.nan
    ours_there = np.interp(theirs["gap"], ours["gap"], ours["accuracy"], np.nan, np.nan)
    return (ours_there - theirs["accuracy"]).mean()


def summary(name, runs):
    bound = SETTINGS[name].bound
    by_fit = dict(list(runs.groupby("fit")))
    default = by_fit["default"]

    def cell(fit):
        if (own := by_fit.get(fit)) is None:
            return ""
        gap, broken = own["gap"].mean(), (own["gap"] > bound).mean()
        return f"{gap:.3f} / {broken:.0%} / {own['accuracy'].mean():.3f}"

    main = {"Setting": name, "Rows": f"{SETTINGS[name].rows:,}", "Bound": bound}
    main["Rows suffice"] = "yes" if default["chance"].mean() <= bound else "no"
    main |= {fit: cell(fit) for fit in ("default", "margin=None", *PEERS)}
    details = {
        "Setting": name,
        "Errors inside": (bound - default["gap"].mean()) / default["error"].mean(),
        "Feasible, no warning": default["feasible"].mean(),
        "Interval covers": default["gap"].between(default["low"], default["high"]).mean(),
        "Width to audit's": (default["high"] - default["low"]).mean() / default["audited"].mean(),
        "CPU to margin=None": default["seconds"].sum() / by_fit["margin=None"]["seconds"].sum(),
    }
    leads = {f"Lead on {o}": lead_at_equal_gap(runs, o) for o in ("margin=None", *PEERS)}
    return main, details | leads


def many_groups(folder):
    """CPU seconds on 20,000 rows, with random strata of the two sexes or random groups."""
    X, y, sex = (part.sample(20_000, random_state=0) for part in population(folder, "income"))
    for kind, margin in product(("strata", "groups"), ("auto", None)):
        row = {"Many": kind, "`margin`": str(margin)}
        for count in (20, 200):
            codes = np.random.default_rng(0).integers(count, size=len(X))
            given = {"sensitive_features": sex, "control_features": codes}
            given = given if kind == "strata" else {"sensitive_features": codes}
            start = time.process_time()
            ConstrainedNNClassifier(margin=margin, random_state=0).fit(X, y, **given)
            row[f"CPU s for {count}"] = time.process_time() - start
        yield row


def main():
    arguments = parser(__doc__)
    arguments.add_argument(
        "--draws", type=int, nargs=3, default=(40, 12, 4), help="all, traced, peers"
    )
    arguments.add_argument("--first-seed", type=int, default=1000, help="a multiple of 1,000")
    arguments.add_argument("--only", nargs="+", default=[""], help="parts of the settings' names")
    arguments.add_argument("--jobs", type=int, default=1)
    args = arguments.parse_args()
    warnings.simplefilter("ignore")
    report(args.output, "new_rows_many", pd.DataFrame(many_groups(args.data)), ".1f")
    seeds, rows = range(args.first_seed, args.first_seed + args.draws[0]), []
    for name in (name for name in SETTINGS if any(part in name for part in args.only)):
        jobs = (delayed(run)(args.data, name, seed, *args.draws[1:]) for seed in seeds)
        done = Parallel(args.jobs, backend="multiprocessing")(jobs)
        runs = pd.DataFrame([row for found in done for row in found])
        rows.append(summary(name, runs))
        print(*rows[-1], sep="\n", flush=True)
    gaps, details = (pd.DataFrame(table) for table in zip(*rows, strict=True))
    report(args.output, "new_rows", gaps)
    report(
        args.output,
        "new_rows_details",
        details.round(4).replace({np.nan: None}),
        ("", *[".2f"] * 5, *["+.4f"] * 3),
    )


if __name__ == "__main__":
    main()
