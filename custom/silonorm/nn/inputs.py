"""What a network takes for one case, and made-up inputs of that kind. Those hold nothing of any patient."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

_DISCS = 24
# Radii, as shares of a side.
_SMALLEST, _LARGEST = 0.08, 0.6
# How much of a disc's shade is the same in all channels.
_GREY_SHARE = 0.75
_TEXTURE = 0.04


@dataclass(frozen=True)
class InputSpec:
    """One image, or one patch of a volume, with values in [0, 1]."""

    channels: int
    sides: tuple[int, ...]

    @classmethod
    def of(cls, shape: Sequence[int]) -> Self:
        return cls(shape[0], tuple(shape[1:]))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels, *self.sides

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return " × ".join(map(str, self.shape))

    def examples(self, count: int, generator: torch.Generator | None = None) -> torch.Tensor:
        """Uniform noise. Without a generator, it is always the same."""
        return torch.rand(count, *self.shape, generator=generator or torch.Generator().manual_seed(0))

    def references(self, count: int, seed: int) -> torch.Tensor:
        """Synthetic images that every site makes alike.

        They are "dead leaves" (Matheron 1975): discs of many sizes that cover one another, which gives the
        edges and the roughly 1/f spectrum of photographs. 1/f noise adds texture.
        """
        # Uniform draws from NumPy are the same on every machine and in every release.
        random = np.random.default_rng(seed)
        images = [self._leaves(random) + _TEXTURE * self._pink_noise(random) for _ in range(count)]
        return torch.from_numpy(np.stack(images).clip(0, 1).astype(np.float32))

    def _leaves(self, random: np.random.Generator) -> np.ndarray:
        places = np.ix_(*((np.arange(side) + 0.5) / side for side in self.sides))
        radii = np.sort(_SMALLEST * (_LARGEST / _SMALLEST) ** random.random(_DISCS))[::-1]
        greys, colours = random.random(_DISCS), random.random((self.channels, _DISCS))
        on_top = np.zeros(self.sides, int)
        for disc, radius in enumerate(radii):
            on_top[sum((place - random.random()) ** 2 for place in places) < radius**2] = disc
        return (_GREY_SHARE * greys + (1 - _GREY_SHARE) * colours)[:, on_top]

    def _pink_noise(self, random: np.random.Generator) -> np.ndarray:
        white, axes = random.random(self.shape) - 0.5, range(1, len(self.shape))
        if math.prod(self.sides) == 1:
            return white
        frequencies = np.sqrt(sum(axis**2 for axis in np.ix_(*map(np.fft.fftfreq, self.sides))))
        spectrum = np.fft.fftn(white, axes=axes) / frequencies.clip(1 / max(self.sides))
        noise = np.fft.ifftn(spectrum, axes=axes).real
        return noise / noise.std()
