"""How often a fit with ``confidence`` claims a bound that the population breaks, and its cost.

The national income table is the population, and each sample is drawn from it with replacement.
"""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from _common import load_national, parser, report

from skfairdro import ConstrainedNNClassifier

BOUNDS = {"sex": 0.05, "race": 0.1}
REFERENCES = {"race": 0}  # the other races are compared only with White
STAGES = [45_000, 120_000, 300_000, None]  # rows of the population that are measured
N_PRICED = 8  # claims whose draws also get a default fit


class Setting(NamedTuple):
    rows: int
    draws: int
    criterion: str = "demographic_parity"
    attributes: tuple[str, ...] = ("sex",)


SETTINGS = {
    "Parity": Setting(5000, 100),
    "Parity, sex and race": Setting(20_000, 40, attributes=("sex", "race")),
    "Equalized odds": Setting(20_000, 40, "equalized_odds"),
    "Equalized odds, few rows": Setting(5000, 10, "equalized_odds"),
}


class Population:
    def __init__(self, folder):
        X, y, people = (part.sample(frac=1, random_state=0) for part in load_national(folder))
        self.X, self.y = X, y.to_numpy()
        self.groups = {
            "sex": (people["SEX"] == 2).to_numpy(int),
            "race": people["RAC1P"].to_numpy(int).clip(max=3) - 1,
        }

    def gap(self, predicted, criterion, attribute):
        """The gap on the first rows, and its standard error as an estimate of everyone's."""
        n, groups = len(predicted), self.groups[attribute]
        n_groups = groups.max() + 1
        cells = groups[:n] + n_groups * self.y[:n] * (criterion == "equalized_odds")
        counts = np.bincount(cells)
        rates = np.bincount(cells, predicted) / counts
        by_label = rates.reshape(-1, n_groups)
        top = by_label[:, REFERENCES[attribute]] if attribute in REFERENCES else by_label.max(1)
        variance = np.sort(rates * (1 - rates) / counts)[-2:].sum() * (1 - n / len(self.y))
        return (top - by_label.min(axis=1)).max(), np.sqrt(variance)

    def breaks(self, model, setting):
        """Whether a gap is over its bound, on enough rows to tell."""
        predicted = np.empty(0)
        for stop in STAGES:
            predicted = np.append(predicted, model.predict(self.X[len(predicted) : stop]))
            gaps = {a: self.gap(predicted, setting.criterion, a) for a in setting.attributes}
            if all(abs(gap - BOUNDS[a]) > 4 * error for a, (gap, error) in gaps.items()):
                break
        return any(gap > BOUNDS[a] for a, (gap, _) in gaps.items())

    def accuracy(self, model):
        return model.score(self.X[: STAGES[0]], self.y[: STAGES[0]])

    def fit(self, setting, seed, confidence):
        rows = np.random.default_rng([seed, setting.rows]).integers(len(self.y), size=setting.rows)
        model = ConstrainedNNClassifier(
            setting.criterion,
            {a: BOUNDS[a] for a in setting.attributes},
            reference_group={a: REFERENCES[a] for a in setting.attributes if a in REFERENCES},
            confidence=confidence,
            pos_label=1,
            random_state=seed,
        )
        groups = pd.DataFrame({a: self.groups[a][rows] for a in setting.attributes})
        X = self.X.iloc[rows].reset_index(drop=True)
        return model.fit(X, self.y[rows], sensitive_features=groups)


def summary(population, name):
    setting, claimed, false, costs = SETTINGS[name], 0, 0, []
    for seed in range(setting.draws):
        model = population.fit(setting, seed, 0.95)
        if model.feasible_:
            claimed += 1
            false += population.breaks(model, setting)
        if model.feasible_ and len(costs) < N_PRICED:
            default = population.fit(setting, seed, None)
            costs.append(population.accuracy(default) - population.accuracy(model))
    return {
        "Setting": name,
        "Rows": f"{setting.rows:,}",
        "Fits": setting.draws,
        "Claims": claimed,
        "False claims": false,
        "Accuracy lost": np.mean(costs) if costs else None,
    }


def main():
    args = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    population = Population(args.data)
    report(args.output, "confidence", pd.DataFrame(summary(population, n) for n in SETTINGS))


if __name__ == "__main__":
    main()
