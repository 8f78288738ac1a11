"""How often new people get a gap over the bound: a large table stands for the population."""

import warnings
from dataclasses import dataclass
from functools import cache, partial

import _peers
import numpy as np
import pandas as pd
from _common import load_national, parser, read, report
from _tables import booster, load
from scipy.special import expit, logit

from skfairdro import ConstrainedNNClassifier, ConstrainedNNRegressor
from skfairdro.metrics import fairness_gap

SEEDS, MOST_NEW_ROWS = range(2000, 2030), 60_000
# Each peer, and the number of draws that it gets.
PEERS = {
    "fairlearn": (_peers.exponentiated_gradient, 8),
    "OxonFair": (partial(_peers.oxonfair, folds=3), 16),
    "hybrid": (partial(_peers.oxonfair, folds=3, hybrid=True), 16),
}


@dataclass(frozen=True)
class Setting:
    population: str
    rows: int
    bound: float
    constraint: str = "demographic_parity"
    peers: bool = False
    selection_rate: float | None = None
    correlation: float | None = None  # if given, the fit sees only probabilities of the groups


SETTINGS = {
    "Dutch census, sex": Setting("Dutch census", 5000, 0.05, peers=True),
    "Texas, race": Setting("Texas", 10_000, 0.03, peers=True),
    "Wages, ethnicity": Setting("Wages", 10_000, 0.04, peers=True),
    "HMDA, race": Setting("HMDA", 5000, 0.03, peers=True),
    "Income, few rows": Setting("income by sex", 800, 0.05, peers=True),
    "Income, equalized odds": Setting("income by sex", 10_000, 0.05, "equalized_odds"),
    "Income, four races": Setting("income by race", 10_000, 0.1, "equal_opportunity"),
    "Credit, top tenth": Setting("Give Me Some Credit", 10_000, 0.03, selection_rate=0.1),
    "Log wages": Setting("log wages", 8000, 0.05, "mean_parity"),
    "Adult, probabilities": Setting("Adult", 10_000, 0.03, correlation=0.0),
    "Adult, biased probabilities": Setting("Adult", 10_000, 0.03, correlation=-0.1),
}


@cache
def population(folder, name):
    """Inputs, targets and groups."""
    if name.startswith("income"):
        X, y, people = load_national(folder)
        race = people["RAC1P"].where(people["RAC1P"].isin([1, 2, 6]), 9)
        return X, y, race if name.endswith("race") else people["SEX"] == 2
    if name == "log wages":
        frame = read(folder, "cps1988_wages")
        return frame.drop(columns=["wage", "ethnicity"]), np.log(frame["wage"]), frame["ethnicity"]
    return load(folder, name, None)


def probabilities(X, y, member, correlation, seed):
    """Bayes's rule on a normal signal, such as a surname, whose groups are two deviations apart.

    Within each group, the signal has this correlation with the rank of a person's score.
    """
    scores = pd.Series(booster(seed).fit(X, y).predict_proba(X)[:, 1], X.index)
    ranks = (scores.groupby(member).rank(pct=True) - 0.5) * np.sqrt(12)
    fresh = np.random.default_rng(seed).normal(size=len(X))
    signal = 2 * (member - 0.5) + correlation * ranks + np.sqrt(1 - correlation**2) * fresh
    chance = expit(logit(member.mean()) + 2 * signal)
    return pd.DataFrame({"in": chance, "out": 1 - chance})


def ours(setting, X, y, groups, seed):
    """A default fit, and whether it says that it may not keep its bound."""
    kind = ConstrainedNNClassifier
    if setting.constraint == "mean_parity":
        kind = ConstrainedNNRegressor
    model = kind(constraint=setting.constraint, bound=setting.bound, random_state=seed)
    if setting.selection_rate:
        model.set_params(selection_rate=setting.selection_rate)
    given = {"sensitive_features": groups}
    if setting.correlation is not None:
        given = {"sensitive_proba": probabilities(X, y, groups, setting.correlation, seed)}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.fit(X, y, **given)
    return model, not model.feasible_ or any("cannot support" in str(w.message) for w in caught)


def score(setting, predicted, y, groups):
    regression = setting.constraint == "mean_parity"
    options = {"constraint": setting.constraint} | ({"loss": "squared_error"} if regression else {})
    gap = fairness_gap(y, predicted, sensitive_features=groups, **options)
    error = np.mean((y - predicted) ** 2) / y.var() if regression else np.mean(y != predicted)
    return {"gap": gap, "broken": gap > setting.bound, "accuracy": 1 - error}


def draw(parts, setting, seed):
    """Fit each method on a sample of the population, and measure it on other rows."""
    order = np.random.default_rng([seed, setting.rows]).permutation(len(parts[0]))
    X, y, groups = (part.iloc[order[: setting.rows]] for part in parts)
    X_new, *truth = (part.iloc[order[setting.rows :][:MOST_NEW_ROWS]] for part in parts)
    model, warned = ours(setting, X, y, groups, seed)
    yield {"method": "skfairdro", "warned": warned} | score(setting, model.predict(X_new), *truth)
    for name, (fit, n_draws) in PEERS.items():
        if setting.peers and seed in SEEDS[:n_draws]:
            predict = fit(X, y.to_numpy(), groups.to_numpy(int), setting.bound, seed)
            yield {"method": name} | score(setting, np.asarray(predict(X_new, None)), *truth)


def summary(folder, name):
    setting = SETTINGS[name]
    parts = population(folder, setting.population)
    runs = pd.DataFrame(run for seed in SEEDS for run in draw(parts, setting, seed))
    means = runs.set_index("method").astype(float).groupby("method", sort=False).mean()
    row = {"Setting": name, "Rows": f"{setting.rows:,}", "Bound": setting.bound}
    row |= {"Our gap": means.loc["skfairdro", "gap"], "Warned": means.loc["skfairdro", "warned"]}
    print(name, means, sep="\n", flush=True)
    if setting.peers:  # OxonFair gets the better of its two searches
        best = means.loc[["OxonFair", "hybrid"], "broken"].idxmin()
        means = means.loc[["skfairdro", "fairlearn", best]].rename({best: "OxonFair"})
    return row | {m.Index: f"{m.broken:.0%} ({m.accuracy:.3f})" for m in means.itertuples()}


def main():
    args = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    table = pd.DataFrame([summary(args.data, name) for name in SETTINGS])
    report(args.output, "new_rows", table, ("", "", ".2f", ".3f", ".0%", "", "", ""))


if __name__ == "__main__":
    main()
