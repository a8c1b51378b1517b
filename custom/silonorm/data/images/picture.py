"""What the image readers return, and the limits that they share."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from silonorm.core.errors import DataError
from silonorm.data.images.settings import SpecialKind
from silonorm.data.spelling import fold, is_blank, without_leading_zeros

# Twice the largest scanned films, which have about 40 million.
MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 512 << 20
# The only tags that a study can ask for. None names a person, a place or a date.
SUBGROUP_TAGS = (
    "PatientAge",
    "PatientSex",
    "EthnicGroup",
    "Manufacturer",
    "ManufacturerModelName",
    "SoftwareVersions",
    "DetectorType",
    "Modality",
    "ImageLaterality",
    "ViewPosition",
    "BreastImplantPresent",
)


class ImageError(DataError):
    """One file that cannot be used. The message is the cause; the caller adds the file's name."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, "an image could not be used")


class ConstantImageError(ImageError):
    def __init__(self, cause: str = "every pixel has the same value") -> None:
        super().__init__(cause)


class SliceGap(ImageError):
    """The slices of a series are not evenly spaced."""


@dataclass(frozen=True)
class Header:
    """What is known of an image before it is decoded."""

    height: int
    width: int
    colour: bool
    is_mammogram: bool = False
    # Detector values that the vendor has not yet processed for reading.
    for_processing: bool = False
    # The file says that it is something else, such as an ultrasound image from the same visit.
    other_modality: bool = False
    special: Sequence[SpecialKind] = ()
    # As `id_digest` gives them: the Patient ID, and the ids of the visit, such as its accession number.
    patient: str | None = None
    examination: Sequence[str] = ()
    # Those that are meant to be one visit's alone: the Study Instance UID, then the accession number.
    exam_ids: Sequence[str] = ()
    # Those of SUBGROUP_TAGS that it has.
    tags: Mapping[str, str] = field(default_factory=dict)

    @property
    def exam(self) -> str | None:
        return next(iter(self.exam_ids), None)

    @property
    def side(self) -> str | None:
        side = self.tags.get("ImageLaterality")
        return side if side in ("L", "R") else None

    @property
    def view(self) -> str | None:
        return self.tags.get("ViewPosition")

    def __post_init__(self) -> None:
        if min(self.height, self.width) < 1 or self.height * self.width > MAX_PIXELS:
            raise ImageError(
                f"its header claims {self.height:,} × {self.width:,} pixels, and the limit is {MAX_PIXELS:,}"
            )


@dataclass(frozen=True)
class Picture:
    """An image as a viewer shows it: float32, C × H × W, from 0 (black) to 1 (white)."""

    pixels: np.ndarray
    # Whether white is simply the brightest pixel, because the file does not say what it is.
    stretched: bool
    # Equal for two files that store the same pixel values, whatever their encoding.
    stored_digest: str
    # Anticlockwise, to stand it upright if it is a mammogram.
    quarter_turns: int = 0


def digest_pixels(stored: np.ndarray) -> str:
    values = np.ascontiguousarray(stored, dtype=np.float32)
    return hashlib.sha256(values.data).hexdigest()[:32]


def stretch(values: np.ndarray, low: float, high: float) -> np.ndarray:
    if not np.isfinite([low, high]).all():
        raise ImageError("some of its pixels are not finite numbers")
    if low == high:
        raise ConstantImageError
    return ((values.astype(np.float32) - float(low)) / (float(high) - float(low))).clip(0, 1)


def channels_first(pixels: np.ndarray) -> np.ndarray:
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)


def multi_frame_error(frames: int) -> ImageError:
    return ImageError(f"it is multi-frame ({frames:,} frames, as in tomosynthesis); export the 2-D images")


# Ids in a form that can be compared and cached without being written out.


# What anonymisers and technicians write for everybody.
_PLACEHOLDER = re.compile(r"anon[a-z]*|unknown|none|no ?id|removed|de-?identified|patient|test|0|[x*]+")


def id_digest(text: str) -> str | None:
    """Equal for two spellings of one id. None if it identifies nobody."""
    key = without_leading_zeros(fold(text))
    if is_blank(key) or _PLACEHOLDER.fullmatch(key):
        return None
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:16]


# Judges the finished image, so that a fault in its shades shows whatever caused it.


ShadeFault = Literal["black", "white", "few_levels"]

# On a scale of 0 to 255. 12 bits that are taken for 16 reach 16.
_DARK, _BRIGHT, _FEW_LEVELS = 38, 242, 20
# Below this many pixels, as in handwritten digits, a sound image may be white strokes in a few levels.
_SMALL = 32 * 32
# By the number of sides.
_SAMPLED_SIDE = {2: 512, 3: 64}


def shade_fault(shades: np.ndarray) -> ShadeFault | None:
    """Of an image or a volume, C × sides in [0, 1], before any resizing, which would make new levels."""
    sides = shades.shape[1:]
    sampled = (slice(None, None, max(1, side // _SAMPLED_SIDE[len(sides)])) for side in sides)
    levels = np.rint(shades[:, *sampled] * 255).astype(np.uint8)
    # Shares and not extremes, as lettering or a dead pixel says nothing of the rest.
    if (levels > _DARK).mean() < 0.01:
        return "black"
    if shades[0].size < _SMALL:
        return None
    # The background is left out: a white breast on black is white.
    if (levels[levels > _DARK] > _BRIGHT).mean() > 0.9:
        return "white"
    return "few_levels" if len(np.unique(levels)) <= _FEW_LEVELS else None


# Where the model's input lies in the stored image, so that findings can be drawn on the original.


Window = tuple[slice, slice]
WHOLE: Window = (slice(None), slice(None))


class Cutout(NamedTuple):
    """The part of an upright image that the model is to see."""

    shades: np.ndarray
    # False if a breast was looked for in vain.
    found: bool = True
    mirrored: bool = False
    window: Window = WHOLE


@dataclass(frozen=True)
class Placement:
    """The stored image is turned, mirrored and cut to `source`, which is resized to `target` of the input."""

    stored_shape: tuple[int, ...]
    quarter_turns: int = 0
    mirrored: bool = False
    source: Window = WHOLE
    target: Window = WHOLE

    def as_json(self) -> list[Any]:
        windows = ([[axis.start, axis.stop] for axis in window] for window in (self.source, self.target))
        return [self.stored_shape, self.quarter_turns, self.mirrored, *windows]

    @classmethod
    def from_json(cls, content: list[Any]) -> "Placement":
        shape, turns, mirrored, *windows = content
        source, target = ((slice(*rows), slice(*columns)) for rows, columns in windows)
        return cls(tuple(shape), turns, mirrored, source, target)

    def on_input(self, classes: np.ndarray, shape: tuple[int, ...], outside: int) -> np.ndarray:
        """From a whole number for each stored pixel. Each pixel of the input takes the one at its centre."""
        placed = np.full(shape, outside, np.int16)
        target = placed[self.target]
        seen = Image.fromarray(np.ascontiguousarray(self._seen(classes)))
        target[:] = np.asarray(seen.resize((target.shape[1], target.shape[0]), Image.Resampling.NEAREST))
        return placed

    def _seen(self, stored: np.ndarray) -> np.ndarray:
        """A view, through which the stored values can be written too."""
        upright = np.rot90(stored, self.quarter_turns)
        return (upright[:, ::-1] if self.mirrored else upright)[self.source]

    def on_original(self, values: np.ndarray) -> np.ndarray:
        """From a value for each pixel of the model's input. What the model did not see gets 0."""
        original = np.zeros(self.stored_shape, np.float32)
        seen = self._seen(original)
        part = Image.fromarray(values[self.target].astype(np.float32))
        seen[:] = np.asarray(part.resize((seen.shape[1], seen.shape[0]), Image.Resampling.BILINEAR))
        return original
