"""CPU time and error of ``contributions``, beside those of shap's permutation explainer.

Ours is timed on all the applicants. shap explains one row after another, so it is timed on the
rows whose error is measured, once numba has compiled it, and its time is scaled up. It gets
numeric arrays and large batches, and several sizes of background and numbers of permutations.
"""

import time

import lightgbm
import numpy as np
import pandas as pd
import shap
from _common import parser, read, report

from skfairdro import ConstrainedNNClassifier
from skfairdro.inspection import contributions

APPLICANTS, CHECKED, TRUE_WALKS = 1000, 12, 14_000
# Rows of background, and pairs of permutations. shap's default is (100, 12) for 20 columns.
SETTINGS = [(100, 1), (100, 12), (300, 4), (700, 1), (700, 2), (700, 4), (700, 8), (700, 16)]
SETTINGS += [(3000, 4), (3000, 8)]


def load(folder, name):
    """Shuffled inputs with text as categories, labels, and how many rows train and compare."""
    if name == "German credit":
        X, target, good, n_reference = read(folder, "german_credit"), "credit", 1, 700
    else:
        X, target, good, n_reference = read(folder, "bank_marketing"), "y", "yes", 30_000
    X = X.sample(frac=1, random_state=0).reset_index(drop=True)
    y = (X.pop(target) == good).astype(int)
    text = X.columns.difference(X.select_dtypes("number").columns)
    return X.astype(dict.fromkeys(text, "category")), y, n_reference


def as_numbers(X):
    return np.column_stack([X[c].cat.codes if X[c].dtype == "category" else X[c] for c in X]) * 1.0


def on_numbers(model, dtypes):
    """The model's score as a function of what ``as_numbers`` gives."""

    def score(rows):
        columns = {
            name: pd.Categorical.from_codes(values.astype(int), dtype=dtype, validate=False)
            if dtype == "category"
            else values
            for (name, dtype), values in zip(dtypes.items(), rows.T, strict=True)
        }
        return model.decision_function(pd.DataFrame(columns, copy=False))

    return score


def near_exact(score, row, reference, rng):
    """Plain permutation sampling, in whole passes over the reference, each order also reversed."""
    starts = np.tile(reference, (-(-TRUE_WALKS // len(reference)), 1))
    walks, total = np.arange(len(starts)), np.zeros(len(row))
    orders, first = np.argsort(rng.random(starts.shape), axis=1), score(starts)
    for order in (orders, orders[:, ::-1]):
        mixed, before = starts.copy(), first
        for columns in order.T:
            mixed[walks, columns] = row[columns]
            after = score(mixed)
            total += np.bincount(columns, after - before, len(row))
            before = after
    return total / (2 * len(starts))


def timed(function, *args, **options):
    start = time.process_time()
    return function(*args, **options), time.process_time() - start


def compare(model, X, reference):
    """Our line, then shap's for each setting."""
    score, rng = on_numbers(model, X.dtypes), np.random.default_rng(0)
    rows, background = as_numbers(X[:CHECKED]), as_numbers(reference)
    truth = np.array([near_exact(score, row, background, rng) for row in rows])
    size = np.sqrt(np.mean(truth**2))

    def line(method, values, seconds):
        errors = np.abs(values - truth) / size
        found = {"RMS error": np.sqrt(np.mean(errors**2)), "largest error": errors.max()}
        return {"method": method, "seconds": seconds, **found}

    values, seconds = timed(contributions, model, X, reference=reference)
    lines = [line("contributions", values.to_numpy()[:CHECKED], seconds)]
    for n_background, n_orders in SETTINGS:
        if n_background > len(background):
            continue
        masker = shap.maskers.Independent(background, max_samples=n_background)
        explainer = shap.PermutationExplainer(score, masker, seed=0)
        walk = 2 * X.shape[1] + 1
        explainer(rows[:1], max_evals=walk, silent=True)
        found, seconds = timed(
            explainer, rows, max_evals=n_orders * walk, batch_size=10_000, silent=True
        )
        name = f"shap, {n_background} rows x {n_orders}"
        lines.append(line(name, found.values, seconds * len(X) / CHECKED))
    return pd.DataFrame(lines)


def against_the_best(lines):
    """Our line beside shap's quickest that is as accurate, or else its most accurate."""
    ours, peers = lines.iloc[0], lines[1:]
    enough = peers[peers["RMS error"] <= ours["RMS error"]]
    best = peers.loc[enough["seconds"].idxmin() if len(enough) else peers["RMS error"].idxmin()]
    return {
        **ours.drop("method"),
        "peer": best["method"],
        "peer's seconds": best["seconds"],
        "peer's RMS error": best["RMS error"],
        "ratio": ours["seconds"] / best["seconds"],
    }


def main():
    args = parser(__doc__).parse_args()
    summary = []
    for table in ("German credit", "Bank marketing"):
        X, y, n = load(args.data, table)
        models = {
            "default net": ConstrainedNNClassifier(None, random_state=0),
            "LightGBM": lightgbm.LGBMClassifier(n_jobs=1, verbose=-1, random_state=0),
        }
        for name, model in models.items():
            lines = compare(model.fit(X[:n], y[:n]), X[-APPLICANTS:][::-1], X[:n])
            print(f"\n{table}, {name}\n{lines.round(3).to_string(index=False)}", flush=True)
            summary.append({"table": table, "model": name, **against_the_best(lines)})
    report(args.output, "reasons", pd.DataFrame(summary))


if __name__ == "__main__":
    main()
