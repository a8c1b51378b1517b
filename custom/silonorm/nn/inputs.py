"""What a network takes for one case, and made-up inputs of that kind. Those hold nothing of any patient."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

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

    def examples(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        """Uniform noise. Without a generator, it is always the same."""
        return torch.rand(count, *self.shape, generator=generator or torch.Generator().manual_seed(0))

    def references(self, count: int, seed: int) -> Tensor:
        """Synthetic images that every site makes alike.

        They are "dead leaves" (Matheron 1975): discs of many sizes that cover one another, which gives the
        edges and the roughly 1/f spectrum of photographs. 1/f noise adds texture.
        """
        # Uniform draws from NumPy are the same on every machine and in every release.
        random = np.random.default_rng(seed)
        images = [_leaves(self, random) + _TEXTURE * _pink_noise(self, random) for _ in range(count)]
        return torch.from_numpy(np.stack(images).clip(0, 1).astype(np.float32))


def _leaves(spec: InputSpec, random: np.random.Generator) -> np.ndarray:
    places = np.ix_(*((np.arange(side) + 0.5) / side for side in spec.sides))
    radii = np.sort(_SMALLEST * (_LARGEST / _SMALLEST) ** random.random(_DISCS))[::-1]
    shades = _GREY_SHARE * random.random(_DISCS) + (1 - _GREY_SHARE) * random.random((spec.channels, _DISCS))
    on_top = np.zeros(spec.sides, int)
    for disc, radius in enumerate(radii):
        on_top[sum((place - random.random()) ** 2 for place in places) < radius**2] = disc
    return shades[:, on_top]


def _pink_noise(spec: InputSpec, random: np.random.Generator) -> np.ndarray:
    white = random.random(spec.shape) - 0.5
    if math.prod(spec.sides) == 1:
        return white
    axes = range(1, white.ndim)
    frequencies = np.sqrt(sum(axis**2 for axis in np.ix_(*map(np.fft.fftfreq, spec.sides))))
    noise = np.fft.ifftn(
        np.fft.fftn(white, axes=axes) / frequencies.clip(1 / max(spec.sides)), axes=axes
    ).real
    return noise / noise.std()
