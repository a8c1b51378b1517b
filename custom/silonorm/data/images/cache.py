"""Preprocessed images on disk, so that each file is decoded once.

    images/<key>.npz   pixels and notes; the key hashes the file's content, the settings and VERSION
    files/<key>.json   the header and content hash of a file last seen with this size, inode and times

An entry appears by one rename and depends only on its key, so processes need no lock and a kill leaves
nothing half-written under a real name. A damaged entry fails its checksum and is made again.
"""

import hashlib
import io
import json
import os
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from silonorm.core.errors import DataError
from silonorm.core.files import atomic_path, write_failure
from silonorm.data.images import preprocessing
from silonorm.data.images.files import named_cause, read_content, read_header
from silonorm.data.images.picture import Header, ImageError, Placement
from silonorm.data.images.settings import ImageSettings
from silonorm.data.images.store import Fingerprint, ImageStore

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
# File times tick coarsely, so a file changed this recently could change again and look the same.
SETTLED_NS = 2_000_000_000
MISSING_OR_DAMAGED = (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, RuntimeError)


@dataclass(frozen=True, slots=True)
class Sighting:
    """A file as the cache last saw it. `content` is None if it has not been read to its end."""

    name: str
    header: Header
    content: str | None


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    content: str
    stored_digest: str
    flaws: preprocessing.Flaws
    # As the pixels show it.
    side: str | None
    placement: Placement


def default_folder() -> Path:
    """The user's cache folder, or for a service account with no home, a private temporary one."""
    try:
        return _private(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "silonorm")
    except (OSError, RuntimeError):
        pass
    folder = Path(tempfile.gettempdir()) / f"silonorm-cache-{os.getuid()}"
    try:
        if _private(folder).lstat().st_uid == os.getuid():
            return folder
    except OSError:
        pass
    raise DataError(
        "No folder for the image cache is writable. Set `cache` in the site file.", "it has no cache folder"
    )


def _private(folder: Path) -> Path:
    """The cache holds patients' images, so only its owner may enter a folder made for it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(13, os.strerror(13))
    return folder


class ImageCache:
    def __init__(self, store: ImageStore, folder: Path | None) -> None:
        self.store = store
        self.folder = folder or default_folder()
        self._make_folder()

    def _make_folder(self) -> None:
        try:
            _private(self.folder)
        except OSError as error:
            raise write_failure(self.folder, error) from error

    def look(self, name: str) -> Sighting:
        try:
            record = json.loads(self._record_path(self.store.fingerprint(name)).read_bytes())
            return Sighting(name, Header(**record["header"]), record["content"])
        except MISSING_OR_DAMAGED:
            with self.store.open(name) as file:
                return Sighting(name, read_header(file), None)

    def fill(self, sighting: Sighting, settled: ImageSettings) -> Entry:
        """Make sure that this file is in the cache. Raises `ImageError` if it cannot be used."""
        name = sighting.name
        if sighting.content and (entry := self._find(name, sighting.content, settled)):
            return entry
        fingerprint, now = self.store.fingerprint(name), time.time_ns()
        content, digest = self._read(name)
        if now - fingerprint.changed_ns > SETTLED_NS:
            record = {"header": asdict(sighting.header), "content": digest}
            self.write(self._record_path(fingerprint), json.dumps(record).encode())
        if entry := self._find(name, digest, settled):
            return entry
        prepared = self._add(content, digest, settled)
        return Entry(name, digest, prepared.stored_digest, prepared.flaws, prepared.side, prepared.placement)

    def pixels(self, entry: Entry, settled: ImageSettings) -> np.ndarray:
        try:
            with zipfile.ZipFile(self._image_path(entry.content, settled)) as archive:
                return np.load(io.BytesIO(archive.read("pixels.npy")))
        except MISSING_OR_DAMAGED:
            return self._restore(entry, settled)

    def _restore(self, entry: Entry, settled: ImageSettings) -> np.ndarray:
        try:
            content, digest = self._read(entry.name)
        except ImageError:
            content, digest = b"", ""
        if digest != entry.content:
            raise DataError(
                f"{entry.name} has left the cache, and the file has changed since the check. Start again.",
                "an image changed during the study",
            )
        return self._add(content, digest, settled).pixels

    def content_digest(self, name: str) -> str:
        """Of a file of any size, which is read again only if it may have changed."""
        fingerprint, now = self.store.fingerprint(name), time.time_ns()
        path = self.path("contents", fingerprint.identity, "json")
        with suppress(*MISSING_OR_DAMAGED):
            return json.loads(path.read_bytes())["content"]
        with self.store.open(name) as file, named_cause():
            digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        if now - fingerprint.changed_ns > SETTLED_NS:
            self.write(path, json.dumps({"content": digest}).encode())
        return digest

    def _read(self, name: str) -> tuple[bytes, str]:
        with self.store.open(name) as file:
            content = read_content(file)
        return content, hashlib.sha256(content).hexdigest()

    def _find(self, name: str, digest: str, settled: ImageSettings) -> Entry | None:
        try:
            with zipfile.ZipFile(self._image_path(digest, settled)) as archive:
                notes = json.loads(archive.read("notes.json"))
            flaws, placement = preprocessing.Flaws(*notes["flaws"]), Placement.from_json(notes["placement"])
            return Entry(name, digest, notes["stored_digest"], flaws, notes["side"], placement)
        except MISSING_OR_DAMAGED:
            return None

    def _add(self, content: bytes, digest: str, settled: ImageSettings) -> preprocessing.Prepared:
        prepared = preprocessing.prepare(content, settled)
        notes: dict[str, object] = {
            "stored_digest": prepared.stored_digest,
            "flaws": prepared.flaws,
            "side": prepared.side,
        }
        notes["placement"] = prepared.placement.as_json()
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            archive.writestr("notes.json", json.dumps(notes))
            with archive.open("pixels.npy", "w") as member:
                np.save(member, prepared.pixels)
        self.write(self._image_path(digest, settled), packed.getvalue())
        return prepared

    def write(self, path: Path, content: bytes) -> None:
        # Someone may have deleted the whole cache meanwhile.
        self._make_folder()
        with atomic_path(path, durable=False) as scratch:
            scratch.write_bytes(content)

    def _record_path(self, fingerprint: Fingerprint) -> Path:
        return self.path("files", fingerprint.identity, "json")

    def _image_path(self, digest: str, settled: ImageSettings) -> Path:
        recipe = f"{settled.kind} {settled.shape} {settled.channels} {settled.version}"
        return self.path("images", f"{digest} {recipe}", "npz")

    def path(self, kind: str, identity: str, suffix: str) -> Path:
        key = hashlib.sha256(f"{preprocessing.VERSION} {identity}".encode()).hexdigest()
        return self.folder / f"format-{FORMAT}/{kind}/{key[:2]}/{key[2:40]}.{suffix}"


@dataclass(frozen=True)
class CachedImages:
    """`dataset.Images` that holds no pixels: each batch is read from the cache."""

    cache: ImageCache
    entries: Sequence[Entry]
    settled: ImageSettings

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.settled.shape is not None and self.settled.channels is not None
        return (self.settled.channels, *self.settled.shape)

    def image(self, row: int) -> np.ndarray:
        return preprocessing.model_input(self.cache.pixels(self.entries[row], self.settled), self.settled)

    def take(self, rows: np.ndarray) -> "Tensor":
        import torch

        batch = np.empty((len(rows), *self.shape), np.float32)
        for place, row in enumerate(rows):
            batch[place] = self.image(row)
        return torch.from_numpy(batch)


# Volumes and masks in the cache, as plain arrays that can be read in part.
#
#     arrays/<key>.npy    the values; the key hashes all that they are made of
#     arrays/<key>.json   notes on them, and a checksum of both
#
# No checksum can cover a part, so an entry is tested whole when it is looked up, and if its file then changes.


Made = tuple[np.ndarray, dict[str, Any]]


@dataclass
class CachedArray:
    path: Path
    notes: dict[str, Any]
    look_up: Callable[[], "CachedArray"]
    # The file's time of change when it passed its test.
    tested_ns: int

    def open(self) -> np.ndarray:
        with suppress(*MISSING_OR_DAMAGED):
            if self.path.stat().st_ctime_ns == self.tested_ns:
                return np.load(self.path, mmap_mode="r")
        if (again := self.look_up()).path != self.path:
            raise DataError(
                "A volume or mask has left the cache, and its file has changed. Start again.",
                "an image changed during the study",
            )
        self.tested_ns = again.tested_ns
        return np.load(self.path, mmap_mode="r")


def cached_array(cache: ImageCache, files: list[str], recipe: str, make: Callable[[], Made]) -> CachedArray:
    """`make` reads these files, and `recipe` names all else that its result depends on."""
    path = cache.path("arrays", " ".join([recipe, *map(cache.content_digest, files)]), "npy")
    try:
        record = json.loads(path.with_suffix(".json").read_bytes())
        with path.open("rb") as file:
            is_whole = record["checksum"] == _checksum(file, record["notes"])
    except MISSING_OR_DAMAGED:
        is_whole = False
    if not is_whole:
        (values, notes), packed = make(), io.BytesIO()
        np.save(packed, np.ascontiguousarray(values))
        record = {"notes": notes, "checksum": _checksum(packed, notes)}
        cache.write(path, packed.getvalue())
        cache.write(path.with_suffix(".json"), json.dumps(record).encode())
    return CachedArray(
        path, record["notes"], lambda: cached_array(cache, files, recipe, make), path.stat().st_ctime_ns
    )


def _checksum(file: IO[bytes], notes: dict[str, Any]) -> int:
    file.seek(0)
    checksum = zlib.crc32(json.dumps(notes).encode())
    while chunk := file.read(1 << 20):
        checksum = zlib.crc32(chunk, checksum)
    return checksum
