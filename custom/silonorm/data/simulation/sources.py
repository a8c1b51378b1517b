"""Turn any simulated study's data into one `SiteData` with all three splits."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from silonorm.core.errors import ConfigError
from silonorm.core.plugins import Plugin
from silonorm.core.seeds import random_stream
from silonorm.data.dataset import ArrayImages, SiteData, Split
from silonorm.data.images.preprocessing import luma
from silonorm.data.images.settings import ImageSettings
from silonorm.data.outside import load_outside
from silonorm.data.simulation.arrays import LabelledArrays, read_digits, read_idx, read_npz, read_torchvision
from silonorm.data.simulation.settings import DataSettings
from silonorm.data.splits import SPLITS

MAX_CLASSES = 1000


def load_data_set(settings: DataSettings, images: ImageSettings, classes: tuple[str, ...] | None) -> SiteData:
    """The splits depend on no seed, so every method and seed is tested on the same samples."""
    if isinstance(settings.kind, Plugin):
        return load_outside(settings.kind, "simulate.data.kind", settings.path, classes)
    if settings.kind == "sheet":
        from silonorm.data.site_data import load_site_data
        from silonorm.data.site_file import read_site_file

        assert settings.path is not None
        return load_site_data(read_site_file(settings.path), images, classes)
    return _load_in_memory(settings, images, classes, _stamp(settings.path))


def _stamp(path: Path | None) -> int:
    if path is None or not path.exists():
        return 0
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return hash(tuple((file, file.stat().st_mtime_ns) for file in files if file.is_file()))


# The checks before a run, the run, and a comparison's next run all ask for the same data.
@lru_cache(maxsize=1)
def _load_in_memory(
    settings: DataSettings, images: ImageSettings, classes: tuple[str, ...] | None, stamp: int
) -> SiteData:
    arrays, images = _read(settings, images)
    data = _from_arrays(arrays, images, classes, str(settings.path or settings.name or settings.kind))
    if "test" not in arrays.splits:
        train, test = _hold_out(data.train, settings.test, "test")
        data = replace(data, train=train, test=test)
    if "validation" not in arrays.splits:
        train, validation = _hold_out(data.train, settings.validation, "validation")
        data = replace(data, train=train, validation=validation)
    return data


def limited(split: Split, limit: int | None) -> np.ndarray:
    """The positions of at most `limit` samples, always the same ones."""
    return np.sort(random_stream("limit").permutation(len(split))[:limit])


def _read(settings: DataSettings, images: ImageSettings) -> tuple[LabelledArrays, ImageSettings]:
    if settings.name is not None:
        return read_torchvision(settings.name, settings.path), images
    if settings.path is None:
        return read_digits(), images
    if not settings.path.exists():
        raise ConfigError(f"simulate.data.path: {settings.path} does not exist.")
    if settings.kind == "folder":
        from silonorm.data.simulation.folders import read_folder

        return read_folder(settings.path, images)
    return (read_npz if settings.kind == "npz" else read_idx)(settings.path), images


def _from_arrays(
    arrays: LabelledArrays, images: ImageSettings, classes: tuple[str, ...] | None, source: str
) -> SiteData:
    _check_arrays(arrays, source)
    labels = np.concatenate([labels.reshape(-1) for _, labels in arrays.splits.values()])
    classes, labels = _index_classes(labels, classes, source)
    pixels = _channels_first(np.concatenate([pixels for pixels, _ in arrays.splits.values()]))
    white = arrays.white or _white(arrays.splits["train"][0])
    stored = ArrayImages(_fit(pixels, images, source), white)
    rows = np.arange(len(labels))
    whole = Split(stored, rows, labels, patients=rows)
    owner = np.repeat(list(arrays.splits), [len(labels) for _, labels in arrays.splits.values()])
    train, validation, test = (whole.subset(rows[owner == split]) for split in SPLITS)
    shape, settled = stored.pixels.shape[1:], None
    if len(shape) == 3 and shape[0] in (1, 3):
        kind = "plain" if images.kind == "auto" else images.kind
        settled = ImageSettings.model_validate({"kind": kind, "size": shape[1:], "channels": shape[0]})
    return SiteData(train, validation, test, classes, shape, settled)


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


def _index_classes(
    labels: np.ndarray, wanted: tuple[str, ...] | None, source: str
) -> tuple[tuple[str, ...], np.ndarray]:
    """The study's `classes` reorder names that the data has, or name numbered classes in rising order."""
    if labels.dtype.kind == "f" and (labels == labels.round()).all():
        labels = labels.astype(np.int64)
    values, indices = np.unique(labels, return_inverse=True)
    found = tuple(values.astype(str).tolist())
    if not 2 <= len(found) <= MAX_CLASSES:
        raise ConfigError(
            f"{source} has {len(found)} distinct labels; a study takes 2 to {MAX_CLASSES} classes."
        )
    if wanted is None:
        return found, indices
    if sorted(wanted) == sorted(found):
        return wanted, np.array([wanted.index(name) for name in found])[indices]
    if values.dtype.kind in "ui" and len(wanted) == len(found):
        return wanted, indices
    raise ConfigError(f"classes lists {', '.join(wanted)}, but {source} has {', '.join(found[:20])}.")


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


def _fit(pixels: np.ndarray, images: ImageSettings, source: str) -> np.ndarray:
    if images.shape not in (None, pixels.shape[2:]):
        if pixels.ndim != 4:
            raise ConfigError(f"images.size is for 2-D images, and {source} has shape {pixels.shape[1:]}.")
        parts = (
            torch.from_numpy(pixels[row : row + 1024].astype(np.float32))
            for row in range(0, len(pixels), 1024)
        )
        resized = [
            functional.interpolate(part, images.shape, mode="bilinear", antialias=True) for part in parts
        ]
        pixels = torch.cat(resized).numpy()
    if images.channels == 1 and pixels.shape[1] == 3:
        return luma(pixels.swapaxes(0, 1)).swapaxes(0, 1)
    return pixels.repeat(3, axis=1) if images.channels == 3 and pixels.shape[1] == 1 else pixels


def _hold_out(split: Split, share: float, purpose: str) -> tuple[Split, Split]:
    """The rest, and `share` of each class."""
    held = np.zeros(len(split), bool)
    for label in np.unique(split.labels).tolist():
        members = random_stream(purpose, label).permutation(np.flatnonzero(split.labels == label))
        held[members[: round(share * len(members))]] = True
    return split.subset(np.flatnonzero(~held)), split.subset(np.flatnonzero(held))
