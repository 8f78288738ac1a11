"""The residual and attention layers: what they compute, and attacks on their constants."""

import math

import numpy as np
import pytest
import torch
from domains import view_of
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from skfairdro import ConstrainedNNClassifier
from skfairdro._verify.network.stages import Attention, chain_gain
from skfairdro._verify.readers.modules import read_module
from skfairdro.networks import ResidualBlock
from skfairdro.networks._build import build_network
from skfairdro.networks._transformer import MOST_TOKENS, attend

NAMES = ["resnet", "transformer"]


@pytest.fixture(autouse=True)
def seeded_layers():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def jacobian_norm(function, point):
    jacobian = torch.autograd.functional.jacobian(function, point, vectorize=True)
    return torch.linalg.matrix_norm(jacobian.reshape(-1, point.numel()), 2).item()


@pytest.mark.parametrize("name", NAMES)
def test_weights_come_from_the_seed_alone(name):
    before = torch.get_rng_state()
    first, again, other = (build_network(name, 3, [4], [8, 4], 2, seed) for seed in (0, 0, 1))
    assert torch.equal(before, torch.get_rng_state())
    first, again, other = (
        nn.utils.parameters_to_vector(net.parameters()) for net in (first, again, other)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("n_numeric", "n_categorical"), [(0, 2), (1, 0), (MOST_TOKENS + 3, 20)])
def test_every_column_reaches_a_final_linear_layer(name, n_numeric, n_categorical):
    module = build_network(name, n_numeric, [2] * n_categorical, [8], 3)
    numeric = torch.randn(5, n_numeric, requires_grad=True)
    module(numeric, 2 * torch.arange(n_categorical).repeat(5, 1)).sum().backward()
    assert type(module.body[-1]) is nn.Linear
    assert numeric.grad.any(0).all()
    assert not n_categorical or module.stem.levels.grad[::2].any(1).all()


@pytest.mark.parametrize("name", NAMES)
def test_an_interaction_is_learned_under_a_fairness_bound(name):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=400), rng.integers(2, size=400)]
    y, groups = (X[:, 0] > 0) ^ (X[:, 1] > 0), rng.integers(2, size=400)
    options = {"max_epochs": 60, "learning_rate": 0.02, "shrinkage": 0, "random_state": 0}
    model = ConstrainedNNClassifier(module=name, bound=0.15, categorical_features=[1], **options)
    model.fit(X, y, sensitive_features=groups)
    assert model.feasible_ and model.score(X, y) > 0.9


def test_a_resnet_without_blocks_is_refused():
    model = ConstrainedNNClassifier(None, module="resnet", hidden_layer_sizes=())
    with pytest.raises(ValueError, match="hidden_layer_sizes"):
        model.fit([[0], [1]], [0, 1])


def test_an_in_place_branch_leaves_the_skip_alone():
    x = torch.tensor([[-1.0, 2.0]])
    assert ResidualBlock(nn.ReLU(inplace=True))(x).tolist() == [[-1, 4]]
    assert x.tolist() == [[-1, 2]]


def batch_norm(channels):
    layer = nn.BatchNorm2d(channels)
    layer.running_mean.normal_()
    layer.running_var.uniform_(0.01, 2)
    layer.weight.data.normal_()
    return layer


@given(
    size=st.integers(1, 3),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    groups=st.integers(1, 2),
    constant=st.booleans(),
    after=st.sampled_from(["nothing", "norm", "pool", "adaptive"]),
)
def test_convolution_bound_holds_for_the_operator(size, stride, dilation, groups, constant, after):
    torch.manual_seed(0)
    convolution = nn.Conv2d(2, 4, size, stride, 2, dilation, groups)
    if constant:
        convolution.weight.data.fill_(1)
    last = {
        "nothing": nn.Identity(),
        "norm": batch_norm(4),
        "pool": nn.AvgPool2d(2, 1, 1, count_include_pad=False),
        "adaptive": nn.AdaptiveAvgPool2d(5),
    }[after]
    module = nn.Sequential(nn.Unflatten(1, (2, 6, 6)), convolution, last, nn.Flatten())
    stages, _ = read_module(module.double().eval(), 72)
    true = jacobian_norm(module, torch.zeros(1, 72, dtype=torch.float64))
    assert true <= chain_gain(stages) * (1 + 1e-12) <= 5 * true


@pytest.mark.parametrize("side", [4, 40], ids=["circuit", "product"])
def test_a_convolutional_block_with_a_projection_is_certified(side):
    branch = [nn.Conv2d(1, 8, 3, 2, 1), batch_norm(8), nn.ReLU(), nn.Conv2d(8, 2, 3, 1, 1)]
    module = nn.Sequential(
        nn.Unflatten(1, (1, side, side)),
        ResidualBlock(nn.Sequential(*branch, batch_norm(2)), skip=nn.Conv2d(1, 2, 1, 2)),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(2, 1),
    )
    module, X = module.double().eval(), torch.randn(20, side**2, dtype=torch.float64)
    view = view_of(module, X.numpy())
    (gradients,) = torch.autograd.grad(module(X.requires_grad_()).sum(), X)
    assert 0 < gradients.norm(dim=1).max() <= view.lipschitz([[-1, 1]], 2)[0] < math.inf
    moved = X + 0.1 * nn.functional.normalize(gradients, dim=1)
    assert (module(moved).detach().numpy() <= view.bound(range(20), 0.1, [[-1, 1]], 2)).all()


def test_attention_follows_its_formula():
    tokens, query, value = torch.randn(4, 6), torch.randn(2, 6, 3), torch.randn(2, 3, 6)
    expected = tokens.clone()
    for keys, matrix in zip(tokens @ query, value, strict=True):
        expected += (-(torch.cdist(keys, keys) ** 2)).softmax(1) @ keys @ matrix
    torch.testing.assert_close(attend(tokens[None], query, value)[0], expected)


def test_dot_product_attention_has_no_constant_and_distance_attention_has():
    def dot_product(x):
        return torch.outer(x, x).softmax(1) @ x

    layer = Attention(*torch.ones(2, 1, 1, 1, dtype=torch.float64), 3)
    for size, least in [(10, 66), (100, 6666)]:
        tokens = torch.tensor([0, size, -size], dtype=torch.float64)
        assert jacobian_norm(dot_product, tokens) > least
        assert jacobian_norm(layer, tokens[None]) <= layer.gain()


def test_attention_constant_grows_with_the_query_as_the_layer_does():
    # Two equal tokens, a query of 10 and values that pass through it twice: the slope is 100.
    ten = torch.full((1, 1, 1), 10, dtype=torch.float64)
    layer = Attention(ten, ten, 2)
    slope = jacobian_norm(lambda x: layer(x) - x, torch.zeros(1, 2, dtype=torch.float64))
    assert slope == pytest.approx(100)
    assert slope <= layer.gain() - 1


@pytest.mark.parametrize("norm", [1, 2, math.inf])
@pytest.mark.parametrize("n_tokens", [2, 5, 12])
def test_a_search_does_not_pass_what_a_head_can_add_to_a_token(n_tokens, norm):
    layer = Attention(*torch.ones(2, 1, 1, 1, dtype=torch.float64), n_tokens)
    limit = layer.spread(torch.eye(n_tokens, dtype=torch.float64), norm)[0].abs().max()
    tokens = torch.randn(60, n_tokens, dtype=torch.float64).requires_grad_()
    optimizer, best = torch.optim.Adam([tokens], 0.1, maximize=True), 0
    for _ in range(60):
        added = (layer(tokens) - tokens)[:, 0].sum()
        (gradients,) = torch.autograd.grad(added, tokens, create_graph=True)
        slopes = gradients.norm({1: math.inf, 2: 2, math.inf: 1}[norm], dim=1)
        best = max(best, slopes.max().item())
        optimizer.zero_grad()
        slopes.sum().backward()
        optimizer.step()
    assert limit / 3 < best <= limit
