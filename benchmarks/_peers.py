"""Other libraries' ways to bound demographic parity between two groups, around LightGBM.

Each takes training rows, their groups as 0 and 1, a bound and a seed, and returns
``predict(X, groups)``. Only ``threshold_optimizer`` reads the groups there.
"""

import numpy as np
from _tables import booster
from fairlearn.postprocessing import ThresholdOptimizer
from fairlearn.reductions import DemographicParity, ExponentiatedGradient
from oxonfair import DataDict, FairPredictor, group_metrics
from sklearn.model_selection import cross_val_predict


def exponentiated_gradient(X, y, groups, bound, seed):
    # fairlearn bounds each group against the whole. With two groups this is exactly our bound.
    moment = DemographicParity(difference_bound=bound * max(groups.mean(), 1 - groups.mean()))
    model = ExponentiatedGradient(booster(seed), moment).fit(X, y, sensitive_features=groups)
    return lambda X, groups: model.predict(X, random_state=seed)


def threshold_optimizer(X, y, groups, bound, seed):
    model = ThresholdOptimizer(estimator=booster(seed), predict_method="predict_proba", tol=bound)
    model.fit(X, y, sensitive_features=groups)
    return lambda X, groups: model.predict(X, sensitive_features=groups, random_state=seed)


def oxonfair(X, y, groups, bound, seed, folds=None, hybrid=False):
    """With inferred groups. Given ``folds``, it sets its thresholds on cross-fitted scores."""
    # Without the weights, nobody is inferred to belong to a small group.
    tasks = (booster(seed), y), (booster(seed).set_params(class_weight="balanced"), groups)
    models = [model.fit(X, target) for model, target in tasks]

    def scores(X):
        return np.hstack([model.predict_proba(X) for model in models])

    def cross_fitted(model, target):
        return cross_val_predict(model, X, target, cv=folds, method="predict_proba")

    validation = np.hstack([cross_fitted(*task) for task in tasks]) if folds else scores(X)
    fair = FairPredictor(
        lambda both: both[:, :2].copy(),
        DataDict(y, validation, groups),
        inferred_groups=lambda both: both[:, 2:].copy(),
        use_fast="hybrid" if hybrid else True,
    )
    fair.fit(group_metrics.accuracy, group_metrics.pos_pred_rate.max_diff, bound)
    return lambda X, groups: fair.predict(DataDict(np.zeros(len(X)), scores(X)))
