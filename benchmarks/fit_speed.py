"""The plain MLP's fit and predict on Colorado, as ratios to peers in the same run."""

import math
import warnings

import numpy as np
import pandas as pd
import torch
from _common import ACS_CATEGORIES, cpu_seconds, fastest, parser, report, split
from fairlearn.reductions import DemographicParity, ExponentiatedGradient
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn
from torch.nn import functional as F

from skfairdro import ConstrainedNNClassifier
from skfairdro.datasets import load_acs_income

BOUND, BATCH = 0.02, 512


def one_hot(sparse):
    encoder = OneHotEncoder(
        min_frequency=30, handle_unknown="infrequent_if_exist", sparse_output=sparse
    )
    return make_column_transformer(
        (encoder, ACS_CATEGORIES), remainder=StandardScaler(), sparse_threshold=float(sparse)
    )


def bare_loop(X, y, epochs):
    """Our architecture, level look-up included, in plain torch with fused AdamW."""
    numeric = torch.tensor(StandardScaler().fit_transform(X.drop(columns=ACS_CATEGORIES))).float()
    sizes = [len(X[name].cat.categories) for name in ACS_CATEGORIES]
    codes = np.column_stack([X[name].cat.codes for name in ACS_CATEGORIES]).astype(np.int64)
    codes = torch.tensor(codes + np.cumsum([0, *sizes[:-1]]))
    target = torch.tensor(y.to_numpy()).float()
    first, levels = nn.Linear(numeric.shape[1], 64), nn.EmbeddingBag(sum(sizes), 64, mode="sum")
    body = nn.Sequential(nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(nn.ModuleList([first, levels, body]).parameters(), fused=True)

    def train():
        for _ in range(epochs):
            for rows in torch.randperm(len(target)).split(BATCH):
                optimizer.zero_grad()
                logits = body(first(numeric[rows]) + levels(codes[rows]))[:, 0]
                F.binary_cross_entropy_with_logits(logits, target[rows]).backward()
                optimizer.step()

    return train


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--no-fairlearn", action="store_true", help="skip the slowest peer")
    args = arguments.parse_args()
    warnings.simplefilter("ignore")
    acs = load_acs_income("CO")
    X, X_test, y, y_test, sex, _ = split(acs.data, acs.target, acs.sensitive["SEX"], 0)
    ours = ConstrainedNNClassifier(bound=BOUND, margin=None, module="mlp", random_state=0).fit(
        X, y, sensitive_features=sex
    )
    epochs = ours.n_iter_
    mlp = MLPClassifier(
        (64, 32), batch_size=BATCH, max_iter=epochs, learning_rate_init=0.003, random_state=0
    )
    tables = {
        sparse: one_hot(sparse).fit_transform(X).astype(np.float32) for sparse in (False, True)
    }

    def fit(constraint):
        return lambda: (
            clone(ours).set_params(constraint=constraint).fit(X, y, sensitive_features=sex)
        )

    jobs = {name: fit(name) for name in ("demographic_parity", "equalized_odds")}
    jobs |= {"unconstrained": fit(None), "bare": bare_loop(X, y, epochs)}
    jobs |= {f"sparse={key}": lambda t=t: clone(mlp).fit(t, y) for key, t in tables.items()}
    # A fit of three times the epochs, less this one, is the time of the epochs alone.
    longer = {"max_epochs": 3 * epochs}, {"max_iter": 3 * epochs, "n_iter_no_change": 3 * epochs}
    jobs["long"] = lambda: clone(ours).set_params(**longer[0]).fit(X, y, sensitive_features=sex)
    for key, table in tables.items():
        jobs[f"long {key}"] = lambda t=table: clone(mlp).set_params(**longer[1]).fit(t, y)
    best = fastest(jobs, 7)
    sparse = bool(best["sparse=True"] < best["sparse=False"])
    pipeline = make_pipeline(one_hot(sparse), clone(mlp)).fit(X, y)
    row = X_test[:1]
    single = fastest({"ours": lambda: ours.predict(row), "mlp": lambda: pipeline.predict(row)}, 200)
    fair, steps = best["demographic_parity"], epochs * math.ceil(len(X) / BATCH)
    rows = [
        ("Fit under demographic parity", "our unconstrained fit", fair, best["unconstrained"]),
        (
            "Fit under equalized odds",
            "our unconstrained fit",
            best["equalized_odds"],
            best["unconstrained"],
        ),
        ("Constrained step", "bare fused torch loop", fair / steps, best["bare"] / steps),
        (
            "One more constrained epoch",
            "an epoch of unconstrained MLPClassifier",
            (best["long"] - fair) / (2 * epochs),
            (best[f"long {sparse}"] - best[f"sparse={sparse}"]) / (2 * epochs),
        ),
        ("Constrained fit", "unconstrained MLPClassifier", fair, best[f"sparse={sparse}"]),
        ("Predict one row", "MLPClassifier in its pipeline", single["ours"], single["mlp"]),
    ]
    if not args.no_fairlearn:
        # fairlearn bounds each group against the whole, so half the bound gives the same gap.
        peer = ExponentiatedGradient(mlp, DemographicParity(difference_bound=BOUND / 2))
        columns = one_hot(False).fit(X)
        seconds = cpu_seconds(lambda: peer.fit(tables[False], y, sensitive_features=sex))
        predicted = peer.predict(columns.transform(X_test).astype(np.float32), random_state=0)
        scores = (
            f"accuracy {ours.score(X_test, y_test):.3f} against {np.mean(predicted == y_test):.3f}"
        )
        rows.append(
            (f"Whole fit, {scores}", "ExponentiatedGradient around MLPClassifier", fair, seconds)
        )
    table = pd.DataFrame(rows, columns=["what", "peer", "ours (ms)", "peer (ms)"])
    table[["ours (ms)", "peer (ms)"]] *= 1000
    table["peer / ours"] = table["peer (ms)"] / table["ours (ms)"]
    report(args.output, "fit_speed", table, floatfmt=".2f")


if __name__ == "__main__":
    main()
