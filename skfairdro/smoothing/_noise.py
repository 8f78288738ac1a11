"""The smoothing distributions, the radii that they certify, and repeatable draws."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor

from skfairdro._models.stack import Smoothing
from skfairdro._utils.types import Floats

FIRST_BLOCK = 128
_BLOCK = 256
_CELLS_A_BLOCK = 2**22


@dataclass(frozen=True)
class Noise:
    """Independent noise of standard deviation ``sigma`` on each movable column."""

    sigma: float
    norm: ClassVar[int]

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        raise NotImplementedError

    def draw_tensor(self, generator: torch.Generator, shape: tuple[int, ...]) -> Tensor:
        raise NotImplementedError

    def radius(self, share: Any) -> Any:
        """The distance within which a class with this share of the votes keeps a majority."""
        raise NotImplementedError

    def share(self, radius: float) -> float:
        """The share of the votes that certifies ``radius``: the inverse of ``radius``."""
        raise NotImplementedError


class Gaussian(Noise):
    """Certifies the l2 radius ``sigma * Phi^-1(share)`` (Cohen, Rosenfeld and Kolter, 2019)."""

    norm = 2

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        draws = rng.standard_normal(shape)
        draws *= self.sigma
        return draws

    def draw_tensor(self, generator: torch.Generator, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape).normal_(0, self.sigma, generator=generator)

    def radius(self, share: Any) -> Any:
        return self.sigma * ndtri(share)

    def share(self, radius: float) -> float:
        return float(ndtr(radius / self.sigma))


class Uniform(Noise):
    """Uniform on [-h, h] with h = sqrt(3) sigma. Certifies the l1 radius ``(2 share - 1) h``."""

    norm = 1

    @property
    def half_width(self) -> float:
        return math.sqrt(3) * self.sigma

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
        return rng.uniform(-self.half_width, self.half_width, shape)

    def draw_tensor(self, generator: torch.Generator, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape).uniform_(-self.half_width, self.half_width, generator=generator)

    def radius(self, share: Any) -> Any:
        return (2 * share - 1) * self.half_width

    def share(self, radius: float) -> float:
        return min(1.0, (1 + radius / self.half_width) / 2)


NOISES = {"gaussian": Gaussian, "uniform": Uniform}


class NoiseUse(IntEnum):
    """Independent uses of one seed. Nothing that shapes the model may read ``ESTIMATE``."""

    PREDICT = 0
    SELECT = 1
    ESTIMATE = 2
    TRAIN = 3


@dataclass(frozen=True)
class NoiseDraws:
    """Draws that all rows share, rebuilt from the seed so that none are stored."""

    noise: Noise
    n_columns: int
    seed: int

    @classmethod
    def of(cls, smoothing: Smoothing) -> "NoiseDraws":
        noise = NOISES[smoothing.noise](smoothing.sigma)
        return cls(noise, len(smoothing.movement.columns), int(smoothing.seed))

    def first(self, use: NoiseUse, n_draws: int) -> Floats:
        """The ``blocks`` as one array."""
        return np.concatenate(list(self.blocks(use, n_draws)))

    def blocks(self, use: NoiseUse, n_draws: int) -> Iterator[Floats]:
        """The first ``n_draws`` for one use, as (draws, columns) blocks.

        A block ends at every power of two from ``FIRST_BLOCK`` on, for tests that stop early.
        """
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(int(use),)))
        largest = min(_BLOCK, 2 ** int(math.log2(max(1, _CELLS_A_BLOCK // self.n_columns))))
        done = 0
        while done < n_draws:
            size = min(max(done, FIRST_BLOCK), largest, n_draws - done)
            yield self.noise.draw(rng, (size, self.n_columns))
            done += size
