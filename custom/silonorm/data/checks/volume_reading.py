"""Reads an export's volumes into the cache, as `reading` does its 2-D images."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from silonorm.core.progress import Say
from silonorm.data.checks.problems import Findings, Kind
from silonorm.data.checks.reading import ExportReader
from silonorm.data.images.array_cache import CachedArray, Made, cached_array
from silonorm.data.images.cache import ImageCache, Sighting
from silonorm.data.images.picture import Header, ImageError, digest_pixels
from silonorm.data.images.preprocessing import WHITE, Flaws
from silonorm.data.images.settings import ImageSettings
from silonorm.data.volumes.nifti import DOUBTS
from silonorm.data.volumes.store import VolumeStore
from silonorm.data.volumes.volume import Grid, in_hounsfield_units, prepare_volume, with_window

if TYPE_CHECKING:
    from torch import Tensor

_VOLUMES_TO_TELL = 5


@dataclass(frozen=True)
class VolumeEntry:
    name: str
    array: CachedArray
    side = None

    @property
    def flaws(self) -> Flaws:
        return Flaws(*self.array.notes["flaws"])

    @property
    def stored_digest(self) -> str:
        return self.array.notes["stored_digest"]

    @property
    def prepared_grid(self) -> Grid:
        return self._grids()[0]

    @property
    def stored_grids(self) -> list[Grid]:
        """Its own, and then `Volume.other_grids`."""
        return self._grids()[1:]

    def _grids(self) -> list[Grid]:
        return [Grid(tuple(shape), np.array(affine)) for shape, affine in self.array.notes["grids"]]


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
        """One window serves all of a site's volumes, so that a crop without air is CT like the others."""
        settled = images.for_volumes()
        return with_window(settled, lambda: self._holds_ct(settled))

    def _holds_ct(self, settled: ImageSettings) -> bool:
        def make(name: str) -> Made:
            return np.array([in_hounsfield_units(self._volumes.read(name, settled))]), {}

        names, votes = sorted(self._sightings), []
        for name in names[:: max(1, len(names) // _VOLUMES_TO_TELL)][:_VOLUMES_TO_TELL]:
            # `fill` names what cannot be read.
            with suppress(ImageError):
                vote = cached_array(self.cache, self._volumes.files(name), "is CT", partial(make, name))
                votes.append(bool(vote.open()[0]))
        return 2 * sum(votes) > len(votes)

    def fill(self, names: list[str], settled: ImageSettings) -> dict[str, Any]:
        entries = super().fill(names, settled)
        for name, entry in entries.items():
            for fault, reading in map(DOUBTS.__getitem__, entry.array.notes["doubts"]):
                remedy = f"For these, {reading}. Look at them with `silonorm preview`"
                self._findings.add(Kind("warning", f"NIfTI file{{s}} with {fault}", remedy), name)
        return entries

    def images(self, entries: Sequence[Any], settled: ImageSettings) -> CachedVolumes:
        return CachedVolumes(self.cache, entries, settled)

    def _look(self, name: str) -> Sighting:
        return Sighting(name, self._volumes.header(name), None)

    def _fill(self, name: str, settled: ImageSettings) -> VolumeEntry:
        def make() -> Made:
            stored = self._volumes.read(name, settled)
            prepared = prepare_volume(stored, settled)
            grids = (prepared.grid, stored.grid, *stored.other_grids)
            return prepared.pixels, {
                "grids": [[grid.shape, grid.affine.tolist()] for grid in grids],
                "stored_slices": stored.stored_slices,
                "stored_digest": digest_pixels(stored.voxels),
                "flaws": prepared.flaws,
                "doubts": stored.doubts,
            }

        recipe = f"volume {settled.spacing} {settled.window} {settled.version}"
        return VolumeEntry(name, cached_array(self.cache, self._volumes.files(name), recipe, make))
