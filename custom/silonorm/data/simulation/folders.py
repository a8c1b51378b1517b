"""Read images sorted into one folder for each class, from a folder or a zip.

<class>/<image>                   the splits are then drawn at random
<split>/<class>/<image>           train, val and test; each may also be a zip, such as train.zip
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
from torch import Tensor

from silonorm.core.errors import ConfigError, DataError
from silonorm.data.dataset import ArrayImages, Images
from silonorm.data.images.files import SUFFIXES, read_content, read_header
from silonorm.data.images.picture import ImageError
from silonorm.data.images.preprocessing import WHITE, prepare, settle
from silonorm.data.images.settings import ImageSettings
from silonorm.data.images.store import ImageFile, ImageStore
from silonorm.data.simulation.arrays import check_size
from silonorm.data.splits import named_split


@dataclass(frozen=True)
class KeptImages:
    """Holds the images of `rows` only, which rise."""

    images: ArrayImages
    rows: np.ndarray

    def take(self, rows: np.ndarray) -> Tensor:
        return self.images.take(np.searchsorted(self.rows, rows))


class ClassFolders:
    """Each file's split and label are known at once, and its pixels only when they are asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._files = sorted(_files(path), key=lambda file: file.name.split("/"))
        except DataError as error:
            raise ConfigError(str(error).replace("images:", "simulate.data.path:", 1)) from error
        self.splits, self.labels = _splits_and_labels(
            path, [PurePosixPath(file.name) for file in self._files]
        )

    def images(
        self, rows: np.ndarray, wanted: ImageSettings
    ) -> tuple[Images, tuple[int, ...], ImageSettings]:
        """The images of these rows, their shape, and the settings as settled for the whole set."""
        problems: list[str] = []
        headers = []
        for file in self._files:
            with _noting(problems, self._path, file), file.open() as stream:
                headers.append(read_header(stream))
        settled = settle(wanted, headers)
        assert settled.channels and settled.shape
        shape = (settled.channels, *settled.shape)
        check_size(
            self._path, 2 * len(rows) * math.prod(shape), "Lower images.size or set data.limit, or use"
        )
        pixels = np.empty((len(rows), *shape), np.uint16)
        for place, row in enumerate(rows):
            with _noting(problems, self._path, self._files[row]), self._files[row].open() as stream:
                pixels[place] = prepare(read_content(stream), settled).pixels
        if unusable := list(dict.fromkeys(problems)):
            more = [f"{self._path}: and {len(unusable) - 20} more images."] if len(unusable) > 20 else []
            raise ConfigError(unusable[:20] + more)
        return KeptImages(ArrayImages(pixels, WHITE), rows), shape, settled


@contextmanager
def _noting(problems: list[str], path: Path, file: ImageFile) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        problems.append(f"{path}: {file.name} cannot be used: {error}.")


def _files(path: Path, prefix: str = "") -> Iterator[ImageFile]:
    store = ImageStore(path)
    for name in store.names:
        if "/" in name or not path.is_dir():
            if name.lower().endswith(SUFFIXES):
                yield ImageFile(prefix + name, partial(store.open, name))
        elif name.endswith(".zip") and named_split(name[:-4]) and not (path / name[:-4]).is_dir():
            yield from _files(path / name, f"{name[:-4]}/")


def _splits_and_labels(path: Path, names: list[PurePosixPath]) -> tuple[np.ndarray, np.ndarray]:
    """An image's class is its own folder's name, and its split that of any folder above."""
    if not names or any(len(name.parts) < 2 or named_split(name.parent.name) for name in names):
        raise ConfigError(f"{path} must hold images as <class>/<image> or <split>/<class>/<image>.")
    splits = [next(filter(None, map(named_split, name.parts[:-2])), "") for name in names]
    if not any(splits):
        splits = ["train"] * len(names)
    if "" in splits:
        raise ConfigError(f"{path}: {names[splits.index('')]} is in none of the train, val and test folders.")
    if "train" not in splits:
        raise ConfigError(f"{path} has no train folder.")
    return np.array(splits), np.array([name.parent.name for name in names])
