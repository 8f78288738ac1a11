import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from skfairdro.metrics._intervals.single import lower_bound
from skfairdro.smoothing._noise import Gaussian, NoiseDraws, NoiseUse, Uniform
from skfairdro.smoothing._statistics import (
    MarginConfusion,
    SequentialTest,
    certified_radius,
    convert_norm,
    samples_needed,
)

NOISES = [Gaussian(0.5), Uniform(0.5)]


@given(st.integers(1, 5000), st.floats(0, 1), st.sampled_from([0.05, 0.001, 1e-8]))
def test_lower_bound_is_where_the_binomial_tail_equals_alpha(n, share, alpha):
    k = max(1, round(share * n))
    assert stats.binom.sf(k - 1, n, lower_bound(k, n, alpha)) == pytest.approx(alpha, rel=1e-6)
    assert lower_bound(0, n, alpha) == 0


@pytest.mark.parametrize(("n", "z"), [(100, 1.50), (1000, 2.46), (10_000, 3.20), (100_000, 3.81)])
def test_a_unanimous_vote_certifies_the_known_ceiling(n, z):
    assert certified_radius(n, n, 0.001, Gaussian(2.0)) == pytest.approx(2 * z, abs=0.01)


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("radius", [0.0, 0.3, 0.8])
def test_samples_needed_is_the_least_that_reaches_a_radius(noise, radius):
    n = samples_needed(noise.share(radius), 0.001)
    assert certified_radius(n, n, 0.001, noise) > radius
    assert certified_radius(n - 1, n - 1, 0.001, noise) <= radius


@pytest.mark.parametrize("noise", NOISES)
def test_training_and_voting_draw_the_noise_that_the_radius_assumes(noise):
    for draws in (
        noise.draw(np.random.default_rng(0), (100_000,)),
        noise.draw_tensor(torch.Generator().manual_seed(0), (100_000,)).numpy(),
    ):
        assert draws.std() == pytest.approx(0.5, abs=0.005)
        assert (draws < 0.4).mean() == pytest.approx(noise.share(0.4), abs=0.005)


def chance_of_yes(test, share):
    """Exactly, by carrying the distribution of the undecided vote counts from look to look."""
    undecided, done, total = np.ones(1), 0, 0.0
    for n, (no, yes) in test.looks.items():
        undecided = np.convolve(undecided, stats.binom.pmf(range(n - done + 1), n - done, share))
        total += undecided[yes:].sum()
        undecided[yes:] = undecided[: max(no, 0)] = 0
        done = n
    return total


@given(
    st.sampled_from(NOISES),
    st.floats(0, 0.8),
    st.integers(200, 5000),
    st.sampled_from([0.2, 0.05, 0.001]),
)
def test_early_stopping_says_a_false_yes_at_most_alpha_of_the_time(noise, radius, n, alpha):
    test = SequentialTest.plan(radius, n, alpha, noise)
    assert alpha / 10 < chance_of_yes(test, noise.share(radius)) <= alpha * (1 + 1e-9)


def test_early_stopping_loses_no_power():
    test = SequentialTest.plan(0.5, 3000, 0.001, Gaussian(0.5))
    single_look = SequentialTest(3000, {3000: test.looks[3000]})
    for share in (0.85, 0.86, 0.87, 0.9):
        expected = chance_of_yes(single_look, share)
        assert chance_of_yes(test, share) == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("certified", [1, 2])
@pytest.mark.parametrize("asked", [1, 2, np.inf])
def test_a_converted_ball_just_fits_in_the_certified_one(certified, asked):
    directions = np.vstack([np.ones(5), np.eye(5), np.random.default_rng(0).normal(size=(99, 5))])
    surface = directions / np.linalg.norm(directions, asked, axis=1, keepdims=True)
    surface *= convert_norm(np.array(0.7), 5, certified, asked)
    assert np.linalg.norm(surface, certified, axis=1).max() == pytest.approx(0.7)


def test_streams_of_a_bank_repeat_and_share_no_draw():
    noise_draws = NoiseDraws(Gaussian(1.0), 3, seed=0)
    draws = [np.vstack(list(noise_draws.blocks(stream, 700))) for stream in NoiseUse]
    assert len(np.unique(draws)) == len(NoiseUse) * 700 * 3
    np.testing.assert_array_equal(
        np.vstack(list(noise_draws.blocks(NoiseUse(0), 300))), draws[0][:300]
    )


def test_margin_confusion_by_hand():
    shares = np.array([[0.9, 0.1, 0], [0.5, 0.05, 0.45], [0.7, 0.3, 0], [0, 0, 1]])
    confusion = MarginConfusion.measure(shares, np.array([0, 0, 1, 2]), np.array([3, 1, 1, 1]), 0.1)
    np.testing.assert_allclose(confusion.matrix, [[0, 1, 0], [0, 0, 0], [0.25, 0, 0]])


@given(st.integers(2, 8), st.integers(0, 1000))
def test_top_singular_value_bounds_the_worst_class_and_has_the_stated_gradient(n_classes, seed):
    rng = np.random.default_rng(seed)
    shares, y = rng.dirichlet(np.ones(n_classes), 400), rng.integers(n_classes, size=400)
    confusion = MarginConfusion.measure(shares, y, rng.random(400), 0.1)
    assert confusion.matrix.sum(axis=0).max() <= confusion.worst_class_bound()
    top, gradient = confusion.leading()
    change = 1e-8 * rng.random(gradient.shape)
    moved = np.linalg.norm(confusion.matrix + change, 2)
    assert moved - top == pytest.approx((gradient * change).sum(), rel=1e-3)
