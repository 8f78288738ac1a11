"""Modules with a forward of their own: what is traced is right, and the rest gets a reason."""

import copy
import itertools
import math
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from domains import view_of
from torch import nn
from torch.nn import functional as F

from skfairdro import WDROBoundEstimator
from skfairdro._verify import Uncertifiable, read_module
from skfairdro._verify.network.stages import chain_gain, run
from skfairdro.networks import ResidualBlock
from skfairdro.wdro._training.penalties import training_constant

pytestmark = pytest.mark.filterwarnings("ignore:The model predicts one class")


@dataclass
class Settings:
    scale: float = 0.5
    skip: bool = True


class Net(nn.Module):
    """Some layers and constants, with the forward that a test gives."""

    def __init__(self, **attributes):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.a, self.b, self.out = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
            self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)])
            self.conv, self.norm = nn.Conv2d(1, 4, 2, padding=1), nn.BatchNorm1d(4)
            self.norm.running_mean.normal_(), self.norm.running_var.uniform_(0.5, 2)
            self.w = nn.Parameter(torch.randn(4, 4))
            self.register_buffer("std", torch.rand(4) + 0.5)
        self.drop, self.relu, self.unused = nn.Dropout(), nn.ReLU(inplace=True), nn.LayerNorm(4)
        self.settings, self.seen = Settings(), []
        for name, value in attributes.items():
            setattr(self, name, value)


def net(forward, **attributes):
    return type("Mine", (Net,), {"forward": forward})(**attributes).double().eval()


def in_a_loop(self, x):
    for layer in self.layers:
        x = layer(x)
        if isinstance(layer, nn.Linear) and layer is not None:
            x = F.leaky_relu(x, 0.2)
    return x


def by_name(self, x):
    for name in "ab":
        x = getattr(F, "silu")(getattr(self, name)(x))  # noqa: B009
    return x


def in_place(self, x):
    identity = x
    out = self.relu(self.norm(self.a(x)))
    out += identity
    out *= 3
    out -= 1
    out /= self.std
    return self.relu(x).add_(out)  # this changes identity too, after its use


def noisy_in_training(self, x):
    if self.training:
        x = x + torch.randn_like(x)
    return self.a(F.dropout(self.drop(x), 0.3, training=self.training))


def with_sizes(self, x):
    n_rows, width = x.shape
    if x.dim() != 2 or width != 4:
        raise ValueError(f"Expected 4 columns, not {width}.")
    image = self.conv(x.reshape(n_rows, 1, 2, width // 2)).relu()
    return image.mean(dim=(2, 3)) + F.adaptive_avg_pool2d(image, 1).view(x.size(0), -1)


def crossing(self, x):
    first = self.a(x).tanh()
    second = self.b(first + x).sigmoid()
    return sum([x, first, -second]) - first / 3


TRACED = [
    lambda self, x: self.out(F.relu(self.b(torch.relu(self.a(x))))).squeeze() * 2,
    lambda self, x: self.out(F.gelu(self.a(x), approximate="tanh")).view(-1),
    lambda self, x: nn.LogSoftmax(dim=1)(self.a(x.double().contiguous().flatten(1))),
    lambda self, x: F.softmax(2 - self.a(x.view(len(x), -1)), -1),
    lambda self, x: self.a((x - self.std.to(x.dtype)) / self.std.to(x.device) * math.sqrt(2)),
    lambda self, x: F.linear(x, self.w.abs() * self.std, self.a.bias) @ self.w.T @ self.std,
    lambda self, x: self.a(x) * self.settings.scale + (x if self.settings.skip else 0),
    lambda self, x: torch.cat([self.out(x).tanh(), x[:, [3, 0]], x[..., 1:2]], dim=-1),
    lambda self, x, mask=None: self.a(x.unsqueeze(1)).sum(1) if mask is None else x * mask,
    lambda self, x: F.linear(x, F.normalize(self.w)) @ (self.w / torch.norm(self.w)),
    lambda self, x: torch.cat([F.softmax(f(x), 1, dtype=x.dtype) for f in self.layers], 1),
    lambda self, x: sum(layer(x) for layer in self.layers),
    in_a_loop,
    by_name,
    in_place,
    noisy_in_training,
    with_sizes,
    crossing,
]


def assert_traced(module):
    """The stages compute the module, near and far, and no pair of rows beats their gain."""
    stages, width = read_module(module, 4)
    generator = torch.Generator().manual_seed(0)
    x, step = torch.randn(2, 500, 4, generator=generator, dtype=torch.float64)
    x = x * torch.logspace(-1, 4, 500)[:, None]
    with torch.no_grad():
        real, moved = (module(rows.clone()).reshape(500, width) for rows in (x, x + step))
    torch.testing.assert_close(run(stages, x), real, rtol=1e-9, atol=1e-9)
    assert ((moved - real).norm(dim=1) <= chain_gain(stages) * step.norm(dim=1) + 1e-9).all()


@pytest.mark.parametrize("forward", TRACED)
def test_a_forward_is_read_as_it_runs(forward):
    assert_traced(net(forward))


@pytest.mark.parametrize("forward", TRACED)
def test_no_move_beats_the_bound_of_a_traced_module(forward):
    module, rng = net(forward), np.random.default_rng(0)
    X = rng.normal(size=(6, 4))
    view = view_of(module, X)
    assert view.reason is None
    direction = np.diff(np.eye(view.n_outputs)[:2], axis=0)
    steps = rng.normal(size=(600, 4))
    steps *= 0.3 / np.linalg.norm(steps, axis=1, keepdims=True)
    found = view.black_box.scores(X.repeat(100, axis=0) + steps) @ direction.T
    assert (found.reshape(6, 100) <= view.bound(np.arange(6), 0.3, direction, 2) + 1e-9).all()


class Masked(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.tril(), self.bias)


class Halved(Masked):
    def forward(self, x):
        return super(Halved, self).forward(x) + super().forward(self.half_of(x))  # noqa: UP008

    @staticmethod
    def half_of(x):
        return x / 2


def test_subclasses_and_nested_modules_are_traced():
    inner = net(crossing)
    block = ResidualBlock(nn.Sequential(nn.ReLU(inplace=True), Halved(4, 4)))
    parts = {"inner": inner, "block": block, "act": partial(F.leaky_relu, negative_slope=0.3)}
    outer = net(lambda self, x: self.block(self.act(self.inner(x))), **parts)
    assert_traced(nn.Sequential(nn.Linear(4, 4), outer, nn.Tanh(), inner).double().eval())


def far(x):
    """The same as x wherever the guard looks."""
    return x + 1e3 * (x - 1e6).relu()


def typed(x):
    return far(x) if isinstance(x, torch.Tensor) else x


def tried(self, x):
    try:
        return x if x.max() < 1e6 else far(x)
    except Exception:
        return x


def matched(self, x):
    match x:
        case torch.Tensor():
            return far(x)
    return x


def counting(self, x):
    self.calls += 1
    return far(x) if self.calls > 10**6 else x


def counting_outside():
    calls = 0

    def forward(self, x):
        nonlocal calls
        calls += 1
        return far(x) if calls > 10**6 else x

    return forward


def keeping_its_size(self, x):
    n_rows = len(x)
    x = x.view(n_rows, -1)
    return far(x) if n_rows > 10**6 else x


def changing_a_view(self, x):
    x[:, :2].mul_(2)
    return x


def overlapping(self, x):
    later = x[:, 1:]
    later += x[:, :-1]  # torch reads sums that it has just written
    return later


def delegating(self, x):
    def parts():
        yield from [x, x]

    return sum(parts())


def masking(self, x):
    x[x > 1e6] = 0
    return x


def with_attribute(x):
    return far(x) if with_attribute.rng.random() < 1e-9 else x


with_attribute.rng = random.Random(0)
CALLS = itertools.count()

REFUSED = {
    "values": [
        lambda self, x: far(x) if x.max() > 1e6 else x,
        lambda self, x: x if x.abs().sum() < 1e6 else far(x),
        lambda self, x: x * max(1, x[:, 0].item()),
        lambda self, x: far(x.data),
        lambda self, x: torch.as_tensor(np.tanh(x)),
        lambda self, x: x if self.w.sum() > 0 else far(x),
    ],
    "number of rows": [
        lambda self, x: far(x) if len(x) > 10**6 else x,
        lambda self, x: far(x) if x.size(0) == 1 else x,
        lambda self, x: far(x) if 1e6 < x.shape[0] else x,  # noqa: SIM300
        lambda self, x: far(x) if x.shape[0] in {77, 78} else x,
        lambda self, x: far(x) if x.shape == (77, 4) else x,
        lambda self, x: x / x.size(0),
        lambda self, x: x[: x.size(0), :],
        lambda self, x: x + torch.zeros(x.size(0), 4),
        lambda self, x: x.view(min(len(x), 1000), -1),
        lambda self, x: far(x) if len(x) > x.view(3, -1).size(1) else x,
        lambda self, x: far(x) if x.squeeze().dim() == 1 else x,
        lambda self, x: x.view(-1, 1, 2, 2).squeeze().mean(1),
        keeping_its_size,
    ],
    "branches on types": [
        lambda self, x: typed(x),
        lambda self, x: far(x) if torch.is_tensor(x) else x,
        lambda self, x: far(x) if type(x) == torch.Tensor else x,  # noqa: E721
        lambda self, x: far(x) if hasattr(x, "toarray") else x,
        lambda self, x: far(x) if isinstance(x.size(0), int) else x,
        lambda self, x: far(x) if x.dtype == torch.float32 else x,
        lambda self, x: x if x.dtype.is_floating_point else far(x),
        matched,
    ],
    "__class__": [lambda self, x: far(x) if x.__class__ == torch.Tensor else x],
    "identity": [lambda self, x: far(x) if x.double() is x else x],
    "try": [tried],
    "keeps state": [
        counting,
        counting_outside(),
        lambda self, x: far(x) if self.seen.append(0) or len(self.seen) > 10**6 else x,
        lambda self, x: x * self.std.mul_(1 + 1e-12),
        lambda self, x: self.std.add_(x),
        lambda self, x: self.register_buffer("std", self.std + 1e-12) or x * self.std,
    ],
    "may be random": [
        lambda self, x: far(x) if random.random() < 1e-9 else x,
        lambda self, x: far(x) if np.random.rand() < 1e-9 else x,  # noqa: NPY002
        lambda self, x: far(x) if time.time() > 1e10 else x,
        lambda self, x: far(x) if next(CALLS) > 10**6 else x,
        lambda self, x: far(x) if self.rng.random() < 1e-9 else x,
        lambda self, x: far(x) if getattr(self, "_" + "rng").random() < 1e-9 else x,
        lambda self, x: far(x) if torch.is_grad_enabled() else x,
        lambda self, x: x if torch.jit.is_tracing() else far(x),
        lambda self, x: with_attribute(x),
        torch.autocast("cpu")(lambda self, x: x),
    ],
    "not among the operations": [
        lambda self, x: x + 1e-12 * torch.randn(4),
        lambda self, x: x.clamp(-1e6, 1e6),
        lambda self, x: self.unused(x),
        lambda self, x: far(x) if x.requires_grad else x,
        lambda self, x: x + torch.empty(4),
    ],
    "across rows": [
        lambda self, x: x - 1e-12 * x.mean(0),
        lambda self, x: x[:1000],
        lambda self, x: x[..., :1000, :],
        lambda self, x: x.view(3, -1),
        lambda self, x: x.softmax(0),
        lambda self, x: self.out(x) + x[:, 0],
        lambda self, x: torch.add(x, x, alpha=3),
        lambda self, x: x + torch.as_tensor(data=x.clone()).sub(1e6).relu(),
        lambda self, x: torch.div(x, 1e-9, rounding_mode="floor"),
    ],
    "dropout stays active": [lambda self, x: F.dropout(x, 1e-9)],
    "rows interact": [lambda self, x: F.batch_norm(x, None, None, training=True)],
    "multiplies two": [lambda self, x: x * self.a(x).sigmoid()],
    "rounds to": [lambda self, x: x.float().double(), lambda self, x: x.to(torch.int64)],
    "another view": [changing_a_view, overlapping],
    "not known to be safe": [delegating],
    "assigns to an item": [masking],
    "out of torch's sight": [lambda self, x: torch.DoubleTensor(x) + x],
    "no tensor that depends": [lambda self, x: self.std],
    "fails with": [lambda self, x: self.missing(x)],
}


@pytest.mark.parametrize(
    ("forward", "reason"), [(each, reason) for reason in REFUSED for each in REFUSED[reason]]
)
def test_the_trace_itself_refuses_what_the_probes_would_miss(forward, reason):
    module = net(forward, calls=0, rng=np.random.default_rng(0), _rng=random.Random(0))
    with pytest.raises(Uncertifiable, match=rf"module \(Mine\) has a forward .*{reason}"):
        read_module(module, 4)


class Called(nn.Linear):
    def __call__(self, x):
        return far(super().__call__(x))


class Drifting(nn.Linear):
    @property
    def bias(self):
        return torch.full((4,), float(time.time() > 1e10))

    @bias.setter
    def bias(self, value):
        pass

    def __init__(self):
        nn.Module.__init__(self)
        self.weight = nn.Parameter(torch.eye(4))


def hooked():
    layer = nn.Linear(4, 4)
    layer.register_forward_hook(lambda layer, inputs, output: far(output))
    return layer


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (hooked, r"module.part \(Linear\) has a forward hook"),
        (lambda: [hooked()], "forward hook"),
        (lambda: Called(4, 4), "__call__ of its own"),
        (Drifting, "time.time"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), "parametrization"),
        (lambda: nn.DataParallel(nn.Linear(4, 4)), "may be random"),
    ],
)
def test_a_layer_that_may_do_more_than_it_shows_is_refused(build, reason):
    with pytest.raises(Uncertifiable, match=reason):
        read_module(net(lambda self, x: self.part(x), part=build()), 4)


def test_an_unknown_python_is_refused(monkeypatch):
    module = net(crossing)
    with monkeypatch.context() as patch, pytest.raises(Uncertifiable, match="only on CPython"):
        patch.setattr(sys, "version_info", (3, 99, 0, "final", 0))
        read_module(module, 4)


def test_a_squeeze_that_later_layers_would_see_is_refused():
    squeezing = net(lambda self, x: x.view(-1, 1, 2, 2).squeeze())
    module = nn.Sequential(squeezing, net(lambda self, x: x.sum(1)))
    rows = torch.arange(8.0).view(2, 4)
    assert not torch.equal(module(rows[:1]), module(rows)[0])
    with pytest.raises(Uncertifiable, match="single row"):
        read_module(module, 4)


def test_a_sparse_matrix_is_read():
    assert_traced(net(lambda self, x: x @ self.links, links=torch.eye(4).double().to_sparse()))


def test_inference_mode_leaves_the_gain_of_slices_and_joins():
    module = net(lambda self, x: torch.cat([x[:, [0, 0]], x], 1))
    with torch.inference_mode():
        assert chain_gain(read_module(module, 4)[0]) >= math.sqrt(3)


def test_connections_that_double_the_stages_at_each_layer_are_refused_early():
    def forward(self, x):
        before = x
        for _ in range(60):
            before, x = x, self.a(x) + self.b(before).tanh()
        return x

    with pytest.raises(Uncertifiable, match="cross so often"):
        read_module(net(forward), 4)


def test_a_module_in_training_is_read_as_it_will_predict_and_left_as_it_was():
    module = net(
        lambda self, x: self.out(self.norm(noisy_in_training(self, x)) * self.w[0])
    ).train()
    with pytest.raises(Uncertifiable, match="training mode"):
        read_module(module, 4)
    module.unused.eval()
    before = copy.deepcopy(module.state_dict())
    constant = training_constant(module, 4, np.arange(4), np.ones(4), 2)
    assert module.norm.training and not module.unused.training
    torch.testing.assert_close(module.state_dict(), before)
    slope = torch.autograd.functional.jacobian(
        module.eval(), torch.ones(1, 4).double(), True
    ).norm()
    torch.testing.assert_close(constant, slope)
    weights = [module.w, module.a.weight]
    torch.testing.assert_close(*(torch.autograd.grad(each, weights) for each in (constant, slope)))


def test_tracing_does_not_disturb_other_threads():
    module, x = net(in_a_loop), torch.ones(2, 4, dtype=torch.float64)
    tasks = [lambda: run(read_module(module, 4)[0], x), lambda: module(x).detach()] * 20
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            for found in pool.map(lambda task: task(), tasks):
                torch.testing.assert_close(found, module(x))
    finally:
        sys.setswitchinterval(interval)


class TwoLayers(nn.Module):
    def __init__(self, first, last, prepare=None):
        super().__init__()
        self.first, self.last, self.prepare = first, last, prepare

    def forward(self, x):
        return self.last(F.relu(self.first(self.prepare(x) if self.prepare else x)))


def fitted(build):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 4))
    y = X[:, 0] + rng.normal(size=100) > 0
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = build(nn.Linear(4, 8), nn.Linear(8, 1))
    model = WDROBoundEstimator(
        module=module, max_epochs=10, learning_rate=0.05, random_state=0
    ).fit(X, y)
    return model, model.certify(X, y)


def test_a_class_is_trained_and_bracketed_as_the_same_sequential_is():
    model, traced = fitted(TwoLayers)
    _, listed = fitted(lambda first, last: nn.Sequential(first, nn.ReLU(), last))
    assert model.training_ == "lipschitz" and model.reason_ is None
    for ours, theirs in [(traced.loss, listed.loss), (traced.error, listed.error)]:
        assert (ours.lower, ours.upper) == pytest.approx((theirs.lower, theirs.upper), rel=1e-12)
    assert traced.loss.upper < 1


def test_a_module_that_is_not_vouched_for_fits_with_trivial_bounds_and_the_reason():
    model, found = fitted(partial(TwoLayers, prepare=typed))
    assert model.training_ == "adversarial"
    assert (found.loss.upper, found.error.upper) == (math.inf, 1)
    assert found.loss.lower > found.loss.empirical
    assert "isinstance" in model.reason_ and "isinstance" in found.loss.reason


@pytest.mark.parametrize("n_outputs", [1, 2, 3])
def test_a_single_row_is_predicted_as_it_was_certified_though_the_module_squeezes(n_outputs):
    X, y = np.random.default_rng(0).normal(size=(30, 4)), np.arange(30) % max(n_outputs, 2)
    module = net(lambda self, x: self.a(x)[:, : self.n_outputs].squeeze(), n_outputs=n_outputs)
    model = WDROBoundEstimator(module=module, max_epochs=0).fit(X, y)
    assert model.upper_bound_ < math.inf
    np.testing.assert_allclose(model.predict_proba(X[:1]), model.predict_proba(X)[:1])
