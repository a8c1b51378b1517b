"""Volumes and masks in the cache, as plain arrays that can be read in part.

    arrays/<key>.npy    the values; the key hashes all that they are made of
    arrays/<key>.json   notes on them, and a checksum of both

No checksum can cover a part, so an entry is tested whole when it is looked up, and if its file then changes.
"""

import io
import json
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from silonorm.core.errors import DataError
from silonorm.data.images.cache import MISSING_OR_DAMAGED, ImageCache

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
