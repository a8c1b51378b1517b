"""A segmentation's masks: the values in a file, the classes that they stand for, and those in the cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from PIL import ImageOps

from silonorm.data.images.array_cache import CachedArray
from silonorm.data.images.files import file_format, named_cause
from silonorm.data.images.picture import ImageError
from silonorm.data.images.raster import open_page, read_header

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_CLASSES = ("background", "foreground")
MAX_CLASSES = 255
# How programs write "yes" in a mask of two classes.
_FOREGROUND = (1, 255, 65535)
_WHITE = 255
# Black, and then Paul Tol's vibrant colours in turn.
PALETTE = [(0, 0, 0), *[(238, 119, 51), (51, 187, 238), (238, 51, 119), (0, 153, 136), (204, 51, 17)] * 51]


def read_mask(file: IO[bytes]) -> np.ndarray:
    """H × W values. A palette gives its indices, unless it is of greys, or its black is not index 0."""
    with named_cause():
        if file_format(file) != "raster":
            raise ImageError("a 2-D image's mask must be a PNG or TIFF file")
        read_header(file)
        image = ImageOps.exif_transpose(open_page(file))
        if image.mode[0] in "IF":
            return np.asarray(image)
        colours = np.asarray(image.convert("RGB"))
        if (colours == colours[..., :1]).all():
            return colours[..., 0]
        is_marked = colours.any(axis=-1)
        if image.mode == "P" and not np.asarray(image)[~is_marked].any():
            return np.asarray(image)
        if (colours[is_marked] == colours[is_marked][0]).all():
            return np.where(is_marked, _WHITE, 0)
        raise ImageError("it is in several colours; save it with a palette, or with each class as its number")


def class_of_value(classes: Sequence[str], mapped: Mapping[int, int]) -> dict[int, int]:
    """The site's own mapping, or else each class's place in the study's list."""
    if mapped:
        return {0: 0, **mapped}
    return (
        {0: 0, **dict.fromkeys(_FOREGROUND, 1)} if len(classes) == 2 else {i: i for i in range(len(classes))}
    )


@dataclass(frozen=True)
class Masks:
    """By row. An array holds places in its notes' `values`, which the row's table turns into classes."""

    arrays: Sequence[CachedArray]
    tables: Sequence[np.ndarray]

    def classes_in(self, row: int, window: Any = ...) -> np.ndarray:
        return self.tables[row][self.arrays[row].open()[window]]

    def take(self, rows: np.ndarray) -> "Tensor":
        import torch

        return torch.from_numpy(np.stack([self.classes_in(row) for row in rows]))
