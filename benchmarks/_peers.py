"""Other libraries' methods and ours, behind one signature.

Each takes training rows, their group numbers, a ``Task`` and a seed, and returns
``predict(X, groups)``. Only the methods marked so in ``peers.py`` read the groups at predict.
"""

from dataclasses import dataclass
from itertools import permutations

import numpy as np
import torch
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn
from torch.nn import functional as F

EPOCHS, BATCH_SIZE = 8, 512


@dataclass(frozen=True)
class Task:
    constraint: str | None
    bound: float
    with_race: bool = False


def one_hot(X):
    """A function from rows to float32 numbers: common levels one-hot, the rest standardised."""
    encoder = make_column_transformer(
        (
            OneHotEncoder(min_frequency=30, handle_unknown="ignore", sparse_output=False),
            make_column_selector(dtype_include="category"),
        ),
        remainder=StandardScaler(),
    ).fit(X)
    return lambda rows: encoder.transform(rows).astype(np.float32)


def booster(seed):
    """Histogram boosting that reads category columns natively, pooling past its 255 levels."""
    return HistGradientBoostingClassifier(random_state=seed)


def pool_rare(X):
    """A function from rows to rows whose category columns keep their 250 commonest levels."""
    kept = {name: X[name].value_counts().index[:250] for name in X.select_dtypes("category")}
    return lambda rows: rows.assign(
        **{name: rows[name].cat.set_categories(list(levels)) for name, levels in kept.items()}
    )


def ours(X, y, groups, task, seed):
    from skfairdro import ConstrainedNNClassifier

    model = ConstrainedNNClassifier(constraint=task.constraint, margin=None, random_state=seed)
    if task.constraint is None:
        model.fit(X, y)
    else:
        model.set_params(bound=task.bound).fit(X, y, sensitive_features=groups)
    return lambda X, groups: model.predict(X)


def boosting(X, y, groups, task, seed):
    pool = pool_rare(X)
    model = booster(seed).fit(pool(X), y)
    return lambda X, groups: model.predict(pool(X))


def exponentiated_gradient(X, y, groups, task, seed):
    from fairlearn.reductions import DemographicParity, EqualizedOdds, ExponentiatedGradient

    # fairlearn bounds each group against the whole, so half the bound limits every pair.
    moment = DemographicParity if task.constraint == "demographic_parity" else EqualizedOdds
    pool = pool_rare(X)
    model = ExponentiatedGradient(booster(seed), moment(difference_bound=task.bound / 2))
    model.fit(pool(X), y, sensitive_features=groups)
    return lambda X, groups: model.predict(pool(X), random_state=seed)


def threshold_optimizer(X, y, groups, task, seed):
    from fairlearn.postprocessing import ThresholdOptimizer

    # Equalized odds cannot be relaxed. With four groups, the bound is met only with a margin.
    tolerance = task.bound * (0.85 if task.with_race else 1)
    pool = pool_rare(X)
    model = ThresholdOptimizer(
        estimator=booster(seed),
        constraints=task.constraint,
        predict_method="predict_proba",
        tol=tolerance if task.constraint == "demographic_parity" else None,
    ).fit(pool(X), y, sensitive_features=groups)
    return lambda X, groups: model.predict(pool(X), sensitive_features=groups, random_state=seed)


def adversarial(X, y, groups, task, seed):
    from fairlearn.adversarial import AdversarialFairnessClassifier

    encode = one_hot(X)
    model = AdversarialFairnessClassifier(
        backend="torch",
        predictor_model=[64, "leaky_relu", 32, "leaky_relu"],
        adversary_model=[8, "leaky_relu"],
        constraints=task.constraint,
        alpha=1.0 if task.constraint == "demographic_parity" else 0.3,
        epochs=EPOCHS,
        batch_size=256,
        shuffle=True,
        random_state=seed,
    ).fit(encode(X), y, sensitive_features=groups)
    return lambda X, groups: model.predict(encode(X))


def oxonfair(X, y, groups, task, seed):
    from oxonfair import DataDict, FairPredictor
    from oxonfair import group_metrics as metrics

    pool = pool_rare(X)
    rows = pool(X)
    model = FairPredictor(
        booster(seed).fit(rows, y),
        DataDict(y, rows, groups),
        inferred_groups=booster(seed).fit(rows, groups),
        threshold=0 if task.with_race else 2 / 3,
    )
    parity = task.constraint == "demographic_parity"
    gap = metrics.pos_pred_rate.max_diff if parity else metrics.equalized_odds_max
    model.fit(metrics.accuracy, gap, task.bound)
    return lambda X, groups: model.predict(DataDict(np.zeros(len(X)), pool(X)))


def cooper_strict(X, y, groups, task, seed):
    import cooper

    def make_step(optimizer, n_constraints):
        problem = _cooper_problem(cooper, n_constraints)
        dual = torch.optim.SGD(problem.dual_parameters(), lr=0.3, maximize=True)
        both = cooper.optim.SimultaneousOptimizer(
            cmp=problem, primal_optimizers=optimizer, dual_optimizers=dual
        )
        return lambda *values: both.roll(compute_cmp_state_kwargs={"values": values})

    return _train(X, y, groups, task, seed, make_step, margin=0.7)


def _cooper_problem(cooper, n_constraints):
    class Problem(cooper.ConstrainedMinimizationProblem):
        def __init__(self):
            super().__init__()
            self.gaps = cooper.Constraint(
                constraint_type=cooper.ConstraintType.INEQUALITY,
                formulation_type=cooper.formulations.Lagrangian,
                multiplier=cooper.multipliers.DenseMultiplier(num_constraints=n_constraints),
            )

        def compute_cmp_state(self, values):
            loss, smooth, hard = values
            state = cooper.ConstraintState(violation=smooth, strict_violation=hard)
            return cooper.CMPState(loss=loss, observed_constraints={self.gaps: state})

    return Problem()


def humancompatible_alm(X, y, groups, task, seed):
    from humancompatible.train.dual_optim import ALM

    def make_step(optimizer, n_constraints):
        dual = ALM(m=n_constraints, lr=0.1, penalty=1.0, is_ineq=True)

        def step(loss, smooth, hard):
            optimizer.zero_grad()
            dual.forward_update(loss, smooth + (hard - smooth).detach()).backward()
            optimizer.step()

        return step

    return _train(X, y, groups, task, seed, make_step, margin=0.85)


def _train(X, y, groups, task, seed, make_step, margin):
    """Train a 64-32 network under a constraint for each ordered pair of groups.

    Multipliers follow the rates of hard predictions, and gradients those of the sigmoid. With four
    groups the bound is met only when ``margin`` times it is asked for.
    """
    torch.manual_seed(seed)
    encode = one_hot(X)
    inputs, labels = torch.from_numpy(encode(X)), torch.tensor(np.asarray(y), dtype=torch.float32)
    n_groups, n_events = groups.max() + 1, 1 + (task.constraint == "equalized_odds")
    cells = F.one_hot(torch.tensor(groups + n_groups * (n_events - 1) * np.asarray(y))).float()
    pairs = torch.tensor(list(permutations(range(n_groups), 2)))
    first, second = torch.cat([pairs + event * n_groups for event in range(n_events)]).T
    bound = task.bound * (margin if task.with_race else 1)

    net = nn.Sequential(
        nn.Linear(inputs.shape[1], 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1)
    )
    optimizer = torch.optim.AdamW(net.parameters(), weight_decay=0.1, fused=True)
    n_steps = EPOCHS * -(-len(y) // BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=n_steps)
    step = make_step(optimizer, len(first))
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(y)).split(BATCH_SIZE):
            logits, members = net(inputs[rows])[:, 0], cells[rows]
            shares = members / members.sum(0).clamp(min=1)
            smooth, hard = logits.sigmoid() @ shares, (logits > 0).float() @ shares
            step(
                F.binary_cross_entropy_with_logits(logits, labels[rows]),
                smooth[first] - smooth[second] - bound,
                hard[first] - hard[second] - bound,
            )
            schedule.step()
    return lambda X, groups: (net(torch.from_numpy(encode(X)))[:, 0] > 0).numpy().astype(int)
