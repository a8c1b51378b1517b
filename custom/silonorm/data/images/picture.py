"""What the image readers return, and the limits that they share."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from silonorm.core.errors import DataError
from silonorm.data.images.views import SpecialKind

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
