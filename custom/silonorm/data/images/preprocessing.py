"""The one way from an image file to the model's input. Training, preview and prediction all take it."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from silonorm.core.errors import DataError
from silonorm.data.images.files import IMPORTING, read_content, read_header, read_picture
from silonorm.data.images.picture import Header, ImageError
from silonorm.data.images.settings import MAMMOGRAM_SHAPE, MAX_NATIVE_SIDE, PLAIN_SHAPE, ImageSettings
from silonorm.data.images.store import open_file

# Raise this with any change to the pixels that a file gives: it is part of every cache key.
VERSION = 1
WHITE = 65535


@dataclass(frozen=True)
class Prepared:
    # uint16, C × H × W. Grey images have one channel, however many the model takes.
    pixels: np.ndarray
    stored_digest: str
    breast_missed: bool


def settle(images: ImageSettings, headers: Sequence[Header]) -> ImageSettings:
    """Fill in what the study left open, so that all these images get one treatment and one shape."""
    kind = images.kind
    if kind == "auto":
        kind = "mammogram" if 2 * sum(header.is_mammogram for header in headers) > len(headers) else "plain"
    if kind == "mammogram":
        return ImageSettings(kind=kind, size=images.shape or MAMMOGRAM_SHAPE, channels=images.channels or 1)
    shapes = {(header.height, header.width) for header in headers}
    native = shapes.pop() if len(shapes) == 1 else PLAIN_SHAPE
    return ImageSettings(
        kind=kind,
        size=images.shape or (native if max(native) <= MAX_NATIVE_SIDE else PLAIN_SHAPE),
        channels=images.channels or (3 if any(header.colour for header in headers) else 1),
    )


def prepare_file(source: Path | bytes, images: ImageSettings) -> tuple[Prepared, ImageSettings]:
    """One image on its own, and the settings as settled for it."""
    name = source if isinstance(source, Path) else "An image"
    try:
        with open_file(source) if isinstance(source, Path) else io.BytesIO(source) as file:
            settled = settle(images, [read_header(file)])
            return prepare(read_content(file), settled), settled
    except ImageError as error:
        raise DataError(f"{name} cannot be used: {error}.", "an image could not be used") from error


def prepare(content: bytes, settled: ImageSettings) -> Prepared:
    assert settled.shape is not None
    picture = read_picture(content)
    pixels, found = picture.pixels, True
    if len(pixels) == 3 and (settled.kind == "mammogram" or settled.channels == 1):
        pixels = luma(pixels)
    if settled.kind == "mammogram":
        with IMPORTING:
            from silonorm.data.images.breast import isolate_breast

        breast, found = isolate_breast(pixels[0])
        # A burned-in label may have been the brightest thing, and must not decide how bright tissue is.
        pixels = _fit((breast / breast.max() if picture.stretched else breast)[None], settled.shape)
    else:
        pixels = _resize(pixels, settled.shape)
    return Prepared(np.rint(pixels.clip(0, 1) * WHITE).astype(np.uint16), picture.stored_digest, not found)


def model_input(pixels: np.ndarray, settled: ImageSettings) -> np.ndarray:
    shades = np.divide(pixels, WHITE, dtype=np.float32)
    return shades.repeat(3, 0) if settled.channels == 3 and len(shades) == 1 else shades


def luma(colours: np.ndarray) -> np.ndarray:
    """From 3 × ... to 1 × ..., by ITU-R BT.601."""
    return np.einsum("c...,c->...", colours, np.array([0.299, 0.587, 0.114], np.float32))[None]


def _fit(pixels: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Resize with the aspect ratio kept. Black fills the right side, or top and bottom equally."""
    scale = min(shape[0] / pixels.shape[1], shape[1] / pixels.shape[2])
    height, width = (max(1, round(side * scale)) for side in pixels.shape[1:])
    spare = shape[0] - height
    return np.pad(
        _resize(pixels, (height, width)), [(0, 0), (spare // 2, spare - spare // 2), (0, shape[1] - width)]
    )


def _resize(pixels: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    if pixels.shape[1:] == shape:
        return pixels
    with IMPORTING:
        import torch
        from monai.transforms import Resize

    # Bilinear sampling skips pixels when it shrinks by more than half, and could miss a calcification.
    shrinks = pixels.shape[1] >= 2 * shape[0] or pixels.shape[2] >= 2 * shape[1]
    resize = Resize(shape, mode="area" if shrinks else "bilinear")
    return resize(torch.from_numpy(np.ascontiguousarray(pixels))).numpy()
