"""Reads a PNG, JPEG or TIFF file."""

from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence

from silonorm.data.images.picture import (
    ConstantImageError,
    Header,
    Picture,
    channels_first,
    digest_pixels,
    multi_frame_error,
    stretch,
)

_TAG = ExifTags.Base
_WHITE_IS_ZERO, _PLANES_APART = 0, 2
# Bits of NewSubfileType.
_REDUCED_OR_MASK = 0b101
_PNG_DEPTH_OFFSET = 24


def read_header(file: IO[bytes]) -> Header:
    return _header(open_page(file))


def read_picture(file: IO[bytes]) -> Picture:
    image = open_page(file)
    colour, tags = _header(image).colour, dict(getattr(image, "tag_v2", {}))
    file.seek(_PNG_DEPTH_OFFSET)
    bits = file.read(1)[0] if image.format == "PNG" else np.max(tags.get(_TAG.BitsPerSample, 8))
    if bits > 8 and image.mode in ("RGB", "RGBA", "LA"):
        stored = _deep_channels(file, image)
    else:
        ImageOps.exif_transpose(image, in_place=True)
        stored = np.asarray(image if image.mode[0] in "IF" else image.convert("RGB" if colour else "L"))
    if (stored == stored[0, 0]).all():
        raise ConstantImageError
    # Nothing says how many of 16 bits are in use, so such an image is stretched to its own range.
    deep = stored.dtype != np.uint8
    shades = stretch(stored, stored.min(), stored.max()) if deep else stretch(stored, 0, 255)
    # Pillow inverts such a TIFF only at 8 bits.
    inverted = deep and tags.get(_TAG.PhotometricInterpretation) == _WHITE_IS_ZERO
    return Picture(channels_first(1 - shades if inverted else shades), deep, digest_pixels(stored))


def open_page(file: IO[bytes]) -> Image.Image:
    """At the one page that holds the full image."""
    image = Image.open(file, formats=("PNG", "JPEG", "TIFF"))
    frames = getattr(image, "n_frames", 1)
    if image.format == "TIFF" and frames > 1:
        pages = _full_pages(image)
        frames = len(pages)
        image.seek(pages[0])
    # The further frames of a camera's JPEG are its thumbnails.
    if frames > 1 and image.format != "MPO":
        raise multi_frame_error(frames)
    return image


def _full_pages(tiff: Image.Image) -> list[int]:
    """Without thumbnails: pages that are marked as such, or have at most a quarter of the largest's side."""
    sides = {
        page.tell(): max(page.size)
        for page in ImageSequence.Iterator(tiff)
        if not page.getexif().get(_TAG.NewSubfileType, 0) & _REDUCED_OR_MASK
    }
    largest = max(sides.values(), default=0)
    return [page for page, side in sides.items() if 4 * side > largest] or [0]


def _header(image: Image.Image) -> Header:
    return Header(image.height, image.width, colour=Image.getmodebase(image.mode) != "L")


def _deep_channels(file: IO[bytes], image: Image.Image) -> np.ndarray:
    """Of 16 bits in several channels, Pillow keeps only the upper 8."""
    import imagecodecs

    file.seek(0)
    content, exif = file.read(), image.getexif()
    if image.format == "PNG":
        planes = np.moveaxis(imagecodecs.png_decode(content), -1, 0)
    else:
        stored = imagecodecs.tiff_decode(content, index=image.tell())
        planes = stored if exif.get(_TAG.PlanarConfiguration) == _PLANES_APART else np.moveaxis(stored, -1, 0)
    grey = len(planes) < 3 or (planes[1:3] == planes[0]).all()
    upright = [Image.fromarray(plane) for plane in planes[: 1 if grey else 3]]
    for plane in upright:
        plane.getexif()[_TAG.Orientation] = exif.get(_TAG.Orientation, 1)
        ImageOps.exif_transpose(plane, in_place=True)
    return np.asarray(upright[0]) if grey else np.dstack([np.asarray(plane) for plane in upright])
