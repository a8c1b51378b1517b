"""Readers for data sets that come as arrays: the built-in digits, npz, IDX and torchvision's."""

import gzip
import importlib.util
import math
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from silonorm.core.errors import ConfigError

MAX_BYTES = 16 << 30
_NPZ_PREFIXES = {"train": "train", "validation": "val", "test": "test"}
_IDX_PREFIXES = {"train": ("train",), "test": ("t10k", "test")}
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class LabelledArrays(NamedTuple):
    """Pixels and labels as stored, by split. `white` is the value that stands for 1, if it is known."""

    splits: dict[str, tuple[np.ndarray, np.ndarray]]
    white: float | None = None


def read_digits() -> LabelledArrays:
    """scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak 1998): 1,797 images of 8 × 8."""
    # Reading its file spares each site's process the import of scikit-learn.
    package = importlib.util.find_spec("sklearn")
    stored = Path(str(package and package.origin)).parent / "datasets" / "data" / "digits.csv.gz"
    table = np.loadtxt(stored, np.uint8, delimiter=",")
    return LabelledArrays({"train": (table[:, :-1].reshape(-1, 8, 8), table[:, -1].astype(np.int64))}, 16)


def read_npz(path: Path) -> LabelledArrays:
    """The MedMNIST layout: train_images and train_labels, and likewise val_ and test_."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(member.file_size for member in archive.infolist()))
        with np.load(path, allow_pickle=False) as arrays:
            splits = {}
            for split, prefix in _NPZ_PREFIXES.items():
                keys = [f"{prefix}_images", f"{prefix}_labels"]
                missing = [key for key in keys if key not in arrays]
                if not missing:
                    splits[split] = (arrays[keys[0]], arrays[keys[1]])
                elif split == "train" or len(missing) == 1:
                    raise ConfigError(f"{path} lacks {' and '.join(missing)}. It holds: {', '.join(arrays)}.")
            return LabelledArrays(splits)
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise ConfigError(f"{path} is not a readable npz file of plain arrays: {error}.") from error


def read_idx(folder: Path) -> LabelledArrays:
    """A folder with MNIST's file names, such as train-images-idx3-ubyte, gzipped or not."""
    splits = {}
    for split, prefixes in _IDX_PREFIXES.items():
        images, labels = (
            [file for p in prefixes for file in sorted(folder.glob(f"*{p}-{part}*idx*")) if file.is_file()]
            for part in ("images", "labels")
        )
        if images and labels:
            splits[split] = (_read_idx_file(images[0]), _read_idx_file(labels[0]))
        elif split == "train" or images or labels:
            raise ConfigError(
                f"{folder} must be a folder with {prefixes[0]}-images-idx3-ubyte and "
                f"{prefixes[0]}-labels-idx1-ubyte, gzipped or not."
            )
    return LabelledArrays(splits)


def _read_idx_file(path: Path) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
                raise ValueError("it does not start as one")
            dtype = np.dtype(_IDX_TYPES[magic[2]])
            shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
            size = math.prod(shape) * dtype.itemsize
            check_size(path, size)
            return np.frombuffer(file.read(size), dtype).reshape(shape).astype(dtype.newbyteorder("="))
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise ConfigError(f"{path} is not a whole IDX file: {error}.") from error


def read_torchvision(name: str, folder: Path | None) -> LabelledArrays:
    from filelock import FileLock
    from torchvision import datasets

    folder = folder or Path.home() / ".cache" / "silonorm" / "torchvision"
    splits = {}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Simulated sites start together, and only one may download.
        with FileLock(folder / f".{name}.lock"):
            for split in ("train", "test"):
                loaded = getattr(datasets, name)(folder, train=split == "train", download=True)
                splits[split] = (np.asarray(loaded.data), np.asarray(loaded.targets))
    except (OSError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(
            f"Could not download {name} into {folder}: {reason} Offline, use kind npz or idx."
        ) from error
    return LabelledArrays(splits)


def check_size(path: Path, size: int, remedy: str = "Use") -> None:
    most = min(MAX_BYTES, psutil.virtual_memory().total)
    if size > most:
        raise ConfigError(
            f"{path} would take {size / 2**30:,.1f} GiB of memory, and the limit on this machine is "
            f"{most / 2**30:.1f} GiB. {remedy} kind sheet, which reads from disk."
        )
