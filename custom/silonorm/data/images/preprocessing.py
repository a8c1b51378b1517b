"""The one way from a file or an array to the model's input. Training, preview and prediction all take it."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from silonorm.core.errors import ConfigError, DataError
from silonorm.data.images.files import IMPORTING, read_content, read_header, read_picture
from silonorm.data.images.picture import (
    WHOLE,
    Cutout,
    Header,
    ImageError,
    Placement,
    ShadeFault,
    Window,
    shade_fault,
)
from silonorm.data.images.settings import MAMMOGRAM_SHAPE, MAX_NATIVE_SIDE, PLAIN_SHAPE, ImageSettings
from silonorm.data.images.store import open_file

# Raise this with any change to the pixels or the header that a file gives: it is part of every cache key.
VERSION = 4
WHITE = 65535
# ITU-R BT.601.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class Flaws(NamedTuple):
    breast_missed: bool
    shades: ShadeFault | None


@dataclass(frozen=True)
class Prepared:
    # uint16, C × H × W. Grey images have one channel, however many the model takes.
    pixels: np.ndarray
    stored_digest: str
    flaws: Flaws
    placement: Placement
    # Of a breast that was found: "R" if its chest wall was on the right, as a right breast is shown.
    side: str | None


def settle(images: ImageSettings, headers: Sequence[Header]) -> ImageSettings:
    """Fill in what the study left open, so that all these images get one treatment and one shape."""
    kind = images.kind
    if kind == "volume":
        raise ConfigError("images.kind: volume is for NIfTI files and DICOM series that a label sheet names.")
    if kind == "auto":
        kind = "mammogram" if 2 * sum(header.is_mammogram for header in headers) > len(headers) else "plain"
    if kind == "mammogram":
        size = images.shape or MAMMOGRAM_SHAPE
        return ImageSettings(kind=kind, size=size, channels=images.channels or 1, version=images.version)
    shapes: set[tuple[int, ...]] = {(header.height, header.width) for header in headers}
    native = shapes.pop() if len(shapes) == 1 else PLAIN_SHAPE
    return ImageSettings(
        kind=kind,
        size=images.shape or (native if max(native) <= MAX_NATIVE_SIDE else PLAIN_SHAPE),
        channels=images.channels or (3 if any(header.colour for header in headers) else 1),
        version=images.version,
    )


def prepare_file(source: Path | bytes, images: ImageSettings) -> tuple[Prepared, ImageSettings, Header]:
    """One image on its own, the settings as settled for it, and its header."""
    name = source if isinstance(source, Path) else "An image"
    try:
        with open_file(source) if isinstance(source, Path) else io.BytesIO(source) as file:
            header = read_header(file)
            settled = settle(images, [header])
            return prepare(read_content(file), settled), settled, header
    except ImageError as error:
        raise DataError(f"{name} cannot be used: {error}.", "an image could not be used") from error


def prepare(content: bytes, settled: ImageSettings) -> Prepared:
    picture = read_picture(content, settled.version)
    turns = picture.quarter_turns if settled.kind == "mammogram" else 0
    cutout = _cut_out(np.rot90(picture.pixels, turns, (1, 2)), settled, picture.stretched)
    flaws = Flaws(not cutout.found, shade_fault(cutout.shades))
    pixels = np.rint(_to_size(cutout.shades, settled).clip(0, 1) * WHITE).astype(np.uint16)
    is_breast = settled.kind == "mammogram"
    target = _fitted(cutout.shades, pixels.shape[1:]) if is_breast else WHOLE
    placement = Placement(picture.pixels.shape[1:], turns, cutout.mirrored, cutout.window, target)
    side = ("R" if cutout.mirrored else "L") if is_breast and cutout.found else None
    return Prepared(pixels, picture.stored_digest, flaws, placement, side)


def prepare_arrays(batch: np.ndarray, settled: ImageSettings, stretched: bool) -> np.ndarray:
    """The model's input from N × C × ... shades: what `prepare` makes of them in a file, without rounding."""
    assert settled.channels is not None
    prepared = np.empty((len(batch), settled.channels, *(settled.shape or batch.shape[2:])), np.float32)
    images = [_cut_out(image, settled, stretched).shades for image in batch]
    if settled.kind == "mammogram":
        for place, image in enumerate(images):
            prepared[place] = _to_size(image, settled)
    elif images:
        # They still share one shape, so one call resizes them all, as channels.
        prepared[:] = _to_size(np.concatenate(images), settled).reshape(len(batch), -1, *prepared.shape[2:])
    return prepared


def model_input(pixels: np.ndarray, settled: ImageSettings) -> np.ndarray:
    shades = np.divide(pixels, WHITE, dtype=np.float32)
    return shades.repeat(3, 0) if settled.channels == 3 and len(shades) == 1 else shades


def _cut_out(pixels: np.ndarray, settled: ImageSettings, stretched: bool) -> Cutout:
    if len(pixels) == 3 and (settled.kind == "mammogram" or settled.channels == 1):
        pixels = np.einsum("c...,c->...", pixels, _LUMA)[None]
    if settled.kind != "mammogram":
        return Cutout(pixels)
    with IMPORTING:
        pass

    cutout = isolate_breast(pixels[0].clip(0, 1))
    breast = cutout.shades
    # A burned-in label may have been the brightest thing, and must not decide how bright tissue is.
    return cutout._replace(shades=(breast / (breast.max() or 1) if stretched else breast)[None])


def _to_size(pixels: np.ndarray, settled: ImageSettings) -> np.ndarray:
    if settled.shape is None:
        return pixels
    return (_fit if settled.kind == "mammogram" else _resize)(pixels, settled.shape)


def _fit(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    rows, columns = _fitted(pixels, shape)
    resized = _resize(pixels, (rows.stop - rows.start, columns.stop))
    return np.pad(resized, [(0, 0), (rows.start, shape[0] - rows.stop), (0, shape[1] - columns.stop)])


def _fitted(pixels: np.ndarray, shape: tuple[int, ...]) -> Window:
    """With the aspect ratio kept. Black fills the right side, or top and bottom equally."""
    scale = min(shape[0] / pixels.shape[1], shape[1] / pixels.shape[2])
    height, width = (max(1, round(side * scale)) for side in pixels.shape[1:])
    top = (shape[0] - height) // 2
    return slice(top, top + height), slice(0, width)


def _resize(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if pixels.shape[1:] == shape:
        return pixels
    with IMPORTING:
        import torch

    # Bilinear sampling skips pixels when it shrinks by more than half, and could miss a calcification.
    shrinks = pixels.shape[1] >= 2 * shape[0] or pixels.shape[2] >= 2 * shape[1]
    # MONAI's Resize gives the same pixels, at half a millisecond more for each call.
    batch = torch.from_numpy(np.ascontiguousarray(pixels, np.float32))[None]
    return torch.nn.functional.interpolate(batch, shape, mode="area" if shrinks else "bilinear")[0].numpy()


# Finds the breast in a mammogram: the largest thick region that is brighter than the background.


# The outline is found on a grid of about this many cells along the longer side.
_GRID = 256
# Shades, where the background is 0 and the breast's median is 1.
_LABEL = 0.4
_TISSUE = 0.1
_FAINT = 0.03
# Shares of the longer side. Lettering and film edges are thinner than _THIN. Faint skin and the nipple are
# followed as far as _REACH from the tissue.
_THIN = 0.045
_REACH = 0.035
_MARGIN = 0.01
# Shares of the area.
_LEAST_BACKGROUND = 0.06
_LEAST_BREAST = 0.02


def isolate_breast(shades: np.ndarray) -> Cutout:
    """The breast on black, cropped, with the chest wall on the left.

    An image with no clear breast, such as a patch or a negative, comes back whole.
    """
    cell = -(-max(shades.shape) // _GRID)
    outline = _outline(_coarse(shades, cell))
    mirrored = outline is not None and bool(
        ndimage.center_of_mass(outline)[1] + 0.5 > shades.shape[1] / cell / 2
    )
    if mirrored:
        # The grid starts at the left edge. Starting again gives a mirror image exactly the same outline.
        shades = shades[:, ::-1]
        outline = _outline(_coarse(shades, cell))
    if outline is None:
        return Cutout(shades, False, mirrored)
    rows, columns = ndimage.find_objects(outline.astype(np.int8))[0]
    window = slice(rows.start * cell, rows.stop * cell), slice(columns.start * cell, columns.stop * cell)
    crop = shades[window]
    inside = outline[rows, columns].repeat(cell, 0).repeat(cell, 1)
    return Cutout(crop * inside[: crop.shape[0], : crop.shape[1]], True, mirrored, window)


def _coarse(shades: np.ndarray, cell: int) -> np.ndarray:
    padded = np.pad(shades, [(0, -side % cell) for side in shades.shape], mode="edge")
    return padded.reshape(-1, cell, padded.shape[1]).mean(1).reshape(len(padded) // cell, -1, cell).mean(2)


def _outline(grid: np.ndarray) -> np.ndarray | None:
    background = _commonest(grid[grid <= (grid.min() + grid.mean()) / 2])
    breast = grid > grid.mean()
    # Labels brighten the first guess. Each pass measures only the breast, until they no longer count.
    for _ in range(4):
        contrast = np.median(grid[breast]) - background if breast.any() else 0
        if contrast <= 0:
            return None
        level = (grid - background) / contrast
        breast = _largest(_thick(level > _TISSUE))
    if breast.mean() < _LEAST_BREAST or (abs(level) < _FAINT).mean() < _LEAST_BACKGROUND:
        return None
    regions, _ = ndimage.label(level > _TISSUE)
    labels = np.setdiff1d(regions[level > _LABEL], regions[breast])
    detached = ndimage.binary_dilation(np.isin(regions, labels), iterations=2) & ~breast
    with_skin = ndimage.binary_propagation(
        breast, mask=_around(breast, _REACH) & (level > _FAINT) & ~detached
    )
    return ndimage.binary_fill_holes(_around(with_skin, _MARGIN) & ~detached)


def _commonest(shades: np.ndarray) -> float:
    """Not the darkest: a black frame may surround a grey background."""
    bins = np.rint(shades * 255).astype(np.int64)
    return float(np.median(shades[bins == np.bincount(bins).argmax()]))


def _around(mask: np.ndarray, share: float) -> np.ndarray:
    return ndimage.distance_transform_edt(~mask) <= max(1, share * max(mask.shape))


def _thick(mask: np.ndarray) -> np.ndarray:
    """A morphological opening. Beyond the image is background, so a strip along an edge is thin too."""
    size = int(_THIN * max(mask.shape)) | 1
    return ndimage.maximum_filter(ndimage.minimum_filter(mask, size, mode="constant"), size)


def _largest(mask: np.ndarray) -> np.ndarray:
    regions, count = ndimage.label(mask)
    return regions == 1 + np.bincount(regions[mask])[1:].argmax() if count else mask
