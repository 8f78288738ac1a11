"""Lipschitz constants and bounds on balls, against attacks, brute force and CVXPY."""

import math
from itertools import combinations, pairwise, product

import cvxpy as cp
import numpy as np
import pytest
import torch
from domains import view_of
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from torch import nn

from skfairdro._verify import METHODS, build_circuit
from skfairdro._verify.balls.lines import LineRelaxation
from skfairdro._verify.lipschitz.constants import lipschitz_constants
from skfairdro._verify.network import stages
from skfairdro.networks import ResidualBlock
from skfairdro.networks._build import build_network
from skfairdro.wdro._training.penalties import training_constant

NORMS = [1, 2, math.inf]
DUAL = {1: math.inf, 2: 2, math.inf: 1}
LOGIT = [[-1.0, 1.0]]
ACTIVATIONS = [
    nn.ReLU(),
    nn.LeakyReLU(0.2),
    nn.LeakyReLU(-1.5),
    nn.Tanh(),
    nn.Sigmoid(),
    nn.GELU(),
    nn.SiLU(),
]


def randomized(module, seed, size=1.0):
    generator = torch.Generator().manual_seed(seed)
    module = module.double().eval()
    for parameter in module.parameters():
        parameter.data.normal_(0, size, generator=generator)
    return module


def mlp(widths, seed=0, activation=None, bias=True):
    layers = []
    for n_inputs, width in pairwise(widths):
        layers += [nn.Linear(n_inputs, width, bias=bias), activation or nn.ReLU()]
    return randomized(nn.Sequential(*layers[:-1]), seed)


def layer(weight, bias=0.0):
    weight = torch.tensor(weight, dtype=torch.float64)
    linear = nn.Linear(*weight.T.shape).double()
    linear.weight.data = weight
    linear.bias.data[:] = torch.tensor(bias, dtype=torch.float64)
    return linear


def pairs(n_classes):
    identity = np.eye(n_classes)
    return np.array([identity[j] - identity[k] for j, k in combinations(range(n_classes), 2)])


def rows(n_columns, seed=0, n_rows=6):
    return np.random.default_rng(seed).normal(size=(n_rows, n_columns))


def steepest_seen(module, n_inputs, directions, norm, scale=1.0):
    """The largest slope of the module itself, at points of many sizes."""
    rng = np.random.default_rng(0)
    points = rng.normal(size=(1500, n_inputs)) * np.geomspace(0.01, 100, 1500)[:, None]
    points = torch.tensor(points, requires_grad=True)
    values = module(points) @ torch.tensor(directions).T
    gradients = [torch.autograd.grad(v.sum(), points, retain_graph=True)[0] for v in values.T]
    return np.array(
        [np.linalg.norm(g.numpy() * scale, DUAL[norm], axis=1).max() for g in gradients]
    )


def attack(module, X, radii, direction, norm, scale=1.0):
    """The largest value of the module itself that ascent finds in each ball."""
    X, radii = (torch.tensor(values).repeat_interleave(12, 0) for values in (X, radii[:, None]))
    moves = torch.tensor(np.random.default_rng(0).normal(size=X.shape))
    best = torch.full((len(X),), -math.inf, dtype=torch.float64)
    for step in range(12):
        moves = moves / moves.norm(norm, dim=1, keepdim=True).clamp(min=1)
        moves = moves.detach().requires_grad_()
        values = module(X + radii * moves * torch.as_tensor(scale)) @ torch.tensor(direction)
        (gradient,) = torch.autograd.grad(values.sum(), moves)
        best = torch.maximum(best, values.detach())
        moves = moves + 2 * 0.75**step * nn.functional.normalize(gradient, dim=1)
    return best.view(-1, 12).amax(1).numpy()


def random_graph(n_inputs, width, rng, activation, depth):
    """Chains and residual blocks of any widths, nested in each other's branches and skips."""
    if not depth:
        before, after = ([activation] * rng.integers(2) for _ in range(2))
        return nn.Sequential(*before, nn.Linear(n_inputs, width), *after)
    parallel, inner = rng.random() < 0.5, int(rng.integers(1, 5))
    ends = [(n_inputs, width)] * 2 if parallel else [(n_inputs, inner), (inner, width)]
    depths = rng.permutation([depth - 1, rng.integers(depth)])
    parts = [random_graph(*pair, rng, activation, k) for pair, k in zip(ends, depths, strict=True)]
    return ResidualBlock(*parts) if parallel else nn.Sequential(*parts)


def random_network(kind, seed, activation):
    if kind == "mlp":
        return mlp([3, 5, 4, 3], seed, activation)
    if kind == "nested":
        return randomized(random_graph(3, 3, np.random.default_rng(seed), activation, 3), seed, 0.7)
    return randomized(build_network(kind, 3, [], [4, 3], 3), seed, 0.5)


networks = st.builds(
    random_network,
    st.sampled_from(["nested", "mlp", "nested", "resnet", "transformer"]),
    st.integers(0, 10_000),
    st.sampled_from(ACTIVATIONS),
)
scales = st.lists(st.sampled_from([0.01, 1.0, 30.0]), min_size=3, max_size=3).map(np.array)


@given(networks, st.sampled_from(NORMS), scales)
def test_no_gradient_is_steeper_than_a_constant(module, norm, scale):
    view = view_of(module, rows(3), dict(enumerate(scale)))
    methods = ["product", "fast", "tuned", "auto"]
    found = [view.lipschitz(pairs(3), norm, method) for method in methods]
    found.append(steepest_seen(module, 3, pairs(3), norm, scale))
    assert np.isfinite(found).all()
    assert (np.diff(found, axis=0) <= 1e-12 * found[0]).all()


@settings(max_examples=40)
@given(networks, st.sampled_from(NORMS), scales)
def test_no_attack_passes_the_bound_on_a_ball(module, norm, scale):
    X, radii = rows(3), np.array([0, 0.001, 0.05, 0.3, 2, 50])
    view = view_of(module, X, dict(enumerate(scale)))
    direction = np.array([1.0, 0, -1])
    bound = view.bound(np.arange(6), radii, [direction], norm, "product")[:, 0]
    reached = attack(module, X, radii, direction, norm, scale)
    assert (reached <= bound + 1e-9).all()
    assert bound[0] == pytest.approx(reached[0])


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Tanh(), nn.Sigmoid()], ids=str)
def test_bound_on_a_small_ball_is_the_gradient(activation, norm):
    module, X = mlp([3, 8, 8, 1], activation=activation), torch.tensor(rows(3), requires_grad=True)
    values = module(X)
    slopes = torch.autograd.grad(values.sum(), X)[0].norm(DUAL[norm], dim=1)
    bound = view_of(module, rows(3)).bound(np.arange(6), 1e-6, LOGIT, norm, "fast")
    np.testing.assert_allclose((bound - values.detach().numpy())[:, 0] / 1e-6, slopes, rtol=1e-3)


def semidefinite_constant(layers, readout, n_inputs, norm):
    """LipSDP. Each of ``layers``, and ``readout``, is a matrix on (inputs, all hidden units)."""
    feeds = np.vstack(layers)
    units = np.eye(feeds.shape[1])[n_inputs:]
    inputs = np.eye(feeds.shape[1])[:n_inputs]
    t, d = cp.Variable(len(feeds), nonneg=True), cp.Variable(n_inputs if norm == math.inf else 1)
    sector = units.T @ cp.diag(t) @ (units - feeds)
    weights = cp.diag(d) if norm == math.inf else d[0] * np.eye(n_inputs)
    matrix = inputs.T @ weights @ inputs + sector + sector.T - np.outer(readout, readout)
    return math.sqrt(cp.Problem(cp.Minimize(cp.sum(d)), [matrix >> 0]).solve(cp.CLARABEL))


def weights_of(module):
    return [part.weight.detach().numpy() for part in module.modules() if type(part) is nn.Linear]


@pytest.mark.parametrize("norm", [2, math.inf])
@pytest.mark.parametrize("seed", range(2))
def test_tuned_multipliers_reach_the_semidefinite_program(seed, norm):
    module = mlp([4, 8, 6, 5, 1], seed)
    *hidden, last = weights_of(module)
    x, *h = np.split(np.eye(23), [4, 12, 18])
    layers = [weight @ source for weight, source in zip(hidden, [x, *h], strict=False)]
    best = semidefinite_constant(layers, last @ h[-1], 4, norm)
    (tuned,) = view_of(module, rows(4)).lipschitz(LOGIT, norm, "tuned")
    assert best * (1 - 1e-5) <= tuned <= best * 1.005


def test_tuned_multipliers_reach_the_program_of_a_residual_network():
    module = randomized(build_network("resnet", 3, [], [6, 5], 1), 0)
    stem, a1, a2, b1, b2, last = weights_of(module)
    x, first, second = np.split(np.eye(14), [3, 9])
    stream = stem @ x + a2 @ first
    best = semidefinite_constant([a1 @ stem @ x, b1 @ stream], last @ (stream + b2 @ second), 3, 2)
    (tuned,) = view_of(module, rows(3)).lipschitz(LOGIT, 2, "tuned")
    assert best * (1 - 1e-5) <= tuned <= best * 1.005


def test_fast_constant_follows_its_recursion():
    module = mlp([4, 8, 6, 1])
    *hidden, last = weights_of(module)
    matrix = np.eye(4)
    for weight in hidden:
        gram = weight @ np.linalg.solve(matrix, weight.T)
        t = 2 / np.linalg.eigvalsh(gram)[-1]
        matrix = t * np.eye(len(gram)) - t**2 * gram / 4
    expected = np.sqrt(last @ np.linalg.solve(matrix, last.T))[0]
    np.testing.assert_allclose(view_of(module, rows(4)).lipschitz(LOGIT, 2, "fast"), expected)


def test_pairs_beyond_the_effort_share_multipliers():
    module = mlp([4, 8, 8, 6])
    full = view_of(module, rows(4)).lipschitz(pairs(6), 2, "tuned")
    view = view_of(module, rows(4))
    shared = lipschitz_constants(view.network, view.origin, pairs(6), 2, "tuned", effort=1)
    assert (shared >= 0.995 * full).all()
    assert full.sum() < shared.sum() < view.lipschitz(pairs(6), 2, "fast").sum()


@pytest.mark.parametrize("size", [0, 1e-30, 1e-8, 1e8])
def test_dead_and_badly_scaled_units_do_not_spoil_the_tuning(size):
    module = mlp([3, 8, 8, 1])
    if not size:
        module[2].weight.data[:, :3] = 0
    (expected,) = view_of(module, rows(3)).lipschitz(LOGIT, 2, "tuned")
    module[0].weight.data[:3] *= size
    module[2].weight.data[:, :3] /= size or 1
    view = view_of(module, rows(3))
    assert view.lipschitz(LOGIT, 2, "tuned") == pytest.approx([expected], rel=0.005)


def brute_force_gradients(module):
    """The gradient on each cell of a net with two hidden layers, by one linear program a mask."""
    (w1, w2, w3), (b1, b2) = weights_of(module), (module[k].bias.detach().numpy() for k in (0, 2))
    for first, second in product(*(product([0, 1], repeat=len(w)) for w in (w1, w2))):
        inner = w2 * first
        signs = 2 * np.r_[first, second] - 1
        sides = np.c_[-signs[:, None] * np.r_[w1, inner @ w1], np.ones(len(signs))]
        limits = signs * np.r_[b1, inner @ b1 + b2]
        cost = np.r_[np.zeros(w1.shape[1]), -1]
        bounds = [(None, None)] * w1.shape[1] + [(None, 1)]
        if linprog(cost, sides, limits, bounds=bounds).fun < -1e-8:
            yield (w3 * second @ inner @ w1)[0]


@pytest.mark.parametrize("seed", range(3))
def test_exact_constant_agrees_with_brute_force(seed):
    module = mlp([2, 4, 3, 1], seed)
    gradients, view = np.array(list(brute_force_gradients(module))), view_of(module, rows(2))
    for norm in NORMS:
        expected = np.linalg.norm(gradients, DUAL[norm], axis=1).max()
        assert view.lipschitz(LOGIT, norm, "exact") == pytest.approx([expected])


@pytest.mark.parametrize("seed", range(3))
def test_exact_constant_without_biases_is_the_steepest_point_of_a_circle(seed):
    module = mlp([2, 6, 6, 1], seed, bias=False)
    angles = torch.linspace(0, 2 * math.pi, 20_000, dtype=torch.float64)
    points = torch.stack([angles.cos(), angles.sin()], 1).requires_grad_()
    expected = torch.autograd.grad(module(points).sum(), points)[0].norm(dim=1).max().item()
    assert view_of(module, rows(2)).lipschitz(LOGIT, 2, "exact") == pytest.approx([expected])


def test_exact_constant_keeps_a_very_thin_cell():
    step = nn.Sequential(layer([[1], [1]], [0, -1e-10]), nn.ReLU(), layer([[1e6, -1e6]]))
    assert view_of(step, [[-1.0]]).lipschitz(LOGIT, 2, "exact") == pytest.approx([1e6])


def test_exact_constant_covers_cells_that_only_fixed_columns_reach():
    module = nn.Sequential(layer([[1, 1], [1, -1]]), nn.ReLU(), layer([[1, -1]]))
    for second, expected in [([0.0, 0.0], 0), ([0.0, 3.0], 1)]:
        view = view_of(module, np.c_[[1.0, 2.0], second], {0: 1})
        assert view.lipschitz(LOGIT, 2, "exact") == pytest.approx([expected])


@pytest.mark.parametrize(
    ("module", "message"),
    [(mlp([2, 21, 1]), "limit of 20"), (mlp([2, 3, 1], activation=nn.Tanh()), "ReLU")],
)
def test_exact_constant_is_refused_where_it_cannot_apply(module, message):
    with pytest.raises(ValueError, match=message):
        view_of(module, rows(2)).lipschitz(LOGIT, 2, "exact")


@pytest.mark.parametrize("method", METHODS)
def test_a_pattern_that_no_row_shows_still_counts(method):
    module = nn.Sequential(layer([[1], [1]], [0, -2]), nn.ReLU(), layer([[1, -100]]))
    assert view_of(module, [[1.0]]).lipschitz(LOGIT, 2, method) >= 99


def test_a_local_maximum_over_patterns_is_not_the_constant():
    module = nn.Sequential(layer(np.c_[np.ones(4), np.eye(4)]), nn.ReLU(), layer([[1, 1, 1, -2]]))
    view = view_of(module, rows(5), {0: 1})
    assert view.lipschitz(LOGIT, 2, "exact") == pytest.approx([3])


def test_the_constant_is_that_of_class_differences_not_of_the_jacobian():
    module = nn.Sequential(layer(np.eye(2)), nn.ReLU(), layer([[2, -3], [3, -2]]))
    view = view_of(module, [[1.0, 1.0]])
    assert view.lipschitz(LOGIT, 2, "exact") == pytest.approx([math.sqrt(2)])
    assert view.rays(LOGIT, 2)[1] == pytest.approx([math.sqrt(2)], rel=1e-4)


def test_no_ray_attains_the_constant_of_a_bounded_cell():
    module = nn.Sequential(layer([[1], [1]], [0, -1]), nn.ReLU(), layer([[1, -1]]))
    view = view_of(module, [[-1.0]])
    assert view.lipschitz(LOGIT, 2, "exact") == pytest.approx([1])
    assert view.rays(LOGIT, 2)[1] == pytest.approx([0], abs=1e-5)


def test_a_residual_branch_is_masked_after_its_first_layer():
    branch = nn.Sequential(layer([[0, 1], [1, 0]]), nn.ReLU(), layer(np.eye(2)))
    view = view_of(ResidualBlock(branch), [[1.0, -1.0]], regression=True)
    np.testing.assert_allclose(view.logits([0]), [[1, 0]])
    assert view.lipschitz([[1, 0]], 2, "exact") == pytest.approx([math.sqrt(2)])


@pytest.mark.parametrize("norm", NORMS)
def test_rays_are_unit_moves_as_steep_as_any_on_a_circle(norm):
    module = mlp([2, 8, 8, 1])
    (ray,), (slope,) = view_of(module, rows(2)).rays(LOGIT, norm)
    angles = np.linspace(0, 2 * math.pi, 4001)
    circle = np.c_[np.cos(angles), np.sin(angles)]
    circle /= np.linalg.norm(circle, norm, axis=1, keepdims=True)
    assert np.linalg.norm(ray, norm) == pytest.approx(1)
    assert module(torch.tensor(1e9 * ray)).item() / 1e9 == pytest.approx(slope, abs=1e-3)
    assert slope == pytest.approx(module(torch.tensor(1e9 * circle)).max().item() / 1e9, rel=0.01)


@pytest.mark.parametrize(
    "name", ["RELU", "TANH", "SIGMOID", "LOG_SIGMOID", "GELU", "TANH_GELU", "SILU"]
)
def test_activations_keep_to_their_slopes_and_turning_points(name):
    activation = getattr(stages, name)
    z = torch.linspace(-12, 12, 24_001, dtype=torch.float64)
    slopes = activation(z).diff() / z.diff()
    assert activation.low - 1e-9 <= slopes.min() and slopes.max() <= activation.high + 1e-9
    if activation.turning is not None:
        slope = torch.tensor(0.4 * activation.high, dtype=torch.float64)
        turns = z[1:-1][(slopes > slope).diff()]
        np.testing.assert_allclose(turns, activation.turning(slope), atol=2e-3)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", ["mlp", "resnet", "transformer"])
def test_training_constant_is_certified_and_has_the_right_gradient(name, norm):
    module = randomized(build_network(name, 3, [], [6, 5], 3), 0, 0.5).train()
    step = np.array([0.5, 2.0])

    def constant():
        return training_constant(module, 3, np.array([0, 2]), step, norm)

    assert constant() >= steepest_seen(module, 3, pairs(3), norm, [0.5, 0, 2]).max()
    weights = [p for p in module.parameters() if p.ndim > 1 and p.numel()]
    gradients = torch.autograd.grad(constant(), weights, materialize_grads=True)
    before = constant().item()
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.data += 1e-9 * gradient
    expected = 1e-9 * sum(gradient.square().sum().item() for gradient in gradients)
    assert constant().item() - before == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", ["mlp", "resnet", "transformer"])
def test_training_constant_has_a_gradient_at_zero_weights(name):
    module = randomized(build_network(name, 2, [], [4, 4], 1), 0, 0.0)
    training_constant(module, 2, np.arange(2), np.ones(2), 2).backward()
    assert all(p.grad.isfinite().all() for p in module.parameters() if p.grad is not None)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("kind", ["mlp", "nested", "transformer"])
def test_ranges_from_constants_keep_the_bound_of_a_wide_network(kind, norm):
    wide = randomized(mlp([3, 140, 140, 140, 3]), 0, 0.1)
    module = nn.Sequential(random_network(kind, 1, nn.ReLU()), wide)
    X, radii = rows(3), np.geomspace(1e-6, 3, 6)
    view, direction = view_of(module, X), np.array([1.0, 0, -1])
    bound = view.bound(np.arange(6), radii, [direction], norm, "fast")[:, 0]
    by_constant = view.logits(np.arange(6)).numpy() @ direction
    by_constant += radii * view.lipschitz([direction], norm, "fast")
    assert (attack(module, X, radii, direction, norm) <= bound + 1e-9).all()
    assert bound[0] < by_constant[0]
    assert LineRelaxation(build_circuit(view.network, norm), norm).constants


def test_exact_constant_keeps_a_very_distant_cell():
    far = nn.Sequential(layer([[1], [1e-18]], [0, -1]), nn.ReLU(), layer([[1, 5e18]]))
    assert view_of(far, [[1.0]]).lipschitz(LOGIT, 2, "exact") == pytest.approx([6])


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("method", METHODS)
def test_networks_without_units_or_without_weights_have_their_constants(method, norm):
    doubled = nn.Sequential(ResidualBlock(layer([[1]])), layer([[3]]))
    assert view_of(doubled, [[1.0]]).lipschitz(LOGIT, norm, method) == pytest.approx([6])
    for position in (0, 2, 4):
        flat = mlp([2, 3, 3, 1])
        flat[position].weight.data[:] = 0
        flat[0].weight.data[:, 0] = 0
        assert view_of(flat, rows(2)).lipschitz(LOGIT, norm, method) == pytest.approx([0])


def test_a_skip_may_pass_several_layers_of_different_widths():
    module = randomized(nn.Sequential(ResidualBlock(mlp([4, 8, 6, 4])), nn.Linear(4, 1)), 0)
    seen = steepest_seen(module, 4, np.ones((1, 1)), 2)
    assert seen <= view_of(module, rows(4)).lipschitz(LOGIT, 2, "fast") < 4 * seen
