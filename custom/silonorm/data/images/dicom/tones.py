"""From stored values to shades of grey, in the order of DICOM PS3.3 C.11: modality, VOI, presentation."""

import numpy as np
from pydicom import Dataset
from pydicom.pixels import apply_modality_lut, apply_windowing

from silonorm.data.images.picture import ConstantImageError, ImageError, stretch


def grey_levels(stored: np.ndarray, dataset: Dataset) -> tuple[np.ndarray, bool]:
    """Shades in [0, 1] with padding black, and whether they were stretched to the image's own range."""
    padding = _padding(stored, dataset)
    content = stored if padding is None else stored[~padding]
    if content.size == 0 or content.min() == content.max():
        raise ConstantImageError
    low, high = content.min(), content.max()
    if stored.dtype.kind in "iu" and stored.itemsize <= 2:
        # At most 65,536 values stand for millions of pixels, so transform those and look the pixels up.
        table, stretched = _transform(np.arange(int(low), int(high) + 1), dataset)
        shades = table.take(stored.astype(np.int32) - int(low), mode="clip")
    else:
        shades, stretched = _transform(stored.clip(low, high), dataset)
    if padding is not None:
        shades[padding] = 0
    if shades.min() == shades.max():
        raise ConstantImageError("its window or VOI table turns every pixel into the same shade")
    return shades, stretched


def _transform(stored: np.ndarray, dataset: Dataset) -> tuple[np.ndarray, bool]:
    values = apply_modality_lut(stored, _only_filled(dataset))
    stretched = False
    if _has_table(dataset):
        shades = _look_up(values, dataset)
    elif dataset.get("WindowCenter") is not None and dataset.get("WindowWidth") is not None:
        shades = _window(values, dataset)
    elif (
        dataset.get("BitsStored") == 8 and dataset.PixelRepresentation == 0 and np.array_equal(values, stored)
    ):
        shades = stretch(values, 0, 255)
    else:
        shades, stretched = stretch(values, values.min(), values.max()), True
    # MONOCHROME1 and INVERSE state the same fact (PS3.3 C.8.11.3.1.2), so together they invert once.
    shape = str(dataset.get("PresentationLUTShape") or "").strip().upper()
    inverted = dataset.PhotometricInterpretation == "MONOCHROME1" or shape == "INVERSE"
    return 1 - shades if inverted else shades, stretched


def _only_filled(dataset: Dataset) -> Dataset:
    """Anonymisers leave tags present but empty, which pydicom's functions take for values."""
    for keyword in ("RescaleSlope", "RescaleIntercept", "VOILUTFunction"):
        if keyword in dataset and dataset[keyword].is_empty:
            del dataset[keyword]
    return dataset


def _has_table(dataset: Dataset) -> bool:
    tables = dataset.get("VOILUTSequence")
    return bool(tables) and all(tables[0].get(keyword) for keyword in ("LUTDescriptor", "LUTData"))


def _look_up(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    """pydicom's `apply_voi` keeps the index in the table's type, so it wraps in a long table of 8 bits."""
    item = dataset.VOILUTSequence[0]
    entries, first, bits = item.LUTDescriptor
    entries = entries % 2**16 or 2**16
    if isinstance(item.LUTData, bytes):
        word = "<u2" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        table = np.frombuffer(item.LUTData, word if len(item.LUTData) >= 2 * entries else "u1")
    else:
        table = np.asarray(item.LUTData)
    if len(table) < entries:
        raise ImageError(f"its VOI table has {len(table):,} entries, but claims {entries:,}")
    index = (np.rint(values).astype(np.int64) - first).clip(0, entries - 1)
    return stretch(table[index], 0, max(2**bits - 1, int(table.max())))


def _window(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    """The first window, linear or sigmoid. pydicom's output range varies, so ask it for black and white."""
    with np.errstate(over="ignore"):
        black, white = apply_windowing(np.array([-1e30, 1e30]), dataset)
        return stretch(apply_windowing(values, dataset), black, white)


def _padding(stored: np.ndarray, dataset: Dataset) -> np.ndarray | None:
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
