"""Write what users save beside estimators: results, Displays, scorers, bare nets and a skops file.

Run it with a release on ``PYTHONPATH`` and that release's folder of golden files as the argument.
It also records the fingerprint that the release gives to each model that it can open.
"""

import json
import pickle
import runpy
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import skops.io
import torch

from skfairdro import (
    ConstrainedNNClassifier,
    SmoothedClassifier,
    WDROBoundEstimator,
    audit,
    inspection,
)
from skfairdro.metrics import mix_scorer
from skfairdro.wdro import estimate_radius, worst_case_mix

X, SCORE = runpy.run_path(str(Path(__file__).with_name("write.py")))["people"](200)
X, HIRED, SEX = X.drop(columns="sex"), SCORE > 0.5, X["sex"]
SMALL = {"hidden_layer_sizes": (4,), "max_epochs": 5, "learning_rate": 0.05, "random_state": 0}
NUMBERS = np.c_[X["hours"], X["zone"] ** 2, X["age"].fillna(30)]


def fair(module, rows=X):
    model = ConstrainedNNClassifier(bound=0.1, module=module, pos_label=True, **SMALL)
    return model.fit(rows, HIRED, sensitive_features=SEX)


def displays(model):
    """Each Display without its figure, which only the same Matplotlib could open."""
    smoothed = SmoothedClassifier(module="mlp", **SMALL).fit(X, HIRED)
    robust = WDROBoundEstimator(module="mlp", **SMALL).fit(X, HIRED)
    rows, y, groups = X[:40], HIRED[:40], {"sensitive_features": SEX}
    drawn = [
        inspection.CertifiedAccuracyDisplay.from_estimator(smoothed, rows, y, n_samples=100),
        inspection.CurvesDisplay.from_estimator(model, X),
        inspection.FrontierDisplay.from_estimator(model, X, HIRED, bounds=[0.1, 1], cv=2, **groups),
        inspection.GroupRatesDisplay.from_estimator(model, X, HIRED, **groups),
        inspection.MixCurveDisplay.from_estimator(model, rows, y, ratios=[1, 2]),
        inspection.ReasonsDisplay.from_estimator(model, X[:1], reference=rows),
        inspection.ShiftCurveDisplay.from_estimator(robust, rows[:9], y[:9], radii=[0, 0.1]),
        inspection.TrainingHistoryDisplay.from_estimator(model),
    ]
    for display in drawn:
        for name in [name for name in vars(display) if name.endswith("_")]:
            delattr(display, name)
    return {type(display).__name__: display for display in drawn}


def results():
    model = fair("curves")
    options = {"sensitive_features": SEX, "columns": ["job"], "ratio": [1.5, 2]}
    found = {
        "model": model,
        "mix": worst_case_mix(model, X, HIRED, **options),
        "mix_scorer": mix_scorer(2, columns=["job"]),
        "radius": estimate_radius(NUMBERS[:100], NUMBERS[100:] + 1, feature_scale=None),
    }
    for name in ("curves", "mlp", "resnet", "transformer"):
        found[f"bare_{name}"] = fair(name, NUMBERS).module_.double()
    return found | displays(model)


def use(name, saved, load):
    """Some numbers that a user gets from one of ``results``. ``load`` opens the others."""
    if name == "model":
        return saved.predict_proba(X[:9]).ravel().tolist()
    if name == "mix":
        return [*saved.to_frame()["upper"], *saved.growing["new_share"], len(repr(saved)) > 99]
    if name == "mix_scorer":
        return [saved(load("model"), X, HIRED)]
    if name == "radius":
        return [saved.distance, saved.floor, "noise" in str(saved)]
    if name.startswith("bare"):
        return saved(torch.linspace(-1, 1, 9).reshape(3, 3).double()).ravel().tolist()
    matplotlib.use("agg")
    axes = saved.plot().figure_.axes
    heights = [y for ax in axes for line in ax.lines for y in np.ravel(line.get_ydata())]
    widths = [
        bar.get_width()
        for ax in axes
        for bars in ax.containers[:1]
        for bar in bars[:1]
        if hasattr(bar, "get_width")
    ]
    return [float(np.nansum(np.array([*heights, *widths], dtype=float)))]


def fingerprint(model):
    """What a report on ``model`` prints, whatever its columns."""
    names = list(getattr(model, "feature_names_in_", X))
    rows = X.assign(sex=SEX, name="Person000", job="clerk")[names][:30]
    classes = getattr(model, "classes_", ())
    options = {"pos_label": classes[1] if len(classes) == 2 else None, "max_certified_rows": 0}
    return audit(model, rows, sensitive_features=SEX[:30], **options).fingerprint


def main(release):
    folder = release / "results"
    folder.mkdir(exist_ok=True)
    saved = results()
    for name, value in saved.items():
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(value, protocol=4))
    skops.io.dump(saved["model"], folder / "model.skops")
    opened = {
        name: pickle.loads(path.read_bytes())
        for path in sorted(release.parent.rglob("*.pkl"))
        if (name := path.relative_to(release.parent).as_posix()).split("/")[0] <= release.name
    }
    expected = {
        "pandas": pd.__version__,
        "uses": {name: use(name, value, saved.get) for name, value in saved.items()},
        "fingerprints": {
            name: fingerprint(model) for name, model in opened.items() if hasattr(model, "predict")
        },
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
