"""The one way from files to the model's input, and the cache that lets each file be decoded once.

    arrays/<key>   an image, a volume or a mask with its notes, as safetensors; the key hashes the content
                   of its files, and all else that it depends on
    files/<key>    the header or the content's hash of files last seen with this size, inode and times

An entry appears by one rename and depends only on its key, so processes need no lock and a kill leaves
nothing half-written under a real name. A damaged entry fails its checksum and is made again.
"""

import hashlib
import io
import json
import os
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from silonorm.core.errors import DataError
from silonorm.core.files import atomic_path, writing
from silonorm.data.images import preprocessing, volume
from silonorm.data.images.picture import WHITE, Header, ImageError, Prepared, file_format, named_cause
from silonorm.data.images.preprocessing import Placement
from silonorm.data.images.settings import ImageSettings
from silonorm.data.images.store import SUFFIXES, ImageFile, ImageStore, is_nifti, open_file
from silonorm.data.images.volume import VolumePlacement
from silonorm.data.masks import Masks

# Raise this with any change to the pixels or the header that a file gives.
FORMAT = 2
# File times tick coarsely, so a file changed this recently could change again and look the same.
SETTLED_NS = 2_000_000_000
# The share of patches that lie on a structure, which would otherwise be rare in a large volume.
ON_A_STRUCTURE = 0.5
_VOLUMES_TO_TELL = 5
_MISSING_OR_DAMAGED = (OSError, ValueError, KeyError, TypeError, SafetensorError)

Files = Sequence[ImageFile]
# An array, and notes on it that JSON can hold.
Made = tuple[np.ndarray, dict[str, Any]]


class Reader:
    """Of 2-D images, each of which is one file."""

    takes = "DICOM, PNG, JPEG or TIFF file"
    mask_suffix = ".mask.png"
    placement: type[Placement | VolumePlacement] = Placement
    # Whether the inputs differ in size, and the network sees them a patch at a time.
    in_patches = False
    # Each holds a full-size image several times over, about 400 MB for a large one.
    most_threads = 8

    def image_of(self, file_name: str) -> str:
        return file_name

    def can_read(self, file: ImageFile) -> bool:
        if file.name.lower().endswith(SUFFIXES):
            return True
        with suppress(ImageError), named_cause(), file.open() as stream:
            return file_format(stream) is not None
        return False

    def header(self, files: Files) -> Header:
        with files[0].open() as stream:
            return preprocessing.read_header(stream)

    def settle(self, images: ImageSettings, headers: Sequence[Header]) -> ImageSettings:
        return preprocessing.settle(images, headers)

    def for_site(self, settled: ImageSettings, cache: "ImageCache", names: Sequence[str]) -> ImageSettings:
        """With what only the pixels of a site's images can decide."""
        return settled

    def prepare(self, files: Files, settled: ImageSettings) -> Prepared:
        return preprocessing.prepare(files[0].read(), settled)


class VolumeReader(Reader):
    """Of volumes, each of which is a NIfTI file or a folder of DICOM slices."""

    takes = "NIfTI file or DICOM series"
    mask_suffix = ".mask.nii.gz"
    placement = VolumePlacement
    in_patches = True
    most_threads = 2

    def image_of(self, file_name: str) -> str:
        return file_name if is_nifti(file_name) else file_name.rpartition("/")[0] or "."

    def can_read(self, file: ImageFile) -> bool:
        if is_nifti(file.name):
            return True
        with named_cause(), file.open() as stream:
            return file_format(stream) == "dicom"

    def header(self, files: Files) -> Header:
        return volume.read_header(files)

    def settle(self, images: ImageSettings, headers: Sequence[Header]) -> ImageSettings:
        return images.for_volumes()

    def for_site(self, settled: ImageSettings, cache: "ImageCache", names: Sequence[str]) -> ImageSettings:
        """One window serves all of a site's volumes, so that a crop without air is CT like the others."""

        def vote(files: Files) -> Made:
            return np.array([volume.in_hounsfield_units(volume.read_volume(files, settled))]), {}

        def is_ct() -> bool:
            votes = []
            for name in names[:: max(1, len(names) // _VOLUMES_TO_TELL)][:_VOLUMES_TO_TELL]:
                # The check names what cannot be read.
                with suppress(ImageError):
                    votes.append(cache.array(cache.listing.files(name), "is CT", vote).read().item())
            return 2 * sum(votes) > len(votes)

        return volume.with_window(settled, is_ct)

    def prepare(self, files: Files, settled: ImageSettings) -> Prepared:
        return volume.prepare(volume.read_volume(files, settled), settled)


PICTURES, VOLUMES = Reader(), VolumeReader()
# By `images.kind`.
READERS = {"auto": PICTURES, "plain": PICTURES, "mammogram": PICTURES, "volume": VOLUMES}


class Listing:
    """What may be an image among a store's files."""

    def __init__(self, store: ImageStore, reader: Reader) -> None:
        self.store, self.reader = store, reader
        self._members: dict[str, list[str]] = defaultdict(list)
        for name in store.names:
            self._members[reader.image_of(name)].append(name)
        self.names = sorted(self._members)

    def holds_image(self, name: str) -> bool:
        return any(map(self.reader.can_read, map(self.store.file, self._members[name])))

    def files(self, name: str) -> Files:
        """The file of this name, or those of a folder that the reader can read."""
        files = map(self.store.file, self._members[name])
        return [file for file in files if file.name == name or self.reader.can_read(file)]


class LoadedImage(NamedTuple):
    """An image or a volume on its own, outside any cache."""

    files: Files
    header: Header
    settled: ImageSettings
    prepared: Prepared

    @property
    def pixels(self) -> np.ndarray:
        return model_input(self.prepared.pixels, self.settled)


def load(reader: Reader, files: Files, images: ImageSettings) -> LoadedImage:
    header = reader.header(files)
    settled = reader.settle(images, [header])
    return LoadedImage(files, header, settled, reader.prepare(files, settled))


def load_image(source: Path | bytes, images: ImageSettings) -> LoadedImage:
    """A 2-D image. An error names the file."""
    if isinstance(source, bytes):
        file = ImageFile("An image", partial(io.BytesIO, source))
    else:
        file = ImageFile(str(source), partial(open_file, source))
    try:
        return load(PICTURES, [file], images)
    except ImageError as error:
        raise DataError(f"{file.name} cannot be used: {error}.", error.shareable) from error


def model_input(pixels: np.ndarray, settled: ImageSettings) -> np.ndarray:
    shades = np.divide(pixels, WHITE, dtype=np.float32)
    return shades.repeat(3, 0) if settled.channels == 3 and len(shades) == 1 else shades


@dataclass
class CachedArray:
    path: Path
    shape: tuple[int, ...]
    notes: dict[str, Any]
    restore: Callable[[], None]
    # The file's time of change when its values last passed their test.
    tested_ns: int = 0

    def read(self, window: Any = slice(None)) -> np.ndarray:
        """Only the window's own values are read. No checksum covers a part, so a new file is tested whole."""
        with suppress(*_MISSING_OR_DAMAGED):
            return self._read(window)
        self.restore()
        return self._read(window)

    def _read(self, window: Any) -> np.ndarray:
        if (changed_ns := self.path.stat().st_ctime_ns) != self.tested_ns:
            with self.path.open("rb") as file:
                # The file opens with the length of its header.
                file.seek(8 + int.from_bytes(file.read(8), "little"))
                checksum = 0
                while chunk := file.read(1 << 16):
                    checksum = zlib.crc32(chunk, checksum)
            if checksum != _record(self.path)["checksum"]:
                raise ValueError("its checksum does not match")
            self.tested_ns = changed_ns
        with safe_open(self.path, "np") as file:
            return file.get_slice("values")[window]


class Entry(NamedTuple):
    """A `Prepared` image whose pixels are in the cache."""

    array: CachedArray
    stored_digest: str
    flaws: Sequence[str]
    placement: Placement | VolumePlacement
    side: str | None


class ImageCache:
    def __init__(self, listing: Listing, folder: Path | None) -> None:
        self.listing, self.reader = listing, listing.reader
        self.folder = folder or _default_folder()
        with writing(self.folder):
            _private(self.folder)

    def header(self, name: str) -> Header:
        files = self.listing.files(name)
        kind = f"header of {self.reader.takes}"
        return Header(**self._remembered(files, kind, lambda: asdict(self.reader.header(files))))

    def entry(self, name: str, settled: ImageSettings) -> Entry:
        """Makes sure that this image is in the cache. Raises `ImageError` if it cannot be used."""

        def make(files: Files) -> Made:
            pixels, digest, flaws, placement, side = self.reader.prepare(files, settled)
            return pixels, {"digest": digest, "flaws": flaws, "placement": placement.as_json(), "side": side}

        settings = settled.model_dump_json(exclude={"size"} if self.reader.in_patches else None)
        array = self.array(self.listing.files(name), settings, make)
        placement = self.reader.placement.from_json(array.notes["placement"])
        return Entry(array, array.notes["digest"], array.notes["flaws"], placement, array.notes["side"])

    def array(self, files: Files, settings: str, make: Callable[[Files], Made]) -> CachedArray:
        """What `make` makes of these files. `settings` names all else that the result depends on."""

        def locate() -> Path:
            digests = self._remembered(files, "content", lambda: list(map(_digest, files)))
            return self._path("arrays", f"{settings} {digests}")

        def require_unchanged() -> None:
            with suppress(ImageError):
                if locate() == path:
                    return
            raise DataError(
                f"{files[0].name} is not in the cache, and has changed since the check. Start again.",
                "an image changed during the study",
            )

        def store() -> None:
            values, notes = make(files)
            require_unchanged()
            values = np.ascontiguousarray(values)
            record = _sealed({"shape": values.shape, "notes": notes, "checksum": zlib.crc32(values.data)})
            self._write(path, safetensors.numpy.save({"values": values}, {"record": record}))

        def restore() -> None:
            require_unchanged()
            store()

        path = locate()
        try:
            record = _record(path)
        except _MISSING_OR_DAMAGED:
            store()
            record = _record(path)
        return CachedArray(path, tuple(record["shape"]), record["notes"], restore)

    def _remembered(self, files: Files, kind: str, read: Callable[[], Any]) -> Any:
        """What `read` says of these files, which are opened again only if they may have changed."""
        store, now = self.listing.store, time.time_ns()
        statuses = {file.name: store.status(file.name) for file in files}
        facts = {name: (s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for name, s in statuses.items()}
        path = self._path("files", ascii([kind, store.path, facts]))
        with suppress(*_MISSING_OR_DAMAGED):
            return _unsealed(path.read_text())
        record = _sealed(read())
        if all(now - status.st_ctime_ns > SETTLED_NS for status in statuses.values()):
            self._write(path, record.encode())
        return _unsealed(record)

    def _path(self, kind: str, identity: str) -> Path:
        key = hashlib.sha256(identity.encode()).hexdigest()
        return self.folder / f"format-{FORMAT}/{kind}/{key[:2]}/{key[2:40]}"

    def _write(self, path: Path, content: bytes) -> None:
        with writing(self.folder):
            # Someone may have deleted the whole cache meanwhile.
            _private(self.folder)
        with atomic_path(path, durable=False) as scratch:
            scratch.write_bytes(content)


def _default_folder() -> Path:
    """The user's cache folder, or for a service account with no home, a private temporary one."""
    with suppress(OSError, RuntimeError):
        return _private(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "silonorm")
    with suppress(OSError):
        folder = _private(Path(tempfile.gettempdir()) / f"silonorm-cache-{os.getuid()}")
        if folder.lstat().st_uid == os.getuid():
            return folder
    raise DataError(
        "No folder for the image cache is writable. Set `cache` in the site file.", "it has no cache folder"
    )


def _private(folder: Path) -> Path:
    """The cache holds patients' images, so only its owner may enter a folder made for it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(13, os.strerror(13))
    return folder


def _digest(file: ImageFile) -> str:
    with file.open() as stream, named_cause():
        return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]


def _record(path: Path) -> dict[str, Any]:
    with safe_open(path, "np") as file:
        return _unsealed(file.metadata()["record"])


def _sealed(content: Any) -> str:
    """As JSON, after its checksum."""
    text = json.dumps(content)
    return f"{zlib.crc32(text.encode())} {text}"


def _unsealed(record: str) -> Any:
    checksum, text = record.split(" ", 1)
    if int(checksum) != zlib.crc32(text.encode()):
        raise ValueError("its checksum does not match")
    return json.loads(text)


@dataclass(frozen=True)
class CachedImages:
    """`dataset.Images` that holds no pixels: each batch is read from the cache."""

    cache: ImageCache
    entries: Sequence[Entry]
    settled: ImageSettings

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the network's input, which for volumes is a patch."""
        assert self.settled.shape is not None and self.settled.channels is not None
        return (self.settled.channels, *self.settled.shape)

    def image(self, row: int) -> np.ndarray:
        return model_input(self.entries[row].array.read(), self.settled)

    def take(self, rows: np.ndarray) -> Tensor:
        """Volumes differ in size, so they are taken one at a time."""
        sides = self.entries[rows[0]].array.shape[1:] if len(rows) else self.shape[1:]
        batch = np.empty((len(rows), self.shape[0], *sides), np.float32)
        for place, row in enumerate(rows):
            batch[place] = self.image(row)
        return torch.from_numpy(batch)

    def patches(self, targets: object) -> "Patches | None":
        if not self.cache.reader.in_patches:
            return None
        volumes, masks = (
            [entry.array for entry in self.entries],
            targets if isinstance(targets, Masks) else None,
        )
        return Patches(self.shape[1:], self.settled.spacing or (), volumes, masks)


@dataclass(frozen=True)
class Patches:
    """Cuts patches out of cached volumes. Only a patch's own voxels are read from the disk."""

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
            shape = np.array(self.volumes[row].shape[1:])
            corner, taken = self._corner(row, shape, random), np.minimum(shape, self.size)
            margin = (self.size - taken) // 2
            source, target = ((slice(None), *map(slice, start, start + taken)) for start in (corner, margin))
            images[place][target] = self.volumes[row].read(source)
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
