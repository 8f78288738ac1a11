"""Write files that only release 7312188 could make. Run it with that commit on ``PYTHONPATH``.

They hold what later releases no longer store, or come from calls that are now refused.
"""

import json
import math
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator, audit
from skfairdro import to_onnx as export

FOLDER = Path(__file__).parent / "format_2" / "7312188"
SMALL = {"hidden_layer_sizes": (4,), "max_epochs": 30, "learning_rate": 0.05, "random_state": 0}
SHIFT = {"feature_scale": {"hours": 4}, "order": math.inf, "radius": 1, "norm": 1}


def people():
    """Everyone has a name of their own. Three are pilots, one is a diver, and two are group x."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "hours": rng.normal(40, 8, 300).round(1),
            "job": np.append(rng.choice(["clerk", "cook"], 296), ["pilot"] * 3 + ["diver"]),
            "name": [f"Person{k:03d}" for k in range(300)],
        }
    )
    group = np.append(["x", "x"], rng.choice(["f", "m"], 298))
    score = (X["hours"] - 40) / 8 + (X["job"] != "clerk") + 0.5 * (group == "m")
    return X, (score + rng.normal(0, 0.7, 300) > 0.7).to_numpy().astype(int), group


def pipeline(last):
    columns = (StandardScaler(), ["hours"]), (OneHotEncoder(handle_unknown="ignore"), ["job"])
    return make_pipeline(make_column_transformer(*columns), last)


def models(X, y, group):
    def fair(labels=y, **parameters):
        model = ConstrainedNNClassifier(**SMALL | parameters)
        return model.fit(X, labels, sensitive_features=group)

    def frozen():
        return FrozenEstimator(pipeline(LogisticRegression()).fit(X, y))

    moving = {"category_cost": {"job": 1}, "feature_range": "observed"}
    found = {
        "rare": fair(),
        "strict": fair(handle_unknown="error"),
        "ratio": fair(constraint="disparate_impact", bound=0.2, reference_group="m"),
        "text_cut": fair(np.array(["no", "yes"])[y], threshold=0.3),
        "no_groups": ConstrainedNNClassifier(**SMALL).partial_fit(X, y),
        "corrected": fair(estimator=frozen(), bound=0.02),
        "refitted": fair(estimator=frozen(), bound=0.02),
        "robust": WDROBoundEstimator(**SMALL | SHIFT | moving).fit(X, y),
        "robust_frozen": WDROBoundEstimator(frozen(), **SHIFT | moving).fit(X, y),
        "smoothed_frozen": SmoothedClassifier(frozen(), 2.0, random_state=0).fit(X, y),
    }
    found["refitted"].estimator.estimator.fit(X, X["hours"].gt(35).astype(int))
    return found


def answers(model, X, y):
    """What a model says about the last rows, which have the rare levels."""
    X, y = X[-40:], y[-40:]
    proba = getattr(model, "vote_shares", model.predict_proba)  # that release had only the shares
    found = {"predict": model.predict(X), "predict_proba": proba(X)}
    if isinstance(model, WDROBoundEstimator):
        certificate = model.certify(X, y)
        found |= {"loss": certificate.loss.upper, "error": certificate.error.upper}
    elif isinstance(model, SmoothedClassifier):
        found["radii"] = model.certify(X, n_samples=500)["radius"]
    else:
        found["gap"] = model.gap_
    return {name: np.asarray(value).tolist() for name, value in found.items()}


def main():
    FOLDER.mkdir(exist_ok=True)
    X, y, group = people()
    saved = models(X, y, group)
    expected = {
        "rows": X.to_dict("list") | {"y": y.tolist(), "group": group.tolist()},
        "pandas": pd.__version__,
        "answers": {name: answers(model, X, y) for name, model in saved.items()},
        "fingerprints": {
            name: audit(saved[name], X, sensitive_features=group).fingerprint
            for name in ("rare", "corrected")
        },
    }
    neighbours = pipeline(KNeighborsClassifier()).fit(X, y)
    saved["report"] = audit(neighbours, X, y, sensitive_features=group, bound=0.1)
    expected["verdicts"] = saved["report"].to_dict()["verdicts"]
    for name, value in saved.items():
        (FOLDER / f"{name}.pkl").write_bytes(pickle.dumps(value, protocol=4))
    export(saved["rare"], FOLDER / "rare.onnx")
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
