"""The true gap of a model that was bounded on simulated probabilities of the groups."""

import warnings

import numpy as np
import pandas as pd
from _common import load_by_sex, parser, report
from scipy.special import expit, logit
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_predict

from skfairdro import ConstrainedNNClassifier

BOUND, SEEDS = 0.02, range(5)
SOURCES = [("outside X", strength) for strength in (0.5, 1, 2, 3)]
SOURCES += [("X", 0), ("X and a signal outside it", 1)]
SOURCES += [(f"a signal that {way} with the score", 2) for way in ("rises", "falls")]


def as_frame(chance):
    return pd.DataFrame({"in": np.asarray(chance), "out": 1 - np.asarray(chance)})


def surname_probabilities(member, strength, rng, prior=None, shared=0.0):
    """Bayes's rule on a normal signal whose means in the two groups are ``strength`` apart.

    ``shared`` is a part of the signal's noise, with a variance below one, that is not fresh.
    """
    member = np.asarray(member)
    noise = shared + np.sqrt(1 - np.var(shared)) * rng.normal(size=len(member))
    prior = member.mean() if prior is None else prior
    return as_frame(expit(logit(prior) + strength * (strength * (member - 0.5) + noise)))


def main():
    args = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    X, y, sex = load_by_sex(args.data, "adult")
    X, man = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category")), sex == "Male"
    boosting = HistGradientBoostingClassifier(random_state=0)
    from_X, score = (
        cross_val_predict(boosting, X, target, cv=3, method="predict_proba")[:, 1].clip(
            1e-4, 0.9999
        )
        for target in (man, y)
    )
    ranks = pd.Series(score, X.index).groupby(man).rank(pct=True).to_numpy()
    within = 0.1 * (ranks - 0.5) * np.sqrt(12)  # a correlation of 0.1 in each group

    def simulate(source, strength, rng):
        if source == "X":
            return as_frame(from_X)
        shared = within * (("rises" in source) - ("falls" in source))
        prior = from_X if source.startswith("X") else None
        return surname_probabilities(man, strength, rng, prior, shared)

    def true_gap(model):
        rates = pd.Series(model.predict(X), X.index).groupby(man).mean()
        return rates[True] - rates[False]

    rows = []
    for source, strength in SOURCES:
        runs = []
        for seed in SEEDS:
            proba = simulate(source, strength, np.random.default_rng(seed))
            model = ConstrainedNNClassifier(bound=BOUND, margin=None, random_state=seed)
            guessed = true_gap(model.fit(X, y, sensitive_features=proba["in"].to_numpy() > 0.5))
            model.fit(X, y, sensitive_proba=proba)
            right = np.mean((proba["in"].to_numpy() > 0.5) == man)
            error = np.std(model.predict(X)) / np.std(proba["in"]) / np.sqrt(len(X))
            runs.append([right, model.gap_, error, true_gap(model), guessed])
        means, spread = np.mean(runs, axis=0), np.ptp(np.array(runs)[:, 3])
        rows.append([source, strength or "", *means[:4], spread, means[4]])
    columns = ["probabilities from", "strength", "likeliest group right", "`gap_`"]
    columns += ["its standard error", "true gap", "its range", "true gap, by likeliest group"]
    report(
        args.output, "probabilities", pd.DataFrame(rows, columns=columns), ("", "g", *[".3f"] * 6)
    )


if __name__ == "__main__":
    main()
