import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit

from skfairdro._data.groups.encode import encode_groups
from skfairdro._models.predictions import Predictions, probabilities
from skfairdro.fairness._auto._bands import LinearBand, band_shape, multiplier_step, shortest_move
from skfairdro.fairness._auto._constraint import Linearization
from skfairdro.fairness._auto._multipliers import make_constraint
from skfairdro.fairness._cutoff import Cutoff
from skfairdro.fairness._margin import Aim
from skfairdro.metrics._cells import GroupedRows
from skfairdro.metrics._criteria import resolve_criterion

seeds = st.integers(0, 10**6)


@given(seeds, st.integers(2, 8), st.floats(0, 0.5), st.booleans())
def test_the_multiplier_step_is_the_proximal_step(seed, n_cells, bound, ratio):
    rng = np.random.default_rng(seed)
    steps = rng.uniform(0.05, 1, n_cells)
    pushed = steps * rng.random(n_cells) + rng.normal(size=n_cells) / 10
    shrink, width = band_shape(bound, ratio)
    margins = rng.uniform(-0.1, width / 2, n_cells) * (seed % 2)
    # By Moreau's identity the step is what a weighted projection onto the band takes away.
    inside, top = cp.Variable(n_cells), cp.Variable()
    distance = cp.sum(cp.multiply(steps, cp.square(inside - pushed / steps)))
    band = [inside + margins <= top, inside - margins >= shrink * top - width]
    cp.Problem(cp.Minimize(distance), band).solve(cp.CLARABEL)
    if top.value > 0 or not ratio:
        expected = pushed - steps * inside.value
        # Beside it stands a band in which nothing takes part.
        ends = np.broadcast_to([[True], [False]], (2, 2, n_cells))
        found = multiplier_step(
            *np.tile([[pushed], [steps]], (1, 2, 1)), shrink, width, ends, margins
        )
        assert_allclose(found, [expected, 0 * expected], atol=2e-4)


@given(seeds, st.sampled_from([2, 3, 6, 60]), st.booleans())
def test_the_shortest_move_agrees_with_a_generic_solver(seed, n_cells, ratio):
    rng = np.random.default_rng(seed)
    band = LinearBand(
        rng.uniform(0.2, 0.6, n_cells), rng.normal(size=(n_cells, 80)), *band_shape(0.05, ratio)
    )
    move = cp.Variable(80)
    values = band.values + band.slopes @ move
    cp.Problem(
        cp.Minimize(cp.sum_squares(move)),
        [band.shrink * cp.max(values) - band.width <= cp.min(values)],
    ).solve()
    # The limits are slightly soft, which shortens a move among many cells.
    assert_allclose(shortest_move([band]), move.value, rtol=0.01, atol=5e-4)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "constraint", ["equal_opportunity", "error_parity", "predictive_parity", "loss_parity"]
)
def test_slopes_predict_how_the_exact_values_move(constraint, n_classes):
    rng = np.random.default_rng(0)
    n, n_outputs = 200_000, 1 if n_classes == 2 else 3
    group = rng.integers(2, size=n)
    features = np.c_[rng.normal(size=(n, 2)) + group[:, None], np.ones(n)]
    logits = (features @ rng.normal(size=(3, n_outputs))).squeeze()
    y = (
        rng.random(n)[:, None]
        > probabilities(
            logits + 1 - group.reshape(-1, *[1] * (logits.ndim - 1)) * np.arange(n_outputs)
        ).cumsum(axis=1)
    ).sum(axis=1)
    positive = 1 if n_classes == 2 else None
    rows = GroupedRows(encode_groups(group), y, np.ones(len(y)), [*range(n_classes)], positive, 1)
    cells = rows.cells(resolve_criterion(constraint))
    change = rng.normal(size=(3, n_outputs)) / 10
    ends = [Predictions(logits + sign * (features @ change).squeeze()) for sign in (-1, 1)]
    before, after = (cells.values(end.predicted, end.proba)[:, 0] for end in ends)
    point = Linearization(logits, features=features, bandwidth=0.03)
    actual, aim = (after - before) / 2, Aim(cells, 0)
    predicted = [band.slopes @ change.T.ravel() for band in make_constraint(aim).bands(point, aim)]
    assert_allclose(predicted, actual, atol=0.2 * np.abs(actual).max())


@given(seeds, st.floats(0.05, 0.95), st.sampled_from([0, 1]))
def test_a_selection_rate_is_met_as_nearly_as_ties_allow(seed, rate, positive):
    rng = np.random.default_rng(seed)
    logits, weight = rng.normal(size=60).round(1), rng.random(60)
    cutoff = Cutoff(0.5, rate, positive)
    cut = cutoff.cut(logits, weight)
    scores = expit(logits if positive else -logits)

    def miss(threshold):
        return abs(np.average(scores > threshold, weights=weight) - rate)

    assert miss(cutoff.as_threshold(cut)) == pytest.approx(min(map(miss, np.unique(scores)[:-1])))
    assert np.abs(logits - cut).min() > 0.04
