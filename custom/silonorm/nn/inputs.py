"""Synthetic images that every site makes alike from a seed. They hold nothing of any patient.

They are "dead leaves" (Matheron 1975): discs of many sizes that cover one another, which gives the edges and
the roughly 1/f spectrum of photographs. 1/f noise adds texture.
"""

import math

import numpy as np
import torch
from torch import Tensor

_DISCS = 24
# Radii, as shares of a side.
_SMALLEST, _LARGEST = 0.08, 0.6
# How much of a disc's shade is the same in all channels.
_GREY_SHARE = 0.75
_TEXTURE = 0.04


def reference_images(count: int, image_shape: tuple[int, ...], seed: int) -> Tensor:
    """count × channels × sides, in [0, 1], for any number of sides."""
    # Uniform draws from NumPy are the same on every machine and in every release.
    random, (channels, *sides) = np.random.default_rng(seed), image_shape
    images = [
        _leaves(channels, sides, random) + _TEXTURE * _pink_noise(channels, sides, random)
        for _ in range(count)
    ]
    return torch.from_numpy(np.stack(images).clip(0, 1).astype(np.float32))


def _leaves(channels: int, sides: list[int], random: np.random.Generator) -> np.ndarray:
    places = np.meshgrid(*((np.arange(side) + 0.5) / side for side in sides), indexing="ij", sparse=True)
    radii = np.sort(_SMALLEST * (_LARGEST / _SMALLEST) ** random.random(_DISCS))[::-1]
    shades = _GREY_SHARE * random.random(_DISCS) + (1 - _GREY_SHARE) * random.random((channels, _DISCS))
    on_top = np.zeros(sides, int)
    for disc, radius in enumerate(radii):
        on_top[sum((place - random.random()) ** 2 for place in places) < radius**2] = disc
    return shades[:, on_top]


def _pink_noise(channels: int, sides: list[int], random: np.random.Generator) -> np.ndarray:
    white = random.random((channels, *sides)) - 0.5
    if math.prod(sides) == 1:
        return white
    axes = range(1, white.ndim)
    squares = sum(axis**2 for axis in np.meshgrid(*map(np.fft.fftfreq, sides), indexing="ij", sparse=True))
    noise = np.fft.ifftn(
        np.fft.fftn(white, axes=axes) / np.sqrt(squares).clip(1 / max(sides)), axes=axes
    ).real
    return noise / noise.std()
