"""From stored values to shades of grey, in the order of DICOM PS3.3 C.11: modality, VOI, presentation."""

from collections.abc import Iterator

import numpy as np
from pydicom import Dataset

from silonorm.data.images.dicom.tags import numbers, text, texts
from silonorm.data.images.picture import ConstantImageError, ImageError, stretch
from silonorm.data.images.settings import CT_WINDOW

# A table may be a few entries short. Below this share of the length that it claims, it was cut off.
_WHOLE_TABLE = 0.95


def grey_levels(stored: np.ndarray, dataset: Dataset, version: int) -> tuple[np.ndarray, bool]:
    """Shades in [0, 1] with padding black, and whether they were stretched to the image's own range."""
    padding = padding_of(stored, dataset)
    content = stored if padding is None else stored[~padding]
    if content.size == 0 or content.min() == content.max():
        raise ConstantImageError
    low, high = content.min(), content.max()
    if stored.dtype.kind in "iu" and stored.itemsize <= 2:
        # At most 65,536 values stand for millions of pixels, so transform those and look the pixels up.
        table, stretched = _transform(np.arange(int(low), int(high) + 1), dataset, version)
        shades = table.take(stored.astype(np.int32) - int(low), mode="clip")
    else:
        shades, stretched = _transform(stored.clip(low, high), dataset, version)
    if padding is not None:
        shades[padding] = 0
    if shades.min() == shades.max():
        raise ConstantImageError("its window or VOI table turns every pixel into the same shade")
    return shades, stretched


def _transform(stored: np.ndarray, dataset: Dataset, version: int) -> tuple[np.ndarray, bool]:
    values = modality_values(stored, dataset)
    shades, stretched = None, False
    for shades in _stated_shades(values, dataset):
        if shades.min() < shades.max():
            break
    # Hounsfield units mean the same in every image. Without values below water's, these are none.
    if shades is None and version > 1 and is_ct(dataset) and values.min() < 0:
        shades = stretch(values, *CT_WINDOW)
    if shades is None:
        unsigned_byte = dataset.get("BitsStored") == 8 and dataset.PixelRepresentation == 0
        stretched = not (unsigned_byte and np.array_equal(values, stored))
        shades = stretch(values, values.min(), values.max()) if stretched else stretch(values, 0, 255)
    return 1 - shades if is_inverted(dataset) else shades, stretched


def is_inverted(dataset: Dataset) -> bool:
    """MONOCHROME1 and INVERSE state the same fact (PS3.3 C.8.11.3.1.2), so together they invert once."""
    inverse = text(dataset, "PresentationLUTShape") == "INVERSE"
    return inverse or dataset.PhotometricInterpretation == "MONOCHROME1"


def is_ct(dataset: Dataset) -> bool:
    """A localiser is a projection, whose values have no unit."""
    return text(dataset, "Modality") == "CT" and "LOCALIZER" not in texts(dataset, "ImageType")


def modality_values(stored: np.ndarray, dataset: Dataset) -> np.ndarray:
    if items := dataset.get("ModalityLUTSequence"):
        table = _table(items[0], dataset)
        if table is None:
            raise ImageError("its Modality LUT Sequence is incomplete")
        return _look_up(stored, table, items[0])
    slope, intercept = numbers(dataset, "RescaleSlope") or [1], numbers(dataset, "RescaleIntercept") or [0]
    if not np.isfinite([slope[0], intercept[0]]).all():
        raise ImageError("its Rescale Slope or Rescale Intercept is not a number")
    return stored.astype(np.float64) * (slope[0] or 1) + intercept[0]


def _stated_shades(values: np.ndarray, dataset: Dataset) -> Iterator[np.ndarray]:
    """By each usable VOI table, then each usable window. pydicom's functions refuse many real files."""
    for item in dataset.get("VOILUTSequence") or ():
        if (table := _table(item, dataset)) is not None and table.any():
            # The descriptor often states more bits than the entries use, and sometimes fewer.
            top = int(table.max())
            bits = min(item.LUTDescriptor[2], (top - 1).bit_length())
            yield stretch(_look_up(values, table, item), 0, max(top, 2**bits - 1))
    function = text(dataset, "VOILUTFunction")
    for centre, width in zip(numbers(dataset, "WindowCenter"), numbers(dataset, "WindowWidth"), strict=False):
        if function not in ("SIGMOID", "LINEAR_EXACT"):
            centre, width = centre - 0.5, width - 1
        if np.isfinite([centre, width]).all() and width > 0:
            # PS3.3 C.11.2.1.2 and C.11.2.1.3, with 1 / (1 + exp(-4 x)) = (1 + tanh(2 x)) / 2.
            x = (values - centre) / width
            yield stretch(np.tanh(2 * x), -1, 1) if function == "SIGMOID" else stretch(x, -0.5, 0.5)


def _table(item: Dataset, dataset: Dataset) -> np.ndarray | None:
    """A LUT's entries, or None if too many are missing."""
    descriptor, content = numbers(item, "LUTDescriptor"), item.get("LUTData")
    if len(descriptor) != 3 or not content:
        return None
    if isinstance(content, bytes):
        word = "<u2" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        content = np.frombuffer(content, word, len(content) // 2)
    table = np.array(content, ndmin=1).astype("<u2")
    entries = int(descriptor[0]) % 2**16 or 2**16
    # Entries of 8 bits should share a word in pairs, but many writers give each its own.
    if descriptor[2] <= 8 and len(table) < 0.75 * entries:
        table = table.view("u1")
    return table[:entries] if len(table) >= _WHOLE_TABLE * entries else None


def _look_up(values: np.ndarray, table: np.ndarray, item: Dataset) -> np.ndarray:
    first = item.LUTDescriptor[1]
    # An implicit VR does not say whether this is signed. If unsigned it would lie above every value, it is.
    if first >= 2**15 and first > values.max():
        first -= 2**16
    return table.take(np.rint(values).astype(np.int64) - first, mode="clip")


def padding_of(stored: np.ndarray, dataset: Dataset) -> np.ndarray | None:
    first = dataset.get("PixelPaddingValue")
    if first is None:
        return None
    last = dataset.get("PixelPaddingRangeLimit")
    # Writers often store a negative value under the unsigned VR.
    signed = stored.dtype == np.int16
    low, high = sorted(
        value - 2**16 if signed and value >= 2**15 else value
        for value in (first, first if last is None else last)
    )
    return (stored >= low) & (stored <= high)
