"""A site's image files, in a folder or a zip, by their names below it."""

import os
import zipfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from silonorm.core.errors import DataError
from silonorm.data.images.files import SUFFIXES, file_format
from silonorm.data.images.picture import ImageError

_UTF8_FLAG = 0x800
_NO_IMAGES = "its images could not be listed"


class Fingerprint(NamedTuple):
    """Changes whenever the file's content may have."""

    identity: str
    changed_ns: int


class ImageFile(NamedTuple):
    name: str
    open: Callable[[], IO[bytes]]


class Listing(Protocol):
    names: list[str]

    def holds_image(self, name: str) -> bool: ...


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "DICOMDIR")


def open_file(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
    except OSError as error:
        raise ImageError(f"it cannot be opened ({error.strerror})") from error


class ImageStore:
    def __init__(self, path: Path, skip: Collection[Path] = ()) -> None:
        self.path = path
        self._zip: zipfile.ZipFile | None = None
        self._members: dict[str, zipfile.ZipInfo] = {}
        try:
            if path.is_dir():
                self.names = sorted(_walk(path, {str(folder) for folder in skip}))
                return
            self._zip = zipfile.ZipFile(path)
        except OSError as error:
            raise DataError(
                f"images: cannot read {error.filename or path}: {error.strerror}.", _NO_IMAGES
            ) from error
        except zipfile.BadZipFile as error:
            raise DataError(
                f"images: {path} is neither a folder nor a whole zip file.", _NO_IMAGES
            ) from error
        for member in self._zip.infolist():
            name = _member_name(member).replace("\\", "/").removeprefix("./")
            if not name.endswith("/") and not any(map(_is_clutter, name.split("/"))):
                self._members[name] = member
        self.names = sorted(self._members)

    def open(self, name: str) -> IO[bytes]:
        try:
            return self._zip.open(self._members[name]) if self._zip else open_file(self.path / name)
        except (OSError, zipfile.BadZipFile, RuntimeError) as error:
            raise ImageError(
                "it cannot be unpacked: the zip is damaged, encrypted or of a rare kind"
            ) from error

    def fingerprint(self, name: str) -> Fingerprint:
        try:
            status = (self.path if self._zip else self.path / name).stat()
        except OSError as error:
            raise ImageError(f"it cannot be opened ({error.strerror})") from error
        facts = (str(self.path), name, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        return Fingerprint(ascii(facts), status.st_ctime_ns)

    def holds_image(self, name: str) -> bool:
        if name.lower().endswith(SUFFIXES):
            return True
        try:
            with self.open(name) as file:
                return file_format(file) is not None
        except (ImageError, OSError, zipfile.BadZipFile):
            return False


def _member_name(member: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without the flag that says so, and Python then assumes CP437."""
    try:
        return member.filename if member.flag_bits & _UTF8_FLAG else member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename


def _walk(root: Path, skip: set[str]) -> Iterator[str]:
    """Follows links, but never back into a folder that it is already in."""
    pending: list[tuple[str, frozenset[Path]]] = [("", frozenset())]
    while pending:
        prefix, above = pending.pop()
        folder = (root / prefix).resolve()
        if folder in above or (prefix and str(folder) in skip):
            continue
        with os.scandir(folder) as entries:
            for entry in entries:
                if _is_clutter(entry.name) or entry.name == "lost+found":
                    continue
                if entry.is_dir():
                    pending.append((f"{prefix}{entry.name}/", above | {folder}))
                elif entry.is_file():
                    yield prefix + entry.name
