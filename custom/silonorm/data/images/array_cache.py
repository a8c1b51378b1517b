"""Volumes and masks in the cache, as plain arrays that can be read in part.

arrays/<key>.npy, arrays/<key>.json    the values, and notes on them; the key hashes all that they are made of
"""

import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from silonorm.core.errors import DataError
from silonorm.data.images.cache import MISSING_OR_DAMAGED, ImageCache

Made = tuple[np.ndarray, dict[str, Any]]


@dataclass(frozen=True)
class CachedArray:
    path: Path
    notes: dict[str, Any]
    remake: Callable[[], "CachedArray"]

    def open(self) -> np.ndarray:
        try:
            return np.load(self.path, mmap_mode="r")
        except MISSING_OR_DAMAGED:
            if self.remake().path != self.path:
                raise DataError(
                    "A volume or mask has left the cache, and its file has changed. Start again.",
                    "an image changed during the study",
                ) from None
            return np.load(self.path, mmap_mode="r")


def cached_array(cache: ImageCache, files: list[str], recipe: str, make: Callable[[], Made]) -> CachedArray:
    """`make` reads these files, and `recipe` names all else that its result depends on."""
    path = cache.path("arrays", " ".join([recipe, *map(cache.content_digest, files)]), "npy")
    try:
        np.load(path, mmap_mode="r")
        notes = json.loads(path.with_suffix(".json").read_bytes())
    except MISSING_OR_DAMAGED:
        (values, notes), packed = make(), io.BytesIO()
        np.save(packed, np.ascontiguousarray(values))
        # No checksum can cover a part, so these wait for the disk.
        cache.write(path, packed.getvalue(), durable=True)
        cache.write(path.with_suffix(".json"), json.dumps(notes).encode(), durable=True)
    return CachedArray(path, notes, lambda: cached_array(cache, files, recipe, make))
