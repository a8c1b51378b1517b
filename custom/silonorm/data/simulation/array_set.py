"""A data set that comes as arrays, as images that the model can take."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from silonorm.core.errors import ConfigError
from silonorm.data.dataset import ArrayImages, Images
from silonorm.data.images.preprocessing import prepare_arrays
from silonorm.data.images.settings import ImageSettings
from silonorm.data.simulation.arrays import LabelledArrays


@dataclass(frozen=True)
class PreparedArrays:
    """Prepares each batch as it is taken, so a larger `images.size` needs no more memory for the set."""

    stored: ArrayImages
    settled: ImageSettings

    def take(self, rows: np.ndarray) -> Tensor:
        stretched = self.stored.pixels.dtype != np.uint8
        return torch.from_numpy(prepare_arrays(self.stored.take(rows).numpy(), self.settled, stretched))


class ArraySet:
    def __init__(self, arrays: LabelledArrays, source: str) -> None:
        _check_arrays(arrays, source)
        self._source = source
        pixels, labels = zip(*arrays.splits.values(), strict=True)
        white = arrays.white or _white(arrays.splits["train"][0])
        self._stored = ArrayImages(_channels_first(np.concatenate(pixels)), white)
        self.splits = np.repeat(list(arrays.splits), list(map(len, labels)))
        self.labels = np.concatenate([part.reshape(-1) for part in labels])

    def images(
        self, rows: np.ndarray, wanted: ImageSettings
    ) -> tuple[Images, tuple[int, ...], ImageSettings | None]:
        """As `ClassFolders.images`, though all rows are at hand. Volumes and signals get no settings."""
        stored_shape = self._stored.pixels.shape[1:]
        flat = len(stored_shape) == 3
        if wanted.shape and not flat:
            raise ConfigError(f"images.size is for 2-D images, and {self._source} has shape {stored_shape}.")
        shape = (wanted.channels or stored_shape[0], *(wanted.shape or stored_shape[1:]))
        kind = "plain" if wanted.kind == "auto" else wanted.kind
        settled = ImageSettings.model_validate(
            {
                "kind": kind,
                "size": shape[1:] if flat else None,
                "channels": shape[0],
                "version": wanted.version,
            }
        )
        as_stored = shape == stored_shape and kind == "plain"
        images = self._stored if as_stored else PreparedArrays(self._stored, settled)
        return images, shape, settled if flat else None


def _check_arrays(arrays: LabelledArrays, source: str) -> None:
    problems = []
    shape = arrays.splits["train"][0].shape[1:]
    for split, (pixels, labels) in arrays.splits.items():
        if pixels.ndim < 2 or pixels.dtype.kind not in "uifb" or not pixels.size:
            problems.append(f"the {split} images are {pixels.dtype} of shape {pixels.shape}, not images.")
        elif pixels.shape[1:] != shape:
            problems.append(f"the {split} images have shape {pixels.shape[1:]}, the training images {shape}.")
        elif labels.shape not in ((len(pixels),), (len(pixels), 1)):
            problems.append(f"{len(pixels)} {split} images need one label each, not shape {labels.shape}.")
        elif any(array.dtype.kind == "f" and not np.isfinite(array).all() for array in (pixels, labels)):
            problems.append(f"the {split} images or labels hold NaN or infinite values.")
    if problems:
        raise ConfigError(f"{source}: {problem}" for problem in problems)


def _channels_first(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim >= 4 and pixels.shape[1] in (1, 3):
        return pixels
    if pixels.ndim >= 4 and pixels.shape[-1] in (1, 3):
        return np.ascontiguousarray(np.moveaxis(pixels, -1, 1))
    return pixels[:, None]


def _white(training_pixels: np.ndarray) -> float:
    if training_pixels.dtype == np.uint8:
        return 255
    return max(float(training_pixels.max()), -float(training_pixels.min()), 1)
