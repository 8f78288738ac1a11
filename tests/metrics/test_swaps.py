import numpy as np
import pytest

from skfairdro.metrics._swaps import swap_set


def test_a_swap_set_counts_a_weight_as_repeated_rows():
    rng = np.random.default_rng(0)
    (now, before, outcome), weight = rng.random((3, 200)) < 0.4, rng.integers(4, size=200)
    found = swap_set(now, before, outcome, weight * 1.0)
    now, before, outcome = (each.repeat(weight) for each in (now, before, outcome))
    gained, lost = now > before, now < before
    shares = [np.mean(now != before), gained.mean(), lost.mean()]
    assert found == pytest.approx([*shares, outcome[gained].mean(), outcome[lost].mean()])
    assert found == pytest.approx(swap_set(now, before, outcome))


def test_an_empty_side_or_unknown_labels_have_no_outcome():
    now, before = np.array([True, True, False]), np.array([True, False, False])
    np.testing.assert_allclose(swap_set(now, before, now), [1 / 3, 1 / 3, 0, 1, np.nan])
    assert np.isnan(swap_set(now, before, None)[3:]).all()
