"""Cuts patches out of cached volumes. Only a patch's own voxels are read from the disk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from silonorm.data.images.array_cache import CachedArray
from silonorm.data.images.preprocessing import WHITE
from silonorm.data.masks import Masks

# The share of patches that lie on a structure, which would otherwise be rare in a large volume.
ON_A_STRUCTURE = 0.5


@dataclass(frozen=True)
class Patches:
    size: tuple[int, ...]
    # In millimetres.
    spacing: tuple[float, ...]
    volumes: Sequence[CachedArray]
    masks: Masks | None = None
    # What a simulation does to the images of these rows.
    change: Callable[[Tensor, np.ndarray], Tensor] = lambda images, rows: images

    def cut(self, rows: np.ndarray, random: np.random.Generator) -> tuple[Tensor, Tensor | None]:
        """A patch of each row's volume, and the same of its mask. A small volume is centred on black."""
        images = np.zeros((len(rows), 1, *self.size), np.float32)
        masks = np.zeros(images.shape, np.uint8)
        for place, row in enumerate(rows):
            voxels = self.volumes[row].open()
            shape = np.array(voxels.shape[1:])
            corner, taken = self._corner(row, shape, random), np.minimum(shape, self.size)
            margin = (self.size - taken) // 2
            source, target = ((slice(None), *map(slice, start, start + taken)) for start in (corner, margin))
            images[place][target] = voxels[source]
            if self.masks:
                masks[place][target] = self.masks.classes_in(row, source)
        shades = self.change(torch.from_numpy(images).div_(WHITE), rows)
        return shades, torch.from_numpy(masks) if self.masks else None

    def _corner(self, row: int, shape: np.ndarray, random: np.random.Generator) -> np.ndarray:
        last = np.maximum(shape - self.size, 0)
        points = self.masks.arrays[row].notes["points"] if self.masks else []
        if points and random.random() < ON_A_STRUCTURE:
            return np.clip(points[random.integers(len(points))] - random.integers(self.size), 0, last)
        return random.integers(last + 1)
