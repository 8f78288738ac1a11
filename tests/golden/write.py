"""Write the golden files of the present format: ``python tests/golden/write.py FORMAT_VERSION``.

Run it when ``FORMAT_VERSION`` rises, and keep the folders of earlier formats. Once a format is
released its files are never written again: they stand for the models that users have saved.
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn

import skfairdro
from skfairdro import (
    ConstrainedNNClassifier,
    ConstrainedNNRegressor,
    SmoothedClassifier,
    WDROBoundEstimator,
    WDROBoundRegressor,
    audit,
    metrics,
    networks,
)
from skfairdro.fairness import solvers
from skfairdro.model_selection import best_within, refit_without

SMALL = {"hidden_layer_sizes": (4,), "max_epochs": 12, "learning_rate": 0.05, "random_state": 0}
MLP = SMALL | {"module": "mlp"}
N_ASKED = 12


def people(n_rows):
    """A table with numbers, text and missing values, and a score that depends on it."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "age": np.where(rng.random(n_rows) < 0.2, np.nan, rng.integers(20, 65, n_rows)),
            "hours": rng.normal(40, 8, n_rows).round(1),
            "job": rng.choice(np.array(["clerk", "cook", None]), n_rows),
            "sex": rng.choice(["f", "m"], n_rows),
            "zone": rng.integers(1, 3, n_rows),
        }
    )
    score = (X["hours"] - 40) / 8 + (X["job"] == "cook") + 0.5 * (X["sex"] == "m")
    return X, (score + rng.normal(0, 0.3, n_rows)).round(2)


def own_module():
    torch.manual_seed(0)
    branch = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    return nn.Sequential(
        nn.BatchNorm1d(11), nn.Linear(11, 4), networks.ResidualBlock(branch), nn.Linear(4, 1)
    )


def logistic():
    columns = (StandardScaler(), ["hours"]), (OneHotEncoder(), ["zone"])
    return make_pipeline(make_column_transformer(*columns), LogisticRegression())


def models(X, score):
    """Each fitted model by name, with its targets."""

    def fair(**parameters):
        shared = {"sensitive_columns": "sex", "min_group_size": 2, **MLP}
        return ConstrainedNNClassifier(**shared | parameters)

    hired, grade = np.where(score > 0.5, "yes", "no"), np.digitize(score, [0, 1])
    units = {"feature_scale": {"age": 5, "hours": 4}, "random_state": 0}
    subgroups = {"sensitive_columns": ["sex", "zone"], "subgroup_depth": 2}
    attributes = {"bound": {"sex": 0.1, "zone": 0.2}, "reference_group": {"sex": "m"}}
    attributes["pos_label"] = True
    priced = ConstrainedNNRegressor(bound=0.1, sensitive_columns="sex", **MLP)
    moves = {"category_cost": {"job": 1}, "feature_range": "observed", "module": "mlp"}
    unfitted = {
        "attributes": (fair(sensitive_columns=["sex", "zone"], **attributes), score > 0.5),
        "corrected": (fair(estimator=logistic(), cv=2), score > 0.5),
        "fair_regressor": (priced, score),
        "robust_levels": (WDROBoundEstimator(**SMALL | units | moves), hired),
        "fair": (fair(pos_label="yes", selection_rate=0.3, **subgroups), hired),
        "confident": (fair(bound=0.4, confidence=0.9, module="resnet"), score > 0.5),
        "monotone": (fair(module="curves", monotonic_cst={"hours": 1}), hired),
        "smoothed": (SmoothedClassifier(eigenvalue_penalty=1, **SMALL | units), grade),
        "smoothed_fair": (SmoothedClassifier(fair(), noise="uniform", **units), hired),
        "robust": (WDROBoundEstimator(module="transformer", **SMALL | units), grade),
        "robust_fair": (WDROBoundEstimator(fair(), **units), hired),
        "robust_module": (WDROBoundEstimator(module=own_module(), max_epochs=5, **units), hired),
        "regressor": (WDROBoundRegressor(**SMALL | units), score),
    }
    fitted = {name: (model.fit(X, y), y) for name, (model, y) in unfitted.items()}
    # Half of the rows that are asked lie past this one's clip.
    coded = X.assign(
        hours=np.where(X.index % 20 == 0, 999, 1).astype(float) * (X["hours"] / 8 + 30)
    )
    fitted["clipped"] = WDROBoundEstimator(**SMALL).fit(coded, hired), hired
    assert fitted["clipped"][0].module_.spec["limits"]
    return fitted | {"stream": (fair(class_weight={0: 2}).partial_fit(X, grade), grade)}


def public_classes():
    """The classes that a saved model can name: its own, and those of its parameters."""
    return [
        value
        for module in (skfairdro, solvers, metrics)
        for value in map(vars(module).get, module.__all__)
        if isinstance(value, type) and (module is not solvers or issubclass(value, solvers.Solver))
    ]


def answers(model, X, y):
    """What a model says about some rows, as lists."""
    found = {"predict": model.predict(X)}
    if hasattr(model, "predict_proba"):  # earlier releases gave the shares under this name
        found["predict_proba"] = getattr(model, "vote_shares", model.predict_proba)(X)
    if hasattr(model, "gap_"):
        found |= {"gap": model.gap_, "group_counts": model.groups_["count"]}
    if isinstance(model, SmoothedClassifier):
        found["radii"] = model.certify(X, n_samples=500)["radius"]
    elif hasattr(model, "certify"):
        loss = model.certify(X, y, radius=0.1, method="product").loss
        found["loss"] = [loss.empirical, loss.upper]
    return {name: np.asarray(value).tolist() for name, value in found.items()}


def feed(stream, X, y):
    """One chunk, with groups that differ enough for the multipliers to matter."""
    return stream.partial_fit(X, y, sensitive_features=(X["hours"] > 40).to_numpy())


def compositions(X, score):
    """Saved objects other than one estimator on familiar rows, by name."""
    hired = score > 0.5
    units = {"feature_scale": {"hours": 4}, "random_state": 0}
    fair = ConstrainedNNClassifier(sensitive_columns="sex", min_group_size=2, **MLP)
    scoring = {"accuracy": "accuracy", "fairness": metrics.fairness_scorer()}
    search = GridSearchCV(fair, {"bound": [0.02, 0.5]}, scoring=scoring, cv=2)
    found = {
        "search": search.set_params(refit=best_within(0.3)),
        "smoothed_foreign": SmoothedClassifier(logistic(), noisy_copies=2, **units),
        "robust_foreign": WDROBoundEstimator(logistic(), **units),
        "smoothed_frozen": SmoothedClassifier(FrozenEstimator(clone(fair).fit(X, hired)), **units),
        "robust_frozen": WDROBoundEstimator(FrozenEstimator(clone(fair).fit(X, hired)), **units),
        "unseen_levels": clone(fair).set_params(bound=0.4, confidence=0.9),
    }
    found = {name: model.fit(X, hired) for name, model in found.items()}
    for solver in ("auto", "ssl_alm", "pbm"):
        stream = clone(fair).set_params(solver=solver, bound=0.01, batch_size=16)
        stream.set_params(sensitive_columns=None)
        stream.set_params(learning_rate="auto" if solver == "ssl_alm" else 0.05)
        found[f"stream_{solver}"] = feed(stream, X[:300], hired[:300])
    curves = clone(fair).set_params(module="curves").fit(X, X["age"] % 3 == 0)
    assert curves.module_.spec["spiked"]
    found["spiked_frozen"] = WDROBoundEstimator(FrozenEstimator(curves), **units).fit(X, hired)
    corrected = clone(fair).set_params(estimator=logistic())
    found["dropped"] = refit_without(corrected, X, hired, "zone", cv=2)
    robust = found["robust_frozen"]
    return found | {
        "scorers": [metrics.worst_class_scorer(0.1), metrics.wdro_scorer(0.1)],
        "certificate": robust.certify(X[:40], hired[:40], radius=[0.01, 0.1]),
        "report": audit(found["robust_foreign"], X, hired, sensitive_features=X["sex"]),
    }


def uses(name, saved, load, X, score):
    """What a user gets from one of ``compositions``. ``load`` opens the others."""
    hired = score > 0.5
    rows, y = X[:N_ASKED], hired[:N_ASKED]
    if name == "search":
        scores = [saved.scorer_["fairness"](saved, X, hired), saved.refit(saved.cv_results_)]
        return answers(saved, rows, y) | {"scores": scores}
    if name == "unseen_levels":
        claim = audit(saved, X, hired).guarantee
        claims = {"claim": claim, "upper": saved.gap_upper_bound_}
        return answers(saved, rows.assign(job="pilot"), y) | claims
    if name.startswith("stream"):
        return answers(feed(saved, X[300:], hired[300:]), rows, y)
    if name == "dropped":
        return answers(saved, rows, y)
    if name == "scorers":
        scored = load("smoothed_foreign"), load("robust_foreign")
        return {"scores": [s(model, rows, y) for s, model in zip(saved, scored, strict=True)]}
    if name == "certificate":
        witness = saved[1].error.witness
        moved = witness.X["hours"].tolist()
        return {"text": repr(saved), "upper": saved.gap.upper.tolist(), "witness": moved}
    if name == "report":
        found = saved.to_dict()
        return {key: found[key] for key in ("guarantee", "groups", "gaps", "shift")}
    moving = {"scale": list(saved.feature_scale_), "fixed": saved.fixed_features_}
    return answers(saved, rows, y) | moving


def write_compositions(folder):
    X, score = people(400)
    folder = folder / "compositions"
    folder.mkdir(exist_ok=True)
    saved = compositions(X, score)
    for name, value in saved.items():
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(value, protocol=4))
    expected = {
        "rows": X.astype(object).where(X.notna(), None).to_dict("list"),
        "score": score.tolist(),
        "pandas": pd.__version__,
        "uses": {name: uses(name, value, saved.get, X, score) for name, value in saved.items()},
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")


def main(version):
    folder = Path(__file__).with_name(f"format_{version}")
    folder.mkdir(exist_ok=True)
    write_compositions(folder)
    X, score = people(400)
    rows = X[:N_ASKED].astype(object).where(X[:N_ASKED].notna(), None)
    expected = {"rows": rows.to_dict("list"), "models": {}}
    for name, (model, y) in models(X, score).items():
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(model, protocol=4))
        y = np.asarray(y)[:N_ASKED]
        expected["models"][name] = {"y": y.tolist(), "answers": answers(model, X[:N_ASKED], y)}
    settings = [solver() for solver in solvers.SOLVERS.values()]
    named = {"classes": public_classes(), "solvers": settings}
    (folder / "names.pkl").write_bytes(pickle.dumps(named, protocol=4))
    (folder / "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(int(sys.argv[1]))
