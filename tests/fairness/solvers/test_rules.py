"""The update rules on a problem with a known optimum, and against other libraries."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from skfairdro.fairness.solvers import ALM, PBM, SSLALM, Ghost, Penalty, PrimalDual, Switching

SOLVERS = [
    ALM(tau=0.02),
    SSLALM(tau=0.02),
    Switching(tau=0.005, constraint_tau=0.005, tolerance=0),
    Switching(tau=0.1, constraint_tau=0.05, tolerance=0, step_rule="diminishing"),
    Switching(tau=0.01, constraint_tau=1, tolerance=1e-3, step_rule="polyak"),
    Ghost(gamma=0.05, zeta=0.05),
    PBM(multiplier_memory=0.5),
    PrimalDual(eta=0.02),
    PrimalDual(eta=0.02, proportional_gain=1.0),
    Penalty(tau=0.004, strength=0.5),
]


@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
@pytest.mark.parametrize("noise", [0, 0.01])
def test_reaches_the_known_optimum(make_toy, solver, noise):
    toy = make_toy(noise)
    path = toy.solve(solver, 300 if isinstance(solver, Ghost) else 2000, steps_per_epoch=1000)
    assert_allclose(path[-1], toy.optimum, atol=0.025)


@pytest.mark.parametrize("solver", [ALM(tau=0.05), SSLALM(tau=0.05), PBM(), PrimalDual()], ids=repr)
def test_multipliers_reach_those_of_the_optimality_conditions(make_toy, solver):
    toy = make_toy()
    toy.solve(solver, 2000)
    w = toy.optimum
    ball = (2 - w[1]) / 4 / (2 * w[1])
    assert_allclose(toy.state["multipliers"], [ball, (2 - w[0]) / 4 - ball, 0], atol=2e-3)


def test_alm_keeps_multipliers_on_the_ball_instead_of_forgetting_them(make_toy):
    toy = make_toy()
    toy.solve(ALM(tau=0.05, max_multiplier=0.1), 300)
    assert np.linalg.norm(toy.state["multipliers"]) == pytest.approx(0.1)


def test_switching_returns_a_late_feasible_iterate(make_toy):
    toy = make_toy()
    path = toy.solve(Switching(tau=0.05, constraint_tau=0.02, tolerance=0, output_from=0.5), 400)
    assert (path[199:-1] == path[-1]).all(axis=1).any()
    assert toy.constraints(toy.weights).max() <= 0
    assert max(toy.constraints(torch.tensor(w)).max() for w in path[200:]) > 0


def test_polyak_step_survives_a_violated_constraint_without_gradient(make_toy):
    toy = make_toy()
    toy.linearize = lambda scale, chosen: (np.zeros(2), np.ones(3), np.zeros((3, 2)))
    assert not toy.solve(Switching(step_rule="polyak", tolerance=0), 3).any()


@pytest.fixture
def peer():
    return pytest.importorskip("humancompatible.train.dual_optim")


@pytest.mark.parametrize("solver", [ALM.paper(), SSLALM.paper()], ids=["alm", "ssl_alm"])
def test_alm_iterates_match_humancompatible(make_toy, peer, solver):
    toy = make_toy()
    w, slacks = (torch.zeros(n, dtype=torch.float64, requires_grad=True) for n in (2, 3))
    plain = torch.optim.SGD([w, slacks], lr=solver.tau)
    primal = peer.MoreauEnvelope(plain, mu=getattr(solver, "mu", 0), beta=0.5)
    start = torch.zeros(3, dtype=torch.float64)
    dual = peer.ALM(lr=solver.eta, init_duals=start, penalty=solver.rho, augmentation="quadratic")
    for ours in toy.solve(solver, 300):
        plain.zero_grad()
        dual.forward_update(toy.loss(w), toy.constraints(w) + slacks).backward()
        primal.step()
        slacks.data.clamp_(min=0)
        assert_allclose(ours, w.detach(), atol=1e-10)


@pytest.mark.parametrize("rule", ["pbm", "primal_dual", "switching"])
def test_iterates_match_humancompatible(make_toy, peer, rule):
    toy, ones = make_toy(learning_rate=0.1), torch.ones(3, dtype=torch.float64)
    solver, dual = {
        "pbm": (
            PBM(multiplier_memory=0.7, penalty_memory=0.9),
            peer.PBM(3, 0.9, 0.7, init_duals=0.1 * ones, init_penalties=1 * ones, epoch_length=20),
        ),
        "primal_dual": (PrimalDual(eta=0.1), peer.ALM(lr=0.1, init_duals=0 * ones, is_ineq=True)),
        "switching": (
            Switching(tau=0.1, constraint_tau=0.05, tolerance=1e-4, output_from=None),
            peer.SSG(3, constraint_tol=1e-4, constraint_scale=0.5),
        ),
    }[rule]
    w = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    path = toy.solve(solver, 100, steps_per_epoch=20)
    for ours in path:
        (gradient,) = torch.autograd.grad(dual.forward_update(toy.loss(w), toy.constraints(w)), w)
        w.data -= 0.1 * gradient
        assert_allclose(ours, w.detach(), atol=1e-6)
    assert path[:, 0].max() > 0.5  # the constraints came into play


@pytest.mark.parametrize("gain", [0.0, 1.0])
def test_primal_dual_iterates_match_cooper(make_toy, gain):
    cooper = pytest.importorskip("cooper")
    toy = make_toy(learning_rate=0.1)
    w = torch.zeros(2, dtype=torch.float64, requires_grad=True)

    class Problem(cooper.ConstrainedMinimizationProblem):
        def __init__(self):
            super().__init__()
            self.limits = cooper.Constraint(
                constraint_type=cooper.ConstraintType.INEQUALITY,
                multiplier=cooper.multipliers.DenseMultiplier(3, dtype=torch.float64),
            )

        def compute_cmp_state(self):
            state = cooper.ConstraintState(violation=toy.constraints(w))
            return cooper.CMPState(loss=toy.loss(w), observed_constraints={self.limits: state})

    problem = Problem()
    control = {"Ki": 0.1, "Kp": gain, "ema_nu": 0.9, "init_type": cooper.optim.nuPIInitType.ZEROS}
    optimizer = cooper.optim.AlternatingDualPrimalOptimizer(
        cmp=problem,
        primal_optimizers=torch.optim.SGD([w], lr=0.1),
        dual_optimizers=cooper.optim.nuPI(problem.dual_parameters(), 1, maximize=True, **control),
    )
    for ours in toy.solve(PrimalDual(eta=0.1, proportional_gain=gain, nu=0.9), 100):
        optimizer.roll()
        assert_allclose(ours, w.detach(), atol=1e-6)
