"""Worst-class certified accuracy on satimage, letter and Fashion-MNIST, by training recipe."""

import pandas as pd
from _common import load_fashion, parser, report

from skfairdro import SmoothedClassifier
from skfairdro._cli.smoothing import N_SAMPLES, Task, load_task

RECIPES = {
    "Default": {},
    "Eigenvalue penalty": {"eigenvalue_penalty": 1.0},
    "Reweighted, adversarial": {"class_weight": "certified", "adversarial": True},
}


def certified(task, recipe, seed):
    """Of the worst class and of all classes, with all but the noise and the recipe at default."""
    train, test = slice(-task.n_test), slice(-task.n_test, None)
    model = SmoothedClassifier(sigma=task.sigma, feature_scale=task.feature_scale, **recipe)
    model.set_params(random_state=seed).fit(task.X[train], task.y[train])
    found = model.worst_class_report(task.X[test], task.y[test], [task.sigma], N_SAMPLES)
    return found[["worst_class_accuracy", "certified_accuracy"]]


def compare(task, n_seeds):
    row = {"Data": task.name, "`sigma`": task.sigma}
    for name, recipe in RECIPES.items():
        worst, overall = pd.concat(certified(task, recipe, s) for s in range(n_seeds)).mean()
        row[name] = f"{worst:.0%} ({overall:.0%})"
    return row


def main():
    args = parser(__doc__).parse_args()
    images = Task("Fashion-MNIST", *load_fashion(args.data), 2000, 0.5, 0, feature_scale=None)
    rows = [compare(load_task("satimage"), 3), compare(load_task("letter"), 3), compare(images, 1)]
    report(args.output, "smoothing_worst_class", pd.DataFrame(rows), "g")


if __name__ == "__main__":
    main()
