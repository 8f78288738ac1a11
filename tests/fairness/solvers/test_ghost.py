import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from skfairdro.fairness.solvers import Ghost
from skfairdro.fairness.solvers._ghost import least_violation


def generic_direction(ghost, gradient, values, jacobian):
    d = cp.Variable(len(gradient))
    violation = cp.max(cp.pos(values + jacobian @ d))
    least = cp.Problem(cp.Minimize(violation), [cp.abs(d) <= ghost.rho]).solve(cp.CLARABEL)
    kappa = (1 - ghost.relaxation) * max(values.max(), 0) + ghost.relaxation * least
    objective = cp.Minimize(gradient @ d + ghost.tau / 2 * cp.sum_squares(d))
    limits = [values + jacobian @ d <= kappa, cp.abs(d) <= ghost.beta]
    cp.Problem(objective, limits).solve(cp.CLARABEL)
    return least, d.value


@pytest.mark.parametrize("seed", range(24))
def test_direction_agrees_with_a_generic_solver(seed):
    rng = np.random.default_rng(seed)
    n, m = rng.integers(2, 30), rng.integers(1, 9)
    ghost = Ghost(rho=rng.choice([0.02, 0.2, 0.8]), beta=0.8, tau=rng.uniform(0.5, 2))
    gradient, values, jacobian = rng.normal(size=n), rng.normal(size=m), rng.normal(size=(m, n))
    jacobian[0] *= seed % 6 != 0
    least, expected = generic_direction(ghost, gradient, values, jacobian)
    assert least_violation(values, jacobian, ghost.rho) == pytest.approx(least, abs=1e-6)
    assert_allclose(ghost._direction(gradient, values, jacobian), expected, atol=1e-3)


def test_multilevel_mean_is_the_large_sample_direction(make_toy):
    ghost, toy, chosen = Ghost(max_level=3), make_toy(noise=0.5), np.array([1])
    linearize, toy.n_constraints = toy.linearize, 1
    toy.linearize = lambda scale, _: linearize(scale, chosen)

    def mean(draw):
        return np.mean([draw() for _ in range(1500)], axis=0)

    large = mean(lambda: ghost._direction(*linearize(16, chosen)))
    small = mean(lambda: ghost._direction(*linearize(1, chosen)))
    assert large[0] - small[0] > 0.15
    assert_allclose(mean(lambda: ghost._estimate(toy)), large, atol=0.04)


def test_few_constraints_a_step_still_reach_the_optimum(make_toy):
    toy = make_toy()
    assert_allclose(toy.solve(Ghost(max_constraints=2), 80)[-1], toy.optimum, atol=1e-3)
