"""A volume in its place in the patient, and the one way from there to the study's grid and back."""

import math
import resource
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from silonorm.data.images.cache import CachedArray
from silonorm.data.images.files import IMPORTING
from silonorm.data.images.picture import ConstantImageError, ImageError, shade_fault, stretch
from silonorm.data.images.preprocessing import WHITE, Flaws
from silonorm.data.images.settings import CT_WINDOW, ImageSettings
from silonorm.data.masks import Masks

if TYPE_CHECKING:
    from monai.data import MetaTensor

# 512 × 512 × 2,048, which takes 2 GiB as float32.
MAX_VOXELS = 1 << 29
_PERCENTILES = (0.5, 99.5)
# The bytes that preparing a volume takes at its peak, for each stored and each resampled voxel.
_BYTES_STORED, _BYTES_RESAMPLED = 16, 32
# No scanner's voxel is this many times a sensible spacing along all of its sides.
_MOST_ENLARGED = 30
_ONE_AT_A_TIME = threading.Lock()


class Grid(NamedTuple):
    shape: tuple[int, ...]
    # From a voxel's indices to millimetres towards the patient's right, front and head.
    affine: np.ndarray

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def upright(self) -> "Grid":
        """The same voxels, with the axes in the order right, front, head."""
        from nibabel.orientations import inv_ornt_aff, io_orientation

        turn = io_orientation(self.affine)
        shape = tuple(self.shape[axis] for axis in np.argsort(turn[:, 0]))
        return Grid(shape, self.affine @ inv_ornt_aff(turn, self.shape))

    def coincides(self, other: "Grid") -> bool:
        """To within a fifth of a voxel along each axis, at every corner."""
        corners = np.c_[np.indices((2, 2, 2)).reshape(3, -1).T * self.shape, np.ones(8)].T
        apart = np.linalg.solve(self.affine, other.affine @ corners) - corners
        return self.shape == other.shape and bool(np.abs(apart).max() < 0.2)


# Sees the grid before a voxel is unpacked, and raises an ImageError to refuse it.
Admit = Callable[[Grid], None]


class Volume(NamedTuple):
    # NaN where nothing was measured.
    voxels: np.ndarray
    affine: np.ndarray
    # Whether the lowest value is shown white.
    inverted: bool = False
    # None where the file does not say.
    is_ct: bool | None = None
    # Where other programs would put the stored voxels, and so a mask that they saved.
    other_grids: Sequence[Grid] = ()
    # Of a series with uneven steps, the stored slice that is nearest to each of these.
    stored_slices: Sequence[int] = ()
    # What is wrong with its geometry: keys of `nifti.DOUBTS`.
    doubts: Sequence[str] = ()
    nifti_header: Any = None

    @property
    def grid(self) -> Grid:
        return Grid(self.voxels.shape[-3:], self.affine)


class PreparedVolume(NamedTuple):
    # uint16, 1 × X × Y × Z.
    pixels: np.ndarray
    grid: Grid
    flaws: Flaws


def shown_size(sides: Sequence[float] | np.ndarray, form: str = ",.0f") -> str:
    return " × ".join(format(side, form) for side in sides)


def require_size(shape: Sequence[float], what: str = "it has") -> None:
    if math.prod(shape) > MAX_VOXELS:
        raise ImageError(f"{what} {shown_size(shape)} voxels, and the limit is {MAX_VOXELS:,}")


def require_preparable(settled: ImageSettings, stored: Grid) -> None:
    upright = stored.upright()
    factors = upright.spacing / np.array(settled.spacing)
    shape = ((np.array(upright.shape) - 1) * factors + 1).round()
    if settled.version > 1 and (np.sort(shape)[1] < 2 or factors.min() > _MOST_ENLARGED):
        raise ImageError(
            f"its voxels measure {shown_size(upright.spacing, '.3g')} mm, so at images.spacing it would have "
            f"{shown_size(shape)} of them; check the units in its header"
        )
    require_size(shape.tolist(), "at images.spacing it would have")
    needed, usable = _BYTES_STORED * math.prod(stored.shape) + _BYTES_RESAMPLED * shape.prod(), _memory()
    if needed > usable:
        raise ImageError(
            f"at images.spacing it would have {shown_size(shape)} voxels, which takes about "
            f"{needed / 2**30:.1f} GiB of memory, and this machine allows {usable / 2**30:.1f}"
        )


def _memory() -> int:
    """The machine's, its container's or the process's, in bytes."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if (own := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(own)
    return min(limits)


def in_hounsfield_units(volume: Volume) -> bool:
    """A NIfTI file names no modality. CT shows in its air: many voxels near −1000, and few just below."""
    if volume.is_ct is not None:
        return volume.is_ct and bool((volume.voxels < 0).any())
    (below, air), _ = np.histogram(volume.voxels[::2, ::2, ::2], [-1450, -1150, -850])
    return bool(air > 0.01 * volume.voxels[::2, ::2, ::2].size and air > 4 * below)


def with_window(settled: ImageSettings, is_ct: Callable[[], bool]) -> ImageSettings:
    if settled.window or settled.version == 1:
        return settled
    return settled.model_copy(update={"window": CT_WINDOW if is_ct() else "percentiles"})


def prepare_volume(stored: Volume, settled: ImageSettings) -> PreparedVolume:
    """Upright, at the study's spacing."""
    with IMPORTING:
        from monai.transforms import Orientation, Spacing

    with _large_work():
        shades = _shades(stored, with_window(settled, lambda: in_hounsfield_units(stored)))[None]
        flaws = Flaws(breast_missed=False, shades=shade_fault(shades))
        turned = Orientation("RAS", labels=None)(_placed(Volume(shades, stored.affine)))
        result = Spacing(settled.spacing, mode="bilinear", dtype=np.float32)(turned)
        pixels = np.rint(result.numpy() * WHITE).astype(np.uint16)
    return PreparedVolume(pixels, Grid(pixels.shape[1:], result.affine.numpy()), flaws)


def _shades(stored: Volume, settled: ImageSettings) -> np.ndarray:
    """As for a 2-D image: the window, then the inversion, and padding is black and outside the range."""
    padding = np.isnan(stored.voxels)
    content = stored.voxels[~padding] if padding.any() else stored.voxels
    if not content.size or (least := content.min()) == (most := content.max()):
        raise ConstantImageError
    if not np.isfinite([least, most]).all():
        raise ImageError("some of its voxels are infinite")
    low, high = settled.window if isinstance(settled.window, tuple) else np.percentile(content, _PERCENTILES)
    if settled.version > 1 and isinstance(settled.window, tuple) and (most <= low or least >= high):
        raise ConstantImageError(
            f"its values, {least:g} to {most:g}, lie outside images.window, {low:g} to {high:g}"
        )
    # A nearly empty volume has one value at both percentiles.
    shades = stretch(stored.voxels, low, high) if low < high else stretch(stored.voxels, least, most)
    if stored.inverted:
        np.subtract(1, shades, out=shades)
    shades[padding] = 0
    return shades


def resampled(volume: Volume, grid: Grid, mode: str) -> np.ndarray:
    """C × X × Y × Z values, at the voxels of another grid."""
    with IMPORTING:
        import torch
        from monai.transforms import SpatialResample

    resample = SpatialResample(mode, dtype=np.float32)
    with _large_work():
        return resample(_placed(volume), torch.as_tensor(grid.affine), grid.shape).numpy()


@contextmanager
def _large_work() -> Iterator[None]:
    try:
        with _ONE_AT_A_TIME:
            yield
    except (MemoryError, RuntimeError) as error:
        # torch's allocator has no error of its own.
        if isinstance(error, RuntimeError) and "allocate" not in str(error):
            raise
        raise ImageError("there is too little free memory to resample it") from None


def _placed(volume: Volume) -> "MetaTensor":
    import torch
    from monai.data import MetaTensor

    return MetaTensor(np.ascontiguousarray(volume.voxels, np.float32), torch.as_tensor(volume.affine))


# Cuts patches out of cached volumes. Only a patch's own voxels are read from the disk.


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
