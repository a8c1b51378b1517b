"""Reads an export's volumes into the cache, as `reading` does its 2-D images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from silonorm.core.progress import Say
from silonorm.data.checks.problems import Findings
from silonorm.data.checks.reading import ExportReader
from silonorm.data.images.array_cache import CachedArray, Made, cached_array
from silonorm.data.images.cache import ImageCache, Sighting
from silonorm.data.images.picture import Header, digest_pixels
from silonorm.data.images.preprocessing import WHITE, Flaws
from silonorm.data.images.settings import ImageSettings
from silonorm.data.volumes.store import VolumeStore
from silonorm.data.volumes.volume import Grid, prepare_volume

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class VolumeEntry:
    name: str
    array: CachedArray
    flaws = Flaws(breast_missed=False, shades=None)
    side = None

    @property
    def stored_digest(self) -> str:
        return self.array.notes["stored_digest"]

    def grid(self, which: str) -> Grid:
        """`stored` or `prepared`."""
        shape, affine = self.array.notes[which]
        return Grid(tuple(shape), np.array(affine))


@dataclass(frozen=True)
class CachedVolumes:
    """`dataset.Images` of whole volumes. They differ in size, so they are taken one at a time."""

    cache: ImageCache
    entries: Sequence[VolumeEntry]
    settled: ImageSettings

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a patch."""
        return (1, *(self.settled.shape or ()))

    def image(self, row: int) -> np.ndarray:
        return np.divide(self.entries[row].array.open(), WHITE, dtype=np.float32)

    def take(self, rows: np.ndarray) -> "Tensor":
        import torch

        return torch.from_numpy(np.stack([self.image(row) for row in rows]))


class VolumeReader(ExportReader):
    # A thread holds a whole volume several times over.
    most_threads = 2

    def __init__(self, cache: ImageCache, findings: Findings, say: Say) -> None:
        super().__init__(cache, findings, say)
        self.store = self._volumes = VolumeStore(cache.store)

    def settle(self, images: ImageSettings, headers: Sequence[Header]) -> ImageSettings:
        return images.for_volumes()

    def images(self, entries: Sequence[Any], settled: ImageSettings) -> CachedVolumes:
        return CachedVolumes(self.cache, entries, settled)

    def _look(self, name: str) -> Sighting:
        return Sighting(name, self._volumes.header(name), None)

    def _fill(self, name: str, settled: ImageSettings) -> VolumeEntry:
        def make() -> Made:
            stored = self._volumes.read(name)
            prepared = prepare_volume(stored, settled)
            grids = {"stored": stored.grid, "prepared": prepared.grid}
            notes = {key: [grid.shape, grid.affine.tolist()] for key, grid in grids.items()}
            return np.rint(prepared.voxels * WHITE).astype(np.uint16), notes | {
                "stored_digest": digest_pixels(stored.voxels)
            }

        recipe = f"volume {settled.spacing} {settled.window}"
        return VolumeEntry(name, cached_array(self.cache, self._volumes.files(name), recipe, make))
