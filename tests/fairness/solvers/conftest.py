import numpy as np
import pytest
import torch
from sklearn.datasets import make_classification


class Toy:
    """Project ``target`` onto the unit ball cut by ``w[0] <= 0.5``; a third constraint is slack.

    Samples add noise to the target and to the constraints' values.
    """

    n_constraints, epoch, progress = 3, 0, 0.0
    target = torch.tensor([2.0, 2.0], dtype=torch.float64)
    optimum = np.array([0.5, np.sqrt(0.75)])

    def __init__(self, noise=0.0, learning_rate=0.02):
        self.weights = torch.zeros(2, dtype=torch.float64)
        self.noise, self.learning_rate = noise, learning_rate
        self.rng = np.random.default_rng(0)

    def loss(self, w):
        return (w - self.target).square().sum() / 8

    def constraints(self, w):
        return torch.stack([w @ w - 1, w[0] - 0.5, -w[1] - 1])

    def violations(self):
        return self.linearize(1, np.arange(3))[1]

    def linearize(self, scale, chosen):
        w = self.weights.numpy()
        noise = self.noise * self.rng.normal(size=5) / np.sqrt(scale)
        values = np.array([w @ w - 1, w[0] - 0.5, -w[1] - 1]) + noise[2:]
        jacobian = np.array([2 * w, [1, 0], [0, -1]])
        return (w - self.target.numpy()) / 4 + noise[:2], values[chosen], jacobian[chosen]

    def gradient(self, weigh=None, *, objective=True):
        gradient, values, jacobian = self.linearize(1, np.arange(3))
        return torch.tensor(objective * gradient + (weigh(values) @ jacobian if weigh else 0))

    def descend(self, gradient, size):
        self.weights = self.weights - (self.learning_rate if size is None else size) * gradient

    def solve(self, solver, n_steps, steps_per_epoch=100):
        """The iterates; the last one is the solver's result."""
        state = {name: np.full(3, value) for name, value in solver.initial().items()}
        path = []
        for step in range(n_steps):
            self.epoch, self.progress = step // steps_per_epoch, step / n_steps
            solver.step(self, state)
            path.append(self.weights.numpy())
        solver.finish(self, state)
        self.state = state
        return np.array([*path[:-1], self.weights.numpy()])


@pytest.fixture
def make_toy():
    return Toy


@pytest.fixture
def make_rows():
    def make(n_rows=600, n_classes=2, n_groups=2):
        """Inputs that leak the group, labels that depend on it, and the groups."""
        X, y = make_classification(n_rows, 5, n_informative=3, n_classes=n_classes, random_state=0)
        rng = np.random.default_rng(0)
        lean = (y == 1) + rng.normal(size=n_rows)
        groups = np.searchsorted(np.quantile(lean, np.arange(1, n_groups) / n_groups), lean)
        return np.column_stack([X, groups + 0.1 * rng.normal(size=n_rows)]), y, groups

    return make
