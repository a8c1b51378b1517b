"""A volume in its place in the patient, and the one way from there to the study's grid and back."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from silonorm.data.images.files import IMPORTING
from silonorm.data.images.picture import ImageError, stretch
from silonorm.data.images.settings import ImageSettings

if TYPE_CHECKING:
    from monai.data import MetaTensor

# 512 × 512 × 2,048, which takes 2 GiB as float32.
MAX_VOXELS = 1 << 29
# Without a window, these percentiles become black and white.
_PERCENTILES = (0.5, 99.5)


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
        """To within a tenth of a voxel, at every corner."""
        corners = np.c_[np.indices((2, 2, 2)).reshape(3, -1).T * self.shape, np.ones(8)]
        apart = np.abs(corners @ (self.affine - other.affine).T).max()
        return self.shape == other.shape and bool(apart < 0.1 * self.spacing.min())


class Volume(NamedTuple):
    voxels: np.ndarray
    affine: np.ndarray

    @property
    def grid(self) -> Grid:
        return Grid(self.voxels.shape[-3:], self.affine)


def require_size(shape: Sequence[float], what: str = "it has") -> None:
    if math.prod(shape) > MAX_VOXELS:
        raise ImageError(
            f"{what} {' × '.join(f'{side:,.0f}' for side in shape)} voxels, and the limit is {MAX_VOXELS:,}"
        )


def prepare_volume(stored: Volume, settled: ImageSettings) -> Volume:
    """1 × X × Y × Z shades from 0 to 1, upright, at the study's spacing."""
    with IMPORTING:
        from monai.transforms import Orientation, Spacing

    upright = stored.grid.upright()
    require_size(
        (upright.spacing * upright.shape / np.array(settled.spacing)).tolist(),
        "at images.spacing it would have",
    )
    voxels = stored.voxels
    shades = stretch(voxels, voxels.min(), voxels.max())
    low, high = settled.window or np.percentile(voxels, _PERCENTILES)
    # A nearly empty volume has one value at both percentiles.
    shades = stretch(voxels, low, high) if low < high else shades
    turned = Orientation("RAS", labels=None)(_placed(Volume(shades[None], stored.affine)))
    result = Spacing(settled.spacing, mode="bilinear", dtype=np.float32)(turned)
    return Volume(result.numpy(), result.affine.numpy())


def resampled(volume: Volume, grid: Grid, mode: str) -> np.ndarray:
    """C × X × Y × Z values, at the voxels of another grid."""
    with IMPORTING:
        import torch
        from monai.transforms import SpatialResample

    resample = SpatialResample(mode, dtype=np.float32)
    return resample(_placed(volume), torch.as_tensor(grid.affine), grid.shape).numpy()


def _placed(volume: Volume) -> "MetaTensor":
    import torch
    from monai.data import MetaTensor

    return MetaTensor(np.ascontiguousarray(volume.voxels, np.float32), torch.as_tensor(volume.affine))
