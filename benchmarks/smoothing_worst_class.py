"""Worst-class certified accuracy on satimage, letter and Fashion-MNIST, by training recipe."""

import numpy as np
import pandas as pd
from _common import parser, report

from skfairdro import SmoothedClassifier
from skfairdro._cli.smoothing import (
    BASELINE,
    RECIPES,
    Task,
    load_task,
    plot_results,
    run_tasks,
    summarise,
)


def load_fashion(folder):
    if folder is None:
        raise SystemExit("This benchmark reads fashion_mnist_12k.npz: pass its folder as --data.")
    images = np.load(folder / "fashion_mnist_12k.npz")
    X = np.concatenate([images["X_train"], images["X_test"]]).reshape(-1, 784) / 255
    y = np.concatenate([images["y_train"], images["y_test"]])
    return Task("Fashion-MNIST", X, y, len(images["y_test"]), 0.5, 20, (256,), None)


def one_fit(task, seed, recipe):
    """From scratch, with every parameter but the noise and the recipe at its default."""
    model = SmoothedClassifier(sigma=task.sigma, feature_scale=task.feature_scale)
    model.set_params(random_state=seed, **RECIPES[recipe])
    model.fit(task.X[: -task.n_test], task.y[: -task.n_test])
    return task.evaluate(model).assign(recipe=recipe, seed=seed)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=5)
    args = arguments.parse_args()
    tasks = [load_task("satimage"), load_task("letter"), load_fashion(args.data)]

    recommended = "reweighting + SmoothAdv"
    larger = run_tasks(tasks[1:], args.seeds, [BASELINE, "eigenvalue 1", recommended])
    results = pd.concat([run_tasks(tasks[:1], args.seeds), larger])
    report(args.output, "smoothing_worst_class", summarise(results), ".1f")
    plot_results(results).savefig(args.output / "smoothing_worst_class.png", dpi=90)

    recipes = BASELINE, recommended
    runs = [one_fit(task, 0, recipe) for task in tasks for recipe in recipes]
    summary = summarise(pd.concat(runs)).drop(columns="lowest seed")
    report(args.output, "smoothing_defaults", summary, ".1f")
