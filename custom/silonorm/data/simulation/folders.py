"""Read images sorted into one folder for each class, from a folder or a zip.

<class>/<image>                   the splits are then drawn at random
<split>/<class>/<image>           train, val and test; each may also be a zip, such as train.zip
"""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import numpy as np

from silonorm.core.errors import ConfigError
from silonorm.data.images.files import SUFFIXES, read_content, read_header
from silonorm.data.images.picture import ImageError
from silonorm.data.images.preprocessing import WHITE, prepare, settle
from silonorm.data.images.settings import ImageSettings
from silonorm.data.simulation.arrays import LabelledArrays, check_size

_SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "validation"
)


class _Entry(NamedTuple):
    name: PurePosixPath
    open: Callable[[], IO[bytes]]


def read_folder(path: Path, images: ImageSettings) -> tuple[LabelledArrays, ImageSettings]:
    with ExitStack() as archives:
        entries = sorted(
            (entry for entry in _entries(path, archives) if _is_image(entry.name)), key=lambda e: e.name
        )
        splits, labels = _splits_and_labels(path, [entry.name for entry in entries])
        problems: list[str] = []
        headers = []
        for entry in entries:
            with _noting(problems, path, entry), entry.open() as file:
                headers.append(read_header(file))
        settled = settle(images, headers)
        assert settled.channels and settled.shape
        shape = (len(entries), settled.channels, *settled.shape)
        check_size(path, 2 * int(np.prod(shape)))
        pixels = np.empty(shape, np.uint16)
        for row, entry in enumerate(entries):
            with _noting(problems, path, entry), entry.open() as file:
                pixels[row] = prepare(read_content(file), settled).pixels
    if unusable := list(dict.fromkeys(problems)):
        raise ConfigError(
            unusable[:20] + [f"{path}: and {len(unusable) - 20} more images."] * (len(unusable) > 20)
        )
    by_split = {
        split: (pixels[splits == split], labels[splits == split]) for split in dict.fromkeys(splits.tolist())
    }
    return LabelledArrays(by_split, WHITE), settled


@contextmanager
def _noting(problems: list[str], path: Path, entry: _Entry) -> Iterator[None]:
    try:
        yield
    except (ImageError, OSError, zipfile.BadZipFile, RuntimeError) as error:
        problems.append(f"{path}: {entry.name} cannot be used: {error}.")


def _entries(path: Path, archives: ExitStack) -> Iterator[_Entry]:
    if path.is_file():
        yield from _zip_entries(path, PurePosixPath(), archives)
        return
    for child in path.iterdir():
        if child.is_dir():
            for file in child.rglob("*"):
                yield _Entry(PurePosixPath(file.relative_to(path).as_posix()), partial(_open, file))
        elif (
            child.suffix == ".zip"
            and child.stem.lower() in _SPLIT_NAMES
            and not child.with_suffix("").is_dir()
        ):
            yield from _zip_entries(child, PurePosixPath(child.stem), archives)


def _open(path: Path) -> IO[bytes]:
    return path.open("rb")


def _zip_entries(path: Path, prefix: PurePosixPath, archives: ExitStack) -> Iterator[_Entry]:
    try:
        archive = archives.enter_context(zipfile.ZipFile(path))
    except (OSError, zipfile.BadZipFile) as error:
        raise ConfigError(f"{path} is neither a folder nor a readable zip: {error}.") from error
    for member in archive.infolist():
        if not member.is_dir():
            yield _Entry(prefix / member.filename.replace("\\", "/"), partial(archive.open, member))


def _is_image(name: PurePosixPath) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in name.parts)
    return name.suffix.lower() in SUFFIXES and not hidden


def _splits_and_labels(path: Path, names: list[PurePosixPath]) -> tuple[np.ndarray, np.ndarray]:
    """An image's class is its own folder's name, and its split that of any folder above."""
    if not names or any(len(name.parts) < 2 or name.parent.name.lower() in _SPLIT_NAMES for name in names):
        raise ConfigError(f"{path} must hold images as <class>/<image> or <split>/<class>/<image>.")
    splits = [
        next((_SPLIT_NAMES[part.lower()] for part in name.parts[:-2] if part.lower() in _SPLIT_NAMES), "")
        for name in names
    ]
    if not any(splits):
        splits = ["train"] * len(names)
    if "" in splits:
        raise ConfigError(f"{path}: {names[splits.index('')]} is in none of the train, val and test folders.")
    if "train" not in splits:
        raise ConfigError(f"{path} has no train folder.")
    return np.array(splits), np.array([name.parent.name for name in names])
