import numpy as np
import pytest
from numpy.testing import assert_allclose

from skfairdro._data.groups.encode import encode_groups
from skfairdro._models.predictions import decide, probabilities
from skfairdro.fairness.solvers._surrogate import Surrogate
from skfairdro.metrics._cells import GroupedRows
from skfairdro.metrics._criteria import CRITERIA

N_ROWS, CUT = 400, 0.3
CASES = [
    (name, n_classes, layout)
    for name, kind in CRITERIA.items()
    for n_classes in ((2, 3) if kind.multiclass else (2,))
    for layout in ("two", "five", "overlapping")
]


def make_cells(name, n_classes=2, layout="two", positive=0, weighted=True):
    rng = np.random.default_rng(0)
    columns = rng.integers(
        {"two": [2], "five": [5], "overlapping": [2, 3]}[layout],
        size=(N_ROWS, 1 + (layout == "overlapping")),
    )
    groups = encode_groups(columns, subgroup_depth=2 if layout == "overlapping" else None)
    y = rng.integers(n_classes, size=N_ROWS)
    weight = rng.integers(4, size=N_ROWS) * (1.0 + y) if weighted else None
    logits = rng.normal(size=(N_ROWS, n_classes))
    logits[:, 1] += 0.3 * columns[:, 0]
    positive = positive if n_classes == 2 else None
    weight = np.ones(N_ROWS) if weight is None else weight
    cells = GroupedRows(groups, y, weight, [*range(n_classes)], positive, 1).cells(CRITERIA[name]())
    return cells, logits[:, 1] if n_classes == 2 else logits


def settled_values(cells, logits, bound):
    """The constraints on all the rows, once the centre has stopped moving."""
    surrogate = Surrogate(cells, bound, N_ROWS, hard=True)
    sample = surrogate.sampler.draw(N_ROWS, np.random.default_rng(0))
    running = np.zeros(surrogate.counted.shape)
    for _ in range(60):
        values = surrogate.evaluate(sample, logits[sample.rows], CUT, running)[0]
    return values


@pytest.mark.parametrize(("name", "n_classes", "layout"), CASES)
def test_constraints_hold_just_when_the_gap_is_within_the_bound(name, n_classes, layout):
    cells, logits = make_cells(name, n_classes, layout)
    gap = cells.gap(decide(logits, CUT), probabilities(logits))
    enough = 2.01 if name == "wasserstein" and layout != "two" else 1.01
    assert settled_values(cells, logits, 0.97 * gap).max() > 0
    assert settled_values(cells, logits, enough * gap).max() < 0


@pytest.mark.parametrize(("name", "n_classes", "layout"), CASES)
def test_pullback_matches_finite_differences(name, n_classes, layout):
    cells, logits = make_cells(name, n_classes, layout, positive=int(layout == "five"))
    surrogate, rng = Surrogate(cells, 0.05, 20, hard=False), np.random.default_rng(1)
    sample = surrogate.sampler.draw(20, rng)
    logits = logits[sample.rows]
    weights, direction = rng.normal(size=len(surrogate.keys)), rng.normal(size=logits.shape)

    def at(step):
        running = np.zeros(surrogate.counted.shape)
        return surrogate.evaluate(sample, logits + step * direction, CUT, running)

    expected = weights @ (at(1e-7)[0] - at(-1e-7)[0]) / 2e-7
    assert abs(expected) > 1e-5
    assert np.vdot(at(0)[1](weights), direction) == pytest.approx(expected, rel=1e-4)


def test_two_groups_give_the_published_pair_of_constraints():
    cells, logits = make_cells("loss_parity")
    first, second = cells.values(None, probabilities(logits)).ravel()
    expected = [first - second - 0.005, second - first - 0.005]
    assert_allclose(settled_values(cells, logits, 0.005), expected)


@pytest.mark.parametrize("name", ["demographic_parity", "equalized_odds", "loss_parity"])
@pytest.mark.parametrize("weighted", [False, True])
def test_small_samples_are_unbiased(name, weighted):
    cells, logits = make_cells(name, weighted=weighted)
    surrogate, rng = Surrogate(cells, 0.05, 8, hard=True), np.random.default_rng(0)
    samples = [surrogate.sampler.draw(8, rng) for _ in range(1500)]
    running = np.zeros(surrogate.counted.shape)
    values = np.array([surrogate.evaluate(s, logits[s.rows], CUT, running)[0] for s in samples])
    error = values.mean(axis=0) - settled_values(cells, logits, 0.05)
    assert (np.abs(error) < 4 * values.std(axis=0) / np.sqrt(len(values))).all()
    assert all(cells.weight[sample.rows].all() for sample in samples)
    assert np.ptp(np.bincount(samples[0].group)) == 0


def test_size_is_linear_in_the_number_of_groups():
    groups = encode_groups(np.arange(100_000) % 2000)
    y = np.random.default_rng(0).integers(2, size=100_000)
    cells = GroupedRows(groups, y, np.ones(len(y)), [0, 1], 1, 1).cells(
        CRITERIA["demographic_parity"]()
    )
    surrogate = Surrogate(cells, 0.05, "auto", hard=True)
    assert len(set(surrogate.keys)) == 2 * 2000
    assert len(surrogate.sampler.draw(surrogate.size, np.random.default_rng(0)).rows) == 32 * 2000
